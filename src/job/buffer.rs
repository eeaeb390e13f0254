//! The memory of a cache.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{slice_from_raw_parts_mut, without_provenance_mut};

use crate::format::{DType, Element, Format, Half};
use crate::{Error, Result};

/// The memory of a cache that is read: `&slice`, or `(&keys, &values)` for a format with two buffers.
///
/// ```
/// # use kvpack::*;
/// let (keys, values) = (vec![0u16; 64], vec![0u16; 64]);
/// let source = Buffer::from((&keys, &values));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a>(pub(super) Memory, PhantomData<&'a [u8]>);

/// The memory of a cache that is written: `&mut slice`, or `(&mut keys, &mut values)` for a format with two
/// buffers.
///
/// ```
/// # use kvpack::*;
/// let mut cache = vec![half::bf16::ZERO; 128];
/// let destination = BufferMut::from(&mut cache);
/// ```
#[derive(Debug)]
pub struct BufferMut<'a>(pub(super) Memory, PhantomData<&'a mut [u8]>);

/// One or two allocations. With one, both entries are the same.
#[derive(Clone, Copy, Debug)]
pub(super) struct Memory {
    pub bytes: [*mut [u8]; 2],
    count: usize,
    /// The slice's element type and its name in Rust; raw memory has none.
    element: Option<(DType, &'static str)>,
}

// SAFETY: it stands for slices of plain numbers, whose borrow `Buffer`, `BufferMut` and `Job` carry.
unsafe impl Send for Memory {}
// SAFETY: as above; nothing is read or written through a shared `Memory` alone.
unsafe impl Sync for Memory {}

impl Memory {
    fn raw(keys: *mut [u8], values: Option<*mut [u8]>) -> Self {
        Self {
            bytes: [keys, values.unwrap_or(keys)],
            count: 1 + usize::from(values.is_some()),
            element: None,
        }
    }

    /// Addresses that are only compared.
    pub fn at(buffers: &[Range<usize>]) -> Self {
        let slice =
            |range: &Range<usize>| slice_from_raw_parts_mut(without_provenance_mut(range.start), range.len());
        let keys = slice(buffers.first().unwrap_or(&(0..0)));
        Self { count: buffers.len(), ..Self::raw(keys, buffers.get(1).map(slice)) }
    }

    fn typed<T: Element>(keys: *mut [T], values: Option<*mut [T]>) -> Self {
        let bytes = |slice: *mut [T]| slice_from_raw_parts_mut(slice.cast(), slice.len() * size_of::<T>());
        let element = Some((T::DTYPE, std::any::type_name::<T>()));
        Self { element, ..Self::raw(bytes(keys), values.map(bytes)) }
    }

    /// Checks that this memory, if it has a type, may hold elements of `dtype`.
    pub fn check_type(&self, dtype: DType, side: &'static str) -> Result<()> {
        match self.element {
            Some((element, found)) if !element.can_hold(dtype) => {
                Err(Error::ElementMismatch { side, found, dtype })
            }
            _ => Ok(()),
        }
    }

    pub fn check_count(&self, expected: usize, side: &'static str) -> Result<()> {
        if self.count == expected {
            Ok(())
        } else {
            Err(Error::BufferCount { side, expected, found: self.count })
        }
    }

    /// Checks that every address of `format` lies in this memory, and that the memory is not that of a larger cache.
    pub fn check_bounds(&self, format: &Format, side: &'static str) -> Result<()> {
        let size = format.dtype().size();
        self.check_count(format.buffers(), side)?;
        for half in Half::BOTH {
            let (address, len) = (self.bytes[half].addr(), self.bytes[half].len() / size);
            if len < format.buffer_len(half) {
                let part =
                    if self.count == 1 { "elements" } else { ["key elements", "value elements"][half] };
                return Err(Error::BufferTooShort { side, part, len, needed: format.buffer_len(half) });
            }
            if len > format.elements() && !format.takes_a_longer_buffer() {
                return Err(Error::BufferTooLong { side, len, needed: format.elements() });
            }
            if !address.is_multiple_of(size) {
                return Err(Error::Misaligned { side, address, alignment: size });
            }
        }
        Ok(())
    }
}

impl<'a> Buffer<'a> {
    /// Bytes that hold a cache of any element type, such as a `Vec<u8>` or a mapped file.
    ///
    /// `values` is the second buffer of a format with two. Each must start at a multiple of the element's size, which is
    /// checked when it is used.
    ///
    /// ```
    /// # use kvpack::*;
    /// let format = Format::fused(DType::F32, Shape::unpaged(64, 2, 64), Order::HeadMajor)?;
    /// let (received, mut cache) = (vec![0u8; 4 * format.elements()], vec![0u8; 4 * format.elements()]);
    /// let plan = Plan::pack(format, Layout::Vec)?;
    /// plan.run(Buffer::from_bytes(&received, None), BufferMut::from_bytes(&mut cache, None), &[0])?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_bytes(keys: &'a [u8], values: Option<&'a [u8]>) -> Self {
        // SAFETY: the slices are initialised, and stay borrowed for as long as the buffer.
        unsafe { Self::from_raw(keys, values.map(std::ptr::from_ref)) }
    }

    /// Memory that no slice can describe, such as a view of another language's tensor.
    ///
    /// `values` is the second buffer of a format with two. Lengths are in bytes.
    ///
    /// # Safety
    ///
    /// Each pointer and length must lie within one allocation. For the buffer's lifetime, the elements of the
    /// format that it is used with must be readable, and those in the requested blocks must be initialised and
    /// written by nothing else. A side that is listed by slots uses the values of only those slots. Buffers of one
    /// job may interleave: the job checks them for overlap.
    pub unsafe fn from_raw(keys: *const [u8], values: Option<*const [u8]>) -> Self {
        Self(Memory::raw(keys.cast_mut(), values.map(|values| values.cast_mut())), PhantomData)
    }
}

impl<'a> BufferMut<'a> {
    /// Bytes that hold a cache of any element type, as for [`Buffer::from_bytes`].
    pub fn from_bytes(keys: &'a mut [u8], values: Option<&'a mut [u8]>) -> Self {
        // SAFETY: the slices are initialised, and stay exclusively borrowed for as long as the buffer.
        unsafe { Self::from_raw(keys, values.map(std::ptr::from_mut)) }
    }

    /// Memory that no slice can describe, such as one of several layers that interleave in an allocation.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::from_raw`]. The elements must also be writable, and nothing else may read those in
    /// the requested blocks.
    pub unsafe fn from_raw(keys: *mut [u8], values: Option<*mut [u8]>) -> Self {
        Self(Memory::raw(keys, values), PhantomData)
    }
}

/// Conversions from one slice-like borrow, and from a pair of them.
macro_rules! from_slices {
    ($([$($generics:tt)*] $owner:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $owner> for Buffer<'a> {
            fn from(cache: &'a $owner) -> Self {
                Self(Memory::typed((&raw const cache[..]).cast_mut(), None), PhantomData)
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $owner> for BufferMut<'a> {
            fn from(cache: &'a mut $owner) -> Self {
                Self(Memory::typed(&raw mut cache[..], None), PhantomData)
            }
        }
    )*};
}
from_slices!([] [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

macro_rules! from_pairs {
    ($($owner:ty),*) => {$(
        impl<'a, T: Element> From<(&'a $owner, &'a $owner)> for Buffer<'a> {
            fn from((keys, values): (&'a $owner, &'a $owner)) -> Self {
                let [keys, values] = [keys, values].map(|half| (&raw const half[..]).cast_mut());
                Self(Memory::typed(keys, Some(values)), PhantomData)
            }
        }

        impl<'a, T: Element> From<(&'a mut $owner, &'a mut $owner)> for BufferMut<'a> {
            fn from((keys, values): (&'a mut $owner, &'a mut $owner)) -> Self {
                Self(Memory::typed(&raw mut keys[..], Some(&raw mut values[..])), PhantomData)
            }
        }
    )*};
}
from_pairs!([T], Vec<T>);
