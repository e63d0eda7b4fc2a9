//! The process's limits, and whether the memory that it will reserve is there.

use std::path::Path;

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

fn number_in(path: impl AsRef<Path>, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// The least that a control group, or one above it, has left. Its page cache can be given up, and so does not count.
fn left_in_group(root: &Path, group: &str) -> Option<u64> {
    let left = |folder: &Path| {
        let held = ["anon ", "shmem "].into_iter().filter_map(|label| number_in(folder.join("memory.stat"), label));
        Some(number_in(folder.join("memory.max"), "")?.saturating_sub(held.sum()))
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(|group| left(&root.join(group))).min()
}

fn available_bytes() -> Option<u64> {
    let plain = number_in("/proc/meminfo", "MemAvailable:")?.saturating_mul(1024);
    let group = std::fs::read_to_string("/proc/self/cgroup").ok().and_then(|groups| {
        left_in_group(Path::new("/sys/fs/cgroup"), groups.lines().find_map(|line| line.strip_prefix("0::"))?)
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn what_a_group_or_one_above_it_holds_is_not_available() {
        let root = tempfile::tempdir().unwrap();
        let set = |group: &str, max: &str, anon: u64| {
            let folder = root.path().join(group);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("memory.max"), format!("{max}\n")).unwrap();
            fs::write(folder.join("memory.stat"), format!("anon {anon}\nfile 900\nshmem 10\nanon_thp 5\n")).unwrap();
            left_in_group(root.path(), "/slice/unit")
        };
        assert_eq!(set("slice/unit", "max", 600), None);
        assert_eq!(set("slice/unit", "1000", 600), Some(390));
        assert_eq!(set("slice", "2000", 1900), Some(90));
        assert_eq!(set("", "100", 200), Some(0));
    }
}
