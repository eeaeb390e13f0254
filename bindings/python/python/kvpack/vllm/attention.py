"""vLLM's CPU attention backend, with kvpack's attention for the requests that decode."""

import copy
import ctypes
import mmap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends import cpu_attn

import kvpack

from . import reshape_and_cache
from .compat import replace_method
from .report import say_whose_attention

_Stock = cpu_attn.CPUAttentionBackendImpl
_LAYOUTS = {"vec": "vec", "vec16": "vec", "amx": "amx"}
_FP8 = {"fp8": "fp8-e4m3", "fp8_e4m3": "fp8-e4m3", "fp8_e5m2": "fp8-e5m2"}
# With fewer tokens for each request a step's writes are scattered, and vLLM's op shares those out better.
_PROMPT_TOKENS = 32
# For each KV head. With 16, vLLM's op is level with kvpack in bf16, and ahead in fp8.
_MOST_HEADS_WITH_AMX = 8
# As a share of the output. Rounding to bf16 gives 0.003, and any misreading far more.
_TOLERANCE = 0.02
_advised: WeakSet[Any] = WeakSet()  # the layers share one allocation


class Decodes(NamedTuple):
    """The requests at the front of a batch that kvpack takes, and vLLM's metadata for the rest."""

    block_tables: Any
    lengths: Any
    starts: Any
    num_tokens: int
    rest: Any


@dataclass
class Metadata(cpu_attn.CPUAttentionMetadata):  # type: ignore[misc]
    kvpack_decodes: Decodes | None = None  # a field, since some of vLLM's wrappers copy only those


class Builder(cpu_attn.CPUAttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, config, device)
        drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        self._most_queries = 1 + 2 * drafts  # parallel drafting doubles them
        self._taken: list[Any] = []
        if self.isa.startswith("amx"):  # vLLM leaves asking Linux to its libraries
            kvpack.enable_backend("amx")
        reasons: dict[str, str | None] = {}
        for name in layer_names:
            impl = config.compilation_config.static_forward_context[name].impl
            if (kind := self._kind(impl)) not in reasons:
                reasons[kind] = self._why_not(impl)
                say_whose_attention(kind, reasons[kind], _LAYOUTS.get(self.isa))
            impl.is_kvpacks = not reasons[kind]
            self._taken += [impl] * impl.is_kvpacks
        # The runner then puts the decoding requests first. Up to 0.33 that mixes up an encoder's outputs.
        if self._taken and not config.model_config.is_encoder_decoder:
            self.reorder_batch_threshold = self._most_queries

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        whole = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if not self._taken:
            return whole
        starts, lengths = whole.query_start_loc.tolist(), whole.seq_lens.tolist()
        requests, count = common_attn_metadata.num_reqs, 0
        while count < requests and starts[count + 1] - starts[count] <= min(
            self._most_queries, lengths[count]
        ):
            count += 1
        for impl in self._taken:
            impl.writes_a_prompt = starts[requests] >= _PROMPT_TOKENS * requests
        if count == 0 or whole.causal is not True:
            return whole
        rest = None
        if starts[count] < starts[requests]:
            others = copy.copy(common_attn_metadata)
            others.num_reqs, others.num_actual_tokens = (
                requests - count,
                whole.num_actual_tokens - starts[count],
            )
            others.query_start_loc = whole.query_start_loc[count:] - starts[count]
            others.seq_lens, others.block_table_tensor = whole.seq_lens[count:], whole.block_table[count:]
            rest = super().build(common_prefix_len, others, fast_build)
        own = whole.block_table[:count], whole.seq_lens[:count], whole.query_start_loc[: count + 1]
        return Metadata(**vars(whole), kvpack_decodes=Decodes(*own, starts[count], rest))

    def _kind(self, impl: Any) -> str:
        cache = _FP8.get(impl.kv_cache_dtype) or str(self.dtype).removeprefix("torch.")
        features = {
            f"{impl.num_heads} heads of {impl.head_size} on {impl.num_kv_heads}": True,
            f"{cache} in blocks of {self.block_size}": True,
            f"a window of {impl.sliding_window}": impl.sliding_window > 0,
            "a soft cap": impl.logits_soft_cap,
            "sinks": impl.sinks is not None,
            "ALiBi": impl.alibi_slopes is not None,
            "an encoder": impl.attn_type != cpu_attn.AttentionType.DECODER,
        }
        return ", ".join(feature for feature, is_there in features.items() if is_there)

    def _why_not(self, impl: Any) -> str | None:
        if impl.alibi_slopes is not None or impl.attn_type != cpu_attn.AttentionType.DECODER:
            return "kvpack does not cover those"
        if self.isa not in _LAYOUTS or kvpack.selected_backend().name not in ("amx", "avx512", "avx2"):
            return "kvpack has no faster kernels here"
        if self.isa == "amx" and impl.num_heads > _MOST_HEADS_WITH_AMX * impl.num_kv_heads:
            return "its tiles are as fast with so many heads"
        try:
            self._compare(impl)
        except Exception as error:  # the layer may be anyone's
            return f"kvpack failed its check against vLLM's op, and stands aside: {error}"
        return None

    def _compare(self, impl: Any) -> None:
        """Both write a few blocks and attend to them, for one token and for three."""
        builder, impl, generator = copy.copy(self), copy.copy(impl), torch.Generator().manual_seed(0)
        if impl.sliding_window > 0:  # a token more or less shows only in a short window
            builder.window_size = impl.sliding_window = 9
        layer = SimpleNamespace(isa=self.isa, _k_scale_float=0.5, _v_scale_float=2.0)
        size, dim = self.block_size, impl.head_size

        def numbers(*shape: int) -> Any:  # which every type holds exactly, however it rounds
            return torch.randint(-4, 5, (*shape, dim), generator=generator).to(self.dtype)

        dtype = torch.uint8 if impl.kv_cache_dtype in _FP8 else self.dtype
        theirs, ours = torch.zeros(2, 3, impl.num_kv_heads, size, 2 * dim, dtype=dtype)
        (keys, values), slots = numbers(2, 3 * size, impl.num_kv_heads), torch.arange(3 * size)
        _Stock.do_kv_cache_update(impl, layer, keys, values, theirs, slots)
        _write(impl, layer, keys, values, ours, slots)
        if not ours.equal(theirs):
            raise ValueError("they write other bytes")

        tables = torch.tensor([[2, 0], [1, 0]], dtype=torch.int32)
        lengths = torch.tensor([size + 7, 12], dtype=torch.int32)
        starts = torch.tensor([0, 1, 4], dtype=torch.int32)
        batch = SimpleNamespace(
            num_reqs=2, num_actual_tokens=4, max_query_len=3, max_seq_len=size + 7, causal=True
        )
        batch.query_start_loc, batch.seq_lens, batch.block_table_tensor = starts, lengths, tables
        batch.slot_mapping = slots[:4]
        query = numbers(4, impl.num_heads) / (4 * impl.scale * dim**0.5)
        expected, found = torch.zeros(2, *query.shape, dtype=self.dtype)
        metadata = cpu_attn.CPUAttentionMetadataBuilder.build(builder, 0, batch)
        _Stock.forward(impl, layer, query, None, None, theirs, metadata, expected)
        _attend(impl, layer, query, theirs, Decodes(tables, lengths, starts, 4, None), found)
        if not (error := float((found - expected).float().norm() / expected.float().norm())) < _TOLERANCE:
            raise ValueError(f"their outputs differ by {error:.1%}")


class Impl(_Stock):  # type: ignore[misc, valid-type]
    is_kvpacks = False  # until the layer has passed the check
    writes_a_prompt = False  # in this step

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Any,
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        decodes = getattr(attn_metadata, "kvpack_decodes", None)
        if not (decodes and self.is_kvpacks and output_scale is output_block_scale is None):
            scales = output_scale, output_block_scale
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, *scales)
        _attend(self, layer, query, kv_cache, decodes, output)
        if decodes.rest:
            done = decodes.num_tokens
            super().forward(layer, query[done:], key, value, kv_cache, decodes.rest, output[done:])
        return output

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        write = _write if self.writes_a_prompt else _Stock.do_kv_cache_update
        write(self, layer, key, value, kv_cache, slot_mapping)


class Backend(cpu_attn.CPUAttentionBackend):  # type: ignore[misc]
    """It keeps vLLM's name, since its cache is the same."""

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


def _attend(impl: Any, layer: Any, query: Any, kv_cache: Any, decodes: Decodes, output: Any) -> None:
    fp8 = _FP8.get(impl.kv_cache_dtype)
    kvpack.attend(
        query,
        kvpack.Cache.fused(kv_cache, order="head-major", layout=_LAYOUTS[layer.isa], dtype=fp8),
        decodes.block_tables,
        decodes.lengths,
        out=output,
        query_starts=decodes.starts,
        scale=impl.scale,
        window=impl.sliding_window if impl.sliding_window > 0 else None,
        soft_cap=impl.logits_soft_cap or None,
        sinks=impl.sinks,
        cast=kvpack.Dequantize(layer._k_scale_float, layer._v_scale_float) if fp8 else None,
        threads="openmp",
    )


def _write(impl: Any, layer: Any, key: Any, value: Any, kv_cache: Any, slots: Any) -> None:
    blocks, heads, block_size, _ = kv_cache.shape
    keys, values = kv_cache.view(blocks, heads, 2 * block_size, -1).chunk(2, dim=2)
    scales = layer._k_scale_float, layer._v_scale_float
    reshape_and_cache(key, value, keys, values, slots, layer.isa, *scales, impl.kv_cache_dtype)


def _bind_on_huge_pages(stock: Any, layer: Any, cache: Any) -> None:
    """vLLM has already touched the cache, so its small pages are joined now, as Linux 6.1 can."""
    stock(layer, cache)
    setting, collapse = Path("/sys/kernel/mm/transparent_hugepage/enabled"), 25
    storage = cache.untyped_storage()
    if storage not in _advised and setting.exists() and "[never]" not in setting.read_text():
        _advised.add(storage)
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        pages = max(0, storage.nbytes() - skipped) // mmap.PAGESIZE
        for advice in (mmap.MADV_HUGEPAGE, collapse):  # a refusal leaves the pages as they are
            start, length = (
                ctypes.c_void_p(storage.data_ptr() + skipped),
                ctypes.c_size_t(pages * mmap.PAGESIZE),
            )
            ctypes.CDLL(None).madvise(start, length, advice)


replace_method(Attention, "bind_kv_cache", _bind_on_huge_pages)
