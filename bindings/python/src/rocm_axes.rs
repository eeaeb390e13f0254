//! The tensors of ROCm's layouts, whose axes spell out the order inside a tile.

use std::cmp::Reverse;

use kvpack::{DType, Format, Layout, Order, Shape};
use pyo3::prelude::*;

use crate::dtype;
use crate::error::{Result, refuse};
use crate::place::Place;
use crate::tensor::Tensor;

/// One of a tile's axes.
#[derive(Clone, Copy)]
struct Axis {
    is_channels: bool,
    part: Part,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Whole,
    /// It counts runs of so many.
    Runs(usize),
    WithinRun(usize),
}

/// Those of the keys and of the values, outermost first.
fn tile_axes(layout: Layout, dtype: DType) -> Result<Vec<Vec<Axis>>> {
    // Longer both ways than any run.
    let format = Format::separate(dtype, Shape::unpaged(64, 1, 64), Order::HeadMajor)?.with_layout(layout)?;
    let of_half = |place: Place| {
        let mut axes = Vec::new();
        for (is_channels, axis) in [(false, place.tokens), (true, place.channels)] {
            let parts = [(axis.inner, Part::WithinRun(axis.run)), (axis.outer, Part::Runs(axis.run))];
            let parts = if axis.run == axis.len { &[(axis.inner, Part::Whole)] } else { &parts[..] };
            axes.extend(parts.iter().map(|&(stride, part)| (Reverse(stride), Axis { is_channels, part })));
        }
        axes.sort_by_key(|&(stride, _)| stride);
        axes.into_iter().map(|(_, axis)| axis).collect()
    };
    Ok(Place::all(&format).into_iter().map(of_half).collect())
}

/// The shapes that `Cache.split` takes for a tile's keys and values in such a layout.
#[pyfunction]
#[pyo3(name = "_tile_shapes", signature = (layout, dtype, block_size, dim, /))]
pub fn tile_shapes(
    layout: &str,
    dtype: &Bound<'_, PyAny>,
    block_size: usize,
    dim: usize,
) -> Result<Vec<Vec<usize>>> {
    let len = |axis: &Axis| match (axis.part, if axis.is_channels { dim } else { block_size }) {
        (Part::Whole, len) | (Part::WithinRun(len), _) => len,
        (Part::Runs(run), len) => len / run,
    };
    Ok(tile_axes(layout.parse()?, dtype::parse(dtype)?)?
        .iter()
        .map(|axes| axes.iter().map(len).collect())
        .collect())
}

/// Views the keys and values of such a layout with the axes that they would have if plain. Others already have those.
pub fn fold(layout: Layout, keys: &mut Tensor, values: &mut Tensor) -> Result<()> {
    if !matches!(layout, Layout::Rocm | Layout::Aiter) {
        return Ok(());
    }
    let halves = tile_axes(layout, dtype::held_by(keys.element(), None)?)?;
    // The blocks, unless the cache is unpaged, and the heads.
    let outer = keys.axes().len().saturating_sub(halves[0].len()).clamp(1, 2);
    for ((name, tensor), axes) in [("keys", keys), ("values", values)].into_iter().zip(&halves) {
        let shape = Vec::from_iter(tensor.axes().iter().map(|axis| axis.len));
        let inner = || axes.iter().zip(&shape[outer..]);
        if shape.len() != outer + axes.len()
            || inner().any(|(axis, &len)| matches!(axis.part, Part::WithinRun(run) if run != len))
        {
            let spelled = Vec::from_iter(axes.iter().map(Axis::spelling)).join(", ");
            refuse!(
                Value,
                "the {layout} layout holds {name} as [blocks, heads, {spelled}], not as {shape:?}"
            );
        }
        let channels =
            inner().filter(|(axis, _)| axis.is_channels).fold(1, |all, (_, &len)| len.saturating_mul(all));
        tensor.fold_into_rows(axes.len(), channels)?;
    }
    Ok(())
}

impl Axis {
    fn spelling(&self) -> String {
        let name = if self.is_channels { "dim" } else { "block_size" };
        match self.part {
            Part::Whole => name.to_owned(),
            Part::Runs(run) => format!("{name} / {run}"),
            Part::WithinRun(run) => run.to_string(),
        }
    }
}
