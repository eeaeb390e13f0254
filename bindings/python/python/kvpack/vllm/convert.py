"""The one conversion. Every way into a cache, and a store's way out, runs a `Move`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import kvpack
from kvpack._native import _tile_shapes

from .formats import NULL, LayerFormat

_Describe = Callable[[list[Any]], kvpack.Cache]


class Move:
    """A call to the core for layers of one shape, which lacks only its blocks or slots."""

    def __init__(
        self,
        sources: list[Any],
        destinations: list[Any],
        describe: tuple[_Describe, _Describe],
        needs_scratch: bool = False,
        **options: Any,
    ) -> None:
        self._layers, self._describe = list(zip(sources, destinations, strict=True)), describe
        # No kernel converts blocks where they lie on a device.
        has_scratch = _are_one(sources, destinations) and (needs_scratch or not sources[0].is_cpu)
        self._sides = None if has_scratch else (describe[0](sources), describe[1](destinations))
        heads = options.get("heads", range(destinations[0].shape[1]))
        self._block_bytes = len(destinations) * len(heads) * int(destinations[0][0, 0].nbytes)
        self._options = options

    def __call__(self, *blocks: Sequence[int], **request: Any) -> int:
        """Gives the bytes of the blocks that it wrote."""
        request = {"threads": "openmp"} | self._options | request
        if self._sides:
            kvpack.convert(*self._sides, *blocks, **request)
        for source, destination in () if self._sides else self._layers:  # one by one, for a small scratch
            ratio = len(source) // len(destination)
            pages = [block * ratio + part for block in blocks[0] for part in range(ratio)]
            sides = self._describe[0]([source[pages]]), self._describe[1]([destination])
            kvpack.convert(*sides, range(len(pages)), blocks[0], **request)
        return self._block_bytes * sum(block != NULL for ids in blocks[-1:] for block in ids)


def of_attention(
    sources: list[Any], old: LayerFormat, destinations: list[Any], new: LayerFormat, *heads: slice
) -> Move:
    """Each layer as vLLM views it: [blocks, heads, block_size, key and value]. `heads` are each side's."""
    theirs, ours = heads or (slice(0, old.heads), slice(0, new.heads))
    options: dict[str, Any] = {"heads": range(old.heads)[theirs], "destination_head": ours.start}
    ratios = torch.ones(2, 1, old.heads, dtype=torch.float32)
    if old.scales:
        ratios[:, 0, theirs] = torch.tensor(old.scales)[:, theirs] / torch.tensor(new.scales)[:, ours]
    if old.dtype != new.dtype or (ratios != 1).any():
        options["cast"] = kvpack.Rescale(*ratios.tolist()) if old.scales else "round"
        sources = [each.view(getattr(torch, old.dtype)) for each in sources]
        destinations = [each.view(getattr(torch, new.dtype)) for each in destinations]
    describe = partial(rows, layout=old.layout), partial(rows, layout=new.layout)
    # A ROCm page has all heads' keys before their values, which cannot be changed in place.
    return Move(sources, destinations, describe, needs_scratch=old.layout == "rocm", **options)


def of_bytes(sources: list[Any], theirs: slice, destinations: list[Any], ours: slice) -> Move:
    """A part of each page of recurrent state."""
    sides = [_bytes(it)[..., theirs] for it in sources], [_bytes(it)[..., ours] for it in destinations]
    return Move(*sides, (kvpack.Cache.latent, kvpack.Cache.latent))


def of_state(
    sources: list[Any], destinations: list[Any], matrices: Any | None, from_order: str = "plain"
) -> list[Move]:
    """Whole pages. If they end in `matrices`, shaped as in the plain order, those are transposed."""
    is_in_place, whole = _are_one(sources, destinations), slice(None)
    if matrices is None:
        return [] if is_in_place else [of_bytes(sources, whole, destinations, whole)]
    if not (is_in_place or destinations[0].is_cpu):  # or the values below would have to be pinned
        copy = of_state(sources, destinations, None)
        return [*copy, *of_state(destinations, destinations, matrices, from_order)]
    shape = (matrices if from_order == "plain" else matrices.mT).shape
    rest, stand_ins = slice(-matrices[0].nbytes), dict[int, list[Any]]()

    def tails(pages: list[Any]) -> list[Any]:
        ends = (_bytes(page)[:, 0, rest.stop :].view(matrices.dtype) for page in pages)
        return [end.unflatten(1, shape[1:]) for end in ends]

    def as_keys(keys: list[Any], layout: str) -> kvpack.Cache:
        """Packing keys into `vec` transposes them. They need values too, in place the same on both sides."""
        values = [each.new_empty(*each.shape[:-1], 1) for each in keys]
        values = stand_ins.setdefault(keys[0].data_ptr(), values) if keys[0].is_cpu else values
        return kvpack.Cache.split(keys, values, order="head-major", layout=layout)

    describe = partial(as_keys, layout="plain"), partial(as_keys, layout="vec")
    transpose = Move(tails(sources), tails(destinations), describe)
    return [transpose] if is_in_place else [of_bytes(sources, rest, destinations, rest), transpose]


def _are_one(sources: list[Any], destinations: list[Any]) -> bool:
    return bool(sources[0].data_ptr() == destinations[0].data_ptr())


def _bytes(pages: Any) -> Any:
    return pages.view(torch.uint8).view(len(pages), 1, -1)


def rows(caches: list[Any], layout: str) -> kvpack.Cache:
    if layout != "rocm":
        return kvpack.Cache.fused(caches, order="head-major", layout=layout, key_dim=caches[0].shape[-1] // 2)
    _, heads, block_size, row = caches[0].shape
    keys, values = (
        [cache.view(len(cache), 2, heads, *shape)[:, half] for cache in caches]
        for half, shape in enumerate(_tile_shapes("rocm", caches[0].dtype, block_size, row // 2))
    )
    return kvpack.Cache.split(keys, values, order="head-major", layout="rocm")
