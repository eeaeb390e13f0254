"""Replaces `CpuPlatform.pack_kv_cache`, which packs each layer of a request where kvpack does not convert.

The bug: vLLM's own copies each block twice before it packs it, which is slow, and raises on an fp8 cache.
Releases: 0.20 to 0.36.
This file can go when `test_vllm_alone_cannot_pack_fp8` fails on the oldest supported release, and
`benches/against_vllm.py` shows no gain.
"""

import functools
import inspect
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
    packs: Any = {tuple(inspect.signature(each).parameters): each for each in (_pack_fused, _pack_split)}
    if stock is None or parameters not in packs:
        logger.warning("kvpack leaves packing to vLLM: unknown signature pack_kv_cache%s", parameters or "")
        return

    @functools.wraps(stock)
    def pack_kv_cache(cls: Any, *args: Any, **kwargs: Any) -> None:
        # kvpack's errors pass through: vLLM's code would corrupt the same input in silence.
        if not packs[parameters](*args, **kwargs):
            stock(cls, *args, **kwargs)

    vars(pack_kv_cache)["is_kvpack"] = True
    platform.pack_kv_cache = classmethod(pack_kv_cache)


def _pack_fused(kv_cache: Any, indices: Any) -> bool:
    """From vLLM 0.31. False if the work is left to vLLM."""
    if kv_cache.dim() == 3 or len(indices) == 0:  # a latent (MLA) cache is read as it arrives
        return True
    if layout := _layout(kv_cache.dtype, kv_cache.shape[2], kv_cache.shape[3] // 2):
        kvpack.pack(kv_cache, indices, layout=layout, threads="openmp")
    return bool(layout)


def _pack_split(key: Any, value: Any, key_cache: Any, value_cache: Any, block_ids: Any, indices: Any) -> bool:
    """vLLM 0.20, where `key` and `value` are copies of the blocks. False if the work is left to vLLM."""
    if layout := len(block_ids) and _layout(key_cache.dtype, *key_cache.shape[2:]):
        copy_of = {block: copy for copy, block in enumerate(indices.tolist())}
        source = kvpack.Cache.split(key, value, order="head-major")
        destination = kvpack.Cache.split(key_cache, value_cache, order="head-major", layout=layout)
        kvpack.convert(source, destination, list(copy_of.values()), list(copy_of), threads="openmp")
    return layout is not None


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
    if layout := find_layout(isa, model_dtypes[0], "fp8" if fp8 else "auto", block_size, dim):
        log_layout_once(layout)
    return layout
