//! Loads, stores, broadcasts, inserts, extracts, and changes of integer width.

use iced_x86::{Instruction, Mnemonic, Mnemonic::*};

use super::{Operands, Semantics, ones, saturate_signed, signed};
use crate::Fault;
use crate::cpu::{Cpu, Vector, load, store};

pub fn semantics(mnemonic: Mnemonic) -> Option<Semantics> {
    Some(match mnemonic {
        Vmovdqu8 => resize::<1, 1>,
        Vmovdqu16 => resize::<2, 2>,
        Vmovdqu32 | Vmovdqa32 | Vmovups | Vmovaps | Vmovntps => resize::<4, 4>,
        Vmovdqu64 | Vmovdqa64 | Vmovupd | Vmovapd | Vmovntpd | Vmovntdq | Vmovntdqa => resize::<8, 8>,
        Vmovd => |op| op.write_scalar::<4>(op.read(1).get::<4>(0)),
        Vmovq => |op| op.write_scalar::<8>(op.read(1).get::<8>(0)),
        Vmovss => move_lowest::<4>,
        Vmovsd => move_lowest::<8>,
        Vmovlps | Vmovlpd => move_half::<0>,
        Vmovhps | Vmovhpd => move_half::<1>,

        Vpblendmb => blend::<1>,
        Vpblendmw => blend::<2>,
        Vpblendmd | Vblendmps => blend::<4>,
        Vpblendmq | Vblendmpd => blend::<8>,

        Vpbroadcastb => broadcast::<1, 1>,
        Vpbroadcastw => broadcast::<2, 1>,
        Vpbroadcastd | Vbroadcastss => broadcast::<4, 1>,
        Vpbroadcastq | Vbroadcastsd => broadcast::<8, 1>,
        Vbroadcasti32x2 | Vbroadcastf32x2 => broadcast::<4, 2>,
        Vbroadcasti32x4 | Vbroadcastf32x4 => broadcast::<4, 4>,
        Vbroadcasti32x8 | Vbroadcastf32x8 => broadcast::<4, 8>,
        Vbroadcasti64x2 | Vbroadcastf64x2 => broadcast::<8, 2>,
        Vbroadcasti64x4 | Vbroadcastf64x4 => broadcast::<8, 4>,

        Vpinsrb => insert::<1, 1>,
        Vpinsrw => insert::<2, 1>,
        Vpinsrd => insert::<4, 1>,
        Vpinsrq => insert::<8, 1>,
        Vinserti32x4 | Vinsertf32x4 => insert::<4, 4>,
        Vinserti32x8 | Vinsertf32x8 => insert::<4, 8>,
        Vinserti64x2 | Vinsertf64x2 => insert::<8, 2>,
        Vinserti64x4 | Vinsertf64x4 => insert::<8, 4>,

        Vpextrb => extract::<1, 1>,
        Vpextrw => extract::<2, 1>,
        Vpextrd | Vextractps => extract::<4, 1>,
        Vpextrq => extract::<8, 1>,
        Vextracti32x4 | Vextractf32x4 => extract::<4, 4>,
        Vextracti32x8 | Vextractf32x8 => extract::<4, 8>,
        Vextracti64x2 | Vextractf64x2 => extract::<8, 2>,
        Vextracti64x4 | Vextractf64x4 => extract::<8, 4>,

        Vpmovzxbw => resize::<1, 2>,
        Vpmovzxbd => resize::<1, 4>,
        Vpmovzxbq => resize::<1, 8>,
        Vpmovzxwd => resize::<2, 4>,
        Vpmovzxwq => resize::<2, 8>,
        Vpmovzxdq => resize::<4, 8>,
        Vpmovwb => resize::<2, 1>,
        Vpmovdb => resize::<4, 1>,
        Vpmovdw => resize::<4, 2>,
        Vpmovqb => resize::<8, 1>,
        Vpmovqw => resize::<8, 2>,
        Vpmovqd => resize::<8, 4>,
        Vpmovsxbw => resize_signed::<1, 2>,
        Vpmovsxbd => resize_signed::<1, 4>,
        Vpmovsxbq => resize_signed::<1, 8>,
        Vpmovsxwd => resize_signed::<2, 4>,
        Vpmovsxwq => resize_signed::<2, 8>,
        Vpmovsxdq => resize_signed::<4, 8>,
        Vpmovswb => resize_signed::<2, 1>,
        Vpmovsdb => resize_signed::<4, 1>,
        Vpmovsdw => resize_signed::<4, 2>,
        Vpmovuswb => narrow_unsigned::<2, 1>,
        Vpmovusdb => narrow_unsigned::<4, 1>,
        Vpmovusdw => narrow_unsigned::<4, 2>,

        Vpgatherdd | Vgatherdps => gather::<4, 4>,
        Vpgatherdq | Vgatherdpd => gather::<4, 8>,
        Vpgatherqd | Vgatherqps => gather::<8, 4>,
        Vpgatherqq | Vgatherqpd => gather::<8, 8>,
        Vpscatterdd | Vscatterdps => scatter::<4, 4>,
        Vpscatterdq | Vscatterdpd => scatter::<4, 8>,
        Vpscatterqd | Vscatterqps => scatter::<8, 4>,
        Vpscatterqq | Vscatterqpd => scatter::<8, 8>,
        _ => return None,
    })
}

pub fn check_alignment(instruction: &Instruction, cpu: &Cpu) -> Result<(), Fault> {
    let access = match instruction.mnemonic() {
        Vmovntdq | Vmovntps | Vmovntpd => "streaming store",
        Vmovdqa32 | Vmovdqa64 | Vmovaps | Vmovapd | Vmovntdqa => "aligned move",
        _ => return Ok(()),
    };
    if !instruction.op_kinds().any(|kind| kind == iced_x86::OpKind::Memory) {
        return Ok(());
    }
    let (address, size) = (cpu.address(instruction), instruction.memory_size().size() as u64);
    if address % size == 0 {
        Ok(())
    } else {
        Err(format!("misaligned {access}: {address:#x} is not a multiple of {size}"))
    }
}

/// Copies, zero-extends or truncates.
fn resize<const FROM: usize, const TO: usize>(op: &mut Operands) {
    op.convert::<FROM, TO>(|lane| lane);
}

/// Sign-extends or saturates.
fn resize_signed<const FROM: usize, const TO: usize>(op: &mut Operands) {
    op.convert::<FROM, TO>(|lane| saturate_signed::<TO>(signed::<FROM>(lane)));
}

fn narrow_unsigned<const FROM: usize, const TO: usize>(op: &mut Operands) {
    op.convert::<FROM, TO>(|lane| lane.min(ones::<TO>()));
}

fn move_lowest<const W: usize>(op: &mut Operands) {
    if op.instruction.op_count() == 2 {
        op.write_scalar::<W>(op.read_selected::<W>(1).get::<W>(0));
    } else {
        op.lowest::<W>(|_, b| b);
    }
}

/// Stores or replaces one 64-bit half of an `xmm` register.
fn move_half<const HALF: usize>(op: &mut Operands) {
    let register = op.read(1);
    if op.is_memory(0) {
        op.write_scalar::<8>(register.get::<8>(HALF));
    } else {
        let loaded = op.read(2).get::<8>(0);
        op.write::<8>(|lane| if lane == HALF { loaded } else { register.get::<8>(lane) });
    }
}

/// Here the mask chooses between the sources.
fn blend<const W: usize>(op: &mut Operands) {
    let unselected = if op.instruction.zeroing_masking() { Vector::default() } else { op.read(1) };
    let selected = op.read_selected::<W>(2);
    let mask = std::mem::replace(&mut op.mask, u64::MAX);
    op.write::<W>(|lane| if mask >> lane & 1 != 0 { &selected } else { &unselected }.get::<W>(lane));
}

fn broadcast<const W: usize, const GROUP: usize>(op: &mut Operands) {
    let source = op.read(1);
    op.write::<W>(|lane| source.get::<W>(lane % GROUP));
}

fn insert<const W: usize, const GROUP: usize>(op: &mut Operands) {
    let (base, part) = (op.read(1), op.read(2));
    let group = op.immediate() % (op.lanes::<W>() / GROUP);
    op.write::<W>(
        |lane| if lane / GROUP == group { part.get::<W>(lane % GROUP) } else { base.get::<W>(lane) },
    );
}

fn extract<const W: usize, const GROUP: usize>(op: &mut Operands) {
    let source = op.read(1);
    let first = op.immediate() * GROUP % (op.size(1) / W);
    op.write_first::<W>(GROUP, |lane| source.get::<W>(first + lane));
}

/// The address of each lane of `data`, the register operand of a gather or scatter. Clears the mask
/// register, as those do when they finish.
fn lane_addresses<const INDEX: usize, const W: usize>(op: &mut Operands, data: u32) -> Vec<u64> {
    let register = op.instruction.memory_index();
    let indices = op.cpu.zmm[register.number()];
    op.cpu.k[op.instruction.op_mask().number()] = 0;
    (0..(op.size(data) / W).min(register.size() / INDEX))
        .map(|lane| {
            op.cpu
                .indexed_address(op.instruction, signed::<INDEX>(indices.get::<INDEX>(lane)).cast_unsigned())
        })
        .collect()
}

fn gather<const INDEX: usize, const W: usize>(op: &mut Operands) {
    let addresses = lane_addresses::<INDEX, W>(op, 0);
    let mut value = Vector::default();
    for (lane, &address) in addresses.iter().enumerate().filter(|&(lane, _)| op.selects(lane)) {
        load(address, &mut value.0[lane * W..][..W]);
    }
    op.write_first::<W>(addresses.len(), |lane| value.get::<W>(lane));
}

fn scatter<const INDEX: usize, const W: usize>(op: &mut Operands) {
    let (addresses, value) = (lane_addresses::<INDEX, W>(op, 1), op.read(1));
    for (lane, &address) in addresses.iter().enumerate().filter(|&(lane, _)| op.selects(lane)) {
        store(address, &value.0[lane * W..][..W]);
    }
}
