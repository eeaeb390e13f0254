//! Integer arithmetic, logic and shifts, lane by lane.

use iced_x86::{Mnemonic, Mnemonic::*};

use super::{Operands, Semantics, ones, saturate_signed, signed};

/// Matches the byte, word, doubleword and quadword forms of an instruction, or as many as it has.
macro_rules! by_width {
    ($mnemonic:expr, $($($form:ident: $width:literal),+ => $semantics:ident;)+) => {
        match $mnemonic {
            $($($form => Some($semantics::<$width> as Semantics),)+)+
            _ => None,
        }
    };
}
pub(super) use by_width;

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    by_width! { mnemonic,
        Vpaddb: 1, Vpaddw: 2, Vpaddd: 4, Vpaddq: 8 => add;
        Vpsubb: 1, Vpsubw: 2, Vpsubd: 4, Vpsubq: 8 => subtract;
        Vpaddsb: 1, Vpaddsw: 2 => add_signed;
        Vpsubsb: 1, Vpsubsw: 2 => subtract_signed;
        Vpaddusb: 1, Vpaddusw: 2 => add_unsigned;
        Vpsubusb: 1, Vpsubusw: 2 => subtract_unsigned;
        Vpavgb: 1, Vpavgw: 2 => average;
        Vpmullw: 2, Vpmulld: 4, Vpmullq: 8 => multiply;
        Vpmulhuw: 2 => multiply_high;
        Vpmaddwd: 4 => multiply_add_halves;
        Vpmuludq: 8 => multiply_low_halves;
        Vpabsb: 1, Vpabsw: 2, Vpabsd: 4, Vpabsq: 8 => absolute;
        Vpminub: 1, Vpminuw: 2, Vpminud: 4, Vpminuq: 8 => least;
        Vpmaxub: 1, Vpmaxuw: 2, Vpmaxud: 4, Vpmaxuq: 8 => greatest;
        Vpminsb: 1, Vpminsw: 2, Vpminsd: 4, Vpminsq: 8 => least_signed;
        Vpmaxsb: 1, Vpmaxsw: 2, Vpmaxsd: 4, Vpmaxsq: 8 => greatest_signed;
        Vpandd: 4, Vpandq: 8, Vandps: 4, Vandpd: 8 => and;
        Vpandnd: 4, Vpandnq: 8, Vandnps: 4, Vandnpd: 8 => and_not;
        Vpord: 4, Vporq: 8, Vorps: 4, Vorpd: 8 => or;
        Vpxord: 4, Vpxorq: 8, Vxorps: 4, Vxorpd: 8 => xor;
        Vpternlogd: 4, Vpternlogq: 8 => truth_table;
        Vpsllw: 2, Vpslld: 4, Vpsllq: 8 => all_left;
        Vpsrlw: 2, Vpsrld: 4, Vpsrlq: 8 => all_right;
        Vpsraw: 2, Vpsrad: 4, Vpsraq: 8 => all_right_signed;
        Vprold: 4, Vprolq: 8 => all_rotate_left;
        Vprord: 4, Vprorq: 8 => all_rotate_right;
        Vpsllvw: 2, Vpsllvd: 4, Vpsllvq: 8 => each_left;
        Vpsrlvw: 2, Vpsrlvd: 4, Vpsrlvq: 8 => each_right;
        Vpsravw: 2, Vpsravd: 4, Vpsravq: 8 => each_right_signed;
    }
}

/// Defines the semantics of two-source instructions, given as a method of `Operands` and a formula.
macro_rules! define {
    ($($name:ident = $method:ident($formula:expr);)+) => {
        $(fn $name<const W: usize>(op: &mut Operands) {
            op.$method::<W>($formula);
        })+
    };
}
pub(super) use define;

define! {
    add = binary(u64::wrapping_add);
    subtract = binary(u64::wrapping_sub);
    add_signed = binary(|a, b| saturate_signed::<W>(signed::<W>(a) + signed::<W>(b)));
    subtract_signed = binary(|a, b| saturate_signed::<W>(signed::<W>(a) - signed::<W>(b)));
    add_unsigned = binary(|a, b| (a + b).min(ones::<W>()));
    subtract_unsigned = binary(u64::saturating_sub);
    average = binary(|a, b| (a + b).div_ceil(2));
    multiply = binary(u64::wrapping_mul);
    multiply_high = binary(|a, b| (a * b) >> (8 * W));
    multiply_low_halves = binary(|a, b| (a & ones::<4>()) * (b & ones::<4>()));
    multiply_add_halves = binary(|a, b| {
        (signed::<2>(a) * signed::<2>(b) + signed::<2>(a >> 16) * signed::<2>(b >> 16)).cast_unsigned()
    });
    absolute = unary(|a| signed::<W>(a).unsigned_abs());
    least = binary(u64::min);
    greatest = binary(u64::max);
    least_signed = binary(|a, b| signed::<W>(a).min(signed::<W>(b)).cast_unsigned());
    greatest_signed = binary(|a, b| signed::<W>(a).max(signed::<W>(b)).cast_unsigned());
    and = binary(|a, b| a & b);
    and_not = binary(|a, b| !a & b);
    or = binary(|a, b| a | b);
    xor = binary(|a, b| a ^ b);
    all_left = shift_all(left);
    all_right = shift_all(right);
    all_right_signed = shift_all(right_signed::<W>);
    all_rotate_left = shift_all(rotate_left::<W>);
    all_rotate_right = shift_all(|a, count| rotate_left::<W>(a, count.wrapping_neg()));
    each_left = binary(left);
    each_right = binary(right);
    each_right_signed = binary(right_signed::<W>);
}

impl Operands<'_> {
    /// Shifts every lane by one count: an immediate, or the low 64 bits of the second source.
    fn shift_all<const W: usize>(&mut self, shift: impl Fn(u64, u64) -> u64) {
        let count = self.read(2).get::<8>(0);
        self.unary::<W>(|lane| shift(lane, count));
    }
}

pub fn left(lane: u64, count: u64) -> u64 {
    if count < 64 { lane << count } else { 0 }
}

pub fn right(lane: u64, count: u64) -> u64 {
    if count < 64 { lane >> count } else { 0 }
}

fn right_signed<const W: usize>(lane: u64, count: u64) -> u64 {
    (signed::<W>(lane) >> count.min(63)).cast_unsigned()
}

fn rotate_left<const W: usize>(lane: u64, count: u64) -> u64 {
    let bits = 8 * W as u64;
    left(lane, count % bits) | right(lane, bits - count % bits)
}

fn truth_table<const W: usize>(op: &mut Operands) {
    let table = op.immediate();
    op.ternary::<W>(|a, b, c| {
        let matching = |row: usize, bit: usize, input: u64| if row & bit == 0 { !input } else { input };
        (0..8)
            .filter(|row| table >> row & 1 != 0)
            .fold(0, |result, row| result | matching(row, 4, a) & matching(row, 2, b) & matching(row, 1, c))
    });
}
