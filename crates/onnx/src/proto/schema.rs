//! The subset of `onnx.proto` that this crate reads or writes.

#![allow(missing_docs)]

use prost::bytes::Bytes;

/// Declares each message as a `prost` struct, with its field numbers as associated constants.
///
/// A field is `CONSTANT = number -> Nested, name: Type [prost encoding];`. With `-> Nested`, the
/// lazy scan and the field tree parse the field as that message. Without the part after the comma,
/// the struct omits the field.
macro_rules! schema {
    ($($message:ident {
        $($constant:ident = $tag:tt $(-> $nested:ident)? $(, $field:ident: $ty:ty [$($encoding:tt)+])?;)*
    })*) => {
        $(
            #[derive(prost::Message)]
            pub struct $message {
                $($(#[prost($($encoding)+, tag = $tag)] pub $field: $ty,)?)*
            }

            impl $message {
                $(pub const $constant: u32 = $tag;)*
            }
        )*

        #[derive(Clone, Copy, PartialEq)]
        pub enum MessageKind {
            $($message,)*
        }

        impl MessageKind {
            /// The kind of the message in field number `tag`, if the schema marks it as nested.
            pub(crate) fn find_nested_kind(self, tag: u32) -> Option<Self> {
                match (self, tag) {
                    $($($((Self::$message, $tag) => Some(Self::$nested),)?)*)*
                    _ => None,
                }
            }
        }
    };
}

schema! {
    Model {
        IR_VERSION = 1;
        GRAPH = 7 -> Graph, graph: Option<Graph> [message, optional];
        OPSET_IMPORT = 8 -> Opset, opset_import: Vec<Opset> [message, repeated];
        METADATA_PROPS = 14, metadata_props: Vec<Entry> [message, repeated];
        TRAINING_INFO = 20;
        FUNCTIONS = 25 -> Function, functions: Vec<Function> [message, repeated];
    }
    Opset {
        DOMAIN = 1, domain: String [string];
        VERSION = 2, version: i64 [int64];
    }
    Entry {
        KEY = 1, key: String [string];
        VALUE = 2, value: Vec<u8> [bytes = "vec"];
    }
    Function {
        NAME = 1, name: String [string];
        INPUT = 4, input: Vec<String> [string, repeated];
        OUTPUT = 5, output: Vec<String> [string, repeated];
        NODE = 7 -> Node, node: Vec<Node> [message, repeated];
        OPSET_IMPORT = 9, opset_import: Vec<Opset> [message, repeated];
        DOMAIN = 10, domain: String [string];
        DEFAULTS = 11 -> Attribute, defaults: Vec<Attribute> [message, repeated];
        OVERLOAD = 13, overload: String [string];
    }
    Graph {
        NODE = 1 -> Node, node: Vec<Node> [message, repeated];
        INITIALIZER = 5 -> Tensor, initializer: Vec<Tensor> [message, repeated];
        INPUT = 11 -> ValueInfo, input: Vec<ValueInfo> [message, repeated];
        OUTPUT = 12 -> ValueInfo, output: Vec<ValueInfo> [message, repeated];
        SPARSE_INITIALIZER = 15 -> SparseTensor,
            sparse_initializer: Vec<Bytes> [bytes = "bytes", repeated];
    }
    Node {
        INPUT = 1, input: Vec<String> [string, repeated];
        OUTPUT = 2, output: Vec<String> [string, repeated];
        NAME = 3, name: String [string];
        OP_TYPE = 4, op_type: String [string];
        // Boxed, because most nodes have one attribute and a `Vec` reserves four.
        ATTRIBUTE = 5 -> Attribute, attribute: Vec<Box<Attribute>> [message, repeated];
        DOMAIN = 7, domain: String [string];
        OVERLOAD = 8, overload: String [string];
    }
    Attribute {
        NAME = 1, name: String [string];
        FLOAT = 2, float: f32 [float];
        INT = 3, int: i64 [int64];
        STRING = 4, string: Vec<u8> [bytes = "vec"];
        TENSOR = 5 -> Tensor, tensor: Option<Box<Tensor>> [message, optional, boxed];
        GRAPH = 6 -> Graph, graph: Option<Box<Graph>> [message, optional, boxed];
        FLOATS = 7, floats: Vec<f32> [float, repeated];
        INTS = 8, ints: Vec<i64> [int64, repeated];
        STRINGS = 9, strings: Vec<Vec<u8>> [bytes = "vec", repeated];
        TENSORS = 10 -> Tensor;
        GRAPHS = 11 -> Graph;
        KIND = 20, kind: i32 [int32];
        REF_ATTR_NAME = 21, ref_attr_name: String [string];
        SPARSE_TENSOR = 22 -> SparseTensor;
        SPARSE_TENSORS = 23 -> SparseTensor;
    }
    Tensor {
        DIMS = 1, dims: Vec<i64> [int64, repeated];
        DATA_TYPE = 2, data_type: i32 [int32];
        FLOAT_DATA = 4, float_data: Vec<f32> [float, repeated];
        INT32_DATA = 5, int32_data: Vec<i32> [int32, repeated];
        INT64_DATA = 7, int64_data: Vec<i64> [int64, repeated];
        NAME = 8, name: String [string];
        RAW_DATA = 9, raw_data: Bytes [bytes = "bytes"];
        DOUBLE_DATA = 10, double_data: Vec<f64> [double, repeated];
        UINT64_DATA = 11, uint64_data: Vec<u64> [uint64, repeated];
        EXTERNAL_DATA = 13 -> Entry, external_data: Vec<Entry> [message, repeated];
        DATA_LOCATION = 14, data_location: i32 [int32];
        // Not part of ONNX: the byte range of data that the lazy scan has left in the file, and
        // whether that data is `float_data` and not `raw_data`.
        LAZY_OFFSET = 1000, lazy_offset: u64 [uint64];
        LAZY_LEN = 1001, lazy_len: u64 [uint64];
        LAZY_IS_FLOAT_DATA = 1002, lazy_is_float_data: bool [bool];
    }
    SparseTensor {
        VALUES = 1 -> Tensor;
        INDICES = 2 -> Tensor;
    }
    ValueInfo {
        NAME = 1, name: String [string];
        TYPE = 2, ty: Option<Type> [message, optional];
    }
    Type {
        TENSOR = 1, tensor: Option<TensorType> [message, optional];
        SEQUENCE = 4, sequence: Option<Container> [message, optional];
        OPTIONAL = 9, optional: Option<Container> [message, optional];
    }
    Container {
        ELEMENT = 1, element: Option<Box<Type>> [message, optional, boxed];
    }
    TensorType {
        ELEM_TYPE = 1, elem_type: i32 [int32];
        SHAPE = 2, shape: Option<Shape> [message, optional];
    }
    Shape {
        DIM = 1, dim: Vec<Dimension> [message, repeated];
    }
    Dimension {
        VALUE = 1, value: Option<i64> [int64, optional];
        PARAM = 2, param: String [string];
    }
}

/// `TensorProto.DataLocation.EXTERNAL`.
pub const EXTERNAL_LOCATION: i32 = 1;

/// The members of `TensorProto.DataType`.
pub mod data_type {
    pub const FLOAT: i32 = 1;
    pub const UINT8: i32 = 2;
    pub const INT8: i32 = 3;
    pub const UINT16: i32 = 4;
    pub const INT16: i32 = 5;
    pub const INT32: i32 = 6;
    pub const INT64: i32 = 7;
    pub const STRING: i32 = 8;
    pub const BOOL: i32 = 9;
    pub const FLOAT16: i32 = 10;
    pub const DOUBLE: i32 = 11;
    pub const UINT32: i32 = 12;
    pub const UINT64: i32 = 13;
    pub const COMPLEX64: i32 = 14;
    pub const COMPLEX128: i32 = 15;
    pub const BFLOAT16: i32 = 16;
    pub const FLOAT8E4M3FN: i32 = 17;
    pub const FLOAT8E5M2FNUZ: i32 = 20;
    pub const UINT4: i32 = 21;
    pub const INT4: i32 = 22;
    pub const FLOAT4E2M1: i32 = 23;
    pub const FLOAT8E8M0: i32 = 24;
    pub const UINT2: i32 = 25;
    pub const INT2: i32 = 26;
}

/// The members of `AttributeProto.AttributeType`.
pub mod attribute_type {
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const TENSOR: i32 = 4;
    pub const GRAPH: i32 = 5;
    pub const FLOATS: i32 = 6;
    pub const INTS: i32 = 7;
    pub const STRINGS: i32 = 8;
}
