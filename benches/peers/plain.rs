//! The sweep's floor: the loop that an engine would write for sizes that it learns at run time.

use std::ptr::copy_nonoverlapping;
use std::sync::LazyLock;

use kvpack::half::{bf16, f16};
use kvpack::{DType, Format, Half};

use crate::sweep::{CRequest, Prepared, Spec};

/// In every layout, an element's offset is a sum of one term for each axis. Each pair is for the source and the
/// destination.
pub struct Tables {
    formats: [Format; 2],
    head_strides: [usize; 2],
    parts: Vec<Part>,
    /// The elements that go through the scratch at a time: none, a tile, or a block if block sizes differ.
    staged: usize,
    scratch: Vec<u16>,
}

/// The keys, the values, or both where they lie side by side.
struct Part {
    tokens: [Vec<usize>; 2],
    channels: Vec<[u32; 2]>,
    is_dense: bool,
}

impl Tables {
    pub fn new(formats @ [from, to]: [Format; 2], spec: &Spec) -> Self {
        let shape = from.shape();
        let part = |(half, dim): (Half, usize)| {
            let at =
                |format: Format, token, channel| format.element_offset(half, 0, 0, token, channel).unwrap();
            let rotates = spec.rotates != 0 && half == Half::Keys;
            let origin = |channel| if rotates { channel / 2 + channel % 2 * dim / 2 } else { channel };
            let channels: Vec<_> = (0..dim)
                .map(|c| {
                    [at(from, 0, origin(c)) - at(from, 0, 0), at(to, 0, c) - at(to, 0, 0)].map(|at| at as u32)
                })
                .collect();
            let tokens =
                formats.map(|side| (0..side.shape().block_size).map(|token| at(side, token, 0)).collect());
            Part { tokens, is_dense: (0..).zip(&channels).all(|(c, &pair)| pair == [c; 2]), channels }
        };
        let halves = [(Half::Keys, shape.key_dim), (Half::Values, shape.value_dim)];
        let mut parts: Vec<_> = halves.into_iter().filter(|half| half.1 > 0).map(part).collect();
        if formats.iter().all(|side| side.layout() == kvpack::Layout::Plain)
            && from.dtype() == to.dtype()
            && spec.rotates == 0
        {
            parts.truncate(1);
            parts[0].channels.resize(shape.key_dim + shape.value_dim, [0; 2]);
        }
        let [a, b] = formats.map(|side| side.elements() / side.shape().blocks);
        let staged = match spec.memory[0] == spec.memory[1] && from != to {
            true if a == b => a / shape.heads,
            true => a.max(b),
            false => 0,
        };
        let head_strides = formats.map(|side| side.tile_offset(Half::Keys, 0, 1).unwrap_or(0));
        Self { formats, head_strides, parts, staged, scratch: vec![0; staged] }
    }

    /// Neighbouring tokens, as their block and first token on each side, and their count.
    fn runs(
        &self,
        ([ids, blocks, slots], to_slots): ([&[i64]; 3], bool),
    ) -> Vec<([(usize, usize); 2], usize)> {
        let [a, b] = self.formats.map(|side| side.shape().block_size);
        let slot = |ids: &[i64], size: usize, token: usize| ids[token / size] as usize * size + token % size;
        let run = |from: usize, to: usize, count| ([(from / a, from % a), (to / b, to % b)], count);
        if !to_slots && slots.is_empty() {
            let (blocks, [from, to]) =
                if blocks.is_empty() { (ids, [a.max(b); 2]) } else { (blocks, [a, b]) };
            let starts = (0..ids.len() * to).step_by(a.min(b));
            return starts.map(|at| run(slot(blocks, from, at), slot(ids, to, at), a.min(b))).collect();
        }
        let mut runs: Vec<([(usize, usize); 2], usize)> = Vec::new();
        for token in 0..ids.len().max(slots.len()) {
            let listed = |slots: &[i64]| slots.get(token).map_or(token, |&slot| slot as usize);
            let next = run(listed(slots), if to_slots { listed(ids) } else { token }, 1);
            match runs.last_mut() {
                Some((first, count)) if first.map(|(block, at)| (block, at + *count)) == next.0 => {
                    *count += 1
                }
                _ => runs.push(next),
            }
        }
        runs
    }

    /// # Safety
    ///
    /// As for [`through_loop`], and `S` and `T` must be the two sides' elements, which are alike if it `COPIES`.
    unsafe fn run<S: Copy, T, const COPIES: bool>(
        &mut self,
        spec: &Spec,
        request: &CRequest,
        cast: impl Fn(S, f32) -> T,
    ) {
        let [a, b] = self.formats.map(|side| side.shape());
        let strides = self.formats.map(|side| side.elements() / side.shape().blocks);
        let is_alike = COPIES && spec.rotates == 0 && self.formats[0].layout() == self.formats[1].layout();
        let is_alike =
            is_alike && a.block_size == b.block_size && self.head_strides[0] == self.head_strides[1];
        let (first_head, scratch) = (a.heads - b.heads, self.scratch.as_mut_ptr().cast::<S>());
        // SAFETY: the request's tokens lie in the layers, and the tables hold offsets within a block.
        unsafe {
            let runs = self.runs(request.lists());
            for layer in 0..spec.layers {
                let [source, destination] = spec.layer(layer);
                let (source, destination) = (source.cast::<S>(), destination.cast::<T>());
                for &([(from_block, from_token), (to_block, to_token)], count) in &runs {
                    let start = from_block * strides[0] + first_head * self.head_strides[0];
                    let block = destination.add(to_block * strides[1]);
                    if is_alike && count == b.block_size {
                        copy_nonoverlapping(source.add(start), block.cast(), strides[1]);
                        continue;
                    }
                    for head in 0..b.heads {
                        let at = start + head * self.head_strides[0];
                        let (mut from, to) = (source.add(at), block.add(head * self.head_strides[1]));
                        if let Some(within) = at.checked_rem(self.staged) {
                            if within == 0 && from_token == 0 {
                                copy_nonoverlapping(from, scratch, self.staged);
                            }
                            from = scratch.add(within);
                        }
                        for (half, part) in self.parts.iter().enumerate() {
                            let scale = *spec.scales.add((layer * 2 + half) * a.heads + head);
                            let scale = if size_of::<T>() == 1 { scale.recip() } else { scale };
                            let [from_tokens, to_tokens] = &part.tokens;
                            for (&x, &y) in
                                from_tokens[from_token..][..count].iter().zip(&to_tokens[to_token..])
                            {
                                let (from, to, dim) = (from.add(x), to.add(y), part.channels.len());
                                match part.is_dense {
                                    true if COPIES => copy_nonoverlapping(from, to.cast(), dim),
                                    true => (0..dim).for_each(|c| to.add(c).write(cast(*from.add(c), scale))),
                                    false => part.channels.iter().for_each(|&[x, y]| {
                                        to.add(y as usize).write(cast(*from.add(x as usize), scale));
                                    }),
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let size = f32::from_bits((code as u32 & 0x7f) << 20) * 2f32.powi(120);
        if size > 448.0 { f32::NAN } else { size }.copysign(f32::from(code as i8))
    })
});

/// Saturates, and rounds to nearest even.
fn to_e4m3(value: f32) -> u8 {
    let size = value.abs().min(448.0);
    let bits = size.to_bits();
    // The last place of 16,384 is worth fp8's least subnormal, so the addition rounds.
    let subnormal = (size + 16384.0).to_bits();
    let normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    (if size < 1.0 / 64.0 { subnormal } else { normal }) as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

/// # Safety
///
/// The spec must be valid and prepared, and the request must list distinct tokens of it. A move within a cache must
/// not write a token that it reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn through_loop(spec: &Spec, prepared: &mut Prepared, request: &CRequest) {
    let tables = &mut prepared.tables;
    let quantize = |bits: u16, scale| to_e4m3(f32::from_bits(u32::from(bits) << 16) * scale);
    let values = &*E4M3;
    let dequantize = |code: u8, scale| bf16::from_f32(values[usize::from(code)] * scale);
    let round = |bits, _| bf16::from_f32(f16::from_bits(bits).to_f32_const());
    // SAFETY: the caller's promise.
    unsafe {
        match tables.formats.map(|side| side.dtype()) {
            [_, DType::F8E4M3] => tables.run::<_, _, false>(spec, request, quantize),
            [DType::F8E4M3, _] => tables.run::<_, _, false>(spec, request, dequantize),
            [DType::F16, _] => tables.run::<_, _, false>(spec, request, round),
            _ => tables.run::<u16, _, true>(spec, request, |bits, _| bits),
        }
    }
}
