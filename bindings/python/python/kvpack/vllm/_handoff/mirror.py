"""A second cache, in the order of a GPU's, which is all that a store sees of a CPU server's.

Only the tokens that a step names cross between the two, so attention never reads what a connector wrote.
"""

import time
from collections.abc import Iterable
from typing import Any

import torch

from . import moves
from .admission import is_transposed
from .pairing import NULL
from .report import Report
from .settings import PACKED
from .sides import CPU_ORDER, Form, Server
from .sparse import SparseCopy
from .transit import Span, Step

_Work = dict[str, dict[str, Any]]  # for each layer that has yet to be moved, its slots or blocks


def obstacle(own: Server) -> str | None:
    """Why kvpack cannot keep a mirror of this cache, if it cannot."""
    grouped = {name: group for group in own.groups for name in group.layers}
    for name, cache in own.caches.items():
        if name not in grouped and any(cache.is_set_to(own.caches[other]) for other in grouped):
            continue  # it reads another layer's cache
        if name in own.states:
            if own.states[name].endswith(CPU_ORDER) and name not in own.matrices:
                return f"it does not know a GPU's order for the state of {name}"
        elif not (name in grouped and grouped[name].is_by_token and name in own.layers):
            return f"the cache of {name} is of a kind that it does not know"
        elif own.layers[name].layout not in PACKED:
            return "vLLM reads a layout that it does not know"
    return None


class Mirror:
    """Its methods are in the order of a step."""

    def __init__(self, own: Server, num_blocks: int, report: Report) -> None:
        self.memory, self._own, self._report = SparseCopy(own.caches, num_blocks), own, report
        self._moves: dict[str, dict[str, list[moves.Move]]] = {"load": {}, "save": {}}
        for name in (name for group in own.groups for name in group.layers):
            mirror, cache = [self.memory.caches[name]], [own.caches[name]]
            if form := own.layers.get(name):
                plain = Form(form.dtype, "plain")
                self._moves["load"][name] = [moves.of_attention(mirror, plain, cache, form)]
                self._moves["save"][name] = [moves.of_attention(cache, form, mirror, plain)]
            else:
                matrices = own.matrices[name] if is_transposed(own, name) else None
                as_held = None if matrices is None else matrices.view(matrices.mT.shape)
                self._moves["load"][name] = moves.of_state(mirror, cache, matrices)
                self._moves["save"][name] = moves.of_state(cache, mirror, as_held)
        self._loading, self._invalid = dict[str, Span](), set[int]()
        self.begin(Step())

    def begin(self, step: Step) -> None:
        self._run("save", self._work(step.saves_first))
        self.memory.commit(self._blocks([*step.loads.values(), *step.loads_now]))
        self._loads, self._saves = self._work(step.loads_now), self._work(step.saves)
        self._loading, self._landed, self._freed = self._loading | step.loads, step.loads_now, step.freed

    def load_states(self) -> None:
        """A recurrent layer does not wait for its own load."""
        self._run("load", self._loads, self._own.states)

    def load(self, layer: str) -> None:
        self._run("load", self._loads, [layer])

    def save(self, layer: str) -> None:
        self._run("save", self._saves, [layer])

    def catch_up(self) -> None:
        """With the layers that told the connector nothing."""
        self._run("load", self._loads)
        self._run("save", self._saves)

    def release(self) -> None:
        self.memory.release(self._freed)

    def end_loads(self, finished: set[str], failed: set[str]) -> None:
        ended = {name: self._loading.pop(name) for name in finished & self._loading.keys()}
        landed = [span for name, span in ended.items() if name not in failed]
        self._run("load", self._work(landed))
        self._landed = self._landed + landed

    def wipe(self, errors: set[int]) -> None:
        """A failed block may hold NaN, which attention reads in unused slots. Its load may still go on."""
        if invalid := self._invalid | errors:
            landed = list(invalid.intersection(self._blocks(self._landed)))
            for name in self._own.layers:
                self._own.caches[name][landed] = 0
            self._invalid = invalid.intersection(self._blocks(self._loading.values()))

    def _blocks(self, spans: Iterable[Span]) -> list[int]:
        return [block for span in spans for block in span.all_blocks(self._own.groups)]

    def _work(self, spans: list[Span]) -> _Work:
        """By slots, since the model may already have written the rest of a block."""
        work: _Work = {}
        for index, group in enumerate(self._own.groups if spans else ()):
            if group.is_by_token:
                slots = torch.cat([_slots(span.tables[index], group.block_size, span) for span in spans])
                work |= dict.fromkeys(group.layers, {"source_slots": slots, "slots": slots})  # noqa: RUF024
            else:
                blocks = [block for span in spans for block in span.blocks(index, group)]
                work |= dict.fromkeys(group.layers, {"blocks": blocks})  # noqa: RUF024
        return work

    def _run(self, direction: str, work: _Work, layers: Iterable[str] | None = None) -> None:
        for name in list(work) if layers is None else filter(work.__contains__, layers):
            request, cache, start = work.pop(name), self._own.caches[name], time.perf_counter()
            for move in self._moves[direction][name]:
                move(**request)
            blocks = len(request["blocks"]) if "blocks" in request else len(request["slots"]) / cache.shape[2]
            self._report.store(direction, int(blocks * cache[0].nbytes), time.perf_counter() - start)


def _slots(table: list[int], block_size: int, span: Span) -> Any:
    tokens = torch.arange(*(min(token, len(table) * block_size) for token in (span.start, span.end)))
    blocks = torch.tensor(table, dtype=torch.int64)[tokens // block_size]
    return (blocks * block_size + tokens % block_size)[blocks != NULL]
