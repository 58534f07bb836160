//! Builds small ONNX models whose inputs and outputs are all `f32`.

use prost::Message;
use pulsenn::{Device, Model};
use pulsenn_onnx::proto::{self, attribute_type, data_type};

const IR_VERSION: i64 = 9;
const OPSET_VERSION: i64 = 19;

/// The main graph of a model under construction.
#[derive(Default)]
pub struct ModelBuilder(proto::Graph);

fn make_port(name: &str, shape: &str) -> proto::ValueInfo {
    let parse_dim = |text: &str| match text.parse() {
        Ok(size) => proto::Dimension { value: Some(size), param: String::new() },
        Err(_) => proto::Dimension { value: None, param: text.into() },
    };
    let shape = proto::Shape { dim: shape.split_whitespace().map(parse_dim).collect() };
    let tensor = proto::TensorType { elem_type: data_type::FLOAT, shape: Some(shape) };
    let ty = proto::Type { tensor: Some(tensor), ..Default::default() };
    proto::ValueInfo { name: name.into(), ty: Some(ty) }
}

fn parse_attribute(name: &str, text: &str) -> proto::Attribute {
    let mut attribute = proto::Attribute { name: name.into(), ..Default::default() };
    match text.parse() {
        Ok(int) => (attribute.kind, attribute.int) = (attribute_type::INT, int),
        _ if text.contains(',') => {
            attribute.kind = attribute_type::INTS;
            attribute.ints = text.split_terminator(',').map(|int| int.parse().unwrap()).collect();
        }
        _ => (attribute.kind, attribute.string) = (attribute_type::STRING, text.into()),
    }
    attribute
}

impl ModelBuilder {
    /// Adds an input. `shape` lists sizes and symbols, as in `"1 T 3"`.
    pub fn input(mut self, name: &str, shape: &str) -> Self {
        self.0.input.push(make_port(name, shape));
        self
    }

    /// Adds an output, with `shape` as in [`input`](Self::input).
    pub fn output(mut self, name: &str, shape: &str) -> Self {
        self.0.output.push(make_port(name, shape));
        self
    }

    fn initializer(mut self, name: &str, data_type: i32, shape: &[i64], bytes: Vec<u8>) -> Self {
        let (name, dims, raw_data) = (name.into(), shape.into(), bytes.into());
        self.0.initializer.push(proto::Tensor {
            name,
            data_type,
            dims,
            raw_data,
            ..Default::default()
        });
        self
    }

    /// Adds an `f32` initializer whose elements are 1, 2, 3 and so on.
    pub fn arange_initializer(self, name: &str, shape: &[i64]) -> Self {
        let bytes = (1..=shape.iter().product()).flat_map(|n: i64| (n as f32).to_le_bytes());
        self.initializer(name, data_type::FLOAT, shape, bytes.collect())
    }

    /// Adds an `i64` initializer of rank 1.
    pub fn int64_initializer(self, name: &str, values: &[i64]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes());
        self.initializer(name, data_type::INT64, &[values.len() as i64], bytes.collect())
    }

    /// Adds a node such as `"y = Conv x w pads=1,1 group=1"`. A list of one integer ends in a
    /// comma.
    pub fn node(mut self, line: &str) -> Self {
        let tokens: Vec<_> = line.split_whitespace().collect();
        let (output, op_type) = (vec![tokens[0].into()], tokens[2].into());
        let mut node = proto::Node { output, op_type, ..Default::default() };
        for &token in &tokens[3..] {
            match token.split_once('=') {
                Some((name, text)) => node.attribute.push(parse_attribute(name, text).into()),
                None => node.input.push(token.into()),
            }
        }
        self.0.node.push(node);
        self
    }

    /// The serialized `ModelProto`.
    pub fn to_bytes(&self) -> Vec<u8> {
        let opset = proto::Opset { domain: String::new(), version: OPSET_VERSION };
        let mut bytes = Vec::new();
        prost::encoding::int64::encode(proto::Model::IR_VERSION, &IR_VERSION, &mut bytes);
        prost::encoding::message::encode(proto::Model::GRAPH, &self.0, &mut bytes);
        bytes.extend(
            proto::Model { opset_import: vec![opset], ..Default::default() }.encode_to_vec(),
        );
        bytes
    }

    /// Loads the model for the CPU.
    pub fn load(self) -> Model {
        self.load_on(Device::Cpu)
    }

    /// Loads the model for `device`.
    pub fn load_on(&self, device: Device) -> Model {
        Model::options().device(device).load_bytes(self.to_bytes()).unwrap()
    }
}
