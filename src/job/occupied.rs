//! The memory that a job's layers use, kept so that checking one more does not take a look at all the others.

use crate::Result;
use crate::error::reserve;
use crate::format::Region;

/// Regions of memory, each with its layer, in a tree by address. The first node is its root.
#[derive(Debug, Default)]
pub(super) struct Occupied(Vec<Node>);

#[derive(Clone, Copy, Debug)]
struct Node {
    /// Holds every region below. It keeps their strides, so layers that interleave are told apart as quickly.
    cover: Region,
    /// That of any one region below: its start, and then a serial number, since sources may be shared.
    key: u128,
    below: Below,
}

#[derive(Clone, Copy, Debug)]
enum Below {
    Layer(usize),
    /// The nodes at `first` and after it, whose keys agree above `bit` and differ in it. That bounds the depth without
    /// balancing.
    Fork {
        bit: u32,
        first: usize,
    },
}

impl Occupied {
    /// Makes room, so that inserting so many regions allocates nothing.
    pub fn reserve(&mut self, regions: usize) -> Result<()> {
        reserve(&mut self.0, 2 * regions, "checking a job's layers for overlap")
    }

    pub fn insert(&mut self, region: Region, layer: usize) {
        let key = (region.start() as u128) << 64 | self.0.len() as u128;
        let (leaf, mut at) = (Node { cover: region, key, below: Below::Layer(layer) }, 0);
        while let Some(&node) = self.0.get(at) {
            let differs_at = (node.key ^ key).ilog2();
            self.0[at].cover = node.cover.cover(&region);
            match node.below {
                Below::Fork { bit, first } if differs_at <= bit => at = first + (key >> bit & 1) as usize,
                _ => {
                    self.0[at].below = Below::Fork { bit: differs_at, first: self.0.len() };
                    return self.0.extend(if node.key < key { [node, leaf] } else { [leaf, node] });
                }
            }
        }
        self.0.push(leaf);
    }

    /// A layer that shares an address with `region`.
    pub fn find(&self, region: &Region) -> Result<Option<usize>> {
        self.find_below(0, region)
    }

    fn find_below(&self, at: usize, region: &Region) -> Result<Option<usize>> {
        let Some(node) = self.0.get(at) else { return Ok(None) };
        match (node.below, node.cover.overlaps(region)) {
            (_, Ok(false)) => Ok(None),
            (Below::Layer(layer), overlaps) => overlaps.map(|_| Some(layer)),
            (Below::Fork { first, .. }, _) => match self.find_below(first, region)? {
                None => self.find_below(first + 1, region),
                found => Ok(found),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Format, Shape, Strides};

    /// Four blocks of two rows of three bytes.
    fn region(offset: usize, block: usize, token: usize) -> Region {
        let strides = Strides { offset, block, head: 0, token };
        Format::strided(DType::Bits8, Shape::latent(4, 2, 3), strides, strides).unwrap().regions()[0].unwrap()
    }

    impl Occupied {
        /// How many nodes `find` looks at for a region that is free.
        fn looks(&self, at: usize, region: &Region) -> usize {
            match self.0.get(at) {
                Some(&Node { below: Below::Fork { first, .. }, cover, .. })
                    if cover.overlaps(region) != Ok(false) =>
                {
                    1 + self.looks(first, region) + self.looks(first + 1, region)
                }
                _ => 1,
            }
        }

        fn insert_after_a_short_search(&mut self, new: Region, layer: usize) {
            assert_eq!(self.find(&new), Ok(None));
            assert!(self.looks(0, &new) < 60, "{} looks for {new:?}", self.looks(0, &new));
            self.insert(new, layer);
        }
    }

    #[test]
    fn agrees_with_comparing_every_pair() {
        let (mut occupied, mut kept) = (Occupied::default(), Vec::<Region>::new());
        for n in 0..3000usize {
            let new = region(n * 7919 % 4001, [12, 600, 600, 900][n % 4], [3, 5, 9][n % 3]);
            match occupied.find(&new).unwrap() {
                Some(layer) => assert_eq!(kept[layer].overlaps(&new), Ok(true)),
                None => {
                    assert!(kept.iter().all(|old| old.overlaps(&new) == Ok(false)));
                    occupied.insert(new, kept.len());
                    kept.push(new);
                }
            }
        }
        assert!((50..2000).contains(&kept.len()), "{} were free", kept.len());
    }

    #[test]
    fn a_search_passes_over_most_layers_however_they_interleave() {
        const LAYERS: usize = 4000;
        // Layers outermost, inside blocks, inside tokens, and inside blocks of two strides.
        for (layer_stride, blocks, token) in [
            (24, [6; 2], 3),
            (6, [6 * LAYERS; 2], 3),
            (3, [6 * LAYERS; 2], 3 * LAYERS),
            (6, [12 * LAYERS, 18 * LAYERS], 3),
        ] {
            let mut occupied = Occupied::default();
            for layer in (0..LAYERS).map(|n| n * 1237 % LAYERS) {
                occupied.insert_after_a_short_search(
                    region(layer * layer_stride, blocks[layer % 2], token),
                    layer,
                );
            }
        }
    }

    /// Layers with unlike numbers of heads or blocks, in pools of `[heads, blocks, layers, ..]` with and without padding.
    #[test]
    fn a_search_passes_over_most_layers_however_their_axes_differ() {
        const LAYERS: usize = 4000;
        for (padding, shapes) in [0, 5].into_iter().flat_map(|padding| {
            [[(1, 4), (2, 4)], [(2, 1), (3, 4)], [(1, 1), (2, 4)], [(1, 4), (2, 1)]]
                .map(|shapes| (padding, shapes))
        }) {
            let mut occupied = Occupied::default();
            for layer in (0..LAYERS).map(|n| n * 1237 % LAYERS) {
                let (heads, blocks) = shapes[layer % 2];
                let keys =
                    Strides { offset: layer * 4, block: 4 * LAYERS, head: 16 * LAYERS + padding, token: 2 };
                let shape = Shape { blocks, heads, block_size: 2, key_dim: 1, value_dim: 1 };
                let format =
                    Format::strided(DType::Bits8, shape, keys, Strides { offset: keys.offset + 1, ..keys });
                occupied.insert_after_a_short_search(format.unwrap().regions()[0].unwrap(), layer);
            }
        }
    }
}
