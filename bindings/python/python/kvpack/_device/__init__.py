"""Runs the layers of `convert` that are on an accelerator. The core has checked and planned them."""

from collections import Counter
from typing import TYPE_CHECKING

from .._native import Cache, _Batch
from . import direct, staged

if TYPE_CHECKING:
    from .._native import _Threads

# How many batches have gone each way.
taken: Counter[str] = Counter()


def run(batch: _Batch, caches: tuple[Cache, Cache], backend: str | None, threads: "_Threads") -> None:
    if not len(batch):
        return
    # Naming a backend asks for the CPU's kernels.
    is_direct = backend is None and direct.run(batch)
    if not is_direct:
        staged.run(batch, caches, backend, threads)
    taken["direct" if is_direct else "staged"] += 1
