//! Memory for a connection's messages.

use std::mem::ManuallyDrop;

use tiderace_reactor::{Region, wide};

use crate::Local;

/// A registered ring of equal slots.
pub(crate) struct Slots {
    /// Leaked unless [`super::Endpoint::dismantle`] takes it, as the card may still write to it.
    pub(super) region: ManuallyDrop<Region>,
    pub(super) key: u32,
    pub(super) count: u32,
    pub(super) bytes: u32,
}

impl Slots {
    pub fn new(region: Region, key: u32, count: u32, bytes: u32) -> Self {
        Self { region: ManuallyDrop::new(region), key, count, bytes }
    }

    #[inline]
    pub(super) fn offset(&self, index: u32) -> usize {
        wide(index) * wide(self.bytes)
    }

    #[inline]
    pub(super) fn after(&self, index: u32) -> u32 {
        if index + 1 == self.count { 0 } else { index + 1 }
    }

    #[inline]
    pub(super) fn local(&self, index: u32, len: u32) -> Local {
        Local { address: self.region.span(self.offset(index), wide(len)).address(), len, key: self.key }
    }
}
