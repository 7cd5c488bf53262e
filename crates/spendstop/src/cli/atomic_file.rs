//! A new file that appears at its path only when it is complete.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

/// A temporary file that only its owner can read.
pub enum AtomicFile {
    /// It has no directory entry, so the kernel deletes it even if the process is killed.
    #[cfg(target_os = "linux")]
    Unnamed(File),
    /// For a system or a file system without `O_TMPFILE`.
    Named(NamedTempFile),
}

impl AtomicFile {
    pub fn create_in(directory: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if let Some(file) = linux::create_unnamed_file(directory) {
            return Ok(Self::Unnamed(file));
        }
        NamedTempFile::new_in(directory).map(Self::Named)
    }

    pub fn as_file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => file,
            Self::Named(file) => file.as_file(),
        }
    }

    /// Syncs the file and links it at `path`. Fails if `path` exists.
    pub fn persist(self, path: &Path) -> io::Result<()> {
        self.as_file().sync_all()?;
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => linux::link_file(&file, path),
            Self::Named(file) => file.persist_noclobber(path).map(drop).map_err(|error| error.error),
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    /// An unprivileged process can link an unnamed file only through this directory.
    const DESCRIPTOR_DIRECTORY: &str = "/proc/self/fd";

    pub fn create_unnamed_file(directory: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let descriptor = rustix::fs::open(directory, flags, Mode::RUSR | Mode::WUSR).ok()?;
        Path::new(DESCRIPTOR_DIRECTORY).exists().then(|| descriptor.into())
    }

    pub fn link_file(file: &File, path: &Path) -> io::Result<()> {
        let source_path = format!("{DESCRIPTOR_DIRECTORY}/{}", file.as_raw_fd());
        Ok(rustix::fs::linkat(CWD, source_path, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}
