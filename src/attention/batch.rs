//! The requests of one step, and their checks.

use std::ops::Range;

use crate::request::{Id, Ids};
use crate::{Error, Result};

/// The requests of one step of [`Attention`](crate::Attention): where each one's tokens lie, and how many it has.
///
/// ```
/// # use kvpack::*;
/// // The first request has 130 tokens and attends for the last. The second has 70, and attends for the last four.
/// let block_tables = [[3, 9, 4], [6, 1, -1]];
/// let batch = Batch::new(block_tables.as_flattened(), &[130, 70]).with_query_starts(&[0, 1, 5]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    block_tables: Ids<'a>,
    lengths: Ids<'a>,
    query_starts: Option<Ids<'a>>,
}

/// One request, with a length that holds its queries and fits its table.
#[derive(Clone, Debug)]
pub(super) struct Sequence {
    pub index: usize,
    pub length: usize,
    /// Its tokens in the query and the output, which are its last in the cache.
    pub queries: Range<usize>,
}

impl<'a> Batch<'a> {
    /// `block_tables` is `[requests, width]`, and `lengths` counts each request's tokens, its queries' own included.
    ///
    /// Only the entries of blocks that a query sees are read, so those past a request's end or before its window may
    /// be anything.
    pub fn new(block_tables: &'a [impl Id], lengths: &'a [impl Id]) -> Self {
        Self { block_tables: Ids::new(block_tables), lengths: Ids::new(lengths), query_starts: None }
    }

    /// Says where each request's tokens start in the query, and then where the last one's end, as vLLM's
    /// `query_start_loc` does. Without it, each request has one.
    ///
    /// A request's tokens are causal among themselves, and it may have none. The output's other tokens are left alone.
    pub fn with_query_starts(self, starts: &'a [impl Id]) -> Self {
        Self { query_starts: Some(Ids::new(starts)), ..self }
    }

    /// Whether the query and the output may have tokens that belong to no request.
    pub(crate) fn allows_padding(&self) -> bool {
        self.query_starts.is_some()
    }

    /// Checks that the lists go together, and gives how many tokens the query needs.
    pub(crate) fn tokens(&self) -> Result<usize> {
        let (requests, entries) = (self.lengths.len(), self.block_tables.len());
        if !entries.is_multiple_of(requests) {
            return refuse(format!(
                "{entries} entries of block tables are not {requests} rows, one for each length"
            ));
        }
        let Some(starts) = self.query_starts else { return Ok(requests) };
        if starts.len() != requests + 1 {
            let count = starts.len();
            return refuse(format!(
                "there are {count} query starts for {requests} requests: each has one, and the end is one more"
            ));
        }
        let mut last = 0;
        match starts.find(0..starts.len(), |_, start| start < std::mem::replace(&mut last, start)) {
            Some(at) => refuse(format!("query start {at} is {last}: they cannot be negative or decrease")),
            None => usize::try_from(last).map_err(|_| Error::Overflow { what: "the last query start" }),
        }
    }

    /// Those that have queries. [`tokens`](Self::tokens) must have passed.
    pub(super) fn sequences(&self, block_size: usize) -> impl Iterator<Item = Result<Sequence>> {
        let start = |index| self.query_starts.map_or(index, |starts| starts.at(index) as usize);
        let all = (0..self.lengths.len()).map(move |index| (index, start(index)..start(index + 1)));
        all.filter(|(_, queries)| !queries.is_empty()).map(move |(index, queries)| {
            let (stated, width, own) = (self.lengths.at(index), self.width(), queries.len());
            match usize::try_from(stated) {
                Ok(length) if length.div_ceil(block_size) > width => refuse(format!(
                    "request {index} has a length of {length}, but its table has {width} blocks of {block_size}"
                )),
                Ok(length) if length >= own => Ok(Sequence { index, length, queries }),
                _ => refuse(format!("request {index} has a length of {stated}, which must include its {own} query token(s)")),
            }
        })
    }

    /// One entry of a request's table, if it is one of so many blocks.
    pub(super) fn block(&self, request: usize, entry: usize, blocks: usize) -> Result<usize> {
        let block = self.block_tables.at(request * self.width() + entry);
        let within = usize::try_from(block).ok().filter(|&block| block < blocks);
        within.ok_or(Error::TableEntryOutOfRange { request, entry, block, blocks })
    }

    fn width(&self) -> usize {
        self.block_tables.len() / self.lengths.len()
    }
}

fn refuse<T>(fault: String) -> Result<T> {
    Err(Error::InvalidBatch { fault })
}
