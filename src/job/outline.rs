//! A checked job as plain numbers, for the Python package to run on an accelerator.
//!
//! This is no part of the crate's API, and may change in any release.

#![allow(missing_docs, reason = "it is hidden")]

use std::collections::HashSet;
use std::ops::Range;

use super::Job;
use super::layer::Layer;
use super::request::Checked;
use crate::format::{DType, Format, Fp8, Half, Rotary};

/// One layer of a job.
#[derive(Clone, Copy, Debug)]
pub struct Outline<'a>(&'a Layer<'a>);

/// Each layer that is out of place, and not a repeat.
pub fn layers<'a>(job: &'a Job<'a>) -> impl Iterator<Item = Outline<'a>> {
    job.layers.iter().filter(|layer| layer.unit.is_none()).map(Outline)
}

impl Outline<'_> {
    /// Among those that were added.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The source's, and the destination's.
    pub fn heads(&self) -> [Range<usize>; 2] {
        let heads = self.0.plan.heads;
        [heads.from, heads.to].map(|first| first..first + heads.count)
    }

    /// Those of the keys and the values of one of the source's heads.
    pub fn scales(&self, head: usize) -> [f32; 2] {
        Half::BOTH.map(|half| self.0.plan.route.change.scale(half, head))
    }

    pub fn rotary(&self) -> Option<(Rotary, usize)> {
        self.0.plan.route.change.rotary
    }

    /// Whether [`moves`](Self::moves) fills whole blocks, one after another.
    pub fn fills_blocks(&self) -> bool {
        matches!(self.0.request, Checked::Blocks(_))
    }

    /// Each slot that is written, once.
    pub fn moves(&self) -> Vec<Move> {
        let [from_size, size] =
            [self.0.plan.source(), self.0.plan.destination()].map(|it| it.shape().block_size);
        let mut moves = Vec::<Move>::new();
        match &self.0.request {
            Checked::Blocks(blocks) => {
                for position in (0..blocks.count()).map(|index| blocks.position(index)) {
                    let (mut token, end) = (position * size, (position + 1) * size);
                    while token < end {
                        let is_live = token < blocks.tokens;
                        let next = if is_live {
                            blocks.tokens.min((token + 1).next_multiple_of(from_size))
                        } else {
                            end
                        };
                        let from = is_live.then(|| blocks.from.slot(token)).flatten();
                        moves.push(Move {
                            to: blocks.to[position] * size + token % size,
                            from,
                            len: next.min(end) - token,
                        });
                        token = next;
                    }
                }
            }
            Checked::Slots(slots) => {
                let mut later = HashSet::new();
                let last_writes =
                    slots.iter().enumerate().rev().filter(|&(_, &slot)| slot >= 0 && later.insert(slot));
                moves.extend(last_writes.map(|(token, &slot)| Move {
                    to: slot as usize,
                    from: Some(token),
                    len: 1,
                }));
                moves.reverse();
            }
        }
        moves
    }
}

/// Fills `len` slots within one block, from as many within one of the source's, or with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub to: usize,
    pub from: Option<usize>,
    pub len: usize,
}

/// An index of tokens or channels, which adds `index / run * outer + index % run * inner` elements to an address.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub len: usize,
    pub run: usize,
    pub outer: usize,
    pub inner: usize,
}

/// Where a format's keys or values lie in their buffer, in elements. It is the layout's formula as strides.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: usize,
    pub block: usize,
    pub head: usize,
    pub tokens: Axis,
    pub channels: Axis,
}

/// The keys' and, unless the cache is latent, the values'.
pub fn places(format: &Format) -> impl Iterator<Item = Place> {
    let shape = format.shape();
    shape.halves().iter().map(move |&half| {
        let (strides, tokens, channels) = (format.strides(half), shape.block_size, shape.channels(half));
        let (width, group) = format.layout().panels(half, format.dtype());
        let panels = |columns: usize, rows: usize| {
            let width = width.unwrap_or(columns);
            (
                Axis { len: columns, run: width, outer: width * rows, inner: group },
                Axis { len: rows, run: group, outer: width * group, inner: 1 },
            )
        };
        let (tokens, channels) = match half {
            _ if !format.is_packed() => (
                Axis { len: tokens, run: 1, outer: strides.token, inner: 0 },
                Axis { len: channels, run: channels, outer: 0, inner: 1 },
            ),
            Half::Keys => panels(tokens, channels),
            Half::Values => {
                let (channels, tokens) = panels(channels, tokens);
                (tokens, channels)
            }
        };
        Place { offset: strides.offset, block: strides.block, head: strides.head, tokens, channels }
    })
}

/// Each key and its value as one run of channels, if the format holds them so.
pub fn whole_rows(format: &Format) -> Option<Place> {
    let (keys, len) = (places(format).next()?, format.shape().row());
    (format.is_fused() && !format.is_packed())
        .then_some(Place { channels: Axis { len, run: len, ..keys.channels }, ..keys })
}

pub fn fp8(dtype: DType) -> Option<Fp8> {
    dtype.fp8()
}
