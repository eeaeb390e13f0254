"""Bad input raises the right exception, names its cause, and changes nothing."""

import ml_dtypes
import numpy as np
import pytest
from formula import random_bits, same_bytes
from numpy.lib.stride_tricks import as_strided

import kvpack
from kvpack import Cache

SHAPE = (4, 2, 32, 64)


@pytest.fixture
def pool():
    """Two layers, which the test must leave as they are."""
    layers = random_bits((2, *SHAPE), np.float16)
    yield layers
    assert same_bytes(layers, random_bits((2, *SHAPE), np.float16))


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


class Foreign:
    """Another library's tensor, which exports with its own choice of options."""

    def __init__(self, array, **options):
        self.array, self.options = array, options

    def __dlpack__(self, **_):
        return self.array.__dlpack__(**self.options)


BAD_LAYERS = {
    "read-only": (lambda pool: read_only(pool[1]), ValueError),
    "is read-only": (lambda pool: read_only(pool[1].view(ml_dtypes.bfloat16)), ValueError),
    "may be read-only": (lambda pool: Foreign(pool[1]), ValueError),
    "as a copy": (lambda pool: Foreign(pool[1], max_version=(1, 0), copy=True), ValueError),
    "cannot be shared": (lambda pool: Foreign(pool[1], stream=7), ValueError),
    "last axis has a stride of 2": (lambda pool: pool[1, ..., ::2], ValueError),
    "dense tiles, but rows of 32": (lambda pool: pool[1, ..., :32], ValueError),
    "token stride of 128": (lambda pool: pool[1].reshape(4, 32, 2, 64).swapaxes(1, 2), ValueError),
    "negative": (lambda pool: pool[1, ::-1], ValueError),
    "block stride is 0": (lambda pool: as_strided(pool[1], SHAPE, (0, 4096, 128, 2)), ValueError),
    "head stride is 1024": (lambda pool: as_strided(pool[1], SHAPE, (8192, 2048, 128, 2)), ValueError),
    "overflow": (lambda pool: as_strided(pool[1], SHAPE, (2**62, 4096, 128, 2)), ValueError),
    "overlaps a buffer of layer 0": (lambda pool: pool[0, :3], ValueError),
    "layer 1 overlaps": (lambda pool: pool.reshape(8, 2, 32, 64)[3:7], ValueError),
    "not aligned": (lambda pool: np.ndarray((2, 2, 32, 64), np.float16, pool[1], offset=1), ValueError),
    "latent": (lambda pool: pool[1, :, 0], ValueError),
    "5 axes": (lambda pool: pool[1:], ValueError),
    "not 2": (lambda pool: pool[1, 0, 0], ValueError),
    "heads is 0": (lambda pool: pool[1, :, :0], ValueError),
    "no equal halves": (lambda pool: np.zeros((4, 2, 32, 65), np.float16), ValueError),
    "multiple of 16, not 8": (lambda pool: pool[1, :, :, :8], ValueError),
    "cannot hold f32": (lambda pool: pool[1].view(np.float32), ValueError),
    "block 1 is out of range": (lambda pool: pool[1, :1], IndexError),
    "unsupported dtype float64": (lambda pool: pool[1].view(np.float64), TypeError),
    "unsupported dtype int64": (lambda pool: pool[1].view(np.int64), TypeError),
    "unsupported dtype float8_e3m4": (lambda pool: pool[1].view(ml_dtypes.float8_e3m4), TypeError),
    "byte order": (lambda pool: pool[1].view(pool.dtype.newbyteorder()), TypeError),
    "not NoneType": (lambda pool: None, TypeError),
    "not list": (lambda pool: [pool[1]], TypeError),
}


@pytest.mark.parametrize("function", [kvpack.pack, kvpack.unpack])
@pytest.mark.parametrize("cause", BAD_LAYERS)
def test_a_bad_last_layer_leaves_the_first_alone(pool, function, cause):
    layer, exception = BAD_LAYERS[cause]
    with pytest.raises(exception, match=f"^layer 1: .*{cause}"):
        function([pool[0], layer(pool)], [0, 1], layout="amx")


def test_another_librarys_writable_tensor_is_accepted():
    ours, theirs = random_bits(SHAPE), random_bits(SHAPE)
    kvpack.pack([ours, Foreign(theirs, max_version=(1, 0))], [1], layout="vec")
    assert same_bytes(ours, theirs)
    assert not same_bytes(theirs, random_bits(SHAPE))


@pytest.mark.parametrize(
    ("arguments", "exception", "cause"),
    [
        ({"blocks": [0, 4]}, IndexError, "block 4 is out of range"),
        ({"blocks": [0, -1]}, IndexError, "block -1 is out of range"),
        ({"blocks": np.array([0, -1], np.int32)}, IndexError, "block -1 is out of range"),
        ({"blocks": [0, 2**64]}, IndexError, "must fit 64 bits"),
        ({"blocks": [0, 1.0]}, TypeError, "blocks: expected an integer, not float"),
        ({"blocks": [True, False]}, TypeError, "not bool"),
        ({"blocks": [np.True_]}, TypeError, "not bool"),
        ({"blocks": np.array([True, False])}, TypeError, "bool"),
        ({"blocks": np.array([0.0], np.float32)}, TypeError, "int32 or int64 tensor, not float32"),
        ({"blocks": np.array([0, 2**64 - 1], np.uint64), "num_tokens": 1}, IndexError, "551615 is out of"),
        ({"blocks": [0, -1], "num_tokens": 33}, IndexError, "block -1 .* live tokens"),
        ({"null_block": 0.0}, TypeError, "null_block: expected an integer"),
        ({"blocks": np.array([[0]])}, ValueError, "one axis, not 2"),
        ({"blocks": {0, 1}}, TypeError, "not set"),
        ({"blocks": b"\0"}, TypeError, "not bytes"),
        ({"blocks": 0}, TypeError, "not int"),
        ({"blocks": range(2**62)}, IndexError, "out of range: the cache has 4 blocks"),
        ({"blocks": range(-(2**62), 0)}, ValueError, "too many"),
        ({"blocks": range(2**70)}, ValueError, "too many"),
        ({"num_tokens": 33}, ValueError, "33 tokens do not fit"),
        ({"num_tokens": -1}, ValueError, "num_tokens is -1"),
        ({"num_tokens": 2**70}, ValueError, "num_tokens: .* must fit 64 bits"),
        ({"num_tokens": 1.5}, TypeError, "num_tokens: expected an integer"),
        ({"key_dim": 0}, ValueError, "key_dim is 0"),
        ({"key_dim": 64}, ValueError, "key_dim is 64"),
        ({"layout": "AMX"}, ValueError, "unknown layout"),
        ({"layout": "plain"}, ValueError, "a packed layout"),
        ({"layout": None}, TypeError, "str"),
        ({"threads": 0}, ValueError, "threads is 0"),
        ({"threads": -1}, ValueError, "threads is -1"),
        ({"threads": "all"}, ValueError, "threads is 'all'"),
        ({"threads": None}, TypeError, "threads: expected an integer"),
    ],
)
def test_bad_arguments_of_pack(pool, arguments, exception, cause):
    with pytest.raises(exception, match=cause):
        kvpack.pack(list(pool), **{"blocks": [0], **arguments})


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, ml_dtypes.float8_e4m3fn])
def test_auto_does_not_guess(pool, dtype):
    with pytest.raises(ValueError, match="cannot decide"):
        kvpack.pack(pool[0].view(dtype), [0])


def fused(layers, **options):
    return Cache.fused(layers, **{"order": "head-major", **options})


def halves(keys, values):
    return Cache.split(keys, values, order="head-major")


@pytest.mark.parametrize(
    ("arguments", "exception", "cause"),
    [
        ({"blocks": None}, TypeError, "give blocks or slots"),
        ({"slots": [0], "destination_blocks": [0]}, TypeError, "not both"),
        ({"blocks": None, "slots": [0, 128]}, IndexError, "slot 128 of token 1"),
        ({"blocks": None, "slots": [0], "num_tokens": 1}, ValueError, "no token count"),
        ({"destination_blocks": [2, 2]}, ValueError, "block 2 is listed twice"),
        ({"destination_blocks": [2]}, ValueError, "but 1 are listed"),
        ({"destination_blocks": [2, -3]}, IndexError, "destination_blocks: block -3"),
        ({"heads": range(1, 3)}, IndexError, "heads 1..3"),
        ({"heads": range(-1, 1)}, IndexError, "out of range"),
        ({"heads": range(0, 2, 2)}, ValueError, "step must be 1"),
        ({"heads": [0, 1]}, TypeError, "range"),
        ({"destination_head": 1}, IndexError, "destination's 2 heads"),
        ({"cast": "truncate"}, ValueError, "unknown cast"),
        ({"cast": True}, TypeError, "not bool"),
        ({"cast": kvpack.Quantize()}, TypeError, "only when quantising"),
        ({"rotary": "halves"}, ValueError, "unknown rotary order"),
        ({"rotary": "to-halves", "rotary_dim": 7}, ValueError, "7 rotary channels .* even.*rotary_dim"),
        ({"rotary": "to-halves", "rotary_dim": 34}, ValueError, "34 rotary channels of a key of 32"),
        ({"rotary_dim": 8}, ValueError, "rotary_dim needs rotary"),
        ({"blocks": None, "slots": [0], "null_block": 0}, ValueError, "no null block"),
        ({"slots": [0, 1, 32, 33], "null_block": (3, 0)}, ValueError, "destination lists no blocks"),
        ({"slots": [0, 1, 32, 33], "null_block": 0}, ValueError, "a slot of block 0"),
        # Too long to write out, so only a check that comes first can name the slot.
        ({"blocks": None, "source_slots": range(2**50), "slots": [0]}, IndexError, "has 128 slots"),
        ({"blocks": None, "slots": range(2**50, 0, -3)}, IndexError, f"slots: slot {2**50} is out"),
        ({"backend": "sse"}, ValueError, "unknown backend"),
    ],
)
def test_bad_arguments_of_convert(pool, arguments, exception, cause):
    with pytest.raises(exception, match=cause):
        kvpack.convert(fused(pool[0]), fused(pool[1], layout="vec"), **{"blocks": [0, 1], **arguments})


BAD_DESTINATIONS = {
    "destination: the tensor is read-only": (lambda pool: fused(read_only(pool[1])), ValueError),
    "overlaps": (lambda pool: fused(pool[0, 1:]), ValueError),
    "cannot run in place": (lambda pool: fused(pool[0, :3]), ValueError),
    "has 1 layers but the destination has 2": (lambda pool: fused(list(pool)), ValueError),
    "rounding cast": (lambda pool: fused(pool[1].view(ml_dtypes.bfloat16)), TypeError),
    "float16 cannot hold f32": (lambda pool: fused(pool[1], dtype="f32"), TypeError),
    "uint8 cannot hold f16": (lambda pool: fused(pool[1].view(np.uint8), dtype="f16"), TypeError),
    "unknown element type": (lambda pool: fused(pool[1], dtype="half"), ValueError),
    "unknown order": (lambda pool: fused(pool[1], order="NHD"), ValueError),
    "unknown layout": (lambda pool: fused(pool[1], layout="auto"), ValueError),
    "order": (lambda pool: Cache.fused(pool[1]), TypeError),
    "packed cache is head-major": (
        lambda pool: fused(pool[1], order="token-major", layout="vec"),
        ValueError,
    ),
    "key_dim must match": (lambda pool: fused(pool[1], key_dim=16), ValueError),
    "dense tiles": (
        lambda pool: Cache.split(*np.split(pool[1], 2, axis=-1), order="head-major", layout="vec"),
        ValueError,
    ),
    "overlaps a buffer of layer 0": (lambda pool: halves(pool[1, ..., :32], pool[1, ..., 16:48]), ValueError),
    "in the keys but": (lambda pool: halves(pool[1, ..., :32], pool[1, :3, ..., 32:]), ValueError),
    "the keys are f16": (lambda pool: halves(pool[1, ..., :32], pool[1, ..., 32:].view(np.int16)), TypeError),
    "1 layers of keys but 0": (lambda pool: halves(pool[1], []), ValueError),
    "latent cache has 3 axes": (lambda pool: Cache.latent(pool[1]), ValueError),
    "Cache": (lambda pool: pool[1], TypeError),
}


@pytest.mark.parametrize("cause", BAD_DESTINATIONS)
def test_bad_destinations(pool, cause):
    destination, exception = BAD_DESTINATIONS[cause]
    with pytest.raises(exception, match=cause):
        kvpack.convert(fused(pool[0]), destination(pool), [0, 1])
