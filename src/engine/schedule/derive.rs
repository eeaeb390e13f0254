//! Finding an order of the cells that saves few of them.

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
