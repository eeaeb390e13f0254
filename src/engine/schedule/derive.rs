//! Finding an order of the cells that saves few of them, and checking it.

use super::geometry::{Cell, Geometry, Memory, Step};

/// A bit for each cell.
type Cells = u64;

fn members(mut cells: Cells) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (cells != 0).then(|| cells.trailing_zeros() as usize)?;
        cells &= cells - 1;
        Some(lowest)
    })
}

/// Moves every cell whose place is clear. When there is none, it saves whatever lets the most move for its size.
pub fn steps(geometry: &Geometry) -> Vec<Step> {
    let cells = geometry.cells();
    let mut owners = vec![None; geometry.lane_count()];
    for (index, cell) in cells.iter().enumerate() {
        geometry.lanes(Memory::Source, cell).for_each(|lane| owners[lane] = Some(index as u8));
    }
    let in_the_way = |cell| {
        geometry
            .lanes(Memory::Destination, cell)
            .filter_map(|lane| owners[lane])
            .fold(0, |all, owner| all | 1 << owner)
    };
    let blockers: Vec<Cells> = cells.iter().map(in_the_way).collect();
    let clear = |waiting, unread: Cells| -> Cells {
        members(waiting).filter(|&cell| blockers[cell] & unread == 0).map(|cell| 1 << cell).sum()
    };
    let size =
        |set| members(set).map(|cell| cells[cell].tokens.len() * cells[cell].channels.len()).sum::<usize>();

    let mut waiting: Cells = (0..cells.len()).map(|cell| 1 << cell).sum();
    let (mut unread, mut steps) = (waiting, Vec::new());
    while waiting != 0 {
        let wave = clear(waiting, unread);
        if wave != 0 {
            push(&mut steps, &cells, wave & unread, Memory::Source, Memory::Destination);
            push(&mut steps, &cells, wave & !unread, Memory::Scratch, Memory::Destination);
            (waiting, unread) = (waiting & !wave, unread & !wave);
            continue;
        }
        let worth = |saved: Cells| {
            let (mut waiting, mut left) = (waiting, unread & !saved);
            while let wave @ 1.. = clear(waiting, left) {
                (waiting, left) = (waiting & !wave, left & !wave);
            }
            // The 1 favours the smaller of two that free nothing.
            (size(unread & !saved & !left) + 1) as f32 / size(saved) as f32
        };
        let mut candidates = Vec::new();
        for saved in members(waiting).map(|cell| blockers[cell] & unread) {
            if candidates.iter().all(|&(known, _)| known != saved) {
                candidates.push((saved, worth(saved)));
            }
        }
        let best = candidates.into_iter().reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (saved, _) = best.expect("a cell is waiting");
        push(&mut steps, &cells, saved, Memory::Source, Memory::Scratch);
        unread &= !saved;
    }
    steps
}

/// Adds steps for cells that may move in any order, joining neighbours.
fn push(steps: &mut Vec<Step>, cells: &[Cell], set: Cells, from: Memory, to: Memory) {
    let first = steps.len();
    for mut cell in members(set).map(|index| cells[index].clone()) {
        while let Some(both) = steps[first..].last().and_then(|last| join(&last.cell, &cell)) {
            cell = both;
            steps.pop();
        }
        steps.push(Step { cell, from, to });
    }
}

fn join(a: &Cell, b: &Cell) -> Option<Cell> {
    let beside = a.tokens == b.tokens && a.channels.end == b.channels.start;
    let below = a.channels == b.channels && a.tokens.end == b.tokens.start;
    (a.half == b.half && (beside || below)).then_some(Cell {
        half: a.half,
        tokens: a.tokens.start..b.tokens.end,
        channels: a.channels.start..b.channels.end,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Free,
    /// What this lane of the source held.
    Unread(u32),
    Written,
}

/// Runs the steps on labelled lanes, which are quarters of cache lines.
///
/// Gives whether each step finds its cell as the source had it, and writes only where nothing is still needed, not even
/// by itself; and whether in the end the whole destination is written.
pub fn is_correct(geometry: &Geometry, steps: &[Step]) -> bool {
    let original = |cell| geometry.lanes(Memory::Source, cell).map(|lane| Label::Unread(lane as u32));
    let (halves, mut labels) = (Vec::from_iter(geometry.halves()), vec![Label::Free; geometry.lane_count()]);
    for half in &halves {
        geometry.lanes(Memory::Source, half).for_each(|lane| labels[lane] = Label::Unread(lane as u32));
    }
    for Step { cell, from, to } in steps {
        let [reads, writes] = [from, to].map(|&memory| move || geometry.lanes(memory, cell));
        if !reads().map(|lane| labels[lane]).eq(original(cell))
            || writes().any(|lane| labels[lane] != Label::Free)
        {
            return false;
        }
        reads().for_each(|lane| labels[lane] = Label::Free);
        for (lane, label) in writes().zip(original(cell)) {
            labels[lane] = if *to == Memory::Destination { Label::Written } else { label };
        }
    }
    halves
        .iter()
        .flat_map(|half| geometry.lanes(Memory::Destination, half))
        .all(|lane| labels[lane] == Label::Written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::route::Side;
    use crate::format::{DType, Format, Half, Layout, Order, Shape};
    use crate::pattern::Direction;
    use crate::select::Backend;

    /// Packing and unpacking a fused tile in both x86 layouts, on each backend here.
    fn geometries(block_size: usize, dim: usize, in_place: bool) -> Vec<(Backend, Geometry)> {
        let plain = Format::fused(DType::Bf16, Shape::unpaged(block_size, 1, dim), Order::HeadMajor).unwrap();
        let mut all = Vec::new();
        for backend in [Backend::Amx, Backend::Avx512, Backend::Avx2, Backend::Neon, Backend::Portable] {
            let Ok(kernels) = backend.enable().and_then(|()| backend.kernels()) else { continue };
            let sides =
                |format, direction| Half::BOTH.map(|half| Side::new(kernels, &format, half, direction));
            for packed in [Layout::Vec, Layout::Amx].map(|layout| plain.with_layout(layout).unwrap()) {
                for (from, to) in [(plain, packed), (packed, plain)] {
                    let (source, destination) = (sides(from, Direction::Unpack), sides(to, Direction::Pack));
                    all.push((
                        backend,
                        Geometry::new(&from, &to, source, destination, in_place).expect("it has one"),
                    ));
                }
            }
        }
        all
    }

    #[test]
    fn vllms_shapes_have_schedules() {
        for block_size in [32, 64, 128, 256] {
            for dim in [32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512] {
                for (_, geometry) in
                    [true, false].into_iter().flat_map(|in_place| geometries(block_size, dim, in_place))
                {
                    assert!(is_correct(&geometry, &super::steps(&geometry)), "{geometry:?}");
                }
            }
        }
    }

    #[test]
    fn packing_in_place_saves_under_half_of_the_tile() {
        // The patches of `amx` are four times the size, and `portable` has none.
        let geometries = geometries(64, 128, true).into_iter().step_by(2);
        for (_, geometry) in
            geometries.filter(|(backend, _)| ![Backend::Amx, Backend::Portable].contains(backend))
        {
            let saved = super::steps(&geometry).into_iter().filter(|step| step.to == Memory::Scratch);
            assert!(
                saved.map(|step| step.cell.tokens.len() * step.cell.channels.len()).sum::<usize>()
                    <= 64 * 128
            );
        }
    }

    #[test]
    fn a_step_that_is_left_out_repeated_or_early_is_caught() {
        for (_, geometry) in geometries(64, 128, true) {
            let steps = super::steps(&geometry);
            for index in 0..steps.len() {
                let (mut short, mut long, mut early) = (steps.clone(), steps.clone(), steps.clone());
                short.remove(index);
                long.insert(index, steps[index].clone());
                early[..=index].rotate_right(1);
                assert!(!is_correct(&geometry, &short) && !is_correct(&geometry, &long));
                assert_eq!(is_correct(&geometry, &early), steps[index].to == Memory::Scratch);
            }
        }
    }
}
