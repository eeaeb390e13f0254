"""convert reaches every kind of plan."""

import ml_dtypes
import numpy as np
import pytest
from formula import packed, paged, random_bits, same_bytes

import kvpack
from kvpack import Cache

# 64 tokens of 4 heads, with keys and values of 32.
ROWS = random_bits((64, 4, 64))
PLAIN = paged(ROWS, 32)


def fused(layers, layout="plain", **options):
    return Cache.fused(layers, order="head-major", layout=layout, **options)


def split(array, order):
    return Cache.split(array[..., :32].copy(), array[..., 32:].copy(), order=order)


def paired(array):
    both = np.stack([array[..., :32], array[..., 32:]], axis=1)
    return Cache.split(both[:, 0], both[:, 1], order="head-major")


@pytest.mark.parametrize(
    ("source", "blocks"),
    [
        pytest.param(fused(PLAIN), [0, 1], id="head-major"),
        pytest.param(Cache.fused(ROWS.reshape(2, 32, 4, 64), order="token-major"), [0, 1], id="token-major"),
        pytest.param(fused(ROWS.reshape(2, 32, 4, 64).swapaxes(1, 2)), [0, 1], id="a permuted view"),
        pytest.param(split(PLAIN, "head-major"), [0, 1], id="split"),
        pytest.param(paired(PLAIN), [0, 1], id="paired"),
        pytest.param(split(ROWS, "token-major"), [0], id="unpaged token-major"),
        pytest.param(split(ROWS.swapaxes(0, 1), "head-major"), [0], id="unpaged head-major"),
        pytest.param(fused(paged(ROWS, 16)[::-1].copy()), [3, 2, 1, 0], id="smaller blocks"),
        pytest.param(fused(paged(ROWS, 64)), [0], id="larger blocks"),
        pytest.param(fused(packed(PLAIN, "vec"), "vec"), [0, 1], id="packed"),
        pytest.param(fused(np.broadcast_to(PLAIN, PLAIN.shape)), [0, 1], id="read-only"),
    ],
)
def test_any_source(source, blocks):
    cache = random_bits((3, 4, 32, 64), seed=1)
    expected = cache.copy()
    expected[[2, 0]] = packed(PLAIN, "amx")
    kvpack.convert(source, fused(cache, "amx"), blocks, [2, 0])
    assert same_bytes(cache, expected)


def test_packed_to_unpaged_keys_and_values():
    keys, values = np.zeros((2, 64, 4, 32), np.uint16)
    destination = Cache.split(keys, values, order="token-major")
    kvpack.convert(fused(packed(PLAIN, "amx"), "amx"), destination, [0, 1], [0])
    assert same_bytes(np.concatenate([keys, values], axis=-1), ROWS)


@pytest.mark.parametrize(
    ("contents", "describe"),
    [
        pytest.param(packed(PLAIN, "vec"), lambda cache: fused(cache, "vec"), id="packed"),
        pytest.param(
            ROWS,
            lambda cache: Cache.fused(cache.reshape(2, 32, 4, 64), order="token-major"),
            id="token-major",
        ),
        pytest.param(paged(ROWS, 8), lambda cache: fused(cache.reshape(8, 4, 8, 64)), id="smaller blocks"),
    ],
)
def test_in_place(contents, describe):
    cache = contents.reshape(PLAIN.shape).copy()
    expected = cache.copy()
    expected[1] = packed(PLAIN[1], "amx")
    kvpack.convert(describe(cache), fused(cache, "amx"), [1])
    assert same_bytes(cache, expected)


@pytest.mark.parametrize("layout", ["plain", "amx"])
def test_paired_blocks_are_regrouped_in_place(layout):
    cache = np.stack(np.split(paged(ROWS, 8), 2, axis=-1), axis=1)
    large = cache.reshape(2, 2, 4, 32, 32)
    expected = large.copy()
    tiles = PLAIN[1] if layout == "plain" else packed(PLAIN[1], layout).reshape(4, 2, 32, 32)
    expected[1] = np.stack(np.split(tiles, 2, axis=-1)) if layout == "plain" else tiles.swapaxes(0, 1)
    small = Cache.split(cache[:, 0], cache[:, 1], order="head-major")
    kvpack.convert(small, Cache.split(large[:, 0], large[:, 1], order="head-major", layout=layout), [1])
    assert same_bytes(large, expected)


def test_paired_blocks_become_fused_in_place():
    cache = np.stack(np.split(PLAIN, 2, axis=-1), axis=1)
    source = Cache.split(cache[:, 0], cache[:, 1], order="head-major")
    kvpack.convert(source, fused(cache.reshape(PLAIN.shape), "vec"), [0, 1])
    assert same_bytes(cache.reshape(PLAIN.shape), packed(PLAIN, "vec"))


def test_split_cache_in_place():
    cache = np.stack([PLAIN[..., :32], PLAIN[..., 32:]])
    before, after = (Cache.split(*cache, order="head-major", layout=layout) for layout in ("plain", "amx"))
    kvpack.convert(before, after, [0, 1])
    assert same_bytes(np.concatenate(cache, axis=2).reshape(PLAIN.shape), packed(PLAIN, "amx"))


@pytest.mark.parametrize(
    ("options", "taken", "placed"),
    [
        ({"heads": range(2, 4)}, slice(2, 4), slice(0, 2)),
        ({"heads": range(1, 2), "destination_head": 5}, slice(1, 2), slice(5, 6)),
        ({"destination_head": 1}, slice(0, 4), slice(1, 5)),
    ],
)
def test_head_ranges_leave_other_heads_alone(options, taken, placed):
    layers = [random_bits((2, 6, 32, 64), seed=seed) for seed in (1, 2)]
    expected = np.stack(layers)
    expected[:, :, placed] = packed(np.stack([PLAIN, ~PLAIN]), "vec")[:, :, taken]
    kvpack.convert(fused([PLAIN, ~PLAIN]), fused(layers, "vec"), [0, 1], **options)
    assert same_bytes(np.stack(layers), expected)


def test_slots_skip_negatives_and_keep_the_last_write():
    tokens = random_bits((5, 4, 64), seed=1)
    expected = ROWS.copy()
    expected[[40, 41, 7]] = tokens[[0, 1, 4]]
    cache = packed(PLAIN, "amx")
    kvpack.convert(Cache.fused(tokens, order="token-major"), fused(cache, "amx"), slots=[40, 41, 7, -1, 7])
    assert same_bytes(cache, packed(paged(expected, 32), "amx"))


def test_source_slots_save_a_chunk():
    chunk = random_bits((4, 4, 64), seed=1)
    saved = Cache.fused(chunk, order="token-major")
    kvpack.convert(
        fused(packed(PLAIN, "amx"), "amx"), saved, source_slots=[37, 38, 2], destination_blocks=[0]
    )
    assert same_bytes(chunk, paged(ROWS[[37, 38, 2]], 4)[0].swapaxes(0, 1))


@pytest.mark.parametrize("source", [{"source_slots": np.int32([32, 33, 34])}, {"blocks": [1]}], ids=list)
def test_slots_go_with_either_kind_of_source(source):
    cache, expected = packed(~PLAIN, "amx"), ~ROWS
    expected[[9, 3]] = ROWS[[32, 34]]
    kvpack.convert(fused(packed(PLAIN, "vec"), "vec"), fused(cache, "amx"), slots=[9, -1, 3], **source)
    assert same_bytes(cache, packed(paged(expected, 32), "amx"))


@pytest.mark.parametrize("layout", ["vec", "amx"])
@pytest.mark.parametrize(
    ("lists", "read", "written"),
    [
        ({"blocks": [1], "destination_blocks": [0]}, np.r_[32:64], np.r_[:32]),
        ({"blocks": [1, 0], "destination_blocks": [0, 1]}, np.r_[32:64, :32], np.r_[:64]),
        ({"source_slots": [41, 44, 46], "slots": [40, 41, 42]}, [41, 44, 46], [40, 41, 42]),
        ({"source_slots": range(63), "slots": range(1, 64)}, np.r_[:63], np.r_[1:64]),
    ],
    ids=["fork", "swap", "accepted drafts", "shift up"],
)
def test_within_one_cache_every_token_is_read_before_any_is_written(layout, lists, read, written):
    cache, expected = packed(PLAIN, layout), ROWS.copy()
    expected[written] = ROWS[read]
    kvpack.convert(fused(cache, layout), fused(cache, layout), **lists)
    assert same_bytes(cache, packed(paged(expected, 32), layout))


def test_a_chunk_that_starts_inside_a_block_leaves_live_tokens_and_zeroes_the_tail():
    chunk, cache = random_bits((20, 4, 64), seed=1), packed(PLAIN, "amx")
    source = Cache.fused(chunk, order="token-major")
    kvpack.convert(source, fused(cache, "amx"), source_slots=range(-25, 20), destination_blocks=[0, 1])
    assert same_bytes(cache, packed(paged(np.concatenate([ROWS[:25], chunk]), 32), "amx"))


def test_an_unpaged_layer_has_no_shared_null_block():
    sources, destinations = [PLAIN, PLAIN[0]], [np.zeros_like(PLAIN), np.zeros_like(PLAIN[0])]
    kvpack.convert(fused(sources), fused(destinations), [0], null_block=0)
    assert not destinations[0].any()
    assert same_bytes(destinations[1], PLAIN[0])


def test_a_null_block_of_one_side_holds_in_a_cache_of_one_block():
    destination = np.zeros_like(PLAIN[:1])
    kvpack.convert(fused(PLAIN), fused(destination), [1], [0], null_block=(None, 0))
    assert not destination.any()


@pytest.mark.parametrize("slots", [range(5, 9), range(60, 3, -7), range(-3, 9, 2), range(3, 4)], ids=str)
def test_a_range_is_the_list_of_its_ids(slots):
    by_range, by_list = np.zeros((2, *PLAIN.shape), np.uint16)
    kvpack.convert(fused(PLAIN), fused(by_range), slots=slots)
    kvpack.convert(fused(PLAIN), fused(by_list), slots=list(slots))
    assert by_range.any()
    assert same_bytes(by_range, by_list)


def test_dtype_restates_any_tensor_of_its_size():
    numbers = np.random.default_rng(0).normal(size=PLAIN.shape).astype(ml_dtypes.bfloat16)
    state = fused(numbers.view(np.float16), dtype="bf16")
    moved, widened = np.zeros_like(numbers), np.zeros(PLAIN.shape, np.float32)
    kvpack.convert(state, fused(moved, "amx"), [0, 1])
    kvpack.convert(state, fused(widened), [0, 1], cast="round")
    assert same_bytes(moved, packed(numbers, "amx"))
    assert same_bytes(widened, numbers.astype(np.float32))


def test_latent_cache_changes_block_size():
    source, destination = random_bits((4, 16, 72)), random_bits((2, 64, 72), seed=1)
    expected = destination.copy()
    expected[1] = source[[2, 0, 3, 1]].reshape(64, 72)
    expected[1, 50:] = 0
    kvpack.convert(Cache.latent(source), Cache.latent(destination), [2, 0, 3, 1], [1], num_tokens=50)
    assert same_bytes(destination, expected)


@pytest.mark.parametrize("as_integers", [False, True])
def test_rounding_cast(as_integers):
    source = np.random.default_rng(0).normal(size=PLAIN.shape).astype(np.float16)
    cache = np.zeros(PLAIN.shape, ml_dtypes.bfloat16)
    destination = fused(cache.view(np.int16), "amx", dtype="bf16") if as_integers else fused(cache, "amx")
    kvpack.convert(fused(source), destination, [0, 1], cast="round")
    assert same_bytes(cache, packed(source.astype(np.float32).astype(cache.dtype), "amx"))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_quantizing_scales_keys_and_values(dtype):
    source = np.random.default_rng(0).normal(scale=100, size=PLAIN.shape).astype(np.float32)
    largest = float(ml_dtypes.finfo(dtype).max)
    scaled = source * np.repeat(1 / np.float32([0.3, 7]), 32)
    cache = np.zeros(PLAIN.shape, np.uint8)
    kvpack.convert(fused(source), fused(cache, "vec", dtype=dtype), [0, 1], cast=kvpack.Quantize(0.3, 7))
    assert same_bytes(cache, packed(scaled.clip(-largest, largest).astype(dtype), "vec"))


@pytest.mark.parametrize("backend", kvpack.backends(), ids=lambda backend: backend.name)
def test_every_backend(backend):
    cache = np.zeros_like(PLAIN)
    arguments = fused(PLAIN), fused(cache, "amx"), [0, 1]
    state = kvpack.enable_backend(backend.name)
    if not state.available:
        with pytest.raises(ValueError, match=f"the {backend.name} backend is not available"):
            kvpack.convert(*arguments, backend=backend.name)
        pytest.skip(f"{backend.name}: {state.reason}")
    kvpack.convert(*arguments, backend=backend.name)
    assert same_bytes(cache, packed(PLAIN, "amx"))
