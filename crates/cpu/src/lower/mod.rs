//! Nodes to steps over named buffers.
//!
//! Values stay lazy for as long as they can. Movement only changes a view, an elementwise node joins
//! the step before it or grows an expression, and memory is written when a kernel needs it.

mod attention;
mod constant_rhs;
mod control_flow;
mod copy;
mod dynamic_quantization;
mod elementwise;
mod epilogue;
mod gemm;
mod grid_sample;
mod indirection;
mod layers;
mod low_precision;
mod ports;
mod rnn;
mod scalar;
mod scatter;
mod toom_cook;
mod view_ops;
mod winograd;

use std::rc::Rc;

use pulsenn_graph::{DType, Graph, Node, Op, Origin, Result, Value, Weight};
use pulsenn_plan::{Address, Buffer, View};

use self::elementwise::Expression;
use self::epilogue::FusedEpilogue;
pub(crate) use self::low_precision::Packing;
pub(crate) use self::ports::Ports;
use crate::exec::program::Instruction;
use crate::link::{Linker, MAX_ARENA_LEN, make_arena_limit_error};
use crate::{Compiler, StepInfo, element_storage};

pub(crate) enum Storage {
    /// Zero when an arena is entered, and never shared: the zeros and the states.
    Cleared,
    /// Written by the caller, and never shared.
    Input,
    /// The input with this index, which is copied to scratch just before its first use.
    Borrowed(usize),
    /// Shares memory with buffers of other lifetimes.
    Scratch,
    Constant(Weight),
}

pub(crate) struct Memory {
    pub storage: Storage,
    pub words: usize,
}

impl Storage {
    pub fn is_shared(&self) -> bool {
        matches!(self, Storage::Scratch | Storage::Borrowed(_))
    }
}

impl Memory {
    pub fn weight(&self) -> Option<&Weight> {
        match &self.storage {
            Storage::Constant(weight) => Some(weight),
            _ => None,
        }
    }
}

type Build = Box<dyn FnOnce(&Linker<'_>, Option<FusedEpilogue>) -> Vec<Instruction>>;

pub(crate) struct Step {
    pub info: StepInfo,
    /// Every buffer that it reads or writes.
    pub buffers: Vec<Buffer>,
    /// What later nodes have added to it.
    pub fused_epilogue: Option<FusedEpilogue>,
    /// What a recurrence needs to do the step's work itself.
    pub linear: Option<Box<rnn::Linear>>,
    pub is_rnn: bool,
    pub build: Build,
}

/// A graph as steps that wait for their offsets. A port is an address and a length in bytes.
pub(crate) struct Lowered {
    pub memory: Vec<Memory>,
    pub steps: Vec<Step>,
    pub inputs: Vec<(Address, usize)>,
    pub outputs: Vec<(Address, usize)>,
    pub states: Vec<(DType, View)>,
}

#[derive(Clone)]
enum LoweredValue {
    View(View),
    /// The only way to the output of the step with this index, whose epilogue may therefore change.
    Fusable(View, usize),
    Expression(Rc<Expression>),
}

pub(crate) struct Lowering<'a> {
    compiler: &'a Compiler,
    graph: &'a Graph,
    /// For each value, whether its sign near zero decides a result.
    is_singular: &'a [bool],
    /// Whether that holds for the current node's result, or the result is an output.
    needs_exact_sign: bool,
    memory: Vec<Memory>,
    /// A step that has moved to the end, or into another, leaves a gap.
    steps: Vec<Option<Step>>,
    values: Vec<Option<LoweredValue>>,
    /// The constants, with those that nodes would decode.
    weights: Vec<Option<Weight>>,
    uses: Vec<usize>,
    origin: Origin,
    ports: ports::Placed,
}

/// The axes in row-major order.
fn row_major_order(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

impl<'a> Lowering<'a> {
    /// Lowers a prepared graph. `orders` lays out each state, which is row-major otherwise.
    pub fn of(
        compiler: &'a Compiler,
        graph: &'a Graph,
        is_singular: &'a [bool],
        states: &[(usize, usize)],
        ports: Ports,
        orders: Option<Vec<Vec<usize>>>,
    ) -> Result<Self> {
        let mut this = Lowering {
            compiler,
            graph,
            is_singular,
            needs_exact_sign: false,
            memory: vec![Memory { storage: Storage::Cleared, words: 2 }],
            steps: Vec::new(),
            values: vec![None; graph.value_count()],
            weights: Weight::find_all(graph),
            uses: graph.use_counts(),
            origin: Origin::default(),
            ports: ports::Placed::default(),
        };
        let largest = graph
            .values()
            .filter(|value| this.weights[value.index()].is_none())
            .map(|value| this.shape(value).iter().product::<usize>() * this.width(value))
            .max();
        if let Some(words) = largest.filter(|&words| words > MAX_ARENA_LEN) {
            return Err(make_arena_limit_error(words));
        }
        // A view takes a table entry for each index of each axis, and planning holds a few copies.
        let longest = graph.values().flat_map(|value| this.shape(value)).max().unwrap_or(0);
        pulsenn_graph::ensure_memory(longest.saturating_mul(4 * size_of::<i64>()))?;
        this.place_inputs(states, ports, orders)?;
        let mut unread = this.uses.clone();
        let sources =
            graph.nodes().iter().flat_map(|node| dynamic_quantization::sources(graph, node));
        sources.for_each(|value| unread[value.index()] += 1);
        let reaches_output = crate::singularities::find_output_sources(graph);
        for node in graph.nodes() {
            this.origin = node.origin.clone();
            this.needs_exact_sign = node
                .outputs
                .iter()
                .any(|value| this.is_singular[value.index()] || reaches_output[value.index()]);
            if !this.write_at_indices(node, states) {
                this.node(node).map_err(|error| error.with_origin(&node.origin))?;
            }
            for value in
                node.inputs.iter().copied().chain(dynamic_quantization::sources(graph, node))
            {
                unread[value.index()] -= 1;
                this.values[value.index()].take_if(|_| unread[value.index()] == 0);
            }
        }
        this.place_outputs(states, ports);
        Ok(this)
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let is_empty = |&value: &Value| self.shape(value).contains(&0);
        let has_empty = node.inputs.iter().chain(&node.outputs).any(is_empty);
        let is_f32 = node.inputs.iter().all(|&value| self.dtype(value) == DType::F32);
        let done = match &node.op {
            _ if node.outputs.iter().any(|value| self.weights[value.index()].is_some()) => true,
            Op::Scan(_) | Op::If { .. } => self.region(node).map(|()| true)?,
            _ if self.movement(node)? => true,
            _ if has_empty => false,
            op if op.is_elementwise() => {
                self.try_fuse_epilogue(node) || self.map(node) || self.scalar(node)
            }
            Op::MatMul | Op::Conv { .. } if is_f32 => self.lower_gemm(node),
            _ => (is_f32 && self.layer(node)) || self.scalar(node),
        };
        if !done {
            self.reference(node);
        }
        Ok(())
    }

    fn dtype(&self, value: Value) -> DType {
        self.graph.ty(value).dtype
    }

    fn width(&self, value: Value) -> usize {
        element_storage::get_storage_size(self.dtype(value))
    }

    fn shape(&self, value: Value) -> Vec<usize> {
        self.graph.ty(value).static_shape().unwrap_or_default()
    }

    fn buffer(&mut self, storage: Storage, words: usize) -> Buffer {
        self.memory.push(Memory { storage, words });
        Buffer(self.memory.len() as u32 - 1)
    }

    /// A new scratch buffer that holds the axes in `order`.
    fn allocate(&mut self, shape: &[usize], order: &[usize], width: usize) -> (Address, View) {
        let buffer = self.buffer(Storage::Scratch, shape.iter().product::<usize>() * width);
        (Address { buffer, offset: 0 }, View::dense(buffer, shape, order, width))
    }

    /// Gives a value a new scratch buffer.
    fn define(&mut self, value: Value, order: &[usize]) -> Address {
        let (address, view) = self.allocate(&self.shape(value), order, self.width(value));
        self.set(value, view);
        address
    }

    fn set(&mut self, value: Value, view: View) {
        self.values[value.index()] = Some(LoweredValue::View(view));
    }

    /// Sets a value that is the only way to a step's output.
    fn set_fusable(&mut self, value: Value, view: View, step: usize) {
        let is_private = self.uses[value.index()] == 1 && view.whole().is_some();
        self.values[value.index()] = Some(if is_private {
            LoweredValue::Fusable(view, step)
        } else {
            LoweredValue::View(view)
        });
    }

    /// Makes sure that this many zeros can be read.
    fn need_zeros(&mut self, words: usize) {
        let zeros = &mut self.memory[Buffer::ZEROS.0 as usize];
        zeros.words = zeros.words.max(words);
    }

    fn weight_of(&self, buffer: Buffer) -> Option<&Weight> {
        self.memory[buffer.0 as usize].weight()
    }

    /// A view of a constant whose elements are stored with the axes of `shape` in `order`.
    fn constant(&mut self, weight: impl Into<Weight>, shape: &[usize], order: &[usize]) -> View {
        let weight = weight.into();
        if weight.as_plain_tensor().is_some_and(pulsenn_graph::Tensor::is_zero) {
            return View::zeros(shape);
        }
        let width = element_storage::get_storage_size(weight.dtype);
        let words = weight.element_count() * width;
        View::dense(self.buffer(Storage::Constant(weight), words), shape, order, width)
    }

    /// A value's view. An expression is computed first.
    fn view(&mut self, value: Value) -> View {
        let view = match (self.values[value.index()].clone(), self.weights[value.index()].clone()) {
            (Some(LoweredValue::View(view) | LoweredValue::Fusable(view, _)), _) => return view,
            (Some(LoweredValue::Expression(expression)), _) => self.compute(&expression),
            (None, Some(weight)) => {
                let shape = self.shape(value);
                self.constant(weight, &shape, &row_major_order(shape.len()))
            }
            (None, None) => unreachable!("operands are lowered before their readers"),
        };
        self.set(value, view.clone());
        view
    }

    /// Adds a step, and returns its index.
    fn push(
        &mut self,
        kernel: String,
        flops: usize,
        buffers: impl IntoIterator<Item = Buffer>,
        build: impl FnOnce(&Linker<'_>, Option<FusedEpilogue>) -> Vec<Instruction> + 'static,
    ) -> usize {
        let info =
            StepInfo { kernel, origin: self.origin.clone(), flops: flops as u64, reference: false };
        self.steps.push(Some(Step {
            info,
            buffers: buffers.into_iter().collect(),
            fused_epilogue: None,
            linear: None,
            is_rnn: false,
            build: Box::new(build),
        }));
        self.steps.len() - 1
    }

    fn step(&mut self, index: usize) -> &mut Step {
        self.steps[index].as_mut().expect("only a step's latest index is kept")
    }
}

/// The buffers that some views read.
fn buffers_of<'a>(views: impl IntoIterator<Item = &'a View>) -> Vec<Buffer> {
    views.into_iter().flat_map(|view| &view.pieces).map(|piece| piece.buffer).collect()
}
