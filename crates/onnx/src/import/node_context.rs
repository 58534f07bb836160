//! Typed access to the inputs and attributes of the node that is being converted.

use std::fmt::Debug;
use std::rc::Rc;

use pulsenn_graph::{Builder, DType, Dim, Error, ErrorKind, Result, Tensor, Value, ensure};

use super::{GraphContext, OnnxValue};
use crate::load::{self, Attribute, Bits, Node, Subgraph};

/// Maximum size, stride or count in an attribute, chosen so that their sums cannot overflow.
const MAX_SIZE: i64 = 1 << 31;

/// The argument of a converter: an ONNX node with the current values of its inputs.
#[derive(Clone)]
pub(crate) struct NodeContext<'a> {
    pub definition: &'a Node,
    pub inputs: Vec<OnnxValue>,
    pub context: Rc<GraphContext>,
    /// The bit width of the outputs, if they are sub-byte integers.
    pub output_bits: Bits,
}

/// Checks `axis` against `rank`, and counts a negative `axis` from the end.
pub(crate) fn normalize_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is outside a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Returns the value of `dim`, or fails with `NeedsSizes` if it is symbolic.
pub(crate) fn require_known(dim: &Dim) -> Result<i64> {
    let message = || format!("the operator needs a static value, got {dim}");
    dim.known().ok_or_else(|| Error::new(ErrorKind::NeedsSizes, message()))
}

/// Like [`require_known`], but the value must be in `0..=MAX_SIZE`.
pub(crate) fn require_size(dim: &Dim) -> Result<usize> {
    let value = require_known(dim)?;
    ensure!((0..=MAX_SIZE).contains(&value), "expected a size from 0 to {MAX_SIZE}, got {value}");
    Ok(value as usize)
}

/// The error for an unsupported `value` of the attribute `name`.
pub(crate) fn reject_attribute(name: &str, value: impl Debug) -> Error {
    Error::unsupported(format!("the value {value:?} of attribute {name:?} is not implemented"))
}

fn require_positive(name: &str, value: i64) -> Result<usize> {
    ensure!((1..=MAX_SIZE).contains(&value), "{name:?} must be from 1 to {MAX_SIZE}, got {value}");
    Ok(value as usize)
}

fn require_single_element<T>(elements: Vec<T>, input_index: usize) -> Result<T> {
    <[T; 1]>::try_from(elements).map(|[element]| element).map_err(|elements| {
        Error::invalid(format!("input {input_index}: expected 1 element, got {}", elements.len()))
    })
}

/// Inputs and outputs, by their position in the ONNX operator's signature.
impl NodeContext<'_> {
    /// The opset version of the node's domain.
    pub fn opset(&self) -> i64 {
        self.definition.opset
    }

    /// Whether the model names output `index`.
    pub fn has_output(&self, index: usize) -> bool {
        matches!(self.definition.outputs.get(index), Some(Some(_)))
    }

    /// Input `index`, which need not be a tensor.
    pub fn onnx_input(&self, index: usize) -> &OnnxValue {
        self.inputs.get(index).unwrap_or(&OnnxValue::Absent)
    }

    pub fn has_input(&self, index: usize) -> bool {
        !matches!(self.onnx_input(index), OnnxValue::Absent)
    }

    /// The required tensor input `index`.
    pub fn input(&self, index: usize) -> Result<Value> {
        let result = self.onnx_input(index).to_tensor();
        result.map_err(|error| Error::invalid(format!("input {index}: {}", error.message)))
    }

    pub fn optional_input(&self, index: usize) -> Result<Option<Value>> {
        self.has_input(index).then(|| self.input(index)).transpose()
    }

    /// The tensor inputs of a variadic operator, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Input `index` and its shape, which must have rank `N`.
    pub fn input_with_rank<const N: usize>(
        &self,
        builder: &Builder,
        index: usize,
    ) -> Result<(Value, [Dim; N])> {
        let x = self.input(index)?;
        let shape = builder.shape(x).to_vec().try_into().map_err(|_| {
            Error::invalid(format!("input {index}: expected {N} axes, got {}", builder.ty(x)))
        })?;
        Ok((x, shape))
    }

    /// Input `index` and its shape, which must have at least `min_rank` axes.
    pub fn input_with_min_rank(
        &self,
        builder: &Builder,
        index: usize,
        min_rank: usize,
    ) -> Result<(Value, Vec<Dim>)> {
        let x = self.input(index)?;
        let ty = builder.ty(x);
        ensure!(ty.rank() >= min_rank, "input {index}: expected {min_rank} axes or more, got {ty}");
        Ok((x, ty.shape.to_vec()))
    }

    /// The contents of input `index`. If they depend on data, the import specializes on them.
    pub fn constant_input(&self, builder: &Builder, index: usize) -> Result<Tensor> {
        self.context.resolve_tensor(builder, self.input(index)?)
    }

    /// The elements of the integer input `index`, which may be symbolic.
    pub fn dims_input(&self, builder: &Builder, index: usize) -> Result<Vec<Dim>> {
        self.context.resolve_dims(builder, self.input(index)?)
    }

    /// The only element of the integer input `index`, which may be symbolic.
    pub fn dim_input(&self, builder: &Builder, index: usize) -> Result<Dim> {
        require_single_element(self.dims_input(builder, index)?, index)
    }

    /// The only element of [`constant_input`](Self::constant_input), as an integer.
    pub fn int_input(&self, builder: &Builder, index: usize) -> Result<i64> {
        require_single_element(self.constant_input(builder, index)?.to_i64s(), index)
    }

    /// The only element of [`constant_input`](Self::constant_input), as a float.
    pub fn float_input(&self, builder: &Builder, index: usize) -> Result<f64> {
        require_single_element(self.constant_input(builder, index)?.to_f64s(), index)
    }

    /// A list that is the attribute `name` in early opsets, and input `index` in later ones.
    pub fn dims_attr_or_input(
        &self,
        builder: &Builder,
        name: &str,
        index: usize,
    ) -> Result<Option<Vec<Dim>>> {
        match self.ints_attr(name)? {
            Some(ints) => Ok(Some(ints.iter().map(|&int| int.into()).collect())),
            None => self.has_input(index).then(|| self.dims_input(builder, index)).transpose(),
        }
    }

    /// Distinct normalized axes of a tensor of `rank`, from the attribute `axes` or input `index`.
    pub fn axes_attr_or_input(
        &self,
        builder: &Builder,
        index: usize,
        rank: usize,
    ) -> Result<Option<Vec<usize>>> {
        let Some(raw_axes) = self.dims_attr_or_input(builder, "axes", index)? else {
            return Ok(None);
        };
        let mut axes = Vec::new();
        for axis in &raw_axes {
            let axis = normalize_axis(require_known(axis)?, rank)?;
            ensure!(!axes.contains(&axis), "axes {raw_axes:?} contain a duplicate");
            axes.push(axis);
        }
        Ok(Some(axes))
    }
}

/// Defines accessors that return `None` for a missing attribute, and fail for one of another type.
macro_rules! define_attribute_accessors {
    ($($method:ident -> $ty:ty, $description:literal, $pattern:pat => $result:expr;)*) => {$(
        pub fn $method(&self, name: &str) -> Result<Option<$ty>> {
            match self.find_attribute(name) {
                None => Ok(None),
                Some($pattern) => Ok(Some($result)),
                Some(_) => {
                    Err(Error::invalid(format!("the attribute {name:?} must be {}", $description)))
                }
            }
        }
    )*};
}

/// Attributes.
impl<'a> NodeContext<'a> {
    fn find_attribute(&self, name: &str) -> Option<&'a Attribute> {
        let mut attributes = self.definition.attributes.iter();
        attributes.find(|(key, _)| *key == name).map(|(_, attribute)| attribute)
    }

    define_attribute_accessors! {
        int_attr -> i64, "an integer", Attribute::Int(int) => *int;
        float_attr -> f64, "a float", Attribute::Float(float) => f64::from(*float);
        string_attr -> &'a str, "a string", Attribute::String(string) => string;
        tensor_attr -> &'a Tensor, "a tensor", Attribute::Tensor(tensor, _) => tensor;
        graph_attr -> &'a Subgraph, "a graph", Attribute::Graph(graph) => graph;
        ints_attr -> &'a [i64], "a list of integers", Attribute::Ints(ints) => ints;
        floats_attr -> &'a [f32], "a list of floats", Attribute::Floats(floats) => floats;
        strings_attr -> &'a [String], "a list of strings", Attribute::Strings(strings) => strings;
    }

    /// Reads the attribute `name` with the accessor `read`, and fails if it is missing.
    pub fn required_attr<T>(
        &self,
        name: &str,
        read: fn(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, name)?
            .ok_or_else(|| Error::invalid(format!("the attribute {name:?} is missing")))
    }

    pub fn float_attr_or(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.float_attr(name)?.unwrap_or(default.into()))
    }

    /// An integer attribute that must be 0 or 1.
    pub fn bool_attr_or(&self, name: &str, default: bool) -> Result<bool> {
        match self.int_attr(name)? {
            None => Ok(default),
            Some(value @ (0 | 1)) => Ok(value == 1),
            Some(value) => Err(reject_attribute(name, value)),
        }
    }

    /// An integer attribute that must be positive.
    pub fn positive_attr(&self, name: &str) -> Result<Option<usize>> {
        self.int_attr(name)?.map(|value| require_positive(name, value)).transpose()
    }

    /// A list of `len` positive integers, which are all 1 by default.
    pub fn positive_list_attr(&self, name: &str, len: usize) -> Result<Vec<usize>> {
        let Some(values) = self.ints_attr(name)? else { return Ok(vec![1; len]) };
        ensure!(values.len() == len, "expected {len} values of {name:?}, got {values:?}");
        values.iter().map(|&value| require_positive(name, value)).collect()
    }

    /// The attribute `axis` or `default`, normalized for a tensor of `rank`.
    pub fn axis_attr(&self, default: i64, rank: usize) -> Result<usize> {
        normalize_axis(self.int_attr("axis")?.unwrap_or(default), rank)
    }

    /// An attribute that holds a `TensorProto.DataType`. Sub-byte types are rejected.
    pub fn dtype_attr(&self, name: &str) -> Result<Option<DType>> {
        self.int_attr(name)?.map(load::parse_dtype).transpose()
    }

    /// Like [`dtype_attr`](Self::dtype_attr), but maps a sub-byte type to its storage type.
    pub fn storage_dtype_attr(&self, name: &str) -> Result<Option<DType>> {
        self.int_attr(name)?.map(|code| Ok(load::parse_element_type(code)?.0)).transpose()
    }

    /// Looks up the string attribute `name` in `options`. The first option is the default.
    pub fn enum_attr<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let string = self.string_attr(name)?.unwrap_or(options[0].0);
        let option = options.iter().find(|(key, _)| *key == string);
        option.map(|&(_, value)| value).ok_or_else(|| reject_attribute(name, string))
    }
}
