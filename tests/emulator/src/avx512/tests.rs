//! Checks the tables against the host: most of their mnemonics also have an AVX2 encoding.

use iced_x86::{Code, CpuidFeature, EncodingKind, Instruction, OpCodeOperandKind as Kind, OpKind, Register};

use super::{execute, semantics};
use crate::cpu::{Cpu, Vector};
use crate::native::Arena;

struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Random bits, mixed with shift counts, equal lanes and special floats.
    fn vector(&mut self) -> Vector {
        let mut vector = Vector::default();
        for lane in 0..8 {
            let bits = self.next();
            let special = [bits % 70, 0x8000_0000_0000_0001, 0x7f80_0001_ffc0_1234, 0x7f80_0000_0000_0000];
            vector.set::<8>(lane, special.get(self.next() as usize % 8).copied().unwrap_or(bits));
        }
        vector
    }
}

/// `code` on registers 1 to 3, or on `[rax]` where it can be and `use_memory` is set.
fn instance(code: Code, use_memory: bool, immediate: u8) -> Option<Instruction> {
    let mut instruction = Instruction::default();
    instruction.set_code(code);
    for (operand, &kind) in (0..).zip(code.op_code().op_kinds()) {
        let (first, may_be_memory) = match kind {
            Kind::xmm_reg | Kind::xmm_rm | Kind::xmm_vvvv => (Register::XMM1, false),
            Kind::ymm_reg | Kind::ymm_rm | Kind::ymm_vvvv => (Register::YMM1, false),
            Kind::r32_reg => (Register::ECX, false),
            Kind::r64_reg => (Register::RCX, false),
            Kind::xmm_or_mem => (Register::XMM1, true),
            Kind::ymm_or_mem => (Register::YMM1, true),
            Kind::r32_or_mem => (Register::ECX, true),
            Kind::r64_or_mem => (Register::RCX, true),
            Kind::mem | Kind::imm8 => (Register::None, false),
            _ => return None,
        };
        if kind == Kind::imm8 {
            instruction.set_op_kind(operand, OpKind::Immediate8);
            instruction.set_immediate8(immediate);
        } else if kind == Kind::mem || may_be_memory && use_memory {
            instruction.set_op_kind(operand, OpKind::Memory);
            instruction.set_memory_base(Register::RAX);
        } else {
            instruction.set_op_register(operand, first + operand);
        }
    }
    Some(instruction)
}

/// Where AVX2 compares into a vector, AVX-512 compares into a mask.
fn as_mask(cpu: &Cpu, instruction: &Instruction) -> u64 {
    let width = instruction.memory_size().element_size();
    let lanes =
        if instruction.memory_size().is_packed() { instruction.op0_register().size() / width } else { 1 };
    (0..lanes).fold(0, |mask, lane| mask | u64::from(cpu.zmm[1].0[lane * width] & 1) << lane)
}

#[test]
fn tables_agree_with_the_hosts_avx2() {
    if !(is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma"))
    {
        return eprintln!("skipped: this CPU lacks AVX2, F16C or FMA");
    }
    let on_host = |code: &Code| {
        use CpuidFeature::{AVX, AVX2, F16C, FMA};
        code.encoding() == EncodingKind::VEX && matches!(code.cpuid_features(), [AVX | AVX2 | F16C | FMA])
    };
    let (mut random, mut arena, mut compared) = (SplitMix(0), Arena::default(), 0);
    for code in Code::values().filter(on_host) {
        let Some(semantics) = semantics(code.mnemonic()) else { continue };
        let is_comparison = format!("{:?}", code.mnemonic()).contains("cmp");
        for round in 0..128 {
            let immediate = if round < 64 { round / 2 } else { random.next() as u8 };
            let Some(instruction) = instance(code, round % 2 == 0, immediate) else { break };
            let mut emulated = Cpu::default();
            emulated.zmm[..4].fill_with(|| random.vector());
            emulated.gpr[1..4].fill_with(|| random.next());
            let mut memories = [random.vector(); 2];
            let mut host = emulated.clone();

            host.gpr[0] = &raw mut memories[0] as u64;
            // No signal arrives, so the stack pointer is never used.
            arena.copy([instruction].into_iter()).expect("AVX2 runs anywhere").run(&mut host);
            emulated.gpr[0] = &raw mut memories[1] as u64;
            execute(semantics, &instruction, &mut emulated).unwrap();
            host.gpr[0] = emulated.gpr[0];

            if is_comparison {
                assert_eq!(emulated.k[1], as_mask(&host, &instruction), "{code:?}, immediate {immediate}");
            } else {
                assert_eq!((&emulated, memories[1]), (&host, memories[0]), "{code:?}, immediate {immediate}");
            }
            compared += 1;
        }
    }
    assert!(compared > 250 * 128, "only {compared} instructions were compared");
}
