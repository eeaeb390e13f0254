//! The `avx512` backend. It needs nothing newer than Skylake's AVX-512, and its attention uses more if that is there.

use std::arch::x86_64::*;

use super::avx2;
use crate::arch::generic::floats::Floats;
use crate::arch::generic::lanes::{Lanes, intrinsics};
use crate::arch::generic::patches::Patch;
use crate::arch::generic::table::Bytes;
use crate::arch::generic::{self, Vector};
use crate::arch::{Area, Grid, Kernels, Rows, Shuffle, Traffic};
use crate::pattern::{Axis, Direction, Pattern};

pub const KERNELS: Kernels = Kernels {
    shuffles: &[SHUFFLES, avx2::SHUFFLES, avx2::sse::SHUFFLES],
    attention: super::bf16::ATTENTION,
    into_pairs: Some(into_pairs),
    ..BASE
};

pub fn kernels() -> Result<&'static Kernels, &'static str> {
    let present = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl");
    #[cfg(kvpack_emulated)]
    let present = present || super::emulated::avx512();
    if present { avx2::kernels().and(Ok(&KERNELS)) } else { Err("the CPU lacks AVX-512 F, BW, DQ or VL") }
}

super::compile_kernels!(__m512i, __m512, "avx512f,avx512bw,avx512dq,avx512vl", then avx2::attention::product_for);
include!(concat!(env!("OUT_DIR"), "/avx512.rs"));

/// # Safety
///
/// The CPU must have these features, and the arguments must suit a [`PairKernel`](crate::arch::PairKernel).
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn into_pairs(row: *const u8, panels: Grid, count: usize) {
    // The second token of a pair steps back, so that its store stays within one line.
    let before = panels.start.addr() & 2;
    let own = if before == 0 { 0x5555_5555 } else { 0xaaaa_aaaa };
    for panel in 0..count {
        // SAFETY: these 16 elements are in the row, and the mask leaves just their places in the panel.
        unsafe {
            let elements = _mm512_cvtepu16_epi32(_mm256_loadu_si256(row.add(32 * panel).cast()));
            let twice = _mm512_or_si512(elements, _mm512_slli_epi32::<16>(elements));
            _mm512_mask_storeu_epi16(panels.at(panel, 0).wrapping_sub(before).cast(), own, twice);
        }
    }
}

impl Vector for __m512i {
    const BYTES: usize = 64;

    intrinsics! {
        fn load(from: *const u8) -> Self { _mm512_loadu_si512(from.cast()) }
        fn store(self, to: *mut u8) { _mm512_storeu_si512(to.cast(), self) }
        fn stream(self, to: *mut u8) { _mm512_stream_si512(to.cast(), self) }
    }
}

impl Bytes for __m512i {
    intrinsics! {
        fn repeat(byte: u8) -> Self { _mm512_set1_epi8(byte as i8) }
        fn repeat_lane(lane: &[u8; 16]) -> Self { _mm512_broadcast_i32x4(_mm_loadu_si128(lane.as_ptr().cast())) }
        fn bit_and(self, other: Self) -> Self { _mm512_and_si512(self, other) }
        fn bit_or(self, other: Self) -> Self { _mm512_or_si512(self, other) }
        fn bit_xor(self, other: Self) -> Self { _mm512_xor_si512(self, other) }
        fn subtract(self, other: Self) -> Self { _mm512_sub_epi8(self, other) }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm512_mask_blend_epi8(_mm512_cmpeq_epi8_mask(self, other), otherwise, then)
        }
        fn pick(self, indices: Self) -> Self { _mm512_shuffle_epi8(self, indices) }
        fn zip_bytes(self, other: Self) -> [Self; 2] { [_mm512_unpacklo_epi8(self, other), _mm512_unpackhi_epi8(self, other)] }
        fn zip_pairs(self, other: Self) -> [Self; 2] { [_mm512_unpacklo_epi16(self, other), _mm512_unpackhi_epi16(self, other)] }
        fn permute(self, order: &[u32; 16]) -> Self { _mm512_permutexvar_epi32(Self::load(order.as_ptr().cast()), self) }
    }
}

use {_mm512_castps_si512 as bits, _mm512_castsi512_ps as floats};

impl Lanes for __m512i {
    const LANES: usize = 16;

    intrinsics! {
        fn splat(bits: u32) -> Self { _mm512_set1_epi32(bits as i32) }
        fn load_u32(from: *const u8) -> Self { Self::load(from) }
        fn store_u32(self, to: *mut u8) { self.store(to) }
        fn load_high_u16(from: *const u8) -> Self {
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))
        }
        fn store_high_u16([a, b]: [Self; 2], to: *mut u8) {{
            let halves = _mm512_packus_epi32(a.shift_right(16), b.shift_right(16));
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), halves).store(to)
        }}
        fn to_bytes([a, b, c, d]: [Self; 4]) -> Self { _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d)) }
        fn store_bytes(self, to: *mut u8) {{
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, self).store(to)
        }}
        fn load_i8(from: *const u8) -> Self { bits(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))) }
        fn load_f16(from: *const u8) -> Self { bits(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        fn store_f16(self, to: *mut u8) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats(self)))
        }
        fn and(self, other: Self) -> Self { _mm512_and_si512(self, other) }
        fn or(self, other: Self) -> Self { _mm512_or_si512(self, other) }
        fn add(self, other: Self) -> Self { _mm512_add_epi32(self, other) }
        fn max(self, other: Self) -> Self { _mm512_max_epu32(self, other) }
        fn min_u8(self, limit: u8) -> Self { _mm512_min_epu8(self, _mm512_set1_epi8(limit as i8)) }
        fn shift_right(self, bits: u32) -> Self { _mm512_srl_epi32(self, _mm_cvtsi32_si128(bits as i32)) }
        fn add_halves(self, weight: u8) -> Self { _mm512_madd_epi16(self, Self::splat(1 << 16 | u32::from(weight))) }
        fn mul_f32(self, other: Self) -> Self { bits(_mm512_mul_ps(floats(self), floats(other))) }
        fn mul_add_f32(self, factor: Self, term: Self) -> Self {
            bits(_mm512_fmadd_ps(floats(self), floats(factor), floats(term)))
        }
        fn min_f32(self, limit: Self) -> Self { bits(_mm512_min_ps(floats(self), floats(limit))) }
        fn if_nan(self, then: Self, otherwise: Self) -> Self {
            _mm512_mask_blend_epi32(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(floats(self), floats(self)), otherwise, then)
        }
    }
}

impl Floats for __m512 {
    const LANES: usize = 16;
    const SUMS: usize = 16;
    type Halves = __m512i;

    intrinsics! {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm512_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn subtract(self, other: Self) -> Self { _mm512_sub_ps(self, other) }
        fn multiply(self, other: Self) -> Self { _mm512_mul_ps(self, other) }
        fn divide(self, other: Self) -> Self { _mm512_div_ps(self, other) }
        fn multiply_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
        fn at_least(self, other: Self) -> Self { _mm512_max_ps(other, self) }
        fn at_most(self, other: Self) -> Self { _mm512_min_ps(other, self) }
        fn exceeds_anywhere(self, other: Self) -> bool { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(self, other) != 0 }
        fn to_exponent(self) -> Self { floats(_mm512_slli_epi32::<23>(bits(self))) }

        fn load_halves(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn load_e5m2(from: *const u8) -> __m512i { _mm512_slli_epi16::<8>(_mm512_cvtepu8_epi16(_mm256_loadu_si256(from.cast()))) }
        fn load_e4m3(from: *const u8) -> __m512i {{
            let shifted = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())));
            let carried = _mm512_add_epi16(shifted, _mm512_set1_epi16(0x80));
            _mm512_xor_si512(shifted, _mm512_and_si512(carried, _mm512_set1_epi16(0x4000)))
        }}
        fn from_f16(halves: __m512i) -> [Self; 2] {
            [_mm512_cvtph_ps(_mm512_castsi512_si256(halves)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(halves))]
        }
        fn from_bf16(halves: __m512i) -> [Self; 2] {{
            let [low, high] = std::mem::transmute::<[u16; 64], [__m512i; 2]>(std::array::from_fn(|at| at as u16 / 2));
            [floats(_mm512_maskz_permutexvar_epi16(0xaaaa_aaaa, low, halves)), floats(_mm512_maskz_permutexvar_epi16(0xaaaa_aaaa, high, halves))]
        }}
        fn from_f16_pairs(halves: __m512i) -> [Self; 2] {{
            let dealt = std::mem::transmute::<[u16; 32], __m512i>(std::array::from_fn(|at| (at % 16 * 2 + at / 16) as u16));
            Self::from_f16(_mm512_permutexvar_epi16(dealt, halves))
        }}
        fn from_bf16_pairs(halves: __m512i) -> [Self; 2] {
            [floats(_mm512_slli_epi32::<16>(halves)), floats(_mm512_and_si512(halves, _mm512_set1_epi32(!0xffff)))]
        }
    }
}
