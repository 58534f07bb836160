//! Imports ONNX models as graphs.
//!
//! An [`OnnxModel`] is parsed once, and then imported for each set of input types. The module
//! `load` parses the file, `import` visits its nodes, and `ops` converts each operator to graph
//! primitives.

#![forbid(unsafe_code)]

pub mod compress;
mod import;
mod load;
mod nested;
mod ops;
#[doc(hidden)]
pub mod proto;

use std::path::Path;

use pulsenn_graph::{DType, Dim, Error, Graph, Result, Tensor, Type};

pub use import::random_input::RandomInput;
pub use import::stage::{
    DynamicShapeOp, DynamicShapeOutput, QueryResolver, QueryResult, ShapeQuery, Stage, StageEnd,
};
pub use load::external_files;
pub use nested::{Form, Nested};
pub use ops::format_operator_table;

/// A parsed ONNX file, which can be imported any number of times. All imports share its weights.
pub struct OnnxModel(load::Model);

/// The static information about one model input.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The type only. Its dims may be symbolic.
    Type(Type),
    /// A constant value, on which the graph is specialized.
    Constant(Tensor),
}

/// A model input or output as the file declares it.
#[derive(Clone, Debug)]
pub struct DeclaredPort {
    /// The name in the ONNX graph.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// `None` where the rank is not declared.
    pub shape: Option<Vec<Dim>>,
    /// Whether it is a sequence or an optional, and its sub-byte width.
    pub form: Form,
}

impl OnnxModel {
    /// Reads the file at `path`, and any external data in its directory. A large file stays open,
    /// and its weights are read on demand.
    pub fn open(path: &Path) -> Result<OnnxModel> {
        load::open(path).map(OnnxModel)
    }

    /// Parses a serialized model without external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<OnnxModel> {
        load::from_bytes(bytes).map(OnnxModel)
    }

    /// The inputs, without initializers. Every unnamed dim has a symbol of its own, such as `x[1]`.
    pub fn inputs(&self) -> &[DeclaredPort] {
        &self.0.inputs
    }

    /// The initializers that are also listed as inputs, which makes them default values.
    pub fn optional_inputs(&self) -> impl Iterator<Item = &DeclaredPort> {
        self.0.optional_inputs.iter().map(|(_, port)| port)
    }

    /// The model with the [`optional_inputs`](Self::optional_inputs) at the ascending `indices`
    /// appended to its inputs. It shares the nodes and the other weights.
    pub fn with_inputs(&self, indices: &[usize]) -> OnnxModel {
        let mut model = self.0.clone();
        for (removed_count, index) in indices.iter().enumerate() {
            let (slot, port) = model.optional_inputs.remove(index - removed_count);
            model.graph.weights.retain(|weight| weight.0 != slot);
            model.graph.inputs.push(slot);
            model.inputs.push(port);
        }
        OnnxModel(model)
    }

    /// The outputs. Their types are only hints.
    pub fn outputs(&self) -> &[DeclaredPort] {
        &self.0.outputs
    }

    /// The model's `metadata_props`, as keys and values.
    pub fn metadata(&self) -> &[(String, String)] {
        &self.0.metadata
    }

    /// A checksum of the graph and the weights as [`open`](Self::open) read them.
    pub fn checksum(&self) -> Option<u64> {
        self.0.checksum
    }

    /// Each operator type in the model with its node count, subgraphs included.
    pub fn operators(&self) -> Vec<(String, usize)> {
        self.0.operators.clone()
    }

    /// Imports the model as a single graph, which has a port for each of `inputs`, including the
    /// constant ones.
    ///
    /// With symbolic dims, the graph is equivalent to the model for all sizes that satisfy its
    /// guards. For other sizes, import again with those sizes.
    ///
    /// # Errors
    /// [`NeedsSizes`](pulsenn_graph::ErrorKind::NeedsSizes) requests static sizes, and
    /// [`NeedsInput`](pulsenn_graph::ErrorKind::NeedsInput) requests an input as a constant.
    pub fn import(&self, inputs: &[Input]) -> Result<Graph> {
        let inputs: Vec<_> = inputs.iter().map(Nested::Tensor).collect();
        let (graph, outputs) = self.import_nested(&inputs)?;
        self.ensure_tensor_outputs(&outputs).map(|()| graph)
    }

    /// Imports the model as [`Stage`]s, with a graph break wherever [`import`](Self::import) would
    /// fail with `NeedsInput`. Equal `inputs` and query results always give equal stages.
    pub fn import_stages(
        &self,
        inputs: &[Nested<&Input>],
        resolver: &mut QueryResolver<'_>,
    ) -> Result<()> {
        import::import_stages(&self.0, inputs, resolver)
    }

    /// Whether the model has a random operator. Only a staged import generates new numbers for each
    /// run.
    pub fn has_random_ops(&self) -> bool {
        self.0.operators.iter().any(|(name, _)| ops::is_random_operator(name))
    }

    /// Fails if an element of `outputs` is a sequence or an absent optional.
    pub fn ensure_tensor_outputs(&self, outputs: &[Nested<()>]) -> Result<()> {
        match self.outputs().iter().zip(outputs).find(|(_, output)| **output != Nested::Tensor(()))
        {
            Some((port, _)) => Err(Error::unsupported(format!(
                "output {:?} is a sequence or an absent optional, and this call returns only tensors",
                port.name
            ))),
            None => Ok(()),
        }
    }

    /// Like [`import`](Self::import), for ports of any [`Form`]. Also returns the nesting of each
    /// output. The graph has a port for each tensor, and `NeedsInput` holds an index into those
    /// ports.
    pub fn import_nested(&self, inputs: &[Nested<&Input>]) -> Result<(Graph, Vec<Nested<()>>)> {
        let imported = import::import_graph(&self.0, inputs);
        self.0.files.iter().try_for_each(|file| file.check()).and(imported)
    }
}
