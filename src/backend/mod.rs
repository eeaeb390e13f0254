//! The backends: everything that touches a cache's bytes.

#[cfg(kvpack_amx)]
mod amx;
#[cfg(kvpack_emulated)]
mod emulated;
mod kernel;
mod mover;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod pipeline;
mod portable;
mod route;
mod scalar;
mod scratch;
mod select;
mod task;
mod trial;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use mover::Mover;
pub(crate) use route::Route;
pub(crate) use scratch::Scratch;
pub use select::Selection;
pub(crate) use task::{BlockTask, Mode, Task, TileTask};

use crate::{Error, Result};
use kernel::Kernels;

/// The instructions that do the work. Every backend writes the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// AMX tile loads and stores around AVX-512 shuffles.
    Amx,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX2, F16C and FMA.
    Avx2,
    /// Arm's Advanced SIMD.
    Neon,
    /// Plain Rust that the compiler vectorises, for any CPU.
    Portable,
    /// The reference: each layout's formula in a loop.
    Scalar,
}

impl Backend {
    /// Every backend, whether or not it can run here.
    pub const ALL: &[Self] = &[Self::Amx, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable, Self::Scalar];

    /// The name that `Display` writes, and that `FromStr` and `KVPACK_BACKEND` read.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::Scalar => "scalar",
        }
    }

    /// Whether the backend can run now and, if not, why. This changes nothing in the process.
    pub fn available(self) -> Result<()> {
        self.kernels().map(drop)
    }

    /// Like [`available`](Self::available), but first asks the operating system for any permission that the
    /// backend needs. Forcing a backend does the same.
    ///
    /// Only `Amx` needs one. Linux grants it to the whole process, after which `sigaltstack` refuses small
    /// stacks, so kvpack never asks unless told to. Ask before the first plan: [`selected`](Self::selected)
    /// decides once.
    pub fn enable(self) -> Result<()> {
        #[cfg(kvpack_amx)]
        if self == Self::Amx {
            return amx::enable().map_err(|reason| Error::BackendUnavailable { backend: self, reason });
        }
        self.available()
    }

    /// Whether kvpack's test-only emulator stands in for the backend's instructions. Never so in a normal build.
    #[doc(hidden)]
    pub fn is_emulated(self) -> bool {
        match self {
            #[cfg(kvpack_emulated)]
            Self::Amx => emulated::tiles() || emulated::avx512(),
            #[cfg(kvpack_emulated)]
            Self::Avx512 => emulated::avx512(),
            _ => false,
        }
    }

    /// The backend's kernels, if they can run here. The reference has none.
    fn kernels(self) -> Result<Option<&'static Kernels>> {
        let kernels = match self {
            Self::Scalar => return Ok(None),
            Self::Portable => Ok(&portable::KERNELS),
            #[cfg(kvpack_amx)]
            Self::Amx => amx::kernels(),
            #[cfg(all(target_arch = "x86_64", not(kvpack_amx)))]
            Self::Amx => Err(
                "it is not in this build: it needs Linux, the `amx` feature and an assembler that knows AMX",
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::avx2::kernels(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::avx512::kernels(),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon => neon::kernels(),
            _ => Err("it is for another kind of CPU"),
        };
        kernels.map(Some).map_err(|reason| Error::BackendUnavailable { backend: self, reason })
    }
}

crate::error::display_and_parse_by_name!(Backend, "backend");
