//! The memory that a job's layers use, kept so that checking one more does not take a look at all the others.

use crate::Result;
use crate::format::Region;

/// Regions of memory, each with its layer, in a tree by address.
#[derive(Debug, Default)]
pub(super) struct Occupied {
    root: Option<Node>,
    count: usize,
}

#[derive(Debug)]
struct Node {
    /// Holds every region below. It keeps their strides, so layers that interleave are told apart as quickly.
    cover: Region,
    /// That of any one region below: its start, and then a serial number, since sources may be shared.
    key: u128,
    below: Below,
}

#[derive(Debug)]
enum Below {
    Layer(usize),
    /// Two trees whose keys agree above this bit, and differ in it. That bounds the depth without balancing.
    Fork(u32, Box<[Node; 2]>),
}

impl Occupied {
    pub fn insert(&mut self, region: Region, layer: usize) {
        let key = (region.start() as u128) << 64 | self.count as u128;
        let leaf = Node { cover: region, key, below: Below::Layer(layer) };
        self.count += 1;
        match &mut self.root {
            Some(root) => root.insert(leaf),
            None => self.root = Some(leaf),
        }
    }

    /// A layer that shares an address with `region`.
    pub fn find(&self, region: &Region) -> Result<Option<usize>> {
        self.root.as_ref().map_or(Ok(None), |root| root.find(region))
    }
}

impl Node {
    fn insert(&mut self, leaf: Self) {
        let (cover, differs_at) = (self.cover.cover(&leaf.cover), (self.key ^ leaf.key).ilog2());
        match &mut self.below {
            Below::Fork(bit, sides) if differs_at <= *bit => {
                sides[(leaf.key >> *bit & 1) as usize].insert(leaf)
            }
            below => {
                let old = Self { below: std::mem::replace(below, Below::Layer(0)), ..*self };
                let sides = if old.key < leaf.key { [old, leaf] } else { [leaf, old] };
                self.below = Below::Fork(differs_at, Box::new(sides));
            }
        }
        self.cover = cover;
    }

    fn find(&self, region: &Region) -> Result<Option<usize>> {
        match (&self.below, self.cover.overlaps(region)) {
            (_, Ok(false)) => Ok(None),
            (&Below::Layer(layer), overlaps) => overlaps.map(|_| Some(layer)),
            (Below::Fork(_, sides), _) => match sides[0].find(region)? {
                None => sides[1].find(region),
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

    impl Node {
        /// How many nodes `find` looks at for a region that is free.
        fn looks(&self, region: &Region) -> usize {
            match &self.below {
                Below::Fork(_, sides) if self.cover.overlaps(region) != Ok(false) => {
                    1 + sides[0].looks(region) + sides[1].looks(region)
                }
                _ => 1,
            }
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
                let new = region(layer * layer_stride, blocks[layer % 2], token);
                assert_eq!(occupied.find(&new), Ok(None));
                assert!(occupied.root.as_ref().is_none_or(|root| root.looks(&new) < 40));
                occupied.insert(new, layer);
            }
        }
    }
}
