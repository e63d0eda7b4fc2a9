//! The CPUs of the data cores and the control core, where a config names none. Nothing here looks at the real machine.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::runtime::MAX_DATA_CORES;
use super::{Hugepages, Machine};

/// A machine with fewer physical cores than this gets one data core.
const LARGE_MACHINE_CORES: usize = 8;
/// The others are left for interrupts, kernel workers and other programs.
const PHYSICAL_CORES_PER_DATA_CORE: usize = 4;
const MOST_PER_NODE: usize = 8;
/// Beside its pool, a core locks its rings and those of its RDMA connections.
const OTHER_LOCKED_BYTES_PER_CORE: u64 = 32 << 20;
/// All pools together take at most one part in this many of the memory.
const MEMORY_PARTS: u64 = 16;
/// A core starts with about ten. Nearly all the others are for connections and volumes.
const OPEN_FILES_PER_CORE: u64 = 128;
/// A core starts with six, and the kernel adds workers as its disks need them.
const THREADS_PER_CORE: u64 = 64;

/// The settings that bear on the choice. Volumes are not among them, so that adding one never moves a core.
pub(super) struct Needs<'a> {
    pub pool_bytes: usize,
    pub hugepages: Hugepages,
    /// Empty unless the config names them.
    pub control_cores: &'a [usize],
}

/// In ascending order, and with the last allowed CPU, which a port's `cores` may name. With them comes the limit that
/// has made them fewer, if one has.
pub(super) fn data_cores(machine: &Machine, allowed: &[usize], needs: &Needs) -> (Vec<usize>, Option<&'static str>) {
    let mut cores = wanted(machine, allowed, needs.control_cores);
    let (affordable, limit) = tightest_limit(machine, needs);
    let limit = (affordable < cores.len()).then_some(limit);
    cores.truncate(affordable);
    cores.sort_unstable();
    (cores, limit)
}

/// The nodes take turns, from the last CPU down, so that any start of the list is spread over them.
fn wanted(machine: &Machine, allowed: &[usize], control_cores: &[usize]) -> Vec<usize> {
    let Some(&last) = allowed.last() else { return Vec::new() };
    let mut seen = BTreeSet::new();
    let mut one_thread_each = Vec::from_iter(allowed.iter().rev().copied());
    one_thread_each.retain(|&cpu| seen.insert(machine.physical_core_of(cpu)));
    // Without the topology, any two CPUs could be siblings.
    let is_known = allowed.iter().all(|cpu| machine.cpus.contains_key(cpu));
    if !is_known || one_thread_each.len() < LARGE_MACHINE_CORES {
        return vec![last];
    }

    let mut turns = Vec::new();
    for cpus in machine.by_node(&one_thread_each).into_values() {
        let count = (cpus.len() / PHYSICAL_CORES_PER_DATA_CORE).clamp(1, MOST_PER_NODE);
        let free = cpus.into_iter().filter(|&cpu| cpu == last || !machine.shares_a_core(cpu, control_cores));
        turns.extend(free.take(count).enumerate());
    }
    turns.sort_unstable_by_key(|&(turn, cpu)| (turn, Reverse(cpu)));
    turns.into_iter().map(|(_, cpu)| cpu).take(MAX_DATA_CORES).collect()
}

/// How many cores the process can afford, which is at least one, and what sets that number.
fn tightest_limit(machine: &Machine, needs: &Needs) -> (usize, &'static str) {
    let limits = machine.limits;
    let pool = needs.pool_bytes as u64;
    let share = |limit: Option<u64>, per_core: u64| limit.map(|limit| limit / per_core);
    let counts = [
        // Whoever requires hugepages has reserved them for a known number of pools.
        ((needs.hugepages == Hugepages::Require).then_some(1), "hugepages = \"require\""),
        // A core's tables and its threads' heaps map hundreds of MiB that they never touch, and a failed map aborts.
        (limits.is_address_space_limited.then_some(1), "the limit on address space (ulimit -d, ulimit -v)"),
        // A group that passes its quota is stopped whole, so one CPU of it is left for the other threads.
        (limits.cpus.map(|cpus| cpus.saturating_sub(1)), "the CPU quota (CPUQuota=)"),
        (share(limits.locked_bytes, pool + OTHER_LOCKED_BYTES_PER_CORE), "the limit on locked memory (ulimit -l)"),
        (share(limits.memory_bytes, pool * MEMORY_PARTS), "the memory that their pools would take"),
        (share(limits.open_files, OPEN_FILES_PER_CORE), "the limit on open files (ulimit -n)"),
        (share(limits.threads, THREADS_PER_CORE), "the limit on threads (TasksMax=, ulimit -u)"),
    ];
    let counts = counts.into_iter().filter_map(|(count, limit)| Some((usize::try_from(count?).ok()?.max(1), limit)));
    counts.min_by_key(|&(count, _)| count).unwrap_or((usize::MAX, ""))
}

/// The CPUs that share no physical core with a data core, else those that have no data core, else all.
pub fn control_cores(machine: &Machine, allowed: &[usize], data_cores: &[usize]) -> Vec<usize> {
    let spare = Vec::from_iter(allowed.iter().copied().filter(|cpu| !data_cores.contains(cpu)));
    let apart = Vec::from_iter(spare.iter().copied().filter(|&cpu| !machine.shares_a_core(cpu, data_cores)));
    [apart, spare].into_iter().find(|cpus| !cpus.is_empty()).unwrap_or_else(|| allowed.to_vec())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use crate::{Cpu, Machine, Overrides, ProcessLimits, Runtime, format_cpus, parse};

    /// Numbered as on x86: the first thread of every core, and then the second.
    fn machine(nodes: usize, cores_per_node: usize, threads: usize) -> Machine {
        let cores = nodes * cores_per_node;
        let place =
            |cpu| Cpu { node: u32::try_from(cpu % cores / cores_per_node).unwrap(), physical_core: cpu % cores };
        Machine { cpus: (0..cores * threads).map(|cpu| (cpu, place(cpu))).collect(), ..Machine::default() }
    }

    fn runtime_within(machine: &Machine, allowed: impl IntoIterator<Item = usize>, text: &str) -> Runtime {
        let overrides = Overrides { machine: machine.clone(), ..Overrides::default() };
        parse(&format!("version = 1\n{text}"), Path::new(""), &overrides, &Vec::from_iter(allowed)).unwrap().runtime
    }

    fn runtime(machine: &Machine, text: &str) -> Runtime {
        runtime_within(machine, machine.cpus.keys().copied(), text)
    }

    #[test]
    fn each_node_gives_a_quarter_of_its_physical_cores_from_the_end() {
        for (machine, expected) in [
            (machine(1, 7, 2), "13"),
            (machine(1, 8, 1), "6-7"),
            (machine(2, 16, 2), "44-47,60-63"),
            (machine(2, 64, 2), "184-191,248-255"),
            (machine(8, 2, 1), "1,3,5,7,9,11,13,15"),
        ] {
            let runtime = runtime(&machine, "");
            assert_eq!((format_cpus(&runtime.cores).as_str(), runtime.cores_limited_by), (expected, None));
        }
    }

    #[test]
    fn siblings_with_adjacent_numbers_are_not_both_taken() {
        let cpus = (0..16).map(|cpu| (cpu, Cpu { node: 0, physical_core: cpu & !1 })).collect();
        let runtime = runtime(&Machine { cpus, ..Machine::default() }, "");
        assert_eq!((runtime.cores, runtime.control_cores), (vec![13, 15], Vec::from_iter(0..12)));
    }

    #[test]
    fn only_allowed_cpus_count() {
        let machine = machine(2, 16, 2);
        assert_eq!(runtime_within(&machine, 0..16, "").cores, [12, 13, 14, 15]);
        assert_eq!(runtime_within(&machine, 8..18, "").cores, [14, 15, 17]);
        assert_eq!(runtime_within(&machine, (0..6).chain(32..38), "").cores, [37]);
    }

    #[test]
    fn an_unknown_topology_gets_the_last_cpu() {
        let runtime = runtime_within(&Machine::default(), 0..64, "");
        assert_eq!((runtime.cores, runtime.control_cores), (vec![63], Vec::from_iter(0..63)));
    }

    #[test]
    fn a_limit_leaves_fewer_cores_spread_over_the_nodes_and_is_named() {
        let none = ProcessLimits::default();
        for (limits, text, expected, limit) in [
            (ProcessLimits { cpus: Some(4), ..none }, "", "47,62-63", "quota"),
            (ProcessLimits { cpus: Some(0), ..none }, "", "63", "quota"),
            (ProcessLimits { locked_bytes: Some(8 << 20), ..none }, "", "63", "ulimit -l"),
            (ProcessLimits { locked_bytes: Some(128 << 20), cpus: Some(6), ..none }, "", "47,63", "ulimit -l"),
            (ProcessLimits { memory_bytes: Some(2 << 30), ..none }, "", "46-47,62-63", "pools"),
            (ProcessLimits { memory_bytes: Some(256 << 30), ..none }, "runtime.pool = '8g'", "47,63", "pools"),
            (ProcessLimits { open_files: Some(64), ..none }, "", "63", "ulimit -n"),
            (ProcessLimits { threads: Some(128), ..none }, "", "47,63", "TasksMax"),
            (ProcessLimits { is_address_space_limited: true, ..none }, "", "63", "ulimit -v"),
            (none, "runtime.hugepages = 'require'", "63", "require"),
        ] {
            let runtime = runtime(&Machine { limits, ..machine(2, 16, 2) }, text);
            assert_eq!(format_cpus(&runtime.cores), expected, "{limits:?}");
            assert!(runtime.cores_limited_by.unwrap().contains(limit), "{runtime:?}");
        }
    }

    #[test]
    fn no_limit_takes_away_cores_that_are_named() {
        let machine = Machine { limits: ProcessLimits { cpus: Some(1), ..Default::default() }, ..machine(2, 16, 2) };
        let runtime = runtime(&machine, "runtime.cores = '2-5'");
        assert_eq!((runtime.cores, runtime.cores_limited_by), (vec![2, 3, 4, 5], None));
    }

    #[test]
    fn data_cores_keep_off_named_control_cores_except_for_the_last_cpu() {
        let machine = machine(2, 16, 2);
        assert_eq!(format_cpus(&runtime(&machine, "runtime.control_cores = '14-15'").cores), "42-45,60-63");
        assert_eq!(runtime(&machine, "runtime.control_cores = '0-63'").cores, [63]);
    }

    #[test]
    fn control_cores_take_siblings_only_where_nothing_else_is_left() {
        assert_eq!(format_cpus(&runtime(&machine(2, 16, 2), "").control_cores), "0-11,16-27,32-43,48-59");
        assert_eq!(runtime(&machine(1, 2, 2), "").control_cores, [0, 2]);
        assert_eq!(runtime(&machine(1, 1, 2), "").control_cores, [0]);
        assert_eq!(runtime(&machine(1, 1, 1), "").control_cores, [0]);
    }

    proptest! {
        #[test]
        fn the_last_cpu_is_always_chosen_and_no_two_siblings_are(
            allowed in proptest::collection::btree_set(0..96usize, 1..96),
            cpus in proptest::option::of(0..12u64),
        ) {
            let machine = Machine { limits: ProcessLimits { cpus, ..Default::default() }, ..machine(4, 12, 2) };
            let cores = runtime_within(&machine, allowed.clone(), "").cores;
            prop_assert_eq!(cores.last(), allowed.last());
            for (index, &cpu) in cores.iter().enumerate() {
                prop_assert!(allowed.contains(&cpu) && !machine.shares_a_core(cpu, &cores[..index]));
            }
        }
    }
}
