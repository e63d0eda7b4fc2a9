//! The configured listeners, and accepting on those that are TCP's.

use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_rdma::{ListenerSpec, ListenerState};
use tiderace_reactor::Time;
use tiderace_tcp::{Accepted, Network, Stream};

use super::connections::Arrival;
use super::{Control, Platform};
use crate::config::{self, Config};
use crate::data::Link;

/// For each listener in one turn.
const ACCEPT_BUDGET: usize = 32;
/// A listener that cannot accept stays readable, so it rests instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Entry {
    /// An index into the config's ports.
    pub port: usize,
    /// With the port number that was bound.
    pub listener: config::Listener,
    /// An index into the fabric's listeners.
    pub rdma: Option<usize>,
}

pub struct Listeners<N: Network> {
    network: N,
    pub(super) entries: Vec<Entry>,
    /// Each with its index in `entries`.
    sockets: Vec<(usize, N::Listener)>,
    paused_until: Time,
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
    pub fn bind(mut network: N, config: &Config) -> Result<Self, String> {
        let (mut entries, mut sockets) = (Vec::new(), Vec::new());
        for (port, settings) in config.ports.iter().enumerate() {
            for mut listener in settings.listeners.iter().copied() {
                let rdma = listener.scheme.is_rdma().then_some(entries.len() - sockets.len());
                if rdma.is_none() {
                    let bound = network.listen(listener.address, settings.tos);
                    let (socket, address) = bound.map_err(|error| explain(listener, &error, config))?;
                    listener.address = address;
                    sockets.push((entries.len(), socket));
                }
                entries.push(Entry { port, listener, rdma });
            }
        }
        Ok(Self { network, entries, sockets, paused_until: Time::ZERO })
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
    /// Each listener, with its port's index and its state.
    pub fn listeners(&self) -> impl Iterator<Item = (config::Listener, usize, ListenerState)> {
        let state =
            |entry: &Entry| entry.rdma.map_or(ListenerState::Listening, |rdma| self.fabric.listener_state(rdma));
        self.listeners.entries.iter().map(move |entry| (entry.listener, entry.port, state(entry)))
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
        let begin = |control: &Self, id, slot, arrival: &Arrival| {
            Ok(control.begin_iscsi(id, slot, arrival, control.port(arrival).queue_depth))
        };
        match self.place(Arrival { listener, peer, local, rdma: None }, None, begin) {
            Ok((id, placement)) => self.attach(id, Link::Tcp(Stream::new(socket, placement.slot))),
            Err(cause) => self.refused(listener, Some(peer), None, cause),
        }
    }
}
