//! The tensors of ROCm's layouts, whose axes spell out the order inside a tile.

use kvpack::Layout;

use crate::error::{Result, refuse};
use crate::tensor::Tensor;

/// Views the keys and values of such a layout with the axes that they would have if plain. Others already have those.
pub fn fold(layout: Layout, keys: &mut Tensor, values: &mut Tensor) -> Result<()> {
    let value_axes = match layout {
        Layout::Rocm => "dim, block_size",
        Layout::Aiter => "block_size / x, dim, x",
        _ => return Ok(()),
    };
    let x = 128 / usize::from(keys.element().bits.max(1));
    let [key_shape, value_shape] =
        [&*keys, values].map(|tensor| Vec::from_iter(tensor.axes().iter().map(|axis| axis.len)));
    let refused = |half: &str, axes: &str, shape: &[usize]| {
        refuse!(
            Value,
            "the {layout} layout holds {half} as [blocks, heads, {axes}], with x = {x} elements in 16 bytes, not as \
             {shape:?}"
        )
    };
    match key_shape[..] {
        [_, groups, _, last] | [_, _, groups, _, last] if last == x => {
            keys.fold_into_rows(3, groups.saturating_mul(x))?
        }
        _ => return refused("keys", "dim / x, block_size, x", &key_shape),
    }
    match (layout, value_shape.get(key_shape.len() - 3..)) {
        (Layout::Rocm, Some(&[dim, _])) => values.fold_into_rows(2, dim),
        (Layout::Aiter, Some(&[_, dim, last])) if last == x => values.fold_into_rows(3, dim),
        _ => refused("values", value_axes, &value_shape),
    }
}
