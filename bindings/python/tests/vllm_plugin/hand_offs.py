"""Handing a request from one node to another, and the bytes that must arrive."""

import functools

import torch
from engine import packed_by_vllm, same_bytes
from nodes import HEADS
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

import kvpack

GPU = {"backend": "FLASH_ATTN", "kvpack": "off"}
STOCK_CPU = {"kvpack": "off"}
OTHER_LAYOUT = "vec" if torch.cpu._is_amx_tile_supported() else "amx"


@functools.cache
def rows(dtype, row):
    """Every prompt's keys and values, as [tokens, heads, row]."""
    return torch.randn(1024, HEADS, row).to(dtype)


def plain_blocks(cache, count, num_tokens, tail):
    _, _, block_size, row = cache.shape
    tokens = rows(cache.dtype, row)[: count * block_size].clone()
    tokens[num_tokens:] = tail
    return tokens.view(count, block_size, HEADS, row).transpose(1, 2).contiguous()


def native(blocks):
    isa = _get_attn_isa(blocks.dtype, blocks.shape[2], blocks.shape[3] // 2)
    return packed_by_vllm(blocks, list(range(len(blocks))), isa)


def prefill(source, num_tokens, layout):
    def write(cache, ids, computed):
        blocks = plain_blocks(cache, len(ids), computed, tail=torch.nan)
        if layout == OTHER_LAYOUT:
            kvpack.pack(blocks, range(len(ids)), layout=layout)
        cache[ids] = native(blocks) if layout == "native" else blocks

    return source.prefill(num_tokens, write)


def hand_off(source, decoder, layout, num_tokens=97):
    return decoder.decode(num_tokens, prefill(source, num_tokens, layout), source)


def is_right(layers, num_tokens=97, tail=0):
    assert layers, "the request failed"
    return all(same_bytes(each, native(plain_blocks(each, len(each), num_tokens, tail))) for each in layers)
