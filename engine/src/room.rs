//! How much more memory the process may take. A failed allocation would end it, so large work asks first.

use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use tiderace_config::format_size;

/// Left free for connections, threads and small requests.
pub const RESERVE_BYTES: u64 = 32 << 20;
/// Work that needs less lives on the reserve, so that a target which is short of memory can still be managed.
const SMALL_BYTES: u64 = 2 << 20;

pub(crate) fn number_in(path: impl AsRef<Path>, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// The folders of the process's control group and of those above it. `top` is `/`, except in tests.
pub(crate) fn control_groups(top: &Path) -> Vec<PathBuf> {
    let groups = std::fs::read_to_string(top.join("proc/self/cgroup")).unwrap_or_default();
    let Some(group) = groups.lines().find_map(|line| line.strip_prefix("0::")) else { return Vec::new() };
    Path::new(group.trim_start_matches('/')).ancestors().map(|group| top.join("sys/fs/cgroup").join(group)).collect()
}

/// The least that a control group, or one above it, has left. Its page cache can be given up, and so does not count.
fn left_in_group(top: &Path) -> Option<u64> {
    let left = |folder: &Path| {
        let held = ["anon ", "shmem "].into_iter().filter_map(|label| number_in(folder.join("memory.stat"), label));
        Some(number_in(folder.join("memory.max"), "")?.saturating_sub(held.sum()))
    };
    control_groups(top).iter().filter_map(|folder| left(folder)).min()
}

/// What `ulimit -d` or `ulimit -v` leaves. `label` is that of the matching figure in the process's status.
fn left_under_limit(resource: Resource, label: &str) -> Option<u64> {
    let limit = getrlimit(resource).current?;
    Some(limit.saturating_sub(number_in("/proc/self/status", label)?.saturating_mul(1024)))
}

/// The least that the machine, the control group and the process's limits leave.
fn available(with_hugepages: bool) -> Option<u64> {
    let plain = number_in("/proc/meminfo", "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let group = left_in_group(Path::new("/"));
    let free_hugepages = if with_hugepages {
        number_in("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "").unwrap_or(0)
    } else {
        0
    };
    let huge = free_hugepages.saturating_mul(2 << 20);
    let physical = plain.map(|plain| plain.min(group.unwrap_or(u64::MAX)).saturating_add(huge));
    let limits = [left_under_limit(Resource::Data, "VmData:"), left_under_limit(Resource::As, "VmSize:")];
    limits.into_iter().chain([physical]).flatten().min()
}

/// The least that the machine and the control group have in all, whatever is in use now.
pub(crate) fn total_bytes() -> Option<u64> {
    let machine = number_in("/proc/meminfo", "MemTotal:").map(|kib| kib.saturating_mul(1024));
    let groups = control_groups(Path::new("/")).into_iter().map(|folder| number_in(folder.join("memory.max"), ""));
    groups.chain([machine]).flatten().min()
}

/// For pools and RAM volumes, which may also take hugepages.
pub fn available_bytes() -> Option<u64> {
    available(true)
}

/// By how much the heap may grow.
pub fn spare_bytes() -> u64 {
    available(false).map_or(u64::MAX, |available| available.saturating_sub(RESERVE_BYTES).max(SMALL_BYTES))
}

/// Whether the heap may grow by `bytes`. The error starts with `what`.
pub fn check(what: &str, bytes: u64) -> Result<(), String> {
    if bytes < SMALL_BYTES {
        return Ok(());
    }
    match spare_bytes() {
        spare if spare < bytes => Err(format!(
            "{what} takes about {} of memory, and only {} can be spared; free some, or raise the limit (ulimit -d or \
             -v, MemoryMax=)",
            format_size(bytes >> 20 << 20),
            format_size(spare >> 20 << 20)
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn what_a_group_or_one_above_it_holds_is_not_available() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("proc/self")).unwrap();
        fs::write(root.path().join("proc/self/cgroup"), "0::/slice/unit\n").unwrap();
        let set = |group: &str, max: &str, anon: u64| {
            let folder = root.path().join("sys/fs/cgroup").join(group);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("memory.max"), format!("{max}\n")).unwrap();
            fs::write(folder.join("memory.stat"), format!("anon {anon}\nfile 900\nshmem 10\nanon_thp 5\n")).unwrap();
            left_in_group(root.path())
        };
        assert_eq!(set("slice/unit", "max", 600), None);
        assert_eq!(set("slice/unit", "1000", 600), Some(390));
        assert_eq!(set("slice", "2000", 1900), Some(90));
        assert_eq!(set("", "100", 200), Some(0));
    }
}
