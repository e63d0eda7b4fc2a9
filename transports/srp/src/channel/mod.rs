//! One connection of a nexus, on its data core.

mod command;
mod credits;
mod management;

use std::ops::Range;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Event, LATE_AFTER, Storage};
use tiderace_rdma::{Inbound, Outbound, Retired};
use tiderace_reactor::{Cause, StagingBuffers, Time, Timeouts};
use tiderace_scsi::{Attention, Nexus, TaskSet, Unit as LogicalUnit};

use self::command::{HostBuffer, Moving, Transfer};
use self::credits::Credits;
use self::management::Management;
use crate::descriptor::STAGING_BYTES;
use crate::unit::{self, Unit};
use crate::{DescriptorCounts, Login};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The connection's slot on its core.
    pub slot: u16,
    /// The target's index.
    pub target: u16,
    pub credits: u16,
}

/// What a channel wants of the control core.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Call [`Channel::clear`] on every channel of the nexus, and [`Channel::reset_done`] when they have answered.
    Clear {
        unit: LogicalUnit,
        /// Also reset the volume for every other host.
        reset: bool,
    },
    /// Answers this round of [`Channel::clear`], and all before it.
    Cleared(u64),
    /// The holds of its nexus have changed. This gets no answer.
    Rediscovered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The host has not been answered, so nothing may be sent.
    Opening,
    Open,
    /// Takes no new command, and ends once the open ones have.
    Stopping,
    Ended(Cause),
}

/// A credit request, which a host must answer. It keeps a receive for only one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    None,
    Due,
    Unanswered,
}

pub struct Channel {
    settings: Settings,
    immediate_offset: Option<u16>,
    phase: Phase,
    credits: Credits,
    nexus: Nexus,
    tasks: TaskSet<Transfer>,
    staging: StagingBuffers,
    moving: Option<Moving>,
    management: Management,
    probe: Probe,
    /// Or when the channel was made, until the host has been answered.
    heard_at: Time,
    /// We have put the next message off, so the peer's silence says nothing.
    input_put_off_since: Option<Time>,
    /// Messages that are read before its end may be as old as its start.
    delay: Range<Time>,
}

impl Channel {
    pub fn new(settings: Settings, login: &Login, nexus: Nexus, now: Time) -> std::io::Result<Self> {
        let credits = Credits::new(settings.credits);
        Ok(Self {
            settings,
            immediate_offset: login.immediate_offset,
            phase: Phase::Opening,
            nexus,
            tasks: TaskSet::new(credits.max_tasks()),
            staging: StagingBuffers::new(credits.max_tasks(), STAGING_BYTES)?,
            credits,
            moving: None,
            management: Management::new(settings.credits),
            probe: Probe::None,
            heard_at: now,
            input_put_off_since: None,
            delay: Time::ZERO..Time::ZERO,
        })
    }

    /// The host has been sent its login response. Its first command may come before this call.
    pub fn accepted(&mut self, now: Time) {
        if self.phase == Phase::Opening {
            (self.phase, self.heard_at) = (Phase::Open, now);
        }
    }

    /// Takes what has arrived, and sends what is due. An error ends the connection.
    pub fn poll(
        &mut self,
        inbound: &mut Inbound,
        outbound: &mut Outbound,
        storage: &mut Storage,
        counts: &mut DescriptorCounts,
    ) -> Result<(), Cause> {
        self.move_on(outbound);
        while let Some(Retired { buffer, fetched }) = outbound.next_retired() {
            match fetched {
                Some(tag) => self.fetched(CommandHandle::from_tag(self.settings.slot, tag), buffer, storage)?,
                None => storage.pool.give(buffer),
            }
        }
        let delayed_since = (storage.now() < self.delay.end).then_some(self.delay.start);
        let unread_since = self.input_put_off_since.take().or(delayed_since);
        while let Some(message) = inbound.peek() {
            self.accepted(storage.now());
            self.heard_at = storage.now();
            match (Unit::parse(message, self.immediate_offset)?, self.phase) {
                // The host sends it again when it has logged in to the next process.
                (_, Phase::Ended(_)) | (Unit::Command(_) | Unit::Management(_), Phase::Stopping) => {}
                (Unit::Command(command), _) => {
                    self.credits.spend()?;
                    [command.data_out, command.data_in].iter().for_each(|descriptor| counts.count(descriptor));
                    self.command(command, unread_since, outbound, storage);
                }
                (Unit::Management(_), _) if self.management.waits_for_others() => {
                    self.input_put_off_since = unread_since.or(Some(storage.now()));
                    break;
                }
                (Unit::Management(request), _) => {
                    self.credits.spend()?;
                    self.manage_tasks(request, storage);
                    self.move_on(outbound);
                }
                (Unit::CreditResponse, _) => self.probe = if self.credits.owes() { Probe::Due } else { Probe::None },
                (Unit::Logout, _) => return Err(Cause::LoggedOut),
            }
            inbound.consume();
        }
        if matches!(self.phase, Phase::Open | Phase::Stopping) {
            self.run_tasks(outbound, storage);
            self.send_own(outbound);
        }
        self.advance_clearing(outbound);
        Ok(())
    }

    /// Sends what answers no command.
    #[inline]
    fn send_own(&mut self, outbound: &mut Outbound) {
        let answered = self.send_answers(outbound);
        if self.probe == Probe::Due && outbound.has_room(1, 0) {
            self.probe = Probe::Unanswered;
            unit::send_credit_request(outbound, self.credits.grant());
        }
        if self.phase == Phase::Stopping && answered && self.tasks.is_empty() && outbound.has_room(1, 0) {
            unit::send_logout(outbound);
            self.phase = Phase::Ended(Cause::Shutdown);
        }
    }

    /// Takes a buffer or a disk's answer for one of the channel's tasks.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        let Some(entry) = self.tasks.by_handle(handle) else { return event.discard(&mut storage.pool) };
        match (&mut entry.transport.host, entry.task.job(), event) {
            (HostBuffer::AwaitingTable { landing, .. }, Some(_), Event::Granted(buffer)) => *landing = Some(buffer),
            (_, Some(job), event) => job.handle(storage, event),
            (_, None, event) => event.discard(&mut storage.pool),
        }
        self.tasks.wake(handle.task);
    }

    pub fn is_logged_in(&self) -> bool {
        self.phase == Phase::Open
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        self.heard_at.excuse(stall, now);
    }

    /// What the host sends next may have been on its way for so long.
    pub fn input_is_delayed(&mut self, delay: Duration, now: Time) {
        self.delay = now - delay..now + 2 * LATE_AFTER;
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        if self.input_put_off_since.is_some() {
            self.heard_at = now;
        }
        let silence = now.since(self.heard_at);
        if self.phase == Phase::Opening {
            return if silence < timeouts.login { Ok(false) } else { Err(Cause::LoginTimeout) };
        }
        if silence >= timeouts.quiet {
            return Err(Cause::PeerQuiet);
        }
        if silence >= timeouts.silence {
            self.input_is_delayed(silence, now);
        }
        self.park_slow_tasks(now);
        if self.probe == Probe::None && (silence >= timeouts.silence / 2 || self.credits.owes()) {
            self.probe = Probe::Due;
        }
        Ok(self.probe == Probe::Due)
    }

    /// A volume's disk is back. It may have lost its cache or changed its size, as after a power cut.
    pub fn volume_returned(&mut self, volume: u16) {
        self.nexus.raise(Attention::PowerOn, |other| other == volume);
    }

    /// Finishes the open commands, tells the host, and ends.
    pub fn stop(&mut self) {
        self.phase = match self.phase {
            Phase::Opening => Phase::Ended(Cause::Shutdown),
            Phase::Open | Phase::Stopping => Phase::Stopping,
            Phase::Ended(_) => self.phase,
        };
    }

    /// Why the channel has said its last. Close the connection once that has been sent.
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }
}
