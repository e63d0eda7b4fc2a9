//! What a host does when its commands time out or its connection ends: as Linux with multipath, it never gives up.

use std::net::IpAddr;
use std::time::Duration;

use super::{Check, Host, Outcome, Protocol, Session, dial};
use crate::Manage;
use crate::env::Event;
use crate::machine::Machine;

/// Before the next connection, and before a failed command is sent again.
pub(super) const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Recovery {
    /// After this long without an answer it resets the target, and after as long again it reconnects.
    pub timeout: Duration,
    /// Tried in turn, under the same name and ISID.
    pub paths: Vec<(Protocol, IpAddr)>,
}

impl Host {
    /// Goes without a word, and stays away for `time`.
    pub fn lose_power(&mut self, machine: &mut Machine, time: Duration) {
        self.initiator.vanish(machine);
        self.connection_ended(machine);
        self.resume_at = machine.env.now + time;
    }

    pub(super) fn recovers(&self) -> bool {
        self.spec.recovery.is_some() && !(self.leaving && self.is_idle())
    }

    pub(super) fn connection_ended(&mut self, machine: &mut Machine) {
        if std::mem::replace(&mut self.disconnected, true) {
            return;
        }
        self.errands.clear();
        self.resume_at = machine.env.now + PAUSE;
        for (io, check) in std::mem::take(&mut self.in_flight).into_values() {
            if let Check::Write(id) = check {
                self.lost_writes.push((self.luns[&io.lun()].disk, id));
            }
            if self.spec.recovery.is_some() {
                self.waiting.push_back(io);
            } else {
                self.results.push((io, Outcome::Lost));
            }
        }
    }

    /// Acts on the timers, and sets the next.
    pub(super) fn recover(&mut self, machine: &mut Machine) {
        let Some(Recovery { timeout, paths }) = &self.spec.recovery else { return };
        let (now, timeout) = (machine.env.now, *timeout);
        let expects_answer = !self.in_flight.is_empty() || !self.initiator.has_room() || self.initiator.managing() > 0;
        let next = match self.session() {
            Session::Closed if !self.recovers() => return,
            Session::Closed if now < self.resume_at => self.resume_at,
            Session::Closed => {
                let path = paths[self.reconnects % paths.len()];
                machine.env.note(if path == (self.spec.protocol, self.spec.address) {
                    "reconnect"
                } else {
                    "failover"
                });
                (self.spec.protocol, self.spec.address) = path;
                self.initiator = dial(machine, self.number, &self.spec, self.target.as_ref(), &self.luns);
                (self.reconnects, self.disconnected, self.received_at) = (self.reconnects + 1, false, now);
                now
            }
            Session::Ready if !expects_answer && self.waiting.is_empty() => return,
            Session::Ready if now < self.resume_at => self.resume_at,
            _ if now < self.received_at + timeout => self.received_at + timeout,
            Session::Ready if self.initiator.managing() == 0 => {
                self.initiator.manage(machine, Manage::ResetTarget);
                self.received_at = now;
                now + timeout
            }
            _ => {
                self.initiator.hang_up(machine);
                now
            }
        };
        machine.env.by(next, Event::Host(self.number));
    }
}
