"""Turns one peer's blocks into those that attention reads, where NIXL has put them or from shared memory."""

import itertools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .. import convert
from ..admit import Admission, Ranks
from ..formats import NULL, LayerFormat, LocalCache, Refusal
from ..tickets.orders import Load
from .pairing import Pairing
from .shared_memory import PeerBuffer

_WATCH_SECONDS = 1.0


class Conversion:
    """The blocks are converted where they lie, or on their way from this server's host buffer."""

    transport = "nixl"  # as the metrics name it

    def __init__(self, own: LocalCache, admission: Admission, note: str) -> None:
        self.peer, self.converts, self._own, self._note = admission.peer, admission.converts, own, note
        self.transport += "_push" * own.pushes
        self._routes = {"recurrent state transposed"} if admission.transposed else set()
        self._calls: list[tuple[int, convert.Move, bool]] = []
        alike, self._states = defaultdict(list), []  # layers that one call can take together
        for name, index in own.group_of.items() if self.converts else ():
            kind = own.layers.get(name), own.caches[name].shape, name in admission.transposed
            alike[index, admission.arriving.get(name), kind].append(name)
        self._alike = [(index, arriving, names) for (index, arriving, _), names in alike.items()]
        for index, _, names in (each for each in self._alike if not each[1]):
            matrices = own.matrices[names[0]] if names[0] in admission.transposed else None
            moves = convert.of_state(*self._sides(names), matrices, self.peer.states[names[0]].order)
            self._states += [(index, move) for move in moves]
        if self.converts:
            self._prepare()

    def __str__(self) -> str:
        return ("; ".join(sorted(self._routes)) or "as they are") + self._note

    def _prepare(self) -> None:
        self.pairing = Pairing(self._own, self.peer)
        try:
            self._calls = [(index, *self._attention(names, it)) for index, it, names in self._alike if it]
        except (RuntimeError, ValueError) as error:
            cause = f"this cache cannot be read as blocks of the peer's ({error})"
            remedy = "give both the same --block-size, and leave VLLM_KV_CACHE_LAYOUT unset"
            raise Refusal("block_size", cause, remedy) from None

    def _attention(self, names: list[str], arriving: LayerFormat) -> tuple[convert.Move, bool]:
        """And whether only a request's last block needs it, to zero the tail."""
        (sources, caches), form, ratio = self._sides(names), self._own.layers[names[0]], self.pairing.ratio
        _, heads, block_size, row = caches[0].shape
        self._add_route(arriving, block_size // ratio, form, block_size)
        as_written = [each.view(-1, heads, block_size // ratio, row) for each in sources]
        is_ready = ratio == 1 and sources[0] is caches[0] and arriving._replace(backend=form.backend) == form
        return convert.of_attention(as_written, arriving, caches, form), is_ready

    def run(self, load: Load) -> int:
        """Gives the bytes written."""
        written = self._convert_attention(load)
        return written + sum(move(load.blocks[index]) for index, move in self._states)

    def _convert_attention(self, load: Load) -> int:
        written = 0
        for index, move, only_the_tail in self._calls:
            group, blocks = self._own.groups[index], load.blocks[index]
            num_tokens = load.end - (load.table_lengths[group.position] - len(blocks)) * group.block_size
            if only_the_tail:
                full, num_tokens = divmod(num_tokens, group.block_size)
                blocks = blocks[full:]
            written += move(blocks, num_tokens=num_tokens) if blocks else 0
        return written

    def _sides(self, names: list[str]) -> tuple[list[Any], list[Any]]:
        caches = self._own.caches
        return [(self._own.host_buffers or caches)[name] for name in names], [caches[name] for name in names]

    def _add_route(self, arriving: LayerFormat, peer_size: int, form: LayerFormat, block_size: int) -> None:
        cast = f", rounding {arriving.dtype} to {form.dtype}" if arriving.dtype != form.dtype else ""
        cast += ", rescaled" if arriving.scales != form.scales else ""
        self._routes.add(f"{arriving.layout} of {peer_size} tokens to {form.layout} of {block_size}{cast}")


class SameHostConversion(Conversion):
    """Making one raises unless the peer's memory is here, and holds all that this rank needs."""

    transport = "shared_memory"

    def _prepare(self) -> None:
        self._ranks = Ranks(self._own.rank, self._own.tensor_ranks, self.peer.tensor_ranks)
        self._buffers = {rank: PeerBuffer(self.peer, rank) for rank in self._ranks.of_peer()}
        self.pairing, self._reads = Pairing(self._own, self.peer, is_shared=True), []
        for index, arriving, names in self._alike:
            for read in self._read_rows(names, arriving) if arriving else self._read_state(names):
                read([], [], threads=1)  # the core checks the two sides against each other
                self._reads.append((index, read))
        chores = itertools.chain(*(buffer.map_pages() for buffer in self._buffers.values()))
        threading.Thread(target=_watch, args=[weakref.ref(self), chores], daemon=True).start()

    def _read_rows(self, names: list[str], arriving: LayerFormat) -> Iterator[convert.Move]:
        caches, form = self._sides(names)[1], self._own.layers[names[0]]
        size = caches[0].shape[2] * self.peer.block_size // self._own.block_size
        self._add_route(arriving, size, form, caches[0].shape[2])
        for share in self._ranks.shares_of_heads(self.peer.layers[names[0]].heads, form.heads):
            theirs = self.peer.ranks[share.peer_rank].layers[names[0]]._replace(layout=arriving.layout)
            sources = [self._buffers[share.peer_rank].view(name, caches[0].dtype) for name in names]
            if any(each.shape[1:3] != (theirs.heads, size) for each in sources):
                raise ValueError(f"its blocks of {names[0]} have the shape {list(sources[0].shape[1:])}")
            yield convert.of_attention(sources, theirs, caches, form, share.theirs, share.ours)

    def _read_state(self, names: list[str]) -> Iterator[convert.Move]:
        caches = self._sides(names)[1]
        peer_parts, parts = (each.states[names[0]].part_bytes for each in (self.peer, self._own))
        if not parts:
            raise ValueError(f"kvpack does not know the parts of the state of {names[0]}")
        for at, sizes in enumerate(zip(peer_parts, parts, strict=True)):
            # Ranks may repeat a part of the convolution's state, but not the matrices, which come last.
            for rank, theirs, ours in self._ranks.shares(*sizes, may_repeat=at < len(parts) - 1):
                pages = [self._buffers[rank].view(name, caches[0].dtype) for name in names]
                theirs, ours = _after(peer_parts[:at], theirs), _after(parts[:at], ours)
                yield convert.of_bytes(pages, theirs, caches, ours)

    def _convert_attention(self, load: Load) -> int:
        if not (reads := self._reads):
            raise Refusal("memory", "it has ended", "send the request again")
        written, (peer_blocks, _) = 0, self.pairing.peer_blocks(load)
        for index, read in reads:
            group, blocks, sources = self._own.groups[index], load.blocks[index], peer_blocks[index]
            if not group.is_by_token:
                written += read(sources, blocks[: len(sources)])
            elif blocks:  # both lists start at the prompt's first token, so their block sizes may be any
                table = [NULL] * (load.table_lengths[group.position] - len(blocks)) + blocks
                written += read(sources, table, num_tokens=load.end, null_block=(NULL, NULL))
        return written

    def let_go_if_ended(self) -> bool:
        """Gives whether the peer has ended. Its memory is freed once no decoder refers to it."""
        if not all(buffer.is_standing() for buffer in self._buffers.values()):
            self._reads, self._buffers = [], {}
        return not self._reads


def _after(parts: tuple[int, ...], share: slice) -> slice:
    return slice(sum(parts) + share.start, sum(parts) + share.stop)


def _watch(reference: "weakref.ref[SameHostConversion]", chores: Iterator[bool]) -> None:
    """An idle server takes no steps in which it could notice a peer's end."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # off the one core to which vLLM pins its worker
    while (conversion := reference()) and not conversion.let_go_if_ended():
        del conversion
        if not next(chores, False):
            time.sleep(_WATCH_SECONDS)
