//! An allocator under which no two allocations share a cache line.
//!
//! The control core allocates for connections of different data cores in turn, so their memory would be neighbours.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use crossbeam_utils::CachePadded;

/// Leaves a line unused behind each allocation. Unlike aligning them, that leaves fresh pages untouched.
pub struct CachePaddedAllocator;

impl CachePaddedAllocator {
    pub const LINE_BYTES: usize = align_of::<CachePadded<u8>>();

    fn widen(size: usize, align: usize) -> Option<Layout> {
        Layout::from_size_align(size.checked_add(Self::LINE_BYTES)?, align).ok()
    }
}

// SAFETY: every call goes to the system's allocator, with the same wider layout for the same block.
unsafe impl GlobalAlloc for CachePaddedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(wide) = Self::widen(layout.size(), layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: a wider layout is not empty.
        unsafe { System.alloc(wide) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(wide) = Self::widen(layout.size(), layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(wide) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some(wide) = Self::widen(layout.size(), layout.align()) {
            // SAFETY: the block was allocated with this wider layout.
            unsafe { System.dealloc(block, wide) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let Some(old) = Self::widen(layout.size(), layout.align()) else { return std::ptr::null_mut() };
        let Some(new) = Self::widen(size, layout.align()) else { return std::ptr::null_mut() };
        // SAFETY: the block was allocated with the first, and the second has shown that its size is valid.
        unsafe { System.realloc(block, old, new.size()) }
    }
}
