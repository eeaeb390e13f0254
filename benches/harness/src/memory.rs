//! The memory that caches are laid out in, and the data that fills it.

use fastrand::Rng;
use kvpack::DType;
use kvpack::half::{bf16, f16};

use crate::{Error, Result};

pub(crate) const PAGE: usize = 4096;

/// Page-aligned memory that has all been written, so that no timed run takes a page fault.
#[derive(Debug, Default)]
pub struct Arena(Vec<u8>);

impl Arena {
    /// The first `len` bytes. An arena that is too small is replaced by one of random bytes.
    pub fn take(&mut self, len: usize) -> Result<&mut [u8]> {
        let bytes = len.saturating_add(PAGE);
        if self.0.len() < bytes {
            self.0 = Vec::new();
            // Linux promises more than it has, and kills the process that then uses it.
            let scarce = bytes > 64 << 20 && available_memory().is_some_and(|available| bytes > available);
            if scarce || self.0.try_reserve_exact(bytes).is_err() {
                return Err(Error::OutOfMemory { bytes });
            }
            // Not zeros, which some CPUs store faster.
            let pattern = Pattern::any_bits(0);
            while self.0.len() < bytes {
                self.0.extend_from_slice(&pattern.0[..pattern.0.len().min(bytes - self.0.len())]);
            }
        }
        let start = self.0.as_ptr().align_offset(PAGE);
        Ok(&mut self.0[start..start + len])
    }
}

fn available_memory() -> Option<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.trim_end_matches("kB").trim().parse::<usize>().ok()?.checked_mul(1024)
}

/// The memory of one [`Rig`](crate::Rig) after another, kept because touching new pages is slow.
#[derive(Debug)]
pub(crate) struct Memory {
    pub source: Arena,
    pub destination: Arena,
    pub expected: Arena,
    /// What a source holds, unless it is given typical values.
    pub input: Pattern,
    /// What a destination holds before it is written.
    pub stale: Pattern,
    pub rng: Rng,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            source: Arena::default(),
            destination: Arena::default(),
            expected: Arena::default(),
            input: Pattern::any_bits(1),
            stale: Pattern::any_bits(2),
            rng: Rng::with_seed(3),
        }
    }
}

/// Random data that is repeated, to fill memory at the speed of a copy.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<u8>);

impl Pattern {
    /// A prime number of the largest elements, so that neighbouring rows, tiles and blocks all differ.
    const BYTES: usize = 4 * 32_771;

    /// NaNs, infinities and denormals included.
    fn any_bits(seed: u64) -> Self {
        let mut bytes = vec![0; Self::BYTES];
        Rng::with_seed(seed).fill(&mut bytes);
        Self(bytes)
    }

    /// Values like a model's, for timing arithmetic, which on denormals is far slower on some CPUs.
    pub fn typical(dtype: DType, rng: &mut Rng) -> Self {
        let mut bytes = vec![0; Self::BYTES];
        for element in bytes.chunks_exact_mut(dtype.size()) {
            let value = (rng.f32() - rng.f32()) * 8.0;
            match dtype {
                DType::F16 => element.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
                DType::Bf16 => element.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
                DType::F32 => element.copy_from_slice(&value.to_ne_bytes()),
                DType::I8 => rng.fill(element),
                // Below 8 in e4m3 and 128 in e5m2, and never NaN.
                _ => element.fill(rng.u8(1..0x50) | rng.u8(..) & 0x80),
            }
        }
        Self(bytes)
    }

    /// Shifted, so that a layer which is made from another's memory comes out wrong.
    pub fn of_layer(&self, layer: usize) -> Self {
        let (front, back) = self.0.split_at(4 * layer % Self::BYTES);
        Self([back, front].concat())
    }

    pub fn fill(&self, memory: &mut [u8]) {
        memory.chunks_mut(Self::BYTES).for_each(|chunk| chunk.copy_from_slice(&self.0[..chunk.len()]));
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The first position at which `found` is not `expected` repeated, and the byte that belongs there.
pub(crate) fn first_difference(found: &[u8], expected: &[u8]) -> Option<(usize, u8)> {
    let (index, chunk) =
        found.chunks(expected.len()).enumerate().find(|(_, chunk)| !expected.starts_with(chunk))?;
    let at = chunk.iter().zip(expected).position(|(a, b)| a != b)?;
    Some((index * expected.len() + at, expected[at]))
}
