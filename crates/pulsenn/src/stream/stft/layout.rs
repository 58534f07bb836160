//! The axes of a spectrum tensor: frames, bins, complex parts and channels.

use realfft::num_complex::Complex32;

use crate::{Error, Result};

/// The axes of a tensor that holds spectra.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    letters: Vec<u8>,
    /// The shape, for the frames that it was last given.
    pub shape: Vec<usize>,
}

/// The offsets in a tensor of one channel's frame.
#[derive(Clone, Copy)]
pub(super) struct FrameLayout {
    start: usize,
    bin: usize,
    imaginary: Option<usize>,
}

impl Layout {
    /// The layout of a `description` of this shape, whose `time_axis` axis is known for a model that has one.
    pub fn new(
        description: &str,
        shape: &[usize],
        time_axis: Option<usize>,
        bins: usize,
        letters: Option<&str>,
    ) -> Result<Self> {
        let make_error = |reason: &str| {
            let mut sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
            time_axis.into_iter().for_each(|axis| sizes[axis] = "frames".into());
            Error::Input(format!("{description}, [{}], {reason}", sizes.join(", ")))
        };
        let letters = match letters {
            Some(letters) => letters.as_bytes().to_vec(),
            None => infer_letters(shape, time_axis, bins).ok_or_else(|| {
                make_error(&format!(
                    "is not unambiguously a spectrum of {bins} bins: check the size, or give a layout such as \"bftc\""
                ))
            })?,
        };
        let is_axis_valid = |(axis, (&letter, &size)): (usize, (&u8, &usize))| {
            let is_sized = match letter {
                b'f' => size == bins || size + 1 == bins,
                b'c' => size == 2,
                b'b' => size > 0,
                b't' => time_axis.is_some() || size > 0,
                _ => letter == b'1' && size == 1,
            };
            is_sized
                && (letter == b'1' || !letters[..axis].contains(&letter))
                && time_axis.is_none_or(|time_axis| (axis == time_axis) == (letter == b't'))
        };
        if letters.len() != shape.len()
            || !letters.contains(&b'f')
            || !letters.iter().zip(shape).enumerate().all(is_axis_valid)
        {
            let letters = String::from_utf8_lossy(&letters);
            return Err(make_error(&format!(
                "does not have the layout {letters:?}, where t is frames, f is {bins} bins, c is 2 parts, b is channels and 1 is an axis of 1"
            )));
        }
        Ok(Self { letters, shape: shape.to_vec() })
    }

    fn find_axis(&self, letter: u8) -> Option<usize> {
        self.letters.iter().position(|&other| other == letter)
    }

    /// The size of the axis with this letter, which is 1 where there is none.
    pub fn get_size(&self, letter: u8) -> usize {
        self.find_axis(letter).map_or(1, |axis| self.shape[axis])
    }

    pub fn set_frames(&mut self, frames: usize) {
        self.find_axis(b't').into_iter().for_each(|axis| self.shape[axis] = frames);
    }

    pub fn is_complex(&self) -> bool {
        self.find_axis(b'c').is_some()
    }

    pub fn get_frame_layout(&self, channel: usize, frame: usize) -> FrameLayout {
        let stride =
            |letter| self.find_axis(letter).map(|axis| self.shape[axis + 1..].iter().product());
        let start = channel * stride(b'b').unwrap_or(0) + frame * stride(b't').unwrap_or(0);
        FrameLayout { start, bin: stride(b'f').unwrap_or(0), imaginary: stride(b'c') }
    }
}

impl FrameLayout {
    /// Stores bins, or their magnitudes.
    pub fn write(self, bins: &[Complex32], tensor: &mut [f32]) {
        for (offset, bin) in (self.start..).step_by(self.bin).zip(bins) {
            match self.imaginary {
                Some(stride) => (tensor[offset], tensor[offset + stride]) = (bin.re, bin.im),
                None => tensor[offset] = bin.norm(),
            }
        }
    }

    pub fn read(self, tensor: &[f32], bin: usize) -> Complex32 {
        let offset = self.start + bin * self.bin;
        Complex32::new(tensor[offset], self.imaginary.map_or(0.0, |stride| tensor[offset + stride]))
    }
}

/// A model may leave out the highest bin. A first axis holds channels, and another of 2 the parts.
fn infer_letters(shape: &[usize], time_axis: Option<usize>, bins: usize) -> Option<Vec<u8>> {
    let letter = |(axis, &size): (usize, &usize)| match size {
        _ if time_axis == Some(axis) => Some(b't'),
        1 => Some(b'1'),
        _ if size == bins || size + 1 == bins => Some(b'f'),
        _ if axis == 0 => Some(b'b'),
        2 => Some(b'c'),
        _ => None,
    };
    let letters: Vec<_> = shape.iter().enumerate().map(letter).collect::<Option<_>>()?;
    let count = |letter: u8| letters.iter().filter(|&&other| other == letter).count();
    (count(b'f') == 1 && count(b'c') <= 1).then_some(letters)
}
