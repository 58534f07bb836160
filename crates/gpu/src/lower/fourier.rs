//! Discrete Fourier transforms, as GEMMs with the DFT matrix.

use pulsenn_graph::op::Transform;
use pulsenn_graph::{DType, Tensor};

use super::Lowering;
use crate::ir::Expression;

/// The longest transform. The matrix of a real transform takes 16 MB at this length.
const MAX_TRANSFORM_LEN: usize = 2048;

/// The matrix of `transform` over `len` points. Real and imaginary parts are interleaved.
fn build_dft_matrix(transform: Transform, len: usize) -> Tensor {
    let scale = if transform.is_inverse() { 1.0 / len as f64 } else { 1.0 };
    let twiddles = transform.compute_twiddles(len);
    let ([input_bins, input_parts], [output_bins, output_parts]) = match transform {
        Transform::RealForward => ([len, 1], [len / 2 + 1, 2]),
        Transform::RealInverse => ([len / 2 + 1, 2], [len, 1]),
        _ => ([len, 2], [len, 2]),
    };
    let shape = [input_bins * input_parts, output_bins * output_parts];
    let compute_entry = |index: usize| {
        let (row, column) = (index / shape[1], index % shape[1]);
        let bin = row / input_parts;
        let (sin, cos) = twiddles[bin * (column / output_parts) % len];
        let has_conjugate = transform == Transform::RealInverse && bin > 0 && 2 * bin < len;
        [[cos, sin], [-sin, cos]][row % input_parts][column % output_parts]
            * scale
            * (1.0 + f64::from(has_conjugate))
    };
    Tensor::from_f64s(DType::F32, &shape, (0..).map(compute_entry))
}

impl Lowering<'_> {
    /// Returns `transform` of `x` over `len` points, or `None` if `len` exceeds the limit.
    pub(super) fn lower_fourier(
        &mut self,
        transform: Transform,
        len: usize,
        x: &Expression,
    ) -> Option<Expression> {
        if len > MAX_TRANSFORM_LEN {
            return None;
        }
        let matrix = Expression::from_tensor(
            self.compiler
                .dft_matrices
                .lock()
                .entry((transform, len))
                .or_insert_with(|| build_dft_matrix(transform, len)),
        );
        let (input_rank, output_shape) = match transform {
            Transform::RealForward => (1, vec![len / 2 + 1, 2]),
            Transform::RealInverse => (2, vec![len]),
            _ => (2, vec![len, 2]),
        };
        let rows_shape = [x.element_count() / matrix.shape[0], matrix.shape[0]];
        let rows = self.materialize_if_pending(x).upcast().reshape(&rows_shape);
        let shape = [&x.shape[..x.shape.len() - input_rank], &output_shape].concat();
        Some(self.lower_matmul(&rows, &matrix, false).reshape(&shape))
    }
}
