"""Finds the layout that this server reads, by comparing a block with what vLLM's own op writes."""

import contextlib
import functools
from typing import Any

import torch

import kvpack

from .._handoff.report import logger
from .._handoff.settings import PACKED
from .._handoff.sides import FP8_DTYPES


@functools.cache
def find_layout(isa: str, model_dtype: Any, kv_cache_dtype: str, block_size: int, dim: int) -> str | None:
    """The layout in which kvpack writes the bytes that vLLM does. Warns and gives None if there is none."""
    if isa.startswith("amx"):
        # vLLM uses AMX but leaves asking Linux to its libraries, and kvpack chooses its backend only once.
        kvpack.enable_backend("amx")
    kvpack.selected_backend()  # a bad KVPACK_BACKEND is an error, and must not pass for a mismatch
    try:
        plain, expected = _block_by_vllm(isa, model_dtype, kv_cache_dtype, block_size, dim)
    except Exception as error:  # whatever vLLM has changed, its own code still knows
        reason = f"vLLM's op could not be run ({error})"
    else:
        for layout in PACKED:
            with contextlib.suppress(TypeError, ValueError):  # the layout cannot hold this shape or dtype
                kvpack.pack(block := plain.clone(), [0], layout=layout)
                if torch.equal(block.view(torch.uint8), expected.view(torch.uint8)):
                    return layout
        reason = "vLLM's op writes a layout that kvpack does not know"
    case = f"isa {isa}, {model_dtype}, KV cache dtype {kv_cache_dtype}, blocks of {block_size} x {dim}"
    logger.warning("kvpack leaves packing to vLLM: %s for %s", reason, case)
    return None


def _block_by_vllm(isa: str, model_dtype: Any, kv_cache_dtype: str, size: int, dim: int) -> tuple[Any, Any]:
    """A random plain block, and the same as vLLM packs it. Its second head shows where tiles start."""
    # The backend's own name for its ops is the same in each release, unlike their module's.
    from vllm.v1.attention.backends.cpu_attn import ops

    shape, generator, options = (1, 2, size, 2 * dim), torch.Generator().manual_seed(0), {}
    if fp8 := FP8_DTYPES.get(kv_cache_dtype):
        # Normal numbers in both fp8 types and in fp16, so that the op's rounding has nothing to do.
        plain = torch.randint(0x10, 0x70, shape, generator=generator, dtype=torch.uint8)
        rows = plain.view(getattr(torch, fp8)).to(model_dtype)
        options["kv_cache_dtype"] = kv_cache_dtype
    else:
        plain = rows = torch.randn(shape, generator=generator).to(model_dtype)

    packed = torch.zeros_like(plain)
    key, value = rows[0].transpose(0, 1).chunk(2, dim=2)
    key_cache, value_cache = packed.view(1, 2, 2 * size, dim).chunk(2, dim=2)
    ops.cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, torch.arange(size), isa, **options)
    return plain, packed
