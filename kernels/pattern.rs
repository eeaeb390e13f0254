//! How the keys or the values of a tile are arranged, as kernels see it.

use super::layouts::Row;

/// A layout's panels for one half and one element size. It leaves one stride open, so that a kernel serves any
/// shape: that between panels or, if there is only one, between groups of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub columns: Axis,
    pub width: Option<usize>,
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Tokens,
    Channels,
}

/// From rows to another pattern, or back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Pack,
    Unpack,
}

impl Pattern {
    /// A row of channels for each token.
    pub const ROWS: Self = Self { columns: Axis::Channels, width: None, group: 1 };
    /// A row of tokens for each channel.
    pub const TRANSPOSED: Self = Self { columns: Axis::Tokens, width: None, group: 1 };

    /// The patterns of a layout's keys and values.
    #[inline]
    pub fn of(layout: &Row, size: usize) -> [Self; 2] {
        [(Axis::Tokens, layout.keys), (Axis::Channels, layout.values)].map(|(columns, panels)| {
            match (columns, panels.width) {
                // Panels of one column are the rows of the transposed matrix.
                (Axis::Tokens, Some(1)) => Self::ROWS,
                (Axis::Channels, Some(1)) => Self::TRANSPOSED,
                (_, width) => Self { columns, width, group: panels.group.rows(size) },
            }
        })
    }

    /// The open stride, in a tile without gaps.
    #[allow(dead_code, reason = "the generator leaves it open")]
    pub const fn stride(self, tokens: usize, channels: usize) -> usize {
        match (self.columns, self.width) {
            (Axis::Tokens, Some(width)) => width * channels,
            (Axis::Channels, Some(width)) => width * tokens,
            (Axis::Tokens, None) => tokens * self.group,
            (Axis::Channels, None) => channels * self.group,
        }
    }

    /// The definition of every layout: where an element lies, as whole strides and then elements.
    #[inline(always)]
    pub const fn locate(self, token: usize, channel: usize) -> (usize, usize) {
        let (column, row) = match self.columns {
            Axis::Tokens => (token, channel),
            Axis::Channels => (channel, token),
        };
        // Masks and shifts keep divisions out of the callers that learn the pattern late.
        let in_group = row & (self.group - 1);
        match self.width {
            None => (row >> self.group.trailing_zeros(), column * self.group + in_group),
            Some(width) => {
                let in_panel = (row - in_group) * width + (column & (width - 1)) * self.group + in_group;
                (column >> width.trailing_zeros(), in_panel)
            }
        }
    }
}
