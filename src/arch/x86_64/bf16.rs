//! The products of AVX-512 CPUs that have BF16 and VBMI: Zen 4, Sapphire Rapids and their successors.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::{avx2, avx512};
use crate::arch::Grid;
use crate::arch::generic::attention::AttentionKernels;
use crate::arch::generic::element::{Bf16, Fp8};
use crate::arch::generic::floats::Floats;
use crate::arch::generic::lanes::intrinsics;
use crate::arch::generic::product::{self, IN_PAIRS, IN_ROWS, InPairs, InRows, Operands, Product, Reader};
use crate::format::DType;
use crate::pattern::Pattern;

pub const ATTENTION: AttentionKernels = AttentionKernels {
    products: &[looked_up_for, avx512::attention::product_for, avx2::attention::product_for],
    dot_for,
    ..avx512::attention::KERNELS
};

pub fn is_present() -> bool {
    is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512vbmi")
}

fn dot_for(dtype: DType, pattern: Pattern) -> Option<Product> {
    Some(match (dtype, pattern) {
        (DType::Bf16, IN_ROWS) => of::<Dotted<InRows<Bf16>>>(),
        (DType::F8E4M3, IN_ROWS) => of::<Dotted<InRows<Fp8<3>>>>(),
        (DType::F8E5M2, IN_ROWS) => of::<Dotted<InRows<Fp8<2>>>>(),
        (DType::Bf16, IN_PAIRS) => of::<Dotted<InPairs<Bf16>>>(),
        (DType::F8E4M3, IN_PAIRS) => of::<Dotted<InPairs<Fp8<3>>>>(),
        (DType::F8E5M2, IN_PAIRS) => of::<Dotted<InPairs<Fp8<2>>>>(),
        _ => return None,
    })
    .filter(|_| is_present())
}

pub fn looked_up_for(dtype: DType, pattern: Pattern) -> Option<Product> {
    Some(match (dtype, pattern) {
        (DType::F8E4M3, IN_ROWS) => of::<Unzipped<InRows<Fp8<3>>>>(),
        (DType::F8E5M2, IN_ROWS) => of::<Unzipped<InRows<Fp8<2>>>>(),
        (DType::F8E4M3, IN_PAIRS) => of::<Unzipped<InPairs<Fp8<3>>>>(),
        (DType::F8E5M2, IN_PAIRS) => of::<Unzipped<InPairs<Fp8<2>>>>(),
        _ => return None,
    })
    .filter(|_| is_present())
}

fn of<R: Reader<__m512>>() -> Product {
    Product::of::<__m512, R>(multiply::<R>)
}

/// # Safety
///
/// As for [`Product::run`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vbmi")]
unsafe fn multiply<R: Reader<__m512>>(operands: &Operands) {
    // SAFETY: the features are those of every reader here, and the caller vouches for the operands.
    unsafe { product::multiply::<__m512, R>(operands) }
}

/// Reads two rows of 32 columns as bf16, with each column's two side by side. Dot products and tiles both take that.
pub trait Zipped: Reader<__m512> {
    /// # Safety
    ///
    /// The CPU must have AVX-512, and for fp8 VBMI. Those elements must be readable at the grid's start.
    unsafe fn zip(rows: Grid) -> [__m512i; 2];
}

impl Zipped for InPairs<Bf16> {
    intrinsics! {
        fn zip(rows: Grid) -> [__m512i; 2] { [__m512::load_halves(rows.start), __m512::load_halves(rows.at(1, 0))] }
    }
}

impl Zipped for InRows<Bf16> {
    intrinsics! {
        fn zip(rows: Grid) -> [__m512i; 2] {{
            let (first, second) = (__m512::load_halves(rows.start), __m512::load_halves(rows.at(1, 0)));
            let [low, high] = std::mem::transmute::<[u16; 64], [__m512i; 2]>(std::array::from_fn(|at| zipped(at) as u16));
            [_mm512_permutex2var_epi16(first, low, second), _mm512_permutex2var_epi16(first, high, second)]
        }}
    }
}

impl<const MANTISSA: u32> Zipped for InPairs<Fp8<MANTISSA>>
where
    Self: Reader<__m512>,
{
    intrinsics! {
        fn zip(rows: Grid) -> [__m512i; 2] { look_up::<MANTISSA>(rows, const { order(false) }) }
    }
}

impl<const MANTISSA: u32> Zipped for InRows<Fp8<MANTISSA>>
where
    Self: Reader<__m512>,
{
    intrinsics! {
        fn zip(rows: Grid) -> [__m512i; 2] { look_up::<MANTISSA>(rows, const { order(true) }) }
    }
}

/// Which element of two rows of 32 belongs at this place once they are zipped.
const fn zipped(place: usize) -> usize {
    place % 2 * 32 + place / 2
}

/// Where each byte is taken from, so that unpacking within 16-byte lanes then leaves them in order, or zipped.
const fn order(zips: bool) -> [u8; 64] {
    let (mut order, mut byte) = ([0; 64], 0);
    while byte < 64 {
        let place = byte / 8 % 2 * 32 + byte / 16 * 8 + byte % 8;
        order[byte] = if zips { zipped(place) } else { place } as u8;
        byte += 1;
    }
    order
}

/// The low bytes, and the high, of the bf16 that each magnitude stands for.
const fn table(mantissa: u32) -> [[u8; 128]; 2] {
    let fp8 = if mantissa == 3 { DType::F8E4M3 } else { DType::F8E5M2 }.fp8().unwrap();
    let (mut table, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        [_, _, table[0][code], table[1][code]] = fp8.value(code as u8).to_le_bytes();
        code += 1;
    }
    table
}

/// Widens the 32 codes at the grid's start, and the 32 a stride on, to bf16.
///
/// # Safety
///
/// The CPU must have AVX-512 with VBMI, and those codes must be readable.
#[inline(always)]
unsafe fn look_up<const MANTISSA: u32>(rows: Grid, order: [u8; 64]) -> [__m512i; 2] {
    // SAFETY: the caller vouches for the CPU and the codes, and any bytes are a vector.
    unsafe {
        let [low, high] = std::mem::transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(const { table(MANTISSA) });
        let first = _mm512_castsi256_si512(_mm256_loadu_si256(rows.start.cast()));
        let codes = _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(rows.at(1, 0).cast()));
        let codes = _mm512_permutexvar_epi8(_mm512_loadu_si512(order.as_ptr().cast()), codes);
        let (low, high) = (
            _mm512_permutex2var_epi8(low[0], codes, low[1]),
            _mm512_permutex2var_epi8(high[0], codes, high[1]),
        );
        let high = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
        [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
    }
}

/// Multiplies pairs of bf16 as they are.
struct Dotted<R>(PhantomData<R>);

impl<R: Zipped> Reader<__m512> for Dotted<R> {
    const PATTERN: Pattern = R::PATTERN;
    const SIZE: usize = R::SIZE;
    const STEP: usize = 2;

    intrinsics! {
        fn load(patch: Grid) -> [[__m512; 2]; 2] {
            std::mem::transmute::<[[__m512i; 2]; 2], [[__m512; 2]; 2]>([R::zip(patch), R::zip(R::at(patch, 2, 0))])
        }
        fn multiply_add(left: __m512, right: __m512, sum: __m512) -> __m512 {{
            let [left, right] = std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([left, right]);
            _mm512_dpbf16_ps(sum, right, left)
        }}
    }
}

/// Multiplies in f32, which keeps the weights' precision.
struct Unzipped<R>(PhantomData<R>);

impl<R: Zipped> Reader<__m512> for Unzipped<R> {
    const PATTERN: Pattern = R::PATTERN;
    const SIZE: usize = R::SIZE;

    intrinsics! {
        fn load(patch: Grid) -> [[__m512; 2]; 2] {{
            let [first, second] = R::zip(patch);
            let ([a, b], [c, d]) = (__m512::from_bf16_pairs(first), __m512::from_bf16_pairs(second));
            [[a, c], [b, d]]
        }}
    }
}
