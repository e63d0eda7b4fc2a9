//! An association: one controller, with the connections of its admin queue and its I/O queues.

use std::collections::BTreeMap;
use std::net::IpAddr;

use tiderace_bdev::CommandHandle;
use tiderace_nvme::{Connect, Controller, Status};
use tiderace_nvmf::Notice;
use tiderace_reactor::Cause;

use super::outbox::{Outbox, Output};
use crate::control::access::Arrival;
use crate::control::connections::Connection;
use crate::control::ids::ConnectionId;

pub(super) type ControllerId = u16;

/// All queues of a controller must have the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub listener: usize,
    peer: IpAddr,
}

impl Origin {
    pub fn of(arrival: &Arrival) -> Self {
        Self { listener: arrival.listener, peer: arrival.peer.ip() }
    }
}

/// An Abort command that an I/O queue has yet to answer.
struct Abort {
    handle: CommandHandle,
    queue: ConnectionId,
}

pub(super) struct Association {
    pub controller: Controller,
    pub admin: ConnectionId,
    pub origin: Origin,
    /// Its slot. `None` for discovery.
    pub target: Option<u16>,
    host: String,
    /// The owners of the secrets that the admin queue has shown.
    proven: Vec<String>,
    /// By queue id, until their cores have dropped their commands.
    queues: BTreeMap<u16, ConnectionId>,
    aborts: Vec<Abort>,
    /// Its shutdown waits for the I/O queues to close.
    is_flush_due: bool,
    /// Counts resets and shutdowns, so that an earlier one's flush completes no later one.
    round: u64,
}

impl Association {
    pub fn new(controller: Controller, admin: &Connection, connect: &Connect) -> Self {
        Self {
            controller,
            admin: admin.id(),
            origin: Origin::of(admin.arrival()),
            target: admin.target(),
            host: connect.host.clone(),
            proven: admin.proven().to_vec(),
            queues: BTreeMap::new(),
            aborts: Vec::new(),
            is_flush_due: false,
            round: 0,
        }
    }

    /// Whether both join the same host to the same subsystem.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        self.host == other.host && self.controller.shares_host_and_subsystem(&other.controller)
    }

    /// Whether an I/O queue's Connect comes from the host that made this controller.
    pub fn belongs_to(&self, connection: &Connection, connect: &Connect) -> bool {
        self.host == connect.host
            && self.proven == connection.proven()
            && self.controller.belongs_to(connect)
            && self.origin == Origin::of(connection.arrival())
    }

    pub fn io_queues(&self) -> impl Iterator<Item = ConnectionId> {
        self.queues.values().copied()
    }

    pub fn has_io_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn has_queue(&self, queue: u16) -> bool {
        self.queues.contains_key(&queue)
    }

    /// Whether it is enabled, and has no I/O queue yet.
    pub fn awaits_io_queues(&self) -> bool {
        self.controller.takes_queue(1) && self.queues.is_empty()
    }

    pub fn add_queue(&mut self, queue: u16, connection: ConnectionId) {
        self.queues.insert(queue, connection);
        self.controller.set_open_queues(self.queues.len());
    }

    pub fn remove_queue(&mut self, connection: ConnectionId, outbox: &mut Outbox) {
        self.queues.retain(|_, other| *other != connection);
        self.controller.set_open_queues(self.queues.len());
        for abort in self.aborts.extract_if(.., |abort| abort.queue == connection) {
            outbox.reply(self.admin, abort.handle, Controller::abort_reply(false));
        }
    }

    pub fn close_io_queues(&self, outbox: &mut Outbox) {
        for queue in self.io_queues() {
            outbox.push(Output::Close(queue, Cause::SessionEnded));
        }
    }

    pub fn notify_all(&self, notice: impl Fn() -> Notice, outbox: &mut Outbox) {
        for queue in self.io_queues().chain([self.admin]) {
            outbox.notify(queue, notice());
        }
    }

    /// Tells each queue which namespaces take I/O.
    pub fn send_namespaces(&self, outbox: &mut Outbox) {
        let namespaces = self.controller.usable_namespaces();
        self.notify_all(|| Notice::Namespaces(namespaces.clone()), outbox);
    }

    /// `handle` is that of the Abort command.
    pub fn begin_abort(&mut self, handle: CommandHandle, queue_id: u16, command_id: u16, outbox: &mut Outbox) {
        match self.queues.get(&queue_id) {
            None => outbox.reply(self.admin, handle, Controller::abort_reply(false)),
            Some(_) if self.aborts.len() == usize::from(Controller::MAX_ABORTS) => {
                outbox.reply(self.admin, handle, Status::TOO_MANY_ABORTS.into());
            }
            Some(&queue) => {
                self.aborts.push(Abort { handle, queue });
                outbox.notify(queue, Notice::Abort(handle, command_id));
            }
        }
    }

    pub fn end_abort(&mut self, queue: ConnectionId, handle: CommandHandle, has_aborted: bool, outbox: &mut Outbox) {
        for abort in self.aborts.extract_if(.., |abort| abort.queue == queue && abort.handle == handle) {
            outbox.reply(self.admin, abort.handle, Controller::abort_reply(has_aborted));
        }
    }

    pub fn reset(&mut self, outbox: &mut Outbox) {
        self.is_flush_due = false;
        self.round += 1;
        self.close_io_queues(outbox);
    }

    pub fn shut_down(&mut self, outbox: &mut Outbox) {
        self.reset(outbox);
        self.is_flush_due = true;
    }

    pub fn flush_if_due(&mut self, outbox: &mut Outbox) {
        if self.is_flush_due && self.queues.is_empty() {
            self.is_flush_due = false;
            outbox.notify(self.admin, Notice::Flush(self.round));
        }
    }

    pub fn flushed(&mut self, round: u64, is_durable: bool) {
        if round == self.round {
            self.controller.flushed(is_durable);
        }
    }
}
