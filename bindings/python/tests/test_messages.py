"""A message names its remedy, dtype and device as Python spells them."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest

import kvpack
from kvpack import Cache, Quantize

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def zeros(dtype=np.float16, heads=2, block_size=32):
    return np.zeros((4, heads, block_size, 64), dtype)


def convert(source=None, destination=None, blocks=(0, 1), **options):
    layers = (zeros() if it is None else it for it in (source, destination))
    kvpack.convert(*(Cache.fused(it, order="head-major") for it in layers), blocks, **options)


REFUSALS = {
    'cast="round"': lambda: convert(destination=zeros(BF16)),
    "float16 to bfloat16": lambda: convert(destination=zeros(BF16), cast=Quantize()),
    "cast=kvpack.Quantize(key_scale, value_scale)": lambda: convert(destination=zeros(FP8), cast="round"),
    "leave cast out": lambda: convert(cast=Quantize()),
    "cast=kvpack.Dequantize(key_scale, value_scale)": lambda: convert(zeros(FP8)),
    "see rotary_dim": lambda: convert(rotary="to-halves", rotary_dim=3),
    "see num_tokens and null_block": lambda: convert(blocks=[0, -1]),
    "source's Cache a dtype=": lambda: convert(zeros(np.int16)),
    "destination's Cache a dtype=": lambda: convert(destination=zeros(np.uint8), cast=Quantize()),
    "see value_scale": lambda: convert(destination=zeros(FP8), cast=Quantize(1, 0)),
    "move with heads=range(start, stop)": lambda: convert(destination=zeros(heads=1)),
    "and destination_head": lambda: convert(destination_head=1),
    "give destination_blocks": lambda: convert(destination=zeros(block_size=16)),
    "see destination_blocks": lambda: convert(destination_blocks=[1, 1]),
    "destination_blocks (give num_tokens": lambda: convert(destination_blocks=[1]),
    "see num_tokens": lambda: convert(num_tokens=65),
    "leave num_tokens out": lambda: convert(blocks=[0, 0, 1], num_tokens=40),
    "slots or num_tokens": lambda: convert(blocks=None, slots=[0], num_tokens=1),
    "same address": lambda: convert(*[zeros()] * 2, blocks=None, slots=[2, 3]),
    "cast=kvpack.Rescale(key_scale, value_scale)": lambda: convert(zeros(FP8), zeros(ml_dtypes.float8_e5m2)),
    "blocks or source_slots, not both": lambda: convert(source_slots=[0]),
    "source_slots needs destination_blocks or slots": lambda: convert(blocks=None, source_slots=[0]),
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
