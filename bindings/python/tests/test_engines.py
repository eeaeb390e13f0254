"""Caches and block lists as engines hold them."""

import numpy as np
import pytest
from formula import packed, paged, random_bits, same_bytes

import kvpack
from kvpack import Cache

PLAIN = random_bits((3, 2, 32, 128))


def fused(layers, layout="plain"):
    return Cache.fused(layers, order="head-major", layout=layout)


def with_tail(block, tokens):
    return np.where(np.arange(32)[:, None] < tokens, block, 0)


@pytest.mark.parametrize(
    ("blocks", "options", "live"),
    [
        ([1, -1], {"num_tokens": 32}, 32),
        (np.int32([1, -1, -7]), {"num_tokens": 5}, 5),
        ([0, 0, 1], {"num_tokens": 70, "null_block": 0}, 6),
        ([0, 1, 0], {"null_block": 0}, 32),
        ([-1, -1, 1, -1], {"num_tokens": 70, "null_block": -1}, 6),
        *((np.array([1], dtype), {}, 32) for dtype in (np.uint8, np.int16, np.uint32, np.uint64)),
    ],
)
def test_only_the_real_block_is_touched(blocks, options, live):
    cache, copy, expected = PLAIN.copy(), PLAIN.copy(), PLAIN.copy()
    expected[1] = packed(with_tail(PLAIN[1], live), "vec")
    kvpack.pack(cache, blocks, layout="vec", **options)
    kvpack.convert(fused(PLAIN), fused(copy, "vec"), blocks, **options)
    assert same_bytes(cache, expected)
    assert same_bytes(copy, expected)
    kvpack.unpack(cache, blocks, layout="vec", **options)
    assert same_bytes(cache, np.stack([PLAIN[0], with_tail(PLAIN[1], live), PLAIN[2]]))


def test_a_window_that_starts_inside_a_larger_block():
    cache = random_bits((3, 2, 64, 128), seed=1)
    expected = cache.copy()
    expected[2] = packed(np.concatenate([0 * PLAIN[0], PLAIN[2]], axis=1), "amx")
    kvpack.convert(fused(PLAIN), fused(cache, "amx"), [0, 0, 0, 2], [1, 2], null_block=0)
    assert same_bytes(cache, expected)


def test_an_unpaged_source_is_not_the_null_block():
    rows, cache = random_bits((64, 2, 128), seed=1), PLAIN.copy()
    kvpack.convert(Cache.fused(rows, order="token-major"), fused(cache), [0], [0, 2], null_block=0)
    assert same_bytes(cache, np.stack([PLAIN[0], PLAIN[1], paged(rows, 32)[1]]))


def test_a_batch_says_which_cache_has_the_null_block():
    batch, cache = random_bits((2, 64, 2, 128), seed=1), PLAIN.copy()
    arguments = Cache.fused(batch, order="token-major"), fused(cache), [0], [0, 2]
    with pytest.raises(ValueError, match=r"the source lists only block 0.*null_block=\("):
        kvpack.convert(*arguments, null_block=0)
    kvpack.convert(*arguments, null_block=(None, 0))
    assert same_bytes(cache, np.stack([PLAIN[0], PLAIN[1], paged(batch[0], 32)[1]]))


def test_layers_that_share_a_cache_are_converted_once():
    cache, other, copy = PLAIN.copy(), PLAIN.copy(), np.zeros_like(PLAIN)
    kvpack.pack([cache, other, cache[:], cache], range(3), layout="vec")
    kvpack.convert(fused([PLAIN, PLAIN]), fused([copy, copy], "vec"), range(3))
    assert all(same_bytes(layer, packed(PLAIN, "vec")) for layer in (cache, other, copy))


def test_a_shared_destination_takes_one_source_and_one_scale():
    wide, narrow = np.ones((1, 1, 2, 4), np.float32), np.zeros((1, 1, 2, 4), np.uint8)
    twice = Cache.fused([narrow, narrow], order="head-major", dtype="fp8-e4m3")
    for sources, scale in [([wide, wide.copy()], 1), ([wide, wide], [[1], [2]])]:
        with pytest.raises(ValueError, match="layer 1 overlaps"):
            kvpack.convert(fused(sources), twice, [0], cast=kvpack.Quantize(scale))
    assert not narrow.any()


@pytest.mark.parametrize("axis", [1, 2])
def test_a_latent_cache_may_have_a_head_axis(axis):
    source, destination = random_bits((4, 16, 72)), np.zeros((1, 64, 72), np.uint16)
    caches = (Cache.latent(np.expand_dims(cache, axis)) for cache in (source, destination))
    kvpack.convert(*caches, range(4), [0])
    assert same_bytes(destination, source.reshape(1, 64, 72))


def amd(plain, layout):
    """The keys and values of a fused cache, with the axes that vLLM gives them."""
    (*outer, tokens, row), x = plain.shape, 16 // plain.itemsize
    keys, values = np.split(plain, 2, axis=-1)
    keys = keys.reshape(*outer, tokens, -1, x).swapaxes(-3, -2)
    values = values if layout == "rocm" else values.reshape(*outer, -1, x, row // 2)
    return keys.copy(), values.swapaxes(-2, -1).copy()


@pytest.mark.parametrize("layout", ["rocm", "aiter"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_rocm_pages_both_ways(layout, dtype):
    rows = random_bits((128, 2, 192), dtype)
    pages = amd(paged(rows, 16), layout)
    cache = np.zeros((2, 2, 64, 192), dtype)
    kvpack.convert(
        Cache.split(*pages, order="head-major", layout=layout), fused(cache, "vec"), range(8), [0, 1]
    )
    assert same_bytes(cache, packed(paged(rows, 64), "vec"))

    for expected, blocks in [(pages, range(8)), (amd(rows.swapaxes(0, 1), layout), [0])]:
        back = [np.zeros_like(half) for half in expected]
        kvpack.convert(
            fused(cache, "vec"), Cache.split(*back, order="head-major", layout=layout), [0, 1], blocks
        )
        assert all(map(same_bytes, back, expected))


BAD_PAGES = {
    r"keys as \[blocks, heads, dim / 8, block_size, 8\]": lambda k, v: (
        k.reshape(3, 2, 16, 32, 4),
        v,
    ),
    r"keys as .* not as \[3, 2, 32, 64\]": lambda k, v: (k.reshape(3, 2, 32, 64), v),
    r"values as \[blocks, heads, block_size / 8, dim, 8\]": lambda k, v: (k, v.reshape(3, 2, 64, 32)),
    "in the keys but": lambda k, v: (k, v[:, :, :2]),
    "dense tiles": lambda k, v: (k.swapaxes(2, 3), v),
    "block_size is 0": lambda k, v: (k[:, :, :, :0], v[:, :, :0]),
}


@pytest.mark.parametrize("cause", BAD_PAGES)
def test_bad_pages(cause):
    pages = amd(np.zeros_like(PLAIN), "aiter")
    destination = Cache.split(*BAD_PAGES[cause](*pages), order="head-major", layout="aiter")
    with pytest.raises(ValueError, match=f"^destination: .*{cause}"):
        kvpack.convert(fused(PLAIN), destination, [0])
    assert not any(half.any() for half in pages)


@pytest.mark.parametrize("rotary_dim", [None, 64, 20])
def test_rotary_channels_there_and_back(rotary_dim):
    channels, cache = rotary_dim or 64, np.zeros_like(PLAIN)
    order = [*np.arange(channels).reshape(2, -1).T.ravel(), *range(channels, 128)]
    kvpack.convert(
        fused(PLAIN), fused(cache, "amx"), range(3), rotary="to-interleaved", rotary_dim=rotary_dim
    )
    assert same_bytes(cache, packed(PLAIN[..., order], "amx"))
    kvpack.convert(fused(cache, "amx"), fused(cache), range(3), rotary="to-halves", rotary_dim=rotary_dim)
    assert same_bytes(cache, PLAIN)
