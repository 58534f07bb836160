//! Writes a compressed weight as initializers, and the nodes that decode them to `f32`.
//!
//! `Cast`, `Gather`, `Reshape`, `Add` and `Mul` mean the same in every operator set from 7 on, so
//! no other node of the file has to change.

use half::f16;
use rustc_hash::{FxHashMap, FxHashSet};

use super::quantize::QuantizedWeight;
use crate::proto::attribute_type::{INT, INTS};
use crate::proto::data_type::{FLOAT, FLOAT16, INT8, INT32, INT64, UINT8};
use crate::proto::wire::{Field, Message};
use crate::proto::{Attribute, Entry, Graph, MessageKind, Node, Opset, Tensor, ValueInfo};

/// From this operator set on, the bounds of a `Slice` are inputs.
const SLICE_INPUTS_OPSET: i64 = 10;

/// Generates the decoding subgraphs of one model.
pub(super) struct DecoderWriter {
    opset: i64,
    /// The names that generated values must avoid.
    used_names: FxHashSet<String>,
    /// The names of the tables that unpack a byte, by the width and the shift of the bit plane.
    plane_tables: FxHashMap<(u8, u8), String>,
    /// Those tables, which the caller adds to the main graph.
    pub shared_initializers: Vec<(u32, Field)>,
    /// The nodes and initializers of the current weight.
    fields: Vec<(u32, Field)>,
}

fn make_initializer(name: &str, data_type: i32, shape: &[usize], bytes: Vec<u8>) -> (u32, Field) {
    let dim = |tensor: Message, &size: &usize| tensor.with_field(Tensor::DIMS, size as i64);
    let tensor = shape.iter().fold(Message::new(MessageKind::Tensor), dim);
    let tensor =
        tensor.with_field(Tensor::DATA_TYPE, i64::from(data_type)).with_field(Tensor::NAME, name);
    (Graph::INITIALIZER, tensor.with_field(Tensor::RAW_DATA, bytes).into())
}

fn make_attribute(name: &str, kind: i32, value: i64) -> Message {
    let field = if kind == INT { Attribute::INT } else { Attribute::INTS };
    let attribute = Message::new(MessageKind::Attribute).with_field(Attribute::NAME, name);
    attribute.with_field(field, value).with_field(Attribute::KIND, i64::from(kind))
}

impl DecoderWriter {
    pub fn new(model: &Message, opset: i64) -> Self {
        let mut used_names = FxHashSet::default();
        model.visit(MessageKind::Node, &mut |x| {
            used_names.extend(x.get_strings(Node::OUTPUT).map(String::from))
        });
        for (kind, tag) in [
            (MessageKind::Tensor, Tensor::NAME),
            (MessageKind::ValueInfo, ValueInfo::NAME),
            (MessageKind::Opset, Opset::DOMAIN),
            (MessageKind::Entry, Entry::KEY),
        ] {
            model.visit(kind, &mut |x| _ = used_names.insert(x.get_string(tag).into()));
        }
        Self {
            opset,
            used_names,
            plane_tables: Default::default(),
            shared_initializers: Vec::new(),
            fields: Vec::new(),
        }
    }

    /// The graph fields that define `name` as `values` stored in fp16.
    pub fn write_fp16(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Vec<(u32, Field)> {
        self.add_fp16_as_f32(shape, values);
        self.finish(name)
    }

    /// The graph fields that define `name` as a weight of `shape`. `bits` is the width of a palette
    /// index, or `None` for int8.
    pub fn write_quantized(
        &mut self,
        name: &str,
        shape: &[usize],
        quantized: &QuantizedWeight,
        bits: Option<u8>,
    ) -> Vec<(u32, Field)> {
        let QuantizedWeight { layout, scales, levels, indices } = quantized;
        let values = match bits {
            Some(bits) => self.add_palette_lookup(levels, indices, bits, &layout.shape),
            None => {
                let signed = indices.iter().map(|index| index.wrapping_sub(128)).collect();
                let signed = self.add_initializer(INT8, &layout.shape, signed);
                self.add_cast(&signed, FLOAT)
            }
        };
        let scales = match scales.iter().all(|&scale| f16::from_f32(scale).to_f32() == scale) {
            true => self.add_fp16_as_f32(&layout.scale_shape, scales),
            false => self.add_f32_tensor(&layout.scale_shape, scales),
        };
        let product = self.add_node("Mul", &[&values, &scales], Vec::new());
        if layout.shape != shape {
            self.add_reshape(&product, shape);
        }
        self.finish(name)
    }

    /// Renames the last node's output to `name`, and returns the current weight's fields.
    fn finish(&mut self, name: &str) -> Vec<(u32, Field)> {
        if let Some((_, Field::Message(node))) = self.fields.last_mut() {
            node.remove(&[Node::OUTPUT]);
            node.fields.push((Node::OUTPUT, name.into()));
        }
        std::mem::take(&mut self.fields)
    }

    /// Stores `indices` in bit planes of width 8, 4, 2 and 1, each packed into bytes, and gathers
    /// `levels`.
    fn add_palette_lookup(
        &mut self,
        levels: &[f32],
        indices: &[u8],
        bits: u8,
        shape: &[usize],
    ) -> String {
        let mut levels = levels.to_vec();
        levels.resize(1 << bits, 0.0);
        let levels = self.add_f32_tensor(&[levels.len()], &levels);
        if bits == 8 {
            let bytes = self.add_initializer(UINT8, shape, indices.to_vec());
            let indices = self.add_cast(&bytes, INT64);
            return self.add_gather(&levels, &indices);
        }
        if bits == 4 && indices.len().is_multiple_of(2) {
            let (table, bytes) = self.add_bit_plane(indices, 4, 0);
            let pairs = self.add_gather(&levels, &table);
            let values = self.add_gather(&pairs, &bytes);
            return self.add_reshape(&values, shape);
        }
        let mut padded = indices.to_vec();
        padded.resize(indices.len().next_multiple_of(8), 0);
        let (mut unpacked, mut shift) = (String::new(), 0);
        for width in [4, 2, 1].into_iter().filter(|width| bits & width != 0) {
            let (table, bytes) = self.add_bit_plane(&padded, width, shift);
            let plane = self.add_gather(&table, &bytes);
            let plane = self.add_reshape(&plane, &[padded.len()]);
            unpacked =
                if shift == 0 { plane } else { self.add_node("Add", &[&unpacked, &plane], vec![]) };
            shift += width;
        }
        if padded.len() > indices.len() {
            unpacked = self.add_prefix_slice(&unpacked, indices.len());
        }
        let unpacked = self.add_reshape(&unpacked, shape);
        self.add_gather(&levels, &unpacked)
    }

    /// Packs bits `shift..shift + width` of `indices`. Returns the unpacking table and the packed
    /// bytes.
    fn add_bit_plane(&mut self, indices: &[u8], width: u8, shift: u8) -> (String, String) {
        let (bit_offsets, mask) = (|| (0..8).step_by(width.into()), (1u8 << width) - 1);
        if !self.plane_tables.contains_key(&(width, shift)) {
            let parts = |byte: u8| {
                bit_offsets().map(move |bit_offset: u8| (byte >> bit_offset & mask) << shift)
            };
            let (name, table) = (self.generate_name(), (0..=u8::MAX).flat_map(parts).collect());
            self.shared_initializers.push(make_initializer(
                &name,
                UINT8,
                &[256, bit_offsets().len()],
                table,
            ));
            self.plane_tables.insert((width, shift), name);
        }
        let table = self.add_cast(&self.plane_tables[&(width, shift)].clone(), INT32);
        let pack = |indices: &[u8]| -> u8 {
            indices
                .iter()
                .zip(bit_offsets())
                .map(|(index, bit_offset)| (index >> shift & mask) << bit_offset)
                .sum()
        };
        let bytes: Vec<_> = indices.chunks(bit_offsets().len()).map(pack).collect();
        let bytes = self.add_initializer(UINT8, &[bytes.len()], bytes);
        (table, self.add_cast(&bytes, INT64))
    }

    fn generate_name(&mut self) -> String {
        let names = (self.used_names.len()..).map(|number| format!("narrow_{number}"));
        let name =
            names.into_iter().find(|name| !self.used_names.contains(name)).unwrap_or_default();
        self.used_names.insert(name.clone());
        name
    }

    fn add_initializer(&mut self, data_type: i32, shape: &[usize], bytes: Vec<u8>) -> String {
        let name = self.generate_name();
        self.fields.push(make_initializer(&name, data_type, shape, bytes));
        name
    }

    fn add_f32_tensor(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.add_initializer(FLOAT, shape, values.iter().flat_map(|x| x.to_le_bytes()).collect())
    }

    fn add_fp16_as_f32(&mut self, shape: &[usize], values: &[f32]) -> String {
        let bytes = values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect();
        let fp16_tensor = self.add_initializer(FLOAT16, shape, bytes);
        self.add_cast(&fp16_tensor, FLOAT)
    }

    fn add_i64_vector(&mut self, sizes: &[usize]) -> String {
        let bytes = sizes.iter().flat_map(|&size| (size as i64).to_le_bytes()).collect();
        self.add_initializer(INT64, &[sizes.len()], bytes)
    }

    fn add_node(&mut self, operator: &str, inputs: &[&str], attributes: Vec<Message>) -> String {
        let (name, mut node) = (self.generate_name(), Message::new(MessageKind::Node));
        node.fields.extend(inputs.iter().map(|&input| (Node::INPUT, input.into())));
        node = node.with_field(Node::OUTPUT, &*name).with_field(Node::OP_TYPE, operator);
        node.fields.extend(attributes.into_iter().map(|x| (Node::ATTRIBUTE, x.into())));
        self.fields.push((Graph::NODE, node.into()));
        name
    }

    fn add_cast(&mut self, x: &str, to: i32) -> String {
        self.add_node("Cast", &[x], vec![make_attribute("to", INT, to.into())])
    }

    fn add_gather(&mut self, table: &str, indices: &str) -> String {
        self.add_node("Gather", &[table, indices], Vec::new())
    }

    fn add_reshape(&mut self, x: &str, shape: &[usize]) -> String {
        let shape = self.add_i64_vector(shape);
        self.add_node("Reshape", &[x, &shape], Vec::new())
    }

    /// The first `len` elements of the vector `x`.
    fn add_prefix_slice(&mut self, x: &str, len: usize) -> String {
        if self.opset < SLICE_INPUTS_OPSET {
            let bounds =
                vec![make_attribute("starts", INTS, 0), make_attribute("ends", INTS, len as i64)];
            return self.add_node("Slice", &[x], bounds);
        }
        let (start, end) = (self.add_i64_vector(&[0]), self.add_i64_vector(&[len]));
        self.add_node("Slice", &[x, &start, &end], Vec::new())
    }
}
