//! One layer's share of a job, checked and ready to run.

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
    pub fn repeats(&self, other: &Self) -> bool {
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
    pub written: [Option<Region>; 2],
    pub read: [Option<Region>; 2],
}
