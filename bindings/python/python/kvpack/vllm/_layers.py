"""What this server's attention layers read, found by comparing a block with what vLLM's own op writes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

import kvpack

from . import _internals
from ._internals import current_platform, logger, vllm

CPU_BACKEND = "CPU_ATTN"
# Those that CPU attention reads.
LAYOUTS = ("vec", "amx", "amx-fp8", "bfmmla")
# Recurrent state that a CPU holds as a GPU does. GDN's has the same shape on both, but is transposed.
_PORTABLE_STATES = ("MAMBA2_ATTN",)
_FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}

# A second head shows whether tiles are still where they were.
_HEADS = 2


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    cache: Any  # [blocks, heads, block_size, 2 * head size]
    dtype: str
    # One of kvpack's layouts or, where none matches, a name that only an identical peer shares.
    layout: str


def element_type(model_dtype: object, kv_cache_dtype: str) -> str:
    """One name for each type that a cache can hold, of the several that vLLM accepts."""
    name = str(model_dtype).removeprefix("torch.") if kv_cache_dtype == "auto" else kv_cache_dtype
    return _FP8_DTYPES.get(name, name)


def own_dtypes(worker: Any) -> tuple[str, str]:
    return str(worker.vllm_config.model_config.dtype), worker.vllm_config.cache_config.cache_dtype


def layer_backends(worker: Any) -> dict[str, str]:
    """Of each transferred layer."""
    modules = worker.vllm_config.compilation_config.static_forward_context
    return {
        name: attention.get_attn_backend().get_name()
        for name in worker._layer_specs
        if hasattr(attention := modules.get(name), "get_attn_backend")
    }


def state_forms(worker: Any) -> dict[str, str]:
    """How each recurrent layer holds its state, in words that are equal only where the bytes are."""
    forms, backends = {}, layer_backends(worker)
    for name, spec in worker._layer_specs.items():
        if isinstance(spec, _internals.specs.MambaSpec):
            dtypes = " and ".join(element_type(dtype, "auto") for dtype in spec.dtypes)
            is_apart = current_platform.is_cpu() and backends[name] not in _PORTABLE_STATES
            # Tensor parallelism divides the first axes. Speculative decoding widens the convolution's.
            shapes = " and ".join(str(list(shape[1:])) for shape in spec.shapes)
            order = " in a CPU's order" if is_apart else ""
            forms[name] = f"{backends[name]}'s of {shapes} in {dtypes}{order}"
    return forms


def packed_layers(worker: Any) -> list[Layer]:
    """The transferred layers that are read in packed order: not MLA, not Mamba, and none on a GPU."""
    model_dtype, layers = worker.vllm_config.model_config.dtype, []
    for name, backend in layer_backends(worker).items():
        if backend != CPU_BACKEND:
            continue
        spec = worker._layer_specs[name]
        attention = worker.vllm_config.compilation_config.static_forward_context[name]
        cache, kv_cache_dtype = worker.device_kv_caches[name], attention.impl.kv_cache_dtype
        layout = None
        # vLLM's CPU attention halves each row, so it has no layout for keys and values of different sizes.
        if spec.head_size == spec.head_size_v:
            layout = find_layout(attention.isa, model_dtype, kv_cache_dtype, cache.shape[2], spec.head_size)
        dtype = element_type(model_dtype, kv_cache_dtype)
        layers.append(Layer(name, cache, dtype, layout or f"{attention.isa} of vLLM {vllm.__version__}"))
    return layers


@functools.cache
def log_layout_once(layout: str) -> None:
    backend = kvpack.selected_backend().name
    logger.info("kvpack %s packs KV caches: layout %s, backend %s", kvpack.__version__, layout, backend)


@functools.cache
def find_layout(isa: str, model_dtype: Any, kv_cache_dtype: str, block_size: int, dim: int) -> str | None:
    """The layout in which kvpack writes the bytes that vLLM does. Warns and gives None if there is none."""
    if isa.startswith("amx"):
        # vLLM uses AMX but leaves asking Linux to its libraries, and kvpack chooses its backend only once.
        kvpack.enable_backend("amx")
    try:
        plain, expected = _block_by_vllm(isa, model_dtype, kv_cache_dtype, block_size, dim)
    except Exception as error:  # whatever vLLM has changed, its own code still knows
        reason = f"vLLM's op could not be run ({error})"
    else:
        for layout in LAYOUTS:
            if _packs_to(plain, layout, expected):
                return layout
        reason = "vLLM's op writes a layout that kvpack does not know"
    logger.warning(
        "kvpack leaves packing to vLLM: %s for isa %s, %s, KV cache dtype %s, block size %d, head size %d",
        *(reason, isa, model_dtype, kv_cache_dtype, block_size, dim),
    )
    return None


def _block_by_vllm(
    isa: str, model_dtype: Any, kv_cache_dtype: str, block_size: int, dim: int
) -> tuple[Any, Any]:
    """A random plain block, and the same as vLLM packs it."""
    shape, generator = (1, _HEADS, block_size, 2 * dim), torch.Generator().manual_seed(0)
    options = {}
    if fp8 := _FP8_DTYPES.get(kv_cache_dtype):
        # Normal numbers in both fp8 types and in fp16, so that the op's rounding has nothing to do.
        plain = torch.randint(0x10, 0x70, shape, generator=generator, dtype=torch.uint8)
        rows = plain.view(getattr(torch, fp8)).to(model_dtype)
        options["kv_cache_dtype"] = kv_cache_dtype
    else:
        plain = rows = torch.randn(shape, generator=generator).to(model_dtype)

    packed = torch.zeros_like(plain)
    key, value = rows[0].transpose(0, 1).chunk(2, dim=2)
    key_cache, value_cache = packed.view(1, _HEADS, 2 * block_size, dim).chunk(2, dim=2)
    ops, slots = _internals.cpu_attn.ops, torch.arange(block_size)
    ops.cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **options)
    return plain, packed


def _packs_to(plain: Any, layout: str, expected: Any) -> bool:
    kvpack.selected_backend()  # a bad KVPACK_BACKEND is an error, and must not pass for a mismatch
    block = plain.clone()
    try:
        kvpack.pack(block, [0], layout=layout)
    except (TypeError, ValueError):  # the layout cannot hold this shape or dtype
        return False
    return bool(torch.equal(block.view(torch.uint8), expected.view(torch.uint8)))
