//! Block ids and slots, in whichever type of integer an engine keeps them.

use std::ops::Range;

/// An integer type that block tables and slot mappings may have: `i32`, `i64`, `u32` or `usize`.
///
/// A `usize` above `isize::MAX` counts as negative, as `as usize` makes it.
pub trait Id: Copy + sealed::Sealed {}

mod sealed {
    pub trait Sealed: Sized {
        fn list(ids: &[Self]) -> super::Ids<'_>;
        fn signed(&self) -> i64;
    }
}
use sealed::Sealed;

#[derive(Clone, Copy, Debug)]
pub enum Ids<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
    U32(&'a [u32]),
    Usize(&'a [usize]),
}

macro_rules! id_types {
    ($($variant:ident($type:ty) as $signed:ty),*) => {$(
        impl Id for $type {}
        impl Sealed for $type {
            fn list(ids: &[Self]) -> Ids<'_> {
                Ids::$variant(ids)
            }

            #[inline]
            fn signed(&self) -> i64 {
                *self as $signed as i64
            }
        }
    )*};
}
id_types!(I32(i32) as i32, I64(i64) as i64, U32(u32) as i64, Usize(usize) as isize);

/// Compiles `$body` for each type of list.
macro_rules! on_slice {
    ($ids:expr, |$slice:ident| $body:expr) => {
        match $ids {
            Ids::I32($slice) => $body,
            Ids::I64($slice) => $body,
            Ids::U32($slice) => $body,
            Ids::Usize($slice) => $body,
        }
    };
}

impl<'a> Ids<'a> {
    pub(crate) fn new<T: Id>(ids: &'a [T]) -> Self {
        T::list(ids)
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        on_slice!(self, |ids| ids.len())
    }

    #[inline]
    pub(crate) fn at(self, position: usize) -> i64 {
        on_slice!(self, |ids| ids[position].signed())
    }

    pub(super) fn any(self, is_wanted: impl Fn(i64) -> bool) -> bool {
        self.find(0..self.len(), |_, id| is_wanted(id)).is_some()
    }

    /// The first of these positions that `is_wanted`, given its id too.
    #[inline]
    pub(crate) fn find(
        self,
        within: Range<usize>,
        mut is_wanted: impl FnMut(usize, i64) -> bool,
    ) -> Option<usize> {
        on_slice!(self, |ids| {
            ids[within.clone()]
                .iter()
                .zip(within)
                .find(|&(id, at)| is_wanted(at, id.signed()))
                .map(|(_, at)| at)
        })
    }
}

impl PartialEq for Ids<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.find(0..self.len(), |at, id| id != other.at(at)).is_none()
    }
}
