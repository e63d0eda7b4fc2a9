//! The listeners that a config asks for, and the table of those in force. Connections refer to it by index.

use tiderace_config::{self as config, Config, Scheme};
use tiderace_rdma::{Fabric, ListenerState, Verbs};
use tiderace_tcp::ListenOptions;

/// A listener as a config asks for it.
#[derive(Clone)]
pub struct ListenerSettings {
    /// An index into the config's ports.
    pub port: usize,
    pub port_name: String,
    pub url: config::Listener,
    pub options: ListenOptions,
    /// It is not in the config's `listen`, and serves only the NVMe discovery controller.
    pub only_discovery: bool,
}

impl ListenerSettings {
    pub fn all_of(config: &Config) -> Vec<Self> {
        let mut all = Vec::new();
        for (index, port) in config.ports.iter().enumerate().filter(|&(index, _)| config.is_own_port(index)) {
            let options = ListenOptions { tos: port.tos, silence_limit: config.runtime.silence_limit() };
            for &url in &port.listeners {
                let port_name = port.name.to_ascii_lowercase();
                all.push(Self { port: index, port_name, url, options, only_discovery: false });
            }
        }
        // Where an address has listeners with TLS and without, the hosts of both must be able to discover.
        let with_scheme =
            |scheme| (0..).zip(&all).filter(move |(_, it)| it.url.scheme == scheme).map(|(index, _)| index);
        for index in Vec::<usize>::from_iter(with_scheme(Scheme::NvmeTcp).chain(with_scheme(Scheme::NvmeTls))) {
            let Some(discovery_port) = config.ports[all[index].port].discovery_port else { continue };
            // One that takes any free port is for a test, and must not take the one that all targets want.
            if all[index].url.address.port() == 0 {
                continue;
            }
            let mut discovery = Self { only_discovery: true, ..all[index].clone() };
            discovery.url.address.set_port(discovery_port);
            if !all.iter().any(|other| other.url.overlaps(&discovery.url)) {
                all.push(discovery);
            }
        }
        all
    }
}

/// Keeps its index for as long as a connection refers to it.
pub(super) struct ListenerEntry {
    settings: ListenerSettings,
    /// With the port number that was bound.
    url: config::Listener,
    /// An index into the fabric's listeners.
    rdma: Option<usize>,
    is_open: bool,
}

impl ListenerEntry {
    pub fn new(settings: ListenerSettings, url: config::Listener, rdma: Option<usize>) -> Self {
        Self { settings, url, rdma, is_open: true }
    }

    pub fn settings(&self) -> &ListenerSettings {
        &self.settings
    }

    /// An index into the config's ports, while it is open.
    pub fn port(&self) -> usize {
        self.settings.port
    }

    pub fn only_discovery(&self) -> bool {
        self.settings.only_discovery
    }

    pub fn url(&self) -> config::Listener {
        self.url
    }

    pub fn rdma(&self) -> Option<usize> {
        self.rdma
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn state<V: Verbs>(&self, fabric: &Fabric<V>) -> ListenerState {
        self.rdma.map_or(ListenerState::Listening, |rdma| fabric.listener_state(rdma))
    }
}

#[derive(Default)]
pub(super) struct ListenerTable {
    entries: Vec<ListenerEntry>,
}

impl ListenerTable {
    /// With those that have been removed.
    pub fn all(&self) -> &[ListenerEntry] {
        &self.entries
    }

    pub fn get(&self, index: usize) -> &ListenerEntry {
        &self.entries[index]
    }

    pub fn open(&self) -> impl Iterator<Item = &ListenerEntry> {
        self.entries.iter().filter(|entry| entry.is_open)
    }

    /// The index of the entry for one of the fabric's listeners.
    pub fn index_of_rdma(&self, rdma: usize) -> usize {
        self.entries.iter().position(|entry| entry.rdma == Some(rdma)).expect("the fabric has only our listeners")
    }

    /// Replaces an entry, or adds one at the end.
    pub fn set(&mut self, index: usize, entry: ListenerEntry) {
        match self.entries.get_mut(index) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
    }

    pub fn close(&mut self, index: usize) {
        self.entries[index].is_open = false;
    }
}
