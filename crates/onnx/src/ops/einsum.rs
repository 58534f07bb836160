//! `Einsum`, decomposed into transposes, reshapes and matmuls.

use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{Builder, CompactSort, Dim, Op, Result, Value, ensure};

use super::layout::squeeze_axes;
use crate::import::{NodeContext, require_known};

/// The ASCII code of a subscript letter, or a negative index into the axes of an ellipsis.
type Label = i32;

/// A tensor with a label for each axis.
struct Term {
    value: Value,
    labels: Vec<Label>,
}

/// Parses `subscript`. Its ellipsis, if any, stands for `ellipsis_rank` axes.
fn parse_subscript(subscript: &str, ellipsis_rank: usize) -> Result<Vec<Label>> {
    let (prefix, ellipsis_rank, suffix) = match subscript.split_once("...") {
        Some((prefix, suffix)) => (prefix, ellipsis_rank as Label, suffix),
        None => (subscript, 0, ""),
    };
    let is_valid = prefix.chars().chain(suffix.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(is_valid, "the subscript {subscript:?} may contain only letters and one ellipsis");
    Ok(prefix
        .bytes()
        .map(Label::from)
        .chain(-ellipsis_rank..0)
        .chain(suffix.bytes().map(Label::from))
        .collect())
}

pub(super) fn convert_einsum(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let equation = node.required_attr("equation", NodeContext::string_attr)?.replace(' ', "");
    let (input_subscripts, output_subscript) = match equation.split_once("->") {
        Some((inputs, output)) => (inputs, Some(output)),
        None => (equation.as_str(), None),
    };
    let operands = node.all_inputs()?;
    let input_count = operands.len();
    ensure!(
        input_subscripts.split(',').count() == input_count,
        "{equation:?} does not match {input_count} inputs"
    );
    let mut terms = Vec::new();
    for (subscript, value) in input_subscripts.split(',').zip(operands) {
        let rank = builder.ty(value).rank();
        let labels = parse_subscript(subscript, (rank + 3).saturating_sub(subscript.len()))?;
        ensure!(
            labels.len() == rank,
            "the subscript {subscript:?} does not match {}",
            builder.ty(value)
        );
        terms.push(Term { value, labels });
    }
    let mut input_labels: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    input_labels.compact_sort_by(Ord::cmp);
    let output_labels = match output_subscript {
        Some(subscript) => parse_subscript(
            subscript,
            input_labels.first().map_or(0, |&first| (-first).max(0) as usize),
        )?,
        None => {
            let groups = input_labels.chunk_by(|lhs, rhs| lhs == rhs);
            groups.filter(|group| group[0] < 0 || group.len() == 1).map(|group| group[0]).collect()
        }
    };
    let is_valid =
        |(index, label)| input_labels.contains(label) && !output_labels[..index].contains(label);
    ensure!(
        output_labels.iter().enumerate().all(is_valid),
        "the result of {equation:?} has an unknown or repeated label"
    );
    let mut result = terms.remove(0).take_diagonals(builder)?;
    while !terms.is_empty() {
        let next = terms.remove(0).take_diagonals(builder)?;
        let later_labels = terms.iter().flat_map(|term| &term.labels).chain(&output_labels);
        result = result.contract_with(builder, next, &later_labels.copied().collect::<Vec<_>>())?;
    }
    result
        .sum_other_labels(builder, |label| output_labels.contains(label))?
        .transpose_to(builder, &output_labels)
}

impl Term {
    fn find_axis(&self, label: &Label) -> usize {
        self.labels.iter().position(|other| other == label).unwrap_or_default()
    }

    fn get_sizes(&self, builder: &Builder, labels: &[Label]) -> Vec<Dim> {
        labels
            .iter()
            .map(|label| builder.shape(self.value)[self.find_axis(label)].clone())
            .collect()
    }

    fn transpose_to(&self, builder: &mut Builder, labels: &[Label]) -> Result<Value> {
        builder.transpose(
            self.value,
            &labels.iter().map(|label| self.find_axis(label)).collect::<Vec<_>>(),
        )
    }

    /// Replaces axes with the same label by their diagonal.
    fn take_diagonals(mut self, builder: &mut Builder) -> Result<Term> {
        while let Some(second) =
            (0..self.labels.len()).find(|&index| self.find_axis(&self.labels[index]) < index)
        {
            let first = self.find_axis(&self.labels[second]);
            let len = builder.shape(self.value)[first].clone();
            let step = require_known(&len)? + 1;
            let pair = builder.move_axis(self.value, second, first + 1)?;
            let square = builder.reshape_axes(pair, first..first + 2, [&len * &len])?;
            self.value =
                builder.add(Op::Slice { axis: first, start: 0.into(), len, step }, &[square])?;
            self.labels.remove(second);
        }
        Ok(self)
    }

    /// Sums over each label for which `is_kept` is false.
    fn sum_other_labels(
        mut self,
        builder: &mut Builder,
        is_kept: impl Fn(&Label) -> bool,
    ) -> Result<Term> {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&index| !is_kept(&self.labels[index])).collect();
        let sum = builder.reduce(Reduction::Sum, self.value, &axes)?;
        self.labels.retain(is_kept);
        Ok(Term { value: squeeze_axes(builder, sum, &axes)?, ..self })
    }

    /// One batched matmul with `other`, which sums over every label that is not in `later_labels`.
    fn contract_with(
        self,
        builder: &mut Builder,
        other: Term,
        later_labels: &[Label],
    ) -> Result<Term> {
        // A broadcast axis of size 1 cannot be part of the reduction dimension.
        let list_non_unit_labels = |builder: &Builder, term: &Term| -> Vec<Label> {
            let axes =
                term.labels.iter().zip(builder.shape(term.value)).filter(|(_, len)| !len.is(1));
            axes.map(|(label, _)| *label).collect()
        };
        let lhs_labels = list_non_unit_labels(builder, &self);
        let rhs_labels = list_non_unit_labels(builder, &other);
        let is_kept = |label: &Label| {
            later_labels.contains(label)
                || (lhs_labels.contains(label) && rhs_labels.contains(label))
        };
        let lhs = self.sum_other_labels(builder, is_kept)?;
        let rhs = other.sum_other_labels(builder, is_kept)?;
        let (shared_labels, m_labels): (Vec<Label>, Vec<_>) =
            lhs.labels.iter().partition(|label| rhs.labels.contains(label));
        let (batch_labels, k_labels): (Vec<Label>, Vec<_>) =
            shared_labels.iter().partition(|label| later_labels.contains(label));
        let n_labels: Vec<_> =
            rhs.labels.iter().copied().filter(|label| !shared_labels.contains(label)).collect();
        let mut build_matrices = |term: &Term, row_labels: &[Label], column_labels: &[Label]| {
            let transposed =
                term.transpose_to(builder, &[&batch_labels, row_labels, column_labels].concat())?;
            let sizes = [row_labels, column_labels]
                .map(|labels| term.get_sizes(builder, labels).iter().product::<Dim>());
            builder.reshape_axes(transposed, batch_labels.len()..term.labels.len(), sizes)
        };
        let operands = [
            build_matrices(&lhs, &m_labels, &k_labels)?,
            build_matrices(&rhs, &k_labels, &n_labels)?,
        ];
        let contracted = match k_labels.is_empty() {
            true => builder.binary(Binary::Mul, operands[0], operands[1])?,
            false => builder.matmul(operands[0], operands[1])?,
        };
        let sizes = [lhs.get_sizes(builder, &m_labels), rhs.get_sizes(builder, &n_labels)].concat();
        let value =
            builder.reshape_axes(contracted, batch_labels.len()..batch_labels.len() + 2, sizes)?;
        Ok(Term { value, labels: [batch_labels, m_labels, n_labels].concat() })
    }
}
