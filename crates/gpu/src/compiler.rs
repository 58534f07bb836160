//! Compiles graphs to programs.

use std::sync::Arc;

use pulsenn_graph::op::Transform;
use pulsenn_graph::sync::Mutex;
use pulsenn_graph::{Graph, Result, Tensor};
use rustc_hash::FxHashMap;

use crate::device::WeightCache;
use crate::ir::GemmTile;
use crate::link::link_module;
use crate::lower::{lower_graph, prepare_graph};
use crate::{Capabilities, Gpu, Program};

/// Computes a graph's outputs from its inputs on the CPU.
pub type HostFunction = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// Compiles a node that has no GPU kernel, given as a graph of its own.
pub type HostCompiler<'a> = &'a dyn Fn(Graph) -> Result<HostFunction>;

/// Compiles the programs of one model, which share their weights on the device.
pub struct Compiler {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) capabilities: Capabilities,
    pub(crate) allows_fp16: bool,
    pub(crate) uses_int8_attention: bool,
    /// Overrides the selection of GEMM tiles, so that the self-test reaches every variant.
    pub(crate) forced_gemm_tile: Option<GemmTile>,
    pub(crate) weights: WeightCache,
    /// By transform and length.
    pub(crate) dft_matrices: Mutex<FxHashMap<(Transform, usize), Tensor>>,
}

impl Compiler {
    /// A compiler that uses all capabilities of `gpu`, and the dtypes that each graph specifies.
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self {
            capabilities: gpu.capabilities(),
            gpu,
            allows_fp16: false,
            uses_int8_attention: false,
            forced_gemm_tile: None,
            weights: WeightCache::default(),
            dft_matrices: Mutex::default(),
        }
    }

    /// Sets whether GEMMs and attention may round their operands to `f16`.
    pub fn with_fp16(self, allows_fp16: bool) -> Self {
        Self { allows_fp16, ..self }
    }

    /// Sets whether [`run_attention`](Self::run_attention) quantizes its operands to int8.
    pub fn with_int8_attention(self, uses_int8_attention: bool) -> Self {
        Self { uses_int8_attention, ..self }
    }

    /// Restricts programs to `capabilities`, which must be within the adapter's and at least
    /// WebGPU's default limits.
    pub fn with_capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    /// The device that programs run on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The device memory of the uploaded weights, in bytes.
    pub fn weight_bytes(&self) -> usize {
        self.weights.total_bytes()
    }

    /// Compiles `graph`, which has no symbolic dims.
    ///
    /// Each of `states` is the index of an input and of an output of the same type. Such a state
    /// stays on the device, and each run copies the output to the input. `host_compiler` compiles
    /// the nodes that have no GPU kernel.
    pub fn compile(
        &self,
        graph: &Graph,
        states: &[(usize, usize)],
        host_compiler: HostCompiler<'_>,
    ) -> Result<Program> {
        self.weights.evict_unused();
        link_module(self, lower_graph(self, &prepare_graph(graph)?, states, host_compiler)?)
    }
}
