//! Reads an instruction's sources and writes its result, with broadcasts and write masks.

use iced_x86::{Instruction, OpKind, Register};

use crate::cpu::{Cpu, Vector, load, store};

pub struct Operands<'a> {
    pub instruction: &'a Instruction,
    pub cpu: &'a mut Cpu,
    /// The lanes that the write mask selects.
    pub mask: u64,
}

impl<'a> Operands<'a> {
    pub fn new(instruction: &'a Instruction, cpu: &'a mut Cpu) -> Self {
        let mask = match instruction.op_mask() {
            Register::None => u64::MAX,
            register => cpu.k[register.number()],
        };
        Self { instruction, cpu, mask }
    }

    pub fn is_memory(&self, operand: u32) -> bool {
        self.instruction.op_kind(operand) == OpKind::Memory
    }

    pub fn is_immediate(&self, operand: u32) -> bool {
        self.instruction.op_kind(operand) == OpKind::Immediate8
    }

    pub fn immediate(&self) -> usize {
        self.instruction.immediate8().into()
    }

    /// The operand's size in bytes.
    pub fn size(&self, operand: u32) -> usize {
        if self.is_memory(operand) {
            self.instruction.memory_size().size()
        } else {
            self.instruction.op_register(operand).size()
        }
    }

    /// How many `W`-byte lanes the destination has.
    pub fn lanes<const W: usize>(&self) -> usize {
        self.size(0) / W
    }

    pub fn selects(&self, lane: usize) -> bool {
        self.mask >> lane & 1 != 0
    }

    /// The whole operand, of any kind. A scalar fills the lowest lane.
    pub fn read(&self, operand: u32) -> Vector {
        let mut value = Vector::default();
        let register = self.instruction.op_register(operand);
        if self.is_memory(operand) {
            let size = self.size(operand);
            load(self.cpu.address(self.instruction), &mut value.0[..size]);
            if self.instruction.is_broadcast() {
                (size..64).step_by(size).for_each(|offset| value.0.copy_within(..size, offset));
            }
        } else if register.is_vector_register() {
            value = self.cpu.zmm[register.number()];
        } else if register.is_k() {
            value.set::<8>(0, self.cpu.k[register.number()]);
        } else if self.is_immediate(operand) {
            value.set::<8>(0, self.immediate() as u64);
        } else {
            value.set::<8>(0, self.cpu.general(register));
        }
        value
    }

    /// An operand of a lane-by-lane instruction, which does not touch the memory of masked-off lanes.
    pub fn read_selected<const W: usize>(&self, operand: u32) -> Vector {
        if !self.is_memory(operand) || self.instruction.is_broadcast() || self.mask == u64::MAX {
            return self.read(operand);
        }
        let (mut value, address) = (Vector::default(), self.cpu.address(self.instruction));
        for lane in (0..self.size(operand) / W).filter(|&lane| self.selects(lane)) {
            load(address + (lane * W) as u64, &mut value.0[lane * W..][..W]);
        }
        value
    }

    /// Sets each lane of the destination that the mask selects.
    pub fn write<const W: usize>(&mut self, result: impl Fn(usize) -> u64) {
        self.write_first::<W>(self.lanes::<W>(), result);
    }

    /// Like `write` for the first `lanes` lanes. The rest of a register becomes zero.
    pub fn write_first<const W: usize>(&mut self, lanes: usize, result: impl Fn(usize) -> u64) {
        let mut value = Vector::default();
        (0..lanes).for_each(|lane| value.set::<W>(lane, result(lane)));
        if self.mask == u64::MAX {
            return self.write_unmasked(&value, lanes * W);
        }
        if self.is_memory(0) {
            let address = self.cpu.address(self.instruction);
            for lane in (0..lanes).filter(|&lane| self.selects(lane)) {
                store(address + (lane * W) as u64, &value.0[lane * W..][..W]);
            }
            return;
        }
        let kept = if self.instruction.zeroing_masking() { Vector::default() } else { self.read(0) };
        for lane in (0..lanes).filter(|&lane| !self.selects(lane)) {
            value.set::<W>(lane, kept.get::<W>(lane));
        }
        self.write_unmasked(&value, lanes * W);
    }

    /// Writes `size` bytes to memory, or all of `value` to a register.
    fn write_unmasked(&mut self, value: &Vector, size: usize) {
        let register = self.instruction.op0_register();
        if self.is_memory(0) {
            store(self.cpu.address(self.instruction), &value.0[..size]);
        } else if register.is_vector_register() {
            self.cpu.zmm[register.number()] = *value;
        } else if register.is_k() {
            self.cpu.k[register.number()] = value.get::<8>(0);
        } else {
            self.cpu.gpr[register.full_register().number()] = value.get::<8>(0);
        }
    }

    /// Writes one zero-extended `W`-byte value, to a destination of any kind.
    pub fn write_scalar<const W: usize>(&mut self, value: u64) {
        self.write_first::<W>(1, |_| value);
    }

    /// `destination = operation(source)`, lane by lane.
    pub fn unary<const W: usize>(&mut self, operation: impl Fn(u64) -> u64) {
        self.convert::<W, W>(operation);
    }

    /// Like `unary`, between lanes of different widths.
    pub fn convert<const FROM: usize, const TO: usize>(&mut self, operation: impl Fn(u64) -> u64) {
        let source = self.read_selected::<FROM>(1);
        let lanes = if TO < FROM { self.size(1) / FROM } else { self.lanes::<TO>() };
        self.write_first::<TO>(lanes, |lane| operation(source.get::<FROM>(lane)));
    }

    /// `destination = operation(first source, second source)`, lane by lane.
    pub fn binary<const W: usize>(&mut self, operation: impl Fn(u64, u64) -> u64) {
        let (a, b) = (self.read(1), self.read_selected::<W>(2));
        self.write::<W>(|lane| operation(a.get::<W>(lane), b.get::<W>(lane)));
    }

    /// Like `binary` for the lowest lane. The others come from the first source, whatever the mask.
    pub fn lowest<const W: usize>(&mut self, operation: impl Fn(u64, u64) -> u64) {
        let (mut a, b) = (self.read(1), self.read_selected::<W>(2));
        a.set::<W>(0, operation(a.get::<W>(0), b.get::<W>(0)));
        self.mask |= !1;
        self.write::<W>(|lane| a.get::<W>(lane));
    }

    /// Like `binary`, with the destination as the first of three inputs.
    pub fn ternary<const W: usize>(&mut self, operation: impl Fn(u64, u64, u64) -> u64) {
        let (a, b, c) = (self.read(0), self.read(1), self.read_selected::<W>(2));
        self.write::<W>(|lane| operation(a.get::<W>(lane), b.get::<W>(lane), c.get::<W>(lane)));
    }

    /// Sets a mask register to the selected lanes for which `test` holds.
    pub fn compare<const W: usize>(&mut self, test: impl Fn(u64, u64) -> bool) {
        let (a, b) = (self.read(1), self.read_selected::<W>(2));
        self.write_mask::<W>(|lane| test(a.get::<W>(lane), b.get::<W>(lane)));
    }

    /// Sets a mask register, with one bit for each lane of the first source.
    pub fn write_mask<const W: usize>(&mut self, bit: impl Fn(usize) -> bool) {
        let bits = (0..self.size(1) / W).fold(0, |bits, lane| bits | u64::from(bit(lane)) << lane);
        self.cpu.k[self.instruction.op0_register().number()] = bits & self.mask;
    }
}
