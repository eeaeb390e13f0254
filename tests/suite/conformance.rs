//! The bytes that vLLM itself wrote.

use kvpack::{Backend, DType, Element, Format, Layout, Order, Plan, Request, Shape, Tokens, half};
use kvpack_model::splitmix64;
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> = named![vllm_digests, smollm2_bf16, smollm2_f16];

fn vllm_digests(backend: Backend) {
    let table = include_str!("../data/vllm-digests.tsv");
    let rows: Vec<_> = table.lines().skip(1).collect();
    assert_eq!(rows.len(), 36);
    for row in rows {
        let fields: Vec<_> = row.split('\t').collect();
        let [layout, bytes, blocks, heads, block_size, dim, ids, digest] = fields[..] else {
            panic!("{row}")
        };
        let [blocks, heads, block_size, dim] = [blocks, heads, block_size, dim].map(|n| n.parse().unwrap());
        let expected = Expected {
            shape: Shape { blocks, heads, block_size, key_dim: dim, value_dim: dim },
            layout: layout.parse().unwrap(),
            ids: &ids.split(',').map(|id| id.parse().unwrap()).collect::<Vec<_>>(),
            digest,
        };
        let random = (0..(blocks * heads * block_size * 2 * dim) as u64).map(splitmix64);
        match bytes {
            "2" => expected.check(backend, random.map(|bits| bits as u16).collect()),
            "4" => expected.check(backend, random.map(|bits| bits as u32).collect()),
            _ => panic!("{row}"),
        }
    }
}

fn smollm2_bf16(backend: Backend) {
    real_cache::<half::bf16>(backend, include_bytes!("../data/smollm2-bf16.safetensors"));
}

fn smollm2_f16(backend: Backend) {
    real_cache::<half::f16>(backend, include_bytes!("../data/smollm2-f16.safetensors"));
}

fn real_cache<T: Element + bytemuck::Pod>(backend: Backend, file: &[u8]) {
    let metadata = SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap();
    let tensors = SafeTensors::deserialize(file).unwrap();
    let plain: Vec<T> = bytemuck::pod_collect_to_vec(tensors.tensor("cache").unwrap().data());
    let shape = Shape { blocks: 2, heads: 3, block_size: 64, key_dim: 64, value_dim: 64 };
    for layout in [Layout::Vec, Layout::Amx] {
        let expected =
            Expected { shape, layout, ids: &[0, 1], digest: &metadata[&format!("sha256_{layout}")] };
        expected.check(backend, plain.clone());

        // The file's tail is zero, so a stale one must come out the same once the token count is given.
        let tokens: usize = metadata["tokens"].parse().unwrap();
        let mut cache = plain.clone();
        for tile in cache.chunks_mut(64 * 128).skip(shape.heads) {
            bytemuck::cast_slice_mut::<T, u8>(&mut tile[(tokens - 64) * 128..]).fill(0xff);
        }
        let [pack, _] = expected.plans(backend, T::DTYPE);
        pack.run_in_place(&mut cache, Request::blocks(&[0, 1]).with_tokens(tokens)).unwrap();
        assert_eq!(sha256(&cache), expected.digest, "{layout} with a stale tail");
    }
}

/// What vLLM made of a fused cache.
#[derive(Debug)]
struct Expected<'a> {
    shape: Shape,
    layout: Layout,
    ids: &'a [usize],
    digest: &'a str,
}

impl Expected<'_> {
    /// Packs and unpacks, both in place and out of place.
    fn check<T: Element + bytemuck::Pod>(&self, backend: Backend, plain: Vec<T>) {
        let [pack, unpack] = self.plans(backend, T::DTYPE);
        let mut packed = plain.clone();
        pack.run_in_place(&mut packed, self.ids).unwrap();
        assert_eq!(sha256(&packed), self.digest, "in place: {self:?}");
        assert!(same_bits(&self.out_of_place(&pack, &plain), &packed), "out of place: {self:?}");
        assert!(same_bits(&self.out_of_place(&unpack, &packed), &plain), "unpacking out of place: {self:?}");
        assert!(same_bits(&self.token_by_token(&pack, &plain), &packed), "token by token: {self:?}");
        assert!(same_bits(&self.regrouped(&pack, &plain), &packed), "from token-major: {self:?}");
        unpack.run_in_place(&mut packed, self.ids).unwrap();
        assert!(same_bits(&packed, &plain), "unpacking in place: {self:?}");
    }

    fn plans(&self, backend: Backend, dtype: DType) -> [Plan; 2] {
        let plain = Format::fused(dtype, self.shape, Order::HeadMajor).unwrap();
        let packed = plain.with_layout(self.layout).unwrap();
        [(plain, packed), (packed, plain)]
            .map(|(from, to)| Plan::builder(from, to).backend(backend).build().unwrap())
    }

    /// Writes the slots last first, so that each is a run of its own, as in a decode step.
    fn token_by_token<T: Element>(&self, pack: &Plan, plain: &[T]) -> Vec<T> {
        let (mut cache, size) = (plain.to_vec(), self.shape.block_size);
        let slots = Vec::from_iter(self.ids.iter().flat_map(|id| (id * size..(id + 1) * size).rev()));
        pack.run(plain, &mut cache, Request::between(Tokens::slots(&slots), Tokens::slots(&slots))).unwrap();
        cache
    }

    /// Packs in place, once the listed blocks have been made token-major.
    fn regrouped<T: Element>(&self, pack: &Plan, plain: &[T]) -> Vec<T> {
        let token_major = Format::fused(T::DTYPE, self.shape, Order::TokenMajor).unwrap();
        let plan = |from, to| Plan::builder(from, to).backend(pack.backend()).build().unwrap();
        let mut cache = plain.to_vec();
        plan(*pack.source(), token_major).run(plain, &mut cache, self.ids).unwrap();
        plan(token_major, *pack.destination()).run_in_place(&mut cache, self.ids).unwrap();
        cache
    }

    /// Runs into a copy of `source` whose listed blocks have been wiped.
    fn out_of_place<T: Element + bytemuck::Pod>(&self, plan: &Plan, source: &[T]) -> Vec<T> {
        let (mut destination, block) = (source.to_vec(), source.len() / self.shape.blocks);
        self.ids.iter().for_each(|id| destination[id * block..][..block].fill(T::zeroed()));
        plan.run(source, &mut destination, self.ids).unwrap();
        destination
    }
}

fn same_bits<T: bytemuck::Pod>(these: &[T], those: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(these) == bytemuck::cast_slice::<T, u8>(those)
}

fn sha256<T: bytemuck::Pod>(cache: &[T]) -> String {
    Sha256::digest(bytemuck::cast_slice::<T, u8>(cache)).iter().map(|byte| format!("{byte:02x}")).collect()
}
