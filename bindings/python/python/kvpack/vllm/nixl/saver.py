"""Copies a step's blocks to the host buffer, some layers at a time, while the device computes the next.

A thread with a stream of its own makes the copies, in order, so that the worker can go on to its next step.
A ticket goes out only after the scheduler has waited for its step's `Save`. The next step may
meanwhile overwrite a block that is being copied, but any request that needs such a block saves it again.
Few copies are made, because each takes Python's lock from the worker.
"""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

import kvpack
from kvpack._device.stage import queued

from .. import convert, fixes
from ..formats import LocalCache
from ..tickets.orders import Save

_THREADS = 16  # for the staged way; a GPU worker is forked, so it has no OpenMP team
_LEAST_BYTES = 32 << 20  # which the link moves in the time that starting a copy takes from the worker


class Saver:
    def __init__(self, nixl: Any, own: LocalCache) -> None:
        self._nixl, self._own, self._caches = nixl, own, nixl.device_kv_caches
        self._device = next(iter(self._caches.values())).device
        self._module = torch.get_device_module(self._device)
        self._stream = self._module.Stream(self._device, priority=-1)
        # A new thread would otherwise make a context on the first GPU.
        self._thread = ThreadPoolExecutor(1, "kvpack-saver", self._module.set_device, (self._device,))
        self._page_bytes = {name: cache[0].nbytes for name, cache in self._caches.items()}
        self._step: Any = None
        self._blocks: dict[str, tuple[int, ...]] = {}  # the step's, by layer
        self._unsaved: set[str] = set()
        self._written: set[str] = set()  # those of them whose writes have been queued
        self._save = Save()
        self._latest: Future[None] | None = None

    def layer_is_written(self, step: Any, name: str) -> None:
        """Each copy takes half of the layers that are left, so there are few, and the last is short."""
        if name not in self._blocks_of(step):
            return
        self._unsaved.add(name)  # again, if it is a draft model's or its batch is split
        self._written.add(name)
        sizes = (len(self._blocks[each]) * self._page_bytes[each] for each in self._written)
        if 2 * len(self._written) >= len(self._unsaved) and sum(sizes) >= _LEAST_BYTES:
            self._start(self._written)

    def step_is_written(self, step: Any) -> None:
        """Recurrent layers give no word of their own, and no layer does inside a CUDA graph."""
        if self._blocks_of(step) and self._unsaved:
            self._start(self._unsaved)

    def saves_of(self, step: Any) -> list[Save]:
        """With a draft model, vLLM asks for a step's news before it has been written."""
        return [self._save] if self._blocks_of(step) else []

    def wait(self) -> None:
        """Before a load, whose blocks may be those of a request that ended while they were being saved."""
        if self._latest:
            self._latest.result()

    def _blocks_of(self, step: Any) -> dict[str, tuple[int, ...]]:
        if step is not self._step:
            self._step, self._blocks, self._save = step, {}, Save()
            with fixes.setting(self._nixl, "copy_blocks", lambda *_: None):  # it works out each kernel's ids
                self._nixl.save_kv_to_host(step)
            for index, group in enumerate(self._own.groups):
                lists = (each.local_physical_block_ids[index] for each in step.reqs_to_save.values())
                if blocks := tuple(block for ids in lists for block in ids):
                    self._blocks |= dict.fromkeys(group.layers.keys() & self._caches.keys(), blocks)
            self._unsaved, self._written = set(self._blocks), set()
        return self._blocks

    def _start(self, names: set[str]) -> None:
        blocks = {name: self._blocks[name] for name in names}
        self._latest = self._thread.submit(self._copy_after, queued(self._device), blocks)
        self._save.copies.append(self._latest)
        self._unsaved, self._written = self._unsaved - names, set()

    def _copy_after(self, event: Any, blocks: dict[str, tuple[int, ...]]) -> None:
        with torch.inference_mode(), self._module.stream(self._stream):
            self._stream.wait_event(event)
            self.copy(blocks)

    def copy(self, blocks: dict[str, tuple[int, ...]]) -> None:
        """Peers may be reading blocks that are saved again, and only ever see their final bytes."""
        alike = defaultdict(list)
        for name, ids in blocks.items():
            layout = self._own.settings.send_layout if name in self._own.layers else "plain"
            alike[layout, self._caches[name].shape, ids].append(name)
        for (layout, _, ids), names in alike.items():
            source = convert.rows([self._caches[name] for name in names], "plain")
            destination = convert.rows([self._own.host_buffers[name] for name in names], layout)
            kvpack.convert(source, destination, ids, threads=_THREADS)
