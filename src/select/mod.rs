//! The backends by name: which can run here, and which is chosen.

mod choice;
mod trial;

pub use choice::Selection;

#[cfg(target_arch = "x86_64")]
use crate::arch::x86_64;
use crate::arch::{Kernels, portable};
use crate::engine::{Route, Transform};
use crate::format::Format;
use crate::{Error, Result};

/// The instructions that do the work. Every backend writes the same bytes.
///
/// ```
/// # use kvpack::*;
/// for backend in Backend::ALL {
///     println!("{backend}: {:?}", backend.available());
/// }
/// # Ok::<(), Error>(())
/// ```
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

    /// Checks that the backend can run now. This changes nothing in the process.
    ///
    /// # Errors
    ///
    /// [`Error::BackendUnavailable`], with the first thing that is missing.
    pub fn available(self) -> Result<()> {
        self.kernels().map(drop)
    }

    /// Like [`available`](Self::available), but first asks the operating system for any permission that the
    /// backend needs. Forcing a backend does the same.
    ///
    /// Only `Amx` needs one. Linux grants it to the whole process, after which `sigaltstack` refuses small
    /// stacks, so kvpack never asks unless told to. Ask before the first plan: [`selected`](Self::selected)
    /// decides once.
    ///
    /// # Errors
    ///
    /// As for `available`, or the permission is refused.
    pub fn enable(self) -> Result<()> {
        #[cfg(kvpack_amx)]
        if self == Self::Amx {
            return x86_64::amx::enable()
                .map_err(|reason| Error::BackendUnavailable { backend: self, reason });
        }
        self.available()
    }

    /// Whether kvpack's test-only emulator stands in for the backend's instructions. Never so in a normal build.
    #[doc(hidden)]
    pub fn is_emulated(self) -> bool {
        match self {
            #[cfg(kvpack_emulated)]
            Self::Amx => x86_64::emulated::tiles() || x86_64::emulated::avx512(),
            #[cfg(kvpack_emulated)]
            Self::Avx512 => x86_64::emulated::avx512(),
            _ => false,
        }
    }

    /// The way between two formats that suit each other, on this backend.
    pub(crate) fn route(self, from: Format, to: Format, transform: Transform) -> Result<Route> {
        self.enable()?;
        Route::new(self.kernels()?, self == Self::Scalar, from, to, transform)
    }

    /// The backend's kernels, if the CPU has their features.
    pub(crate) fn kernels(self) -> Result<&'static Kernels> {
        let kernels = match self {
            // The reference calls none of them.
            Self::Portable | Self::Scalar => Ok(&portable::KERNELS),
            #[cfg(kvpack_amx)]
            Self::Amx => x86_64::amx::kernels(),
            #[cfg(all(target_arch = "x86_64", not(kvpack_amx)))]
            Self::Amx => Err(
                "it is not in this build: it needs Linux, the `amx` feature and an assembler that knows AMX",
            ),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86_64::avx2::kernels(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86_64::avx512::kernels(),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon => crate::arch::aarch64::kernels(),
            _ => Err("it is for another kind of CPU"),
        };
        kernels.map_err(|reason| Error::BackendUnavailable { backend: self, reason })
    }
}

crate::error::display_and_parse_by_name!(Backend, "backend");
