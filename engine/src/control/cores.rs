//! What the control core keeps for each data core.

use tiderace_rdma::Verbs;
use tiderace_reactor::Span;

use super::connections::ConnectionId;
use crate::data::{CoreHandle, MAX_CONNECTIONS, Report, ToCore};

pub struct CoreSetup<V: Verbs> {
    pub handle: CoreHandle<V>,
    pub numa_node: Option<u32>,
    pub pool: Span,
}

pub(super) struct Core<V: Verbs> {
    pub handle: CoreHandle<V>,
    pub numa_node: Option<u32>,
    slots: Vec<Option<ConnectionId>>,
    vacant: Vec<u16>,
    /// Connections that carry I/O, or may be about to.
    pub load: usize,
    /// The last that the core has sent.
    pub report: Box<Report>,
    pub report_pending: bool,
}

impl<V: Verbs> Core<V> {
    pub fn new(CoreSetup { handle, numa_node, .. }: CoreSetup<V>) -> Self {
        let report = Report::blank(0, 0);
        Self { handle, numa_node, slots: Vec::new(), vacant: Vec::new(), load: 0, report, report_pending: false }
    }

    pub fn send(&mut self, message: ToCore<V>) {
        self.handle.to_core.send(message);
    }

    pub fn has_room(&self) -> bool {
        !self.vacant.is_empty() || self.slots.len() < MAX_CONNECTIONS.into()
    }

    pub fn occupy(&mut self, id: ConnectionId) -> u16 {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            u16::try_from(self.slots.len() - 1).expect("`has_room` keeps the slots few")
        });
        self.slots[usize::from(slot)] = Some(id);
        slot
    }

    pub fn vacate(&mut self, slot: u16) {
        self.slots[usize::from(slot)] = None;
        self.vacant.push(slot);
    }

    pub fn occupant(&self, slot: u16) -> ConnectionId {
        self.slots[usize::from(slot)].expect("a core speaks only of connections that it has")
    }

    /// A core that has not answered the last request is not sent another.
    pub fn ask_for_report(&mut self, volumes: usize) {
        if !std::mem::replace(&mut self.report_pending, true) {
            self.send(ToCore::Report(Report::blank(volumes, self.slots.len())));
        }
    }

    pub fn take_report(&mut self, report: Box<Report>) {
        (self.report, self.report_pending) = (report, false);
    }
}
