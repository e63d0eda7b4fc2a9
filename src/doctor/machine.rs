//! What a config needs of the machine: io_uring, memory, RDMA devices, and cores near them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use tiderace_config::{Config, Hugepages, format_cpus, format_size};
use tiderace_engine::limits;
use tiderace_reactor::Uring;

use super::{Finding, Verdict};

const HUGE_PAGE: u64 = 2 << 20;
/// The program's code, and the rings of some dozens of RDMA connections.
const OTHER_LOCKED_BYTES: u64 = 64 << 20;

struct Doctor<'a> {
    config: &'a Config,
    /// `/`, except in tests.
    top: &'a Path,
    findings: Vec<Finding>,
}

/// A target that runs with this config has its memory already.
pub(super) fn examine(config: &Config, is_running: bool) -> Vec<Finding> {
    let mut doctor = Doctor { config, top: Path::new("/"), findings: Vec::new() };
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

    fn node_of(&self, cpu: usize) -> u32 {
        tiderace_reactor::cpu::numa_node_under(self.top, cpu).unwrap_or(0)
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
        match limits::check_memory(needed, 0) {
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
            *wanted.entry(self.node_of(cpu)).or_default() += bytes.div_ceil(HUGE_PAGE);
        }
        for (node, pages) in wanted {
            let of_node = format!("sys/devices/system/node/node{node}/hugepages/hugepages-2048kB");
            let folder = if self.top.join(&of_node).exists() {
                of_node
            } else {
                "sys/kernel/mm/hugepages/hugepages-2048kB".into()
            };
            let [free, all] =
                ["free", "nr"].map(|name| self.read(format!("{folder}/{name}_hugepages")).parse().unwrap_or(0u64));
            let fix =
                (free < pages).then(|| format!("echo {} >/{folder}/nr_hugepages", all.saturating_sub(free) + pages));
            let found = format!("node {node} has {free} free pages of 2 MiB, and a start takes {pages}");
            self.note("hugepages", found, fix.map(|fix| (failing_if(runtime.hugepages == Hugepages::Require), fix)));
        }
    }

    fn memlock(&mut self, limit: Option<u64>) {
        let devices = if self.uses_rdma() { self.entries("sys/class/infiniband").len().max(1) as u64 } else { 0 };
        let pools = (self.config.runtime.pool_bytes * self.config.runtime.cores.len()) as u64;
        let wanted = pools.saturating_mul(devices + 1).saturating_add(OTHER_LOCKED_BYTES);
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
            let Ok(node) = self.read(path.join("device/numa_node")).parse::<u32>() else { continue };
            let near =
                Vec::from_iter(self.config.runtime.cores.iter().copied().filter(|&cpu| self.node_of(cpu) == node));
            let cpus = self.read(format!("sys/devices/system/node/node{node}/cpulist"));
            let fix = near
                .is_empty()
                .then(|| (Verdict::Warn, format!("tiderace serve --cores {cpus}  # or some of them, as `cores`")));
            let near = if near.is_empty() { "none".into() } else { format_cpus(&near) };
            self.note("numa", format!("{name} is on node {node}; data cores there: {near}"), fix);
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
            ("sys/devices/system/cpu/cpu1/node0/x", ""),
            ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", "4"),
            ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages", "10"),
            ("sys/devices/system/node/node1/cpulist", "8-15"),
            ("sys/class/infiniband/mlx5_0/device/numa_node", "1"),
            ("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN"),
            ("sys/class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/0", "ens1"),
            ("sys/class/infiniband/mlx5_0/ports/2/state", "4: ACTIVE"),
        ] {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let text = "listen = 'iser://192.0.2.1'\nruntime.hugepages = 'require'";
        let config = config::parse(text, top.path(), &Overrides::default(), &[0, 1]).unwrap();
        let mut doctor = Doctor { config: &config, top: top.path(), findings: Vec::new() };
        doctor.hugepages();
        doctor.memlock(Some(8 << 20));
        doctor.rdma();
        let expected = [
            (Verdict::Fail, "echo 22 >/sys/devices/system/node/node0/"),
            (Verdict::Fail, "sudo prlimit"),
            (Verdict::Fail, "modprobe -a rdma_ucm"),
            (Verdict::Warn, "ip link set ens1 up"),
            (Verdict::Ok, ""),
            (Verdict::Warn, "tiderace serve --cores 8-15"),
        ];
        assert_eq!(doctor.findings.len(), expected.len());
        for (finding, (verdict, fix)) in doctor.findings.iter().zip(expected) {
            assert!(finding.verdict == verdict && finding.fix.as_deref().unwrap_or("").starts_with(fix), "{finding}");
        }
    }
}
