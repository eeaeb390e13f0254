//! Calls that may or may not be valid: a valid one, with some of its numbers changed.
//!
//! Nearly valid calls get past the first checks, which arbitrary numbers almost never do.

use kvpack::{Cast, DType, Layout, Order, Rotary, Shape, Strides};

use crate::choices::Choices;
use crate::generate::draw_any;
use crate::{Cache, Case, Form, List, Target};

impl Case {
    /// The doubtful call that `bytes` stand for.
    pub fn doubtful(bytes: &[u8]) -> Self {
        let (faults, valid) = bytes.split_at(bytes.len().min(48));
        let mut case = draw_any(&mut Choices::new(valid));
        let choices = &mut Choices::new(faults);
        let strides = [case.source.plain_strides(), case.destination.plain_strides()];
        for _ in 0..choices.pick(&[1, 1, 2, 3, 6]) {
            damage(choices, &mut case, strides);
        }
        if case.in_place {
            case.shortfalls[1] = 0;
        }
        case
    }
}

fn damage(choices: &mut Choices, case: &mut Case, strides: [[Strides; 2]; 2]) {
    match choices.within(0..=16) {
        0 | 1 => damage_cache(choices, &mut case.source, strides[0]),
        2 | 3 => damage_cache(choices, &mut case.destination, strides[1]),
        // The same fault on both sides gets past the checks that compare them.
        4 | 5 => {
            let fault = [(); 8].map(|()| choices.within(0..=255) as u8);
            damage_cache(&mut Choices::new(&fault), &mut case.source, strides[0]);
            damage_cache(&mut Choices::new(&fault), &mut case.destination, strides[1]);
        }
        6 | 7 => damage_target(choices, &mut case.target),
        8 => case.tokens = Some(near(choices, case.tokens.unwrap_or(case.destination.shape.block_size))),
        9 => {
            let (heads, first) = case.heads.clone().unwrap_or((0..case.source.shape.heads, 0));
            let mut numbers = [heads.start, heads.end, first];
            change_one(choices, &mut numbers.each_mut());
            case.heads = Some((numbers[0]..numbers[1], numbers[2]));
        }
        10 => case.in_place ^= true,
        11 | 12 => weave(choices, case),
        13 => case.null_blocks[choices.pick(&[0..1, 1..2, 0..2])].fill(Some(near(choices, 0))),
        14 => {
            case.rotary = Some((
                choices.pick(Rotary::ALL),
                choices.one_in(2).then(|| near(choices, case.source.shape.key_dim)),
            ))
        }
        15 => case.head_casts.push(case.cast.unwrap_or(Cast::Round)),
        _ if choices.one_in(2) => case.shortfalls[choices.within(0..=1)] = choices.pick(&[1, 64, usize::MAX]),
        _ => {
            const SCALES: &[f32] =
                &[1.0, 0.0, -1.0, f32::NAN, f32::INFINITY, f32::MAX, f32::MIN_POSITIVE, 1e-40];
            let (key_scale, value_scale) = (choices.pick(SCALES), choices.pick(SCALES));
            case.cast = choices.pick(&[
                None,
                Some(Cast::Round),
                Some(Cast::Quantize { key_scale, value_scale }),
                Some(Cast::Dequantize { key_scale, value_scale }),
                Some(Cast::Rescale { key_scale, value_scale }),
            ]);
            if let (Some(last), Some(cast)) = (case.head_casts.last_mut(), case.cast) {
                *last = cast;
            }
        }
    }
}

/// Replaces the call by one in place on tiny tiles, whose keys and values interleave and step independently.
fn weave(choices: &mut Choices, case: &mut Case) {
    let [blocks, heads, block_size] = [1, 2, 2].map(|usual| choices.pick(&[usual, usual, 1, 2, 3]));
    let dim = choices.pick(&[1, 16]);
    let shape = Shape { blocks, heads, block_size, key_dim: dim, value_dim: dim };
    let (tile, first) = (2 * block_size, choices.within(0..=1));
    let outer = [first, 1 - first].map(|offset| {
        let head = tile * choices.within(1..=3);
        Strides {
            offset: offset * dim,
            block: head * heads * choices.within(1..=2) * dim,
            head: head * dim,
            token: 0,
        }
    });
    for cache in [&mut case.source, &mut case.destination] {
        let steps = choices.pick(&[[2, 2], [1, 3], [3, 1], [1, 1], [2, 4]]);
        let form = Form::Strided([0, 1].map(|half| Strides { token: steps[half] * dim, ..outer[half] }));
        *cache = Cache { shape, form, layout: Layout::Plain, ..*cache };
    }
    (case.in_place, case.heads, case.tokens) = (true, None, None);
    case.target = Target::Blocks(vec![choices.within(0..=blocks - 1)]);
}

fn damage_cache(choices: &mut Choices, cache: &mut Cache, original: [Strides; 2]) {
    match choices.within(0..=7) {
        0 => cache.dtype = choices.pick(DType::ALL),
        1 => cache.layout = choices.pick(Layout::ALL),
        2 => {
            let form = choices.pick::<fn(_) -> _>(&[Form::Fused, Form::Split, Form::Paired, Form::Separate]);
            cache.form = form(choices.pick(&[Order::HeadMajor, Order::TokenMajor]));
        }
        3 | 4 => {
            let Shape { blocks, heads, block_size, key_dim, value_dim } = &mut cache.shape;
            change_one(choices, &mut [blocks, heads, block_size, key_dim, value_dim]);
        }
        _ => {
            let (form, mut halves): (fn(_) -> _, _) = match cache.form {
                Form::Strided(halves) => (Form::Strided, halves),
                Form::SeparateStrided(halves) => (Form::SeparateStrided, halves),
                Form::Separate(_) => (Form::SeparateStrided, original),
                _ => (Form::Strided, original),
            };
            let fault = [(); 4].map(|()| choices.within(0..=255) as u8);
            for Strides { offset, block, head, token } in &mut halves[choices.pick(&[0..1, 1..2, 0..2])] {
                change_one(&mut Choices::new(&fault), &mut [offset, block, head, token]);
            }
            cache.form = form(halves);
        }
    }
}

fn damage_target(choices: &mut Choices, target: &mut Target) {
    match target {
        Target::Blocks(ids) if choices.one_in(4) => *target = Target::Mapped(ids.clone(), ids.clone()),
        Target::Blocks(ids) => damage_list(choices, ids),
        Target::Mapped(sources, _) if choices.one_in(2) => damage_list(choices, sources),
        Target::Mapped(_, targets) => damage_list(choices, targets),
        Target::Slots(slots) => damage_slots(choices, slots),
        Target::Between(source, destination) => match if choices.one_in(2) { source } else { destination } {
            List::Blocks(ids) => damage_list(choices, ids),
            List::Slots(slots) => damage_slots(choices, slots),
        },
    }
}

fn damage_slots(choices: &mut Choices, slots: &mut Vec<i64>) {
    let mut unsigned = slots.iter().map(|&slot| slot as usize).collect();
    damage_list(choices, &mut unsigned);
    *slots = unsigned.into_iter().map(|slot| slot as i64).collect();
}

fn damage_list(choices: &mut Choices, ids: &mut Vec<usize>) {
    match choices.within(0..=3) {
        _ if ids.is_empty() => ids.push(near(choices, 0)),
        0 => ids.push(choices.pick(ids)),
        1 => ids.truncate(ids.len() - 1),
        _ => change_one(choices, &mut ids.iter_mut().collect::<Vec<_>>()),
    }
}

fn change_one(choices: &mut Choices, numbers: &mut [&mut usize]) {
    let number = &mut *numbers[choices.within(0..=numbers.len() - 1)];
    *number = near(choices, *number);
}

/// A neighbour of `number`, or a value at which arithmetic overflows.
fn near(choices: &mut Choices, number: usize) -> usize {
    let (small, power) = (choices.within(0..=70), 1usize << choices.within(28..=usize::BITS as usize - 1));
    choices.pick(&[
        number.wrapping_add(1),
        number.wrapping_sub(1),
        number.wrapping_add(small),
        number.wrapping_mul(2),
        number / 2,
        small,
        0,
        1,
        power,
        power - 1,
        usize::MAX - small,
    ])
}
