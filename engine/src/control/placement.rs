//! Which connection has which slot of which data core, and where the next one goes.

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
}

impl CoreSlots {
    fn next_slot(&self) -> Option<u16> {
        let unused = u16::try_from(self.slots.len()).ok().filter(|&slot| slot < MAX_CONNECTIONS);
        self.vacant.last().copied().or(unused)
    }
}

pub(super) struct Placements {
    cores: Vec<CoreSlots>,
}

impl Placements {
    /// Takes the NUMA node of each core.
    pub fn new(numa_nodes: impl Iterator<Item = Option<u32>>) -> Self {
        let empty = |numa_node| CoreSlots { numa_node, slots: Vec::new(), vacant: Vec::new(), load: 0 };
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

    /// A free slot on the least loaded of these cores.
    pub fn find(&self, cores: &[usize]) -> Option<Placement> {
        let free = cores.iter().filter_map(|&core| Some(Placement { core, slot: self.cores[core].next_slot()? }));
        free.min_by_key(|placement| self.cores[placement.core].load)
    }

    /// Takes the slot that [`Self::find`] has just given.
    pub fn occupy(&mut self, placement: Placement, id: ConnectionId) {
        let core = &mut self.cores[placement.core];
        assert_eq!(core.next_slot(), Some(placement.slot), "no slot is taken or freed between finding and occupying");
        if core.vacant.pop().is_none() {
            core.slots.push(None);
        }
        core.slots[usize::from(placement.slot)] = Some(id);
        core.load += 1;
    }

    pub fn reduce_load(&mut self, core: usize) {
        self.cores[core].load -= 1;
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
