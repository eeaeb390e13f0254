//! Running a schedule on labelled lanes, which are quarters of cache lines.

use super::geometry::{Geometry, Memory, Step};

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Free,
    /// What this lane of the source held.
    Unread(u32),
    Written,
}

/// Whether each step finds its cell as the source had it, and writes only where nothing is still needed, not even by
/// itself; and whether in the end the whole destination is written.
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
    use super::super::derive;
    use super::*;
    use crate::engine::side::Side;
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
                    assert!(is_correct(&geometry, &derive::steps(&geometry)), "{geometry:?}");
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
            let saved = derive::steps(&geometry).into_iter().filter(|step| step.to == Memory::Scratch);
            assert!(
                saved.map(|step| step.cell.tokens.len() * step.cell.channels.len()).sum::<usize>()
                    <= 64 * 128
            );
        }
    }

    #[test]
    fn a_step_that_is_left_out_repeated_or_early_is_caught() {
        for (_, geometry) in geometries(64, 128, true) {
            let steps = derive::steps(&geometry);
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
