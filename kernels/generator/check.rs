//! Running a program on labelled bytes.

use std::collections::BTreeMap;

use super::program::{Address, Program, Step};

const LANE: usize = 16;

/// A byte's token, channel and position in its element.
type Label = (usize, usize, usize);

/// Whether the program puts each byte of the patch in its place, and touches nothing outside it. Its stores must
/// also be aligned within the patch, as streaming needs.
pub fn is_correct(program: &Program, lanes: usize) -> bool {
    let [source, expected] = program.spec.sides().map(|pattern| {
        let mut memory = BTreeMap::<Address, Label>::new();
        for (token, channel) in (0..program.tokens).flat_map(|t| (0..program.channels).map(move |c| (t, c))) {
            let (strides, start) = program.spec.address(pattern, token, channel);
            memory
                .extend((0..program.spec.size).map(|byte| ((strides, start + byte), (token, channel, byte))));
        }
        memory
    });
    run(&program.steps, &source, lanes * LANE) == Some(expected)
}

fn run(steps: &[Step], source: &BTreeMap<Address, Label>, width: usize) -> Option<BTreeMap<Address, Label>> {
    let mut written = BTreeMap::new();
    let mut vectors: Vec<Vec<Label>> = Vec::new();
    for step in steps {
        let mut vector = Vec::new();
        match *step {
            Step::Load(ref fragments) => {
                for &(strides, start) in fragments {
                    for byte in start..start + width / fragments.len() {
                        vector.push(*source.get(&(strides, byte))?);
                    }
                }
            }
            Step::Zip { bytes, high, a, b } => {
                for half in (0..width).step_by(LANE).map(|lane| lane + usize::from(high) * LANE / 2) {
                    for unit in (half..half + LANE / 2).step_by(bytes) {
                        vector.extend([a, b].iter().flat_map(|&input| &vectors[input][unit..unit + bytes]));
                    }
                }
            }
            Step::Pick { ref lanes, a, b } => {
                let both = [&vectors[a][..], &vectors[b]].concat();
                vector.extend(lanes.iter().flat_map(|lane| &both[lane * LANE..][..LANE]));
            }
            Step::Store((_, start), _) if !start.is_multiple_of(width) => return None,
            Step::Store((strides, start), input) => {
                written.extend((start..).map(|byte| (strides, byte)).zip(vectors[input].iter().copied()));
            }
        }
        vectors.push(vector);
    }
    Some(written)
}
