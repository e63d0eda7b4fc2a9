//! Volumes in a real Ceph, served by one target and by groups.

mod commands;
mod failover;
mod faults;
mod group_state;
mod images;
mod mistakes;

use std::net::SocketAddr;

use serde_json::Value;
use tiderace_test_ceph::{Cluster, USER};
use tiderace_test_initiator::{Command, Login, Response, Sense, Session, cdb, status};

use crate::pools::{await_state, volume};
use crate::support::{ANY_PORT, HOST, Home, Server, TARGET, eventually, own_address};

const STANDBY: Sense = Sense(0x02, 0x04, 0x0b);
const BUSY: u8 = 0x08;
const UNIT_ATTENTION: u8 = 0x06;

/// A namespace for one test.
struct Place<'a> {
    cluster: &'a Cluster,
    spec: String,
}

impl<'a> Place<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, spec: cluster.new_namespace() }
    }

    fn shared() -> Place<'static> {
        Place::new(Cluster::shared())
    }

    fn pool_table(&self) -> String {
        format!("[pools.ceph]\nrbd = \"{}\"\nconf = {:?}\nuser = \"{USER}\"\n", self.spec, self.cluster.conf())
    }

    /// The pool `ceph`, and the volumes `a` and `b` in it, as LUNs 0 and 1.
    fn volumes(&self) -> String {
        self.pool_table()
            + r#"
[volumes.a]
pool = "ceph"
size = "8MiB"

[volumes.b]
pool = "ceph"
size = "8MiB"

[targets.disk0]
luns = { 0 = "a", 1 = "b" }
allow = ["any"]

[runtime]
peer_timeout = "60s"
"#
    }

    fn config(&self) -> String {
        format!("listen = \"{ANY_PORT}\"\n{}", self.volumes())
    }

    /// Runs `rbd`, with `%` for the namespace.
    fn rbd(&self, words: &str) -> String {
        self.cluster.rbd(&words.replace('%', &self.spec))
    }

    /// The gateways `one` and `two`, with the ports `one` and `two`.
    fn group_config(&self) -> String {
        let mut config = self.volumes() + "[group]\nname = \"east\"\npool = \"ceph\"\nfailback_delay = \"0s\"\n";
        for name in ["one", "two"] {
            let address = own_address();
            config +=
                &format!("[ports.{name}]\nlisten = [\"iscsi://{address}:3260\", \"nvme+tcp://{address}:4420\"]\n");
            config += &format!("[gateways.{name}]\nports = [\"{name}\"]\n");
        }
        config
    }

    /// Both gateways, in the order of the volumes that they serve, once each serves one.
    fn group(&self) -> [Gateway; 2] {
        let config = self.group_config();
        let mut both = ["one", "two"].map(|name| Gateway::start(name, &config));
        await_shares(&both);
        both.sort_by_key(|gateway| volume(&gateway.server, "a")["state"] != "online");
        both
    }
}

struct Gateway {
    name: &'static str,
    server: Server,
}

impl Gateway {
    fn start(name: &'static str, config: &str) -> Self {
        let home = Home::new();
        home.write("tiderace.toml", config);
        Self::start_in(name, &home)
    }

    fn start_in(name: &'static str, home: &Home) -> Self {
        let command = home.shell("exec \"$@\"", &home.serve(&["--config", "tiderace.toml", "--gateway", name]));
        Self { name, server: Server::spawn(home, command) }
    }

    fn restart(&mut self) {
        *self = Self::start_in(self.name, &self.server.home);
    }

    fn nvme_address(&self) -> SocketAddr {
        (self.server.address.ip(), 4420).into()
    }

    fn path(&self, host: &str) -> Session {
        Login::normal(&format!("{HOST}-{host}"), TARGET).connect(self.server.address).unwrap()
    }

    fn serves(&self) -> usize {
        self.server.list("volumes").iter().filter(|volume| volume["state"] == "online").count()
    }

    fn await_all(&self) {
        for name in ["a", "b"] {
            await_state(&self.server, name, "online");
        }
    }
}

fn await_shares(both: &[Gateway; 2]) {
    eventually("each gateway to serve a volume", || both.iter().all(|gateway| gateway.serves() == 1).then_some(()));
}

/// Sends a command again after a unit attention or BUSY, as any host does.
fn patiently(session: &mut Session, command: &Command) -> Response {
    eventually("a command to be answered", || {
        let response = session.run(command.clone()).unwrap();
        let is_passing = response.status == BUSY || response.sense.is_some_and(|sense| sense.0 == UNIT_ATTENTION);
        (!is_passing).then_some(response)
    })
}

/// Tries its paths in turn, as multipath does. Any other failure than a standby path's is an error.
#[track_caller]
fn through_any(paths: &mut [Session], command: &Command) -> Vec<u8> {
    eventually("a path to the volume", || {
        paths.iter_mut().find_map(|path| {
            let response = patiently(path, command);
            assert!(response.status == status::GOOD || response.sense == Some(STANDBY), "{response:?}");
            (response.status == status::GOOD).then_some(response.data)
        })
    })
}

fn write_block(lun: u16, block: u64, fill: u8) -> Command {
    Command::write(lun, cdb::write16(block, 1), [fill; 512])
}

fn read_block(lun: u16, block: u64) -> Command {
    Command::read(lun, cdb::read16(block, 1), 512)
}

fn reason(item: &Value) -> &str {
    item["reason"].as_str().unwrap_or("")
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}
