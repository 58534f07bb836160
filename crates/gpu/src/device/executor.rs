//! Runs a program: uploads its inputs, submits its dispatches and reads back its outputs.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pulsenn_graph::{Result, Tensor, TensorView};

use super::arena::DeviceMemory;
use super::program::reserve_bytes;
use super::states::StateLocation;
use super::transfer::request_map;
use super::{Arena, BufferSlice, CompiledDispatch, CompiledHostCall, Program, Segment};
use crate::ir::pad_to_vector;

/// One run in progress.
pub(super) struct Execution<'a> {
    pub program: &'a Program,
    pub memory: &'a mut DeviceMemory,
    /// One for each dispatch.
    pub bind_groups: Arc<[wgpu::BindGroup]>,
    /// Whether to record the next run's commands while the GPU executes this one's.
    records_next_run: bool,
}

impl Program {
    /// Runs on the inputs in `arena`, and leaves the outputs there. After an error the states are
    /// unspecified.
    pub fn run(&self, arena: &mut Arena) -> Result<()> {
        self.execute(arena, &[], &mut [], None)
    }

    /// Runs on `inputs` and fills `outputs`, without copying either through the host side of `arena`.
    pub fn run_borrowed(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        outputs: &mut [Tensor],
    ) -> Result<()> {
        self.execute(arena, inputs, outputs, None)
    }

    /// As [`run`](Self::run), but on `inputs` unless that is empty. Adds each step's time on its
    /// device to its entry of `times`.
    pub fn run_timed(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        times: &mut [Duration],
    ) -> Result<()> {
        self.execute(arena, inputs, &mut [], Some(times))
    }

    /// Uses the host side of `arena` in place of `inputs` or `outputs` if that is empty.
    fn execute(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        outputs: &mut [Tensor],
        mut times: Option<&mut [Duration]>,
    ) -> Result<()> {
        if let Some(error) = arena.transfer_error.get() {
            return Err(error.clone());
        }
        // After a device error the mappings are unknown, so the memory is dropped, not put back.
        let mut memory = DeviceMemory::reserve(arena.memory.take(), self)?;
        let records_next_run =
            memory.is_most_recent(self) && self.segments.len() == 1 && times.is_none();
        let bind_groups = memory.get_bind_groups(self)?;
        let mut execution =
            Execution { program: self, memory: &mut memory, bind_groups, records_next_run };
        let result = self.gpu.catch_errors(|| {
            execution.write_inputs(inputs, &mut arena.inputs)?;
            let on_device = StateLocation::on_device(self.state_bytes);
            if let StateLocation::Host(states) = std::mem::replace(&mut arena.states, on_device) {
                self.gpu.write_buffer(&execution.memory.states, 0, &states);
            }
            for (segment_index, segment) in self.segments.iter().enumerate() {
                execution.run_segment(segment_index, times.as_deref_mut())?;
                let result = self.gpu.read_and_unmap(&execution.memory.readback, |bytes| {
                    let error_index =
                        !bytemuck::pod_read_unaligned::<u32>(&bytes[..size_of::<u32>()]);
                    if let Some(error) = self.errors.get(error_index as usize) {
                        return Err(error.clone());
                    }
                    match &segment.host_call {
                        Some(call) => {
                            return execution.run_host_call(
                                segment,
                                call,
                                bytes,
                                times.as_deref_mut(),
                            );
                        }
                        None if outputs.is_empty() => {
                            let byte_len = segment.readback.byte_len;
                            reserve_bytes(&mut arena.outputs, byte_len)
                                .copy_from_slice(&bytes[..byte_len]);
                        }
                        None => {
                            for (index, output) in outputs.iter_mut().enumerate() {
                                output
                                    .bytes_mut()
                                    .copy_from_slice(segment.readback.get_bytes(bytes, index));
                            }
                        }
                    }
                    Ok(())
                })?;
                if result.is_err() {
                    return Ok(result);
                }
            }
            Ok(Ok(()))
        })?;
        arena.memory = Some(memory);
        result
    }

    pub(super) fn create_bind_groups(&self, memory: &DeviceMemory) -> Arc<[wgpu::BindGroup]> {
        let create_group =
            |CompiledDispatch { pipeline, parameters, bindings, .. }: &CompiledDispatch| {
                let storage = bindings
                    .iter()
                    .map(|slice| (memory.get_buffer(slice), slice.offset, slice.byte_len));
                let ranges = [(&self.parameters, parameters.start, parameters.len())]
                    .into_iter()
                    .chain(storage);
                let make_entry = |(binding, (buffer, offset, byte_len))| {
                    let (offset, size) =
                        (offset as u64, wgpu::BufferSize::new(pad_to_vector(byte_len) as u64));
                    let resource =
                        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
                    wgpu::BindGroupEntry { binding, resource }
                };
                let entries: Vec<_> = (0..).zip(ranges).map(make_entry).collect();
                let descriptor = wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.layout,
                    entries: &entries,
                };
                self.gpu.device.create_bind_group(&descriptor)
            };
        self.dispatches.iter().map(create_group).collect()
    }
}

impl Execution<'_> {
    /// Copies `inputs`, or else `host_inputs`, to the upload buffer, and unmaps it. Nothing writes
    /// the start of that buffer, whose zeros reset the error flag.
    fn write_inputs(&self, inputs: &[TensorView<'_>], host_inputs: &mut Vec<u64>) -> Result<()> {
        let (program, upload) = (self.program, &self.memory.upload);
        let view = upload.slice(..program.input_bytes as u64).get_mapped_range_mut();
        let mut view = view.map_err(|error| program.gpu.make_map_error(error))?;
        if inputs.is_empty() {
            view.copy_from_slice(reserve_bytes(host_inputs, program.input_bytes));
        }
        for (input, range) in inputs.iter().zip(&program.inputs) {
            view.slice(range.clone()).copy_from_slice(input.bytes());
        }
        drop(view);
        upload.unmap();
        Ok(())
    }

    /// Records the range `dispatches` as one pass. wgpu orders them, since all write the arena.
    pub fn record_pass(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        dispatches: Range<usize>,
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
    ) {
        let mut pass = encoder
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        for index in dispatches {
            let CompiledDispatch { pipeline, grid, .. } = &self.program.dispatches[index];
            pass.set_pipeline(&pipeline.compiled);
            pass.set_bind_group(0, &self.bind_groups[index], &[]);
            pass.dispatch_workgroups(grid[0], grid[1], 1);
        }
    }

    /// Splits the dispatches of `segment` into those of each submission.
    pub fn list_submissions(&self, segment: &Segment) -> Vec<Range<usize>> {
        let Range { start, end } = segment.dispatches;
        let splits = (start..end).filter(|&index| self.program.dispatches[index].starts_submission);
        let bounds: Vec<_> = [start].into_iter().chain(splits).chain([end]).collect();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// An encoder for the start of the segment `segment_index`. The first one uploads the inputs.
    fn start_segment(&self, segment_index: usize) -> wgpu::CommandEncoder {
        let mut encoder = self.program.gpu.create_encoder();
        if segment_index == 0 {
            let byte_len = self.program.input_bytes as u64;
            encoder.copy_buffer_to_buffer(
                &self.memory.upload,
                0,
                &self.memory.pages[0],
                0,
                byte_len,
            );
        }
        encoder
    }

    /// Records the readback of `segment`, and after the last segment the state updates.
    fn finish_segment(
        &self,
        segment: &Segment,
        mut encoder: wgpu::CommandEncoder,
    ) -> wgpu::CommandBuffer {
        let mut record_copies = |copies: &[(BufferSlice, usize)], target: &wgpu::Buffer| {
            for (slice, offset) in copies.iter().filter(|(slice, _)| slice.byte_len > 0) {
                let (source, byte_len) =
                    (self.memory.get_buffer(slice), pad_to_vector(slice.byte_len) as u64);
                encoder.copy_buffer_to_buffer(
                    source,
                    slice.offset as u64,
                    target,
                    *offset as u64,
                    byte_len,
                );
            }
        };
        if segment.host_call.is_none() {
            record_copies(&self.program.state_updates, &self.memory.states);
        }
        record_copies(&[(BufferSlice::ERROR_FLAG, 0)], &self.memory.readback);
        record_copies(&segment.readback.slices, &self.memory.readback);
        encoder.finish()
    }

    /// Returns a command buffer for each submission of the segment `segment_index`.
    fn record_segment(&self, segment_index: usize) -> Vec<wgpu::CommandBuffer> {
        let segment = &self.program.segments[segment_index];
        let (mut encoder, mut commands) = (self.start_segment(segment_index), Vec::new());
        for (index, dispatches) in self.list_submissions(segment).into_iter().enumerate() {
            if index > 0 {
                commands.push(
                    std::mem::replace(&mut encoder, self.program.gpu.create_encoder()).finish(),
                );
            }
            self.record_pass(&mut encoder, dispatches, None);
        }
        commands.push(self.finish_segment(segment, encoder));
        commands
    }

    /// Runs the dispatches of the segment `segment_index`, and maps its readback.
    fn run_segment(&mut self, segment_index: usize, times: Option<&mut [Duration]>) -> Result<()> {
        let Program { gpu, segments, timeout, .. } = self.program;
        let commands = match (times, self.memory.recorded_run.take()) {
            (Some(times), _) => {
                gpu.queue.submit([self.start_segment(segment_index).finish()]);
                self.time_dispatches(&segments[segment_index], times)?;
                vec![self.finish_segment(&segments[segment_index], gpu.create_encoder())]
            }
            (None, Some(commands)) => commands,
            (None, None) => self.record_segment(segment_index),
        };
        let submissions: Vec<_> =
            commands.into_iter().map(|commands| gpu.queue.submit([commands])).collect();
        if self.records_next_run {
            self.memory.recorded_run = Some(self.record_segment(0));
        }
        let readback_map = request_map(&self.memory.readback, wgpu::MapMode::Read);
        let upload_map =
            (segment_index == 0).then(|| request_map(&self.memory.upload, wgpu::MapMode::Write));
        for submission in submissions {
            gpu.wait_for_submission(submission, *timeout)?;
        }
        upload_map
            .into_iter()
            .chain([readback_map])
            .try_for_each(|pending| gpu.wait_for_map(pending))
    }

    /// Runs `call` on `readback_bytes`, and queues the upload of its outputs.
    fn run_host_call(
        &self,
        segment: &Segment,
        call: &CompiledHostCall,
        readback_bytes: &[u8],
        times: Option<&mut [Duration]>,
    ) -> Result<()> {
        let start = Instant::now();
        let read_input = |(index, (dtype, shape)): (usize, &(_, Vec<_>))| {
            let bytes = segment.readback.get_bytes(readback_bytes, index);
            Ok(TensorView::from_bytes(*dtype, shape, bytes)?.to_tensor())
        };
        let inputs =
            call.input_types.iter().enumerate().map(read_input).collect::<Result<Vec<_>>>()?;
        let origin = &self.program.steps[call.step_index].origin;
        let results = (call.function)(&inputs).map_err(|error| error.with_origin(origin))?;
        for (slice, result) in call.outputs.iter().zip(results) {
            self.program.gpu.write_buffer(
                self.memory.get_buffer(slice),
                slice.offset,
                result.bytes(),
            );
        }
        if let Some(times) = times {
            times[call.step_index] += start.elapsed();
        }
        Ok(())
    }
}
