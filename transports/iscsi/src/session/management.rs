//! Ending tasks early: task management, logout, other hosts' resets, and the end of the connection.
//!
//! None of these waits for a disk. A write that is already in one keeps its claim, so it cannot land on a later write.

use tiderace_bdev::{PolicyEvent, Storage};
use tiderace_reactor::Cause;
use tiderace_scsi::{Attention, Entry, Nexus, Status};

use super::{Phase, Session, Transfer};
use crate::message::Then;
use crate::mover::Mover;
use crate::pdu::{self, Header, flag, opcode};
use crate::{Reply, Request};

const ABORT_TASK: u8 = 1;
const ABORT_TASK_SET: u8 = 2;
const CLEAR_TASK_SET: u8 = 4;
const LOGICAL_UNIT_RESET: u8 = 5;
const TARGET_WARM_RESET: u8 = 6;
const TARGET_COLD_RESET: u8 = 7;
const TASK_REASSIGN: u8 = 8;

const COMPLETE: u8 = 0;
const NO_SUCH_TASK: u8 = 1;
const NO_SUCH_LUN: u8 = 2;
const NO_REASSIGNMENT: u8 = 4;
const NOT_SUPPORTED: u8 = 5;

const CLOSE_SESSION: u8 = 0;
const CLOSE_CONNECTION: u8 = 1;
const NO_SUCH_CONNECTION: u8 = 1;
const NO_RECOVERY: u8 = 2;

#[derive(Clone, Copy)]
struct Answer {
    opcode: u8,
    task_tag: u32,
    code: u8,
}

/// Answers go out in order. Further requests wait in the connection while it is full, or a reset is under way.
#[derive(Default)]
pub(super) struct Pending {
    answers: [Option<Answer>; 8],
    resetting: bool,
    /// The session ends with the last of them.
    ends_cold: bool,
}

impl Pending {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.answers[0].is_none()
    }

    pub fn is_full(&self) -> bool {
        self.resetting || self.answers.iter().all(Option::is_some)
    }

    fn push(&mut self, opcode: u8, request: &Header, code: u8) {
        let vacant = self.answers.iter_mut().find(|answer| answer.is_none()).expect("requests wait while this is full");
        *vacant = Some(Answer { opcode, task_tag: request.get(pdu::TASK_TAG), code });
    }

    fn pop(&mut self) -> Option<Answer> {
        let first = self.answers[0].take();
        self.answers.rotate_left(1);
        first
    }
}

impl Session {
    pub(super) fn manage_tasks(&mut self, header: &Header, storage: &mut Storage) {
        let code = match (header.function(), self.nexus.unit(header.lun())) {
            (ABORT_TASK, _) => self.abort_task(header, storage),
            (ABORT_TASK_SET | CLEAR_TASK_SET | LOGICAL_UNIT_RESET, None) => NO_SUCH_LUN,
            // Each host has a task set of its own.
            (ABORT_TASK_SET | CLEAR_TASK_SET, unit) => {
                self.drop_tasks(storage, |entry| entry.task.command().unit() == unit);
                COMPLETE
            }
            (function @ (LOGICAL_UNIT_RESET | TARGET_WARM_RESET), unit) => {
                let unit = unit.filter(|_| function == LOGICAL_UNIT_RESET);
                self.drop_tasks(storage, |entry| unit.is_none() || entry.task.command().unit() == unit);
                let reaches_it = |entry: &Entry<Transfer>| {
                    entry.task.command().may_reach(|volume| unit.is_some_and(|unit| unit.volume == volume))
                };
                self.abort(storage, reaches_it, |session, slot| session.tasks.wake(slot));
                (self.request, self.pending.resetting) = (Some(Request::Reset(unit.map(|unit| unit.volume))), true);
                COMPLETE
            }
            (TARGET_COLD_RESET, _) => {
                self.drop_tasks(storage, |_| true);
                (self.request, self.pending.resetting, self.phase) = (Some(Request::ColdReset), true, Phase::Stopping);
                self.pending.ends_cold = true;
                COMPLETE
            }
            (TASK_REASSIGN, _) => NO_REASSIGNMENT,
            _ => NOT_SUPPORTED,
        };
        self.pending.push(opcode::TASK_RESPONSE, header, code);
    }

    fn abort_task(&mut self, header: &Header, storage: &mut Storage) -> u8 {
        let (tag, cmd_sn) = (header.get(pdu::REFERENCED_TASK_TAG), header.get(pdu::REFERENCED_CMD_SN));
        let found = self.drop_tasks(storage, |entry| entry.transport.tag == tag);
        // A command that was numbered but never sent counts as received and aborted.
        let earlier = header.get(pdu::CMD_SN).wrapping_sub(cmd_sn).cast_signed() > 0;
        if found || (earlier && self.window.accept(cmd_sn)) { COMPLETE } else { NO_SUCH_TASK }
    }

    pub(super) fn logout(&mut self, header: &Header, storage: &mut Storage) {
        let code = match header.function() {
            CLOSE_CONNECTION if header.connection_id() != self.connection_id => NO_SUCH_CONNECTION,
            CLOSE_SESSION | CLOSE_CONNECTION => {
                self.drop_tasks(storage, |_| true);
                self.phase = Phase::Stopping;
                COMPLETE
            }
            _ => NO_RECOVERY,
        };
        self.pending.push(opcode::LOGOUT_RESPONSE, header, code);
    }

    pub(super) fn send_pending(&mut self, mover: &mut impl Mover) {
        while !self.pending.resetting
            && self.orphan_fetches == 0
            && self.ended().is_none()
            && mover.has_room(0)
            && let Some(Answer { opcode, task_tag, code }) = self.pending.pop()
        {
            mover
                .send(self.window.next_status().stamp(Header::new(opcode, flag::FINAL, task_tag).with_code(code)), &[]);
            if (opcode, code) == (opcode::LOGOUT_RESPONSE, COMPLETE) {
                self.phase = Phase::Ended(Cause::LoggedOut);
            } else if self.pending.ends_cold && self.pending.is_empty() {
                self.phase = Phase::Ended(Cause::ColdReset);
            }
        }
    }

    /// Stops the chosen tasks' work, and calls `then` with each one's slot.
    fn abort(
        &mut self,
        storage: &mut Storage,
        chosen: impl Fn(&Entry<Transfer>) -> bool,
        mut then: impl FnMut(&mut Self, u16),
    ) -> bool {
        let mut found = false;
        for slot in self.tasks.slots() {
            let Some(entry) = self.tasks.get(slot).filter(|entry| chosen(entry)) else { continue };
            entry.task.abort(Status::TaskAborted, storage, entry.handle);
            if let Some(mut incoming) = entry.transport.incoming.take() {
                incoming.release(entry.handle, storage);
            }
            then(self, slot);
            found = true;
        }
        found
    }

    /// Ends the chosen tasks without a response. Says whether there were any.
    fn drop_tasks(&mut self, storage: &mut Storage, chosen: impl Fn(&Entry<Transfer>) -> bool) -> bool {
        self.abort(storage, chosen, Self::remove)
    }

    /// Some host has reset these volumes. If it is another, this one's commands end with TASK ABORTED.
    pub fn reset(&mut self, is_reset: impl Fn(u16) -> bool, by_this_host: bool, storage: &mut Storage) {
        if !by_this_host && self.nexus.units().any(|unit| is_reset(unit.volume)) {
            self.abort(
                storage,
                |entry| entry.task.command().may_reach(&is_reset),
                |session, slot| session.tasks.wake(slot),
            );
        }
        self.nexus.raise(Attention::Reset, is_reset);
    }

    /// The volume's policy has changed.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        if self.nexus.notify_event(volume, event) {
            self.abort(
                storage,
                |entry| entry.task.command().may_reach(|other| other == volume),
                |session, slot| session.tasks.wake(slot),
            );
        }
    }

    /// The config has changed what the host sees.
    pub fn update_lun_map(&mut self, successor: Nexus, storage: &mut Storage) {
        if let Some(Reply { then: Then::Begin(begun), .. }) = &mut self.reply {
            return drop(begun.nexus.become_successor(successor));
        }
        let must_end = self.nexus.become_successor(successor);
        self.abort(storage, |entry| must_end(entry.task.command()), |session, slot| session.tasks.wake(slot));
    }

    /// A volume's disk is back. It may have lost its cache or changed its size, as after a power cut.
    pub fn volume_returned(&mut self, volume: u16) {
        self.nexus.raise(Attention::PowerOn, |other| other == volume);
    }

    /// Every core has carried out this session's [`Request::Reset`].
    pub fn reset_done(&mut self) {
        self.pending.resetting = false;
    }

    /// The connection is closing: nothing of the session's enters a disk after this.
    pub fn close(&mut self, storage: &mut Storage) {
        self.drop_tasks(storage, |_| true);
    }
}
