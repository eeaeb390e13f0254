"""Making ordinary host memory reachable for the direct way."""

import contextlib
import weakref
from typing import Any

import torch

from . import direct

_PORTABLE = 1


def register(owner: object, tensors: list[Any], device: Any) -> str | None:
    """Registers the tensors' memory for as long as `owner` lives. If that fails, gives why, and none is."""
    if not direct.can_run(str(device)):
        return f"the direct kernel cannot run on {device}"
    runtime = torch.cuda.cudart()
    registered: list[Any] = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if tensor.is_pinned():
            continue
        if status := int(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), _PORTABLE)):
            # CUDA keeps the error for whichever launch comes next.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device).add_(1)
            _unregister(runtime, registered)
            return f"CUDA could not register it (error {status})"
        registered.append(storage)
    weakref.finalize(owner, _unregister, runtime, registered).atexit = False
    return None


def _unregister(runtime: Any, storages: list[Any]) -> None:
    for storage in storages:
        runtime.cudaHostUnregister(storage.data_ptr())
