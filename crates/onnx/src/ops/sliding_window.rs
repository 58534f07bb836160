//! The window geometry and padding that convolutions and pooling operators share.

use pulsenn_graph::op::{PadMode, Reduction};
use pulsenn_graph::{Builder, Dim, Op, Result, Sign, Value, ensure};

use crate::import::{NodeContext, require_size};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Explicit,
    /// An odd total puts the extra element at the end if `upper`, and otherwise at the start.
    Same {
        upper: bool,
    },
}

/// The geometry of a convolution or pooling window. Each list has one entry for each spatial axis.
pub(super) struct SlidingWindow {
    pub kernel_shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub pads: Vec<[Dim; 2]>,
    /// Extra padding at the end, which lets the last window of `ceil_mode` fit.
    pub ceil_padding: Vec<Dim>,
    pub auto_pad: AutoPad,
}

impl SlidingWindow {
    /// Reads the strides, dilations and pads of `node`. `auto_pad` is not yet resolved.
    pub fn from_attributes(node: &NodeContext<'_>, kernel_shape: Vec<usize>) -> Result<Self> {
        let rank = kernel_shape.len();
        let pads = node.ints_attr("pads")?.map_or(vec![0; 2 * rank], <[i64]>::to_vec);
        ensure!(pads.len() == 2 * rank, "expected {} pads, got {pads:?}", 2 * rank);
        pads.iter().try_for_each(|&pad| require_size(&pad.into()).map(drop))?;
        let auto_pad = node.enum_attr(
            "auto_pad",
            &[
                ("NOTSET", AutoPad::Explicit),
                ("", AutoPad::Explicit),
                ("VALID", AutoPad::Explicit),
                ("SAME_UPPER", AutoPad::Same { upper: true }),
                ("SAME_LOWER", AutoPad::Same { upper: false }),
            ],
        )?;
        let is_explicit = matches!(node.string_attr("auto_pad")?, None | Some("" | "NOTSET"));
        ensure!(
            is_explicit || pads.iter().all(|&pad| pad == 0),
            "pads and auto_pad are mutually exclusive"
        );
        Ok(Self {
            strides: node.positive_list_attr("strides", rank)?,
            dilations: node.positive_list_attr("dilations", rank)?,
            pads: (0..rank).map(|axis| [pads[axis].into(), pads[axis + rank].into()]).collect(),
            ceil_padding: vec![0.into(); rank],
            kernel_shape,
            auto_pad,
        })
    }

    /// The window of a convolution of `x` with the weights `w`, which are `[_, _, ..kernel_shape]`.
    pub fn from_weights(
        builder: &Builder,
        node: &NodeContext<'_>,
        x: Value,
        w: Value,
    ) -> Result<Self> {
        let rank = builder.ty(x).rank();
        ensure!(
            rank > 2 && rank == builder.ty(w).rank(),
            "weights of {} do not match an input of {}",
            builder.ty(w),
            builder.ty(x)
        );
        let kernel_shape =
            builder.shape(w)[2..].iter().map(require_size).collect::<Result<Vec<_>>>()?;
        let is_consistent = node.ints_attr("kernel_shape")?.is_none()
            || node.positive_list_attr("kernel_shape", rank - 2)? == kernel_shape;
        ensure!(is_consistent, "kernel_shape does not match weights of {}", builder.ty(w));
        Self::from_attributes(node, kernel_shape)
    }

    /// Returns the input of a pooling `node`, and its window with all padding resolved.
    pub fn from_pool_node(builder: &Builder, node: &NodeContext<'_>) -> Result<(Value, Self)> {
        let (x, shape) = node.input_with_min_rank(builder, 0, 3)?;
        node.required_attr("kernel_shape", NodeContext::ints_attr)?;
        let mut window =
            Self::from_attributes(node, node.positive_list_attr("kernel_shape", shape.len() - 2)?)?
                .resolve_auto_pad(&shape);
        if node.bool_attr_or("ceil_mode", false)? && window.auto_pad == AutoPad::Explicit {
            for (axis, len) in shape[2..].iter().enumerate() {
                let ([before, after], stride) = (&window.pads[axis], window.strides[axis]);
                // The last window must start inside the input or the padding before it.
                let max_padding =
                    (window.dilated_size(axis) - after - 1).min_with(stride - 1).max_with(0);
                let required_padding =
                    (window.dilated_size(axis) - len - before - after).modulo(stride);
                // Padding that no window reads has no effect, and keeps a symbolic length simple.
                window.ceil_padding[axis] = match (required_padding.known(), max_padding.known()) {
                    (Some(required_padding), Some(max_padding)) => {
                        if required_padding <= max_padding { required_padding } else { 0 }.into()
                    }
                    _ => max_padding,
                };
            }
        }
        Ok((x, window))
    }

    /// The extent of the dilated kernel along spatial axis `axis`.
    pub fn dilated_size(&self, axis: usize) -> Dim {
        (Dim::from(self.kernel_shape[axis]) - 1) * self.dilations[axis] + 1
    }

    /// Splits `total` into the padding before and after an axis, according to `auto_pad`.
    pub fn split_padding(&self, total: Dim) -> [Dim; 2] {
        let half = total.div_floor(2);
        match self.auto_pad {
            AutoPad::Same { upper: true } => [half.clone(), total - half],
            _ => [total - &half, half],
        }
    }

    /// Computes `pads` for an input of `shape`, if `auto_pad` is `SAME_UPPER` or `SAME_LOWER`.
    pub fn resolve_auto_pad(mut self, shape: &[Dim]) -> Self {
        if self.auto_pad != AutoPad::Explicit {
            for (axis, len) in shape[2..].iter().enumerate() {
                let stride = self.strides[axis];
                let total = (len.div_ceil(stride) - 1) * stride + self.dilated_size(axis) - len;
                self.pads[axis] = self.split_padding(total.max_with(0));
                if total.known().is_none() && total.sign() != Sign::NonNegative {
                    // A constant total keeps the symbolic length simple. No window reads the
                    // excess.
                    self.pads[axis][1] = self.dilated_size(axis) - 1 - &self.pads[axis][0];
                }
            }
        }
        self
    }

    /// Pads the spatial axes of `x` with `fill`.
    pub fn pad_input(&self, builder: &mut Builder, mut x: Value, fill: f64) -> Result<Value> {
        for (axis, [before, after]) in self.pads.iter().enumerate() {
            x = builder.pad(
                x,
                axis + 2,
                before,
                after + &self.ceil_padding[axis],
                PadMode::Constant(fill),
            )?;
        }
        Ok(x)
    }

    /// Pads `x` with `fill`, and reduces each window.
    pub fn build_pool(
        &self,
        builder: &mut Builder,
        reduction: Reduction,
        x: Value,
        fill: f64,
    ) -> Result<Value> {
        let padded = self.pad_input(builder, x, fill)?;
        let window = self.kernel_shape.clone();
        let strides = self.strides.clone();
        let dilations = self.dilations.clone();
        builder.add(Op::Pool { reduction, window, strides, dilations }, &[padded])
    }
}
