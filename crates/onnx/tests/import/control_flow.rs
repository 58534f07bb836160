//! The graph structure that control-flow operators are converted to. `operators.txt` tests their
//! outputs.

use pulsenn_graph::op::Scan;
use pulsenn_graph::{Dim, ErrorKind, Graph, Op, Tensor, reference};
use pulsenn_onnx::proto;
use pulsenn_testing::onnx::{Case, list_operators};

fn find_only_scan(graph: &Graph) -> &Scan {
    let scans = graph.nodes().iter().filter_map(|node| match &node.op {
        Op::Scan(scan) => Some(scan),
        _ => None,
    });
    <[_; 1]>::try_from(scans.collect::<Vec<_>>()).unwrap()[0]
}

#[test]
fn a_loop_over_frames_scans_them_and_stacks_its_sequence() {
    let case = Case::new(
        "(x: f32[2, T=3]) -> y {
            s = Shape(x) n = Gather(s, 1) empty = SequenceEmpty()
            last, all = Loop(n, true, [0.0, 0.0], empty, body=(t, go, sum, list) -> go, next, longer {
                frame = Gather(x, t, axis=1) next = Add(sum, frame) longer = SequenceInsert(list, next)
            })
            y = ConcatFromSequence(all, axis=1, new_axis=1)
        }",
    );
    let graph = case.symbolic().unwrap();
    let scan = find_only_scan(&graph);
    assert_eq!((&scan.steps, scan.state_count, scan.scan_input_count), (&Dim::symbol("T"), 1, 1));
    assert_eq!((scan.body.inputs().len(), list_operators(&scan.body).as_str()), (2, "Add Reshape"));
    assert!(!list_operators(&graph).contains("Range"), "{graph}");
    assert_eq!(case.run_bound().unwrap()[0].to_f64s(), [0.0, 1.0, 3.0, 3.0, 7.0, 12.0]);
}

#[test]
fn a_loop_that_slices_at_its_counter_scans_overlapping_frames() {
    let case = Case::new(
        "(x: f32[T=8]) -> y {
            size = Size(x) last_index = Sub(size, 1) n = Div(last_index, 2)
            y = Loop(n, true, body=(t, go) -> go, sum {
                start = Mul(t, [2]) end = Add(start, [3]) frame = Slice(x, start, end)
                sum = ReduceSum(frame, keepdims=0)
            })
        }",
    );
    let graph = case.symbolic().unwrap();
    assert_eq!(list_operators(&find_only_scan(&graph).body), "Reduce Reshape");
    assert_eq!(case.run_bound().unwrap()[0].to_f64s(), [3.0, 9.0, 15.0]);
}

#[test]
fn a_branch_on_data_stays_in_the_graph() {
    let case = Case::new(
        "(x: f32[1]) -> y {
            low = Less(x, 0.5) twice = Add(x, x)
            y = If(low, then_branch=() -> a { a = Neg(x) }, else_branch=() -> twice {})
        }",
    );
    let graph = case.symbolic().unwrap();
    for (x, y) in [(-2f32, 2f32), (3.0, 6.0)] {
        assert_eq!(
            reference::run(&graph, &[Tensor::vector(&[x])]).unwrap(),
            [Tensor::vector(&[y])]
        );
    }
}

#[test]
fn a_branch_on_a_configuration_value_or_between_shapes_needs_its_input() {
    let rows = [("Equal(rate, 8000)", "Abs(x)", 1), ("Less(x, 0.5)", "Tile(x, [2])", 0)];
    for (condition, else_node, input_index) in rows {
        let case = Case::new(&format!(
            "(x: f32[1], rate: i64[]) -> y {{
                c = {condition}
                y = If(c, then_branch=() -> a {{ a = Neg(x) }}, else_branch=() -> b {{ b = {else_node} }})
            }}"
        ));
        assert_eq!(case.symbolic().unwrap_err().kind, ErrorKind::NeedsInput(input_index));
    }
}

/// Builds the model `main`, with the graph `body` as the model-local function `local.F`.
pub fn build_case_with_function(main: &str, body: &str) -> Case {
    let (mut case, body) = (Case::new(main), std::mem::take(Case::new(body).graph()));
    let list_names =
        |ports: Vec<proto::ValueInfo>| ports.into_iter().map(|port| port.name).collect();
    case.model.functions.push(proto::Function {
        name: "F".into(),
        domain: "local".into(),
        input: list_names(body.input),
        output: list_names(body.output),
        node: body.node,
        ..Default::default()
    });
    case
}

#[test]
fn each_call_of_a_function_has_its_own_attributes() {
    let case = build_case_with_function(
        "(x: f32[2] = [-8, 1]) -> y { h = local.F(x, slope=0.5) y = local.F(h, slope=0.25) }",
        "(x) -> y { y = LeakyRelu(x, alpha=@slope) }",
    );
    assert_eq!(case.run().unwrap()[0].to_f64s(), [-1.0, 1.0]);
}

#[test]
fn unrolling_a_loop_does_not_change_its_random_numbers() {
    // A state that changes its shape forces the loop to be unrolled.
    let [scanned, unrolled] = ["Identity(state)", "Concat(state, x, axis=0)"].map(|next_state| {
        let case = Case::new(&format!(
            "(x: f32[1]) -> y {{
                last, y = Loop(3, true, x, body=(i, go, state) -> go, next, noise {{
                    next = {next_state}
                    noise = Loop(2, true, body=(j, again) -> again, sample {{
                        sample = RandomUniform(shape=[4], seed=1.0)
                    }})
                }})
            }}"
        ));
        case.run().unwrap()[0].to_f64s()
    });
    assert_eq!(scanned, unrolled);
    let distinct: std::collections::BTreeSet<_> = scanned.iter().map(|x| x.to_bits()).collect();
    assert_eq!(distinct.len(), 3 * 2 * 4);
}
