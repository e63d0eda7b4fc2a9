//! Kernel TLS: a socket that encrypts what it is sent, and gives what it has decrypted (`linux/tls.h`).

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

use crate::records::content;
use crate::suite::TrafficSecret;
use crate::{Secrets, Suite};

/// An older kernel calls a socket readable with part of a record, and io_uring then spins and takes a thread for it.
const OLDEST_KERNEL: [u32; 2] = [6, 5];

fn is_recent_enough(release: &str) -> bool {
    release
        .split(|letter: char| !letter.is_ascii_digit())
        .map_while(|number| number.parse::<u32>().ok())
        .ge(OLDEST_KERNEL)
}

fn set_option(socket: BorrowedFd, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
    let len = value.len().try_into().expect("an option is short");
    // SAFETY: the kernel reads `len` bytes of `value`, and keeps no pointer to it.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), len) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// A `tls12_crypto_info_aes_gcm_128` or `_256`, which have no padding.
fn crypto_info(secret: &TrafficSecret) -> Vec<u8> {
    let cipher = match secret.suite {
        Suite::Aes128Sha256 => libc::TLS_CIPHER_AES_GCM_128,
        Suite::Aes256Sha384 => libc::TLS_CIPHER_AES_GCM_256,
    };
    let (key, iv) = secret.key_and_iv();
    let (salt, iv) = iv.split_at(libc::TLS_CIPHER_AES_GCM_128_SALT_SIZE);
    let key = &key[..secret.suite.key_bytes()];
    [&libc::TLS_1_3_VERSION.to_ne_bytes(), &cipher.to_ne_bytes(), iv, key, salt, &secret.sequence.to_be_bytes()]
        .concat()
}

/// Gives the secrets back if the kernel has no TLS that we can use, and the socket is then as it was. After an error it is of no use.
///
/// It may wait for the kernel to load its modules.
pub fn install(socket: BorrowedFd, secrets: Secrets) -> Result<Option<Secrets>, Errno> {
    if !is_recent_enough(&rustix::system::uname().release().to_string_lossy()) {
        return Ok(Some(secrets));
    }
    let has_begun = set_option(socket, libc::SOL_TCP, libc::TCP_ULP, b"tls")
        .and_then(|()| set_option(socket, libc::SOL_TLS, libc::TLS_TX, &crypto_info(&secrets.sending)));
    if has_begun.is_err() {
        return Ok(Some(secrets));
    }
    set_option(socket, libc::SOL_TLS, libc::TLS_RX, &crypto_info(&secrets.receiving))?;
    // Not `TLS_RX_EXPECT_NO_PAD`, which would save a copy: Linux 6.12 then misplaces the data of records that are padded.
    Ok(None)
}

/// A plain receive fails with `EIO` at any record that is not data. This takes that record, and says whether it is a
/// message of the handshake protocol, such as a KeyUpdate, and not an alert.
pub fn is_at_handshake_record(socket: BorrowedFd) -> bool {
    #[repr(C)]
    struct RecordType {
        header: libc::cmsghdr,
        kind: u8,
    }
    let mut first_byte = 0u8;
    let mut vector = libc::iovec { iov_base: (&raw mut first_byte).cast(), iov_len: 1 };
    // SAFETY: both are plain data, for which all zeroes are valid.
    let (mut control, mut message) = unsafe { std::mem::zeroed::<(RecordType, libc::msghdr)>() };
    message.msg_iov = &raw mut vector;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<RecordType>() as _;
    // SAFETY: the message points at the three locals above with their true lengths, and they outlive the call.
    unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, libc::MSG_DONTWAIT) };
    control.header.cmsg_level == libc::SOL_TLS && control.kind == content::HANDSHAKE
}

#[cfg(test)]
mod tests {
    #[test]
    fn kernels_are_compared_by_number() {
        let releases = ["6.1.0-40-amd64", "6.4.16", "6.5", "6.12.57+deb12-amd64", "7.0-rc1", ""];
        assert_eq!(releases.map(super::is_recent_enough), [false, false, true, true, true, false]);
    }
}
