//! Which tokens to move.

use kvpack::Request;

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
    /// The source's blocks, with KVPACK_REQUEST_MAPPED.
    pub source_blocks: *const i64,
    /// The length of `source_blocks`.
    pub source_block_count: usize,
    /// If not NULL, how many tokens are live: every later slot of the destination blocks becomes zero.
    /// Past the last of them, negative block ids are padding, and are skipped.
    pub tokens: *const usize,
    /// If not NULL, an entry of `ids` that keeps its place in the count of tokens, and is neither read nor
    /// written. Since ABI 1.2.
    pub null_block: *const i64,
    /// The same for `source_blocks`. Since ABI 1.2.
    pub source_null_block: *const i64,
}

/// A copy of C's request, so that its ids cannot change after they have been checked.
pub(crate) struct OwnedRequest {
    ids: Ids,
    tokens: Option<usize>,
    null_blocks: [Option<usize>; 2],
}

enum Ids {
    Blocks(Vec<usize>),
    Mapped(Vec<usize>, Vec<usize>),
    Slots(Vec<i64>),
}

impl OwnedRequest {
    /// # Safety
    ///
    /// `request`, and each pointer in it, must be null or point to what the header says.
    pub unsafe fn read(request: *const kvpack_request) -> Result<Self> {
        // SAFETY: the caller passes on C's pointer, and C promises the same of the pointers inside.
        let (kind, ids, sources, tokens, null, source_null) = unsafe {
            let request = growable(request, &[std::mem::offset_of!(kvpack_request, null_block)], "request")?;
            (
                request.kind,
                list(request.ids, request.id_count, "request->ids")?,
                list(request.source_blocks, request.source_block_count, "request->source_blocks")?,
                optional(request.tokens, "request->tokens")?.copied(),
                optional(request.null_block, "request->null_block")?.copied(),
                optional(request.source_null_block, "request->source_null_block")?.copied(),
            )
        };
        let kinds = [KVPACK_REQUEST_BLOCKS, KVPACK_REQUEST_MAPPED, KVPACK_REQUEST_SLOTS];
        let kind = constant(kind, &kinds.map(|kind| (kind as u32, kind)), "request->kind", "KVPACK_REQUEST")?;
        let has_stray_sources =
            kind != KVPACK_REQUEST_MAPPED && (!sources.is_empty() || source_null.is_some());
        refuse_if(
            has_stray_sources,
            "request->source_blocks applies only to KVPACK_REQUEST_MAPPED, as does its null block",
        )?;
        let ids = match kind {
            KVPACK_REQUEST_BLOCKS => Ids::Blocks(copy(ids, block)?),
            KVPACK_REQUEST_MAPPED => Ids::Mapped(copy(sources, block)?, copy(ids, block)?),
            KVPACK_REQUEST_SLOTS => Ids::Slots(copy(ids, Ok)?),
        };
        let source_null = if kind == KVPACK_REQUEST_MAPPED { source_null } else { null };
        Ok(Self {
            ids,
            tokens,
            null_blocks: [source_null.map(block).transpose()?, null.map(block).transpose()?],
        })
    }

    /// It borrows only heap memory, which stays where it is when `self` moves.
    pub fn borrow(&self) -> Request<'_> {
        let request = match &self.ids {
            Ids::Blocks(ids) => Request::blocks(ids),
            Ids::Mapped(source, destination) => Request::mapped(source, destination),
            Ids::Slots(slots) => Request::slots(slots),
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
fn copy<T>(ids: &[i64], convert: impl Fn(i64) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(ids.len()).map_err(|_| {
        let bytes = ids.len() * size_of::<T>();
        KVPACK_ERROR_MEMORY.because(format!("cannot allocate {bytes} bytes for a copy of the request's ids"))
    })?;
    for &id in ids {
        all.push(convert(id)?);
    }
    Ok(all)
}
