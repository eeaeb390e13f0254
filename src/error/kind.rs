//! The few kinds into which errors fall.

use super::Error;

/// What an [`Error`] is about, for a caller that maps errors to its own, or advises a remedy.
///
/// ```
/// # use kvpack::*;
/// assert_eq!("amx2".parse::<Layout>().unwrap_err().kind(), ErrorKind::Argument);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name or a value that the function does not take.
    Argument,
    /// The shape, strides, element type and layout do not describe a cache.
    Format,
    /// The two formats and the options do not suit each other, or cannot run in place.
    Plan,
    /// A range of heads is not within its cache.
    HeadRange,
    /// The cast, or the lack of one, does not lead from one element type to the other.
    Cast,
    /// A buffer is short, misaligned or of another type, or may overlap another.
    Buffer,
    /// The lists, the token count and the null blocks do not go together.
    Request,
    /// A block, slot or element is not in the cache.
    OutOfRange,
    /// This CPU, operating system or build cannot run the backend.
    Backend,
    /// Working memory could not be allocated.
    Memory,
}

impl Error {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        use Error::*;
        match self {
            UnknownName { .. }
            | TooManyLayers { .. }
            | InvalidModelType { .. }
            | NotPlainAndPacked { .. }
            | InvalidAttention { .. }
            | LayerInAttention
            | InvalidRank { .. } => ErrorKind::Argument,
            EmptyDimension { .. }
            | Overflow { .. }
            | OverlappingStrides { .. }
            | OverlappingHalves { .. }
            | LatentCache { .. }
            | LayoutElement { .. }
            | LayoutShape { .. }
            | TileNotDense { .. } => ErrorKind::Format,
            ShapeMismatch { .. }
            | HeadCountMismatch { .. }
            | InvalidScale { .. }
            | CastCount { .. }
            | InvalidRotary { .. }
            | NotInPlace { .. } => ErrorKind::Plan,
            HeadsOutOfRange { .. } => ErrorKind::HeadRange,
            InvalidCast { .. } => ErrorKind::Cast,
            ElementMismatch { .. }
            | BufferCount { .. }
            | BufferTooShort { .. }
            | BufferTooLong { .. }
            | Misaligned { .. }
            | QueryLength { .. }
            | OverlappingOutput { .. }
            | OverlappingBuffers { .. }
            | IntricateStrides { .. } => ErrorKind::Buffer,
            DuplicateDestination { .. }
            | BlockCountMismatch { .. }
            | SlotCountMismatch { .. }
            | UnmappedBlocks { .. }
            | TooManyTokens { .. }
            | AmbiguousTokens { .. }
            | TokensWithSkippedSlots { .. }
            | AmbiguousNullBlock { .. }
            | TokensWithSlots { .. }
            | InvalidBatch { .. }
            | NullBlockWithSlots { .. } => ErrorKind::Request,
            BlockOutOfRange { .. }
            | SlotOutOfRange { .. }
            | IndexOutOfRange { .. }
            | TableEntryOutOfRange { .. } => ErrorKind::OutOfRange,
            BackendUnavailable { .. } => ErrorKind::Backend,
            OutOfMemory { .. } => ErrorKind::Memory,
        }
    }
}
