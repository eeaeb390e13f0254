//! The store policy, and the numbers that tune how memory is moved. None of them changes the bytes.

/// Whether out-of-place writes go through the CPU's caches. The bytes are the same either way.
///
/// ```
/// # use kvpack::*;
/// # let plain = Format::fused(DType::Bf16, Shape::unpaged(64, 8, 128), Order::HeadMajor)?;
/// // Attention reads the result at once, so keep it near.
/// let plan = Plan::builder(plain, plain.with_layout(Layout::Vec)?).stores(Stores::Cached).build()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stores {
    /// Stream the jobs that are too large to stay in cache.
    #[default]
    Auto,
    /// Always write through the caches.
    Cached,
    /// Bypass the caches wherever the backend can. Short runs of slots never do.
    Streaming,
}

impl Stores {
    /// Whether a job that writes `bytes` streams. For a slot mapping, `slots` is the longest that a run can be.
    pub(crate) fn streams(self, bytes: usize, slots: Option<usize>) -> bool {
        /// Smaller jobs are likely to be read again before they leave the caches.
        const FROM_BYTES: usize = 4 << 20;
        /// Each streamed run of slots waits for its stores, which costs a shorter one more than streaming saves.
        const FROM_SLOTS: usize = 16;
        match self {
            Self::Auto => bytes >= FROM_BYTES && slots.is_none_or(|slots| slots >= FROM_SLOTS),
            Self::Cached => false,
            Self::Streaming => true,
        }
    }
}

// Cutting up a job.

/// Below this, waking another thread costs more than it saves.
pub const MIN_PIECE_BYTES: usize = 256 << 10;
/// An engine's own threads are awake during a step, so attention gives them smaller pieces.
pub const MIN_ATTENDED_BYTES: usize = 64 << 10;
/// A thread claims this fraction of an even share of what is left, so that a late one still finds work.
#[cfg(feature = "rayon")]
pub const CLAIMS_IN_A_SHARE: usize = 4;
/// A block can be as long as a prompt, so it is written in chunks to keep the scratch small.
pub const CHUNK_TOKENS: usize = 64;
/// A packed tile of up to this many tokens, the most that engines page by, is one chunk, and streams as one stretch.
pub const WHOLE_TILE_TOKENS: usize = 256;
/// Neighbouring heads are prefetched as one batch while they read no more than this. That spreads the cost of starting
/// one (a tenth of the time at head size 64), and still fits any second-level cache.
pub const BATCH_BYTES: usize = 32 << 10;
/// More heads than this, with keys and values apart, are more runs than [`PREFETCH_RUNS`].
pub const BATCH_HEADS: usize = PREFETCH_RUNS / 2;

// Moving a tile.

/// A thread keeps this much scratch between runs: enough to regroup a block of any common model.
pub const KEPT_SCRATCH_BYTES: usize = 2 << 20;
/// Tokens that move over each other wait in scratch for as many heads as fit in this, which any second-level cache holds.
pub const SAVED_BYTES: usize = 256 << 10;
/// A larger tile outgrows the second-level cache, and gains little from a schedule.
pub const SCHEDULED_TILE_BYTES: usize = 512 << 10;
/// The fewest tokens in a cell. Fewer save less of the tile to scratch, but take more calls.
pub const CELL_TOKENS: usize = 8;
/// Enough for a model whose layers differ, packed and unpacked.
pub const KEPT_SCHEDULES: usize = 16;
/// The plans whose look-up tables a thread can find again: one for each layer of a few large models.
pub const SHARED_TABLES: usize = 512;
/// A transpose reads many rows, and comes back to each line several times. Rows further apart than this share
/// too few sets of the first-level cache for their lines to still be there, so they are gathered first.
pub const MAX_TRANSPOSED_STRIDE: usize = 1024;
/// Streaming stores are a sixth faster if they fill two neighbouring lines in turn. A transpose then reads twice the
/// rows at once, which stay in the first-level cache only if they lie no further apart than this.
pub const MAX_PAIRED_STRIDE: usize = MAX_TRANSPOSED_STRIDE / 2;
/// The most rows, or runs of rows, in a block that is regrouped by swapping them. It bounds the time to build a plan.
pub const MOST_SWAPPED: usize = 1 << 14;
/// A cast has too long a chain of steps for the CPU to load the next rows early by itself.
pub const CAST_ROWS_AHEAD: usize = 2;

// Keeping memory busy.

/// Fewer tokens than this touch too little of a tile to be worth prefetching all of it, and are moved one by one.
pub const FEW_TOKENS: usize = 8;
/// So many of them have their places listed at a time.
pub const SCATTERED_TOKENS: usize = 32;
/// They are prefetched so many lines ahead, and at least one token. Half as far is a tenth slower for plain rows on Zen 5.
pub const SCATTER_AHEAD_LINES: usize = 96;
/// The most that is prefetched of one row.
pub const SCATTER_ROW_BYTES: usize = 1280;
/// Until a batch is found in memory, the next is probed once in so many batches. An odd count does not always meet the same head.
pub const PROBE_INTERVAL: usize = 9;
/// A batch with more runs than this leaves the rest to the hardware prefetcher.
pub const PREFETCH_RUNS: usize = 16;
/// A run is prefetched as this many sections side by side. The hardware follows each as a stream of its own, and so has
/// more lines in flight than prefetch instructions alone can: in place on Ice Lake, five are two fifths faster than one
/// and 8% faster than three. An odd count keeps the sections out of each other's cache sets.
pub const PREFETCH_SECTIONS: usize = 5;

/// The CPUs that are tuned apart.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "only x86-64 tells them apart")]
pub enum Cpu {
    Zen5,
    OtherAmd,
    Other,
}

/// Where a batch's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(dead_code, reason = "only x86-64 probes")]
pub enum Distance {
    Near,
    /// Far enough to be worth prefetching.
    Far,
    Memory,
}

impl Distance {
    /// For a load that takes so many more cycles of the time-stamp counter than a repeat of it. The third-level cache
    /// takes 108 on Emerald Rapids, where prefetching from it pays, and up to 78 on Zen 5, where that costs a sixth.
    /// Second-level caches take under 30, and memory 240 or more.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    pub fn of_cycles(cycles: u64) -> Self {
        match cycles {
            ..88 => Self::Near,
            88..160 => Self::Far,
            160.. => Self::Memory,
        }
    }
}

/// What a task does beside moving memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// It copies whole tiles, or shuffles 16-bit ones straight to their place.
    Light,
    Medium,
    /// It quantises, or moves elements singly, and so waits for the core and not for memory.
    Heavy,
}

/// How lines are asked for.
#[derive(Clone, Copy, Debug)]
pub struct Prefetching {
    /// For each line. AMD's CPUs seem to drop prefetches while memory is busy: three are a tenth faster than one on Zen
    /// 3, and a third or more on Zen 4. They gain Intel's nothing.
    pub tries: usize,
    /// Asking again stops at this many rounds a tick.
    pub most_rounds: usize,
    /// Whether a run is one stream, and not several sections.
    pub is_in_order: bool,
}

impl Cpu {
    /// A task that also `fetches_destination` has twice the lines to ask for.
    pub fn prefetching(self, distance: Distance, load: Load, fetches_destination: bool) -> Prefetching {
        let most_rounds = if load == Load::Heavy { 1 } else { 3 - usize::from(fetches_destination) };
        match (self, distance, load) {
            // This is a fifth faster than the next row in place, and a tenth out of place. Other work would be slower.
            (Self::Zen5, Distance::Memory, Load::Light) => {
                Prefetching { tries: 14, most_rounds: 14, is_in_order: true }
            }
            (Self::Zen5 | Self::OtherAmd, ..) => Prefetching { tries: 3, most_rounds, is_in_order: false },
            (Self::Other, ..) => Prefetching { tries: 1, most_rounds, is_in_order: false },
        }
    }
}

/// The bytes that are streamed out at a time: few enough to leave write-combining buffers free.
pub const DRAIN_BYTES: usize = 256;
/// The ticks from one round of draining to the next. More often costs instructions, and less often sends the stores
/// in bursts that stall.
pub const DRAIN_TICKS: usize = 4;
/// The work in a tick: bytes that are copied, bytes that are shuffled, and elements that are cast or moved singly.
/// The more alike these are in time, the more evenly memory is asked for.
pub const TICK_COPIED: usize = 512;
pub const TICK_SHUFFLED: usize = 256;
pub const TICK_ELEMENTS: usize = 128;

/// Attention prefetches half a tile ahead, and as many more tiles as fit in this.
pub const ATTENTION_LOOKAHEAD_BYTES: usize = 12 << 10;
/// How far ahead of that an AMD CPU is also asked for each line, which is a tenth faster on Zen 5.
pub const PREFETCH_AGAIN_BYTES: usize = 2048;

// Choosing a backend.

/// `amx` must take at most this share of `avx512`'s time, so that noise does not choose it.
pub const WINNING_TIME: f64 = 0.95;
/// Attention over bf16 takes `amx` from this many query heads for each KV head. On Sapphire Rapids it is 6% slower than
/// `avx512` with two, as fast with four, and faster with more, with draft tokens, or over fp8.
pub const TILED_GROUP: usize = 4;
