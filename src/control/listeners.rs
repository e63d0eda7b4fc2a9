//! The configured listeners, and accepting on those that are TCP's.

use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_rdma::{ListenerSpec, ListenerState};
use tiderace_reactor::Time;
use tiderace_tcp::{Accepted, ListenOptions, Network, Stream};

use super::connections::Arrival;
use super::{Control, Platform};
use crate::config::{self, Config, Scheme};
use crate::data::Link;

/// For each listener in one turn.
const ACCEPT_BUDGET: usize = 32;
/// A listener that cannot accept stays readable, so it rests instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const DISCOVERY_PORT: u16 = 8009;

pub(super) struct Entry {
    /// An index into the config's ports.
    pub port: usize,
    /// With the port number that was bound.
    pub listener: config::Listener,
    /// An index into the fabric's listeners.
    pub rdma: Option<usize>,
    /// It is not in the config, and serves only the NVMe discovery controller.
    pub only_discovery: bool,
}

pub struct Listeners<N: Network> {
    network: N,
    pub(super) entries: Vec<Entry>,
    /// Each with its index in `entries`.
    sockets: Vec<(usize, N::Listener)>,
    paused_until: Time,
    /// For the log.
    pub warnings: Vec<String>,
}

fn explain(listener: config::Listener, error: &std::io::Error, config: &Config) -> String {
    let setting = if config.from_flags { "--listen" } else { "`listen`" };
    let why = match error.kind() {
        ErrorKind::AddrInUse => {
            format!("the port is in use; stop what listens there, or choose another with {setting}")
        }
        ErrorKind::AddrNotAvailable => {
            format!("this machine has no such address; give {setting} one from `ip address`")
        }
        ErrorKind::PermissionDenied => format!("ports below 1024 need root; choose a higher one with {setting}"),
        _ => format!("{error}; check {setting}"),
    };
    format!("cannot listen on {listener}: {why}")
}

impl<N: Network> Listeners<N> {
    /// Binds the TCP listeners. Nothing is accepted until the control core runs.
    pub fn bind(network: N, config: &Config) -> Result<Self, String> {
        let mut all =
            Self { network, entries: Vec::new(), sockets: Vec::new(), paused_until: Time::ZERO, warnings: Vec::new() };
        let configured =
            || (0..).zip(&config.ports).flat_map(|(port, it)| it.listeners.iter().map(move |&it| (port, it)));
        for (port, listener) in configured() {
            all.add(port, listener, false, config).map_err(|error| explain(listener, &error, config))?;
        }
        // One that takes any free port is for a test, and must not take the one that all targets want.
        for (port, mut listener) in
            configured().filter(|(_, it)| it.scheme == Scheme::NvmeTcp && it.address.port() != 0)
        {
            listener.address.set_port(DISCOVERY_PORT);
            if !all.entries.iter().any(|entry| entry.listener.overlaps(&listener))
                && let Err(error) = all.add(port, listener, true, config)
            {
                all.warnings.push(format!("no discovery at {listener}: {error}; discover at the target's own port"));
            }
        }
        Ok(all)
    }

    fn add(
        &mut self,
        port: usize,
        mut listener: config::Listener,
        only_discovery: bool,
        config: &Config,
    ) -> std::io::Result<()> {
        let rdma = listener.scheme.is_rdma().then_some(self.entries.len() - self.sockets.len());
        if rdma.is_none() {
            let silence_limit = listener.scheme.is_nvme().then(|| config.runtime.silence_limit());
            let (socket, address) =
                self.network.listen(listener.address, ListenOptions { tos: config.ports[port].tos, silence_limit })?;
            listener.address = address;
            self.sockets.push((self.entries.len(), socket));
        }
        self.entries.push(Entry { port, listener, rdma, only_discovery });
        Ok(())
    }

    pub(super) fn rdma_specs(&self, config: &Config) -> Vec<ListenerSpec> {
        let spec = |entry: &Entry| ListenerSpec { address: entry.listener.address, tos: config.ports[entry.port].tos };
        self.entries.iter().filter(|entry| entry.rdma.is_some()).map(spec).collect()
    }

    pub(super) fn of_fabric(&self, rdma: usize) -> usize {
        self.entries.iter().position(|entry| entry.rdma == Some(rdma)).expect("the fabric has only our listeners")
    }

    pub(super) fn descriptors(&self, now: Time) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().filter(move |_| now >= self.paused_until).map(|(_, socket)| N::descriptor(socket))
    }

    pub(super) fn close_sockets(&mut self) {
        self.sockets.clear();
    }
}

impl<P: Platform> Control<P> {
    /// Each listener of the config, with its port's index and its state.
    pub fn listeners(&self) -> impl Iterator<Item = (config::Listener, usize, ListenerState)> {
        self.listeners.entries.iter().filter(|entry| !entry.only_discovery).map(|entry| self.describe_listener(entry))
    }

    pub(super) fn describe_listener(&self, entry: &Entry) -> (config::Listener, usize, ListenerState) {
        (
            entry.listener,
            entry.port,
            entry.rdma.map_or(ListenerState::Listening, |rdma| self.fabric.listener_state(rdma)),
        )
    }

    pub(super) fn accept_tcp(&mut self) -> Time {
        for position in 0..self.listeners.sockets.len() {
            for _ in 0..ACCEPT_BUDGET {
                if self.now < self.listeners.paused_until {
                    return self.listeners.paused_until;
                }
                let (listener, socket) = &self.listeners.sockets[position];
                match (*listener, self.listeners.network.accept(socket)) {
                    (_, Ok(None)) => break,
                    (listener, Ok(Some(accepted))) => self.admit_tcp(listener, accepted),
                    (listener, Err(error)) => {
                        self.listeners.paused_until = self.now + ACCEPT_PAUSE;
                        let listener = self.listeners.entries[listener].listener;
                        let line =
                            format!("cannot accept on {listener}: {error}; check the limit on open files (ulimit -n)");
                        self.journal.record("accept_failed", true, line, self.now);
                    }
                }
            }
        }
        if self.now < self.listeners.paused_until { self.listeners.paused_until } else { Time::NEVER }
    }

    fn admit_tcp(&mut self, listener: usize, Accepted { socket, peer, local }: Accepted) {
        let begin =
            |control: &Self, id, slot, arrival: &Arrival| match control.listeners.entries[listener].listener.scheme {
                Scheme::NvmeTcp => control.begin_nvme_tcp(slot, arrival),
                _ => Ok(control.begin_iscsi(id, slot, arrival, control.port(arrival).queue_depth, None)),
            };
        match self.place(Arrival { listener, peer, local, rdma: None }, None, begin) {
            Ok((id, placement)) => self.attach(id, Link::Tcp(Stream::new(socket, placement.slot))),
            Err(cause) => self.refused(listener, Some(peer), None, cause),
        }
    }
}
