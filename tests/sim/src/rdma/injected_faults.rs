//! Calls that fail or hang, and completions that are lost, late or wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_rdma::AsyncEvent;
use tiderace_reactor::Errno;

use super::notices::Notice;
use super::objects::Entry;
use super::{Rdma, RdmaEvent};
use crate::env::{Env, Event};
use crate::{Call, FOREVER, Trouble};

/// What is yet to strike.
#[derive(Default)]
pub(crate) struct InjectedFaults {
    pub calls: Vec<(Call, Trouble)>,
    pub completions_to_lose: u8,
    pub endless_drain: bool,
    pub status: Option<u32>,
}

/// One queue pair's completions, on their way to its completion queue.
pub(super) struct Delayed {
    cq: RawFd,
    sends: bool,
    receives: bool,
    entries: Vec<Entry>,
}

#[derive(Default)]
pub(crate) struct Damage {
    pub(super) delayed: BTreeMap<u32, Delayed>,
    /// Queue pairs that failed before the target stopped them.
    pub failed_qps: BTreeSet<u32>,
    pub lost_receives: usize,
    /// Whether a completion queue has broken, or refused a call.
    pub queue_broke: bool,
}

impl Rdma {
    /// Comes before a call's own work, and says whether that may go ahead.
    pub(super) fn attempt(&mut self, env: &mut Env, call: Call, device: Option<u32>) -> Result<(), Errno> {
        let found = self.injected_faults.calls.iter().position(|(other, _)| *other == call);
        match found.map(|position| self.injected_faults.calls.remove(position).1) {
            Some(Trouble::Fails) => {
                env.note(format!("{call:?} failed"));
                return Err(if call == Call::Destroy { Errno::BUSY } else { Errno::NOMEM });
            }
            Some(Trouble::Takes(time)) => {
                env.note(format!("{call:?} {}", if time == FOREVER { "hung" } else { "was slow" }));
                env.hold_running_job(time);
            }
            None => {}
        }
        // Posting needs no system call on some cards, and then nothing refuses it.
        let dead = device.is_some_and(|index| self.devices[&index].is_dead());
        if dead && (call != Call::Post || env.random.percent(50)) { Err(Errno::IO) } else { Ok(()) }
    }

    pub fn break_queue(&mut self, env: &mut Env) {
        let Some(descriptor) = env.random.pick(self.qps.values().map(|qp| qp.cq)) else { return };
        let Some(cq) = self.cqs.get_mut(&descriptor) else { return };
        env.note("CQ error");
        (cq.broken, cq.poll_fails, self.damage.queue_broke) = (true, env.random.percent(30), true);
        let notice = Notice::Async(cq.device, AsyncEvent::QueueError(cq.tag));
        self.notify(env, notice);
        let numbers: Vec<u32> = self.qps.iter().filter(|(_, qp)| qp.cq == descriptor).map(|(&qp, _)| qp).collect();
        numbers.into_iter().for_each(|number| self.stop_qp(env, number));
    }

    pub fn delay_completions(&mut self, env: &mut Env, time: Duration) {
        let Some((&number, qp)) = env.random.pick(self.qps.iter()) else { return };
        let (sends, receives) = [(true, true), (true, false), (false, true)][env.random.index(3)];
        self.damage.delayed.entry(number).or_insert(Delayed { cq: qp.cq, sends, receives, entries: Vec::new() });
        env.after(env.now + time, Event::Rdma(RdmaEvent::Release(number)));
    }

    pub(super) fn release_completions(&mut self, env: &mut Env, qp: u32) {
        let Some(Delayed { cq, entries, .. }) = self.damage.delayed.remove(&qp) else { return };
        if !entries.is_empty() && !self.qps.contains_key(&qp) && self.cqs.contains_key(&cq) {
            env.note("completion after its queue pair");
        }
        entries.into_iter().for_each(|entry| self.push_completion(env, cq, entry));
    }

    /// Gives the completion back, unless it is lost or delayed.
    pub(super) fn waylay(&mut self, env: &mut Env, entry: Entry) -> Option<Entry> {
        let is_send = entry.receives == 0;
        if let Some(delayed) = self.damage.delayed.get_mut(&entry.completion.qp_number) {
            if if is_send { delayed.sends } else { delayed.receives } {
                env.note("completion late");
                delayed.entries.push(entry);
                return None;
            } else if !delayed.entries.is_empty() {
                env.note("completions reordered");
            }
        }
        if self.injected_faults.completions_to_lose == 0 {
            return Some(entry);
        }
        env.note("completion lost");
        self.injected_faults.completions_to_lose -= 1;
        self.damage.lost_receives += usize::from(!is_send);
        // Only the event is lost: the places are free.
        self.free_places(&entry);
        // No target could tell whose message a shared receive had held, so a card must not go on after losing one.
        if entry.srq.is_some() {
            self.damage.failed_qps.insert(entry.completion.qp_number);
            self.stop_qp(env, entry.completion.qp_number);
        }
        None
    }

    /// Nothing new goes wrong. What is broken stays so, until the target replaces it.
    pub fn heal(&mut self, env: &mut Env) {
        self.injected_faults = InjectedFaults::default();
        self.damage.delayed.keys().for_each(|&qp| env.soon(Event::Rdma(RdmaEvent::Release(qp))));
        self.mend_cards(env);
    }
}
