//! AVX-512 F, BW, DQ and VL: one table of semantics for each family, looked up by mnemonic.
//!
//! In these tables a const parameter is the width of a lane in bytes.

mod float;
mod integer;
mod masks;
mod moves;
mod operands;
mod shuffles;
#[cfg(test)]
mod tests;

use iced_x86::{Instruction, Mnemonic, RoundingControl};

use crate::Fault;
use crate::cpu::{Cpu, mxcsr, set_mxcsr};
use operands::Operands;

pub type Semantics = fn(&mut Operands);

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    [moves::semantics, shuffles::semantics, integer::semantics, float::semantics, masks::semantics]
        .iter()
        .find_map(|table| table(mnemonic))
}

pub fn execute(semantics: Semantics, instruction: &Instruction, cpu: &mut Cpu) -> Result<(), Fault> {
    moves::check_alignment(instruction, cpu)?;
    let mut operands = Operands::new(instruction, cpu);
    let rounding = match instruction.rounding_control() {
        RoundingControl::None => {
            semantics(&mut operands);
            return Ok(());
        }
        RoundingControl::RoundToNearest => 0,
        RoundingControl::RoundDown => 1,
        RoundingControl::RoundUp => 2,
        RoundingControl::RoundTowardZero => 3,
    };
    let saved = mxcsr();
    set_mxcsr(saved & !(3 << 13) | rounding << 13);
    semantics(&mut operands);
    set_mxcsr(saved);
    Ok(())
}

/// The value of a `W`-byte lane as a signed number.
fn signed<const W: usize>(lane: u64) -> i64 {
    (lane << (64 - 8 * W)).cast_signed() >> (64 - 8 * W)
}

/// A `W`-byte lane with every bit set.
const fn ones<const W: usize>() -> u64 {
    u64::MAX >> (64 - 8 * W)
}

fn saturate_signed<const W: usize>(value: i64) -> u64 {
    let most = (ones::<W>() >> 1).cast_signed();
    value.clamp(-most - 1, most).cast_unsigned()
}

fn saturate_unsigned<const W: usize>(value: i64) -> u64 {
    value.max(0).cast_unsigned().min(ones::<W>())
}
