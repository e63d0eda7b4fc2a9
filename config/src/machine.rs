//! A description of a machine: where its CPUs lie, and how much of it a process may take.

use std::collections::BTreeMap;

use super::{Runtime, cpus};

/// The default knows nothing, and so gets one data core.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// By CPU number.
    pub cpus: BTreeMap<usize, Cpu>,
    pub limits: ProcessLimits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub node: u32,
    /// The lowest CPU among its SMT siblings.
    pub physical_core: usize,
}

/// Each is the whole limit and not what is left of it, so that a running target does not change it. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessLimits {
    /// The control group's CPU quota, in whole CPUs.
    pub cpus: Option<u64>,
    pub locked_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// `ulimit -d` or `ulimit -v`.
    pub is_address_space_limited: bool,
    pub open_files: Option<u64>,
    pub threads: Option<u64>,
}

impl Machine {
    pub fn node_of(&self, cpu: usize) -> u32 {
        self.cpus.get(&cpu).map_or(0, |it| it.node)
    }

    pub fn physical_core_of(&self, cpu: usize) -> usize {
        self.cpus.get(&cpu).map_or(cpu, |it| it.physical_core)
    }

    /// Whether one of `others` is this CPU or an SMT sibling of it.
    pub fn shares_a_core(&self, cpu: usize, others: &[usize]) -> bool {
        others.iter().any(|&other| self.physical_core_of(other) == self.physical_core_of(cpu))
    }

    pub fn by_node(&self, cpus: &[usize]) -> BTreeMap<u32, Vec<usize>> {
        let mut nodes = BTreeMap::<u32, Vec<usize>>::new();
        for &cpu in cpus {
            nodes.entry(self.node_of(cpu)).or_default().push(cpu);
        }
        nodes
    }

    /// Such as `12-15 on node 0 and 28-31 on node 1`.
    pub fn format_by_node(&self, cpus: &[usize]) -> String {
        let nodes = self.by_node(cpus).into_iter();
        Vec::from_iter(nodes.map(|(node, cpus)| format!("{} on node {node}", cpus::format(&cpus)))).join(" and ")
    }

    /// Where the cores run, and why there are no more of them.
    pub fn format_cores(&self, runtime: &Runtime) -> String {
        let data_cores = self.format_by_node(&runtime.cores);
        let why = runtime.cores_limited_by.map(|limit| format!(" (no more because of {limit})")).unwrap_or_default();
        format!("data cores {data_cores}{why}, control cores {}", cpus::format(&runtime.control_cores))
    }
}
