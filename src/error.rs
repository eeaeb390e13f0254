//! Every way in which a call can be refused.

mod kind;

pub use kind::ErrorKind;

use crate::{Backend, DType, Layout};

/// The result of a kvpack call.
///
/// ```
/// # use kvpack::*;
/// let layout: Result<Layout> = "amx".parse();
/// assert_eq!(layout, Ok(Layout::Amx));
/// ```
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Nothing has been written when one is returned.
///
/// Where a variant has a `side`, it is `"source"`, `"destination"` or, in place, `"cache"`.
///
/// ```
/// # use kvpack::*;
/// # let shape = Shape { blocks: 4, heads: 2, block_size: 64, key_dim: 64, value_dim: 64 };
/// # let format = Format::fused(DType::F16, shape, Order::HeadMajor)?;
/// # let plan = Plan::pack(format, Layout::Vec)?;
/// let refused = plan.run_in_place(&mut vec![0u16; format.elements()], &[9]);
/// assert!(matches!(refused, Err(Error::BlockOutOfRange { block: 9, .. })));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// A name is not that of any backend, layout, element type or rotary order.
    #[error("unknown {kind} {name:?}: expected one of {expected}")]
    #[non_exhaustive]
    UnknownName { kind: &'static str, name: String, expected: String },

    /// This CPU, operating system or build cannot run the backend.
    #[error("the {backend} backend is not available: {reason}")]
    #[non_exhaustive]
    BackendUnavailable { backend: Backend, reason: &'static str },

    /// A shape has an axis of length zero.
    #[error("{dimension} is 0: it must be at least 1")]
    #[non_exhaustive]
    EmptyDimension { dimension: &'static str },

    /// A size does not fit the address space.
    #[error("{what} overflows: it must be at most isize::MAX bytes")]
    #[non_exhaustive]
    Overflow { what: &'static str },

    /// Two elements of a format share an address, or its axes do not nest.
    #[error(
        "overlapping strides: the {axis} stride is {stride}, but what it steps over spans {span} elements"
    )]
    #[non_exhaustive]
    OverlappingStrides { axis: &'static str, stride: usize, span: usize },

    /// A format's keys and values share an address.
    #[error("the keys at offset {key_offset} and the values at offset {value_offset} overlap")]
    #[non_exhaustive]
    OverlappingHalves { key_offset: usize, value_offset: usize },

    /// A latent cache was to be split or packed.
    #[error("a latent (MLA) cache has no key and value halves, so it cannot be {action}")]
    #[non_exhaustive]
    LatentCache { action: &'static str },

    /// The layout does not hold elements of this size.
    #[error("the {layout} layout cannot hold {dtype}: it takes elements of {sizes}")]
    #[non_exhaustive]
    LayoutElement { layout: Layout, dtype: DType, sizes: &'static str },

    /// The layout's panels do not divide the shape.
    #[error("the {layout} layout needs {dimension} to be a multiple of {multiple}, not {value}")]
    #[non_exhaustive]
    LayoutShape { layout: Layout, dimension: &'static str, value: usize, multiple: usize },

    /// A model was said to compute in a type that only caches have.
    #[error("model_dtype is {model}: a model computes in f16, bf16 or f32")]
    #[non_exhaustive]
    InvalidModelType { model: DType },

    /// There are gaps where a packed tile would lie.
    #[error(
        "a packed cache needs dense tiles, but rows of {row} elements have a token stride of {token_stride} and a head stride of {head_stride}"
    )]
    #[non_exhaustive]
    TileNotDense { row: usize, token_stride: usize, head_stride: usize },

    /// `Plan::pack` or `Plan::unpack` was given something other than a plain format and a packed layout.
    #[error(
        "pack and unpack take a plain format and a packed layout, not a {format} format and the {layout} layout"
    )]
    #[non_exhaustive]
    NotPlainAndPacked { format: Layout, layout: Layout },

    /// The two formats of a plan differ where they must agree.
    #[error("{dimension} must match, but the source has {from} and the destination {to}")]
    #[non_exhaustive]
    ShapeMismatch { dimension: &'static str, from: usize, to: usize },

    /// The two formats of a plan have different numbers of heads, and it was given no range of them.
    #[error(
        "without a head range, the head counts must match, but the source has {from} and the destination {to}"
    )]
    #[non_exhaustive]
    HeadCountMismatch { from: usize, to: usize },

    /// A head range is empty or reaches past the cache.
    #[error("heads {start}..{end} are not a non-empty range within the {side}'s {heads} heads")]
    #[non_exhaustive]
    HeadsOutOfRange { side: &'static str, start: usize, end: usize, heads: usize },

    /// Heads cannot be shared out over these ranks.
    #[error("cannot place rank {rank} of {ranks} on {heads} heads: {rule}")]
    #[non_exhaustive]
    InvalidRank { heads: usize, ranks: usize, rank: usize, rule: &'static str },

    /// The element types differ and no cast was asked for, or the cast does not suit them.
    #[error("cannot convert {from} to {to}: {rule}")]
    #[non_exhaustive]
    InvalidCast { from: DType, to: DType, rule: &'static str },

    /// A quantisation scale is unusable.
    #[error("the {half} scale is {scale}: it and its reciprocal must be positive, normal numbers")]
    #[non_exhaustive]
    InvalidScale { half: &'static str, scale: f32 },

    /// A plan was given casts by head, but not one for each.
    #[error("there are scales for {casts} heads, but the source has {heads}")]
    #[non_exhaustive]
    CastCount { casts: usize, heads: usize },

    /// The rotary channels are not pairs within a key.
    #[error("cannot reorder {channels} rotary channels of a key of {key_dim}: {rule}")]
    #[non_exhaustive]
    InvalidRotary { channels: usize, key_dim: usize, rule: &'static str },

    /// This plan or request cannot run in place.
    #[error("cannot run in place: {rule}")]
    #[non_exhaustive]
    NotInPlace { rule: &'static str },

    /// A slice's element type is not the format's.
    #[error("the {side} is a slice of {found}, but its format holds {dtype}")]
    #[non_exhaustive]
    ElementMismatch { side: &'static str, found: &'static str, dtype: DType },

    /// One buffer was given for a format with two, or the reverse.
    #[error("the {side}'s format takes {expected} buffer(s), but {found} were given")]
    #[non_exhaustive]
    BufferCount { side: &'static str, expected: usize, found: usize },

    /// A buffer is smaller than its format. `part` is `"elements"` or, of two buffers, names the short one.
    #[error("the {side} has {len} {part}, but its format needs {needed}")]
    #[non_exhaustive]
    BufferTooShort { side: &'static str, part: &'static str, len: usize, needed: usize },

    /// A buffer is longer than a format whose strides follow from its length, so it may hold a larger cache.
    #[error(
        "the {side} has {len} elements, but its format has {needed}, and a longer cache of this form has its elements elsewhere: describe the whole cache, or cut the buffer to length if the rest is no part of it"
    )]
    #[non_exhaustive]
    BufferTooLong { side: &'static str, len: usize, needed: usize },

    /// A raw buffer is not aligned for its elements.
    #[error("the {side} at {address:#x} is not aligned to its {alignment}-byte elements")]
    #[non_exhaustive]
    Misaligned { side: &'static str, address: usize, alignment: usize },

    /// Memory that a job writes is also part of another of its buffers.
    #[error(
        "a buffer of layer {layer} overlaps a buffer of layer {other}: memory that is written must belong to one buffer alone"
    )]
    #[non_exhaustive]
    OverlappingBuffers { layer: usize, other: usize },

    /// A job was given more layers than any model has.
    #[error("a job takes at most {limit} layers: run the rest as another")]
    #[non_exhaustive]
    TooManyLayers { limit: usize },

    /// Two views interleave with unrelated strides, and comparing them would take too long.
    #[error(
        "cannot tell within {limit} comparisons whether two views with strides of {stride} and {other_stride} overlap: give them strides with a larger common divisor, or separate memory"
    )]
    #[non_exhaustive]
    IntricateStrides { stride: usize, other_stride: usize, limit: usize },

    /// A block id is not in the cache, or is padding where there are live tokens.
    #[error("block {} is out of range: {}", block.cast_signed(), range_of_ids(side, *block, *blocks))]
    #[non_exhaustive]
    BlockOutOfRange { side: &'static str, block: usize, blocks: usize },

    /// A destination block would be written from two places.
    #[error("destination block {block} is listed twice: each destination takes one source")]
    #[non_exhaustive]
    DuplicateDestination { block: usize },

    /// The lists do not cover the same tokens. `unit` is `"blocks"` or `"slots"`.
    #[error(
        "{sources} source {unit} fill {expected} destination blocks, but {destinations} are listed{}",
        if *unit == "blocks" { " (give a token count if the last block is partial)" } else { "" }
    )]
    #[non_exhaustive]
    BlockCountMismatch { sources: usize, unit: &'static str, destinations: usize, expected: usize },

    /// Two lists of slots differ in length.
    #[error(
        "there are {sources} source slots but {destinations} destination slots: each token has one of each"
    )]
    #[non_exhaustive]
    SlotCountMismatch { sources: usize, destinations: usize },

    /// One list of ids was given for two caches in which an id means different tokens.
    #[error(
        "the block sizes differ ({from} and {to}), so the source and the destination each need their own block list"
    )]
    #[non_exhaustive]
    UnmappedBlocks { from: usize, to: usize },

    /// There are more tokens than the listed blocks or slots hold.
    #[error("{tokens} tokens do not fit the {side}, whose {unit} hold {capacity}")]
    #[non_exhaustive]
    TooManyTokens { side: &'static str, unit: &'static str, tokens: usize, capacity: usize },

    /// A token count would zero part of a block whose position a repeat has shifted.
    #[error(
        "the count of {tokens} tokens is ambiguous for block {block}: block {repeated} is listed twice before it"
    )]
    #[non_exhaustive]
    AmbiguousTokens { tokens: usize, repeated: usize, block: usize },

    /// A token count cuts short a list of slots that skips some, so it may or may not have counted those.
    #[error(
        "the count of {tokens} tokens is ambiguous, since it would drop some of {slots} source slots, among which are negative ones: leave the count out, and list only the tokens that are kept or written"
    )]
    #[non_exhaustive]
    TokensWithSkippedSlots { tokens: usize, slots: usize },

    /// One null block was given for both caches, but one of them seems to hold tokens there.
    #[error(
        "the {side} lists {what} block {}, which is the null block of both caches: say which cache has a null block",
        block.cast_signed()
    )]
    #[non_exhaustive]
    AmbiguousNullBlock { side: &'static str, what: &'static str, block: usize },

    /// A slot is past the end of the cache.
    #[error("slot {slot} of token {token} is out of range: the {side} has {slots} slots")]
    #[non_exhaustive]
    SlotOutOfRange { side: &'static str, token: usize, slot: i64, slots: usize },

    /// An element was asked for that a format does not have.
    #[error("{axis} {index} is out of range: the format has {len}")]
    #[non_exhaustive]
    IndexOutOfRange { axis: &'static str, index: usize, len: usize },

    /// A slot mapping was given a token count.
    #[error("a slot mapping takes no token count ({tokens} given): it has one slot for each token")]
    #[non_exhaustive]
    TokensWithSlots { tokens: usize },

    /// A side that lists no blocks was given a null block.
    #[error(
        "the {side} lists no blocks, so it takes no null block: give it none, and make the slots to skip negative"
    )]
    #[non_exhaustive]
    NullBlockWithSlots { side: &'static str },

    /// Attention cannot take an option, a type or a size.
    #[error("{option} is {value}: {rule}")]
    #[non_exhaustive]
    InvalidAttention { option: &'static str, value: String, rule: String },

    /// A batch's block tables, lengths and query starts do not go together.
    #[error("{fault}")]
    #[non_exhaustive]
    InvalidBatch { fault: String },

    /// A block that a query sees is not in the cache.
    #[error(
        "entry {entry} of request {request}'s table is block {block}, which is out of range: the cache has {blocks} blocks"
    )]
    #[non_exhaustive]
    TableEntryOutOfRange { request: usize, entry: usize, block: i64, blocks: usize },

    /// Attention's query or output does not hold the batch's tokens.
    #[error("the {side} has {len} elements, but the batch's {tokens} query token(s) take {needed}")]
    #[non_exhaustive]
    QueryLength { side: &'static str, len: usize, tokens: usize, needed: usize },

    /// Attention would write over what it reads.
    #[error("the output overlaps the {other}")]
    #[non_exhaustive]
    OverlappingOutput { other: &'static str },

    /// A layer was added to a job of attention.
    #[error("a job of attention takes no layers: convert them in a job of their own")]
    LayerInAttention,

    /// The working memory of a call could not be allocated.
    #[error("cannot allocate {bytes} bytes for {purpose}")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize, purpose: &'static str },
}

fn range_of_ids(side: &str, block: usize, blocks: usize) -> String {
    if block.cast_signed() < 0 {
        format!(
            "it is negative, which only padding past the last token may be, but the {side} has live tokens there"
        )
    } else {
        format!("the {side} has {blocks} blocks")
    }
}

/// Implements `Display` and `FromStr` for a type with `ALL` and `name`.
macro_rules! display_and_parse_by_name {
    ($type:ty, $kind:literal) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(name: &str) -> $crate::Result<Self> {
                let known = Self::ALL.iter().copied().find(|value| value.name() == name);
                known.ok_or_else(|| $crate::Error::UnknownName {
                    kind: $kind,
                    name: name.to_owned(),
                    expected: Self::ALL.iter().map(|value| value.name()).collect::<Vec<_>>().join(", "),
                })
            }
        }
    };
}
pub(crate) use display_and_parse_by_name;
