"""A second cache, in the order of a GPU's, which is all that a store sees of a CPU server's.

Only the tokens that a step names cross between the two, so attention never reads what a connector wrote.
"""

import time
from collections.abc import Iterable
from typing import Any

import torch

from .. import convert
from ..formats import NULL, STATE_ORDERS, LocalCache
from ..report import Report
from .planner import Span, Step
from .sparse import SparseCopy

_Work = dict[str, dict[str, Any]]  # for each layer that has yet to be moved, its slots or blocks


def why_unsupported(own: LocalCache) -> str | None:
    """Why kvpack cannot keep a mirror of this cache, if it cannot."""
    for name, cache in own.caches.items():
        if not any(cache.is_set_to(own.caches[other]) for other in own.group_of):
            return f"the cache of {name} is in no transferred group"
        if name in own.states and own.states[name].order not in STATE_ORDERS:
            return f"it does not know a GPU's order for the state of {name}"
    return own.why_unsupported()


class Mirror:
    """Its methods are in the order of a step."""

    def __init__(self, own: LocalCache, num_blocks: int, report: Report) -> None:
        self.memory, self._own, self._report = SparseCopy(own.caches, num_blocks), own, report
        self._moves: dict[str, dict[str, list[convert.Move]]] = {"load": {}, "save": {}}
        for name in (name for group in own.groups for name in group.layers):
            mirror, cache = [self.memory.caches[name]], [own.caches[name]]
            if form := own.layers.get(name):
                plain = form._replace(layout="plain")
                self._moves["load"][name] = [convert.of_attention(mirror, plain, cache, form)]
                self._moves["save"][name] = [convert.of_attention(cache, form, mirror, plain)]
            else:
                matrices = own.matrices[name] if own.states[name].order == "transposed" else None
                self._moves["load"][name] = convert.of_state(mirror, cache, matrices)
                self._moves["save"][name] = convert.of_state(cache, mirror, matrices, from_order="transposed")
        self._loading, self._invalid = dict[str, Span](), set[int]()
        self.begin(Step())

    def begin(self, step: Step) -> None:
        self._run("save", self._work(step.saves_first))
        self.memory.commit(self._blocks([*step.loads.values(), *step.loads_now]))
        self._loads, self._saves = self._work(step.loads_now), self._work(step.saves)
        self._loading, self._landed, self._freed = self._loading | step.loads, step.loads_now, step.freed

    def load(self, layers: Iterable[str] | None = None) -> None:
        """By default, all that have not been loaded yet."""
        self._run("load", self._loads, layers)

    def save(self, layers: Iterable[str] | None = None) -> None:
        self._run("save", self._saves, layers)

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
