//! The test harness: a random arena, its expected outputs, and the checks that every kernel must
//! pass.

use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use pulsenn_kernels::{AlignedBuffer, Isa, Kernel, OVERREAD_PADDING};

/// The allowed error of one function or short sum, relative to the magnitude of its terms.
pub const TOLERANCE: f64 = 1e-6;

/// A NaN payload that arithmetic never produces. It fills all storage that is not an input.
const POISON: f32 = f32::from_bits(0x7fc0_beef);

enum Expected {
    Bits(f32),
    Near { value: f64, tolerance: f64 },
}

impl Expected {
    fn matches(&self, actual: f32) -> bool {
        match *self {
            Expected::Bits(value) => value.to_bits() == actual.to_bits(),
            Expected::Near { value, .. } if value.is_nan() => actual.is_nan(),
            Expected::Near { value, .. } if (value as f32).is_infinite() => value as f32 == actual,
            Expected::Near { value, tolerance } => (f64::from(actual) - value).abs() <= tolerance,
        }
    }
}

pub struct TestCase {
    pub isa: Isa,
    pub rng: Rng,
    pub arena: Vec<f32>,
    expected: BTreeMap<usize, Expected>,
}

/// Runs `test` for each instruction set and each of `count` seeds, and reports all failures.
/// `PULSENN_CASES` caps `count`.
pub fn run_cases(count: u64, test: impl Fn(&mut TestCase)) {
    let max = std::env::var("PULSENN_CASES").map_or(count, |max| max.parse().unwrap());
    let (count, mut failed) = (count.min(max), Vec::new());
    for isa in Isa::available() {
        for seed in 0..count {
            let (arena, expected) = Default::default();
            let mut case = TestCase { isa, rng: Rng::with_seed(seed), arena, expected };
            if catch_unwind(AssertUnwindSafe(|| test(&mut case))).is_err() {
                failed.push((isa.name(), seed));
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

impl TestCase {
    pub fn random_usize(&mut self, range: impl RangeBounds<usize>) -> usize {
        self.rng.usize(range)
    }

    /// A log-uniform size up to `max`, or zero with a probability of 1/40.
    pub fn random_size(&mut self, max: usize) -> usize {
        if self.one_in(40) { 0 } else { (max as f64 + 1.0).powf(self.rng.f64()) as usize }
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.random_usize(..count) == 0
    }

    pub fn choose<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random_usize(..options.len())].clone()
    }

    /// Calls `make` with a probability of 1/2.
    pub fn random_option<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.rng.bool().then(|| make(self))
    }

    /// `len` uniform values within ±1.
    pub fn random_values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.rng.f32() * 2.0 - 1.0).collect()
    }

    /// Appends `len` poisoned elements to the arena after a random gap, and returns their offset.
    pub fn reserve(&mut self, len: usize) -> usize {
        let start = self.arena.len() + self.random_usize(..3);
        self.arena.resize(start + len, POISON);
        start
    }

    pub fn append_values(&mut self, values: &[f32]) -> usize {
        let start = self.reserve(values.len());
        self.arena[start..].copy_from_slice(values);
        start
    }

    /// Reserves `count` rows of `len` elements that are dense, strided or shuffled, and returns
    /// their offsets.
    pub fn reserve_rows(&mut self, count: usize, len: usize) -> Vec<u32> {
        let row_stride = len + self.choose(&[0, 0, 1, 5]);
        let start = self.reserve(count * row_stride);
        let mut rows: Vec<_> = (0..count).map(|row| (start + row * row_stride) as u32).collect();
        if self.one_in(4) {
            self.rng.shuffle(&mut rows);
        }
        rows
    }

    /// Writes `len` random values from offset `start`, with the given `stride`.
    pub fn fill_random(&mut self, start: usize, len: usize, stride: usize) {
        for (index, value) in self.random_values(len).into_iter().enumerate() {
            self.arena[start + index * stride] = value;
        }
    }

    pub fn random_rows(&mut self, count: usize, len: usize) -> Vec<u32> {
        let rows = self.reserve_rows(count, len);
        rows.iter().for_each(|&row| self.fill_random(row as usize, len, 1));
        rows
    }

    pub fn read_value(&self, offset: usize) -> f64 {
        f64::from(self.arena[offset])
    }

    pub fn read_row(&self, start: usize, len: usize) -> Vec<f64> {
        (start..start + len).map(|offset| self.read_value(offset)).collect()
    }

    pub fn expect_near(&mut self, offset: usize, value: f64, tolerance: f64) {
        self.expected.insert(offset, Expected::Near { value, tolerance });
    }

    pub fn expect_bits(&mut self, offset: usize, value: f32) {
        self.expected.insert(offset, Expected::Bits(value));
    }

    /// Checks that `kernel` writes the expected outputs and nothing else, and that any partition
    /// and order of its tasks is bit-identical.
    pub fn check_kernel(&mut self, kernel: Box<dyn Kernel>) {
        let (task_count, required_arena_len) = (kernel.task_count(), kernel.required_arena_len());
        assert!(
            required_arena_len <= self.arena.len(),
            "required_arena_len {required_arena_len} exceeds arena length {}",
            self.arena.len()
        );
        assert!(
            self.expected.keys().all(|&offset| offset < required_arena_len),
            "an output is past required_arena_len"
        );
        let baseline = self.run_kernel(&*kernel, &[(0..task_count, false)]);
        for (offset, &actual) in baseline.iter().enumerate() {
            let unchanged = Expected::Bits(self.arena.get(offset).copied().unwrap_or(POISON));
            let expected = self.expected.get(&offset).unwrap_or(&unchanged);
            match expected {
                _ if expected.matches(actual) => {}
                Expected::Bits(value) => {
                    panic!("element {offset} is {actual:e}, expected exactly {value:e}")
                }
                Expected::Near { value, tolerance } => {
                    panic!("element {offset} is {actual:e}, expected {value:e} ± {tolerance:e}")
                }
            }
        }
        let mut split_points =
            [0, self.random_usize(..=task_count), self.random_usize(..=task_count), task_count];
        split_points.sort_unstable();
        let mut partial_calls: Vec<_> =
            split_points.windows(2).map(|c| (c[0]..c[1], self.rng.bool())).collect();
        self.rng.shuffle(&mut partial_calls);
        for calls in [&[(0..task_count, true)], &partial_calls[..]] {
            let output = self.run_kernel(&*kernel, calls);
            let is_bit_identical =
                baseline.iter().zip(&output).all(|(a, b)| a.to_bits() == b.to_bits());
            assert!(is_bit_identical, "{calls:?} is not bit-identical to one forward call");
        }
    }

    /// Returns the arena and its padding after `calls`, each a range of tasks and whether to run it
    /// backwards.
    fn run_kernel(&self, kernel: &dyn Kernel, calls: &[(Range<usize>, bool)]) -> Vec<f32> {
        let mut arena = [&self.arena[..], &[POISON; OVERREAD_PADDING]].concat();
        // Poisoning the elements past `required_arena_len` shows that no result depends on them.
        let out_of_range = kernel.required_arena_len()..self.arena.len();
        arena[out_of_range.clone()].fill(POISON);
        for (tasks, backwards) in calls {
            let mut scratch =
                AlignedBuffer::from_slice(&vec![POISON; kernel.scratch_len() + OVERREAD_PADDING]);
            // SAFETY: both buffers have over-read padding, and `tasks` is within the task count.
            unsafe {
                match backwards {
                    true => kernel.run_backwards(
                        arena.as_mut_ptr(),
                        scratch.as_mut_ptr(),
                        tasks.clone(),
                    ),
                    false => kernel.run(arena.as_mut_ptr(), scratch.as_mut_ptr(), tasks.clone()),
                }
            }
            assert!(
                is_poisoned(&scratch[kernel.scratch_len()..]),
                "the kernel wrote past scratch_len"
            );
        }
        assert!(
            is_poisoned(&arena[out_of_range.clone()]),
            "the kernel wrote past required_arena_len"
        );
        arena[out_of_range.clone()].copy_from_slice(&self.arena[out_of_range]);
        arena
    }
}

fn is_poisoned(values: &[f32]) -> bool {
    values.iter().all(|value| value.to_bits() == POISON.to_bits())
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}
