//! Stands in for the C library's resolver, so that no made-up host name in a config is sent to a name server.

#![allow(unsafe_code)]

use libc::{addrinfo, c_char, c_int};

// SAFETY: it has the C function's signature, and fails in a way that every caller must expect.
#[unsafe(no_mangle)]
extern "C" fn getaddrinfo(_: *const c_char, _: *const c_char, _: *const addrinfo, _: *mut *mut addrinfo) -> c_int {
    libc::EAI_NONAME
}

/// Panics unless the linker has preferred ours.
pub fn assert_in_force() {
    assert!(std::net::ToSocketAddrs::to_socket_addrs("localhost:0").is_err(), "host names still resolve");
}
