//! The target's queue pairs.
//!
//! A request executes some time after it was posted, and is acknowledged some time after that. Its memory is read as it
//! executes, and an RDMA READ lands as it is acknowledged. So a host can answer before the target has its completion.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use tiderace_rdma::{Access, Local, Operation, QpState, Receive, SendRequest, WorkCompletion};
use tiderace_reactor::{Errno, narrow};

use super::objects::{Entry, within};
use super::{Fault, PeerId, Rdma, RdmaEvent, status};
use crate::env::{Env, Event};
use crate::raw;

/// The most requests that are flushed in one step.
const FLUSH_BATCH: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Reset,
    In(QpState),
    Error,
}

struct Work {
    request: SendRequest,
    signalled: bool,
    /// What a Send's memory held when it was posted, or what an RDMA READ has fetched.
    bytes: Vec<u8>,
    status: u32,
}

pub(super) struct QueuePair {
    device: u32,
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
    receives: VecDeque<Receive>,
}

fn is_read(work: &Work) -> bool {
    matches!(work.request.operation, Operation::Read(_))
}

impl QueuePair {
    fn may_execute(&self) -> bool {
        let (State::In(QpState::ReadyToSend(depth)), Some(next)) = (self.state, self.waiting.front()) else {
            return false;
        };
        self.executed.back().is_none_or(|last| last.status == status::SUCCESS)
            && (!is_read(next) || self.executed.iter().filter(|work| is_read(work)).count() < depth.into())
    }

    fn schedule(&self, env: &mut Env, number: u32) {
        if self.may_execute() {
            env.soon(Event::Rdma(RdmaEvent::Execute(number)));
        }
        let unflushed = self.state == State::Error && self.waiting.len() + self.receives.len() > 0;
        if unflushed || !self.executed.is_empty() {
            env.soon(Event::Rdma(RdmaEvent::Acknowledge(number)));
        }
    }
}

fn refuse(env: &mut Env, errno: Errno, violation: impl Into<String>) -> Result<(), Errno> {
    env.flag(violation);
    Err(errno)
}

/// The target's calls.
impl Rdma {
    fn qp(&mut self, number: u32) -> &mut QueuePair {
        self.qps.get_mut(&number).expect("a queue pair outlives the handle to it")
    }

    pub(super) fn create_qp(&mut self, env: &mut Env, cq: RawFd, sends: u32, receives: u32) -> Result<u32, Errno> {
        let (device, number) = (self.cqs[&cq].device, self.new_number());
        if !within(sends.max(receives), self.info(device).max_work_requests) {
            refuse(env, Errno::INVAL, format!("queues of {sends} and {receives} are beyond the device's limits"))?;
        }
        let qp = QueuePair {
            device,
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
                if !within(reads.into(), self.info(device).max_reads) || reads > self.peer(peer).connect.reads {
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
        let qp = self.qp(number);
        qp.state = State::Error;
        qp.schedule(env, number);
    }

    pub(super) fn post_receive(&mut self, env: &mut Env, number: u32, receive: Receive) -> Result<(), Errno> {
        let qp = self.qp(number);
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

    pub(super) fn post_sends(&mut self, env: &mut Env, number: u32, chain: &[SendRequest]) -> Result<(), Errno> {
        let (state, device) = (self.qp(number).state, self.qp(number).device);
        if !matches!(state, State::Error | State::In(QpState::ReadyToSend(_))) {
            return refuse(env, Errno::INVAL, format!("a send was posted to a queue pair in {state:?}"));
        }
        let Some(free) = self.qp(number).free_sends.checked_sub(narrow(chain.len())) else {
            return refuse(env, Errno::NOMEM, "a send queue overflowed");
        };
        for (position, &request) in chain.iter().enumerate() {
            let bytes = match request.operation {
                Operation::Read(_) if state == State::In(QpState::ReadyToSend(0)) => {
                    return refuse(env, Errno::INVAL, "an RDMA READ was posted with a read depth of 0");
                }
                Operation::Send => self.gather(device, request.local).unwrap_or_default(),
                Operation::Read(_) | Operation::Write(_) => Vec::new(),
            };
            let work = Work { request, signalled: position + 1 == chain.len(), bytes, status: status::SUCCESS };
            self.qp(number).waiting.push_back(work);
        }
        self.qp(number).free_sends = free;
        self.qp(number).schedule(env, number);
        Ok(())
    }
}

/// The card's steps.
impl Rdma {
    fn gather(&self, device: u32, local: Local) -> Result<Vec<u8>, Fault> {
        let span = self.resolve(device, local, Access::Local)?;
        let mut bytes = vec![0; span.len()];
        span.copy_to(&mut bytes);
        Ok(bytes)
    }

    pub(super) fn execute(&mut self, env: &mut Env, number: u32) {
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| qp.may_execute()) else { return };
        let (device, Some(peer), Some(mut work)) = (qp.device, qp.peer, qp.waiting.pop_front()) else { return };
        let local = work.request.local;
        let result = match work.request.operation {
            Operation::Send => self.gather(device, local).and_then(|bytes| self.peer(peer).deliver(env, bytes)),
            Operation::Write(to) => self.gather(device, local).and_then(|bytes| self.peer(peer).write(to, &bytes)),
            Operation::Read(from) => self.peer(peer).read(from, local.len).map(|bytes| work.bytes = bytes),
        };
        work.status = result.map_or_else(|fault| fault.report(env), |()| status::SUCCESS);
        let qp = self.qp(number);
        qp.executed.push_back(work);
        qp.schedule(env, number);
    }

    /// The last that the card does with the memory of a request that the host has taken.
    fn conclude(&self, device: u32, work: &Work) -> Result<(), Fault> {
        let local = work.request.local;
        match work.request.operation {
            // Until now the card might have had to send it again.
            Operation::Send if self.gather(device, local)? != work.bytes => {
                Err(Fault::blame(status::LOCAL_PROTECTION, "a message was changed while the card held it"))
            }
            Operation::Send | Operation::Write(_) => Ok(()),
            Operation::Read(_) => {
                let access = if self.info(device).iwarp { Access::RemoteWrite } else { Access::Local };
                self.resolve(device, local, access).map(|span| raw::place(&work.bytes, span))
            }
        }
    }

    pub(super) fn acknowledge(&mut self, env: &mut Env, number: u32) {
        let Some(qp) = self.qps.get_mut(&number) else { return };
        if qp.state == State::Error {
            (0..env.random.scaled(FLUSH_BATCH)).for_each(|_| self.flush_one(env, number));
        } else if let (device, Some(mut work)) = (qp.device, qp.executed.pop_front()) {
            if work.status == status::SUCCESS
                && let Err(fault) = self.conclude(device, &work)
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
            self.end_send(env, number, &Work { status: status::FLUSHED, ..work });
        } else if let Some(Receive { id, .. }) = qp.receives.pop_front() {
            self.end_receive(env, number, WorkCompletion { id, status: status::FLUSHED, bytes: 0 });
        }
    }

    fn end_send(&mut self, env: &mut Env, number: u32, work: &Work) {
        let qp = self.qp(number);
        qp.unreported += 1;
        if work.signalled || work.status != status::SUCCESS {
            let completion = WorkCompletion { id: work.request.id, status: work.status, bytes: 0 };
            let entry = Entry { completion, qp: number, sends: std::mem::take(&mut qp.unreported), receives: 0 };
            self.report(env, entry);
        }
    }

    fn end_receive(&mut self, env: &mut Env, number: u32, completion: WorkCompletion) {
        self.report(env, Entry { completion, qp: number, sends: 0, receives: 1 });
    }

    fn report(&mut self, env: &mut Env, entry: Entry) {
        if entry.completion.status != status::SUCCESS {
            self.stop_qp(env, entry.qp);
        }
        let cq = self.qp(entry.qp).cq;
        self.push_completion(env, cq, entry);
    }

    pub(super) fn arrive(&mut self, env: &mut Env, peer: PeerId) {
        let Some((number, message)) = self.peer(peer).next_outgoing(env, peer) else { return };
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| qp.state != State::Error) else { return };
        let (device, Some(Receive { id, local })) = (qp.device, qp.receives.pop_front()) else {
            return env.flag("a host's message found no receive posted");
        };
        let (len, room) = (narrow(message.len()), local.len);
        let placed = self.resolve(device, local, Access::Local).and_then(|span| {
            if len > room {
                return Err(Fault::blame(status::LOCAL_LENGTH, format!("{len} bytes came to a receive of {room}")));
            }
            raw::place(&message, span.part(0, message.len()));
            Ok(())
        });
        let status = placed.map_or_else(|fault| fault.report(env), |()| status::SUCCESS);
        self.end_receive(env, number, WorkCompletion { id, status, bytes: len });
    }
}
