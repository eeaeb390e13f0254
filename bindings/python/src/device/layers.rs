//! Layers that differ only in their addresses and scales, and the moves that they share.

use kvpack::Cast;
use kvpack::offload::{Move, Moves};
use pyo3::prelude::*;

use super::side::Side;
use crate::cast::{self, Casts};
use crate::error::Result;
use crate::plans::{Options, Recipe};
use crate::step::Step;

pub struct Layers {
    /// The source and the destination.
    pub sides: [Side; 2],
    pub heads: usize,
    /// Its name, and how many channels rotate.
    pub rotary: Option<(&'static str, usize)>,
    pub moves: Vec<Move>,
    pub may_overwrite_its_source: bool,
    /// Where each tensor in CPU memory starts and ends.
    pub host_spans: Vec<(usize, usize)>,
    pub all: Vec<Layer>,
}

pub struct Layer {
    pub index: usize,
    /// For each side, those of the keys' tensor and the values'.
    pub addresses: [[usize; 2]; 2],
    /// Likewise, on a device.
    pub tensors: [Vec<Py<PyAny>>; 2],
    pub casts: Casts,
}

impl Layers {
    /// None yet, but they are to be like this step.
    pub fn new(step: &Step, moves: &Moves) -> Result<Self> {
        let (options, source) = (options(step), &step.source.format);
        let (heads, first) = options.heads(source);
        Ok(Self {
            sides: [Side::new(step.source, heads.start), Side::new(step.destination, first)],
            heads: heads.len(),
            rotary: options
                .rotary
                .map(|(rotary, channels)| (rotary.name(), channels.unwrap_or(source.shape().key_dim))),
            moves: moves.to_vec()?,
            may_overwrite_its_source: moves.may_overwrite_its_source(),
            host_spans: Vec::new(),
            all: Vec::new(),
        })
    }

    /// How many are written in each layer.
    pub fn slots(&self) -> usize {
        self.moves.iter().map(|run| run.len).sum()
    }

    pub fn push(&mut self, py: Python<'_>, index: usize, step: &Step) {
        let sides = [step.source, step.destination];
        let on_the_host =
            sides.iter().filter(|side| side.device().is_none()).flat_map(|side| side.addresses());
        self.host_spans.extend(on_the_host.map(|span| (span.start, span.end)));
        self.all.push(Layer {
            index,
            addresses: sides.map(|side| side.tensors().map(|tensor| tensor.start().addr())),
            tensors: sides.map(|side| {
                let on_a_device = side.tensors().into_iter().filter(|tensor| tensor.device().is_some());
                on_a_device.filter_map(|tensor| Some(tensor.torch()?.clone_ref(py))).collect()
            }),
            casts: options(step).casts.unwrap_or_else(|| vec![Cast::Round].into()),
        });
    }
}

impl Layer {
    /// What the elements of one of the source's heads are multiplied by.
    pub fn factor(&self, half: usize, head: usize) -> f32 {
        let cast = self.casts.get(head).unwrap_or(&self.casts[0]);
        let scale = cast::scales(cast)[half];
        if matches!(cast, Cast::Quantize { .. }) { scale.recip() } else { scale }
    }

    pub fn scales(&self) -> impl ExactSizeIterator<Item = [f32; 2]> {
        self.casts.iter().map(cast::scales)
    }
}

fn options(step: &Step) -> Options {
    if let Recipe::Convert(options) = &step.recipe { options.clone() } else { Options::default() }
}
