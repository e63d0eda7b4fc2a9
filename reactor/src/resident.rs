//! Faults memory in before a data core uses it.
//!
//! A page fault can wait for the process's memory lock, which a worker holds while it maps or registers memory.

use std::mem::MaybeUninit;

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
