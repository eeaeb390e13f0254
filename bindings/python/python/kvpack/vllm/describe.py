"""Finds out what this rank holds and runs."""

import contextlib
import functools
import math
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from . import compat, model
from .formats import LocalCache, StateFormat
from .measure import measure_layers
from .settings import Settings

# Other layers share its backend, but not its kernels.
_GDN_LAYER = "QwenGatedDeltaNetAttention"


def describe(config: Any, kv_cache_config: Any, caches: dict[str, Any], pushes: bool) -> LocalCache:
    settings, parallel = Settings(config.kv_transfer_config.kv_connector_extra_config), config.parallel_config
    modules, groups = config.compilation_config.static_forward_context, []
    for group in compat.read_groups(kv_cache_config):  # without the layers that read another's cache
        names = [it for it in group.layers if not getattr(modules[it], "kv_sharing_target_layer_name", None)]
        groups.append(group._replace(layers={name: group.layers[name] for name in names}))
    specs = {name: spec for group in groups for name, spec in group.layers.items()}
    states, matrices = {}, {}
    for name, spec in (each for each in specs.items() if hasattr(each[1], "shapes")):
        order = None
        if _is_plain_gdn(modules[name], spec, caches[name]):
            page = caches[name].view(torch.uint8).view(len(caches[name]), -1)
            matrices[name] = page[:, _sizes(spec)[0] :].view(spec.dtypes[1]).unflatten(1, spec.shapes[1])
            order = _gdn_order(config.model_config.dtype, settings)
        states[name] = _state(spec, modules[name].get_attn_backend().get_name(), order)
    return LocalCache(
        release=compat.release_of(vllm.__version__) or vllm.__version__.partition("+")[0],
        is_cpu=current_platform.is_cpu(),
        pushes=pushes,
        tensor_ranks=parallel.tensor_parallel_size,
        context_ranks=parallel.decode_context_parallel_size,
        layers=measure_layers(config, settings, {it: caches[it] for it in specs if it not in states}),
        states=states,
        group_of={name: index for index, group in enumerate(groups) for name in group.layers},
        checkpoint=settings.checkpoint,
        model_config=dict(model.leaves(config.model_config.hf_text_config.to_dict())),
        overridden=[key for key, _ in model.leaves(config.model_config.hf_overrides)],
        rotary_tables=model.of(config).rotary_tables(),
        settings=settings,
        caches=caches,
        groups=groups,
        rank=parallel.rank % parallel.tensor_parallel_size,
        caches_prefixes=config.cache_config.enable_prefix_caching,
        matrices=matrices,
    )


def _state(spec: Any, backend: str, order: str | None) -> StateFormat:
    # Tensor parallelism divides the first axes. Speculative decoding widens the convolution's.
    shapes = " and ".join(str(list(shape[1:])) for shape in spec.shapes)
    dtypes = " and ".join(str(dtype).removeprefix("torch.") for dtype in spec.dtypes)
    order = "plain" if backend == "MAMBA2_ATTN" else order or current_platform.device_name
    return StateFormat(f"{backend}'s of {shapes} in {dtypes}", order, _parts(spec, backend))


def _sizes(spec: Any) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]


def _is_plain_gdn(layer: Any, spec: Any, cache: Any) -> bool:
    """Whether its page holds the convolution's state, then Qwen's matrices, and no more."""
    is_qwens = any(kind.__name__ == _GDN_LAYER for kind in type(layer).mro())
    return is_qwens and list(map(len, spec.shapes)) == [2, 3] and cache[0].nbytes == sum(_sizes(spec))


def _parts(spec: Any, backend: str) -> tuple[int, ...]:
    """The bytes of the convolution's three projections and of the matrices. Empty for an unknown page."""
    if backend not in ("MAMBA2_ATTN", "GDN_ATTN") or list(map(len, spec.shapes)) != [2, 3]:
        return ()
    (channels, width), (heads, head_size, _) = spec.shapes  # NIXL needs the channels first
    values = heads * head_size
    others = [(channels - values) // 2] * 2  # Mamba's B and C, or GDN's queries and keys
    projections = [values, *others] if backend == "MAMBA2_ATTN" else [*others, values]
    return *(each * width * spec.dtypes[0].itemsize for each in projections), _sizes(spec)[1]


def _gdn_order(model_dtype: Any, settings: Settings) -> str | None:
    """CUDA and ROCm run the same Triton kernels, and so does a CPU for an fp16 model."""
    if current_platform.is_cpu():
        return "plain" if model_dtype == torch.float16 else _order_of_the_cpu_op()
    is_known = current_platform.device_name in ("cuda", "rocm") or "GDN_ATTN" in settings.plain_backends
    return "plain" if is_known else None


@functools.cache
def _order_of_the_cpu_op() -> str | None:
    """A GPU indexes a matrix by value channel first."""
    key, value = torch.eye(32, dtype=torch.bfloat16)[[3, 7]].view(2, 1, 1, 1, 32)
    state, ids = torch.zeros(1, 1, 32, 32, dtype=torch.float32), torch.arange(2, dtype=torch.int32)
    decay, gate = torch.zeros(1, dtype=torch.float32), key.new_zeros(1, 1)
    with contextlib.suppress(AttributeError, RuntimeError):
        update = torch.ops._C.fused_sigmoid_gating_delta_rule_update_cpu
        update(decay, gate[0], key, key, value, gate, gate, state, ids[:1], ids, True)
    return {(3, 7): "transposed", (7, 3): "plain"}.get(tuple(state[0, 0].nonzero().flatten().tolist()))
