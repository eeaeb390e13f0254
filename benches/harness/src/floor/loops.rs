//! The loops that compete to be a floor. Which is fastest depends on the CPU and on where the data is.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::fmt;

use super::{Floor, Span};

const LINE: usize = 64;
/// The bytes that a loop moves from one place before it turns to the next.
const STEP: usize = 4 * LINE;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Loop {
    floor: Floor,
    /// Always a width that this CPU has.
    vector_bytes: usize,
    /// The parts of a block that are walked side by side. Hardware prefetchers follow each separately.
    ways: usize,
    prefetch: Prefetch,
}

/// Which cache to prefetch into, and how many bytes ahead.
#[derive(Clone, Copy, Debug)]
enum Prefetch {
    Off,
    L1(usize),
    L2(usize),
    /// Into L2, three times over, for CPUs that drop prefetches.
    Thrice(usize),
}

impl Loop {
    pub fn candidates(floor: Floor) -> Vec<Self> {
        use Prefetch::{L1, L2, Off, Thrice};
        let mut loops = Vec::new();
        if floor == Floor::Memcpy {
            return vec![Self { floor, vector_bytes: 0, ways: 1, prefetch: Off }];
        }
        let prefetches: &[_] = if cfg!(target_arch = "x86_64") {
            &[Off, L1(512), L1(2048), L2(2048), L2(8192), Thrice(2048), Thrice(8192)]
        } else {
            &[Off]
        };
        for &vector_bytes in vector_widths() {
            for ways in [1, 2, 4, 8] {
                loops.extend(prefetches.iter().map(|&prefetch| Self { floor, vector_bytes, ways, prefetch }));
            }
        }
        loops
    }

    /// # Safety
    ///
    /// Each span must be readable at `from` and writable at `to`, and nothing else may use its `to`. For
    /// read and touch the two are the same; for a copy they must not overlap.
    pub unsafe fn run(self, spans: &[Span]) {
        // SAFETY: the caller's promise; `candidates` offers only the widths that the CPU has.
        unsafe {
            match (self.floor, self.vector_bytes) {
                (Floor::Memcpy, _) => {
                    spans.iter().for_each(|span| span.from.copy_to_nonoverlapping(span.to, span.len))
                }
                #[cfg(target_arch = "x86_64")]
                (_, 64) => self.run_avx512(spans),
                #[cfg(target_arch = "x86_64")]
                (_, 32) => self.run_avx2(spans),
                _ => self.run_baseline(spans),
            }
        }
    }

    /// Calls `step` on each line-aligned `STEP` of the spans, and moves the bytes around them itself.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn walk(self, spans: &[Span], step: impl Fn(*const u8, *mut u8)) {
        for (index, span) in spans.iter().enumerate() {
            let head = span.to.align_offset(LINE).min(span.len);
            let way_len = (span.len - head) / (self.ways * STEP) * STEP;
            let (from, to) = (span.from.wrapping_add(head), span.to.wrapping_add(head));
            let next = spans.get(index + 1).unwrap_or(span).from;
            let distance = self.prefetch.distance().min(way_len);
            for offset in (0..way_len).step_by(STEP) {
                // Near the end of a way, what comes next is the same way of the next block.
                let ahead = match offset + distance < way_len {
                    true => from.wrapping_add(distance),
                    false => next.wrapping_add(distance).wrapping_sub(way_len),
                };
                for way in 0..self.ways {
                    let at = way * way_len + offset;
                    self.prefetch.fetch(ahead.wrapping_add(at));
                    step(from.wrapping_add(at), to.wrapping_add(at));
                }
            }
            for edge in [0..head, head + way_len * self.ways..span.len] {
                // SAFETY: the edge is within the span, which the caller vouches for.
                unsafe {
                    let to = span.to.add(edge.start);
                    match self.floor {
                        Floor::Read => read(to, edge.len()),
                        Floor::Touch => invert(to, edge.len()),
                        _ => span.from.add(edge.start).copy_to_nonoverlapping(to, edge.len()),
                    }
                }
            }
        }
    }
}

/// Defines `Loop::$name`, which reads, touches or streams with one vector type.
#[cfg(target_arch = "x86_64")]
macro_rules! vector_loop {
    ($name:ident, $feature:literal, $vector:ty, $splat:ident, $load:ident, $xor:ident, $store:ident, $stream:ident) => {
        impl Loop {
            /// # Safety
            ///
            /// As for [`run`](Self::run), and the CPU must have the feature.
            #[target_feature(enable = $feature)]
            unsafe fn $name(self, spans: &[Span]) {
                const COUNT: usize = STEP / size_of::<$vector>();
                // SAFETY: the caller vouches for the spans, and `walk` gives steps within them, aligned at `to`.
                unsafe {
                    if self.floor == Floor::Read {
                        return self.walk(spans, |_, at| {
                            (0..COUNT).for_each(|index| _ = at.cast::<$vector>().add(index).read_volatile())
                        });
                    }
                    if self.floor == Floor::Touch {
                        return self.walk(spans, |_, to| {
                            for at in (0..COUNT).map(|index| to.cast::<$vector>().add(index)) {
                                $store(at, $xor($load(at), $splat(-1)));
                            }
                        });
                    }
                    self.walk(spans, |from, to| {
                        let vectors: [$vector; COUNT] = from.cast::<[$vector; COUNT]>().read_unaligned();
                        for (index, vector) in vectors.into_iter().enumerate() {
                            $stream(to.cast::<$vector>().add(index), vector);
                        }
                    });
                    _mm_sfence();
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
vector_loop! { run_avx512, "avx512f", __m512i, _mm512_set1_epi32, _mm512_load_si512, _mm512_xor_si512, _mm512_store_si512, _mm512_stream_si512 }
#[cfg(target_arch = "x86_64")]
vector_loop! { run_avx2, "avx2", __m256i, _mm256_set1_epi32, _mm256_load_si256, _mm256_xor_si256, _mm256_store_si256, _mm256_stream_si256 }
#[cfg(target_arch = "x86_64")]
vector_loop! { run_baseline, "sse2", __m128i, _mm_set1_epi32, _mm_load_si128, _mm_xor_si128, _mm_store_si128, _mm_stream_si128 }

#[cfg(not(target_arch = "x86_64"))]
impl Loop {
    /// Read and touch only, vectorised by the compiler.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn run_baseline(self, spans: &[Span]) {
        // SAFETY: the caller vouches for the spans, and `walk` gives steps within them.
        unsafe {
            self.walk(
                spans,
                |_, to| if self.floor == Floor::Read { read(to, STEP) } else { invert(to, STEP) },
            )
        }
    }
}

/// The widest vectors, and half that where wide ones may slow the clock.
fn vector_widths() -> &'static [usize] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        return &[64, 32];
    } else if is_x86_feature_detected!("avx2") {
        return &[32];
    }
    &[16]
}

/// # Safety
///
/// The bytes must be the caller's alone.
#[inline(always)]
unsafe fn invert(at: *mut u8, len: usize) {
    // SAFETY: the caller gives bytes that it alone may use.
    unsafe { std::slice::from_raw_parts_mut(at, len) }.iter_mut().for_each(|byte| *byte = !*byte);
}

/// # Safety
///
/// The bytes must be readable.
#[inline(always)]
unsafe fn read(at: *const u8, len: usize) {
    // SAFETY: the caller gives bytes that it may read.
    std::hint::black_box(
        unsafe { std::slice::from_raw_parts(at, len) }.iter().fold(0, |all, byte| all ^ byte),
    );
}

impl Prefetch {
    fn distance(self) -> usize {
        match self {
            Self::Off => 0,
            Self::L1(distance) | Self::L2(distance) | Self::Thrice(distance) => distance,
        }
    }

    #[inline(always)]
    fn fetch(self, step: *const u8) {
        let lines = (0..STEP / LINE).map(|line| step.wrapping_add(line * LINE));
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has SSE, and a prefetch may name any address.
        unsafe {
            match self {
                Self::Off => {}
                Self::L1(_) => lines.for_each(|line| _mm_prefetch::<_MM_HINT_T0>(line.cast())),
                Self::L2(_) => lines.for_each(|line| _mm_prefetch::<_MM_HINT_T1>(line.cast())),
                Self::Thrice(_) => (0..3)
                    .for_each(|_| lines.clone().for_each(|line| _mm_prefetch::<_MM_HINT_T1>(line.cast()))),
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = lines;
    }
}

impl fmt::Display for Loop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.floor == Floor::Memcpy {
            return f.write_str("the C library's");
        }
        write!(f, "{}-bit, {}-way, ", self.vector_bytes * 8, self.ways)?;
        match self.prefetch {
            Prefetch::Off => f.write_str("no prefetch"),
            Prefetch::L1(distance) => write!(f, "L1 prefetch {distance} B ahead"),
            Prefetch::L2(distance) => write!(f, "L2 prefetch {distance} B ahead"),
            Prefetch::Thrice(distance) => write!(f, "threefold L2 prefetch {distance} B ahead"),
        }
    }
}
