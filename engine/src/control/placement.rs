//! Which connection has which slot of which data core, and where the next one goes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tiderace_config::Port;
use tiderace_rdma::Placement;

use super::ids::ConnectionId;
use crate::data::MAX_CONNECTIONS;

struct CoreSlots {
    numa_node: Option<u32>,
    slots: Vec<Option<ConnectionId>>,
    vacant: Vec<u16>,
    /// Connections that carry I/O, or may be about to.
    load: usize,
    /// The same, for each peer address that has any.
    load_of_peer: BTreeMap<IpAddr, usize>,
}

impl CoreSlots {
    fn next_slot(&self) -> Option<u16> {
        let unused = u16::try_from(self.slots.len()).ok().filter(|&slot| slot < MAX_CONNECTIONS);
        self.vacant.last().copied().or(unused)
    }

    fn occupied(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }
}

pub(super) struct Placements {
    cores: Vec<CoreSlots>,
}

impl Placements {
    /// Takes the NUMA node of each core.
    pub fn new(numa_nodes: impl Iterator<Item = Option<u32>>) -> Self {
        let empty = |numa_node| CoreSlots {
            numa_node,
            slots: Vec::new(),
            vacant: Vec::new(),
            load: 0,
            load_of_peer: BTreeMap::new(),
        };
        Self { cores: numa_nodes.map(empty).collect() }
    }

    /// The cores that serve a port. By default, those on the card's NUMA node.
    pub fn cores_of(&self, port: &Port, numa_node: Option<u32>) -> Vec<usize> {
        let all = 0..self.cores.len();
        if let Some(cores) = &port.cores {
            return all.filter(|core| cores.contains(core)).collect();
        }
        let is_near = |&core: &usize| numa_node.is_some() && self.cores[core].numa_node == numa_node;
        let near: Vec<usize> = all.clone().filter(is_near).collect();
        if near.is_empty() { all.collect() } else { near }
    }

    pub fn free_slots(&self, cores: &[usize]) -> usize {
        cores.iter().map(|&core| usize::from(MAX_CONNECTIONS) - self.cores[core].occupied()).sum()
    }

    /// A free slot on the one of these cores that has least of this peer's load, and then least of all.
    ///
    /// By load alone, hosts that open their queues in step would each have all of theirs on one core.
    pub fn find(&self, cores: &[usize], peer: IpAddr) -> Option<Placement> {
        let free = cores.iter().filter_map(|&core| Some(Placement { core, slot: self.cores[core].next_slot()? }));
        free.min_by_key(|placement| {
            let core = &self.cores[placement.core];
            (core.load_of_peer.get(&peer), core.load)
        })
    }

    /// Takes the slot that [`Self::find`] has just given.
    pub fn occupy(&mut self, placement: Placement, id: ConnectionId, peer: IpAddr) {
        let core = &mut self.cores[placement.core];
        assert_eq!(core.next_slot(), Some(placement.slot), "no slot is taken or freed between finding and occupying");
        if core.vacant.pop().is_none() {
            core.slots.push(None);
        }
        core.slots[usize::from(placement.slot)] = Some(id);
        core.load += 1;
        *core.load_of_peer.entry(peer).or_default() += 1;
    }

    pub fn reduce_load(&mut self, core: usize, peer: IpAddr) {
        let core = &mut self.cores[core];
        core.load -= 1;
        if let Some(load @ 2..) = core.load_of_peer.remove(&peer) {
            core.load_of_peer.insert(peer, load - 1);
        }
    }

    pub fn vacate(&mut self, placement: Placement) {
        let core = &mut self.cores[placement.core];
        core.slots[usize::from(placement.slot)] = None;
        core.vacant.push(placement.slot);
    }

    pub fn occupant(&self, core: usize, slot: u16) -> ConnectionId {
        self.cores[core].slots[usize::from(slot)].expect("a core speaks only of connections that it has")
    }

    /// How many of a core's slots have ever been used.
    pub fn slot_count(&self, core: usize) -> usize {
        self.cores[core].slots.len()
    }
}
