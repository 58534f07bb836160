//! Matrix products and convolutions, which are one operation: for each group and output position,
//! a sum over channels and taps. Results are laid out with their channels last.

use std::rc::Rc;
use std::sync::Arc;

use pulsenn_graph::{CompactSort, Node, Op, Weight, passes};
use pulsenn_kernels::{AlignedBuffer, DepthwiseConv, DotKind, Gemm, GemmRhs, GroupOffsets};
use pulsenn_plan::{Address, Piece, View};

use super::constant_rhs::{ConstantRhs, Spacing};
use super::epilogue::FusedEpilogue;
use super::indirection::{KSegmentOffsets, Window, columns, split_groups};
use super::toom_cook::ToomCookTiling;
use super::{Lowering, buffers_of, low_precision, row_major_order, winograd};
use crate::Compiler;
use crate::link::Linker;

/// Columns that a tile covers at least. It loads its row pointers anew for each segment, which takes
/// about as long as copying one scattered element for each row.
const TILE_COLUMNS: usize = 16;
/// What a copy costs before its first element, in such loads.
const COPY_START: usize = 256;
/// Terms this many words apart each take a cache line, so a left operand that several panels read
/// is copied with its channels last.
const FAR_STRIDE: usize = 16;
/// Rows and columns from which that copy pays.
const MANY: usize = 64;

/// A right operand `[groups, channels, taps, n]`.
pub(super) enum Operand {
    ConstantRhs(ConstantRhs),
    /// With the spacing of the left operand, if that was quantized to bytes.
    View(View, Option<Spacing>),
}

/// The same before linking.
enum Weights {
    ConstantRhs(ConstantRhs),
    Arena(Vec<Address>),
}

/// The start of every column for each row, row by row.
fn row_table(linker: &Linker<'_>, columns: &[KSegmentOffsets], rows: usize) -> Vec<u32> {
    (0..rows)
        .flat_map(|row| columns.iter().map(move |column| linker.at(column.starts[row]) as u32))
        .collect()
}

impl Lowering<'_> {
    pub(super) fn lower_gemm(&mut self, node: &Node) -> bool {
        if self.lower_dynamic_quantized_gemm(node).is_some() {
            return true;
        }
        let (a, b, shape) =
            (self.view(node.inputs[0]), self.view(node.inputs[1]), self.shape(node.outputs[0]));
        let spacing =
            passes::find_quantization_scale(self.graph, node.inputs[0]).map(Spacing::Known);
        let (result, step) = match &node.op {
            Op::Conv { strides, dilations, groups } => {
                self.convolve(a, b, &shape, [strides, dilations], *groups, spacing)
            }
            _ => self.multiply(a, b, &shape, spacing),
        };
        self.set_fusable(node.outputs[0], result, step);
        true
    }

    fn convolve(
        &mut self,
        x: View,
        w: View,
        shape: &[usize],
        [strides, dilations]: [&[usize]; 2],
        groups: usize,
        spacing: Option<Spacing>,
    ) -> (View, usize) {
        let (channels, filters, rank) = (w.shape[1], w.shape[0] / groups, shape.len());
        let mut windows = vec![Window { outputs: shape[0], stride: 1, taps: 1, dilation: 1 }];
        windows.extend((2..rank).map(|axis| Window {
            outputs: shape[axis],
            stride: strides[axis - 2],
            taps: w.shape[axis],
            dilation: dilations[axis - 2],
        }));
        let swap: Vec<_> = [1, 0].into_iter().chain(2..rank).collect();
        let x = x.transpose(&swap);
        let left = x.regroup(0..1, &[groups, channels]).unwrap_or_else(|| {
            let order: Vec<_> = (1..rank).chain([0]).collect();
            let copy = self.copy(&x, &order, 1);
            self.reshape(&copy, &[&[groups, channels], &x.shape[1..]].concat(), 1)
        });
        let right =
            self.reshape(&w, &[groups, filters, channels, w.shape[2..].iter().product()], 1);
        let (result, step) = self.contract(
            left,
            &windows,
            Operand::View(right.transpose(&[0, 2, 3, 1]), spacing),
            0,
        );
        let merged = self.reshape(&result, &[&[shape[1], shape[0]], &shape[2..]].concat(), 1);
        (merged.transpose(&swap), step)
    }

    pub(super) fn multiply(
        &mut self,
        a: View,
        b: View,
        shape: &[usize],
        spacing: Option<Spacing>,
    ) -> (View, usize) {
        let (rows, last) = (shape.len() - 2, shape.len() - 1);
        let is_unit =
            |view: &View, axis: usize| view.shape[axis] > 1 && view.stride(&[axis], 1) == Some(1);
        let swaps = self.weights_of(&b).is_none()
            && (self.weights_of(&a).is_some() || (!is_unit(&b, last) && is_unit(&a, rows)));
        let swap: Vec<_> =
            (0..rows).chain(if swaps { [last, rows] } else { [rows, last] }).collect();
        let (a, b) = if swaps { (b.transpose(&swap), a.transpose(&swap)) } else { (a, b) };

        // Stacked axes along which the right operand stays the same are just more rows.
        let (grouped, mut free): (Vec<_>, Vec<_>) = (0..rows).partition(|&axis| b.shape[axis] > 1);
        let right = b.transpose(&[grouped.as_slice(), &free, &[rows, last]].concat());
        free.push(rows);
        let order = [grouped.as_slice(), &[last], &free].concat();
        let left = a.expand(&[&shape[..rows], &a.shape[rows..]].concat()).transpose(&order);
        let (groups, rest) = left.shape.split_at(grouped.len());
        let (count, k, n) = (groups.iter().product(), rest[0], b.shape[last]);
        let windows: Vec<_> = rest[1..]
            .iter()
            .map(|&outputs| Window { outputs, stride: 1, taps: 1, dilation: 1 })
            .collect();
        let operands = (
            self.reshape(&left, &[&[count], rest].concat(), 1),
            self.reshape(&right, &[count, k, 1, n], 1),
        );
        let (result, step) = self.contract(
            operands.0,
            &windows,
            Operand::View(operands.1, spacing.filter(|_| !swaps)),
            0,
        );
        let result = self.reshape(&result, &[groups, &[n], &rest[1..]].concat(), 1);
        let mut back = row_major_order(order.len());
        back.compact_sort_by_key(|&at| order[at]);
        (result.transpose(&back).transpose(&swap), step)
    }

    /// The weight and piece of a view that is all of one constant.
    pub(super) fn weights_of<'v>(&self, view: &'v View) -> Option<(Weight, &'v Piece)> {
        let piece = view.whole()?;
        Some((self.weight_of(piece.buffer)?.clone(), piece))
    }

    /// Contracts `[groups, channels, spatial..]` with `[groups, channels, taps, n]`. Returns
    /// `[groups, n, spatial..]` and the step. `depth` counts the Winograd transforms around it.
    pub(super) fn contract(
        &mut self,
        left: View,
        windows: &[Window],
        mut right: Operand,
        depth: usize,
    ) -> (View, usize) {
        if let Operand::View(view, spacing) = &right
            && let Some((weight, piece)) = self.weights_of(view)
        {
            right = Operand::ConstantRhs(ConstantRhs::new(weight, spacing.clone(), piece));
        }
        let sizes = match &right {
            Operand::ConstantRhs(filters) => filters.shape(),
            Operand::View(view, _) => [0, 1, 2, 3].map(|axis| view.shape[axis]),
        };
        if let Operand::ConstantRhs(filters) = &right
            && !self.prefers_low_precision(filters, windows, depth)
        {
            match (winograd::axis(windows, sizes, depth), ToomCookTiling::choose(windows, sizes)) {
                (None, None) => {}
                // A transform mixes neighbouring positions, so its rounding error is relative to the
                // largest of them. That can make a sum of non-negative terms negative.
                _ if depth == 0
                    && self.needs_exact_sign
                    && filters.has_single_signed_filter(self.compiler) => {}
                (axis, Some(cut))
                    if axis.is_none() || winograd::prefers_toom_cook(windows, sizes) =>
                {
                    return self.toom(left, windows, filters.clone(), cut);
                }
                (Some(axis), _) => {
                    return self.winograd(left, windows, filters.clone(), axis, depth);
                }
                _ => {}
            }
        }
        let mut order: Vec<_> =
            left.order().into_iter().filter_map(|axis| axis.checked_sub(2)).collect();
        order.compact_sort_by_key(|&axis| windows[axis].outputs != 1);
        let (groups, n) = (sizes[0], sizes[3]);
        let is_depthwise =
            left.shape[1] == 1 && groups > n && matches!(right, Operand::ConstantRhs(_));
        let shape: Vec<_> =
            [groups, n].into_iter().chain(windows.iter().map(|window| window.outputs)).collect();
        let layout =
            |last: [usize; 2]| order.iter().map(|axis| axis + 2).chain(last).collect::<Vec<_>>();
        let (_, result) =
            self.allocate(&shape, &layout(if is_depthwise { [1, 0] } else { [0, 1] }), 1);
        let fused_epilogue = FusedEpilogue {
            is_gemm: true,
            rows: result.count() / (groups * n),
            columns: groups * n,
            ..FusedEpilogue::default()
        };

        let read = |this: &Self, left: &View| {
            this.is_in_arena(left).then_some(())?;
            (!is_depthwise || left.stride(&[0], 1) == Some(1)).then_some(())?;
            let (offsets, first) = split_groups(left)?;
            Some((offsets, columns(&first, windows, &order, !is_depthwise)))
        };
        let is_quick = |(_, columns): &(_, Vec<KSegmentOffsets>)| {
            // In a dense copy, the neighbouring taps of the innermost axis make one segment.
            let inner = order.last().map(|&axis| windows[axis]);
            let joined =
                inner.filter(|window| window.dilation == 1 && (groups == 1 || sizes[1] == 1));
            let least = sizes[2] / joined.map_or(1, |window| window.taps);
            let loads = columns.len().saturating_sub(least)
                * fused_epilogue.rows
                * groups
                * n.div_ceil(TILE_COLUMNS);
            let is_far = |column: &KSegmentOffsets| {
                column.segment.len > 1 && column.segment.stride >= FAR_STRIDE
            };
            is_depthwise
                || left.contiguous(&layout([0, 1]), 1).is_some()
                || !(loads > left.count() + COPY_START
                    || (fused_epilogue.rows >= MANY && n > MANY && columns.iter().any(is_far)))
        };
        let (left, (offsets, columns)) = match read(self, &left).filter(is_quick) {
            Some(tables) => (left, tables),
            None => {
                let copy = self.copy(&left, &layout([0, 1]), 1);
                let tables = read(self, &copy).expect("a dense operand can be read");
                (copy, tables)
            }
        };
        if !left.is_covered() {
            let span = columns
                .iter()
                .map(|column| column.segment.len * column.segment.stride)
                .max()
                .unwrap_or(0);
            self.need_zeros(
                offsets.iter().max().map_or(0, |&offset| offset as usize) + span.max(1),
            );
        }
        let start = result.pieces[0].address(0);
        let step = match right {
            Operand::ConstantRhs(filters) if is_depthwise => {
                self.depthwise(columns, &filters, start)
            }
            _ => self.lower_dense_gemm(offsets, columns, right, sizes, start),
        };
        let entry = self.step(step);
        entry.info.kernel += &format!(" by {} rows", fused_epilogue.rows);
        entry.info.flops *= fused_epilogue.rows as u64;
        entry.buffers.extend(buffers_of([&left, &result]));
        entry.fused_epilogue = Some(fused_epilogue);
        (result, step)
    }

    /// Whether narrow products are the better way to save multiplications.
    fn prefers_low_precision(
        &self,
        filters: &ConstantRhs,
        windows: &[Window],
        depth: usize,
    ) -> bool {
        let Compiler { isa, precision, .. } = *self.compiler;
        let [_, channels, taps, n] = filters.shape();
        match low_precision::dot(isa, precision, filters.is_quantized(), [channels * taps, n]) {
            Some(DotKind::I16x2) => filters.is_quantized(),
            Some(DotKind::I8x4 | DotKind::I8x4ReducedRange) => true,
            // One transform saves no more, and its weights take four times the bytes.
            Some(DotKind::Bf16x2) => depth == 0 && winograd::is_single(windows, filters.shape()),
            None => false,
        }
    }

    /// One pass for each of a channel's filters.
    fn depthwise(
        &mut self,
        columns: Vec<KSegmentOffsets>,
        right: &ConstantRhs,
        start: Address,
    ) -> usize {
        let ([channels, _, _, filters], taps) = (right.shape(), columns.len());
        let weights = right.by_group(columns.iter().map(|column| column.terms[0].1));
        self.push(
            format!("depthwise {taps} taps of {channels}"),
            2 * taps * channels,
            [],
            move |linker, fused_epilogue| {
                let fused_epilogue = fused_epilogue.unwrap_or_default();
                let pass = |filter: usize| {
                    let first = linker.at(start) + filter * channels;
                    let kernel = DepthwiseConv {
                        channels,
                        taps,
                        indirection: row_table(linker, &columns, fused_epilogue.rows),
                        out_rows: (0..fused_epilogue.rows)
                            .map(|row| (first + row * fused_epilogue.columns) as u32)
                            .collect(),
                        weights: Arc::new(AlignedBuffer::from_slice(
                            &weights[filter * taps * channels..][..taps * channels],
                        )),
                        epilogue: fused_epilogue
                            .epilogue(linker, filter * channels..(filter + 1) * channels),
                    };
                    kernel.build(linker.isa).into()
                };
                (0..filters).map(pass).collect()
            },
        )
    }

    fn lower_dense_gemm(
        &mut self,
        left_offsets: Vec<u32>,
        columns: Vec<KSegmentOffsets>,
        right: Operand,
        [groups, _, taps, n]: [usize; 4],
        start: Address,
    ) -> usize {
        let terms: Vec<_> =
            columns.iter().flat_map(|column| column.terms.iter().copied()).collect();
        let (weights, right_offsets, buffers) = match right {
            Operand::ConstantRhs(filters) => {
                (Weights::ConstantRhs(filters), vec![0; groups], Vec::new())
            }
            Operand::View(right, _) => {
                let usable = split_groups(&right)
                    .filter(|_| self.is_in_arena(&right) && right.stride(&[3], 1) == Some(1));
                let (offsets, first) = usable.unwrap_or_else(|| {
                    let copy = self.copy(&right, &row_major_order(4), 1);
                    split_groups(&copy).expect("a dense operand has even groups")
                });
                if !first.is_covered() {
                    self.need_zeros(offsets.iter().max().map_or(0, |&offset| offset as usize) + n);
                }
                let starts = first.starts(&[1, 2]);
                let rows =
                    terms.iter().map(|&(channel, tap)| starts[channel * taps + tap]).collect();
                (Weights::Arena(rows), offsets, buffers_of([&first]))
            }
        };
        let k = terms.len();
        let name = format!("gemm {groups}x{k}x{n} in {} segments", columns.len());
        let columns = Rc::<[KSegmentOffsets]>::from(columns);
        let linear = match &weights {
            Weights::ConstantRhs(filters) if groups == 1 => self.linear(filters, &columns),
            _ => None,
        };
        let step = self.push(name, 2 * groups * k * n, buffers, move |linker, fused_epilogue| {
            let fused_epilogue = fused_epilogue.unwrap_or_default();
            let right = match weights {
                Weights::Arena(rows) => GemmRhs::Arena { rows: linker.table(&rows) },
                Weights::ConstantRhs(filters) => filters.shared(linker, &terms),
            };
            let group = |g: usize| GroupOffsets {
                lhs: left_offsets[g],
                rhs: right_offsets[g],
                out: (g * n) as u32,
            };
            let kernel = Gemm {
                n,
                segments: columns.iter().map(|column| column.segment).collect(),
                indirection: row_table(linker, &columns, fused_epilogue.rows),
                out_rows: (0..fused_epilogue.rows)
                    .map(|row| (linker.at(start) + row * fused_epilogue.columns) as u32)
                    .collect(),
                groups: (0..groups).map(group).collect(),
                rhs: right,
                epilogue: fused_epilogue.epilogue(linker, 0..fused_epilogue.columns),
            };
            vec![kernel.build(linker.isa).into()]
        });
        self.step(step).linear = linear;
        step
    }
}
