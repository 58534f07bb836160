//! The operator table, and a converter for each ONNX operator that composes it from primitives.

mod activation;
mod arithmetic;
mod attention;
mod bit_packing;
mod control_flow;
mod convolution;
mod dynamic_shape;
mod einsum;
mod elementwise;
mod generator;
mod indexing;
mod layout;
mod linear_attention;
mod loss;
mod matmul;
mod microsoft;
mod normalization;
mod phase;
mod pooling;
mod quantization;
mod random;
mod reduction;
mod resize;
mod rnn;
mod roi;
mod rotary;
mod sampling;
mod sequence;
mod signal;
mod slicing;
mod sliding_window;
mod subgraph;
mod unpooling;

use std::collections::BTreeMap;

use once_cell::race::OnceBox;
use pulsenn_graph::{Builder, Result, Value};

use crate::import::{Importer, NodeContext, OnnxValue};
pub(crate) use arithmetic::{apply_scalar_ops, select_or_fill};
pub(crate) use control_flow::FUNCTION_CALL;
pub(crate) use sequence::unpack_sequence;

/// The operator table, grouped under the headings of `docs/operators.md`.
const CATEGORIES: &[(&str, &[Operator])] = &[
    ("Constants, shapes and ranges", generator::OPERATORS),
    ("Elementwise", elementwise::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Bit packing", bit_packing::OPERATORS),
    ("Layout", layout::OPERATORS),
    ("Slicing and padding", slicing::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reductions", reduction::OPERATORS),
    ("Matrix multiplication", matmul::OPERATORS),
    ("Convolution", convolution::OPERATORS),
    ("Pooling", pooling::OPERATORS),
    ("Unpooling", unpooling::OPERATORS),
    ("Normalization", normalization::OPERATORS),
    ("Recurrent layers", rnn::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Linear attention", linear_attention::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sampling::OPERATORS),
    ("Regions of interest", roi::OPERATORS),
    ("Signal processing", signal::OPERATORS),
    ("Quantization", quantization::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Data-dependent shapes", dynamic_shape::OPERATORS),
    ("Control flow", control_flow::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("ONNX Runtime contrib operators", microsoft::OPERATORS),
];

/// The `max_input_count` of an operator that takes any number of inputs.
const VARIADIC: usize = usize::MAX;

/// A row of the operator table.
pub(crate) struct Operator {
    /// The ONNX operator type, prefixed by `domain.` outside the standard domain.
    pub name: &'static str,
    pub max_input_count: usize,
    /// The supported attribute names, separated by spaces. A node with any other is rejected.
    pub attributes: &'static str,
    pub converter: Converter,
}

type BuilderFn<Output> = fn(&mut Builder, &NodeContext<'_>) -> Result<Output>;
type ImporterFn = fn(&mut Importer<'_>, &NodeContext<'_>) -> Result<Vec<OnnxValue>>;

/// A function that adds the primitives of one node to the graph, and returns the node's outputs.
pub(crate) enum Converter {
    SingleOutput(BuilderFn<Value>),
    MultiOutput(BuilderFn<Vec<Value>>),
    /// For operators with subgraphs, or with sequences or optionals as outputs.
    WithImporter(ImporterFn),
}

macro_rules! define_constructors {
    ($($constructor:ident $variant:ident $function:ty;)*) => {$(
        const fn $constructor(
            name: &'static str,
            max_input_count: usize,
            attributes: &'static str,
            convert: $function,
        ) -> Operator {
            Operator { name, max_input_count, attributes, converter: Converter::$variant(convert) }
        }
    )*};
}
define_constructors! {
    single_output SingleOutput BuilderFn<Value>;
    multi_output MultiOutput BuilderFn<Vec<Value>>;
    with_importer WithImporter ImporterFn;
}

/// Looks up the operator `name` in `domain`, which is `""` for the standard domain.
pub(crate) fn find_operator<'a>(domain: &'a str, name: &'a str) -> Option<&'static Operator> {
    // Unlike a `LazyLock`, this never blocks, so a `fork` cannot find it held.
    static BY_NAME: OnceBox<BTreeMap<(&str, &str), &Operator>> = OnceBox::new();
    let by_name: &BTreeMap<(&'a str, &'a str), &'static Operator> = BY_NAME.get_or_init(|| {
        let operators = CATEGORIES.iter().flat_map(|(_, operators)| *operators);
        let mut by_name = BTreeMap::new();
        by_name.extend(operators.map(|op| (op.name.rsplit_once('.').unwrap_or(("", op.name)), op)));
        Box::new(by_name)
    });
    by_name.get(&(domain, name)).copied()
}

/// Formats every supported operator with its attributes as Markdown tables.
pub fn format_operator_table() -> String {
    let mut page = String::new();
    for (title, operators) in CATEGORIES {
        page += &format!("\n### {title}\n\n| Operator | Attributes |\n|---|---|\n");
        let mut operators = Vec::from_iter(*operators);
        operators.sort_by_key(|operator| operator.name);
        for Operator { name, attributes, .. } in operators {
            let mut attributes = Vec::from_iter(attributes.split_ascii_whitespace());
            attributes.sort_unstable();
            page += &format!("| `{name}` | {} |\n", attributes.join(", "));
        }
    }
    page
}

pub(crate) fn is_random_operator(name: &str) -> bool {
    random::OPERATORS.iter().any(|operator| operator.name == name)
}
