"""Address space as large as the KV cache, whose pages are resident only while they are in use."""

import ctypes
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_MAP_NORESERVE, _MADV_POPULATE_WRITE = 0x4000, 23
_libc = ctypes.CDLL(None)


class SparseCopy:
    """It has the shapes, strides and sharing of `caches`, and starts as zeros."""

    def __init__(self, caches: dict[str, Any], num_blocks: int) -> None:
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in caches.values()}
        self._bytes = {address: _reserve(storage.nbytes()) for address, storage in storages.items()}
        self.caches = {name: self.view_of(cache) for name, cache in caches.items()}
        runs = set()  # each layer's address, and the distance between its blocks and their size, in bytes
        for cache in self.caches.values():
            for each in cache.unbind(1) if cache.stride(1) > cache.stride(0) else [cache]:  # or of each head
                stride = each.stride(0) * each.element_size() * len(each) // num_blocks
                runs.add((each.data_ptr(), stride, each.nbytes // num_blocks))
        self._starts, self._strides, self._sizes = np.array(list(runs)).T[..., None]

    def view_of(self, tensor: Any) -> Any:
        """Of any view of the caches."""
        elements = self._bytes[tensor.untyped_storage().data_ptr()].view(tensor.dtype)
        return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def commit(self, blocks: list[int]) -> None:
        """Faster than a fault for each page. Linux takes this hint from 5.14 on."""
        for start, size in self._whole_pages(blocks):
            _libc.madvise(start, size, _MADV_POPULATE_WRITE)

    def release(self, blocks: list[int]) -> None:
        for start, size in self._whole_pages(blocks):
            _libc.madvise(start, size, mmap.MADV_DONTNEED)

    def resident_share(self) -> float:
        pages = [np.zeros(len(each) // mmap.PAGESIZE, np.uint8) for each in self._bytes.values()]
        for each, flags in zip(self._bytes.values(), pages, strict=True):
            _libc.mincore(ctypes.c_void_p(each.data_ptr()), ctypes.c_size_t(len(each)), flags.ctypes)
        return float((np.concatenate(pages) & 1).mean())

    def _whole_pages(self, blocks: list[int]) -> Iterator[tuple[ctypes.c_void_p, ctypes.c_size_t]]:
        """The runs of pages that hold nothing but these blocks."""
        if not blocks:
            return
        starts = self._starts + self._strides * np.array(blocks)
        order = starts.argsort(axis=None)
        starts, ends = starts.ravel()[order], np.maximum.accumulate((starts + self._sizes).ravel()[order])
        gaps = starts[1:] > ends[:-1]
        for start, end in np.c_[starts[np.r_[True, gaps]], ends[np.r_[gaps, True]]].tolist():
            first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if first < last:
                yield ctypes.c_void_p(first), ctypes.c_size_t(last - first)


def _reserve(size: int) -> Any:
    pages = mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    # A huge page would hold dozens of idle blocks, and a core dump users' prompts.
    for advice in (mmap.MADV_NOHUGEPAGE, mmap.MADV_DONTDUMP):
        _libc.madvise(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory)), advice)
    return memory
