//! Receptive fields: the input frames that each output frame depends on.

use num_integer::Integer;

/// One end of the receptive field of output frame `i`:
/// `floor((floor(i / block_size) * numerator + offset) / denominator)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AffineBound {
    pub block_size: i64,
    pub numerator: i64,
    pub offset: i64,
    pub denominator: i64,
}

impl AffineBound {
    /// `floor((i * numerator + offset) / denominator)`.
    pub fn new(numerator: i64, offset: i64, denominator: i64) -> Self {
        Self { block_size: 1, numerator, offset, denominator }
    }

    pub fn shifted(self, frame_count: i64) -> Self {
        Self { offset: self.offset + frame_count * self.denominator, ..self }
    }

    /// Returns the input frame that bounds the field of `output_frame`.
    pub fn evaluate(self, output_frame: i64) -> i64 {
        let scaled =
            i128::from(output_frame.div_euclid(self.block_size)) * i128::from(self.numerator);
        (scaled + i128::from(self.offset)).div_euclid(self.denominator.into()) as i64
    }

    /// Returns the number of output frames whose bound is below `input_count`.
    pub fn count_frames_below(self, input_count: i64) -> i64 {
        let scaled =
            i128::from(input_count) * i128::from(self.denominator) - i128::from(self.offset);
        Integer::div_ceil(&scaled, &self.numerator.into()).max(0) as i64 * self.block_size
    }
}

/// The frames `start..end` of a time axis. Frames before 0 never contribute to a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub start: i64,
    pub end: i64,
    /// For a span of a KV cache, the end of the frames that have been written. It advances with the
    /// period index of a steady step, while `start` and `end` do not.
    pub filled_end: Option<i64>,
}

impl Span {
    pub fn new(start: i64, end: i64) -> Self {
        Self { start, end, filled_end: None }
    }

    pub fn len(self) -> i64 {
        (self.end - self.start).max(0)
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    /// The part within `0..len`.
    pub fn clipped(self, len: i64) -> Self {
        Self::new(self.start.clamp(0, len), self.end.clamp(0, len))
    }
}

/// How the past frames of a receptive field are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum History {
    /// In a buffer that spans the whole field from the start, with zeros before frame 0.
    Fixed,
    /// In a buffer that grows with the stream until it spans the field, which is a long one.
    Growing,
    /// In a KV cache, since the field is unbounded on the left. `first` is then the input frame
    /// that is aligned with the output frame.
    KvCache,
}

/// The frames `first..=last` of an operand that each output frame depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReceptiveField {
    pub first: AffineBound,
    pub last: AffineBound,
    pub history: History,
}

impl ReceptiveField {
    pub fn new(first: AffineBound, last: AffineBound) -> Self {
        Self { first, last, history: History::Fixed }
    }

    /// `size` frames from `i * stride + offset`.
    pub fn sliding(stride: i64, offset: i64, size: i64) -> Self {
        let first = AffineBound::new(stride, offset, 1);
        Self::new(first, first.shifted(size - 1))
    }

    /// Output frame `i` depends on input frame `i`.
    pub fn identity() -> Self {
        Self::sliding(1, 0, 1)
    }

    pub fn shifted(self, frame_count: i64) -> Self {
        Self {
            first: self.first.shifted(frame_count),
            last: self.last.shifted(frame_count),
            ..self
        }
    }

    /// The field that holds only the last frame of this one.
    pub fn last_frame_only(self) -> Self {
        Self::new(self.last, self.last)
    }

    /// The input frames that `output_span` depends on, apart from earlier ones in a KV cache.
    pub fn input_span(self, output_span: Span) -> Span {
        let map_end = |end: i64| self.last.evaluate(end - 1) + 1;
        Span {
            start: self.first.evaluate(output_span.start),
            end: map_end(output_span.end),
            filled_end: output_span.filled_end.map(map_end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn count_frames_below_inverts_evaluate() {
        for (block_size, numerator, denominator) in
            [(1, 1, 1), (1, 3, 1), (1, 2, 5), (4, 4, 1), (3, 2, 3)]
        {
            for offset in -7..7 {
                let bound = AffineBound { block_size, numerator, offset, denominator };
                for input_count in 0..20 {
                    let expected =
                        (0..).take_while(|&frame| bound.evaluate(frame) < input_count).count();
                    let actual = bound.count_frames_below(input_count);
                    assert_eq!(actual, expected as i64, "{bound:?} for {input_count} frames");
                }
            }
        }
    }
}
