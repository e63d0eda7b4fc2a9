//! A host: keeps a queue of I/O going through one protocol's [`Initiator`], and checks all that it reads.

mod io;
mod iscsi;
mod iser;
mod ledger;
mod tcp;

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};

use tiderace::config::Config;
use tiderace_test_initiator::keys::Keys;

pub use self::io::{Io, Outcome, Workload};
use self::iscsi::Iscsi;
use self::iser::IserMover;
pub(crate) use self::ledger::Ledger;
use self::ledger::{Read, WriteId};
use self::tcp::TcpMover;
use crate::CardSpec;
use crate::machine::Machine;

/// An error says how the target broke the protocol.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Iser,
    IscsiTcp,
}

#[derive(Clone, Debug)]
pub struct HostSpec {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The target's name in the config. `None` is for discovery.
    pub target: Option<String>,
    /// Commands in flight, if the target has room for them.
    pub depth: usize,
    /// Login keys that differ from what Linux offers.
    pub keys: Keys,
}

impl HostSpec {
    /// Goes to port 3260 of the usual card's address.
    pub fn discovery(protocol: Protocol) -> Self {
        let address = (CardSpec::USUAL_ADDRESS, 3260).into();
        Self { protocol, address, target: None, depth: 32, keys: Keys::default() }
    }

    pub fn new(protocol: Protocol, target: &str) -> Self {
        Self { target: Some(target.into()), ..Self::discovery(protocol) }
    }

    pub fn iser(target: &str) -> Self {
        Self::new(Protocol::Iser, target)
    }

    pub fn tcp(target: &str) -> Self {
        Self::new(Protocol::IscsiTcp, target)
    }

    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    pub fn key(mut self, name: &str, value: impl ToString) -> Self {
        self.keys.set(name, value);
        self
    }
}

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
    fn log_out(&mut self, machine: &mut Machine);
    /// Drops the connection without a word.
    fn hang_up(&mut self, machine: &mut Machine);
    /// Each target's name, with its addresses.
    fn discovered(&self) -> Vec<(String, Vec<String>)>;
}

enum Check {
    Read(Read),
    Write(WriteId),
    Nothing,
}

struct Lun {
    volume: usize,
    block_size: u32,
}

pub(crate) struct Host {
    initiator: Box<dyn Initiator>,
    depth: usize,
    luns: BTreeMap<u16, Lun>,
    waiting: VecDeque<Io>,
    in_flight: BTreeMap<usize, (Io, Check)>,
    submitted: usize,
    /// In the order in which they ended.
    pub results: Vec<(Io, Outcome)>,
    /// It logs out once it has nothing left to do.
    pub leaving: bool,
}

impl Host {
    /// Starts to connect. `number` gives the host its name and address.
    pub fn new(machine: &mut Machine, config: &Config, number: usize, spec: &HostSpec) -> Self {
        let named = |name| config.targets.iter().find(|target| target.name == name).expect("the config has the target");
        let target = spec.target.as_deref().map(named);
        let lun = |lun: &tiderace::config::Lun| {
            (lun.number, Lun { volume: lun.volume, block_size: config.volumes[lun.volume].block_size })
        };
        let luns: BTreeMap<_, _> = target.iter().flat_map(|target| &target.luns).map(lun).collect();
        let [high, low] = u16::try_from(number).expect("hosts are few").to_be_bytes();
        let from = (Ipv4Addr::new(198, 18, high, low), 40000).into();
        let (iqn, numbers) = (target.map(|target| target.iqn.as_str()), luns.keys().copied().collect());
        let initiator: Box<dyn Initiator> = match spec.protocol {
            Protocol::Iser => {
                let mover = IserMover::connect(machine, number, from, spec.address, iqn.is_some());
                Box::new(Iscsi::new(mover, number, iqn, numbers, &spec.keys))
            }
            Protocol::IscsiTcp => {
                let mover = TcpMover::connect(machine, number, from, spec.address);
                Box::new(Iscsi::new(mover, number, iqn, numbers, &spec.keys))
            }
        };
        Self {
            initiator,
            depth: spec.depth,
            luns,
            waiting: VecDeque::new(),
            in_flight: BTreeMap::new(),
            submitted: 0,
            results: Vec::new(),
            leaving: false,
        }
    }

    pub fn session(&self) -> Session {
        self.initiator.session()
    }

    pub fn discovered(&self) -> Vec<(String, Vec<String>)> {
        self.initiator.discovered()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
    }

    pub fn queue(&mut self, ios: impl IntoIterator<Item = Io>) {
        self.waiting.extend(ios);
    }

    pub fn hang_up(&mut self, machine: &mut Machine) {
        self.initiator.hang_up(machine);
    }

    /// `ledgers` has one for each of the config's volumes.
    pub fn step(&mut self, machine: &mut Machine, ledgers: &mut [Ledger]) -> Result<()> {
        for Answer { number, outcome, data } in self.initiator.poll(machine)? {
            let (io, check) = self.in_flight.remove(&number).expect("an initiator answers each request once");
            let ledger = &mut ledgers[self.luns[&io.lun()].volume];
            match check {
                Check::Read(read) if outcome == Outcome::Good => {
                    ledger.check(&read, &data).map_err(|wrong| format!("{io:?}: {wrong}"))?;
                }
                Check::Write(id) => ledger.end_write(id, outcome == Outcome::Good),
                Check::Read(_) | Check::Nothing => {}
            }
            self.results.push((io, outcome));
        }
        match self.session() {
            Session::Ready if self.leaving && self.is_idle() => self.initiator.log_out(machine),
            Session::Ready => self.submit(machine, ledgers),
            Session::Closed => {
                let unanswered = std::mem::take(&mut self.in_flight).into_values().map(|(io, _)| io);
                self.results.extend(unanswered.chain(self.waiting.drain(..)).map(|io| (io, Outcome::Lost)));
            }
            Session::Opening | Session::Closing => {}
        }
        Ok(())
    }

    fn submit(&mut self, machine: &mut Machine, ledgers: &mut [Ledger]) {
        while self.in_flight.len() < self.depth
            && self.initiator.has_room()
            && let Some(io) = self.waiting.pop_front()
        {
            let Lun { volume, block_size } = self.luns[&io.lun()];
            let (check, data) = match io {
                Io::Read { .. } => (Check::Read(ledgers[volume].begin_read(io.bytes())), Vec::new()),
                Io::Write { .. } => {
                    let (id, data) = ledgers[volume].begin_write(io.bytes());
                    (Check::Write(id), data)
                }
                Io::Flush { .. } => (Check::Nothing, Vec::new()),
            };
            self.submitted += 1;
            self.in_flight.insert(self.submitted, (io, check));
            self.initiator.submit(machine, Request { number: self.submitted, io, block_size, data });
        }
    }
}
