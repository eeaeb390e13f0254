"""Attention layers with only what a connector sees: their backend, scales and how they write a cache."""

from types import SimpleNamespace

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends import cpu_attn

import kvpack

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2, "fnuz": torch.float8_e4m3fnuz}
# How the backends of these names hold a block here. Any other holds plain rows, and None cannot be asked.
ORDERS = {"CPU_ATTN": "native", "ROCM_ATTN": "rocm", "B12X": "shuffled", "HPC_ATTN": None}


def rocm(blocks):
    """As vLLM's `PagedAttention.split_kv_cache` views a page."""
    keys, values = blocks.chunk(2, dim=3)
    keys = keys.unflatten(3, (-1, 16 // blocks.element_size())).transpose(2, 3)
    return torch.cat([keys.flatten(1), values.transpose(2, 3).flatten(1)], dim=1).view(blocks.shape)


def in_order(blocks, order):
    if order in ("vec", "amx"):
        kvpack.pack(blocks, range(len(blocks)), layout=order)
    return rocm(blocks) if order == "rocm" else blocks.flip(3) if order == "shuffled" else blocks


def quantised(rows, scale, dtype):
    limit = torch.finfo(dtype).max
    return (rows.float() / scale.view(-1, 1)).clamp(-limit, limit).to(dtype).view(torch.uint8)


class Attention(AttentionLayerBase):
    """It writes one whole block at a time, unless vLLM's own CPU backend does."""

    attn_type = cpu_attn.AttentionType.DECODER

    def __init__(self, backend, spec, isa, order, kv_cache_dtype, scales):
        self._backend, self._spec, self._order, self._fp8 = backend, spec, order, FP8.get(kv_cache_dtype)
        self.isa, self.kv_cache_dtype = isa, kv_cache_dtype.replace("fnuz", "fp8")
        self.num_kv_heads = getattr(spec, "num_kv_heads", 0)
        self.head_size = self.head_size_v = getattr(spec, "head_size", 0)
        self.impl = SimpleNamespace(**{"do_kv_cache_update": self._write} if order else {})
        self.set_scales(scales)

    def set_scales(self, scales):
        """Keys have these, for all of this rank's heads or for each, and values twice as much."""
        self._k_scale = torch.tensor(scales)
        self._v_scale = 2 * self._k_scale
        self._k_scale_float, self._v_scale_float = self._k_scale.max().item(), self._v_scale.max().item()

    def _write(self, layer, key, value, cache, slots):
        if self._order == "native":
            return cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update(self, layer, key, value, cache, slots)
        if self._fp8:
            key, value = quantised(key, self._k_scale, self._fp8), quantised(value, self._v_scale, self._fp8)
        block = torch.cat([key, value], dim=2).transpose(0, 1).contiguous()[None].to(cache.dtype)
        cache[slots[0] // len(slots)] = in_order(block, self._order)[0]

    def get_attn_backend(self):
        return self._backend

    def get_kv_cache_spec(self, vllm_config):
        return self._spec

    def get_kv_cache_config(self, vllm_config):
        raise NotImplementedError


class LatentAttention(Attention):
    """MLA, whose one head has a row of the same length as a key and a value would have."""

    def __init__(self, *args):
        super().__init__(*args)
        self.kv_lora_rank, self.qk_rope_head_dim = 2 * self.head_size - 16, 16

    def _write(self, latent, rotary, cache, slots, kv_cache_dtype, scale):
        self._v_scale = scale
        super()._write(self, latent[:, None], rotary, cache, slots)


def backend_named(name, kernel_block_size):
    class Backend(cpu_attn.CPUAttentionBackend):
        get_name = staticmethod(lambda: name)
        full_cls_name = staticmethod(lambda: name)
        if kernel_block_size:
            get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [kernel_block_size])
        else:
            get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [cpu_attn.MultipleOf(16)])

    return Backend
