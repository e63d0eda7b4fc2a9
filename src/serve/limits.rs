//! The process's limits, and whether the memory that it will reserve is there.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::{Config, format_size};

/// Takes all the descriptors and locked memory that the administrator allows.
pub fn raise() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // If this is refused, the old limit holds, and whatever runs into it says so.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

pub fn memlock() -> String {
    getrlimit(Resource::Memlock).current.map_or("unlimited".into(), format_size)
}

fn number_in(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn available_bytes() -> Option<u64> {
    let plain = number_in("/proc/meminfo", "MemAvailable:")?.saturating_mul(1024);
    let group = std::fs::read_to_string("/proc/self/cgroup").ok().and_then(|groups| {
        let path = groups.lines().find_map(|line| line.strip_prefix("0::"))?;
        number_in(&format!("/sys/fs/cgroup{path}/memory.max"), "")
    });
    let huge =
        number_in("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "").unwrap_or(0).saturating_mul(2 << 20);
    Some(plain.min(group.unwrap_or(u64::MAX)).saturating_add(huge))
}

/// For its pools and RAM volumes.
pub fn memory_needed(config: &Config) -> u64 {
    let pools = (config.runtime.pool_bytes as u64).saturating_mul(config.runtime.cores.len() as u64);
    config.volumes.iter().filter(|it| it.is_ram()).filter_map(|it| it.bytes()).fold(pools, u64::saturating_add)
}

/// Faulting in more than there is would end in the out-of-memory killer, which may choose another process.
pub fn check_memory(needed: u64) -> Result<(), String> {
    match available_bytes().filter(|&available| available < needed) {
        Some(available) => Err(format!(
            "RAM volumes and buffer pools need {}, but only {} is available; make them smaller, or use a file",
            format_size(needed),
            format_size(available >> 20 << 20)
        )),
        None => Ok(()),
    }
}
