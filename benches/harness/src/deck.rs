//! Random block ids that have not been used lately.

use fastrand::Rng;

/// A cache's block ids, the least recently drawn first.
#[derive(Debug)]
pub(crate) struct Deck(Vec<usize>);

impl Deck {
    pub fn new(blocks: usize, rng: &mut Rng) -> Self {
        let mut ids: Vec<usize> = (0..blocks).collect();
        rng.shuffle(&mut ids);
        Self(ids)
    }

    /// Distinct ids from the older half, so that a small request does not find its blocks in the CPU's caches.
    pub fn draw(&mut self, count: usize, rng: &mut Rng) -> Vec<usize> {
        let older = count.max(self.0.len() / 2);
        rng.shuffle(&mut self.0[..older]);
        let ids = self.0[..count].to_vec();
        self.0.rotate_left(count);
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_rests_while_half_the_deck_is_drawn() {
        let mut rng = Rng::with_seed(0);
        let mut deck = Deck::new(40, &mut rng);
        let drawn: Vec<usize> = (0..100).flat_map(|_| deck.draw(4, &mut rng)).collect();
        assert!(drawn.windows(20).all(|window| !window[1..].contains(&window[0])));
        assert_ne!(drawn[..40], drawn[40..80]);
    }
}
