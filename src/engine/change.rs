//! What a plan does to the elements that it moves, and the kernels for that.

use super::numbers;
use crate::arch::{Kernels, Quantizer, Rows, RowsKernelWith, Table, Traffic};
use crate::format::{DType, Half, Rotary};

/// The default changes nothing but the element type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    /// Those of the keys and the values: none, one for all the source's heads, or one for each.
    pub scales: Vec<[f32; 2]>,
    /// With how many of a key's channels it reorders: an even number within the key and the limit.
    pub rotary: Option<(Rotary, usize)>,
}

impl Change {
    pub fn scale(&self, half: Half, head: usize) -> f32 {
        of_head(&self.scales, head).map_or(1.0, |scales| scales[half])
    }

    pub(super) fn rotary(&self, half: Half) -> Option<(Rotary, usize)> {
        self.rotary.filter(|_| half == Half::Keys)
    }
}

/// Casts rows, with one scale.
#[derive(Clone, Debug)]
pub(super) enum Caster {
    Computed(RowsKernelWith<Quantizer>, Quantizer),
    LookedUp(RowsKernelWith<Table>, Box<Table>),
}

impl Caster {
    /// Those of the keys and the values, for [`of_head`]. There are none if the types are the same.
    pub fn all(kernels: &Kernels, from: DType, to: DType, change: &Change) -> Vec<[Self; 2]> {
        let new = |scale: f32| match from.fp8() {
            None => Self::Computed((kernels.cast)(from, to), Quantizer::new(to, scale)),
            Some(_) => {
                let table = Table::new(to, |code| numbers::cast(code.into(), from, to, scale));
                Self::LookedUp(kernels.look_up[to.size().ilog2() as usize], Box::new(table))
            }
        };
        let heads = if from == to { 0 } else { change.scales.len().max(1) };
        (0..heads).map(|head| Half::BOTH.map(|half| new(change.scale(half, head)))).collect()
    }

    /// # Safety
    ///
    /// Its kernels must be able to run, and the rows must be valid for its types.
    pub unsafe fn run(&self, rows: &Rows, traffic: &mut Traffic) {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Self::Computed(kernel, quantizer) => kernel(rows, quantizer, traffic),
                Self::LookedUp(kernel, table) => kernel(rows, table, traffic),
            }
        }
    }
}

/// A head's entry, in a list that has none, one for all heads, or one for each.
pub(super) fn of_head<T>(entries: &[T], head: usize) -> Option<&T> {
    entries.get(head).or(entries.first())
}
