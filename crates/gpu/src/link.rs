//! Linking: assigns device memory to buffers, and compiles each dispatch to a pipeline.

use std::sync::atomic::{AtomicU64, Ordering};

use pulsenn_graph::{Error, Result};
use pulsenn_plan::{Lifetime, place};
use rustc_hash::FxHashMap;

use crate::codegen::{HEADER_LEN, Kernel, KernelStats, generate_kernel};
use crate::device::{
    BufferSlice, CompiledDispatch, CompiledHostCall, DeviceBuffer, Readback, Segment,
};
use crate::ir::{Buffer, HostCall, Module, Step, StepKind, StorageClass, align_binding};
use crate::{Compiler, Program, StepInfo};

/// The location of each scratch buffer. An arena is split into pages, each one device buffer, so
/// that it can exceed the adapter's buffer size limit.
struct MemoryPlan {
    slices: FxHashMap<Buffer, BufferSlice>,
    page_sizes: Vec<usize>,
}

fn plan_memory(module: &Module, max_page_bytes: usize) -> MemoryPlan {
    let (mut indices, mut unassigned) = (FxHashMap::default(), Vec::new());
    let state_sources = module.state_updates.iter().map(|update| &update.source);
    let final_uses = module.outputs.iter().flatten().chain(state_sources).collect();
    let uses = module.steps.iter().map(|step| step.kind.collect_buffers()).chain([final_uses]);
    for (step_index, buffers) in uses.enumerate() {
        for buffer in buffers.into_iter().filter(|buffer| buffer.is_scratch()) {
            let index = *indices.entry(buffer).or_insert_with(|| {
                let size = align_binding(buffer.byte_len());
                unassigned.push((buffer, Lifetime { size, first: step_index, last: step_index }));
                unassigned.len() - 1
            });
            unassigned[index].1.last = step_index;
        }
    }
    // Page 0 starts with the inputs. Each page takes the buffers that end within the limit, or
    // that start the page, and the others are planned again.
    let mut plan = MemoryPlan { slices: FxHashMap::default(), page_sizes: Vec::new() };
    while plan.page_sizes.is_empty() || !unassigned.is_empty() {
        let page_index = plan.page_sizes.len();
        let start = if page_index == 0 { module.input_bytes } else { 0 };
        let lifetimes: Vec<_> = unassigned.iter().map(|&(_, lifetime)| lifetime).collect();
        let (offsets, mut page_size) = (place(&lifetimes).0, start);
        for ((buffer, lifetime), offset) in std::mem::take(&mut unassigned).into_iter().zip(offsets)
        {
            let offset = start + offset;
            if offset > 0 && offset + lifetime.size > max_page_bytes {
                unassigned.push((buffer, lifetime));
                continue;
            }
            page_size = page_size.max(offset + lifetime.size);
            let (page, byte_len) = (DeviceBuffer::ArenaPage(page_index), buffer.byte_len());
            plan.slices.insert(buffer.clone(), BufferSlice { buffer: page, offset, byte_len });
        }
        plan.page_sizes.push(page_size);
    }
    plan
}

struct Linker<'a> {
    compiler: &'a Compiler,
    memory: MemoryPlan,
    /// The contents of the program's uniform buffer.
    parameters: Vec<u32>,
    errors: Vec<Error>,
    steps: Vec<StepInfo>,
    dispatches: Vec<CompiledDispatch>,
    segments: Vec<Segment>,
    /// The cost of the dispatches in the current submission.
    submission_cost: u64,
}

impl Linker<'_> {
    fn resolve_buffer(&self, buffer: &Buffer) -> Result<BufferSlice> {
        let Compiler { gpu, capabilities, weights, .. } = self.compiler;
        capabilities.check_binding_size(buffer.byte_len())?;
        let (device_buffer, offset) = match buffer.storage_class() {
            StorageClass::Scratch => return Ok(self.memory.slices[buffer].clone()),
            StorageClass::Input(offset) => (DeviceBuffer::ArenaPage(0), *offset),
            StorageClass::State(offset) => (DeviceBuffer::States, *offset),
            StorageClass::Weight(tensor, packing) => {
                (DeviceBuffer::Weight(weights.get_or_upload(gpu, tensor, packing.as_ref())?), 0)
            }
        };
        Ok(BufferSlice { buffer: device_buffer, offset, byte_len: buffer.byte_len() })
    }

    /// Appends `kernel` as one dispatch, or as several over ranges of its workgroups if its cost
    /// exceeds that of a submission.
    fn link_kernel(&mut self, kernel: Kernel) -> Result<()> {
        let capabilities = self.compiler.capabilities;
        let KernelStats { ref name, cost, workgroup_count, .. } = kernel.stats;
        let slices = kernel.buffers.iter().map(|buffer| self.resolve_buffer(buffer));
        let mut bindings = slices.collect::<Result<Vec<_>>>()?;
        bindings.extend(kernel.errors.first().map(|_| BufferSlice::ERROR_FLAG));
        let pipeline = self.compiler.gpu.get_or_compile_pipeline(&kernel)?;

        let max_side = capabilities.max_workgroups_per_dimension;
        // A part that does not saturate the GPU would take no less time than a larger one.
        let max_part_count = (workgroup_count / capabilities.target_workgroup_count).max(1);
        let part_count =
            cost.div_ceil(capabilities.max_submission_cost).clamp(1, max_part_count as u64);
        let part_len = workgroup_count.div_ceil(part_count as usize);
        for start in (0..workgroup_count).step_by(part_len) {
            let len = part_len.min(workgroup_count - start);
            let grid_height = len.div_ceil(max_side);
            if grid_height > max_side {
                return Err(Error::unsupported(format!(
                    "{name} needs {len} workgroups, but this GPU's grid is limited to {max_side} x {max_side}"
                )));
            }
            let grid = [len.div_ceil(grid_height) as u32, grid_height as u32];
            let parameter_offset = size_of_val(&*self.parameters);
            let first_error_code = !(self.errors.len() as u32);
            self.parameters.extend([grid[0], (start + len) as u32, first_error_code, start as u32]);
            self.parameters.extend(&kernel.parameters[HEADER_LEN..]);
            let parameter_end = align_binding(size_of_val(&*self.parameters));
            self.parameters.resize(parameter_end / size_of::<u32>(), 0);

            let part_cost = cost / part_count;
            let starts_submission = self.submission_cost > 0
                && self.submission_cost + part_cost > capabilities.max_submission_cost;
            self.submission_cost =
                part_cost + if starts_submission { 0 } else { self.submission_cost };
            self.dispatches.push(CompiledDispatch {
                step_index: self.steps.len(),
                starts_submission,
                pipeline: pipeline.clone(),
                parameters: parameter_offset..parameter_end,
                bindings: bindings.clone(),
                grid,
            });
        }
        self.errors.extend(kernel.errors);
        Ok(())
    }

    /// Ends the current segment with a readback of `slices`, which are passed to `host_call`.
    fn end_segment(
        &mut self,
        slices: Vec<BufferSlice>,
        host_call: Option<CompiledHostCall>,
    ) -> Result<()> {
        let readback = Readback::new(slices);
        self.compiler.capabilities.check_buffer_size("the outputs", readback.byte_len)?;
        let start = self.segments.last().map_or(0, |segment| segment.dispatches.end);
        self.segments.push(Segment {
            dispatches: start..self.dispatches.len(),
            readback,
            host_call,
        });
        self.submission_cost = 0;
        Ok(())
    }

    fn link_step(&mut self, Step { origin, kind }: Step) -> Result<()> {
        let info = match kind {
            StepKind::Dispatch(dispatch) => {
                let kernel = generate_kernel(self.compiler.capabilities, &dispatch);
                let (name, flops) = (kernel.stats.name.clone(), kernel.stats.flops);
                self.link_kernel(kernel)?;
                StepInfo { kernel: name, origin, flops, on_host: false }
            }
            StepKind::Host(HostCall { name, function, inputs, outputs }) => {
                let input_slices = inputs.iter().map(|input| self.resolve_buffer(&input.buffer));
                let input_slices = input_slices.collect::<Result<_>>()?;
                let call = CompiledHostCall {
                    step_index: self.steps.len(),
                    function,
                    input_types: inputs
                        .into_iter()
                        .map(|input| (input.dtype, input.shape))
                        .collect(),
                    outputs: outputs
                        .iter()
                        .map(|buffer| self.resolve_buffer(buffer))
                        .collect::<Result<_>>()?,
                };
                self.end_segment(input_slices, Some(call))?;
                StepInfo { kernel: name, origin, flops: 0, on_host: true }
            }
        };
        self.steps.push(info);
        Ok(())
    }
}

pub(crate) fn link_module(compiler: &Compiler, module: Module) -> Result<Program> {
    static NEXT_PROGRAM_ID: AtomicU64 = AtomicU64::new(0);
    let Compiler { gpu, capabilities, .. } = compiler;
    capabilities.check_buffer_size("the inputs", module.input_bytes)?;
    capabilities.check_buffer_size("the states", module.state_bytes)?;
    let mut linker = Linker {
        compiler,
        memory: plan_memory(&module, capabilities.max_buffer_bytes),
        parameters: Vec::new(),
        errors: Vec::new(),
        steps: Vec::new(),
        dispatches: Vec::new(),
        segments: Vec::new(),
        submission_cost: 0,
    };
    for step in module.steps {
        let origin = step.origin.clone();
        linker.link_step(step).map_err(|error| error.with_origin(&origin))?;
    }
    let resolve_output = |buffer: &Option<Buffer>| {
        buffer.as_ref().map_or(Ok(BufferSlice::EMPTY), |buffer| linker.resolve_buffer(buffer))
    };
    linker.end_segment(module.outputs.iter().map(resolve_output).collect::<Result<_>>()?, None)?;
    let state_updates = module.state_updates.iter();
    let state_updates = state_updates
        .map(|update| Ok((linker.resolve_buffer(&update.source)?, update.byte_offset)));
    Ok(Program {
        gpu: gpu.clone(),
        id: NEXT_PROGRAM_ID.fetch_add(1, Ordering::Relaxed),
        timeout: capabilities.submission_timeout,
        state_updates: state_updates.collect::<Result<_>>()?,
        parameters: gpu
            .upload_buffer(bytemuck::cast_slice(&linker.parameters), wgpu::BufferUsages::UNIFORM)?,
        steps: linker.steps,
        dispatches: linker.dispatches,
        segments: linker.segments,
        errors: linker.errors,
        page_sizes: linker.memory.page_sizes,
        inputs: module.inputs,
        input_bytes: module.input_bytes,
        states: module.states,
        state_bytes: module.state_bytes,
    })
}
