"""Runs the layers of `convert` that are on an accelerator. The core has checked and planned them."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .._native import _Batch
from . import direct, staged
from .stage import queued

if TYPE_CHECKING:
    from .._native import _Threads

# How many batches have gone each way.
taken: Counter[str] = Counter()

# What torch's allocators say on a device, for pinned memory, and on the CPU.
_NO_MEMORY = ("out of memory", "allocate memory", "bad_alloc")


class Work:
    """Takes the memory and compiles the kernels of all the batches, so that none fails after another ran."""

    def __init__(self, batches: list[_Batch], arguments: staged.Arguments, threads: "_Threads") -> None:
        self._devices = {side[0] for batch in batches for side in batch.sides} - {None}
        self._ways: list[tuple[str, Callable[[], None]]] = []
        *_, backend = arguments
        try:
            for batch in batches:
                # Naming a backend asks for the CPU's kernels.
                if backend is None and (run := direct.prepare(batch)):
                    self._ways.append(("direct", run))
                else:
                    self._ways.append(("staged", staged.prepare(batch, arguments, threads)))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _NO_MEMORY):
                raise MemoryError(f"cannot allocate the call's working memory: {error}") from error
            raise

    def run(self) -> None:
        for name, run in self._ways:
            run()
            taken[name] += 1

    def wait(self) -> None:
        """For whatever an interrupted `run` has queued."""
        for device in self._devices:
            queued(device).synchronize()
