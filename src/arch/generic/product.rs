//! Attention's one matrix product: a few rows of numbers, times a tile's keys or values as they lie.

use std::marker::PhantomData;
use std::ops::Range;

use super::element::{Bf16, F16, F32, Fp8};
use super::floats::Floats;
use super::lanes::intrinsics;
use super::lookahead::{Next, Prefetcher};
use crate::arch::{Grid, LINE};
use crate::pattern::{Axis, Pattern};

/// The most queries that are multiplied at once.
pub const BAND: usize = 8;
/// The most rows in a matrix.
pub const DEPTH: usize = 512;
/// The most columns that a product takes at a time.
pub const WIDEST_STRIP: usize = 32;

/// What one query multiplies a matrix by. The spare line keeps a band's rows out of each other's cache sets.
#[repr(C, align(64))]
pub struct Row(pub [f32; DEPTH + LINE / 4]);

/// The two patterns that have products of their own. A matrix's rows are its "tokens", and its columns its "channels".
pub const IN_ROWS: Pattern = Pattern::ROWS;
pub const IN_PAIRS: Pattern = Pattern { columns: Axis::Channels, width: Some(16), group: 2 };

/// `sums[query][column] += factor * left[query][row] * matrix[row][column]`, over some rows and columns.
///
/// They are *valid* if there are rows and 1 to [`BAND`] queries, those elements of `left` and whole groups of `matrix`
/// are initialised, and those of `sums` can be read and written.
#[derive(Clone, Debug)]
pub struct Operands {
    pub left: *const Row,
    pub queries: usize,
    pub matrix: Grid,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub sums: Grid,
    pub factor: f32,
    pub next: Next,
}

impl Operands {
    #[inline(always)]
    pub fn sum(&self, query: usize, column: usize) -> *mut f32 {
        self.sums.at(query, column * 4).cast()
    }
}

/// A kernel for one element type and pattern.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// The caller ensures that it can run, and that the operands are valid and start and end on multiples of the below.
    pub run: unsafe fn(&Operands),
    pub rows: usize,
    pub columns: usize,
}

/// How a product reads a *patch*: two steps of two vectors of columns. Each step is multiplied by 32 bits of a [`Row`].
///
/// # Safety
///
/// Both methods need a CPU with the reader's features, and `load` needs the patch at the grid's start to be readable.
#[allow(clippy::missing_safety_doc, reason = "it is said once, above")]
pub trait Reader<V: Floats> {
    const PATTERN: Pattern;
    const SIZE: usize;
    /// The rows of the matrix in a step.
    const STEP: usize = 1;
    /// What the loaded numbers must be multiplied by.
    const FACTOR: f32 = 1.0;

    unsafe fn load(patch: Grid) -> [[V; 2]; 2];

    #[inline(always)]
    unsafe fn multiply_add(left: V, right: V, sum: V) -> V {
        // SAFETY: the caller vouches for the CPU.
        unsafe { left.multiply_add(right, sum) }
    }

    #[inline(always)]
    fn at(matrix: Grid, row: usize, column: usize) -> Grid {
        matrix.starting_at(Self::PATTERN, Self::SIZE, row, column)
    }
}

impl Product {
    pub const fn of<V: Floats, R: Reader<V>>(run: unsafe fn(&Operands)) -> Self {
        Self { run, rows: if R::STEP == 1 { 1 } else { 2 * R::STEP }, columns: 2 * V::LANES }
    }
}

/// # Safety
///
/// As for [`Product::run`], with the product of this reader.
#[inline(always)]
pub unsafe fn multiply<V: Floats, R: Reader<V>>(operands: &Operands) {
    let Range { start, end } = operands.rows;
    if R::STEP == 1 {
        for row in [(start % 2 == 1).then_some(start), (end % 2 == 1).then(|| end - 1)].into_iter().flatten()
        {
            // SAFETY: it is one of the operands' rows.
            unsafe { multiply_row::<V, R>(operands, row) };
        }
    }
    let (rows, most) = (start.next_multiple_of(2)..end & !1, V::SUMS / 2);
    if rows.is_empty() {
        return;
    }
    let operands = &Operands { rows, ..operands.clone() };
    for first in (0..operands.queries).step_by(most) {
        // SAFETY: the caller vouches for these queries with the rest.
        unsafe {
            match (operands.queries - first).min(most) {
                1 => multiply_queries::<V, R, 1>(operands, first),
                2 => multiply_queries::<V, R, 2>(operands, first),
                3 => multiply_queries::<V, R, 3>(operands, first),
                4 => multiply_queries::<V, R, 4>(operands, first),
                5 => multiply_queries::<V, R, 5>(operands, first),
                6 => multiply_queries::<V, R, 6>(operands, first),
                7 => multiply_queries::<V, R, 7>(operands, first),
                _ => multiply_queries::<V, R, 8>(operands, first),
            }
        }
    }
}

/// Multiplies by a row whose partner in a patch is not among the operands, and may hold anything.
///
/// # Safety
///
/// As for [`multiply`], with a reader whose steps are single rows.
#[inline(always)]
unsafe fn multiply_row<V: Floats, R: Reader<V>>(operands: &Operands, row: usize) {
    // A row that is not stored in a pair may be the last of its buffer, so it is read as both steps.
    let step = row % R::PATTERN.group;
    for column in operands.columns.clone().step_by(2 * V::LANES) {
        let patch = R::at(operands.matrix, row - step, column);
        // SAFETY: the caller vouches for the CPU, and the row and its sums are within the operands.
        unsafe {
            let steps = R::load(if R::PATTERN.group == 1 { Grid { stride: 0, ..patch } } else { patch });
            let right = if step == 0 { steps[0] } else { steps[1] };
            for query in 0..operands.queries {
                let left =
                    operands.left.add(query).cast::<f32>().add(row).read() * operands.factor * R::FACTOR;
                for (vector, right) in right.into_iter().enumerate() {
                    let at = operands.sum(query, column + vector * V::LANES);
                    V::splat(left).multiply_add(right, V::load(at)).store(at);
                }
            }
        }
    }
}

/// # Safety
///
/// As for [`multiply`], and the operands must have whole patches, and `QUERIES` queries from `first` on.
#[inline(always)]
unsafe fn multiply_queries<V: Floats, R: Reader<V>, const QUERIES: usize>(operands: &Operands, first: usize) {
    let Operands { matrix, ref rows, ref columns, .. } = *operands;
    let (patch_rows, strip) = (2 * R::STEP, 2 * V::LANES);
    // Where registers allow, each step has sums of its own, so that neither waits for the other.
    let chains = if 4 * QUERIES <= V::SUMS { 2 } else { 1 };
    let mut prefetcher = Prefetcher::new::<V, R>(operands, patch_rows);
    for column in columns.clone().step_by(strip) {
        // SAFETY: the caller vouches for the CPU, and each patch, step and sum is within the operands.
        unsafe {
            let mut sums = [[[V::splat(0.0); 2]; 2]; QUERIES];
            let mut patch = R::at(matrix, rows.start, column);
            let mut left = operands.left.add(first).cast::<f32>().add(rows.start / R::STEP);
            for _ in 0..rows.len() / patch_rows {
                prefetcher.patch::<V, R>(patch_rows);
                let steps = R::load(patch);
                for (query, sums) in sums.iter_mut().enumerate() {
                    for (step, right) in steps.iter().enumerate() {
                        let left = V::splat(left.byte_add(query * size_of::<Row>()).add(step).read());
                        for (sum, &right) in sums[step % chains].iter_mut().zip(right) {
                            *sum = R::multiply_add(left, right, *sum);
                        }
                    }
                }
                (patch, left) = (R::at(patch, patch_rows, 0), left.add(2));
            }
            prefetcher.end_strip();
            let factor = V::splat(operands.factor * R::FACTOR);
            for (query, [even, odd]) in sums.into_iter().enumerate() {
                for vector in 0..2 {
                    let sum = if chains == 2 { even[vector].add(odd[vector]) } else { even[vector] };
                    let at = operands.sum(first + query, column + vector * V::LANES);
                    sum.multiply_add(factor, V::load(at)).store(at);
                }
            }
        }
    }
}

/// An element type that vectors widen to f32.
///
/// # Safety
///
/// Both methods need a CPU that has `V`, and two vectors of aligned elements that are readable at `from`.
#[allow(clippy::missing_safety_doc, reason = "it is said once, above")]
pub trait Stored {
    const SIZE: usize;
    const FACTOR: f32 = 1.0;

    /// The first half, and the second.
    unsafe fn halves<V: Floats>(from: *const u8) -> [V; 2];
    /// The even elements, and the odd.
    unsafe fn pairs<V: Floats>(from: *const u8) -> [V; 2];
}

macro_rules! stored {
    ($($type:ty: $size:literal, $factor:literal, $load:ident, $halves:ident, $pairs:ident;)*) => {$(
        impl Stored for $type {
            const SIZE: usize = $size;
            const FACTOR: f32 = $factor;

            intrinsics! {
                fn halves[V: Floats](from: *const u8) -> [V; 2] { V::$halves(V::$load(from)) }
                fn pairs[V: Floats](from: *const u8) -> [V; 2] { V::$pairs(V::$load(from)) }
            }
        }
    )*};
}
stored! {
    Bf16: 2, 1.0, load_halves, from_bf16, from_bf16_pairs;
    F16: 2, 1.0, load_halves, from_f16, from_f16_pairs;
    Fp8<3>: 1, 256.0, load_e4m3, from_f16, from_f16_pairs;
    Fp8<2>: 1, 1.0, load_e5m2, from_f16, from_f16_pairs;
}

/// Reads a matrix of `T` that lies in rows.
pub struct InRows<T>(PhantomData<T>);
/// Reads a matrix of `T` that lies in pairs.
pub struct InPairs<T>(PhantomData<T>);

impl<V: Floats, T: Stored> Reader<V> for InRows<T> {
    const PATTERN: Pattern = IN_ROWS;
    const SIZE: usize = T::SIZE;
    const FACTOR: f32 = T::FACTOR;

    intrinsics! {
        fn load(patch: Grid) -> [[V; 2]; 2] { [T::halves(patch.start), T::halves(patch.at(1, 0))] }
    }
}

impl<V: Floats> Reader<V> for InRows<F32> {
    const PATTERN: Pattern = IN_ROWS;
    const SIZE: usize = 4;

    intrinsics! {
        fn load(patch: Grid) -> [[V; 2]; 2] {{
            let (first, second) = (patch.start.cast::<f32>(), patch.at(1, 0).cast::<f32>());
            [[V::load(first), V::load(first.add(V::LANES))], [V::load(second), V::load(second.add(V::LANES))]]
        }}
    }
}

impl<V: Floats, T: Stored> Reader<V> for InPairs<T> {
    const PATTERN: Pattern = IN_PAIRS;
    const SIZE: usize = T::SIZE;
    const FACTOR: f32 = T::FACTOR;

    intrinsics! {
        fn load(patch: Grid) -> [[V; 2]; 2] {{
            let second = <Self as Reader<V>>::at(patch, 0, V::LANES);
            let ([a, b], [c, d]) = (T::pairs(patch.start), T::pairs(second.start));
            [[a, c], [b, d]]
        }}
    }
}

/// Compiles attention for a vector type, with the features that it needs, as the module `attention`.
macro_rules! compile_attention {
    ($(#[$features:meta])? $vector:ty $(, then $narrower:expr)?) => {
        pub mod attention {
            use super::*;
            use $crate::arch::generic::attention::{self, AttentionKernels, Merge, Part};
            use $crate::arch::generic::element::{Bf16, F16, F32, Fp8};
            use $crate::arch::generic::product::{self, IN_PAIRS, IN_ROWS, InPairs, InRows, Operands, Product, Reader};
            use $crate::format::DType;

            pub const KERNELS: AttentionKernels =
                AttentionKernels { attend, merge, products: &[product_for, $($narrower)?], dot_for: |_, _| None };

            pub fn product_for(dtype: DType, pattern: $crate::pattern::Pattern) -> Option<Product> {
                Some(match (dtype, pattern) {
                    (DType::Bf16, IN_ROWS) => of::<InRows<Bf16>>(),
                    (DType::F16, IN_ROWS) => of::<InRows<F16>>(),
                    (DType::F32, IN_ROWS) => of::<InRows<F32>>(),
                    (DType::F8E4M3, IN_ROWS) => of::<InRows<Fp8<3>>>(),
                    (DType::F8E5M2, IN_ROWS) => of::<InRows<Fp8<2>>>(),
                    (DType::Bf16, IN_PAIRS) => of::<InPairs<Bf16>>(),
                    (DType::F16, IN_PAIRS) => of::<InPairs<F16>>(),
                    (DType::F8E4M3, IN_PAIRS) => of::<InPairs<Fp8<3>>>(),
                    (DType::F8E5M2, IN_PAIRS) => of::<InPairs<Fp8<2>>>(),
                    _ => return None,
                })
            }

            fn of<R: Reader<$vector>>() -> Product {
                Product::of::<$vector, R>(multiply::<R>)
            }

            /// # Safety
            ///
            /// As for [`Product::run`].
            $(#[$features])?
            unsafe fn multiply<R: Reader<$vector>>(operands: &Operands) {
                // SAFETY: the features are those of the vector, and the caller vouches for the operands.
                unsafe { product::multiply::<$vector, R>(operands) }
            }

            /// # Safety
            ///
            /// As for [`AttentionKernels::attend`].
            $(#[$features])?
            unsafe fn attend(part: &Part) {
                // SAFETY: the features are those of the vector, and the caller vouches for the part.
                unsafe { attention::attend::<$vector>(part) }
            }

            /// # Safety
            ///
            /// As for [`AttentionKernels::merge`].
            $(#[$features])?
            unsafe fn merge(merge: &Merge) {
                // SAFETY: the features are those of the vector, and the caller vouches for the states.
                unsafe { attention::merge::<$vector>(merge) }
            }
        }
    };
}
pub(crate) use compile_attention;
