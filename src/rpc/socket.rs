//! The socket file: making it, finding out who is behind it, and removing it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tiderace_config::text::printable_path;

/// The size of `sun_path`, less its terminator.
const MAX_PATH_BYTES: usize = 107;
const BACKLOG: i32 = 64;
/// Connecting waits only when the backlog is full, which is proof enough of a listener.
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

/// Each displays as one line, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error(
        "the socket {} is in use by a running process; stop that one, or give this one its own --socket and \
         --state-dir",
        printable_path(.0)
    )]
    InUse(PathBuf),
    #[error("{} exists and is not a socket; move it away, or choose another --socket", printable_path(.0))]
    NotASocket(PathBuf),
    #[error(
        "the socket path {} is longer than the {MAX_PATH_BYTES} bytes that Linux allows; choose a shorter --socket",
        printable_path(.0)
    )]
    PathTooLong(PathBuf),
    #[error(
        "cannot listen on {}: {cause}; choose a --socket in a folder that this user can write",
        printable_path(.path)
    )]
    Io { path: PathBuf, cause: io::Error },
}

pub(super) fn check_length(path: &Path) -> Result<(), SocketError> {
    if path.as_os_str().len() > MAX_PATH_BYTES { Err(SocketError::PathTooLong(path.to_owned())) } else { Ok(()) }
}

pub(super) fn connect(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let stream = UnixStream::from(new_socket(SocketFlags::empty())?);
    // The send timeout also bounds connect's wait for room in the backlog.
    stream.set_write_timeout(Some(timeout))?;
    rustix::net::connect(&stream, &SocketAddrUnix::new(path)?)?;
    Ok(stream)
}

fn new_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}

/// Removes the file when dropped, unless another has taken its place.
#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    device_and_inode: (u64, u64),
}

impl SocketFile {
    /// The listener does not block.
    pub fn listen(path: &Path) -> Result<(Self, UnixListener), SocketError> {
        check_length(path)?;
        let failed = |cause| SocketError::Io { path: path.to_owned(), cause };
        match fs::symlink_metadata(path) {
            Ok(metadata) if !metadata.file_type().is_socket() => return Err(SocketError::NotASocket(path.to_owned())),
            Ok(_) if is_live(path).map_err(failed)? => return Err(SocketError::InUse(path.to_owned())),
            Ok(_) => fs::remove_file(path).map_err(failed)?,
            // Whatever else is wrong with the path, binding reports it.
            Err(_) => {}
        }
        Self::bind(path).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => SocketError::InUse(path.to_owned()),
            _ => failed(cause),
        })
    }

    /// For one that another process has made.
    pub fn take_over(path: &Path, listener: BorrowedFd) -> Self {
        // Clients that ask who is at the other end are told of whoever has listened last.
        _ = rustix::net::listen(listener, BACKLOG);
        Self { path: path.to_owned(), device_and_inode: device_and_inode(path).unwrap_or_default() }
    }

    fn bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let socket = new_socket(SocketFlags::NONBLOCK)?;
        // Linux gives the file the mode of the unbound socket, so it is never open to others.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        let file = Self { path: path.to_owned(), device_and_inode: device_and_inode(path)? };
        rustix::net::listen(&socket, BACKLOG)?;
        Ok((file, socket.into()))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if device_and_inode(&self.path).is_ok_and(|found| found == self.device_and_inode) {
            // A file left behind is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn device_and_inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

fn is_live(path: &Path) -> io::Result<bool> {
    match connect(path, PROBE_TIMEOUT) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(true),
    }
}
