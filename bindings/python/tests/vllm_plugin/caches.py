"""A node's layers and caches, in groups that share tensors as vLLM's hybrid cache manager has them."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import vllm
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCKS, HEADS = 64, 2
RELEASE = tuple(map(int, vllm.__version__.split(".")[:2]))
# From 0.35 a group's manager says which tokens it keeps, and before that its spec.
HAS_MANAGERS = RELEASE >= (0, 35)
# From 0.35 a decoder loads as many tokens as the ticket names, and computes the others itself.
COMPUTES_THE_REST = RELEASE >= (0, 35)


def attention(kind, shape, **policy):
    """A layer's spec, and from 0.35 its manager's configuration."""
    if HAS_MANAGERS:
        return kv.AttentionSpec(**shape), getattr(managers, f"{kind}Manager").config(**policy)
    return getattr(kv, f"{kind}Spec")(**shape, **policy), None


@dataclass(frozen=True)
class Full:
    scale: int = 1  # blocks so many times longer, of heads as many times narrower
    backend: str | None = None  # in place of the node's

    def describe(self, shape):
        return attention("FullAttention", shape)


@dataclass(frozen=True)
class Window(Full):
    tokens: int = 150

    def describe(self, shape):
        return attention("SlidingWindow", shape, sliding_window=self.tokens)


class Chunks(Full):
    def describe(self, shape):
        return attention("ChunkedLocalAttention", shape, attention_chunk_size=256)


@dataclass(frozen=True)
class State(Full):
    backend: str = "MAMBA2_ATTN"
    dtype: torch.dtype = torch.float32
    width: int = 3

    def describe(self, shape):
        spec = kv.MambaSpec(
            block_size=1024,
            shapes=((96, self.width), (2, 16, 16)),
            dtypes=(shape["dtype"], self.dtype),
            page_size_padded=Full().describe(shape)[0].page_size_bytes,
            mamba_type=MambaAttentionBackendEnum[self.backend.replace("2_ATTN", "2")],
        )
        return spec, managers.MambaManager.config() if HAS_MANAGERS else None


class Attention(AttentionLayerBase):
    def __init__(self, backend, spec, isa):
        self._backend, self._spec, self.isa = backend, spec, isa
        self.impl = SimpleNamespace(kv_cache_dtype="auto")

    def get_attn_backend(self):
        return self._backend

    def get_kv_cache_spec(self, vllm_config):
        return self._spec

    def get_kv_cache_config(self, vllm_config):
        raise NotImplementedError


def backend_named(name, kernel_block_size):
    class Backend(cpu_attn.CPUAttentionBackend):
        get_name = staticmethod(lambda: name)
        full_cls_name = staticmethod(lambda: name)
        if kernel_block_size:
            get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [kernel_block_size])
        else:
            get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [cpu_attn.MultipleOf(16)])

    return Backend


class Caches:
    """Each group has a layer for each of `dims`. What nobody has written is NaN."""

    def __init__(self, config, backend, kernel_block_size, dims, groups, heads):
        dtype, block_size = config.model_config.dtype, config.cache_config.block_size
        self._per_id = block_size // (kernel_block_size or block_size)
        pages = [torch.full((BLOCKS, heads * block_size * 2 * dim), torch.nan, dtype=dtype) for dim in dims]
        self.tensors, self._specs, policies = {}, [{} for _ in groups], [None] * len(groups)
        for index, (dim, page) in enumerate(zip(dims, pages, strict=True)):
            for position, group in enumerate(groups):
                name, size = f"layers.{index * len(groups) + position}.attn", block_size * group.scale
                shape = {"block_size": size, "num_kv_heads": heads, "head_size": dim // group.scale}
                spec, policies[position] = group.describe(shape | {"dtype": dtype})
                self._specs[position][name] = spec
                isa = cpu_attn._get_attn_isa(dtype, size, shape["head_size"])
                named = backend_named(group.backend or backend, kernel_block_size)
                config.compilation_config.static_forward_context[name] = Attention(named, spec, isa)
                tiles = (-1, heads, size // self._per_id, 2 * shape["head_size"])
                self.tensors[name] = page if isinstance(group, State) else page.view(tiles)

        firsts = [next(iter(specs.values())) for specs in self._specs]
        self.block_size = math.lcm(*(spec.block_size for spec in firsts))

        def config_of(make_group):
            config = kv.KVCacheConfig(BLOCKS, [], list(map(make_group, self._specs, firsts, policies)))
            config.hash_block_size, config.global_kv_cache_groups = block_size, config.kv_cache_groups
            return config

        if HAS_MANAGERS:
            self.for_scheduler = config_of(
                lambda specs, one, policy: kv.KVCacheGroup(specs, policy, one.block_size)
            )
        else:
            self.for_scheduler = config_of(lambda specs, one, _: kv.KVCacheGroupSpec(list(specs), one))
        self.for_worker = self.for_scheduler
        if len(set(dims)) > 1 and not HAS_MANAGERS:
            uniform = kv.UniformTypeKVCacheSpecs
            self.for_worker = config_of(
                lambda specs, *_: kv.KVCacheGroupSpec([*specs], uniform(block_size, specs))
            )

    def _layers(self, tables):
        for specs, table in zip(self._specs, tables, strict=True):
            for name, spec in specs.items():
                yield self.tensors[name], spec, table

    def write(self, tables, write, computed):
        for cache, spec, table in self._layers(tables):
            if isinstance(spec, kv.MambaSpec):
                cache[table] = computed
            else:
                parts = range(self._per_id)
                write(cache, [block * self._per_id + part for block in table for part in parts], computed)
            cache[: self._per_id if cache.dim() > 2 else 1] = torch.nan  # the null block

    def read(self, tables):
        return [cache[table] for cache, _, table in self._layers(tables)]
