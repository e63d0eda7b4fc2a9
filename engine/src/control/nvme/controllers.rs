//! Which queues make up which controller, and what passes between them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use tiderace_bdev::{CommandHandle, ControlReply};
use tiderace_config::MAX_GATEWAYS;
use tiderace_nvme::{Answer, Change, Command, Controller, Namespace, Reply, Status, Subsystem};
use tiderace_nvmf::Notice;
use tiderace_reactor::{Cause, Time};

use super::association::{Association, ControllerId, Origin};
use super::outbox::{Outbox, Output};
use crate::control::access::Arrival;
use crate::control::core_reports::CORES_ANSWER_WITHIN;
use crate::control::ids::ConnectionId;
use crate::control::volumes::{ChangeRequest, Requester, VolumeChange};

/// Higher ids are reserved.
const LAST_CONTROLLER_ID: ControllerId = 0xffef;

pub(in crate::control) struct AdminCommand {
    pub from: ConnectionId,
    pub handle: CommandHandle,
    pub command: Command,
    pub host_bytes: u32,
}

/// An admin command that changes the policies of several volumes.
struct PolicyCommand {
    unanswered_volumes: usize,
    /// Of the first that has failed.
    status: Status,
}

/// The answer to an admin queue's Connect, or to the end of its authentication.
struct HeldConnect {
    handle: CommandHandle,
    reply: Reply,
    /// The queues of the host's older controllers that have yet to abort their writes.
    old_queues: Vec<ConnectionId>,
}

#[derive(Default)]
pub(in crate::control) struct Controllers {
    all: BTreeMap<ControllerId, Association>,
    /// The controller of each admin and I/O queue.
    members: BTreeMap<ConnectionId, ControllerId>,
    last_id: ControllerId,
    /// In a group. A host refuses two controllers of one subsystem that have the same id.
    gateway_number: Option<u16>,
    /// By admin queue.
    held_connects: BTreeMap<ConnectionId, HeldConnect>,
    /// By admin queue, and the tag of the command's handle.
    policy_commands: BTreeMap<(ConnectionId, u64), PolicyCommand>,
    /// They wait for the cores' counters, until this time at most.
    health_requests: Vec<AdminCommand>,
    counters_deadline: Option<Time>,
    is_stopping: bool,
    outbox: Outbox,
}

impl Controllers {
    pub fn next_output(&mut self) -> Option<Output> {
        self.outbox.next()
    }

    pub(super) fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn is_member(&self, id: ConnectionId) -> bool {
        self.members.contains_key(&id)
    }

    pub(super) fn association(&self, id: ControllerId) -> Option<&Association> {
        self.all.get(&id)
    }

    fn association_of(&mut self, member: ConnectionId) -> Option<&mut Association> {
        self.all.get_mut(self.members.get(&member)?)
    }

    /// `None` unless this is an admin queue.
    pub fn controller(&self, admin: ConnectionId) -> Option<&Controller> {
        let association = &self.all[self.members.get(&admin)?];
        (association.admin == admin).then_some(&association.controller)
    }

    pub fn controller_mut(&mut self, admin: ConnectionId) -> Option<&mut Controller> {
        let association = self.association_of(admin)?;
        (association.admin == admin).then_some(&mut association.controller)
    }

    /// The I/O queues of the controller that this one belongs to. None for any other connection.
    pub fn io_queues_beside(&self, queue: ConnectionId) -> impl Iterator<Item = ConnectionId> {
        let association = self.members.get(&queue).and_then(|id| self.all.get(id));
        association.filter(|association| association.admin != queue).into_iter().flat_map(Association::io_queues)
    }

    /// In turn, so that a late Connect of a lost controller's queue finds nothing to join.
    pub(super) fn next_id(&mut self) -> Option<ControllerId> {
        const IDS_OF_A_GATEWAY: ControllerId = LAST_CONTROLLER_ID / MAX_GATEWAYS;
        let (first, last) = match self.gateway_number.map(|number| number % MAX_GATEWAYS * IDS_OF_A_GATEWAY) {
            Some(below) => (below + 1, below + IDS_OF_A_GATEWAY),
            None => (1, LAST_CONTROLLER_ID),
        };
        let used = self.last_id.clamp(first - 1, last);
        let mut ids = (used + 1..=last).chain(first..=used);
        self.last_id = ids.find(|id| !self.all.contains_key(id))?;
        Some(self.last_id)
    }

    pub fn set_gateway_number(&mut self, number: Option<u16>) {
        self.gateway_number = number;
    }

    pub fn last_id(&self) -> ControllerId {
        self.last_id
    }

    /// Goes on from another process.
    pub fn skip_ids_to(&mut self, last_id: ControllerId) {
        self.last_id = last_id.min(LAST_CONTROLLER_ID);
    }

    pub(super) fn insert(&mut self, id: ControllerId, association: Association) {
        self.members.insert(association.admin, id);
        self.all.insert(id, association);
    }

    pub(super) fn add_queue(&mut self, id: ControllerId, queue: u16, connection: ConnectionId) {
        if let Some(association) = self.all.get_mut(&id) {
            association.add_queue(queue, connection);
            self.members.insert(connection, id);
        }
    }

    /// Answers a queue's Connect. That of an admin queue is held until no write is open on the controllers that its
    /// host had at this listener.
    ///
    /// Those stay, since a host may have several. But if it has lost them, it is about to send those writes again.
    pub fn answer_connect(&mut self, queue: ConnectionId, handle: CommandHandle, reply: Reply) {
        let new = &self.all[&self.members[&queue]];
        if new.admin != queue {
            self.outbox.reply(queue, handle, reply);
            return;
        }
        let is_older = |other: &&Association| other.is_sibling_of(new) && other.origin.listener == new.origin.listener;
        let old_queues: Vec<_> = self.all.values().filter(is_older).flat_map(Association::io_queues).collect();
        for &old_queue in &old_queues {
            self.outbox.notify(old_queue, Notice::AbortWrites(queue));
        }
        self.held_connects.insert(queue, HeldConnect { handle, reply, old_queues });
    }

    /// An old controller's queue has aborted its writes, for this admin queue's Connect.
    pub fn old_writes_aborted(&mut self, old_queue: ConnectionId, admin: ConnectionId) {
        if let Some(held) = self.held_connects.get_mut(&admin) {
            held.old_queues.retain(|&other| other != old_queue);
        }
    }

    /// Answers the admin Connects that need wait no longer. `is_delayed` says whether one has something else to wait for.
    pub fn release_connects(&mut self, is_delayed: impl Fn(ConnectionId) -> bool) {
        let is_free = |admin: &ConnectionId, held: &mut HeldConnect| held.old_queues.is_empty() && !is_delayed(*admin);
        for (admin, held) in self.held_connects.extract_if(.., is_free) {
            self.outbox.reply(admin, held.handle, held.reply);
        }
    }

    /// Linux 6.1 opens all of its connections before it sends a Connect or a keep-alive, so each is a sign of life.
    pub fn note_arrival(&mut self, arrival: &Arrival) {
        let origin = Origin::of(arrival);
        for association in self.all.values().filter(|other| other.origin == origin && other.awaits_io_queues()) {
            self.outbox.notify(association.admin, Notice::KeepAlive(association.controller.keep_alive()));
        }
    }

    pub fn needs_counters(&self, admin: &AdminCommand) -> bool {
        self.members.get(&admin.from).is_some_and(|id| self.all[id].controller.needs_counters(&admin.command))
    }

    pub fn wait_for_counters(&mut self, admin: AdminCommand, now: Time) {
        self.health_requests.push(admin);
        self.counters_deadline.get_or_insert(now + CORES_ANSWER_WITHIN);
    }

    /// The commands that have their counters, or wait for them no longer.
    pub fn take_health_requests(&mut self, have_counters: bool, now: Time) -> Vec<AdminCommand> {
        if !have_counters && now < self.next_deadline() {
            return Vec::new();
        }
        self.counters_deadline = None;
        std::mem::take(&mut self.health_requests)
    }

    pub fn next_deadline(&self) -> Time {
        self.counters_deadline.unwrap_or(Time::NEVER)
    }

    pub fn execute(&mut self, admin: &AdminCommand, view: &impl Subsystem) {
        let &AdminCommand { from, handle, ref command, host_bytes } = admin;
        let Some(&id) = self.members.get(&from) else { return };
        let Some(association) = self.all.get_mut(&id) else { return };
        match association.controller.execute(handle, command, host_bytes, view) {
            Answer::Now(reply) => self.outbox.reply(from, handle, reply),
            Answer::Later => {}
            Answer::Abort { queue, id } => association.begin_abort(handle, queue, id, &mut self.outbox),
            Answer::Persist { volumes, .. } if volumes.is_empty() => {
                self.outbox.reply(from, handle, Status::SUCCESS.into());
            }
            Answer::Persist { volumes, persists } => {
                let command = PolicyCommand { unanswered_volumes: volumes.len(), status: Status::SUCCESS };
                self.policy_commands.insert((from, handle.tag()), command);
                for volume in volumes {
                    let request = ChangeRequest {
                        requester: Requester::Admin { queue: from, handle },
                        from,
                        caller: association.controller.namespaces().caller().clone(),
                        change: tiderace_bdev::Change::Reservations(tiderace_bdev::Request::Persist(persists)),
                    };
                    self.outbox.push(Output::ChangePolicy(volume, request));
                }
            }
        }
        self.carry_out_changes(id);
    }

    /// One of the volumes of an admin command has had its change made or refused.
    pub fn policy_changed(&mut self, queue: ConnectionId, handle: CommandHandle, reply: ControlReply) {
        let Entry::Occupied(mut entry) = self.policy_commands.entry((queue, handle.tag())) else { return };
        let command = entry.get_mut();
        command.unanswered_volumes -= 1;
        if let Err(failure) = reply
            && command.status == Status::SUCCESS
        {
            command.status = failure.into();
        }
        if command.unanswered_volumes == 0 {
            self.outbox.reply(queue, handle, entry.remove().status.into());
        }
    }

    /// An I/O queue has answered an Abort command.
    pub fn abort_ended(&mut self, queue: ConnectionId, handle: CommandHandle, has_aborted: bool) {
        if let Some(association) = self.members.get(&queue).and_then(|id| self.all.get_mut(id)) {
            association.end_abort(queue, handle, has_aborted, &mut self.outbox);
        }
    }

    /// The flush of a controller's shutdown has ended.
    pub fn flushed(&mut self, admin: ConnectionId, round: u64, is_durable: bool) {
        if let Some(association) = self.association_of(admin) {
            association.flushed(round, is_durable);
        }
    }

    fn carry_out_changes(&mut self, id: ControllerId) {
        let Some(association) = self.all.get_mut(&id) else { return };
        for change in association.controller.take_changes() {
            let association = self.all.get_mut(&id).expect("no change ends a controller");
            match change {
                Change::Answer(handle, reply) => self.outbox.notify(association.admin, Notice::Reply(handle, reply)),
                Change::KeepAlive(timeout) => association.notify_all(|| Notice::KeepAlive(timeout), &mut self.outbox),
                Change::QueuesGranted { wanted, granted } => {
                    self.outbox.push(Output::QueuesGranted { admin: association.admin, wanted, granted });
                }
                Change::Reset => association.reset(&mut self.outbox),
                Change::Shutdown => association.shut_down(&mut self.outbox),
                Change::Rediscovered(namespaces) => self.rediscovered(id, &namespaces),
            }
        }
        if let Some(association) = self.all.get_mut(&id) {
            association.flush_if_due(&mut self.outbox);
        }
    }

    fn rediscovered(&mut self, id: ControllerId, namespaces: &[u32]) {
        let this = &self.all[&id];
        let admin = this.admin;
        this.send_namespaces(&mut self.outbox);
        // Linux refuses the new disk on one path while another still has the old one, and does not try again unasked.
        let siblings = self.all.iter().filter(|&(&other, association)| other != id && association.is_sibling_of(this));
        for sibling in Vec::from_iter(siblings.map(|(&other, _)| other)) {
            self.tell(sibling, |controller| controller.announce(namespaces));
        }
        self.outbox.push(Output::Rediscovered(admin));
    }

    /// Gives an admin queue's controller the namespaces of a new config. `hold` is called if they differ.
    ///
    /// An error says why the admin queue must close.
    pub fn set_namespaces(
        &mut self,
        admin: ConnectionId,
        namespaces: Vec<Namespace>,
        hold: impl FnOnce(&mut Controller),
    ) -> Result<(), &'static str> {
        let Some(controller) = self.controller_mut(admin) else { return Ok(()) };
        let Some(successor) = controller.namespaces().successor(namespaces) else { return Ok(()) };
        let has_room = controller.set_namespaces(successor);
        if has_room {
            hold(controller);
        }
        let id = self.members[&admin];
        if !has_room {
            self.all[&id].close_io_queues(&mut self.outbox);
            return Err("it has more namespaces than its host has made room for");
        }
        self.all[&id].send_namespaces(&mut self.outbox);
        self.carry_out_changes(id);
        Ok(())
    }

    pub fn volume_changed(&mut self, change: &VolumeChange) {
        self.tell_all(|controller| match change {
            VolumeChange::Returned(volume) => controller.volume_changed(*volume),
            VolumeChange::PathsChanged(volume) => controller.paths_changed(*volume),
            VolumeChange::Policy(volume, event) => controller.notify_event(*volume, event),
        });
    }

    pub fn listings_changed(&mut self) {
        self.tell_all(Controller::listings_changed);
    }

    fn tell_all(&mut self, event: impl Fn(&mut Controller)) {
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.tell(id, &event);
        }
    }

    fn tell(&mut self, id: ControllerId, event: impl Fn(&mut Controller)) {
        if let Some(association) = self.all.get_mut(&id) {
            event(&mut association.controller);
            self.carry_out_changes(id);
        }
    }

    /// A connection's core has dropped its commands.
    pub fn connection_left(&mut self, connection: ConnectionId, cause: Cause) {
        self.held_connects.remove(&connection);
        for held in self.held_connects.values_mut() {
            held.old_queues.retain(|&other| other != connection);
        }
        let Some(id) = self.members.remove(&connection) else { return };
        let Some(association) = self.all.get_mut(&id) else { return };
        let admin = association.admin;
        if connection == admin {
            association.close_io_queues(&mut self.outbox);
            for queue in association.io_queues() {
                self.members.remove(&queue);
            }
            self.all.remove(&id);
            self.health_requests.retain(|request| request.from != admin);
            return;
        }
        association.remove_queue(connection, &mut self.outbox);
        let was_last = !association.has_io_queues();
        self.carry_out_changes(id);
        // A host closes its I/O queues before it shuts the controller down.
        if !cause.is_routine() {
            self.outbox.push(Output::Close(admin, Cause::SessionEnded));
        } else if was_last && self.is_stopping {
            self.outbox.push(Output::Close(admin, Cause::Shutdown));
        }
    }

    /// From now on, an admin queue stays only while its controller has I/O queues.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        for association in self.all.values().filter(|association| !association.has_io_queues()) {
            self.outbox.push(Output::Close(association.admin, Cause::Shutdown));
        }
    }
}
