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
    def __init__(self, own: Server, admission: Admission) -> None:
        self.peer, self.pairing = admission.peer, Pairing(own, admission.peer)
        self._groups, alike = own.groups, defaultdict(list)
        for index, group in enumerate(own.groups):
            for name in filter(admission.arriving.__contains__, group.layers):
                forms, cache = (admission.arriving[name], own.layers[name]), own.caches[name]
                alike[index, forms, cache.shape].append(cache)
        try:
            self._calls = [(key[0], _Call(each, *key[1], self.pairing.ratio)) for key, each in alike.items()]
        except (RuntimeError, ValueError) as error:
            cause = f"this cache cannot be read as blocks of the peer's ({error})"
            raise Refusal(self.peer, "block_size", cause, "give both the same --block-size") from None
        self._transposes = [
            (index, _Transpose(matrices))
            for index, group in enumerate(own.groups)
            if (matrices := [view for name, view in admission.matrices.items() if name in group.layers])
        ]

    def __str__(self) -> str:
        forms = sorted({call.description for _, call in self._calls})
        return "; ".join(forms + ["recurrent state transposed"] * bool(self._transposes))

    def run(self, load: Load) -> int:
        """Gives the bytes written."""
        written, end = 0, min(load.end, load.peer_tokens or load.end)
        for index, call in self._calls:
            group, blocks = self._groups[index], load.blocks[index]
            first = (load.table_lengths[group.position] - len(blocks)) * group.block_size
            written += call.run(blocks, end - first)
        return written + sum(transpose.run(load.blocks[index]) for index, transpose in self._transposes)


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
        self._destination = _fused(caches, own.layout)
        self._source = None if arriving.layout == "rocm" else _fused(self._as_written, arriving.layout)
        self.description = f"{arriving.layout} of {peer_size} tokens to {own.layout} of {self._block_size}"
        self.description += f", rounding {arriving.dtype} to {own.dtype}" if self._cast else ""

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
                source, destination = _rocm(written[pages]), _fused([cache], self._layout)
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


def _fused(caches: list[Any], layout: str) -> kvpack.Cache:
    return kvpack.Cache.fused(caches, order="head-major", layout=layout)


def _rocm(pages: Any) -> kvpack.Cache:
    count, heads, block_size, row = pages.shape
    halves = pages.view(count, 2, heads, -1).unbind(1)
    shapes = _tile_shapes("rocm", pages.dtype, block_size, row // 2)
    keys, values = (half.unflatten(-1, shape) for half, shape in zip(halves, shapes, strict=True))
    return kvpack.Cache.split(keys, values, order="head-major", layout="rocm")
