//! The memory that programs run in: device buffers, and host copies of inputs, outputs and states.

use std::sync::{Arc, OnceLock};

use pulsenn_graph::{Error, Result};
use wgpu::BufferUsages;

use super::states::StateLocation;
use super::{BufferSlice, DeviceBuffer, Gpu, Program};

/// The programs whose bind groups an arena caches.
const MAX_CACHED_PROGRAMS: usize = 32;

/// The memory that programs run in. A clone is a snapshot.
///
/// Only a run allocates on the device, so only a run can fail. If the states cannot be transferred,
/// every later run in the arena or its clones returns that error.
#[derive(Default)]
pub struct Arena {
    /// The inputs of [`Program::run`], laid out as on the device. `u64` aligns every dtype.
    pub(super) inputs: Vec<u64>,
    pub(super) outputs: Vec<u64>,
    pub(super) states: StateLocation,
    pub(super) memory: Option<DeviceMemory>,
    pub(super) transfer_error: OnceLock<Error>,
}

pub(super) struct DeviceMemory {
    pub gpu: Arc<Gpu>,
    pub pages: Vec<wgpu::Buffer>,
    pub states: wgpu::Buffer,
    /// Mapped for writing between runs.
    pub upload: wgpu::Buffer,
    pub readback: wgpu::Buffer,
    /// By program ID, most recently used last.
    bind_groups: Vec<(u64, Arc<[wgpu::BindGroup]>)>,
    /// The submissions of the next run of the most recently used program, if they are recorded.
    pub recorded_run: Option<Vec<wgpu::CommandBuffer>>,
}

impl DeviceMemory {
    /// Returns memory that suffices for `program`, with the buffers of `old` that are large enough.
    /// A buffer grows by at least half, since a KV cache grows with every token.
    pub fn reserve(old: Option<Self>, program: &Program) -> Result<Self> {
        let gpu = &program.gpu;
        let old = old.filter(|old| Arc::ptr_eq(&old.gpu, gpu));
        let mut is_unchanged = true;
        let mut reserve_buffer = |old: Option<&wgpu::Buffer>, byte_len: usize, usage| {
            let old_len = old.map_or(0, |buffer| buffer.size() as usize);
            if let Some(buffer) = old.filter(|_| old_len >= byte_len) {
                return Ok(buffer.clone());
            }
            is_unchanged = false;
            let grown_len = (old_len / 2 * 3).min(gpu.capabilities().max_buffer_bytes / 2);
            gpu.catch_errors(|| Ok(gpu.create_buffer(byte_len.max(grown_len), usage)))
        };
        let storage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let old_pages = old.as_ref().map_or(&[][..], |old| &old.pages);
        let mut pages = Vec::new();
        for (index, &byte_len) in program.page_sizes.iter().enumerate() {
            pages.push(reserve_buffer(old_pages.get(index), byte_len, storage)?);
        }
        let states =
            reserve_buffer(old.as_ref().map(|old| &old.states), program.state_bytes, storage)?;
        let upload_usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let upload =
            reserve_buffer(old.as_ref().map(|old| &old.upload), program.input_bytes, upload_usage)?;
        let readback_len =
            program.segments.iter().map(|segment| segment.readback.byte_len).max().unwrap_or(0);
        let readback = reserve_buffer(
            old.as_ref().map(|old| &old.readback),
            readback_len,
            BufferUsages::MAP_READ,
        )?;
        Ok(old.filter(|_| is_unchanged).unwrap_or_else(|| Self {
            gpu: gpu.clone(),
            pages,
            states,
            upload,
            readback,
            bind_groups: Vec::new(),
            recorded_run: None,
        }))
    }

    pub fn get_buffer<'a>(&'a self, slice: &'a BufferSlice) -> &'a wgpu::Buffer {
        match &slice.buffer {
            DeviceBuffer::ArenaPage(index) => &self.pages[*index],
            DeviceBuffer::States => &self.states,
            DeviceBuffer::Weight(buffer) => buffer,
        }
    }

    /// Replaces the state buffer, which invalidates the bind groups.
    pub fn replace_states(&mut self, states: wgpu::Buffer) {
        (self.states, self.bind_groups, self.recorded_run) = (states, Vec::new(), None);
    }

    /// Whether `program` is the one that ran last.
    pub fn is_most_recent(&self, program: &Program) -> bool {
        self.bind_groups.last().is_some_and(|(id, _)| *id == program.id)
    }

    /// Returns a bind group for each dispatch of `program`, and makes it the most recently used.
    pub fn get_bind_groups(&mut self, program: &Program) -> Result<Arc<[wgpu::BindGroup]>> {
        if !self.is_most_recent(program) {
            self.recorded_run = None;
        }
        let groups = match self.bind_groups.iter().rposition(|(id, _)| *id == program.id) {
            Some(index) => self.bind_groups.remove(index).1,
            None => self.gpu.catch_errors(|| Ok(program.create_bind_groups(self)))?,
        };
        if self.bind_groups.len() == MAX_CACHED_PROGRAMS {
            self.bind_groups.remove(0);
        }
        self.bind_groups.push((program.id, groups.clone()));
        Ok(groups)
    }
}

impl Clone for Arena {
    fn clone(&self) -> Self {
        Self {
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            states: StateLocation::Host(self.read_states(0, <[u8]>::to_vec)),
            memory: None,
            transfer_error: self.transfer_error.clone(),
        }
    }
}
