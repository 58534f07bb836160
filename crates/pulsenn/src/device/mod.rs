//! Dispatches compilation and execution to the back end that a model runs on.

#[cfg(feature = "gpu")]
mod gpu;

use std::time::Duration;

use pulsenn_cpu::AttentionCall;
use pulsenn_graph::{Graph, Result, Tensor, TensorView};
// The streams' view of a device is the whole crate's.
pub(crate) use pulsenn_stream::{Backend as Compile, Program as Run};

use crate::{Error, Options, StepTime};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Device {
    /// The processor.
    #[default]
    Cpu,
    /// The best Vulkan, Metal or DirectX 12 adapter. It needs the cargo feature `gpu`.
    Gpu,
}

impl Device {
    /// `cpu` or `gpu`.
    pub fn name(self) -> &'static str {
        if self == Self::Cpu { "cpu" } else { "gpu" }
    }
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        let device = [Self::Cpu, Self::Gpu].into_iter().find(|device| device.name() == name);
        device.ok_or_else(|| Error::Input(format!("device must be cpu or gpu, got {name:?}")))
    }
}

/// Makes the programs of one model, which share their weights.
pub struct Compiler {
    cpu: pulsenn_cpu::Compiler,
    #[cfg(feature = "gpu")]
    gpu: Option<pulsenn_gpu::Compiler>,
}

/// An immutable plan for one graph without symbolic dims.
#[allow(clippy::large_enum_variant, reason = "a box would cost each push on the CPU a load")]
pub enum Program {
    Cpu(pulsenn_cpu::Program),
    #[cfg(feature = "gpu")]
    Gpu(Box<pulsenn_gpu::Program>),
}

/// The memory that programs run in. A clone is a snapshot.
#[derive(Clone, Default)]
pub struct Arena {
    cpu: pulsenn_cpu::Arena,
    #[cfg(feature = "gpu")]
    gpu: pulsenn_gpu::Arena,
}

impl Compiler {
    /// A compiler with these settings.
    pub fn new(options: Options) -> Result<Self> {
        let count_cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if options.threads > 1 { options.threads.min(count_cores()) } else { 1 };
        if options.device == Device::Gpu && !cfg!(feature = "gpu") {
            let message = "this build has no GPU back end: turn on the cargo feature \"gpu\"";
            return Err(pulsenn_graph::Error::unsupported(message));
        }
        Ok(Self {
            #[cfg(feature = "gpu")]
            gpu: (options.device == Device::Gpu).then(|| gpu::open(options)).transpose()?,
            cpu: pulsenn_cpu::Compiler::new()?
                .with_threads(threads)?
                .with_precision(options.precision),
        })
    }

    pub(crate) fn isa_name(&self) -> &'static str {
        self.cpu.isa_name()
    }

    /// Attention's result and log-sum-exps, or with `saved` its gradients.
    pub(crate) fn run_attention(
        &self,
        arena: &mut Arena,
        call: &AttentionCall<'_>,
        saved: Option<[TensorView<'_>; 3]>,
    ) -> Result<Vec<Tensor>> {
        #[cfg(feature = "gpu")]
        if let Some(compiler) = &self.gpu {
            let &AttentionCall { operands, mask, scale, band, .. } = call;
            let call = pulsenn_gpu::AttentionCall { operands, mask, scale, band, saved };
            return compiler.run_attention(&mut arena.gpu, call);
        }
        self.cpu.attend(&mut arena.cpu, call, saved)
    }

    /// Plans a graph that has no states.
    pub(crate) fn compile_offline(&self, graph: &Graph) -> Result<Program> {
        match self.adapter_name() {
            Some(_) => self.compile(graph, &[]),
            None => self.cpu.compile_offline(graph).map(Program::Cpu),
        }
    }

    /// The name of the GPU, if programs run on one.
    pub(crate) fn adapter_name(&self) -> Option<&str> {
        #[cfg(feature = "gpu")]
        if let Some(compiler) = &self.gpu {
            return Some(compiler.gpu().name());
        }
        None
    }
}

impl Compile for Compiler {
    type Program = Program;

    fn compile(&self, graph: &Graph, states: &[(usize, usize)]) -> Result<Program> {
        #[cfg(feature = "gpu")]
        if let Some(compiler) = &self.gpu {
            let program = compiler
                .compile(graph, states, &|part| gpu::compile_cpu_fallback(&self.cpu, &part))?;
            return Ok(Program::Gpu(program.into()));
        }
        self.cpu.compile(graph, states).map(Program::Cpu)
    }
}

/// Calls a method that every back end's program has, with that back end's part of the arena.
macro_rules! forward {
    ($program:expr, $method:ident, [$($arena:tt)+] $(, $argument:expr)*) => {
        match $program {
            Program::Cpu(program) => program.$method($($arena)+.cpu $(, $argument)*),
            #[cfg(feature = "gpu")]
            Program::Gpu(program) => program.$method($($arena)+.gpu $(, $argument)*),
        }
    };
}

impl Run for Program {
    type Arena = Arena;

    fn reserve(&self, arena: &mut Arena) {
        match self {
            Program::Cpu(program) => arena.cpu.reserve(program),
            // A submission allocates in any case.
            #[cfg(feature = "gpu")]
            Program::Gpu(_) => {}
        }
    }

    fn init_arena(&self, arena: &mut Arena) {
        forward!(self, init_arena, [&mut arena]);
    }

    #[inline]
    fn input<'a>(&self, arena: &'a mut Arena, index: usize) -> &'a mut [u8] {
        forward!(self, get_input_mut, [&mut arena], index)
    }

    #[inline]
    fn run(&self, arena: &mut Arena) -> Result<()> {
        forward!(self, run, [&mut arena])
    }

    #[inline]
    fn output<'a>(&self, arena: &'a Arena, index: usize) -> &'a [u8] {
        forward!(self, get_output, [&arena], index)
    }

    fn load_state(&self, arena: &mut Arena, state_index: usize, bytes: &[u8]) {
        forward!(self, load_state, [&mut arena], state_index, bytes);
    }

    fn save_state(&self, arena: &Arena, state_index: usize, bytes: &mut [u8]) {
        forward!(self, save_state, [&arena], state_index, bytes);
    }

    #[cfg(feature = "gpu")]
    fn try_move_caches(&self, arena: &mut Arena, previous: &Self, outer_lens: &[usize]) -> bool {
        let (Program::Gpu(program), Program::Gpu(previous)) = (self, previous) else {
            return false;
        };
        program.try_init_arena_with_caches(&mut arena.gpu, previous, outer_lens)
    }

    fn is_on_host(&self) -> bool {
        matches!(self, Program::Cpu(_))
    }

    fn arena_bytes(&self) -> usize {
        if self.is_on_host() { self.as_cpu().arena_bytes() } else { 0 }
    }

    fn init_arena_preserving_caches(&self, arena: &mut Arena, cache_count: usize) {
        self.as_cpu().init_arena_preserving_caches(&mut arena.cpu, cache_count);
    }

    fn state_mut<'a>(&self, arena: &'a mut Arena, state_index: usize) -> &'a mut [u8] {
        self.as_cpu().get_state_mut(&mut arena.cpu, state_index)
    }

    fn output_mut<'a>(&self, arena: &'a mut Arena, index: usize) -> &'a mut [u8] {
        self.as_cpu().get_output_mut(&mut arena.cpu, index)
    }

    fn copy_states(
        &self,
        source: (&Arena, Option<usize>),
        other: &Self,
        target: (&mut Arena, Option<usize>),
    ) {
        self.as_cpu().copy_states(
            (&source.0.cpu, source.1),
            other.as_cpu(),
            (&mut target.0.cpu, target.1),
        );
    }
}

impl Program {
    /// The CPU's program, for the methods that are called only where `is_on_host` holds.
    fn as_cpu(&self) -> &pulsenn_cpu::Program {
        match self {
            Program::Cpu(program) => program,
            #[cfg(feature = "gpu")]
            Program::Gpu(_) => unreachable!("the states of a GPU's program are not local"),
        }
    }

    /// About the memory that a program for the CPU takes, besides the weights and the arena.
    pub(crate) fn table_bytes(&self) -> Option<usize> {
        self.is_on_host().then(|| self.as_cpu().table_bytes())
    }

    /// Runs, and adds each step's time to its entry of `times`.
    pub(crate) fn run_timed(
        &self,
        arena: &mut Arena,
        borrowed_inputs: &[TensorView<'_>],
        times: &mut [Duration],
    ) -> Result<()> {
        forward!(self, run_timed, [&mut arena], borrowed_inputs, times)
    }

    /// Runs a program from [`Compiler::compile_offline`] on `inputs`, and fills `outputs`.
    pub(crate) fn run_offline(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        outputs: &mut [Tensor],
    ) -> Result<()> {
        #[cfg(feature = "gpu")]
        if let Program::Gpu(program) = self {
            return program.run_borrowed(&mut arena.gpu, inputs, outputs);
        }
        self.as_cpu().run_with_inputs(&mut arena.cpu, inputs)?;
        for (index, output) in outputs.iter_mut().enumerate() {
            output.bytes_mut().copy_from_slice(self.output(arena, index));
        }
        Ok(())
    }

    /// The steps in order, without their times.
    pub(crate) fn steps(&self) -> Vec<StepTime> {
        match self {
            Program::Cpu(program) => {
                let describe = |step: &pulsenn_cpu::StepInfo| StepTime {
                    kernel: step.kernel.clone(),
                    node: step.origin.name.to_string(),
                    device: Device::Cpu,
                    flops: step.flops,
                    reference: step.reference,
                    time: Duration::ZERO,
                };
                program.steps().iter().map(describe).collect()
            }
            #[cfg(feature = "gpu")]
            Program::Gpu(program) => program.steps().iter().map(gpu::describe).collect(),
        }
    }
}
