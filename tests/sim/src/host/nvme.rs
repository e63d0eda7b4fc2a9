//! An NVMe controller's host, as Linux runs it. It resets a controller by dropping it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tiderace_reactor::{Time, wide};
use tiderace_test_initiator::Sense;

use super::iscsi::Link;
use super::nvme_wire::{CAPSULE_DATA_BYTES, Capsule, Completion, Wire, field};
use super::{Answer, Garble, HostSpec, Initiator, Io, Lun, Outcome, Protocol, Request, Result, Session};
use crate::Manage;
use crate::env::Event;
use crate::machine::Machine;

const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
const MAX_ENTRIES: u16 = 128;
const ENABLED: u64 = 0x0046_0001;
/// It gives a shutdown up after this many looks, since a stuck disk would keep it for ever.
const SHUTDOWN_LOOKS: u32 = 20;
const RECENT_COMMANDS: u64 = 8;
/// Where Identify Controller has the length of a command with its data, in units of 16 bytes.
const IOCCSZ: usize = 1792;

/// What a command is for.
#[derive(Clone, Copy, Debug)]
enum Purpose {
    Connect,
    Capabilities,
    Enable,
    Identify,
    QueueCount,
    KeepAlive,
    Shutdown(u32),
    Abort,
    Io(usize),
    Raw,
}

pub(super) struct Nvme {
    session: Session,
    spec: HostSpec,
    host: usize,
    from: SocketAddr,
    subsystem: String,
    nsids: BTreeMap<u16, u32>,
    controller: u16,
    entries: u16,
    capsule_data_bytes: usize,
    /// The admin queue first.
    queues: Vec<Wire>,
    granted_queues: usize,
    connects_sent: usize,
    purposes: BTreeMap<(usize, u16), Purpose>,
    next_keep_alive: Time,
    managed: usize,
    raw: Vec<Completion>,
}

/// In SCSI's terms, so that one test serves both.
fn outcome(status: u16) -> Result<Outcome> {
    let sense = match status {
        0 => return Ok(Outcome::Good),
        0x07 | 0x1b => return Ok(Outcome::Aborted),
        0x300 => return Ok(Outcome::Busy),
        0x83 => return Ok(Outcome::Conflict),
        0x0b => Sense(0x05, 0x25, 0x00),
        0x22 => Sense(0x0b, 0x47, 0x00),
        0x81 => Sense(0x07, 0x27, 0x07),
        0x82 => Sense(0x02, 0x04, 0x00),
        0x280 => Sense(0x03, 0x0c, 0x00),
        0x281 => Sense(0x03, 0x11, 0x00),
        0x302 => Sense(0x02, 0x04, 0x0b),
        _ => return Err(format!("a command ended with status {status:#x}").into()),
    };
    Ok(Outcome::CheckCondition(sense))
}

impl Capsule {
    pub fn get_property(offset: u64) -> Self {
        Self::new(0x7f, &[(4, 0x04), (40, (offset == 0).into()), (44, offset)])
    }

    pub fn configure(value: u64) -> Self {
        Self::new(0x7f, &[(44, 0x14), (48, value)])
    }
}

impl Nvme {
    pub fn new(
        machine: &mut Machine,
        host: usize,
        from: SocketAddr,
        subsystem: Option<&str>,
        luns: &BTreeMap<u16, Lun>,
        spec: &HostSpec,
    ) -> Self {
        let nqn = subsystem.unwrap_or(DISCOVERY_NQN);
        // Over RDMA there is none until Identify has allowed it.
        let capsule_data_bytes = if spec.protocol == Protocol::NvmeRdma { 0 } else { CAPSULE_DATA_BYTES };
        Self {
            session: Session::Opening,
            spec: spec.clone(),
            host,
            from,
            subsystem: nqn.into(),
            nsids: luns.iter().map(|(&number, lun)| (number, lun.nsid)).collect(),
            controller: 0xffff,
            entries: 32,
            capsule_data_bytes,
            queues: vec![Wire::connect(machine, host, from, spec, nqn, 0, 32).limit_capsule_data(capsule_data_bytes)],
            granted_queues: 0,
            connects_sent: 0,
            purposes: BTreeMap::new(),
            next_keep_alive: Time::NEVER,
            managed: 0,
            raw: Vec::new(),
        }
    }

    fn send(&mut self, machine: &mut Machine, queue: usize, capsule: Capsule, purpose: Purpose) {
        self.purposes.insert((queue, self.queues[queue].submit(machine, capsule)), purpose);
    }

    fn connect(&mut self, machine: &mut Machine, queue: usize) {
        let mut data = vec![0; 1024];
        let host = super::nvme_wire::host_nqn(self.host);
        for (at, bytes) in
            [(16, &self.controller.to_le_bytes()[..]), (256, self.subsystem.as_bytes()), (512, host.as_bytes())]
        {
            data[at..at + bytes.len()].copy_from_slice(bytes);
        }
        if let (Some(Garble::Login(garble)), 1..) = (self.spec.garble, queue) {
            garble(&mut data);
        }
        let keep_alive = if queue == 0 { self.spec.keep_alive.as_millis().try_into().unwrap_or(0) } else { 0 };
        let attributes = if self.spec.flow_control { 0 } else { 0x04 };
        let fields =
            [(4, 1), (42, queue as u64), (44, u64::from(self.entries) - 1), (46, attributes), (48, keep_alive)];
        self.send(machine, queue, Capsule::new(0x7f, &fields).writing(data), Purpose::Connect);
    }

    fn ask_for_queues(&mut self, machine: &mut Machine) {
        let less_one = self.spec.channels as u64 - 1;
        self.send(machine, 0, Capsule::new(0x09, &[(40, 0x07), (44, less_one), (46, less_one)]), Purpose::QueueCount);
    }

    fn is_connecting(&self) -> bool {
        self.connects_sent < self.queues.len() || self.purposes.values().any(|it| matches!(it, Purpose::Connect))
    }

    fn completed(&mut self, machine: &mut Machine, queue: usize, done: Completion) -> Result<Option<Answer>> {
        match (self.purposes.remove(&(queue, done.id)).expect("the wire knew the command"), done.status) {
            (Purpose::Io(number), status) => {
                if status == 0x07 {
                    machine.env.note("NVMe command ended by abort");
                }
                return Ok(Some(Answer { number, outcome: outcome(status)?, data: done.data }));
            }
            (Purpose::Raw, _) => self.raw.push(done),
            (Purpose::Connect, 1..) => {
                self.raw.push(done);
                self.hang_up(machine);
            }
            (purpose, status @ 1..) => return Err(format!("{purpose:?} ended with status {status:#x}").into()),
            (Purpose::Connect, _) if queue == 0 => {
                self.controller = done.result.try_into()?;
                self.next_keep_alive = if self.spec.keep_alive.is_zero() { Time::NEVER } else { machine.env.now };
                self.send(machine, 0, Capsule::get_property(0), Purpose::Capabilities);
            }
            (Purpose::Capabilities, _) => {
                self.entries = MAX_ENTRIES.min(u16::try_from(field(&done.result.to_le_bytes(), 0, 2))? + 1);
                self.send(machine, 0, Capsule::configure(ENABLED), Purpose::Enable);
            }
            (Purpose::Enable, _) if self.subsystem == DISCOVERY_NQN || self.spec.channels == 0 => {
                self.session = Session::Ready
            }
            (Purpose::Enable, _) if self.spec.protocol == Protocol::NvmeRdma => {
                self.send(machine, 0, Capsule::new(0x06, &[(40, 0x01)]).reading(4096), Purpose::Identify);
            }
            (Purpose::Enable, _) => self.ask_for_queues(machine),
            (Purpose::Identify, _) => {
                self.capsule_data_bytes = crate::index(field(&done.data, IOCCSZ, 4)) * 16 - 64;
                self.ask_for_queues(machine);
            }
            (Purpose::QueueCount, _) => {
                self.granted_queues = self.spec.channels.min(crate::index(done.result & 0xffff) + 1)
            }
            (Purpose::Connect, _) if !self.is_connecting() => self.session = Session::Ready,
            (Purpose::Shutdown(looks), _) if looks == SHUTDOWN_LOOKS || done.result & 0x0c == 0x08 => {
                self.hang_up(machine)
            }
            (Purpose::Shutdown(looks), _) => {
                self.send(machine, 0, Capsule::get_property(0x1c), Purpose::Shutdown(looks + 1))
            }
            (Purpose::Abort, _) => self.managed += 1,
            (Purpose::Connect | Purpose::KeepAlive, _) => {}
        }
        Ok(None)
    }

    fn keep_alive(&mut self, machine: &mut Machine) {
        if machine.env.now >= self.next_keep_alive {
            self.next_keep_alive = machine.env.now + self.spec.keep_alive / 2;
            if !self.purposes.values().any(|purpose| matches!(purpose, Purpose::KeepAlive)) {
                self.send(machine, 0, Capsule::new(0x18, &[]), Purpose::KeepAlive);
            }
        }
        if self.next_keep_alive != Time::NEVER {
            machine.env.by(self.next_keep_alive, Event::Host(self.host));
        }
    }

    fn free_queues(&self) -> impl Iterator<Item = usize> + Clone {
        (1..self.queues.len()).filter(|&queue| self.queues[queue].open_commands() + 1 < self.entries.into())
    }
}

impl Initiator for Nvme {
    fn session(&self) -> Session {
        self.session
    }

    fn poll(&mut self, machine: &mut Machine) -> Result<Vec<Answer>> {
        let mut answers = Vec::new();
        for queue in 0..self.queues.len() {
            while self.session != Session::Closed
                && let Some(completion) = self.queues[queue].next_completion(machine)?
            {
                answers.extend(self.completed(machine, queue, completion)?);
            }
        }
        let watched = if self.session == Session::Closing { 1 } else { self.queues.len() };
        let links: Vec<Link> = self.queues[..watched].iter().map(|queue| queue.link(machine)).collect();
        if self.session != Session::Closed && links.contains(&Link::Closed) {
            self.hang_up(machine);
        }
        if self.session != Session::Closed {
            let mut is_opening = links.contains(&Link::Connecting);
            while self.queues.len() <= self.granted_queues && !(is_opening && self.spec.opens_in_turn) {
                let queue = u16::try_from(self.queues.len())?;
                self.queues.push(
                    Wire::connect(machine, self.host, self.from, &self.spec, &self.subsystem, queue, self.entries)
                        .limit_capsule_data(self.capsule_data_bytes),
                );
                is_opening = true;
            }
            while self.connects_sent < self.queues.len() && !is_opening {
                self.connect(machine, self.connects_sent);
                self.connects_sent += 1;
            }
            self.keep_alive(machine);
        }
        Ok(answers)
    }

    fn has_room(&self) -> bool {
        self.free_queues().next().is_some()
    }

    fn submit(&mut self, machine: &mut Machine, Request { number, io, block_size, data }: Request) {
        let (bytes, nsid) = (io.bytes(), (4, self.nsids[&io.lun()].into()));
        let (first, blocks) = (bytes.start / u64::from(block_size), (bytes.end - bytes.start) / u64::from(block_size));
        let capsule = match io {
            Io::Read { len, .. } => Capsule::new(0x02, &[nsid, (40, first), (48, blocks - 1)]).reading(wide(len)),
            Io::Write { fua, .. } => {
                Capsule::new(0x01, &[nsid, (40, first), (48, blocks - 1), (50, u64::from(fua) << 14)]).writing(data)
            }
            Io::Flush { .. } => Capsule::new(0x00, &[nsid]),
            Io::TurnCacheOff { .. } => {
                return self.send(machine, 0, Capsule::new(0x09, &[(40, 0x06)]), Purpose::Io(number));
            }
        };
        let queue = machine.env.random.pick(self.free_queues()).expect("there is room");
        self.send(machine, queue, capsule, Purpose::Io(number));
    }

    fn manage(&mut self, machine: &mut Machine, manage: Manage) {
        if !matches!(manage, Manage::Abort) {
            machine.env.soon(Event::Host(self.host));
            return self.hang_up(machine);
        }
        let queue = 1 + machine.env.random.index(self.granted_queues);
        let id = u64::from(self.queues[queue].last_id()).saturating_sub(machine.env.random.below(RECENT_COMMANDS));
        self.send(machine, 0, Capsule::new(0x08, &[(40, queue as u64), (42, id)]), Purpose::Abort);
    }

    fn managing(&self) -> usize {
        let is_open = |purpose: &&Purpose| matches!(purpose, Purpose::Abort) && self.session != Session::Closed;
        self.purposes.values().filter(is_open).count()
    }

    fn managed(&self) -> usize {
        self.managed
    }

    fn vanish(&mut self, machine: &mut Machine) {
        self.session = Session::Closed;
        self.queues.iter_mut().for_each(|queue| queue.vanish(machine));
    }

    fn log_out(&mut self, machine: &mut Machine) {
        self.session = Session::Closing;
        self.queues[1..].iter_mut().for_each(|queue| queue.hang_up(machine));
        self.send(machine, 0, Capsule::configure(ENABLED | 1 << 14), Purpose::Shutdown(0));
    }

    fn hang_up(&mut self, machine: &mut Machine) {
        self.session = Session::Closed;
        self.queues.iter_mut().rev().for_each(|queue| queue.hang_up(machine));
    }

    fn send_raw(&mut self, machine: &mut Machine, queue: usize, capsule: Capsule) {
        self.send(machine, queue, capsule, Purpose::Raw);
    }

    fn take_raw(&mut self) -> Vec<Completion> {
        std::mem::take(&mut self.raw)
    }
}
