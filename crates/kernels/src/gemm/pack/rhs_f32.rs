//! Constant `f32` weights, prepacked into panels in the order that the microkernels read them.

use std::ops::Range;

use crate::cpu_info::dispatch_isa;
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Isa};

/// Panels of one vector need twice the loads per FMA of wide ones, so they are used only if
/// skipping their zero rows shrinks the weights by this factor.
const MIN_SPARSE_SAVING: usize = 2;

/// A range of columns of one group, stored as rows that are zero-padded to whole vectors.
#[derive(Clone, Debug)]
pub(crate) struct Panel {
    pub group: usize,
    pub columns: Range<usize>,
    /// The rows that are stored. All others are zero.
    pub k_range: Range<usize>,
    /// The offset of the first stored row.
    pub offset: usize,
}

impl Panel {
    /// Elements per stored row.
    pub fn stride(&self, lanes: usize) -> usize {
        self.columns.len().next_multiple_of(lanes)
    }
}

/// Prepacked `f32` weights for a [`Gemm`](crate::gemm::Gemm) with any number of rows.
#[derive(Debug)]
pub struct PackedF32 {
    pub(crate) isa: Isa,
    /// `[groups, k, n]`.
    pub(crate) shape: [usize; 3],
    pub(crate) panels: Vec<Panel>,
    pub(crate) data: AlignedBuffer,
}

impl PackedF32 {
    /// Packs the weights whose element `(g, k, n)` is `weights[group_offsets[g] + k_offsets[k] +
    /// n_offsets[n]]`.
    ///
    /// # Panics
    /// If an offset is out of range for `weights`.
    pub fn new(
        isa: Isa,
        weights: &[f32],
        group_offsets: &[usize],
        k_offsets: &[usize],
        n_offsets: &[usize],
    ) -> PackedF32 {
        let lanes = isa.lanes();
        let plan_panels = |max_vectors: usize| {
            let (mut panels, mut offset) = (Vec::new(), 0);
            for (group, &base) in group_offsets.iter().enumerate() {
                for columns in split_columns(n_offsets.len(), lanes, max_vectors) {
                    let is_nonzero = |k: &usize| {
                        n_offsets[columns.clone()].iter().any(|n| weights[base + k + n] != 0.0)
                    };
                    let start = k_offsets.iter().position(is_nonzero).unwrap_or(0);
                    let end = k_offsets
                        .iter()
                        .rposition(is_nonzero)
                        .map_or(0, |last_lanes| last_lanes + 1);
                    let panel = Panel { group, columns, k_range: start..end, offset };
                    offset += panel.k_range.len() * panel.stride(lanes);
                    panels.push(panel);
                }
            }
            (panels, offset)
        };
        let (wide, wide_len) = plan_panels(panel_vectors(isa));
        let (narrow, narrow_len) = plan_panels(1);
        let (panels, len) = if narrow_len * MIN_SPARSE_SAVING <= wide_len {
            (narrow, narrow_len)
        } else {
            (wide, wide_len)
        };

        let mut data = AlignedBuffer::zeroed_for_weights(len);
        for panel in &panels {
            let n_offsets = &n_offsets[panel.columns.clone()];
            let is_contiguous = n_offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
            let rows = data[panel.offset..].chunks_exact_mut(panel.stride(lanes));
            for (row, k) in rows.zip(&k_offsets[panel.k_range.clone()]) {
                let source = &weights[group_offsets[panel.group] + k..];
                if is_contiguous {
                    row[..n_offsets.len()]
                        .copy_from_slice(&source[n_offsets[0]..][..n_offsets.len()]);
                } else {
                    row.iter_mut().zip(n_offsets).for_each(|(value, &n)| *value = source[n]);
                }
            }
        }
        PackedF32 {
            isa,
            shape: [group_offsets.len(), k_offsets.len(), n_offsets.len()],
            panels,
            data,
        }
    }

    /// The size of the packed weights.
    pub fn size_in_bytes(&self) -> usize {
        size_of_val::<[f32]>(&self.data)
    }
}

/// Vectors per row of a full panel.
pub(crate) fn panel_vectors(isa: Isa) -> usize {
    dispatch_isa!(isa, S => S::PANEL_VECTORS)
}

/// Splits `n` columns evenly into the fewest panels of at most `max_vectors`. If that is 2, an odd
/// vector is merged into an adjacent panel, since a panel of one vector is bound by its loads.
pub(crate) fn split_columns(
    n: usize,
    lanes: usize,
    max_vectors: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let vector_count = n.div_ceil(lanes);
    let panel_count = if max_vectors == 2 && vector_count > 1 {
        vector_count / 2
    } else {
        vector_count.div_ceil(max_vectors)
    };
    let boundary =
        move |panel: usize| n.min((panel * vector_count).div_ceil(panel_count.max(1)) * lanes);
    (0..panel_count).map(move |panel| boundary(panel)..boundary(panel + 1))
}
