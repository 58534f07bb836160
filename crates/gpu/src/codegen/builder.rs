//! The text of one shader while it is generated.

use std::fmt::Write;

use pulsenn_graph::Error;
use rustc_hash::FxHashMap;

use super::memory::Binding;
use super::{HEADER_LEN, Kernel, KernelStats, library};
use crate::Capabilities;

/// Appends a formatted line to a [`ShaderBuilder`].
macro_rules! emit {
    ($shader:expr, $($format:tt)+) => {{
        let line = format!($($format)+);
        $shader.emit_line(&line)
    }};
}
pub(super) use emit;

/// The entry point has `group`, the flat workgroup index. Every function has `thread`, the index
/// within the workgroup, and with subgroups `shuffle_width`: threads whose indices differ only in
/// bits below it are in one subgroup.
pub(super) struct ShaderBuilder {
    pub capabilities: Capabilities,
    pub thread_count: usize,
    /// The total size of the arrays from [`declare_shared`](Self::declare_shared).
    pub workgroup_bytes: usize,
    pub bindings: Vec<Binding>,
    /// The WGSL of each `TermKind::Accumulator` in the expression that is being emitted.
    pub accumulators: Vec<String>,
    /// Whether a load at an inactive point yields zero. Otherwise its value is unspecified.
    pub zeroes_inactive_loads: bool,
    globals: String,
    body: String,
    /// The name of each `let` in scope, by its initializer.
    cse_table: FxHashMap<String, String>,
    name_count: usize,
    overrides: Vec<(&'static str, u32)>,
    parameters: Vec<u32>,
    parameter_indices: FxHashMap<ParameterKey, usize>,
    errors: Vec<Error>,
}

/// A parameter's meaning, and the numbers that determine its value.
pub(super) type ParameterKey = (&'static str, Vec<i64>);

impl ShaderBuilder {
    pub fn new(capabilities: Capabilities, thread_count: usize) -> Self {
        Self {
            capabilities,
            thread_count,
            workgroup_bytes: 0,
            bindings: Vec::new(),
            accumulators: Vec::new(),
            zeroes_inactive_loads: false,
            globals: String::new(),
            body: String::new(),
            cse_table: FxHashMap::default(),
            name_count: 0,
            overrides: Vec::new(),
            parameters: vec![0; HEADER_LEN],
            parameter_indices: FxHashMap::default(),
            errors: Vec::new(),
        }
    }

    pub fn emit_line(&mut self, line: &str) {
        self.body.extend([line, "\n"]);
    }

    pub fn emit_barrier(&mut self) {
        self.emit_line("workgroupBarrier();");
    }

    /// Adds a module-scope declaration. Returns false if it was already present.
    pub fn declare_global(&mut self, declaration: &str) -> bool {
        let is_new = !self.globals.contains(declaration);
        if is_new {
            self.globals.extend([declaration, "\n"]);
        }
        is_new
    }

    /// Declares an array of `len` elements in workgroup memory.
    pub fn declare_shared(&mut self, name: &str, element_type: &str, len: usize) {
        let element_bytes = match element_type {
            "vec4<f16>" | "vec2<u32>" => 8,
            vector if vector.starts_with("vec4") => 16,
            _ => 4,
        };
        if self.declare_global(&format!("var<workgroup> {name}: array<{element_type}, {len}>;")) {
            self.workgroup_bytes += (len * element_bytes).next_multiple_of(16);
        }
    }

    /// Declares a pipeline-overridable constant.
    pub fn declare_override(&mut self, name: &'static str, value: usize) {
        self.declare_global(&format!("override {name}: u32;"));
        self.overrides.push((name, value as u32));
    }

    fn create_name(&mut self) -> String {
        self.name_count += 1;
        format!("v{}", self.name_count)
    }

    /// Returns the name of a `let` with `initializer`, which is reused within its scope. So
    /// `initializer` must not read a variable that changes within the scope.
    pub fn emit_let(&mut self, initializer: String) -> String {
        if let Some(name) = self.cse_table.get(&initializer) {
            return name.clone();
        }
        let name = self.create_name();
        emit!(self, "let {name} = {initializer};");
        self.cse_table.insert(initializer, name.clone());
        name
    }

    /// Prevents the reuse of earlier `let`s, after a write to memory that they read.
    pub fn clear_cse_table(&mut self) {
        self.cse_table.clear();
    }

    /// Returns the name of a new `var`.
    pub fn emit_var(&mut self, initializer: &str) -> String {
        let name = self.create_name();
        emit!(self, "var {name} = {initializer};");
        name
    }

    /// Emits `header { .. }`.
    pub fn emit_block(&mut self, header: &str, emit_body: impl FnOnce(&mut Self)) {
        let outer_table = self.cse_table.clone();
        emit!(self, "{header} {{");
        emit_body(self);
        self.emit_line("}");
        self.cse_table = outer_table;
    }

    /// Emits `fn signature { .. }` at module scope.
    pub fn emit_function(&mut self, signature: &str, emit_body: impl FnOnce(&mut Self)) {
        let outer = (std::mem::take(&mut self.body), std::mem::take(&mut self.cse_table));
        // Sharing parameters between functions would make the text depend on sizes that coincide.
        let outer_parameters = std::mem::take(&mut self.parameter_indices);
        self.emit_block(&format!("fn {signature}"), emit_body);
        self.parameter_indices = outer_parameters;
        self.globals.push_str(&self.body);
        (self.body, self.cse_table) = outer;
    }

    /// Returns the WGSL of a new uniform `u32` with the low 32 bits of `value`.
    pub fn add_parameter(&mut self, value: usize) -> String {
        self.parameters.push(value as u32);
        format_parameter(self.parameters.len() - 1)
    }

    /// As [`add_parameter`](Self::add_parameter), with one parameter per `key` and function, so
    /// that equal subexpressions have equal text.
    pub fn intern_parameter(&mut self, key: ParameterKey, value: u32) -> String {
        let index = *self.parameter_indices.entry(key).or_insert(self.parameters.len());
        if index == self.parameters.len() {
            self.parameters.push(value);
        }
        format_parameter(index)
    }

    /// Fails the run with `error` if `condition` holds. Of several errors, the earliest is reported.
    pub fn emit_check(&mut self, condition: &str, error: Error) {
        let error_index = self.errors.len();
        emit!(self, "if {condition} {{ atomicMax(&error_flag, p[0].z - {error_index}u); }}");
        self.errors.push(error);
    }

    pub fn into_kernel(self, stats: KernelStats) -> Kernel {
        let Self { globals, thread_count, body, .. } = &self;
        let vector_count = self.parameters.len().div_ceil(4);
        let mut wgsl =
            format!("@group(0) @binding(0) var<uniform> p: array<vec4<u32>, {vector_count}>;\n");
        for (index, binding) in (1..).zip(&self.bindings) {
            binding.write_declaration(&mut wgsl, index);
        }
        if !self.errors.is_empty() {
            let index = self.bindings.len() + 1;
            let _ = writeln!(
                wgsl,
                "@group(0) @binding({index}) var<storage, read_write> error_flag: atomic<u32>;"
            );
        }
        // No API relates the local index to subgroups, or promises that subgroups are full. If all
        // are full, they define `thread`. Otherwise `shuffle_width` is 1, and nothing is shuffled.
        let uses_subgroups = body.contains("shuffle_width");
        let (builtins, prologue) = match uses_subgroups {
            true => (
                ", @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroup_count: u32, \
                 @builtin(subgroup_size) subgroup_len: u32, @builtin(subgroup_invocation_id) lane: u32",
                format!(
                    "let are_full = subgroup_count * subgroup_len == {thread_count}u;\n\
                     thread = select(local_index, subgroup * subgroup_len + lane, are_full);\n\
                     shuffle_width = select(1u, subgroup_len, are_full);"
                ),
            ),
            false => ("", "thread = local_index;".into()),
        };
        let _ = write!(
            wgsl,
            "var<private> thread: u32;\nvar<private> shuffle_width: u32;\n{globals}\
             @compute @workgroup_size({thread_count})\n\
             fn main(@builtin(workgroup_id) id: vec3<u32>, \
             @builtin(local_invocation_index) local_index: u32{builtins}) {{\n{prologue}\n\
             let group = p[0].w + id.y * p[0].x + id.x;\nif group >= p[0].y {{ return; }}\n{body}}}\n"
        );
        Kernel {
            stats,
            wgsl: library::link_library(wgsl),
            overrides: self.overrides,
            parameters: self.parameters,
            buffers: self.bindings.into_iter().map(|binding| binding.buffer).collect(),
            errors: self.errors,
        }
    }
}

fn format_parameter(index: usize) -> String {
    format!("p[{}].{}", index / 4, ["x", "y", "z", "w"][index % 4])
}
