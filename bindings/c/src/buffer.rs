//! The memory of a cache.

use std::ffi::c_void;

use kvpack::{Buffer, BufferMut};

use crate::status::{KVPACK_ERROR_BUFFER, Result};

/// The memory of one layer's cache, which is written. It needs only the alignment of its elements.
#[repr(C)]
pub struct kvpack_buffer {
    /// The cache; its keys, if the format has two buffers.
    pub data: *mut c_void,
    /// The length of `data`.
    pub bytes: usize,
    /// The values, if the format has two buffers; otherwise NULL.
    pub values: *mut c_void,
    /// The length of `values`.
    pub values_bytes: usize,
}

/// The memory of one layer's cache, which is only read. The fields are those of kvpack_buffer.
#[repr(C)]
pub struct kvpack_const_buffer {
    pub data: *const c_void,
    pub bytes: usize,
    pub values: *const c_void,
    pub values_bytes: usize,
}

impl kvpack_buffer {
    /// # Safety
    ///
    /// The memory must stay valid, and be left to kvpack, for `'a`.
    pub(crate) unsafe fn borrow<'a>(&self, name: &str) -> Result<BufferMut<'a>> {
        let (keys, values) = halves(name, (self.data, self.bytes), (self.values, self.values_bytes))?;
        // SAFETY: the caller keeps the memory valid for `'a`, and its length is C's.
        Ok(unsafe { BufferMut::from_raw(keys.cast_mut(), values.map(|values| values.cast_mut())) })
    }
}

impl kvpack_const_buffer {
    /// # Safety
    ///
    /// The memory must stay valid and unchanged for `'a`.
    pub(crate) unsafe fn borrow<'a>(&self, name: &str) -> Result<Buffer<'a>> {
        let (keys, values) = halves(name, (self.data, self.bytes), (self.values, self.values_bytes))?;
        // SAFETY: the caller keeps the memory valid for `'a`, and its length is C's.
        Ok(unsafe { Buffer::from_raw(keys, values) })
    }
}

type Extent = (*const c_void, usize);

fn halves(name: &str, data: Extent, values: Extent) -> Result<(*const [u8], Option<*const [u8]>)> {
    let slice = |field, (start, bytes): Extent| {
        let fault = if start.is_null() {
            "is NULL".to_owned()
        } else if bytes > isize::MAX as usize || start.addr().checked_add(bytes).is_none() {
            format!("at {start:p} cannot be {bytes} bytes long")
        } else {
            return Ok(std::ptr::slice_from_raw_parts(start.cast(), bytes));
        };
        Err(KVPACK_ERROR_BUFFER.because(format!("{name}.{field} {fault}")))
    };
    let has_values = values != (std::ptr::null(), 0);
    Ok((slice("data", data)?, has_values.then(|| slice("values", values)).transpose()?))
}
