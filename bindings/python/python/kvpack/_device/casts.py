"""The casts in Triton, on bits. A GPU's own conversions differ from the CPU's in NaNs and saturation."""

import triton
import triton.language as tl


@triton.jit
def cast(bits: tl.tensor, factor: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """`factor` applies if either type has 8 bits."""
    code = bits.to(tl.int32)
    if FROM.name == "int8":
        wide = _to_bits((code << 24 >> 24).to(tl.float32) * factor)
    elif FROM.size == 1:
        wide = _from_fp8(code, factor, FROM)
    else:
        wide = _widen(code, FROM)
        if TO.size == 1:
            wide = _to_bits(_to_float(wide) * factor)
            wide = tl.where(_is_nan(wide), 0x7F80_0000, wide)

    if TO.name == "int8":
        result = _to_int8(wide)
    elif TO.size == 1:
        result = _to_fp8(wide, TO)
    else:
        result = _narrow(wide, TO)
    if FROM.name == TO.name:
        result = tl.where(factor == 1, code, result)
    return result


@triton.jit
def _to_int8(bits: tl.tensor) -> tl.tensor:
    value = _to_float(tl.where(_is_nan(bits), 0x7F80_0000, bits))
    # Adding 1.5 * 2**23 rounds to nearest even, and leaves the integer in the low bits.
    return _to_bits(tl.minimum(tl.maximum(value, -128.0), 127.0) + 12582912.0) & 0xFF


@triton.jit
def _to_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _to_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _is_nan(bits: tl.tensor) -> tl.tensor:
    return bits & 0x7FFF_FFFF > 0x7F80_0000


@triton.jit
def _widen(bits: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT.name == "bf16":
        bits = bits << 16
    if ELEMENT.name == "f16":
        value = _to_bits(bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32))
        bits = tl.where(bits & 0x7FFF > 0x7C00, bits >> 15 << 31 | 0x7FC0_0000 | (bits & 0x3FF) << 13, value)
    return bits


@triton.jit
def _narrow(bits: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT.name == "bf16":
        bits = tl.where(_is_nan(bits), bits | 0x40_0000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if ELEMENT.name == "f16":
        value = _to_float(bits).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        bits = tl.where(_is_nan(bits), bits >> 16 & 0x8000 | 0x7E00 | bits >> 13 & 0x3FF, value)
    return bits


@triton.jit
def _from_fp8(code: tl.tensor, scale: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    FP8: tl.constexpr = ELEMENT.fp8
    magnitude = code & 0x7F
    # Nothing here can be narrowed to pairs of 16-bit integers, which CUDA 12.8's ptxas gets wrong on Hopper.
    normal = _to_float((magnitude << 23 - FP8.mantissa_bits) + (126 + FP8.least_exponent << 23))
    denormal = magnitude.to(tl.float32) * 2.0 ** (FP8.least_exponent - FP8.mantissa_bits)
    bits = _to_bits(tl.where(magnitude >> FP8.mantissa_bits == 0, denormal, normal) * scale)
    bits = tl.where((magnitude > FP8.largest_code) | (code == FP8.nan_code), 0x7FC0_0000, bits)
    if FP8.has_infinity:
        bits = tl.where(magnitude == FP8.largest_code + 1, 0x7F80_0000, bits)
    return code >> 7 << 31 | bits


@triton.jit
def _to_fp8(bits: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    FP8: tl.constexpr = ELEMENT.fp8
    DROPPED: tl.constexpr = 23 - FP8.mantissa_bits
    LEAST_NORMAL: tl.constexpr = (127 + FP8.least_exponent) << 23
    # Adding a number whose last bit is worth one denormal step rounds to those steps.
    ROUNDER: tl.constexpr = LEAST_NORMAL + (DROPPED << 23)
    magnitude = bits & 0x7FFF_FFFF
    denormal = _to_bits(_to_float(magnitude) + _to_float(tl.full([1], ROUNDER, tl.int32))) - ROUNDER
    rebased = magnitude - (LEAST_NORMAL - (1 << 23))
    normal = rebased + ((1 << DROPPED - 1) - 1) + (rebased >> DROPPED & 1) >> DROPPED
    code = tl.minimum(tl.where(magnitude < LEAST_NORMAL, denormal, normal), FP8.largest_code)
    code = tl.where(_is_nan(bits), FP8.nan_code, code)
    signed = code | bits >> 24 & 0x80
    if FP8.nan_code == 0x80:
        signed = tl.where(code == 0, 0, signed)
    return signed
