//! The memory that a hand-over may take. To run out would end the old process, and its RAM volumes with it.

use serde::Serialize;
use tiderace_config::format_size;
use tiderace_handover::encoded_len;

/// Of all connections. Much more could not be passed on in the time that hosts wait.
const MOST_UNREAD_BYTES: u64 = 128 << 20;
/// Each process has a part of a message as a struct, as JSON, and as what it is made from or turned into.
const COPIES: u64 = 6;

/// Counts a message's parts as they are made, so that one which is too large is given up before it is whole.
pub struct HandoverRoom {
    spare_bytes: u64,
    taken_bytes: u64,
}

impl HandoverRoom {
    pub fn new(spare_bytes: u64) -> Self {
        Self { spare_bytes, taken_bytes: 0 }
    }

    /// How much input the connections may keep in the pause.
    pub fn most_unread_bytes(&self) -> u64 {
        // Base64 has four bytes for three.
        (self.spare_bytes / COPIES / 4 * 3).min(MOST_UNREAD_BYTES)
    }

    /// Gives the part back if there is room for it.
    pub fn admit<T: Serialize>(&mut self, part: T) -> Result<T, String> {
        self.taken_bytes += COPIES * encoded_len(&part);
        if self.taken_bytes <= self.spare_bytes {
            return Ok(part);
        }
        Err(format!(
            "the hand-over takes more than the {} of memory that can be spared; free some, or raise the limit (ulimit -d \
             or -v, MemoryMax=)",
            format_size(self.spare_bytes >> 10 << 10)
        ))
    }
}
