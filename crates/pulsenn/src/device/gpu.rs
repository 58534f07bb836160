//! The GPU back end, with the CPU's for what it lacks.

use std::time::Duration;

use pulsenn_gpu::{Compiler, Gpu, HostFunction, StepInfo};
use pulsenn_graph::{Graph, Result, Tensor};

use crate::{Device, Options, Precision, StepTime};

pub(super) fn open(options: Options) -> Result<Compiler> {
    Ok(Compiler::new(Gpu::get_shared()?)
        .with_fp16(options.precision == Precision::F16)
        .with_int8_attention(options.precision == Precision::Int8))
}

/// Compiles `subgraph`, which has no GPU kernel, for the CPU.
pub(super) fn compile_cpu_fallback(
    compiler: &pulsenn_cpu::Compiler,
    subgraph: &Graph,
) -> Result<HostFunction> {
    let program = compiler.compile(subgraph, &[])?;
    let types = subgraph.outputs().iter().map(|port| subgraph.ty(port.value));
    let types: Vec<_> = types.map(|ty| (ty.dtype, ty.static_shape().unwrap_or_default())).collect();
    Ok(Box::new(move |inputs| {
        let mut arena = pulsenn_cpu::Arena::default();
        program.init_arena(&mut arena);
        for (index, input) in inputs.iter().enumerate() {
            program.get_input_mut(&mut arena, index).copy_from_slice(input.bytes());
        }
        program.run(&mut arena)?;
        let mut outputs: Vec<_> = types.iter().map(|ty| Tensor::zeros(ty.0, &ty.1)).collect();
        for (index, output) in outputs.iter_mut().enumerate() {
            output.bytes_mut().copy_from_slice(program.get_output(&arena, index));
        }
        Ok(outputs)
    }))
}

pub(super) fn describe(step: &StepInfo) -> StepTime {
    StepTime {
        kernel: step.kernel.clone(),
        node: step.origin.name.to_string(),
        device: if step.on_host { Device::Cpu } else { Device::Gpu },
        flops: step.flops,
        reference: false,
        time: Duration::ZERO,
    }
}
