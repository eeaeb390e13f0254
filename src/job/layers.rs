//! The layers of one request, checked against each other.

use super::buffer::Memory;
use super::layer::{Footprint, Layer};
use crate::format::Region;
use crate::plan::Plan;
use crate::request::Request;
use crate::{Error, Result};

/// Each layer is compared with all before it. Up to about a thousand, that is as fast as a search tree.
const MOST_LAYERS: usize = 4096;

/// No memory that one of them writes is in another of their buffers.
#[derive(Debug)]
pub(super) struct Layers<'a> {
    pub all: Vec<Layer<'a>>,
    request: Request<'a>,
    /// Repeats count too, so that an error names layers as the caller does.
    added: usize,
    /// Each with its layer's position in `all`.
    written: Vec<(Region, usize)>,
    read: Vec<(Region, usize)>,
}

impl<'a> Layers<'a> {
    pub fn new(request: Request<'a>) -> Self {
        Self { all: Vec::new(), request, added: 0, written: Vec::new(), read: Vec::new() }
    }

    /// Gives the layer, unless it repeats an earlier one. `provide` may still refuse a new one.
    pub fn add(
        &mut self,
        plan: &'a Plan,
        source: Option<Memory>,
        destination: Memory,
        provide: impl FnOnce(&Layer) -> Result<()>,
    ) -> Result<Option<&Layer<'a>>> {
        if self.added == MOST_LAYERS {
            return Err(Error::TooManyLayers { limit: MOST_LAYERS });
        }
        let layer = Layer::new(plan, source, destination, &self.request, self.added, self.all.last())?;
        let Footprint { written, read } = layer.footprint()?;
        for (regions, occupied) in [(&written, &self.written), (&written, &self.read), (&read, &self.written)]
        {
            for region in regions.iter().flatten() {
                let Some(other) = owner(occupied, region)?.map(|at| &self.all[at]) else { continue };
                if !layer.repeats(other) {
                    return Err(Error::OverlappingBuffers { layer: layer.index, other: other.index });
                }
                self.added += 1;
                return Ok(None);
            }
        }
        provide(&layer)?;
        self.written.extend(written.into_iter().flatten().map(|region| (region, self.all.len())));
        self.read.extend(read.into_iter().flatten().map(|region| (region, self.all.len())));
        self.all.push(layer);
        self.added += 1;
        Ok(self.all.last())
    }
}

/// A layer that shares an address with `region`.
fn owner(occupied: &[(Region, usize)], region: &Region) -> Result<Option<usize>> {
    for (other, layer) in occupied {
        if other.overlaps(region)? {
            return Ok(Some(*layer));
        }
    }
    Ok(None)
}
