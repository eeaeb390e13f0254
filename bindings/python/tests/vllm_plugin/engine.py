"""vLLM's own CPU ops, as the oracle."""

import functools

import pytest
import torch
from vllm.v1.attention.backends.cpu_attn import ops

FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def halves(cache):
    """The key and value views that vLLM makes of a fused cache."""
    blocks, heads, block_size, row = cache.shape
    return cache.view(blocks, heads, 2 * block_size, row // 2).chunk(2, dim=2)


def random_bits(shape, dtype):
    """Every bit pattern, NaN payloads included."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same_bytes(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def write_by_vllm(cache, rows, slots, isa):
    ops.cpu_attn_reshape_and_cache(*rows.chunk(2, dim=2), *halves(cache), slots, isa)


def packed_by_vllm(cache, blocks, isa):
    packed, block_size = cache.clone(), cache.shape[2]
    slots = (torch.tensor(blocks)[:, None] * block_size + torch.arange(block_size)).flatten()
    write_by_vllm(packed, cache[blocks].transpose(1, 2).flatten(0, 1), slots, isa)
    return packed


@functools.cache
def has_op(isa, kv_cache_dtype):
    rows = torch.zeros(1, 1, 64, dtype=torch.bfloat16)
    cache = torch.zeros(1, 1, 64, 128, dtype=torch.uint8 if kv_cache_dtype in FP8 else rows.dtype)
    try:
        ops.cpu_attn_reshape_and_cache(
            rows, rows, *halves(cache), torch.tensor([0]), isa, kv_cache_dtype=kv_cache_dtype
        )
    except RuntimeError as error:
        if "Unsupported CPU attention configuration" not in str(error):
            raise
        return False
    return True


def require_op(isa, kv_cache_dtype="auto"):
    if not has_op(isa, kv_cache_dtype):
        pytest.skip(f"vLLM's build for this CPU has no {isa} op for KV cache dtype {kv_cache_dtype}")
