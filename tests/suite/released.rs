//! The bytes that a release wrote, for every layout, element size and cast.

use bytemuck::{cast_slice, cast_slice_mut};
use kvpack::{Backend, Buffer, BufferMut, Cast, DType, Format, Layout, Order, Plan, Result, Shape};
use kvpack_model::splitmix64;
use sha2::{Digest, Sha256};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> = named![writes_the_released_bytes];
pub const TABLE_TESTS: Tests<fn()> = named![every_layout_element_size_and_cast_has_a_row];

fn writes_the_released_bytes(backend: Backend) {
    let mut wrong = String::new();
    for (conversion, shapes, expected) in rows() {
        let mut hash = Sha256::new();
        for shape in shapes.split(',') {
            hash.update(cast_slice(&conversion.output(backend, parse_shape(shape))));
        }
        let digest: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        if digest != expected {
            let Conversion { layout, from, to, scales } = conversion;
            wrong += &format!("{layout}\t{from}\t{to}\t{scales}\t{shapes}\t{digest}\n");
        }
    }
    assert!(wrong.is_empty(), "these rows differ from the table:\n{wrong}");
}

fn every_layout_element_size_and_cast_has_a_row() {
    let shape = parse_shape("1x1x128x128x128");
    let rows: Vec<_> = rows().map(|(conversion, ..)| conversion).collect();
    let mut needed = Vec::new();
    for &layout in Layout::ALL {
        for &from in DType::ALL {
            for &to in DType::ALL {
                // The raw bits of a size stand for all its types, and one layout for all in a cast.
                for scales in ["alike", "by-head", "none"] {
                    let only_moves = from == to && scales == "none";
                    let distinct =
                        if only_moves { from.name().starts_with("bits") } else { layout == Layout::Plain };
                    let conversion = Conversion { layout, from, to, scales };
                    if distinct && conversion.plan(Backend::Scalar, shape).is_ok() {
                        needed.push(conversion);
                    }
                }
            }
        }
    }
    assert!(needed.len() >= Layout::ALL.len());
    needed.retain(|conversion| !rows.contains(conversion));
    assert!(needed.is_empty(), "tests/data/README.md says how to add the rows for {needed:?}");
}

/// Each row's conversion, shapes and digest.
fn rows() -> impl Iterator<Item = (Conversion, &'static str, &'static str)> {
    include_str!("../data/released-digests.tsv").lines().skip(1).map(|row| {
        let fields: Vec<_> = row.split('\t').collect();
        let [layout, from, to, scales, shapes, digest] = fields[..] else { panic!("{row}") };
        let [from, to] = [from, to].map(|dtype| dtype.parse().unwrap());
        (Conversion { layout: layout.parse().unwrap(), from, to, scales }, shapes, digest)
    })
}

fn parse_shape(text: &str) -> Shape {
    let sizes: Vec<_> = text.split('x').map(|size| size.parse().unwrap()).collect();
    let [blocks, heads, block_size, key_dim, value_dim] = sizes[..] else { panic!("{text}") };
    Shape { blocks, heads, block_size, key_dim, value_dim }
}

/// From a plain, fused cache into `layout`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Conversion {
    layout: Layout,
    from: DType,
    to: DType,
    scales: &'static str,
}

impl Conversion {
    fn plan(self, backend: Backend, shape: Shape) -> Result<Plan> {
        let fused = |dtype| Format::fused(dtype, shape, Order::HeadMajor);
        let builder =
            Plan::builder(fused(self.from)?, fused(self.to)?.with_layout(self.layout)?).backend(backend);
        let of_head = |head: usize| {
            let [key_scale, value_scale] = [0.5, 0.0213].map(|scale| scale * (head + 1) as f32);
            match (self.from.size(), self.to.size()) {
                (1, 1) => Cast::Rescale { key_scale, value_scale },
                (_, 1) => Cast::Quantize { key_scale, value_scale },
                _ => Cast::Dequantize { key_scale, value_scale },
            }
        };
        match self.scales {
            "alike" => builder.cast(of_head(0)),
            "by-head" => builder.cast_by_head((0..shape.heads).map(of_head)),
            _ if self.from == self.to => builder,
            _ => builder.cast(Cast::Round),
        }
        .build()
    }

    /// The whole destination, which must be the same in place where the sizes allow that.
    fn output(self, backend: Backend, shape: Shape) -> Vec<u32> {
        let elements = shape.blocks * shape.heads * shape.block_size * (shape.key_dim + shape.value_dim);
        let word = |index: usize| {
            // Random f32 bits are almost never a tie.
            let dropped = if self.from == DType::F32 && index % 2 == 1 { 0xfff } else { 0 };
            splitmix64(index as u64) as u32 & !dropped
        };
        let mut source: Vec<u32> = (0..elements * self.from.size() / 4).map(word).collect();
        let mut destination = vec![0; elements * self.to.size() / 4];

        let (plan, blocks) = (self.plan(backend, shape).unwrap(), Vec::from_iter(0..shape.blocks));
        plan.run(Buffer::from_bytes(cast_slice(&source), None), bytes_mut(&mut destination), &blocks[..])
            .unwrap();
        if self.from.size() == self.to.size() {
            plan.run_in_place(bytes_mut(&mut source), &blocks[..]).unwrap();
            assert!(source == destination, "in place differs: {self:?}, {shape:?}");
        }
        destination
    }
}

fn bytes_mut(words: &mut [u32]) -> BufferMut<'_> {
    BufferMut::from_bytes(cast_slice_mut(words), None)
}
