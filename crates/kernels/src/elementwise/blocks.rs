//! Partitions an elementwise kernel's output into blocks, and selects how each block accesses its
//! operands.

use std::collections::HashMap;
use std::ops::Range;

use super::{Elementwise, ElementwiseInput, has_constant_stride};
use crate::Isa;
use crate::index::gather::Gather;

/// 4 KiB, so that eight live values fit in a 32 KiB L1 cache.
const MAX_BLOCK_LEN: usize = 1024;
/// A row of at least this many elements is its own block, unless all inputs have constant row
/// strides.
const MIN_LONG_ROW_LEN: usize = 128;

/// How a block reads an input. `offset` is relative to the input's source.
#[derive(Clone, Copy)]
pub(super) enum InputAccess {
    /// Contiguous lines that are `line_stride` apart.
    InPlace { offset: usize, line_stride: usize },
    /// One element, broadcast to the whole block.
    Broadcast { offset: usize },
    /// Through entry `gather_index` of [`Blocks::gathers`].
    Gather { offset: usize, gather_index: usize },
}

/// How a block writes its results.
pub(super) enum OutputAccess {
    /// Directly to contiguous lines of the arena that are `line_stride` apart.
    InPlace { offset: usize, line_stride: usize },
    /// Through the scratch, to this range of [`Blocks::out_rows`].
    Rows(Range<usize>),
}

/// Part of one row, or several whole rows. A *line* is the range of one inner loop: one row if rows
/// fill a vector, and otherwise all rows concatenated. In the scratch, each line is padded to whole
/// vectors.
pub(super) struct Block {
    pub line_count: usize,
    pub line_len: usize,
    pub output: OutputAccess,
}

pub(super) struct Blocks {
    pub blocks: Vec<Block>,
    /// Shape `[blocks, inputs]`.
    pub input_accesses: Vec<InputAccess>,
    pub gathers: Vec<Gather>,
    pub out_rows: Vec<u32>,
    /// Elements per output row.
    pub n: usize,
}

/// The access pattern of one input of a block. Blocks with equal patterns share one [`Gather`].
#[derive(PartialEq, Eq, Hash)]
struct GatherPattern {
    /// Row offsets, relative to the smallest.
    rows: Vec<u32>,
    len: usize,
    stride: usize,
}

impl Blocks {
    /// `elementwise` must have at least one output element.
    pub fn new(isa: Isa, elementwise: &Elementwise) -> Self {
        let (m, n) = (elementwise.out_rows.len(), elementwise.n);
        // Whole vectors in every block but the last keep dense operands aligned.
        let lanes = isa.lanes();
        let has_regular_rows =
            |input: &ElementwiseInput| input.stride == 1 && find_row_stride(&input.rows).is_some();
        let rows_per_block = match n {
            MIN_LONG_ROW_LEN.. if !elementwise.inputs.iter().all(has_regular_rows) => 1,
            _ if n >= lanes => (MAX_BLOCK_LEN / n.next_multiple_of(lanes)).max(1),
            _ => round_down(MAX_BLOCK_LEN / n, lanes),
        };
        let (mut blocks, mut input_accesses) = (Vec::new(), Vec::new());
        let (mut gathers, mut gather_indices) =
            (Vec::new(), HashMap::<GatherPattern, usize>::new());
        for row in (0..m).step_by(rows_per_block) {
            let rows = row..m.min(row + rows_per_block);
            for column in (0..n).step_by(MAX_BLOCK_LEN) {
                let len = MAX_BLOCK_LEN.min(n - column);
                let (line_count, line_len) =
                    if n >= lanes { (rows.len(), len) } else { (1, rows.len() * len) };
                let output =
                    match find_line_stride(&elementwise.out_rows[rows.clone()], line_count, len) {
                        Some(line_stride) => OutputAccess::InPlace {
                            offset: elementwise.out_rows[row] as usize + column,
                            line_stride,
                        },
                        None => OutputAccess::Rows(rows.clone()),
                    };
                blocks.push(Block { line_count, line_len, output });
                let padded_len = if line_count > 1 { len.next_multiple_of(lanes) } else { len };
                for input in &elementwise.inputs {
                    input_accesses.push(select_input_access(
                        input,
                        rows.clone(),
                        column..column + len,
                        line_count,
                        |pattern| {
                            *gather_indices.entry(pattern).or_insert_with_key(|pattern| {
                                gathers.push(Gather::new(isa, expand_offsets(pattern, padded_len)));
                                gathers.len() - 1
                            })
                        },
                    ));
                }
            }
        }
        Self { blocks, input_accesses, gathers, out_rows: elementwise.out_rows.clone(), n }
    }
}

/// Rounds `count` down to a multiple of `step`, unless that gives zero.
fn round_down(count: usize, step: usize) -> usize {
    if count < step { count } else { count - count % step }
}

fn select_input_access(
    input: &ElementwiseInput,
    rows: Range<usize>,
    columns: Range<usize>,
    line_count: usize,
    intern_gather: impl FnOnce(GatherPattern) -> usize,
) -> InputAccess {
    let (rows, len, stride) = (&input.rows[rows], columns.len(), input.stride);
    let min_offset = *rows.iter().min().expect("a block has at least one row");
    let offset = min_offset as usize + columns.start * stride;
    if let Some(line_stride) =
        find_line_stride(rows, line_count, len).filter(|_| stride == 1 || len == 1)
    {
        InputAccess::InPlace { offset, line_stride }
    } else if (stride == 0 || len == 1) && has_constant_stride(rows, 0) {
        InputAccess::Broadcast { offset }
    } else {
        let rows = rows.iter().map(|row| row - min_offset).collect();
        InputAccess::Gather {
            offset,
            gather_index: intern_gather(GatherPattern { rows, len, stride }),
        }
    }
}

/// The stride between `rows`, if it is constant and not negative.
fn find_row_stride(rows: &[u32]) -> Option<usize> {
    let stride = rows.get(1).map_or(Some(0), |second| second.checked_sub(rows[0]))? as usize;
    has_constant_stride(rows, stride).then_some(stride)
}

/// The stride between a block's lines, if its `rows` of `len` elements can be accessed in place.
fn find_line_stride(rows: &[u32], line_count: usize, len: usize) -> Option<usize> {
    find_row_stride(rows).filter(|&line_stride| line_count == rows.len() || line_stride == len)
}

/// The element offsets of a pattern with rows of `padded_len`. Padding continues a contiguous row,
/// and repeats the last element of a strided one.
fn expand_offsets(
    GatherPattern { rows, len, stride }: &GatherPattern,
    padded_len: usize,
) -> Vec<u32> {
    let column = |j: usize| if *stride == 1 { j } else { j.min(len - 1) };
    let offset = |row: u32, j| {
        u32::try_from(row as usize + j * stride).expect("the gather offset fits in u32")
    };
    rows.iter().flat_map(|&row| (0..padded_len).map(move |j| offset(row, column(j)))).collect()
}
