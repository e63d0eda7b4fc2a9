//! A host: keeps a queue of I/O going through one protocol's [`Initiator`], and checks all that it reads.

mod io;
mod iscsi;
mod iser;
mod ledger;
mod management;
mod nvme;
mod nvme_wire;
mod recovery;
mod scsi;
mod spec;
mod srp;
mod tcp;
mod tls;

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;

use tiderace_config::{Config, Target};
use tiderace_reactor::Time;

pub use self::io::{Io, Outcome, Workload};
use self::iscsi::Iscsi;
use self::iser::IserMover;
pub(crate) use self::ledger::Ledger;
use self::ledger::{Flush, Read, WriteId};
use self::nvme::Nvme;
pub use self::nvme_wire::{Capsule, Completion, field};
pub use self::recovery::Recovery;
use self::scsi::Scan;
pub use self::spec::{Garble, HostSpec, Protocol, listeners};
use self::srp::Srp;
use self::tcp::TcpMover;
pub use self::tls::TLS_KEY;
use crate::Manage;
use crate::machine::Machine;

/// Task management requests in flight. Over iSER each takes one of the few receives outside the window.
const MAX_MANAGING: usize = 4;
/// Not a word of any write, so that a gap in the placed data shows.
const UNWRITTEN: u8 = 0xee;

/// An error says how the target broke the protocol.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Session {
    Opening,
    Ready,
    Closing,
    Closed,
}

/// An I/O with all that a protocol needs to send it.
struct Request {
    /// Comes back in the [`Answer`].
    number: usize,
    io: Io,
    block_size: u32,
    data: Vec<u8>,
}

struct Answer {
    number: usize,
    outcome: Outcome,
    data: Vec<u8>,
}

/// One connection's protocol, as a state machine that never waits.
trait Initiator {
    fn session(&self) -> Session;
    /// Takes all that has arrived, and sends what that calls for.
    fn poll(&mut self, machine: &mut Machine) -> Result<Vec<Answer>>;
    fn has_room(&self) -> bool;
    fn submit(&mut self, machine: &mut Machine, request: Request);
    fn manage(&mut self, machine: &mut Machine, manage: Manage);
    /// Task management requests that are unanswered.
    fn managing(&self) -> usize;
    /// And those that are answered.
    fn managed(&self) -> usize;
    /// Leaves the connection open, and never looks at it again.
    fn vanish(&mut self, machine: &mut Machine);
    fn log_out(&mut self, machine: &mut Machine);
    /// Drops the connection without a word.
    fn hang_up(&mut self, machine: &mut Machine);
    /// Each target's name, with its addresses.
    fn discovered(&self) -> Vec<(String, Vec<String>)> {
        Vec::new()
    }
    /// Sends an NVMe command whose data nobody checks.
    fn send_raw(&mut self, _: &mut Machine, _queue: usize, _: Capsule) {
        panic!("the host does not speak NVMe")
    }
    /// Their completions, and that of a Connect that was refused.
    fn take_raw(&mut self) -> Vec<Completion> {
        Vec::new()
    }
}

enum Check {
    Read(Read),
    Write(WriteId),
    Flush(Flush),
    Nothing,
}

/// What the host believes, from when it was made. It never looks again.
struct Lun {
    /// The number of the disk's ledger.
    disk: usize,
    /// The config has since taken the disk from this number, so a failure is final.
    is_gone: bool,
    /// It did so before the host's first login had ended. The host may have seen either disk, and so uses neither.
    is_unseen: bool,
    nsid: u32,
    block_size: u32,
}

pub(crate) struct Host {
    number: usize,
    spec: HostSpec,
    target: Option<Target>,
    initiator: Box<dyn Initiator>,
    /// The end of this connection has been dealt with.
    disconnected: bool,
    has_logged_in: bool,
    pub reconnects: usize,
    /// It sends and dials nothing before this.
    resume_at: Time,
    received_at: Time,
    /// With their disks. They may land until the next login has ended.
    lost_writes: Vec<(usize, WriteId)>,
    pub errands: VecDeque<Manage>,
    luns: BTreeMap<u16, Lun>,
    waiting: VecDeque<Io>,
    in_flight: BTreeMap<usize, (Io, Check)>,
    submitted: usize,
    /// In the order in which they ended.
    pub results: Vec<(Io, Outcome)>,
    /// It logs out once it has nothing left to do.
    pub leaving: bool,
}

/// `number` gives the host its name and address.
fn dial(
    machine: &mut Machine,
    number: usize,
    spec: &HostSpec,
    target: Option<&Target>,
    luns: &BTreeMap<u16, Lun>,
) -> Box<dyn Initiator> {
    let [high, low] = u16::try_from(number).expect("hosts are few").to_be_bytes();
    let (from, scan) = ((Ipv4Addr::new(198, 18, high, low), 40000).into(), Scan(luns.keys().copied().collect()));
    let iqn = target.map(|target| target.iqn.as_str());
    match spec.protocol {
        Protocol::Iser => {
            let mover = IserMover::connect(machine, number, from, spec, iqn.is_some());
            Box::new(Iscsi::new(mover, number, iqn, scan, spec))
        }
        Protocol::IscsiTcp => {
            let mover = TcpMover::connect(machine, number, from, spec.to());
            Box::new(Iscsi::new(mover, number, iqn, scan, spec))
        }
        Protocol::NvmeRdma | Protocol::NvmeTcp | Protocol::NvmeTls => {
            Box::new(Nvme::new(machine, number, from, target.map(|target| target.nqn.as_str()), luns, spec))
        }
        Protocol::Srp => {
            let id = target.expect("SRP has no discovery").srp_id.0;
            Box::new(Srp::new(machine, number, from, id, scan, spec))
        }
    }
}

impl Host {
    /// Starts to connect. `disks` has the ledger's number for each of the config's volumes.
    pub fn new(machine: &mut Machine, config: &Config, disks: &[usize], number: usize, spec: &HostSpec) -> Self {
        let named = |name| config.targets.iter().find(|target| target.name == name).expect("the config has the target");
        let target = spec.target.as_deref().map(named);
        let lun = |lun: &tiderace_config::Lun| {
            let block_size = config.volumes[lun.volume].block_size;
            (lun.number, Lun { disk: disks[lun.volume], is_gone: false, is_unseen: false, nsid: lun.nsid, block_size })
        };
        let mut luns: BTreeMap<_, _> = target.iter().flat_map(|target| &target.luns).map(lun).collect();
        luns.retain(|&number, _| spec.only_lun.is_none_or(|only| only == number));
        let initiator = dial(machine, number, spec, target, &luns);
        Self {
            number,
            spec: spec.clone(),
            target: target.cloned(),
            initiator,
            disconnected: false,
            has_logged_in: false,
            reconnects: 0,
            resume_at: Time::ZERO,
            received_at: machine.env.now,
            lost_writes: Vec::new(),
            errands: VecDeque::new(),
            luns,
            waiting: VecDeque::new(),
            in_flight: BTreeMap::new(),
            submitted: 0,
            results: Vec::new(),
            leaving: false,
        }
    }

    /// Notes which of its LUNs a new config takes away.
    pub fn config_changed(&mut self, config: &Config, disks: &[usize]) {
        let target = config.targets.iter().find(|target| Some(&target.name) == self.spec.target.as_ref());
        for (&number, known) in &mut self.luns {
            let mut luns = target.iter().flat_map(|target| &target.luns);
            known.is_gone |=
                !luns.any(|lun| (lun.number, lun.nsid, disks[lun.volume]) == (number, known.nsid, known.disk));
            known.is_unseen |= known.is_gone && !self.has_logged_in;
        }
    }

    pub fn session(&self) -> Session {
        self.initiator.session()
    }

    pub fn discovered(&self) -> Vec<(String, Vec<String>)> {
        self.initiator.discovered()
    }

    pub fn send_raw(&mut self, machine: &mut Machine, queue: usize, capsule: Capsule) {
        self.initiator.send_raw(machine, queue, capsule);
    }

    pub fn take_raw(&mut self) -> Vec<Completion> {
        self.initiator.take_raw()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty()
            && self.in_flight.is_empty()
            && self.errands.is_empty()
            && self.initiator.managing() == 0
    }

    pub fn managed(&self) -> usize {
        self.initiator.managed()
    }

    pub fn queue(&mut self, ios: impl IntoIterator<Item = Io>) {
        self.waiting.extend(ios);
    }

    pub fn hang_up(&mut self, machine: &mut Machine) {
        self.initiator.hang_up(machine);
    }

    /// `ledgers` has one for each disk that the run has had.
    pub fn step(&mut self, machine: &mut Machine, ledgers: &mut [Ledger]) -> Result<()> {
        let now = machine.env.now;
        if self.spec.dawdles {
            machine.env.hold(crate::env::Event::Host(self.number), recovery::PAUSE);
        }
        if self.session() == Session::Ready
            && self.in_flight.is_empty()
            && self.initiator.managing() == 0
            && self.initiator.has_room()
        {
            self.received_at = now;
        }
        for Answer { number, outcome, data } in self.initiator.poll(machine)? {
            self.received_at = now;
            let (io, check) = self.in_flight.remove(&number).expect("an initiator answers each request once");
            let ledger = &mut ledgers[self.luns[&io.lun()].disk];
            match check {
                Check::Read(read) if outcome == Outcome::Good => {
                    ledger.check(&read, &data).map_err(|wrong| format!("{io:?}: {wrong}"))?;
                }
                Check::Write(id) => {
                    ledger.end_write(id, outcome == Outcome::Good);
                    if matches!((io, outcome), (Io::Write { fua: true, .. }, Outcome::Good)) {
                        ledger.secure(id);
                    }
                }
                Check::Flush(flush) if outcome == Outcome::Good => ledger.end_flush(flush),
                Check::Read(_) | Check::Flush(_) | Check::Nothing => {}
            }
            if outcome != Outcome::Good && self.luns[&io.lun()].is_gone {
                machine.env.note("command for a LUN that is gone");
                self.results.push((io, Outcome::Gone));
            } else if self.spec.recovery.is_some() && outcome != Outcome::Good && !matches!(io, Io::Flush { .. }) {
                // Not a flush, as those fail for good once one has.
                self.waiting.push_back(io);
                self.resume_at = now + recovery::PAUSE;
            } else {
                self.results.push((io, outcome));
            }
        }
        match self.session() {
            Session::Ready if self.leaving && self.is_idle() => self.initiator.log_out(machine),
            Session::Ready => self.submit(machine, ledgers),
            Session::Closed => {
                self.connection_ended(machine);
                if self.spec.recovery.is_none() {
                    self.results.extend(self.waiting.drain(..).map(|io| (io, Outcome::Lost)));
                }
            }
            Session::Opening | Session::Closing => {}
        }
        self.recover(machine);
        Ok(())
    }

    fn submit(&mut self, machine: &mut Machine, ledgers: &mut [Ledger]) {
        self.has_logged_in = true;
        if self.spec.protocol.replaces_sessions() {
            self.lost_writes.drain(..).for_each(|(disk, id)| ledgers[disk].end_write(id, false));
        }
        while self.session() == Session::Ready
            && self.initiator.managing() < MAX_MANAGING
            && let Some(manage) = self.errands.pop_front()
        {
            self.initiator.manage(machine, manage);
        }
        while self.session() == Session::Ready
            && machine.env.now >= self.resume_at
            && self.in_flight.len() < self.spec.depth
            && self.initiator.has_room()
            && let Some(io) = self.waiting.pop_front()
        {
            let Lun { disk, block_size, is_unseen, .. } = self.luns[&io.lun()];
            if is_unseen {
                self.results.push((io, Outcome::Gone));
                continue;
            }
            let (check, data) = match io {
                Io::Read { .. } => (Check::Read(ledgers[disk].begin_read(io.bytes())), Vec::new()),
                Io::Write { .. } => {
                    let (id, data) = ledgers[disk].begin_write(io.bytes());
                    (Check::Write(id), data)
                }
                Io::Flush { .. } => (Check::Flush(ledgers[disk].begin_flush()), Vec::new()),
                Io::TurnCacheOff { .. } => (Check::Nothing, Vec::new()),
            };
            self.submitted += 1;
            self.in_flight.insert(self.submitted, (io, check));
            self.initiator.submit(machine, Request { number: self.submitted, io, block_size, data });
        }
    }
}
