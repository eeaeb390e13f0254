//! The signal handler: moves registers between the kernel's signal frame and the emulated thread.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use libc::{SIGILL, SIGTRAP, mcontext_t, siginfo_t, ucontext_t};

use crate::cpu::{Cpu, mxcsr, set_mxcsr};
use crate::machine;
use crate::thread::Thread;

const TRAP_FLAG: u64 = 1 << 8;

/// Where the frame keeps each general register, in encoding order.
#[rustfmt::skip]
const GENERAL: [c_int; 16] = [
    libc::REG_RAX, libc::REG_RCX, libc::REG_RDX, libc::REG_RBX, libc::REG_RSP, libc::REG_RBP, libc::REG_RSI, libc::REG_RDI,
    libc::REG_R8, libc::REG_R9, libc::REG_R10, libc::REG_R11, libc::REG_R12, libc::REG_R13, libc::REG_R14, libc::REG_R15,
];

/// The start of an XSAVE area in the standard format.
#[repr(C)]
struct XsaveArea {
    _x87_control: [u8; 24],
    mxcsr: u32,
    _x87_registers: [u8; 132],
    xmm: [[u8; 16]; 16],
    _reserved: [u8; 96],
    /// A clear bit means that the component is all zero, whatever its bytes say.
    components: u64,
    _header: [u8; 56],
    ymm_high: [[u8; 16]; 16],
}

const SSE_COMPONENT: u64 = 1 << 1;
const AVX_COMPONENT: u64 = 1 << 2;

thread_local! {
    static THREAD: RefCell<Option<Box<Thread>>> = const { RefCell::new(None) };
}

pub extern "C" fn install() {
    // SAFETY: all zeros is a valid `sigaction`, and `handle` has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        // Native code borrows the program's stack pointer, so another signal's frame would land on ours.
        libc::sigfillset(&raw mut action.sa_mask);
        libc::sigdelset(&raw mut action.sa_mask, libc::SIGSEGV);
        libc::sigdelset(&raw mut action.sa_mask, libc::SIGBUS);
        for signal in [SIGILL, SIGTRAP] {
            assert_eq!(libc::sigaction(signal, &raw const action, std::ptr::null_mut()), 0);
        }
    }
}

extern "C" fn handle(signal: c_int, _: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a `ucontext_t`, which is ours until we return.
    let frame = unsafe { &mut (*context.cast::<ucontext_t>()).uc_mcontext };
    THREAD.with_borrow_mut(|thread| {
        let thread = thread.get_or_insert_with(Box::default);
        read_general(frame, &mut thread.cpu);
        let ours = if signal == SIGTRAP { thread.stepping } else { thread.is_at_emulated_instruction() };
        if !ours {
            return die_of(signal);
        }
        if machine::emulates_avx512() {
            // SAFETY: on a host with AVX, Linux points `fpregs` at an XSAVE area in the standard format.
            let area = unsafe { &mut *frame.fpregs.cast::<XsaveArea>() };
            read_vectors(area, &mut thread.cpu);
            set_mxcsr(area.mxcsr);
            thread.run();
            area.mxcsr = mxcsr();
            write_vectors(&thread.cpu, area);
        } else {
            thread.run_one();
        }
        thread.cpu.flags = thread.cpu.flags & !TRAP_FLAG | if thread.stepping { TRAP_FLAG } else { 0 };
        write_general(&thread.cpu, frame);
    });
}

/// Gives a signal that is not the emulator's its default effect, once the handler returns.
fn die_of(signal: c_int) {
    // SAFETY: both calls are async-signal-safe and take no pointers.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

fn read_general(frame: &mcontext_t, cpu: &mut Cpu) {
    let read = |slot: c_int| frame.gregs[slot as usize].cast_unsigned();
    cpu.gpr = GENERAL.map(read);
    cpu.flags = read(libc::REG_EFL);
    cpu.rip = read(libc::REG_RIP);
}

fn write_general(cpu: &Cpu, frame: &mut mcontext_t) {
    let special = [(libc::REG_EFL, cpu.flags), (libc::REG_RIP, cpu.rip)];
    for (slot, value) in GENERAL.into_iter().zip(cpu.gpr).chain(special) {
        frame.gregs[slot as usize] = value.cast_signed();
    }
}

fn read_vectors(area: &XsaveArea, cpu: &mut Cpu) {
    let saved = |component, bytes| if area.components & component == 0 { [0; 16] } else { bytes };
    for (number, register) in cpu.zmm[..16].iter_mut().enumerate() {
        register.0[..16].copy_from_slice(&saved(SSE_COMPONENT, area.xmm[number]));
        register.0[16..32].copy_from_slice(&saved(AVX_COMPONENT, area.ymm_high[number]));
    }
}

fn write_vectors(cpu: &Cpu, area: &mut XsaveArea) {
    area.components |= SSE_COMPONENT | AVX_COMPONENT;
    for (number, register) in cpu.zmm[..16].iter().enumerate() {
        area.xmm[number].copy_from_slice(&register.0[..16]);
        area.ymm_high[number].copy_from_slice(&register.0[16..32]);
    }
}
