//! Sleeping on descriptors, for a core that has no ring.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::time::Duration;

/// May return early.
pub fn wait_until_readable(descriptors: impl Iterator<Item = RawFd>, at_most: Duration) {
    let mut entries: Vec<_> = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let millis = i32::try_from(at_most.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX);
    // SAFETY: the pointer and count are those of `entries`, which the call alone uses until it returns.
    unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, millis) };
}
