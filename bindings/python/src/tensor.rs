//! A checked view of a tensor.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDeviceType};
use pyo3::prelude::*;

use crate::dtype;
use crate::error::{Refusal, Result, refuse};
use crate::export::{Access, Export, Writable, export};

const MAX_AXES: usize = 5;
const HOST_MEMORY: [DLDeviceType; 3] = [DLDeviceType::CPU, DLDeviceType::CUDAHOST, DLDeviceType::ROCMHOST];

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    /// In elements; 0 where there is nothing to step to.
    pub stride: isize,
}

impl Axis {
    pub const SINGLE: Self = Self { len: 1, stride: 0 };
}

/// Its elements stay readable, and writable if that was asked for, until it is dropped.
pub struct Tensor {
    export: Export,
    start: *mut u8,
    element: DLDataType,
    axes: [Axis; MAX_AXES],
    rank: usize,
    /// The bytes from the first element to the end of the highest.
    span: usize,
}

impl Tensor {
    /// One in CPU memory.
    pub fn new(object: &Bound<'_, PyAny>, access: Access) -> Result<Self> {
        let tensor = Self::anywhere(object, access)?;
        match tensor.device() {
            Some(device) => refuse!(Value, "the tensor is on {device}: it must be in CPU memory"),
            None => Ok(tensor),
        }
    }

    /// One in CPU memory, or torch's on a [`device`](Self::device).
    pub fn anywhere(object: &Bound<'_, PyAny>, access: Access) -> Result<Self> {
        let export = export(object, access)?;
        let malformed = |error| Refusal::Value(format!("the tensor is malformed: {error}"));
        // SAFETY: the export is fresh, and nothing in this function calls Python.
        let view = unsafe { export.dlpack.view() }.map_err(malformed)?;
        let device = view.device().device_type;
        if export.device.is_none() && !HOST_MEMORY.contains(&device) {
            refuse!(
                Value,
                "the tensor is on {}: it must be in CPU memory, or be torch's",
                device_name(device)
            );
        }
        let element = export.element.unwrap_or(view.dtype());
        if element.lanes != 1 {
            return Err(dtype::unsupported(&dtype::describe(element)));
        }
        let rank = view.ndim();
        if rank > MAX_AXES {
            refuse!(Value, "the tensor has {rank} axes, more than {MAX_AXES}");
        }

        let mut axes = [Axis::SINGLE; MAX_AXES];
        let strides = view.strides_or_compact().map_err(malformed)?;
        for (axis, (&len, &stride)) in axes.iter_mut().zip(view.shape().iter().zip(&*strides)) {
            *axis = Axis { len: len as usize, stride: if len > 1 { stride as isize } else { 0 } };
        }
        let elements = if view.num_elements() == 0 { Some(0) } else { span(&axes) };
        let size = usize::from(element.bits).div_ceil(8);
        let bytes = elements.and_then(|elements| elements.checked_mul(size));
        let (Some(elements), Some(span)) = (elements, bytes.filter(|&bytes| bytes <= isize::MAX as usize))
        else {
            refuse!(Value, "the tensor's strides overflow");
        };
        let start = view.data_ptr().cast::<u8>().cast_mut().wrapping_add(view.byte_offset() as usize);
        if let Some(room) =
            export.torch.as_ref().map(|torch| torch.room(start, size)).filter(|&room| room < elements)
        {
            refuse!(Value, "the tensor spans {elements} elements, but its storage has {room}");
        }
        if elements > 0 && view.data_ptr().is_null() {
            refuse!(Value, "the tensor has no memory");
        }
        if access == Access::Write && elements > 0 && export.device.is_none() {
            check_writable(&export, start)?;
        }
        Ok(Self { export, start, element, axes, rank, span })
    }

    /// The object that it came from, if that is torch's.
    pub fn torch(&self) -> Option<&Py<PyAny>> {
        self.export.torch.as_ref().map(|torch| &torch.tensor)
    }

    /// The accelerator that holds it.
    pub fn device(&self) -> Option<&str> {
        self.export.device.as_deref()
    }

    pub fn element(&self) -> DLDataType {
        self.element
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes[..self.rank]
    }

    /// Views the last `inner` axes as dense rows of `channels`. Those axes must be contiguous, and hold whole rows.
    pub fn fold_into_rows(&mut self, inner: usize, channels: usize) -> Result<()> {
        let (outer, mut elements) = (self.rank - inner, 1);
        for axis in self.axes[outer..self.rank].iter().rev() {
            if axis.len > 1 && axis.stride != elements as isize && self.span > 0 {
                refuse!(
                    Value,
                    "a packed cache needs dense tiles, but an axis has a stride of {}, not {elements}",
                    axis.stride
                );
            }
            elements = axis.len.saturating_mul(elements);
        }
        self.axes[outer] =
            Axis { len: elements.checked_div(channels).unwrap_or(0), stride: channels as isize };
        self.axes[outer + 1] = Axis { len: channels, stride: 1 };
        self.rank = outer + 2;
        Ok(())
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// From the first element to the end of the highest, gaps included.
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.span)
    }
}

/// torch's name for it, where torch has one.
fn device_name(device: DLDeviceType) -> &'static str {
    match device {
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => "cuda",
        DLDeviceType::ROCM => "hip",
        DLDeviceType::METAL => "mps",
        DLDeviceType::ONEAPI => "xpu",
        DLDeviceType::OPENCL => "opencl",
        DLDeviceType::VULKAN => "vulkan",
        DLDeviceType::MAIA => "maia",
        _ => "an accelerator",
    }
}

fn span(axes: &[Axis]) -> Option<usize> {
    axes.iter().try_fold(1usize, |span, axis| {
        span.checked_add((axis.len - 1).checked_mul(axis.stride.max(0).unsigned_abs())?)
    })
}

fn check_writable(export: &Export, start: *mut u8) -> Result<()> {
    let flags = export.dlpack.flags();
    let fault = match export.writable {
        _ if flags.contains(DlpackFlags::READ_ONLY) => "is read-only",
        _ if flags.contains(DlpackFlags::IS_COPIED) => "was exported as a copy, so the result would be lost",
        Writable::Unknown => "may be read-only: its library exports DLPack without flags",
        Writable::UnlessProtected if is_write_protected(start) => "is in read-only memory",
        _ => return Ok(()),
    };
    refuse!(Value, "the tensor {fault}")
}

/// Has Linux add zero to a word of this page, which fails with an error code where a store would crash.
#[cfg(target_os = "linux")]
fn is_write_protected(address: *mut u8) -> bool {
    let word = address.map_addr(|address| address & !3);
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    // SAFETY: the kernel checks the address, and adding zero atomically changes no value.
    let status = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, word, add_zero) };
    status < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

#[cfg(not(target_os = "linux"))]
fn is_write_protected(_: *mut u8) -> bool {
    false
}
