//! Multiplying by any rows and columns of a tile's keys or values, with the best products that fit them.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::attention::AttentionKernels;
use super::floats::{widen_bf16, widen_f16};
use super::product::{IN_ROWS, Operands, Product, Row};
use crate::arch::Grid;
use crate::format::{DType, Format, Half};
use crate::pattern::{Axis, Pattern};

/// The rows that are staged at a time.
const STAGED_ROWS: usize = 64;
/// No backend's last product has a wider strip.
const STAGED_COLUMNS: usize = 16;

/// A format's keys or values as the right-hand matrix of their product.
#[derive(Clone, Debug)]
pub struct Matrix {
    dtype: DType,
    /// With rows for tokens and columns for channels, whichever half it is.
    pattern: Pattern,
    /// Each takes what it can, and leaves the edges to the next.
    products: [Option<Product>; 4],
    /// For what none of them takes, which is first widened into rows of f32.
    staged: Product,
    /// Whether it is multiplied by bf16, two to each element of a [`Row`], and not by f32.
    pub takes_bf16: bool,
}

impl Matrix {
    /// `query` is the type that the queries come in.
    pub fn new(kernels: &AttentionKernels, format: &Format, half: Half, query: DType) -> Self {
        let (dtype, shape, (mut pattern, _)) = (format.dtype(), format.shape(), format.pattern(half));
        if half == Half::Keys {
            pattern.columns = if pattern.columns == Axis::Tokens { Axis::Channels } else { Axis::Tokens };
        }
        // No other product takes bf16, so this one must leave no edges.
        let dot = (kernels.dot_for)(dtype, pattern).filter(|dot| {
            (half, query) == (Half::Keys, DType::Bf16)
                && shape.key_dim.is_multiple_of(dot.rows)
                && shape.block_size.is_multiple_of(dot.columns)
        });
        let products_for =
            |dtype, pattern| kernels.products.iter().filter_map(move |find| find(dtype, pattern));
        let mut products = dot.into_iter().chain(products_for(dtype, pattern));
        Self {
            dtype,
            pattern,
            products: std::array::from_fn(|_| products.next()),
            staged: products_for(DType::F32, IN_ROWS).next_back().expect("every backend multiplies f32"),
            takes_bf16: dot.is_some(),
        }
    }

    /// # Safety
    ///
    /// Its kernels must be able to run, and the operands must be valid or have no rows. Staging fills its last strip
    /// with zeros, so the rows of `sums` must go on to a multiple of 16 columns.
    #[inline]
    pub unsafe fn multiply(&self, operands: &Operands) {
        if !operands.rows.is_empty() {
            // SAFETY: the caller vouches for it all.
            unsafe { self.multiply_from(0, operands) }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply).
    unsafe fn multiply_from(&self, choice: usize, operands: &Operands) {
        let Some(Some(product)) = self.products.get(choice) else {
            // SAFETY: the caller vouches for it all.
            return unsafe { self.stage_and_multiply(operands) };
        };
        let [above, rows, below] = cut(&operands.rows, product.rows);
        let [before, columns, after] = cut(&operands.columns, product.columns);
        if !rows.is_empty() && !columns.is_empty() {
            // SAFETY: this is a part of the operands, on the product's multiples.
            unsafe { (product.run)(&Operands { rows: rows.clone(), columns, ..operands.clone() }) };
        }
        let all = &operands.columns;
        for (rows, columns) in [(&above, all), (&below, all), (&rows, &before), (&rows, &after)] {
            if !rows.is_empty() && !columns.is_empty() {
                let edge = Operands { rows: rows.clone(), columns: columns.clone(), ..operands.clone() };
                // SAFETY: this is a part of the operands.
                unsafe { self.multiply_from(choice + 1, &edge) };
            }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply).
    #[inline(never)]
    unsafe fn stage_and_multiply(&self, operands: &Operands) {
        // SAFETY: the caller vouches for the operands, whose elements are of this type.
        unsafe {
            match self.dtype {
                DType::Bf16 => self.multiply_staged(operands, widen_bf16),
                DType::F16 => self.multiply_staged(operands, widen_f16),
                DType::F32 => self.multiply_staged(operands, |value: f32| value),
                dtype => {
                    let values = dtype.values_of_bytes();
                    self.multiply_staged(operands, |code: u8| values[usize::from(code)])
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), and the elements must be `T`.
    #[inline(always)]
    unsafe fn multiply_staged<T>(&self, operands: &Operands, widen: impl Fn(T) -> f32) {
        let Operands { matrix, ref rows, ref columns, .. } = *operands;
        let strip = self.staged.columns;
        let at = |matrix: Grid, row, column| matrix.starting_at(self.pattern, size_of::<T>(), row, column);
        let mut stage = [const { MaybeUninit::<[f32; STAGED_COLUMNS]>::uninit() }; STAGED_ROWS];
        for column in columns.clone().step_by(strip) {
            // In every pattern an element's offset is its row's plus its column's.
            let offsets: [usize; STAGED_COLUMNS] = std::array::from_fn(|index| {
                at(matrix, 0, column + index).start.addr().wrapping_sub(matrix.start.addr())
            });
            let offsets = &offsets[..strip.min(columns.end - column)];
            for first in rows.clone().step_by(STAGED_ROWS) {
                let count = (rows.end - first).min(STAGED_ROWS);
                for (row, staged) in (first..).zip(&mut stage[..count]) {
                    let (staged, start) = (staged.write([0.0; STAGED_COLUMNS]), at(matrix, row, 0).start);
                    for (value, &offset) in staged.iter_mut().zip(offsets) {
                        // SAFETY: the element is within the operands.
                        *value = widen(unsafe { start.add(offset).cast::<T>().read() });
                    }
                }
                let staged = Operands {
                    left: operands.left.cast::<f32>().wrapping_add(first).cast::<Row>(),
                    matrix: Grid { start: stage.as_mut_ptr().cast(), stride: size_of_val(&stage[0]) },
                    rows: 0..count,
                    columns: 0..strip,
                    sums: Grid { start: operands.sum(0, column).cast(), ..operands.sums },
                    ..operands.clone()
                };
                // SAFETY: those rows were staged, and the caller vouches for the sums of the whole strip.
                unsafe { (self.staged.run)(&staged) };
            }
        }
    }
}

/// What lies before the multiples of a power of two, between them, and after them.
#[inline(always)]
fn cut(range: &Range<usize>, multiple: usize) -> [Range<usize>; 3] {
    let start = ((range.start + multiple - 1) & !(multiple - 1)).min(range.end);
    let end = (range.end & !(multiple - 1)).max(start);
    [range.start..start, start..end, end..range.end]
}
