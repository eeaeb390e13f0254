//! Every tiny format, and every pair of them in place, against a plain list of addresses.

use kvpack::{Backend, DType, Format, Layout, Plan, Shape, Strides};

use crate::{Tests, named};

pub const TESTS: Tests<fn()> = named![every_tiny_pair_in_place_is_refused_or_right];

/// Room past the end of any format, where a stray write would land.
const MEMORY: usize = 64;

/// A shape, and the offsets and the block, head and token strides that keys and values each choose from.
const FAMILIES: [([usize; 5], [&[usize]; 4]); 6] = [
    ([1, 2, 2, 1, 1], [&[0, 1, 2], &[0], &[1, 2, 4, 8], &[1, 2, 3]]),
    ([1, 3, 2, 1, 1], [&[0, 1], &[0], &[2, 4, 8], &[1, 2, 3, 6]]),
    ([2, 1, 2, 1, 1], [&[0, 1, 2], &[1, 2, 4, 8], &[0], &[1, 2, 3]]),
    ([2, 2, 2, 1, 1], [&[0, 1, 4], &[8, 16], &[2, 4], &[1, 2, 4]]),
    ([1, 2, 2, 2, 1], [&[0, 1, 2, 4], &[0], &[3, 6, 12], &[1, 2, 3, 6]]),
    ([2, 2, 1, 1, 1], [&[0, 1, 2], &[1, 2, 4, 8], &[1, 2, 3], &[0]]),
];

/// A format, and the address of each element by token, head and channel.
type Listed = (Format, Vec<usize>);

fn every_tiny_pair_in_place_is_refused_or_right() {
    for ([blocks, heads, block_size, key_dim, value_dim], choices) in FAMILIES {
        let shape = Shape { blocks, heads, block_size, key_dim, value_dim };
        let mut formats = formats(shape, choices);
        if block_size == 1 {
            // The same tokens as one block, so that the block size changes too.
            let [offsets, block, head, _] = choices;
            formats.extend(self::formats(
                Shape { blocks: 1, block_size: blocks, ..shape },
                [offsets, &[0], head, block],
            ));
        }
        let pairs = formats.iter().flat_map(|from| formats.iter().map(move |to| (from, to)));
        let ran = pairs.filter(|(from, to)| runs_in_place(from, to) && from.1 != to.1).count();
        assert!(ran > 0, "nothing moved in {shape:?}");
    }
}

fn formats(shape: Shape, [offsets, blocks, heads, tokens]: [&[usize]; 4]) -> Vec<Listed> {
    let mut all = Vec::new();
    for (&offset, &block) in offsets.iter().flat_map(|offset| blocks.iter().map(move |block| (offset, block)))
    {
        all.extend(
            heads
                .iter()
                .flat_map(|&head| tokens.iter().map(move |&token| Strides { offset, block, head, token })),
        );
    }
    let mut formats = Vec::new();
    for (&keys, &values) in all.iter().flat_map(|keys| all.iter().map(move |values| (keys, values))) {
        let addresses = list(shape, [keys, values]);
        let Ok(plain) = Format::strided(DType::Bits16, shape, keys, values) else { continue };
        assert_eq!(
            set(&addresses).count_ones() as usize,
            addresses.len(),
            "an address is used twice in {plain:?}"
        );
        assert_eq!(addresses.iter().max(), Some(&(plain.elements() - 1)), "{plain:?}");
        if let Ok(packed) = plain.with_layout(Layout::Vec) {
            // Where a packed element lies is for other tests. Here it need only be among the plain ones.
            let found = locate(packed);
            assert_eq!(set(&found), set(&addresses), "{packed:?}");
            formats.push((packed, found));
        }
        assert_eq!(locate(plain), addresses, "{plain:?}");
        formats.push((plain, addresses));
    }
    formats
}

fn list(shape: Shape, halves: [Strides; 2]) -> Vec<usize> {
    let mut addresses = Vec::new();
    for (slot, head) in
        (0..shape.blocks * shape.block_size).flat_map(|s| (0..shape.heads).map(move |h| (s, h)))
    {
        for (strides, channels) in halves.iter().zip([shape.key_dim, shape.value_dim]) {
            let (block, token) = (slot / shape.block_size, slot % shape.block_size);
            let row = strides.offset + block * strides.block + head * strides.head + token * strides.token;
            addresses.extend(row..row + channels);
        }
    }
    addresses
}

fn set(addresses: &[usize]) -> u64 {
    addresses.iter().fold(0, |set, address| set | 1 << address)
}

/// The addresses that kvpack reads, found by copying memory that holds its own addresses.
fn locate(format: Format) -> Vec<usize> {
    let dense = Format::fused(DType::Bits16, format.shape(), kvpack::Order::TokenMajor).unwrap();
    let (memory, mut copy) = (Vec::from_iter(0..format.elements() as u16), vec![0u16; dense.elements()]);
    let plan = Plan::builder(format, dense).backend(Backend::Portable).build().unwrap();
    plan.run(&memory, &mut copy, &[0, 1][..format.shape().blocks]).unwrap();
    copy.into_iter().map(usize::from).collect()
}

/// Converts each of the larger blocks by itself, in a buffer that is just long enough for the source.
fn runs_in_place((from, reads): &Listed, (to, writes): &Listed) -> bool {
    let blocks = from.shape().blocks.min(to.shape().blocks);
    let before: [u16; MEMORY] = std::array::from_fn(|address| address as u16);
    for backend in [Backend::Portable, Backend::Scalar] {
        let plan = Plan::builder(*from, *to).backend(backend).build().unwrap();
        for block in 0..blocks {
            let (mut memory, mut expected) = (before, before);
            if plan.run_in_place(&mut memory[..from.elements()], &[block]).is_err() {
                assert_eq!(memory, before, "{from:?} to {to:?}");
                return false;
            }
            let [reads, writes] =
                [reads, writes].map(|all| all.chunks(all.len() / blocks).nth(block).unwrap());
            assert_eq!(set(reads), set(writes), "block {block} moved: {from:?} to {to:?}");
            reads.iter().zip(writes).for_each(|(&read, &write)| expected[write] = read as u16);
            assert_eq!(memory, expected, "{backend}: {from:?} to {to:?}");
        }
    }
    true
}
