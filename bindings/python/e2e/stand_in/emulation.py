"""Makes the CPU backend keep its cache in any order and dtype, without using kvpack.

Writes follow the layout's formula. Attention runs vLLM's real kernel over a private copy.
"""

import functools
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backends import cpu_attn

from kvpack.vllm import describe

from . import switched_on

ops = cpu_attn.ops
native_write = ops.cpu_attn_reshape_and_cache
native_attend = ops.cpu_attention_with_kv_cache
native_schedule = ops.cpu_attn_get_scheduler_metadata
native_isa = cpu_attn._get_attn_isa


class GpuStyleBackend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_name():
        return "FLASH_ATTN"


@functools.cache
def offsets(layout, block_size, dim):
    """Where a tile keeps each element, indexed by [token, key channels then value channels]."""
    token, channel = torch.arange(block_size)[:, None], torch.arange(dim)[None, :]
    if layout == "plain":
        keys = token * 2 * dim + channel
        return torch.cat([keys, keys + dim], dim=1)

    def panels(n, k, depth, width, run):
        return n // width * width * depth + k // run * width * run + n % width * run + k % run

    key_width, value_width, run = {"vec": (block_size, dim, 1), "amx": (16, 16, 2)}[layout]
    keys = panels(token, channel, dim, key_width, run)
    values = panels(channel, token, block_size, value_width, run)
    return torch.cat([keys, values + block_size * dim], dim=1)


def tiles_of(key_cache):
    """The fused cache that `key_cache` is half of, as [blocks, heads, elements]."""
    blocks, heads, block_size, dim = key_cache.shape
    return key_cache.as_strided((blocks, heads, 2 * block_size * dim), (*key_cache.stride()[:2], 1))


def write(layout, key, value, key_cache, value_cache, slots, isa, **quantisation):
    _, heads, block_size, dim = key_cache.shape
    rows = torch.cat([key, value], dim=2)[: len(slots)][slots >= 0]
    slots = slots[slots >= 0]
    if key_cache.dtype == torch.uint8:
        assert quantisation["kv_cache_dtype"] == "fp8", "only e4m3 is emulated"
        assert quantisation.get("k_scale", 1) == quantisation.get("v_scale", 1) == 1
        rows = rows.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    within_tile = offsets(layout, block_size, dim)[slots % block_size, None, :]
    block, head = slots[:, None, None] // block_size, torch.arange(heads)[None, :, None]
    tiles_of(key_cache)[block, head, within_tile] = rows


def fill_tail(key_cache, blocks, num_tokens, value):
    """Fills the unused slots of a plain cache, where a GPU leaves whatever was there before."""
    _, heads, block_size, _ = key_cache.shape
    if live := num_tokens % block_size:
        tiles_of(key_cache)[blocks[-1]].view(heads, block_size, -1)[:, live:] = value


def attend(layout, *, query, key_cache, value_cache, block_table, seq_lens, **rest):
    _, heads, block_size, dim = key_cache.shape
    own_table, rows = torch.zeros_like(block_table), []
    for request, num_tokens in enumerate(seq_lens.tolist()):
        blocks = block_table[request, : -(-num_tokens // block_size)]
        own_table[request, : len(blocks)] = torch.arange(len(blocks)) + sum(map(len, rows))
        if layout == "plain":
            fill_tail(key_cache, blocks, num_tokens, 0)
        rows.append(tiles_of(key_cache)[blocks][:, :, offsets(layout, block_size, dim)])
        if layout == "plain" and switched_on("stale-nan"):
            fill_tail(key_cache, blocks, num_tokens, torch.nan)

    rows = torch.cat(rows).transpose(1, 2).flatten(0, 1).contiguous()
    if rows.dtype == torch.uint8:
        rows = rows.view(torch.float8_e4m3fn).to(query.dtype)
    keys, values = rows.new_empty(len(rows) // block_size, heads, 2 * block_size, dim).chunk(2, 2)
    isa = native_isa(query.dtype, block_size, dim)
    native_write(*rows.chunk(2, dim=2), keys, values, torch.arange(len(rows)), isa)
    native_attend(
        query=query,
        key_cache=keys,
        value_cache=values,
        block_table=own_table,
        seq_lens=seq_lens,
        **rest | {"kv_cache_dtype": "auto"},
    )


def install(layout):
    ops.cpu_attn_reshape_and_cache = functools.partial(write, layout)
    ops.cpu_attention_with_kv_cache = functools.partial(attend, layout)
    ops.cpu_attn_get_scheduler_metadata = lambda **arguments: native_schedule(
        **arguments | {"kv_cache_dtype": "auto"}
    )
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
    cpu_attn._get_attn_isa = lambda dtype, block_size, dim, *_: native_isa(dtype, block_size, dim)


def hold_gdn_state_as_a_gpu_does():
    """Each matrix is transposed for the time in which one of vLLM's CPU ops has it."""

    def wrap(name, pool):
        def op(**arguments):
            state, slots = arguments[pool], arguments["initial_state_indices"].long()
            state[slots] = state[slots].mT
            result = native(**arguments)
            if (checkpoints := arguments.get("checkpoint_slots")) is not None:
                slots = torch.cat([slots, checkpoints[arguments["checkpoint_offsets"] > 0]])
            state[slots] = state[slots].mT
            return result

        native = getattr(gdn_attention.ops, name)
        setattr(gdn_attention.ops, name, op)

    wrap("chunk_gated_delta_rule_cpu", "initial_state")
    wrap("fused_sigmoid_gating_delta_rule_update_cpu", "initial_state_source")
    describe.current_platform = SimpleNamespace(is_cpu=lambda: False, device_name="cuda")
