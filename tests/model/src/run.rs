//! Running a case through kvpack, and comparing the result with the oracle's.

use std::collections::BTreeMap;

use kvpack::offload::DryRun;
use kvpack::{Backend, Buffer, BufferMut, Job, Piece, Plan};

use crate::cache::size;
use crate::numbers::read;
use crate::oracle::{Contents, Oracle};
use crate::requests::moves;
use crate::{Cache, Case, Guarded, Placement, Runner, buffer, buffer_mut};

/// A buffer that should have more elements gets only a few, which kvpack must find too short.
const MOST_ELEMENTS: usize = 1 << 22;

/// The two things that kvpack may do with a call.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// It wrote the oracle's bytes and no others.
    Ran,
    /// It gave this error and wrote nothing.
    Refused(kvpack::Error),
}

impl Case {
    /// Runs the call on each backend, all of which must do the same. An error says what kvpack did wrong.
    pub fn outcome(&self, backends: &[Backend]) -> Result<Outcome, String> {
        let mut layers = None;
        let mut outcomes = Vec::new();
        for &backend in backends {
            outcomes.push(match self.plan(backend) {
                Err(error) => Outcome::Refused(error),
                Ok(plan) => {
                    let layers = layers.get_or_insert_with(|| Layers::new(self));
                    layers.compare(self, &plan).map_err(|fault| format!("{backend}: {fault}"))?
                }
            });
        }
        // As text, since an error may hold a scale that is NaN.
        outcomes.dedup_by_key(|outcome| format!("{outcome:?}"));
        match &outcomes[..] {
            [agreed] => Ok(agreed.clone()),
            _ => Err(format!("the backends disagree: {outcomes:?}")),
        }
    }

    /// Runs a valid call on each backend. An error says what kvpack did wrong.
    pub fn check(&self, backends: &[Backend]) -> Result<(), String> {
        match self.outcome(backends)? {
            Outcome::Ran => Ok(()),
            Outcome::Refused(error) => Err(refused(error)),
        }
    }

    /// Like [`check`](Self::check), but panics with the whole case.
    #[track_caller]
    pub fn assert_right(&self, backend: Backend) {
        if let Err(fault) = self.check(&[backend]) {
            panic!("{fault}\n{self:#?}");
        }
    }

    /// Whether a dry run names each slot that a valid call out of place writes, once, and with its last source.
    pub fn check_moves(&self) -> Result<(), String> {
        let addresses = |cache: &Cache, first: usize| {
            let buffers = cache.buffer_lens().into_iter().zip((first..).map(|index| index << 28));
            Vec::from_iter(buffers.map(|(len, start)| start..start + len * size(cache.dtype)))
        };
        let (source, destination) = (addresses(&self.source, 0), addresses(&self.destination, 2));
        let resolved = self.plan(Backend::Scalar).and_then(|plan| {
            DryRun::new(self.request())
                .add(&plan, Some(&source), &destination)?
                .expect("a new layer")
                .to_vec()
        });
        let mut found = Vec::new();
        for run in resolved.map_err(refused)? {
            found.extend((0..run.len).map(|at| (run.destination + at, run.source.map(|slot| slot + at))));
        }
        found.sort_unstable();
        let expected = Vec::from_iter(BTreeMap::from_iter(moves(self)?));
        if found == expected { Ok(()) } else { Err(format!("the moves are {found:?}, not {expected:?}")) }
    }

    /// The cache that sizes the written memory.
    fn written(&self) -> &Cache {
        if self.in_place { &self.source } else { &self.destination }
    }
}

/// Runs valid calls as the layers of one job, with the request and the runner of the first.
pub fn check_as_one_job(calls: &[(Case, Backend)]) -> Result<(), String> {
    let mut prepared = Vec::new();
    for (case, backend) in calls {
        let layers = Layers::new(case);
        prepared.push((case, case.plan(*backend).map_err(refused)?, Memory::new(case, &layers), layers));
    }
    let mut job = Job::new(calls[0].0.request());
    for (_, plan, memory, _) in &mut prepared {
        memory.add_to(&mut job, plan).map_err(refused)?;
    }
    finish(job, calls[0].0.runner);
    prepared.iter().try_for_each(|(case, _, memory, layers)| layers.verify(case, &Outcome::Ran, memory))
}

/// The oracle's result for a valid call, kept because it takes far longer than the call.
pub struct Reference {
    layers: Layers,
    /// That of the last check, if it passed. Mapping new pages also takes longer than the call.
    memory: Option<([Placement; 2], Memory)>,
}

impl Reference {
    /// Works out what `case` must write.
    pub fn new(case: &Case) -> Self {
        Self { layers: Layers::new(case), memory: None }
    }

    /// Like [`Case::check`]. `case` may differ from the reference's in its stores, prefetching, runner and placements.
    pub fn check(&mut self, case: &Case, backend: Backend) -> Result<(), String> {
        let plan = case.plan(backend).map_err(refused)?;
        let mut memory = match self.memory.take().filter(|(placements, _)| *placements == case.placements) {
            Some((_, memory)) => memory.refilled(&self.layers),
            None => Memory::new(case, &self.layers),
        };
        memory.run(case, &plan).map_err(refused)?;
        self.layers.verify(case, &Outcome::Ran, &memory)?;
        self.memory = Some((case.placements, memory));
        Ok(())
    }
}

fn refused(error: kvpack::Error) -> String {
    format!("a valid call was refused: {error}")
}

/// The contents of every layer.
struct Layers {
    sources: Vec<Contents>,
    before: Vec<Contents>,
    /// Or the rule that the call breaks.
    after: Result<Vec<Contents>, &'static str>,
}

impl Layers {
    fn new(case: &Case) -> Self {
        let fill = |cache: &Cache, side: usize| -> Vec<Contents> {
            let mut lens = cache.buffer_lens();
            let last = lens.last_mut().expect("a cache has a buffer");
            *last = last.saturating_sub(case.shortfalls[side]);
            let buffer = |layer, index: usize| {
                let len = if lens[index] > MOST_ELEMENTS { 1000 } else { lens[index] };
                case.values.bytes(cache.dtype, len, layer * 4 + side * 2 + index)
            };
            (0..case.layers)
                .map(|layer| (0..lens.len()).map(|index| buffer(layer, index)).collect())
                .collect()
        };
        let sources = fill(&case.source, 0);
        let before = if case.in_place { sources.clone() } else { fill(&case.destination, 1) };
        let fits = |cache: &Cache| cache.buffer_lens().iter().all(|&len| len <= MOST_ELEMENTS);
        let oracle = match fits(&case.source) && fits(&case.destination) {
            true => Oracle::new(case),
            false => Err("a buffer is short"),
        };
        let after = oracle.map(|oracle| {
            let mut after = before.clone();
            sources.iter().zip(&mut after).for_each(|(source, after)| oracle.apply(source, after));
            after
        });
        Self { sources, before, after }
    }

    fn compare(&self, case: &Case, plan: &Plan) -> Result<Outcome, String> {
        let mut memory = Memory::new(case, self);
        let outcome = memory.run(case, plan).map_or_else(Outcome::Refused, |()| Outcome::Ran);
        self.verify(case, &outcome, &memory).map(|()| outcome)
    }

    fn verify(&self, case: &Case, outcome: &Outcome, memory: &Memory) -> Result<(), String> {
        let expected = match (outcome, &self.after) {
            (Outcome::Refused(_), _) => &self.before,
            (Outcome::Ran, Ok(after)) => after,
            (Outcome::Ran, Err(rule)) => return Err(format!("the call was accepted, but {rule}")),
        };
        for (layer, (found, expected)) in memory.destinations.iter().zip(expected).enumerate() {
            for (buffer, (found, expected)) in found.iter().zip(expected).enumerate() {
                if let Some(fault) = difference(found, expected, size(case.written().dtype)) {
                    return Err(format!("{outcome:?}, and in buffer {buffer} of layer {layer} {fault}"));
                }
            }
        }
        Ok(())
    }
}

/// The buffers of every layer.
struct Memory {
    /// Empty in place.
    sources: Vec<Vec<Guarded>>,
    destinations: Vec<Vec<Guarded>>,
}

impl Memory {
    fn new(case: &Case, layers: &Layers) -> Self {
        let mut sources =
            place(if case.in_place { &[] } else { &layers.sources }, &case.source, case.placements[0]);
        sources.iter_mut().flatten().for_each(Guarded::make_read_only);
        Self { sources, destinations: place(&layers.before, case.written(), case.placements[1]) }
    }

    /// The sources are read-only, so they are as they were.
    fn refilled(mut self, layers: &Layers) -> Self {
        for (buffer, before) in self.destinations.iter_mut().flatten().zip(layers.before.iter().flatten()) {
            buffer.bytes_mut().copy_from_slice(before);
        }
        self
    }

    fn layers(&mut self) -> impl Iterator<Item = (Option<Buffer<'_>>, BufferMut<'_>)> {
        let mut sources = self.sources.iter().map(|source| buffer(source));
        self.destinations.iter_mut().map(move |destination| (sources.next(), buffer_mut(destination)))
    }

    fn add_to<'a>(&'a mut self, job: &mut Job<'a>, plan: &'a Plan) -> kvpack::Result<()> {
        self.layers().try_for_each(|(source, destination)| match source {
            Some(source) => job.add(plan, source, destination),
            None => job.add_in_place(plan, destination),
        })
    }

    fn run(&mut self, case: &Case, plan: &Plan) -> kvpack::Result<()> {
        if let Runner::Plan = case.runner {
            return self.layers().try_for_each(|(source, destination)| match source {
                Some(source) => plan.run(source, destination, case.request()),
                None => plan.run_in_place(destination, case.request()),
            });
        }
        let mut job = Job::new(case.request());
        self.add_to(&mut job, plan).map(|()| finish(job, case.runner))
    }
}

fn place(layers: &[Contents], cache: &Cache, placement: Placement) -> Vec<Vec<Guarded>> {
    let guard = |bytes: &Vec<u8>| {
        let mut guarded = Guarded::new(bytes.len(), size(cache.dtype), placement);
        guarded.bytes_mut().copy_from_slice(bytes);
        guarded
    };
    layers.iter().map(|buffers| buffers.iter().map(guard).collect()).collect()
}

fn difference(found: &Guarded, expected: &[u8], size: usize) -> Option<String> {
    if found.bytes() == expected {
        return (!found.canaries_intact()).then(|| "bytes outside the buffer changed".to_owned());
    }
    let pair = |at| (at, read(found.bytes(), size, at), read(expected, size, at));
    let mut wrong = (0..expected.len() / size).map(pair).filter(|(_, found, expected)| found != expected);
    let (at, found, expected) = wrong.next()?;
    Some(format!("element {at} is {found:#x}, not {expected:#x}; {} more are wrong", wrong.count()))
}

fn finish(job: Job, runner: Runner) {
    match runner {
        Runner::Plan | Runner::Job => job.run(),
        Runner::Pieces(count) => job.split(count).into_iter().rev().for_each(Piece::run),
        Runner::OwnThreads(count) => std::thread::scope(|scope| {
            for piece in job.split(count) {
                scope.spawn(|| piece.run());
            }
        }),
        Runner::Pool(threads) => job.run_on_threads(threads),
    }
}
