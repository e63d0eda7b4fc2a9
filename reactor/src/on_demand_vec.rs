//! A vector whose unused capacity takes no memory.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::Region;

/// For a table that each of many connections has, and few ever fill. On the heap, a kernel that always uses hugepages
/// would back all of it.
pub struct OnDemandVec<T> {
    start: NonNull<T>,
    len: usize,
    capacity: usize,
    /// `None` without capacity.
    _region: Option<Region>,
}

// SAFETY: it owns its elements and their memory, as a `Vec` does.
unsafe impl<T: Send> Send for OnDemandVec<T> {}

impl<T> OnDemandVec<T> {
    pub fn with_capacity(capacity: usize) -> std::io::Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "a region starts on a page") };
        if capacity == 0 {
            return Ok(Self { start: NonNull::dangling(), len: 0, capacity, _region: None });
        }
        let bytes = capacity.checked_mul(size_of::<T>()).ok_or(std::io::ErrorKind::OutOfMemory)?;
        let region = Region::on_demand(bytes)?;
        let start = NonNull::new(region.whole().as_ptr().cast()).expect("nothing is mapped at address 0");
        Ok(Self { start, len: 0, capacity, _region: Some(region) })
    }

    /// # Panics
    /// If it is full.
    #[inline]
    pub fn push(&mut self, element: T) {
        assert!(self.len < self.capacity);
        // SAFETY: the place is inside the region, which is this vector's alone, and holds no element yet.
        unsafe { self.start.add(self.len).write(element) };
        self.len += 1;
    }
}

impl<T> Deref for OnDemandVec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `push` has written the first `len` places.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for OnDemandVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only slice.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for OnDemandVec<T> {
    fn drop(&mut self) {
        // SAFETY: each element is dropped once, here, and the region only afterwards.
        unsafe { std::ptr::drop_in_place::<[T]>(&mut **self) }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn it_keeps_and_drops_its_elements() {
        let counted = Rc::new(());
        let mut vector = OnDemandVec::with_capacity(1000).unwrap();
        (0..1000).for_each(|number| vector.push((number, counted.clone())));
        assert!(vector.iter().map(|(number, _)| *number).eq(0..1000));
        drop(vector);
        assert_eq!(Rc::strong_count(&counted), 1);
    }

    #[test]
    fn its_memory_is_barred_from_hugepages() {
        let vector = OnDemandVec::<u64>::with_capacity(1 << 20).unwrap();
        let address = vector.as_ptr().addr();
        let is_its_mapping = |line: &str| {
            let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16));
            matches!((bounds.next(), bounds.next()), (Some(Ok(start)), Some(Ok(end))) if (start..end).contains(&address))
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let flags = maps.lines().skip_while(|line| !is_its_mapping(line)).find(|line| line.starts_with("VmFlags"));
        assert!(flags.unwrap().split(' ').any(|flag| flag == "nh"));
    }
}
