//! NumPy's `.npz` files: zip archives of `.npy` files.

use std::fs::File;
use std::io::{self, Seek};

use anyhow::{Context, Result};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy::{self, NpyReader};
use super::spool::Spool;

/// Returns each array with its name. Arrays are extracted to anonymous files, for random access.
pub fn read_npz(file: File) -> Result<Vec<(String, NpyReader)>> {
    let mut archive = ZipArchive::new(file).context("it is not an .npz file")?;
    let member_count = archive.len();
    let extract_array = |index| {
        let mut member = archive.by_index(index)?;
        let name = member.name()?.to_string();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let mut file = tempfile::tempfile()?;
        io::copy(&mut member, &mut file)?;
        file.rewind()?;
        let array = NpyReader::new(file).with_context(|| format!("array {name:?}"))?;
        Ok((name, array))
    };
    (0..member_count).map(extract_array).collect()
}

/// Writes `arrays` to `file` as an uncompressed archive.
pub fn write_npz<'a>(
    file: &mut File,
    arrays: impl Iterator<Item = (&'a str, &'a mut Spool)>,
) -> Result<()> {
    let mut archive = ZipWriter::new(file);
    for (name, spool) in arrays {
        let mut array = tempfile::tempfile()?;
        npy::write_npy(&mut array, spool)?;
        array.rewind()?;
        let is_large = array.metadata()?.len() >= u64::from(u32::MAX);
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        archive.start_file(format!("{name}.npy"), options.large_file(is_large))?;
        io::copy(&mut array, &mut archive)?;
    }
    archive.finish()?;
    Ok(())
}
