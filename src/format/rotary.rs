//! The two orders of a key's rotary channels.

/// A reordering of each key's rotary channels, for [`PlanBuilder::rotary`](crate::PlanBuilder::rotary).
///
/// Rotary embedding turns channels in pairs. Of `n` channels, some engines keep pair `i` in *halves*, at `i` and
/// `n / 2 + i`, and others *interleaved*, at `2 * i` and `2 * i + 1`. No shape tells them apart.
///
/// ```
/// # use kvpack::*;
/// let format = Format::fused(DType::Bits8, Shape::unpaged(1, 1, 4), Order::HeadMajor)?;
/// let mut token = [0u8, 1, 2, 3, 4, 5, 6, 7];
/// let plan = Plan::builder(format, format).rotary(Rotary::ToInterleaved, None).build()?;
/// plan.run_in_place(&mut token, &[0])?;
/// assert_eq!(token, [0, 2, 1, 3, 4, 5, 6, 7]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rotary {
    /// From halves to interleaved pairs.
    ToInterleaved,
    /// From interleaved pairs to halves.
    ToHalves,
}

impl Rotary {
    /// Every reordering.
    pub const ALL: &[Self] = &[Self::ToInterleaved, Self::ToHalves];

    /// The most channels that may rotate. A kernel holds them all while it writes over them.
    pub(crate) const MOST_CHANNELS: usize = 1024;

    /// The name that `Display` writes and `FromStr` reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ToInterleaved => "to-interleaved",
            Self::ToHalves => "to-halves",
        }
    }

    /// The definition: the source's channel that becomes `channel`, if the first `rotating` are reordered.
    pub(crate) const fn origin(self, rotating: usize, channel: usize) -> usize {
        let pairs = rotating / 2;
        match self {
            _ if channel >= rotating => channel,
            Self::ToInterleaved => channel % 2 * pairs + channel / 2,
            Self::ToHalves => channel % pairs * 2 + channel / pairs,
        }
    }
}

crate::error::display_and_parse_by_name!(Rotary, "rotary order");
