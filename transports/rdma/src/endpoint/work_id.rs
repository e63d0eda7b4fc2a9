//! The ids of a connection's work requests.

/// A work request's id. The generation makes a completion harmless if it comes after its connection has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkId(pub u64);

impl WorkId {
    pub(super) const RECEIVE: u64 = 1 << 23;
    /// Its completion ends no other request. As part of `CONNECTION`, it costs other cards no test.
    pub(super) const UNORDERED: u64 = 1 << 22;
    pub(super) const SEQUENCE: u64 = Self::UNORDERED - 1;
    pub(super) const CONNECTION: u64 = !(Self::RECEIVE | Self::SEQUENCE);

    /// The low 24 bits of `generation` count.
    pub fn new(slot: u16, generation: u64) -> Self {
        Self(u64::from(slot) << 48 | (generation & 0xff_ffff) << 24)
    }

    #[inline]
    pub fn slot(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline]
    pub(super) fn numbered(self, sequence: u64) -> u64 {
        self.0 | sequence & Self::SEQUENCE
    }

    /// How far the request's sequence number is ahead of `base`.
    #[inline]
    pub(super) fn distance_from(self, base: u64) -> u64 {
        self.0.wrapping_sub(base) & Self::SEQUENCE
    }
}
