//! Follows a thread's instruction stream from the instruction that trapped.
//!
//! A VEX instruction runs natively, yet must zero the upper half of its destination, which exists only
//! in the emulator. So while any such half is live, no instruction may go unseen. Most run from inside
//! the handler, which also saves a signal for each. The rest are single-stepped with the trap flag.

use std::collections::BTreeMap;

use iced_x86::{CpuidFeature, Decoder, DecoderOptions, EncodingKind, Instruction, Register};

use crate::cpu::Cpu;
use crate::native::{self, Arena, Fragment};
use crate::tiles::Tiles;
use crate::{abort, avx512};

/// After this many instructions that the host could have run itself, it is left to do so.
const PATIENCE: usize = 64;

#[derive(Default)]
pub struct Thread {
    pub cpu: Cpu,
    /// Whether the next `SIGTRAP` is the emulator's.
    pub stepping: bool,
    tiles: Tiles,
    blocks: BTreeMap<u64, Block>,
    arena: Arena,
}

/// Straight-line code, decoded once.
struct Block {
    steps: Vec<Step>,
    /// The first instruction that is not a step.
    end: Instruction,
    /// The registers whose upper halves `end` zeroes.
    end_zeroes: u16,
}

enum Step {
    Native(Fragment),
    Vector(Instruction, Option<avx512::Semantics>),
    Tile(Instruction),
}

impl Thread {
    pub fn is_at_emulated_instruction(&self) -> bool {
        emulated_step(&decode(self.cpu.rip)).is_some()
    }

    /// Carries out only the instruction that trapped: enough where the host has every vector register.
    pub fn run_one(&mut self) {
        let instruction = decode(self.cpu.rip);
        if !is_tile(&instruction) {
            abort(&instruction, "this CPU lacks the instruction, and AVX-512 is not emulated on it");
        }
        Step::Tile(instruction).run(&mut self.cpu, &mut self.tiles);
        self.cpu.rip = instruction.next_ip();
    }

    /// Runs until the host can carry on, alone or, if `stepping`, for one instruction.
    pub fn run(&mut self) {
        let Self { cpu, tiles, blocks, arena, .. } = self;
        let mut native_streak = 0;
        while native_streak < PATIENCE || cpu.has_live_upper_halves() {
            let block = blocks.entry(cpu.rip).or_insert_with(|| Block::decode(cpu.rip, arena));
            for step in &block.steps {
                step.run(cpu, tiles);
                native_streak = match step {
                    Step::Native(fragment) => native_streak + fragment.instructions,
                    _ => 0,
                };
            }
            let end = &block.end;
            if !(end.is_jcc_short_or_near() || end.is_jmp_short_or_near()) {
                cpu.rip = end.ip();
                cpu.zero_upper_halves(block.end_zeroes);
                break;
            }
            cpu.rip = if cpu.holds(end.condition_code()) { end.near_branch_target() } else { end.next_ip() };
            native_streak += 1;
        }
        self.stepping = self.cpu.has_live_upper_halves();
    }
}

impl Block {
    fn decode(mut rip: u64, arena: &mut Arena) -> Self {
        let mut steps = Vec::new();
        loop {
            let instruction = decode(rip);
            if let Some(step) = emulated_step(&instruction) {
                steps.push(step);
                rip = instruction.next_ip();
                continue;
            }
            let run = std::iter::successors(Some(instruction), |last| Some(decode(last.next_ip())));
            let Some(fragment) = arena.copy(run.take_while(|next| emulated_step(next).is_none())) else {
                return Self {
                    steps,
                    end: instruction,
                    end_zeroes: native::zeroed_upper_halves(&instruction),
                };
            };
            rip = fragment.next_ip;
            steps.push(Step::Native(fragment));
        }
    }
}

impl Step {
    fn run(&self, cpu: &mut Cpu, tiles: &mut Tiles) {
        let (instruction, outcome) = match self {
            Self::Native(fragment) => return fragment.run(cpu),
            Self::Vector(instruction, _) | Self::Tile(instruction)
                if matches!(instruction.segment_prefix(), Register::FS | Register::GS) =>
            {
                (instruction, Err("segment overrides are not emulated".into()))
            }
            Self::Vector(instruction, Some(semantics)) => {
                (instruction, avx512::execute(*semantics, instruction, cpu))
            }
            Self::Vector(instruction, None) => (instruction, Err("unknown instruction".into())),
            Self::Tile(instruction) => (instruction, tiles.execute(instruction, cpu)),
        };
        if let Err(fault) = outcome {
            abort(instruction, &fault);
        }
    }
}

fn decode(rip: u64) -> Instruction {
    const LONGEST: usize = 15;
    // SAFETY: the program is about to run this code, and the decoder stops at the instruction's end.
    let bytes = unsafe { std::slice::from_raw_parts(rip as *const u8, LONGEST) };
    Decoder::with_ip(64, bytes, rip, DecoderOptions::NONE).decode()
}

fn emulated_step(instruction: &Instruction) -> Option<Step> {
    use CpuidFeature::{AVX512BW, AVX512DQ, AVX512F};
    // The mask instructions have VEX encodings.
    if instruction.encoding() == EncodingKind::EVEX || needs_any(instruction, &[AVX512F, AVX512BW, AVX512DQ])
    {
        Some(Step::Vector(*instruction, avx512::semantics(instruction.mnemonic())))
    } else {
        is_tile(instruction).then_some(Step::Tile(*instruction))
    }
}

fn is_tile(instruction: &Instruction) -> bool {
    use CpuidFeature::{AMX_BF16, AMX_COMPLEX, AMX_FP16, AMX_INT8, AMX_TILE};
    needs_any(instruction, &[AMX_TILE, AMX_BF16, AMX_INT8, AMX_FP16, AMX_COMPLEX])
}

fn needs_any(instruction: &Instruction, features: &[CpuidFeature]) -> bool {
    instruction.cpuid_features().iter().any(|feature| features.contains(feature))
}
