//! Low-precision and quantized constants. The nodes that dequantize a constant are interpreted as
//! its encoding, so that kernels can decode it on the fly.

use std::borrow::Cow;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::op::Binary;
use crate::{DType, Def, Graph, Node, Op, Tensor, Value, row_major_strides};

/// A palette is indexed by bytes.
const MAX_PALETTE_ROWS: usize = 256;
/// A byte packs at most this many indices.
const MAX_PALETTE_WIDTH: usize = 8;

/// A constant in row-major order. Element `i` is `(stored(i) - zero_point) * scale`, in `f32`.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The type of the decoded elements.
    pub dtype: DType,
    /// The stored values, or the bytes that index `palette`.
    pub data: Tensor,
    /// An `F32` matrix. Each byte of `data` selects a row, whose length is a power of two.
    pub palette: Option<Tensor>,
    /// `None` means 0.
    pub zero_point: Option<QuantParam>,
    /// `None` means 1.
    pub scale: Option<QuantParam>,
}

/// A scale or zero point, which broadcasts to the elements of a [`Weight`].
#[derive(Clone, Debug)]
pub struct QuantParam {
    /// The parameter's values.
    pub values: Box<Weight>,
    /// `[stride in the weight, size, stride in values]` for each axis along which `values` varies.
    pub axes: Vec<[usize; 3]>,
}

impl QuantParam {
    /// The index in `values` of the parameter for the weight's element at `offset`.
    pub fn index(&self, offset: usize) -> usize {
        self.axes.iter().map(|[stride, size, own_stride]| offset / stride % size * own_stride).sum()
    }

    /// Applies [`index`](Self::index) to each entry of `tables`, where an element's offset is the
    /// sum of one entry per table. Returns `None` unless the indices add up in the same way.
    pub fn map_offset_tables<const N: usize>(
        &self,
        tables: &[Vec<usize>; N],
    ) -> Option<[Vec<usize>; N]> {
        let has_no_carry = |modulus: usize| {
            let max_remainder =
                |table: &Vec<usize>| table.iter().map(|entry| entry % modulus).max();
            tables.iter().filter_map(max_remainder).sum::<usize>() < modulus
        };
        let mut moduli = self.axes.iter().flat_map(|[stride, size, _]| [*stride, stride * size]);
        let map_table = |table: &Vec<usize>| table.iter().map(|&entry| self.index(entry)).collect();
        moduli.all(has_no_carry).then(|| tables.each_ref().map(map_table))
    }
}

impl From<Tensor> for Weight {
    fn from(data: Tensor) -> Self {
        Self { dtype: data.dtype(), data, palette: None, zero_point: None, scale: None }
    }
}

impl Weight {
    /// For each value of `graph`, its encoding if it is a constant or a dequantized constant.
    pub fn find_all(graph: &Graph) -> Vec<Option<Weight>> {
        let mut weights: Vec<Option<Weight>> = Vec::with_capacity(graph.value_count());
        for value in graph.values() {
            weights.push(match graph.def(value) {
                Def::Input(_) => None,
                Def::Constant(tensor) => Some(tensor.clone().into()),
                Def::Node(node_index, _) => {
                    Self::from_node(graph, &graph.nodes()[*node_index], &weights)
                }
            });
        }
        weights
    }

    /// `weights` is indexed by value, and covers the operands of `node`.
    fn from_node(graph: &Graph, node: &Node, weights: &[Option<Weight>]) -> Option<Weight> {
        let get_weight = |value: Value| weights[value.index()].as_ref();
        let (input, ty) = (get_weight(*node.inputs.first()?)?, graph.ty(node.outputs[0]));
        match node.op {
            Op::Reshape(_) => Some(input.clone()),
            Op::Cast(dtype) => {
                let is_lossless = match input.as_plain_tensor()?.dtype() {
                    DType::F16 | DType::BF16 => dtype == DType::F32,
                    DType::I8 | DType::U8 => matches!(dtype, DType::F32 | DType::I32 | DType::I64),
                    _ => false,
                };
                is_lossless.then(|| Weight { dtype, ..input.clone() })
            }
            Op::Gather { axis: 0 } => {
                let row_count = graph.shape(node.inputs[0])[0].size().filter(|&size| size > 0)?;
                Self::from_palette(input.as_plain_tensor()?, row_count, get_weight(node.inputs[1])?)
            }
            Op::Binary(function @ (Binary::Sub | Binary::Mul)) if ty.dtype == DType::F32 => {
                let is_swapped = function == Binary::Mul && graph.ty(node.inputs[0]) != ty;
                let [x, param] = if is_swapped { [1, 0] } else { [0, 1] }.map(|i| node.inputs[i]);
                let (mut weight, values) = (get_weight(x)?.clone(), get_weight(param)?);
                let is_nested = values.scale.is_some() || values.zero_point.is_some();
                if graph.ty(x) != ty || is_nested || weight.scale.is_some() {
                    return None;
                }
                let (shape, param_shape) = (ty.static_shape()?, graph.ty(param).static_shape()?);
                let strides = row_major_strides(&shape).into_iter();
                let axes = (strides.zip(row_major_strides(&param_shape)).zip(param_shape))
                    .filter(|(_, size)| *size > 1)
                    .map(|((stride, own_stride), size)| [stride, size, own_stride]);
                let param = QuantParam { values: Box::new(values.clone()), axes: axes.collect() };
                let field = if function == Binary::Mul {
                    &mut weight.scale
                } else {
                    &mut weight.zero_point
                };
                field.replace(param).is_none().then_some(weight)
            }
            _ => None,
        }
    }

    /// The rows of `palette` at `indices`, if that is a supported encoding and no index is out of
    /// range.
    fn from_palette(palette: &Tensor, row_count: usize, indices: &Weight) -> Option<Weight> {
        let width = palette.len() / row_count;
        let find_max_index = || indices.data.bytes().iter().fold(0, |max, &index| index.max(max));
        let is_supported = matches!(indices.data.dtype(), DType::U8 | DType::Bool)
            && palette.dtype() == DType::F32
            && row_count <= MAX_PALETTE_ROWS
            && width <= MAX_PALETTE_WIDTH
            && width.is_power_of_two()
            && (row_count == MAX_PALETTE_ROWS || usize::from(find_max_index()) < row_count);
        is_supported.then(|| Weight {
            dtype: DType::F32,
            palette: Some(palette.reshaped(&[row_count, width])),
            ..indices.clone()
        })
    }

    /// `data`, if it needs no decoding. Its shape may differ from the value's.
    pub fn as_plain_tensor(&self) -> Option<&Tensor> {
        let is_plain = self.palette.is_none() && self.zero_point.is_none() && self.scale.is_none();
        (is_plain && self.dtype == self.data.dtype()).then_some(&self.data)
    }

    /// The data, the palette and the quantization parameters.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let params = self.zero_point.iter().chain(&self.scale);
        let param_tensors = params.flat_map(|param| param.values.tensors());
        [&self.data].into_iter().chain(&self.palette).chain(param_tensors).collect()
    }

    /// An equal weight for one use, as in [`Tensor::load_transient`].
    pub fn load_transient(&self) -> Weight {
        let mut copy = Weight { data: self.data.load_transient(), ..self.clone() };
        for param in copy.zero_point.iter_mut().chain(&mut copy.scale) {
            *param.values = param.values.load_transient();
        }
        copy
    }

    /// A clone whose tensors are all in memory, so that a running program never reads the file.
    pub fn load_resident(&self) -> Weight {
        self.tensors().into_iter().for_each(|tensor| _ = tensor.bytes());
        self.clone()
    }

    /// The number of decoded elements per element of `data`.
    pub fn palette_width(&self) -> usize {
        self.palette.as_ref().map_or(1, |palette| palette.shape()[1])
    }

    /// The number of decoded elements.
    pub fn element_count(&self) -> usize {
        self.data.len() * self.palette_width()
    }

    /// Decodes the elements from index `start` into `output`, without allocating. `data` must be
    /// `F32`, `F16`, `BF16`, `I8`, `U8` or `Bool`.
    pub fn decode_into(&self, start: usize, output: &mut [f32]) {
        let (range, bytes) = (start..start + output.len(), self.data.bytes());
        let mut fill = |decode: &dyn Fn(usize) -> f32| {
            output.iter_mut().zip(range.clone()).for_each(|(element, i)| *element = decode(i));
        };
        match (self.palette.as_ref().and_then(Tensor::as_slice::<f32>), self.data.dtype()) {
            (Some(palette), _) => {
                let shift = self.palette_width().trailing_zeros();
                fill(&|i| palette[usize::from(bytes[i >> shift]) << shift | i & !(!0 << shift)]);
            }
            (_, DType::F32) => bytemuck::cast_slice_mut(output)
                .copy_from_slice(&bytes[size_of::<f32>() * start..size_of::<f32>() * range.end]),
            (_, DType::F16) => {
                bytemuck::cast_slice::<_, f16>(bytes)[range].convert_to_f32_slice(output)
            }
            (_, DType::BF16) => {
                bytemuck::cast_slice::<_, bf16>(bytes)[range].convert_to_f32_slice(output)
            }
            (_, DType::I8) => fill(&|i| (bytes[i] as i8).into()),
            _ => fill(&|i| bytes[i].into()),
        }
        for (param, is_scale) in [(&self.zero_point, false), (&self.scale, true)] {
            let Some(param) = param else { continue };
            // The number of consecutive elements that share a parameter.
            let block_len = param.axes.last().map_or(usize::MAX, |axis| axis[0]);
            let (mut offset, mut value) = (0, [0.0]);
            while offset < output.len() {
                let len = (block_len - (start + offset) % block_len).min(output.len() - offset);
                param.values.decode_into(param.index(start + offset), &mut value);
                for element in &mut output[offset..offset + len] {
                    *element = if is_scale { *element * value[0] } else { *element - value[0] };
                }
                offset += len;
            }
        }
    }

    /// All decoded elements, with the precondition of [`decode_into`](Self::decode_into).
    pub fn to_f32s(&self) -> Cow<'_, [f32]> {
        self.as_plain_tensor().and_then(Tensor::as_slice).map(Cow::from).unwrap_or_else(|| {
            let mut elements = vec![0.0; self.element_count()];
            self.decode_into(0, &mut elements);
            elements.into()
        })
    }

    /// All decoded elements as `dtype`. The result has one axis, unless no decoding is needed.
    pub fn to_tensor(&self) -> Tensor {
        self.as_plain_tensor().cloned().unwrap_or_else(|| {
            let elements = self.to_f32s();
            Tensor::from_f64s(self.dtype, &[elements.len()], elements.iter().map(|&x| x.into()))
        })
    }
}
