//! OpenSSL allocates nothing for a record. This has a process to itself, since it must be the first to call OpenSSL.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tiderace_handover::{Bytes, TlsRecords, TlsSecret};
use tiderace_tls::Records;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

type Allocate = extern "C" fn(usize, *const c_char, c_int) -> *mut c_void;

unsafe extern "C" {
    fn CRYPTO_set_mem_functions(allocate: Allocate, resize: *const c_void, free: *const c_void) -> c_int;
}

extern "C" fn allocate(bytes: usize, _: *const c_char, _: c_int) -> *mut c_void {
    ALLOCATIONS.fetch_add(1, Relaxed);
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(bytes) }
}

#[test]
fn records_are_sealed_and_opened_without_openssls_allocator() {
    // SAFETY: null leaves OpenSSL with the C library's `realloc` and `free`, which fit its `malloc`.
    assert_eq!(unsafe { CRYPTO_set_mem_functions(allocate, std::ptr::null(), std::ptr::null()) }, 1);
    let [sending, receiving] = [(); 2].map(|()| TlsSecret { secret: Bytes(vec![7; 32]), sequence: 0 });
    let saved =
        TlsRecords { sending, receiving, ciphertext: Bytes::default(), owes_key_update: true, has_ended: false };
    let mut records = Records::restore(&saved).unwrap();
    let at_start = ALLOCATIONS.load(Relaxed);
    for _ in 0..100 {
        let mut sealed = Vec::new();
        records.seal_into(&[1; 1000], &mut sealed);
        records.room()[..sealed.len()].copy_from_slice(&sealed);
        records.received(sealed.len());
        assert_eq!(records.read(&mut [0; 2000]), Ok(1000));
    }
    assert!(at_start > 0 && ALLOCATIONS.load(Relaxed) == at_start);
}
