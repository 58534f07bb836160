//! Symbolic constant folding, for small integer tensors whose elements depend on dims.

use crate::op::{Binary, Reduction, Unary};
use crate::{Builder, DType, Dim, Op, Relation, Result, Sign, Tensor, Type, Value, reference};

/// The most elements of a symbolic tensor. Shapes, pads and slice bounds have far fewer.
const MAX_SYMBOLIC_ELEMENTS: usize = 64;

impl Builder {
    /// The elements of `value`, if it is a small integer or `Bool` tensor that depends only on
    /// dims.
    pub fn symbolic_elements(&self, value: Value) -> Option<Vec<Dim>> {
        let ty = self.ty(value);
        if ty.dtype.is_float() || ty.element_count().size()? > MAX_SYMBOLIC_ELEMENTS {
            return None;
        }
        if let Some(tensor) = self.as_constant(value) {
            return Some(tensor.to_i64s().into_iter().map(Dim::from).collect());
        }
        let node = self.producer(value)?;
        match &node.op {
            Op::Dims { values, .. } => Some(values.clone()),
            Op::Cast(DType::I32) => self.symbolic_elements(node.inputs[0]),
            _ => None,
        }
    }

    /// Adds an `I64` tensor of `values`, which is a constant if they are all known.
    pub fn symbolic_tensor(&mut self, shape: &[usize], values: Vec<Dim>) -> Result<Value> {
        self.add(Op::Dims { shape: shape.to_vec(), values }, &[])
    }

    /// Whether `dim` is negative, or `None` if that is unknown. If its sign is fixed only for large
    /// symbols, this returns that sign and adds a guard.
    pub fn is_negative(&mut self, dim: &Dim) -> Result<Option<bool>> {
        Ok(match dim.sign() {
            Sign::NonNegative => Some(false),
            Sign::Negative => Some(true),
            Sign::EventuallyNonNegative => {
                self.assume(dim.clone(), Relation::NonNegative)?;
                Some(false)
            }
            Sign::EventuallyNegative => {
                self.assume(-dim - 1, Relation::NonNegative)?;
                Some(true)
            }
            Sign::Unknown => None,
        })
    }

    /// Folds `op`, whose result has type `ty`, if all `inputs` depend only on dims.
    pub(super) fn fold_symbolic(
        &mut self,
        op: &Op,
        inputs: &[Value],
        ty: &Type,
    ) -> Result<Option<Value>> {
        if *op == Op::Binary(Binary::Div)
            && let Some(ratio) = self.fold_length_ratio(inputs[0], inputs[1])?
        {
            let tensor = Tensor::from_f64s(ty.dtype, &vec![1; ty.rank()], [ratio]);
            return Ok(Some(self.constant(tensor)));
        }
        let is_small =
            ty.element_count().size().is_some_and(|count| count <= MAX_SYMBOLIC_ELEMENTS);
        let is_supported = matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool);
        if !is_small || !is_supported || inputs.is_empty() {
            return Ok(None);
        }
        let Some(shape) = ty.static_shape() else { return Ok(None) };
        let elements = match op {
            Op::Cast(DType::I64 | DType::I32) if self.ty(inputs[0]).dtype.is_float() => {
                self.fold_float_length(inputs[0])?.map(|length| vec![length])
            }
            // A symbolic `I32` tensor is represented as a cast of `Dims`.
            Op::Cast(DType::I32) => None,
            _ => self.evaluate_symbolic(op, inputs, &shape)?,
        };
        let Some(elements) = elements else { return Ok(None) };
        if ty.dtype == DType::Bool && elements.iter().any(|element| element.known().is_none()) {
            return Ok(None);
        }
        let folded = self.symbolic_tensor(&shape, elements)?;
        if ty.dtype == DType::I64 {
            Ok(Some(folded))
        } else {
            self.cast(folded, ty.dtype).map(Some)
        }
    }

    /// The elements of the result of `op`, which has `shape`.
    fn evaluate_symbolic(
        &mut self,
        op: &Op,
        inputs: &[Value],
        shape: &[usize],
    ) -> Result<Option<Vec<Dim>>> {
        // Data movement runs in the reference, on tensors of indices into `elements`.
        let (mut elements, mut index_tensors) = (Vec::new(), Vec::new());
        for &input in inputs {
            let Some(input_elements) = self.symbolic_elements(input) else { return Ok(None) };
            let input_shape = self.ty(input).static_shape().unwrap_or_default();
            index_tensors.push(Tensor::from_elements(&input_shape, elements.len() as i64..));
            elements.extend(input_elements);
        }
        let move_elements = |op: &Op, operands: &[&Tensor]| -> Result<Vec<Dim>> {
            let indices = reference::apply(op, operands)?[0].to_i64s();
            Ok(indices.into_iter().map(|index| elements[index as usize].clone()).collect())
        };
        let broadcast_input = |index: usize| {
            let expand = Op::Expand(shape.iter().map(|&size| size.into()).collect());
            move_elements(&expand, &[&index_tensors[index]])
        };
        Ok(match op {
            Op::Cast(DType::I64) | Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) => {
                Some(elements.clone())
            }
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Expand(_)
            | Op::Slice { .. }
            | Op::Concat { .. }
                if op.is_concrete() =>
            {
                Some(move_elements(op, &index_tensors.iter().collect::<Vec<_>>())?)
            }
            Op::Gather { .. } => match self.as_constant(inputs[1]) {
                Some(indices) => Some(move_elements(op, &[&index_tensors[0], indices])?),
                None => None,
            },
            Op::Unary(Unary::Neg) => Some(elements.iter().map(|dim| -dim).collect()),
            Op::Unary(Unary::Abs) => Some(elements.iter().map(|dim| dim.max_with(-dim)).collect()),
            Op::Binary(function) => {
                let pairs = broadcast_input(0)?.into_iter().zip(broadcast_input(1)?);
                let results = pairs.map(|(a, b)| self.evaluate_binary(*function, a, b));
                results.collect::<Result<Option<_>>>()?
            }
            Op::Select => {
                let conditions = broadcast_input(0)?.into_iter();
                let choices =
                    conditions.zip(broadcast_input(1)?.into_iter().zip(broadcast_input(2)?));
                choices
                    .map(|(condition, (a, b))| Some(if condition.known()? != 0 { a } else { b }))
                    .collect()
            }
            Op::Reduce { reduction, .. } if shape.iter().all(|&size| size == 1) => {
                match reduction {
                    Reduction::Sum => Some(vec![elements.iter().sum()]),
                    Reduction::Product => Some(vec![elements.iter().product()]),
                    _ => None,
                }
            }
            _ => None,
        })
    }

    fn evaluate_binary(&mut self, function: Binary, a: Dim, b: Dim) -> Result<Option<Dim>> {
        if let (Some(a), Some(b)) = (a.known(), b.known()) {
            return Ok(function
                .apply_integer(a.into(), b.into())
                .map(|result| (result as i64).into()));
        }
        let to_dim = |result: Option<bool>| result.map(|result| Dim::from(i64::from(result)));
        Ok(match function {
            Binary::Add => Some(a + b),
            Binary::Sub => Some(a - b),
            Binary::Mul => Some(a * b),
            Binary::Div => self.divide_truncating(&a, &b)?,
            Binary::Rem => self.divide_truncating(&a, &b)?.map(|quotient| a - quotient * b),
            Binary::Mod => self.divide_truncating(&0.into(), &b)?.map(|_| a.modulo(b)),
            Binary::Min => Some(a.min_with(b)),
            Binary::Max => Some(a.max_with(b)),
            Binary::Less => to_dim(self.is_negative(&(a - b))?),
            Binary::LessOrEqual => to_dim(self.is_negative(&(a - b - 1))?),
            Binary::Equal if a == b => to_dim(Some(true)),
            Binary::Equal => {
                let distance = match (&a - &b).sign() {
                    Sign::Negative | Sign::EventuallyNegative => b - a,
                    _ => a - b,
                };
                to_dim(self.is_negative(&-distance)?.filter(|&differs| differs).map(|_| false))
            }
            _ => None,
        })
    }

    /// `a / b`, rounded toward zero. Returns `None` unless `b` can be guarded to be positive.
    pub(super) fn divide_truncating(&mut self, a: &Dim, b: &Dim) -> Result<Option<Dim>> {
        if self.is_negative(&(b - 1))? != Some(false) {
            return Ok(None);
        }
        if let Some(exact) = a.div_exact(b) {
            return Ok(Some(exact));
        }
        let is_negative = self.is_negative(a)?;
        Ok(is_negative.map(|is_negative| if is_negative { a.div_ceil(b) } else { a.div_floor(b) }))
    }
}
