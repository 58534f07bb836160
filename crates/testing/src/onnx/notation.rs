//! A notation for small models and their inputs.
//!
//! ```text
//! opset 13 (x: f32[T=4, 2], w: f32[2] ~, i: i64[2] = [1, 0]) -> y { y = Concat(x, x, axis=0) }
//! ```
//!
//! An input holds `0, 1, 2, ..`, or small irregular numbers after `~`, or the list after `=`. A
//! named dim is symbolic, with the size that it has in the input. An argument is a name, `_` for
//! none, or a literal, which becomes an initializer. Numbers with a point are `f32` and the others
//! `i64`.

use std::collections::VecDeque;

use prost::Message;
use pulsenn_graph::{Bindings, DType, Dim, ErrorKind, Graph, Result, Tensor, Type, reference};
use pulsenn_onnx::proto::attribute_type;
use pulsenn_onnx::proto::data_type::{BOOL, FLOAT, FLOAT16, INT8, INT32, INT64, UINT8};
use pulsenn_onnx::{Input, OnnxModel, proto};

const DTYPES: [(&str, DType, i32); 7] = [
    ("f32", DType::F32, FLOAT),
    ("u8", DType::U8, UINT8),
    ("i8", DType::I8, INT8),
    ("i32", DType::I32, INT32),
    ("i64", DType::I64, INT64),
    ("bool", DType::Bool, BOOL),
    ("f16", DType::F16, FLOAT16),
];

/// A model and its inputs, parsed from the notation.
pub struct Case {
    pub model: proto::Model,
    pub inputs: Vec<Tensor>,
    /// The declared input types, whose dims may be symbolic.
    pub types: Vec<Type>,
    /// The size of each symbolic dim in `inputs`.
    pub sizes: Bindings,
}

impl Case {
    pub fn new(text: &str) -> Case {
        let mut spaced = text.replace("->", " → ");
        for punctuation in "()[]{}=:~".chars() {
            spaced = spaced.replace(punctuation, &format!(" {punctuation} "));
        }
        // A quoted string is one token, including the arrow of an `Einsum` equation.
        let mut tokens = VecDeque::new();
        for (index, part) in spaced.split('"').enumerate() {
            match index % 2 {
                0 => tokens.extend(part.replace(',', " ").split_whitespace().map(String::from)),
                _ => tokens.push_back(format!("\"{}", part.replace(" → ", "->"))),
            }
        }
        let case = Case {
            model: proto::Model::default(),
            inputs: vec![],
            types: vec![],
            sizes: Bindings::new(),
        };
        let mut parser = Parser { tokens, literal_count: 0, case };
        let version =
            if parser.consume("opset") { parser.next_token().parse().unwrap() } else { 23 };
        let opset = |domain: &str, version| proto::Opset { domain: domain.into(), version };
        parser.case.model.opset_import = vec![opset("", version), opset("com.microsoft", 1)];
        parser.case.model.graph = Some(parser.parse_graph(true));
        parser.case
    }

    pub fn graph(&mut self) -> &mut proto::Graph {
        self.model.graph.as_mut().unwrap()
    }

    pub fn load(&self) -> Result<OnnxModel> {
        OnnxModel::from_bytes(self.model.encode_to_vec())
    }

    /// The graph for these types, with the contents of any input that the importer asks for.
    fn import(&self, types: impl Iterator<Item = Type>) -> Result<Graph> {
        let (source, mut inputs) = (self.load()?, types.map(Input::Type).collect::<Vec<_>>());
        loop {
            match source.import(&inputs).map_err(|error| (error.kind, error)) {
                Err((ErrorKind::NeedsInput(index), _)) => {
                    assert!(
                        matches!(inputs[index], Input::Type(_)),
                        "input {index} is asked for twice"
                    );
                    inputs[index] = Input::Constant(self.inputs[index].clone());
                }
                result => {
                    return result
                        .map_err(|failure| failure.1)
                        .and_then(|graph| graph.verify().map(|()| graph));
                }
            }
        }
    }

    /// The graph for the declared types alone.
    pub fn symbolic(&self) -> Result<Graph> {
        self.load()?.import(&self.types.iter().cloned().map(Input::Type).collect::<Vec<_>>())
    }

    /// Imports the model for the shapes of `inputs`, and runs it in the reference.
    pub fn run(&self) -> Result<Vec<Tensor>> {
        reference::run(&self.import(self.inputs.iter().map(Tensor::ty))?, &self.inputs)
    }

    /// Imports the model with symbolic dims, binds them to `sizes`, and runs it in the reference.
    pub fn run_bound(&self) -> Result<Vec<Tensor>> {
        reference::run(&self.import(self.types.iter().cloned())?.bind(&self.sizes)?, &self.inputs)
    }
}

/// The names of a graph's operators, in order.
pub fn list_operators(graph: &Graph) -> String {
    graph.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
}

struct Parser {
    tokens: VecDeque<String>,
    literal_count: usize,
    case: Case,
}

impl Parser {
    fn next_token(&mut self) -> String {
        self.tokens.pop_front().expect("the model ends early")
    }

    fn consume(&mut self, token: &str) -> bool {
        self.tokens.pop_front_if(|next| next == token).is_some()
    }

    fn take_until(&mut self, end: &str) -> Vec<String> {
        std::iter::from_fn(|| Some(self.next_token()).filter(|token| token != end)).collect()
    }

    fn parse_graph(&mut self, is_main: bool) -> proto::Graph {
        let mut graph = proto::Graph::default();
        assert!(self.consume("("), "expected inputs at {:?}", self.tokens);
        while !self.consume(")") {
            let name = self.next_token();
            let ty = self.consume(":").then(|| self.parse_input_type(is_main));
            graph.input.push(proto::ValueInfo { name, ty });
        }
        assert!(self.consume("→"));
        graph.output = self
            .take_until("{")
            .into_iter()
            .map(|name| proto::ValueInfo { name, ty: None })
            .collect();
        while !self.consume("}") {
            let (output, op) = (self.take_until("="), self.next_token());
            let (domain, op_type) = op.rsplit_once('.').unwrap_or(("", &op));
            let output = output.into_iter().map(parse_optional_name).collect();
            let mut node = proto::Node {
                output,
                domain: domain.into(),
                op_type: op_type.into(),
                ..Default::default()
            };
            assert!(self.consume("("));
            while !self.consume(")") {
                if self.tokens[1] == "=" {
                    node.attribute.push(self.parse_attribute().into());
                } else {
                    node.input.push(self.parse_argument(&mut graph));
                }
            }
            graph.node.push(node);
        }
        graph
    }

    fn parse_input_type(&mut self, is_main: bool) -> proto::Type {
        let name = self.next_token();
        let &(_, dtype, elem_type) = DTYPES.iter().find(|entry| entry.0 == name).unwrap();
        let (mut shape, mut dims, mut dim) = (Vec::new(), Vec::new(), Vec::new());
        assert!(self.consume("["));
        while !self.consume("]") {
            let param =
                if self.tokens[1] == "=" { self.take_until("=").concat() } else { String::new() };
            let size: usize = self.next_token().parse().unwrap();
            dims.push(if param.is_empty() { size.into() } else { Dim::symbol(&param) });
            self.case
                .sizes
                .extend((!param.is_empty()).then(|| (param.as_str().into(), size.into())));
            dim.push(proto::Dimension { value: param.is_empty().then_some(size as i64), param });
            shape.push(size);
        }
        let ramp = (0..shape.iter().product::<usize>()).map(|index| index as f64);
        let seed = self.case.inputs.len() as f64;
        let values: Vec<_> = if self.consume("~") {
            ramp.map(|index| (index * index + index + seed + 1.0).sin()).collect()
        } else if self.consume("=") {
            self.parse_literal().0.iter().map(|number| number.parse().unwrap()).collect()
        } else {
            ramp.collect()
        };
        if is_main {
            self.case.inputs.push(Tensor::from_f64s(dtype, &shape, values));
            self.case.types.push(Type::new(dtype, dims));
        }
        let tensor = proto::TensorType { elem_type, shape: Some(proto::Shape { dim }) };
        proto::Type { tensor: Some(tensor), ..Default::default() }
    }

    /// The elements, and whether they are a list.
    fn parse_literal(&mut self) -> (Vec<String>, bool) {
        if self.consume("[") {
            (self.take_until("]"), true)
        } else {
            (vec![self.next_token()], false)
        }
    }

    fn parse_argument(&mut self, graph: &mut proto::Graph) -> String {
        let (items, is_list) = self.parse_literal();
        let mut tensor = proto::Tensor::default();
        match (parse_all(&items), parse_all(&items)) {
            (Some(ints), _) => (tensor.data_type, tensor.int64_data) = (INT64, ints),
            (_, Some(floats)) => (tensor.data_type, tensor.float_data) = (FLOAT, floats),
            _ if items == ["true"] => (tensor.data_type, tensor.int32_data) = (BOOL, vec![1]),
            _ => return parse_optional_name(items.concat()),
        }
        self.literal_count += 1;
        tensor.name = format!("literal{}", self.literal_count);
        tensor.dims.extend(is_list.then_some(items.len() as i64));
        graph.initializer.push(tensor);
        format!("literal{}", self.literal_count)
    }

    fn parse_attribute(&mut self) -> proto::Attribute {
        let mut attribute =
            proto::Attribute { name: self.take_until("=").concat(), ..Default::default() };
        if self.tokens[0] == "(" {
            (attribute.kind, attribute.graph) =
                (attribute_type::GRAPH, Some(Box::new(self.parse_graph(false))));
            return attribute;
        }
        let (items, is_list) = self.parse_literal();
        let texts = || items.iter().map(|text| text.as_bytes()[1..].to_vec());
        match (parse_all(&items), parse_all(&items), is_list) {
            (Some(ints), _, true) => {
                (attribute.kind, attribute.ints) = (attribute_type::INTS, ints)
            }
            (Some(ints), _, false) => {
                (attribute.kind, attribute.int) = (attribute_type::INT, ints[0])
            }
            (_, Some(floats), true) => {
                (attribute.kind, attribute.floats) = (attribute_type::FLOATS, floats)
            }
            (_, Some(floats), false) => {
                (attribute.kind, attribute.float) = (attribute_type::FLOAT, floats[0])
            }
            (.., true) => {
                (attribute.kind, attribute.strings) = (attribute_type::STRINGS, texts().collect())
            }
            _ if items[0].starts_with('@') => attribute.ref_attr_name = items[0][1..].into(),
            _ => {
                (attribute.kind, attribute.string) =
                    (attribute_type::STRING, texts().flatten().collect())
            }
        }
        attribute
    }
}

fn parse_optional_name(name: String) -> String {
    if name == "_" { String::new() } else { name }
}

fn parse_all<T: std::str::FromStr>(items: &[String]) -> Option<Vec<T>> {
    items.iter().map(|item| item.parse().ok()).collect()
}
