//! One connection of a nexus, on its data core.

mod command;
mod credits;
mod management;
mod transfer;

use std::ops::Range;
use std::time::Duration;

use tiderace_bdev::{CommandHandle, Event, LATE_AFTER, PolicyEvent, Storage};
use tiderace_rdma::{Inbound, Outbound};
use tiderace_reactor::{Cause, Payer, StagingBuffers, Time, Timeouts};
use tiderace_scsi::{Nexus, TaskManager, Unit};

use self::command::Commands;
use self::credits::Credits;
use self::management::Management;
pub use self::management::Request;
use crate::descriptor::{DescriptorCounts, STAGING_BYTES};
use crate::iu::{self, InformationUnit};
use crate::login::Login;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The connection's slot on its core.
    pub slot: u16,
    /// The target's index.
    pub target: u16,
    pub credits: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Each command tests it, which is quicker with a tag of its own.
#[repr(u8)]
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
    immediate_offset: Option<u16>,
    phase: Phase,
    credits: Credits,
    commands: Commands,
    management: Management,
    probe: Probe,
    /// Or when the channel was made, until the host has been answered.
    received_at: Time,
    /// We have put the next message off, so the peer's silence says nothing.
    input_put_off_since: Option<Time>,
    /// Messages that are read before its end may be as old as its start.
    delay: Range<Time>,
}

impl Channel {
    pub fn new(settings: Settings, login: &Login, nexus: Nexus, now: Time) -> std::io::Result<Self> {
        let credits = Credits::new(settings.credits);
        let payer = Payer { connection: settings.slot, target: settings.target, volume: None };
        // Each task management response holds a credit, which bounds them.
        let tasks = TaskManager::new(nexus, credits.max_tasks(), settings.credits)?;
        let staging = StagingBuffers::new(credits.max_tasks(), STAGING_BYTES)?;
        Ok(Self {
            immediate_offset: login.immediate_offset,
            phase: Phase::Opening,
            credits,
            commands: Commands::new(payer, tasks, staging),
            management: Management::default(),
            probe: Probe::None,
            received_at: now,
            input_put_off_since: None,
            delay: Time::ZERO..Time::ZERO,
        })
    }

    /// The host has been sent its login response. Its first command may come before this call.
    pub fn accepted(&mut self, now: Time) {
        if self.phase == Phase::Opening {
            self.phase = Phase::Open;
            self.received_at = now;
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
        self.commands.continue_chunk(&mut self.credits, outbound);
        while let Some((tag, buffer)) = outbound.next_fetched(&mut storage.pool) {
            self.received_at = storage.now();
            self.commands.fetched(tag, buffer, storage)?;
        }
        let delayed_since = (storage.now() < self.delay.end).then_some(self.delay.start);
        let unread_since = self.input_put_off_since.take().or(delayed_since);
        while let Some(message) = inbound.peek() {
            self.accepted(storage.now());
            self.received_at = storage.now();
            match (InformationUnit::parse(message, self.immediate_offset)?, self.phase) {
                // The host sends it again when it has logged in to the next process.
                (_, Phase::Ended(_))
                | (InformationUnit::Command(_) | InformationUnit::TaskManagement(_), Phase::Stopping) => {}
                (InformationUnit::Command(command), _) => {
                    self.credits.spend()?;
                    counts.count(&command.data_out);
                    counts.count(&command.data_in);
                    self.commands.receive(command, unread_since, &mut self.credits, outbound, storage);
                }
                (InformationUnit::TaskManagement(_), _) if self.commands.tasks().awaits_broadcast() => {
                    self.input_put_off_since = unread_since.or(Some(storage.now()));
                    break;
                }
                (InformationUnit::TaskManagement(request), _) => {
                    self.credits.spend()?;
                    self.management.receive(request, self.commands.tasks(), &mut self.credits, storage);
                    self.commands.continue_chunk(&mut self.credits, outbound);
                }
                (InformationUnit::CreditResponse, _) => {
                    self.probe = if self.credits.owes() { Probe::Due } else { Probe::None }
                }
                (InformationUnit::Logout, _) => return Err(Cause::LoggedOut),
            }
            inbound.consume();
        }
        if matches!(self.phase, Phase::Open | Phase::Stopping) {
            self.commands.run(&mut self.credits, outbound, storage);
            self.send_control(outbound);
        }
        self.management.advance_clearing(self.commands.tasks(), outbound);
        Ok(())
    }

    /// Sends what answers no command.
    #[inline]
    fn send_control(&mut self, outbound: &mut Outbound) {
        let tasks = self.commands.tasks();
        management::send_responses(tasks, &mut self.credits, outbound);
        if self.probe == Probe::Due && outbound.has_room(1, 0) {
            self.probe = Probe::Unanswered;
            iu::send_credit_request(outbound, self.credits.grant());
        }
        if self.phase == Phase::Stopping && tasks.queued_responses() == 0 && tasks.is_empty() && outbound.has_room(1, 0)
        {
            iu::send_logout(outbound);
            self.phase = Phase::Ended(Cause::Shutdown);
        }
    }

    /// Takes a buffer or a disk's answer for one of the channel's tasks.
    #[inline]
    pub fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        self.commands.handle(handle, event, storage);
    }

    /// What the channel wants of the control core. Ask after each poll, until there is nothing.
    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        if let Some(request) = self.management.take_request() {
            return Some(request);
        }
        self.commands.tasks().nexus_mut().take_rediscovery().then_some(Request::Rediscovered)
    }

    pub fn is_logged_in(&self) -> bool {
        self.phase == Phase::Open
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        self.received_at.excuse(stall, now);
    }

    /// What the host sends next may have been on its way for so long.
    pub fn input_is_delayed(&mut self, delay: Duration, now: Time) {
        self.delay = now - delay..now + 2 * LATE_AFTER;
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        if self.input_put_off_since.is_some() {
            self.received_at = now;
        }
        let silence = now.since(self.received_at);
        if self.phase == Phase::Opening {
            return if silence < timeouts.login { Ok(false) } else { Err(Cause::LoginTimeout) };
        }
        if silence >= timeouts.quiet {
            return Err(Cause::PeerQuiet);
        }
        if silence >= timeouts.silence {
            self.input_is_delayed(silence, now);
        }
        self.commands.tasks().park_slow_tasks(&mut self.credits, now);
        if self.probe == Probe::None && (silence >= timeouts.silence / 2 || self.credits.owes()) {
            self.probe = Probe::Due;
        }
        Ok(self.probe == Probe::Due)
    }

    /// See [`TaskManager::review`].
    pub fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        self.commands.tasks().review(storage)
    }

    /// This channel's part in a [`Request::Clear`] of its nexus. It answers with [`Request::Cleared`].
    pub fn clear(&mut self, round: u64, unit: Unit, storage: &mut Storage) {
        self.management.clear(round, unit, self.commands.tasks(), storage);
    }

    /// The control core has carried out this channel's [`Request::Clear`].
    pub fn reset_done(&mut self) {
        self.commands.tasks().broadcast_done();
    }

    /// Some host, which may be this one, has reset these volumes.
    pub fn reset(&mut self, is_reset: impl Fn(u16) -> bool, storage: &mut Storage) {
        self.commands.tasks().reset_volumes(is_reset, storage);
    }

    /// See [`TaskManager::notify_event`].
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        self.commands.tasks().notify_event(volume, event, storage);
    }

    /// See [`TaskManager::update_lun_map`].
    pub fn update_lun_map(&mut self, successor: Nexus, storage: &mut Storage) {
        self.commands.tasks().update_lun_map(successor, storage);
    }

    /// See [`TaskManager::volume_returned`].
    pub fn volume_returned(&mut self, volume: u16) {
        self.commands.tasks().volume_returned(volume);
    }

    /// The connection is closing: nothing of the channel's enters a disk after this.
    pub fn close(&mut self, storage: &mut Storage) {
        self.commands.tasks().abort_all(&mut self.credits, storage);
    }

    /// Finishes the open commands, tells the host, and ends.
    pub fn stop(&mut self) {
        self.phase = match self.phase {
            Phase::Opening => Phase::Ended(Cause::Shutdown),
            Phase::Open | Phase::Stopping => Phase::Stopping,
            Phase::Ended(_) => self.phase,
        };
    }

    /// Whether it has no open command, and owes its host no response.
    pub fn is_at_rest(&mut self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Open) && self.commands.tasks().is_at_rest()
    }

    /// The volume of some open command.
    pub fn volume_in_use(&mut self) -> Option<u16> {
        self.commands.tasks().volume_in_use()
    }

    /// Why the channel has ended. Close the connection once its last message has been sent.
    #[inline]
    pub fn ended(&self) -> Option<Cause> {
        if let Phase::Ended(cause) = self.phase { Some(cause) } else { None }
    }
}
