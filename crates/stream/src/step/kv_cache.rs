//! Reads and writes the KV caches of attention whose window starts at frame 0.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{CompactSort, Op, Result, Type, Value};

use super::{StepBuilder, StepPosition};
use crate::analysis::{Dependency, History, Span, StreamAnalysis, StreamRule};
use crate::kv_cache::{CacheWrite, KvCacheLayout};
use crate::schedule::clock::scale_floor;

impl StreamAnalysis {
    /// Returns the values that need a KV cache. Repeated heads are cached once, before the repetition.
    pub fn find_cached_values(&self) -> Vec<Value> {
        let find_view_source = |&value: &Value| {
            let node = self.graph.producer(value)?;
            let is_view = matches!(node.op, Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_))
                && self.producer_info(value)?.rule == StreamRule::Framewise
                && self.time_axes(node.inputs[0]).len() == 1;
            is_view.then(|| node.inputs[0])
        };
        let frame_size = |&value: &Value| self.buffer_type(value, 1).element_count().known();
        let choose_cached_value = |dependency: &Dependency| match *dependency {
            Dependency::Frames(value, field)
                if field.history == History::KvCache && !self.is_lazy(value) =>
            {
                std::iter::successors(Some(value), find_view_source).min_by_key(frame_size)
            }
            _ => None,
        };
        let dependencies = self.node_infos.iter().flat_map(|info| &info.dependencies);
        let mut values: Vec<_> = dependencies.filter_map(choose_cached_value).collect();
        values.compact_sort_by(Ord::cmp);
        values.dedup();
        values
    }

    /// The time axis of the KV cache of `value`. It is not the last axis, so that the elements of a
    /// frame are contiguous.
    fn cache_axis(&self, value: Value) -> usize {
        let rank = self.buffer_type(value, 1).rank();
        self.time_axes(value)[0].buffer_axis().min(rank.saturating_sub(2))
    }

    /// The type of the KV cache of `value`, for `capacity` frames.
    pub(super) fn cache_type(&self, value: Value, capacity: i64) -> Type {
        let mut ty = self.buffer_type(value, capacity);
        ty.shape.swap(self.time_axes(value)[0].buffer_axis(), self.cache_axis(value));
        ty
    }
}

impl StepBuilder<'_> {
    pub(super) fn add_cache_inputs(&mut self) -> Result<Vec<KvCacheLayout>> {
        let mut layouts = Vec::new();
        for &model_value in &self.analysis.cached_values {
            let capacity = self.spec.at_capacity.produced(model_value);
            let ty = self.analysis.cache_type(model_value, capacity);
            ty.validate()?;
            let shape = ty.static_shape().unwrap_or_default();
            let outer_len = shape[..self.analysis.cache_axis(model_value)].iter().product();
            layouts.push(KvCacheLayout { outer_len, capacity: capacity as usize });
            self.caches.insert(model_value, self.builder.input("cache", ty));
        }
        Ok(layouts)
    }

    /// The final step leaves the caches unchanged.
    pub(super) fn add_cache_outputs(&mut self) {
        for (slot, model_value) in self.analysis.cached_values.iter().enumerate() {
            let cache = if self.is_final() {
                self.builder.inputs()[slot].value
            } else {
                self.caches[model_value]
            };
            self.builder.output("cache", cache);
        }
    }

    /// Writes the new `frames` of `model_value`, in buffer layout, to its KV cache if it has one.
    pub(super) fn append_to_cache(&mut self, model_value: Value, frames: Value) -> Result<()> {
        let Some(&cache) = self.caches.get(&model_value) else { return Ok(()) };
        let (time, time_axis) =
            (&self.analysis.time_axes(model_value)[0], self.analysis.cache_axis(model_value));
        let frames = self.builder.move_axis(frames, time.buffer_axis(), time_axis)?;
        let start = self.new_frames(model_value).start;
        let updated = if self.is_final() {
            // The last frames may exceed the capacity, and no later step reads them.
            let past = self.builder.slice(cache, time_axis, 0, start)?;
            self.builder.concat(&[past, frames], time_axis)?
        } else {
            // Even a fixed step computes the position at run time, so that the back end writes in place.
            let period = if let StepPosition::Repeating { period } = self.spec.position {
                period
            } else {
                0
            };
            let (period_index, frames_per_period) =
                (self.emit_period_index(), scale_floor(period, time.len.rate));
            let offset =
                self.builder.binary_scalar(Binary::Mul, period_index, frames_per_period as f64)?;
            let start = self.builder.binary_scalar(Binary::Add, offset, start as f64)?;
            self.index_constants.emit_cache_write(
                &mut self.builder,
                CacheWrite { cache, frames, start, time_axis },
            )?
        };
        self.caches.insert(model_value, updated);
        Ok(())
    }

    /// Emits `span` of the KV cache of `model_value`, in buffer layout.
    pub(super) fn slice_cache(&mut self, model_value: Value, span: Span) -> Result<Value> {
        let axis = self.analysis.cache_axis(model_value);
        let frames = self.builder.slice(self.caches[&model_value], axis, span.start, span.len())?;
        self.builder.move_axis(frames, axis, self.analysis.time_axes(model_value)[0].buffer_axis())
    }
}
