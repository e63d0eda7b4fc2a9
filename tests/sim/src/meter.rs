//! Counts a thread's calls to the heap. Only a program whose global allocator is [`CountingAllocator`] sees any.
//!
//! Callgrind counts instructions over the same stretches, by the names of the two functions at the end.

use std::cell::Cell;

pub use crate::raw::CountingAllocator;

thread_local! {
    /// `None` while nothing is being counted. It needs no destructor, so using it never allocates.
    static CALLS: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(crate) fn note_call() {
    CALLS.set(CALLS.get().map(|calls| calls + 1));
}

/// Also says how often `work` allocated, reallocated or freed.
pub fn counted<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let outer = CALLS.replace(Some(0));
    let result = switch_on(work);
    (result, CALLS.replace(outer).unwrap_or(0))
}

/// Leaves `work` out of the count.
pub fn exempt<T>(work: impl FnOnce() -> T) -> T {
    let outer = CALLS.take();
    let result = if outer.is_some() { switch_off(work) } else { uncounted(work) };
    CALLS.set(outer);
    result
}

/// Inlined, this would make its callers large, and their saving of registers would be counted against the core.
#[inline(never)]
fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// The result passes through `black_box`, so that the call of `work` is not turned into a jump.
#[inline(never)]
fn switch_on<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(work())
}

#[inline(never)]
fn switch_off<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(work())
}
