//! Binds the listeners of a config, and accepts on those that are TCP's.
//!
//! A change has two steps. `stage` does all that can fail, and `commit` or `abandon` follows.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use tiderace_config::{self as config, Config};
use tiderace_rdma::{Fabric, ListenerSpec, Verbs};
use tiderace_reactor::Time;
use tiderace_tcp::{Accepted, Network};

use super::listener_table::{ListenerEntry, ListenerSettings, ListenerTable};

/// For each listener in one turn.
const ACCEPT_BUDGET: usize = 32;
/// A listener that cannot accept stays readable, so it rests instead of spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A listener of the config that is about to be in force.
struct Staged<N: Network> {
    settings: ListenerSettings,
    /// The entry that it continues.
    entry: Option<usize>,
    bound: Option<(N::Listener, SocketAddr)>,
}

/// How far one turn has got in accepting from all listeners.
#[derive(Default)]
pub(super) struct AcceptPass {
    position: usize,
    /// From the socket at that position.
    accepted: usize,
    /// The position after the last socket that had a connection.
    served: usize,
}

pub(super) enum Incoming {
    Connection {
        listener: usize,
        accepted: Accepted,
        /// Who owns the peer's socket, if that is on this machine.
        user: Option<u32>,
    },
    /// Most likely the descriptors have run out.
    Error { listener: usize, error: io::Error },
}

pub struct Listeners<N: Network> {
    network: N,
    /// Each with its index in the table.
    sockets: Vec<(usize, N::Listener)>,
    staged: Vec<Staged<N>>,
    /// Entries whose sockets were closed to make way for staged ones.
    displaced: Vec<usize>,
    paused_until: Time,
    /// For the log.
    pub warnings: Vec<String>,
}

fn explain(url: config::Listener, error: &io::Error, config: &Config) -> String {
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
    format!("cannot listen on {url}: {why}")
}

/// Pairs a config's listeners with the entries that they continue. Also gives the open entries that are left over.
fn pair_with_entries<N: Network>(config: &Config, table: &ListenerTable) -> (Vec<Staged<N>>, Vec<usize>) {
    let mut leaving: Vec<usize> = (0..table.all().len()).filter(|&index| table.get(index).is_open()).collect();
    let unpaired = |settings| Staged { settings, entry: None, bound: None };
    let mut staged: Vec<Staged<N>> = ListenerSettings::all_of(config).into_iter().map(unpaired).collect();
    for may_change_port in [false, true] {
        for Staged { settings: new, entry, .. } in staged.iter_mut().filter(|staged| staged.entry.is_none()) {
            let is_same = |old: &ListenerSettings| {
                old.url == new.url
                    && old.only_discovery == new.only_discovery
                    && (may_change_port || old.port_name == new.port_name)
            };
            if let Some(position) = leaving.iter().position(|&index| is_same(table.get(index).settings())) {
                *entry = Some(leaving.remove(position));
            }
        }
    }
    (staged, leaving)
}

impl<N: Network> Listeners<N> {
    /// Binds the TCP listeners. Nothing is accepted until the control core runs.
    pub fn bind(network: N, config: &Config) -> Result<Self, String> {
        Self::inherit(network, config, |_| None)
    }

    /// The same, where `inherited` may have a listener's socket and its address from another process.
    pub fn inherit(
        network: N,
        config: &Config,
        inherited: impl FnMut(&ListenerSettings) -> Option<(N::Listener, SocketAddr)>,
    ) -> Result<Self, String> {
        let mut listeners = Self {
            network,
            sockets: Vec::new(),
            staged: Vec::new(),
            displaced: Vec::new(),
            paused_until: Time::ZERO,
            warnings: Vec::new(),
        };
        listeners.stage_with(config, &mut ListenerTable::default(), inherited)?;
        Ok(listeners)
    }

    pub(super) fn network(&mut self) -> &mut N {
        &mut self.network
    }

    pub(super) fn max_connections(&self) -> Option<usize> {
        self.network.max_connections()
    }

    /// Binds what another config adds. After an error, all is as it was.
    pub(super) fn stage(&mut self, config: &Config, table: &mut ListenerTable) -> Result<(), String> {
        self.stage_with(config, table, |_| None)
    }

    fn stage_with(
        &mut self,
        config: &Config,
        table: &mut ListenerTable,
        mut inherited: impl FnMut(&ListenerSettings) -> Option<(N::Listener, SocketAddr)>,
    ) -> Result<(), String> {
        let (all, leaving) = pair_with_entries(config, table);
        for mut staged in all {
            let old = staged.entry.map(|index| table.get(index));
            let url = old.map_or(staged.settings.url, ListenerEntry::url);
            let keeps_socket = old.is_some_and(|old| old.settings().options == staged.settings.options);
            if keeps_socket || url.scheme.is_rdma() {
                self.staged.push(staged);
                continue;
            }
            let is_in_the_way = |index: usize| {
                staged.entry == Some(index) || (leaving.contains(&index) && table.get(index).url().overlaps(&url))
            };
            for (index, _socket) in self.sockets.extract_if(.., |(index, _)| is_in_the_way(*index)) {
                self.displaced.push(index);
            }
            match inherited(&staged.settings)
                .map_or_else(|| self.network.listen(url.address, staged.settings.options), Ok)
            {
                Ok(bound) => {
                    staged.bound = Some(bound);
                    self.staged.push(staged);
                }
                Err(error) if staged.settings.only_discovery => {
                    self.warnings.push(format!("no discovery at {url}: {error}; discover at the target's own port"));
                }
                Err(error) => {
                    self.abandon(table);
                    return Err(explain(url, &error, config));
                }
            }
        }
        Ok(())
    }

    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub(super) fn abandon(&mut self, table: &mut ListenerTable) {
        self.staged.clear();
        for index in self.displaced.drain(..) {
            let entry = table.get(index);
            match self.network.listen(entry.url().address, entry.settings().options) {
                Ok((socket, _)) => self.sockets.push((index, socket)),
                Err(error) => {
                    tracing::warn!("cannot listen on {} again: {error}; apply the config once more", entry.url());
                    table.close(index);
                }
            }
        }
    }

    /// Puts what was staged in force. `in_use` are the entries that connections refer to.
    pub(super) fn commit<V: Verbs>(
        &mut self,
        table: &mut ListenerTable,
        fabric: &mut Fabric<V>,
        in_use: &BTreeSet<usize>,
    ) {
        let kept: BTreeSet<usize> = self.staged.iter().filter_map(|staged| staged.entry).collect();
        self.displaced.clear();
        self.sockets.retain(|(index, _)| kept.contains(index));
        let mut free = Vec::new();
        for index in (0..table.all().len()).filter(|index| !kept.contains(index)) {
            table.close(index);
            let rdma = table.get(index).rdma();
            if let Some(rdma) = rdma {
                fabric.remove_listener(rdma);
            }
            if !in_use.contains(&index) && rdma.is_none_or(|rdma| fabric.is_listener_free(rdma)) {
                free.push(index);
            }
        }
        for Staged { settings, entry, bound } in self.staged.drain(..) {
            let mut url = entry.map_or(settings.url, |index| table.get(index).url());
            let is_rdma = url.scheme.is_rdma();
            let reused = entry.or_else(|| {
                let position = free.iter().position(|&index| table.get(index).rdma().is_some() == is_rdma)?;
                Some(free.remove(position))
            });
            let index = reused.unwrap_or(table.all().len());
            let rdma = match reused {
                Some(index) => table.get(index).rdma(),
                None if is_rdma => Some(table.all().iter().filter_map(ListenerEntry::rdma).count()),
                None => None,
            };
            if let Some((socket, address)) = bound {
                url.address = address;
                self.sockets.push((index, socket));
            }
            if let Some(rdma) = rdma {
                fabric.set_listener(rdma, ListenerSpec { address: url.address, tos: settings.options.tos });
            }
            table.set(index, ListenerEntry::new(settings, url, rdma));
        }
    }

    /// The next connection of this turn. After an error, all listeners pause.
    pub(super) fn accept(&mut self, pass: &mut AcceptPass, now: Time) -> Option<Incoming> {
        if now < self.paused_until {
            // Or a flood of one listener would take all the room that comes free.
            self.sockets.rotate_left(pass.served);
            return None;
        }
        while let Some(&(listener, ref socket)) = self.sockets.get(pass.position) {
            let outcome = if pass.accepted < ACCEPT_BUDGET { self.network.accept(socket) } else { Ok(None) };
            match outcome {
                Ok(Some(accepted)) => {
                    pass.accepted += 1;
                    pass.served = pass.position + 1;
                    let user = self.network.peer_user(socket, &accepted);
                    return Some(Incoming::Connection { listener, accepted, user });
                }
                Ok(None) => {
                    pass.position += 1;
                    pass.accepted = 0;
                }
                Err(error) => {
                    self.paused_until = now + ACCEPT_PAUSE;
                    return Some(Incoming::Error { listener, error });
                }
            }
        }
        None
    }

    /// Leaves new connections in the kernel's backlog.
    pub(super) fn pause(&mut self, until: Time) {
        self.paused_until = until;
    }

    /// When the pause ends, if there is one.
    pub(super) fn paused_until(&self, now: Time) -> Option<Time> {
        (now < self.paused_until).then_some(self.paused_until)
    }

    pub(super) fn descriptors(&self, now: Time) -> impl Iterator<Item = RawFd> {
        let accepting = self.sockets.iter().filter(move |_| now >= self.paused_until);
        accepting.map(|(_, socket)| N::descriptor(socket)).chain(self.network.watch_descriptor())
    }

    /// Each with its index in the table.
    pub(super) fn sockets(&self) -> impl Iterator<Item = (usize, &N::Listener)> {
        self.sockets.iter().map(|(index, socket)| (*index, socket))
    }

    pub(super) fn close_sockets(&mut self) {
        self.sockets.clear();
        self.staged.clear();
        self.displaced.clear();
    }
}
