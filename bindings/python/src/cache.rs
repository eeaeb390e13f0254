//! Descriptions of caches, and the formats that they give to tensors.

use std::ops::Range;

use kvpack::{DType, Format, Layout, Order, Shape, Strides};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::error::{Refusal, Result, refuse};
use crate::export::Access;
use crate::place::Place;
use crate::tensor::{Axis, Tensor};
use crate::{dtype, ids, rocm_axes};

/// As many as a job takes. Each needs a few small allocations before that, whose failure would abort the process.
const MOST_LAYERS: usize = 4096;

/// Says what one tensor, or a list with one for each layer, holds. It is an argument for `convert`.
///
/// `order` names the axes: "head-major" is [blocks, heads, block_size, dim] and "token-major" is
/// [blocks, block_size, heads, dim]. A tensor without the blocks axis is one block, with id 0.
/// `dtype` says what a tensor's bits stand for, if not its own type: any float of their size, or "int8" numbers.
/// The tensors are checked each time that they are used.
#[pyclass(frozen, module = "kvpack")]
pub struct Cache {
    layers: Vec<Py<PyAny>>,
    form: Form,
    order: Order,
    layout: Layout,
    dtype: Option<DType>,
}

enum Form {
    Fused { key_dim: Option<usize> },
    Split { values: Vec<Py<PyAny>> },
    Latent,
}

/// One layer's memory, with a format whose every element is an element of its tensors.
pub struct Layer {
    pub format: Format,
    keys: Tensor,
    values: Option<Tensor>,
    /// The format's one buffer, if that holds both tensors.
    joined: Option<*mut [u8]>,
}

#[pymethods]
impl Cache {
    /// A cache whose rows hold a token's key and then its value. `key_dim` is half a row unless stated.
    #[staticmethod]
    #[pyo3(signature = (layers, *, order, layout="plain", key_dim=None, dtype=None))]
    pub fn fused(
        layers: &Bound<'_, PyAny>,
        order: &str,
        layout: &str,
        key_dim: Option<&Bound<'_, PyAny>>,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let form = Form::Fused { key_dim: ids::optional_count("key_dim", key_dim)? };
        Self::new(list(layers)?, form, order, layout, dtype)
    }

    /// A cache whose keys and values are separate tensors, or separate views of one.
    ///
    /// With x elements in 16 bytes, "rocm" and "aiter" take keys as [blocks, heads, dim / x, block_size, x]. Values
    /// are [blocks, heads, dim, block_size] in "rocm", and [blocks, heads, block_size / x, dim, x] in "aiter".
    #[staticmethod]
    #[pyo3(signature = (keys, values, *, order, layout="plain", dtype=None))]
    fn split(
        keys: &Bound<'_, PyAny>,
        values: &Bound<'_, PyAny>,
        order: &str,
        layout: &str,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let (keys, values) = (list(keys)?, list(values)?);
        if keys.len() != values.len() {
            refuse!(Value, "there are {} layers of keys but {} of values", keys.len(), values.len());
        }
        Self::new(keys, Form::Split { values }, order, layout, dtype)
    }

    /// A latent (MLA) cache, [blocks, block_size, dim], or with a head axis of 1. It is never packed.
    #[staticmethod]
    #[pyo3(signature = (layers, *, dtype=None))]
    fn latent(layers: &Bound<'_, PyAny>, dtype: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        Self::new(list(layers)?, Form::Latent, "head-major", "plain", dtype)
    }

    /// The description of one of its layers.
    fn _layer(&self, py: Python<'_>, index: usize) -> Result<Self> {
        let only = |layers: &[Py<PyAny>]| match layers.get(index) {
            Some(layer) => Result::Ok(vec![layer.clone_ref(py)]),
            None => refuse!(Index, "there is no layer {index}"),
        };
        let form = match self.form {
            Form::Fused { key_dim } => Form::Fused { key_dim },
            Form::Split { ref values } => Form::Split { values: only(values)? },
            Form::Latent => Form::Latent,
        };
        Ok(Self { layers: only(&self.layers)?, form, ..*self })
    }

    fn __repr__(&self) -> String {
        let form = match self.form {
            Form::Fused { .. } => "fused",
            Form::Split { .. } => "split",
            Form::Latent => "latent",
        };
        format!("<kvpack.Cache: {} {form} layer(s), {}>", self.len(), self.layout)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        let values = if let Form::Split { values } = &self.form { &values[..] } else { &[] };
        self.layers.iter().chain(values).try_for_each(|tensor| visit.call(tensor))
    }
}

impl Cache {
    fn new(
        layers: Vec<Py<PyAny>>,
        form: Form,
        order: &str,
        layout: &str,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let layout = layout.parse()?;
        let order = match order {
            "head-major" => Order::HeadMajor,
            "token-major" if layout == Layout::Plain => Order::TokenMajor,
            "token-major" => {
                refuse!(
                    Value,
                    "a packed cache is head-major: reshape it to [blocks, heads, block_size, dim], and say so in order"
                )
            }
            _ => refuse!(Value, "unknown order {order:?}: expected \"head-major\" or \"token-major\""),
        };
        Ok(Self { layers, form, order, layout, dtype: dtype.map(dtype::parse).transpose()? })
    }

    pub fn len(&self) -> usize {
        self.layers.len()
    }

    /// Takes hold of every layer's memory. `name` is the argument's, for errors.
    pub fn open(&self, py: Python<'_>, name: &str, access: Access) -> Result<Vec<Layer>> {
        let mut layers = Vec::with_capacity(self.len());
        for index in 0..self.len() {
            let about = |refusal: Refusal| refusal.about(name).in_layer(index, self.len());
            layers.push(self.open_plain(py, index, access).map_err(about)?);
            if self.layout != Layout::Plain {
                layers[index].format = layers[index].format_in(self.layout).map_err(about)?;
            }
        }
        Ok(layers)
    }

    fn open_plain(&self, py: Python<'_>, index: usize, access: Access) -> Result<Layer> {
        let mut keys = Tensor::anywhere(self.layers[index].bind(py), access)?;
        let format = match &self.form {
            Form::Split { values } => {
                let mut values = Tensor::anywhere(values[index].bind(py), access)?;
                rocm_axes::fold(self.layout, &mut keys, &mut values)?;
                return Layer::split(keys, values, self.order, self.dtype);
            }
            Form::Latent => {
                let dtype = dtype::held_by(keys.element(), self.dtype)?;
                let (shape, strides) = geometry(&keys, None)?;
                Format::strided(dtype, shape, strides, strides)?
            }
            Form::Fused { key_dim } => {
                let dtype = dtype::held_by(keys.element(), self.dtype)?;
                let (shape, strides) = geometry(&keys, Some(self.order))?;
                let shape = split_row(shape, *key_dim)?;
                Format::strided(dtype, shape, strides, Strides { offset: shape.key_dim, ..strides })?
            }
        };
        Ok(Layer { format, keys, values: None, joined: None })
    }
}

/// A tensor's shape, with whole rows as its keys, and its strides. A latent cache has no heads, so no `order`.
fn geometry(tensor: &Tensor, order: Option<Order>) -> Result<(Shape, Strides)> {
    let one = Axis::SINGLE;
    let axes = match (order, tensor.axes()) {
        (None, &[block, token, channel]) => [block, one, token, channel],
        (None, &[token, channel]) => [one, one, token, channel],
        (
            None,
            &[block, Axis { len: 1, .. }, token, channel] | &[block, token, Axis { len: 1, .. }, channel],
        ) => [block, one, token, channel],
        (None, axes) => refuse!(
            Value,
            "a latent cache has 3 axes, 2 unpaged, or 4 with a head axis of 1, not the shape {:?}",
            Vec::from_iter(axes.iter().map(|axis| axis.len))
        ),
        (_, [_, _, _, _, _]) => {
            refuse!(
                Value,
                "the tensor has 5 axes, more than 4: see Cache.split for [2, blocks, ...], and for layout=\"rocm\" or \"aiter\""
            )
        }
        (Some(Order::HeadMajor), &[block, head, token, channel]) => [block, head, token, channel],
        (Some(Order::HeadMajor), &[head, token, channel]) => [one, head, token, channel],
        (_, &[block, token, head, channel]) => [block, head, token, channel],
        (_, &[token, head, channel]) => [one, head, token, channel],
        (_, axes) => refuse!(Value, "a cache has 4 axes, or 3 unpaged, not {}", axes.len()),
    };
    let [blocks, heads, block_size, row] = axes.map(|axis| axis.len);
    if row > 1 && axes[3].stride != 1 && axes.iter().all(|axis| axis.len > 0) {
        refuse!(Value, "rows must be dense, but the last axis has a stride of {}", axes[3].stride);
    }
    if let Some(axis) = axes.iter().find(|axis| axis.stride < 0) {
        refuse!(Value, "a stride is negative ({})", axis.stride);
    }
    let [block, head, token, _] = axes.map(|axis| axis.stride.unsigned_abs());
    let shape = Shape { blocks, heads, block_size, key_dim: row, value_dim: 0 };
    Ok((shape, Strides { offset: 0, block, head, token }))
}

impl Layer {
    /// A plain layer of two tensors. `stated` is what they hold, if not their own type.
    pub fn split(keys: Tensor, values: Tensor, order: Order, stated: Option<DType>) -> Result<Self> {
        if keys.device() != values.device() {
            let [of_keys, of_values] = [&keys, &values].map(|tensor| tensor.device().unwrap_or("cpu"));
            refuse!(Value, "the keys are on {of_keys} but the values are on {of_values}");
        }
        let dtype = dtype::held_by(keys.element(), stated)?;
        let (shape, strides) = geometry(&keys, Some(order))?;
        let value_dtype = dtype::held_by(values.element(), stated)?;
        if value_dtype != dtype {
            refuse!(
                Type,
                "the keys are {} but the values are {}",
                dtype::name(dtype),
                dtype::name(value_dtype)
            );
        }
        let (value_shape, value_strides) = geometry(&values, Some(order))?;
        let [of_keys, of_values] = [shape, value_shape].map(|it| [it.blocks, it.heads, it.block_size]);
        if of_keys != of_values {
            refuse!(
                Value,
                "[blocks, heads, tokens] is {of_keys:?} in the keys but {of_values:?} in the values"
            );
        }
        let shape = Shape { value_dim: value_shape.key_dim, ..shape };
        let format = Format::separate_strided(dtype, shape, strides, value_strides)?;
        Ok(Self { format, keys, values: Some(values), joined: None })
    }

    /// The same memory in `layout`, such that `tensor[block, head]` is still that block's and head's tile.
    pub fn format_in(&self, layout: Layout) -> Result<Format> {
        for tensor in [&self.keys].into_iter().chain(&self.values).filter(|_| layout != Layout::Plain) {
            if let [.., token, channel] = tensor.axes()
                && token.len > 1
                && token.stride.unsigned_abs() != channel.len
            {
                refuse!(
                    Value,
                    "a packed cache needs dense tiles, but rows of {} elements have a token stride of {}",
                    channel.len,
                    token.stride
                );
            }
        }
        Ok(self.format.with_layout(layout)?)
    }

    pub fn rank(&self) -> usize {
        self.keys.axes().len()
    }

    pub fn device(&self) -> Option<&str> {
        self.keys.device()
    }

    /// Those that hold the keys and the values, which may be the same.
    pub fn tensors(&self) -> [&Tensor; 2] {
        [&self.keys, self.values.as_ref().unwrap_or(&self.keys)]
    }

    /// The one or two buffers of the format.
    pub fn memory(&self) -> (*mut [u8], Option<*mut [u8]>) {
        match self.joined {
            Some(both) => (both, None),
            None => (self.keys.bytes(), self.values.as_ref().map(Tensor::bytes)),
        }
    }

    /// The addresses of those.
    pub fn addresses(&self) -> Vec<Range<usize>> {
        let (keys, values) = self.memory();
        let bytes = [keys].into_iter().chain(values);
        bytes.map(|bytes| bytes.addr()..bytes.addr().saturating_add(bytes.len())).collect()
    }

    /// Those of its tensors that are torch's.
    pub fn torch_tensors(&self) -> impl Iterator<Item = &Py<PyAny>> {
        [&self.keys].into_iter().chain(&self.values).filter_map(Tensor::torch)
    }

    pub fn starts(&self) -> (*mut u8, Option<*mut u8>) {
        let (keys, values) = self.memory();
        (keys.cast(), values.map(<*mut _>::cast))
    }

    pub fn lowest_address(&self) -> *mut u8 {
        let [keys, values] = self.tensors().map(Tensor::start);
        keys.min(values)
    }

    /// Describes keys and values that interleave, as in [blocks, 2, ...], as one buffer. Only then can they trade bytes.
    pub fn join(&mut self) -> Result<()> {
        let (spans, start, dtype) = (self.addresses(), self.lowest_address(), self.format.dtype());
        let [keys, values] = &spans[..] else { return Ok(()) };
        let (are_apart, distance) =
            (keys.end < values.start || values.end < keys.start, keys.start.abs_diff(values.start));
        if are_apart || !distance.is_multiple_of(dtype.size()) {
            return Ok(());
        }
        let places = Place::all(&self.format.with_layout(Layout::Plain)?);
        let [key_strides, value_strides] = [0, 1].map(|half| {
            let Place { block, head, tokens, .. } = places[half];
            Strides {
                offset: (spans[half].start - start.addr()) / dtype.size(),
                block,
                head,
                token: tokens.outer,
            }
        });
        let plain = Format::strided(dtype, self.format.shape(), key_strides, value_strides)?;
        self.format = plain.with_layout(self.format.layout())?;
        self.joined =
            Some(std::ptr::slice_from_raw_parts_mut(start, keys.end.max(values.end) - start.addr()));
        Ok(())
    }
}

fn split_row(shape: Shape, key_dim: Option<usize>) -> Result<Shape> {
    let row = shape.key_dim;
    let key_dim = match key_dim {
        None if row.is_multiple_of(2) => row / 2,
        None => refuse!(Value, "rows of {row} elements have no equal halves: state key_dim"),
        Some(key_dim) if (1..row).contains(&key_dim) => key_dim,
        Some(key_dim) => {
            refuse!(Value, "key_dim is {key_dim}, but a row of {row} must hold a key and a value")
        }
    };
    Ok(Shape { key_dim, value_dim: row - key_dim, ..shape })
}

/// The items of a list or tuple; anything else is one layer.
fn list(layers: &Bound<'_, PyAny>) -> Result<Vec<Py<PyAny>>> {
    if let Ok(list) = layers.cast::<PyList>() {
        limited(list.iter())
    } else if let Ok(tuple) = layers.cast::<PyTuple>() {
        limited(tuple.iter())
    } else {
        Ok(vec![layers.clone().unbind()])
    }
}

fn limited<'py>(layers: impl ExactSizeIterator<Item = Bound<'py, PyAny>>) -> Result<Vec<Py<PyAny>>> {
    if layers.len() > MOST_LAYERS {
        refuse!(Value, "there are {} layers, but a call takes at most {MOST_LAYERS}", layers.len());
    }
    Ok(layers.map(Bound::unbind).collect())
}
