//! The layers of one request, checked against each other.

use super::buffer::Memory;
use super::layer::{Footprint, Layer};
use super::occupied::Occupied;
use crate::error::reserve;
use crate::plan::Plan;
use crate::request::Request;
use crate::{Error, Result};

/// No memory that one of them writes is in another of their buffers.
#[derive(Debug)]
pub(super) struct Layers<'a> {
    pub all: Vec<Layer<'a>>,
    request: Request<'a>,
    /// Repeats count too, so that an error names layers as the caller does.
    added: usize,
    written: Occupied,
    read: Occupied,
}

impl<'a> Layers<'a> {
    pub fn new(request: Request<'a>) -> Self {
        Self { all: Vec::new(), request, added: 0, written: Occupied::default(), read: Occupied::default() }
    }

    /// Gives the layer, unless it repeats an earlier one. `provide` may still refuse a new one.
    pub fn add(
        &mut self,
        plan: &'a Plan,
        source: Option<Memory>,
        destination: Memory,
        provide: impl FnOnce(&Layer) -> Result<()>,
    ) -> Result<Option<&Layer<'a>>> {
        let layer = Layer::new(plan, source, destination, &self.request, self.added, self.all.last())?;
        let Footprint { written, read } = layer.footprint()?;
        for (regions, occupied) in [(&written, &self.written), (&written, &self.read), (&read, &self.written)]
        {
            for region in regions.iter().flatten() {
                let Some(other) = occupied.find(region)?.map(|at| &self.all[at]) else { continue };
                if !layer.repeats(other) {
                    return Err(Error::OverlappingBuffers { layer: layer.index, other: other.index });
                }
                self.added += 1;
                return Ok(None);
            }
        }
        provide(&layer)?;
        reserve(&mut self.all, 1, "a job's layers")?;
        self.written.reserve(written.iter().flatten().count())?;
        self.read.reserve(read.iter().flatten().count())?;
        written.into_iter().flatten().for_each(|region| self.written.insert(region, self.all.len()));
        read.into_iter().flatten().for_each(|region| self.read.insert(region, self.all.len()));
        self.all.push(layer);
        self.added += 1;
        Ok(self.all.last())
    }
}
