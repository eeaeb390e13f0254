//! One call of attention, and what it should give: its definition in f64, on elements placed by the documented formulas.

use kvpack::{Attention, Backend, Batch, Buffer, BufferMut, Cast, DType, Piece};

use crate::cache::{KEYS, VALUES, size};
use crate::numbers::{read, write};
use crate::{Cache, Guarded, Placement, buffer, convert, splitmix64};

/// A valid call. Every byte that it should not read holds NaN, where the type has one.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are attention's options")]
pub struct Step {
    pub cache: Cache,
    /// The query heads for each KV head.
    pub group: usize,
    /// The query's, and the output's.
    pub dtypes: [DType; 2],
    /// The elements left out after each head's row, and after each token's heads.
    pub gaps: [usize; 2],
    /// The length of each, and how many of its tokens have queries. They take blocks in turn, and may share some.
    pub requests: Vec<(usize, usize)>,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub has_sinks: bool,
    pub scales_by_head: bool,
    pub placement: Placement,
    pub seed: u8,
}

/// A step's memory, with each output's right value and how far from it f32 arithmetic may land.
struct Laid {
    cache: Vec<Guarded>,
    query: Guarded,
    expected: Vec<(f64, f64)>,
}

impl Step {
    /// With one query token for each length, and no options.
    pub fn new(cache: Cache, group: usize, dtype: DType, lengths: &[usize]) -> Self {
        Self {
            cache,
            group,
            dtypes: [dtype; 2],
            gaps: [0; 2],
            requests: lengths.iter().map(|&length| (length, 1)).collect(),
            scale: None,
            window: None,
            soft_cap: None,
            has_sinks: false,
            scales_by_head: false,
            placement: Placement::AtEnd,
            seed: 0,
        }
    }

    /// What kvpack makes of it.
    pub fn attention(&self, backend: Backend) -> kvpack::Result<Attention> {
        let mut builder = Attention::builder(self.cache.format()?, self.query_heads(), self.dtypes[0])
            .output(self.dtypes[1])
            .strides(self.strides(KEYS), self.strides(VALUES))
            .backend(backend);
        if size(self.cache.dtype) == 1 {
            let cast = |head| {
                self.scales(head).map(|[key_scale, value_scale]| Cast::Dequantize { key_scale, value_scale })
            };
            let mut casts = (0..self.cache.shape.heads).filter_map(cast);
            builder = if self.scales_by_head {
                builder.cast_by_head(casts)
            } else {
                builder.cast(casts.next().unwrap())
            };
        }
        builder = self.scale.into_iter().fold(builder, |builder, scale| builder.scale(scale));
        builder = self.window.into_iter().fold(builder, |builder, window| builder.window(window));
        builder = self.soft_cap.into_iter().fold(builder, |builder, cap| builder.soft_cap(cap));
        if self.has_sinks {
            builder = builder.sinks((0..self.query_heads()).map(|head| self.sink(head)));
        }
        builder.build()
    }

    /// Checks it on each backend.
    pub fn check(&self, backends: &[Backend]) -> Result<(), String> {
        backends.iter().copied().try_for_each(self.reference())
    }

    /// A function that runs it on a backend, and compares every byte of the output. Each request must also get the same
    /// bits by itself, cut into pieces that run backwards.
    pub fn reference(&self) -> impl Fn(Backend) -> Result<(), String> {
        let laid = self.lay_out();
        let (tables, starts) = (self.block_tables(), self.query_starts());
        let lengths = Vec::from_iter(self.requests.iter().map(|&(length, _)| length));
        move |backend| {
            let query = Buffer::from_bytes(laid.query.bytes(), None);
            let fault = |error: kvpack::Error| format!("{backend} refused: {error}");
            let attention = self.attention(backend).map_err(fault)?;
            let [mut together, mut apart] = [(); 2].map(|()| self.rows(VALUES));
            let all = tables.concat();
            let batch = Batch::new(&all, &lengths).with_query_starts(&starts);
            let output = BufferMut::from_bytes(together.bytes_mut(), None);
            attention.run(query, buffer(&laid.cache), batch, output).map_err(fault)?;
            self.compare(&together, &laid.expected).map_err(|fault| format!("{backend}: {fault}"))?;

            for (index, table) in tables.iter().enumerate() {
                let batch =
                    Batch::new(table, &lengths[index..=index]).with_query_starts(&starts[index..index + 2]);
                let output = BufferMut::from_bytes(apart.bytes_mut(), None);
                let job = attention.job(query, buffer(&laid.cache), batch, output).map_err(fault)?;
                job.split(5).into_iter().rev().for_each(Piece::run);
            }
            let is_alike = together.bytes() == apart.bytes() && apart.canaries_intact();
            is_alike
                .then_some(())
                .ok_or_else(|| format!("{backend}: the bits depend on the batch or the pieces"))
        }
    }

    fn compare(&self, output: &Guarded, expected: &[(f64, f64)]) -> Result<(), String> {
        let (dtype, channels) = (self.dtypes[1], self.cache.shape.value_dim);
        // Half a step of the type, or of its denormals.
        let (rounding, least) = match dtype {
            DType::Bf16 => (2f64.powi(-8), 0.0),
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            _ => (0.0, 0.0),
        };
        let mut rest = output.bytes().to_vec();
        for (index, &(right, slack)) in expected.iter().enumerate() {
            let at = self.row_start(VALUES, index / channels) + index % channels;
            let found = number(read(&rest, size(dtype), at), dtype);
            let is_near = (found - right).abs() <= rounding * right.abs() + least + slack;
            if !is_near {
                return Err(format!(
                    "channel {} of query {} is {found}, not {right}",
                    index % channels,
                    index / channels
                ));
            }
            write(&mut rest, size(dtype), at, u32::MAX);
        }
        let is_intact = output.canaries_intact() && rest.iter().all(|&byte| byte == 0xff);
        is_intact.then_some(()).ok_or_else(|| "a byte outside the output's rows changed".to_owned())
    }

    fn lay_out(&self) -> Laid {
        let (Cache { dtype, shape, .. }, tables) = (self.cache, self.block_tables());
        let nan = if matches!(dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz) { 0x80 } else { 0xff };
        let lens = self.cache.buffer_lens().into_iter();
        let mut cache =
            Vec::from_iter(lens.map(|len| Guarded::new(len * size(dtype), size(dtype), self.placement)));
        cache.iter_mut().for_each(|buffer| buffer.bytes_mut().fill(nan));
        let (mut query, addresses) = (self.rows(KEYS), [KEYS, VALUES].map(|half| self.cache.addresses(half)));
        let (mut expected, starts) = (Vec::new(), self.query_starts());

        for ((&(length, queries), table), start) in self.requests.iter().zip(&tables).zip(starts) {
            let first = self.first_seen(length - queries);
            let mut stored = |half: usize, head, token: usize| {
                let slot =
                    table[token / shape.block_size] as usize * shape.block_size + token % shape.block_size;
                let (bytes, scale) =
                    (cache[self.cache.buffer(half)].bytes_mut(), self.scales(head).unwrap_or([1.0; 2])[half]);
                Vec::from_iter(
                    addresses[half]
                        .row(slot, head)
                        .map(|at| self.fill(bytes, dtype, at, half) * f64::from(scale)),
                )
            };
            let seen = if queries == 0 { 0..0 } else { first..length };
            let heads = Vec::from_iter((0..shape.heads).map(|head| {
                Vec::from_iter(seen.clone().map(|token| [KEYS, VALUES].map(|half| stored(half, head, token))))
            }));
            for (token, head) in
                (0..queries).flat_map(|token| (0..self.query_heads()).map(move |head| (token, head)))
            {
                let (row, position) = (
                    self.row_start(KEYS, (start + token) * self.query_heads() + head),
                    length - queries + token,
                );
                let query = Vec::from_iter(
                    (row..row + shape.key_dim).map(|at| self.fill(query.bytes_mut(), self.dtypes[0], at, 2)),
                );
                let visible = &heads[head / self.group][self.first_seen(position) - first..=position - first];
                expected.extend(self.attend(&query, visible, head));
            }
        }
        cache.iter_mut().chain([&mut query]).for_each(Guarded::make_read_only);
        Laid { cache, query, expected }
    }

    /// Each channel of one query's output, with its slack.
    fn attend(&self, query: &[f64], tokens: &[[Vec<f64>; 2]], head: usize) -> Vec<(f64, f64)> {
        let scale = self.scale.map_or((query.len() as f64).sqrt().recip(), f64::from);
        let terms = |key: &[f64], term: fn(f64) -> f64| {
            query.iter().zip(key).map(|(a, b)| term(scale * a * b)).sum::<f64>()
        };
        let capped =
            |score: f64| self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
        let scores = Vec::from_iter(tokens.iter().map(|[key, _]| capped(terms(key, |term| term))));
        let sink = if self.has_sinks { self.sink(head).into() } else { f64::NEG_INFINITY };
        let peak = scores.iter().copied().fold(sink, f64::max);
        let total: f64 = scores.iter().chain([&sink]).map(|score| (score - peak).exp()).sum();

        let mut sums = vec![(0.0, 1e-30); self.cache.shape.value_dim];
        // Tiles keep 16 bits of a weight, or of an f32 query. Weights in bf16 would be over a hundred times as far off.
        let of_a_term = if self.dtypes[0] == DType::F32 { 4e-6 } else { 4e-7 };
        let precision =
            2e-5 + of_a_term * tokens.iter().map(|[key, _]| terms(key, f64::abs)).fold(0.0, f64::max);
        for (score, [_, values]) in scores.iter().zip(tokens) {
            let weight = (score - peak).exp() / total;
            for ((sum, slack), value) in sums.iter_mut().zip(values) {
                *sum += weight * value;
                *slack += weight * value.abs() * precision;
            }
        }
        sums
    }

    /// Writes an element, and gives its value. A quarter are small enough to be denormal in 8 bits.
    fn fill(&self, bytes: &mut [u8], dtype: DType, at: usize, stream: usize) -> f64 {
        let random = splitmix64(u64::from(self.seed) << 56 | (stream as u64) << 48 | at as u64);
        let magnitude = [2.0, 2.0, 1.0, 0.0, 2.0, 2.0, 0.02, 1e-4][random as usize % 8];
        let value = ((random >> 40) as f32 / (1 << 23) as f32 - 1.0) * magnitude;
        let bits = convert(value.to_bits(), DType::F32, dtype, if dtype == DType::I8 { 0.25 } else { 1.0 });
        write(bytes, size(dtype), at, bits);
        number(bits, dtype)
    }

    /// Blocks that no query sees are named by ids that are not in the cache.
    fn block_tables(&self) -> Vec<Vec<i32>> {
        let shape = self.cache.shape;
        let width =
            self.requests.iter().map(|(length, _)| length.div_ceil(shape.block_size)).max().unwrap_or(0) + 1;
        let mut blocks = (0..shape.blocks as i32).rev().cycle();
        let table = |&(length, queries): &(usize, usize)| {
            let seen =
                self.first_seen(length - queries) / shape.block_size..length.div_ceil(shape.block_size);
            let id = |entry| {
                if queries > 0 && seen.contains(&entry) {
                    blocks.next().unwrap()
                } else {
                    [-1, i32::MAX][entry % 2]
                }
            };
            (0..width).map(id).collect()
        };
        self.requests.iter().map(table).collect()
    }

    fn query_starts(&self) -> Vec<usize> {
        (0..=self.requests.len())
            .map(|end| self.requests[..end].iter().map(|(_, queries)| queries).sum())
            .collect()
    }

    fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The query, which has the keys' channels, or the output. It is all NaN.
    fn rows(&self, half: usize) -> Guarded {
        let rows = self.query_starts()[self.requests.len()] * self.query_heads();
        let len =
            rows.checked_sub(1).map_or(0, |last| self.row_start(half, last) + self.cache.channels(half));
        let mut memory = Guarded::new(len * size(self.dtypes[half]), size(self.dtypes[half]), self.placement);
        memory.bytes_mut().fill(0xff);
        memory
    }

    fn row_start(&self, half: usize, row: usize) -> usize {
        let [token, head] = self.strides(half);
        row / self.query_heads() * token + row % self.query_heads() * head
    }

    fn strides(&self, half: usize) -> [usize; 2] {
        let head = self.cache.channels(half) + self.gaps[0];
        [self.query_heads() * head + self.gaps[1], head]
    }

    fn query_heads(&self) -> usize {
        self.cache.shape.heads * self.group
    }

    fn scales(&self, head: usize) -> Option<[f32; 2]> {
        let own = if self.scales_by_head { 1.0 + head as f32 / 8.0 } else { 1.0 };
        (size(self.cache.dtype) == 1).then_some([0.7 * own, 1.3 / own])
    }

    fn sink(&self, head: usize) -> f32 {
        [1.5, -3.25, f32::NEG_INFINITY, 12.0, 0.0][head % 5]
    }
}

fn number(bits: u32, dtype: DType) -> f64 {
    f32::from_bits(convert(bits, dtype, DType::F32, 1.0)).into()
}
