//! Runs graphs on the GPU and in the reference, and translates their shaders to MSL and HLSL.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};

use fastrand::Rng;
use naga::back::pipeline_constants::process_overrides;
use naga::back::{hlsl, msl};
use naga::valid::{ValidationFlags, Validator};
use pulsenn_gpu::{Arena, Capabilities, Compiler, Gpu, HostFunction, Program, ShaderSource};
use pulsenn_graph::{Builder, DType, Graph, Result, Tensor, Type, Value, reference};
use pulsenn_testing::assert_close;
use pulsenn_testing::random_graph::random_tensor;

/// The number of random graphs. Other tests scale with it.
pub fn get_case_count() -> u64 {
    std::env::var("PULSENN_CASES").map_or(80, |count| count.parse().unwrap())
}

/// A graph whose last output is the result of `build`.
pub fn build_graph(build: impl FnOnce(&mut Builder) -> Result<Value>) -> Graph {
    let mut builder = Builder::new();
    let y = build(&mut builder).unwrap();
    builder.output("y", y);
    builder.finish()
}

pub fn add_input(builder: &mut Builder, shape: &[usize]) -> Value {
    builder.input("x", Type::new(DType::F32, shape.iter().copied()))
}

/// A random constant, scaled so that a dot product of `fan_in` terms is near 1.
pub fn add_weight(builder: &mut Builder, shape: &[usize], fan_in: usize) -> Value {
    let values = random_tensor(&mut Rng::with_seed(fan_in as u64), shape).to_f64s();
    let values = values.into_iter().map(|value| value / (fan_in as f64).sqrt());
    builder.constant(Tensor::from_f64s(DType::F32, shape, values))
}

pub fn list_kernels(program: &Program) -> Vec<&str> {
    program.steps().iter().map(|step| if step.on_host { "host" } else { &step.kernel }).collect()
}

#[track_caller]
pub fn assert_no_host_steps(program: &Program) {
    assert!(!list_kernels(program).contains(&"host"), "{:?}", list_kernels(program));
}

pub struct TestHarness(pub Compiler);

impl TestHarness {
    /// A harness on the shared device, with its capabilities changed by `restrict`.
    pub fn with_capabilities(restrict: impl FnOnce(Capabilities) -> Capabilities) -> Self {
        let gpu = Gpu::get_shared().unwrap();
        let capabilities = restrict(gpu.capabilities());
        Self(Compiler::new(gpu).with_capabilities(capabilities))
    }

    /// All features of the adapter. A small workgroup target selects large tiles.
    pub fn with_all_features() -> Self {
        Self::with_capabilities(|all| Capabilities { target_workgroup_count: 4, ..all })
    }

    /// A device with WebGPU's default limits and no optional feature. It also selects split-K,
    /// two-dimensional grids and several submissions per run.
    pub fn with_default_limits() -> Self {
        static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| Gpu::open_with_default_limits().unwrap());
        let capabilities = Capabilities {
            target_workgroup_count: 256,
            max_workgroups_per_dimension: 100,
            max_submission_cost: 1 << 22,
            ..GPU.capabilities()
        };
        Self(Compiler::new(GPU.clone()).with_capabilities(capabilities))
    }

    pub fn create_both() -> [Self; 2] {
        [Self::with_all_features(), Self::with_default_limits()]
    }

    pub fn compile(&self, graph: &Graph, states: &[(usize, usize)]) -> Result<Program> {
        let compile_reference = |part: Graph| {
            Ok(Box::new(move |inputs: &[Tensor]| reference::run(&part, inputs)) as HostFunction)
        };
        let program = self.0.compile(graph, states, &compile_reference)?;
        program.shaders().for_each(check_translations);
        Ok(program)
    }

    /// The outputs of `graph`, which must have no host step.
    pub fn run(&self, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (program, mut arena) = (self.compile(graph, &[])?, Arena::default());
        assert_no_host_steps(&program);
        let types = graph.outputs().iter().map(|port| graph.ty(port.value));
        let mut outputs: Vec<_> =
            types.map(|ty| Tensor::zeros(ty.dtype, &ty.static_shape().unwrap())).collect();
        program.init_arena(&mut arena);
        program.run_borrowed(
            &mut arena,
            &inputs.iter().map(Tensor::view).collect::<Vec<_>>(),
            &mut outputs,
        )?;
        Ok(outputs)
    }

    /// Compares `graph` with the reference on random inputs. With `states` it runs four times, the
    /// last in a clone of the arena.
    pub fn verify(&self, seed: u64, graph: &Graph, states: &[(usize, usize)]) -> Program {
        let program = self
            .compile(graph, states)
            .unwrap_or_else(|error| panic!("seed {seed}: {error}\n{graph}"));
        let describe =
            || format!("seed {seed}, states {states:?}\n{graph}{:#?}", list_kernels(&program));
        let (mut arena, mut rng) = (Arena::default(), Rng::with_seed(seed));
        let mut make_input =
            |value: Value| random_tensor(&mut rng, &graph.ty(value).static_shape().unwrap());
        let mut inputs: Vec<_> = graph.inputs().iter().map(|port| make_input(port.value)).collect();
        program.init_arena(&mut arena);
        for (slot, &(input_index, _)) in states.iter().enumerate() {
            program.load_state(&mut arena, slot, inputs[input_index].bytes());
        }
        for run_index in 0..if states.is_empty() { 1 } else { 4 } {
            if run_index == 3 {
                arena = arena.clone();
            }
            for (index, port) in graph.inputs().iter().enumerate() {
                if states.iter().all(|&(input_index, _)| input_index != index) {
                    inputs[index] = make_input(port.value);
                    program.get_input_mut(&mut arena, index).copy_from_slice(inputs[index].bytes());
                }
            }
            program.run(&mut arena).unwrap_or_else(|error| panic!("{error}: {}", describe()));
            for (index, expected) in reference::run(graph, &inputs).unwrap().iter().enumerate() {
                match states.iter().position(|&(_, output_index)| output_index == index) {
                    Some(slot) => {
                        let state = &mut inputs[states[slot].0];
                        program.save_state(&arena, slot, state.bytes_mut());
                        assert_close(state.bytes(), expected, describe);
                    }
                    None => assert_close(program.get_output(&arena, index), expected, describe),
                }
            }
        }
        program
    }

    /// The largest error of the first output on random inputs, relative to its largest magnitude.
    pub fn measure_error(&self, graph: &Graph) -> f64 {
        let mut rng = Rng::with_seed(0);
        let shapes = graph.inputs().iter().map(|port| graph.ty(port.value).static_shape().unwrap());
        let inputs: Vec<_> = shapes.map(|shape| random_tensor(&mut rng, &shape)).collect();
        let [actual, expected] = [self.run(graph, &inputs), reference::run(graph, &inputs)]
            .map(|outputs| outputs.unwrap()[0].to_f64s());
        let errors = actual.iter().zip(&expected).map(|(x, y)| (x - y).abs());
        let abs_max = expected.iter().fold(0.0, |abs_max: f64, y| abs_max.max(y.abs()));
        errors.max_by(f64::total_cmp).unwrap() / abs_max
    }
}

/// Translates `source` for Metal and, unless it uses cooperative matrices, for DirectX 12.
fn check_translations(source: &ShaderSource) {
    static CHECKED: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
    let wgsl = &source.wgsl;
    if !CHECKED.lock().unwrap().insert(wgsl.clone()) {
        return;
    }
    let module = naga::front::wgsl::parse_str(wgsl).unwrap();
    let mut validator = Validator::new(ValidationFlags::empty(), naga::valid::Capabilities::all());
    let info = validator.validate(&module).unwrap();
    let overrides = source.overrides.iter().map(|&(name, value)| (name.into(), value)).collect();
    let (module, info) = process_overrides(&module, &info, None, &overrides).unwrap();

    let options =
        msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
    let (_, translation) =
        msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(matches!(translation.entry_point_names[..], [Ok(_)]), "{wgsl}");
    if wgsl.contains("coop_mat") {
        return;
    }
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let (mut text, pipeline_options) = (String::new(), Default::default());
    let translation = hlsl::Writer::new(&mut text, &options, &pipeline_options)
        .write(&module, &info, None)
        .unwrap();
    assert!(matches!(translation.entry_point_names[..], [Ok(_)]), "{wgsl}");
}
