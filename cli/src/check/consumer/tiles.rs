//! The matrix product, on tiles.

use kvpack::Backend;
use kvpack::half::bf16;

/// The length of the reduced axis: two tiles deep.
pub const DEPTH: usize = 64;
const COLUMNS: usize = 16;
/// The elements in a panel.
pub const PANEL: usize = DEPTH * COLUMNS;

/// Proof that this process can run AMX-BF16.
#[derive(Clone, Copy)]
pub struct Tiles(());

impl Tiles {
    pub fn enable() -> kvpack::Result<Self> {
        Backend::Amx.enable().map(Self)
    }

    /// A row times a panel, whose bytes are the B operand as they lie.
    #[cfg(target_arch = "x86_64")]
    pub fn multiply(self, row: &[bf16; DEPTH], panel: &[bf16; PANEL]) -> [f32; COLUMNS] {
        // Palette 1, with 64-byte rows: one in the sum and in A, and sixteen in B.
        let mut config = [0u8; 64];
        config[0] = 1;
        for (tile, rows) in [1, 1, 16].into_iter().enumerate() {
            (config[16 + 2 * tile], config[48 + tile]) = (64, rows);
        }
        let mut product = [0.0; COLUMNS];
        // SAFETY: `self` proves that tiles can run. They read the 128 bytes of `row` and the 2,048 of
        // `panel`, and write the 64 of `product`.
        unsafe {
            std::arch::asm!(
                "ldtilecfg [{config}]",
                "tilezero tmm0",
                "tileloadd tmm1, [{row} + {stride}]",
                "tileloadd tmm2, [{panel} + {stride}]",
                "tdpbf16ps tmm0, tmm1, tmm2",
                "tileloadd tmm1, [{row} + {stride} + 64]",
                "tileloadd tmm2, [{panel} + {stride} + 1024]",
                "tdpbf16ps tmm0, tmm1, tmm2",
                "tilestored [{product} + {stride}], tmm0",
                "tilerelease",
                config = in(reg) config.as_ptr(),
                row = in(reg) row.as_ptr(),
                panel = in(reg) panel.as_ptr(),
                product = in(reg) product.as_mut_ptr(),
                stride = in(reg) 64usize,
                clobber_abi("C"),
                options(nostack),
            );
        }
        product
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn multiply(self, _: &[bf16; DEPTH], _: &[bf16; PANEL]) -> [f32; COLUMNS] {
        unreachable!("only x86-64 has tiles")
    }
}
