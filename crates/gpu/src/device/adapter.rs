//! Opens an adapter, and converts its failures to errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use pulsenn_graph::Result;
use pulsenn_graph::sync::Mutex;
use wgpu::{DeviceType, Features};

use super::pipeline_cache::PipelineCache;
use super::{Capabilities, device_error};
use crate::self_test::verify_capabilities;

/// The environment variable that permits an adapter which runs on the CPU.
const SOFTWARE_GPU_VARIABLE: &str = "PULSENN_SOFTWARE_GPU";

/// An open device, with its compiled shaders.
pub struct Gpu {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pipelines: PipelineCache,
    /// Set once the device no longer works.
    pub(super) loss_reason: Arc<OnceLock<String>>,
    reported_capabilities: Capabilities,
    verified_capabilities: OnceLock<Capabilities>,
    name: String,
}

/// Prefers a discrete adapter to an integrated one, and any hardware to software.
fn select_adapter() -> Result<wgpu::Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Err(device_error("this platform has no Vulkan, Metal or DirectX: use the CPU"));
    }
    let descriptor = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let instance = wgpu::Instance::new(descriptor.with_env());
    let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    let get_rank = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    };
    let adapter = adapters.into_iter().min_by_key(get_rank).ok_or_else(|| {
        device_error("no GPU adapter was found: install a Vulkan, Metal or DirectX 12 driver, or use the CPU")
    })?;
    let info = adapter.get_info();
    let allows_software = std::env::var_os(SOFTWARE_GPU_VARIABLE).is_some_and(|value| value == "1");
    if info.device_type == DeviceType::Cpu && !allows_software {
        return Err(device_error(format!(
            "the only GPU adapter, {}, is software and slower than the CPU: set \
             {SOFTWARE_GPU_VARIABLE}=1 to use it",
            info.name
        )));
    }
    Ok(adapter)
}

impl Gpu {
    /// The process's shared device. The first call opens it, as does a call after it is lost.
    pub fn get_shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Option<Arc<Gpu>>> = Mutex::new(None);
        let mut shared = SHARED.lock();
        match shared.as_ref().filter(|gpu| gpu.loss_reason.get().is_none()) {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(shared.insert(Self::open()?).clone()),
        }
    }

    /// Opens the best adapter. A self-test disables each optional feature that gives a wrong result.
    ///
    /// # Errors
    /// If there is no adapter, or only a software one and `PULSENN_SOFTWARE_GPU` is not 1.
    pub fn open() -> Result<Arc<Self>> {
        let adapter = select_adapter()?;
        let optional_features = Features::SUBGROUP
            | Features::SHADER_F16
            | Features::SHADER_INT64
            | Features::TIMESTAMP_QUERY
            | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
        let features = adapter.features() & optional_features;
        // A driver may list cooperative matrices and still refuse them, as lavapipe does at some
        // subgroup sizes.
        let gpu = Self::open_device(&adapter, features, adapter.limits()).or_else(|_| {
            let features = features - Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
            Self::open_device(&adapter, features, adapter.limits())
        })?;
        let verified = verify_capabilities(&gpu);
        gpu.verified_capabilities.get_or_init(|| verified);
        Ok(gpu)
    }

    /// As [`open`](Self::open), with WebGPU's default limits and no optional feature.
    pub fn open_with_default_limits() -> Result<Arc<Self>> {
        let adapter = select_adapter()?;
        let limits = wgpu::Limits::defaults().or_worse_values_from(&adapter.limits());
        Self::open_device(&adapter, Features::empty(), limits)
    }

    fn open_device(
        adapter: &wgpu::Adapter,
        features: Features,
        limits: wgpu::Limits,
    ) -> Result<Arc<Self>> {
        let (info, defaults) = (adapter.get_info(), wgpu::Limits::defaults());
        let name = format!("{} ({:?})", info.name, info.backend);
        let get_compute_limits = |limits: &wgpu::Limits| {
            [
                ("threads per workgroup", limits.max_compute_invocations_per_workgroup),
                ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size),
                ("storage buffers", limits.max_storage_buffers_per_shader_stage),
            ]
        };
        for ((unit, actual), (_, required)) in
            get_compute_limits(&limits).into_iter().zip(get_compute_limits(&defaults))
        {
            if actual < required {
                return Err(device_error(format!(
                    "{name} has {actual} {unit}, but the kernels need {required}"
                )));
            }
        }
        let reported_capabilities = Capabilities::detect(adapter, features, &limits);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // SAFETY: the only experimental feature is cooperative matrices. Kernels use a shape that
            // the adapter lists, in uniform control flow and within their workgroup arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        // wgpu panics if the driver refuses a feature that it listed.
        let request = AssertUnwindSafe(|| pollster::block_on(adapter.request_device(&descriptor)));
        let (device, queue) = catch_unwind(request)
            .map_err(|_| {
                device_error(format!("cannot open {name}: the driver refused {features:?}"))
            })?
            .map_err(|error| device_error(format!("cannot open {name}: {error}")))?;

        let loss_reason = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (loss_reason.clone(), loss_reason.clone());
        device.set_device_lost_callback(move |reason, message| {
            drop(on_loss.set(format!("{reason:?} {message}")))
        });
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        Ok(Arc::new(Self {
            device,
            queue,
            pipelines: PipelineCache::default(),
            loss_reason,
            reported_capabilities,
            verified_capabilities: OnceLock::new(),
            name,
        }))
    }

    /// The adapter's name and graphics API.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The capabilities that passed the self-test.
    pub fn capabilities(&self) -> Capabilities {
        *self.verified_capabilities.get().unwrap_or(&self.reported_capabilities)
    }

    /// The capabilities that the driver reports.
    pub fn reported_capabilities(&self) -> Capabilities {
        self.reported_capabilities
    }

    /// Destroys the device, as a driver reset does. All later work on it fails.
    pub fn destroy(&self) {
        let _ = self.loss_reason.set("it was destroyed".into());
        self.device.destroy();
    }

    fn check_not_lost(&self) -> Result<()> {
        match self.loss_reason.get() {
            Some(reason) => Err(device_error(format!(
                "{} was lost, so load the model again: {reason}",
                self.name
            ))),
            None => Ok(()),
        }
    }

    /// Runs `operation`, and returns any error that its calls to wgpu report.
    pub(super) fn catch_errors<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.check_not_lost()?;
        let scopes =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        // wgpu panics if the device is lost during a wait.
        let result = catch_unwind(AssertUnwindSafe(operation));
        let errors = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop()));
        let (errors, name): (Vec<_>, _) = (errors.collect(), &self.name);
        self.check_not_lost()?;
        match errors.first() {
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(device_error(format!("{name} is out of memory")))
            }
            Some(error) => Err(device_error(format!("{name} failed: {error}"))),
            None => {
                result.unwrap_or_else(|_| Err(device_error(format!("{name} stopped responding"))))
            }
        }
    }
}
