"""Gives a hybrid cache a host buffer that peers can read, and fills and empties it group by group.

The bug: a hybrid cache's groups share memory, pad their pages and may count blocks in different units. vLLM
gives each layer an unpadded buffer of its own, which matches no peer or stops the server. It also copies the
blocks of all groups in every layer, and so one group's stale bytes over another's.
Releases: 0.31 to 0.35 for the buffer, 0.31 to 0.33 for the copy to the device, and all for the copy from it.
This file can go when `test_vllm_alone_copies_the_blocks_of_all_groups` fails on the oldest supported release.
The allocation then stays, since it is smaller than vLLM's.
"""

import pkgutil
from collections.abc import Collection
from typing import Any

from .._adapter import names
from .._handoff import host_buffer
from .._handoff.receiver import Receiver
from .._handoff.shared_buffer import OwnBuffer
from .._handoff.sides import Group


def install(
    worker: names.HostBuffer, caches: dict[str, Any], groups: list[Group], for_same_host: bool
) -> OwnBuffer | None:
    """Before the caches are registered. Gives the buffer if it is in shared memory."""
    names.Copy.of(), names.StepSaves.of(pkgutil.resolve_name(names.StepSaves.at)())
    syncs = names.Syncs.of()
    if not worker.use_host_buffer:
        return None
    # vLLM chooses the order inside a page.
    worker.initialize_host_xfer_buffer({name: cache[:1] for name, cache in caches.items()})
    pages, order = worker.host_xfer_buffers, worker.host_buffer_kv_cache_layout
    buffers, shared = host_buffer.allocate(caches, pages, order, for_same_host)
    stock_save = worker.save_kv_to_host

    def copy(sources: Any, destinations: Any, requests: Collection[names.Copy], direction: str) -> None:
        for index, group in enumerate(groups):
            if blocks := [block for each in requests for block in each.local_physical_block_ids[index]]:
                layers = {name: sources[name] for name in group.layers if name in sources}
                with syncs.gpu_sync_allowed():
                    worker.copy_blocks(layers, destinations, blocks, blocks, direction)

    def save(step: Any) -> None:
        # vLLM's own method is left only to work out the ids of each group's kernel.
        copy_blocks, worker.copy_blocks = worker.copy_blocks, lambda *_: None
        try:
            stock_save(step)
        finally:
            worker.copy_blocks = copy_blocks
        copy(worker.device_kv_caches, buffers, step.reqs_to_save.values(), "d2h")

    worker.initialize_host_xfer_buffer = lambda *_, **__: setattr(worker, "host_xfer_buffers", buffers)
    worker.save_kv_to_host = save
    worker.sync_recved_kv_to_device = lambda _, load: copy(buffers, worker.device_kv_caches, [load], "h2d")
    return shared


def leave_to_the_conversion(worker: names.HostBuffer, receiver: Receiver) -> None:
    """Packed blocks are unpacked on their way to the device, in place of the copy."""
    copy = worker.sync_recved_kv_to_device
    worker.sync_recved_kv_to_device = lambda name, load: (
        None if receiver.conversion_of(name) else copy(name, load)
    )
