//! Attention on int8 operands. Quantization matches the CPU back end's, so that one device's
//! log-sum-exp is valid in the other's backward pass.

use pulsenn_graph::DType;
use pulsenn_graph::op::{Attention, Binary, PadMode, Reduction, Unary};

use super::Lowering;
use super::attention::{broadcast_batch, compute_scores, get_scores_shape};
use crate::ir::{
    AttentionOp, AttentionWeights, Buffer, Dispatch, Expression, INT8_KEY_BLOCK, INT8_MIN_ABS_MAX,
    INT8_ZERO_POINT, KernelOp,
};

/// Rows that are approximated by `qdata * scales`.
pub(super) struct QuantizedRows {
    /// `F32` integers in the range of an int8.
    qdata: Expression,
    /// One per row.
    scales: Expression,
}

impl QuantizedRows {
    pub fn dequantize(&self) -> Expression {
        self.qdata.binary(Binary::Mul, &self.scales)
    }
}

pub(super) struct QuantizedQueriesAndKeys {
    pub queries: QuantizedRows,
    /// The keys minus their mean. A component common to all keys changes no weight, and would
    /// use up the int8 range.
    pub keys: QuantizedRows,
    /// The dot product of each query with the mean key.
    pub mean_dots: Expression,
}

/// Splits the last axis of `x` into blocks of `block_len`, and pads the last block with zeros.
fn split_into_blocks(x: &Expression, block_len: usize) -> Expression {
    let last_axis = x.shape.len() - 1;
    let block_count = x.shape[last_axis].div_ceil(block_len);
    x.pad(last_axis, 0, block_count * block_len, PadMode::Constant(0.0))
        .reshape(&[&x.shape[..last_axis], &[block_count, block_len]].concat())
}

impl Lowering<'_> {
    /// Quantizes the rows of `x`, such that each row's largest of `magnitudes` becomes `max_value`.
    /// `magnitudes` may have several axes in place of the last axis of `x`.
    fn quantize_rows(
        &mut self,
        x: &Expression,
        magnitudes: &Expression,
        max_value: u32,
    ) -> QuantizedRows {
        let last_axis = x.shape.len() - 1;
        let row_axes: Vec<_> = (last_axis..magnitudes.shape.len()).collect();
        let scales = self
            .lower_reduce(Reduction::Max, magnitudes, &row_axes)
            .binary_scalar(Binary::Max, INT8_MIN_ABS_MAX)
            .binary_scalar(Binary::Div, max_value.into());
        let scales = self.materialize(&scales).reshape(&[&x.shape[..last_axis], &[1]].concat());
        QuantizedRows { qdata: x.binary(Binary::Div, &scales).unary(Unary::Round), scales }
    }

    /// Quantizes queries or values. As the CPU's 16-bit accumulation requires, it bounds the sum of
    /// the magnitudes at indices `i`, `i + 1`, `i + 4` and `i + 5`, for `i % 8` of 0 or 2.
    fn quantize_reduced_range(&mut self, x: &Expression) -> QuantizedRows {
        let (last_axis, max_sum) = (x.shape.len() - 1, 2 * INT8_ZERO_POINT);
        let blocks = split_into_blocks(x, 8).unary(Unary::Abs);
        let pairs = blocks.reshape(&[&blocks.shape[..=last_axis], &[2, 2, 2]].concat());
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| {
            pairs.slice(last_axis + 1, index / 2, 1, 1).slice(last_axis + 3, index % 2, 1, 1)
        });
        let [sum, abs_max] = [Binary::Add, Binary::Max]
            .map(|function| a.binary(function, &b).binary(function, &c.binary(function, &d)));
        let abs_max = abs_max.binary_scalar(Binary::Mul, f64::from(max_sum) / f64::from(i8::MAX));
        self.quantize_rows(x, &sum.binary(Binary::Max, &abs_max), max_sum)
    }

    pub(super) fn quantize_queries_and_keys(
        &mut self,
        queries: &Expression,
        keys: &Expression,
    ) -> QuantizedQueriesAndKeys {
        let (queries, keys, last_axis) = (queries.upcast(), keys.upcast(), keys.shape.len() - 1);
        let mean = self.lower_reduce(Reduction::Mean, &keys, &[last_axis - 1]);
        let is_finite = mean.unary(Unary::Abs).binary_scalar(Binary::LessOrEqual, f32::MAX.into());
        let mean = self.materialize(&is_finite.select(&mean, &mean.full_like(0.0)));
        let mean_terms = queries.binary(Binary::Mul, &mean);
        let keys = keys.binary(Binary::Sub, &mean);
        QuantizedQueriesAndKeys {
            mean_dots: self.lower_reduce(Reduction::Sum, &mean_terms, &[last_axis]),
            queries: self.quantize_reduced_range(&queries),
            keys: self.quantize_rows(&keys, &keys.unary(Unary::Abs), INT8_ZERO_POINT),
        }
    }

    /// Stores `rows` as `I32`s that each pack four int8s.
    fn pack_rows(&mut self, rows: &QuantizedRows) -> Expression {
        let quads = split_into_blocks(&rows.qdata.cast(DType::I8), 4);
        let shape = &quads.shape[..quads.shape.len() - 1];
        Expression::load(self.copy_to_buffer(&quads), DType::I32, shape)
    }

    /// Quantizes `values` by blocks of keys. Returns the `I32`s `[.., keys / 4, v_head_dim]` that
    /// pack four keys each, then the scale and the sum of each block and column.
    fn quantize_values(&mut self, values: &Expression) -> [Expression; 3] {
        let rank = values.shape.len() - 2;
        let blocks = split_into_blocks(&values.upcast().transpose_matrices(), INT8_KEY_BLOCK);
        let rows = self.quantize_reduced_range(&blocks);
        let (head_dim, block_count) = (values.shape[rank + 1], blocks.shape[rank + 1]);
        let with_batch_axes = |matrix: [usize; 2]| [&values.shape[..rank], &matrix].concat();
        let dim_order: Vec<_> = (0..rank).chain([rank + 1, rank + 2, rank, rank + 3]).collect();
        let quads = split_into_blocks(&rows.qdata.cast(DType::I8), 4).transpose(&dim_order);
        let buffer = self.copy_to_buffer(&quads);
        let qdata = Expression::load(buffer.clone(), DType::I8, &quads.shape);
        let sums = self.lower_reduce(Reduction::Sum, &qdata, &[rank + 1, rank + 3]);
        let packed_shape = with_batch_axes([block_count * INT8_KEY_BLOCK / 4, head_dim]);
        [
            Expression::load(buffer, DType::I32, &packed_shape),
            rows.scales.reshape(&with_batch_axes([head_dim, block_count])).transpose_matrices(),
            self.materialize(&sums).reshape(&with_batch_axes([block_count, head_dim])),
        ]
    }

    /// As [`lower_attention`](Self::lower_attention), with both GEMMs in int8. `quantized` replaces
    /// the queries and keys in `operands`.
    pub(super) fn lower_int8_attention(
        &mut self,
        attention: &Attention,
        operands: &[Expression],
        quantized: &QuantizedQueriesAndKeys,
        log_sum_exp: Buffer,
    ) -> Expression {
        let QuantizedQueriesAndKeys { queries, keys, .. } = quantized;
        let shape = get_scores_shape(operands);
        let dot_products = Expression::from_accumulator(0, DType::F32, &shape)
            .binary(Binary::Mul, &queries.scales)
            .binary(Binary::Mul, &keys.scales.transpose_matrices());
        let scores = compute_scores(attention, &dot_products, operands.get(3));
        let values = self.quantize_values(&operands[2]);
        let matrices = [self.pack_rows(queries), self.pack_rows(keys)].into_iter().chain(values);
        let operands = matrices.map(|x| broadcast_batch(&x, &shape)).chain([scores]).collect();
        let op = KernelOp::Attention(AttentionOp {
            weights: AttentionWeights::Int8Softmax(attention.zeroed),
            band: attention.band,
            allows_fp16: false,
            dim_order: (0..shape.len()).collect(),
        });
        self.defer_dispatch(Dispatch::new(op, operands, vec![log_sum_exp]), DType::F32)
    }
}
