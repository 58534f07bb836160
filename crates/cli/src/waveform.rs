//! The layout of audio samples and channels in a tensor.

use anyhow::Result;
use pulsenn::{Port, Size};

/// The channel count of 7.1 surround audio. A longer axis is taken to hold features.
pub const MAX_CHANNELS: usize = 8;

/// The time and channel axes of a waveform input. Every other axis has size 1.
pub struct WaveformLayout {
    rank: usize,
    pub time_axis: usize,
    /// A static axis of 2 to [`MAX_CHANNELS`], else the last other symbolic axis, even a batch axis.
    channel_axis: Option<usize>,
    /// `None` if the channel axis is symbolic.
    pub channel_count: Option<usize>,
}

/// Returns `explicit_axis`, else the last symbolic axis of `shape` that is not a leading batch
/// axis, else the longest. Returns `None` for a scalar.
pub fn find_time_axis(shape: &[Size], explicit_axis: Option<usize>) -> Option<usize> {
    let static_len = |axis: usize| if let Size::Fixed(size) = shape[axis] { size } else { 0 };
    let longest_axis = (0..shape.len()).max_by_key(|&axis| static_len(axis))?;
    let symbolic_axis = shape.iter().rposition(|size| matches!(size, Size::Named(_)));
    let symbolic_axis =
        symbolic_axis.filter(|&axis| axis > 0 || static_len(longest_axis) <= MAX_CHANNELS);
    explicit_axis.or(symbolic_axis).or(Some(longest_axis))
}

impl WaveformLayout {
    /// Returns `None` if `port` cannot be a waveform. A `time_axis` of `None` is inferred.
    pub fn from_port(port: &Port, time_axis: Option<usize>) -> Option<Self> {
        let shape = port.shape.as_ref().filter(|_| port.dtype.is_float())?;
        let time_axis = find_time_axis(shape, time_axis).filter(|&axis| axis < shape.len())?;
        let (mut channel_axis, mut channel_count) = (None, None);
        for (axis, size) in shape.iter().enumerate().filter(|&(axis, _)| axis != time_axis) {
            match (size, channel_count) {
                (Size::Fixed(1), _) | (Size::Named(_), Some(_)) => {}
                (Size::Fixed(count @ 2..=MAX_CHANNELS), None) => {
                    (channel_axis, channel_count) = (Some(axis), Some(*count));
                }
                (Size::Fixed(_), _) => return None,
                (Size::Named(_), None) => channel_axis = Some(axis),
            }
        }
        let channel_count = channel_count.or(channel_axis.is_none().then_some(1));
        Some(Self { rank: shape.len(), time_axis, channel_axis, channel_count })
    }

    /// Like [`from_port`](Self::from_port), but returns a usage error in place of `None`.
    pub fn require_from_port(port: &Port, time_axis: Option<usize>) -> Result<Self> {
        let Some(layout) = Self::from_port(port, time_axis) else {
            let name = &port.name;
            usage_error!("input {name:?} is {port}, which is not a waveform: pass an .npy file");
        };
        Ok(layout)
    }

    /// Returns the shape of zero frames of `channel_count` channels.
    pub fn get_empty_shape(&self, channel_count: usize) -> Vec<usize> {
        let mut shape = vec![1; self.rank];
        shape[self.time_axis] = 0;
        if let Some(axis) = self.channel_axis {
            shape[axis] = channel_count;
        }
        shape
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infers_time_axis_and_channel_count() {
        let cases = [
            ("T", Some((0, Some(1)))),
            ("1 T", Some((1, Some(1)))),
            ("B T", Some((1, None))),
            ("B 2 T", Some((2, Some(2)))),
            ("1 T 2", Some((1, Some(2)))),
            ("T 2", Some((0, Some(2)))),
            ("B 512", Some((1, None))),
            ("1 T 257", None),
        ];
        for (shape, expected) in cases {
            let parse_size =
                |text: &str| text.parse().map_or(Size::Named(text.into()), Size::Fixed);
            let port = Port {
                name: "x".into(),
                dtype: pulsenn::DType::F32,
                shape: Some(shape.split(' ').map(parse_size).collect()),
                form: Default::default(),
            };
            let layout = WaveformLayout::from_port(&port, None);
            assert_eq!(layout.map(|x| (x.time_axis, x.channel_count)), expected, "{shape}");
        }
    }
}
