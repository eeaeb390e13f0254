//! Which tokens to move.

use kvpack::{Request, Tokens};

use crate::arguments::{constant, growable, list, optional, refuse_if};
use crate::status::{KVPACK_ERROR_MEMORY, KVPACK_ERROR_REQUEST, Result};
use kvpack_request_kind::*;

/// What a request's `ids` mean.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum kvpack_request_kind {
    /// Blocks in the request's token order, the same in source and destination. A block listed twice is
    /// moved once. In place between block sizes, the ids are those of the larger blocks.
    KVPACK_REQUEST_BLOCKS = 701,
    /// Destination blocks, which take the tokens of `source_blocks` in order. The block sizes may differ.
    KVPACK_REQUEST_MAPPED = 702,
    /// For each source token, its destination slot: block * block_size + token. Negative slots are
    /// skipped, and the last write to a slot wins.
    KVPACK_REQUEST_SLOTS = 703,
    /// Destination slots, one for each of the first tokens of `source_blocks`.
    KVPACK_REQUEST_BLOCKS_TO_SLOTS = 704,
    /// Destination blocks, which take the tokens in `source_slots` in order. A negative one leaves its
    /// destination alone.
    KVPACK_REQUEST_SLOTS_TO_BLOCKS = 705,
    /// Destination slots, one for each of `source_slots`. A token with a negative slot is skipped.
    KVPACK_REQUEST_SLOTS_TO_SLOTS = 706,
}

/// Which tokens to move. An empty list may be NULL.
#[repr(C)]
pub struct kvpack_request {
    /// sizeof(kvpack_request)
    pub struct_size: usize,
    /// A KVPACK_REQUEST_* constant.
    pub kind: u32,
    /// The destination's blocks or slots.
    pub ids: *const i64,
    /// The length of `ids`.
    pub id_count: usize,
    /// The source's blocks, with KVPACK_REQUEST_MAPPED and KVPACK_REQUEST_BLOCKS_TO_SLOTS.
    pub source_blocks: *const i64,
    /// The length of `source_blocks`.
    pub source_block_count: usize,
    /// If not NULL, how many tokens are live: every later slot of the destination blocks becomes zero.
    /// Past the last of them, negative block ids are padding, and are skipped.
    pub tokens: *const usize,
    /// If not NULL, an entry of `ids` that keeps its place in the count of tokens, and is neither read nor
    /// written. If both sides have the null block 0, it is not null in a cache of one block.
    pub null_block: *const i64,
    /// The same for `source_blocks`.
    pub source_null_block: *const i64,
    /// The source's slots, with KVPACK_REQUEST_SLOTS_TO_BLOCKS and KVPACK_REQUEST_SLOTS_TO_SLOTS.
    pub source_slots: *const i64,
    /// The length of `source_slots`.
    pub source_slot_count: usize,
}

/// A copy of C's request, so that its ids cannot change after they have been checked.
pub(crate) struct OwnedRequest {
    kind: kvpack_request_kind,
    sources: Vec<i64>,
    ids: Vec<i64>,
    tokens: Option<usize>,
    null_blocks: [Option<usize>; 2],
}

const KINDS: [kvpack_request_kind; 6] = [
    KVPACK_REQUEST_BLOCKS,
    KVPACK_REQUEST_MAPPED,
    KVPACK_REQUEST_SLOTS,
    KVPACK_REQUEST_BLOCKS_TO_SLOTS,
    KVPACK_REQUEST_SLOTS_TO_BLOCKS,
    KVPACK_REQUEST_SLOTS_TO_SLOTS,
];

impl OwnedRequest {
    /// # Safety
    ///
    /// `request`, and each pointer in it, must be null or point to what the header says.
    pub unsafe fn read(request: *const kvpack_request) -> Result<Self> {
        // SAFETY: the caller passes on C's pointer, and C promises the same of the pointers inside.
        let (kind, ids, blocks, slots, tokens, null, source_null) = unsafe {
            let request = growable(request, "request")?;
            (
                request.kind,
                list(request.ids, request.id_count, "request->ids")?,
                list(request.source_blocks, request.source_block_count, "request->source_blocks")?,
                list(request.source_slots, request.source_slot_count, "request->source_slots")?,
                optional(request.tokens, "request->tokens")?.copied(),
                optional(request.null_block, "request->null_block")?.copied(),
                optional(request.source_null_block, "request->source_null_block")?.copied(),
            )
        };
        let kind = constant(kind, &KINDS.map(|kind| (kind as u32, kind)), "request->kind", "KVPACK_REQUEST")?;
        let reads_blocks = matches!(kind, KVPACK_REQUEST_MAPPED | KVPACK_REQUEST_BLOCKS_TO_SLOTS);
        let reads_slots = matches!(kind, KVPACK_REQUEST_SLOTS_TO_BLOCKS | KVPACK_REQUEST_SLOTS_TO_SLOTS);
        refuse_if(
            !reads_blocks && (!blocks.is_empty() || source_null.is_some()),
            "request->source_blocks applies only to KVPACK_REQUEST_MAPPED and _BLOCKS_TO_SLOTS, as does its null block",
        )?;
        refuse_if(
            !reads_slots && !slots.is_empty(),
            "request->source_slots applies only to KVPACK_REQUEST_SLOTS_TO_BLOCKS and _SLOTS_TO_SLOTS",
        )?;
        let source_null = if kind == KVPACK_REQUEST_BLOCKS { null } else { source_null };
        Ok(Self {
            kind,
            sources: copy(if reads_slots { slots } else { blocks })?,
            ids: copy(ids)?,
            tokens,
            null_blocks: [source_null.map(block).transpose()?, null.map(block).transpose()?],
        })
    }

    /// It borrows only heap memory, which stays where it is when `self` moves.
    pub fn borrow(&self) -> Request<'_> {
        let Self { sources, ids, .. } = self;
        let request = match self.kind {
            KVPACK_REQUEST_BLOCKS => Request::blocks(ids),
            KVPACK_REQUEST_SLOTS => Request::slots(ids),
            KVPACK_REQUEST_MAPPED => Request::mapped(sources, ids),
            KVPACK_REQUEST_BLOCKS_TO_SLOTS => Request::between(Tokens::blocks(sources), Tokens::slots(ids)),
            KVPACK_REQUEST_SLOTS_TO_BLOCKS => Request::between(Tokens::slots(sources), Tokens::blocks(ids)),
            KVPACK_REQUEST_SLOTS_TO_SLOTS => Request::between(Tokens::slots(sources), Tokens::slots(ids)),
        };
        let request = self.tokens.map_or(request, |tokens| request.with_tokens(tokens));
        request.with_null_blocks(self.null_blocks[0], self.null_blocks[1])
    }
}

fn block(id: i64) -> Result<usize> {
    let out_of_range = |_| KVPACK_ERROR_REQUEST.because(format!("block {id} is out of range"));
    isize::try_from(id).map(isize::cast_unsigned).map_err(out_of_range)
}

/// The caller chooses the length, and a failed `collect` would abort its process.
fn copy(ids: &[i64]) -> Result<Vec<i64>> {
    let mut all = Vec::new();
    all.try_reserve_exact(ids.len()).map_err(|_| {
        let bytes = size_of_val(ids);
        KVPACK_ERROR_MEMORY.because(format!("cannot allocate {bytes} bytes for a copy of the request's ids"))
    })?;
    all.extend_from_slice(ids);
    Ok(all)
}
