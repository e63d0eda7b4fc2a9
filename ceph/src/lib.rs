//! librados and librbd, loaded at run time, so that only those who use Ceph need them.
//!
//! Except where one says otherwise, a call here waits for the cluster, and has no timeout. Dropping a handle does too.

#![allow(unsafe_code)]

mod cluster;
mod image;
mod images;
mod library;
mod locks;
mod objects;
mod requests;
mod resizes;
mod watch;

use std::ffi::{CStr, CString, c_char};

pub use rustix::io::Errno;

pub use self::cluster::{Cluster, ConnectError, Credentials, Pool};
pub use self::image::{Image, Snapshot};
pub use self::library::{is_loaded, load};
pub use self::locks::{Locker, Watcher};
pub use self::objects::{Condition, Object};
pub use self::requests::Request;
pub use self::resizes::WatchedImage;
pub use self::watch::{Notification, Watch};

pub type Result<T> = std::result::Result<T, Errno>;

/// What every call of a client ends with once Ceph has blocklisted it.
pub const BLOCKLISTED: Errno = Errno::SHUTDOWN;

/// Both libraries give a count, or an error's number with a minus.
fn check<N: TryInto<i64>>(outcome: N) -> Result<usize> {
    let outcome = outcome.try_into().map_err(|_| Errno::OVERFLOW)?;
    match outcome {
        -4095..0 => Err(Errno::from_raw_os_error(i32::try_from(-outcome).unwrap_or(libc::EIO))),
        _ => usize::try_from(outcome).map_err(|_| Errno::IO),
    }
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| Errno::INVAL)
}

/// # Safety
/// `text` is null, or ends in a zero byte.
unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, so the caller vouches for its end.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// # Safety
/// `start` is null, or has `len` bytes.
unsafe fn bytes(start: *const c_char, len: usize) -> Vec<u8> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: it is not null, so the caller vouches for its length.
    unsafe { std::slice::from_raw_parts(start.cast(), len) }.to_vec()
}
