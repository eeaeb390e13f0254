"""Reads how a server's cache is laid out from vLLM's configuration."""

import contextlib
from collections.abc import Callable
from typing import Any

import vllm
from vllm.platforms import current_platform

import kvpack

from .._handoff.settings import Settings
from .._handoff.sides import CPU_BACKEND, Form, Group, Server, element_type
from . import state
from .layout import find_layout

_BY_TOKEN = {"FullAttention", "SlidingWindow", "ChunkedLocalAttention"}


def read_groups(kv_cache_config: Any) -> list[Group]:
    """The transferred ones."""
    groups = []
    for position in kv_cache_config.transfer_group_ids:
        group = kv_cache_config.kv_cache_groups[position]
        if spec := getattr(group, "kv_cache_spec", None):  # up to 0.34
            specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
            policy = next(iter(specs.values()), spec)
            kind, block_size = type(policy), spec.block_size
        else:
            specs, policy = group.kv_cache_specs, group.manager_config.params
            kind, block_size = group.manager_cls, group.block_size
        kinds = {base.__name__.removesuffix("Spec").removesuffix("Manager") for base in kind.mro()}
        # With the hybrid manager off, a layer's spec is full attention's, though it still names a window.
        window = policy.sliding_window if "SlidingWindow" in kinds else None
        chunk = policy.attention_chunk_size if "ChunkedLocalAttention" in kinds else None
        groups.append(Group(position, specs, block_size, bool(kinds & _BY_TOKEN), window, chunk))
    return groups


def read_backends(config: Any) -> dict[str, str]:
    modules = config.compilation_config.static_forward_context.items()
    return {name: it.get_attn_backend().get_name() for name, it in modules if hasattr(it, "get_attn_backend")}


def read_server(config: Any, settings: Settings, caches: dict[str, Any], groups: list[Group]) -> Server:
    """All but what its handshake will say. Without groups it still finds each layer's backend and dtype."""
    specs = {name: spec for group in groups for name, spec in group.layers.items()}
    backends = {name: backend for name, backend in read_backends(config).items() if name in (specs or caches)}
    if not backends:
        raise LookupError("no layer names its backend")
    sizes = {name: {getattr(it, "head_size", 0), getattr(it, "head_size_v", 0)} for name, it in specs.items()}
    even = frozenset(name for name, cache in caches.items() if sizes.get(name) == {cache.shape[-1] / 2})
    packed = [name for name, backend in backends.items() if backend == CPU_BACKEND]
    modules = config.compilation_config.static_forward_context
    recurrent = {name: (modules[name], spec) for name, spec in specs.items() if hasattr(spec, "shapes")}
    matrices = {name: state.matrices(*layer, caches[name]) for name, layer in recurrent.items()}
    dtypes = str(config.model_config.dtype), config.cache_config.cache_dtype
    plain = [name for name in even if backends.get(name) in settings.plain_backends]
    return Server(
        tensor_ranks=config.parallel_config.tensor_parallel_size,
        is_cpu=current_platform.is_cpu(),
        context_ranks=config.parallel_config.decode_context_parallel_size,
        dtypes=dtypes,
        layers={name: _form(config, name, caches[name], name in even) for name in packed},
        backends=backends,
        states={name: state.describe(*layer, backends[name]) for name, layer in recurrent.items()},
        device=state.device(),
        settings=settings,
        caches=caches,
        groups=groups,
        plain_layers=dict.fromkeys(plain, Form(element_type(*dtypes), "plain")),
        even_layers=even,
        matrices={name: view for name, view in matrices.items() if view is not None},
        state_parts={name: state.parts(spec, backends[name]) for name, (_, spec) in recurrent.items()},
        rank=config.parallel_config.rank % config.parallel_config.tensor_parallel_size,
        kv_heads=config.model_config.get_total_num_kv_heads(),
        is_latent=config.model_config.use_mla,
        caches_prefixes=config.cache_config.enable_prefix_caching,
    )


def swaps(config: Any, other_view: Callable[[Any], Any]) -> list[tuple[dict[str, Any], object, object]]:
    """Of each layer that has a cache: its attributes, its `kv_cache`, and the other view of that."""
    found: list[tuple[dict[str, Any], object, object]] = []
    for layer in config.compilation_config.static_forward_context.values():
        attributes: dict[str, Any] = vars(layer)
        if isinstance(own := attributes.get("kv_cache"), tuple):  # the parts of a recurrent state
            found.append((attributes, own, tuple(map(other_view, own))))
        elif own is not None and own.numel():
            found.append((attributes, own, other_view(own)))
    return found


def _form(config: Any, name: str, cache: Any, is_even: bool) -> Form:
    attention, dtype = config.compilation_config.static_forward_context[name], config.model_config.dtype
    kv_cache_dtype, (_, _, block_size, row) = config.cache_config.cache_dtype, cache.shape
    isa, layout = kvpack.vllm_layout(dtype, block_size=block_size, key_dim=row // 2), None
    with contextlib.suppress(AttributeError):  # the layout is then unknown, which the server says
        kv_cache_dtype, isa = attention.impl.kv_cache_dtype, attention.isa
        # vLLM's CPU attention halves each row, so it has no layout for keys and values of different sizes.
        layout = find_layout(isa, dtype, kv_cache_dtype, block_size, row // 2) if is_even else None
    return Form(element_type(dtype, kv_cache_dtype), layout or f"{isa} of vLLM {vllm.__version__}")
