"""Replaces `CpuPlatform.pack_kv_cache`, which packs each layer of a request where kvpack does not convert.

The bug: vLLM's own copies each block twice before it packs it, which is slow, and raises on an fp8 cache.
Releases: 0.20 to 0.36.
This file can go when `test_vllm_alone_cannot_pack_fp8` fails on the oldest supported release, and
`benches/against_vllm.py` shows no gain.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

import kvpack

from .._adapter import names
from .._adapter.layout import find_layout
from .._handoff.report import log_layout_once, logger


def install(platform: Any) -> None:
    stock = getattr(getattr(platform, "pack_kv_cache", None), "__func__", None)
    if getattr(stock, "is_kvpack", False):
        return
    parameters = tuple(inspect.signature(stock).parameters)[1:] if stock else None
    pack = _BY_PARAMETERS.get(parameters)
    if stock is None or pack is None:
        logger.warning("kvpack leaves packing to vLLM: unknown signature pack_kv_cache%s", parameters or "")
        return

    @functools.wraps(stock)
    def pack_kv_cache(cls: Any, *args: Any, **kwargs: Any) -> None:
        # kvpack's errors pass through: vLLM's code would corrupt the same input in silence.
        if not pack(*args, **kwargs):
            stock(cls, *args, **kwargs)

    vars(pack_kv_cache)["is_kvpack"] = True
    platform.pack_kv_cache = classmethod(pack_kv_cache)


def _pack_fused(kv_cache: Any, indices: Any) -> bool:
    """From vLLM 0.31. False if the work is left to vLLM."""
    if kv_cache.dim() == 3 or len(indices) == 0:  # a latent (MLA) cache is read as it arrives
        return True
    _, _, block_size, row = kv_cache.shape
    layout = _layout(kv_cache.dtype, block_size, row // 2)
    if layout is not None:
        kvpack.pack(kv_cache, indices, layout=layout, threads="openmp")
    return layout is not None


def _pack_split(key: Any, value: Any, key_cache: Any, value_cache: Any, block_ids: Any, indices: Any) -> bool:
    """vLLM 0.20, where `key` and `value` are copies of the blocks. False if the work is left to vLLM."""
    if len(block_ids) == 0:
        return True
    _, _, block_size, dim = key_cache.shape
    layout = _layout(key_cache.dtype, block_size, dim)
    if layout is not None:
        copy_of = {block: copy for copy, block in enumerate(indices.tolist())}
        kvpack.convert(
            kvpack.Cache.split(key, value, order="head-major"),
            kvpack.Cache.split(key_cache, value_cache, order="head-major", layout=layout),
            list(copy_of.values()),
            list(copy_of),
            threads="openmp",
        )
    return layout is not None


_BY_PARAMETERS: dict[tuple[str, ...] | None, Callable[..., bool]] = {
    tuple(inspect.signature(pack).parameters): pack for pack in (_pack_fused, _pack_split)
}


@functools.cache
def _layout(dtype: Any, block_size: int, dim: int) -> str | None:
    # An fp8 cache follows the model's dtype, which the hook is not told: it must make no difference.
    fp8 = dtype == torch.uint8
    model_dtypes = (torch.bfloat16, torch.float16) if fp8 else (dtype,)
    try:
        isa, *others = {names.CpuAttention.of()._get_attn_isa(each, block_size, dim) for each in model_dtypes}
    except (AttributeError, ImportError, TypeError) as error:
        logger.warning("kvpack leaves packing to vLLM, whose choice of isa it cannot ask for: %s", error)
        return None
    if others:
        logger.warning("kvpack leaves packing to vLLM: on this CPU, only the connector knows fp8's layout")
        return None
    layout = find_layout(isa, model_dtypes[0], "fp8" if fp8 else "auto", block_size, dim)
    if layout is not None:
        log_layout_once(layout)
    return layout
