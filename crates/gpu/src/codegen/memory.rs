//! Loads and stores. Every buffer is bound as an array of `u32`s, or of vectors of two or four.

use std::collections::BTreeSet;
use std::fmt::Write;

use pulsenn_graph::DType;

use super::arithmetic::RegisterType;
use super::builder::{ShaderBuilder, emit};
use super::indexing::{Point, VectorOffset};
use crate::ir::{AffineMap, Buffer};

pub(super) struct Binding {
    pub buffer: Buffer,
    /// The `u32`s in an element of the array: the widest access.
    vector_len: usize,
    /// The `u32`s in each width of load.
    load_lens: BTreeSet<usize>,
}

impl Binding {
    /// Appends the declaration of binding `index`, and a function for each width of load.
    pub fn write_declaration(&self, wgsl: &mut String, index: usize) {
        let access = if self.buffer.is_in_arena() { "read_write" } else { "read" };
        let (name, vector_len) = (format!("b{index}"), self.vector_len);
        let array_type = format!("array<{}>", format_vector_type(vector_len));
        let _ = writeln!(
            wgsl,
            "@group(0) @binding({index}) var<storage, {access}> {name}: {array_type};"
        );
        for &len in &self.load_lens {
            let value = match len {
                _ if len == vector_len => format!("{name}[i]"),
                1 => format!("{name}[i / {vector_len}u][i % {vector_len}u]"),
                _ => format!("select({name}[i / 2u].xy, {name}[i / 2u].zw, i % 2u == 1u)"),
            };
            let ty = format_vector_type(len);
            let _ = writeln!(wgsl, "fn load{index}x{len}(i: u32) -> {ty} {{ return {value}; }}");
        }
    }
}

fn format_vector_type(len: usize) -> String {
    if len == 1 { "u32".into() } else { format!("vec{len}<u32>") }
}

/// Decodes the element of `dtype` at the bit offset `shift` of `word`, which is a pair of `u32`s
/// for a 64-bit dtype.
fn decode_element(dtype: DType, word: &str, shift: &str) -> String {
    let bits = dtype.size() * 8;
    match dtype {
        DType::F32 => format!("bitcast<f32>({word})"),
        DType::I32 => format!("bitcast<i32>({word})"),
        DType::U32 => format!("vec2({word}, 0u)"),
        DType::F16 if shift == "16u" => format!("unpack2x16float({word}).y"),
        DType::F16 => format!("unpack2x16float({word} >> {shift}).x"),
        DType::BF16 => format!("bitcast<f32>(({word} >> {shift}) << 16u)"),
        DType::I8 | DType::I16 => format!("extractBits(bitcast<i32>({word}), {shift}, {bits}u)"),
        DType::U8 | DType::U16 => format!("i32(extractBits({word}, {shift}, {bits}u))"),
        DType::Bool => format!("i32(extractBits({word}, {shift}, 8u) != 0u)"),
        DType::I64 | DType::U64 | DType::F64 => word.into(),
    }
}

/// Encodes `value` in the low bits of a `u32`, or in a pair of them for a 64-bit dtype.
fn encode_element(dtype: DType, value: &str) -> String {
    match dtype {
        DType::F32 | DType::I32 => format!("bitcast<u32>({value})"),
        DType::U32 => format!("{value}.x"),
        DType::F16 => format!("pack2x16float(vec2({value}, 0.0))"),
        DType::BF16 => format!("(bitcast<u32>({value}) >> 16u)"),
        _ if RegisterType::for_dtype(dtype) == RegisterType::I64 => value.into(),
        _ => format!("extractBits(bitcast<u32>({value}), 0u, {}u)", dtype.size() * 8),
    }
}

/// Packs `values`, which fill exactly one `u32`.
fn pack_word(dtype: DType, values: &[String]) -> String {
    if dtype == DType::F16 {
        return format!("pack2x16float(vec2({}))", values.join(", "));
    }
    let shift_value = |(lane, value): (usize, &String)| {
        format!("({} << {}u)", encode_element(dtype, value), lane * dtype.size() * 8)
    };
    values.iter().enumerate().map(shift_value).collect::<Vec<_>>().join(" | ")
}

impl ShaderBuilder {
    /// Returns the binding index of `buffer`, and widens the binding to accesses of `len` `u32`s.
    fn bind_buffer(&mut self, buffer: &Buffer, len: usize) -> usize {
        let existing = self.bindings.iter().position(|binding| binding.buffer == *buffer);
        let position = existing.unwrap_or_else(|| {
            let buffer = buffer.clone();
            self.bindings.push(Binding { buffer, vector_len: len, load_lens: BTreeSet::new() });
            self.bindings.len() - 1
        });
        self.bindings[position].vector_len = self.bindings[position].vector_len.max(len);
        position + 1
    }

    /// Loads vector `index` of `buffer`, in units of `len` `u32`s. At an inactive `point` it
    /// accesses at most vector 0.
    fn emit_raw_load(&mut self, buffer: &Buffer, len: usize, index: &str, point: &Point) -> String {
        let (binding, is_active) = (self.bind_buffer(buffer, len), &point.is_active);
        self.bindings[binding - 1].load_lens.insert(len);
        let load = format!("load{binding}x{len}");
        if !self.zeroes_inactive_loads {
            return self.emit_let(format!("{load}(select(0u, {index}, {is_active}))"));
        }
        // A predicated load has no dependent instruction, so a prefetch does not stall.
        let ty = format_vector_type(len);
        self.declare_global(&format!(
            "fn {load}_if(i: u32, is_active: bool) -> {ty} {{\n\
             var value = {ty}();\nif is_active {{ value = {load}(i); }}\nreturn value;\n}}"
        ));
        self.emit_let(format!("{load}_if({index}, {is_active})"))
    }

    /// Loads the element of `buffer` at the value of `map` at `point`.
    pub fn emit_load(
        &mut self,
        buffer: &Buffer,
        dtype: DType,
        map: &AffineMap,
        point: &Point,
    ) -> String {
        let (offset, size) = (self.emit_offset(map, point), dtype.size());
        let (word, shift) = match offset.vector {
            Some(VectorOffset { base, lane_index }) if size <= 4 => {
                let vector = self.emit_raw_load(buffer, size, &format!("{base} >> 2u"), point);
                let byte_offset = lane_index * size;
                let word =
                    if size == 1 { vector } else { format!("{vector}[{}]", byte_offset / 4) };
                (word, format!("{}u", byte_offset % 4 * 8))
            }
            _ if size >= 4 => {
                (self.emit_raw_load(buffer, size / 4, &offset.value, point), String::new())
            }
            _ => {
                let (index, per_word) = (offset.value, 4 / size);
                let word = self.emit_raw_load(buffer, 1, &format!("{index} / {per_word}u"), point);
                (word, format!("({index} % {per_word}u * {}u)", size * 8))
            }
        };
        self.emit_let(decode_element(dtype, &word, &shift))
    }

    /// Stores `values` at `points` of the row-major `buffer`. `points` is one point, or its four
    /// lanes. A dtype of under 4 bytes requires four lanes that fill whole `u32`s.
    pub fn emit_store(
        &mut self,
        buffer: &Buffer,
        dtype: DType,
        points: &[Point],
        values: &[String],
    ) {
        let (size, map) = (dtype.size(), AffineMap::row_major(&points[0].shape));
        let first = self.emit_offset(&map, &points[0]);
        if size < 4 || (size == 4 && first.vector.is_some()) {
            let words: Vec<_> =
                values.chunks(4 / size).map(|word| pack_word(dtype, word)).collect();
            let (binding, is_active) = (self.bind_buffer(buffer, size), &points[0].is_active);
            let vector = format!("{}({})", format_vector_type(size), words.join(", "));
            emit!(self, "if {is_active} {{ b{binding}[{} >> 2u] = {vector}; }}", first.value);
            return;
        }
        for (point, value) in points.iter().zip(values) {
            let binding = self.bind_buffer(buffer, size / 4);
            let (index, value) =
                (self.emit_offset(&map, point).value, encode_element(dtype, value));
            emit!(self, "if {} {{ b{binding}[{index}] = {value}; }}", point.is_active);
        }
    }
}
