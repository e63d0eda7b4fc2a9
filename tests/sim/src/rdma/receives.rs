//! Receive queues, shared or not, and how a host's messages land in them.
//!
//! A message takes its receive with its first packet, and may complete it some time later. A queue pair that stops in
//! between keeps that receive for good, unless its driver flushes it.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tiderace_rdma::{Receive, WorkCompletion};
use tiderace_reactor::{Errno, narrow};

use super::objects::{Access, within};
use super::queue_pair::{State, refuse};
use super::{Fault, PeerId, Rdma, RdmaEvent, status};
use crate::env::{Env, Event};

/// A longer message has several packets.
const PACKET_BYTES: usize = 1024;
/// How long a host's card waits when it has found no receive.
const RNR_DELAY: Duration = Duration::from_micros(640);

pub(super) struct Srq {
    domain: u32,
    /// A place is free again once its completion has been polled or purged.
    pub free_places: u32,
    posted: VecDeque<Receive>,
    /// Hosts that have found it empty, and try again.
    waiting: BTreeSet<PeerId>,
}

/// The target's calls.
impl Rdma {
    pub(super) fn create_srq(&mut self, env: &mut Env, device: u32, domain: u32, entries: u32) -> Result<u32, Errno> {
        if !within(entries, self.info(device).max_shared_receives) {
            refuse(env, Errno::INVAL, format!("a shared receive queue of {entries} is beyond the device's limits"))?;
        }
        if self.thread_domains.contains_key(&domain) {
            env.flag("a shared receive queue has no lock, though workers destroy its queue pairs");
        }
        if self.devices[&device].spec.refuses_srqs {
            return Err(Errno::OPNOTSUPP);
        }
        let number = self.new_number();
        let srq = Srq { domain, free_places: entries, posted: VecDeque::new(), waiting: BTreeSet::new() };
        self.srqs.insert(number, srq);
        Ok(number)
    }

    pub(super) fn destroy_srq(&mut self, env: &mut Env, number: u32) {
        if self.qps.values().any(|qp| qp.srq == Some(number) && !qp.abandoned) {
            env.flag("a shared receive queue was destroyed before its queue pairs");
        }
        self.srqs.remove(&number);
    }

    pub(super) fn post_shared_receive(&mut self, env: &mut Env, number: u32, receive: Receive) -> Result<(), Errno> {
        let srq = self.srqs.get_mut(&number).expect("a queue outlives the handle to it");
        let Some(free) = srq.free_places.checked_sub(1) else {
            return refuse(env, Errno::NOMEM, "a shared receive queue overflowed");
        };
        srq.free_places = free;
        srq.posted.push_back(receive);
        for peer in std::mem::take(&mut srq.waiting) {
            env.after(env.now + RNR_DELAY, Event::Rdma(RdmaEvent::Arrive(peer)));
        }
        // From now on the card may write there at any time, so nothing may still be read from it.
        if let Ok(memory) = self.resolve(self.srqs[&number].domain, receive.local, Access::Local) {
            let len = memory.len.min(128);
            memory.place(&[0xdd; 128][..len]);
        }
        Ok(())
    }

    pub(super) fn post_receive(&mut self, env: &mut Env, number: u32, receive: Receive) -> Result<(), Errno> {
        let flushes_late = self.profile(self.qps[&number].device).flushes_late_receives();
        let qp = self.qp(number);
        if qp.state == State::Error && !flushes_late {
            return Ok(());
        }
        if qp.state == State::Reset {
            return refuse(env, Errno::INVAL, "a receive was posted to a queue pair in reset");
        }
        let Some(free) = qp.free_receives.checked_sub(1) else {
            return refuse(env, Errno::NOMEM, "a receive queue overflowed");
        };
        qp.free_receives = free;
        qp.receives.push_back(receive);
        qp.schedule(env, number);
        Ok(())
    }

    /// How many receives each shared queue has posted.
    pub fn posted_shared_receives(&self) -> Vec<usize> {
        self.srqs.values().map(|srq| srq.posted.len()).collect()
    }
}

/// The card's steps.
impl Rdma {
    /// Moves a shared receive to the queue pair, and says whether its message completes in this step.
    fn begin_shared(&mut self, env: &mut Env, number: u32, srq: u32, peer: PeerId, len: usize) -> bool {
        let is_iwarp = self.info(self.qps[&number].device).iwarp;
        let srq = self.srqs.get_mut(&srq).expect("only a queue pair in error outlives its queue");
        let Some(receive) = srq.posted.pop_front() else {
            if is_iwarp {
                env.flag("a host's message found no receive posted");
            }
            env.note("shared receives ran out");
            srq.waiting.insert(peer);
            return false;
        };
        self.qp(number).receives.push_back(receive);
        if len > PACKET_BYTES {
            env.soon(Event::Rdma(RdmaEvent::Arrive(peer)));
        }
        len <= PACKET_BYTES
    }

    pub(super) fn arrive(&mut self, env: &mut Env, peer: PeerId) {
        let Some((number, len)) = self.peer(peer).peek_outgoing() else { return };
        let qp = self.qps.get(&number);
        if qp.is_some_and(|qp| !self.port_is_up(qp.device)) {
            return;
        }
        let Some(qp) = qp.filter(|qp| qp.state != State::Error) else {
            self.peer(peer).take_outgoing(env, peer);
            return;
        };
        let domain = qp.srq.map_or(qp.domain, |srq| self.srqs[&srq].domain);
        if let Some(srq) = qp.srq.filter(|_| qp.receives.is_empty())
            && !self.begin_shared(env, number, srq, peer, len)
        {
            return;
        }
        if self.peer(peer).stops_mid_message && len > PACKET_BYTES {
            return;
        }
        let message = self.peer(peer).take_outgoing(env, peer);
        let Some(Receive { id, local }) = self.qp(number).receives.pop_front() else {
            return env.flag("a host's message found no receive posted");
        };
        let (len, room) = (narrow(len), local.len);
        let placed = self.resolve(domain, local, Access::Local).and_then(|memory| {
            if len > room {
                return Err(Fault::blame(status::LOCAL_LENGTH, format!("{len} bytes came to a receive of {room}")));
            }
            memory.place(&message);
            Ok(())
        });
        let status = placed.map_or_else(|fault| fault.report(env), |()| status::SUCCESS);
        self.end_receive(env, WorkCompletion { id, status, bytes: len, qp_number: number });
    }
}
