//! Pools, snapshots, clones and moves, on real file systems.

mod api;
mod crashes;
mod diffs;
mod flushes;
mod guide;
mod hangs;
mod moves;
mod old_configs;
mod safety;
mod snapshots;
mod space;
mod standby;
mod upgrades;

use std::path::Path;

use serde_json::Value;
use tiderace_test_initiator::{Login, Session};

use crate::released_names::call;
use crate::support::{ANY_PORT, FileSystem, HOST, Home, Server, TARGET, eventually};

/// The least that XFS takes.
const FILE_SYSTEM_BYTES: u64 = 300 << 20;
const EXISTS: i64 = -32005;
const NOT_FOUND: i64 = -32006;
const IN_USE: i64 = -32007;
const NO_SPACE: i64 = -32008;

/// The pools `fast` and `big`, and the volumes `a` and `b` in the first, as LUNs 0 and 1.
fn config(size: &str) -> String {
    format!(
        r#"listen = "{ANY_PORT}"
runtime = {{ peer_timeout = "60s", metrics = "127.0.0.1:0" }}

[pools.fast]
dir = "fast"

[pools.big]
dir = "big"

[volumes.a]
pool = "fast"
size = "{size}"

[volumes.b]
pool = "fast"
size = "{size}"

[targets.disk0]
luns = {{ 0 = "a", 1 = "b" }}
allow = ["any"]
"#
    )
}

/// A folder whose pools are each a file system of the given kind, or with `""` a plain folder.
struct Machine {
    file_systems: Vec<FileSystem>,
    home: Home,
}

impl Machine {
    fn new(fast: &str, big: &str) -> Self {
        let home = Home::new();
        let mut file_systems = Vec::new();
        for (name, kind) in [("fast", fast), ("big", big)] {
            if kind.is_empty() {
                home.make_folder(name);
            } else {
                file_systems.push(FileSystem::mount(&home, name, kind, FILE_SYSTEM_BYTES));
            }
        }
        Self { file_systems, home }
    }

    fn plain() -> Self {
        Self::new("", "")
    }

    /// With two data cores.
    fn serve(&self, config: &str) -> Server {
        self.home.write("tiderace.toml", config);
        self.serve_again()
    }

    fn serve_again(&self) -> Server {
        Server::spawn_on_cores(&self.home, self.home.serve(&["--config", "tiderace.toml"]), 2)
    }

    /// Once its drafts are gone.
    fn folders_in(&self, pool: &str) -> Vec<String> {
        let pool = self.home.path(pool);
        eventually("the drafts to be deleted", || names_in(&pool.join(".drafts")).is_empty().then_some(()));
        let mut names = names_in(&pool);
        names.retain(|name| ![".drafts", "pool.json", "lost+found"].contains(&name.as_str()));
        names
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// A host that has never been attached, and so is held off no LUN.
pub fn new_host(server: &Server) -> Session {
    static NUMBER: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let number = NUMBER.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    let mut host = server.attach_with(&Login::normal(&format!("{HOST}-{number}"), TARGET));
    for lun in crate::support::Disk::luns(&mut host) {
        host.clear_attention(lun).unwrap();
    }
    host
}

#[track_caller]
pub fn named(list: &Value, name: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {list}"))
        .clone()
}

#[track_caller]
pub fn volume(server: &Server, name: &str) -> Value {
    named(&call(server, "volume.list", &Value::Null)["result"], name)
}

pub fn start_job(server: &Server, words: &str) -> String {
    server.ask(&format!("{words} --no-wait")).success().trim().to_owned()
}

pub fn await_state(server: &Server, name: &str, state: &str) -> Value {
    eventually(&format!("volume {name} to be {state}"), || Some(volume(server, name)).filter(|it| it["state"] == state))
}

pub fn await_event(server: &Server, kind: &str) -> String {
    let find =
        || Some(server.list("events").into_iter().rev().find(|it| it["kind"] == kind)?["text"].as_str()?.to_owned());
    eventually(kind, find)
}

#[track_caller]
fn error_code(server: &Server, method: &str, params: Value) -> i64 {
    let response = call(server, method, &params);
    response["error"]["code"].as_i64().unwrap_or_else(|| panic!("{method} {params}: {response}"))
}
