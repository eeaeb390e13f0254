//! The layers of one request, each checked by itself and against the others.

use std::ops::Range;

use super::buffer::Memory;
use crate::format::{Format, Half, Region};
use crate::plan::{Plan, Unit};
use crate::request::{Moves, Request};
use crate::{Error, Result};

/// A plan, its memory and a request, all known to suit each other.
#[derive(Debug)]
pub(super) struct Layer<'a> {
    pub plan: &'a Plan,
    pub moves: Moves<'a>,
    pub source: Memory,
    pub destination: Memory,
    /// `None` out of place.
    pub unit: Option<&'a Unit>,
    /// Among those that were added to the job, repeats included.
    pub index: usize,
    /// The parts and the written bytes of the job's layers before this one.
    pub parts_before: usize,
    pub bytes_before: usize,
}

impl<'a> Layer<'a> {
    /// Checks a layer by itself, but for overlap. No source means in place.
    pub fn new(
        plan: &'a Plan,
        source: Option<Memory>,
        destination: Memory,
        request: &Request<'a>,
        index: usize,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let unit = source
            .is_none()
            .then_some(plan.in_place.as_ref())
            .transpose()
            .map_err(|&rule| Error::NotInPlace { rule })?;
        let [read, written] = if unit.is_some() { ["cache"; 2] } else { ["source", "destination"] };
        let source = source.unwrap_or(destination);
        source.check_type(plan.source().dtype(), read)?;
        source.check_bounds(plan.source(), read)?;
        // A cast in place changes what a slice holds, but not its type.
        if unit.is_none() {
            destination.check_type(plan.destination().dtype(), written)?;
        }
        destination.check_bounds(plan.destination(), written)?;
        let moves = match previous {
            Some(last) if std::ptr::eq(last.plan, plan) && last.unit.is_some() == unit.is_some() => {
                last.moves.clone()
            }
            _ => plan.moves(request, unit)?,
        };
        let (parts_before, bytes_before) =
            previous.map_or((0, 0), |last| (last.parts_end(), last.bytes_end()));
        Ok(Self { plan, moves, source, destination, unit, index, parts_before, bytes_before })
    }

    /// The parts of this layer and those before it. Each writes memory of its own, so no sum overflows.
    pub fn parts_end(&self) -> usize {
        self.parts_before + self.parts()
    }

    pub fn bytes_end(&self) -> usize {
        self.bytes_before.saturating_add(self.bytes())
    }

    /// Whether it is the very same work as `other`.
    fn repeats(&self, other: &Self) -> bool {
        let starts =
            |layer: &Self| [layer.source, layer.destination].map(|memory| memory.bytes.map(<*mut _>::addr));
        starts(self) == starts(other) && self.plan.writes_as(other.plan)
    }

    /// The memory that it uses, once that is known not to overlap itself.
    pub fn footprint(&self) -> Result<Footprint> {
        let placed = |side: usize, format: &Format, memory: &Memory| {
            let (regions, size) = (&self.plan.regions[side], format.dtype().size());
            Half::BOTH.map(|half| Some(regions[half]?.in_memory(memory.bytes[half].addr(), size)))
        };
        let written = placed(1, self.plan.destination(), &self.destination);
        let read = if self.unit.is_some() { [None; 2] } else { placed(0, self.plan.source(), &self.source) };
        let [keys, values] = written;
        for pair in [(keys, values), (keys, read[0]), (keys, read[1]), (values, read[0]), (values, read[1])] {
            if let (Some(written), Some(other)) = pair
                && written.overlaps(&other)?
            {
                return Err(Error::OverlappingBuffers { layer: self.index, other: self.index });
            }
        }
        Ok(Footprint { written, read })
    }
}

/// The bytes that a layer writes, and those that it only reads.
pub(super) struct Footprint {
    written: [Option<Region>; 2],
    read: [Option<Region>; 2],
}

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

/// Makes every check of a [`Job`](crate::Job) on bare addresses, which may be a GPU's. It cannot be run.
///
/// ```
/// # use kvpack::{offload::DryRun, *};
/// let plan = Plan::pack(Format::fused(DType::F16, Shape::unpaged(64, 2, 64), Order::HeadMajor)?, Layout::Vec)?;
/// let (low, high) = ([0x1_0000..0x1_8000], [0x1_8000..0x2_0000]);
/// let mut dry_run = DryRun::new(&[0]);
/// assert!(dry_run.add(&plan, Some(&low), &high)?.is_some());
/// assert!(matches!(dry_run.add(&plan, Some(&high), &low), Err(Error::OverlappingBuffers { .. })));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct DryRun<'a>(Layers<'a>);

impl<'a> DryRun<'a> {
    /// One with no layers yet.
    pub fn new(request: impl Into<Request<'a>>) -> Self {
        Self(Layers::new(request.into()))
    }

    /// Checks one more layer, and gives its moves, or `None` if it repeats an earlier layer.
    ///
    /// Each side is the addresses of the bytes of its one or two buffers. No source means in place.
    ///
    /// # Errors
    ///
    /// As for [`Job::add`](crate::Job::add).
    pub fn add(
        &mut self,
        plan: &'a Plan,
        source: Option<&[Range<usize>]>,
        destination: &[Range<usize>],
    ) -> Result<Option<&Moves<'a>>> {
        let layer = self.0.add(plan, source.map(Memory::at), Memory::at(destination), |_| Ok(()))?;
        Ok(layer.map(|layer| &layer.moves))
    }
}
