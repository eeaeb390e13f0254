"""The host memory that NIXL moves in place of an accelerator's.

vLLM's own does not serve a hybrid cache, whose groups share memory, pad their pages and may count blocks in
different units. It also copies all groups' blocks in every layer, and so one's stale bytes over another's.
"""

import mmap
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

import kvpack
from kvpack import _device
from kvpack._device.registration import register

from .. import fixes
from ..formats import NULL, LayerFormat, LocalCache
from ..report import logger
from ..settings import BadSetting
from .saver import Saver
from .shared_memory import OwnBuffer

# In these orders a layer is an array of pages, and layers of different groups share such arrays.
_PAGED_BY_LAYER = ("LBHNC", "LBNHC")
_PIECE_PAGES = 1 << 16
_CGROUP = Path("/sys/fs/cgroup")
# Of a container's memory under cgroup v2 and v1: its limit, its use, and the prefix of its statistics.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
)


def install(nixl: Any, own: LocalCache) -> OwnBuffer | None:
    """Before the caches are registered. Gives the buffer if it is in shared memory."""
    # vLLM chooses the order inside a page.
    nixl.initialize_host_xfer_buffer({name: cache[:1] for name, cache in own.caches.items()})
    buffers, shared = _allocate(own, nixl.host_xfer_buffers, nixl.host_buffer_kv_cache_layout)

    def copy_to_the_device(_: str, load: Any) -> None:
        for group, blocks in zip(own.groups, load.local_physical_block_ids, strict=True):
            if blocks:
                layers = {name: buffers[name] for name in group.layers if name in buffers}
                with gpu_sync_allowed():
                    nixl.copy_blocks(layers, nixl.device_kv_caches, blocks, blocks, "h2d")

    nixl.initialize_host_xfer_buffer = lambda *_, **__: setattr(nixl, "host_xfer_buffers", buffers)
    nixl.sync_recved_kv_to_device = copy_to_the_device
    return shared


def fill_with_kvpack(nixl: Any, own: LocalCache, saver: Saver | None) -> dict[str, LayerFormat]:
    """After the caches are registered. Gives the formats in which peers will find the layers."""
    layout, caches, buffers = own.settings.send_layout, nixl.device_kv_caches, own.host_buffers
    if not saver:
        if layout != "plain":
            logger.warning("kvpack_send_layout has no effect, since this server has no host buffer")
        return own.layers
    failure = register(nixl, list(buffers.values()), next(iter(caches.values())).device)
    staged_before = _device.taken["staged"]

    if layout != "plain" and (why := _why_it_cannot_pack(own, nixl.host_buffer_kv_cache_layout)):
        raise BadSetting(f"kvpack_send_layout is {layout!r}, but {why}")
    with fixes.compiling_unwatched():  # this checks the caches, and compiles the kernel
        for group in own.groups:
            saver.copy(dict.fromkeys(group.layers, (NULL,)))
    why = failure or "the direct kernel does not cover these caches"
    way = f"staged, since {why}" if _device.taken["staged"] > staged_before else "direct"
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in buffers.values()}
    size = f"{sum(map(len, storages.values())) / 2**30:.2f} GiB, {'not pinned' if failure else 'pinned'}"
    line = "kvpack %s fills the host buffer: layout %s, %s. It takes %s."
    logger.info(line, kvpack.__version__, layout, way, size)
    return {name: it if layout == "plain" else it._replace(layout=layout) for name, it in own.layers.items()}


def _why_it_cannot_pack(own: LocalCache, order: str) -> str | None:
    for name, each in own.layers.items():
        if each.layout != "plain" or each.dims[0] != each.dims[1]:
            return f"{each.backend} does not hold {name} as plain rows of like keys and values"
    if own.pushes:
        return "the connector pushes"
    return None if order == "LBHNC" else f"the host buffer is {order}, and packed blocks need LBHNC"


def _allocate(own: LocalCache, pages: dict[str, Any], order: str) -> tuple[dict[str, Any], OwnBuffer | None]:
    """One mapping, in which layers share memory and pad their pages as the caches do, and so as a peer's do.

    `pages` has one block of each layer, with its axes in the buffer's `order`.
    """
    caches, places, sizes = own.caches, {}, dict[object, int]()
    for name, cache in caches.items():
        paged = cache.data_ptr(), cache.stride(0)
        region, stride = places[name] = paged if order in _PAGED_BY_LAYER else (name, pages[name].numel())
        sizes[region] = max(sizes.get(region, 0), len(cache) * stride * cache.element_size())

    regions, start = {}, 0
    memory, shared = _map(sum(map(_in_whole_pages, sizes.values())), own)
    for region, size in sizes.items():  # NIXL takes a region's extent from its tensor's storage
        regions[region] = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
        start += _in_whole_pages(size)
    return {
        name: regions[region]
        .view(caches[name].dtype)
        .as_strided(caches[name].shape, (stride, *pages[name].stride()[1:]))
        for name, (region, stride) in places.items()
    }, shared


def _map(size: int, own: LocalCache) -> tuple[Any, OwnBuffer | None]:
    _check_the_room(size, size)
    shared = None
    if own.settings.same_host and not own.pushes:
        try:
            shared = OwnBuffer(size)
            logger.info("kvpack shares the host buffer with this user's decoders on this host")
        except OSError as error:
            logger.info("kvpack cannot share the host buffer (%s): see kernel.shmmax and shmall", error)
    memory = shared.memory if shared else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if not shared:
        memory.madvise(mmap.MADV_DONTDUMP)  # it holds users' prompts
    pages = torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE]
    for start in range(0, len(pages), _PIECE_PAGES):  # while other ranks take theirs
        _check_the_room(size, size - start * mmap.PAGESIZE)
        pages[start : start + _PIECE_PAGES] = 0
    return memory, shared


def _check_the_room(size: int, needed: int) -> None:
    """Linux would grant too much, and then kill a process. It can take back the pages of files."""
    room: int = psutil.virtual_memory().available
    for limit_file, used_file, prefix in _CGROUP_FILES:
        if (path := _CGROUP / limit_file).exists() and (limit := path.read_text().strip()) != "max":
            stats = dict(map(str.split, path.with_name("memory.stat").read_text().splitlines()))
            files = sum(int(stats.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
            room = min(room, int(limit) - int((_CGROUP / used_file).read_text()) + files)
    if needed > room:
        cause = f"kvpack cannot allocate a host buffer of {size / 2**30:.2f} GiB, the size of the KV cache"
        remedy = "set a smaller --kv-cache-memory-bytes, or raise the container's memory limit"
        raise BadSetting(f"{cause}: {(needed - room) / 2**30:.2f} GiB are lacking. To fix it, {remedy}.")


def _in_whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
