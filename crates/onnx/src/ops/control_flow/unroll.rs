//! The scan outputs of an unrolled `Loop` or `Scan`.

use pulsenn_graph::{Builder, Dim, Error, ErrorKind, Result, Type, Value};

use super::to_tensors;
use crate::import::{Importer, OnnxValue};
use crate::load::Subgraph;
use crate::ops::subgraph::BodyBuilder;

/// Maximum trip count of a loop that is kept as a `Scan` primitive.
pub(super) const MAX_TRIP_COUNT: i64 = 1 << 26;
/// Maximum trip count of a loop that is unrolled, or that keeps iterating with frozen states after
/// its condition has become false.
pub(super) const MAX_UNROLLED_ITERATIONS: i64 = 1 << 14;

/// Whether `error`, from importing a loop as a `Scan` primitive, is final and names the cause. A
/// symbolic `trip_count` cannot be unrolled, which would only request static sizes too.
pub(super) fn prevents_unrolling(error: &Error, trip_count: &Dim) -> bool {
    error.kind == ErrorKind::NeedsSizes && trip_count.known().is_none()
}

/// Collects the slice that each iteration contributes to each scan output.
pub(super) struct ScanOutputs {
    slices: Vec<Vec<Value>>,
    pub iteration_count: usize,
}

impl ScanOutputs {
    pub fn new(output_count: usize) -> Self {
        Self { slices: vec![Vec::new(); output_count], iteration_count: 0 }
    }

    /// Moves the scan outputs from the end of one iteration's `outputs` into `self`.
    pub fn collect_iteration(&mut self, outputs: &mut Vec<OnnxValue>) -> Result<()> {
        self.iteration_count += 1;
        if self.iteration_count > MAX_UNROLLED_ITERATIONS as usize {
            return Err(Error::unsupported(format!(
                "the loop exceeds the limit of {MAX_TRIP_COUNT} iterations, or \
                 {MAX_UNROLLED_ITERATIONS} if it changes shapes or stops on a condition"
            )));
        }
        let new_slices = to_tensors(&outputs.split_off(outputs.len() - self.slices.len()))?;
        self.slices.iter_mut().zip(new_slices).for_each(|(slices, slice)| slices.push(slice));
        Ok(())
    }

    /// Stacks the slices of each output along a new leading axis. Needs at least one iteration.
    pub fn stack_slices(self, builder: &mut Builder) -> Result<Vec<Value>> {
        self.slices.iter().map(|slices| builder.stack(slices, 0)).collect()
    }
}

/// Returns the last `output_count` outputs of a loop over `graph` with zero iterations: empty
/// tensors of shape `[0, ..slice shape]`.
///
/// The slice types come from importing `graph` on `inputs` into `body`, which is then discarded. If
/// that fails, as it does for data-dependent shapes, they are the types that `graph` declares.
pub(super) fn build_empty_scan_outputs(
    importer: &mut Importer,
    graph: &Subgraph,
    mut body: BodyBuilder,
    inputs: Vec<OnnxValue>,
    output_count: usize,
) -> Result<Vec<Value>> {
    if output_count == 0 {
        return Ok(Vec::new());
    }
    let first_index = graph.outputs.len() - output_count;
    body.capture_slots(importer, &graph.captures)?;
    let slices = body.import_subgraph(importer, graph, inputs);
    let slice_types: Vec<Type> = match slices.and_then(|all| to_tensors(&all[first_index..])) {
        Ok(slices) => slices.iter().map(|&slice| body.builder.ty(slice).clone()).collect(),
        Err(error) => {
            let declared = graph.declared_outputs[first_index..].iter().map(|port| {
                // As in ONNX Runtime, an unknown dim is 0 and an unknown rank is a scalar.
                let dims = port.as_ref()?.shape.iter().flatten();
                Some(Type::new(port.as_ref()?.dtype, dims.map(|dim| dim.known().unwrap_or(0))))
            });
            declared.collect::<Option<_>>().ok_or(error)?
        }
    };
    let build_empty = |ty: &Type| {
        importer.builder.full(ty.dtype, &[&[Dim::from(0)], &ty.shape[..]].concat(), 0.0)
    };
    slice_types.iter().map(build_empty).collect()
}
