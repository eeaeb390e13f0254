"""A message speaks Python, and its advice leads to the right result."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
from formula import paged

import kvpack
from kvpack import Cache, Dequantize, Quantize, Rescale

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def zeros(dtype=np.float16, heads=2, block_size=32):
    return np.zeros((4, heads, block_size, 64), dtype)


def convert(source=None, destination=None, blocks=(0, 1), **options):
    layers = (zeros() if it is None else it for it in (source, destination))
    kvpack.convert(*(Cache.fused(it, order="head-major") for it in layers), blocks, **options)


# 64 tokens of two heads. Every type holds these numbers exactly.
ROWS = np.random.default_rng(0).integers(1, 8, (64, 2, 64)).astype(np.float32)


def cache(rows=ROWS, dtype=np.float16, block_size=32, carrier=None, stated=None):
    """A description, and the numbers in its memory."""
    numbers = paged(rows, block_size).astype(dtype)
    return Cache.fused(numbers.view(carrier or dtype), order="head-major", dtype=stated), numbers


def nines(dtype=np.float16, heads=2, **options):
    return cache(np.full((64, heads, 64), 9), dtype, **options)


def tokens(*ids):
    """These tokens of `ROWS`, where 64 is zeros and -1 is what the destination held."""
    return np.concatenate([ROWS, 0 * ROWS[:1], 0 * ROWS[:1] + 9])[np.concatenate(ids)]


FIRST, SECOND, KEPT, TAIL = range(32), range(32, 64), [-1] * 32, [64] * 31
SLOTS = {"blocks": None, "slots": range(64)}
CHUNK = {"blocks": None, "source_slots": range(-31, 2), "destination_blocks": [0, 1]}
ONE_CACHE = {"source": (shared := cache()), "destination": shared}

# The advice; the call that gets it; what following it changes; and the destination's tokens afterwards.
ADVICE = [
    ('cast="round"', {"destination": nines(BF16)}, {"cast": "round"}, ROWS),
    (
        "state that type as its Cache's dtype",
        {"source": cache(dtype=BF16, carrier=np.float16), "destination": nines(BF16)},
        {"source": cache(dtype=BF16, carrier=np.float16, stated="bf16")},
        ROWS,
    ),
    (
        "cast=kvpack.Quantize(key_scale, value_scale)",
        {"destination": nines(FP8), "cast": "round"},
        {"cast": Quantize(2, 2)},
        ROWS / 2,
    ),
    (
        "cast=kvpack.Dequantize(key_scale, value_scale)",
        {"source": cache(dtype=FP8)},
        {"cast": Dequantize(2, 2)},
        ROWS * 2,
    ),
    (
        "cast=kvpack.Rescale(key_scale, value_scale)",
        {"source": cache(dtype=FP8), "destination": nines(ml_dtypes.float8_e5m2)},
        {"cast": Rescale(2, 2)},
        ROWS * 2,
    ),
    ("leave cast out", {"cast": Quantize()}, {"cast": None}, ROWS),
    (
        "source's Cache a dtype=",
        {"source": cache(carrier=np.int16)},
        {"source": cache(carrier=np.int16, stated="f16")},
        ROWS,
    ),
    ("see value_scale", {"destination": nines(FP8), "cast": Quantize(1, 0)}, {"cast": Quantize(1, 1)}, ROWS),
    ("see rotary_dim", {"rotary": "to-halves", "rotary_dim": 3}, {"rotary_dim": 2}, ROWS),
    (
        "move with heads=range(start, stop)",
        {"destination": nines(heads=1)},
        {"heads": range(1, 2)},
        ROWS[:, 1:],
    ),
    ("and destination_head", {"destination_head": 1}, {"destination_head": 0}, ROWS),
    (
        "give destination_blocks",
        {"destination": nines(block_size=16)},
        {"destination_blocks": range(4)},
        ROWS,
    ),
    (
        "see destination_blocks",
        {"destination_blocks": [1, 1]},
        {"destination_blocks": [1, 0]},
        tokens(SECOND, FIRST),
    ),
    (
        "destination_blocks (give num_tokens",
        {"destination_blocks": [1]},
        {"num_tokens": 1},
        tokens(KEPT, [0], TAIL),
    ),
    ("see num_tokens and null_block", {"blocks": [0, -1]}, {"num_tokens": 32}, tokens(FIRST, KEPT)),
    ("see num_tokens and null_block", {"blocks": [-1, 1]}, {"null_block": -1}, tokens(KEPT, SECOND)),
    ("see num_tokens", {"num_tokens": 65}, {"num_tokens": 64}, ROWS),
    ("leave num_tokens out", {"blocks": [0, 0, 1], "num_tokens": 40}, {"num_tokens": None}, ROWS),
    ("give null_block", {"blocks": [0, 0, 1], "num_tokens": 65}, {"null_block": 0}, tokens(KEPT, [32], TAIL)),
    ("leave the count out", CHUNK | {"num_tokens": 2}, {"num_tokens": None}, tokens(KEPT[1:], [0, 1], TAIL)),
    ("slots or num_tokens", SLOTS | {"num_tokens": 64}, {"num_tokens": None}, ROWS),
    (
        "give it none, and make the slots to skip negative",
        {"slots": range(64), "null_block": (None, 0)},
        {"slots": [*KEPT, *SECOND], "null_block": None},
        tokens(KEPT, SECOND),
    ),
    (
        "with None for none",
        {"slots": range(64), "null_block": 0},
        {"null_block": (0, None)},
        tokens(KEPT, SECOND),
    ),
    (
        "list its source's slots",
        ONE_CACHE | SLOTS,
        {"source_slots": [*SECOND, *FIRST]},
        tokens(SECOND, FIRST),
    ),
    (
        "blocks or source_slots, not both",
        {"source_slots": range(64), "slots": range(64)},
        {"blocks": None},
        ROWS,
    ),
    (
        "needs destination_blocks or slots",
        {"blocks": None, "source_slots": range(64)},
        {"slots": range(64)},
        ROWS,
    ),
    ("see source_slots and slots", SLOTS | {"source_slots": FIRST}, {"source_slots": range(64)}, ROWS),
    ("an unpaged source is blocks=[0]", {"blocks": None}, {"blocks": [0]}, tokens(FIRST, KEPT)),
]


@pytest.mark.parametrize(("advice", "call", "change", "expected"), ADVICE, ids=[row[0] for row in ADVICE])
def test_following_the_advice_gives_the_right_tokens(advice, call, change, expected):
    def run(source, destination, **options):
        kvpack.convert(source[0], destination[0], **options)

    call = {"source": cache(), "destination": nines(), "blocks": [0, 1]} | call
    before = call["destination"][1].copy()
    with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(advice)):
        run(**call)
    assert np.array_equal(call["destination"][1], before)
    run(**call | change)
    assert np.array_equal(call["destination"][1].astype(np.float32), paged(expected, before.shape[2]))


REFUSALS = {
    "float16 to bfloat16": lambda: convert(destination=zeros(BF16), cast=Quantize()),
    "destination's Cache a dtype=": lambda: convert(destination=zeros(np.uint8), cast=Quantize()),
    "same address": lambda: convert(*[zeros()] * 2, blocks=None, slots=[2, 3]),
    "two types": lambda: convert(
        same := zeros(), same.view(BF16), blocks=None, source_slots=[0], slots=[1], cast="round"
    ),
    "scale or rotary order": lambda: convert(
        *[zeros(FP8)] * 2, blocks=None, source_slots=[0], slots=[1], cast=kvpack.Rescale(2)
    ),
    'layout="plain"': lambda: kvpack.pack(zeros(), [0], layout="plain"),
    "(float32)": lambda: kvpack.pack(zeros(np.float32), [0], layout="amx"),
    "hold 32-bit integers": lambda: kvpack.pack(zeros(np.int32), [0], layout="amx"),
    "a tensor of float8_e4m3fn": lambda: kvpack.pack(zeros(FP8), [0]),
    "(float8_e4m3fn): a model": lambda: kvpack.vllm_layout(FP8, block_size=32, key_dim=32),
    "holds float16, bfloat16": lambda: kvpack.vllm_layout(np.float64, block_size=32, key_dim=32),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_speaks_python(words):
    with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(words)):
        REFUSALS[words]()


@pytest.mark.parametrize(
    "name",
    ["float8_e8m0fnu", "float4_e2m1fn_x2", "float64", "complex128"],
)
def test_an_unsupported_dtype_has_torchs_name(name):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=f"unsupported dtype {name}:"):
        kvpack.pack(torch.empty(4, 2, 32, 64, dtype=getattr(torch, name)), [0], layout="vec")


def test_a_device_has_torchs_name():
    class OnCuda:
        def __dlpack__(self, **_):
            capsule = zeros().__dlpack__()
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            # The device's type follows the data pointer.
            ctypes.c_int32.from_address(tensor + ctypes.sizeof(ctypes.c_void_p)).value = 2
            return capsule

    with pytest.raises(ValueError, match="is on cuda:"):
        kvpack.pack(OnCuda(), [0])
