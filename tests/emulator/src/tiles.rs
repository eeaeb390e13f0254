//! AMX-TILE and AMX-BF16 with palette 1, refusing what the hardware refuses.

use iced_x86::{Instruction, Mnemonic};

use crate::cpu::{Cpu, Vector, load, store};
use crate::{Fault, machine};

const TILES: usize = 8;
const MOST_ROWS: usize = 16;
const MOST_ROW_BYTES: usize = 64;

/// Offsets in the 64-byte configuration.
const PALETTE: usize = 0;
const START_ROW: usize = 1;
const ROW_BYTES: usize = 16;
const ROWS: usize = 48;

#[derive(Default)]
pub struct Tiles {
    /// All zero while tiles are released.
    config: Vector,
    data: [[Vector; MOST_ROWS]; TILES],
}

#[derive(Clone, Copy)]
struct Tile {
    number: usize,
    rows: usize,
    row_bytes: usize,
}

impl Tile {
    fn in_config(config: &Vector, number: usize) -> Self {
        let row_bytes = config.get::<2>(ROW_BYTES / 2 + number) as usize;
        Self { number, rows: config.0[ROWS + number].into(), row_bytes }
    }
}

impl Tiles {
    pub fn execute(&mut self, instruction: &Instruction, cpu: &Cpu) -> Result<(), Fault> {
        match instruction.mnemonic() {
            Mnemonic::Ldtilecfg => return self.configure(cpu.address(instruction)),
            Mnemonic::Sttilecfg => {
                store(cpu.address(instruction), &self.config.0);
                return Ok(());
            }
            Mnemonic::Tilerelease => *self = Self::default(),
            Mnemonic::Tilezero => self.data[self.operand(instruction, 0)?.number] = Default::default(),
            Mnemonic::Tileloadd | Mnemonic::Tileloaddt1 => {
                let tile = self.operand(instruction, 0)?;
                for (row, address) in self.rows_in_memory(tile, instruction, cpu)? {
                    load(address, &mut self.data[tile.number][row].0[..tile.row_bytes]);
                }
            }
            Mnemonic::Tilestored => {
                let tile = self.operand(instruction, 1)?;
                for (row, address) in self.rows_in_memory(tile, instruction, cpu)? {
                    store(address, &self.data[tile.number][row].0[..tile.row_bytes]);
                }
            }
            Mnemonic::Tdpbf16ps => {
                let operand = |index| self.operand(instruction, index);
                self.multiply_bf16(operand(0)?, operand(1)?, operand(2)?)?;
            }
            _ => return Err("unknown instruction".into()),
        }
        self.config.0[START_ROW] = 0;
        Ok(())
    }

    fn configure(&mut self, address: u64) -> Result<(), Fault> {
        let mut config = Vector::default();
        load(address, &mut config.0);
        match config.0[PALETTE] {
            0 => config = Vector::default(),
            1 => check_palette_1(&config).map_err(|rule| format!("bad tile configuration: {rule}"))?,
            palette => return Err(format!("bad tile configuration: there is no palette {palette}")),
        }
        *self = Self { config, ..Self::default() };
        Ok(())
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Result<Tile, Fault> {
        let tile = Tile::in_config(&self.config, instruction.op_register(index).number());
        let Tile { number, rows, row_bytes } = tile;
        if rows == 0 {
            Err(format!("tile {number} is not configured"))
        } else if row_bytes % 4 != 0 {
            Err(format!("tile {number} has rows of {row_bytes} bytes, which is not a multiple of 4"))
        } else if !machine::tiles_permitted() {
            Err("the process has not asked for permission to use tiles".into())
        } else {
            Ok(tile)
        }
    }

    /// Each row still to be moved, with its address. The scaled index register is the stride.
    fn rows_in_memory(
        &self,
        tile: Tile,
        instruction: &Instruction,
        cpu: &Cpu,
    ) -> Result<impl Iterator<Item = (usize, u64)> + use<>, Fault> {
        let start_row = usize::from(self.config.0[START_ROW]);
        if start_row >= tile.rows {
            return Err(format!("start row {start_row} is past the end of tile {}", tile.number));
        }
        let first = cpu.indexed_address(instruction, 0);
        let stride = cpu.address(instruction).wrapping_sub(first);
        Ok((start_row..tile.rows).map(move |row| (row, first.wrapping_add(stride.wrapping_mul(row as u64)))))
    }

    /// `c += a * b`, where each 32-bit lane of `a` and `b` holds two steps of the reduced axis.
    fn multiply_bf16(&mut self, c: Tile, a: Tile, b: Tile) -> Result<(), Fault> {
        if c.number == a.number || c.number == b.number || a.number == b.number {
            return Err("the three tiles must differ".into());
        }
        if c.rows != a.rows || c.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows {
            return Err("the tiles' shapes do not form a matrix product".into());
        }
        let widen = |row: &Vector, lane| flush(f32::from_bits((row.get::<2>(lane) as u32) << 16));
        for m in 0..c.rows {
            for n in 0..c.row_bytes / 4 {
                // The even and the odd steps are summed apart.
                let [even, odd] = [0, 1].map(|half| {
                    (0..b.rows).fold(0.0, |sum, k| {
                        let left = widen(&self.data[a.number][m], 2 * k + half);
                        flush(left.mul_add(widen(&self.data[b.number][k], 2 * n + half), sum))
                    })
                });
                let row = &mut self.data[c.number][m];
                let sum = flush(f32::from_bits(row.get::<4>(n) as u32)) + flush(even + odd);
                row.set::<4>(n, flush(sum).to_bits().into());
            }
        }
        Ok(())
    }
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

fn check_palette_1(config: &Vector) -> Result<(), Fault> {
    let mut reserved = (START_ROW + 1..ROW_BYTES).chain(ROW_BYTES + 2 * TILES..ROWS).chain(ROWS + TILES..64);
    if let Some(offset) = reserved.find(|&offset| config.0[offset] != 0) {
        return Err(format!("reserved byte {offset} is not zero"));
    }
    for Tile { number, rows, row_bytes } in (0..TILES).map(|number| Tile::in_config(config, number)) {
        if rows > MOST_ROWS || row_bytes > MOST_ROW_BYTES || (rows == 0) != (row_bytes == 0) {
            return Err(format!("tile {number} cannot have {rows} rows of {row_bytes} bytes"));
        }
    }
    Ok(())
}
