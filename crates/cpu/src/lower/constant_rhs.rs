//! Constant right operands, as recipes that are followed only if no packed copy exists yet.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use pulsenn_graph::Weight;
use pulsenn_kernels::{GemmRhs, LhsQuantization, PackedF32, ToomCook, Winograd};
use pulsenn_plan::{Address, Piece};

use super::low_precision::{Matrix, Packing};
use crate::Compiler;
use crate::link::Linker;

/// What is known of a left operand that is quantized to bytes.
#[derive(Clone)]
pub(super) enum Spacing {
    /// It has been, with this step.
    Known(f32),
    /// The product does that, with the scale and the zero at these addresses. The packing is kept
    /// from the check that it can.
    Given { numbers: [Address; 2], _packing: Option<Arc<Packing>> },
}

/// Weights `[groups, channels, taps, n]` within a constant.
#[derive(Clone)]
pub(super) struct ConstantRhs {
    weight: Rc<Weight>,
    step: Option<Spacing>,
    /// An offset for each index of each axis. None is negative.
    tables: [Vec<usize>; 4],
    /// For each Winograd transform so far, the taps that follow its axis within the taps it found.
    transforms: Vec<usize>,
}

/// Appends a list to a key, as the start, step and length of each evenly spaced run.
fn describe(key: &mut Vec<usize>, list: impl Iterator<Item = usize>) {
    let mut list = list.peekable();
    while let Some(start) = list.next() {
        let step = list.peek().map_or(0, |next| next.wrapping_sub(start));
        let (mut last, mut len) = (start, 1);
        while let Some(next) = list.next_if_eq(&last.wrapping_add(step)) {
            (last, len) = (next, len + 1);
        }
        key.extend([len, start, step]);
    }
    key.push(0);
}

impl ConstantRhs {
    pub fn new(weight: Weight, step: Option<Spacing>, piece: &Piece) -> Self {
        let lows = [0, 1, 2, 3].map(|axis| piece.axes[axis].iter().copied().min().unwrap_or(0));
        let tables = [0, 1, 2, 3].map(|axis| {
            let shift =
                if axis == 0 { piece.base + lows.iter().sum::<i64>() } else { 0 } - lows[axis];
            piece.axes[axis].iter().map(|entry| (entry + shift) as usize).collect()
        });
        Self { weight: weight.into(), step, tables, transforms: Vec::new() }
    }

    /// Evaluates an axis of three taps, which `inner` taps follow, at Winograd's points. The points
    /// become the innermost factor of the groups.
    pub fn transform(&mut self, inner: usize) {
        self.transforms.push(inner);
    }

    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// Whether both operands are bytes.
    pub fn is_quantized(&self) -> bool {
        self.step.is_some() && self.weight.data.dtype().is_integer()
    }

    pub fn shape(&self) -> [usize; 4] {
        let [groups, channels, taps, n] = self.tables.each_ref().map(Vec::len);
        let times = self.transforms.len() as u32;
        [groups * Winograd::POINTS.pow(times), channels, taps / Winograd::TAPS.pow(times), n]
    }

    /// The same with the constant in memory, for one use.
    fn fetched(&self) -> Self {
        Self { weight: self.weight.load_transient().into(), ..self.clone() }
    }

    /// The elements, and the offset of each index of each axis.
    fn elements(&self) -> (Cow<'_, [f32]>, [Vec<usize>; 4]) {
        let (mut data, mut tables) = (self.weight.to_f32s(), self.tables.clone());
        for &inner in &self.transforms {
            let [groups, channels, taps, ns] = &tables;
            let kept = taps.len() / Winograd::TAPS;
            let shape = [groups.len() * Winograd::POINTS, channels.len(), kept, ns.len()];
            let steps = pulsenn_graph::row_major_strides(&shape);
            let mut values = vec![0.0; shape[0] * steps[0]];
            let filters: [_; Winograd::POINTS] = std::array::from_fn(Winograd::filter_coefficients);
            let mut rows = [0, 1, 2].map(|_| vec![0.0; ns.len()]);
            for (g, group) in groups.iter().enumerate() {
                for (at, (channel, tap)) in
                    channels.iter().flat_map(|c| (0..kept).map(move |t| (c, t))).enumerate()
                {
                    for (i, row) in rows.iter_mut().enumerate() {
                        let source = &data[group
                            + channel
                            + taps[(tap / inner * Winograd::TAPS + i) * inner + tap % inner]..];
                        row.iter_mut().zip(ns).for_each(|(word, &n)| *word = source[n]);
                    }
                    for (point, [a, b, c]) in filters.iter().enumerate() {
                        let target = &mut values
                            [(g * Winograd::POINTS + point) * steps[0] + at * ns.len()..];
                        for (((word, x), y), z) in
                            target.iter_mut().zip(&rows[0]).zip(&rows[1]).zip(&rows[2])
                        {
                            *word = a * x + b * y + c * z;
                        }
                    }
                }
            }
            tables = [0, 1, 2, 3]
                .map(|axis| (0..shape[axis]).map(|index| index * steps[axis]).collect());
            data = values.into();
        }
        (data, tables)
    }

    /// Whether the non-zero weights of any output channel all have the same sign.
    pub fn has_single_signed_filter(&self, compiler: &Compiler) -> bool {
        compiler.weight_cache.get_or_test(&self.weight, self.layout(), || {
            let resident = self.fetched();
            let (data, [groups, channels, taps, columns]) = resident.elements();
            let is_single_signed = |base: usize| {
                let offsets = channels.iter().flat_map(|c| taps.iter().map(move |t| base + c + t));
                let values = offsets.map(|offset| data[offset]).filter(|&value| value != 0.0);
                let mut signs = values.map(f32::is_sign_negative);
                signs.next().is_some_and(|first| signs.all(|sign| sign == first))
            };
            groups.iter().any(|group| columns.iter().any(|column| is_single_signed(group + column)))
        })
    }

    /// The weights of one channel as dense `[n, taps, groups]`.
    pub fn by_group(&self, used: impl Iterator<Item = usize> + Clone) -> Vec<f32> {
        let (data, [groups, channels, taps, ns]) = self.elements();
        let starts = ns.iter().flat_map(|n| used.clone().map(|tap| channels[0] + taps[tap] + *n));
        starts
            .flat_map(|start| groups.iter().map(move |group| start + group))
            .map(|at| data[at])
            .collect()
    }

    /// The weights of one group and tap as dense `[n, channels]`.
    pub fn by_column(&self) -> Vec<f32> {
        let this = self.fetched();
        let (data, [groups, channels, taps, ns]) = this.elements();
        let places = ns.iter().flat_map(|n| channels.iter().map(move |channel| n + channel));
        places.map(|at| data[groups[0] + taps[0] + at]).collect()
    }

    /// Numbers that tell these weights from any others within the constant.
    pub fn layout(&self) -> Vec<usize> {
        let mut layout = vec![usize::from(self.step.is_some())];
        for list in self.tables.iter().chain([&self.transforms]) {
            describe(&mut layout, list.iter().copied());
        }
        layout
    }

    /// The [`packing`](Self::packing) of all columns, which the program keeps.
    pub fn shared(&self, linker: &Linker<'_>, terms: &[(usize, usize)]) -> GemmRhs {
        self.shared_columns(linker, terms, 0..self.tables[3].len())
    }

    /// Like [`shared`](Self::shared), for some of the columns.
    pub fn shared_columns(
        &self,
        linker: &Linker<'_>,
        terms: &[(usize, usize)],
        columns: Range<usize>,
    ) -> GemmRhs {
        let packing = self.packing(linker.compiler, terms, columns);
        linker.packings.borrow_mut().push(packing.clone());
        packing.right(match self.step {
            None => LhsQuantization::PerRowDynamic,
            Some(Spacing::Known(step)) => LhsQuantization::Static(step),
            Some(Spacing::Given { numbers, .. }) => {
                let [scale_offset, zero_point_offset] =
                    numbers.map(|address| linker.at(address) as u32);
                LhsQuantization::PerTensorDynamic { scale_offset, zero_point_offset }
            }
        })
    }

    /// Like [`pack`](Self::pack), unless something still holds its result.
    pub fn packing(
        &self,
        compiler: &Compiler,
        terms: &[(usize, usize)],
        columns: Range<usize>,
    ) -> Arc<Packing> {
        let mut layout = self.layout();
        describe(&mut layout, terms.iter().map(|term| term.0));
        describe(&mut layout, terms.iter().map(|term| term.1));
        layout.extend([columns.start, columns.end]);
        compiler
            .weight_cache
            .get_or_pack(&[&self.weight], layout, || self.pack(compiler, terms, columns))
    }

    /// Filters of `taps` taps that lie `inner` apart, evaluated at [`ToomCook`]'s points and packed. A
    /// term is a channel, its first tap, and how many of the taps exist.
    pub fn at_points(
        &self,
        linker: &Linker<'_>,
        taps: usize,
        inner: usize,
        terms: Vec<[usize; 3]>,
    ) -> GemmRhs {
        let layout = [&self.layout(), terms.as_flattened(), &[taps, inner]].concat();
        GemmRhs::F32(linker.weight_cache.get_or_pack(&[&self.weight], layout, || {
            let this = self.fetched();
            let (data, [groups, channels, places, ns]) = this.elements();
            let (k, n) = (terms.len(), ns.len());
            let (mut values, mut row) = (vec![0.0; ToomCook::POINTS * k * n], vec![0.0; n]);
            for (at, &[channel, first, len]) in terms.iter().enumerate() {
                for tap in 0..len {
                    let source =
                        &data[groups[0] + channels[channel] + places[first + tap * inner]..];
                    row.iter_mut().zip(&ns).for_each(|(word, &n)| *word = source[n]);
                    for point in 0..ToomCook::POINTS {
                        let (factor, target) =
                            (ToomCook::filter_coefficient(taps, point, tap), (point * k + at) * n);
                        values[target..]
                            .iter_mut()
                            .zip(&row)
                            .for_each(|(sum, x)| *sum += factor * x);
                    }
                }
            }
            let steps =
                |count: usize, step: usize| (0..count).map(|at| at * step).collect::<Vec<_>>();
            PackedF32::new(
                linker.isa,
                &values,
                &steps(ToomCook::POINTS, k * n),
                &steps(k, n),
                &steps(n, 1),
            )
        }))
    }

    /// Some columns of the weights of these channels and taps, in the encoding that suits them.
    fn pack(
        &self,
        compiler: &Compiler,
        terms: &[(usize, usize)],
        columns: Range<usize>,
    ) -> Packing {
        let as_matrix = |[groups, channels, taps, ns]: [Vec<usize>; 4]| {
            let ks = terms.iter().map(|&(channel, tap)| channels[channel] + taps[tap]).collect();
            [groups, ks, ns[columns.clone()].to_vec()]
        };
        let this = self.fetched();
        let narrow = self.transforms.is_empty().then(|| {
            let matrix = Matrix { weight: &this.weight, tables: as_matrix(self.tables.clone()) };
            matrix.pack(compiler.isa, compiler.precision, self.step.is_some())
        });
        narrow.flatten().unwrap_or_else(|| {
            let (data, tables) = this.elements();
            let [groups, ks, ns] = as_matrix(tables);
            Packing::Wide(PackedF32::new(compiler.isa, &data, &groups, &ks, &ns).into())
        })
    }
}
