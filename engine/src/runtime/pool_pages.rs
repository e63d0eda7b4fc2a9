//! Which pages each pool asks for, so that it lies on its core's NUMA node.
//!
//! A pool is faulted in by its own core, which is enough for all but hugetlb pages: where a node has none of those
//! free, the kernel takes another node's.

use std::collections::BTreeMap;
use std::path::Path;

use tiderace_config::{Hugepages, Runtime, format_cpus};
use tiderace_reactor::{Pages, cpu};

use super::machine::NodeHugepages;

/// The best pages for each data core. `notes` gets a line for each node that is short. `top` is `/`, except in tests.
pub(super) fn choose(top: &Path, runtime: &Runtime, notes: &mut Vec<String>) -> Vec<Pages> {
    let per_pool = runtime.pool_bytes.div_ceil(Pages::HUGE_BYTES) as u64;
    let mut cores_by_node = BTreeMap::<u32, Vec<usize>>::new();
    for (index, &cpu) in runtime.cores.iter().enumerate() {
        cores_by_node.entry(cpu::numa_node_under(top, cpu).unwrap_or(0)).or_default().push(index);
    }

    let mut best = vec![Pages::Hugetlb; runtime.cores.len()];
    for (node, cores) in cores_by_node {
        let pages = NodeHugepages::read(top, node);
        let that_fit = usize::try_from(pages.free / per_pool).unwrap_or(usize::MAX);
        if that_fit >= cores.len() || pages.free_elsewhere == 0 {
            continue;
        }
        let outcome = if runtime.hugepages == Hugepages::Require {
            "some of that memory lies on another node, which is slower"
        } else {
            for &index in &cores[that_fit..] {
                best[index] = Pages::Transparent;
            }
            "some take smaller pages, to stay on the node"
        };
        let cpus = format_cpus(&Vec::from_iter(cores.iter().map(|&index| runtime.cores[index])));
        notes.push(format!(
            "node {node} has too few free hugepages for the pools of data cores {cpus}, so {outcome}; write {} to /{}",
            pages.reserved.saturating_sub(pages.free) + per_pool * cores.len() as u64,
            pages.folder.join("nr_hugepages").display()
        ));
    }
    best
}

#[cfg(test)]
mod tests {
    use tiderace_config::Overrides;

    use super::*;
    use crate::runtime::machine::tests::tree;

    /// For one core on node 0 and two on node 1. A pool takes 16 pages.
    fn choose_with(free: [u64; 2], hugepages: &str) -> (Vec<Pages>, String) {
        let top = tree(&[
            ("sys/devices/system/cpu/cpu1/node1/cpulist", "1-2"),
            ("sys/devices/system/cpu/cpu2/node1/cpulist", "1-2"),
            ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", &free[0].to_string()),
            ("sys/devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages", &free[1].to_string()),
            ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", &(free[0] + free[1]).to_string()),
        ]);
        let text = format!("runtime = {{ cores = '0-2', hugepages = '{hugepages}' }}");
        let config = tiderace_config::parse(&text, top.path(), &Overrides::default(), &[0, 1, 2]).unwrap();
        let mut notes = Vec::new();
        (choose(top.path(), &config.runtime, &mut notes), notes.join("\n"))
    }

    #[test]
    fn a_pool_takes_smaller_pages_on_its_node_before_hugepages_on_another() {
        let (pages, notes) = choose_with([64, 20], "try");
        assert_eq!(pages, [Pages::Hugetlb, Pages::Hugetlb, Pages::Transparent]);
        assert!(
            notes.starts_with("node 1 ") && notes.contains("write 32 to /sys/devices/system/node/node1/"),
            "{notes}"
        );
    }

    #[test]
    fn required_hugepages_come_from_another_node_with_a_warning() {
        let (pages, notes) = choose_with([64, 0], "require");
        assert_eq!(pages, [Pages::Hugetlb; 3]);
        assert!(notes.contains("data cores 1-2") && notes.contains("on another node"), "{notes}");
    }

    #[test]
    fn hugepages_are_tried_where_none_could_come_from_another_node() {
        for free in [[16, 32], [0, 0]] {
            assert_eq!(choose_with(free, "try"), (vec![Pages::Hugetlb; 3], String::new()));
        }
    }
}
