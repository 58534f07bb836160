//! Runs the test rows of `operators.txt`, and checks the generated table in `docs/operators.md`.

use pulsenn_graph::{Result, Tensor};
use pulsenn_testing::onnx::Case;

/// The expected values were computed in `f32`, and have six significant digits.
const TOLERANCE: f64 = 2e-5;

/// Returns the text of each model, with one line for each of its expected outputs.
pub fn list_test_rows() -> impl Iterator<Item = (String, Vec<&'static str>)> {
    include_str!("operators.txt").split("\n\n").filter(|row| !row.starts_with('#')).map(|row| {
        let (outputs, model): (Vec<_>, Vec<_>) =
            row.lines().partition(|line| line.starts_with("= "));
        (model.join("\n"), outputs)
    })
}

fn matches_expected_line(tensor: &Tensor, line: &str) -> bool {
    let Some(elements) = line.strip_prefix(&format!("= {}", tensor.ty())) else { return false };
    let expected_elements: Vec<f64> =
        elements.split_whitespace().map(|element| element.parse().unwrap()).collect();
    let is_close = |(actual, expected): (&f64, &f64)| {
        actual == expected || (actual - expected).abs() <= TOLERANCE * expected.abs().max(0.1)
    };
    expected_elements.len() == tensor.len()
        && tensor.to_f64s().iter().zip(&expected_elements).all(is_close)
}

/// Compares the outputs of `run` with each row, and reports all failures. `None` skips a row.
fn check_all_rows(run: impl Fn(&Case) -> Option<Result<Vec<Tensor>>>) {
    let mut failures = Vec::new();
    for (model, expected) in list_test_rows() {
        match run(&Case::new(&model)) {
            Some(Ok(actual))
                if actual.len() == expected.len()
                    && actual
                        .iter()
                        .zip(&expected)
                        .all(|(actual, line)| matches_expected_line(actual, line)) => {}
            Some(actual) => {
                failures.push(format!("{model}\nexpected {expected:?}\nactual {actual:?}"))
            }
            None => {}
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn operators_return_the_expected_outputs() {
    check_all_rows(|case| Some(case.run()));
}

#[test]
fn operators_return_the_expected_outputs_with_symbolic_dims() {
    check_all_rows(|case| (!case.sizes.is_empty()).then(|| case.run_bound()));
}

#[test]
fn the_documented_operator_table_is_current() {
    const HEADING: &str = "\n## Table\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    let page = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    let expected_page =
        [page.split_once(HEADING).unwrap().0, HEADING, &pulsenn_onnx::format_operator_table()]
            .concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected_page).unwrap();
    }
    assert!(
        page == expected_page,
        "run `UPDATE_DOCS=1 cargo test -p pulsenn-onnx` to update {path}"
    );
}
