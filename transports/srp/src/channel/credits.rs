//! The host's right to send commands and task management requests. Each takes a credit, which we must give back.

use tiderace_reactor::Cause;
use tiderace_scsi::{FlowControl, Place};

pub(super) struct Credits {
    limit: u16,
    /// Those that the host is without.
    spent: u16,
    /// Those of them that go back with our next message.
    owed: u16,
    /// Tasks that wait for a slow disk, and have given their credits back to the host's other volumes.
    parked: u16,
}

impl Credits {
    pub fn new(limit: u16) -> Self {
        Self { limit, spent: 0, owed: 0, parked: 0 }
    }

    /// The most tasks that a channel has at once.
    pub fn max_tasks(&self) -> u16 {
        2 * self.limit
    }

    #[inline]
    pub fn spend(&mut self) -> Result<(), Cause> {
        if self.spent == self.limit {
            return Err(Cause::Protocol("the host sent a request without a credit for it"));
        }
        self.spent += 1;
        Ok(())
    }

    /// What a message that is about to be sent grants.
    #[inline]
    pub fn grant(&mut self) -> u32 {
        self.spent -= self.owed;
        let granted = self.owed;
        self.owed = 0;
        granted.into()
    }

    pub fn owes(&self) -> bool {
        self.owed > 0
    }
}

impl FlowControl for Credits {
    #[inline]
    fn release(&mut self, place: Place) {
        if place == Place::Parked { self.parked -= 1 } else { self.owed += 1 }
    }

    fn is_nearly_closed(&self) -> bool {
        self.spent - self.owed > self.limit / 2
    }

    #[inline]
    fn size(&self) -> usize {
        self.limit.into()
    }

    #[inline]
    fn can_park(&self) -> bool {
        self.parked < self.limit
    }

    fn park(&mut self) {
        self.parked += 1;
        self.owed += 1;
    }
}
