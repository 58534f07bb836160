//! Compiles graphs to programs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pulsenn_graph::sync::ForkGuard;
use pulsenn_graph::{Error, Graph, Result};
use pulsenn_kernels::Isa;

use crate::exec::ThreadPool;
use crate::lower::{Lowering, Ports};
use crate::weight_cache::WeightCache;
use crate::{Precision, Program, denormals, link, prepare, singularities};

/// Compiles the programs of one model, which share their packed weights.
pub struct Compiler {
    pub(crate) isa: Isa,
    pub(crate) precision: Precision,
    pub(crate) weight_cache: WeightCache,
    pub(crate) pool: Option<Arc<ThreadPool>>,
    /// Stays set once any graph has a denormal constant, because a later graph of the same model may
    /// read a value that was computed from it.
    has_denormal_constant: AtomicBool,
}

impl Compiler {
    /// A compiler for the best instruction set that `PULSENN_ISA` allows.
    pub fn new() -> Result<Self> {
        Ok(Self::with_isa(Isa::best().map_err(Error::invalid)?))
    }

    /// A compiler for the instruction set `isa`.
    pub fn with_isa(isa: Isa) -> Self {
        crate::fork::register_fork_handlers();
        Self {
            isa,
            precision: Precision::F32,
            weight_cache: WeightCache::default(),
            pool: None,
            has_denormal_constant: false.into(),
        }
    }

    /// Lets later programs round to `precision`.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, weight_cache: WeightCache::default(), ..self }
    }

    /// Lets the large steps of later programs use `thread_count` threads, the caller's included.
    pub fn with_threads(self, thread_count: usize) -> Result<Self> {
        let pool = (thread_count > 1).then(|| ThreadPool::new(thread_count - 1)).transpose()?;
        Ok(Self { pool: pool.map(Arc::new), ..self })
    }

    /// The name of the instruction set.
    pub fn isa_name(&self) -> &'static str {
        self.isa.name()
    }

    /// Compiles `graph`, which has no symbolic dims.
    ///
    /// Each entry of `states` pairs an input index with the index of an output of the same type. The
    /// pair stays in the arena, in a layout of the program's choice, and each run moves the output to
    /// the input.
    pub fn compile(&self, graph: &Graph, states: &[(usize, usize)]) -> Result<Program> {
        self.compile_with_ports(graph, states, Ports::Bytes)
    }

    /// Compiles `graph`, which has no states, for [`Program::run_with_inputs`]. Each input is copied
    /// into the arena just before its first use, and takes no memory after its last.
    pub fn compile_offline(&self, graph: &Graph) -> Result<Program> {
        self.compile_with_ports(graph, &[], Ports::Borrowed)
    }

    pub(crate) fn compile_with_ports(
        &self,
        graph: &Graph,
        states: &[(usize, usize)],
        ports: Ports,
    ) -> Result<Program> {
        // Packing locks the slab allocator, and reading a weight initializes it lazily.
        let _guard = ForkGuard::acquire();
        let graph = prepare::prepare_graph(graph, self.isa)?;
        let is_singular = singularities::find_singular_operands(&graph);
        if denormals::has_denormal_constant(&graph, &is_singular) {
            self.has_denormal_constant.store(true, Relaxed);
        }
        let lower_graph = |orders| Lowering::of(self, &graph, &is_singular, states, ports, orders);
        let mut lowering = lower_graph(None)?;
        // The best layout of a state is that of what is written to it, which lowering reveals.
        if let Some(orders) = lowering.better_state_orders() {
            drop(lowering);
            lowering = lower_graph(Some(orders))?;
        }
        // The body of a loop or branch runs on the thread that runs the outer program.
        let pool = self.pool.clone().filter(|_| ports != Ports::Slots);
        let program = link::link(self, lowering.finish(), pool);
        let mut program = graph.check_weights().and(program)?;
        let policy = &mut program.denormal_policy;
        policy.has_denormal_constant = self.has_denormal_constant.load(Relaxed);
        if ports != Ports::Slots {
            policy.sensitive_inputs =
                denormals::find_sensitive_inputs(&graph, &is_singular, states);
        }
        Ok(program)
    }
}
