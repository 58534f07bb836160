//! Runs of models whose ports are sequences or optionals.

use crate::{Error, Model, Nested, Port, Result, Tensor, TensorView, dynamic_shapes};

/// Arranges `tensors` as `nesting`, which has one leaf for each.
pub(crate) fn apply_nesting<'a, T>(nesting: &[Nested<()>], tensors: &'a [T]) -> Vec<Nested<&'a T>> {
    let mut used_count = 0;
    let mut take_next = |_: &()| {
        used_count += 1;
        &tensors[used_count - 1]
    };
    nesting.iter().map(|nested| nested.map(&mut take_next)).collect()
}

fn validate_input(port: &Port, input: &Nested<TensorView<'_>>) -> Result<()> {
    let actual = match input {
        Nested::Tensor(tensor) if !port.form.sequence => {
            return port.validate(tensor.dtype(), tensor.shape());
        }
        Nested::Absent if port.form.optional => return Ok(()),
        // The tensors of a sequence may differ in shape.
        Nested::Sequence(tensors) if port.form.sequence => {
            let Some(mismatch) = tensors.iter().find(|tensor| tensor.dtype() != port.dtype) else {
                return Ok(());
            };
            format!("a sequence with {}", mismatch.dtype())
        }
        Nested::Tensor(_) => "a tensor".into(),
        Nested::Sequence(_) => "a sequence".into(),
        Nested::Absent => "nothing".into(),
    };
    Err(Error::Input(format!("input {:?} must be {port}, got {actual}", port.name)))
}

impl Model {
    /// Like [`run`](Self::run), for a model whose inputs or outputs are sequences or optionals.
    pub fn run_nested(&self, inputs: &[Nested<TensorView<'_>>]) -> Result<Vec<Nested<Tensor>>> {
        let (expected, actual) = (self.inputs().len(), inputs.len());
        if expected != actual {
            return Err(Error::Input(format!("the model takes {expected} inputs, got {actual}")));
        }
        self.inputs()
            .iter()
            .zip(inputs)
            .try_for_each(|(port, input)| validate_input(port, input))?;
        let nesting: Vec<_> = inputs.iter().map(|input| input.map(|_| ())).collect();
        let tensors: Vec<_> = inputs.iter().flat_map(Nested::tensors).copied().collect();
        let result = dynamic_shapes::run_nested(self, &tensors, &nesting)?;
        let to_owned = |output: &Nested<&Tensor>| output.map(|&tensor| tensor.clone());
        Ok(apply_nesting(&result.nesting, &result.tensors).iter().map(to_owned).collect())
    }
}
