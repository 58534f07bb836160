//! Generates WGSL from the dispatch IR.
//!
//! A shader's text depends on the structure of its expressions, and on which of their sizes are
//! multiples of four. Sizes, strides and constants are uniform parameters, so one shader serves
//! many shapes.

mod arithmetic;
mod builder;
mod expression;
mod indexing;
mod kernels;
mod library;
mod memory;

use pulsenn_graph::Error;

pub(crate) use self::arithmetic::is_op_supported;
pub(crate) use self::kernels::generate_kernel;
use crate::ir::Buffer;

/// The uniform parameters that linking fills in: the width of the grid, the end of the workgroup
/// range, the code of the first run-time error, and the start of the workgroup range.
pub(crate) const HEADER_LEN: usize = 4;

/// A shader, with the arguments of one dispatch of it.
pub(crate) struct Kernel {
    pub stats: KernelStats,
    pub wgsl: String,
    /// The values of the pipeline-overridable constants.
    pub overrides: Vec<(&'static str, u32)>,
    /// The uniform buffer at binding 0. It starts with [`HEADER_LEN`] placeholders.
    pub parameters: Vec<u32>,
    /// The storage buffers from binding 1 on.
    pub buffers: Vec<Buffer>,
    /// The error of each run-time check. If there is any, the error flag is the last binding.
    pub errors: Vec<Error>,
}

pub(crate) struct KernelStats {
    /// The name in profiles.
    pub name: String,
    pub flops: u64,
    /// The estimated duration, in the unit of `Capabilities::max_submission_cost`.
    pub cost: u64,
    pub workgroup_count: usize,
}
