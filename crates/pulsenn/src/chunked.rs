//! Runs long inputs of a streamable model chunk by chunk.
//!
//! Each chunk's values stay in the cache, and the memory of a run does not grow with its length. This
//! is only an optimization: it applies where a stream computes exactly what one pass does, and the
//! caller falls back to one pass on any error.

use pulsenn_graph::{Graph, Node};

use crate::stream::find_time_axis;
use crate::{Error, Model, Ready, Result, StepTime, Stream, Tensor, TensorView, frames};

/// A run is chunked if one of its values is larger than this, which exceeds any L2 cache.
const MIN_VALUE_BYTES: usize = 2 << 20;
/// The target size of a chunk's inputs and outputs.
const CHUNK_BYTES: usize = 512 << 10;
/// Bounds on the hops in a chunk. The lower one still gives GEMMs and not GEMVs.
const MIN_CHUNK_HOPS: usize = 16;
const MAX_CHUNK_HOPS: usize = 4096;
/// With fewer chunks, the first and last steps cost more than the others save.
const MIN_CHUNK_COUNT: usize = 4;

/// How the inputs of a run are split.
pub(crate) struct ChunkedRun {
    /// One for each input.
    splits: Vec<Split>,
    chunk_count: usize,
}

struct Split {
    axis: usize,
    frames_per_chunk: usize,
}

impl ChunkedRun {
    /// The chunks for `inputs` and their `graph`, if those are exact and faster than one pass.
    pub fn plan(model: &Model, graph: &Graph, inputs: &[TensorView<'_>]) -> Option<Self> {
        // Chunks are sized for a CPU's cache, and each would be a round trip to a GPU.
        if model.adapter().is_some() {
            return None;
        }
        let get_bytes =
            |value| Some(graph.ty(value).element_count().size()? * graph.ty(value).dtype.size());
        let is_variable =
            |node: &&Node| node.inputs.iter().any(|&value| graph.as_constant(value).is_none());
        let values = graph.nodes().iter().filter(is_variable).flat_map(|node| &node.outputs);
        if !values.copied().filter_map(get_bytes).any(|bytes| bytes > MIN_VALUE_BYTES) {
            return None;
        }

        let split_port = |port| Some(Split { axis: find_time_axis(port)?, frames_per_chunk: 0 });
        let splits = model.inputs().iter().map(split_port).collect::<Option<Vec<_>>>()?;
        let mut run = Self { splits, chunk_count: 0 };
        let mut stream = run.build_stream(model).ok()?;
        // A stream skips the scores that it takes to be masked, which assumes bounds on their values.
        if stream.has_attention_over_time() {
            return None;
        }
        // An empty push binds the other dims, which the hop can depend on.
        run.push_chunk(&mut stream, inputs, 0).ok()?;

        let hop_count = inputs[0].shape()[run.splits[0].axis] / stream.hop()[0];
        let ports = graph.inputs().iter().chain(graph.outputs());
        let port_bytes: usize = ports.filter_map(|port| get_bytes(port.value)).sum();
        let chunk_hops = CHUNK_BYTES.saturating_mul(hop_count) / port_bytes.max(1);
        let chunk_hops = 1 << chunk_hops.clamp(MIN_CHUNK_HOPS, MAX_CHUNK_HOPS).ilog2();
        for ((split, hop), input) in run.splits.iter_mut().zip(stream.hop()).zip(inputs) {
            split.frames_per_chunk = hop * chunk_hops;
            let chunk_count = input.shape()[split.axis].div_ceil(split.frames_per_chunk);
            if chunk_count < MIN_CHUNK_COUNT {
                return None;
            }
            run.chunk_count = run.chunk_count.max(chunk_count);
        }
        Some(run)
    }

    fn build_stream(&self, model: &Model) -> Result<Stream> {
        let ports = model.inputs().iter().zip(&self.splits);
        ports
            .fold(model.stream(), |builder, (port, split)| builder.axis(&port.name, split.axis))
            .build()
    }

    /// Fills `outputs`, which have the shapes that one pass gives.
    ///
    /// # Errors
    /// If the stream fails, or gives other shapes. It fails for lengths that break its guards.
    pub fn run(
        &self,
        model: &Model,
        inputs: &[TensorView<'_>],
        outputs: &mut [Tensor],
    ) -> Result<()> {
        let mut stream = self.build_stream(model)?;
        let mut written_bytes = vec![0; outputs.len()];
        let mismatch = |index| {
            Error::Invalid(format!("the chunks of output {index} do not make up its shape"))
        };
        for chunk_index in 0..=self.chunk_count {
            let axes: Vec<_> = stream.outputs().iter().map(|output| output.axis).collect();
            let ready = if chunk_index < self.chunk_count {
                self.push_chunk(&mut stream, inputs, chunk_index)?
            } else {
                stream.finish()?
            };
            for (index, output) in outputs.iter_mut().enumerate() {
                let Some(chunk) = ready.get(index).filter(|chunk| !chunk.bytes().is_empty()) else {
                    continue;
                };
                if !append_chunk(output, written_bytes[index], chunk, axes[index]) {
                    return Err(mismatch(index));
                }
                written_bytes[index] += chunk.bytes().len();
            }
        }
        let is_incomplete = |&index: &usize| written_bytes[index] != outputs[index].byte_len();
        (0..outputs.len()).find(is_incomplete).map_or(Ok(()), |index| Err(mismatch(index)))
    }

    /// The steps of one chunk, with the time and FLOPs of all chunks.
    pub fn profile(
        &self,
        model: &Model,
        inputs: &[TensorView<'_>],
        repeat_count: u32,
    ) -> Result<Vec<StepTime>> {
        let chunks = self.slice_inputs(inputs, 0)?;
        let views: Vec<_> = chunks.iter().map(Tensor::view).collect();
        let mut steps = self.build_stream(model)?.profile(&views, repeat_count)?;
        for step in &mut steps {
            step.time *= self.chunk_count as u32;
            step.flops *= self.chunk_count as u64;
        }
        Ok(steps)
    }

    fn slice_inputs(&self, inputs: &[TensorView<'_>], chunk_index: usize) -> Result<Vec<Tensor>> {
        let slice_input = |(&input, split): (&TensorView<'_>, &Split)| {
            let start = chunk_index * split.frames_per_chunk;
            frames::cut(input, split.axis, start..start + split.frames_per_chunk)
        };
        inputs.iter().zip(&self.splits).map(slice_input).collect()
    }

    fn push_chunk<'a>(
        &self,
        stream: &'a mut Stream,
        inputs: &[TensorView<'_>],
        chunk_index: usize,
    ) -> Result<Ready<'a>> {
        let chunks = self.slice_inputs(inputs, chunk_index)?;
        stream.push(&chunks.iter().map(Tensor::view).collect::<Vec<_>>())
    }
}

/// Copies the non-empty `chunk` into `output` along `time_axis`, after the `written_bytes` of earlier
/// chunks. Returns false if it does not fit.
fn append_chunk(
    output: &mut Tensor,
    written_bytes: usize,
    chunk: TensorView<'_>,
    time_axis: Option<usize>,
) -> bool {
    let mut sizes = output.shape().iter().zip(chunk.shape()).enumerate();
    if output.shape().len() != chunk.shape().len()
        || sizes.any(|(axis, (expected, actual))| Some(axis) != time_axis && expected != actual)
        || written_bytes + chunk.bytes().len() > output.byte_len()
    {
        return false;
    }
    let row_count: usize = chunk.shape()[..time_axis.unwrap_or(0)].iter().product();
    let (row_bytes, offset) = (output.byte_len() / row_count, written_bytes / row_count);
    let chunk_rows = chunk.bytes().chunks(chunk.bytes().len() / row_count);
    for (row, chunk_row) in output.bytes_mut().chunks_mut(row_bytes).zip(chunk_rows) {
        row[offset..][..chunk_row.len()].copy_from_slice(chunk_row);
    }
    true
}
