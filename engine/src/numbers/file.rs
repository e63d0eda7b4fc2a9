//! `numbers.json` in the state folder.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tiderace_config::text::{printable, printable_path};

use super::{DiskMap, Entry, History, HostPort};

const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Header {
    version: u64,
}

#[derive(Deserialize, Serialize)]
struct Contents {
    version: u64,
    targets: Vec<StoredTarget>,
    hosts: Vec<StoredHost>,
    maps: Vec<DiskMap>,
}

#[derive(Deserialize, Serialize)]
struct StoredTarget {
    name: String,
    seen: u64,
    disks: DiskMap,
}

#[derive(Deserialize, Serialize)]
struct StoredHost {
    port: HostPort,
    seen: u64,
    /// An index into [`Contents::maps`].
    map: usize,
}

impl History {
    pub fn encode(&self) -> Vec<u8> {
        let mut contents = Contents { version: VERSION, targets: Vec::new(), hosts: Vec::new(), maps: Vec::new() };
        for (name, Entry { disks, seen }) in &self.targets {
            contents.targets.push(StoredTarget { name: name.to_string(), seen: *seen, disks: DiskMap::clone(disks) });
        }
        let mut indices = HashMap::new();
        for (port, Entry { disks, seen }) in &self.hosts {
            let map = *indices.entry(Arc::as_ptr(disks)).or_insert_with(|| {
                contents.maps.push(DiskMap::clone(disks));
                contents.maps.len() - 1
            });
            contents.hosts.push(StoredHost { port: HostPort::clone(port), seen: *seen, map });
        }
        let mut bytes = serde_json::to_vec(&contents).expect("every key is a number, and no field can fail");
        bytes.push(b'\n');
        bytes
    }

    /// An error says what is wrong with the bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let Header { version } = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!("it is in format {version}, which needs a newer tiderace"));
        }
        let contents: Contents = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        let maps = Vec::from_iter(contents.maps.into_iter().map(Arc::new));
        let mut history = Self { shared: maps.iter().cloned().collect(), ..Self::default() };
        for StoredTarget { name, seen, disks } in contents.targets {
            history.targets.insert(name.into(), Entry { disks: disks.into(), seen });
        }
        for StoredHost { port, seen, map } in contents.hosts {
            let disks = maps.get(map).ok_or("a host has a map that is not there")?.clone();
            history.hosts.insert(port.into(), Entry { disks, seen });
        }
        let entries = history.targets.values().chain(history.hosts.values());
        history.clock = entries.map(|entry| entry.seen).max().unwrap_or(0);
        if history.clock > u64::MAX / 2 {
            return Err("a counter is out of range".into());
        }
        Ok(history)
    }
}

/// Use it only while the state folder is locked. Each error is one line, with the cause and the fix.
pub struct HistoryFile(PathBuf);

impl HistoryFile {
    pub fn new(state_dir: &Path) -> std::io::Result<Self> {
        std::path::absolute(state_dir.join("numbers.json")).map(Self)
    }

    pub fn load(&self) -> Result<History, String> {
        let history = match std::fs::read(&self.0) {
            Ok(bytes) => History::decode(&bytes),
            Err(error) if error.kind() == ErrorKind::NotFound && !self.0.is_symlink() => Ok(History::default()),
            Err(error) => Err(error.to_string()),
        };
        history.map_err(|cause| {
            format!(
                "cannot read {} ({}); restore it, or remove it once every host has dropped the devices of disks that \
                 are gone",
                printable_path(&self.0),
                printable(&cause)
            )
        })
    }

    pub fn save(&self, history: &History) -> Result<(), String> {
        tiderace_config::files::replace(&self.0, &history.encode()).map_err(|error| {
            let fix = tiderace_config::files::limit_to_raise(&error).unwrap_or("check its permissions and free space");
            format!("cannot write {}: {error}; {fix}", printable_path(&self.0))
        })
    }
}
