//! One layer of a call.

use kvpack::Format;
use pyo3::prelude::*;

use crate::cache::Layer;
use crate::plans::{Options, Recipe};

/// One layer's work. The destination was opened for writing; in place, it has the source's memory.
pub struct Step<'a> {
    pub source: &'a Layer,
    pub destination: &'a Layer,
    /// The destination's format, in any layout that [`Layer::format_in`] gave.
    pub format: Format,
    pub recipe: Recipe,
}

impl Step<'_> {
    pub fn formats(&self) -> [&Format; 2] {
        [&self.source.format, &self.format]
    }

    pub fn is_in_place(&self) -> bool {
        self.source.starts() == self.destination.starts()
    }

    /// Whether every token keeps its bytes, and their order.
    pub fn only_moves(&self) -> bool {
        self.source.format == self.format
            && matches!(self.recipe, Recipe::Convert(Options { casts: None, rotary: None, .. }))
    }

    pub fn devices(&self) -> [Option<&str>; 2] {
        [self.source.device(), self.destination.device()]
    }

    pub fn is_on_the_cpu(&self) -> bool {
        self.devices() == [None; 2]
    }

    /// The torch tensors whose memory changes. In place, the source may be an alias with a counter of its own.
    pub fn written(&self) -> impl Iterator<Item = &Py<PyAny>> {
        let is_alias = self.is_in_place() && !std::ptr::eq(self.source, self.destination);
        [self.destination].into_iter().chain(is_alias.then_some(self.source)).flat_map(Layer::torch_tensors)
    }
}
