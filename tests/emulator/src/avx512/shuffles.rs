//! Instructions that move lanes. A *quarter* is 128 bits, the span of the in-lane shuffles.

use iced_x86::{Mnemonic, Mnemonic::*};

use super::{Operands, Semantics, saturate_signed, saturate_unsigned, signed};
use crate::cpu::Vector;

const QUARTER: usize = 16;

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    Some(match mnemonic {
        Vpunpcklbw => interleave::<1, 0>,
        Vpunpckhbw => interleave::<1, 1>,
        Vpunpcklwd => interleave::<2, 0>,
        Vpunpckhwd => interleave::<2, 1>,
        Vpunpckldq | Vunpcklps => interleave::<4, 0>,
        Vpunpckhdq | Vunpckhps => interleave::<4, 1>,
        Vpunpcklqdq | Vunpcklpd | Vmovlhps => interleave::<8, 0>,
        Vpunpckhqdq | Vunpckhpd => interleave::<8, 1>,
        Vmovhlps => |op| from_two::<8>(op, |lane| (lane == 0, 1)),

        Vpermw => permute::<2>,
        Vpermd | Vpermps => permute::<4>,
        Vpermq | Vpermpd => |op| if op.is_immediate(2) { permute_fours::<8>(op) } else { permute::<8>(op) },
        Vpermt2w => |op| permute_two::<2>(op, 1, 0),
        Vpermt2d | Vpermt2ps => |op| permute_two::<4>(op, 1, 0),
        Vpermt2q | Vpermt2pd => |op| permute_two::<8>(op, 1, 0),
        Vpermi2w => |op| permute_two::<2>(op, 0, 1),
        Vpermi2d | Vpermi2ps => |op| permute_two::<4>(op, 0, 1),
        Vpermi2q | Vpermi2pd => |op| permute_two::<8>(op, 0, 1),

        Vpshufb => shuffle_bytes,
        Vpshufd => permute_fours::<4>,
        Vpshuflw => shuffle_words::<0>,
        Vpshufhw => shuffle_words::<1>,
        Vpermilps => permute_singles,
        Vpermilpd => permute_doubles,
        Vmovsldup => |op| from_one::<4>(op, |lane| lane & !1),
        Vmovshdup => |op| from_one::<4>(op, |lane| lane | 1),
        Vmovddup => |op| from_one::<8>(op, |lane| lane & !1),
        Vshufps => |op| {
            let control = op.immediate();
            from_two::<4>(op, |lane| (lane % 4 >= 2, pick_of_four(control, lane)));
        },
        Vshufpd => |op| {
            let control = op.immediate();
            from_two::<8>(op, |lane| (lane % 2 == 1, lane & !1 | control >> lane & 1));
        },
        Vshufi32x4 | Vshuff32x4 => shuffle_quarters::<4>,
        Vshufi64x2 | Vshuff64x2 => shuffle_quarters::<8>,
        Vinsertps => insert_single,

        Valignd => align::<4>,
        Valignq => align::<8>,
        Vpalignr => |op| slide_bytes(op, &op.read(2), &op.read(1), op.immediate()),
        Vpsrldq => |op| slide_bytes(op, &op.read(1), &Vector::default(), op.immediate()),
        Vpslldq => {
            |op| slide_bytes(op, &Vector::default(), &op.read(1), QUARTER.saturating_sub(op.immediate()))
        }

        Vpacksswb => |op| pack::<2, 1>(op, saturate_signed::<1>),
        Vpackssdw => |op| pack::<4, 2>(op, saturate_signed::<2>),
        Vpackuswb => |op| pack::<2, 1>(op, saturate_unsigned::<1>),
        Vpackusdw => |op| pack::<4, 2>(op, saturate_unsigned::<2>),
        _ => return None,
    })
}

/// Takes each lane from the lane of the only source that `origin` names.
fn from_one<const W: usize>(op: &mut Operands, origin: impl Fn(usize) -> usize) {
    let source = op.read(1);
    op.write::<W>(|lane| source.get::<W>(origin(lane)));
}

/// Like `from_one`, where `origin` also says whether to take the second source.
fn from_two<const W: usize>(op: &mut Operands, origin: impl Fn(usize) -> (bool, usize)) {
    let sources = [op.read(1), op.read(2)];
    op.write::<W>(|lane| {
        let (second, lane) = origin(lane);
        sources[usize::from(second)].get::<W>(lane)
    });
}

/// The lane that two bits of `control` choose within the same group of four.
fn pick_of_four(control: usize, lane: usize) -> usize {
    lane & !3 | control >> (2 * (lane % 4)) & 3
}

fn interleave<const W: usize, const HALF: usize>(op: &mut Operands) {
    let span = QUARTER / W;
    from_two::<W>(op, |lane| (lane % 2 == 1, lane / span * span + HALF * span / 2 + lane % span / 2));
}

fn permute<const W: usize>(op: &mut Operands) {
    let (indices, last) = (op.read(1), op.lanes::<W>() - 1);
    from_two::<W>(op, |lane| (true, indices.get::<W>(lane) as usize & last));
}

fn permute_two<const W: usize>(op: &mut Operands, indices: u32, first_table: u32) {
    let (indices, tables, lanes) = (op.read(indices), [op.read(first_table), op.read(2)], op.lanes::<W>());
    op.write::<W>(|lane| {
        let index = indices.get::<W>(lane) as usize;
        tables[usize::from(index & lanes != 0)].get::<W>(index & (lanes - 1))
    });
}

fn permute_fours<const W: usize>(op: &mut Operands) {
    let control = op.immediate();
    from_one::<W>(op, |lane| pick_of_four(control, lane));
}

fn permute_singles(op: &mut Operands) {
    if op.is_immediate(2) {
        return permute_fours::<4>(op);
    }
    let indices = op.read(2);
    from_one::<4>(op, |lane| lane & !3 | indices.get::<4>(lane) as usize & 3);
}

fn permute_doubles(op: &mut Operands) {
    let (control, immediate) = (op.read(2), op.is_immediate(2));
    let odd = |lane| if immediate { control.get::<1>(0) >> lane } else { control.get::<8>(lane) >> 1 };
    from_one::<8>(op, |lane| lane & !1 | odd(lane) as usize & 1);
}

fn shuffle_bytes(op: &mut Operands) {
    let (source, indices) = (op.read(1), op.read(2));
    op.write::<1>(|lane| match usize::from(indices.0[lane]) {
        0x80.. => 0,
        index => source.get::<1>(lane / QUARTER * QUARTER + index % QUARTER),
    });
}

fn shuffle_words<const HALF: usize>(op: &mut Operands) {
    let control = op.immediate();
    from_one::<2>(op, |lane| if lane / 4 % 2 == HALF { pick_of_four(control, lane) } else { lane });
}

fn shuffle_quarters<const W: usize>(op: &mut Operands) {
    let (control, span, quarters) = (op.immediate(), QUARTER / W, op.size(0) / QUARTER);
    from_two::<W>(op, |lane| {
        let quarter = lane / span;
        let picked = (control >> (quarter * quarters.ilog2() as usize)) % quarters;
        (quarter >= quarters / 2, picked * span + lane % span)
    });
}

fn insert_single(op: &mut Operands) {
    let (mut value, control) = (op.read(1), op.immediate());
    value.set::<4>(control >> 4 & 3, op.read(2).get::<4>(if op.is_memory(2) { 0 } else { control >> 6 }));
    op.write::<4>(|lane| if control >> lane & 1 == 0 { value.get::<4>(lane) } else { 0 });
}

fn align<const W: usize>(op: &mut Operands) {
    let lanes = op.lanes::<W>();
    let shift = op.immediate() % lanes;
    from_two::<W>(op, |lane| (lane + shift < lanes, (lane + shift) % lanes));
}

/// In each quarter, the 16 bytes that start `shift` bytes into `low`, then `high`, then zeros.
fn slide_bytes(op: &mut Operands, low: &Vector, high: &Vector, shift: usize) {
    op.write::<1>(|lane| {
        let offset = lane % QUARTER + shift;
        let source = [low, high].get(offset / QUARTER).copied();
        source.map_or(0, |source| source.get::<1>(lane / QUARTER * QUARTER + offset % QUARTER))
    });
}

fn pack<const FROM: usize, const TO: usize>(op: &mut Operands, saturate: fn(i64) -> u64) {
    let (sources, span) = ([op.read(1), op.read(2)], QUARTER / FROM);
    op.write::<TO>(|lane| {
        let wide = sources[lane / span % 2].get::<FROM>(lane / (2 * span) * span + lane % span);
        saturate(signed::<FROM>(wide))
    });
}
