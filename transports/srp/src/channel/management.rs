//! Ending tasks early: task management, other hosts' resets, and the end of the connection.
//!
//! None of these waits for a disk. A write that is already in one keeps its claim, so it cannot land on a later write.

use std::collections::VecDeque;

use tiderace_bdev::{PolicyEvent, Storage};
use tiderace_rdma::Outbound;
use tiderace_scsi::{Attention, Entry, Nexus, Status, Unit};

use super::command::{HostBuffer, Transfer};
use super::{Channel, Request};
use crate::unit::{self, Tag};

const ABORT_TASK: u8 = 0x01;
const ABORT_TASK_SET: u8 = 0x02;
const CLEAR_TASK_SET: u8 = 0x04;
const LOGICAL_UNIT_RESET: u8 = 0x08;

const COMPLETE: u8 = 0;
const NOT_SUPPORTED: u8 = 4;
const FAILED: u8 = 5;

/// This channel's part in a function that reaches the whole nexus.
#[derive(Clone, Copy)]
enum Clearing {
    /// The aborted tasks have yet to be answered.
    Answering,
    /// All that was staged up to this mark has yet to reach the host.
    Delivering(u64),
    Done,
}

pub(super) struct Management {
    /// Each holds a credit, which bounds them.
    answers: VecDeque<(Tag, u8)>,
    request: Option<Request>,
    waits_for_others: bool,
    /// With the last round that has asked.
    clearing: Option<(u64, Clearing)>,
    /// RDMA READs of aborted tasks. The host may not reuse their buffers until they have ended.
    pub orphan_fetches: u16,
}

impl Management {
    pub fn new(credits: u16) -> Self {
        let answers = VecDeque::with_capacity(credits.into());
        Self { answers, request: None, waits_for_others: false, clearing: None, orphan_fetches: 0 }
    }

    pub fn waits_for_others(&self) -> bool {
        self.waits_for_others
    }
}

impl Channel {
    pub(super) fn manage_tasks(&mut self, request: unit::Management, storage: &mut Storage) {
        let code = match (request.function, self.nexus.unit(request.lun)) {
            // A task that has ended is as good as aborted.
            (ABORT_TASK, _) => {
                self.abort(storage, |entry| entry.transport.tag == request.managed, false);
                COMPLETE
            }
            (ABORT_TASK_SET | CLEAR_TASK_SET | LOGICAL_UNIT_RESET, None) => FAILED,
            // Each host has a task set of its own.
            (function @ (ABORT_TASK_SET | CLEAR_TASK_SET | LOGICAL_UNIT_RESET), Some(unit)) => {
                self.management.request = Some(Request::Clear { unit, reset: function == LOGICAL_UNIT_RESET });
                self.management.waits_for_others = true;
                COMPLETE
            }
            _ => NOT_SUPPORTED,
        };
        self.management.answers.push_back((request.tag, code));
    }

    /// Says whether none is left.
    #[inline]
    pub(super) fn send_answers(&mut self, outbound: &mut Outbound) -> bool {
        let management = &mut self.management;
        let may_send = !management.waits_for_others && management.orphan_fetches == 0;
        while let Some((tag, code)) = management.answers.pop_front_if(|_| may_send && outbound.has_room(1, 0)) {
            self.credits.release(false);
            unit::send_management_response(outbound, tag, self.credits.grant(), code);
        }
        management.answers.is_empty()
    }

    /// Stops the chosen tasks' work. They end with TASK ABORTED if `answered`, and else without a word.
    fn abort(&mut self, storage: &mut Storage, chosen: impl Fn(&Entry<Transfer>) -> bool, answered: bool) {
        for slot in self.tasks.slots() {
            let Some(Entry { task, transport, handle, .. }) = self.tasks.get(slot).filter(|entry| chosen(entry)) else {
                continue;
            };
            task.abort(Status::TaskAborted, storage, *handle);
            if let HostBuffer::AwaitingTable { asked: true, landing, .. } = &mut transport.host {
                storage.cancel_waits(|other| other == *handle);
                landing.take().into_iter().for_each(|buffer| storage.pool.give(buffer));
            }
            transport.cleared = true;
            if answered {
                self.tasks.wake(slot);
            } else {
                self.remove(slot);
            }
        }
    }

    /// Aborts the unit's tasks, and asks for [`Request::Cleared`] once the host has heard the last of them.
    ///
    /// They are answered, since Linux would wait 30 s for each before it tried again.
    pub fn clear(&mut self, round: u64, unit: Unit, storage: &mut Storage) {
        self.abort(storage, |entry| entry.task.command().unit().is_some_and(|its| its.number == unit.number), true);
        self.management.clearing = Some((round, Clearing::Answering));
    }

    #[inline]
    pub(super) fn advance_clearing(&mut self, outbound: &Outbound) {
        let Some((_, clearing)) = &mut self.management.clearing else { return };
        if matches!(clearing, Clearing::Answering) && !self.tasks.iter().any(|entry| entry.transport.cleared) {
            *clearing = Clearing::Delivering(outbound.mark());
        }
        if matches!(*clearing, Clearing::Delivering(mark) if outbound.has_passed(mark)) {
            *clearing = Clearing::Done;
        }
    }

    /// What the channel wants of the control core. Ask after each poll, until there is nothing.
    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        let Management { request, clearing, .. } = &mut self.management;
        let cleared = clearing.take_if(|(_, clearing)| matches!(clearing, Clearing::Done));
        let request = cleared.map(|(round, _)| Request::Cleared(round)).or_else(|| request.take());
        request.or_else(|| self.nexus.take_rediscovery().then_some(Request::Rediscovered))
    }

    /// Some host, which may be this one, has reset these volumes.
    pub fn reset(&mut self, is_reset: impl Fn(u16) -> bool, storage: &mut Storage) {
        if self.nexus.units().any(|unit| is_reset(unit.volume)) {
            self.abort(storage, |entry| entry.task.command().may_reach(&is_reset), true);
        }
        self.nexus.raise(Attention::Reset, is_reset);
    }

    /// The volume's policy has changed.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        if self.nexus.notify_event(volume, event) {
            self.abort(storage, |entry| entry.task.command().may_reach(|other| other == volume), true);
        }
    }

    /// The config has changed what the host sees.
    pub fn update_lun_map(&mut self, successor: Nexus, storage: &mut Storage) {
        let must_end = self.nexus.become_successor(successor);
        self.abort(storage, |entry| must_end(entry.task.command()), true);
    }

    /// The control core has carried out this channel's [`Request::Clear`].
    pub fn reset_done(&mut self) {
        self.management.waits_for_others = false;
    }

    /// The connection is closing: nothing of the channel's enters a disk after this.
    pub fn close(&mut self, storage: &mut Storage) {
        self.abort(storage, |_| true, false);
    }
}
