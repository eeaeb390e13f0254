"""The host memory that NIXL moves in place of an accelerator's."""

import mmap
from typing import Any

import torch

from .settings import BadSetting
from .shared_buffer import OwnBuffer

# In these orders a layer is an array of pages, and layers of different groups share such arrays.
_PAGED_BY_LAYER = ("LBHNC", "LBNHC")


def allocate(
    caches: dict[str, Any], pages: dict[str, Any], order: str, for_same_host: bool
) -> tuple[dict[str, Any], OwnBuffer | None]:
    """One mapping, in which layers share memory and pad their pages as `caches` do, and so as a peer's do.

    `pages` has one block of each layer, with its axes in the buffer's `order`.
    """
    places, sizes, is_shared = {}, dict[object, int](), order in _PAGED_BY_LAYER
    for name, cache in caches.items():
        region, stride = places[name] = (
            (cache.data_ptr(), cache.stride(0)) if is_shared else (name, pages[name].numel())
        )
        sizes[region] = max(sizes.get(region, 0), len(cache) * stride * cache.element_size())

    regions, start = {}, 0
    memory, shared = _map(sum(map(_in_whole_pages, sizes.values())), for_same_host)
    for region, size in sizes.items():  # NIXL takes a region's extent from its tensor's storage
        regions[region] = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
        start += _in_whole_pages(size)
    return {
        name: regions[region]
        .view(caches[name].dtype)
        .as_strided(caches[name].shape, (stride, *pages[name].stride()[1:]))
        for name, (region, stride) in places.items()
    }, shared


def describe(buffers: dict[str, Any]) -> str:
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in buffers.values()}
    return _gibibytes(sum(sizes.values()))


def _map(size: int, for_same_host: bool) -> tuple[Any, OwnBuffer | None]:
    try:
        shared = OwnBuffer(size) if for_same_host else None
        return shared.memory if shared else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), shared
    except OSError as error:
        kind, remedy = "host buffer", "set a smaller --kv-cache-memory-bytes"
        if for_same_host:
            kind = "host buffer in shared memory"
            remedy += ", or allow more: see the container's memory limit, kernel.shmmax and kernel.shmall"
        cause = f"kvpack cannot allocate a {kind} of {_gibibytes(size)}, the size of the KV cache ({error})"
        raise BadSetting(f"{cause}. To fix it, {remedy}.") from None


def _in_whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
