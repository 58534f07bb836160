//! Code that the fuzz targets share. Their input is a serialized ONNX model.

mod mutate;

pub use mutate::mutate_onnx_file;
use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{Bindings, ErrorKind, Graph, Op, Tensor, Type, reference};
use pulsenn_onnx::{Input, OnnxModel};

/// A graph with more elements over all its values is not run.
const MAX_ELEMENTS: usize = 1 << 16;

/// A parsed model, with random inputs that match its declared types.
pub struct FuzzCase {
    model: OnnxModel,
    declared_types: Vec<Type>,
    /// The size of each symbolic dim.
    pub sizes: Bindings,
    pub inputs: Vec<Tensor>,
}

impl FuzzCase {
    pub fn new(file: &[u8]) -> Option<Self> {
        let model = OnnxModel::from_bytes(file.to_vec()).ok()?;
        let ports = model.inputs().iter();
        let declared_types = ports.map(|port| Some(Type::new(port.dtype, port.shape.as_ref()?)));
        let declared_types: Vec<_> = declared_types.collect::<Option<_>>()?;
        let mut rng = fastrand::Rng::with_seed(file.len() as u64);
        let symbols = declared_types.iter().flat_map(|ty| &ty.shape).flat_map(|dim| dim.symbols());
        let sizes: Bindings = symbols.map(|name| (name, rng.usize(..20).into())).collect();
        let generate_input = |ty: &Type| {
            let ty = ty.bind(&sizes);
            ty.validate().ok().filter(|()| ty.element_count().size() < Some(MAX_ELEMENTS))?;
            let min = if ty.dtype.is_float() { -1.0 } else { 0.0 };
            let values = std::iter::repeat_with(|| min + 2.0 * rng.f64());
            Some(Tensor::from_f64s(ty.dtype, &ty.static_shape()?, values))
        };
        let inputs = declared_types.iter().map(generate_input).collect::<Option<_>>()?;
        Some(Self { model, declared_types, sizes, inputs })
    }

    /// Imports the model with its declared, symbolic dims.
    pub fn import_symbolic(&self) -> Option<Graph> {
        self.model
            .import(&Vec::from_iter(self.declared_types.iter().cloned().map(Input::Type)))
            .ok()
    }

    /// Imports the model with the shapes of `inputs`, and with the contents of those that shapes
    /// depend on.
    pub fn import_static(&self) -> Option<Graph> {
        let mut import_inputs: Vec<_> = self.inputs.iter().map(|x| Input::Type(x.ty())).collect();
        loop {
            match self.model.import(&import_inputs).map_err(|error| error.kind) {
                Err(ErrorKind::NeedsInput(index))
                    if matches!(import_inputs[index], Input::Type(_)) =>
                {
                    import_inputs[index] = Input::Constant(self.inputs[index].clone());
                }
                result => return result.ok(),
            }
        }
    }

    /// Runs `graph` on the reference evaluator. Returns `None` if it is too large or fails.
    pub fn run_reference(&self, graph: &Graph) -> Option<ExpectedOutputs> {
        if !is_small(graph) {
            return None;
        }
        let (mut scale, mut is_well_conditioned) = (1f64, true);
        let constants = graph.values().filter_map(|value| graph.as_constant(value));
        let mut record_magnitudes = |x: &Tensor| {
            for value in x.to_f64s().into_iter().filter(|_| x.dtype().is_float()) {
                scale = scale.max(value.abs());
                is_well_conditioned &= value == 0.0 || (1e-12..1e6).contains(&value.abs());
            }
        };
        constants.for_each(&mut record_magnitudes);
        let observe = |_, results: &[Tensor]| results.iter().for_each(&mut record_magnitudes);
        let outputs = reference::run_observed(graph, &self.inputs, observe).ok()?;
        let is_well_conditioned = is_well_conditioned && !amplifies_rounding(graph);
        Some(ExpectedOutputs {
            outputs,
            tolerance: is_well_conditioned.then_some(2e-3 * scale * scale),
        })
    }
}

/// Whether `graph` has at most `MAX_ELEMENTS` elements, counting each loop iteration.
pub fn is_small(graph: &Graph) -> bool {
    count_elements(graph).is_some_and(|count| count <= MAX_ELEMENTS)
}

fn count_elements(graph: &Graph) -> Option<usize> {
    let count_value_elements = |value| {
        graph
            .ty(value)
            .static_shape()?
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))
    };
    let mut total = graph
        .values()
        .try_fold(0usize, |total, value| total.checked_add(count_value_elements(value)?))?;
    for node in graph.nodes() {
        let iteration_count = if let Op::Scan(scan) = &node.op { scan.steps.size()? } else { 1 };
        for body in node.op.bodies() {
            total = total.checked_add(iteration_count.checked_mul(count_elements(body)? + 1)?)?;
        }
    }
    Some(total)
}

/// Whether `graph` applies a discontinuous or ill-conditioned operator to a computed float.
fn amplifies_rounding(graph: &Graph) -> bool {
    let mut is_rounded = vec![false; graph.value_count()];
    graph.nodes().iter().any(|node| {
        let reads_rounded = node.inputs.iter().any(|value| is_rounded[value.index()]);
        let is_float = |&value| graph.ty(value).dtype.is_float();
        node.outputs.iter().for_each(|value| is_rounded[value.index()] = is_float(value));
        let is_sensitive = match node.op {
            Op::Unary(function) => {
                use Unary::*;
                matches!(
                    function,
                    Sign | Floor | Ceil | Round | Log | Sqrt | Asin | Acos | Acosh | Atanh
                )
            }
            Op::Binary(function) => matches!(function, Binary::Rem | Binary::Mod | Binary::Pow),
            Op::Normalize { .. } => true,
            _ => node
                .outputs
                .iter()
                .any(|value| graph.ty(*value).dtype.size() < 4 || !is_float(value)),
        };
        (reads_rounded && is_sensitive) || node.op.bodies().any(|body| amplifies_rounding(body))
    })
}

/// The outputs of the reference evaluator. Without a tolerance, only their types are compared.
pub struct ExpectedOutputs {
    pub outputs: Vec<Tensor>,
    tolerance: Option<f64>,
}

impl ExpectedOutputs {
    /// Whether the values are insensitive to rounding, in which case no other evaluation may fail.
    pub fn has_reliable_values(&self) -> bool {
        self.tolerance.is_some()
    }

    pub fn assert_matches(&self, actual: &[Tensor], graph: &Graph) {
        assert_eq!(actual.len(), self.outputs.len(), "{graph}");
        for (actual, expected) in actual.iter().zip(&self.outputs) {
            assert_eq!(actual.ty(), expected.ty(), "{graph}");
            let Some(tolerance) = self.tolerance else { continue };
            let tolerance = if actual.dtype().is_float() { tolerance } else { 0.0 };
            for (index, (actual, expected)) in
                actual.to_f64s().into_iter().zip(expected.to_f64s()).enumerate()
            {
                assert!(
                    (actual - expected).abs() <= tolerance,
                    "element {index} is {actual}, expected {expected}, in\n{graph}"
                );
            }
        }
    }
}
