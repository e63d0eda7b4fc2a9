//! What goes wrong in a pool.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tiderace_config::text::{printable, printable_path};

/// Each displays as one line, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("{} does not exist; create or mount it", printable_path(.0))]
    NoFolder(PathBuf),
    #[error(
        "{} has no pool.json, though volumes were served from it; mount it, or put that file back. To start afresh \
         there, take the pool out of the config and use `tiderace pool add`",
        printable_path(.0)
    )]
    NotMounted(PathBuf),
    #[error("{} does not answer; check its disk and the kernel log", printable_path(.0))]
    NoAnswer(PathBuf),
    #[error("another process serves {}; this one takes it over when that one stops", printable_path(.0))]
    Locked(PathBuf),
    #[error("{} cannot be used: {}; put it back from a backup, upgrade tiderace, or delete its folder", printable_path(.path), printable(.cause))]
    Damaged { path: PathBuf, cause: String },
    #[error("{} is no folder with a fitting volume.json; put that file back or restore a snapshot, move it out of the pool, or choose another name", printable_path(.0))]
    Foreign(PathBuf),
    #[error("{} and {} have one name; move the folder that you do not want out of its pool", printable_path(.0), printable_path(.1))]
    Twice(PathBuf, PathBuf),
    #[error("it has old data, since the volume has been moved to {}; set its pool to that one", printable_path(.0))]
    Outdated(PathBuf),
    #[error("{} is not tiderace's, and would be deleted with its folder; move it elsewhere first", printable_path(.0))]
    Guest(PathBuf),
    #[error("cannot {doing} {}: {cause}; {}", printable_path(.path), advice(.cause))]
    Io { doing: &'static str, path: PathBuf, cause: io::Error },
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOSPC | Errno::DQUOT))
}

fn advice(cause: &io::Error) -> &'static str {
    match Errno::from_io_error(cause) {
        _ if is_full(cause) => "remove snapshots or volumes there, or grow its file system",
        Some(Errno::FBIG) => "its file system holds no file that long, so choose a smaller size",
        _ => tiderace_config::files::limit_to_raise(cause).unwrap_or("check its permissions and its disk"),
    }
}

pub fn failed<E: Into<io::Error>>(doing: &'static str, path: &Path) -> impl FnOnce(E) -> PoolError {
    move |cause| PoolError::Io { doing, path: path.to_owned(), cause: cause.into() }
}
