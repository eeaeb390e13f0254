"""Converts a peer's blocks straight out of its shared host buffer, so that NIXL moves no bytes."""

import itertools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import kvpack

from .admission import Admission
from .conversion import Conversion, described, route
from .pairing import NULL, Load, Pairing
from .ranks import Ranks
from .shared_buffer import PeerBuffer, is_standing
from .sides import Form, Refusal, Server

_WATCH_SECONDS = 1.0
_Buffers = dict[int, PeerBuffer]  # by the peer's rank


class SameHostConversion(Conversion):
    """Making one raises unless the peer's memory is here, and holds all that this rank needs."""

    way = "shared_memory"

    def __str__(self) -> str:
        return f"{super().__str__()}; read from shared memory"

    def _prepare(self, own: Server, admission: Admission) -> None:
        self._own, self._ranks = own, Ranks(own.rank, own.tensor_ranks, self.peer.tensor_ranks)
        buffers = {rank: PeerBuffer(self.peer, rank) for rank in self._ranks.of_peer()}
        self._seals = [buffer.seal for buffer in buffers.values()]
        self._layers, *others = (buffer.layers for buffer in buffers.values())
        if any(layers != self._layers for layers in others):
            raise ValueError("its ranks differ")
        if self._layers.keys() != {name for group in own.groups for name in group.layers}:
            raise ValueError("it has other layers")
        self.pairing, alike = Pairing(own, self.peer, is_shared=True), defaultdict(list)
        for index, group in enumerate(own.groups):
            for name in group.layers:
                if self._layers[name]["group"] != index:
                    raise ValueError("its layers are in other cache groups")
                forms = admission.arriving.get(name), own.layers.get(name)
                alike[index, forms, own.caches[name].shape].append(name)

        # Each is a call to the core that lacks only its blocks. Only these keep the peer's memory attached.
        self._reads: list[tuple[int, partial[None]]] = []
        for (index, (arriving, _), _), names in alike.items():
            reads = self._attention(buffers, names, arriving) if arriving else self._state(buffers, names)
            self._reads += [(index, read) for read in reads]
        for _, read in self._reads:
            read([], [])  # the core checks the two sides against each other
        self._block_bytes = [sum(own.caches[name][0].nbytes for name in group.layers) for group in own.groups]
        chores = itertools.chain(*(buffer.map_pages() for buffer in buffers.values()))
        threading.Thread(
            target=_watch, args=[weakref.ref(self), chores], name="kvpack-peer", daemon=True
        ).start()

    def _attention(self, buffers: _Buffers, names: list[str], arriving: Form) -> Iterator[partial[None]]:
        caches, form = [self._own.caches[name] for name in names], self._own.layers[names[0]]
        _, heads, block_size, _ = caches[0].shape
        _, peer_heads, peer_size, _ = self._layers[names[0]]["shape"]
        if peer_size * self._own.block_size != block_size * self.peer.block_size:
            raise ValueError(f"its blocks of {names[0]} hold {peer_size} tokens")
        self._routes.add(route(arriving, peer_size, form, block_size))
        cast: Any = "round" if arriving.dtype != form.dtype else None
        dtype = getattr(torch, arriving.dtype) if cast else caches[0].dtype
        for rank, theirs, ours in self._ranks.shares(peer_heads, heads, may_repeat=1 in (peer_heads, heads)):
            source = described([buffers[rank].view(name, dtype) for name in names], arriving.layout)
            options: Any = {"heads": range(peer_heads)[theirs], "destination_head": ours.start, "cast": cast}
            yield partial(kvpack.convert, source, described(caches, form.layout), **options)

    def _state(self, buffers: _Buffers, names: list[str]) -> Iterator[partial[None]]:
        caches, parts = [self._own.caches[name] for name in names], self._own.state_parts[names[0]]
        if not parts:
            raise ValueError(f"kvpack does not know the parts of the state of {names[0]}")
        peer_parts = self._layers[names[0]]["parts"]
        for at, sizes in enumerate(zip(peer_parts, parts, strict=True)):
            # Ranks may repeat a part of the convolution's state, but not the matrices, which come last.
            for rank, theirs, ours in self._ranks.shares(*sizes, may_repeat=at < len(parts) - 1):
                pages = [buffers[rank].view(name, caches[0].dtype) for name in names]
                yield partial(
                    kvpack.convert, _bytes(pages, peer_parts, at, theirs), _bytes(caches, parts, at, ours)
                )

    def _convert(self, load: Load, end: int) -> int:
        if not (reads := self._reads):
            raise Refusal(self.peer, "memory", "it has ended", "send the request again")
        for index, read in reads:
            group, blocks, sources = self._groups[index], load.blocks[index], load.peer_blocks[index]
            if not group.is_by_token:
                read(sources, blocks[: len(sources)], threads="openmp")
            elif blocks:  # both lists start at the prompt's first token, so their block sizes may be any
                table = [NULL] * (load.table_lengths[group.position] - len(blocks)) + blocks
                read(sources, table, num_tokens=end, null_block=(NULL, NULL), threads="openmp")
        self._transpose(load)
        return sum(len(blocks) * size for blocks, size in zip(load.blocks, self._block_bytes, strict=True))

    def let_go_if_ended(self) -> bool:
        """Gives whether the peer has ended. Its memory is freed once no decoder refers to it."""
        if not all(map(is_standing, self._seals)):
            self._reads = []
        return not self._reads


def _bytes(pages: list[Any], parts: list[int], at: int, share: slice) -> kvpack.Cache:
    """A share of one part of each layer's pages of state, as blocks of one token."""
    rows = [page.view(torch.uint8).view(len(page), 1, -1) for page in pages]
    return kvpack.Cache.latent([row.narrow(2, sum(parts[:at]), parts[at])[..., share] for row in rows])


def _watch(reference: "weakref.ref[SameHostConversion]", chores: Iterator[bool]) -> None:
    """An idle server takes no steps in which it could notice a peer's end."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # off the one core to which vLLM pins its worker
    while (conversion := reference()) and not conversion.let_go_if_ended():
        del conversion
        if not next(chores, False):
            time.sleep(_WATCH_SECONDS)
