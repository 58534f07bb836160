//! A linked program, and access to its inputs, outputs and states.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pulsenn_graph::{DType, Error, Origin};

use super::pipeline_cache::Pipeline;
use super::{Arena, Gpu, ShaderSource};
use crate::HostFunction;
use crate::ir::pad_to_vector;

/// The description of a step in a profile.
#[derive(Clone, Debug)]
pub struct StepInfo {
    /// The kernel's name and sizes.
    pub kernel: String,
    /// The node that it was lowered from.
    pub origin: Origin,
    /// Floating-point operations in one run.
    pub flops: u64,
    /// Whether it runs on the CPU, because it has no GPU kernel.
    pub on_host: bool,
}

#[derive(Clone)]
pub(crate) enum DeviceBuffer {
    ArenaPage(usize),
    States,
    Weight(wgpu::Buffer),
}

#[derive(Clone)]
pub(crate) struct BufferSlice {
    pub buffer: DeviceBuffer,
    pub offset: usize,
    pub byte_len: usize,
}

impl BufferSlice {
    /// A `u32`: zero, or the complement of the index of the earliest run-time check that failed.
    pub const ERROR_FLAG: Self =
        Self { buffer: DeviceBuffer::ArenaPage(0), offset: 0, byte_len: 4 };
    pub const EMPTY: Self = Self { buffer: DeviceBuffer::ArenaPage(0), offset: 0, byte_len: 0 };
}

pub(crate) struct CompiledDispatch {
    /// A step may have several dispatches, over disjoint ranges of its workgroups.
    pub step_index: usize,
    pub starts_submission: bool,
    pub pipeline: Arc<Pipeline>,
    /// A byte range of the program's uniform buffer.
    pub parameters: Range<usize>,
    pub bindings: Vec<BufferSlice>,
    pub grid: [u32; 2],
}

pub(crate) struct CompiledHostCall {
    pub step_index: usize,
    pub function: HostFunction,
    /// The dtype and the shape of each slice of the segment's readback.
    pub input_types: Vec<(DType, Vec<usize>)>,
    pub outputs: Vec<BufferSlice>,
}

/// Slices that are copied to the readback buffer together, after the error flag.
pub(crate) struct Readback {
    /// Each with its offset in the readback buffer.
    pub slices: Vec<(BufferSlice, usize)>,
    pub byte_len: usize,
}

impl Readback {
    pub fn new(slices: Vec<BufferSlice>) -> Self {
        let mut byte_len = pad_to_vector(BufferSlice::ERROR_FLAG.byte_len);
        let assign_offset = |slice: BufferSlice| {
            let offset = byte_len;
            byte_len += pad_to_vector(slice.byte_len);
            (slice, offset)
        };
        Self { slices: slices.into_iter().map(assign_offset).collect(), byte_len }
    }

    /// The slice `index` within `bytes`, the contents of the readback buffer.
    pub fn get_bytes<'a>(&self, bytes: &'a [u8], index: usize) -> &'a [u8] {
        let (slice, offset) = &self.slices[index];
        &bytes[*offset..][..slice.byte_len]
    }
}

/// Dispatches that run without the host, and the readback that follows them.
pub(crate) struct Segment {
    pub dispatches: Range<usize>,
    pub readback: Readback,
    /// `None` for the last segment, which reads back the program's outputs.
    pub host_call: Option<CompiledHostCall>,
}

/// An immutable executable for one graph without symbolic dims.
pub struct Program {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) id: u64,
    /// For each submission.
    pub(crate) timeout: Duration,
    pub(crate) steps: Vec<StepInfo>,
    pub(crate) dispatches: Vec<CompiledDispatch>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) parameters: wgpu::Buffer,
    /// The error of each run-time check.
    pub(crate) errors: Vec<Error>,
    pub(crate) page_sizes: Vec<usize>,
    /// Byte ranges of page 0. That of a state is empty.
    pub(crate) inputs: Vec<Range<usize>>,
    pub(crate) input_bytes: usize,
    /// Byte ranges of the state buffer.
    pub(crate) states: Vec<Range<usize>>,
    pub(crate) state_bytes: usize,
    /// Each new state, and the offset in the state buffer that it is copied to.
    pub(crate) state_updates: Vec<(BufferSlice, usize)>,
}

/// Returns the first `byte_len` bytes of `words`, which grows if necessary.
pub(super) fn reserve_bytes(words: &mut Vec<u64>, byte_len: usize) -> &mut [u8] {
    words.resize(words.len().max(byte_len.div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(words)[..byte_len]
}

impl Program {
    pub(super) fn output_readback(&self) -> &Readback {
        &self.segments[self.segments.len() - 1].readback
    }

    /// The row-major bytes of the input `index`, which is not a state, to fill before [`run`](Self::run).
    pub fn get_input_mut<'a>(&self, arena: &'a mut Arena, index: usize) -> &'a mut [u8] {
        &mut reserve_bytes(&mut arena.inputs, self.input_bytes)[self.inputs[index].clone()]
    }

    /// The aligned, row-major bytes of the output `index`, which is not a state, after [`run`](Self::run).
    pub fn get_output<'a>(&self, arena: &'a Arena, index: usize) -> &'a [u8] {
        self.output_readback().get_bytes(bytemuck::cast_slice(&arena.outputs), index)
    }

    /// The steps, in execution order.
    pub fn steps(&self) -> &[StepInfo] {
        &self.steps
    }

    /// The shader of each dispatch.
    pub fn shaders(&self) -> impl Iterator<Item = &ShaderSource> {
        self.dispatches.iter().map(|dispatch| &dispatch.pipeline.source)
    }

    /// The number of queue submissions in one run.
    pub fn submission_count(&self) -> usize {
        self.segments.len()
            + self.dispatches.iter().filter(|dispatch| dispatch.starts_submission).count()
    }
}
