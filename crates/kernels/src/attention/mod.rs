//! Scaled dot-product attention with an online softmax, in memory that is linear in the length.
//!
//! With many queries, each lane is one query ([`flash`]). Keys and values are then only broadcast,
//! so they are read in place, any head dimension fills the lanes, and the softmax needs no
//! horizontal reduction. With few queries, the lanes span the head dimension instead ([`decode`]).

mod backend;
mod backward;
mod blas;
mod decode;
mod flash;
mod int8;
mod int8_quantize;
mod masks;
mod matmul;
mod panel;

use std::ops::Range;

pub use self::backward::AttentionGradients;
use self::int8_quantize::QuantizedKv;
use crate::kernel::{NoopKernel, max_row_end, strided_len};
use crate::{Isa, Kernel, Source};

/// Keys per block. A block's values stay in the L1 cache with a panel's weights, and a `u64` mask
/// has one bit per key.
const KV_BLOCK_LEN: usize = 64;

/// `out = softmax(scores) values`, for groups of heads that share their keys and values.
///
/// A *row* is one query of one head. Row tables have shape `[groups, queries, heads_per_group]`. A
/// score is minus infinity outside the query's `visible_keys`, the bias where that is at most
/// `mask_threshold`, and otherwise `softcap(scale * query . key) + bias`. A key of zero weight may
/// be skipped.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Elements per query and per key.
    pub qk_head_dim: usize,
    /// Elements per value and per output row.
    pub v_head_dim: usize,
    /// Query heads that share one key-value head.
    pub heads_per_group: usize,
    /// For each query, the range of keys that it attends to.
    pub visible_keys: Vec<Range<usize>>,
    /// Multiplies each dot product of a query and a key.
    pub scale: f32,
    /// With a cap `c`, a scaled dot product `x` becomes `c * tanh(x / c)`.
    pub softcap: Option<f32>,
    /// The additive bias or mask.
    pub bias: Option<AttentionBias>,
    /// A bias at or below this value replaces the score.
    pub mask_threshold: f32,
    /// The rows whose output is zero instead of NaN.
    pub zeroed_rows: ZeroedRows,
    /// The arena offset of each row's query.
    pub query_rows: Vec<u32>,
    /// The keys and values in order, such as the KV cache and then the new tokens.
    pub kv_segments: Vec<KvSegment>,
    /// The arena offset of each row's output.
    pub out_rows: Vec<u32>,
    /// The arena offset of each row's log-sum-exp of the scores.
    pub log_sum_exp_offsets: Option<Vec<u32>>,
}

/// The additive bias, or mask, of an [`Attention`].
#[derive(Clone, Debug)]
pub struct AttentionBias {
    /// The buffer that `row_offsets` index.
    pub source: Source,
    /// For each row, the offset of its biases, one per key.
    pub row_offsets: Vec<u32>,
}

/// Consecutive keys and values with constant strides.
#[derive(Clone, Debug)]
pub struct KvSegment {
    /// The number of keys.
    pub len: usize,
    /// The keys.
    pub keys: StridedRows,
    /// The values.
    pub values: StridedRows,
}

/// One strided matrix per group of heads.
#[derive(Clone, Debug)]
pub struct StridedRows {
    /// The arena offset of each group's first row.
    pub group_offsets: Vec<u32>,
    /// Elements from one row to the next.
    pub row_stride: usize,
}

/// The rows whose output is zero where the softmax would be NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroedRows {
    /// No rows.
    Never,
    /// Rows whose scores are all minus infinity.
    FullyMasked,
    /// Fully masked rows, and rows with a score that is NaN or positive infinity.
    NonFinite,
}

/// Up to [`KV_BLOCK_LEN`] keys and values of one segment and group.
#[derive(Clone)]
struct KvBlock {
    /// Key indices, counted over all segments.
    keys: Range<usize>,
    /// The addresses of the first key and the first value. `strides` has the same order.
    starts: [*const f32; 2],
    strides: [usize; 2],
}

impl KvBlock {
    /// The part of the block with the indices `keys`.
    #[inline(always)]
    fn slice(&self, keys: Range<usize>) -> KvBlock {
        let skipped_keys = keys.start - self.keys.start;
        let starts = [0, 1]
            .map(|operand| self.starts[operand].wrapping_add(skipped_keys * self.strides[operand]));
        KvBlock { keys, starts, ..*self }
    }
}

#[inline(always)]
fn intersect_ranges(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Attention {
    /// Builds the forward kernel for `isa`, selected by the number of rows per group.
    ///
    /// # Panics
    /// If the tables disagree in length, or a range of `visible_keys` ends past the last key.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        // One vector of queries in the flash kernel costs as much as `3 / 4 * LANES` decoded rows.
        match self.validate() {
            None => Box::new(NoopKernel),
            Some(required_arena_len) if self.rows_per_group() * 4 <= isa.lanes() * 3 => {
                decode::build_kernel(self, isa, required_arena_len)
            }
            Some(required_arena_len)
                if crate::blas::IS_LINKED
                    && isa.has_blas()
                    && self.rows_per_group() >= blas::MIN_QUERIES =>
            {
                flash::build_kernel(self, blas::BlasBackend, isa, required_arena_len)
            }
            Some(required_arena_len) => {
                flash::build_kernel(self, backend::F32Backend, isa, required_arena_len)
            }
        }
    }

    /// The arena elements that int8 attention needs for the quantized keys and values.
    ///
    /// # Panics
    /// If there are no rows, or not exactly one KV segment.
    pub fn quantized_kv_len(&self) -> usize {
        QuantizedKv::new(self, 0).group_offset(self.group_count())
    }

    /// Builds kernels that must run in order. With `quantized_kv_offset`, the offset of
    /// [`quantized_kv_len`](Self::quantized_kv_len) arena elements, they use int8 arithmetic. With
    /// `gradients`, they compute the backward pass instead of the forward pass.
    ///
    /// # Panics
    /// As [`build`](Self::build) does. Both options require exactly one KV segment, and `gradients`
    /// requires `log_sum_exp_offsets` and no `softcap`.
    pub fn build_with(
        self,
        isa: Isa,
        quantized_kv_offset: Option<usize>,
        gradients: Option<AttentionGradients>,
    ) -> Vec<Box<dyn Kernel>> {
        let Some(required_arena_len) = self.validate() else { return Vec::new() };
        let Some(quantized_kv) = quantized_kv_offset.map(|start| QuantizedKv::new(&self, start))
        else {
            return vec![match gradients {
                Some(gradients) => backward::build_kernel(
                    self,
                    gradients,
                    backend::F32Backend,
                    isa,
                    required_arena_len,
                ),
                None => self.build(isa),
            }];
        };
        let required_arena_len =
            required_arena_len.max(quantized_kv.group_offset(self.group_count()));
        let quantizer = quantized_kv.build_quantizer(self.clone(), isa, required_arena_len);
        match gradients {
            Some(gradients) => vec![
                quantizer,
                backward::build_kernel(self, gradients, quantized_kv, isa, required_arena_len),
            ],
            None => {
                vec![quantizer, flash::build_kernel(self, quantized_kv, isa, required_arena_len)]
            }
        }
    }

    /// Panics if the descriptor is inconsistent. Returns the required arena length, or `None` if
    /// there are no rows.
    fn validate(&self) -> Option<usize> {
        let key_count: usize = self.kv_segments.iter().map(|segment| segment.len).sum();
        if self.out_rows.is_empty() {
            return None;
        }
        let bias = self.bias.as_ref().map(|bias| &bias.row_offsets);
        for table in [&self.query_rows, &self.out_rows]
            .into_iter()
            .chain(bias)
            .chain(&self.log_sum_exp_offsets)
        {
            assert_eq!(
                table.len(),
                self.group_count() * self.rows_per_group(),
                "each offset table must have one entry per row"
            );
        }
        assert!(
            self.visible_keys.iter().all(|range| range.end <= key_count),
            "visible_keys must end within the {key_count} keys"
        );
        let get_end = |rows: &StridedRows, count: usize, len: usize| {
            assert_eq!(
                rows.group_offsets.len(),
                self.group_count(),
                "group_offsets must have one entry per group"
            );
            max_row_end(
                &rows.group_offsets,
                if count == 0 { 0 } else { strided_len(count, rows.row_stride) - 1 + len },
            )
        };
        let kv_segments = self.kv_segments.iter().flat_map(|segment| {
            [
                get_end(&segment.keys, segment.len, self.qk_head_dim),
                get_end(&segment.values, segment.len, self.v_head_dim),
            ]
        });
        let bias = self
            .bias
            .iter()
            .map(|bias| bias.source.required_arena_len(max_row_end(&bias.row_offsets, key_count)));
        let rows = [
            max_row_end(&self.query_rows, self.qk_head_dim),
            max_row_end(&self.out_rows, self.v_head_dim),
        ];
        kv_segments
            .chain(bias)
            .chain(rows)
            .chain(self.log_sum_exp_offsets.iter().map(|offsets| max_row_end(offsets, 1)))
            .max()
    }

    #[inline(always)]
    fn rows_per_group(&self) -> usize {
        self.visible_keys.len() * self.heads_per_group
    }

    fn group_count(&self) -> usize {
        self.out_rows.len() / self.rows_per_group()
    }

    /// The range of keys that `row` attends to.
    #[inline(always)]
    fn row_visible_keys(&self, row: usize) -> &Range<usize> {
        &self.visible_keys[row % self.rows_per_group() / self.heads_per_group]
    }

    /// For `rows` of one group, returns the smallest range that contains all their visible keys,
    /// and the range that is visible to all of them.
    #[inline(always)]
    fn key_range_bounds(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        let first = rows.start % self.rows_per_group();
        let ranges = &self.visible_keys
            [first / self.heads_per_group..=(first + rows.len() - 1) / self.heads_per_group];
        ranges.iter().fold(
            [ranges[0].clone(), ranges[0].clone()],
            |[any_visible, all_visible], range| {
                [
                    any_visible.start.min(range.start)..any_visible.end.max(range.end),
                    intersect_ranges(&all_visible, range),
                ]
            },
        )
    }

    /// Splits `keys` into blocks, at multiples of [`KV_BLOCK_LEN`] from the start of each segment.
    #[inline(always)]
    fn kv_blocks(
        &self,
        arena: *const f32,
        group: usize,
        keys: Range<usize>,
    ) -> impl Iterator<Item = KvBlock> {
        let (mut kv_segments, mut first, mut next) = (&self.kv_segments[..], 0, keys.start);
        std::iter::from_fn(move || {
            if next >= keys.end {
                return None;
            }
            while next >= first + kv_segments[0].len {
                (first, kv_segments) = (first + kv_segments[0].len, &kv_segments[1..]);
            }
            let operands = [&kv_segments[0].keys, &kv_segments[0].values];
            let segment_block = KvBlock {
                keys: first..first + kv_segments[0].len,
                starts: operands
                    .map(|operand| arena.wrapping_add(operand.group_offsets[group] as usize)),
                strides: operands.map(|operand| operand.row_stride),
            };
            let end = first + (next + 1 - first).next_multiple_of(KV_BLOCK_LEN);
            let block = segment_block.slice(next..end.min(segment_block.keys.end).min(keys.end));
            next = block.keys.end;
            Some(block)
        })
    }
}
