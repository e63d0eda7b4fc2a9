//! The configured listeners, and accepting on those that are TCP's.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_config::{self as config, Config, Scheme};
use tiderace_rdma::{Fabric, ListenerSpec, ListenerState, Verbs};
use tiderace_reactor::Time;
use tiderace_tcp::{Accepted, ListenOptions, Network, Stream};

use super::connections::Arrival;
use super::strangers::Shortage;
use super::{Control, Platform};
use crate::data::Link;

/// For each listener in one turn.
const ACCEPT_BUDGET: usize = 32;
/// A listener that cannot accept stays readable, so it rests instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A listener as a config asks for it.
#[derive(Clone)]
struct Wanted {
    port: usize,
    port_name: String,
    listener: config::Listener,
    options: ListenOptions,
    only_discovery: bool,
}

/// Keeps its index for as long as a connection refers to it.
pub(super) struct Entry {
    /// An index into the config's ports, while it is open.
    pub port: usize,
    /// With the port number that was bound.
    pub listener: config::Listener,
    /// An index into the fabric's listeners.
    pub rdma: Option<usize>,
    /// It is not in the config, and serves only the NVMe discovery controller.
    pub only_discovery: bool,
    /// `None` once it has been removed.
    wanted: Option<Wanted>,
}

impl Entry {
    pub fn is_open(&self) -> bool {
        self.wanted.is_some()
    }
}

/// A listener of the config that is about to be in force.
struct Staged<N: Network> {
    wanted: Wanted,
    /// The entry that it continues.
    entry: Option<usize>,
    bound: Option<(N::Listener, SocketAddr)>,
}

pub struct Listeners<N: Network> {
    network: N,
    pub(super) entries: Vec<Entry>,
    /// Each with its index in `entries`.
    sockets: Vec<(usize, N::Listener)>,
    staged: Vec<Staged<N>>,
    /// Entries whose sockets were closed to make way for staged ones.
    displaced: Vec<usize>,
    paused_until: Time,
    /// For the log.
    pub warnings: Vec<String>,
}

fn wanted(config: &Config) -> Vec<Wanted> {
    let of_port = |(port, it): (usize, &config::Port)| {
        Vec::from_iter(it.listeners.iter().map(|&listener| {
            let options = ListenOptions { tos: it.tos, silence_limit: config.runtime.silence_limit() };
            Wanted { port, port_name: it.name.to_ascii_lowercase(), listener, options, only_discovery: false }
        }))
    };
    let mut all: Vec<Wanted> = config.ports.iter().enumerate().flat_map(of_port).collect();
    for index in 0..all.len() {
        let Some(discovery_port) = config.ports[all[index].port].discovery_port else { continue };
        let mut discovery = Wanted { only_discovery: true, ..all[index].clone() };
        // One that takes any free port is for a test, and must not take the one that all targets want.
        let has_one = discovery.listener.scheme == Scheme::NvmeTcp && discovery.listener.address.port() != 0;
        discovery.listener.address.set_port(discovery_port);
        if has_one && !all.iter().any(|other| other.listener.overlaps(&discovery.listener)) {
            all.push(discovery);
        }
    }
    all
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
        let (entries, sockets, staged, displaced, warnings) = Default::default();
        let mut all = Self { network, entries, sockets, staged, displaced, paused_until: Time::ZERO, warnings };
        all.stage(config).map(|()| all)
    }

    /// Binds what another config adds. After an error, all is as it was.
    pub(super) fn stage(&mut self, config: &Config) -> Result<(), String> {
        let mut leaving: Vec<usize> = (0..self.entries.len()).filter(|&index| self.entries[index].is_open()).collect();
        let mut staged =
            Vec::from_iter(wanted(config).into_iter().map(|wanted| Staged { wanted, entry: None, bound: None }));
        for any_port in [false, true] {
            for Staged { wanted: new, entry, .. } in staged.iter_mut().filter(|it| it.entry.is_none()) {
                let is_same = |old: &Wanted| {
                    (old.listener, old.only_discovery) == (new.listener, new.only_discovery)
                        && (any_port || old.port_name == new.port_name)
                };
                let found = leaving.iter().position(|&index| self.entries[index].wanted.as_ref().is_some_and(is_same));
                *entry = found.map(|position| leaving.remove(position));
            }
        }
        for mut it in staged {
            let old = it.entry.map(|index| &self.entries[index]);
            let listener = old.map_or(it.wanted.listener, |old| old.listener);
            let stays = old.and_then(|old| old.wanted.as_ref()).is_some_and(|old| old.options == it.wanted.options);
            if !stays && !listener.scheme.is_rdma() {
                let is_in_the_way = |(index, _): &mut (usize, _)| {
                    it.entry == Some(*index)
                        || (leaving.contains(index) && self.entries[*index].listener.overlaps(&listener))
                };
                self.displaced.extend(self.sockets.extract_if(.., is_in_the_way).map(|(index, _)| index));
                match self.network.listen(listener.address, it.wanted.options) {
                    Ok(bound) => it.bound = Some(bound),
                    Err(error) if it.wanted.only_discovery => {
                        self.warnings
                            .push(format!("no discovery at {listener}: {error}; discover at the target's own port"));
                        continue;
                    }
                    Err(error) => {
                        self.abandon();
                        return Err(explain(listener, &error, config));
                    }
                }
            }
            self.staged.push(it);
        }
        Ok(())
    }

    pub(super) fn abandon(&mut self) {
        self.staged.clear();
        for index in std::mem::take(&mut self.displaced) {
            let Entry { listener, wanted: Some(Wanted { options, .. }), .. } = self.entries[index] else { continue };
            match self.network.listen(listener.address, options) {
                Ok((socket, _)) => self.sockets.push((index, socket)),
                Err(error) => {
                    tracing::warn!("cannot listen on {listener} again: {error}; apply the config once more");
                    self.entries[index].wanted = None;
                }
            }
        }
    }

    /// Puts what was staged in force. `in_use` are the entries that connections refer to.
    pub(super) fn commit<V: Verbs>(&mut self, fabric: &mut Fabric<V>, in_use: &BTreeSet<usize>) {
        let kept: BTreeSet<usize> = self.staged.iter().filter_map(|it| it.entry).collect();
        self.displaced.clear();
        self.sockets.retain(|(index, _)| kept.contains(index));
        let mut free = Vec::new();
        for (index, entry) in self.entries.iter_mut().enumerate().filter(|(index, _)| !kept.contains(index)) {
            entry.wanted = None;
            entry.rdma.into_iter().for_each(|rdma| fabric.remove_listener(rdma));
            if !in_use.contains(&index) && entry.rdma.is_none_or(|rdma| fabric.is_listener_free(rdma)) {
                free.push(index);
            }
        }
        for Staged { wanted, entry, bound } in std::mem::take(&mut self.staged) {
            let is_rdma = wanted.listener.scheme.is_rdma();
            let mut listener = entry.map_or(wanted.listener, |index| self.entries[index].listener);
            let reused =
                entry.or_else(|| free.extract_if(.., |index| self.entries[*index].rdma.is_some() == is_rdma).next());
            let next_rdma = || is_rdma.then(|| self.entries.iter().filter(|entry| entry.rdma.is_some()).count());
            let (index, rdma) =
                reused.map_or_else(|| (self.entries.len(), next_rdma()), |index| (index, self.entries[index].rdma));
            if let Some((socket, address)) = bound {
                listener.address = address;
                self.sockets.push((index, socket));
            }
            if let Some(rdma) = rdma {
                fabric.set_listener(rdma, ListenerSpec { address: listener.address, tos: wanted.options.tos });
            }
            let entry = Entry {
                port: wanted.port,
                listener,
                rdma,
                only_discovery: wanted.only_discovery,
                wanted: Some(wanted),
            };
            match reused {
                Some(index) => self.entries[index] = entry,
                None => self.entries.push(entry),
            }
        }
    }

    pub(super) fn open(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.iter().filter(|entry| entry.is_open())
    }

    pub(super) fn of_fabric(&self, rdma: usize) -> usize {
        self.entries.iter().position(|entry| entry.rdma == Some(rdma)).expect("the fabric has only our listeners")
    }

    pub(super) fn descriptors(&self, now: Time) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().filter(move |_| now >= self.paused_until).map(|(_, socket)| N::descriptor(socket))
    }

    pub(super) fn close_sockets(&mut self) {
        self.sockets.clear();
        self.staged.clear();
        self.displaced.clear();
    }
}

impl<P: Platform> Control<P> {
    /// Each listener of the config, with its port's index and its state.
    pub fn listeners(&self) -> impl Iterator<Item = (config::Listener, usize, ListenerState)> {
        self.listeners.open().filter(|entry| !entry.only_discovery).map(|entry| self.describe_listener(entry))
    }

    pub(super) fn describe_listener(&self, entry: &Entry) -> (config::Listener, usize, ListenerState) {
        (
            entry.listener,
            entry.port,
            entry.rdma.map_or(ListenerState::Listening, |rdma| self.fabric.listener_state(rdma)),
        )
    }

    pub(super) fn accept_tcp(&mut self) -> Time {
        let mut served = 0;
        for position in 0..self.listeners.sockets.len() {
            for _ in 0..ACCEPT_BUDGET {
                if self.now >= self.listeners.paused_until
                    && let Some(next_try) = self.wait_for_room()
                {
                    self.listeners.paused_until = next_try;
                }
                if self.now < self.listeners.paused_until {
                    // Or a flood of one listener would take all the room that comes free.
                    self.listeners.sockets.rotate_left(served);
                    return self.listeners.paused_until;
                }
                let (listener, socket) = &self.listeners.sockets[position];
                match (*listener, self.listeners.network.accept(socket)) {
                    (_, Ok(None)) => break,
                    (listener, Ok(Some(accepted))) => {
                        served = position + 1;
                        let user = self.listeners.network.peer_user(socket, &accepted);
                        self.admit_tcp(listener, accepted, user);
                    }
                    (listener, Err(error)) => {
                        // Most likely the descriptors have run out.
                        self.relieve(Shortage::Descriptors, |other| other.arrival.rdma.is_none());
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

    fn admit_tcp(&mut self, listener: usize, Accepted { socket, peer, local }: Accepted, user: Option<u32>) {
        let begin =
            |control: &Self, id, slot, arrival: &Arrival| match control.listeners.entries[listener].listener.scheme {
                Scheme::NvmeTcp => control.begin_nvme_tcp(slot, arrival),
                _ => Ok(control.begin_iscsi(id, slot, arrival, control.port(arrival).queue_depth, None)),
            };
        match self.place(self.arrival(listener, peer, local).with_user(user), None, begin) {
            Ok((id, placement)) => self.attach(id, Link::Tcp(Stream::new(socket, placement.slot))),
            Err(cause) => self.refused(listener, Some(peer), None, cause),
        }
    }
}
