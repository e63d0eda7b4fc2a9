//! An iSCSI session as Linux runs it, over either data mover.

use std::collections::BTreeMap;

use tiderace_test_initiator::keys::{Keys, Negotiated};
use tiderace_test_initiator::pdu::{NO_TAG, Pdu, field, flag, opcode, stage};
use tiderace_test_initiator::{Command, Digests, Login, Sequence, Task};

use super::management::Management;
use super::scsi::{self, Scan};
use super::{Answer, HostSpec, Initiator, Outcome, Request, Result, Session};
use crate::Manage;
use crate::machine::Machine;

/// Linux has 128 tasks, and keeps 15 of them for management.
const MAX_COMMANDS: usize = 113;
/// The task tag of every request that is not a command.
const CONTROL_TAG: u32 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    Connecting,
    Open,
    Closed,
}

/// How PDUs and data travel.
pub(super) trait Mover {
    fn link(&self, machine: &mut Machine) -> Link;
    /// Turns the offer for a normal session over TCP into this mover's.
    fn adapt_offer(&self, offer: &mut Keys);
    /// Called with the target's keys, when the login has ended.
    fn logged_in(&mut self, machine: &mut Machine, answer: &Keys, digests: Digests) -> Result<()>;
    fn send(&mut self, machine: &mut Machine, pdu: &Pdu);
    /// `unsolicited` is how many bytes of its data go unasked, in `pdu` or behind it.
    fn send_command(&mut self, machine: &mut Machine, pdu: &Pdu, command: &Command, unsolicited: usize);
    fn receive(&mut self, machine: &mut Machine) -> Result<Option<Pdu>>;
    /// Ends the target's access to a command's buffer, and gives what was placed there by RDMA.
    fn take_placed(&mut self, machine: &mut Machine, task_tag: u32) -> Option<Vec<u8>>;
    fn vanish(&mut self, machine: &mut Machine);
    fn hang_up(&mut self, machine: &mut Machine);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Connecting,
    LoggingIn,
    Discovering,
    /// Taking each LUN's unit attentions.
    Scanning,
    Ready,
    LoggingOut,
    Closed,
}

pub(super) struct Iscsi<M> {
    mover: M,
    login: Login,
    phase: Phase,
    sequence: Sequence,
    limits: Option<Negotiated>,
    scan: Scan,
    /// Each with its request's number, unless it is part of the scan.
    tasks: BTreeMap<u32, (Task, Option<usize>)>,
    last_tag: u32,
    management: Management,
    managed: usize,
    /// Its login requests never ask to go on.
    dawdles: bool,
    /// The answer to SendTargets, so far.
    text: Vec<u8>,
    discovered: Keys,
}

impl<M: Mover> Iscsi<M> {
    /// Without a `target` it asks for the list of targets, and leaves.
    pub fn new(mover: M, host: usize, target: Option<&str>, scan: Scan, spec: &HostSpec) -> Self {
        let name = format!("iqn.2026-12.local.sim:host{host}");
        let mut login = target.map_or_else(|| Login::discovery(&name), |target| Login::normal(&name, target));
        // The usual one differs from run to run.
        login.isid = [0x80, 0, 0, 0, 0, 1];
        if target.is_some() {
            mover.adapt_offer(&mut login.offer);
        }
        spec.keys.0.iter().for_each(|(name, value)| login.offer.set(name, value));
        Self {
            mover,
            sequence: Sequence::new(login.cmd_sn),
            login,
            phase: Phase::Connecting,
            limits: None,
            scan,
            tasks: BTreeMap::new(),
            last_tag: CONTROL_TAG,
            management: Management::default(),
            managed: 0,
            dawdles: spec.dawdles,
            text: Vec::new(),
            discovered: Keys::default(),
        }
    }

    fn number(&mut self, pdu: Pdu) -> Pdu {
        let pdu = self.sequence.stamp(pdu);
        if !pdu.is_immediate() && pdu.opcode() != opcode::DATA_OUT {
            self.sequence.cmd_sn = self.sequence.cmd_sn.wrapping_add(1);
        }
        pdu
    }

    fn send(&mut self, machine: &mut Machine, pdu: Pdu) {
        let pdu = self.number(pdu);
        self.mover.send(machine, &pdu);
    }

    fn start(&mut self, machine: &mut Machine, command: Command, number: Option<usize>) {
        self.last_tag += 1;
        let (task, mut pdus) = Task::start(self.last_tag, command, self.limits.expect("commands follow the login"));
        let unsolicited = pdus.iter().map(|pdu| pdu.data.len()).sum();
        let first = self.number(pdus.remove(0));
        self.mover.send_command(machine, &first, &task.command, unsolicited);
        pdus.into_iter().for_each(|pdu| self.send(machine, pdu));
        self.tasks.insert(self.last_tag, (task, number));
    }

    fn handle(&mut self, machine: &mut Machine, pdu: &Pdu) -> Result<Vec<Answer>> {
        self.sequence.observe(pdu)?;
        match (self.phase, pdu.opcode()) {
            (Phase::LoggingIn, opcode::LOGIN_RESPONSE) => self.login_response(machine, pdu)?,
            (Phase::Discovering, opcode::TEXT_RESPONSE) => self.text_response(machine, pdu)?,
            (Phase::Scanning | Phase::Ready, opcode::R2T | opcode::DATA_IN | opcode::RESPONSE) => {
                return self.task_pdu(machine, pdu).map(Vec::from_iter);
            }
            (Phase::Ready, opcode::MANAGEMENT_RESPONSE) => return self.management_response(machine, pdu),
            // It only tells of the window.
            (Phase::Scanning | Phase::Ready, opcode::NOP_IN) if pdu.get(field::TRANSFER_TAG) == NO_TAG => {}
            (Phase::Scanning | Phase::Ready, opcode::NOP_IN) if pdu.data.is_empty() => {
                self.send(machine, Pdu::ping_reply(pdu));
            }
            (Phase::LoggingOut, opcode::NOP_IN) => {}
            (Phase::LoggingOut, opcode::LOGOUT_RESPONSE) if pdu.header[2] == 0 => self.hang_up(machine),
            // The target is dropping the connection.
            (Phase::Scanning | Phase::Ready | Phase::LoggingOut, opcode::ASYNC_MESSAGE) => self.hang_up(machine),
            (phase, _) => return Err(format!("while {phase:?}, the target sent {:02x?}", pdu.header).into()),
        }
        Ok(Vec::new())
    }

    /// The target may say nothing more about the commands that this ends, nor touch their buffers.
    fn management_response(&mut self, machine: &mut Machine, pdu: &Pdu) -> Result<Vec<Answer>> {
        let scope = self.management.response(pdu)?;
        self.managed += 1;
        let mut answers = Vec::new();
        for (tag, (_, number)) in self.tasks.extract_if(.., |&tag, (task, _)| scope.covers(tag, task.command.lun)) {
            if scope.unknown {
                return Err(format!("the target has forgotten the unanswered task {tag}").into());
            }
            machine.env.note(format!("command ended by {}", scope.name()));
            self.mover.take_placed(machine, tag);
            answers.extend(number.map(|number| Answer { number, outcome: Outcome::Aborted, data: Vec::new() }));
        }
        Ok(answers)
    }

    fn login_response(&mut self, machine: &mut Machine, pdu: &Pdu) -> Result<()> {
        if pdu.header[36] != 0 {
            self.hang_up(machine);
            return Ok(());
        }
        if self.dawdles {
            self.send(machine, Pdu::login(self.login.isid, stage::OPERATIONAL, None, &[]));
            return Ok(());
        }
        // Over iSER a second response would land in a small receive.
        if pdu.header[1] != flag::TRANSIT | stage::OPERATIONAL << 2 | stage::FULL_FEATURE {
            return Err("the login did not end in one round".into());
        }
        let answer = Keys::parse(&pdu.data)?;
        let limits = self.limits.insert(Negotiated::from_exchange(&self.login.offer, &answer)?);
        self.mover.logged_in(machine, &answer, limits.digests)?;
        if self.login.identity.get("TargetName").is_some() {
            self.scan(machine);
        } else {
            self.phase = Phase::Discovering;
            self.send(machine, Pdu::text(CONTROL_TAG, NO_TAG, b"SendTargets=All\0"));
        }
        Ok(())
    }

    fn text_response(&mut self, machine: &mut Machine, pdu: &Pdu) -> Result<()> {
        self.text.extend_from_slice(&pdu.data);
        if pdu.has(flag::FINAL) {
            self.discovered = Keys::parse(&self.text)?;
            // Linux does not log out of a discovery session.
            self.hang_up(machine);
        } else {
            self.send(machine, Pdu::text(CONTROL_TAG, pdu.get(field::TRANSFER_TAG), &[]));
        }
        Ok(())
    }

    fn scan(&mut self, machine: &mut Machine) {
        let command = self.scan.next_command();
        self.phase = if command.is_some() { Phase::Scanning } else { Phase::Ready };
        command.into_iter().for_each(|command| self.start(machine, command, None));
    }

    fn task_pdu(&mut self, machine: &mut Machine, pdu: &Pdu) -> Result<Option<Answer>> {
        let tag = pdu.get(field::TASK_TAG);
        let (task, _) = self.tasks.get_mut(&tag).ok_or_else(|| format!("the target names the unknown task {tag}"))?;
        let sense: &[u8] = match pdu.opcode() {
            opcode::R2T => {
                task.on_r2t(pdu)?;
                task.answer_r2ts().into_iter().for_each(|data_out| self.send(machine, data_out));
                return Ok(None);
            }
            opcode::DATA_IN if pdu.data.len() > self.limits.map_or(0, |limits| limits.receive_segment) => {
                return Err("a Data-In is longer than MaxRecvDataSegmentLength".into());
            }
            opcode::DATA_IN => {
                task.on_data_in(pdu)?;
                if !pdu.has(flag::STATUS) {
                    return Ok(None);
                }
                &[]
            }
            _ => &pdu.data,
        };
        let (mut task, number) = self.tasks.remove(&tag).expect("it was just found");
        self.mover.take_placed(machine, tag).into_iter().for_each(|data| task.on_placed_data(data));
        let response = task.finish(pdu, sense)?;
        let outcome = scsi::outcome(&response)?;
        if number.is_none() {
            self.scan.answered(outcome);
            self.scan(machine);
        }
        Ok(number.map(|number| Answer { number, outcome, data: response.data }))
    }
}

impl<M: Mover> Initiator for Iscsi<M> {
    fn session(&self) -> Session {
        match self.phase {
            Phase::Connecting | Phase::LoggingIn | Phase::Discovering | Phase::Scanning => Session::Opening,
            Phase::Ready => Session::Ready,
            Phase::LoggingOut => Session::Closing,
            Phase::Closed => Session::Closed,
        }
    }

    fn poll(&mut self, machine: &mut Machine) -> Result<Vec<Answer>> {
        if self.phase == Phase::Closed {
            return Ok(Vec::new());
        }
        if self.phase == Phase::Connecting && self.mover.link(machine) == Link::Open {
            self.phase = Phase::LoggingIn;
            let text = [self.login.identity.encode(), self.login.offer.encode()].concat();
            let next = (!self.dawdles).then_some(stage::FULL_FEATURE);
            self.send(machine, Pdu::login(self.login.isid, stage::OPERATIONAL, next, &text));
        }
        let mut answers = Vec::new();
        while self.phase != Phase::Closed
            && let Some(pdu) = self.mover.receive(machine)?
        {
            answers.extend(self.handle(machine, &pdu)?);
        }
        if self.mover.link(machine) == Link::Closed {
            self.phase = Phase::Closed;
        }
        Ok(answers)
    }

    fn has_room(&self) -> bool {
        self.sequence.window() > 0 && self.tasks.len() < MAX_COMMANDS
    }

    fn submit(&mut self, machine: &mut Machine, request: Request) {
        let number = request.number;
        self.start(machine, scsi::command(request), Some(number));
    }

    fn manage(&mut self, machine: &mut Machine, manage: Manage) {
        let pdu = self.management.request(manage, self.last_tag, self.login.cmd_sn, &mut machine.env.random);
        self.send(machine, pdu);
    }

    fn managing(&self) -> usize {
        if self.phase == Phase::Closed { 0 } else { self.management.open() }
    }

    fn managed(&self) -> usize {
        self.managed
    }

    fn vanish(&mut self, machine: &mut Machine) {
        self.phase = Phase::Closed;
        self.mover.vanish(machine);
    }

    fn log_out(&mut self, machine: &mut Machine) {
        self.phase = Phase::LoggingOut;
        self.send(machine, Pdu::logout(CONTROL_TAG));
    }

    fn hang_up(&mut self, machine: &mut Machine) {
        self.phase = Phase::Closed;
        self.mover.hang_up(machine);
    }

    fn discovered(&self) -> Vec<(String, Vec<String>)> {
        let targets = self.discovered.0.chunk_by(|_, (key, _)| key != "TargetName");
        targets.map(|keys| (keys[0].1.clone(), keys[1..].iter().map(|(_, value)| value.clone()).collect())).collect()
    }
}
