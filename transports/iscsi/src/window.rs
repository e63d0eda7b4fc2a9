//! Command and status numbering (RFC 7143, 4.2.2).

use tiderace_reactor::wide;
use tiderace_scsi::{FlowControl, Place};

use crate::pdu::ResponseNumbers;

/// Immediate commands that may be under way beside the window's.
const IMMEDIATE_TASKS: u16 = 4;

/// The most tasks that a session with this window has at once.
pub fn max_tasks(window: u16) -> u16 {
    2 * window + IMMEDIATE_TASKS
}

pub(crate) struct Window {
    size: u32,
    /// Numbered commands that have not ended. Each narrows the window by one.
    open: u32,
    immediate: u16,
    parked: u32,
    exp_cmd_sn: u32,
    stat_sn: u32,
    /// It has opened with no response to say so.
    must_be_announced: bool,
}

impl Window {
    pub fn new(size: u16, cmd_sn: u32, stat_sn: u32) -> Self {
        Self {
            size: size.into(),
            open: 0,
            immediate: 0,
            parked: 0,
            exp_cmd_sn: cmd_sn,
            stat_sn,
            must_be_announced: false,
        }
    }

    #[inline]
    fn contains(&self, cmd_sn: u32) -> bool {
        cmd_sn.wrapping_sub(self.exp_cmd_sn) < self.size - self.open
    }

    /// Counts a number as received, unless it is outside the window and must be ignored.
    ///
    /// On one connection a gap can never be filled: the initiator has dropped those commands, so we pass over them.
    #[inline]
    pub fn accept(&mut self, cmd_sn: u32) -> bool {
        let inside = self.contains(cmd_sn);
        if inside {
            self.exp_cmd_sn = cmd_sn.wrapping_add(1);
        }
        inside
    }

    /// A numbered command that the window has accepted always has room in it.
    pub fn has_room_for_immediate(&self) -> bool {
        self.immediate < IMMEDIATE_TASKS
    }

    /// For the command just accepted, before anything is sent: so MaxCmdSN never moves back.
    pub fn hold(&mut self, place: Place) {
        match place {
            Place::Window => self.open += 1,
            Place::Immediate => self.immediate += 1,
            Place::Parked => self.parked += 1,
        }
    }

    /// That of the next status.
    #[inline]
    pub fn stat_sn(&self) -> u32 {
        self.stat_sn
    }

    /// For a PDU that carries no status.
    #[inline]
    pub fn numbers(&self) -> ResponseNumbers {
        let max_cmd_sn = self.exp_cmd_sn.wrapping_add(self.size - self.open).wrapping_sub(1);
        ResponseNumbers {
            stat_sn: self.stat_sn.into(),
            exp_cmd_sn: self.exp_cmd_sn.into(),
            max_cmd_sn: max_cmd_sn.into(),
        }
    }

    #[inline]
    pub fn next_status(&mut self) -> ResponseNumbers {
        let numbers = self.numbers();
        self.stat_sn = self.stat_sn.wrapping_add(1);
        numbers
    }

    #[inline]
    pub fn must_be_announced(&self) -> bool {
        self.must_be_announced
    }

    /// For a PDU that is sent only to carry the numbers.
    pub fn announce(&mut self) -> ResponseNumbers {
        self.must_be_announced = false;
        self.numbers()
    }
}

impl FlowControl for Window {
    #[inline]
    fn release(&mut self, place: Place) {
        match place {
            Place::Window => self.open -= 1,
            Place::Immediate => self.immediate -= 1,
            Place::Parked => self.parked -= 1,
        }
    }

    fn is_nearly_closed(&self) -> bool {
        self.open > self.size / 2
    }

    #[inline]
    fn size(&self) -> usize {
        wide(self.size)
    }

    #[inline]
    fn can_park(&self) -> bool {
        self.parked < self.size
    }

    fn park(&mut self) {
        self.release(Place::Window);
        self.hold(Place::Parked);
        self.must_be_announced = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_closes_and_opens_across_the_wrap() {
        let mut window = Window::new(2, u32::MAX, 0);
        assert!(!window.accept(u32::MAX - 1) && !window.accept(1));
        for cmd_sn in [u32::MAX, 0] {
            assert!(window.accept(cmd_sn));
            window.hold(Place::Window);
            assert_eq!(window.numbers().max_cmd_sn.get(), 0);
        }
        assert!(!window.accept(1));
        window.release(Place::Window);
        assert!(window.accept(1));
    }
}
