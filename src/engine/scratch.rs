//! Working memory, kept by each thread between runs.

use std::cell::Cell;

use crate::arch::LINE;
use crate::tuning::KEPT_SCRATCH_BYTES;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through pointers")] [u8; LINE]);

thread_local! {
    static KEPT: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// Memory that starts on a cache line.
#[derive(Debug, Default)]
pub struct Scratch {
    lines: Vec<Line>,
    /// The most that was reserved. What a thread had kept may be longer.
    bytes: usize,
}

impl Scratch {
    /// What this thread has kept, if that is long enough.
    pub fn kept(bytes: usize) -> Option<Self> {
        let scratch = Self { lines: KEPT.try_with(Cell::take).unwrap_or_default(), bytes };
        (bytes <= scratch.lines.capacity() * LINE).then_some(scratch)
    }

    /// Makes it at least `bytes` long. After an error it is as it was.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.lines.capacity() * LINE {
            let mut lines = KEPT.try_with(Cell::take).unwrap_or_default();
            if bytes > lines.capacity() * LINE {
                lines = Vec::new();
                let reserved = lines.try_reserve_exact(bytes.div_ceil(LINE));
                reserved.map_err(|_| Error::OutOfMemory { bytes, purpose: "scratch" })?;
            }
            self.lines = lines;
        }
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The start of `bytes` bytes, which must have been reserved.
    pub(super) fn start(&mut self, bytes: usize) -> *mut u8 {
        assert!(
            bytes <= self.bytes,
            "a task needs {bytes} bytes of scratch, and {} were reserved",
            self.bytes
        );
        self.lines.as_mut_ptr().cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if (1..=KEPT_SCRATCH_BYTES / LINE).contains(&self.lines.capacity()) {
            // This fails only while the thread is ending, and then the memory is freed.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(&mut self.lines)));
        }
    }
}
