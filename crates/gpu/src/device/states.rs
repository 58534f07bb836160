//! The states of a stream, which stay on the device from the first run on.

use pulsenn_graph::Result;
use pulsenn_graph::sync::Mutex;
use wgpu::{BufferUsages, COPY_BUFFER_ALIGNMENT};

use super::arena::DeviceMemory;
use super::{Arena, Program};

/// Where the current values of the states are.
pub(super) enum StateLocation {
    /// The next run uploads these bytes.
    Host(Vec<u8>),
    Device {
        byte_len: usize,
        /// A copy of the last bytes. KV caches come first, so reading the other states skips them.
        downloaded_suffix: Mutex<Vec<u8>>,
    },
}

impl StateLocation {
    pub fn on_device(byte_len: usize) -> Self {
        Self::Device { byte_len, downloaded_suffix: Mutex::default() }
    }
}

impl Default for StateLocation {
    fn default() -> Self {
        Self::Host(Vec::new())
    }
}

impl Arena {
    /// Runs `transfer` if the arena has device memory. The next run returns its error.
    fn try_transfer<T>(&self, transfer: impl FnOnce(&DeviceMemory) -> Result<T>) -> Option<T> {
        let memory = self.memory.as_ref()?;
        let result = memory.gpu.catch_errors(|| transfer(memory));
        result.map_err(|error| self.transfer_error.set(error)).ok()
    }

    /// Passes the bytes of the states from the offset `start` on to `read`.
    pub(super) fn read_states<T>(&self, start: usize, read: impl FnOnce(&[u8]) -> T) -> T {
        let (byte_len, mut suffix) = match &self.states {
            StateLocation::Host(bytes) => return read(&bytes[start..]),
            StateLocation::Device { byte_len, downloaded_suffix } => {
                (*byte_len, downloaded_suffix.lock())
            }
        };
        if suffix.len() < byte_len - start {
            let download = |DeviceMemory { gpu, states, .. }: &DeviceMemory| {
                gpu.download_buffer(gpu.create_encoder(), states, start..byte_len)
            };
            *suffix = self.try_transfer(download).unwrap_or_else(|| vec![0; byte_len - start]);
        }
        read(&suffix[suffix.len() - (byte_len - start)..])
    }
}

impl Program {
    /// Initializes `arena` for this program, with all states zero.
    pub fn init_arena(&self, arena: &mut Arena) {
        arena.states = StateLocation::Host(vec![0; self.state_bytes]);
    }

    /// As [`init_arena`](Self::init_arena), but the first states, one for each of `outer_lens`, take
    /// the values that `previous` left in `arena`, without passing through the host.
    ///
    /// Each is a KV cache of that many rows. A row is truncated or padded with zeros to its new length.
    /// Returns false, and changes nothing, if the states are on the host or a row is not a multiple
    /// of 4 bytes.
    pub fn try_init_arena_with_caches(
        &self,
        arena: &mut Arena,
        previous: &Self,
        outer_lens: &[usize],
    ) -> bool {
        let get_row_bytes = |slot: usize| {
            [previous, self].map(|program| program.states[slot].len() / outer_lens[slot].max(1))
        };
        let slots = 0..outer_lens.len();
        let is_aligned =
            |row_bytes: usize| row_bytes.is_multiple_of(COPY_BUFFER_ALIGNMENT as usize);
        if matches!(arena.states, StateLocation::Host(_))
            || !slots.clone().flat_map(get_row_bytes).all(is_aligned)
        {
            return false;
        }
        let resized = arena.try_transfer(|DeviceMemory { gpu, states, .. }| {
            let mut encoder = gpu.create_encoder();
            let resized = if self.states[slots.clone()] == previous.states[slots.clone()]
                && self.state_bytes as u64 <= states.size()
            {
                let caches_end =
                    self.states.get(slots.end).map_or(self.state_bytes, |range| range.start);
                encoder.clear_buffer(states, caches_end as u64, None);
                None
            } else {
                let resized = gpu.create_buffer(
                    self.state_bytes,
                    BufferUsages::STORAGE | BufferUsages::COPY_SRC,
                );
                // wgpu would otherwise zero each gap between rows with a command of its own.
                encoder.clear_buffer(&resized, 0, None);
                for slot in slots {
                    let [old_bytes, new_bytes] = get_row_bytes(slot);
                    for row in 0..outer_lens[slot] {
                        let source = (previous.states[slot].start + row * old_bytes) as u64;
                        let target = (self.states[slot].start + row * new_bytes) as u64;
                        encoder.copy_buffer_to_buffer(
                            states,
                            source,
                            &resized,
                            target,
                            old_bytes.min(new_bytes) as u64,
                        );
                    }
                }
                Some(resized)
            };
            gpu.queue.submit([encoder.finish()]);
            Ok(resized)
        });
        match (resized, &mut arena.memory) {
            (Some(resized), Some(memory)) => {
                resized.into_iter().for_each(|states| memory.replace_states(states));
                arena.states = StateLocation::on_device(self.state_bytes);
            }
            _ => self.init_arena(arena),
        }
        true
    }

    /// Sets the state `slot` from row-major `bytes`.
    pub fn load_state(&self, arena: &mut Arena, slot: usize, bytes: &[u8]) {
        let range = self.states[slot].clone();
        assert_eq!(bytes.len(), range.len(), "the byte length of state {slot}");
        match &mut arena.states {
            StateLocation::Host(states) => states[range].copy_from_slice(bytes),
            StateLocation::Device { .. } => {
                arena.states = StateLocation::on_device(self.state_bytes);
                arena.try_transfer(|memory| {
                    memory.gpu.write_buffer(&memory.states, range.start, bytes);
                    Ok(())
                });
            }
        }
    }

    /// Copies the state `slot` to `bytes`, in row-major order.
    pub fn save_state(&self, arena: &Arena, slot: usize, bytes: &mut [u8]) {
        let range = &self.states[slot];
        arena.read_states(range.start, |states| bytes.copy_from_slice(&states[..range.len()]));
    }
}
