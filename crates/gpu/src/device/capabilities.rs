//! The optional features and the limits of a device.

use std::time::Duration;

use pulsenn_graph::{Error, Result};
use wgpu::{CooperativeScalarType, DeviceType, Features};

use crate::ir::{BINDING_ALIGNMENT, pad_to_vector};

/// What programs may use. Results do not depend on it, apart from rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// `None` without subgroup operations. A dispatch may have smaller subgroups.
    pub max_subgroup_size: Option<usize>,
    /// The rows and columns of a cooperative matrix with `f16` operands and `f32` accumulators.
    pub cooperative_matrix_size: Option<usize>,
    /// Whether shaders have 64-bit integers, which speed up the division of indices.
    pub has_int64: bool,
    /// Whether `pack2x16float` rounds to nearest even and keeps subnormals. WGSL does not require
    /// that, so only the self-test sets it.
    pub rounds_fp16_to_even: bool,
    /// The workgroup memory of one workgroup.
    pub workgroup_bytes: usize,
    /// The approximate number of workgroups that saturates the GPU.
    pub target_workgroup_count: usize,
    /// The limit on each dimension of a grid.
    pub max_workgroups_per_dimension: usize,
    /// The limit on the storage buffers of a shader.
    pub max_storage_buffers: usize,
    /// The limit on the size of a tensor.
    pub max_binding_bytes: usize,
    /// The limit on the size of a device buffer.
    pub max_buffer_bytes: usize,
    /// The most work of one submission, in GEMM flops or their equivalent. It keeps a submission
    /// under the operating system's watchdog, which is 2 s on Windows.
    pub max_submission_cost: u64,
    /// How long to wait for one submission before the device is considered lost.
    pub submission_timeout: Duration,
}

/// Metal also has cooperative matrices, but cannot load them from the arrays of vectors that hold
/// the tiles.
fn find_cooperative_matrix_size(adapter: &wgpu::Adapter, features: Features) -> Option<usize> {
    let required =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
    if !features.contains(required) || adapter.get_info().backend != wgpu::Backend::Vulkan {
        return None;
    }
    let is_supported = |matrix: &wgpu::CooperativeMatrixProperties| {
        (matrix.ab_type, matrix.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && [matrix.n_size, matrix.k_size] == [matrix.m_size; 2]
            && [8, 16].contains(&matrix.m_size)
    };
    let matrices = adapter.cooperative_matrix_properties().into_iter().filter(is_supported);
    matrices.map(|matrix| matrix.m_size as usize).max()
}

impl Capabilities {
    /// The capabilities of a device of `adapter` that has `features` and `limits`.
    pub(super) fn detect(
        adapter: &wgpu::Adapter,
        features: Features,
        limits: &wgpu::Limits,
    ) -> Self {
        let info = adapter.get_info();
        // No graphics API reports the core count or the throughput. The workgroup counts suit the
        // largest GPUs of each type. The costs take about 0.5 s on the smallest, which reach 500
        // GFLOP/s if discrete and 70 GFLOP/s if integrated.
        let (target_workgroup_count, max_submission_cost, timeout_seconds) = match info.device_type
        {
            DeviceType::DiscreteGpu => (256, 1 << 38, 60),
            DeviceType::Cpu => (4, 1 << 32, 600),
            _ => (64, 1 << 35, 60),
        };
        let max_buffer_bytes = usize::try_from(limits.max_buffer_size).unwrap_or(usize::MAX);
        let max_buffer_bytes = max_buffer_bytes / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
        // Indices are 32-bit, and signed where they pass through padding.
        let max_binding_bytes =
            limits.max_storage_buffer_binding_size.min(i32::MAX as u64) as usize;
        Self {
            max_subgroup_size: features
                .contains(Features::SUBGROUP)
                .then_some(info.subgroup_max_size as usize),
            cooperative_matrix_size: find_cooperative_matrix_size(adapter, features),
            has_int64: features.contains(Features::SHADER_INT64),
            rounds_fp16_to_even: false,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            target_workgroup_count,
            max_workgroups_per_dimension: limits.max_compute_workgroups_per_dimension as usize,
            max_storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
            max_binding_bytes: max_binding_bytes.min(max_buffer_bytes),
            max_buffer_bytes,
            max_submission_cost,
            submission_timeout: Duration::from_secs(timeout_seconds),
        }
    }

    /// Fails if a tensor of `byte_len` bytes exceeds the size of a binding.
    pub(crate) fn check_binding_size(&self, byte_len: usize) -> Result<()> {
        check_size("a tensor", byte_len, self.max_binding_bytes)
    }

    /// Fails if `contents`, which share one device buffer of `byte_len` bytes, exceed its limit.
    pub(crate) fn check_buffer_size(&self, contents: &str, byte_len: usize) -> Result<()> {
        check_size(contents, byte_len, self.max_buffer_bytes)
    }
}

fn check_size(contents: &str, byte_len: usize, limit: usize) -> Result<()> {
    if pad_to_vector(byte_len) <= limit {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "the size of {contents}, {byte_len} bytes, exceeds this GPU's limit of {limit}: use a \
         smaller batch or length, a stream, or the CPU"
    )))
}
