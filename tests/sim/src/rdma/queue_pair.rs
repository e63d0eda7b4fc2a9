//! The target's queue pairs.
//!
//! A request executes some time after it was posted, and is acknowledged some time after that. Its memory is read as it
//! executes, and an RDMA READ lands as it is acknowledged. So a host can answer before the target has its completion.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_rdma::{Local, Operation, QpState, Receive, SendRequest, WorkCompletion};
use tiderace_reactor::{CHUNK_BYTES, Errno, Time, narrow, wide};

use super::objects::{Access, Entry, within};
use super::{Fault, PeerId, Rdma, RdmaEvent, status};
use crate::Call;
use crate::env::{Env, Event};

/// The most requests that are flushed in one step.
const FLUSH_BATCH: u64 = 128;
/// The longest that a card tries to reach a peer. The peer chooses it, so it may be far beyond the target's patience.
const RETRY_MILLIS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Reset,
    In(QpState),
    Error,
}

struct Work {
    request: SendRequest,
    signalled: bool,
    /// What the memory of a Send or RDMA WRITE held when it was posted, or what an RDMA READ has fetched.
    bytes: Vec<u8>,
    status: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// A protection domain or a thread domain.
    pub domain: u32,
    pub cq: RawFd,
    pub srq: Option<u32>,
    pub sends: u32,
    pub receives: u32,
    pub inline_bytes: u32,
}

pub(super) struct QueuePair {
    pub device: u32,
    pub domain: u32,
    thread_domain: Option<u32>,
    pub srq: Option<u32>,
    inline_bytes: u32,
    /// It keeps its requests, and their memory, and ends none of them.
    frozen: bool,
    /// Destroying it failed, so it lives until its device is closed.
    pub abandoned: bool,
    /// When it stops trying to reach its peer.
    retry_until: Option<Time>,
    pub cq: RawFd,
    pub state: State,
    peer: Option<PeerId>,
    /// A place is free again only once a completion that covers it has been polled.
    pub free_sends: u32,
    pub free_receives: u32,
    waiting: VecDeque<Work>,
    executed: VecDeque<Work>,
    /// Requests that have ended without a completion of their own.
    unreported: u32,
    /// Its own, or the shared one that a message has begun to fill.
    pub receives: VecDeque<Receive>,
}

fn is_read(work: &Work) -> bool {
    matches!(work.request.operation, Operation::Read(_))
}

impl QueuePair {
    /// Its card has stopped, and touches no memory any more.
    pub fn die(&mut self) {
        (self.state, self.frozen) = (State::Error, true);
        self.waiting.clear();
        self.executed.clear();
        self.receives.clear();
    }

    fn may_execute(&self) -> bool {
        let (State::In(QpState::ReadyToSend(depth)), Some(next)) = (self.state, self.waiting.front()) else {
            return false;
        };
        self.executed.back().is_none_or(|last| last.status == status::SUCCESS)
            && (!is_read(next) || self.executed.iter().filter(|work| is_read(work)).count() < depth.into())
    }

    /// The executed request that ends next.
    fn take_executed(&mut self, env: &mut Env, in_order: bool) -> Option<Work> {
        let overtakes = |work: &Work| !in_order && !is_read(work) && work.status == status::SUCCESS;
        match self.executed.iter().position(overtakes) {
            Some(position @ 1..) if env.random.percent(50) => {
                env.note("read overtaken");
                self.executed.remove(position)
            }
            _ => self.executed.pop_front(),
        }
    }

    pub fn schedule(&self, env: &mut Env, number: u32) {
        if self.may_execute() {
            env.soon(Event::Rdma(RdmaEvent::Execute(number)));
        }
        let unflushed = self.state == State::Error && self.waiting.len() + self.receives.len() > 0;
        if unflushed || !self.executed.is_empty() {
            env.soon(Event::Rdma(RdmaEvent::Acknowledge(number)));
        }
    }
}

pub(super) fn refuse(env: &mut Env, errno: Errno, violation: impl Into<String>) -> Result<(), Errno> {
    env.flag(violation);
    Err(errno)
}

/// The target's calls.
impl Rdma {
    pub(super) fn qp(&mut self, number: u32) -> &mut QueuePair {
        self.qps.get_mut(&number).expect("a queue pair outlives the handle to it")
    }

    pub(super) fn create_qp(&mut self, env: &mut Env, shape: Shape) -> Result<u32, Errno> {
        let Shape { domain, cq, srq, sends, receives, inline_bytes } = shape;
        let (device, number) = (self.cqs[&cq].device, self.new_number());
        if !within(sends.max(receives), self.info(device).max_work_requests) {
            refuse(env, Errno::INVAL, format!("queues of {sends} and {receives} are beyond the device's limits"))?;
        }
        if inline_bytes > self.devices[&device].spec.max_inline_bytes {
            return Err(Errno::INVAL);
        }
        let max_queue_pairs = self.info(device).max_queue_pairs;
        let is_full = |qps: usize| !within(narrow(qps + 1), max_queue_pairs);
        if is_full(self.qps.len()) && is_full(self.qps.values().filter(|qp| qp.device == device).count()) {
            return Err(Errno::NOMEM);
        }
        let thread_domain = self.thread_domains.contains_key(&domain).then_some(domain);
        let domain = self.thread_domains.get(&domain).map_or(domain, |thread| thread.protection_domain);
        self.join_domain(env, domain);
        let qp = QueuePair {
            device,
            domain,
            thread_domain,
            srq,
            inline_bytes,
            frozen: false,
            abandoned: false,
            retry_until: None,
            cq,
            state: State::Reset,
            peer: None,
            free_sends: sends,
            free_receives: receives,
            waiting: VecDeque::new(),
            executed: VecDeque::new(),
            unreported: 0,
            receives: VecDeque::new(),
        };
        self.qps.insert(number, qp);
        Ok(number)
    }

    pub(super) fn advance_qp(&mut self, env: &mut Env, number: u32, peer: PeerId, to: QpState) -> Result<(), Errno> {
        let (from, device) = (self.qp(number).state, self.qp(number).device);
        match (from, to) {
            (State::Error, _) => return Err(Errno::INVAL),
            (State::Reset | State::In(QpState::Init), QpState::Init)
            | (State::In(QpState::Init), QpState::ReadyToReceive(_)) => {}
            (State::In(QpState::ReadyToReceive(_)), QpState::ReadyToSend(reads)) => {
                let depth = u32::from(reads);
                let depth = if self.info(device).iwarp || depth == 0 { depth } else { depth.next_power_of_two() };
                if !within(depth, self.info(device).max_reads) || depth > self.peer(peer).connect.reads.into() {
                    return refuse(
                        env,
                        Errno::INVAL,
                        format!("a read depth of {reads} is beyond the card or the host"),
                    );
                }
            }
            _ => return refuse(env, Errno::INVAL, format!("a queue pair cannot go from {from:?} to {to:?}")),
        }
        let qp = self.qp(number);
        (qp.state, qp.peer) = (State::In(to), Some(peer));
        Ok(())
    }

    /// Flushes all that is posted, now or later.
    pub(super) fn stop_qp(&mut self, env: &mut Env, number: u32) {
        let flushes_shared = self.profile(self.qps[&number].device).flushes_shared_receives();
        let qp = self.qp(number);
        qp.state = State::Error;
        if qp.srq.is_some() && !flushes_shared && qp.receives.pop_front().is_some() {
            env.note("shared receive lost");
        }
        qp.schedule(env, number);
        if self.injected_faults.endless_drain {
            env.note("endless drain");
            self.qp(number).frozen = true;
        }
    }

    pub(super) fn destroy_qp(&mut self, env: &mut Env, number: u32) -> Result<(), Errno> {
        if let Err(errno) = self.attempt(env, Call::Destroy, None) {
            let qp = self.qp(number);
            (qp.state, qp.frozen, qp.abandoned) = (State::Error, true, true);
            return Err(errno);
        }
        let qp = self.qps.remove(&number).expect("a queue pair is destroyed once");
        qp.executed.iter().for_each(|work| self.scribble(qp.domain, work));
        if self.profile(qp.device).purges_completions() {
            self.purge_completions(env, qp.cq, number);
        }
        Ok(())
    }

    pub fn abandoned_qps(&self) -> usize {
        self.qps.values().filter(|qp| qp.abandoned).count()
    }

    /// Those of the pools on each open device, and of the queue pairs that could not be destroyed. iWARP has no pools,
    /// and a bounce buffer for each queue pair.
    pub fn registrations_at_rest(&self, pools: usize) -> usize {
        let with_pools = self.devices.values().filter(|device| device.contexts > 0 && !device.spec.info.iwarp).count();
        let abandoned = self.qps.values().filter(|qp| qp.abandoned);
        with_pools * pools
            + abandoned
                .map(|qp| 1 + usize::from(qp.srq.is_none()) + usize::from(self.info(qp.device).iwarp))
                .sum::<usize>()
    }

    /// Flags memory that is put to a new use while a card holds it. Only readers may share it.
    pub fn check_unheld(&mut self, env: &mut Env, address: u64, len: usize, exclusive: bool) {
        let near = (address.saturating_sub(CHUNK_BYTES.into()), 0)..(address + len as u64, 0);
        let is_stale = |&(start, number): &(u64, u32)| {
            let works = self.qps.get(&number).into_iter().flat_map(|qp| qp.waiting.iter().chain(&qp.executed));
            let mut works = works.filter(|work| work.request.local.address == start).peekable();
            let is_stale = works.peek().is_none();
            if works.any(|work| (exclusive || is_read(work)) && address < start + u64::from(work.request.local.len)) {
                env.flag("a buffer was reused while a card held it");
            }
            is_stale
        };
        self.held_at.extract_if(near, is_stale).for_each(drop);
    }

    /// What a card demands of a request whatever state its queue pair is in.
    fn check_request(&mut self, env: &mut Env, number: u32, request: &SendRequest) {
        let QueuePair { device, thread_domain, inline_bytes, .. } = self.qps[&number];
        let is_send = matches!(request.operation, Operation::Send | Operation::SendInvalidating(_));
        if request.is_inline {
            env.note("inline send");
            if matches!(request.operation, Operation::SendInvalidating(_)) && !self.profile(device).invalidates_inline()
            {
                env.flag(format!("{request:?} is inline, which this card allows only of a plain Send"));
            }
            if !is_send || request.local.len > inline_bytes {
                env.flag(format!("{request:?} is inline, on a queue pair that allows {inline_bytes} bytes of a Send"));
            }
        }
        if self.info(device).max_message_bytes.is_some_and(|most| request.local.len > most) {
            env.flag(format!("{request:?} is longer than the card's largest message"));
        }
        if let Some(thread) = thread_domain.and_then(|number| self.thread_domains.get_mut(&number)) {
            env.note("thread domain");
            if thread.poster.replace(env.running()).is_some_and(|poster| poster != env.running()) {
                env.flag("two threads posted in one thread domain");
            }
        }
    }

    pub(super) fn post_sends(&mut self, env: &mut Env, number: u32, chain: &[SendRequest]) -> Result<(), Errno> {
        let (state, device) = (self.qp(number).state, self.qp(number).device);
        if !matches!(state, State::Error | State::In(QpState::ReadyToSend(_))) {
            return refuse(env, Errno::INVAL, format!("a send was posted to a queue pair in {state:?}"));
        }
        if state == State::Error && !self.profile(device).flushes_late_sends() {
            return Ok(());
        }
        let Some(free) = self.qp(number).free_sends.checked_sub(narrow(chain.len())) else {
            return refuse(env, Errno::NOMEM, "a send queue overflowed");
        };
        for (position, &request) in chain.iter().enumerate() {
            self.check_request(env, number, &request);
            let bytes = match request.operation {
                Operation::Read(_) if state == State::In(QpState::ReadyToSend(0)) => {
                    return refuse(env, Errno::INVAL, "an RDMA READ was posted with a read depth of 0");
                }
                Operation::Send | Operation::SendInvalidating(_) | Operation::Write(_) => {
                    self.gather(self.qps[&number].domain, request.local).unwrap_or_default()
                }
                Operation::Read(_) | Operation::Probe => Vec::new(),
            };
            let signalled = position + 1 == chain.len() || !self.profile(device).completes_in_order();
            let work = Work { request, signalled, bytes, status: status::SUCCESS };
            self.check_unheld(env, request.local.address, wide(request.local.len), is_read(&work));
            self.held_at.insert((request.local.address, number));
            self.qp(number).waiting.push_back(work);
        }
        self.qp(number).free_sends = free;
        self.qp(number).schedule(env, number);
        Ok(())
    }
}

/// The card's steps.
impl Rdma {
    fn gather(&self, domain: u32, local: Local) -> Result<Vec<u8>, Fault> {
        Ok(self.resolve(domain, local, Access::Local)?.to_vec())
    }

    /// An RDMA READ that is cut short may have left anything in its memory.
    fn scribble(&self, domain: u32, work: &Work) {
        if is_read(work)
            && let Ok(memory) = self.resolve(domain, work.request.local, Access::Local)
        {
            memory.place(&vec![0xdd; memory.len]);
        }
    }

    /// Lets whatever waited for a port go on.
    pub(super) fn resume_traffic(&mut self, env: &mut Env) {
        for (&number, qp) in &self.qps {
            qp.schedule(env, number);
            qp.peer.into_iter().for_each(|peer| env.soon(Event::Rdma(RdmaEvent::Arrive(peer))));
        }
    }

    /// The status of the next request if it is not to reach the peer, or `None` while the card is still trying.
    fn path_status(&mut self, env: &mut Env, number: u32, peer: PeerId) -> Option<u32> {
        if let Some(status) = self.injected_faults.status.take() {
            env.note(format!("status {status}"));
            return Some(status);
        }
        if !self.peer(peer).silent && self.port_is_up(self.qps[&number].device) {
            self.qp(number).retry_until = None;
            return Some(status::SUCCESS);
        }
        let give_up_at = env.now + Duration::from_millis(env.random.scaled(RETRY_MILLIS));
        let until = *self.qp(number).retry_until.get_or_insert(give_up_at);
        if env.now >= until {
            return Some(status::RETRIES_EXCEEDED);
        }
        env.after(until, Event::Rdma(RdmaEvent::Execute(number)));
        None
    }

    pub(super) fn execute(&mut self, env: &mut Env, number: u32) {
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| qp.may_execute()) else { return };
        let (device, domain, Some(peer)) = (qp.device, qp.domain, qp.peer) else { return };
        let Some(path) = self.path_status(env, number, peer) else { return };
        let Some(mut work) = self.qp(number).waiting.pop_front() else { return };
        let local = work.request.local;
        let result = match work.request.operation {
            _ if path != status::SUCCESS => Err(Fault { status: path, violation: None }),
            Operation::Send => self.gather(domain, local).and_then(|bytes| self.peer(peer).deliver(env, bytes)),
            Operation::SendInvalidating(key) => self.gather(domain, local).and_then(|bytes| {
                self.peer(peer).revoke(key)?;
                env.note("send with invalidate");
                self.peer(peer).deliver(env, bytes)
            }),
            Operation::Probe => self.peer(peer).answers(),
            Operation::Write(to) => self.gather(domain, local).and_then(|bytes| self.peer(peer).write(to, &bytes)),
            Operation::Read(from) => self.peer(peer).read(from, local.len).map(|bytes| work.bytes = bytes),
        };
        work.status = result.map_or_else(|fault| fault.report(env), |()| status::SUCCESS);
        if matches!(work.status, status::RETRIES_EXCEEDED | status::RECEIVER_NOT_READY)
            && !self.profile(device).reports_retries()
        {
            work.status = status::FLUSHED;
        }
        let qp = self.qp(number);
        qp.executed.push_back(work);
        qp.schedule(env, number);
    }

    /// The last that the card does with the memory of a request that the host has taken.
    fn conclude(&self, number: u32, work: &Work) -> Result<(), Fault> {
        let QueuePair { device, domain, .. } = self.qps[&number];
        let local = work.request.local;
        match work.request.operation {
            // Until now the card might have had to send it again.
            Operation::Send | Operation::SendInvalidating(_) | Operation::Write(_)
                if self.gather(domain, local)? != work.bytes =>
            {
                Err(Fault::blame(status::LOCAL_PROTECTION, "what a card sends was changed while it held it"))
            }
            Operation::Send | Operation::SendInvalidating(_) | Operation::Probe | Operation::Write(_) => Ok(()),
            Operation::Read(_) => {
                let access = if self.info(device).iwarp { Access::RemoteWrite } else { Access::Local };
                self.resolve(domain, local, access).map(|memory| memory.place(&work.bytes))
            }
        }
    }

    pub(super) fn acknowledge(&mut self, env: &mut Env, number: u32) {
        let in_order = self.qps.get(&number).is_some_and(|qp| self.profile(qp.device).completes_in_order());
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| !qp.frozen) else { return };
        if qp.state == State::Error {
            (0..env.random.scaled(FLUSH_BATCH)).for_each(|_| self.flush_one(env, number));
        } else if let Some(mut work) = qp.take_executed(env, in_order) {
            if work.status == status::SUCCESS
                && let Err(fault) = self.conclude(number, &work)
            {
                work.status = fault.report(env);
            }
            self.end_send(env, number, &work);
        }
        self.qp(number).schedule(env, number);
    }

    /// Each of the two queues keeps its own order only.
    fn flush_one(&mut self, env: &mut Env, number: u32) {
        let qp = self.qp(number);
        let sends_first = qp.receives.is_empty() || env.random.percent(50);
        if sends_first && let Some(work) = qp.executed.pop_front().or_else(|| qp.waiting.pop_front()) {
            self.scribble(self.qps[&number].domain, &work);
            self.end_send(env, number, &Work { status: status::FLUSHED, ..work });
        } else if let Some(Receive { id, .. }) = qp.receives.pop_front() {
            self.end_receive(env, WorkCompletion { id, status: status::FLUSHED, bytes: 0, qp_number: number });
        }
    }

    fn end_send(&mut self, env: &mut Env, number: u32, work: &Work) {
        let qp = self.qp(number);
        qp.unreported += 1;
        if work.signalled || work.status != status::SUCCESS {
            let completion = WorkCompletion { id: work.request.id, status: work.status, bytes: 0, qp_number: number };
            let entry = Entry { completion, sends: std::mem::take(&mut qp.unreported), receives: 0, srq: None };
            self.report(env, entry);
        }
    }

    pub(super) fn end_receive(&mut self, env: &mut Env, completion: WorkCompletion) {
        let srq = self.qp(completion.qp_number).srq;
        self.report(env, Entry { completion, sends: 0, receives: 1, srq });
    }

    fn report(&mut self, env: &mut Env, entry: Entry) {
        let number = entry.completion.qp_number;
        if entry.completion.status != status::SUCCESS && self.qp(number).state != State::Error {
            self.damage.failed_qps.insert(number);
            self.stop_qp(env, number);
        }
        let cq = self.qp(number).cq;
        self.waylay(env, entry).into_iter().for_each(|entry| self.push_completion(env, cq, entry));
    }
}
