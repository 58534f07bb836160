//! Random mutations of a model, for the tests and the fuzzer.

use pulsenn_onnx::proto;

/// Changes one attribute, constant, operand or opset.
pub fn mutate_model(model: &mut proto::Model, rng: &mut fastrand::Rng) {
    let int = rng
        .choice([i64::MIN, -(1 << 40), -3, -2, -1, 0, 0, 1, 2, 3, 5, 1 << 40, i64::MAX])
        .unwrap();
    let float = rng.choice([f32::NAN, f32::INFINITY, -1.0, 0.0, 1e-30, 0.3, 1e30]).unwrap();
    let Some(graph) = model.graph.as_mut() else { return };
    let names: Vec<_> =
        graph.node.iter().flat_map(|node| node.input.clone()).chain([String::new()]).collect();
    let Some(node) = rng.choice(&mut graph.node) else { return };
    match (rng.u8(..8), rng.choice(&mut node.attribute), rng.choice(&mut graph.initializer)) {
        (0 | 1, Some(attribute), _) => {
            (attribute.int, attribute.float) = (int, float);
            rng.choice(&mut attribute.ints).into_iter().for_each(|element| *element = int);
        }
        (2, Some(attribute), _) => attribute.ints.truncate(rng.usize(..2)),
        (3 | 4, _, Some(tensor)) => {
            rng.choice(&mut tensor.int64_data).into_iter().for_each(|element| *element = int);
            rng.choice(&mut tensor.float_data).into_iter().for_each(|element| *element = float);
        }
        (5, ..) => {
            model.opset_import.iter_mut().take(1).for_each(|opset| opset.version = rng.i64(1..30))
        }
        _ => rng
            .choice(&mut node.input)
            .into_iter()
            .for_each(|element| element.clone_from(rng.choice(&names).unwrap())),
    }
}
