//! Moving single tokens into tiles, out of them, or between them. Nearly every access goes to a line of its own, so the
//! time is that of cache misses.
//!
//! The prefetches are for reading: `prefetchw` is a third slower on Emerald Rapids, and a line that no other core has
//! arrives ready to be written either way.

use std::ptr::null_mut;

use crate::arch::hint::prefetch_near;
use crate::arch::{Grid, Kernels, LINE, PairKernel};
use crate::pattern::{Axis, Pattern};
use crate::tuning::{SCATTER_AHEAD_LINES, SCATTER_ROW_BYTES};

/// How a token's elements lie on two sides: in `stretches`, each of `units` that are evenly spaced.
#[derive(Clone, Copy, Debug)]
pub struct Scatter {
    /// The bytes that stay together.
    unit: usize,
    units: usize,
    stretches: usize,
    from: Spread,
    to: Spread,
    kernel: Option<PairKernel>,
}

/// In bytes, from one unit to the next and from one stretch to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spread {
    spacing: usize,
    step: usize,
}

/// Where some tokens start in each head: at these offsets, in bytes, from the head's row of the grid.
#[derive(Clone, Copy, Debug)]
pub struct Places<'a> {
    pub heads: Grid,
    pub offsets: &'a [usize],
}

impl Scatter {
    /// Between two patterns, each with its stride in bytes, for `channels` that are whole panels and groups. `None`
    /// unless they are alike or one is rows.
    #[inline]
    pub fn new(
        sides @ [(from, _), (to, _)]: [(Pattern, usize); 2],
        size: usize,
        channels: usize,
    ) -> Option<Self> {
        let pattern = if from == Pattern::ROWS { to } else { from };
        let (elements, stretch) = match pattern.columns {
            Axis::Tokens => (pattern.group, channels),
            Axis::Channels => (1, pattern.width.unwrap_or(channels)),
        };
        let spread = |(pattern, stride)| {
            let grid = Grid { start: null_mut(), stride };
            let distance = |channel| grid.starting_at(pattern, size, 0, channel).start.addr();
            Spread { spacing: distance(elements), step: distance(stretch) }
        };
        (to == pattern || to == Pattern::ROWS).then(|| Self {
            unit: elements * size,
            units: stretch >> elements.trailing_zeros(),
            stretches: if stretch == channels { 1 } else { channels >> stretch.trailing_zeros() },
            from: spread(sides[0]),
            to: spread(sides[1]),
            kernel: None,
        })
    }

    /// The same with a backend's own kernel, if it has one for these sides.
    #[inline]
    pub fn with(self, kernels: &Kernels) -> Self {
        let is_into_pairs = (self.unit, self.units, self.to.spacing) == (2, 16, 4)
            && self.from.spacing == 2
            && (self.stretches == 1 || self.from.step == 32);
        Self { kernel: kernels.into_pairs.filter(|_| is_into_pairs), ..self }
    }

    /// Copies each token of so many `heads`, and prefetches on into as many as are `left`.
    ///
    /// # Safety
    ///
    /// Any kernel must be able to run. The source's tokens must be readable, and apart from them the destination's, which
    /// are as many, writable.
    pub unsafe fn copy_all(&self, from: Places, to: Places, heads: usize, left: usize) {
        let bytes = self.units * self.unit;
        let is_rows = self.stretches == 1 && self.from.spacing == self.unit && self.to.spacing == self.unit;
        let order = Order::new(self, from, to, heads, left);
        // SAFETY: the caller vouches for the tokens, and each arm moves units of their size.
        unsafe {
            if let Some(kernel) = self.kernel {
                let panels = |start| Grid { start, stride: self.to.step };
                return self.each(&order, |token, _, _| kernel(token.from, panels(token.to), self.stretches));
            }
            match self.unit {
                // The rows of neighbouring heads are one row.
                _ if is_rows && heads > 1 && from.heads.stride == bytes && to.heads.stride == bytes => {
                    Self { units: heads * self.units, ..*self }.copy_all(from, to, 1, 1)
                }
                _ if is_rows => {
                    self.each(&order, |token, _, _| token.to.copy_from_nonoverlapping(token.from, bytes))
                }
                1 => self.each(&order, |token, from, to| self.copy::<u8>(token, from, to)),
                2 => self.each(&order, |token, from, to| self.copy::<u16>(token, from, to)),
                4 => self.each(&order, |token, from, to| self.copy::<u32>(token, from, to)),
                8 => self.each(&order, |token, from, to| self.copy::<u64>(token, from, to)),
                16 => self.each(&order, |token, from, to| self.copy::<u128>(token, from, to)),
                unit => unreachable!("no layout keeps {unit} bytes of a row together"),
            }
        }
    }

    /// Copies one token of one head, whose lines its neighbours have brought into the cache.
    ///
    /// # Safety
    ///
    /// The token must be readable at `from`, and apart from that writable at `to`.
    #[inline]
    pub unsafe fn copy_one(&self, from: *mut u8, to: *mut u8) {
        let token = Token { from, to };
        // SAFETY: the caller vouches for the token, and each arm moves units of their size.
        unsafe {
            match self.unit {
                1 => self.copy::<u8>(token, None, None),
                2 => self.copy::<u16>(token, None, None),
                4 => self.copy::<u32>(token, None, None),
                8 => self.copy::<u64>(token, None, None),
                16 => self.copy::<u128>(token, None, None),
                unit => unreachable!("no layout keeps {unit} bytes of a row together"),
            }
        }
    }

    /// Hands `copy` each token, and on each side the later one that it is to prefetch meanwhile.
    #[inline(never)]
    fn each(&self, order: &Order, copy: impl Fn(Token, Option<*mut u8>, Option<*mut u8>)) {
        let lines = (self.units * self.from.spacing.max(self.to.spacing).min(LINE)).div_ceil(LINE);
        // Where each unit has a line of its own, a prefetch beside each is a tenth faster than all of them first.
        let prefetch_or_leave = |spread: Spread, last: *mut u8, next: *mut u8| {
            let is_new = !are_neighbours(last.addr(), next.addr());
            if is_new && spread.spacing < LINE {
                self.prefetch(spread, next);
            }
            (is_new && spread.spacing >= LINE).then_some(next)
        };
        let (mut later, mut last) = ((0, 0), Token { from: null_mut(), to: null_mut() });
        let mut look_ahead = || {
            let Some(next) = order.advance(&mut later) else { return (None, None) };
            let last = std::mem::replace(&mut last, next);
            (prefetch_or_leave(self.from, last.from, next.from), prefetch_or_leave(self.to, last.to, next.to))
        };
        for _ in 0..(SCATTER_AHEAD_LINES / (self.stretches * lines)).max(order.neighbours) {
            look_ahead();
        }
        for outer in 0..order.outer {
            for inner in 0..order.inner {
                let (from, to) = look_ahead();
                copy(order.at(outer, inner), from, to);
            }
        }
    }

    /// The hardware follows a long row by itself, once it has begun.
    #[inline(always)]
    fn prefetch(&self, Spread { spacing, step }: Spread, token: *const u8) {
        let len = (self.units * spacing).min(SCATTER_ROW_BYTES);
        for stretch in 0..self.stretches {
            let mut at = 0;
            while at < len {
                prefetch_near(token.wrapping_add(stretch * step + at));
                at += LINE;
            }
        }
    }

    /// # Safety
    ///
    /// The token must be readable on one side and writable on the other, and `Unit` must have the unit's size.
    #[inline(always)]
    unsafe fn copy<Unit>(&self, token: Token, next_from: Option<*mut u8>, next_to: Option<*mut u8>) {
        let Self { units, stretches, from, to, .. } = *self;
        for stretch in 0..stretches {
            let (mut read, mut written) = (stretch * from.step, stretch * to.step);
            for _ in 0..units {
                if let Some(next) = next_from {
                    prefetch_near(next.wrapping_add(read));
                }
                if let Some(next) = next_to {
                    prefetch_near(next.wrapping_add(written));
                }
                // SAFETY: this unit is in the token on both sides.
                unsafe {
                    let unit = token.from.add(read).cast::<Unit>().read_unaligned();
                    token.to.add(written).cast::<Unit>().write_unaligned(unit);
                }
                (read, written) = (read + from.spacing, written + to.spacing);
            }
        }
    }
}

/// Whether two tokens that start there are likely to share their lines.
#[inline(always)]
fn are_neighbours(earlier: usize, later: usize) -> bool {
    later.wrapping_sub(earlier) < LINE
}

/// The first element of one head of a token, on both sides.
#[derive(Clone, Copy)]
struct Token {
    from: *mut u8,
    to: *mut u8,
}

/// The two loops through tokens and heads.
struct Order<'a> {
    from: Places<'a>,
    to: Places<'a>,
    /// How many of the first tokens share their lines. They take the time of one.
    neighbours: usize,
    tokens_are_outer: bool,
    outer: usize,
    inner: usize,
    /// Where the outer loop ends for prefetching.
    left: usize,
}

impl<'a> Order<'a> {
    fn new(scatter: &Scatter, from: Places<'a>, to: Places<'a>, heads: usize, left: usize) -> Self {
        let sparse = [(scatter.from, from), (scatter.to, to)].into_iter().find(|side| side.0.spacing >= LINE);
        let neighbours = sparse.map_or(1, |(_, places)| {
            1 + places.offsets.windows(2).take_while(|pair| are_neighbours(pair[0], pair[1])).count()
        });
        // A token with lines of its own all over a tile is a tenth faster if it goes through all its heads at once.
        let is_spread_out = scatter.from.spacing.max(scatter.to.spacing) > LINE;
        let (tokens, tokens_are_outer) =
            (from.offsets.len(), is_spread_out && neighbours == 1 && heads == left);
        let (outer, inner, left) =
            if tokens_are_outer { (tokens, heads, tokens) } else { (heads, tokens, left) };
        Self { from, to, neighbours, tokens_are_outer, outer, inner, left }
    }

    #[inline(always)]
    fn at(&self, outer: usize, inner: usize) -> Token {
        let (head, token) = if self.tokens_are_outer { (inner, outer) } else { (outer, inner) };
        let start = |places: &Places| places.heads.at(head, places.offsets[token]);
        Token { from: start(&self.from), to: start(&self.to) }
    }

    /// The token at a position in both loops, which it moves on.
    #[inline(always)]
    fn advance(&self, position: &mut (usize, usize)) -> Option<Token> {
        let (outer, inner) = *position;
        *position = if inner + 1 < self.inner { (outer, inner + 1) } else { (outer + 1, 0) };
        (outer < self.left).then(|| self.at(outer, inner))
    }
}
