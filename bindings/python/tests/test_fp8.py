"""fp8 and int8 in both directions, against the casts of ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest
from formula import packed, random_bits, same_bytes

import kvpack
from kvpack import Cache, Dequantize, Quantize, Rescale

FP8 = [getattr(ml_dtypes, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")]
WIDE = [ml_dtypes.bfloat16, np.float16, np.float32]
# Keys and values each hold every code.
CODES = np.tile(np.arange(256, dtype=np.uint8).reshape(1, 1, 2, 128), 2)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[backend.name for backend in kvpack.backends()])
def backend(request):
    state = kvpack.enable_backend(request.param)
    if not state.available:
        pytest.skip(f"{state.name}: {state.reason}")
    return state.name


def fused(layers, layout="plain"):
    return Cache.fused(layers, order="head-major", layout=layout)


def cast(source, dtype, how, **options):
    result = np.zeros(source.shape, dtype)
    kvpack.convert(fused(source), fused(result), range(len(source)), cast=how, **options)
    return result


def saturated(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return values.clip(-largest, largest).astype(dtype)


def same_but_for_nan_bits(found, expected):
    is_nan = np.isnan(expected)
    return (np.isnan(found) == is_nan).all() and same_bytes(found[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("source", FP8)
def test_rounding_every_code(backend, source):
    exact = CODES.view(source).astype(np.float32)
    for dtype in [*WIDE, *(other for other in FP8 if other is not source)]:
        expected = exact.astype(dtype) if dtype in WIDE else saturated(exact, dtype)
        assert same_but_for_nan_bits(cast(CODES.view(source), dtype, "round", backend=backend), expected)


@pytest.mark.parametrize("source", FP8)
@pytest.mark.parametrize("scales", [(0.02, 0.3), (3e-6, 417.3), (2e-38, 8e37)])
def test_dequantizing_every_code(backend, source, scales):
    product = CODES.view(source).astype(np.float32) * np.repeat(np.float32(scales), 128)
    for dtype in WIDE:
        found = cast(CODES.view(source), dtype, Dequantize(*scales), backend=backend)
        assert same_but_for_nan_bits(found, product.astype(dtype))


@pytest.mark.parametrize("dtype", FP8)
def test_quantizing_every_bf16(backend, dtype):
    source = np.tile(np.arange(2**16, dtype=np.uint16).reshape(1, 1, -1, 128), 2).view(ml_dtypes.bfloat16)
    scaled = source.astype(np.float32) * np.repeat(1 / np.float32([1, 0.3]), 128)
    expected = saturated(np.where(np.isnan(scaled), np.inf, scaled), dtype)
    assert same_bytes(cast(source, dtype, Quantize(1, 0.3), backend=backend), expected)


def test_rescaling_keeps_what_rounding_saturates():
    source = np.float32([[[[448, 256]]]]).astype(FP8[0])
    assert cast(source, FP8[2], "round").ravel().tolist() == [240, 240]
    assert cast(source, FP8[2], Rescale(0.5, 0.5)).ravel().tolist() == [224, 128]
    with pytest.raises(TypeError, match=r"can lose values.*kvpack.Rescale"):
        cast(source, FP8[2], Quantize(2, 2))


@pytest.mark.parametrize("source", FP8)
def test_rescaling_every_code(backend, source):
    product = CODES.view(source).astype(np.float32) * np.repeat(np.float32([0.37, 3]), 128)
    for dtype in FP8:
        found = cast(CODES.view(source), dtype, Rescale(0.37, 3), backend=backend)
        assert same_but_for_nan_bits(found, saturated(product, dtype))


def converted(source, dtype, how, backend=None):
    result = np.zeros(source.shape, dtype)
    caches = (Cache.fused(it, order="head-major", dtype=it.dtype.name) for it in (source, result))
    kvpack.convert(*caches, [0], cast=how, backend=backend)
    return result


def test_int8_is_a_number(backend):
    halved = converted(np.int8([[[100, -3]]]), np.float32, Dequantize(0.5), backend)
    assert halved.ravel().tolist() == [50, -1.5]
    quarters = np.arange(-640, 640, dtype=np.float32).reshape(1, -1, 128) / 4
    expected = np.rint(quarters).clip(-128, 127).astype(np.int8)
    assert same_bytes(converted(quarters * 2, np.int8, Quantize(2, 2), backend), expected)


def test_one_scale_serves_the_keys_and_the_values():
    tens = np.full((1, 1, 1, 2), 10, np.int8)
    for source, dtype, how, expected in [
        (tens, np.float32, Dequantize(0.1), 1),
        (tens, np.int8, Rescale(key_scale=[[3]]), 30),
        (tens.astype(np.float32), np.int8, Quantize(2), 5),
    ]:
        assert converted(source, dtype, how).ravel().tolist() == [expected, expected]
    with pytest.raises(TypeError, match="value_scale needs key_scale"):
        Quantize(value_scale=2)
    with pytest.raises(ValueError, match="give two arguments"):
        Dequantize((0.1, 0.2))


def test_a_flat_list_as_long_as_the_layers_is_refused():
    source = np.ones((2, 1, 2, 1, 2), FP8[0])

    def scaled(scales):
        result = np.zeros(source.shape, np.float32)
        kvpack.convert(fused(list(source)), fused(list(result)), [0], cast=Dequantize(scales, scales))
        return result[:, 0, :, 0, 0].tolist()

    with pytest.raises(ValueError, match=r"\[layers, 1\].*\[1, heads\]"):
        scaled([2, 3])
    assert scaled([[2, 3]]) == [[2, 3], [2, 3]]
    assert scaled([[2], [3]]) == [[2, 2], [3, 3]]


@pytest.mark.parametrize("layers", [64, 65, 500])
def test_the_plans_of_scales_by_layer_are_kept(layers):
    source, result = np.ones((layers, 1, 1, 1, 2), FP8[0]), np.zeros((layers, 1, 1, 1, 2), np.float32)
    scales, built = np.arange(1.0, layers + 1)[:, None] / layers, []
    # The first round may fill the cache, which then starts afresh.
    for _ in range(3):
        built.append(kvpack._native._plans_built())
        kvpack.convert(fused(list(source)), fused(list(result)), [0], cast=Dequantize(scales, layers))
    assert built[0] + layers == built[1] <= built[2] == kvpack._native._plans_built()


def test_chunks_of_many_lengths_keep_their_scales_and_other_plans():
    layers, heads = 40, 40
    scales = np.arange(1.0, layers * heads + 1).reshape(layers, heads)

    def convert(tokens):
        source = np.ones((layers, 1, heads, tokens, 2), FP8[0])
        result = np.zeros(source.shape, np.float32)
        before = kvpack._native._plans_built()
        kvpack.convert(fused(list(source)), fused(list(result)), [0], cast=Dequantize(scales))
        assert (result == scales[:, None, :, None, None]).all()
        return kvpack._native._plans_built() - before

    # Twice as many as the cache holds, so that it is full of these.
    assert [convert(tokens) for tokens in range(1, 21)] == [layers] * 20
    assert sum(convert(tokens) == 0 for tokens in range(20, 0, -1)) > 1


def test_a_plan_that_was_built_while_denormals_were_flushed_keeps_them():
    torch = pytest.importorskip("torch")
    source = CODES.view(FP8[1])
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        cast(source, np.float32, Dequantize(1e-34, 1e-34))
    finally:
        torch.set_flush_denormal(False)
    expected = source.astype(np.float32) * np.float32(1e-34)
    assert 0 < expected[0, 0, 0, 1] < np.finfo(np.float32).tiny
    assert same_but_for_nan_bits(cast(source, np.float32, Dequantize(1e-34, 1e-34)), expected)


SCALES = np.float32([[0.02, 0.3, 5], [7, 0.011, 1.3]])


@pytest.mark.parametrize(
    "keys", [0.5, SCALES[0], SCALES[:1], SCALES, SCALES[:, :1], SCALES.tolist()], ids=np.shape
)
@pytest.mark.parametrize("values", [np.float64([[2]]), SCALES[1], SCALES[::-1, 1:2]], ids=np.shape)
def test_scales_follow_the_layers_and_the_sources_heads(keys, values):
    both = np.stack([np.broadcast_to(np.float32(scale), (2, 3)) for scale in (keys, values)], axis=-1)
    scales = np.repeat(both, 32, axis=-1)[:, None, :, None]
    wide = np.random.default_rng(0).normal(size=(2, 1, 3, 16, 64)).astype(np.float32)
    expected = saturated(wide * (1 / scales), FP8[2])

    narrow = np.zeros(wide.shape, FP8[2])
    kvpack.convert(fused(list(wide)), fused(list(narrow), "vec"), [0], cast=Quantize(keys, values))
    assert same_bytes(narrow, packed(expected, "vec"))

    last_two = np.zeros((2, 1, 2, 16, 64), np.float32)
    back = Dequantize(keys, values)
    kvpack.convert(fused(list(narrow), "vec"), fused(list(last_two)), [0], heads=range(1, 3), cast=back)
    assert same_bytes(last_two, (expected.astype(np.float32) * scales)[:, :, 1:].copy())


def test_a_cast_keeps_a_copy_of_its_scales():
    scales = np.float32([0.5, 2])
    quantize = Quantize(scales, 4)
    scales[0] = 9
    assert (quantize.key_scale, quantize.value_scale) == ([0.5, 2], 4)
    assert repr(Dequantize([[1], [2]], 1)) == "Dequantize(key_scale=[[1.0], [2.0]], value_scale=1.0)"


@pytest.mark.parametrize(
    ("scale", "exception", "cause"),
    [
        (np.ones(4), ValueError, r"value_scale has shape \[4\], but the source has 2 layer\(s\) of 3 head"),
        (np.ones((3, 2)), ValueError, r"shape \[3, 2\]"),
        (np.ones((1, 2)), ValueError, r"shape \[1, 2\]"),
        (np.ones((2, 3, 1)), ValueError, r"shape \[2, 3, 1\]"),
        ([], ValueError, r"shape \[0\]"),
        ([[1, 2, 3], [1]], ValueError, "ragged"),
        ([[1, 2, 3], [1, 0, 3]], ValueError, "layer 1: the value scale is 0"),
        ("1", TypeError, "str"),
    ],
)
def test_bad_scales(scale, exception, cause):
    source, destination = random_bits((2, 1, 3, 16, 64), FP8[0]), np.zeros((2, 1, 3, 16, 64), np.float16)
    with pytest.raises(exception, match=cause):
        kvpack.convert(fused(list(source)), fused(list(destination)), [0], cast=Dequantize(1, scale))
    assert not destination.any()
