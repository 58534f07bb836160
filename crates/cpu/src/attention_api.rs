//! Attention and its gradients as programs of their own, on dense `F32` ports.

use pulsenn_graph::op::Band;
use pulsenn_graph::{Origin, Result, Tensor, TensorView};
use pulsenn_kernels::{
    Attention, AttentionBias, AttentionGradients, KvSegment, Source, StridedRows, ZeroedRows,
};
use pulsenn_plan::{Address, Buffer};

use crate::link::{self, Linker, MAX_ARENA_LEN, make_arena_limit_error};
use crate::lower::{Lowered, Memory, Step, Storage};
use crate::{Arena, Compiler, Precision, StepInfo, element_storage};

/// Tensors, and the rows of the gradients of keys and values, start on cache lines of this many elements.
const CACHE_LINE_LEN: usize = 16;

/// The operands of attention, which the caller has checked against each other.
#[derive(Clone, Copy)]
pub struct AttentionCall<'a> {
    /// Queries `[batch, heads, query_count, qk_head_dim]`, keys
    /// `[batch, groups, key_count, qk_head_dim]` and values
    /// `[batch, groups, key_count, v_head_dim]`, none of them empty.
    pub operands: [TensorView<'a>; 3],
    /// `Bool`s that are true for visible keys, or biases. Of the four axes of the scores,
    /// the first three may have size 1.
    pub mask: Option<TensorView<'a>>,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// The keys that each query may see.
    pub band: Band,
}

/// Assigns offsets in the single buffer of a call.
#[derive(Default)]
struct BufferLayout {
    len: usize,
}

impl BufferLayout {
    fn allocate(&mut self, len: usize) -> usize {
        let start = self.len;
        self.len = start.saturating_add(len.next_multiple_of(CACHE_LINE_LEN));
        start
    }
}

impl Compiler {
    /// Without `saved`, gives the result and the log-sum-exp of each query. With those two and the
    /// result's gradient, gives the gradients of the operands.
    pub fn attend(
        &self,
        arena: &mut Arena,
        call: &AttentionCall<'_>,
        saved: Option<[TensorView<'_>; 3]>,
    ) -> Result<Vec<Tensor>> {
        let [q, k, v] = call.operands;
        let [batch, heads, query_count, qk_head_dim] = [0, 1, 2, 3].map(|axis| q.shape()[axis]);
        let [groups, key_count, v_head_dim] = [1, 2, 3].map(|axis| v.shape()[axis]);
        let (rows, kv_matrix_count, heads_per_kv_head) =
            (batch * heads * query_count, batch * groups, heads / groups);
        let count_elements = |tensor: TensorView<'_>| tensor.shape().iter().product::<usize>();
        let row_strides = [qk_head_dim, v_head_dim].map(|len| len.next_multiple_of(CACHE_LINE_LEN));

        let mut layout = BufferLayout::default();
        let operand_offsets = call.operands.map(|tensor| layout.allocate(count_elements(tensor)));
        let [out, log_sums] = [rows * v_head_dim, rows].map(|len| layout.allocate(len));
        let mask = call.mask.map(|mask| (mask, layout.allocate(count_elements(mask))));
        let gradient_offsets = saved.map(|_| {
            let sizes = [
                rows * v_head_dim,
                rows * qk_head_dim,
                kv_matrix_count * key_count * row_strides[0],
                kv_matrix_count * key_count * row_strides[1],
            ];
            sizes.map(|len| layout.allocate(len))
        });
        if layout.len > MAX_ARENA_LEN {
            return Err(make_arena_limit_error(layout.len));
        }

        // The buffer is the first of the arena, so offsets within it are the kernels' own.
        let make_row_table = |start: usize, shape: [usize; 3], len: usize| -> Vec<u32> {
            let entry = |row: usize| {
                let (group, query) = (
                    row / (query_count * heads_per_kv_head),
                    row / heads_per_kv_head % query_count,
                );
                let index = [
                    group / groups,
                    group % groups * heads_per_kv_head + row % heads_per_kv_head,
                    query,
                ];
                let flat_index = (0..3).fold(0, |flat_index, axis| {
                    flat_index * shape[axis] + index[axis] % shape[axis]
                });
                (start + flat_index * len) as u32
            };
            (0..rows).map(entry).collect()
        };
        let make_dense_table =
            |start: usize, len: usize| make_row_table(start, [batch, heads, query_count], len);
        let make_strided = |start: usize, stride: usize| StridedRows {
            group_offsets: (0..kv_matrix_count)
                .map(|group| (start + group * key_count * stride) as u32)
                .collect(),
            row_stride: stride,
        };
        let attention = Attention {
            qk_head_dim,
            v_head_dim,
            heads_per_group: heads_per_kv_head,
            visible_keys: (0..query_count)
                .map(|query| call.band.key_range(query, key_count))
                .collect(),
            scale: call.scale,
            softcap: None,
            bias: mask.map(|(mask, start)| AttentionBias {
                source: Source::Arena,
                row_offsets: make_row_table(
                    start,
                    [0, 1, 2].map(|axis| mask.shape()[axis]),
                    key_count,
                ),
            }),
            mask_threshold: f32::NEG_INFINITY,
            zeroed_rows: ZeroedRows::FullyMasked,
            query_rows: make_dense_table(operand_offsets[0], qk_head_dim),
            kv_segments: vec![KvSegment {
                len: key_count,
                keys: make_strided(operand_offsets[1], qk_head_dim),
                values: make_strided(operand_offsets[2], v_head_dim),
            }],
            out_rows: make_dense_table(out, v_head_dim),
            log_sum_exp_offsets: Some(make_dense_table(log_sums, 1)),
        };
        let gradients = gradient_offsets.map(|[out, queries, keys, values]| AttentionGradients {
            d_out_rows: make_dense_table(out, v_head_dim),
            d_query_rows: make_dense_table(queries, qk_head_dim),
            d_keys: make_strided(keys, row_strides[0]),
            d_values: make_strided(values, row_strides[1]),
        });
        let quantized_offset = (self.precision == Precision::Int8)
            .then(|| layout.allocate(attention.quantized_kv_len()));

        let flops =
            (2 * rows as u64).saturating_mul((key_count * (qk_head_dim + v_head_dim)) as u64);
        let build = move |linker: &Linker<'_>, _| {
            let kernels = attention.build_with(linker.isa, quantized_offset, gradients);
            kernels.into_iter().map(Into::into).collect()
        };
        let info = StepInfo {
            kernel: "attention".into(),
            origin: Origin::default(),
            flops,
            reference: false,
        };
        let start = Address { buffer: Buffer(1), offset: 0 };
        let lowered = Lowered {
            memory: vec![
                Memory { storage: Storage::Cleared, words: 0 },
                Memory { storage: Storage::Input, words: layout.len },
            ],
            steps: vec![Step {
                info,
                buffers: vec![start.buffer],
                fused_epilogue: None,
                linear: None,
                is_rnn: false,
                build: Box::new(build),
            }],
            inputs: vec![(start, layout.len.saturating_mul(size_of::<f32>()))],
            outputs: Vec::new(),
            states: Vec::new(),
        };
        let program = link::link(self, lowered, self.pool.clone())?;

        program.init_arena(arena);
        let elements: &mut [f32] = bytemuck::cast_slice_mut(program.get_input_mut(arena, 0));
        let saved = saved.zip(gradient_offsets).map(|(saved, gradient_offsets)| {
            saved.into_iter().zip([out, log_sums, gradient_offsets[0]])
        });
        for (tensor, start) in call
            .operands
            .into_iter()
            .zip(operand_offsets)
            .chain(mask)
            .chain(saved.into_iter().flatten())
        {
            element_storage::encode_elements(
                tensor.dtype(),
                tensor.bytes(),
                &mut elements[start..][..count_elements(tensor)],
            );
        }
        if let Some((mask, start)) = mask {
            for element in &mut elements[start..][..count_elements(mask)] {
                let bias = if mask.dtype().is_float() {
                    *element
                } else {
                    (1.0 - *element) * pulsenn_graph::op::Attention::MASK_THRESHOLD
                };
                *element = if bias <= pulsenn_graph::op::Attention::MASK_THRESHOLD {
                    f32::NEG_INFINITY
                } else {
                    bias
                };
            }
        }
        program.run(arena)?;

        let elements: &[f32] = bytemuck::cast_slice(program.get_input_mut(arena, 0));
        let read_tensor = |shape: &[usize], start: usize, row_stride: usize| {
            let mut tensor = Tensor::zeros(q.dtype(), shape);
            let output_rows = tensor.bytes_mut().chunks_mut(shape[3] * q.dtype().size());
            for (output_row, row) in output_rows.zip(elements[start..].chunks(row_stride)) {
                element_storage::decode_elements(q.dtype(), row, output_row);
            }
            tensor
        };
        Ok(match gradient_offsets {
            Some([_, queries, keys, values]) => vec![
                read_tensor(q.shape(), queries, qk_head_dim),
                read_tensor(k.shape(), keys, row_strides[0]),
                read_tensor(v.shape(), values, row_strides[1]),
            ],
            None => vec![
                read_tensor(&[batch, heads, query_count, v_head_dim], out, v_head_dim),
                Tensor::new(&[batch, heads, query_count], &elements[log_sums..][..rows])?,
            ],
        })
    }
}
