"""Finds how a layer holds its cache, by having its own backend write a block of known numbers."""

import contextlib
import functools
import itertools
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

import kvpack

from . import convert, fixes
from .formats import UNKNOWN, UNMEASURED, LayerFormat
from .report import logger
from .settings import PACKED, Settings

_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
_Scales = tuple[tuple[float, ...], ...]


def measure_layers(config: Any, settings: Settings, caches: dict[str, Any]) -> dict[str, LayerFormat]:
    layers = {name: config.compilation_config.static_forward_context[name] for name in caches}
    if any(getattr(layer, "isa", "").startswith("amx") for layer in layers.values()):
        # vLLM uses AMX but leaves asking Linux to its libraries, and kvpack chooses its backend only once.
        kvpack.enable_backend("amx")
    kvpack.selected_backend()  # a bad KVPACK_BACKEND is an error, and must not pass for an unknown layout
    with torch.inference_mode(), gpu_sync_allowed(), fixes.compiling_unwatched():
        formats = {name: _measure(layers[name], caches[name], config.model_config.dtype) for name in layers}
    _sample.cache_clear()
    return {name: each.as_stated(settings) for name, each in formats.items()}


def _measure(layer: Any, cache: Any, model_dtype: Any) -> LayerFormat:
    backend = layer.get_attn_backend().get_name()
    found = LayerFormat(backend, str(cache.dtype).removeprefix("torch."), UNKNOWN, cache.shape[1], (0, 0))
    try:
        if hasattr(layer, "kv_lora_rank"):
            heads, dims = 1, (layer.kv_lora_rank, layer.qk_rope_head_dim)
        else:
            heads, dims = layer.num_kv_heads, (layer.head_size, layer.head_size_v)
        scales = _scales(layer, heads) if cache.element_size() == 1 else [()]
        named = torch.float8_e5m2 if "e5m2" in layer.kv_cache_dtype else current_platform.fp8_dtype()
        dtype = str(named).removeprefix("torch.") if "fp8" in layer.kv_cache_dtype else found.dtype
        found = LayerFormat(backend, dtype, UNKNOWN, heads, dims, scales[-1])
        shape = (1, heads, cache.shape[2], sum(dims))
        if cache[0].numel() != heads * cache.shape[2] * sum(dims):  # it holds more or less than numbers
            return found
        dtypes = [each for each in _DTYPES if getattr(torch, each).itemsize == cache.element_size()]
        for dtype, scale in itertools.product(dtypes, scales):
            numbers, blocks = _sample(shape, dtype)
            if scale:
                by_channel = torch.tensor(scale).repeat_interleave(torch.tensor(dims), dim=0)
                numbers = numbers * by_channel.T[:, None]
            written = _write(layer, cache, numbers.to(model_dtype), dims)
            for layout, block in blocks.items():
                if written.equal(block):
                    return LayerFormat(backend, dtype, layout, heads, dims, scale)
    except Exception as error:  # a backend may be anyone's
        logger.debug("kvpack cannot have %s write a block: %r", backend, error)
        return found._replace(layout=UNMEASURED)
    return found


def _scales(layer: Any, heads: int) -> list[_Scales]:
    """A backend uses either the layer's largest scales or each head's. MLA has only the keys'."""
    names = ("_k_scale", "_k_scale" if hasattr(layer, "kv_lora_rank") else "_v_scale")
    ways = ([getattr(layer, name + suffix) for name in names] for suffix in ("_float", ""))
    by_head = ([torch.as_tensor(each).float().flatten().expand(heads) for each in way] for way in ways)
    return list(dict.fromkeys(tuple(tuple(each.tolist()) for each in way) for way in by_head))


@functools.cache
def _sample(shape: tuple[int, int, int, int], name: str) -> tuple[Any, dict[str, Any]]:
    """Numbers for a block, and the bytes that they become in each layout."""
    dtype, generator = getattr(torch, name), torch.Generator().manual_seed(0)
    grid = dtype if dtype.itemsize == 1 else torch.float8_e4m3fn  # whose values every wider type holds
    numbers = (16 + 192 * torch.rand(shape, generator=generator, dtype=torch.float32)).to(grid).float()
    plain = numbers.to(dtype, copy=True)
    if dtype.itemsize == 1:  # nearly half-way to the next value, so a scale that is 1% smaller rounds up
        numbers += 0.35 * torch.finfo(dtype).eps * numbers.log2().floor().exp2()
    if dtype == torch.float8_e4m3fn:  # ROCm's type at twice the scale differs only where this saturates
        numbers[0, 0, 0, 0], plain[0, 0, 0, 0] = 500, 448
    blocks = {"plain": plain.view(torch.uint8).flatten()}
    bits = plain.view(torch.uint8) if dtype.itemsize == 1 else plain
    for layout in (*PACKED, "rocm"):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # it cannot hold this shape or type
            block = torch.empty_like(bits)
            kvpack.convert(convert.rows([bits], "plain"), convert.rows([block], layout), [0])
            blocks[layout] = block.view(torch.uint8).flatten()
    return numbers, blocks


def _write(layer: Any, cache: Any, numbers: Any, dims: tuple[int, int]) -> Any:
    """Into block 0, which no request has. Gives the bytes that NIXL would send of it."""
    key, value = map(torch.Tensor.contiguous, numbers[0].transpose(0, 1).to(cache.device).split(dims, dim=2))
    write, before = layer.impl.do_kv_cache_update, cache[0].clone()
    slots = torch.arange(len(key), device=cache.device)
    try:
        cache[0].zero_()
        if hasattr(layer, "kv_lora_rank"):
            write(key[:, 0], value, layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale)
        else:
            write(layer, key, value, layer.kv_cache, slots)
        return cache[0].cpu().flatten().view(torch.uint8).clone()
    finally:
        cache[0].copy_(before)
