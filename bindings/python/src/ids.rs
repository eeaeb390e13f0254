//! Integers from Python: counts, block ids and slots.

use std::fmt::Display;

use dlpark::ffi::DLDataTypeCode;
use kvpack::{Batch, Request, Shape};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyInt, PyList, PyRange, PyString, PyTuple, PyType};
use pyo3::{Borrowed, intern};

use crate::dtype;
use crate::error::{Refusal, Result, is_native_refusal, refuse, type_name};
use crate::export::{Access, is_tensor};
use crate::tensor::Tensor;

/// An argument that counts something.
pub fn count(name: &str, object: &Bound<'_, PyAny>) -> Result<usize> {
    let value = integer(object, Refusal::Value).map_err(|refusal| refusal.about(name))?;
    usize::try_from(value).or_else(|_| refuse!(Value, "{name} is {value}: it cannot be negative"))
}

pub fn optional_count(name: &str, object: Option<&Bound<'_, PyAny>>) -> Result<Option<usize>> {
    object.map(|object| count(name, object)).transpose()
}

/// Block ids or slots. They are read before the caches are opened, since reading them can run the caller's code.
pub enum Ids {
    Listed(Vec<i64>),
    /// A `range` costs its caller nothing however long it is, so it is checked before it is written out.
    Range {
        name: &'static str,
        first: i64,
        last: i64,
        len: usize,
    },
}

#[derive(Clone, Copy)]
pub enum Unit {
    Blocks,
    Slots,
}

impl Ids {
    pub fn new(name: &'static str, object: &Bound<'_, PyAny>) -> Result<Self> {
        let read = || match object.cast_exact::<PyRange>().map(|range| range.len()) {
            Ok(Ok(len @ 2..)) => {
                let at = |position| integer(&object.get_item(position)?, Refusal::Index);
                Ok(Self::Range { name, first: at(0)?, last: at(-1)?, len })
            }
            _ => integers(object).map(Self::Listed),
        };
        read().map_err(|refusal| refusal.about(name))
    }

    /// The list, unless it is a range that plainly leaves caches of these shapes. The library makes the exact check.
    pub fn within(self, shapes: impl Iterator<Item = Shape>, unit: Unit) -> Result<Vec<i64>> {
        let (name, first, last, len) = match self {
            Self::Listed(ids) => return Ok(ids),
            Self::Range { name, first, last, len } => (name, i128::from(first), i128::from(last), len),
        };
        let (noun, end) = match unit {
            Unit::Blocks => ("block", shapes.map(|shape| shape.blocks).min()),
            Unit::Slots => ("slot", shapes.map(|shape| shape.blocks * shape.block_size).min()),
        };
        let (step, highest) = ((last - first) / (len as i128 - 1), first.max(last));
        // One id past the end may be the null block.
        if let Some(end) = end.filter(|&end| highest - step.abs() >= end as i128) {
            refuse!(Index, "{name}: {noun} {highest} is out of range: the cache has {end} {noun}s");
        }
        let mut ids = room_for(len).map_err(|refusal| refusal.about(name))?;
        ids.extend((0..len).map(|position| (first + position as i128 * step) as i64));
        Ok(ids)
    }
}

/// Block ids or slots, which the caller does not bound.
pub fn list(name: &str, object: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    integers(object).map_err(|refusal| refusal.about(name))
}

/// Block tables, `[requests, width]`. An engine's are wide and mostly unused, so they are not copied if that can be
/// helped. The library copies each entry that it needs before it checks it.
#[allow(clippy::large_enum_variant, reason = "a call has one, on its stack")]
pub enum Table {
    Tensor(Tensor),
    Copied(Vec<i64>),
}

impl Table {
    pub fn new(object: &Bound<'_, PyAny>, requests: usize) -> Result<Self> {
        let check_rows = |rows| match rows == requests {
            true => Result::Ok(()),
            false => refuse!(Value, "there are {rows} rows, but {requests} lengths"),
        };
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            check_rows(object.len()?)?;
            let rows = object.try_iter()?.map(|row| integers(&row?)).collect::<Result<Vec<_>>>()?;
            let width = rows.iter().map(Vec::len).max().unwrap_or(0);
            let padded =
                rows.iter().flat_map(|row| (0..width).map(|entry| Ok(row.get(entry).map_or(-1, |&id| id))));
            return collect(width.saturating_mul(rows.len()), padded).map(Self::Copied);
        }
        let tensor = Tensor::new(object, Access::Read)?;
        let &[row, _] = tensor.axes() else {
            refuse!(Value, "expected [requests, width], not {} axes", tensor.axes().len());
        };
        check_rows(row.len)?;
        reader(&tensor).map(|_| Self::Tensor(tensor))
    }

    /// Of a tensor that is not a plain slice, this copies the entries that hold tokens.
    pub fn batch<'a>(&'a mut self, lengths: &'a [i64], block_size: usize) -> Result<Batch<'a>> {
        if let Self::Tensor(tensor) = self
            && !is_slice(tensor)
        {
            let (row, entry, read) = (tensor.axes()[0], tensor.axes()[1], reader(tensor)?);
            let used = |length: i64| usize::try_from(length).unwrap_or(0).div_ceil(block_size).min(entry.len);
            let width = lengths.iter().copied().map(used).max().unwrap_or(0);
            let mut ids = room_for(width.saturating_mul(lengths.len()))?;
            for (request, &length) in (0..row.len as isize).zip(lengths) {
                for at in 0..used(length) as isize {
                    // SAFETY: it is an element of the tensor, whose memory is alive, and `read` is for its type.
                    ids.push(unsafe { read(tensor.start(), request * row.stride + at * entry.stride) }?);
                }
                ids.resize(ids.len() + width - used(length), -1);
            }
            *self = Self::Copied(ids);
        }
        // SAFETY: a tensor that is left is aligned integers of that size without gaps, and keeps them alive.
        Ok(unsafe {
            match self {
                Self::Copied(ids) => Batch::new(ids, lengths),
                Self::Tensor(it) if it.element().bits == 32 => {
                    Batch::new((*it.bytes()).align_to::<i32>().1, lengths)
                }
                Self::Tensor(it) => Batch::new((*it.bytes()).align_to::<i64>().1, lengths),
            }
        })
    }
}

/// Whether a table's bytes are a slice of `i32` or `i64`.
fn is_slice(table: &Tensor) -> bool {
    let (row, entry, element) = (table.axes()[0], table.axes()[1], table.element());
    matches!((element.code, element.bits), (DLDataTypeCode::INT, 32 | 64))
        && row.len.min(entry.len) > 0
        && (entry.stride == 1 || entry.len == 1)
        && (row.stride == entry.len as isize || row.len == 1)
        && table.start().addr().is_multiple_of(usize::from(element.bits) / 8)
}

/// The source's null block and the destination's, from a pair or from one id for both.
pub fn null_blocks(object: Option<&Bound<'_, PyAny>>) -> Result<[Option<usize>; 2]> {
    // The library tells a negative id by its top bit.
    let block = |id: i64| {
        isize::try_from(id)
            .map(isize::cast_unsigned)
            .or_else(|_| refuse!(Index, "block {id} is out of range"))
    };
    let id = |id: &Bound<'_, PyAny>| {
        let id = (!id.is_none()).then(|| integer(id, Refusal::Index).and_then(block));
        id.transpose().map_err(|refusal: Refusal| refusal.about("null_block"))
    };
    match object.map(|object| (object, object.cast::<PyTuple>())) {
        None => Ok([None; 2]),
        Some((_, Ok(pair))) if pair.len() == 2 => Ok([id(&pair.get_item(0)?)?, id(&pair.get_item(1)?)?]),
        Some((object, _)) => id(object).map(|id| [id; 2]),
    }
}

/// Adds the arguments that say which of a request's entries count.
pub fn qualify(
    request: Request<'_>,
    tokens: Option<usize>,
    [source, destination]: [Option<usize>; 2],
) -> Request<'_> {
    tokens.map_or(request, |tokens| request.with_tokens(tokens)).with_null_blocks(source, destination)
}

/// Always a copy, so that neither another thread nor the job's own writes can change what was checked.
fn integers(object: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
    if let Ok(list) = object.cast_exact::<PyList>() {
        return collect(list.len(), list.iter().map(|item| integer(&item, Refusal::Index)));
    }
    // A failed attribute look-up costs as much as all the checks of a tensor.
    let is_builtin = object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyRange>();
    if !is_builtin && is_tensor(object)? {
        let mut tensor = Tensor::anywhere(object, Access::Read)?;
        if tensor.device().is_some() {
            tensor = Tensor::new(&object.call_method0("cpu")?, Access::Read)?;
        }
        return from_tensor(&tensor);
    }
    let is_text = object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyBytes>()
        || object.is_instance_of::<PyByteArray>();
    if !is_builtin && (is_text || !is_sequence(object)?) {
        refuse!(Type, "expected a sequence or a tensor of integers, not {}", type_name(object)?);
    }
    let items = object.try_iter()?.map(|item| integer(&item?, Refusal::Index));
    let len = match object.len() {
        Err(error) if is_overflow(object.py(), &error) => usize::MAX,
        len => len?,
    };
    collect(len, items)
}

/// A cast to `PySequence` would swallow what the test raises.
fn is_sequence(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static SEQUENCE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.is_instance(SEQUENCE.import(object.py(), "collections.abc", "Sequence")?)
}

/// The tensor must be from [`Tensor::new`].
fn from_tensor(tensor: &Tensor) -> Result<Vec<i64>> {
    assert!(tensor.device().is_none());
    let read = reader(tensor)?;
    let &[axis] = tensor.axes() else {
        refuse!(Value, "expected a tensor with one axis, not {}", tensor.axes().len());
    };
    let len = axis.len;
    // SAFETY: each is an element of the tensor, whose memory is alive, and `read` is for its type.
    collect(len, (0..len).map(|position| unsafe { read(tensor.start(), position as isize * axis.stride) }))
}

/// The [`read`] for a tensor's type.
fn reader(tensor: &Tensor) -> Result<unsafe fn(*const u8, isize) -> Result<i64>> {
    let element = tensor.element();
    Ok(match (element.code, element.bits) {
        (DLDataTypeCode::INT, 8) => read::<i8>,
        (DLDataTypeCode::INT, 16) => read::<i16>,
        (DLDataTypeCode::INT, 32) => read::<i32>,
        (DLDataTypeCode::INT, 64) => read::<i64>,
        (DLDataTypeCode::UINT, 8) => read::<u8>,
        (DLDataTypeCode::UINT, 16) => read::<u16>,
        (DLDataTypeCode::UINT, 32) => read::<u32>,
        (DLDataTypeCode::UINT, 64) => read::<u64>,
        _ => refuse!(
            Type,
            "expected an int32 or int64 tensor, not {}; smaller or unsigned integers will also do",
            dtype::describe(element)
        ),
    })
}

/// # Safety
///
/// There must be a readable `T` so many elements from `start`.
unsafe fn read<T: TryInto<i64> + Display + Copy>(start: *const u8, offset: isize) -> Result<i64> {
    // SAFETY: the caller vouches for it.
    let value = unsafe { start.cast::<T>().offset(offset).read_unaligned() };
    value.try_into().or_else(|_| refuse!(Index, "{value} is out of range"))
}

/// A `range` or a broadcast tensor can be longer than memory, and a failed allocation would abort.
fn room_for(len: usize) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    ids.try_reserve_exact(len).map_err(|_| too_many())?;
    Ok(ids)
}

fn too_many() -> Refusal {
    Refusal::Value("there are too many to hold in memory".to_owned())
}

fn collect(len: usize, items: impl Iterator<Item = Result<i64>>) -> Result<Vec<i64>> {
    let mut all = room_for(len)?;
    for item in items {
        // A sequence may yield more than its length.
        all.try_reserve(1).map_err(|_| too_many())?;
        all.push(item?);
    }
    Ok(all)
}

fn integer(object: &Bound<'_, PyAny>, too_large: fn(String) -> Refusal) -> Result<i64> {
    let py = object.py();
    match i64::extract(Borrowed::from(object)) {
        // A list of flags is a mask, not the ids 0 and 1.
        Ok(0 | 1) if is_flag(object)? => refuse!(Type, "expected an integer, not bool"),
        Err(error) if is_overflow(py, &error) => {
            Err(too_large("an integer is out of range: it must fit 64 bits".to_owned()))
        }
        Err(error) if is_native_refusal(py, &error) => {
            refuse!(Type, "expected an integer, not {}", type_name(object)?)
        }
        value => Ok(value?),
    }
}

fn is_overflow(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyOverflowError>(py) && is_native_refusal(py, error)
}

/// Whether an integer is Python's bool, or a boolean scalar of an array library's.
fn is_flag(integer: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = integer.py();
    if integer.is_instance_of::<PyInt>() || !integer.hasattr(intern!(py, "dtype"))? {
        return Ok(integer.is_instance_of::<PyBool>());
    }
    let Some(item) = integer.getattr_opt(intern!(py, "item"))? else { return Ok(false) };
    Ok(item.call0()?.is_instance_of::<PyBool>())
}
