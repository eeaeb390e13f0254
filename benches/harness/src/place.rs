//! Cutting a layer's memory into the buffers of a cache.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use kvpack::{Buffer, BufferMut, Element, Format};

use crate::Form;
use crate::memory::PAGE;

/// PyTorch aligns a tensor to a cache line, so vLLM's caches need not start on a page.
pub(crate) const LINE: usize = 64;

/// Where a cache's buffers lie in a layer's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub start: usize,
    /// The start of the values, if they have a buffer of their own.
    second: Option<usize>,
    pub len: usize,
    element_size: usize,
}

impl Place {
    pub fn new(format: &Format, form: Form) -> Self {
        let element_size = format.dtype().size();
        let (start, len) = (LINE, format.elements() * element_size);
        let second = (form == Form::Unpaged).then(|| (start + len).next_multiple_of(PAGE) + start);
        Self { start, second, len, element_size }
    }

    pub fn end(&self) -> usize {
        self.second.unwrap_or(self.start) + self.len
    }

    pub fn buffer(self, layer: &[u8]) -> Buffer<'_> {
        match self.element_size {
            1 => self.typed::<u8>(layer),
            2 => self.typed::<u16>(layer),
            _ => self.typed::<u32>(layer),
        }
    }

    pub fn buffer_mut(self, layer: &mut [u8]) -> BufferMut<'_> {
        match self.element_size {
            1 => self.typed_mut::<u8>(layer),
            2 => self.typed_mut::<u16>(layer),
            _ => self.typed_mut::<u32>(layer),
        }
    }

    fn typed<T: Element + Pod>(self, layer: &[u8]) -> Buffer<'_> {
        let at = |start: usize| cast_slice::<_, T>(&layer[start..][..self.len]);
        self.second.map_or(at(self.start).into(), |second| (at(self.start), at(second)).into())
    }

    fn typed_mut<T: Element + Pod>(self, layer: &mut [u8]) -> BufferMut<'_> {
        let (first, rest) = layer.split_at_mut(self.second.unwrap_or(layer.len()));
        let first = cast_slice_mut::<_, T>(&mut first[self.start..][..self.len]);
        match self.second {
            Some(_) => (first, cast_slice_mut::<_, T>(&mut rest[..self.len])).into(),
            None => first.into(),
        }
    }
}
