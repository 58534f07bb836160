//! Materialization: when an expression is written to a buffer, and by which dispatch.

use pulsenn_graph::{DType, Origin};
use rustc_hash::FxHashSet;

use super::{Lowering, PendingDispatch};
use crate::ir::{AffineMap, Buffer, Dispatch, Expression, KernelOp, Step, StepKind, pad_to_vector};

/// The most terms of an expression, which bounds a shader's size. A tanh GELU with a bias has 45.
const MAX_TERMS: usize = 96;
/// Bounds of the limit on the buffers that one expression reads. The lower one admits a GEMM's
/// result with a bias and a residual.
const MIN_BUFFERS: usize = 3;
const MAX_BUFFERS: usize = 8;

impl Lowering<'_> {
    /// Appends a step, after the pending dispatches whose results it reads.
    pub(super) fn push_step(&mut self, mut kind: StepKind, origin: Origin) {
        kind.collect_buffers().into_iter().for_each(|buffer| self.flush_pending(buffer));
        if let StepKind::Dispatch(dispatch) = &mut kind {
            self.enforce_binding_limit(dispatch);
        }
        self.module.steps.push(Step { origin, kind });
    }

    pub(super) fn push_dispatch(&mut self, dispatch: Dispatch) {
        self.push_step(StepKind::Dispatch(dispatch), self.origin.clone());
    }

    /// Concatenates the smallest input buffers of `dispatch` until the adapter can bind them all,
    /// with one binding left for the error flag.
    fn enforce_binding_limit(&mut self, dispatch: &mut Dispatch) {
        loop {
            let mut buffers = dispatch.collect_buffers();
            if buffers.len() < self.capabilities.max_storage_buffers {
                return;
            }
            buffers.retain(|buffer| !dispatch.outputs.contains(buffer));
            buffers.sort_by_key(|buffer| buffer.byte_len());
            let [first, second] = [0, 1].map(|index| buffers[index].clone());
            let load_words = |buffer: &Buffer| {
                let word_count = pad_to_vector(buffer.byte_len()) / size_of::<i32>();
                Expression::load(buffer.clone(), DType::I32, &[word_count])
            };
            let merged = self.copy_to_buffer(&load_words(&first).concat(0, &load_words(&second)));
            for expression in dispatch.operands.iter_mut().chain(&mut dispatch.epilogue) {
                *expression = expression.relocate_buffer(&first, &merged, 0).relocate_buffer(
                    &second,
                    &merged,
                    pad_to_vector(first.byte_len()),
                );
            }
        }
    }

    /// Returns the result of `dispatch`, which is emitted when a step needs that result. The
    /// result's buffer is inserted before any other outputs, and has the accumulator's `dtype`.
    pub(super) fn defer_dispatch(&mut self, mut dispatch: Dispatch, dtype: DType) -> Expression {
        let (shape, origin) = (dispatch.result_shape(), self.origin.clone());
        let buffer = Buffer::new_scratch(dtype, &shape);
        dispatch.epilogue = Some(Expression::from_accumulator(0, dtype, &shape));
        dispatch.outputs.insert(0, buffer.clone());
        self.pending.insert(buffer.clone(), PendingDispatch { dispatch, dtype, origin });
        Expression::load(buffer, dtype, &shape)
    }

    /// Emits the dispatch that writes `buffer`, if it is pending.
    fn flush_pending(&mut self, buffer: &Buffer) {
        if let Some(PendingDispatch { dispatch, origin, .. }) = self.pending.remove(buffer) {
            self.push_step(StepKind::Dispatch(dispatch), origin);
        }
    }

    /// Emits a pending dispatch with `x` as its epilogue, if `x` reads each element of its result
    /// exactly once. The dispatch also stays pending, for other consumers of that result.
    fn try_fuse_epilogue(&mut self, x: &Expression) -> Option<Expression> {
        let loads = x.collect_loads();
        let (buffer, dim_order, pending) = loads.iter().find_map(|load| {
            let (pending, map) = (self.pending.get(load.buffer)?, load.map?);
            let mut dim_order: Vec<_> = (0..x.shape.len()).collect();
            dim_order.sort_by_key(|&axis| -map.strides[axis]);
            let axes = map.coalesce_axes(&x.shape, dim_order.iter().copied());
            let is_permutation = x.element_count() * pending.dtype.size() == load.buffer.byte_len()
                && map.offset == 0
                && axes.len() <= 1
                && axes.iter().all(|axis| axis.stride == 1);
            let is_only_map =
                loads.iter().all(|other| other.buffer != load.buffer || other.map == Some(map));
            let can_store = x.dtype().size() >= 4 || pending.dispatch.stores_vectors();
            (is_permutation && is_only_map && can_store)
                .then(|| (load.buffer, dim_order, pending.clone()))
        })?;
        let PendingDispatch { mut dispatch, origin, .. } = pending;
        let transposed = x.transpose(&dim_order);
        let epilogue = transposed.replace_loads(false, &|load| {
            let is_result = load.as_load()?.0 == buffer;
            is_result.then(|| Expression::from_accumulator(0, load.dtype(), &load.shape))
        });
        let output = Buffer::new_scratch(x.dtype(), &x.shape);
        dispatch.epilogue = Some(epilogue.reshape(&dispatch.result_shape()));
        dispatch.outputs[0] = output.clone();
        self.push_step(StepKind::Dispatch(dispatch), origin);
        Some(Expression::load(output, x.dtype(), &transposed.shape).transpose_inverse(&dim_order))
    }

    /// Writes `x` to a new buffer in row-major order.
    pub(super) fn copy_to_buffer(&mut self, x: &Expression) -> Buffer {
        let output = Buffer::new_scratch(x.dtype(), &x.shape);
        let outputs = vec![output.clone()];
        self.push_dispatch(Dispatch::new(KernelOp::Elementwise, vec![x.clone()], outputs));
        output
    }

    /// Copies `x` with its axes in `dim_order`. A broadcast axis is stored with size 1.
    pub(super) fn copy_with_layout(&mut self, x: &Expression, dim_order: &[usize]) -> Expression {
        let stored_len = |axis: usize| if x.varies_along(axis) { x.shape[axis] } else { 1 };
        let stored_shape: Vec<_> = (0..x.shape.len()).map(stored_len).collect();
        let stored = x.expand(&stored_shape).transpose(dim_order);
        Expression::load(self.copy_to_buffer(&stored), x.dtype(), &stored.shape)
            .transpose_inverse(dim_order)
            .expand(&x.shape)
    }

    /// Returns `x` as a load of a written buffer, in the cheapest layout. An upcast stays lazy.
    pub(super) fn materialize(&mut self, x: &Expression) -> Expression {
        if let Some(operand) = x.strip_upcast() {
            return self.materialize(&operand).cast(x.dtype());
        }
        if let Some((buffer, _)) = x.as_load() {
            self.flush_pending(buffer);
            return x.clone();
        }
        self.try_fuse_epilogue(x).unwrap_or_else(|| self.copy_with_layout(x, &x.dim_order()))
    }

    /// Whether `x` reads the result of a pending dispatch.
    pub(super) fn reads_pending(&self, x: &Expression) -> bool {
        x.collect_loads().iter().any(|load| self.pending.contains_key(load.buffer))
    }

    pub(super) fn materialize_if_pending(&mut self, x: &Expression) -> Expression {
        if self.reads_pending(x) { self.materialize(x) } else { x.clone() }
    }

    /// Returns `x` in a form that is cheap to read repeatedly. Quantized weights stay quantized.
    pub(super) fn materialize_unless_cheap(&mut self, x: &Expression) -> Expression {
        match x.is_simple_load() || x.is_constant() {
            true => self.materialize_if_pending(x),
            false => self.materialize(x),
        }
    }

    /// Returns a scratch buffer that holds exactly `x`, in row-major order.
    pub(super) fn materialize_row_major(&mut self, x: &Expression) -> Buffer {
        let x = self.materialize_if_pending(x);
        match x.as_load() {
            Some((buffer, map))
                if buffer.is_scratch()
                    && *map == AffineMap::row_major(&x.shape)
                    && buffer.byte_len() == x.element_count() * x.dtype().size() =>
            {
                buffer.clone()
            }
            _ => self.copy_to_buffer(&x),
        }
    }

    /// Returns `combine(operands)`. While that exceeds [`MAX_TERMS`] or the buffer limit, it
    /// materializes `operands` in place, largest first.
    pub(super) fn combine_within_limits(
        &mut self,
        operands: &mut [Expression],
        combine: impl Fn(&[Expression]) -> Expression,
    ) -> Expression {
        // A GEMM binds three expressions, its output and the error flag.
        let max_buffers =
            ((self.capabilities.max_storage_buffers - 2) / 3).clamp(MIN_BUFFERS, MAX_BUFFERS);
        let mut candidates: Vec<_> = (0..operands.len()).collect();
        candidates.sort_by_key(|&index| operands[index].term.term_count);
        loop {
            let result = combine(operands);
            let loads = result.collect_loads();
            let buffer_count = loads.iter().map(|load| load.buffer).collect::<FxHashSet<_>>().len();
            let is_too_large = result.term.term_count > MAX_TERMS || buffer_count > max_buffers;
            match candidates.pop() {
                Some(index) if is_too_large && operands[index].term.term_count > 1 => {
                    operands[index] = self.materialize(&operands[index]);
                }
                _ => return result,
            }
        }
    }
}
