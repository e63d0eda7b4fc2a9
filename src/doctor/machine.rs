//! What a config needs of the machine: io_uring, memory and RDMA devices.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use tiderace_config::{Config, Hugepages, Machine, format_size};
use tiderace_engine::DEFAULT_SHARED_RECEIVES;
use tiderace_engine::limits;
use tiderace_engine::machine::NodeHugepages;
use tiderace_reactor::Uring;

use super::{Finding, Verdict};

const HUGE_PAGE: u64 = 2 << 20;
/// The program's code, and the rings of some dozens of RDMA connections.
const OTHER_LOCKED_BYTES: u64 = 64 << 20;
/// With its part of the completion queue. A core has one shared receive queue on each device, until it has many hosts.
const LOCKED_BYTES_FOR_A_RECEIVE: u64 = 12 << 10;
/// The most that connections with receives of their own may lock.
const UNSHARED_RING_BYTES: u64 = 2 << 30;

struct Doctor<'a> {
    config: &'a Config,
    machine: &'a Machine,
    /// `/`, except in tests.
    top: &'a Path,
    findings: Vec<Finding>,
}

/// A target that runs with this config has its memory already.
pub(super) fn examine(config: &Config, machine: &Machine, is_running: bool) -> Vec<Finding> {
    let mut doctor = Doctor { config, machine, top: Path::new("/"), findings: Vec::new() };
    doctor.io_uring();
    if !is_running {
        doctor.memory();
        doctor.hugepages();
    }
    doctor.memlock(getrlimit(Resource::Memlock).maximum);
    doctor.rdma();
    doctor.findings
}

fn failing_if(is_needed: bool) -> Verdict {
    if is_needed { Verdict::Fail } else { Verdict::Warn }
}

impl Doctor<'_> {
    fn note(&mut self, check: &'static str, found: String, problem: Option<(Verdict, String)>) {
        let (verdict, fix) = match problem {
            Some((verdict, fix)) => (verdict, Some(fix)),
            None => (Verdict::Ok, None),
        };
        self.findings.push(Finding { check, verdict, found, fix });
    }

    fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.top.join(path)).unwrap_or_default().trim().into()
    }

    fn entries(&self, folder: impl AsRef<Path>) -> BTreeMap<String, PathBuf> {
        let entries = fs::read_dir(self.top.join(folder)).into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect()
    }

    fn uses_rdma(&self) -> bool {
        self.config.ports.iter().flat_map(|port| &port.listeners).any(|listener| listener.scheme.is_rdma())
    }

    fn io_uring(&mut self) {
        let Err(error) = Uring::new(1) else {
            self.note("io_uring", "it is allowed, and new enough".into(), None);
            return;
        };
        let fix = match self.read("proc/sys/kernel/io_uring_disabled").as_str() {
            "1" | "2" => "sysctl kernel.io_uring_disabled=0",
            _ if error.kind() == std::io::ErrorKind::InvalidInput => "apt install linux-image-amd64  # 6.1 or later",
            _ => "docker run --security-opt seccomp=PROFILE  # one that allows io_uring_setup, _enter and _register",
        };
        self.note("io_uring", format!("it cannot be used: {error}"), Some((Verdict::Fail, fix.into())));
    }

    fn memory(&mut self) {
        let needed = limits::memory_needed(self.config);
        match limits::check_memory_to_start(self.config) {
            Ok(()) => self.note(
                "memory",
                format!("the {} for pools and RAM volumes is there", format_size(needed.next_multiple_of(1 << 20))),
                None,
            ),
            Err(found) => {
                self.note("memory", found, Some((Verdict::Fail, "free -h  # then lower `ram` or `pool`".into())))
            }
        }
    }

    /// Pools come from their cores' nodes, and RAM volumes from the control core's.
    fn hugepages(&mut self) {
        let runtime = &self.config.runtime;
        let pools = runtime.cores.iter().map(|&cpu| (cpu, runtime.pool_bytes as u64));
        let volumes = self
            .config
            .volumes
            .iter()
            .filter(|it| it.is_ram())
            .filter_map(|it| Some((runtime.control_cores[0], it.bytes()?)))
            .filter(|&(_, bytes)| bytes >= HUGE_PAGE || runtime.hugepages == Hugepages::Require);
        let mut wanted = BTreeMap::<u32, u64>::new();
        for (cpu, bytes) in pools.chain(volumes) {
            *wanted.entry(self.machine.node_of(cpu)).or_default() += bytes.div_ceil(HUGE_PAGE);
        }
        for (node, pages) in wanted {
            let NodeHugepages { folder, reserved, free, free_elsewhere } = NodeHugepages::read(self.top, node);
            let enough = reserved.saturating_sub(free) + pages;
            let fix = (free < pages).then(|| format!("echo {enough} >/{}/nr_hugepages", folder.display()));
            let mut found = format!("node {node} has {free} free pages of 2 MiB, and a start takes {pages}");
            if free < pages && free_elsewhere > 0 {
                found += match runtime.hugepages {
                    Hugepages::Require => ", so its memory would lie on another node",
                    Hugepages::Try => ", and its pools take none of another node's",
                };
            }
            self.note("hugepages", found, fix.map(|fix| (failing_if(runtime.hugepages == Hugepages::Require), fix)));
        }
    }

    fn memlock(&mut self, limit: Option<u64>) {
        let devices = if self.uses_rdma() { self.entries("sys/class/infiniband").len().max(1) as u64 } else { 0 };
        let pools = (self.config.runtime.pool_bytes * self.config.runtime.cores.len()) as u64;
        let receives = match self.config.runtime.shared_receives.unwrap_or(DEFAULT_SHARED_RECEIVES) {
            0 => UNSHARED_RING_BYTES * devices.min(1),
            count => u64::from(count) * LOCKED_BYTES_FOR_A_RECEIVE * self.config.runtime.cores.len() as u64 * devices,
        };
        let wanted =
            pools.saturating_mul(devices + 1).saturating_add(receives.next_multiple_of(1 << 20) + OTHER_LOCKED_BYTES);
        let found =
            format!("the limit is {}, and {} is wanted", limit.map_or("off".into(), format_size), format_size(wanted));
        let fix = "sudo prlimit --pid $$ --memlock=unlimited  # in a unit: LimitMEMLOCK=infinity";
        let problem =
            limit.filter(|&limit| limit < wanted).map(|limit| (failing_if(limit < pools * devices), fix.into()));
        self.note("memlock", found, problem);
    }

    fn rdma(&mut self) {
        let devices = self.entries("sys/class/infiniband");
        let verdict = failing_if(self.uses_rdma());
        if devices.is_empty() {
            let fix =
                "modprobe mlx5_ib  # or your card's driver; without a card: rdma link add rxe0 type rxe netdev eth0";
            let problem = if self.uses_rdma() { Some((verdict, fix.into())) } else { None };
            self.note("rdma", "there is no RDMA device".into(), problem);
            return;
        }
        let verbs = self.entries("sys/class/infiniband_verbs").into_keys().filter(|name| name.starts_with("uverbs"));
        for name in verbs.chain(["rdma_cm".into()]) {
            if let Err(error) = File::options().read(true).write(true).open(self.top.join("dev/infiniband").join(&name))
            {
                let is_absent = error.kind() == std::io::ErrorKind::NotFound;
                let fix = if is_absent {
                    "modprobe -a rdma_ucm ib_uverbs".into()
                } else {
                    format!("chmod a+rw /dev/infiniband/{name}")
                };
                self.note("rdma", format!("cannot open /dev/infiniband/{name}: {error}"), Some((verdict, fix)));
            }
        }
        for (name, path) in devices {
            for (number, port) in self.entries(path.join("ports")) {
                let state = self.read(port.join("state"));
                let fix = match self.read(port.join("gid_attrs/ndevs/0")) {
                    _ if state.ends_with("INIT") => "systemctl start opensm  # here, or on a switch".into(),
                    interface if interface.is_empty() => format!("ibstat {name} {number}  # and check the cable"),
                    interface => format!("ip link set {interface} up  # and check the cable"),
                };
                let state = state.rsplit(' ').next().unwrap_or("");
                self.note(
                    "rdma",
                    format!("{name} port {number} is {state}"),
                    (state != "ACTIVE").then_some((Verdict::Warn, fix)),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tiderace_config::{self as config, Overrides};

    use super::*;

    #[test]
    fn each_finding_on_a_badly_set_up_machine_comes_with_its_command() {
        let top = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", "4"),
            ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages", "10"),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "100"),
            ("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN"),
            ("sys/class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/0", "ens1"),
            ("sys/class/infiniband/mlx5_0/ports/2/state", "4: ACTIVE"),
        ] {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let text = "listen = 'iser://192.0.2.1'\nruntime.hugepages = 'require'";
        let config = config::parse(text, top.path(), &Overrides::default(), &[0, 1]).unwrap();
        let mut doctor =
            Doctor { config: &config, machine: &Machine::default(), top: top.path(), findings: Vec::new() };
        doctor.hugepages();
        doctor.memlock(Some(8 << 20));
        doctor.rdma();
        let expected = [
            (Verdict::Fail, "echo 22 >/sys/devices/system/node/node0/"),
            (Verdict::Fail, "sudo prlimit"),
            (Verdict::Fail, "modprobe -a rdma_ucm"),
            (Verdict::Warn, "ip link set ens1 up"),
            (Verdict::Ok, ""),
        ];
        assert_eq!(doctor.findings.len(), expected.len());
        assert!(doctor.findings[0].found.ends_with("would lie on another node"), "{}", doctor.findings[0]);
        for (finding, (verdict, fix)) in doctor.findings.iter().zip(expected) {
            assert!(finding.verdict == verdict && finding.fix.as_deref().unwrap_or("").starts_with(fix), "{finding}");
        }
    }
}
