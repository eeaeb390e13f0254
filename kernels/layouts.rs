//! The table of layouts. The library's checks, its reference and the generator all read it.

/// A layout's name, the sizes of the elements that it holds, and how it orders a tile's keys and its values.
#[derive(Debug)]
pub struct Row {
    pub name: &'static str,
    pub sizes: &'static [usize],
    pub keys: Panels,
    pub values: Panels,
}

/// A matrix cut into panels of `width` columns, each stored a `group` of rows at a time. The columns of the keys
/// are tokens, and those of the values are channels. Both numbers are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    /// `None` for one panel of all the columns.
    pub width: Option<usize>,
    pub group: Group,
}

/// How much of a column lies together.
#[derive(Clone, Copy, Debug)]
pub enum Group {
    Elements(usize),
    Bytes(usize),
}

use Group::{Bytes, Elements};

const ALL: Option<usize> = None;

/// In the order of the `Layout` enum. A released row never changes.
#[rustfmt::skip]
pub const LAYOUTS: &[Row] = &[
    //  name       sizes       keys                    values
    row("plain",   &[1, 2, 4], (Some(1), Elements(1)),  (ALL, Elements(1))),
    row("vec",     &[1, 2, 4], (ALL, Elements(1)),      (ALL, Elements(1))),
    row("amx",     &[1, 2],    (Some(16), Elements(2)), (Some(16), Elements(2))),
    row("amx-fp8", &[1],       (Some(16), Bytes(4)),    (Some(16), Bytes(4))),
    row("bfmmla",  &[2],       (Some(8), Bytes(8)),     (Some(8), Bytes(8))),
    row("rocm",    &[1, 2, 4], (ALL, Bytes(16)),        (Some(1), Elements(1))),
    row("aiter",   &[1, 2, 4], (ALL, Bytes(16)),        (ALL, Bytes(16))),
];

type Cell = (Option<usize>, Group);

const fn row(name: &'static str, sizes: &'static [usize], keys: Cell, values: Cell) -> Row {
    let (keys, values) =
        (Panels { width: keys.0, group: keys.1 }, Panels { width: values.0, group: values.1 });
    Row { name, sizes, keys, values }
}

impl Group {
    /// The rows in a group, for elements of `size` bytes.
    pub const fn rows(self, size: usize) -> usize {
        match self {
            Self::Elements(elements) => elements,
            Self::Bytes(bytes) => bytes / size,
        }
    }
}
