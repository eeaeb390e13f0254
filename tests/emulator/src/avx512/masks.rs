//! Integer comparisons into mask registers, and the instructions on those registers.

use std::cmp::Ordering;

use iced_x86::{Mnemonic, Mnemonic::*};

use super::integer::{by_width, define, left, right};
use super::{Operands, Semantics, ones, signed};
use crate::cpu::{CARRY, STATUS_FLAGS, ZERO};

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    by_width! { mnemonic,
        Vpcmpeqb: 1, Vpcmpeqw: 2, Vpcmpeqd: 4, Vpcmpeqq: 8 => equal;
        Vpcmpgtb: 1, Vpcmpgtw: 2, Vpcmpgtd: 4, Vpcmpgtq: 8 => greater;
        Vpcmpb: 1, Vpcmpw: 2, Vpcmpd: 4, Vpcmpq: 8 => compare_signed;
        Vpcmpub: 1, Vpcmpuw: 2, Vpcmpud: 4, Vpcmpuq: 8 => compare_unsigned;
        Vptestmb: 1, Vptestmw: 2, Vptestmd: 4, Vptestmq: 8 => share_bits;
        Vptestnmb: 1, Vptestnmw: 2, Vptestnmd: 4, Vptestnmq: 8 => share_no_bits;
        Vpmovb2m: 1, Vpmovw2m: 2, Vpmovd2m: 4, Vpmovq2m: 8 => signs_to_mask;
        Vpmovm2b: 1, Vpmovm2w: 2, Vpmovm2d: 4, Vpmovm2q: 8 => mask_to_lanes;
        Kmovb: 1, Kmovw: 2, Kmovd: 4, Kmovq: 8 => copy;
        Knotb: 1, Knotw: 2, Knotd: 4, Knotq: 8 => not;
        Kandb: 1, Kandw: 2, Kandd: 4, Kandq: 8 => and;
        Kandnb: 1, Kandnw: 2, Kandnd: 4, Kandnq: 8 => and_not;
        Korb: 1, Korw: 2, Kord: 4, Korq: 8 => or;
        Kxorb: 1, Kxorw: 2, Kxord: 4, Kxorq: 8 => xor;
        Kxnorb: 1, Kxnorw: 2, Kxnord: 4, Kxnorq: 8 => xnor;
        Kaddb: 1, Kaddw: 2, Kaddd: 4, Kaddq: 8 => add;
        Kshiftlb: 1, Kshiftlw: 2, Kshiftld: 4, Kshiftlq: 8 => shift_left;
        Kshiftrb: 1, Kshiftrw: 2, Kshiftrd: 4, Kshiftrq: 8 => shift_right;
        Kunpckbw: 2, Kunpckwd: 4, Kunpckdq: 8 => join_low_halves;
        Kortestb: 1, Kortestw: 2, Kortestd: 4, Kortestq: 8 => or_test;
        Ktestb: 1, Ktestw: 2, Ktestd: 4, Ktestq: 8 => and_test;
    }
}

define! {
    equal = compare(|a, b| a == b);
    greater = compare(|a, b| signed::<W>(a) > signed::<W>(b));
    compare_signed = compare_by_predicate(|a, b| signed::<W>(a).cmp(&signed::<W>(b)));
    compare_unsigned = compare_by_predicate(|a, b| a.cmp(&b));
    share_bits = compare(|a, b| a & b != 0);
    share_no_bits = compare(|a, b| a & b == 0);
    and = combine_masks(|a, b| a & b);
    and_not = combine_masks(|a, b| !a & b);
    or = combine_masks(|a, b| a | b);
    xor = combine_masks(|a, b| a ^ b);
    xnor = combine_masks(|a, b| !(a ^ b));
    add = combine_masks(u64::wrapping_add);
    shift_left = combine_masks(left);
    shift_right = combine_masks(right);
    join_low_halves = combine_masks(|a, b| a << (4 * W) | b & ones::<W>() >> (4 * W));
    or_test = test_masks(|a, b| (a | b == 0, a | b == ones::<W>()));
    and_test = test_masks(|a, b| (a & b == 0, !a & b == 0));
}

impl Operands<'_> {
    fn compare_by_predicate<const W: usize>(&mut self, order: impl Fn(u64, u64) -> Ordering) {
        let predicate = self.immediate();
        let holds = [Ordering::is_eq, Ordering::is_lt, Ordering::is_le, |_| false][predicate & 3];
        self.compare::<W>(|a, b| holds(order(a, b)) != (predicate & 4 != 0));
    }

    fn combine_masks<const W: usize>(&mut self, operation: impl Fn(u64, u64) -> u64) {
        self.write_scalar::<W>(operation(self.read(1).get::<W>(0), self.read(2).get::<W>(0)));
    }

    /// Sets the zero and carry flags to what `test` returns, and clears the other status flags.
    fn test_masks<const W: usize>(&mut self, test: impl Fn(u64, u64) -> (bool, bool)) {
        let (zero, carry) = test(self.read(0).get::<W>(0), self.read(1).get::<W>(0));
        self.cpu.flags =
            self.cpu.flags & !STATUS_FLAGS | (u64::from(zero) * ZERO) | (u64::from(carry) * CARRY);
    }
}

fn copy<const W: usize>(op: &mut Operands) {
    op.write_scalar::<W>(op.read(1).get::<W>(0));
}

fn not<const W: usize>(op: &mut Operands) {
    op.write_scalar::<W>(!op.read(1).get::<W>(0));
}

fn signs_to_mask<const W: usize>(op: &mut Operands) {
    let source = op.read(1);
    op.write_mask::<W>(|lane| signed::<W>(source.get::<W>(lane)) < 0);
}

fn mask_to_lanes<const W: usize>(op: &mut Operands) {
    let mask = op.read(1).get::<8>(0);
    op.write::<W>(|lane| (mask >> lane & 1).wrapping_neg());
}
