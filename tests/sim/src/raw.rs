//! The two things that safe code cannot do: be an allocator, and write to memory as a card does.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use tiderace_reactor::Span;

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

/// Only for the memory of a posted work request.
pub(crate) fn place(bytes: &[u8], into: Span) {
    assert_eq!(bytes.len(), into.len());
    // SAFETY: a span stays mapped for ever, and the lengths agree. Whoever posted the request has promised to leave its
    // memory alone until it completes, so no slice of it is in use.
    unsafe { std::ptr::copy(bytes.as_ptr(), into.as_ptr(), bytes.len()) }
}
