//! Index arithmetic: from a thread's flat indices to the value of an affine map.

use super::builder::{ParameterKey, ShaderBuilder};
use crate::ir::{AffineMap, CoalescedAxis};

/// The position of one element, as a flat index for each group of axes.
#[derive(Clone)]
pub(super) struct Point {
    pub shape: Vec<usize>,
    pub groups: Vec<AxisGroup>,
    /// A WGSL `bool`. If it is false the indices are arbitrary, and nothing is stored or reported.
    pub is_active: String,
    pub lane: Option<VectorLane>,
}

#[derive(Clone)]
pub(super) struct AxisGroup {
    /// A WGSL `u32`.
    pub flat_index: String,
    /// Outermost first.
    pub axes: Vec<usize>,
}

/// Adds `index` to the flat index of the group `group_index`, which is a multiple of four.
#[derive(Clone, Copy)]
pub(super) struct VectorLane {
    pub group_index: usize,
    pub index: usize,
}

/// The value of an affine map at a point.
pub(super) struct Offset {
    pub value: String,
    /// Present if the point's four lanes have consecutive values from a multiple of four.
    pub vector: Option<VectorOffset>,
}

pub(super) struct VectorOffset {
    /// The value at lane 0.
    pub base: String,
    pub lane_index: usize,
}

impl Point {
    fn group_len(&self, group_index: usize) -> usize {
        self.groups[group_index].axes.iter().map(|&axis| self.shape[axis]).product()
    }

    /// The key of a parameter that depends only on the shape, one group and `axes`.
    fn make_key(&self, meaning: &'static str, group_index: usize, axes: &[usize]) -> ParameterKey {
        let numbers = [axes, &[self.shape.len()], &self.shape, &self.groups[group_index].axes];
        (meaning, numbers.concat().into_iter().map(|number| number as i64).collect())
    }
}

impl ShaderBuilder {
    /// A point of `shape` from the flat index and the axes of each of `groups`. It is active if
    /// every index is in range.
    pub fn emit_point(&mut self, shape: &[usize], groups: &[(&str, &[usize])]) -> Point {
        let make_group = |&(flat_index, axes): &(&str, &[usize])| AxisGroup {
            flat_index: flat_index.into(),
            axes: axes.to_vec(),
        };
        let groups = groups.iter().map(make_group).collect();
        let mut point =
            Point { shape: shape.to_vec(), groups, is_active: String::new(), lane: None };
        let mut conditions = Vec::new();
        for (group_index, group) in point.groups.iter().enumerate() {
            let len = self.intern_group_len(&point, group_index);
            conditions.push(format!("({} < {len})", group.flat_index));
        }
        point.is_active = self.emit_let(conditions.join(" & "));
        point
    }

    fn intern_group_len(&mut self, point: &Point, group_index: usize) -> String {
        let key = point.make_key("group_len", group_index, &[]);
        self.intern_parameter(key, point.group_len(group_index) as u32)
    }

    /// The `lane_count` points from `point` on along the group `group_index`. `lane_count` is 1 or
    /// 4, and divides that group's flat index.
    pub fn emit_lanes(
        &mut self,
        point: &Point,
        group_index: usize,
        lane_count: usize,
    ) -> Vec<Point> {
        if lane_count == 1 {
            return vec![point.clone()];
        }
        let emit_lane = |index: usize| {
            let mut lane = Point { lane: Some(VectorLane { group_index, index }), ..point.clone() };
            if index > 0 && !point.group_len(group_index).is_multiple_of(4) {
                let flat_index = &point.groups[group_index].flat_index;
                let len = self.intern_group_len(point, group_index);
                lane.is_active = self
                    .emit_let(format!("{} & ({flat_index} + {index}u < {len})", point.is_active));
            }
            lane
        };
        (0..4).map(emit_lane).collect()
    }

    pub fn emit_offset(&mut self, map: &AffineMap, point: &Point) -> Offset {
        let make_key = |meaning, number: i64| (meaning, [&[number], &map.strides[..]].concat());
        let mut sum = self.intern_parameter(make_key("offset", map.offset), map.offset as u32);
        let (mut is_aligned, mut lane_step) = (map.offset % 4 == 0, None);
        for (group_index, group) in point.groups.iter().enumerate() {
            let axes = map.coalesce_axes(&point.shape, group.axes.iter().copied());
            let lane = point.lane.filter(|lane| lane.group_index == group_index);
            // Then the four lanes differ only in the index of the innermost coalesced axis.
            let is_vectorizable = axes.first().is_some_and(|axis| axis.len.is_multiple_of(4));
            let flat_index = match lane {
                Some(VectorLane { index: index @ 1.., .. }) if !is_vectorizable => {
                    self.emit_let(format!("{} + {index}u", group.flat_index))
                }
                _ => group.flat_index.clone(),
            };
            for (level, axis) in axes.iter().enumerate().filter(|(_, axis)| axis.stride != 0) {
                let index = self.emit_axis_index(point, group_index, &flat_index, &axes, level);
                let stride = match axis.stride {
                    1 => "1u".into(),
                    stride => {
                        self.intern_parameter(make_key("stride", axis.axis as i64), stride as u32)
                    }
                };
                sum = self.emit_let(format!("{sum} + {index} * {stride}"));
                match lane {
                    Some(lane) if level == 0 && is_vectorizable => {
                        is_aligned &= axis.stride == 1;
                        lane_step = Some((lane.index, stride));
                    }
                    _ => is_aligned &= axis.stride % 4 == 0,
                }
            }
        }
        let Some((lane_index, stride)) = lane_step else {
            return Offset { value: sum, vector: None };
        };
        let value = match lane_index {
            0 => sum.clone(),
            _ => format!("({sum} + {lane_index}u * {stride})"),
        };
        Offset { value, vector: is_aligned.then_some(VectorOffset { base: sum, lane_index }) }
    }

    /// The index along `axes[level]`, where `flat_index` ranges over all of `axes`.
    fn emit_axis_index(
        &mut self,
        point: &Point,
        group_index: usize,
        flat_index: &str,
        axes: &[CoalescedAxis],
        level: usize,
    ) -> String {
        let mut emit_quotient = |level: usize| {
            let divisor = axes[..level].iter().map(|axis| axis.len).product();
            let key = point.make_key("divisor", group_index, &[axes[level].axis]);
            self.emit_division(flat_index, divisor, key)
        };
        let quotient = if level == 0 { flat_index.to_string() } else { emit_quotient(level) };
        let Some(outer_axis) = axes.get(level + 1) else { return quotient };
        let outer_quotient = emit_quotient(level + 1);
        let key = point.make_key("axis_len", group_index, &[axes[level].axis, outer_axis.axis]);
        let len = self.intern_parameter(key, axes[level].len as u32);
        self.emit_let(format!("{quotient} - {outer_quotient} * {len}"))
    }

    /// Divides `index`, which is below 2³¹, by `divisor`. With 64-bit integers this is a
    /// multiplication by a magic number and a shift.
    fn emit_division(&mut self, index: &str, divisor: usize, key: ParameterKey) -> String {
        if !self.capabilities.has_int64 {
            let divisor = self.intern_parameter(key, divisor as u32);
            return self.emit_let(format!("{index} / {divisor}"));
        }
        let shift = 31 + divisor.next_power_of_two().ilog2();
        let magic =
            self.intern_parameter(key.clone(), (1u64 << shift).div_ceil(divisor as u64) as u32);
        let shift = self.intern_parameter(("shift", key.1), shift - 32);
        self.emit_let(format!("u32((u64({index}) * u64({magic})) >> 32u) >> {shift}"))
    }
}
