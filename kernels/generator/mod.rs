//! Derives, checks and writes the shuffle network of every pattern, element size and direction.
//!
//! Inside a patch of `2^m` tokens by `2^n` channels, a byte's position is a string of index bits, and a layout
//! is an order of those bits. Some select the byte within a vector, and the rest select the vector. Each
//! round of shuffles trades a bit of one kind for a bit of the other.

mod check;
mod derive;
mod emit;
mod program;

use super::isa::{self, Isa, Store};
use super::layouts::LAYOUTS;
use super::pattern::{Axis, Direction, Pattern};
use derive::Network;
use program::Program;

/// What one network does.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spec {
    pattern: Pattern,
    size: usize,
    direction: Direction,
}

impl Spec {
    /// Those that the table of layouts needs.
    fn all() -> Vec<Self> {
        let mut specs = Vec::new();
        for (layout, &size) in LAYOUTS.iter().flat_map(|row| row.sizes.iter().map(move |size| (row, size))) {
            for pattern in Pattern::of(layout, size) {
                for spec in
                    [Direction::Pack, Direction::Unpack].map(|direction| Self { pattern, size, direction })
                {
                    if pattern != Pattern::ROWS && !specs.contains(&spec) {
                        specs.push(spec);
                    }
                }
            }
        }
        specs
    }

    fn name(self) -> String {
        let Pattern { columns, width, group } = self.pattern;
        let width = width.map_or("All".to_owned(), |width| width.to_string());
        let half = if columns == Axis::Tokens { "Keys" } else { "Values" };
        format!("{:?}{half}{width}x{group}Of{}", self.direction, self.size)
    }

    /// The source's pattern and the destination's.
    fn sides(self) -> [Pattern; 2] {
        match self.direction {
            Direction::Pack => [Pattern::ROWS, self.pattern],
            Direction::Unpack => [self.pattern, Pattern::ROWS],
        }
    }

    /// The store for a variant that streams. Only packing has one: plain rows stream from a stage.
    fn stream(self, isa: &Isa) -> Option<Store> {
        isa.stream.filter(|_| self.direction == Direction::Pack)
    }

    /// Where an element lies in `pattern`, as whole strides and then bytes.
    fn address(self, pattern: Pattern, token: usize, channel: usize) -> program::Address {
        let (strides, elements) = pattern.locate(token, channel);
        (strides, elements * self.size)
    }

    fn checked(self, network: &Network, isa: &Isa, streams: bool) -> Program {
        let program = program::unroll(self, network, streams);
        assert!(check::is_correct(&program, isa.lanes), "wrong {} network for {self:?}", isa.name);
        program
    }
}

/// The Rust source of an instruction set's patches, and of the table that lists them.
pub fn rust(isa: &Isa) -> String {
    let programs = Spec::all().into_iter().map(|spec| {
        let network = derive::network(spec, isa);
        (spec.checked(&network, isa, false), spec.stream(isa).map(|_| spec.checked(&network, isa, true)))
    });
    emit::rust_module(isa, &Vec::from_iter(programs))
}

/// The networks of the `amx` backend as C. Each takes what two tiles hold: 32 by 32 elements of two bytes.
pub fn amx_header() -> String {
    let specs = Spec::all().into_iter().filter(|spec| spec.size == 2);
    let network = |spec| Network { token_bits: 5, channel_bits: 5, ..derive::network(spec, &isa::AMX) };
    specs.map(|spec| emit::c_function(&isa::AMX, &spec.checked(&network(spec), &isa::AMX, false))).collect()
}
