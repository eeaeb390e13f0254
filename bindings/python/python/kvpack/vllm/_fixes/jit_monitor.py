"""Compiles kvpack's GPU kernel at startup without alarming vLLM's monitor of late compilations.

The bug: a CUDA worker turns that monitor on before it makes its connector, and so takes a compilation at
startup for one during inference. It warns, or with `--jit-monitor-mode=error` fails the compilation.
Releases: 0.34 to 0.36.
This file can go when `test_vllm_alone_takes_startup_for_inference` fails on the oldest supported release
from 0.34 on.
"""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if knobs := sys.modules.get("triton.knobs"):  # which an active monitor has imported
            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.jit_post_compile_hook = None
        yield
