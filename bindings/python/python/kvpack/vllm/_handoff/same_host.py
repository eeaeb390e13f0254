"""Converts a peer's blocks straight out of its shared host buffer, so that NIXL moves no bytes."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterator

from . import moves
from .conversion import Conversion
from .pairing import NULL, Load, Pairing
from .ranks import Ranks
from .shared_buffer import PeerBuffer, is_standing
from .sides import Form, Refusal

_WATCH_SECONDS = 1.0
_Buffers = dict[int, PeerBuffer]  # by the peer's rank


class SameHostConversion(Conversion):
    """Making one raises unless the peer's memory is here, and holds all that this rank needs."""

    way = "shared_memory"

    def __str__(self) -> str:
        return f"{super().__str__()}; read from shared memory"

    def _prepare(self) -> None:
        own = self._own
        self._ranks = Ranks(own.rank, own.tensor_ranks, self.peer.tensor_ranks)
        buffers = {rank: PeerBuffer(self.peer, rank) for rank in self._ranks.of_peer()}
        self._seals = [buffer.seal for buffer in buffers.values()]
        self._layers, *others = (buffer.layers for buffer in buffers.values())
        if any(layers != self._layers for layers in others):
            raise ValueError("its ranks differ")
        groups = {name: index for index, group in enumerate(own.groups) for name in group.layers}
        if groups != {name: layer["group"] for name, layer in self._layers.items()}:
            raise ValueError("it has other layers or cache groups")
        self.pairing = Pairing(own, self.peer, is_shared=True)

        # Only these keep the peer's memory attached.
        self._reads = [
            (index, read)
            for index, arriving, names in self._alike
            for read in (
                self._read_rows(buffers, names, arriving) if arriving else self._read_state(buffers, names)
            )
        ]
        for _, read in self._reads:
            read([], [], threads=1)  # the core checks the two sides against each other
        self._block_bytes = [(index, self._bytes_of(names)) for index, _, names in self._alike]
        chores = itertools.chain(*(buffer.map_pages() for buffer in buffers.values()))
        threading.Thread(target=_watch, args=[weakref.ref(self), chores], daemon=True).start()

    def _read_rows(self, buffers: _Buffers, names: list[str], arriving: Form) -> Iterator[moves.Move]:
        caches, form = [self._own.caches[name] for name in names], self._own.layers[names[0]]
        _, heads, block_size, _ = caches[0].shape
        _, peer_heads, peer_size, _ = self._layers[names[0]]["shape"]
        if peer_size * self._own.block_size != block_size * self.peer.block_size:
            raise ValueError(f"its blocks of {names[0]} hold {peer_size} tokens")
        self._add_route(arriving, peer_size, form, block_size)
        for rank, theirs, ours in self._ranks.shares(peer_heads, heads, may_repeat=1 in (peer_heads, heads)):
            sources = [buffers[rank].view(name, caches[0].dtype) for name in names]
            options = {"heads": range(peer_heads)[theirs], "destination_head": ours.start}
            yield moves.of_attention(sources, arriving, caches, form, **options)

    def _read_state(self, buffers: _Buffers, names: list[str]) -> Iterator[moves.Move]:
        caches, parts = [self._own.caches[name] for name in names], self._own.state_parts[names[0]]
        if not parts:
            raise ValueError(f"kvpack does not know the parts of the state of {names[0]}")
        peer_parts = self._layers[names[0]]["parts"]
        for at, sizes in enumerate(zip(peer_parts, parts, strict=True)):
            # Ranks may repeat a part of the convolution's state, but not the matrices, which come last.
            for rank, theirs, ours in self._ranks.shares(*sizes, may_repeat=at < len(parts) - 1):
                pages = [buffers[rank].view(name, caches[0].dtype) for name in names]
                yield moves.of_bytes(pages, _after(peer_parts[:at], theirs), caches, _after(parts[:at], ours))

    def _convert(self, load: Load, end: int) -> int:
        if not (reads := self._reads):
            raise Refusal(self.peer, "memory", "it has ended", "send the request again")
        for index, read in reads:
            group, blocks, sources = self._own.groups[index], load.blocks[index], load.peer_blocks[index]
            if not group.is_by_token:
                read(sources, blocks[: len(sources)])
            elif blocks:  # both lists start at the prompt's first token, so their block sizes may be any
                table = [NULL] * (load.table_lengths[group.position] - len(blocks)) + blocks
                read(sources, table, num_tokens=end, null_block=(NULL, NULL))
        self._convert_states(load)
        return sum(len(load.blocks[index]) * size for index, size in self._block_bytes)

    def let_go_if_ended(self) -> bool:
        """Gives whether the peer has ended. Its memory is freed once no decoder refers to it."""
        if not all(map(is_standing, self._seals)):
            self._reads = []
        return not self._reads


def _after(parts: list[int], share: slice) -> slice:
    return slice(sum(parts) + share.start, sum(parts) + share.stop)


def _watch(reference: "weakref.ref[SameHostConversion]", chores: Iterator[bool]) -> None:
    """An idle server takes no steps in which it could notice a peer's end."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # off the one core to which vLLM pins its worker
    while (conversion := reference()) and not conversion.let_go_if_ended():
        del conversion
        if not next(chores, False):
            time.sleep(_WATCH_SECONDS)
