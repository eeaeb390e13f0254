//! Runs ordinary instructions from inside the handler: the host executes a copy of them on the
//! emulated thread's registers, so none of them needs a model.

use std::arch::naked_asm;
use std::mem::offset_of;

use iced_x86::{
    CpuidFeature, Encoder, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, Register, UsedRegister,
};

use crate::cpu::{Cpu, STATUS_FLAGS};

const ARENA_BYTES: usize = 16 << 20;
/// Bounds a fragment, so that one check for room is enough.
const MOST_INSTRUCTIONS: usize = 256;
const MOST_FRAGMENT_BYTES: usize = MOST_INSTRUCTIONS * 15 + 64;

/// What a fragment needs while every register is the program's. It starts the arena, a page away
/// from any code.
#[repr(C)]
struct Slots {
    rax: u64,
    handler_rsp: u64,
}
const SLOTS_BYTES: usize = 4096;

/// One thread's executable memory.
#[derive(Default)]
pub struct Arena {
    start: u64,
    used: usize,
}

/// A copy of consecutive instructions, which lives as long as its arena.
pub struct Fragment {
    code: u64,
    slots: u64,
    zeroes: u16,
    pub instructions: usize,
    pub next_ip: u64,
}

impl Arena {
    /// Copies the leading instructions that can run elsewhere, if there are any.
    pub fn copy(&mut self, run: impl Iterator<Item = Instruction>) -> Option<Fragment> {
        let mut run = run.take(MOST_INSTRUCTIONS).take_while(is_movable).peekable();
        let first = run.peek()?.ip();
        if self.start == 0 {
            (self.start, self.used) = (map_near(first), SLOTS_BYTES);
        }
        if self.used + MOST_FRAGMENT_BYTES > ARENA_BYTES {
            return None;
        }
        let (slots, code) = (self.start, self.start + self.used as u64);
        let mut fragment = Fragment { code, slots, zeroes: 0, instructions: 0, next_ip: first };
        let slots = slots.to_le_bytes();
        // mov rax, [slots]
        let mut bytes = [&[0x48, 0xa1][..], &slots].concat();
        for instruction in run {
            let mut encoder = Encoder::new(64);
            // Fails where a RIP-relative operand is out of reach from here.
            if encoder.encode(&instruction, code + bytes.len() as u64).is_err() {
                break;
            }
            bytes.extend(encoder.take_buffer());
            fragment.zeroes |= zeroed_upper_halves(&instruction);
            fragment.instructions += 1;
            fragment.next_ip = instruction.next_ip();
        }
        if fragment.instructions == 0 {
            return None;
        }
        let leave = (leave as *const () as u64).to_le_bytes();
        // mov [slots], rax; mov rax, slots; jmp [rip]
        bytes.extend(
            [&[0x48, 0xa3][..], &slots, &[0x48, 0xb8], &slots, &[0xff, 0x25, 0, 0, 0, 0], &leave].concat(),
        );
        crate::cpu::store(code, &bytes);
        self.used += bytes.len();
        Some(fragment)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.start != 0 {
            // SAFETY: `map_near` made this mapping, and the thread that ran its code is ending.
            unsafe { libc::munmap(self.start as *mut _, ARENA_BYTES) };
        }
    }
}

/// Maps an arena, if possible within RIP-relative reach of `code`.
fn map_near(code: u64) -> u64 {
    let map = |address: u64, flags| {
        let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without MAP_FIXED, no existing mapping is touched.
        let start = unsafe { libc::mmap(address as *mut _, ARENA_BYTES, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then_some(start as u64)
    };
    (1..100)
        .filter_map(|step| {
            (code & !0xfff).checked_sub(step * ARENA_BYTES as u64).filter(|&address| address != 0)
        })
        .find_map(|address| map(address, libc::MAP_FIXED_NOREPLACE))
        .or_else(|| map(0, 0))
        .expect("the emulator needs executable memory")
}

impl Fragment {
    pub fn run(&self, cpu: &mut Cpu) {
        let other_flags = cpu.flags & !STATUS_FLAGS;
        cpu.flags &= STATUS_FLAGS;
        // SAFETY: `code` holds the program's next instructions, none of which jumps or moves the stack
        // pointer, followed by a jump to `leave`.
        unsafe { enter(cpu, self.code, self.slots) };
        cpu.flags = cpu.flags & STATUS_FLAGS | other_flags;
        cpu.zero_upper_halves(self.zeroes);
    }
}

/// Whether the instruction falls through and touches only registers that `enter` loads. It must not
/// move the stack pointer either: the signal frame lies just below.
fn is_movable(instruction: &Instruction) -> bool {
    use CpuidFeature::{FPU, FPU287, FPU387, FXSR, MMX, XSAVE, XSAVEC, XSAVEOPT};
    let is_safe = |used: &UsedRegister| {
        let register = used.register();
        let moves_stack = register.full_register() == Register::RSP && writes(used);
        (register.is_gpr() || register.is_vector_register() || register.is_segment_register()) && !moves_stack
    };
    let has_other_state =
        |feature| matches!(feature, FPU | FPU287 | FPU387 | MMX | FXSR | XSAVE | XSAVEC | XSAVEOPT);
    instruction.flow_control() == FlowControl::Next
        && !instruction.is_string_instruction()
        && !matches!(instruction.mnemonic(), Mnemonic::Std | Mnemonic::Cld)
        && !instruction.cpuid_features().iter().copied().any(has_other_state)
        && InstructionInfoFactory::new().info(instruction).used_registers().iter().all(is_safe)
}

fn writes(used: &UsedRegister) -> bool {
    !matches!(used.access(), OpAccess::None | OpAccess::Read | OpAccess::CondRead)
}

/// The registers whose bits from 256 up an AVX-512 CPU would clear in this instruction, as a bit set.
pub fn zeroed_upper_halves(instruction: &Instruction) -> u16 {
    if instruction.encoding() != EncodingKind::VEX {
        return 0;
    }
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers().iter();
    used.filter(|used| used.register().is_vector_register() && writes(used))
        .fold(0, |set, used| set | 1 << used.register().number())
}

/// Loads `cpu` into the host's registers and jumps to `code`. Returns through `leave`.
///
/// # Safety
///
/// `code` must be a fragment that ends by jumping to `leave`, and `slots` the address of that fragment's slots.
#[unsafe(naked)]
unsafe extern "C" fn enter(cpu: &mut Cpu, code: u64, slots: u64) {
    naked_asm!(
        ".irp name, rbx, rbp, r12, r13, r14, r15, rdi", r"push \name", ".endr",
        "mov [rdx + {handler_rsp}], rsp",
        "mov rax, [rdi + {gpr}]",
        "mov [rdx + {rax_slot}], rax",
        "mov rax, rsi",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", r"vmovdqa ymm\n, [rdi + {zmm} + 64 * \n]", ".endr",
        "push qword ptr [rdi + {flags}]",
        "popfq",
        ".irp n, 8,9,10,11,12,13,14,15", r"mov r\n, [rdi + {gpr} + 8 * \n]", ".endr",
        "mov rcx, [rdi + {gpr} + 8]",
        "mov rdx, [rdi + {gpr} + 16]",
        "mov rbx, [rdi + {gpr} + 24]",
        "mov rsp, [rdi + {gpr} + 32]",
        "mov rbp, [rdi + {gpr} + 40]",
        "mov rsi, [rdi + {gpr} + 48]",
        "mov rdi, [rdi + {gpr} + 56]",
        "jmp rax",
        zmm = const offset_of!(Cpu, zmm),
        gpr = const offset_of!(Cpu, gpr),
        flags = const offset_of!(Cpu, flags),
        rax_slot = const offset_of!(Slots, rax),
        handler_rsp = const offset_of!(Slots, handler_rsp),
    )
}

/// The second half of `enter`, reached with the address of the slots in `rax`.
///
/// # Safety
///
/// It must never be called: only a fragment that `enter` started may jump to it.
#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        "mov rsp, [rax + {handler_rsp}]",
        "push rdi",
        "mov rdi, [rsp + 8]",
        "pop qword ptr [rdi + {gpr} + 56]",
        "pushfq",
        "pop qword ptr [rdi + {flags}]",
        "mov rax, [rax + {rax_slot}]",
        "mov [rdi + {gpr}], rax",
        "mov [rdi + {gpr} + 8], rcx",
        "mov [rdi + {gpr} + 16], rdx",
        "mov [rdi + {gpr} + 24], rbx",
        "mov [rdi + {gpr} + 40], rbp",
        "mov [rdi + {gpr} + 48], rsi",
        ".irp n, 8,9,10,11,12,13,14,15", r"mov [rdi + {gpr} + 8 * \n], r\n", ".endr",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", r"vmovdqa [rdi + {zmm} + 64 * \n], ymm\n", ".endr",
        "vzeroupper",
        ".irp name, rdi, r15, r14, r13, r12, rbp, rbx", r"pop \name", ".endr",
        "ret",
        zmm = const offset_of!(Cpu, zmm),
        gpr = const offset_of!(Cpu, gpr),
        flags = const offset_of!(Cpu, flags),
        rax_slot = const offset_of!(Slots, rax),
        handler_rsp = const offset_of!(Slots, handler_rsp),
    )
}
