//! Cutting a batch into parts, and running them.
//!
//! A request's queries for one KV head are taken in *bands*, and its tokens in *segments*. A part is one band over one
//! segment, and whichever thread ends a band's last part merges them. The cuts follow from the request alone, so its
//! bits do not depend on the batch or the threads.

use std::cell::UnsafeCell;
use std::f32::consts::LOG2_E;
use std::mem::{MaybeUninit, take};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::batch::Sequence;
use super::{Attention, Batch, reference};
use crate::arch::{
    BAND, Grid, LINE, Merge, Part, Quantizer, Row, Rows, Segment, State, Traffic, tile_tokens,
};
use crate::format::DType;
use crate::select::Backend;
use crate::{Error, Result};

/// Long enough that merging costs little, and short enough that one request keeps many threads busy.
const SEGMENT_TOKENS: usize = 512;
/// Many queries take longer segments, which keeps their states far smaller than the tokens that they read.
const SEGMENT_TOKENS_FOR_A_QUERY: usize = 16;
/// Starting and ending a part takes about as long as reading this many tokens.
const PART_TOKENS: usize = 16;
/// A batch that needs more reads gigabytes, beside which allocating costs nothing.
const KEPT_STATE_BYTES: usize = 64 << 20;

/// The memory of finished work, kept for the next. No thread waits long for it, since a forked child could for ever.
fn kept() -> Option<MutexGuard<'static, Vec<Memory>>> {
    static KEPT: Mutex<Vec<Memory>> = Mutex::new(Vec::new());
    (0..1000).find_map(|_| KEPT.try_lock().ok())
}

/// The starts of checked buffers.
#[derive(Clone, Copy, Debug)]
pub struct Tensors {
    pub query: *mut u8,
    pub cache: [*mut u8; 2],
    pub output: *mut u8,
}

/// One step's attention. Its *positions* count the bytes that it reads, and each part starts at one.
#[derive(Debug)]
pub struct Work<'a> {
    attention: &'a Attention,
    tensors: Tensors,
    memory: Memory,
    positions: usize,
}

// SAFETY: the tensors stand for borrows that the job carries. Each state is written by one part, and is read only after
// its band's counter has shown that.
unsafe impl Send for Work<'_> {}
// SAFETY: as above.
unsafe impl Sync for Work<'_> {}

#[derive(Debug, Default)]
struct Memory {
    requests: Vec<Cuts>,
    /// A copy of the entries that are used, so that what was checked cannot change.
    blocks: Vec<usize>,
    /// For each band of each head, how many of its parts have ended.
    ended: Vec<AtomicUsize>,
    states: Vec<Line>,
}

#[derive(Debug)]
#[repr(C, align(64))]
struct Line(UnsafeCell<MaybeUninit<[u8; LINE]>>);

/// How one request is cut. Its parts are in the order of segment, head and band.
#[derive(Debug)]
struct Cuts {
    sequence: Sequence,
    /// Where its blocks are listed, and the token that the first begins with.
    blocks: Range<usize>,
    base: usize,
    /// Where the first segment starts, and how long each is.
    origin: usize,
    segment_tokens: usize,
    segments: usize,
    /// The queries that share a KV head.
    queries: usize,
    part_positions: usize,
    before: Counts,
}

/// What some requests take.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    positions: usize,
    bands: usize,
    states: usize,
}

/// A part, by name.
#[derive(Clone, Copy)]
struct Place<'a> {
    cuts: &'a Cuts,
    segment: usize,
    head: usize,
    band: usize,
}

impl<'a> Work<'a> {
    /// Checks the batch, whose [`tokens`](Batch::tokens) must have passed.
    pub fn new(attention: &'a Attention, batch: &Batch, tensors: Tensors) -> Result<Self> {
        let kept = kept().and_then(|mut kept| kept.pop());
        let mut work = Self { attention, tensors, memory: kept.unwrap_or_default(), positions: 0 };
        let (Memory { requests, blocks, ended, states }, shape) =
            (&mut work.memory, attention.format.shape());
        let mut counts = Counts::default();
        for sequence in batch.sequences(shape.block_size) {
            let cuts = Cuts::new(attention, sequence?, blocks.len(), counts);
            reserve(blocks, cuts.blocks.len())?;
            for entry in (cuts.base / shape.block_size..).take(cuts.blocks.len()) {
                blocks.push(batch.block(cuts.sequence.index, entry, shape.blocks)?);
            }
            counts =
                cuts.counts_after(shape.heads).ok_or(Error::Overflow { what: "the size of the batch" })?;
            reserve(requests, 1)?;
            requests.push(cuts);
        }
        reserve(ended, counts.bands)?;
        ended.resize_with(counts.bands, AtomicUsize::default);
        reserve(states, counts.states.saturating_mul(State::bytes(shape.value_dim) / LINE))?;
        work.positions = counts.positions;
        Ok(work)
    }

    pub fn positions(&self) -> usize {
        self.positions
    }

    pub fn parts(&self) -> usize {
        self.memory.requests.iter().map(|cuts| cuts.parts(self.attention.format.shape().heads)).sum()
    }

    /// Runs the parts that start in these ranges of positions. Each is prefetched while the one before ends.
    ///
    /// # Safety
    ///
    /// The tensors must still be borrowed and must hold the batch, and the output must overlap nothing. No other call
    /// may be given any of these positions.
    pub unsafe fn run(&self, ranges: impl IntoIterator<Item = Range<usize>>) {
        let mut places = ranges.into_iter().flat_map(|positions| self.places(positions)).peekable();
        // SAFETY: the attention's backend can run here.
        let _setup = self.attention.kernels.setup.map(|setup| unsafe { setup.begin() });
        let traffic = &mut Traffic::new();
        while let Some(place) = places.next() {
            let bands = place.cuts.bands();
            let ended = &self.memory.ended[place.cuts.before.bands + place.head * bands + place.band];
            // SAFETY: this call alone has the part. The counter lets one thread past, after every part of the band.
            unsafe {
                if self.attention.backend != Backend::Scalar {
                    self.attend(place, places.peek().copied(), traffic);
                }
                if place.cuts.segments == 1 || ended.fetch_add(1, Ordering::AcqRel) + 1 == place.cuts.segments
                {
                    self.finish(place, traffic);
                }
            }
        }
    }

    fn places(&self, positions: Range<usize>) -> impl Iterator<Item = Place<'_>> {
        let (requests, heads) = (&self.memory.requests, self.attention.format.shape().heads);
        let first =
            requests.partition_point(|cuts| cuts.before.positions <= positions.start).saturating_sub(1);
        requests[first..].iter().take_while(move |cuts| cuts.before.positions < positions.end).flat_map(
            move |cuts| {
                let [start, end] = [positions.start, positions.end].map(|position| {
                    position
                        .saturating_sub(cuts.before.positions)
                        .div_ceil(cuts.part_positions)
                        .min(cuts.parts(heads))
                });
                let bands = cuts.bands();
                (start..end).map(move |part| Place {
                    cuts,
                    segment: part / bands / heads,
                    head: part / bands % heads,
                    band: part % bands,
                })
            },
        )
    }

    /// The tokens that a part reads, counted from the request's first listed block.
    fn segment(&self, place: Place) -> Segment<'_> {
        let (cuts, queries) = (place.cuts, place.queries());
        let [first, last] = [queries.start, queries.end - 1].map(|query| self.visible(cuts, query));
        let start = cuts.origin - cuts.base + place.segment * cuts.segment_tokens;
        Segment {
            format: &self.attention.format,
            buffers: self.tensors.cache,
            head: place.head,
            blocks: &self.memory.blocks[cuts.blocks.clone()],
            tokens: first.start.max(start)..last.end.min(start.saturating_add(cuts.segment_tokens)),
        }
    }

    /// The tokens that a query sees, counted likewise.
    fn visible(&self, Cuts { sequence, base, .. }: &Cuts, query: usize) -> Range<usize> {
        let position = sequence.length - sequence.queries.len() + query / self.attention.group();
        let visible = self.attention.visible(position);
        visible.start - base..visible.end - base
    }

    /// A query's head, and its rows in the query and the output.
    fn rows(&self, place: Place, query: usize) -> (usize, [*mut u8; 2]) {
        let group = self.attention.group();
        let (token, head) =
            (place.cuts.sequence.queries.start + query / group, place.head * group + query % group);
        let starts = [self.tensors.query, self.tensors.output];
        let rows = [0, 1].map(|side| {
            let rows = self.attention.rows[side];
            starts[side].wrapping_add((token * rows.token + head * rows.head) * rows.dtype.size())
        });
        (head, rows)
    }

    /// A query's states, one for each segment.
    fn states(&self, Place { cuts, head, .. }: Place, query: usize) -> Grid {
        let shape = self.attention.format.shape();
        let (bytes, first) =
            (State::bytes(shape.value_dim), cuts.before.states + head * cuts.queries + query);
        let start = self.memory.states.as_ptr().cast_mut().cast::<u8>().wrapping_add(first * bytes);
        Grid { start, stride: shape.heads * cuts.queries * bytes }
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run), with the backend set up.
    unsafe fn attend(&self, place: Place, next: Option<Place>, traffic: &mut Traffic) {
        let (attention, queries, segment) = (self.attention, place.queries(), self.segment(place));
        let (rows, value_dim) = (attention.rows[0], attention.format.shape().value_dim);
        let taken = if attention.matrices[0].takes_bf16 { DType::Bf16 } else { DType::F32 };
        let mut band = [const { MaybeUninit::<Row>::uninit() }; BAND];
        let mut visible = [const { 0..0 }; BAND];
        // SAFETY: the queries were checked against their buffer, and each fits a row. The blocks
        // were checked against the cache, and memory was reserved for the states, which no other part has.
        unsafe {
            for ((query, row), visible) in queries.clone().zip(&mut band).zip(&mut visible) {
                let row = row.as_mut_ptr().cast::<f32>();
                self.convert(
                    [self.rows(place, query).1[0], row.cast()],
                    [rows.dtype, taken],
                    rows.channels,
                    traffic,
                );
                *visible = self.visible(place.cuts, query);
            }
            (attention.kernels.attention.attend)(&Part {
                matrices: &attention.matrices,
                segment: segment.clone(),
                queries: band.as_ptr().cast(),
                visible: &visible[..queries.len()],
                scale: attention.scale * attention.scales(place.head)[0] * LOG2_E,
                soft_cap: attention.soft_cap.map(|cap| cap * LOG2_E),
                states: Grid {
                    start: self.states(place, queries.start).at(place.segment, 0),
                    stride: State::bytes(value_dim),
                },
                then: next.map_or(Segment { tokens: 0..0, ..segment }, |next| self.segment(next)),
            });
        }
    }

    /// Writes a band's output.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run). Every part of the band must have ended, and no other call may have the band.
    unsafe fn finish(&self, place: Place, traffic: &mut Traffic) {
        let (attention, rows) = (self.attention, self.attention.rows[1]);
        for query in place.queries() {
            let ((head, [from, to]), states) = (self.rows(place, query), self.states(place, query));
            let sink = attention.sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY);
            // SAFETY: the rows were checked against their buffers, and the blocks against the cache. The kernels have
            // written each of the query's states, and leave the result in the first.
            unsafe {
                if attention.backend == Backend::Scalar {
                    let segment = Segment { tokens: self.visible(place.cuts, query), ..self.segment(place) };
                    reference::attend(attention, &segment, from, sink, to);
                    continue;
                }
                (attention.kernels.attention.merge)(&Merge {
                    states,
                    segments: place.cuts.segments,
                    value_dim: rows.channels,
                    sink: sink * LOG2_E,
                    scale: attention.scales(place.head)[1],
                });
                self.convert([states.start, to], [DType::F32, rows.dtype], rows.channels, traffic);
            }
        }
    }

    /// # Safety
    ///
    /// That many aligned elements must be readable at `from` and writable at `to`, and the two must not overlap.
    unsafe fn convert(
        &self,
        [from, to]: [*mut u8; 2],
        dtypes: [DType; 2],
        len: usize,
        traffic: &mut Traffic,
    ) {
        let bytes = len * dtypes[0].size();
        let rows = Rows {
            from: Grid { start: from, stride: 0 },
            to: Grid { start: to, stride: 0 },
            count: 1,
            bytes,
        };
        // SAFETY: the caller vouches for the row, and the attention's backend can run here.
        unsafe {
            if dtypes[0] == dtypes[1] {
                to.copy_from_nonoverlapping(from, bytes);
            } else {
                (self.attention.kernels.cast)(dtypes[0], dtypes[1])(&rows, &Quantizer::default(), traffic);
            }
        }
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        let Memory { requests, blocks, ended, states } = &mut self.memory;
        if states.capacity() * LINE > KEPT_STATE_BYTES {
            return;
        }
        requests.clear();
        blocks.clear();
        ended.clear();
        if let Some(mut kept) = kept() {
            kept.push(take(&mut self.memory));
        }
    }
}

impl Cuts {
    fn new(attention: &Attention, sequence: Sequence, first_block: usize, before: Counts) -> Self {
        let (shape, length) = (attention.format.shape(), sequence.length);
        let (first, queries) = (
            attention.visible(length - sequence.queries.len()).start,
            sequence.queries.len() * attention.group(),
        );
        // Segments of equal length share out evenly, and those of whole tiles have no edges.
        let (tile, base) = (tile_tokens(shape.block_size), first - first % shape.block_size);
        let origin = first - (first - base) % tile;
        let (tokens, longest) =
            (length - origin, SEGMENT_TOKENS.max(queries.saturating_mul(SEGMENT_TOKENS_FOR_A_QUERY)));
        let segment_tokens = tokens.div_ceil(tokens.div_ceil(longest)).next_multiple_of(tile);
        let read = segment_tokens.min(tokens).min(attention.window);
        Self {
            blocks: first_block..first_block + (length - base).div_ceil(shape.block_size),
            base,
            origin,
            segment_tokens,
            segments: tokens.div_ceil(segment_tokens),
            queries,
            part_positions: (read + PART_TOKENS)
                .saturating_mul(shape.row() * attention.format.dtype().size()),
            before,
            sequence,
        }
    }

    fn bands(&self) -> usize {
        self.queries.div_ceil(BAND)
    }

    fn parts(&self, heads: usize) -> usize {
        self.segments * heads * self.bands()
    }

    fn counts_after(&self, heads: usize) -> Option<Counts> {
        let states = (heads * self.queries).checked_mul(self.segments)?.checked_add(self.before.states)?;
        let positions =
            self.parts(heads).checked_mul(self.part_positions)?.checked_add(self.before.positions)?;
        Some(Counts { positions, bands: self.before.bands + heads * self.bands(), states })
    }
}

impl Place<'_> {
    /// Counted by token, and then by head within the group. Bands are as even as can be.
    fn queries(&self) -> Range<usize> {
        let (queries, bands) = (self.cuts.queries, self.cuts.bands());
        let start = |band: usize| band * (queries / bands) + band.min(queries % bands);
        start(self.band)..start(self.band + 1)
    }
}

/// Room for so many more.
fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    list.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes, purpose: "attention's partial results" })
}
