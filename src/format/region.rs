//! Sets of addresses described by strides, and whether two of them overlap.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub name: &'static str,
    pub count: usize,
    pub stride: usize,
}

/// Runs of `run` consecutive addresses, repeated along nested axes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    start: usize,
    /// From the first address to one past the last.
    span: usize,
    /// `(count, stride)`, innermost first; the first `depth` are in use.
    axes: [(usize, usize); 3],
    depth: usize,
}

/// How many comparisons an overlap test makes before it gives up: some tens of milliseconds. Views of one array
/// need no more for being long. Only strides with next to no common divisor come near it.
const COMPARISON_LIMIT: usize = 1 << 22;

impl Region {
    /// Checks that each axis steps over everything inside it, so that no address is in the region twice.
    pub(super) fn new(start: usize, run: usize, mut axes: [Axis; 3]) -> Result<Self> {
        const OVERFLOW: Error = Error::Overflow { what: "the span of the strides" };
        axes.sort_unstable_by_key(|axis| axis.stride);
        let mut region = Self { start, span: run, axes: [(0, 0); 3], depth: 0 };
        for Axis { name, count, stride } in axes.into_iter().filter(|axis| axis.count > 1) {
            if stride < region.span {
                return Err(Error::OverlappingStrides { axis: name, stride, span: region.span });
            }
            if region.depth > 0 || stride > region.span {
                region.axes[region.depth] = (count, stride);
                region.depth += 1;
            }
            let last = stride.checked_mul(count - 1);
            region.span = last.and_then(|last| last.checked_add(region.span)).ok_or(OVERFLOW)?;
        }
        start.checked_add(region.span).ok_or(OVERFLOW)?;
        Ok(region)
    }

    /// Rows along two axes, each given by its name, count and stride.
    pub(crate) fn of_rows(run: usize, axes: [(&'static str, usize, usize); 2]) -> Result<Self> {
        let axes = [axes[0], axes[1], ("", 1, 0)];
        Self::new(0, run, axes.map(|(name, count, stride)| Axis { name, count, stride }))
    }

    pub(crate) fn end(&self) -> usize {
        self.start + self.span
    }

    /// The bytes of this region of elements, in a buffer at `address` that is long enough for it.
    pub(crate) fn in_memory(self, address: usize, element_size: usize) -> Self {
        Self {
            start: address + self.start * element_size,
            span: self.span * element_size,
            axes: self.axes.map(|(count, stride)| (count, stride * element_size)),
            depth: self.depth,
        }
    }

    /// Whether the two share an address.
    #[inline]
    pub(crate) fn overlaps(&self, other: &Self) -> Result<bool> {
        if !self.spans_meet(other) {
            return Ok(false);
        }
        self.steps_meet(other, &mut { COMPARISON_LIMIT }).ok_or(Error::IntricateStrides {
            stride: self.outermost().1,
            other_stride: other.outermost().1,
            limit: COMPARISON_LIMIT,
        })
    }

    fn spans_meet(&self, other: &Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }

    fn outermost(&self) -> (usize, usize) {
        self.axes[..self.depth].last().copied().unwrap_or((1, 0))
    }

    /// One step of the outermost axis.
    fn step(&self, index: usize) -> Self {
        let (count, stride) = self.outermost();
        let (start, span) = (self.start + index * stride, self.span - (count - 1) * stride);
        Self { start, span, axes: self.axes, depth: self.depth.saturating_sub(1) }
    }

    /// Whether two regions whose spans meet share an address; `None` once the comparisons are used up.
    fn steps_meet(&self, other: &Self, comparisons: &mut usize) -> Option<bool> {
        let ((count, stride), (_, other_stride)) = (self.outermost(), other.outermost());
        if stride < other_stride {
            return other.steps_meet(self, comparisons);
        }
        if stride == 0 {
            return Some(true);
        }
        // Keys and values usually share each step, and then the first stands for all.
        let [own, others] = [self, other].map(|region| region.step(0));
        if stride == other_stride && own.end().max(others.end()) - own.start.min(others.start) <= stride {
            return if own.spans_meet(&others) { own.steps_meet(&others, comparisons) } else { Some(false) };
        }
        // The first step may begin before the other region. After it, the picture repeats with this period.
        let period = (other_stride / greatest_common_divisor(stride, other_stride)).max(1);
        let first = other.start.saturating_sub(self.start) / stride;
        let last = ((other.end() - 1 - self.start) / stride).min(count - 1).min(first + period);
        for step in (first..=last).map(|index| self.step(index)) {
            *comparisons = comparisons.checked_sub(1)?;
            if step.spans_meet(other) && step.steps_meet(other, comparisons)? {
                return Some(true);
            }
        }
        Some(false)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small regions, each with its addresses as a bit set.
    fn small_regions() -> Vec<(Region, u128)> {
        let mut regions = Vec::new();
        for (start, run) in (0..9).flat_map(|start| [1, 2, 3].map(|run| (start, run))) {
            for (inner, outer) in
                [2, 3, 4, 6].into_iter().flat_map(|inner| [8, 12, 13].map(|outer| (inner, outer)))
            {
                for (rows, pages) in [(1, 1), (2, 1), (2, 3), (3, 2), (1, 4), (1, 8)] {
                    let axes = [(rows, inner), (pages, outer), (1, 0)].map(|(count, stride)| Axis {
                        name: "",
                        count,
                        stride,
                    });
                    let Ok(region) = Region::new(start, run, axes) else { continue };
                    let starts = (0..rows)
                        .flat_map(|row| (0..pages).map(move |page| start + row * inner + page * outer));
                    regions.push((region, starts.fold(0, |bits, at| bits | ((1u128 << run) - 1) << at)));
                }
            }
        }
        regions
    }

    #[test]
    fn overlap_agrees_with_listing_every_address() {
        let regions = small_regions();
        for (a, a_bits) in &regions {
            for (b, b_bits) in &regions {
                assert_eq!(a.overlaps(b), Ok(a_bits & b_bits != 0), "{a:?} {b:?}");
            }
        }
    }
}
