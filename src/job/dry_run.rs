//! A job's checks, for memory that the CPU may not be able to reach.

use std::ops::Range;

use super::buffer::Memory;
use super::layers::Layers;
use crate::Result;
use crate::plan::Plan;
use crate::request::{Moves, Request};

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
