//! Unrolling a network into straight-line code.

use super::Spec;
use super::derive::{Bit, Kind, Network};

/// Whole strides, then bytes.
pub type Address = (usize, usize);

/// Each step but a store makes a vector, which later steps name by the step's position.
pub enum Step {
    Load(Vec<Address>),
    Zip { bytes: usize, high: bool, a: usize, b: usize },
    Pick { lanes: Vec<usize>, a: usize, b: usize },
    Store(Address, usize),
}

pub struct Program {
    pub spec: Spec,
    pub tokens: usize,
    pub channels: usize,
    pub steps: Vec<Step>,
}

/// Streaming stores must fill each line in turn. Without that, fewer vectors are live at once.
pub fn unroll(spec: Spec, network: &Network, streams: bool) -> Program {
    let [source, destination] = spec.sides();
    let address = |pattern, set: &[Bit]| {
        let index = |axis: fn(usize) -> Bit| (0..8).filter(|&n| set.contains(&axis(n))).map(|n| 1 << n).sum();
        spec.address(pattern, index(Bit::Token), index(Bit::Channel))
    };

    // The bits that select a vector. Those that no round touches go last, which finishes one group of
    // vectors before the next is loaded and so keeps few registers live.
    let patch = (0..network.channel_bits).map(Bit::Channel).chain((0..network.token_bits).map(Bit::Token));
    let (shuffled, untouched): (Vec<_>, Vec<_>) =
        patch.filter(|bit| !network.loaded.contains(bit)).partition(|bit| {
            (streams && network.line.contains(bit)) || network.rounds.iter().any(|round| round.enters == *bit)
        });

    let mut steps = Vec::new();
    for group in subsets(&untouched) {
        let mut selectors = shuffled.clone();
        let mut vectors = Vec::new();
        for vector in subsets(&selectors) {
            let fragments = subsets(&network.loaded[network.consecutive..]);
            let fragments =
                fragments.map(|fragment| address(source, &[&group[..], &vector, &fragment].concat()));
            vectors.push(push(&mut steps, Step::Load(fragments.collect())));
        }
        for round in &network.rounds {
            let position =
                selectors.iter().position(|&bit| bit == round.enters).expect("it selects a vector");
            selectors[position] = round.leaves;
            for low in (0..vectors.len()).filter(|index| index >> position & 1 == 0) {
                let (a, b) = (vectors[low], vectors[low | 1 << position]);
                for high in [false, true] {
                    let step = match &round.kind {
                        Kind::Zip(at) => Step::Zip { bytes: 1 << at, high, a, b },
                        Kind::Pick(before, after) => {
                            let inputs = [&before[..], &[round.enters]].concat();
                            let lanes = subsets(after).map(|mut set| {
                                set.extend(high.then_some(round.leaves));
                                subsets(&inputs).position(|input| same(&input, &set)).expect("same bits")
                            });
                            Step::Pick { lanes: lanes.collect(), a, b }
                        }
                    };
                    vectors[low | usize::from(high) << position] = push(&mut steps, step);
                }
            }
        }
        let addresses =
            subsets(&selectors).map(|vector| address(destination, &[&group[..], &vector].concat()));
        let mut stores: Vec<_> = addresses.zip(vectors).collect();
        stores.sort_unstable();
        steps.extend(stores.into_iter().map(|(address, vector)| Step::Store(address, vector)));
    }
    Program { spec, tokens: 1 << network.token_bits, channels: 1 << network.channel_bits, steps }
}

fn push(steps: &mut Vec<Step>, step: Step) -> usize {
    steps.push(step);
    steps.len() - 1
}

/// For each number from 0 up, the bits that are set in it.
fn subsets(bits: &[Bit]) -> impl Iterator<Item = Vec<Bit>> {
    (0..1usize << bits.len())
        .map(|number| (0..bits.len()).filter(|n| number >> n & 1 == 1).map(|n| bits[n]).collect())
}

fn same(a: &[Bit], b: &[Bit]) -> bool {
    a.len() == b.len() && a.iter().all(|bit| b.contains(bit))
}
