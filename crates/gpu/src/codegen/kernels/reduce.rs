//! Row reductions, softmax and normalization. Through its operand's expression, this kernel also
//! runs pooling, depthwise convolution and GEMV.

use pulsenn_graph::DType;
use pulsenn_graph::op::{Binary, Reduction, Zeroed};

use super::all_reduce::emit_all_reduce;
use super::{THREAD_COUNT, emit_epilogue};
use crate::Capabilities;
use crate::codegen::arithmetic::format_binary;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::indexing::Point;
use crate::codegen::{Kernel, KernelStats};
use crate::ir::{Dispatch, Expression, ReduceKind, ReduceOp};

/// A thread runs at least this many iterations of a row before the all-reduce.
const MIN_ITERATIONS: usize = 4;
/// It runs at most this many while more threads can share the row. That also bounds rounding error.
const MAX_ITERATIONS: usize = 256;
/// The fewest threads that access adjacent vectors, so that their loads coalesce.
const MIN_THREADS_ALONG_ROW: usize = 32;
const MIN_THREADS_ACROSS_ROWS: usize = 8;

struct ReduceKernel<'a> {
    dispatch: &'a Dispatch,
    op: &'a ReduceOp,
    operand: &'a Expression,
    /// The adjacent rows that a thread takes at once: 1 or 4.
    row_lanes: usize,
    /// The adjacent elements of one row that it takes at once. At least one of the two counts is 1.
    element_lanes: usize,
}

pub(super) fn generate_reduce(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    op: &ReduceOp,
) -> Kernel {
    let operand = &dispatch.operands[0];
    let (row_count, row_len) =
        (operand.count_along(&op.row_axes), operand.count_along(&op.reduced_axes));
    let row_lanes = if op.is_across_rows && row_count.is_multiple_of(4) { 4 } else { 1 };
    let element_lanes = if !op.is_across_rows && row_len.is_multiple_of(4) { 4 } else { 1 };
    let kernel = ReduceKernel { dispatch, op, operand, row_lanes, element_lanes };
    let (row_vector_count, iteration_count) = (row_count / row_lanes, row_len / element_lanes);

    let threads_to_fill = capabilities.target_workgroup_count * THREAD_COUNT * 2 / row_vector_count;
    let preferred = threads_to_fill.max(iteration_count / MAX_ITERATIONS);
    let preferred = match op.is_across_rows {
        true => preferred.min(THREAD_COUNT / row_vector_count.min(MIN_THREADS_ACROSS_ROWS) * 2),
        false => preferred.max(MIN_THREADS_ALONG_ROW),
    };
    let threads_per_row =
        preferred.min(iteration_count / MIN_ITERATIONS).next_power_of_two().min(THREAD_COUNT);

    let mut shader = ShaderBuilder::new(capabilities, THREAD_COUNT);
    shader.declare_override("THREADS_PER_ROW", threads_per_row);
    let (local_row, row_thread) = match op.is_across_rows {
        true => ("thread % rows_per_workgroup", "thread / rows_per_workgroup"),
        false => ("thread / THREADS_PER_ROW", "thread % THREADS_PER_ROW"),
    };
    emit!(
        shader,
        "let rows_per_workgroup = {THREAD_COUNT}u / THREADS_PER_ROW;\nlet row_len = {};\n\
         let row = (group * rows_per_workgroup + {local_row}) * {row_lanes}u;\n\
         let row_thread = {row_thread};",
        shader.add_parameter(row_len)
    );
    let name = match op.kind {
        ReduceKind::Reduce(reduction) => {
            kernel.emit_reduce(&mut shader, reduction);
            "reduce"
        }
        ReduceKind::Softmax { log, zeroed } => {
            kernel.emit_softmax(&mut shader, log, zeroed);
            "softmax"
        }
        ReduceKind::Normalize { center, epsilon } => {
            kernel.emit_normalize(&mut shader, center, epsilon);
            "normalize"
        }
    };
    let element_count = row_count as u64 * row_len as u64;
    shader.into_kernel(KernelStats::for_memory_bound(
        format!("{name} {row_count}x{row_len}"),
        2 * element_count,
        element_count,
        row_vector_count.div_ceil(THREAD_COUNT / threads_per_row),
    ))
}

impl ReduceKernel<'_> {
    fn lane_count(&self) -> usize {
        self.row_lanes * self.element_lanes
    }

    /// Loops over the thread's part of its rows. `emit_body` gets each lane's point and element.
    fn emit_row_loop(
        &self,
        shader: &mut ShaderBuilder,
        emit_body: impl FnOnce(&mut ShaderBuilder, &[Point], Vec<String>),
    ) {
        let header = format!(
            "for (var index = row_thread * {0}u; index < row_len; index += THREADS_PER_ROW * {0}u)",
            self.element_lanes
        );
        shader.emit_block(&header, |shader| {
            let groups = [("row", &*self.op.row_axes), ("index", &*self.op.reduced_axes)];
            let point = shader.emit_point(&self.operand.shape, &groups);
            let vector_group = usize::from(!self.op.is_across_rows);
            let points = shader.emit_lanes(&point, vector_group, self.lane_count());
            let values =
                points.iter().map(|point| shader.emit_element(self.operand, point)).collect();
            emit_body(shader, &points, values);
        });
    }

    /// Reduces `format_term(lane, element)` over each row. Returns the result for each lane.
    ///
    /// A float maximum or minimum compares integer keys, so it does no arithmetic on infinities.
    fn emit_row_reduction(
        &self,
        shader: &mut ShaderBuilder,
        reduction: Reduction,
        format_term: impl Fn(usize, &str) -> String,
    ) -> Vec<String> {
        let (function, identity) = match reduction {
            Reduction::Sum | Reduction::Mean => (Binary::Add, 0.0),
            Reduction::Product => (Binary::Mul, 1.0),
            Reduction::Max => (Binary::Max, f32::NEG_INFINITY),
            Reduction::Min => (Binary::Min, f32::INFINITY),
        };
        let uses_keys = self.operand.dtype() == DType::F32 && identity.is_infinite();
        let dtype = if uses_keys { DType::I32 } else { self.operand.dtype() };
        let identity_bits = match dtype {
            DType::F32 => identity.to_bits().into(),
            DType::I32 => identity as i32 as u64,
            _ => identity as i64 as u64,
        };
        let identity = shader.format_constant(dtype, identity_bits);
        let accumulators: Vec<_> =
            (0..self.row_lanes).map(|_| shader.emit_var(&identity)).collect();
        self.emit_row_loop(shader, |shader, _, values| {
            for (lane, value) in values.iter().enumerate() {
                let mut term = shader.emit_let(format_term(lane, value));
                if uses_keys {
                    // The complement of the identity is the other extreme, so NaN propagates.
                    term = shader.emit_let(format!("to_order_key({term}, ~{identity})"));
                }
                let acc = &accumulators[lane % self.row_lanes];
                emit!(shader, "{acc} = {};", format_binary(function, dtype, acc, &term));
            }
        });
        let thread_count = format!("{THREAD_COUNT}u");
        let bit_range = match self.op.is_across_rows {
            true => "rows_per_workgroup"..&*thread_count,
            false => "1u".."THREADS_PER_ROW",
        };
        emit_all_reduce(shader, &accumulators, function, dtype, bit_range);
        let decode = |acc: &String| match uses_keys {
            true => shader.emit_let(format!("from_order_key({acc})")),
            false => acc.clone(),
        };
        accumulators.iter().cycle().take(self.lane_count()).map(decode).collect()
    }

    /// Passes `format_result(lane, element)` to the epilogue for every element.
    fn emit_row_map(
        &self,
        shader: &mut ShaderBuilder,
        format_result: impl Fn(usize, &str) -> String,
    ) {
        self.emit_row_loop(shader, |shader, points, values| {
            let emit_result =
                |(lane, value): (usize, &String)| shader.emit_let(format_result(lane, value));
            let results: Vec<_> = values.iter().enumerate().map(emit_result).collect();
            emit_epilogue(shader, self.dispatch, points, &results);
        });
    }

    fn emit_reduce(&self, shader: &mut ShaderBuilder, reduction: Reduction) {
        let results = self.emit_row_reduction(shader, reduction, |_, x| x.into());
        shader.emit_block("if row_thread == 0u", |shader| {
            let groups = [("row", &*self.op.row_axes)];
            let point = shader.emit_point(&self.dispatch.result_shape(), &groups);
            let points = shader.emit_lanes(&point, 0, self.row_lanes);
            emit_epilogue(shader, self.dispatch, &points, &results);
        });
    }

    /// Masked elements, and rows whose maximum is not finite, are detected by their bits. Their
    /// results are selected, and do not depend on arithmetic with infinities.
    fn emit_softmax(&self, shader: &mut ShaderBuilder, log: bool, zeroed: Zeroed) {
        let maxima = self.emit_row_reduction(shader, Reduction::Max, |_, x| x.into());
        let format_exp = |lane: usize, x: &str| {
            format!("select(exp({x} - {}), 0.0, is_negative_infinity({x}))", maxima[lane])
        };
        let sums = self.emit_row_reduction(shader, Reduction::Sum, format_exp);
        self.emit_row_map(shader, |lane, x| {
            let (max, sum) = (&maxima[lane], &sums[lane]);
            let result = match log {
                true => format!(
                    "select({x} - {max} - precise_log({sum}), {x}, is_negative_infinity({x}))"
                ),
                false => format!("{} / {sum}", format_exp(lane, x)),
            };
            let fallback = match zeroed {
                Zeroed::Never => "make_nan()".into(),
                Zeroed::FullyMasked => {
                    format!("select(make_nan(), 0.0, is_negative_infinity({max}))")
                }
                Zeroed::NonFinite => "0.0".into(),
            };
            format!("select({fallback}, {result}, is_finite({max}))")
        });
    }

    fn emit_normalize(&self, shader: &mut ShaderBuilder, center: bool, epsilon: f32) {
        let mut means = vec!["0.0".to_string(); self.lane_count()];
        if center {
            let sums = self.emit_row_reduction(shader, Reduction::Sum, |_, x| x.into());
            let emit_mean = |sum| shader.emit_let(format!("divide_f32({sum}, f32(row_len))"));
            means = sums.iter().map(emit_mean).collect();
        }
        let format_square =
            |lane: usize, x: &str| format!("({x} - {0}) * ({x} - {0})", means[lane]);
        let sums = self.emit_row_reduction(shader, Reduction::Sum, format_square);
        let epsilon = shader.add_parameter(epsilon.to_bits() as usize);
        let emit_scale = |sum| {
            shader.emit_let(format!("inverseSqrt({sum} / f32(row_len) + bitcast<f32>({epsilon}))"))
        };
        let scales: Vec<_> = sums.iter().map(emit_scale).collect();
        self.emit_row_map(shader, |lane, x| format!("({x} - {}) * {}", means[lane], scales[lane]));
    }
}
