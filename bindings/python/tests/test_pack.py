"""pack and unpack write the right bytes, and no others."""

import csv
import hashlib
import inspect
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from formula import packed, paged, random_bits, same_bytes

import kvpack

SHAPE = (5, 3, 32, 128)
with (Path(__file__).parents[3] / "tests/data/vllm-digests.tsv").open() as table:
    DIGESTS = list(csv.DictReader(table, delimiter="\t"))


def splitmix64(count):
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


@pytest.mark.parametrize("row", DIGESTS, ids=lambda row: "-".join(list(row.values())[:6]))
def test_writes_what_vllm_wrote(row):
    shape = [int(row["blocks"]), int(row["heads"]), int(row["block_size"]), 2 * int(row["head_dim"])]
    cache = splitmix64(np.prod(shape)).astype(f"u{row['bytes']}").reshape(shape)
    kvpack.pack(cache, [int(block) for block in row["packed_blocks"].split(",")], layout=row["layout"])
    assert hashlib.sha256(cache).hexdigest() == row["sha256"]


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (np.float16, "vec"),
        (np.float32, "vec"),
        (np.int16, "amx"),
        (np.uint8, "amx"),
        (ml_dtypes.bfloat16, "amx"),
        (ml_dtypes.bfloat16, "bfmmla"),
        (ml_dtypes.float8_e4m3fn, "amx-fp8"),
        (ml_dtypes.float8_e5m2, "vec"),
    ],
)
def test_packs_the_listed_blocks_once_and_unpacks_them(dtype, layout):
    plain = random_bits(SHAPE, dtype)
    cache, expected = plain.copy(), plain.copy()
    expected[[3, 0]] = packed(plain[[3, 0]], layout)
    assert kvpack.pack(cache, [3, 0, 3], layout=layout) is None
    assert same_bytes(cache, expected)
    kvpack.unpack(cache, [0, 3], layout=layout)
    assert same_bytes(cache, plain)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_auto_is_the_layout_that_vllm_reads(dtype):
    cache = random_bits(SHAPE, dtype)
    expected = packed(cache, kvpack.vllm_layout(dtype, block_size=32, key_dim=64))
    kvpack.pack(cache, range(5))
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("tokens", [0, 1, 33, 64, 95, 96])
def test_zeroes_the_tail_in_token_order(tokens):
    cache, blocks = random_bits(SHAPE), [4, 1, 2]
    rows = cache[blocks].swapaxes(1, 2).reshape(96, 3, 128).copy()
    rows[tokens:] = 0
    expected = cache.copy()
    expected[blocks] = packed(paged(rows, 32), "amx")
    kvpack.pack(cache, blocks, layout="amx", num_tokens=tokens)
    assert same_bytes(cache, expected)


def test_keys_and_values_of_different_sizes():
    plain = random_bits((2, 2, 32, 320))
    cache = plain.copy()
    kvpack.pack(cache, [0, 1], layout="amx", key_dim=192)
    assert same_bytes(cache, packed(plain, "amx", key_dim=192))
    kvpack.unpack(cache, [0, 1], layout="amx", key_dim=192)
    assert same_bytes(cache, plain)


@pytest.mark.parametrize(
    "views",
    [
        pytest.param(list, id="one after another"),
        pytest.param(lambda pool: tuple(pool.swapaxes(0, 1)), id="layers inside blocks"),
        pytest.param(lambda pool: [pool[0, ::2], pool[0, 1::2], pool[1, :, 1:]], id="strided"),
        pytest.param(lambda pool: [pool[0].swapaxes(0, 1)], id="heads outermost"),
        pytest.param(lambda pool: [pool[0, :, :, :16], pool[1].view(np.uint8)], id="different shapes"),
        pytest.param(lambda pool: [], id="no layers"),
    ],
)
def test_layers_that_share_an_allocation(views):
    pool = random_bits((3, 4, 3, 32, 64))
    expected = pool.copy()
    for layer in views(expected):
        layer[1] = packed(layer[1], "amx")
    kvpack.pack(views(pool), [1], layout="amx")
    assert same_bytes(pool, expected)


@pytest.mark.parametrize(
    "blocks",
    [
        (3, 1),
        range(3, 0, -2),
        [np.int8(3), np.uint64(1)],
        np.array([3, 1], np.int32),
        np.array([1, 9, 3])[::-2],
        np.broadcast_to(np.array([3, 1]), (4, 2))[2],
    ],
    ids=repr,
)
def test_forms_of_block_ids(blocks):
    cache = random_bits(SHAPE)
    expected = cache.copy()
    expected[3], expected[1] = packed(cache[3], "vec"), 0
    kvpack.pack(cache, blocks, layout="vec", num_tokens=32)
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("blocks", [[], np.zeros(0, np.int64)], ids=repr)
def test_no_blocks_change_nothing(blocks):
    cache = random_bits(SHAPE)
    kvpack.pack(cache, blocks, layout="vec")
    assert same_bytes(cache, random_bits(SHAPE))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_keeps_no_reference(dtype):
    cache, blocks = np.zeros(SHAPE, dtype), np.array([0])
    before = sys.getrefcount(cache), sys.getrefcount(blocks)
    kvpack.pack(cache, blocks)
    with pytest.raises(ValueError, match="overlaps"):
        kvpack.pack([cache, cache[1:]], blocks)
    assert (sys.getrefcount(cache), sys.getrefcount(blocks)) == before


def test_signatures_are_fixed():
    assert [str(inspect.signature(function)) for function in (kvpack.pack, kvpack.unpack)] == [
        "(cache, blocks, *, layout='auto', num_tokens=None, null_block=None, key_dim=None, threads=1)"
    ] * 2
