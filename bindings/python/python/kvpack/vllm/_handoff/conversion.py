"""Turns the blocks that arrived from one peer into those that attention reads, where they lie."""

from collections import defaultdict
from typing import Any

import torch

import kvpack
from kvpack._native import _tile_shapes

from .admission import Admission
from .pairing import Load, Pairing
from .sides import Form, Refusal, Server


class Conversion:
    way = "nixl"  # by which the blocks come, as the metrics name it

    def __init__(self, own: Server, admission: Admission) -> None:
        self.peer, self._groups, self._routes = admission.peer, own.groups, set[str]()
        self._transposes = [
            (index, _Transpose(matrices))
            for index, group in enumerate(own.groups)
            if (matrices := [view for name, view in admission.matrices.items() if name in group.layers])
        ]
        self._prepare(own, admission)

    def __str__(self) -> str:
        return "; ".join(sorted(self._routes) + ["recurrent state transposed"] * bool(self._transposes))

    def run(self, load: Load) -> int:
        """Gives the bytes written."""
        return self._convert(load, min(load.end, load.peer_tokens or load.end))

    def _prepare(self, own: Server, admission: Admission) -> None:
        self.pairing, alike = Pairing(own, self.peer), defaultdict(list)
        for index, group in enumerate(own.groups):
            for name in filter(admission.arriving.__contains__, group.layers):
                forms, cache = (admission.arriving[name], own.layers[name]), own.caches[name]
                alike[index, forms, cache.shape].append(cache)
        try:
            self._calls = [(key[0], _Call(each, *key[1], self.pairing.ratio)) for key, each in alike.items()]
        except (RuntimeError, ValueError) as error:
            cause = f"this cache cannot be read as blocks of the peer's ({error})"
            raise Refusal(self.peer, "block_size", cause, "give both the same --block-size") from None
        self._routes |= {call.route for _, call in self._calls}

    def _convert(self, load: Load, end: int) -> int:
        written = 0
        for index, call in self._calls:
            group, blocks = self._groups[index], load.blocks[index]
            first = (load.table_lengths[group.position] - len(blocks)) * group.block_size
            written += call.run(blocks, end - first)
        return written + self._transpose(load)

    def _transpose(self, load: Load) -> int:
        return sum(transpose.run(load.blocks[index]) for index, transpose in self._transposes)


class _Call:
    """A group's layers of one shape and one pair of forms."""

    def __init__(self, caches: list[Any], arriving: Form, own: Form, ratio: int) -> None:
        _, heads, self._block_size, row = caches[0].shape
        self._caches, self._layout, self._ratio = caches, own.layout, ratio
        self._only_the_tail = arriving == own and ratio == 1
        self._block_bytes: int = len(caches) * caches[0][0].nbytes
        self._cast: Any = "round" if arriving.dtype != own.dtype else None
        dtype = getattr(torch, arriving.dtype) if self._cast else caches[0].dtype
        peer_size = self._block_size // ratio
        self._as_written = [cache.view(dtype).view(-1, heads, peer_size, row) for cache in caches]
        self._destination = described(caches, own.layout)
        self._source = None if arriving.layout == "rocm" else described(self._as_written, arriving.layout)
        self.route = route(arriving, peer_size, own, self._block_size)

    def run(self, blocks: list[int], num_tokens: int) -> int:
        if self._only_the_tail:
            full, num_tokens = divmod(num_tokens, self._block_size)
            blocks = blocks[full:]
        options = {"num_tokens": num_tokens, "cast": self._cast, "threads": "openmp"}
        if blocks and self._source:
            kvpack.convert(self._source, self._destination, blocks, **options)
        elif blocks:
            # A ROCm page has all heads' keys before their values, which cannot be changed in place.
            pages = [block * self._ratio + part for block in blocks for part in range(self._ratio)]
            for written, cache in zip(self._as_written, self._caches, strict=True):
                source, destination = described([written[pages]], "rocm"), described([cache], self._layout)
                kvpack.convert(source, destination, range(len(pages)), blocks, **options)
        return len(blocks) * self._block_bytes


class _Transpose:
    """A group's matrices of recurrent state. Packing keys into `vec` transposes them."""

    def __init__(self, matrices: list[Any]) -> None:
        # A cache must have values too. `vec` leaves them as they are.
        values = [each.new_empty(*each.shape[:-1], 1) for each in matrices]
        self._block_bytes: int = sum(each[0].nbytes for each in matrices)
        self._source = kvpack.Cache.split(matrices, values, order="head-major")
        self._destination = kvpack.Cache.split(matrices, values, order="head-major", layout="vec")

    def run(self, blocks: list[int]) -> int:
        kvpack.convert(self._source, self._destination, blocks, threads="openmp")
        return len(blocks) * self._block_bytes


def route(arriving: Form, peer_size: int, own: Form, block_size: int) -> str:
    """For the log."""
    cast = f", rounding {arriving.dtype} to {own.dtype}" if arriving.dtype != own.dtype else ""
    return f"{arriving.layout} of {peer_size} tokens to {own.layout} of {block_size}{cast}"


def described(caches: list[Any], layout: str) -> kvpack.Cache:
    """Layers of one shape, each as vLLM views it: [blocks, heads, block_size, key and value]."""
    if layout != "rocm":
        return kvpack.Cache.fused(caches, order="head-major", layout=layout)
    _, heads, block_size, row = caches[0].shape
    keys, values = (
        [cache.view(len(cache), 2, heads, *shape)[:, half] for cache in caches]
        for half, shape in enumerate(_tile_shapes("rocm", caches[0].dtype, block_size, row // 2))
    )
    return kvpack.Cache.split(keys, values, order="head-major", layout="rocm")
