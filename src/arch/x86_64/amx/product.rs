//! Attention's product on tiles.
//!
//! A tile has 16 rows and a band only eight queries, so each f32 goes in as two bf16: its high half, and what that
//! leaves. Their products are added afterwards, which keeps 16 bits of a weight for no more tile work.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use crate::arch::LINE;
use crate::arch::generic::attention::AttentionKernels;
use crate::arch::generic::element::{Bf16, Fp8};
use crate::arch::generic::floats::Floats;
use crate::arch::generic::lookahead::Prefetcher;
use crate::arch::generic::product::{BAND, DEPTH, IN_PAIRS, IN_ROWS, InPairs, InRows, Operands, Product};
use crate::arch::x86_64::bf16::Zipped;
use crate::arch::x86_64::{avx2, avx512};
use crate::format::DType;
use crate::pattern::Pattern;

/// Two tiles take this many rows and columns of a matrix.
const SQUARE: usize = 32;

/// The memory of one tile register.
type Tile = [__m512i; 2 * BAND];

pub const ATTENTION: AttentionKernels = AttentionKernels {
    products: &[product_for, avx512::attention::product_for, avx2::attention::product_for],
    ..avx512::attention::KERNELS
};

fn product_for(dtype: DType, pattern: Pattern) -> Option<Product> {
    let run = match (dtype, pattern) {
        (DType::Bf16, IN_PAIRS) => multiply_bf16::<InPairs<Bf16>>,
        (DType::Bf16, IN_ROWS) => multiply_bf16::<InRows<Bf16>>,
        // Only an emulated CPU has tiles without it.
        _ if !is_x86_feature_detected!("avx512vbmi") => return None,
        (DType::F8E4M3, IN_PAIRS) => multiply_fp8::<InPairs<Fp8<3>>>,
        (DType::F8E4M3, IN_ROWS) => multiply_fp8::<InRows<Fp8<3>>>,
        (DType::F8E5M2, IN_PAIRS) => multiply_fp8::<InPairs<Fp8<2>>>,
        (DType::F8E5M2, IN_ROWS) => multiply_fp8::<InRows<Fp8<2>>>,
        _ => return None,
    };
    Some(Product { run, rows: SQUARE, columns: SQUARE })
}

/// # Safety
///
/// As for [`Product::run`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn multiply_bf16<R: Zipped>(operands: &Operands) {
    // SAFETY: the caller vouches for it all.
    unsafe { multiply::<R>(operands) }
}

/// # Safety
///
/// As for [`Product::run`].
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")]
unsafe fn multiply_fp8<R: Zipped>(operands: &Operands) {
    // SAFETY: the caller vouches for it all.
    unsafe { multiply::<R>(operands) }
}

/// # Safety
///
/// As for [`Product::run`], on a CPU with the reader's features.
#[inline(always)]
unsafe fn multiply<R: Zipped>(operands: &Operands) {
    let Operands { matrix, ref rows, ref columns, queries, .. } = *operands;
    let mut lefts = [const { MaybeUninit::<Tile>::uninit() }; DEPTH / SQUARE];
    let mut stages = [const { MaybeUninit::<[Tile; 2]>::uninit() }; 4];
    let (mut sums, mut prefetcher) =
        (MaybeUninit::<[Tile; 2]>::uninit(), Prefetcher::new::<__m512, R>(operands, 2));
    let sums = sums.as_mut_ptr().cast::<__m512>();
    // SAFETY: the caller vouches for the CPU, the tiles' set-up and the operands, which are whole squares. The rows of
    // a left tile that no query fills reach only rows of the sums that are never read.
    unsafe {
        for (row, left) in rows.clone().step_by(SQUARE).zip(&mut lefts) {
            for query in 0..queries {
                let [high, rest] = split(operands.left.add(query).cast::<f32>().add(row));
                let left = left.as_mut_ptr().cast::<__m512i>();
                left.add(query).write(high);
                left.add(BAND + query).write(rest);
            }
        }
        for column in columns.clone().step_by(SQUARE) {
            asm!("tilezero tmm0", "tilezero tmm1", out("tmm0") _, out("tmm1") _, options(nostack, nomem, preserves_flags));
            for (index, row) in rows.clone().step_by(SQUARE).enumerate() {
                let square = R::at(matrix, row, column);
                let stage = stages[index % stages.len()].as_mut_ptr().cast::<__m512i>();
                let is_staged = (R::PATTERN, R::SIZE) != (IN_PAIRS, 2);
                for pair in 0..SQUARE / 2 {
                    prefetcher.patch::<__m512, R>(2);
                    if is_staged {
                        let [first, second] = R::zip(R::at(square, 2 * pair, 0));
                        stage.add(pair).write(first);
                        stage.add(SQUARE / 2 + pair).write(second);
                    }
                }
                let (right, panel) =
                    if is_staged { (stage.cast(), size_of::<Tile>()) } else { (square.start, square.stride) };
                asm!(
                    "tileloadd tmm2, [{left} + {line}]",
                    "tileloadd tmm3, [{first} + {line}]",
                    "tdpbf16ps tmm0, tmm2, tmm3",
                    "tileloadd tmm4, [{second} + {line}]",
                    "tdpbf16ps tmm1, tmm2, tmm4",
                    left = in(reg) lefts[index].as_ptr(),
                    first = in(reg) right,
                    second = in(reg) right.add(panel),
                    line = in(reg) LINE,
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _, out("tmm4") _,
                    options(nostack, readonly, preserves_flags),
                );
            }
            prefetcher.end_strip();
            asm!(
                "tilestored [{sums} + {line}], tmm0",
                "tilestored [{sums} + {line} + {tile}], tmm1",
                sums = in(reg) sums,
                line = in(reg) LINE,
                tile = const size_of::<Tile>(),
                options(nostack, preserves_flags),
            );
            for query in 0..queries {
                for vector in 0..2 {
                    let high = sums.add(vector * 2 * BAND + query);
                    let (sum, at) =
                        (high.read().add(high.add(BAND).read()), operands.sum(query, column + 16 * vector));
                    sum.multiply_add(__m512::splat(operands.factor), __m512::load(at)).store(at);
                }
            }
        }
    }
}

/// The high halves of 32 numbers, and what those leave, rounded to bf16.
///
/// # Safety
///
/// The CPU must have AVX-512, and the numbers must be readable.
#[inline(always)]
unsafe fn split(numbers: *const f32) -> [__m512i; 2] {
    // SAFETY: the caller vouches for the CPU and the numbers, and any bytes are a vector.
    unsafe {
        let high_halves =
            std::mem::transmute::<[u16; 32], __m512i>(std::array::from_fn(|at| 2 * at as u16 + 1));
        let whole = [_mm512_loadu_si512(numbers.cast()), _mm512_loadu_si512(numbers.add(16).cast())];
        let mut rest = whole;
        for bits in &mut rest {
            let high = _mm512_castsi512_ps(_mm512_and_si512(*bits, _mm512_set1_epi32(!0xffff)));
            let exact = _mm512_castps_si512(_mm512_castsi512_ps(*bits).subtract(high));
            *bits = _mm512_add_epi32(exact, _mm512_set1_epi32(0x8000));
        }
        [
            _mm512_permutex2var_epi16(whole[0], high_halves, whole[1]),
            _mm512_permutex2var_epi16(rest[0], high_halves, rest[1]),
        ]
    }
}
