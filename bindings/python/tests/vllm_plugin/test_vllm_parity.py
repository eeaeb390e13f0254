"""kvpack against vLLM's own compiled ops."""

import random
from pathlib import Path

import pytest
import torch
from engine import FP8, halves, ops, packed_by_vllm, random_bits, require_op, same_bytes
from safetensors.torch import load_file
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, _get_attn_isa

import kvpack
from kvpack.vllm import reshape_and_cache

DATA = Path(__file__).parents[4] / "tests" / "data"
LAYOUT_OF = {"vec": "vec", "vec16": "vec", "amx": "amx"}
CASES = [
    ("vec", torch.bfloat16),
    ("vec", torch.float16),
    ("vec", torch.float32),
    ("vec16", torch.bfloat16),
    ("amx", torch.bfloat16),
    ("amx", torch.float16),
]


def random_shapes(isa, count):
    """[blocks, heads, block_size, 2 * head size], through every head size that the isa takes."""
    rng = random.Random(0)
    dims = [dim for dim in CPUAttentionBackend.get_supported_head_sizes() if isa == "vec16" or dim % 32 == 0]
    for index in range(count):
        block_size = rng.choice([32, 64, 96, 128, 256])
        yield rng, (rng.randint(1, 5), rng.randint(1, 4), block_size, 2 * dims[index % len(dims)])


@pytest.mark.parametrize(("isa", "dtype"), CASES, ids=str)
def test_pack_writes_vllms_bytes(isa, dtype):
    require_op(isa)
    for rng, shape in random_shapes(isa, 33):
        plain = random_bits(shape, dtype)
        blocks = rng.sample(range(shape[0]), rng.randint(1, shape[0]))
        cache = plain.clone()
        kvpack.pack(cache, blocks, layout=LAYOUT_OF[isa])
        assert same_bytes(cache, packed_by_vllm(plain, blocks, isa)), (shape, blocks)
        kvpack.unpack(cache, blocks, layout=LAYOUT_OF[isa])
        assert same_bytes(cache, plain), (shape, blocks)


def check_token_writes(isa, rng, cache, make_rows, **options):
    blocks, heads, block_size, row = cache.shape
    # Distinct, since vLLM's threads race for a repeated slot: a run, scattered slots and padding.
    slots = list(range(blocks * block_size))
    run = slots[rng.randrange(block_size) :][: rng.randint(1, 2 * block_size)]
    others = sorted(set(slots) - set(run))
    slots = torch.tensor([*run, -1, *rng.sample(others, min(len(others), 9))])
    key, value = make_rows((len(slots), heads, row)).chunk(2, dim=2)
    expected = cache.clone()
    ops.cpu_attn_reshape_and_cache(key, value, *halves(expected), slots, isa, **options)
    reshape_and_cache(key, value, *halves(cache), slots, isa, **options)
    assert same_bytes(cache, expected), cache.shape


@pytest.mark.parametrize(("isa", "dtype"), CASES, ids=str)
def test_token_writes_match_vllms_op(isa, dtype):
    require_op(isa)
    for rng, shape in random_shapes(isa, 22):
        check_token_writes(isa, rng, random_bits(shape, dtype), lambda rows: random_bits(rows, dtype))


@pytest.mark.parametrize("kv_cache_dtype", FP8)
@pytest.mark.parametrize("isa", ["vec", "amx"])
def test_fp8_token_writes_match_vllms_op(isa, kv_cache_dtype):
    require_op(isa, kv_cache_dtype)

    def exact_in_fp8(shape):  # vLLM 0.32 truncates, where kvpack rounds
        magnitudes = torch.randint(0x20, 0x60, shape, dtype=torch.uint8).view(FP8[kv_cache_dtype])
        return magnitudes.to(torch.bfloat16) * (torch.randint(2, shape) * 2 - 1)

    options = {"kv_cache_dtype": kv_cache_dtype, "k_scale": 2.0, "v_scale": 0.5}
    for rng, shape in random_shapes(isa, 9):
        check_token_writes(isa, rng, random_bits(shape, torch.uint8), exact_in_fp8, **options)


def attend(query, cache, num_tokens, isa):
    """One decode step by vLLM's kernel."""
    blocks, kv_heads, _, row = cache.shape
    starts, lengths = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([num_tokens], dtype=torch.int32)
    schedule = ops.cpu_attn_get_scheduler_metadata(
        1, len(query), kv_heads, row // 2, lengths, query.dtype, starts, True, -1, isa, False
    )
    output, table = torch.empty_like(query[None]), torch.arange(blocks, dtype=torch.int32)[None]
    scale = (row // 2) ** -0.5
    ops.cpu_attention_with_kv_cache(
        query[None], *halves(cache), output, starts, lengths, scale, True, None, -1, table, 0, schedule, None
    )
    return output[0].double()


@pytest.mark.parametrize(("name", "isa"), [("bf16", "vec"), ("f16", "vec"), ("bf16", "amx")])
def test_vllms_attention_reads_what_kvpack_packed(name, isa):
    if isa == "amx" and not (torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()):
        pytest.skip("vLLM's attention over amx needs a CPU with AMX")
    data = load_file(DATA / f"smollm2-{name}.safetensors")
    cache, num_tokens = data["cache"].clone(), 101

    def error():
        return (attend(data["query"], cache, num_tokens, isa) - data["attention"]).abs().max()

    assert error() > 1
    cache[1, :, num_tokens - 64 :] = torch.nan
    kvpack.pack(cache, [0, 1], layout=isa, num_tokens=num_tokens)
    assert error() < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_auto_is_the_layout_that_vllm_picks(dtype):
    for dim in CPUAttentionBackend.get_supported_head_sizes():
        expected = LAYOUT_OF[_get_attn_isa(dtype, 64, dim)]
        assert kvpack.vllm_layout(dtype, block_size=64, key_dim=dim) == expected, dim


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("num_tokens", [50, 3000])
def test_attention_is_as_exact_as_vllms(dtype, num_tokens):
    torch.manual_seed(0)
    cache, query = torch.randn(47, 8, 64, 256).to(dtype), torch.randn(32, 128).to(dtype)
    keys, values = cache.double().transpose(0, 1).flatten(1, 2)[:, :num_tokens].chunk(2, dim=2)
    right = ((query.double().view(8, 4, 128) @ keys.mT / 128**0.5).softmax(2) @ values).view(32, 128)
    kvpack.pack(cache, range(47), layout="vec")
    out, packed = torch.empty_like(query[None]), kvpack.Cache.fused(cache, order="head-major", layout="vec")
    kvpack.attend(query[None], packed, [range(47)], [num_tokens], out=out)
    # Both are left with little but the rounding of the output.
    assert (out[0] - right).norm() <= 1.0001 * (attend(query, cache, num_tokens, "vec") - right).norm()
