//! Gives each buffer its offset, and builds the steps that refer to them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use pulsenn_graph::{DType, Error, Result, Tensor, Weight};
use pulsenn_kernels::{AlignedBuffer, Isa, Kernel, OVERREAD_PADDING, Source};
use pulsenn_plan::{Address, Buffer, Lifetime, place};

use crate::denormals::DenormalPolicy;
use crate::exec::program::{Instruction, Parallelism};
use crate::exec::{StateLayout, ThreadPool};
use crate::lower::{Lowered, Memory, Packing, Storage};
use crate::weight_cache::WeightCache;
use crate::{Compiler, Program, StepInfo, element_storage};

/// Buffers start on a cache line, which is also the widest vector.
const ALIGNMENT: usize = 16;
/// Kernels hold offsets in 32 bits. The limit is half of that, which leaves room for their scratch.
pub(crate) const MAX_ARENA_LEN: usize = if usize::BITS > 32 { 1 << 31 } else { 1 << 28 };

/// Steps are shared among threads from this much work on, about 5 µs, and runs wake the threads
/// from that much in such steps, about 100 µs. Work counts floating-point operations.
const SHARED_STEP_WORK: u64 = 1 << 18;
const SHARED_RUN_WORK: u64 = 1 << 22;
/// The operations that take as long as moving a word.
const WORD_WORK: u64 = 8;

/// About what a step and each of its units take, besides their tables.
const STEP_BYTES: usize = 1024;
const UNIT_BYTES: usize = 160;

/// What a step needs to know to build itself.
pub(crate) struct Linker<'a> {
    pub isa: Isa,
    pub compiler: &'a Compiler,
    pub weight_cache: &'a WeightCache,
    /// What the products so far have packed or found among the weights.
    pub packings: RefCell<Vec<Arc<Packing>>>,
    memory: &'a [Memory],
    offsets: Vec<usize>,
    /// The offsets that have been asked for, most of which end in a table.
    entries: Cell<usize>,
}

impl Linker<'_> {
    /// The offset of an address within its [`source`](Self::source).
    pub fn at(&self, address: Address) -> usize {
        self.entries.set(self.entries.get() + 1);
        self.offsets[address.buffer.0 as usize] + address.offset as usize
    }

    pub fn table(&self, addresses: &[Address]) -> Vec<u32> {
        addresses.iter().map(|&address| self.at(address) as u32).collect()
    }

    pub fn weight(&self, buffer: Buffer) -> Option<&Weight> {
        self.memory[buffer.0 as usize].weight()
    }

    pub fn source(&self, buffer: Buffer) -> Source {
        let Some(weight) = self.weight(buffer) else { return Source::Arena };
        Source::Constant(self.weight_cache.get_or_pack(&[weight], Vec::new(), || {
            let mut aligned = AlignedBuffer::zeroed(self.memory[buffer.0 as usize].words);
            fill_slots(&weight.load_transient(), &mut aligned);
            aligned
        }))
    }

    /// A constant as a tensor whose bytes are slots. Most are that already, and are not copied.
    pub fn slots(&self, buffer: Buffer) -> Option<Tensor> {
        let weight = self.weight(buffer)?;
        let native = weight.as_plain_tensor().filter(|_| element_storage::is_native(weight.dtype));
        native.map(|_| weight.load_resident().data).or_else(|| {
            let mut wide = Tensor::zeros(DType::F32, &[self.memory[buffer.0 as usize].words]);
            fill_slots(&weight.load_transient(), bytemuck::cast_slice_mut(wide.bytes_mut()));
            Some(wide)
        })
    }
}

fn fill_slots(weight: &Weight, slots: &mut [f32]) {
    if element_storage::is_stored_as_f32(weight.dtype) {
        return weight.decode_into(0, slots);
    }
    element_storage::encode_elements(weight.dtype, weight.to_tensor().bytes(), slots);
}

impl From<Box<dyn Kernel>> for Instruction {
    fn from(kernel: Box<dyn Kernel>) -> Self {
        let units = kernel.task_count();
        Instruction::Kernel(kernel, units)
    }
}

pub(crate) fn make_arena_limit_error(words: usize) -> Error {
    let gib = |words: usize| (words as f64 / f64::from(1 << 28)).ceil();
    Error::unsupported(format!(
        "the run needs {} GiB of memory, past the limit of {}",
        gib(words),
        gib(MAX_ARENA_LEN)
    ))
}

pub(crate) fn link(
    compiler: &Compiler,
    lowered: Lowered,
    pool: Option<Arc<ThreadPool>>,
) -> Result<Program> {
    let Lowered { memory, steps, inputs, outputs, states } = lowered;
    let size = |memory: &Memory| memory.words.next_multiple_of(ALIGNMENT);
    let mut lifetimes = vec![Lifetime { size: 0, first: usize::MAX, last: 0 }; memory.len()];
    let mut touch = |buffer: Buffer, step: usize| {
        let (lifetime, memory) = (&mut lifetimes[buffer.0 as usize], &memory[buffer.0 as usize]);
        if memory.storage.is_shared() {
            *lifetime = Lifetime {
                size: size(memory),
                first: lifetime.first.min(step),
                last: lifetime.last.max(step),
            };
        }
    };
    for (index, step) in steps.iter().enumerate() {
        step.buffers.iter().for_each(|&buffer| touch(buffer, index));
    }
    outputs.iter().for_each(|(address, _)| touch(address.buffer, steps.len()));

    let (mut offsets, reused) = place(&lifetimes);
    let mut end = 0;
    let mut lay_out = |wanted: fn(&Storage) -> bool| {
        // The zeros follow the states, whose offsets then depend on nothing else.
        for at in (1..memory.len()).chain([0]).filter(|&at| wanted(&memory[at].storage)) {
            let memory = &memory[at];
            offsets[at] += end;
            end += if memory.storage.is_shared() { 0 } else { size(memory) };
        }
        end
    };
    let cleared = lay_out(|storage| matches!(storage, Storage::Cleared));
    lay_out(|storage| matches!(storage, Storage::Input));
    let scratch = lay_out(Storage::is_shared) + reused;
    if scratch > MAX_ARENA_LEN {
        return Err(make_arena_limit_error(scratch));
    }
    pulsenn_graph::ensure_memory(scratch.saturating_mul(size_of::<f32>()))?;

    let linker = Linker {
        isa: compiler.isa,
        compiler,
        weight_cache: &compiler.weight_cache,
        packings: RefCell::default(),
        memory: &memory,
        offsets,
        entries: Cell::new(0),
    };
    let (mut actions, mut infos, mut shared) = (Vec::new(), Vec::new(), Vec::new());
    let (mut reach, mut scratch_words, mut shared_work) = (scratch, 0, 0);
    let (mut table_bytes, mut rnn_steps) = (0, Vec::new());
    let mut is_loaded = vec![false; inputs.len()];
    for mut step in steps {
        for buffer in &step.buffers {
            if let Storage::Borrowed(input) = memory[buffer.0 as usize].storage
                && !std::mem::replace(&mut is_loaded[input], true)
            {
                let (kernel, origin) =
                    (format!("load {} bytes", inputs[input].1), step.info.origin.clone());
                actions.push(Instruction::LoadInput(input));
                infos.push(StepInfo { kernel, origin, flops: 0, reference: false });
                shared.push(false);
            }
        }
        let touched = step.buffers.iter().map(|buffer| memory[buffer.0 as usize].words).max();
        let work = step.info.flops.saturating_add(WORD_WORK * touched.unwrap_or(0) as u64);
        table_bytes += STEP_BYTES
            + step.fused_epilogue.as_ref().map_or(0, |fused_epilogue| 4 * fused_epilogue.columns);
        let packed = linker.packings.borrow().len();
        let built = (step.build)(&linker, step.fused_epilogue);
        step.info.kernel.extend(linker.packings.borrow().get(packed).map(|packing| packing.note()));
        for action in built {
            let (mut is_shared, mut info) = (false, step.info.clone());
            if let Instruction::Kernel(kernel, units) = &action {
                (reach, scratch_words) = (
                    reach.max(kernel.required_arena_len()),
                    scratch_words.max(kernel.scratch_len()),
                );
                table_bytes += units * UNIT_BYTES;
                info.kernel += kernel.profile_suffix();
                is_shared = *units > 1 && work >= SHARED_STEP_WORK;
            }
            shared_work = work.saturating_mul(is_shared.into()).saturating_add(shared_work);
            rnn_steps.extend(step.is_rnn.then_some(actions.len()));
            actions.push(action);
            infos.push(info);
            shared.push(is_shared);
        }
    }
    let pool = pool.filter(|_| shared_work >= SHARED_RUN_WORK);
    let threads = pool.as_ref().map_or(1, |pool| pool.get_thread_count());
    let scratch_words = (scratch_words + OVERREAD_PADDING).next_multiple_of(ALIGNMENT);
    let bytes = |&(address, len): &(Address, usize)| {
        let start = linker.at(address) * size_of::<f32>();
        start..start + len
    };
    let states = states.into_iter().map(|(dtype, mut view)| {
        let piece = view.pieces.pop();
        let start = piece.as_ref().map_or(0, |piece| linker.at(piece.address(0)));
        StateLayout { dtype, offset: start, axes: piece.map(|piece| piece.axes) }
    });
    Ok(Program {
        instructions: actions,
        steps: infos,
        inputs: inputs.iter().map(bytes).collect(),
        outputs: outputs.iter().map(bytes).collect(),
        states: states.collect(),
        zeroed_len: cleared,
        scratch_offset: scratch,
        scratch_len: scratch_words,
        arena_len: (reach + OVERREAD_PADDING).max(scratch + threads * scratch_words),
        table_bytes: table_bytes + size_of::<u32>() * linker.entries.get(),
        _packings: linker.packings.take(),
        parallelism: pool.map(|pool| Parallelism { pool, is_parallel: shared }),
        denormal_policy: DenormalPolicy { rnn_steps, ..DenormalPolicy::default() },
    })
}
