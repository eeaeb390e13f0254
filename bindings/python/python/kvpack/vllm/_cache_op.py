"""vLLM's op for writing tokens into its CPU cache, done by kvpack."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvpack._native import _reshape_and_cache

if TYPE_CHECKING:
    from torch import Tensor

_FP8_DTYPES = {"fp8": "fp8-e4m3", "fp8_e4m3": "fp8-e4m3", "fp8_e5m2": "fp8-e5m2"}
_UNQUANTIZED = ("auto", "bfloat16", "float16")


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_cache_dtype: str = "auto",
) -> None:
    """A drop-in for vLLM's `cpu_attn_reshape_and_cache`, which runs on the same OpenMP team.

    Token `i` of `key` and `value`, `[tokens, heads, dim]`, goes to slot `slot_mapping[i]` of the packed
    `[blocks, heads, block_size, dim]` caches. Negative slots are skipped. The scales apply only to fp8.
    """
    fp8 = _FP8_DTYPES.get(kv_cache_dtype)
    if fp8 is None and kv_cache_dtype not in _UNQUANTIZED:
        known = ", ".join([*_UNQUANTIZED, *_FP8_DTYPES])
        raise ValueError(f"unknown kv_cache_dtype {kv_cache_dtype!r}: expected one of {known}")

    quantize = (fp8, k_scale, v_scale) if fp8 else None
    _reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, isa, quantize)
