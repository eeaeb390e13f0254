//! The flags of `kvpack bench`, and the measurements that they ask for.

use std::num::NonZeroU16;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use kvpack::{Backend, DType, Layout, Stores};
use kvpack_harness::{Case, Model, Recipe, Rounds, Workload};

use crate::host::Host;

const READING: &str = "\
Lists are separated by commas. With no flags it runs every case on one thread, in about 5 GiB of memory.

Each case varies one job, which packs a fused, head-major cache out of place, and its name says what changes. `attend-N`
is decode attention with N query heads for each KV head. benches/harness/src/case.rs defines them all.

The workloads `long`, `medium` and `short` move 9,216 tokens, 1,024 and one block in 28 cold layers. `warm` and `hot`
move 3 MiB and one block again and again. `linear` is `1k`, `10k` and `100k` tokens in 2 layers.

GB/s counts the request's bytes once, on the larger side. ns/token is for one layer. The spread is the range of the
middle half of the times, over the median. A floor moves the same memory without reordering it, and a share of 1 is as
fast. Compare the shares, since a shared machine's own speed drifts.

The JSON has the `machine`, `build`, `date`, `arguments`, `selected` backend, all `backends`, what was `skipped`, and the
`results`. Each result lists its `floors`, with the `loop` that won, and its `backends`, with their `share_of` each.";

#[derive(Debug, clap::Args)]
#[command(args_override_self = true, after_help = READING)]
pub struct Args {
    /// Cases, or groups of them [default: all, or main if workloads are given]
    #[arg(short, long, value_delimiter = ',', value_parser = one_of(cases()))]
    cases: Vec<&'static [Case]>,
    /// Workloads [default: long, medium, short, warm and hot for a main case, long for any other]
    #[arg(short, long, value_delimiter = ',', value_parser = one_of(workloads()))]
    workloads: Vec<&'static [Workload]>,
    /// Packed layouts [default: vec and amx]
    #[arg(short, long, value_delimiter = ',', value_parser = one_of(layouts()))]
    layouts: Vec<Layout>,
    /// Backends [default: all for a main case, with scalar only on hot; otherwise those that kvpack may select]
    #[arg(short, long, value_delimiter = ',')]
    pub backends: Vec<Backend>,
    /// Thread counts, for kvpack and the floors alike
    #[arg(short, long, value_delimiter = ',', default_value = "1")]
    threads: Vec<NonZeroU16>,
    /// Timed runs of each backend and floor [default: at least 5 for a main case, and 3 for any other]
    #[arg(short, long)]
    rounds: Option<NonZeroU16>,
    /// How kvpack writes out of place
    #[arg(long, default_value = "auto", value_parser = one_of(stores()))]
    stores: Stores,
    /// Print the record as JSON, and the table on standard error
    #[arg(long)]
    pub json: bool,

    /// The element type
    #[arg(long, default_value = "bf16", help_heading = "The cache")]
    dtype: DType,
    /// Layers [default: the workload's]
    #[arg(long, help_heading = "The cache")]
    layers: Option<NonZeroU16>,
    /// KV heads
    #[arg(long, default_value = "8", help_heading = "The cache")]
    heads: NonZeroU16,
    /// Tokens in a block
    #[arg(long, default_value = "64", help_heading = "The cache")]
    block_size: NonZeroU16,
    /// Channels in a key
    #[arg(long, default_value = "128", help_heading = "The cache")]
    head_dim: NonZeroU16,
    /// Channels in a value [default: as in a key]
    #[arg(long, help_heading = "The cache")]
    value_dim: Option<NonZeroU16>,
    /// The CPU's last-level cache in MiB, which cold workloads must outgrow [default: detected]
    #[arg(long, value_name = "MIB", help_heading = "The cache")]
    llc: Option<u16>,
}

/// One recipe, timed for some backends beside its floors.
#[derive(Debug)]
pub struct Measurement {
    pub case: &'static str,
    pub workload: Workload,
    pub recipe: Recipe,
    pub backends: Vec<Backend>,
    pub threads: usize,
    pub rounds: Rounds,
}

impl Args {
    pub fn last_level_bytes(&self, host: &Host) -> usize {
        let threads = self.threads.iter().copied().map(count).fold(1, usize::max);
        self.llc.map_or_else(|| host.machine.last_level_bytes(threads), |mib| usize::from(mib) << 20)
    }

    pub fn measurements(&self, host: &Host) -> Vec<Measurement> {
        let everything = self.cases.is_empty() && self.workloads.is_empty();
        let cases = or(
            &self.cases,
            if everything { &[Case::MAIN, Case::SITUATIONS, Case::ATTENTION] } else { &[Case::MAIN] },
        );
        let mut list = Vec::new();
        for case in cases.concat() {
            let main = Case::MAIN.iter().any(|main| main.name == case.name);
            let workloads =
                or(&self.workloads, if main { &[&Workload::STANDARD] } else { &[&[Workload::LONG]] });
            workloads
                .concat()
                .into_iter()
                .for_each(|workload| self.add(&mut list, host, case, workload, main));
        }
        if everything {
            for case in [Case::PACK_IN_PLACE, Case::PACK] {
                Workload::LINEAR
                    .into_iter()
                    .for_each(|workload| self.add(&mut list, host, case, workload, false));
            }
        }
        list
    }

    /// Where the flags are silent, a `main` measurement is thorough and any other is quick.
    fn add(&self, list: &mut Vec<Measurement>, host: &Host, case: Case, workload: Workload, main: bool) {
        let workload = Workload { layers: self.layers.map_or(workload.layers, count), ..workload };
        let backends = match main {
            true => host.available().filter(|&backend| workload.suits(backend)).collect(),
            false => Vec::new(),
        };
        let layouts: &[Layout] =
            if self.dtype.size() == 4 { &[Layout::Vec] } else { &[Layout::Vec, Layout::Amx] };
        let least = Rounds::AtLeast(if main { 5 } else { 3 });
        let rounds = self.rounds.map_or(least, |rounds| Rounds::Exactly(count(rounds)));
        for &layout in or(&self.layouts, layouts) {
            for threads in self.threads.iter().copied().map(count) {
                let recipe =
                    Recipe { stores: self.stores, ..case.recipe(self.model(), layout, workload.tokens) };
                // A case that names its own layout is the same for all of them.
                let key = (case.name, workload, &recipe, threads);
                if list.iter().all(|old| (old.case, old.workload, &old.recipe, old.threads) != key) {
                    // Attention chooses between those two for itself.
                    let may_attend = |backend| {
                        recipe.queries.is_some() && [Backend::Amx, Backend::Avx512].contains(&backend)
                    };
                    let selected = Vec::from_iter(
                        host.available()
                            .filter(|&backend| backend == host.selection.backend || may_attend(backend)),
                    );
                    let wanted = or(&self.backends, or(&backends, &selected));
                    let backends =
                        Backend::ALL.iter().copied().filter(|each| wanted.contains(each)).collect();
                    list.push(Measurement { case: case.name, workload, recipe, backends, threads, rounds });
                }
            }
        }
    }

    fn model(&self) -> Model {
        Model {
            dtype: self.dtype,
            heads: count(self.heads),
            block_size: count(self.block_size),
            key_dim: count(self.head_dim),
            value_dim: count(self.value_dim.unwrap_or(self.head_dim)),
        }
    }
}

fn count(flag: NonZeroU16) -> usize {
    flag.get().into()
}

fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

/// A parser for the given names, which lists them in the help and in its errors.
fn one_of<T: Clone + Send + Sync + 'static>(
    choices: Vec<(&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).map(move |given| {
        choices.iter().find(|(name, _)| *name == given).expect("clap accepts only these names").1.clone()
    })
}

fn cases() -> Vec<(&'static str, &'static [Case])> {
    let each = Case::all().chain(Case::ATTENTION).map(|case| (case.name, std::slice::from_ref(case)));
    [("main", Case::MAIN), ("situations", Case::SITUATIONS), ("attention", Case::ATTENTION)]
        .into_iter()
        .chain(each)
        .collect()
}

fn workloads() -> Vec<(&'static str, &'static [Workload])> {
    let each = Workload::STANDARD.iter().chain(&Workload::LINEAR);
    let each = each.map(|workload| (workload.name, std::slice::from_ref(workload)));
    each.chain([("linear", &Workload::LINEAR[..])]).collect()
}

fn layouts() -> Vec<(&'static str, Layout)> {
    Layout::ALL.iter().map(|&layout| (layout.name(), layout)).collect()
}

fn stores() -> Vec<(&'static str, Stores)> {
    vec![("auto", Stores::Auto), ("cached", Stores::Cached), ("streaming", Stores::Streaming)]
}
