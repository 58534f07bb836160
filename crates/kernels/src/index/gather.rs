//! Gathers elements at constant offsets into a contiguous destination.

use crate::Isa;
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::simd::SimdExt;

/// The cost of a window in scalar copies: three loads and a shuffle against two loads and a store.
const WINDOW_COST: usize = 2;
/// ISAs with fewer lanes permute lane by lane, so windows are not profitable there.
const MIN_WINDOW_LANES: usize = 8;

/// One vector load from the source, and the permutation that blends it into an output vector.
#[derive(Clone, Copy)]
struct Window {
    start: u32,
    /// For each output lane, the index of a window lane, or -1 to keep the lane.
    lanes: [i8; CACHE_LINE_LEN],
}

enum GatherMethod {
    /// Each output vector is one contiguous load at this offset.
    Vectors(Vec<u32>),
    /// Every second element, starting at this offset.
    StrideTwo(usize),
    /// Each output vector is blended from this many windows.
    Windows(usize, Vec<Window>),
    /// Each output element is copied from this offset.
    Scalar(Vec<u32>),
}

/// `dst[i] = src[offsets[i]]`, bit for bit.
pub(crate) struct Gather {
    len: usize,
    method: GatherMethod,
}

impl Gather {
    pub fn new(isa: Isa, offsets: Vec<u32>) -> Self {
        let (len, lanes) = (offsets.len(), isa.lanes());
        let is_contiguous = |vector: &[u32]| vector.windows(2).all(|pair| pair[1] == pair[0] + 1);
        if offsets.chunks(lanes).all(is_contiguous) {
            let starts = offsets.into_iter().step_by(lanes).collect();
            return Self { len, method: GatherMethod::Vectors(starts) };
        }
        if offsets.windows(2).all(|pair| pair[1] == pair[0] + 2) {
            return Self { len, method: GatherMethod::StrideTwo(offsets[0] as usize) };
        }
        let vector_windows: Vec<_> =
            offsets.chunks(lanes).map(|vector| cover_with_windows(vector, lanes)).collect();
        let windows_per_vector = vector_windows.iter().map(Vec::len).max().unwrap_or(0);
        if lanes < MIN_WINDOW_LANES || windows_per_vector * vector_windows.len() * WINDOW_COST > len
        {
            return Self { len, method: GatherMethod::Scalar(offsets) };
        }
        // Applying a window twice is idempotent, and equal counts keep the loop predictable.
        let padded = vector_windows
            .iter()
            .flat_map(|windows| windows.iter().cycle().take(windows_per_vector));
        Self { len, method: GatherMethod::Windows(windows_per_vector, padded.copied().collect()) }
    }

    /// The estimated time of [`run`](Self::run), in scalar copies.
    pub fn estimate_cost(&self) -> usize {
        match &self.method {
            GatherMethod::Vectors(offsets) | GatherMethod::Scalar(offsets) => offsets.len(),
            GatherMethod::StrideTwo(_) => self.len.div_ceil(MIN_WINDOW_LANES) * WINDOW_COST,
            GatherMethod::Windows(_, windows) => windows.len() * WINDOW_COST,
        }
    }

    /// Writes in ascending order, and reads each element before writing it.
    ///
    /// # Safety
    /// `S` is the ISA that was passed to `new`. `src` is readable for a vector at each offset, and
    /// `dst` is writable for one element per offset.
    #[inline(always)]
    pub unsafe fn run<S: SimdExt>(&self, simd: S, src: *const f32, dst: *mut f32) {
        // SAFETY: the tables have an entry for each output vector or element, and every window
        // starts at one of the offsets.
        unsafe {
            match &self.method {
                GatherMethod::Vectors(starts) => {
                    let starts = starts.as_ptr();
                    simd.fill_with(
                        dst,
                        self.len,
                        #[inline(always)]
                        |index| simd.load(src.add(*starts.add(index / S::LANES) as usize)),
                    );
                }
                GatherMethod::StrideTwo(start) => simd.fill_with(
                    dst,
                    self.len,
                    #[inline(always)]
                    |index| {
                        simd.load_deinterleaved(
                            src.add(start + 2 * index),
                            S::LANES.min(self.len - index),
                        )
                        .0
                    },
                ),
                GatherMethod::Windows(1, windows) => {
                    gather_from_windows(simd, windows, 1, src, dst, self.len)
                }
                GatherMethod::Windows(2, windows) => {
                    gather_from_windows(simd, windows, 2, src, dst, self.len)
                }
                GatherMethod::Windows(3, windows) => {
                    gather_from_windows(simd, windows, 3, src, dst, self.len)
                }
                GatherMethod::Windows(windows_per_vector, windows) => {
                    gather_from_windows(simd, windows, *windows_per_vector, src, dst, self.len)
                }
                GatherMethod::Scalar(offsets) => {
                    for (index, &offset) in offsets.iter().enumerate() {
                        *dst.add(index) = *src.add(offset as usize);
                    }
                }
            }
        }
    }
}

/// # Safety
/// As for [`Gather::run`], and `windows` has `windows_per_vector` entries for each vector of the
/// `len` outputs.
#[inline(always)]
unsafe fn gather_from_windows<S: SimdExt>(
    simd: S,
    windows: &[Window],
    windows_per_vector: usize,
    src: *const f32,
    dst: *mut f32,
    len: usize,
) {
    let mut next_window = windows.as_ptr();
    // SAFETY: the caller guarantees that `windows`, `src` and `dst` are valid.
    unsafe {
        simd.fill_with(
            dst,
            len,
            #[inline(always)]
            |_| {
                let mut vector = simd.splat(0.0);
                for _ in 0..windows_per_vector {
                    let Window { start, lanes } = &*next_window;
                    vector = simd.permute_blend(vector, simd.load(src.add(*start as usize)), lanes);
                    next_window = next_window.add(1);
                }
                vector
            },
        );
    }
}

/// Returns the fewest windows of `width` elements that cover the `offsets` of one output vector.
fn cover_with_windows(offsets: &[u32], width: usize) -> Vec<Window> {
    let mut sorted_lanes: Vec<usize> = (0..offsets.len()).collect();
    sorted_lanes.sort_unstable_by_key(|&lane| offsets[lane]);
    let mut windows: Vec<Window> = Vec::new();
    for lane in sorted_lanes {
        if windows.last().is_none_or(|last| (offsets[lane] - last.start) as usize >= width) {
            windows.push(Window { start: offsets[lane], lanes: [-1; CACHE_LINE_LEN] });
        }
        let last = windows.last_mut().expect("windows is not empty after the push");
        last.lanes[lane] = (offsets[lane] - last.start) as i8;
    }
    windows
}
