//! Which CPUs a thread runs on, and where they are.

use std::io;
use std::path::Path;

use rustix::thread::{CpuSet, sched_setaffinity};

/// Keeps this thread, and those that it starts, on `cpus`.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        if cpu < CpuSet::MAX_CPU {
            set.set(cpu);
        }
    }
    Ok(sched_setaffinity(None, &set)?)
}

pub fn numa_node(cpu: usize) -> Option<u32> {
    numa_node_under(Path::new("/"), cpu)
}

/// `top` is the folder that holds `sys`.
pub fn numa_node_under(top: &Path, cpu: usize) -> Option<u32> {
    std::fs::read_dir(top.join(format!("sys/devices/system/cpu/cpu{cpu}")))
        .ok()?
        .find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}
