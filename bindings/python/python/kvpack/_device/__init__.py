"""Runs the layers of `convert` that are on an accelerator. The core has checked and planned them."""

from typing import TYPE_CHECKING

from .._native import Cache, _Batch
from . import direct, staged

if TYPE_CHECKING:
    from .._native import _Threads


def run(batch: _Batch, caches: tuple[Cache, Cache], backend: str | None, threads: "_Threads") -> None:
    # Naming a backend asks for the CPU's kernels.
    if len(batch) and (backend is not None or not direct.run(batch)):
        staged.run(batch, caches, backend, threads)
