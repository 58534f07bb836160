//! The cache of shaders by their text, and of each shader's pipelines by their override constants.

use std::sync::Arc;

use pulsenn_graph::Result;
use pulsenn_graph::sync::Mutex;
use rustc_hash::FxHashMap;

use super::Gpu;
use crate::codegen::Kernel;

/// A cache with this many entries is cleared. Programs keep the pipelines that they use.
const MAX_ENTRIES: usize = 1024;

#[derive(Default)]
pub(super) struct PipelineCache(Mutex<FxHashMap<Arc<str>, Arc<Shader>>>);

struct Shader {
    wgsl: Arc<str>,
    module: wgpu::ShaderModule,
    layout: wgpu::BindGroupLayout,
    pipelines: Mutex<FxHashMap<Overrides, Arc<Pipeline>>>,
}

type Overrides = Vec<(&'static str, u32)>;

pub(crate) struct Pipeline {
    pub(super) source: ShaderSource,
    pub(super) layout: wgpu::BindGroupLayout,
    pub(super) compiled: wgpu::ComputePipeline,
}

/// What a pipeline was compiled from.
pub struct ShaderSource {
    /// The shader's text.
    pub wgsl: Arc<str>,
    /// The name and the value of each pipeline-overridable constant.
    pub overrides: Vec<(&'static str, f64)>,
}

/// The number of entries in the caches of a [`Gpu`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSizes {
    /// Distinct shader texts.
    pub shader_count: usize,
    /// Distinct pairs of a shader and its override constants.
    pub pipeline_count: usize,
}

impl Gpu {
    /// Counts the cached shaders and pipelines.
    pub fn get_cache_sizes(&self) -> CacheSizes {
        let shaders = self.pipelines.0.lock();
        let pipeline_count = shaders.values().map(|shader| shader.pipelines.lock().len()).sum();
        CacheSizes { shader_count: shaders.len(), pipeline_count }
    }

    /// Different shaders can be compiled by different threads at once.
    pub(crate) fn get_or_compile_pipeline(&self, kernel: &Kernel) -> Result<Arc<Pipeline>> {
        let cached = self.pipelines.0.lock().get(&*kernel.wgsl).cloned();
        let shader = match cached {
            Some(shader) => shader,
            None => {
                let shader = Arc::new(self.catch_errors(|| Ok(self.create_shader(kernel)))?);
                let mut shaders = self.pipelines.0.lock();
                if shaders.len() >= MAX_ENTRIES {
                    shaders.clear();
                }
                shaders.entry(shader.wgsl.clone()).or_insert(shader).clone()
            }
        };
        let mut pipelines = shader.pipelines.lock();
        if let Some(pipeline) = pipelines.get(&kernel.overrides) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.catch_errors(|| Ok(self.create_pipeline(&shader, kernel)))?);
        if pipelines.len() >= MAX_ENTRIES {
            pipelines.clear();
        }
        pipelines.insert(kernel.overrides.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn create_shader(&self, kernel: &Kernel) -> Shader {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let source = wgpu::ShaderSource::Wgsl(kernel.wgsl.as_str().into());
        let descriptor = wgpu::ShaderModuleDescriptor { label: None, source };
        // SAFETY: a kernel accesses a buffer only at an active point, whose indices are within its
        // shape, or at index 0. Indices from data are clamped first. Every loop is bounded, and no
        // divisor is zero.
        let module = unsafe {
            self.device
                .create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let buffers =
            kernel.buffers.iter().map(|buffer| Storage { read_only: !buffer.is_in_arena() });
        let error_flag = kernel.errors.first().map(|_| Storage { read_only: false });
        let make_entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let types = [Uniform].into_iter().chain(buffers).chain(error_flag);
        let entries: Vec<_> = (0..).zip(types).map(make_entry).collect();
        let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
        let layout = self.device.create_bind_group_layout(&descriptor);
        Shader { wgsl: kernel.wgsl.as_str().into(), module, layout, pipelines: Mutex::default() }
    }

    fn create_pipeline(&self, shader: &Shader, kernel: &Kernel) -> Pipeline {
        let overrides: Vec<_> =
            kernel.overrides.iter().map(|&(name, value)| (name, value.into())).collect();
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&shader.layout)],
            ..Default::default()
        });
        let compiled = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layout),
            module: &shader.module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &overrides,
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        let source = ShaderSource { wgsl: shader.wgsl.clone(), overrides };
        Pipeline { source, layout: shader.layout.clone(), compiled }
    }
}
