"""Packs an LLM's KV cache into the order that CPU attention reads, and reads that order too.

`pack` and `unpack` work in place on vLLM's fused cache. `convert` does everything else, between two
`Cache` descriptions, and `attend` is decode attention over one. Tensors are never copied, and after an
error nothing has been written.
"""

from ._native import (
    Backend,
    Cache,
    Dequantize,
    Quantize,
    Rescale,
    __version__,
    attend,
    backends,
    convert,
    enable_backend,
    heads_of_rank,
    pack,
    selected_backend,
    unpack,
    vllm_layout,
)

__all__ = [
    "Backend",
    "Cache",
    "Dequantize",
    "Quantize",
    "Rescale",
    "__version__",
    "attend",
    "backends",
    "convert",
    "enable_backend",
    "heads_of_rank",
    "pack",
    "selected_backend",
    "unpack",
    "vllm_layout",
]
