//! Single-precision arithmetic and conversions. The host's own instruction does each lane, so
//! rounding, denormals and NaN payloads are the hardware's.

use std::arch::asm;
use std::cmp::Ordering;

use iced_x86::{Mnemonic, Mnemonic::*};

use super::{Operands, Semantics};
use crate::cpu::{CARRY, PARITY, STATUS_FLAGS, ZERO};

/// A function of lanes that runs one host instruction on `xmm` registers. The first lane is also the result.
macro_rules! host {
    ($template:literal, $first:ident $(, $rest:ident)*) => {
        |mut $first: u64 $(, $rest: u64)*| -> u64 {
            // SAFETY: touches only the named registers; AVX-512 is emulated only on hosts with F16C and FMA.
            unsafe { asm!($template, $first = inout(xmm_reg) $first, $($rest = in(xmm_reg) $rest,)* options(nomem, nostack)) };
            $first
        }
    };
}

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    Some(match mnemonic {
        Vaddps => |op| op.binary::<4>(host!("vaddss {a}, {a}, {b}", a, b)),
        Vsubps => |op| op.binary::<4>(host!("vsubss {a}, {a}, {b}", a, b)),
        Vmulps => |op| op.binary::<4>(host!("vmulss {a}, {a}, {b}", a, b)),
        Vdivps => |op| op.binary::<4>(host!("vdivss {a}, {a}, {b}", a, b)),
        Vminps => |op| op.binary::<4>(host!("vminss {a}, {a}, {b}", a, b)),
        Vmaxps => |op| op.binary::<4>(host!("vmaxss {a}, {a}, {b}", a, b)),
        Vaddss => |op| op.lowest::<4>(host!("vaddss {a}, {a}, {b}", a, b)),
        Vsubss => |op| op.lowest::<4>(host!("vsubss {a}, {a}, {b}", a, b)),
        Vmulss => |op| op.lowest::<4>(host!("vmulss {a}, {a}, {b}", a, b)),
        Vdivss => |op| op.lowest::<4>(host!("vdivss {a}, {a}, {b}", a, b)),
        Vminss => |op| op.lowest::<4>(host!("vminss {a}, {a}, {b}", a, b)),
        Vmaxss => |op| op.lowest::<4>(host!("vmaxss {a}, {a}, {b}", a, b)),
        Vfmadd132ps => |op| op.ternary::<4>(host!("vfmadd132ss {a}, {b}, {c}", a, b, c)),
        Vfmadd213ps => |op| op.ternary::<4>(host!("vfmadd213ss {a}, {b}, {c}", a, b, c)),
        Vfmadd231ps => |op| op.ternary::<4>(host!("vfmadd231ss {a}, {b}, {c}", a, b, c)),
        Vcvtdq2ps => |op| op.unary::<4>(host!("vcvtdq2ps {a}, {a}", a)),
        Vcvtps2dq => |op| op.unary::<4>(host!("vcvtps2dq {a}, {a}", a)),
        Vcvttps2dq => |op| op.unary::<4>(host!("vcvttps2dq {a}, {a}", a)),
        Vcvtph2ps => |op| op.convert::<2, 4>(host!("vcvtph2ps {a}, {a}", a)),
        Vcvtps2ph => narrow_to_half,
        Vcmpps => compare,
        Vcmpss => |op| {
            op.mask &= 1;
            compare(op);
        },
        Vucomiss => compare_into_flags,
        Vfpclassps => classify,
        _ => return None,
    })
}

fn narrow_to_half(op: &mut Operands) {
    match op.immediate() & 7 {
        0 => op.convert::<4, 2>(host!("vcvtps2ph {a}, {a}, 0", a)),
        1 => op.convert::<4, 2>(host!("vcvtps2ph {a}, {a}, 1", a)),
        2 => op.convert::<4, 2>(host!("vcvtps2ph {a}, {a}, 2", a)),
        3 => op.convert::<4, 2>(host!("vcvtps2ph {a}, {a}, 3", a)),
        _ => op.convert::<4, 2>(host!("vcvtps2ph {a}, {a}, 4", a)),
    }
}

fn single(lane: u64) -> f32 {
    f32::from_bits(lane as u32)
}

/// Of the predicate's bits, 0 and 1 choose the relation, 2 negates it, and 3 flips the answer for NaN.
fn compare(op: &mut Operands) {
    let predicate = op.immediate();
    let relation = [Ordering::is_eq, Ordering::is_lt, Ordering::is_le, |_| false][predicate & 3];
    let unordered = (predicate & 3 == 3) != (predicate & 8 != 0);
    op.compare::<4>(|a, b| {
        single(a).partial_cmp(&single(b)).map_or(unordered, relation) != (predicate & 4 != 0)
    });
}

fn compare_into_flags(op: &mut Operands) {
    let [a, b] = [0, 1].map(|operand| single(op.read(operand).get::<4>(0)));
    let flags = match a.partial_cmp(&b) {
        None => ZERO | PARITY | CARRY,
        Some(Ordering::Less) => CARRY,
        Some(Ordering::Equal) => ZERO,
        Some(Ordering::Greater) => 0,
    };
    op.cpu.flags = op.cpu.flags & !STATUS_FLAGS | flags;
}

fn classify(op: &mut Operands) {
    const QUIET: u64 = 1 << 22;
    assert!(!op.instruction.is_broadcast(), "vfpclassps with a broadcast is not emulated");
    let (source, wanted) = (op.read_selected::<4>(1), op.immediate());
    op.write_mask::<4>(|lane| {
        let bits = source.get::<4>(lane);
        let (value, negative) = (single(bits), single(bits).is_sign_negative());
        let classes = [
            value.is_nan() && bits & QUIET != 0,
            value == 0.0 && !negative,
            value == 0.0 && negative,
            value == f32::INFINITY,
            value == f32::NEG_INFINITY,
            value.is_subnormal() && value != 0.0,
            value < 0.0 && value.is_finite(),
            value.is_nan() && bits & QUIET == 0,
        ];
        classes.iter().enumerate().any(|(class, &is)| is && wanted >> class & 1 != 0)
    });
}
