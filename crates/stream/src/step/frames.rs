//! Emits any span of a model value's frames, and of their positions.

use pulsenn_graph::op::{Binary, PadMode};
use pulsenn_graph::{DType, Dim, Error, Result, Type, Value, ensure};

use super::{FrameBuffer, StepBuilder, StepPosition};
use crate::analysis::{Span, StreamAnalysis, TimeAxis};
use crate::schedule::clock::scale_floor;

impl TimeAxis {
    /// The time axis of a frame buffer, in which an outer factor has an axis of its own.
    pub(super) fn buffer_axis(&self) -> usize {
        self.axis + usize::from(self.outer_len > 1)
    }
}

impl StreamAnalysis {
    /// The type of a frame buffer that holds `frame_count` frames of `value`.
    pub(super) fn buffer_type(&self, value: Value, frame_count: i64) -> Type {
        let mut ty = self.graph.ty(value).clone();
        if let [time] = self.time_axes(value) {
            ty.shape[time.axis] = frame_count.into();
            if time.outer_len > 1 {
                ty.shape.insert(time.axis, time.outer_len.into());
            }
        }
        ty
    }

    /// The shape of `value` for one span of each of its time axes.
    pub(super) fn span_shape(&self, value: Value, spans: &[Span]) -> Vec<Dim> {
        let mut shape = self.graph.shape(value).to_vec();
        for (time, span) in self.time_axes(value).iter().zip(spans) {
            shape[time.axis] = Dim::from(span.len()) * time.outer_len;
        }
        shape
    }
}

impl StepBuilder<'_> {
    /// Appends `frames`, which this step produces, to the buffer and the KV cache of `model_value`.
    pub(super) fn append_frames(&mut self, model_value: Value, frames: Value) -> Result<()> {
        let (axis, span) =
            (self.analysis.time_axes(model_value)[0].buffer_axis(), self.new_frames(model_value));
        let frames = self
            .builder
            .reshape(frames, self.analysis.buffer_type(model_value, span.len()).shape)?;
        self.append_to_cache(model_value, frames)?;
        let buffer = &mut self.frame_buffers[model_value.index()];
        *buffer = Some(match *buffer {
            Some(history) => FrameBuffer {
                frames: self.builder.concat(&[history.frames, frames], axis)?,
                ..history
            },
            None => FrameBuffer { frames, first_frame: span.start },
        });
        Ok(())
    }

    /// The frames of `model_value` that this step can read.
    pub(super) fn available_frames(&self, model_value: Value) -> Span {
        let start = if self.analysis.is_lazy(model_value) {
            0
        } else {
            self.spec.before.history(model_value).start
        };
        Span::new(start, self.spec.after.produced(model_value))
    }

    /// Emits `span` of the buffer of `model_value`, in buffer layout. Frames before 0 are zero.
    pub(super) fn slice_buffer(&mut self, model_value: Value, span: Span) -> Result<Value> {
        let (axis, available) = (
            self.analysis.time_axes(model_value)[0].buffer_axis(),
            self.available_frames(model_value),
        );
        let missing_count = (available.start - span.start).clamp(0, span.len());
        let is_available =
            span.end <= available.end && (missing_count == 0 || span.start + missing_count <= 0);
        ensure!(
            is_available || span.is_empty(),
            "requested frames {}..{} of value %{}, but the history buffer holds {}..{}",
            span.start,
            span.end,
            model_value.index(),
            available.start,
            available.end
        );
        match self.frame_buffers[model_value.index()].filter(|_| missing_count < span.len()) {
            Some(FrameBuffer { frames, first_frame }) => {
                let offset = span.start + missing_count - first_frame;
                let frames =
                    self.builder.slice(frames, axis, offset, span.len() - missing_count)?;
                self.builder.pad(frames, axis, missing_count, 0, PadMode::Constant(0.0))
            }
            None => {
                let ty = self.analysis.buffer_type(model_value, span.len());
                self.builder.full(ty.dtype, &ty.shape, 0.0)
            }
        }
    }

    /// Emits `model_value` for one span of each of its time axes. `spans` is ignored if it has none.
    pub(super) fn emit_value(&mut self, model_value: Value, spans: &[Span]) -> Result<Value> {
        let (analysis, index) = (self.analysis, model_value.index());
        if analysis.time_axes(model_value).is_empty() {
            if let (None, Some(tensor)) =
                (self.untimed_values[index], analysis.graph.as_constant(model_value))
            {
                self.untimed_values[index] = Some(self.builder.constant(tensor.clone()));
            }
            return self.untimed_values[index].ok_or_else(|| {
                Error::invalid(format!("value %{index} is not available in this step"))
            });
        }
        if spans.iter().any(|span| span.is_empty()) {
            return self.builder.full(
                analysis.graph.ty(model_value).dtype,
                &analysis.span_shape(model_value, spans),
                0.0,
            );
        }
        // A value between a KV cache and the attention that reads it is recomputed like a lazy one.
        let is_cache_span = spans[0].filled_end.is_some();
        let is_recomputed = analysis.is_lazy(model_value)
            || (is_cache_span && !self.caches.contains_key(&model_value));
        let Some(node_index) = analysis.producer_index(model_value).filter(|_| is_recomputed)
        else {
            let frames = match is_cache_span {
                true => self.slice_cache(model_value, spans[0])?,
                false => self.slice_buffer(model_value, spans[0])?,
            };
            return self.builder.reshape(frames, analysis.span_shape(model_value, spans));
        };
        if let Some(&step_value) = self.lazy_values.get(&(model_value, spans.to_vec())) {
            return Ok(step_value);
        }
        let consumer_origin = self.builder.origin().clone();
        self.builder.set_origin(analysis.graph.nodes()[node_index].origin.clone());
        let step_value = self.emit_node(node_index, spans)?[0];
        self.builder.set_origin(consumer_origin);
        self.lazy_values.insert((model_value, spans.to_vec()), step_value);
        Ok(step_value)
    }

    /// Emits the absolute positions of `span` along `time`, as an `I64` vector.
    pub(super) fn emit_positions(&mut self, time: &TimeAxis, span: Span) -> Result<Value> {
        let positions =
            self.index_constants.emit_range(&mut self.builder, span.start, span.len() as usize);
        let (StepPosition::Repeating { period }, None) = (self.spec.position, span.filled_end)
        else {
            return Ok(positions);
        };
        let (period_index, frames_per_period) =
            (self.emit_period_index(), scale_floor(period, time.len.rate));
        let offset =
            self.builder.binary_scalar(Binary::Mul, period_index, frames_per_period as f64)?;
        self.builder.binary(Binary::Add, positions, offset)
    }

    /// Emits the position of the last written frame, if `span` of a KV cache extends beyond it.
    fn emit_last_filled_position(&mut self, time: &TimeAxis, span: Span) -> Result<Option<Value>> {
        let filled_end = span.filled_end.filter(|&filled_end| filled_end < span.end);
        filled_end.map(|end| self.emit_positions(time, Span::new(end - 1, end))).transpose()
    }

    /// Emits positions that are clamped to the frames that exist, and so are valid indices.
    pub(super) fn emit_clamped_positions(&mut self, time: &TimeAxis, span: Span) -> Result<Value> {
        let positions = self.emit_positions(time, span)?;
        match (self.emit_last_filled_position(time, span)?, span.start) {
            (Some(last_position), _) => self.builder.binary(Binary::Min, positions, last_position),
            (_, 0..) => Ok(positions),
            _ => self.builder.binary_scalar(Binary::Max, positions, 0.0),
        }
    }

    /// Reshapes `vector` to `rank` axes, all of size 1 except `axis`.
    pub(super) fn reshape_to_axis(
        &mut self,
        vector: Value,
        axis: usize,
        rank: usize,
    ) -> Result<Value> {
        let mut shape = vec![Dim::from(1); rank];
        shape[axis] = self.builder.shape(vector)[0].clone();
        self.builder.reshape(vector, shape)
    }

    /// Replaces by `fill` the elements of `step_value`, which holds `span` along `time`, whose frames
    /// are before 0 or have not been written yet.
    pub(super) fn mask_absent_frames(
        &mut self,
        step_value: Value,
        time: &TimeAxis,
        span: Span,
        fill: f64,
    ) -> Result<Value> {
        let last_position = self.emit_last_filled_position(time, span)?;
        if span.start >= 0 && last_position.is_none() {
            return Ok(step_value);
        }
        let (positions, zero) =
            (self.emit_positions(time, span)?, self.builder.scalar(DType::I64, 0.0));
        let is_absent = match last_position {
            Some(last_position) => self.builder.binary(Binary::Less, last_position, positions)?,
            None => self.builder.binary(Binary::Less, positions, zero)?,
        };
        let ty = self.builder.ty(step_value).clone();
        let is_absent = self.reshape_to_axis(is_absent, time.axis, ty.rank())?;
        let fill = self.builder.scalar(ty.dtype, fill);
        self.builder.select(is_absent, fill, step_value)
    }
}
