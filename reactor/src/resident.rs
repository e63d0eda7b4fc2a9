//! Faults memory in before a data core uses it.
//!
//! A page fault can wait for the process's memory lock, which a worker holds while it maps or registers memory.
//! One on code that has not run lately waits for the disk that the program is on.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// Keeps the code of the program and its libraries in memory, as far as the memlock limit allows.
pub fn lock_code() {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let is_code_or_constants = |line: &&str| line.contains(" r-xp ") || (line.contains(" r--p ") && line.contains('/'));
    for line in String::from_utf8_lossy(&maps).lines().filter(is_code_or_constants) {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).ok());
        if let Some(start) = bounds.next().flatten()
            && let Some(end) = bounds.next().flatten()
        {
            // SAFETY: locking changes no byte, and fails where nothing is mapped.
            unsafe { libc::mlock(std::ptr::without_provenance(start), end.saturating_sub(start)) };
        }
    }
}

/// Writes to all of `room`.
pub fn touch<T>(room: &mut [MaybeUninit<T>]) {
    // Hidden from the compiler, which would otherwise ask the allocator for zeroed pages and leave them untouched.
    std::hint::black_box(&mut *room).fill_with(MaybeUninit::zeroed);
    std::hint::black_box(room);
}

/// An empty vector whose capacity is in memory already.
pub fn resident<T>(capacity: usize) -> Vec<T> {
    let mut vector = Vec::with_capacity(capacity);
    touch(vector.spare_capacity_mut());
    vector
}
