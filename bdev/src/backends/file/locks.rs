//! Keeps other programs off a disk, and finds out whether one is at it.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::FlockOperation;
use rustix::io::Errno;

use super::error::{OpenError, failed};

/// QEMU read-locks the byte at the first of these plus a permission's number while it uses that permission, and the
/// byte at the second plus that number while it denies it to others.
const QEMU_USES: libc::off_t = 100;
const QEMU_DENIES: libc::off_t = 200;
const READ: libc::off_t = 0;
const WRITE: libc::off_t = 1;
const RESIZE: libc::off_t = 3;

/// Call it on the descriptor that does the I/O, so that the locks last as long as a killed process's writes do.
pub(super) fn lock(file: &File, read_only: bool) -> Result<(), OpenError> {
    match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(OpenError::Locked),
        Err(errno) => Err(failed("lock it")(errno)),
        // There `flock` has locked every byte, QEMU's among them.
        Ok(()) if is_on_file_server(file) => Ok(()),
        Ok(()) => lock_as_qemu_does(file, read_only),
    }
}

fn is_on_file_server(file: &File) -> bool {
    const NFS: u32 = 0x6969;
    const CIFS: u32 = 0xff53_4d42;
    const SMB2: u32 = 0xfe53_4d42;
    let kind = rustix::fs::fstatfs(file).ok().and_then(|system| u32::try_from(system.f_type).ok());
    matches!(kind, Some(NFS | CIFS | SMB2))
}

fn lock_as_qemu_does(file: &File, read_only: bool) -> Result<(), OpenError> {
    let used: &[_] = if read_only { &[READ] } else { &[READ, WRITE, RESIZE] };
    let uses = used.iter().map(|permission| (QEMU_USES + permission, QEMU_DENIES + permission));
    let denials = [WRITE, RESIZE].map(|permission| (QEMU_DENIES + permission, QEMU_USES + permission));
    for (ours, conflicting) in uses.chain(denials) {
        // Each side locks before it looks, so of two that come at once at least one sees the other.
        match byte_lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, ours) {
            Ok(_) => {}
            Err(Errno::AGAIN | Errno::ACCESS) => return Err(OpenError::Locked),
            // This file system has no such locks, so QEMU holds none either.
            Err(Errno::INVAL | Errno::NOLCK | Errno::OPNOTSUPP | Errno::NOSYS) => return Ok(()),
            Err(errno) => return Err(failed("lock it")(errno)),
        }
        if byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, conflicting).map_err(failed("lock it"))? != libc::F_UNLCK {
            return Err(OpenError::LockedByQemu);
        }
    }
    Ok(())
}

/// Gives the type of lock that the call leaves in its argument.
fn byte_lock(file: &File, command: i32, kind: i32, byte: libc::off_t) -> Result<i32, Errno> {
    let l_type = kind.try_into().expect("the types of lock are small numbers");
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: both commands that this module passes read and write one `flock`, which outlives the call.
    outcome(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock.l_type.into())
}

/// Whether any process has this regular file open for writing. Ask before opening it so yourself.
///
/// `None` where the kernel does not tell: to all but the file's owner and `CAP_LEASE`, and on a file server.
pub(super) fn has_writer(path: &Path) -> Option<bool> {
    const F_SETSIG: i32 = 10;
    let file = File::open(path).ok().filter(|file| !is_on_file_server(file))?;
    // SAFETY: both commands below take an integer, and touch no memory.
    let set = |command, value: i32| outcome(unsafe { libc::fcntl(file.as_raw_fd(), command, value) });
    // A writer that comes while we hold the lease has a signal sent to us. SIGIO would end the process; this is ignored.
    set(F_SETSIG, libc::SIGURG).ok()?;
    // The lease ends with `file`.
    match set(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => Some(false),
        Err(Errno::AGAIN) => Some(true),
        Err(_) => None,
    }
}

fn outcome(returned: i32) -> Result<(), Errno> {
    match returned {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(()),
    }
}
