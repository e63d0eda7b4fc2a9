//! Whether the cores are well placed: apart from each other, and near the cards that they serve.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use tiderace_config::{Config, Machine, Port, default_control_cores, format_cpus};

use super::Finding;

/// More than a VLAN on a bridge on a bond needs.
const MAX_STACKED_INTERFACES: usize = 8;

pub(super) struct Placement<'a> {
    pub config: &'a Config,
    pub machine: &'a Machine,
    pub allowed_cpus: &'a [usize],
    /// Each address of the machine, with its interface.
    pub addresses: &'a [(IpAddr, String)],
    /// `/`, except in tests.
    pub top: &'a Path,
}

/// An RDMA device on a NUMA node that is known and has CPUs.
struct Card {
    name: String,
    node: u32,
}

fn names_in(folder: PathBuf) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

impl Placement<'_> {
    pub fn examine(&self) -> Vec<Finding> {
        let runtime = &self.config.runtime;
        let cards = self.cards();
        let mut findings = vec![Finding::ok("cores", self.machine.format_cores(runtime))];
        findings.extend(self.crowded_data_cores());
        findings.extend(self.control_on_data_cores());
        for card in &cards {
            findings.push(self.cores_near(card));
        }
        for port in &self.config.ports {
            let its_cards = cards.iter().filter(|card| self.listens_on(port, card));
            findings.extend(its_cards.filter_map(|card| self.far_cores(port, card)));
        }
        findings
    }

    fn crowded_data_cores(&self) -> Vec<Finding> {
        let mut apart = Vec::new();
        let mut clashes = BTreeSet::new();
        for &cpu in &self.config.runtime.cores {
            match apart.iter().find(|&&other| self.machine.shares_a_core(cpu, &[other])) {
                Some(&other) => _ = clashes.insert((other, cpu)),
                None => apart.push(cpu),
            }
        }
        let fix = format!("set cores = \"{}\" under [runtime], or choose other physical cores", format_cpus(&apart));
        let describe = |(first, second)| {
            if first == second {
                format!("CPU {first} has more than one data core, and they take turns on it")
            } else {
                format!("data cores {first} and {second} are SMT siblings, and share one physical core")
            }
        };
        clashes.into_iter().map(|clash| Finding::warn("cores", describe(clash), fix.clone())).collect()
    }

    fn control_on_data_cores(&self) -> Option<Finding> {
        let runtime = &self.config.runtime;
        let shared = Vec::from_iter(runtime.control_cores.iter().copied().filter(|cpu| runtime.cores.contains(cpu)));
        let free = default_control_cores(self.machine, self.allowed_cpus, &runtime.cores);
        if shared.is_empty() || free.iter().any(|cpu| runtime.cores.contains(cpu)) {
            return None;
        }
        let free = format_cpus(&free);
        let found = format!(
            "control_cores has the CPUs of data cores {}, while these CPUs are free: {free}",
            format_cpus(&shared)
        );
        Some(Finding::warn(
            "cores",
            found,
            format!("set control_cores = \"{free}\" under [runtime], or remove that key"),
        ))
    }

    fn cards(&self) -> Vec<Card> {
        let folder = self.top.join("sys/class/infiniband");
        let card = |name: String| {
            let node = fs::read_to_string(folder.join(&name).join("device/numa_node")).ok()?.trim().parse().ok()?;
            self.machine.cpus.values().any(|cpu| cpu.node == node).then_some(Card { name, node })
        };
        names_in(folder.clone()).into_iter().filter_map(card).collect()
    }

    /// Those of `cpus` that are on the card's node, if any is.
    fn near(&self, card: &Card, cpus: &[usize]) -> Option<String> {
        self.machine.by_node(cpus).get(&card.node).map(|cpus| format_cpus(cpus))
    }

    fn cpus_of_node(&self, card: &Card) -> String {
        self.near(card, &Vec::from_iter(self.machine.cpus.keys().copied())).unwrap_or_default()
    }

    fn cores_near(&self, card: &Card) -> Finding {
        let found = |cores: &str| format!("{} is on node {}; data cores there: {cores}", card.name, card.node);
        if let Some(cores) = self.near(card, &self.config.runtime.cores) {
            return Finding::ok("numa", found(&cores));
        }
        let fix = format!("tiderace serve --cores {}  # or some of them, as `cores`", self.cpus_of_node(card));
        Finding::warn("numa", found("none"), fix)
    }

    fn listens_on(&self, port: &Port, card: &Card) -> bool {
        let mut addresses = port.listeners.iter().filter(|it| it.scheme.is_rdma()).map(|it| it.address.ip());
        addresses.any(|address| {
            let mut interfaces = self.addresses.iter().filter(|(it, _)| *it == address);
            address.is_unspecified() || interfaces.any(|(_, name)| self.leads_to(name, card, MAX_STACKED_INTERFACES))
        })
    }

    /// Whether an interface is the card's, or is stacked on one that is.
    fn leads_to(&self, interface: &str, card: &Card, depth: usize) -> bool {
        // An address with a label is listed under `eth0:label`.
        let folder = self.top.join("sys/class/net").join(interface.split(':').next().unwrap_or(interface));
        if folder.join("device/infiniband").join(&card.name).exists() {
            return true;
        }
        let names = names_in(folder);
        let mut lower = names.iter().filter_map(|name| name.strip_prefix("lower_"));
        depth > 0 && lower.any(|interface| self.leads_to(interface, card, depth - 1))
    }

    /// A port that names no cores uses those on each card's node.
    fn far_cores(&self, port: &Port, card: &Card) -> Option<Finding> {
        let data_cores = &self.config.runtime.cores;
        let cpus = port.cores.as_ref()?.iter().map(|&index| data_cores[index]);
        let far = Vec::from_iter(cpus.filter(|&cpu| self.machine.node_of(cpu) != card.node));
        if far.is_empty() {
            return None;
        }
        let Card { name, node } = card;
        let far = self.machine.format_by_node(&far);
        let found = format!("port {} uses data cores {far}, but its card {name} is on node {node}", port.name);
        let remove = format!("remove cores from [ports.{}]", port.name);
        let fix = match self.near(card, data_cores) {
            Some(near) => format!("{remove}, and that card's connections go to {near}"),
            None => format!("{remove}, and add some of {} to cores under [runtime]", self.cpus_of_node(card)),
        };
        Some(Finding::warn("numa", found, fix))
    }
}

#[cfg(test)]
mod tests {
    use tiderace_config::{Cpu, Overrides};

    use super::*;

    /// CPUs 0-3 and their siblings 8-11 are node 0, and the others node 1. Each node has a card.
    fn complaints_within(allowed_cpus: &[usize], text: &str) -> Vec<String> {
        let top = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("sys/class/infiniband/mlx5_0/device/numa_node", "0\n"),
            ("sys/class/infiniband/mlx5_1/device/numa_node", "1\n"),
            ("sys/class/infiniband/nowhere/device/numa_node", "-1\n"),
            ("sys/class/net/ens0/device/infiniband/mlx5_0/node_type", ""),
            ("sys/class/net/ens1/device/infiniband/mlx5_1/node_type", ""),
            ("sys/class/net/bond0/lower_ens1", ""),
            ("sys/class/net/bond0.7/lower_bond0", ""),
        ] {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let cpus = (0..16).map(|cpu| (cpu, Cpu { node: u32::from(cpu % 8 >= 4), physical_core: cpu % 8 })).collect();
        let overrides = Overrides { machine: Machine { cpus, ..Machine::default() }, ..Overrides::default() };
        let config = &tiderace_config::parse(text, top.path(), &overrides, allowed_cpus).unwrap();
        let addresses = &[([192, 0, 2, 1].into(), "ens0:a".into()), ([192, 0, 2, 2].into(), "bond0.7".into())];
        let placement = Placement { config, machine: &overrides.machine, allowed_cpus, addresses, top: top.path() };
        placement.examine().into_iter().filter_map(|it| Some(format!("{} | {}", it.found, it.fix?))).collect()
    }

    fn complaints(text: &str) -> Vec<String> {
        complaints_within(&Vec::from_iter(0..16), text)
    }

    #[track_caller]
    fn assert_one_complaint(text: &str, parts: &[&str]) {
        let lines = complaints(text);
        assert!(lines.len() == 1 && parts.iter().all(|part| lines[0].contains(part)), "{lines:#?}");
    }

    fn port(url: &str, cores: &str) -> String {
        format!("ports.a = {{ listen = '{url}', cores = '{cores}' }}")
    }

    #[test]
    fn the_default_and_a_port_near_its_card_are_well_placed() {
        for text in ["listen = 'iser://0.0.0.0'", &port("iser://192.0.2.1", "11"), &port("iscsi://192.0.2.1", "15")] {
            assert_eq!(complaints(text), [""; 0], "{text}");
        }
    }

    #[test]
    fn a_port_with_cores_far_from_its_card_is_named() {
        let fix = "| remove cores from [ports.a]";
        assert_one_complaint(&port("iser://192.0.2.1", "11,15"), &["cores 15 on node 1", "mlx5_0", fix, "go to 11"]);
        assert_one_complaint(&port("nvme+rdma://192.0.2.2", "11"), &["mlx5_1 is on node 1", fix, "go to 15"]);
        assert_one_complaint(&port("iser://0.0.0.0", "11"), &["mlx5_1 is on node 1", fix]);
    }

    #[test]
    fn a_card_with_no_data_core_on_its_node_is_named() {
        assert_one_complaint("runtime.cores = '2-3'", &["mlx5_1 is on node 1", "| tiderace serve --cores 4-7,12-15"]);
        let lines = complaints(&format!("runtime.cores = '3'\n{}", port("iser://192.0.2.2", "3")));
        assert!(lines.len() == 2 && lines[1].contains("add some of 4-7,12-15"), "{lines:#?}");
    }

    #[test]
    fn data_cores_on_one_cpu_or_one_physical_core_are_named() {
        assert_one_complaint("runtime.cores = '3,3,3,7'", &["CPU 3 has more than one", "| set cores = \"3,7\""]);
        assert_one_complaint("runtime.cores = '3,7,15'", &["7 and 15 are SMT siblings", "| set cores = \"3,7\""]);
    }

    #[test]
    fn control_cores_on_data_cores_are_named_only_while_other_cpus_are_free() {
        let text = "runtime = { cores = '3-4', control_cores = '3' }";
        assert_one_complaint(text, &["data cores 3,", "| set control_cores = \"0-2,5-10,13-15\""]);
        assert_eq!(complaints_within(&[3, 4], text), [""; 0]);
    }
}
