//! Type and shape inference for each operator.

use super::{Body, Cell, Op, PadMode, Transform};
use crate::{DType, Dim, Error, Guard, Origin, Relation, Result, Type, ensure};

/// Collects the guards that type inference assumes about symbolic dims.
struct Constraints<'a>(&'a mut Vec<Guard>);

impl Constraints<'_> {
    /// Returns false if `dim` can never satisfy `relation`. Adds a guard if it only sometimes does.
    fn require(&mut self, dim: Dim, relation: Relation) -> bool {
        if let Some(value) = dim.known() {
            return value == 0 || (value > 0 && relation == Relation::NonNegative);
        }
        let guard = Guard { dim, relation, origin: Origin::default() };
        guard.holds().unwrap_or_else(|| {
            self.0.push(guard);
            true
        })
    }

    fn require_le(&mut self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        self.require(b.into() - a, Relation::NonNegative)
    }

    /// Requires `a == b`, and returns one of them, preferring a constant.
    fn unify(&mut self, a: &Dim, b: &Dim) -> Option<Dim> {
        let is_compatible = a == b || self.require(a - b, Relation::Zero);
        is_compatible.then(|| if b.known().is_some() { b } else { a }.clone())
    }

    fn require_type(&mut self, operand_name: &str, actual: &Type, expected: &Type) -> Result<()> {
        let is_compatible = (actual.dtype, actual.rank()) == (expected.dtype, expected.rank())
            && actual.shape.iter().zip(&expected.shape).all(|(a, b)| self.unify(a, b).is_some());
        ensure!(is_compatible, "expected {operand_name} of {expected}, got {actual}");
        Ok(())
    }

    fn broadcast(&mut self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let shape = a.iter().zip(b).map(|(a, b)| match (a.is(1), b.is(1)) {
            (true, _) => Some(b.clone()),
            (_, true) => Some(a.clone()),
            _ => self.unify(a, b),
        });
        let shape = shape.collect::<Option<Vec<_>>>().filter(|_| a.len() == b.len());
        shape.ok_or_else(|| Error::invalid(format!("shapes {a:?} and {b:?} do not broadcast")))
    }

    /// The number of windows of `size` taps along an axis of `len`.
    fn count_windows(
        &mut self,
        len: &Dim,
        size: &Dim,
        stride: usize,
        dilation: usize,
    ) -> Result<Dim> {
        ensure!(stride > 0 && dilation > 0, "strides and dilations must be positive");
        ensure!(self.require_le(1, size), "a window must not be empty");
        let span = (size - 1) * dilation + 1;
        ensure!(self.require_le(&span - stride, len), "a window of {span} does not fit in {len}");
        Ok((len - span).div_floor(stride) + 1)
    }

    fn infer_body(&mut self, body: &Body, operands: &[Type]) -> Result<Vec<Type>> {
        let (expected, actual) = (body.inputs().len(), operands.len());
        ensure!(expected == actual, "the body takes {expected} inputs, got {actual}");
        for (port, operand) in body.inputs().iter().zip(operands) {
            self.require_type("an input", operand, body.ty(port.value))?;
        }
        self.0.extend(body.guards().iter().cloned());
        Ok(body.outputs().iter().map(|port| body.ty(port.value).clone()).collect())
    }
}

fn get_common_dtype(operands: &[&Type]) -> Result<DType> {
    let first = operands[0].dtype;
    match operands.iter().find(|operand| operand.dtype != first) {
        Some(other) => {
            Err(Error::invalid(format!("operand types {first} and {} differ", other.dtype)))
        }
        None => Ok(first),
    }
}

fn get_axis_size(ty: &Type, axis: usize) -> Result<&Dim> {
    ty.shape.get(axis).ok_or_else(|| Error::invalid(format!("{ty} has no axis {axis}")))
}

fn check_spatial_rank(x: &Type, counts: &[usize]) -> Result<()> {
    let is_valid = counts.iter().all(|count| count + 2 == x.rank());
    ensure!(is_valid, "kernel shape, strides and dilations do not match the spatial rank of {x}");
    Ok(())
}

impl Op {
    /// Infers the result types from `operands`, and appends its assumptions on symbolic dims to
    /// `guards`.
    pub fn infer_types(&self, operands: &[&Type], guards: &mut Vec<Guard>) -> Result<Vec<Type>> {
        let constraints = &mut Constraints(guards);
        let results = match (self, operands) {
            (Op::TopK { axis, k, .. }, [x]) => {
                let len = get_axis_size(x, *axis)?;
                ensure!(constraints.require_le(k, len), "k = {k} exceeds the axis size {len}");
                let values = x.with_axis(*axis, k);
                vec![values.clone(), values.with_dtype(DType::I64)]
            }
            (Op::Rnn { cell, .. }, [x, weights, state, last]) => {
                ensure!(
                    x.rank() == 3 && state.rank() == 2,
                    "expected an input of rank 3 and a state of rank 2, got {x} and {state}"
                );
                let (steps, batch, hidden) = (&x.shape[0], &x.shape[1], &state.shape[1]);
                let (gates, make_type) = (hidden * cell.gate_count(), |shape: &[&Dim]| {
                    Type::new(x.dtype, shape.to_vec())
                });
                let mut results =
                    vec![make_type(&[steps, batch, hidden]), make_type(&[batch, hidden])];
                constraints.require_type("gates", x, &make_type(&[steps, batch, &gates]))?;
                constraints.require_type(
                    "recurrent weights",
                    weights,
                    &make_type(&[&gates, hidden]),
                )?;
                constraints.require_type("an initial state", state, &results[1])?;
                if *cell == Cell::Lstm {
                    constraints.require_type("an initial cell state", last, &results[1])?;
                    results.push(results[1].clone());
                } else {
                    constraints.require_type("a bias", last, &make_type(&[hidden]))?;
                }
                results
            }
            (Op::Scan(scan), _) if scan.state_count + scan.scan_input_count <= operands.len() => {
                let mut body_inputs: Vec<Type> = operands.iter().map(|&ty| ty.clone()).collect();
                for ty in &mut body_inputs[scan.state_count..][..scan.scan_input_count] {
                    let is_valid = constraints.unify(get_axis_size(ty, 0)?, &scan.steps).is_some();
                    ensure!(is_valid, "cannot scan {ty} in {} steps", scan.steps);
                    ty.shape.remove(0);
                }
                let mut results = constraints.infer_body(&scan.body, &body_inputs)?;
                ensure!(results.len() >= scan.state_count, "the body does not return every state");
                for (next, first) in results.iter().zip(&body_inputs[..scan.state_count]) {
                    constraints.require_type("a next state", next, first)?;
                }
                results[scan.state_count..]
                    .iter_mut()
                    .for_each(|ty| ty.shape.insert(0, scan.steps.clone()));
                results
            }
            (Op::If { then, otherwise }, [condition, captures @ ..]) => {
                let is_scalar_bool =
                    condition.dtype == DType::Bool && condition.element_count().is(1);
                ensure!(is_scalar_bool, "expected one bool as the condition, got {condition}");
                let body_inputs: Vec<Type> = captures.iter().map(|&ty| ty.clone()).collect();
                let (results, else_results) = (
                    constraints.infer_body(then, &body_inputs)?,
                    constraints.infer_body(otherwise, &body_inputs)?,
                );
                ensure!(
                    results == else_results,
                    "branch types {results:?} and {else_results:?} differ"
                );
                results
            }
            _ => vec![self.infer_single(operands, constraints)?],
        };
        results.iter().try_for_each(Type::validate)?;
        Ok(results)
    }

    fn infer_single(&self, operands: &[&Type], constraints: &mut Constraints<'_>) -> Result<Type> {
        Ok(match (self, operands) {
            (Op::Dims { shape, values }, []) if shape.iter().product::<usize>() == values.len() => {
                values.iter().try_for_each(Dim::validate)?;
                Type::new(DType::I64, shape.iter().copied())
            }
            (Op::Range { len }, []) => {
                ensure!(constraints.require_le(0, len), "a range cannot have {len} elements");
                Type::new(DType::I64, [len])
            }
            (Op::Unary(function), [x]) => x.with_dtype(function.result_dtype(x.dtype)),
            (Op::Binary(function), [a, b]) => Type::new(
                function.result_dtype(get_common_dtype(operands)?),
                constraints.broadcast(&a.shape, &b.shape)?,
            ),
            (Op::Select, [condition, a, b]) => {
                ensure!(
                    condition.dtype == DType::Bool,
                    "expected a bool condition, got {condition}"
                );
                let shape = constraints.broadcast(&a.shape, &b.shape)?;
                Type::new(
                    get_common_dtype(&operands[1..])?,
                    constraints.broadcast(&shape, &condition.shape)?,
                )
            }
            (Op::Cast(dtype), [x]) => x.with_dtype(*dtype),
            (Op::Reshape(shape), [x]) => {
                let result = Type::new(x.dtype, shape);
                let is_valid =
                    constraints.unify(&x.element_count(), &result.element_count()).is_some();
                ensure!(is_valid, "cannot reshape {x} to {shape:?}");
                result
            }
            (Op::Transpose(perm), [x]) => {
                let is_valid =
                    perm.len() == x.rank() && (0..x.rank()).all(|axis| perm.contains(&axis));
                ensure!(is_valid, "{perm:?} is not a permutation of the axes of {x}");
                Type::new(x.dtype, perm.iter().map(|&axis| &x.shape[axis]))
            }
            (Op::Expand(shape), [x]) => {
                let mut pairs = x.shape.iter().zip(shape);
                let is_valid =
                    pairs.all(|(from, to)| from.is(1) || constraints.unify(from, to).is_some());
                ensure!(is_valid && shape.len() == x.rank(), "cannot expand {x} to {shape:?}");
                Type::new(x.dtype, shape)
            }
            (Op::Slice { axis, start, len, step }, [x]) => {
                let (size, last) = (get_axis_size(x, *axis)?, start + (len - 1) * *step);
                let (low, high) = if *step > 0 { (start, &last) } else { (&last, start) };
                let is_valid = len.is(0)
                    || (constraints.require_le(0, len)
                        && constraints.require_le(0, low)
                        && constraints.require_le(high + 1, size));
                ensure!(
                    is_valid && *step != 0,
                    "a slice of {len} elements from {start} with step {step} exceeds the axis size {size}"
                );
                x.with_axis(*axis, len)
            }
            (Op::Concat { axis }, [first, ..]) => {
                let mut total = Dim::from(0);
                for part in operands {
                    let len = get_axis_size(part, *axis)?;
                    get_axis_size(first, *axis)?;
                    constraints.require_type("an operand", part, &first.with_axis(*axis, len))?;
                    total = total + len;
                }
                first.with_axis(*axis, total)
            }
            (Op::Pad { axis, before, after, mode }, [x]) => {
                let len = get_axis_size(x, *axis)?;
                ensure!(
                    constraints.require_le(0, before) && constraints.require_le(0, after),
                    "padding is negative"
                );
                let has_source =
                    matches!(mode, PadMode::Constant(_)) || constraints.require_le(1, len);
                ensure!(has_source, "cannot pad an empty axis with its own elements");
                x.with_axis(*axis, len + before + after)
            }
            (Op::Unfold { axis, size, step }, [x]) => {
                let window_count = constraints.count_windows(
                    get_axis_size(x, *axis)?,
                    &(*size).into(),
                    *step,
                    1,
                )?;
                let mut result = x.with_axis(*axis, window_count);
                result.shape.insert(axis + 1, (*size).into());
                result
            }
            (Op::Gather { axis }, [x, indices]) if indices.dtype == DType::I64 => {
                get_axis_size(x, *axis)?;
                let mut result = (*x).clone();
                result.shape.splice(*axis..=*axis, indices.shape.iter().cloned());
                result
            }
            (Op::GatherElements { axis }, [x, indices]) if indices.dtype == DType::I64 => {
                get_axis_size(x, *axis)?;
                let mut sizes = indices.shape.iter().zip(&x.shape).enumerate();
                let is_valid = sizes.all(|(index, (index_size, size))| {
                    index == *axis || constraints.require_le(index_size, size)
                });
                ensure!(is_valid && x.rank() == indices.rank(), "cannot index {x} with {indices}");
                indices.with_dtype(x.dtype)
            }
            (Op::Scatter { .. }, [x, indices, updates]) if indices.dtype == DType::I64 => {
                let tuple_len = indices.shape.last().and_then(Dim::size).filter(|&k| k <= x.rank());
                let tuple_len = tuple_len
                    .ok_or_else(|| Error::invalid(format!("cannot index {x} with {indices}")))?;
                let shape = indices.shape[..indices.rank() - 1].iter().chain(&x.shape[tuple_len..]);
                constraints.require_type("updates", updates, &Type::new(x.dtype, shape))?;
                (*x).clone()
            }
            (Op::MatMul, [a, b]) => {
                let rank = a.rank();
                let is_valid = rank >= 2
                    && rank == b.rank()
                    && constraints.unify(&a.shape[rank - 1], &b.shape[rank - 2]).is_some();
                ensure!(is_valid, "cannot multiply {a} by {b}");
                let mut shape =
                    constraints.broadcast(&a.shape[..rank - 2], &b.shape[..rank - 2])?;
                shape.extend([a.shape[rank - 2].clone(), b.shape[rank - 1].clone()]);
                Type::new(get_common_dtype(operands)?, shape)
            }
            (Op::Attention(_), [q, k, v, bias @ ..]) if bias.len() <= 1 => {
                let rank = q.rank().max(2) - 2;
                let is_valid = operands.iter().all(|operand| operand.rank() == rank + 2)
                    && constraints.unify(&q.shape[rank + 1], &k.shape[rank + 1]).is_some()
                    && constraints.unify(&k.shape[rank], &v.shape[rank]).is_some();
                ensure!(is_valid, "queries of {q}, keys of {k} and values of {v} do not fit");
                let mut shape = q.shape[..rank].to_vec();
                for operand in operands {
                    shape = constraints.broadcast(&shape, &operand.shape[..rank])?;
                }
                let scores = [&q.shape[rank], &k.shape[rank]];
                for (dim, len) in bias.iter().flat_map(|bias| &bias.shape[rank..]).zip(scores) {
                    let is_valid = dim.is(1) || constraints.unify(dim, len).is_some();
                    ensure!(is_valid, "a bias of {} does not fit scores of {scores:?}", bias[0]);
                }
                shape.extend([q.shape[rank].clone(), v.shape[rank + 1].clone()]);
                Type::new(get_common_dtype(operands)?, shape)
            }
            (Op::GridSample(_), [x, points @ ..]) if (1..=3).contains(&points.len()) => {
                ensure!(
                    x.rank() == points.len() + 2,
                    "expected {} spatial axes, got {x}",
                    points.len()
                );
                get_axis_size(points[0], 0)?;
                let mut result = points[0].with_axis(0, &x.shape[0]).with_dtype(x.dtype);
                points
                    .iter()
                    .try_for_each(|dim| constraints.require_type("coordinates", dim, &result))?;
                result.shape.insert(1, x.shape[1].clone());
                result
            }
            (Op::Conv { strides, dilations, groups }, [x, w]) => {
                check_spatial_rank(x, &[strides.len(), dilations.len()])?;
                let is_valid = x.rank() == w.rank()
                    && w.shape[0].div_exact(&(*groups).into()).is_some()
                    && constraints.unify(&x.shape[1], &(&w.shape[1] * *groups)).is_some();
                ensure!(is_valid, "weights of {w} in {groups} groups do not fit an input of {x}");
                let mut shape = vec![x.shape[0].clone(), w.shape[0].clone()];
                for (i, (&stride, &dilation)) in strides.iter().zip(dilations).enumerate() {
                    shape.push(constraints.count_windows(
                        &x.shape[i + 2],
                        &w.shape[i + 2],
                        stride,
                        dilation,
                    )?);
                }
                Type::new(get_common_dtype(operands)?, shape)
            }
            (Op::ConvTranspose { strides, dilations, groups, crops }, [x, w]) => {
                check_spatial_rank(x, &[strides.len(), dilations.len(), crops.len()])?;
                let is_valid = x.rank() == w.rank()
                    && w.shape[0].div_exact(&(*groups).into()).is_some()
                    && constraints.unify(&x.shape[1], &w.shape[0]).is_some();
                ensure!(is_valid, "weights of {w} in {groups} groups do not fit an input of {x}");
                let is_positive = !strides.contains(&0) && !dilations.contains(&0);
                ensure!(is_positive, "strides and dilations must be positive");
                let mut shape = vec![x.shape[0].clone(), &w.shape[1] * *groups];
                for (i, [before, after]) in crops.iter().enumerate() {
                    let last =
                        (&x.shape[i + 2] - 1) * strides[i] + (&w.shape[i + 2] - 1) * dilations[i];
                    let len = last + 1 - *before - *after;
                    ensure!(
                        constraints.require_le(0, &len),
                        "pads make the output size negative for an input of {x}"
                    );
                    shape.push(len);
                }
                Type::new(get_common_dtype(operands)?, shape)
            }
            (Op::Pool { window, strides, dilations, .. }, [x]) => {
                check_spatial_rank(x, &[window.len(), strides.len(), dilations.len()])?;
                let mut result = (*x).clone();
                for (i, len) in result.shape[2..].iter_mut().enumerate() {
                    *len = constraints.count_windows(
                        len,
                        &window[i].into(),
                        strides[i],
                        dilations[i],
                    )?;
                }
                result
            }
            (Op::Reduce { axes, .. }, [x]) => {
                ensure!(
                    axes.is_sorted_by(|a, b| a < b),
                    "axes {axes:?} repeat or are out of order"
                );
                axes.iter().try_for_each(|&axis| get_axis_size(x, axis).map(drop))?;
                axes.iter().fold((*x).clone(), |result, &axis| result.with_axis(axis, 1))
            }
            (Op::CumSum { axis } | Op::Softmax { axis, .. } | Op::Normalize { axis, .. }, [x]) => {
                get_axis_size(x, *axis)?;
                (*x).clone()
            }
            (Op::Fourier { transform, n }, [x]) => {
                let (from, to): (&[usize], &[usize]) = match transform {
                    Transform::Forward | Transform::Inverse => (&[*n, 2], &[*n, 2]),
                    Transform::RealForward => (&[*n], &[n / 2 + 1, 2]),
                    Transform::RealInverse => (&[n / 2 + 1, 2], &[*n]),
                };
                ensure!(*n > 0 && x.rank() >= from.len(), "cannot transform {x} at length {n}");
                let rows = x.shape[..x.rank() - from.len()].iter().cloned();
                let make_type = |last: &[usize]| {
                    Type::new(x.dtype, rows.clone().chain(last.iter().map(|&n| n.into())))
                };
                constraints.require_type("a signal", x, &make_type(from))?;
                make_type(to)
            }
            _ => {
                let types: Vec<_> = operands.iter().map(ToString::to_string).collect();
                return Err(Error::invalid(format!(
                    "{} does not take ({})",
                    self.name(),
                    types.join(", ")
                )));
            }
        })
    }
}
