"""One rank's layers and caches. vLLM's own code places and allocates them."""

import math
import pkgutil
from dataclasses import dataclass

import torch
import vllm
from layers import FP8, ORDERS, Attention, LatentAttention, backend_named
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker.utils import allocate_kv_cache

BLOCKS, HEADS = 64, 2
RELEASE = tuple(map(int, vllm.__version__.split(".")[:2]))
# From 0.35 a group's manager says which tokens it keeps, and before that its spec.
HAS_MANAGERS = RELEASE >= (0, 35)
# From 0.36 NIXL pairs each rank's share of a page, whatever the ranks' blocks and heads.
PAIRS_SHARDS = RELEASE >= (0, 36)
planning = pkgutil.resolve_name(f"vllm.v1.core.kv_cache_{'planning' if RELEASE >= (0, 33) else 'utils'}")


def attention(kind, shape, **policy):
    """A layer's spec, and from 0.35 its manager's configuration."""
    if HAS_MANAGERS:
        return kv.AttentionSpec(**shape), getattr(managers, f"{kind}Manager").config(**policy)
    return getattr(kv, f"{kind}Spec")(**shape, **policy), None


@dataclass(frozen=True)
class Full:
    scale: int = 1  # blocks so many times longer, of heads as many times narrower
    backend: str | None = None  # in place of the node's
    kv_cache_dtype: str | None = None  # likewise

    def describe(self, shape, ranks):
        return attention("FullAttention", shape)


@dataclass(frozen=True)
class Window(Full):
    tokens: int = 150

    def describe(self, shape, ranks):
        return attention("SlidingWindow", shape, sliding_window=self.tokens)


class Chunks(Full):
    def describe(self, shape, ranks):
        return attention("ChunkedLocalAttention", shape, attention_chunk_size=256)


@dataclass(frozen=True)
class State(Full):
    backend: str = "MAMBA2_ATTN"
    dtype: torch.dtype = torch.float32
    width: int = 3
    more: tuple = ()  # the shapes of further parts, as with ReplaySSM
    layer: str = "Attention"  # the name of its class

    def describe(self, shape, ranks):
        spec = kv.MambaSpec(
            block_size=1024,
            shapes=((128 // ranks, self.width), (4 // ranks, 16, 8), *self.more),
            dtypes=(shape["dtype"], self.dtype, *[self.dtype] * len(self.more)),
            page_size_padded=Full().describe(shape, ranks)[0].page_size_bytes,
            mamba_type=MambaAttentionBackendEnum[self.backend.replace("2_ATTN", "2")],
        )
        if PAIRS_SHARDS and not self.more:
            name_parts = pkgutil.resolve_name(
                "vllm.model_executor.layers.mamba.mamba_utils:create_conv_temporal_state_spec"
            )
            spec = name_parts(spec, {name: n // ranks for name, n in projections(spec).items()})
        return spec, managers.MambaManager.config() if HAS_MANAGERS else None


def matrices_after(num_tokens):
    """Every prompt's recurrent state, as a GPU holds it: [heads, value channels, key channels]."""
    return 1000 * num_tokens + torch.arange(4 * 16 * 8.0).view(4, 16, 8)


def projections(spec):
    """The convolution's channels, over all ranks."""
    is_gdn = spec.mamba_type.name == "GDN_ATTN"
    return {"q": 32, "k": 32, "v": 64} if is_gdn else {"x": 64, "B": 32, "C": 32}


def convolution_after(num_tokens):
    """A value for each of its channels."""
    return (num_tokens + torch.arange(128.0)) % 256


def share_of_channels(spec, rank, ranks):
    """Ranks divide each of the convolution's three projections."""
    sizes = list(projections(spec).values())
    return torch.cat([each.chunk(ranks)[rank] for each in torch.arange(128).split(sizes)])


def transposed(matrices):
    return matrices.mT.reshape(matrices.shape)


def parts_of(pages, spec):
    """The convolution's state and the matrices, as a layer views its pages."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    parts = zip(pages.flatten(1).split(sizes, dim=1), spec.shapes, spec.dtypes, strict=True)
    return [part.view(dtype).unflatten(1, shape) for part, shape, dtype in parts][:2]


class Caches:
    """Each group has a layer for each of `dims`. What nobody has written is NaN."""

    def __init__(
        self, config, backend, kernel_block_size, dims, groups, layout, kv_cache_dtype, scales, rank
    ):
        dtype, block_size = config.model_config.dtype, config.cache_config.block_size
        ranks = config.parallel_config.tensor_parallel_size
        self._all_heads = config.model_config.get_total_num_kv_heads()
        heads, first_head = max(1, self._all_heads // ranks), rank * self._all_heads // ranks
        self._heads, self._rank, self._ranks = slice(first_head, first_head + heads), rank, ranks
        self._per_id = block_size // (kernel_block_size or block_size)
        self._is_transposed = backend == "CPU_ATTN" and dtype == torch.bfloat16  # if it is GDN's
        self.modules = {}
        names, self._specs, policies = [], [{} for _ in groups], [None] * len(groups)
        for dim in dims:
            for position, group in enumerate(groups):
                names.append(name := f"layers.{len(names)}.attn")
                shape = {"block_size": block_size * group.scale, "head_size": dim // group.scale}
                isa = cpu_attn._get_attn_isa(dtype, *shape.values())
                held = group.kv_cache_dtype or kv_cache_dtype
                shape |= {"num_kv_heads": heads, "dtype": torch.uint8 if held in FP8 else dtype}
                spec, policies[position] = group.describe(shape, ranks)
                self._specs[position][name] = spec
                named = backend_named(group.backend or backend, kernel_block_size)
                base = LatentAttention if "MLA" in named.get_name() else Attention
                kind = type(getattr(group, "layer", "Attention"), (base,), {})
                order = layout or ORDERS.get(named.get_name(), "plain")
                own_scales = scales[self._heads] if len(scales) > 1 else scales
                self.modules[name] = kind(named, spec, isa, order, held, own_scales)

        def group_of(specs, policy):
            first = next(iter(specs.values()))
            if HAS_MANAGERS:
                return kv.KVCacheGroup(specs, policy, first.block_size)
            is_uniform = len(set(specs.values())) == 1
            spec = first if is_uniform else kv.UniformTypeKVCacheSpecs(first.block_size, specs)
            return kv.KVCacheGroupSpec(list(specs), spec)

        config.cache_config.num_gpu_blocks_override = BLOCKS
        groups = list(map(group_of, self._specs, policies))
        plan = planning.get_kv_cache_config_from_groups(config, groups, BLOCKS)
        plan.hash_block_size, plan.global_kv_cache_groups = block_size, groups
        plan.prefix_cache_retention_interval = None  # all of a window's blocks are cached
        self.for_worker = self.for_scheduler = plan
        if not HAS_MANAGERS:
            self.for_scheduler = kv_cache_utils.generate_scheduler_kv_cache_config([plan])

        firsts = [next(iter(specs.values())) for specs in self._specs]
        self.block_size = math.lcm(*(spec.block_size for spec in firsts))
        sizes = [spec.block_size // self._split(spec) for spec in firsts]
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(self.for_worker, torch.device("cpu"), layout, sizes)
        self.tensors = {name: tensors[name] for name in names}
        tensors[names[0]].untyped_storage().fill_(255)
        for name, layer in self.modules.items():
            layer.kv_cache = tensors[name]

    def _split(self, spec):
        return 1 if isinstance(spec, kv.MambaSpec) else self._per_id

    def _layers(self, tables):
        for specs, table in zip(self._specs, tables, strict=True):
            for name, spec in specs.items():
                yield self.tensors[name], spec, table

    def write(self, tables, write, computed):
        for cache, spec, table in self._layers(tables):
            if isinstance(spec, kv.MambaSpec):
                convolution, matrices = parts_of(cache, spec)
                own = matrices_after(computed).chunk(self._ranks)[self._rank].to(matrices.dtype)
                is_transposed = self._is_transposed and spec.mamba_type.name == "GDN_ATTN"
                channels = convolution_after(computed)[share_of_channels(spec, self._rank, self._ranks)]
                convolution[table] = channels[:, None].to(convolution.dtype)
                matrices[table] = transposed(own) if is_transposed else own
            else:
                ids = [block * self._per_id + part for block in table for part in range(self._per_id)]
                blocks = cache.new_empty(len(ids), self._all_heads, *cache.shape[2:])
                write(blocks, list(range(len(ids))), computed)
                cache[ids] = blocks[:, self._heads]
            cache[: self._split(spec)].view(torch.uint8).fill_(255)  # the null block

    def read(self, tables):
        return [cache[table] for cache, _, table in self._layers(tables)]

    def read_states(self, pages):
        """Of one layer's pages from all ranks, the last: the convolution's state, and the matrices."""
        spec = next(
            each for specs in self._specs for each in specs.values() if isinstance(each, kv.MambaSpec)
        )
        convolution, matrices = (part.flatten(0, 1) for part in parts_of(pages[-1], spec))
        channels = torch.cat([share_of_channels(spec, rank, self._ranks) for rank in range(self._ranks)])
        return convolution[channels.argsort()], matrices
