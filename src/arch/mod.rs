//! The kernels: loops in `generic`, compiled for each CPU, and the table through which the engine calls them.
//!
//! A kernel *can run* on a thread if the CPU has its backend's features and the table's [`Setup`] is in force.

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub mod aarch64;
mod generic;
mod grid;
mod hint;
pub mod portable;
pub mod rotary;
mod setup;
mod traffic;
#[cfg(target_arch = "x86_64")]
pub mod x86_64;

pub use generic::attention::{Merge, Part, Segment, State, tile_tokens};
pub use generic::element::Quantizer;
pub use generic::matrix::Matrix;
pub use generic::product::{BAND, DEPTH as MOST_CHANNELS, Row};
pub use generic::scatter::{Places, Scatter};
pub use generic::table::Table;
pub use grid::{Area, Grid, Rows, Runs};
pub use hint::{cpu, distance, may_read_the_clock};
pub use setup::{Setup, SetupGuard};
use traffic::Pacer;
pub use traffic::Traffic;

use crate::format::DType;
use crate::pattern::{Direction, Pattern};

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// The caller ensures that it can run, and that the rows are valid.
pub type RowsKernel = unsafe fn(&Rows, &mut Traffic);
/// The same, for a kernel that takes an operand.
pub type RowsKernelWith<Operand> = unsafe fn(&Rows, &Operand, &mut Traffic);
/// The caller ensures that it can run, and that the area is valid and consists of whole patches, each of which
/// starts on a panel and a group or stays within one.
pub type ShuffleKernel = unsafe fn(&Area, &mut Traffic);
/// Swaps each pair of runs in turn, which are counted in the grid's strides and are as long as one. The caller ensures
/// that it can run, that the stride is whole lines, and that the runs of a pair differ and can be read and written.
pub type SwapKernel = unsafe fn(Grid, &[[u16; 2]], &mut Traffic);
/// Stores a row of 16-bit elements into so many panels, 16 in each and 4 bytes apart, as `amx` holds a token's values.
/// The caller ensures that the CPU has its features, and that those elements can be read and written.
pub type PairKernel = unsafe fn(*const u8, Grid, usize);
/// Streams out up to so many of the traffic's bursts. The caller ensures that the CPU has its features.
pub type Sender = unsafe fn(&mut Traffic, usize);

/// A backend's kernels. A reference to them is handed out only once the CPU is known to have their features.
#[derive(Debug)]
pub struct Kernels {
    /// In order of preference.
    pub shuffles: &'static [&'static [Shuffle]],
    /// Moves any valid area, for what no patch covers.
    pub edge: unsafe fn(Arrangement, &Area, &mut Traffic),
    pub into_pairs: Option<PairKernel>,
    pub copy: RowsKernel,
    pub swap: SwapKernel,
    /// From f16, bf16 or f32.
    pub cast: fn(from: DType, to: DType) -> RowsKernelWith<Quantizer>,
    /// From any byte, to elements of 1, 2 and 4 bytes.
    pub look_up: [RowsKernelWith<Table>; 3],
    pub streaming: Option<Streaming>,
    pub attention: generic::attention::AttentionKernels,
    pub setup: Option<Setup>,
}

/// The kernels of a backend that can store past the caches.
#[derive(Clone, Copy, Debug)]
pub struct Streaming {
    /// For destination rows that are whole cache lines.
    pub copy: RowsKernel,
    pub sender: Sender,
}

/// What a shuffle does: move elements of `size` bytes between rows and a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrangement {
    pub pattern: Pattern,
    pub direction: Direction,
    pub size: usize,
}

/// A kernel for areas that consist of whole patches of `tokens` by `channels`.
#[derive(Debug)]
pub struct Shuffle {
    pub arrangement: Arrangement,
    pub tokens: usize,
    pub channels: usize,
    pub run: ShuffleKernel,
    /// The same with streaming stores, for a destination whose start and stride are whole cache lines.
    pub stream: Option<ShuffleKernel>,
}

impl PartialEq for Shuffle {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}
