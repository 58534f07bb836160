//! Strided copies of arbitrary bit patterns.

use std::sync::Arc;

use pulsenn_kernels::{AlignedBuffer, CopyAxis, CopyRegion, Source, StridedCopy};

use crate::case::{TestCase, run_cases};

/// Reserves a tensor whose axes are sometimes permuted, padded and reversed. Returns the offset of
/// its first element, and its strides.
fn random_layout(case: &mut TestCase, lens: &[usize], is_source: bool) -> (usize, Vec<isize>) {
    let mut order: Vec<_> = (0..lens.len()).collect();
    if case.one_in(2) {
        case.rng.shuffle(&mut order);
    }
    let (mut strides, mut first, mut len) = (vec![0; lens.len()], 0, 1);
    for axis in order {
        if is_source && case.one_in(10) {
            continue;
        }
        len = case.choose(&[len, len, len, len, len, len + 1, 2 * len, 3 * len]);
        strides[axis] = len as isize;
        if case.one_in(10) {
            strides[axis] *= -1;
            first += lens[axis].saturating_sub(1) * len;
        }
        len *= lens[axis].max(1);
    }
    let start = case.reserve(len);
    if is_source {
        case.arena[start..].fill_with(|| f32::from_bits(case.rng.u32(..)));
    }
    (start + first, strides)
}

fn random_region(case: &mut TestCase, previous: Option<&CopyRegion>) -> CopyRegion {
    let previous = previous.filter(|_| case.one_in(3));
    let (mut lens, mut max_len) = (Vec::new(), 6000);
    for _ in 0..case.random_usize(..5) {
        lens.push(case.random_size(max_len));
        max_len /= lens[lens.len() - 1].max(1);
    }
    if case.one_in(20) {
        lens = vec![case.random_usize(1..3), case.random_usize(8..40), case.random_usize(100..700)];
    }
    let (src_offset, src_strides) = match previous {
        Some(region) => {
            lens = region.axes.iter().map(|axis| axis.len).collect();
            (region.dst_offset, region.axes.iter().map(|axis| axis.dst_stride).collect())
        }
        None => random_layout(case, &lens, true),
    };
    let constant = previous.is_none() && case.one_in(4);
    let constant = constant.then(|| Arc::new(AlignedBuffer::from_slice(&case.arena)));
    let (dst_offset, dst_strides) = random_layout(case, &lens, false);
    let axes = (0..lens.len()).map(|i| CopyAxis {
        len: lens[i],
        src_stride: src_strides[i],
        dst_stride: dst_strides[i],
    });
    CopyRegion {
        source: constant.map_or(Source::Arena, Source::Constant),
        src_offset,
        dst_offset,
        axes: axes.collect(),
    }
}

fn check_copy(case: &mut TestCase, regions: Vec<CopyRegion>) {
    let mut values = case.arena.clone();
    for region in &regions {
        let snapshot = values.clone();
        for mut index in 0..region.axes.iter().map(|axis| axis.len).product() {
            let (mut src_offset, mut dst_offset) =
                (region.src_offset as isize, region.dst_offset as isize);
            for axis in &region.axes {
                src_offset += (index % axis.len) as isize * axis.src_stride;
                dst_offset += (index % axis.len) as isize * axis.dst_stride;
                index /= axis.len;
            }
            values[dst_offset as usize] = snapshot[src_offset as usize];
            case.expect_bits(dst_offset as usize, snapshot[src_offset as usize]);
        }
    }
    case.check_kernel(StridedCopy { regions }.build(case.isa));
}

#[test]
fn strided_copy_matches_reference() {
    run_cases(700, |case| {
        let mut regions = Vec::new();
        for _ in 0..case.random_size(3) {
            regions.push(random_region(case, regions.last()));
        }
        check_copy(case, regions);
    });
}

#[test]
fn overlapping_copy_shifts_down_in_place() {
    run_cases(200, |case| {
        let (shift, lens) = (
            1 + case.random_size(100),
            [case.random_size(200), case.random_size(30), case.random_size(3)],
        );
        case.reserve(shift);
        let (src_offset, strides) = random_layout(case, &lens, false);
        case.fill_random(0, case.arena.len(), 1);
        let axes = lens
            .iter()
            .zip(strides)
            .map(|(&len, dst_stride)| CopyAxis { len, src_stride: dst_stride, dst_stride })
            .collect();
        check_copy(
            case,
            vec![CopyRegion {
                source: Source::Arena,
                src_offset,
                dst_offset: src_offset - shift,
                axes,
            }],
        );
    });
}
