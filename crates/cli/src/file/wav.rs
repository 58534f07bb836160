//! Writing WAV files.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, ensure};
use hound::WavSpec;
use pulsenn::TensorView;

use super::raw::SampleFormat;
use super::spool::Spool;

/// The limit of a WAV file's 32-bit length fields, minus an upper bound of the header size.
const MAX_DATA_BYTES: u64 = u32::MAX as u64 - 128;

/// Writes the interleaved float samples of `spool` to `file`, encoded as `format`.
pub fn write_wav(
    file: &mut File,
    spool: &mut Spool,
    channel_count: u16,
    sample_rate: u32,
    format: SampleFormat,
) -> Result<()> {
    let (bits_per_sample, sample_format) = match format {
        SampleFormat::F32 => (32, hound::SampleFormat::Float),
        SampleFormat::S16 => (16, hound::SampleFormat::Int),
    };
    let bytes = spool.shape().iter().product::<usize>() as u64 * u64::from(bits_per_sample / 8);
    ensure!(
        bytes <= MAX_DATA_BYTES,
        "a WAV file holds at most 4 GiB: write .npy, or raw samples with -"
    );
    let spec = WavSpec { channels: channel_count, sample_rate, bits_per_sample, sample_format };
    // Only the header comes from `hound`, whose writer takes one sample per call and is much slower.
    let mut header = spec.into_header_for_infinite_file();
    let header_len = header.len();
    header[4..8].copy_from_slice(&(bytes as u32 + header_len as u32 - 8).to_le_bytes());
    header[header_len - 4..].copy_from_slice(&(bytes as u32).to_le_bytes());
    file.write_all(&header)?;
    let dtype = spool.dtype();
    spool.for_each_block(|bytes, _| {
        let shape = [bytes.len() / dtype.size()];
        Ok(file.write_all(
            format.encode_samples(TensorView::from_bytes(dtype, &shape, bytes)?).bytes(),
        )?)
    })
}
