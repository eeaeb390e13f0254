"""Packs an LLM's KV cache into the order that CPU attention reads.

`pack` and `unpack` work in place on vLLM's fused cache. `convert` does everything else, between two
`Cache` descriptions. Tensors are never copied, and after an error every layer is unchanged.
"""

from ._native import (
    Backend,
    Cache,
    Dequantize,
    Quantize,
    Rescale,
    __version__,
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
    "backends",
    "convert",
    "enable_backend",
    "heads_of_rank",
    "pack",
    "selected_backend",
    "unpack",
    "vllm_layout",
]
