//! A queue pair with a made-up iSER host behind it, which logs in and then keeps reading.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tiderace_rdma::{Local, Operation, Receive, SendRequest, WorkCompletion};
use tiderace_reactor::resident;
use tiderace_test_initiator::cdb;
use tiderace_test_initiator::pdu::{Pdu, field, flag, stage};

const DEPTH: u32 = 32;
const ISER_HEADER_BYTES: usize = 28;
const FLUSHED: u32 = 5;

/// Only the data core takes this lock and a host's, so it never waits for one.
pub type Srq = Mutex<VecDeque<Receive>>;

pub struct Host {
    qp_number: u32,
    srq: Arc<Srq>,
    pub accepted: AtomicBool,
    pub stopped: AtomicBool,
    /// Of its device.
    answers: Arc<AtomicU64>,
    state: Mutex<State>,
}

struct State {
    signalled: VecDeque<u64>,
    login: Pdu,
    read: Pdu,
    logged_in: bool,
    /// Commands that it may send now.
    credit: u32,
    cmd_sn: u32,
}

fn deliver(pdu: &Pdu, to: Local) -> u32 {
    // A control PDU whose read buffer is valid.
    let mut iser = [0; ISER_HEADER_BYTES];
    iser[0] = 0x14;
    let mut written = 0;
    for part in [&iser[..], &pdu.header, &pdu.data] {
        assert!(written + part.len() <= to.len as usize);
        let address = std::ptr::with_exposed_provenance_mut::<u8>(usize::try_from(to.address).unwrap() + written);
        // SAFETY: the receive is posted, so the card alone may touch its memory, and the part fits it.
        unsafe { std::ptr::copy_nonoverlapping(part.as_ptr(), address, part.len()) };
        written += part.len();
    }
    written.try_into().unwrap()
}

impl Host {
    pub fn new(number: u32, answers: Arc<AtomicU64>, srq: Arc<Srq>) -> Self {
        let keys = format!(
            "InitiatorName=iqn.2026-12.local.test:host{number}\0TargetName=iqn.2026-12.local.tiderace:t\0RDMAExtensions=Yes\0"
        );
        let state = State {
            signalled: resident(1024).into(),
            login: Pdu::login([0x80; 6], stage::OPERATIONAL, Some(stage::FULL_FEATURE), keys.as_bytes()),
            read: Pdu::command(0, 0, flag::FINAL | flag::READ, 4096, cdb::read10(0, 8)),
            logged_in: false,
            credit: 1,
            cmd_sn: 0,
        };
        Self {
            qp_number: number,
            srq,
            accepted: false.into(),
            stopped: false.into(),
            answers,
            state: Mutex::new(state),
        }
    }

    pub fn post_sends(&self, chain: &[SendRequest]) {
        let mut state = self.state.lock().unwrap();
        for _ in chain.iter().filter(|request| matches!(request.operation, Operation::Send)) {
            state.credit += if std::mem::replace(&mut state.logged_in, true) { 1 } else { DEPTH };
        }
        let reads = chain.iter().filter(|request| matches!(request.operation, Operation::Write(_))).count();
        self.answers.fetch_add(reads as u64, Ordering::Relaxed);
        state.signalled.extend(chain.last().map(|request| request.id));
    }

    pub fn next_completion(&self) -> Option<WorkCompletion> {
        let state = &mut *self.state.lock().unwrap();
        let status = if self.stopped.load(Ordering::Acquire) { FLUSHED } else { 0 };
        if let Some(id) = state.signalled.pop_front() {
            return Some(WorkCompletion { id, status, bytes: 0, qp_number: self.qp_number });
        }
        let may_send = status != FLUSHED && state.credit > 0 && self.accepted.load(Ordering::Acquire);
        let receive = self.srq.lock().unwrap().pop_front_if(|_| may_send)?;
        state.credit -= 1;
        let bytes = if state.logged_in {
            for at in [field::TASK_TAG, field::CMD_SN] {
                state.read.header[at..at + 4].copy_from_slice(&state.cmd_sn.to_be_bytes());
            }
            state.cmd_sn = state.cmd_sn.wrapping_add(1);
            deliver(&state.read, receive.local)
        } else {
            deliver(&state.login, receive.local)
        };
        Some(WorkCompletion { id: receive.id, status, bytes, qp_number: self.qp_number })
    }
}
