//! Has the C library give freed memory back to the kernel. Other libraries than glibc do so by themselves.

#![allow(unsafe_code)]

/// Left alone, glibc raises both figures whenever a large block is freed, until each thread's arena may keep 64 MiB.
///
/// There are up to eight arenas for each CPU. Each keeps the second figure at its end, where [`trim_heap`] does not reach.
pub fn bound_free_heap() {
    set_thresholds(1 << 20, 128 << 10);
}

/// For a library that allocates each request's data. Otherwise the kernel would clear new pages for every request.
pub fn keep_free_heap() {
    set_thresholds(8 << 20, 32 << 20);
}

#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
fn set_thresholds(mapped_from_bytes: i32, trimmed_from_bytes: i32) {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set numbers, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, mapped_from_bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, trimmed_from_bytes);
    }
}

/// Drops the free pages that lie between blocks in use. It locks each arena in turn, so keep it for rare, large work.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only blocks that are free, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
