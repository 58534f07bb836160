//! Recognizes Toeplitz masks, whose elements depend only on `key - query`.
//!
//! Such a mask is evaluated for one element per diagonal, in linear time and memory.

use crate::op::Binary;
use crate::{DType, Graph, Op, Tensor, Value, reference, row_major_strides};

/// The most nodes that are visited for one mask. Exported masks take a few dozen.
const MAX_VISIT_COUNT: usize = 256;
/// `F32` and wider types represent all integers up to this one.
const MAX_EXACT_INTEGER: i64 = 1 << 24;

/// The dimensions of one head's score matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ScoreShape {
    pub query_count: usize,
    pub key_count: usize,
}

/// `[c, a, b]` represents `c + a * query + b * key`.
type Affine = [i64; 3];
/// An index for each axis of a tensor. `None` is an index that varies with the batch or head.
type IndexMap = Vec<Option<Affine>>;

/// A tensor's elements as a function of the query and the key.
enum MaskValue {
    Affine(Affine),
    /// One element per diagonal, or a single element for all diagonals.
    Diagonals(Tensor),
}

struct MaskAnalysis<'a> {
    graph: &'a Graph,
    query_count: i64,
    key_count: i64,
    visit_count: usize,
}

/// The elements of `mask` for each `key - query` from `1 - query_count` to `key_count - 1`, or
/// `None` if they may depend on anything else. `mask` broadcasts to `[.., query_count, key_count]`.
pub(super) fn evaluate_diagonals(
    graph: &Graph,
    mask: Value,
    shape: ScoreShape,
) -> Option<Vec<f64>> {
    let mut index_map = vec![None; graph.ty(mask).rank() - 2];
    index_map.extend([Some([0, 1, 0]), Some([0, 0, 1])]);
    let mut analysis = MaskAnalysis {
        graph,
        query_count: shape.query_count as i64,
        key_count: shape.key_count as i64,
        visit_count: 0,
    };
    let value = analysis.analyze_value(mask, index_map)?;
    let diagonals = analysis.to_diagonals(value, graph.ty(mask).dtype)?.to_f64s();
    Some(diagonals.into_iter().cycle().take(shape.query_count + shape.key_count - 1).collect())
}

/// `a + factor * b`, or `None` on overflow.
fn add_scaled(a: Affine, factor: i64, b: Affine) -> Option<Affine> {
    let coefficient = |index: usize| a[index].checked_add(factor.checked_mul(b[index])?);
    Some([coefficient(0)?, coefficient(1)?, coefficient(2)?])
}

impl MaskAnalysis<'_> {
    /// Whether `dtype` represents every value of the affine function exactly.
    fn is_representable(&self, [c, a, b]: Affine, dtype: DType) -> bool {
        let terms = [(c, 1), (a, self.query_count), (b, self.key_count)];
        let abs_max: f64 = terms.iter().map(|&(x, count)| (x as f64).abs() * count as f64).sum();
        matches!(dtype, DType::I64 | DType::I32 | DType::F32 | DType::F64)
            && abs_max <= MAX_EXACT_INTEGER as f64
    }

    /// Returns `None` if `value` varies along a diagonal.
    fn to_diagonals(&self, value: MaskValue, dtype: DType) -> Option<Tensor> {
        let [c, a, b] = match value {
            MaskValue::Diagonals(tensor) => return Some(tensor),
            MaskValue::Affine(affine) => affine,
        };
        let slope = match (self.query_count, self.key_count) {
            (1, _) => b,
            (_, 1) => -a,
            _ if a == -b => b,
            _ => return None,
        };
        let count = if slope == 0 { 1 } else { self.query_count + self.key_count - 1 };
        let elements = (1 - self.query_count..).map(|distance| (c + slope * distance) as f64);
        Some(Tensor::from_f64s(dtype, &[count as usize], elements.take(count as usize)))
    }

    /// The elements of `value` at `index_map`.
    fn analyze_value(&mut self, value: Value, mut index_map: IndexMap) -> Option<MaskValue> {
        self.visit_count += 1;
        if self.visit_count > MAX_VISIT_COUNT {
            return None;
        }
        let graph = self.graph;
        let shape = graph.ty(value).static_shape()?;
        for (index, _) in index_map.iter_mut().zip(&shape).filter(|(_, len)| **len == 1) {
            *index = Some([0; 3]);
        }
        if let Some(tensor) = graph.as_constant(value) {
            return self.analyze_constant(tensor, &index_map);
        }
        let node = graph.producer(value)?;
        let input_map = match &node.op {
            Op::Range { .. } => return Some(MaskValue::Affine(index_map[0]?)),
            Op::Expand(_) => index_map,
            Op::Transpose(perm) => {
                let mut input_map = index_map.clone();
                perm.iter().zip(index_map).for_each(|(&axis, index)| input_map[axis] = index);
                input_map
            }
            Op::Slice { axis, start, step, .. } => {
                let start = [start.known()?, 0, 0];
                index_map[*axis] =
                    index_map[*axis].and_then(|index| add_scaled(start, *step, index));
                index_map
            }
            // Supported only if it inserts or removes axes of size 1.
            Op::Reshape(_) => {
                let mut non_unit_axes = shape.iter().zip(index_map).filter(|(len, _)| **len != 1);
                let map_axis = |&input_len: &usize| match input_len {
                    1 => Some(None),
                    _ => {
                        non_unit_axes.next().filter(|axis| *axis.0 == input_len).map(|axis| axis.1)
                    }
                };
                let input_shape = graph.ty(node.inputs[0]).static_shape()?;
                input_shape.iter().map(map_axis).collect::<Option<_>>()?
            }
            op if op.is_elementwise() => {
                let operands =
                    node.inputs.iter().map(|&input| self.analyze_value(input, index_map.clone()));
                let operands = operands.collect::<Option<Vec<_>>>()?;
                return self.analyze_elementwise(value, operands);
            }
            _ => return None,
        };
        self.analyze_value(node.inputs[0], input_map)
    }

    fn analyze_elementwise(&self, value: Value, mut operands: Vec<MaskValue>) -> Option<MaskValue> {
        use MaskValue::Affine;
        let (node, dtype) = (self.graph.producer(value)?, self.graph.ty(value).dtype);
        let mut dtypes: Vec<_> = node.inputs.iter().map(|&x| self.graph.ty(x).dtype).collect();
        let affine = match (&node.op, &operands[..]) {
            (Op::Cast(_), &[Affine(x)]) => Some(x),
            (Op::Binary(function), &[Affine(a), Affine(b)]) => match (function, a, b) {
                (Binary::Add, ..) => add_scaled(a, 1, b),
                (Binary::Sub, ..) => add_scaled(a, -1, b),
                (Binary::Mul, [factor, 0, 0], x) | (Binary::Mul, x, [factor, 0, 0]) => {
                    add_scaled([0; 3], factor, x)
                }
                // The difference can be constant along diagonals where neither operand is.
                (Binary::Less | Binary::LessOrEqual | Binary::Equal, ..) => {
                    operands = vec![Affine(add_scaled(a, -1, b)?), Affine([0; 3])];
                    dtypes = vec![DType::I64; 2];
                    None
                }
                _ => None,
            },
            _ => None,
        };
        if let Some(affine) = affine.filter(|&affine| self.is_representable(affine, dtype)) {
            return Some(Affine(affine));
        }
        let tensors =
            operands.into_iter().zip(dtypes).map(|(x, dtype)| self.to_diagonals(x, dtype));
        let tensors = tensors.collect::<Option<Vec<_>>>()?;
        let results = reference::apply(&node.op, &tensors.iter().collect::<Vec<_>>());
        results.ok()?.pop().map(MaskValue::Diagonals)
    }

    fn analyze_constant(&self, tensor: &Tensor, index_map: &IndexMap) -> Option<MaskValue> {
        let mut offset = [0; 3];
        for (index, stride) in index_map.iter().zip(row_major_strides(tensor.shape())) {
            offset = add_scaled(offset, stride as i64, (*index)?)?;
        }
        let ([base, query_stride, key_stride], elements) = (offset, tensor.to_f64s());
        let element =
            |i: i64, j: i64| elements[(base + query_stride * i + key_stride * j) as usize];
        let (query_count, key_count) = (self.query_count, self.key_count);
        // Along a broadcast axis, two indices cover all cases.
        let [m, n] = [(query_count, query_stride), (key_count, key_stride)]
            .map(|(count, stride)| if stride == 0 { count.min(2) } else { count });
        let positions = || (0..m).flat_map(|i| (0..n).map(move |j| (i, j)));
        let origin = element(0, 0);
        let affine @ [c, a, b] =
            [origin, element(1 % query_count, 0) - origin, element(0, 1 % key_count) - origin]
                .map(|x| x as i64);
        if self.is_representable(affine, tensor.dtype())
            && positions().all(|(i, j)| element(i, j) == (c + a * i + b * j) as f64)
        {
            return Some(MaskValue::Affine(affine));
        }
        let diagonal = |distance: i64| element((-distance).max(0), distance.max(0));
        positions().all(|(i, j)| element(i, j) == diagonal(j - i)).then(|| {
            let count = (query_count + key_count - 1) as usize;
            let diagonals = (1 - query_count..key_count).map(diagonal);
            MaskValue::Diagonals(Tensor::from_f64s(tensor.dtype(), &[count], diagonals))
        })
    }
}
