//! The control core's part of NVMe: which queues make up which controller, and what passes between them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use tiderace_bdev::CommandHandle;
use tiderace_nvme::dhchap::Authentication;
use tiderace_nvme::{Answer, Change, Command, Connect, Controller, Fabric, Reply, Status};
use tiderace_nvmf::{self as nvmf, Request};
use tiderace_reactor::{Cause, Time};

use super::connections::{ConnectionId, Login};
use super::nvme_connect::WaitingJoin;
use super::nvme_view::View;
use super::policies::Asker;
use super::report::CORES_ANSWER_WITHIN;
use super::{Control, Platform};
use crate::data::Notice;

pub(super) type ControllerId = u16;

pub(super) struct NvmeLogin {
    pub fabric: Fabric,
    /// Over RDMA, the queue that its connection request named.
    pub requested_queue: Option<u16>,
    /// With its queue's id.
    pub member: Option<(ControllerId, u16)>,
    /// From its Connect on, with the controller id that it was given.
    pub connect: Option<Connect>,
    pub authentication: Authentication,
}

impl NvmeLogin {
    pub fn begin(fabric: Fabric, requested_queue: Option<u16>) -> Login {
        Login::Nvme(
            Self { fabric, requested_queue, member: None, connect: None, authentication: Authentication::default() }
                .into(),
        )
    }
}

/// A controller, with its connections.
pub(super) struct Association {
    pub controller: Controller,
    pub admin: ConnectionId,
    pub host: String,
    /// By queue id, until their cores have dropped their commands.
    pub queues: BTreeMap<u16, ConnectionId>,
    /// Abort commands, each with the I/O queue that has yet to answer.
    aborts: Vec<(CommandHandle, ConnectionId)>,
    /// Its shutdown waits for the I/O queues to close.
    flush_due: bool,
    /// Counts resets and shutdowns, so that an earlier one's flush completes no later one.
    round: u64,
    /// The answer to its Connect or to the end of its authentication, while these queues of the host's older controllers have yet to end their writes.
    pub held_connect: Option<(CommandHandle, Reply, Vec<ConnectionId>)>,
}

impl Association {
    pub fn new(controller: Controller, admin: ConnectionId, host: String) -> Self {
        Self {
            controller,
            admin,
            host,
            queues: BTreeMap::new(),
            aborts: Vec::new(),
            flush_due: false,
            round: 0,
            held_connect: None,
        }
    }

    fn connections(&self) -> Vec<ConnectionId> {
        self.queues.values().copied().chain([self.admin]).collect()
    }
}

struct AdminCommand {
    from: ConnectionId,
    handle: CommandHandle,
    command: Command,
    host_bytes: u32,
}

/// An admin command that changes the policies of several volumes.
struct Tally {
    unanswered: usize,
    /// Of the first that has failed.
    status: Status,
}

#[derive(Default)]
pub(super) struct Controllers {
    pub all: BTreeMap<ControllerId, Association>,
    pub last_id: ControllerId,
    pub waiting_joins: Vec<WaitingJoin>,
    /// By admin queue, and the tag of the command's handle.
    tallies: BTreeMap<(ConnectionId, u64), Tally>,
    /// Which listeners discovery last showed, and how often that has changed.
    listening: Vec<bool>,
    pub generation: u64,
    /// They wait for the cores' counters, until this time at most.
    health_requests: Vec<AdminCommand>,
    counters_due: Option<Time>,
}

impl<P: Platform> Control<P> {
    pub(super) fn membership(&self, id: ConnectionId) -> Option<(ControllerId, u16)> {
        let Login::Nvme(login) = &self.connections.get(&id)?.login else { return None };
        // A controller's id may have been given out again since.
        login.member.filter(|(controller, queue)| {
            let association = self.controllers.all.get(controller);
            association.is_some_and(|it| it.admin == id || it.queues.get(queue) == Some(&id))
        })
    }

    fn association(&mut self, id: ControllerId) -> &mut Association {
        self.controllers.all.get_mut(&id).expect("a member's controller exists")
    }

    pub(super) fn tell_queue(&mut self, id: ConnectionId, notice: nvmf::Notice) {
        self.notify(id, Notice::Nvme(Box::new(notice)));
    }

    pub(super) fn reply(&mut self, id: ConnectionId, handle: CommandHandle, reply: Reply) {
        self.tell_queue(id, nvmf::Notice::Reply(handle, Some(reply)));
    }

    pub(super) fn nvme_request(&mut self, id: ConnectionId, request: Request) {
        match (request, self.membership(id)) {
            (Request::Command { handle, command, data, .. }, _) if command.authenticates() => {
                self.authenticate_queue(id, handle, &command, &data)
            }
            (Request::Command { handle, command, data, .. }, None) => self.connect_queue(id, handle, &command, &data),
            (Request::Command { handle, command, host_bytes, .. }, Some((controller, _))) => {
                let admin = AdminCommand { from: id, handle, command, host_bytes };
                if !self.association(controller).controller.needs_counters(&command) {
                    return self.execute(&admin);
                }
                self.controllers.health_requests.push(admin);
                self.controllers.counters_due.get_or_insert(self.now + CORES_ANSWER_WITHIN);
                self.ask_for_reports();
            }
            (Request::Aborted(handle, aborted), Some((controller, _))) => {
                self.end_aborts(controller, |its| *its == (handle, id), aborted);
            }
            (Request::Flushed { round, durable }, Some((controller, _))) => {
                let association = self.association(controller);
                if association.round == round {
                    association.controller.flushed(durable);
                }
            }
            (Request::Fenced(admin), _) => self.release_connects(id, |its| its == admin),
            (Request::Digests { header, data }, _) => {
                self.record(id)
                    .negotiated
                    .extend([("header_digest", header.to_string()), ("data_digest", data.to_string())]);
            }
            (_, None) => {}
        }
    }

    fn execute(&mut self, &AdminCommand { from, handle, ref command, host_bytes }: &AdminCommand) {
        let Some((id, mut it)) = self.membership(from).and_then(|(id, _)| self.controllers.all.remove_entry(&id))
        else {
            return;
        };
        let view = View { control: self, arrival: &self.connections[&from].arrival, host: &it.host };
        match it.controller.execute(handle, command, host_bytes, &view) {
            Answer::Now(reply) => self.reply(from, handle, reply),
            Answer::Persist { volumes, .. } if volumes.is_empty() => self.reply(from, handle, Status::SUCCESS.into()),
            Answer::Persist { volumes, persists } => {
                let change = tiderace_bdev::Change::Reservations(tiderace_bdev::Request::Persist(persists));
                let caller = it.controller.namespaces().caller();
                let tally = Tally { unanswered: volumes.len(), status: Status::SUCCESS };
                self.controllers.tallies.insert((from, handle.tag()), tally);
                for volume in volumes {
                    self.change_policy(
                        volume,
                        from,
                        caller.clone(),
                        change.clone(),
                        Asker::Admin { queue: from, handle },
                    );
                }
            }
            Answer::Later => {}
            Answer::Abort { queue, id } => match it.queues.get(&queue) {
                None => self.reply(from, handle, Controller::abort_reply(false)),
                Some(_) if it.aborts.len() == usize::from(Controller::MAX_ABORTS) => {
                    self.reply(from, handle, Status::TOO_MANY_ABORTS.into());
                }
                Some(&connection) => {
                    it.aborts.push((handle, connection));
                    self.tell_queue(connection, nvmf::Notice::Abort(handle, id));
                }
            },
        }
        self.controllers.all.insert(id, it);
        self.carry_out_changes(id);
    }

    /// One of the volumes of an admin command has had its change made or refused.
    pub(super) fn policy_changed_for(&mut self, queue: ConnectionId, handle: CommandHandle, status: Status) {
        let Entry::Occupied(mut entry) = self.controllers.tallies.entry((queue, handle.tag())) else { return };
        let tally = entry.get_mut();
        tally.unanswered -= 1;
        if tally.status == Status::SUCCESS {
            tally.status = status;
        }
        if tally.unanswered == 0 {
            let status = entry.remove().status;
            self.reply(queue, handle, status.into());
        }
    }

    fn end_aborts(&mut self, id: ControllerId, chosen: impl Fn(&(CommandHandle, ConnectionId)) -> bool, aborted: bool) {
        let association = self.association(id);
        let (admin, ended) = (association.admin, Vec::from_iter(association.aborts.extract_if(.., |its| chosen(its))));
        ended.into_iter().for_each(|(handle, _)| self.reply(admin, handle, Controller::abort_reply(aborted)));
    }

    pub(super) fn close_queues(&mut self, queues: Vec<ConnectionId>) {
        queues.into_iter().for_each(|queue| self.close(queue, Cause::SessionEnded));
    }

    pub(super) fn carry_out_changes(&mut self, id: ControllerId) {
        let admin = self.association(id).admin;
        for change in self.association(id).controller.take_changes() {
            match change {
                Change::Answer(handle, reply) => self.tell_queue(admin, nvmf::Notice::Reply(handle, reply)),
                Change::KeepAlive(timeout) => {
                    for queue in self.association(id).connections() {
                        self.tell_queue(queue, nvmf::Notice::KeepAlive(timeout));
                    }
                }
                Change::Rediscovered(namespaces) => self.rediscovered(id, &namespaces),
                Change::Reset | Change::Shutdown => {
                    let association = self.association(id);
                    (association.flush_due, association.round) =
                        (matches!(change, Change::Shutdown), association.round + 1);
                    let queues = association.queues.values().copied().collect();
                    self.close_queues(queues);
                }
            }
        }
        let association = self.association(id);
        if association.queues.is_empty() && std::mem::take(&mut association.flush_due) {
            let round = association.round;
            self.tell_queue(admin, nvmf::Notice::Flush(round));
        }
    }

    /// Tells each of a controller's queues which namespaces take I/O.
    pub(super) fn send_namespaces(&mut self, id: ControllerId) {
        let association = self.association(id);
        let namespaces = association.controller.usable_namespaces();
        for queue in association.connections() {
            self.tell_queue(queue, nvmf::Notice::Namespaces(namespaces.clone()));
        }
    }

    fn rediscovered(&mut self, id: ControllerId, namespaces: &[u32]) {
        self.send_namespaces(id);
        let this = &self.controllers.all[&id];
        let admin = this.admin;
        // Linux refuses the new disk on one path while another still has the old one, and does not try again unasked.
        let others = self.controllers.all.iter().filter(|&(&other, it)| {
            other != id && it.host == this.host && it.controller.shares_host_and_subsystem(&this.controller)
        });
        for other in Vec::from_iter(others.map(|(&other, _)| other)) {
            self.association(other).controller.announce(namespaces);
            self.carry_out_changes(other);
        }
        self.update_known(admin);
    }

    /// A connection's core has dropped its commands.
    pub(super) fn leave_controller(&mut self, id: ConnectionId, cause: Cause) {
        self.release_connects(id, |_| true);
        let Some((controller, queue)) = self.membership(id) else { return };
        if queue == 0 {
            self.controllers.health_requests.retain(|request| request.from != id);
            let queues = self.controllers.all.remove(&controller).into_iter().flat_map(|it| it.queues.into_values());
            return self.close_queues(queues.collect());
        }
        let association = self.association(controller);
        association.queues.remove(&queue);
        association.controller.set_open_queues(association.queues.len());
        let (admin, is_last) = (association.admin, association.queues.is_empty());
        self.end_aborts(controller, |(_, its)| *its == id, false);
        self.carry_out_changes(controller);
        // A host closes its I/O queues before it shuts the controller down.
        if !cause.is_routine() {
            self.close(admin, Cause::SessionEnded);
        } else if is_last && self.shutdown.is_some() {
            self.close(admin, Cause::Shutdown);
        }
    }

    /// At a stop, an admin queue stays only while its controller has I/O queues.
    pub(super) fn stop_controllers(&mut self) {
        let idle = self.controllers.all.values().filter(|it| it.queues.is_empty()).map(|it| it.admin);
        Vec::from_iter(idle).into_iter().for_each(|admin| self.close(admin, Cause::Shutdown));
    }

    pub(super) fn tell_controllers(&mut self, news: impl Fn(&mut Controller)) {
        for id in Vec::from_iter(self.controllers.all.keys().copied()) {
            news(&mut self.association(id).controller);
            self.carry_out_changes(id);
        }
    }

    pub(super) fn listings_changed(&mut self) {
        self.controllers.generation += 1;
        self.tell_controllers(Controller::listings_changed);
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_controllers(&mut self) -> Time {
        let listening = self.listeners.entries.iter().map(|entry| self.lists(entry));
        if !listening.clone().eq(self.controllers.listening.iter().copied()) {
            self.controllers.listening = listening.collect();
            self.listings_changed();
        }
        let have_answered = self.cores.iter().all(|core| !core.report_pending);
        if self.controllers.counters_due.take_if(|due| have_answered || self.now >= *due).is_some() {
            std::mem::take(&mut self.controllers.health_requests).iter().for_each(|request| self.execute(request));
        }
        self.advance_joins().min(self.controllers.counters_due.unwrap_or(Time::NEVER))
    }
}
