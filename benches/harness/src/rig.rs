//! A recipe laid out in memory: running it, and comparing the result with the reference.

use fastrand::Rng;
use kvpack::{Attention, Backend, Format, Job, Plan, Request, Tokens};

use crate::deck::Deck;
use crate::floor::Span;
use crate::memory::{PAGE, Pattern, first_difference};
use crate::place::{LINE, Place};
use crate::queries::Step;
use crate::{Error, Lists, Memory, Recipe, Result, Workload};

/// The layers of a source and a destination cache, with guard bytes around every buffer.
#[derive(Debug)]
pub(crate) struct Rig<'m> {
    recipe: Recipe,
    formats: [Format; 2],
    places: [Place; 2],
    /// The bytes of one layer and its guards, on either side.
    stride: usize,
    /// Empty in place.
    source: &'m mut [u8],
    destination: &'m mut [u8],
    /// One layer of the destination, as the reference leaves it.
    expected: &'m mut [u8],
    input: Pattern,
    stale: &'m Pattern,
    decks: [Deck; 2],
    step: Option<Step>,
    rng: &'m mut Rng,
}

/// What runs a recipe on one backend.
#[derive(Debug)]
pub(crate) enum Program {
    Plan(Box<Plan>),
    Attention(Box<Attention>),
}

/// The blocks of one request.
#[derive(Debug)]
pub(crate) struct Draw {
    from: Vec<usize>,
    to: Vec<usize>,
    by_slot: [bool; 2],
    lists: Lists,
}

impl<'m> Rig<'m> {
    /// Lays out the workload's layers.
    pub fn new(memory: &'m mut Memory, recipe: Recipe, workload: &Workload) -> Result<Self> {
        let formats = recipe.formats(workload.capacity)?;
        let places =
            [(0, recipe.from), (1, recipe.to)].map(|(index, side)| Place::new(&formats[index], side.form));
        // A floor moves blocks of the larger element type, on both sides.
        let floor_end = LINE + recipe.cache_bytes(&formats);
        let end = places.iter().map(Place::end).fold(floor_end, usize::max);
        let stride = (end + PAGE).next_multiple_of(PAGE);
        let bytes = stride.saturating_mul(workload.layers);
        let blocks = formats.map(|format| format.shape().blocks);
        let blocks = if recipe.in_place { [blocks[0].min(blocks[1]); 2] } else { blocks };
        Ok(Self {
            source: memory.source.take(if recipe.in_place { 0 } else { bytes })?,
            destination: memory.destination.take(bytes)?,
            expected: memory.expected.take(stride)?,
            input: memory.input.clone(),
            stale: &memory.stale,
            decks: blocks.map(|blocks| Deck::new(blocks, &mut memory.rng)),
            step: recipe.queries.map(|queries| Step::new(formats[1], queries, &mut memory.rng)),
            rng: &mut memory.rng,
            recipe,
            formats,
            places,
            stride,
        })
    }

    pub fn program(&self, backend: Backend) -> Result<Program> {
        Ok(match &self.step {
            Some(step) => Program::Attention(step.attention(backend)?.into()),
            None => Program::Plan(self.recipe.plan(self.formats, backend)?.into()),
        })
    }

    /// Runs one request with each program, and fails if any writes something else than the scalar backend.
    ///
    /// Every byte of the first layer, the last and a random one is compared: the blocks that are not listed,
    /// the guards and the source too. The layers take turns, so that the reference needs memory for only one.
    pub fn verify(&mut self, programs: &[Program], threads: usize) -> Result<()> {
        let draw = self.draw();
        if self.step.is_some() {
            return self.verify_attention(programs, &draw, threads);
        }
        let mut layers = vec![0, self.rng.usize(..self.layers()), self.layers() - 1];
        layers.dedup();
        for layer in layers {
            self.run_reference(&draw, layer)?;
            for program in programs {
                self.reset(layer);
                self.run(program, &draw, threads)?;
                self.compare(layer, program.backend())?;
            }
        }
        Ok(())
    }

    /// Compares the output for the last layer.
    fn verify_attention(&mut self, programs: &[Program], draw: &Draw, threads: usize) -> Result<()> {
        let (reference, last) = (self.program(Backend::Scalar)?, self.layers() - 1);
        let mut output = |program, first_layer| {
            self.run_from(first_layer, program, draw, threads)?;
            Result::<_>::Ok(self.step.as_mut().map(Step::take_output).unwrap_or_default())
        };
        let expected = output(&reference, last)?;
        let tolerance =
            Step::TOLERANCE * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        for program in programs {
            for (index, (found, &expected)) in output(program, 0)?.into_iter().zip(&expected).enumerate() {
                let is_near = (found - expected).abs() <= tolerance;
                if !is_near {
                    return Err(Error::Inexact { backend: program.backend(), index, found, expected });
                }
            }
        }
        Ok(())
    }

    pub fn layers(&self) -> usize {
        self.destination.len() / self.stride
    }

    /// The bytes of one request, on its larger side.
    pub fn bytes(&self) -> usize {
        self.recipe.bytes(self.layers())
    }

    /// The bytes that requests are drawn from, on the larger side.
    pub fn cache_bytes(&self) -> usize {
        self.layers() * self.recipe.cache_bytes(&self.formats)
    }

    pub fn use_typical_values(&mut self) {
        self.input = Pattern::typical(self.formats[0].dtype(), self.rng);
        (0..self.layers()).for_each(|layer| self.reset(layer));
    }

    pub fn draw(&mut self) -> Draw {
        let (recipe, sizes) = (&self.recipe, self.listed_block_sizes());
        let [sources, destinations] = recipe.blocks(sizes);
        let (from, to) = if recipe.in_place {
            let ids = self.decks[1].draw(if recipe.overwrites() { sources } else { 2 * sources }, self.rng);
            (ids[..sources].to_vec(), ids[ids.len() - sources..].to_vec())
        } else {
            (self.decks[0].draw(sources, self.rng), self.decks[1].draw(destinations, self.rng))
        };
        let lists = recipe.lists([from.clone(), to.clone()], sizes, self.rng.usize(..));
        Draw { from, to, by_slot: recipe.by_slot, lists }
    }

    /// Builds and runs the job, as an engine would for each request.
    pub fn run(&mut self, program: &Program, draw: &Draw, threads: usize) -> Result<()> {
        self.run_from(0, program, draw, threads)
    }

    fn run_from(&mut self, layer: usize, program: &Program, draw: &Draw, threads: usize) -> Result<()> {
        let sources = self.source.chunks_exact(self.stride).skip(layer);
        let destinations = self.destination.chunks_exact_mut(self.stride).skip(layer);
        match program {
            Program::Plan(plan) => {
                job(plan, draw.request(), self.places, sources, destinations)?.run_on_threads(threads)
            }
            Program::Attention(attention) => {
                let step = self.step.as_mut().expect("the attention came from it");
                for cache in destinations {
                    step.run(attention, self.places[1].buffer(cache), &draw.to, self.recipe.tokens, threads)?;
                }
            }
        }
        Ok(())
    }

    /// The same blocks for a floor to move, as if both sides were the larger one.
    pub fn spans(&mut self, draw: &Draw) -> Vec<Span> {
        let (sizes, token_bytes) = (self.listed_block_sizes(), self.recipe.larger_token_bytes());
        let offset = |side: usize, ids: &[usize], token: usize| {
            LINE + (ids[token / sizes[side]] * sizes[side] + token % sizes[side]) * token_bytes
        };
        let destination = self.destination.as_mut_ptr();
        let source = if self.recipe.in_place { destination.cast_const() } else { self.source.as_ptr() };
        let mut spans = Vec::new();
        for layer in (0..self.destination.len()).step_by(self.stride) {
            let mut token = 0;
            while token < self.recipe.tokens {
                let tokens =
                    sizes.iter().fold(self.recipe.tokens - token, |n, size| n.min(size - token % size));
                let (from, to) = (offset(0, &draw.from, token), offset(1, &draw.to, token));
                let len = tokens * token_bytes;
                assert!(from.max(to) + len <= self.stride, "a floor's block lies outside its layer");
                spans.push(Span {
                    from: source.wrapping_add(layer + from),
                    to: destination.wrapping_add(layer + to),
                    len,
                });
                token += tokens;
            }
        }
        spans
    }

    /// In place, ids are those of the larger blocks.
    fn listed_block_sizes(&self) -> [usize; 2] {
        let [from, to] = self.formats.map(|format| format.shape().block_size);
        if self.recipe.in_place { [from.max(to); 2] } else { [from, to] }
    }

    fn reset(&mut self, layer: usize) {
        let (bytes, input) = (layer * self.stride..(layer + 1) * self.stride, self.input.of_layer(layer));
        if self.recipe.in_place {
            input.fill(&mut self.destination[bytes]);
        } else {
            input.fill(&mut self.source[bytes.clone()]);
            self.stale.of_layer(layer).fill(&mut self.destination[bytes]);
        }
    }

    fn run_reference(&mut self, draw: &Draw, layer: usize) -> Result<()> {
        self.reset(layer);
        self.expected.copy_from_slice(&self.destination[layer * self.stride..][..self.stride]);
        let plan = self.recipe.plan(self.formats, Backend::Scalar)?;
        let (sources, destinations) =
            (self.source.chunks_exact(self.stride).skip(layer), [&mut *self.expected].into_iter());
        job(&plan, draw.request(), self.places, sources, destinations)?.run();
        Ok(())
    }

    fn compare(&self, layer: usize, backend: Backend) -> Result<()> {
        for (side, place, memory, expected) in [
            ("source", self.places[0], &*self.source, self.input.of_layer(layer).bytes()),
            ("destination", self.places[1], self.destination, self.expected),
        ] {
            let Some(found) = memory.chunks_exact(self.stride).nth(layer) else { continue };
            if let Some((at, expected)) = first_difference(found, expected) {
                let offset = at as isize - place.start as isize;
                return Err(Error::Differs { backend, side, layer, offset, found: found[at], expected });
            }
        }
        Ok(())
    }
}

impl Program {
    pub fn backend(&self) -> Backend {
        match self {
            Self::Plan(plan) => plan.backend(),
            Self::Attention(attention) => attention.backend(),
        }
    }
}

impl Draw {
    fn request(&self) -> Request<'_> {
        let Lists { ids, tokens, null_block } = &self.lists;
        let [from, to] = [0, 1].map(|side| {
            if self.by_slot[side] { Tokens::slots(&ids[side]) } else { Tokens::blocks(&ids[side]) }
        });
        let request = Request::between(from, to);
        let request = tokens.map_or(request, |tokens| request.with_tokens(tokens));
        null_block.map_or(request, |id| request.with_null_block(id))
    }
}

/// A job with a layer for each destination. One without a source is converted in place.
fn job<'a>(
    plan: &'a Plan,
    request: Request<'a>,
    [from, to]: [Place; 2],
    mut sources: impl Iterator<Item = &'a [u8]>,
    destinations: impl Iterator<Item = &'a mut [u8]>,
) -> kvpack::Result<Job<'a>> {
    let mut job = Job::new(request);
    for destination in destinations {
        match sources.next() {
            Some(source) => job.add(plan, from.buffer(source), to.buffer_mut(destination))?,
            None => job.add_in_place(plan, to.buffer_mut(destination))?,
        }
    }
    Ok(job)
}

#[cfg(test)]
mod tests {
    use kvpack::Layout;

    use super::*;
    use crate::{Case, Model};

    const MODEL: Model = Model { heads: 2, block_size: 32, key_dim: 32, value_dim: 32, ..Model::QWEN3 };
    const WORKLOAD: Workload = Workload { layers: 3, capacity: 4096, ..Workload::LONG };

    #[test]
    fn a_plan_for_another_layout_fails_verification() {
        for case in Case::MAIN {
            let mut memory = Memory::default();
            let mut rig = Rig::new(&mut memory, case.recipe(MODEL, Layout::Amx, 64), &WORKLOAD).unwrap();
            let other = case.recipe(MODEL, Layout::Vec, 64);
            let wrong = other.plan(other.formats(WORKLOAD.capacity).unwrap(), Backend::Portable).unwrap();
            rig.verify(&[rig.program(Backend::Portable).unwrap()], 1).unwrap();
            let verdict =
                rig.verify(&[rig.program(Backend::Portable).unwrap(), Program::Plan(wrong.into())], 1);
            assert!(matches!(verdict, Err(Error::Differs { .. })), "{}: {verdict:?}", case.name);
        }
    }

    #[test]
    fn attention_to_another_layout_fails_verification() {
        let mut memories = [(); 2].map(|()| Memory::default());
        let rig =
            |(memory, layout)| Rig::new(memory, Case::ATTEND.recipe(MODEL, layout, 64), &WORKLOAD).unwrap();
        let mut rigs = Vec::from_iter(memories.iter_mut().zip([Layout::Amx, Layout::Vec]).map(rig));
        let programs = Vec::from_iter(rigs.iter().map(|rig| rig.program(Backend::Portable).unwrap()));
        rigs[0].use_typical_values();
        rigs[0].verify(&programs[..1], 1).unwrap();
        assert!(matches!(rigs[0].verify(&programs, 1), Err(Error::Inexact { .. })));
    }

    #[test]
    fn a_layer_that_is_made_from_another_fails_verification() {
        let mut memory = Memory::default();
        let mut rig = Rig::new(&mut memory, Case::PACK.recipe(MODEL, Layout::Vec, 64), &WORKLOAD).unwrap();
        let (plan, draw, stride) =
            (rig.recipe.plan(rig.formats, Backend::Portable).unwrap(), rig.draw(), rig.stride);
        rig.reset(0);
        rig.run_reference(&draw, 1).unwrap();
        for (read, right) in [(1, true), (0, false)] {
            let sources = rig.source.chunks(stride).skip(read);
            let destinations = rig.destination.chunks_mut(stride).skip(1).take(1);
            job(&plan, draw.request(), rig.places, sources, destinations).unwrap().run();
            assert_eq!(rig.compare(1, Backend::Portable).is_ok(), right);
        }
    }

    #[test]
    fn one_changed_bit_is_found_in_a_guard_or_the_source() {
        let mut memory = Memory::default();
        let mut rig = Rig::new(&mut memory, Case::PACK.recipe(MODEL, Layout::Vec, 64), &WORKLOAD).unwrap();
        // The reference is left holding the last layer.
        let (Place { start, len, .. }, last) = (rig.places[1], WORKLOAD.layers - 1);
        for (changed_side, changed) in [("destination", -1), ("destination", len as isize), ("source", 5)] {
            rig.verify(&[rig.program(Backend::Portable).unwrap()], 1).unwrap();
            let memory = if changed_side == "source" { &mut rig.source } else { &mut rig.destination };
            memory[last * rig.stride + start.wrapping_add_signed(changed)] ^= 1;
            let Err(Error::Differs { side, offset, .. }) = rig.compare(last, Backend::Portable) else {
                panic!("missed byte {changed} of the {changed_side}");
            };
            assert_eq!((side, offset), (changed_side, changed));
        }
    }

    #[test]
    fn floors_move_as_many_bytes_as_the_request_has() {
        let mut memory = Memory::default();
        for case in Case::all() {
            let mut rig = Rig::new(&mut memory, case.recipe(MODEL, Layout::Vec, 192), &WORKLOAD).unwrap();
            let draw = rig.draw();
            let mut spans = rig.spans(&draw);
            assert_eq!(spans.iter().map(|span| span.len).sum::<usize>(), rig.bytes(), "{}", case.name);
            spans.sort_by_key(|span| span.to);
            assert!(spans.is_sorted_by(|a, b| a.to.addr() + a.len <= b.to.addr()), "{}", case.name);
        }
    }
}
