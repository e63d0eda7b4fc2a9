//! Describes the real machine, from sysfs and the process's limits. `top` is `/`, except in tests.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use tiderace_config::{Cpu, Machine, ProcessLimits};
use tiderace_reactor::cpu;

use crate::room::{self, number_in};

const CAP_IPC_LOCK: u64 = 1 << 14;
const ALL_HUGEPAGES: &str = "sys/kernel/mm/hugepages/hugepages-2048kB";

/// Counts the hard limits on locked memory and open files, which [`super::process::raise_limits`] takes.
pub fn describe() -> Machine {
    let top = Path::new("/");
    let groups = room::control_groups(top);
    let threads = groups.iter().filter_map(|group| number_in(group.join("pids.max"), ""));
    let limits = ProcessLimits {
        cpus: groups.iter().filter_map(|group| cpu_quota(group)).min(),
        locked_bytes: getrlimit(Resource::Memlock).maximum.filter(|_| !may_lock_any_amount(top)),
        memory_bytes: room::total_bytes(),
        is_address_space_limited: [Resource::Data, Resource::As].into_iter().any(|it| getrlimit(it).current.is_some()),
        open_files: getrlimit(Resource::Nofile).maximum,
        threads: threads.chain(getrlimit(Resource::Nproc).current).min(),
    };
    Machine { cpus: cpus(top), limits }
}

/// Those that are online.
fn cpus(top: &Path) -> BTreeMap<usize, Cpu> {
    let describe = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("cpu")?.parse().ok()?;
        let siblings = fs::read_to_string(entry.path().join("topology/thread_siblings_list")).ok()?;
        let physical_core = siblings.trim().split([',', '-']).next()?.parse().ok()?;
        Some((number, Cpu { node: cpu::numa_node_under(top, number).unwrap_or(0), physical_core }))
    };
    fs::read_dir(top.join("sys/devices/system/cpu")).into_iter().flatten().flatten().filter_map(describe).collect()
}

fn cpu_quota(group: &Path) -> Option<u64> {
    let text = fs::read_to_string(group.join("cpu.max")).ok()?;
    let (quota, period) = text.trim().split_once(' ')?;
    quota.parse::<u64>().ok()?.checked_div(period.parse().ok()?)
}

/// The capability counts only in the first user namespace, which is the one that has every user.
fn may_lock_any_amount(top: &Path) -> bool {
    let status = fs::read_to_string(top.join("proc/self/status")).unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let users = fs::read_to_string(top.join("proc/self/uid_map"));
    let has_every_user = users.ok().is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    has_every_user && capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0)
}

/// The 2 MiB pages of one NUMA node.
pub struct NodeHugepages {
    /// Under `top`.
    pub folder: PathBuf,
    pub reserved: u64,
    pub free: u64,
    /// On the other nodes. The kernel hands those out unasked when this one has none.
    pub free_elsewhere: u64,
}

impl NodeHugepages {
    pub fn read(top: &Path, node: u32) -> Self {
        let of_node = format!("sys/devices/system/node/node{node}/hugepages/hugepages-2048kB");
        let folder = if top.join(&of_node).exists() { &of_node } else { ALL_HUGEPAGES };
        let count = |folder: &str, file: &str| number_in(top.join(folder).join(file), "").unwrap_or(0);
        let free = count(folder, "free_hugepages");
        let free_elsewhere = count(ALL_HUGEPAGES, "free_hugepages").saturating_sub(free);
        Self { folder: folder.into(), reserved: count(folder, "nr_hugepages"), free, free_elsewhere }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let top = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, format!("{text}\n"))).unwrap();
        }
        top
    }

    #[test]
    fn sysfs_gives_the_node_and_physical_core_of_each_online_cpu() {
        let top = tree(&[
            ("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "0-1"),
            ("sys/devices/system/cpu/cpu12/topology/thread_siblings_list", "4,12"),
            ("sys/devices/system/cpu/cpu12/node1/cpulist", "4,12"),
            ("sys/devices/system/cpu/cpu13/online", "0"),
            ("sys/devices/system/cpu/cpufreq/boost", "1"),
        ]);
        let expected = [(1, Cpu { node: 0, physical_core: 0 }), (12, Cpu { node: 1, physical_core: 4 })];
        assert_eq!(cpus(top.path()), expected.into());
        assert!(cpus(tree(&[]).path()).is_empty());
    }

    #[test]
    fn the_quotas_of_a_group_and_those_above_it_are_read_in_whole_cpus() {
        let top = tree(&[
            ("proc/self/cgroup", "0::/slice/unit"),
            ("sys/fs/cgroup/slice/unit/cpu.max", "max 100000"),
            ("sys/fs/cgroup/slice/cpu.max", "350000 100000"),
        ]);
        let quotas = Vec::from_iter(room::control_groups(top.path()).iter().map(|group| cpu_quota(group)));
        assert_eq!(quotas, [None, Some(3), None]);
    }

    #[test]
    fn the_capability_to_lock_memory_does_not_count_in_a_user_namespace() {
        let may_lock = |capabilities, users| {
            may_lock_any_amount(tree(&[("proc/self/status", capabilities), ("proc/self/uid_map", users)]).path())
        };
        assert!(may_lock("CapEff:\t0000000000004000", "   0   0 4294967295"));
        assert!(!may_lock("CapEff:\t000001ffffffbfff", "   0   0 4294967295"));
        assert!(!may_lock("CapEff:\t000001ffffffffff", "   0   1000   1"));
    }
}
