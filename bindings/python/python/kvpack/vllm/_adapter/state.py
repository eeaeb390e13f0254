"""Reads how a layer holds its recurrent state."""

import contextlib
import functools
import math
from typing import Any

import torch
from vllm.platforms import current_platform

from .._handoff.sides import CPU_ORDER, KNOWN_GDN_ORDER, element_type

# Other layers share its backend, but not its kernels.
_GDN_LAYER = "QwenGatedDeltaNetAttention"


def device() -> str:
    return str(current_platform.device_name)


def describe(layer: Any, spec: Any, backend: str) -> str:
    # Tensor parallelism divides the first axes. Speculative decoding widens the convolution's.
    shapes = " and ".join(str(list(shape[1:])) for shape in spec.shapes)
    is_portable = not current_platform.is_cpu() or backend == "MAMBA2_ATTN"
    order = "" if is_portable or (_is_gdn(layer) and _gdn_op_transposes() is False) else CPU_ORDER
    return f"{backend}'s of {shapes} in {' and '.join(map(element_type, spec.dtypes))}{order}"


def matrices(layer: Any, spec: Any, cache: Any) -> Any:
    """Of a GDN layer whose page holds the convolution's state, then these, and no more. Else None."""
    if not (_is_gdn(layer) and device() in KNOWN_GDN_ORDER):
        return None
    if current_platform.is_cpu() and _gdn_op_transposes() is None:
        return None
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    if list(map(len, spec.shapes)) != [2, 3] or cache[0].nbytes != sum(sizes):
        return None
    page = cache.view(torch.uint8).view(len(cache), -1)
    return page[:, sizes[0] :].view(spec.dtypes[1]).unflatten(1, spec.shapes[1])


def parts(spec: Any, backend: str) -> list[int]:
    """The bytes of the convolution's three projections and of the matrices. Empty for an unknown page."""
    if backend not in ("MAMBA2_ATTN", "GDN_ATTN") or list(map(len, spec.shapes)) != [2, 3]:
        return []
    (channels, width), (heads, head_size, _) = spec.shapes  # NIXL needs the channels first
    values = heads * head_size
    others = [(channels - values) // 2] * 2  # Mamba's B and C, or GDN's queries and keys
    projections = [values, *others] if backend == "MAMBA2_ATTN" else [*others, values]
    sizes = [each * width * spec.dtypes[0].itemsize for each in projections]
    return [*sizes, math.prod(spec.shapes[1]) * spec.dtypes[1].itemsize]


def _is_gdn(layer: Any) -> bool:
    return any(kind.__name__ == _GDN_LAYER for kind in type(layer).mro())


@functools.cache
def _gdn_op_transposes() -> bool | None:
    """Whether vLLM's CPU op indexes a matrix by key channel first, unlike a GPU. None if that is unknown."""
    key, value = torch.eye(32, dtype=torch.bfloat16)[[3, 7]].view(2, 1, 1, 1, 32)
    state, ids = torch.zeros(1, 1, 32, 32, dtype=torch.float32), torch.arange(2, dtype=torch.int32)
    decay, gate = torch.zeros(1, dtype=torch.float32), key.new_zeros(1, 1)
    with contextlib.suppress(AttributeError, RuntimeError):
        update = torch.ops._C.fused_sigmoid_gating_delta_rule_update_cpu
        update(decay, gate[0], key, key, value, gate, gate, state, ids[:1], ids, True)
    return {(3, 7): True, (7, 3): False}.get(tuple(state[0, 0].nonzero().flatten().tolist()))
