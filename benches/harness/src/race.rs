//! Timing backends and floors in turn, so that drift in the machine's speed falls on all alike.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use kvpack::{Backend, Layout};

use crate::floor::{Loop, Span, Team};
use crate::rig::Program;
use crate::{Case, Floor, Machine, Memory, Model, Recipe, Result, Rig, Workload};

/// A cold workload's cache is at least this many times the size of the CPU's.
const CACHE_MARGIN: usize = 4;
/// A hot run is too short to time alone, so this many are averaged.
const HOT_RUNS: u32 = 32;
/// What each thread moves in one trial of a floor's loop, at most.
const TRIAL_BYTES: usize = 24 << 20;

/// What races share: their memory, and the loop that was fastest for each floor.
#[derive(Debug)]
pub struct Bench {
    memory: Memory,
    cpu_cache_bytes: usize,
    loops: HashMap<Conditions, Loop>,
}

/// What the choice of a floor's loop depends on.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Conditions {
    floor: Floor,
    threads: usize,
    hot: bool,
    log_bytes: u32,
}

/// Verified backends and their floors, ready to be timed on one recipe.
#[derive(Debug)]
pub struct Race<'b> {
    rig: Rig<'b>,
    /// The floors, then the backends.
    runners: Vec<(Entrant, Runner)>,
    team: Team,
    threads: usize,
    hot: bool,
}

#[derive(Debug)]
enum Runner {
    Loop(Loop),
    Program(Program),
}

/// Something that is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entrant {
    /// The fastest loop for a floor.
    Floor(Floor),
    /// kvpack.
    Backend(Backend),
}

/// How often each entrant runs.
#[derive(Clone, Copy, Debug)]
pub enum Rounds {
    /// This many times.
    Exactly(usize),
    /// This many times, and more if the runs are short.
    AtLeast(usize),
}

/// The times of one entrant's runs.
#[derive(Clone, Debug)]
pub struct Timing {
    /// What ran.
    pub entrant: Entrant,
    /// For a floor, the loop that was fastest.
    pub floor_loop: Option<String>,
    /// How often it ran.
    pub rounds: usize,
    /// The median time.
    pub median: Duration,
    /// The range of the middle half of the times, as a share of the median.
    pub spread: f64,
}

/// The touch floor, for memory that a benchmark lays out itself.
#[derive(Clone, Copy, Debug)]
pub struct Touch(Loop);

impl Bench {
    /// A bench whose cold workloads do not fit a last-level cache of this size.
    pub fn new(cpu_cache_bytes: usize) -> Self {
        Self { memory: Memory::default(), cpu_cache_bytes, loops: HashMap::new() }
    }

    /// Lays out the recipe, verifies each backend on it, and finds the fastest loop for each floor.
    pub fn prepare(
        &mut self,
        recipe: Recipe,
        workload: &Workload,
        backends: &[Backend],
        threads: usize,
    ) -> Result<Race<'_>> {
        let (attends, [from, to], hot) = (recipe.queries.is_some(), recipe.dtypes(), workload.hot);
        let floors = if attends { &[Floor::Read] } else { Floor::of(recipe.overwrites()) };
        let token_bytes = recipe.token_bytes().into_iter().fold(usize::MAX, usize::min) * workload.layers;
        let cold = if hot { 0 } else { CACHE_MARGIN * self.cpu_cache_bytes / token_bytes.max(1) };
        let workload = Workload { capacity: workload.capacity.max(cold), ..*workload };

        let mut rig = Rig::new(&mut self.memory, recipe, &workload)?;
        if attends || from != to {
            rig.use_typical_values();
        }
        let programs = backends.iter().map(|&backend| rig.program(backend)).collect::<Result<Vec<_>>>()?;
        rig.verify(&programs, threads)?;

        let log_bytes = rig.bytes().min(TRIAL_BYTES).ilog2();
        let mut race = Race { rig, runners: Vec::new(), team: Team::new(threads)?, threads, hot };
        for &floor in floors {
            let conditions = Conditions { floor, threads, hot, log_bytes };
            let fastest = *self.loops.entry(conditions).or_insert_with(|| race.fastest_loop(floor));
            race.runners.push((Entrant::Floor(floor), Runner::Loop(fastest)));
        }
        race.runners.extend(
            programs
                .into_iter()
                .map(|program| (Entrant::Backend(program.backend()), Runner::Program(program))),
        );
        Ok(race)
    }
}

impl Race<'_> {
    /// The bytes of one run, counted once, on the larger side.
    pub fn bytes(&self) -> usize {
        self.rig.bytes()
    }

    /// The bytes of the cache that the blocks are drawn from, on the larger side.
    pub fn cache_bytes(&self) -> usize {
        self.rig.cache_bytes()
    }

    /// Times one run, on fresh blocks, of an entrant that was prepared.
    fn time(&mut self, entrant: Entrant) -> Result<Duration> {
        let draw = self.rig.draw();
        match &self.runners.iter().find(|(each, _)| *each == entrant).expect("it was prepared").1 {
            Runner::Loop(fastest) => {
                let spans = self.rig.spans(&draw);
                Ok(self.time_loop(*fastest, &spans))
            }
            Runner::Program(program) => time(self.hot, || self.rig.run(program, &draw, self.threads)),
        }
    }

    /// Times all the entrants, taking turns. The floors come first in the result.
    pub fn run(&mut self, rounds: Rounds) -> Result<Vec<Timing>> {
        let (least, most) = match rounds {
            Rounds::Exactly(rounds) => (rounds, rounds),
            Rounds::AtLeast(rounds) => (rounds, 101),
        };
        let count = self.runners.len();
        let deadline = Instant::now() + Duration::from_millis(200) * count as u32;
        let (mut times, mut order) = (vec![Vec::new(); count], Vec::from_iter(0..count));
        let mut rng = fastrand::Rng::with_seed(0);
        while times[0].len() < least.max(1) || (times[0].len() < most && Instant::now() < deadline) {
            // A run inherits the dirty cache lines of the one before, so the order must favour nobody.
            rng.shuffle(&mut order);
            for &index in &order {
                times[index].push(self.time(self.runners[index].0)?);
            }
        }
        let timing = |(&(entrant, ref runner), mut times): (&(Entrant, Runner), Vec<Duration>)| {
            times.sort_unstable();
            let rounds = times.len();
            let median = (times[(rounds - 1) / 2] + times[rounds / 2]) / 2;
            let spread = (times[rounds - 1 - rounds / 4] - times[rounds / 4]).div_duration_f64(median);
            let floor_loop =
                if let Runner::Loop(fastest) = runner { Some(fastest.to_string()) } else { None };
            Timing { entrant, floor_loop, rounds, median, spread }
        };
        Ok(self.runners.iter().zip(times).map(timing).collect())
    }

    /// Times the candidates in heats, each of which drops the slower half.
    fn fastest_loop(&mut self, floor: Floor) -> Loop {
        let mut field: Vec<_> = Loop::candidates(floor).into_iter().map(|each| (each, Vec::new())).collect();
        let mut unused = Vec::new();
        while field.len() > 1 {
            for index in (0..field.len()).cycle().take(3 * field.len()) {
                let spans = self.trial_spans(&mut unused);
                let (candidate, times) = &mut field[index];
                times.push(self.time_loop(*candidate, &spans));
            }
            field.iter_mut().for_each(|(_, times)| times.sort_unstable());
            // Disturbances only ever slow a trial, so the faster ones tell more.
            field.sort_by_key(|(_, times)| times[times.len() / 4]);
            field.truncate(field.len().div_ceil(2));
        }
        field[0].0
    }

    /// A whole request or, of a large one, the next part.
    fn trial_spans(&mut self, unused: &mut Vec<Span>) -> Vec<Span> {
        let count = |spans: &[Span]| (TRIAL_BYTES * self.team.threads()).div_ceil(spans[0].len);
        if unused.is_empty() || unused.len() < count(unused) {
            let draw = self.rig.draw();
            *unused = self.rig.spans(&draw);
        }
        unused.drain(..count(unused).min(unused.len())).collect()
    }

    fn time_loop(&self, candidate: Loop, spans: &[Span]) -> Duration {
        let Ok(time) = time::<Infallible>(self.hot, || {
            // SAFETY: the spans are distinct blocks of the rig's memory, which nothing has used since they
            // were made. Read and touch are floors only in place, and the copies only between different blocks.
            unsafe { self.team.run(candidate, spans) };
            Ok(())
        });
        time
    }
}

impl Touch {
    /// The loop that a race finds for packing the workload in place, on one thread.
    pub fn tuned(workload: &Workload) -> Result<Self> {
        let mut bench = Bench::new(Machine::detect().last_level_bytes(1));
        bench.prepare(
            Case::PACK_IN_PLACE.recipe(Model::QWEN3, Layout::Vec, workload.tokens),
            workload,
            &[],
            1,
        )?;
        Ok(Self(bench.loops.into_values().next().expect("touch is the one floor in place")))
    }

    /// Inverts `len` bytes at each address.
    ///
    /// # Safety
    ///
    /// The blocks must be writable and distinct, and nothing else may use them.
    pub unsafe fn run(self, blocks: impl Iterator<Item = *mut u8>, len: usize) {
        let spans: Vec<_> = blocks.map(|to| Span { from: to, to, len }).collect();
        // SAFETY: the caller's promise.
        unsafe { self.0.run(&spans) }
    }
}

impl Entrant {
    /// The name of the floor or backend.
    pub fn name(self) -> &'static str {
        match self {
            Self::Floor(floor) => floor.name(),
            Self::Backend(backend) => backend.name(),
        }
    }
}

impl Timing {
    /// This entrant's speed as a share of the other's: the ratio of the medians.
    pub fn speed_over(&self, other: &Self) -> f64 {
        other.median.div_duration_f64(self.median)
    }

    /// The median speed of runs of this size.
    pub fn gigabytes_per_second(&self, bytes: usize) -> f64 {
        bytes as f64 / self.median.as_secs_f64() / 1e9
    }
}

fn time<E>(hot: bool, mut run: impl FnMut() -> Result<(), E>) -> Result<Duration, E> {
    if hot {
        // The entrant before may have streamed the block out of the caches.
        run()?;
    }
    let runs = if hot { HOT_RUNS } else { 1 };
    let start = Instant::now();
    (0..runs).try_for_each(|_| run())?;
    Ok((start.elapsed() / runs).max(Duration::from_nanos(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timed_run_that_is_refused_is_an_error() {
        let (mut bench, recipe) = (Bench::new(0), Case::PACK.recipe(Model::QWEN3, Layout::Vec, 1));
        let too_large = recipe.plan(recipe.formats(4096).unwrap(), Backend::Portable).unwrap();
        let mut race = bench.prepare(recipe, &Workload::HOT, &[Backend::Portable], 1).unwrap();
        race.runners.last_mut().unwrap().1 = Runner::Program(Program::Plan(too_large.into()));
        assert!(matches!(race.run(Rounds::Exactly(1)), Err(crate::Error::Refused(_))));
    }
}
