//! What a plan does to the elements that it moves, and the kernels for that.

use std::sync::Arc;

use super::numbers;
use crate::arch::{Kernels, Quantizer, Rows, RowsKernelWith, Table, Traffic};
use crate::format::{DType, Half, Rotary};
use crate::{Error, Result};

/// The default moves bits as they are, which takes elements of one size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    /// Those of the keys and the values: none without a cast, one for all the source's heads, or one for each.
    pub scales: Vec<[f32; 2]>,
    /// With how many of a key's channels it reorders: an even number within the key and the limit.
    pub rotary: Option<(Rotary, usize)>,
}

impl Change {
    pub fn casts(&self) -> bool {
        !self.scales.is_empty()
    }

    pub(super) fn only_moves(&self) -> bool {
        !self.casts() && self.rotary.is_none()
    }

    /// `None` without a cast.
    pub(super) fn scale(&self, half: Half, head: usize) -> Option<f32> {
        self.casts().then(|| *of_head(&self.scales, half, head))
    }

    pub(super) fn rotary(&self, half: Half) -> Option<(Rotary, usize)> {
        self.rotary.filter(|_| half == Half::Keys)
    }
}

/// Casts rows. It has an operand for each of the change's scales.
#[derive(Clone, Debug)]
pub(super) enum Caster {
    Computed(RowsKernelWith<Quantizer>, Arc<Vec<[Quantizer; 2]>>),
    LookedUp(RowsKernelWith<Table>, Arc<Vec<[Table; 2]>>),
}

impl Caster {
    /// `None` without a cast.
    pub fn new(kernels: &Kernels, from: DType, to: DType, change: &Change) -> Result<Option<Self>> {
        let table = |scale| Table::new(from, to, |code| numbers::cast(code.into(), from, to, scale));
        Ok(Some(match from.size() {
            _ if !change.casts() => return Ok(None),
            1 if from != DType::I8 || to.size() == 1 => {
                Self::LookedUp(kernels.look_up[to.size().ilog2() as usize], operands(change, table)?)
            }
            _ => {
                Self::Computed((kernels.cast)(from, to), operands(change, |scale| Quantizer::new(to, scale))?)
            }
        }))
    }

    /// # Safety
    ///
    /// Its kernels must be able to run, and the rows must be valid for its types.
    pub unsafe fn run(&self, half: Half, head: usize, rows: &Rows, traffic: &mut Traffic) {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Self::Computed(kernel, quantizers) => kernel(rows, of_head(quantizers, half, head), traffic),
                Self::LookedUp(kernel, tables) => kernel(rows, of_head(tables, half, head), traffic),
            }
        }
    }
}

fn operands<T>(change: &Change, of_scale: impl Fn(f32) -> T) -> Result<Arc<Vec<[T; 2]>>> {
    let (mut all, heads) = (Vec::new(), change.scales.len());
    let bytes = heads.saturating_mul(size_of::<[T; 2]>());
    all.try_reserve_exact(heads)
        .map_err(|_| Error::OutOfMemory { bytes, purpose: "the casts of each head" })?;
    all.extend(change.scales.iter().map(|scales| scales.map(&of_scale)));
    Ok(Arc::new(all))
}

/// An entry of a list that has one for all heads, or one for each.
fn of_head<T>(entries: &[[T; 2]], half: Half, head: usize) -> &T {
    &entries.get(head).unwrap_or(&entries[0])[half]
}
