//! The host's right to send commands and task management requests. Each takes a credit, which we must give back.

use tiderace_reactor::Cause;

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

    /// A request has ended, with or without a response.
    #[inline]
    pub fn release(&mut self, parked: bool) {
        if parked { self.parked -= 1 } else { self.owed += 1 }
    }

    /// What a message that is about to be sent grants.
    #[inline]
    pub fn grant(&mut self) -> u32 {
        self.spent -= self.owed;
        std::mem::take(&mut self.owed).into()
    }

    pub fn owes(&self) -> bool {
        self.owed > 0
    }

    pub fn are_running_out(&self) -> bool {
        self.spent - self.owed > self.limit / 2
    }

    #[inline]
    pub fn can_park(&self) -> bool {
        self.parked < self.limit
    }

    pub fn park(&mut self) {
        (self.parked, self.owed) = (self.parked + 1, self.owed + 1);
    }
}
