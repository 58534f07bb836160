//! Atomic replacement of an output file, shared by `compress` and the CLI.

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file that has no name until [`commit`](Self::commit), so that a process which fails or is
/// killed leaves neither a partial output nor a temporary file.
#[derive(Debug)]
pub struct AtomicFile {
    file: File,
    path: PathBuf,
}

impl AtomicFile {
    /// Creates an empty anonymous file on the file system of `path`.
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = Self::resolve_path(path)?;
        let directory = path.parent().unwrap_or(&path);
        let file = open_linkable(directory).or_else(|_| tempfile::tempfile_in(directory))?;
        Ok(Self { file, path })
    }

    /// Returns the absolute path that writing `path` replaces: the target of a symbolic link, not
    /// the link. Fails if its directory is missing, or if it exists and is not a regular file.
    pub fn resolve_path(path: &Path) -> io::Result<PathBuf> {
        if path.is_file() {
            return path.canonicalize();
        }
        let path = std::path::absolute(path)?;
        match path.parent().zip(path.file_name()) {
            Some((directory, name)) if !path.exists() => Ok(directory.canonicalize()?.join(name)),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }

    /// The resolved destination.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The anonymous file, for writing.
    pub fn file_mut(&mut self) -> &mut File {
        &mut self.file
    }

    /// Renames the file to its destination, and returns that path. It takes the permissions of the
    /// file that it replaces, or else the default permissions of a new file.
    pub fn commit(mut self) -> io::Result<PathBuf> {
        let directory = self.path.parent().unwrap_or(&self.path);
        let builder = tempfile::Builder::new();
        copy_permissions(&self.path, &self.file)?;
        let temporary_path = match builder.make_in(directory, |path| link_file(&self.file, path)) {
            Ok(link) => link.into_temp_path(),
            // Other systems cannot give a name to an anonymous file.
            Err(_) => {
                let mut copy: NamedTempFile =
                    builder.make_in(directory, |path| File::create_new(path))?;
                copy_permissions(&self.path, copy.as_file())?;
                self.file.rewind()?;
                io::copy(&mut self.file, copy.as_file_mut())?;
                copy.into_temp_path()
            }
        };
        temporary_path.persist(&self.path)?;
        Ok(self.path)
    }
}

/// Gives `file` the mode of the file at `path`, if there is one, and its owner where permitted.
fn copy_permissions(path: &Path, file: &File) -> io::Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        _ = fchown(file, None, Some(metadata.gid()));
        _ = fchown(file, Some(metadata.uid()), None);
    }
    // File systems without modes, such as FAT, reject even a change that has no effect.
    if file.metadata()?.permissions() == metadata.permissions() {
        return Ok(());
    }
    file.set_permissions(metadata.permissions())
}

#[cfg(target_os = "linux")]
fn open_linkable(directory: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(rustix::fs::open(directory, flags, Mode::from_raw_mode(0o666))?.into())
}

#[cfg(target_os = "linux")]
fn link_file(file: &File, path: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD};
    let source = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    Ok(rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(not(target_os = "linux"))]
fn open_linkable(_directory: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
fn link_file(_file: &File, _path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs::{self, Permissions};
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn has_no_name_before_commit_and_preserves_the_mode() {
        for is_linkable in [true, false] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("output");
            fs::write(&path, "old").unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
            let mut file = AtomicFile::create(&path).unwrap();
            if !is_linkable {
                file.file = NamedTempFile::new_in(&directory).unwrap().into_file();
            }
            file.file_mut().write_all(b"new").unwrap();
            let count_files = || directory.path().read_dir().unwrap().count();
            assert_eq!((count_files(), fs::read(&path).unwrap()), (1, b"old".into()));
            file.commit().unwrap();
            assert_eq!((count_files(), fs::read(&path).unwrap()), (1, b"new".into()));
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        }
    }
}
