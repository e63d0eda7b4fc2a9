//! The two things that safe code cannot do: be an allocator, and use memory as a socket or card does.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use tiderace_reactor::Gather;

use crate::meter::note_call;

/// The system's allocator, with each call noted for [`crate::meter`].
pub struct CountingAllocator;

// SAFETY: every block is made, resized and freed by `System` alone, and `note_call` neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note_call();
        // SAFETY: our caller promises a layout of non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note_call();
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        note_call();
        // SAFETY: our caller promises a live block of ours, and so of `System`'s, and a valid new size.
        unsafe { System.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note_call();
        // SAFETY: our caller promises a live block of ours, and so of `System`'s, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Registered memory that a posted work request names.
#[derive(Clone, Copy)]
pub(crate) struct Lent {
    start: *mut u8,
    pub len: usize,
}

impl Lent {
    pub fn new(address: u64, len: usize) -> Self {
        Self { start: std::ptr::with_exposed_provenance_mut(crate::index(address)), len }
    }

    /// At its start.
    pub fn place(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: whoever posted the request has promised to keep its memory, and leave it alone, until it completes.
        unsafe { std::ptr::copy(bytes.as_ptr(), self.start, bytes.len()) }
    }

    pub fn to_vec(self) -> Vec<u8> {
        // SAFETY: as in `place`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }
}

/// Only for a batch that has been given to a ring.
pub(crate) fn unsent_bytes(batch: &Gather, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: a stream frees its batches in order, so a buffer that a later batch holds is still unused.
    unsafe { batch.copy_unsent_parts(&mut bytes) };
    bytes
}
