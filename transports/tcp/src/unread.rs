//! Input that an upgrade has taken from a socket, and that no protocol has acted on.
//!
//! In the pause a connection finishes its open commands and takes no new one. But the data of an open write may lie
//! behind new commands in the stream. So those are *set aside*, and are read when the pause is over, in either process.
//! The data core limits how much that is.

use std::collections::VecDeque;

use tiderace_reactor::Cause;

#[derive(Default)]
pub(crate) struct Unread {
    /// Comes before what is in the receive buffer.
    pub set_aside: Vec<u8>,
    /// What has yet to come of the last PDU that is being set aside.
    pub missing: usize,
    /// Comes after what is in the receive buffer, and before what is in the socket.
    pub to_replay: VecDeque<u8>,
}

impl Unread {
    pub fn bytes(&self) -> usize {
        self.set_aside.len() + self.to_replay.len()
    }

    /// Takes as much of `input` as belongs to the PDU, and says how much that is.
    pub fn set_more_aside(&mut self, input: &[u8]) -> Result<usize, Cause> {
        let part = &input[..input.len().min(self.missing)];

        self.set_aside.try_reserve(part.len()).map_err(|_| Cause::OUT_OF_MEMORY)?;
        self.set_aside.extend_from_slice(part);
        self.missing -= part.len();
        Ok(part.len())
    }

    /// Puts all in one run, with the receive buffer's bytes in their place.
    pub fn gather(&mut self, buffered: &[u8]) {
        let mut all = std::mem::take(&mut self.set_aside);
        if all.is_empty() && buffered.is_empty() {
            self.missing = 0;
            return;
        }
        all.extend_from_slice(buffered);
        all.extend(&self.to_replay);
        *self = Self { to_replay: all.into(), ..Self::default() };
    }

    /// Fills the start of `room`, and says how much of it.
    pub fn replay(&mut self, room: &mut [u8]) -> usize {
        let len = std::io::Read::read(&mut self.to_replay, room).expect("a queue of bytes can always be read");
        if self.to_replay.is_empty() {
            self.to_replay = VecDeque::new();
        }
        len
    }
}
