//! The `avx2` backend.

use std::arch::x86_64::*;

use crate::arch::generic::floats::Floats;
use crate::arch::generic::lanes::{Lanes, intrinsics};
use crate::arch::generic::patches::Patch;
use crate::arch::generic::table::Bytes;
use crate::arch::generic::{self, Vector};
use crate::arch::{Area, Grid, Kernels, Rows, Shuffle, Traffic};
use crate::pattern::{Axis, Direction, Pattern};

static KERNELS: Kernels = Kernels { shuffles: &[SHUFFLES, sse::SHUFFLES], ..BASE };

pub fn kernels() -> Result<&'static Kernels, &'static str> {
    let present = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma");
    if present { Ok(&KERNELS) } else { Err("the CPU lacks AVX2, F16C or FMA") }
}

super::compile_kernels!(__m256i, __m256, "avx2,f16c,fma");
include!(concat!(env!("OUT_DIR"), "/avx2.rs"));

pub mod sse {
    use super::*;

    include!(concat!(env!("OUT_DIR"), "/sse.rs"));
}

impl Vector for __m256i {
    const BYTES: usize = 32;

    intrinsics! {
        fn load(from: *const u8) -> Self { _mm256_loadu_si256(from.cast()) }
        fn store(self, to: *mut u8) { _mm256_storeu_si256(to.cast(), self) }
        fn stream(self, to: *mut u8) { _mm256_stream_si256(to.cast(), self) }
    }
}

impl Bytes for __m256i {
    intrinsics! {
        fn repeat(byte: u8) -> Self { _mm256_set1_epi8(byte as i8) }
        fn repeat_lane(lane: &[u8; 16]) -> Self { _mm256_broadcastsi128_si256(_mm_loadu_si128(lane.as_ptr().cast())) }
        fn bit_and(self, other: Self) -> Self { _mm256_and_si256(self, other) }
        fn bit_or(self, other: Self) -> Self { _mm256_or_si256(self, other) }
        fn bit_xor(self, other: Self) -> Self { _mm256_xor_si256(self, other) }
        fn subtract(self, other: Self) -> Self { _mm256_sub_epi8(self, other) }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            _mm256_blendv_epi8(otherwise, then, _mm256_cmpeq_epi8(self, other))
        }
        fn pick(self, indices: Self) -> Self { _mm256_shuffle_epi8(self, indices) }
        fn zip_bytes(self, other: Self) -> [Self; 2] { [_mm256_unpacklo_epi8(self, other), _mm256_unpackhi_epi8(self, other)] }
        fn zip_pairs(self, other: Self) -> [Self; 2] { [_mm256_unpacklo_epi16(self, other), _mm256_unpackhi_epi16(self, other)] }
        fn permute(self, order: &[u32; 16]) -> Self { _mm256_permutevar8x32_epi32(self, Self::load(order.as_ptr().cast())) }
    }
}

use {_mm256_castps_si256 as bits, _mm256_castsi256_ps as floats};

impl Lanes for __m256i {
    const LANES: usize = 8;

    intrinsics! {
        fn splat(bits: u32) -> Self { _mm256_set1_epi32(bits as i32) }
        fn load_u32(from: *const u8) -> Self { Self::load(from) }
        fn store_u32(self, to: *mut u8) { self.store(to) }
        fn load_high_u16(from: *const u8) -> Self {{
            // Each lane's high half names two bytes, and its low half asks for zeros.
            let picks = [0x0100, 0x0302, 0x0504, 0x0706, 0x0908, 0x0b0a, 0x0d0c, 0x0f0e].map(|pair: u32| pair << 16 | 0x8080);
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())), Self::load(picks.as_ptr().cast()))
        }}
        fn store_high_u16([a, b]: [Self; 2], to: *mut u8) {
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(a.shift_right(16), b.shift_right(16))).store(to)
        }
        fn to_bytes([a, b, c, d]: [Self; 4]) -> Self { _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)) }
        fn store_bytes(self, to: *mut u8) {
            _mm256_permutevar8x32_epi32(self, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)).store(to)
        }
        fn load_i8(from: *const u8) -> Self { bits(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)))) }
        fn load_f16(from: *const u8) -> Self { bits(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        fn store_f16(self, to: *mut u8) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats(self)))
        }
        fn and(self, other: Self) -> Self { _mm256_and_si256(self, other) }
        fn or(self, other: Self) -> Self { _mm256_or_si256(self, other) }
        fn add(self, other: Self) -> Self { _mm256_add_epi32(self, other) }
        fn max(self, other: Self) -> Self { _mm256_max_epu32(self, other) }
        fn min_u8(self, limit: u8) -> Self { _mm256_min_epu8(self, _mm256_set1_epi8(limit as i8)) }
        fn shift_right(self, bits: u32) -> Self { _mm256_srl_epi32(self, _mm_cvtsi32_si128(bits as i32)) }
        fn add_halves(self, weight: u8) -> Self { _mm256_madd_epi16(self, Self::splat(1 << 16 | u32::from(weight))) }
        fn mul_f32(self, other: Self) -> Self { bits(_mm256_mul_ps(floats(self), floats(other))) }
        fn mul_add_f32(self, factor: Self, term: Self) -> Self {
            bits(_mm256_fmadd_ps(floats(self), floats(factor), floats(term)))
        }
        fn min_f32(self, limit: Self) -> Self { bits(_mm256_min_ps(floats(self), floats(limit))) }
        fn if_nan(self, then: Self, otherwise: Self) -> Self {
            _mm256_blendv_epi8(otherwise, then, bits(_mm256_cmp_ps::<_CMP_UNORD_Q>(floats(self), floats(self))))
        }
    }
}

impl Floats for __m256 {
    const LANES: usize = 8;
    const SUMS: usize = 8;
    type Halves = __m256i;

    intrinsics! {
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> Self { _mm256_loadu_ps(from) }
        fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn subtract(self, other: Self) -> Self { _mm256_sub_ps(self, other) }
        fn multiply(self, other: Self) -> Self { _mm256_mul_ps(self, other) }
        fn divide(self, other: Self) -> Self { _mm256_div_ps(self, other) }
        fn multiply_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_ps(self, factor, term) }
        fn at_least(self, other: Self) -> Self { _mm256_max_ps(other, self) }
        fn at_most(self, other: Self) -> Self { _mm256_min_ps(other, self) }
        fn exceeds_anywhere(self, other: Self) -> bool { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self, other)) != 0 }
        fn to_exponent(self) -> Self { floats(_mm256_slli_epi32::<23>(bits(self))) }

        fn load_halves(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn load_e5m2(from: *const u8) -> __m256i { _mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast()))) }
        fn load_e4m3(from: *const u8) -> __m256i {{
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
            _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)))
        }}
        fn from_f16(halves: __m256i) -> [Self; 2] {
            [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
        }
        fn from_bf16(halves: __m256i) -> [Self; 2] {{
            let (dealt, zero) = (_mm256_permute4x64_epi64::<0b11_01_10_00>(halves), _mm256_setzero_si256());
            [floats(_mm256_unpacklo_epi16(zero, dealt)), floats(_mm256_unpackhi_epi16(zero, dealt))]
        }}
        fn from_f16_pairs(halves: __m256i) -> [Self; 2] {{
            let in_lanes = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            Self::from_f16(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(halves, in_lanes)))
        }}
        fn from_bf16_pairs(halves: __m256i) -> [Self; 2] {
            [floats(_mm256_slli_epi32::<16>(halves)), floats(_mm256_and_si256(halves, _mm256_set1_epi32(!0xffff)))]
        }
    }
}
