//! Scaled dot-product attention as one operator.

use std::ops::Range;

/// The attributes of an [`Op::Attention`](crate::Op::Attention).
///
/// The operands are queries `[.., m, qk_head_dim]`, keys `[.., n, qk_head_dim]`, values
/// `[.., n, v_head_dim]` and an optional bias that broadcasts to `[.., m, n]`. Their batch axes
/// broadcast, which is how heads share keys. The result is `softmax(scores) values`, of shape
/// `[.., m, v_head_dim]`, where a score is
///
/// ```text
/// minus infinity                    outside the band
/// bias                              where bias <= floor
/// cap(scale * query . key) + bias   elsewhere
/// ```
///
/// A key with zero weight need not be read, so a NaN in it or its value may or may not propagate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The factor of each dot product of a query and a key.
    pub scale: f32,
    /// With a cap `c`, a scaled product `x` becomes `c * tanh(x / c)`.
    pub softcap: Option<f32>,
    /// The keys that each query attends to.
    pub band: Band,
    /// A bias up to this value replaces the score, as a masked fill does.
    pub floor: f32,
    /// The queries whose result is zero in place of NaN.
    pub zeroed: Zeroed,
}

/// Query `i` attends to the keys from `i + first` to `i + last`. A causal mask has a `last` of 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Band {
    pub first: Option<i64>,
    pub last: Option<i64>,
}

/// Which queries get zeros where the softmax is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zeroed {
    /// None.
    Never,
    /// Those whose scores are all minus infinity.
    FullyMasked,
    /// Also those with a score that is NaN or infinite.
    NonFinite,
}

impl Attention {
    /// In the standalone attention call, a bias up to this value masks its key. An `f32`
    /// log-sum-exp of that magnitude could not represent the score.
    pub const MASK_THRESHOLD: f32 = -1e8;
}

impl Band {
    /// The keys in `0..key_count` that `query` attends to.
    pub fn key_range(self, query: usize, key_count: usize) -> Range<usize> {
        let to_key = |distance: i64| {
            distance.saturating_add(query as i64).clamp(0, key_count as i64) as usize
        };
        self.first.map_or(0, to_key)
            ..self.last.map_or(key_count, |last| to_key(last.saturating_add(1)))
    }

    /// The keys that lie in both bands.
    pub fn intersect(self, other: Band) -> Band {
        Band {
            first: self.first.max(other.first),
            last: self.last.into_iter().chain(other.last).min(),
        }
    }
}
