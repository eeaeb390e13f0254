//! A thread's registers, and its memory operands.

use std::arch::asm;

use iced_x86::{ConditionCode, Instruction, Register};

pub const CARRY: u64 = 1;
pub const PARITY: u64 = 1 << 2;
pub const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;
/// The flags that arithmetic sets.
pub const STATUS_FLAGS: u64 = CARRY | PARITY | 1 << 4 | ZERO | SIGN | OVERFLOW;

/// A 512-bit register, read as lanes of `W` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct Vector(pub [u8; 64]);

impl Default for Vector {
    fn default() -> Self {
        Self([0; 64])
    }
}

impl Vector {
    pub fn get<const W: usize>(&self, lane: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..W].copy_from_slice(&self.0[lane * W..][..W]);
        u64::from_le_bytes(bytes)
    }

    pub fn set<const W: usize>(&mut self, lane: usize, value: u64) {
        self.0[lane * W..][..W].copy_from_slice(&value.to_le_bytes()[..W]);
    }
}

/// The host has the general registers and the lower halves of `zmm0` to `zmm15`, which are copied in
/// and out at each signal. The rest exists only here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Cpu {
    pub zmm: [Vector; 32],
    /// In encoding order: `rax`, `rcx`, `rdx`, `rbx`, `rsp`, `rbp`, `rsi`, `rdi`, `r8` and on.
    pub gpr: [u64; 16],
    pub flags: u64,
    pub rip: u64,
    pub k: [u64; 8],
}

impl Cpu {
    /// The whole 64-bit register of which `register` is a part.
    pub fn general(&self, register: Register) -> u64 {
        self.gpr[register.full_register().number()]
    }

    /// The address of a memory operand, with `index` for the value of its index register.
    pub fn indexed_address(&self, instruction: &Instruction, index: u64) -> u64 {
        // The decoder has already added the instruction pointer to a relative displacement.
        let base = match instruction.memory_base() {
            Register::None | Register::RIP => 0,
            base => self.general(base),
        };
        base.wrapping_add(instruction.memory_displacement64())
            .wrapping_add(index.wrapping_mul(instruction.memory_index_scale().into()))
    }

    pub fn index(&self, instruction: &Instruction) -> u64 {
        match instruction.memory_index() {
            Register::None => 0,
            index => self.general(index),
        }
    }

    pub fn address(&self, instruction: &Instruction) -> u64 {
        self.indexed_address(instruction, self.index(instruction))
    }

    /// Whether an instruction that runs natively could change state that the host cannot see.
    pub fn has_live_upper_halves(&self) -> bool {
        self.zmm[..16].iter().any(|register| register.0[32..] != [0; 32])
    }

    pub fn zero_upper_halves(&mut self, mut registers: u16) {
        while registers != 0 {
            self.zmm[registers.trailing_zeros() as usize].0[32..].fill(0);
            registers &= registers - 1;
        }
    }

    pub fn holds(&self, condition: ConditionCode) -> bool {
        let flag = |bit| self.flags & bit != 0;
        let less = flag(SIGN) != flag(OVERFLOW);
        match condition {
            ConditionCode::None => true,
            ConditionCode::o => flag(OVERFLOW),
            ConditionCode::no => !flag(OVERFLOW),
            ConditionCode::b => flag(CARRY),
            ConditionCode::ae => !flag(CARRY),
            ConditionCode::e => flag(ZERO),
            ConditionCode::ne => !flag(ZERO),
            ConditionCode::be => flag(CARRY | ZERO),
            ConditionCode::a => !flag(CARRY | ZERO),
            ConditionCode::s => flag(SIGN),
            ConditionCode::ns => !flag(SIGN),
            ConditionCode::p => flag(PARITY),
            ConditionCode::np => !flag(PARITY),
            ConditionCode::l => less,
            ConditionCode::ge => !less,
            ConditionCode::le => less || flag(ZERO),
            ConditionCode::g => !less && !flag(ZERO),
        }
    }
}

/// Reads memory on behalf of the emulated instruction.
pub fn load(address: u64, bytes: &mut [u8]) {
    // SAFETY: this is the program's own access. A bad address faults here as it would have there.
    unsafe { std::ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), bytes.len()) }
}

/// Writes memory on behalf of the emulated instruction.
pub fn store(address: u64, bytes: &[u8]) {
    // SAFETY: this is the program's own access. A bad address faults here as it would have there.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) }
}

pub fn mxcsr() -> u32 {
    let mut value = 0;
    // SAFETY: writes four bytes to `value`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack)) };
    value
}

/// Makes the host round and flush as the program would, until the handler returns.
pub fn set_mxcsr(value: u32) {
    // SAFETY: the only floating-point work in the handler is the program's own.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
}
