//! How a connection becomes an NVMe queue, and who may have one.

use std::net::IpAddr;
use std::time::Duration;

use tiderace_bdev::{Caller, CommandHandle, Registrant};
use tiderace_config::default_nameplate;
use tiderace_nvme::{
    Command, Connect, Controller, DISCOVERY_NQN, Fabric, Field, Nameplate, Namespaces, Reply, Status, Transport,
};
use tiderace_nvmf::rdma::{self, Rejection};
use tiderace_nvmf::{Notice, Opening, Queue, Settings, tcp};
use tiderace_rdma::Offer;
use tiderace_reactor::{Cause, Denial, Time};
use uuid::Uuid;

use super::connections::{Arrival, ConnectionId, Login, Who};
use super::nvme::{Association, ControllerId, NvmeLogin};
use super::{Control, Platform};
use crate::data::{NO_TARGET, Protocol};

/// Higher ids are reserved.
const LAST_CONTROLLER_ID: ControllerId = 0xffef;

/// A host may connect a queue again before its old connection's end has reached us.
const QUEUE_FREED_WITHIN: Duration = Duration::from_secs(1);

/// The Connect of an I/O queue whose id is still taken.
pub(super) struct WaitingJoin {
    connection: ConnectionId,
    handle: CommandHandle,
    reply: Reply,
    until: Time,
}

pub(super) type Refusal = (Reply, Cause);

fn refusal(field: Field, status: Status, why: &'static str) -> Refusal {
    (field.refusal(status), Cause::Refused(why))
}

impl<P: Platform> Control<P> {
    fn new_queue(&self, slot: u16, fabric: Fabric) -> Result<Queue, Cause> {
        let settings = Settings { slot, first_target: NO_TARGET, max_entries: fabric.max_entries };
        Queue::new(settings, self.now).map_err(|_| Cause::OUT_OF_MEMORY)
    }

    /// A queue has one entry more than it can have commands.
    fn max_entries(&self, arrival: &Arrival) -> u16 {
        self.port(arrival).queue_depth + 1
    }

    pub(super) fn begin_nvme_tcp(&self, slot: u16, arrival: &Arrival) -> Result<(Login, Protocol), Cause> {
        let fabric = Fabric { transport: Transport::Tcp, max_entries: self.max_entries(arrival) };
        Ok((NvmeLogin::begin(fabric, None), Protocol::NvmeTcp(self.new_queue(slot, fabric)?, tcp::Framing::default())))
    }

    pub(super) fn consider_nvme(&mut self, offer: &Offer, arrival: Arrival) {
        let max_entries = self.max_entries(&arrival).min(offer.max_work_requests.try_into().unwrap_or(u16::MAX));
        let fabric = Fabric { transport: Transport::Rdma, max_entries };
        let accepted =
            rdma::plan(&offer.private_data, max_entries, offer.max_work_requests).and_then(|(queue, plan)| {
                let begin = |control: &Self, _, slot, _: &Arrival| {
                    let login = NvmeLogin::begin(fabric, Some(queue));
                    Ok((
                        login,
                        Protocol::NvmeRdma(control.new_queue(slot, fabric)?, rdma::Framing::new(offer.can_invalidate)),
                    ))
                };
                self.accept(offer, arrival, plan, begin).map_err(Rejection::no_resources)
            });
        if let Err(rejection) = accepted {
            self.reject(offer, None, rejection.1, rejection.encode());
        }
    }

    pub(super) fn connect_queue(&mut self, id: ConnectionId, handle: CommandHandle, command: &Command, data: &[u8]) {
        // Its controller has gone, and it is about to.
        if self.record(id).ending.is_some() {
            return;
        }
        match self.take_connect(id, command, data) {
            Ok(connect) if self.dhchap_keys(id, &connect).is_empty() => {
                self.open_queue(id, handle, Reply::value(connect.controller))
            }
            Ok(connect) => self.demand_authentication(id, handle, &connect),
            Err(refusal) => self.refuse_queue(id, handle, refusal),
        }
    }

    pub(super) fn refuse_queue(&mut self, id: ConnectionId, handle: CommandHandle, (reply, cause): Refusal) {
        self.tell_queue(id, Notice::Refused(cause));
        self.reply(id, handle, reply);
    }

    /// Until this, a connection has touched no controller.
    pub(super) fn open_queue(&mut self, id: ConnectionId, handle: CommandHandle, reply: Reply) {
        if self.is_queue_id_taken(id) {
            let until = self.now + QUEUE_FREED_WITHIN;
            self.controllers.waiting_joins.push(WaitingJoin { connection: id, handle, reply, until });
        } else {
            self.answer_connect(id, handle, reply);
        }
    }

    fn is_queue_id_taken(&self, id: ConnectionId) -> bool {
        let Login::Nvme(login) = &self.connections[&id].login else { return false };
        login.connect.as_ref().is_some_and(|connect| {
            self.controllers.all.get(&connect.controller).is_some_and(|it| it.queues.contains_key(&connect.queue))
        })
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_joins(&mut self) -> Time {
        for join in std::mem::take(&mut self.controllers.waiting_joins) {
            if self.connections.get(&join.connection).is_none_or(|record| record.ending.is_some()) {
                continue;
            }
            if self.now < join.until && self.is_queue_id_taken(join.connection) {
                self.controllers.waiting_joins.push(join);
            } else {
                self.answer_connect(join.connection, join.handle, join.reply);
            }
        }
        self.controllers.waiting_joins.iter().map(|join| join.until).min().unwrap_or(Time::NEVER)
    }

    fn answer_connect(&mut self, id: ConnectionId, handle: CommandHandle, reply: Reply) {
        match self.admit_queue(id) {
            Ok(controller) if self.controllers.all[&controller].admin == id => {
                self.fence_older(controller, handle, reply)
            }
            Ok(_) => self.reply(id, handle, reply),
            Err(refusal) => self.refuse_queue(id, handle, refusal),
        }
    }

    /// Answers an admin Connect, once no write is open on the controllers that its host had at this listener.
    ///
    /// They stay, since a host may have several. But if it has lost them, it is about to send those writes again.
    fn fence_older(&mut self, id: ControllerId, handle: CommandHandle, reply: Reply) {
        let (new, listener) =
            (&self.controllers.all[&id], |it: &Association| self.connections[&it.admin].arrival.listener);
        let is_older = |it: &&Association| {
            it.host == new.host
                && it.controller.shares_host_and_subsystem(&new.controller)
                && listener(it) == listener(new)
        };
        let older = self.controllers.all.values().filter(is_older);
        let (admin, queues) = (new.admin, Vec::from_iter(older.flat_map(|it| it.queues.values().copied())));
        queues.iter().for_each(|&queue| self.tell_queue(queue, Notice::Fence(admin)));
        self.controllers.all.entry(id).and_modify(|it| it.held_connect = Some((handle, reply, queues)));
        self.release_connects(admin, |its| its == admin);
    }

    /// The Connects of the chosen admin queues wait no longer for `queue`.
    pub(super) fn release_connects(&mut self, queue: ConnectionId, chosen: impl Fn(ConnectionId) -> bool) {
        for it in self.controllers.all.values_mut().filter(|it| chosen(it.admin)) {
            it.held_connect.iter_mut().for_each(|(.., queues)| queues.retain(|&other| other != queue));
        }
        self.answer_connects();
    }

    /// Answers the admin Connects that have nothing left to wait for.
    pub(super) fn answer_connects(&mut self) {
        let mut released = Vec::new();
        for it in self.controllers.all.values_mut() {
            released.extend(
                it.held_connect
                    .take_if(|(.., queues)| queues.is_empty() && !self.holds.delays_login(it.admin))
                    .map(|(handle, reply, _)| (it.admin, handle, reply)),
            );
        }
        released.into_iter().for_each(|(admin, handle, reply)| self.reply(admin, handle, reply));
    }

    /// Linux 6.1 opens all of its connections before it sends a Connect or a keep-alive, so each is a sign of life.
    pub(super) fn nvme_host_arrived(&mut self, listener: usize, peer: IpAddr) {
        let is_opening = |it: &&Association| {
            let arrival = &self.connections[&it.admin].arrival;
            it.controller.takes_queue(1)
                && it.queues.is_empty()
                && (arrival.listener, arrival.peer.ip()) == (listener, peer)
        };
        let opening = self.controllers.all.values().filter(is_opening).map(|it| (it.admin, it.controller.keep_alive()));
        Vec::from_iter(opening).into_iter().for_each(|(admin, it)| self.tell_queue(admin, Notice::KeepAlive(it)));
    }

    pub(super) fn nvme_login(&mut self, id: ConnectionId) -> &mut NvmeLogin {
        let Login::Nvme(login) = &mut self.record(id).login else { unreachable!("only NVMe queues connect") };
        login
    }

    /// Gives an admin queue the id that its controller will have.
    fn take_connect(&mut self, id: ConnectionId, command: &Command, data: &[u8]) -> Result<Connect, Refusal> {
        let NvmeLogin { fabric, requested_queue, .. } = *self.nvme_login(id);
        let mut connect = Connect::parse(command, data, fabric.max_entries)
            .map_err(|(reply, what)| (reply, Cause::Protocol(what)))?;
        let is_discovery = connect.subsystem == DISCOVERY_NQN;
        let who = Who {
            initiator: connect.host.clone(),
            target: (!is_discovery).then(|| connect.subsystem.clone()),
            proven: Vec::new(),
        };
        self.record(id).who = Some(who);
        if requested_queue.is_some_and(|queue| queue != connect.queue) {
            return Err(refusal(Field::Queue, Status::CONNECT_PARAMETER, "its request named another queue"));
        }
        if connect.queue == 0 {
            // In turn, so that a late Connect of a lost controller's queue finds nothing to join.
            let controllers = &mut self.controllers;
            let mut ids = (controllers.last_id + 1..=LAST_CONTROLLER_ID).chain(1..=controllers.last_id);
            let busy = (
                Status::CONNECT_BUSY.into(),
                Cause::Refused("there are 65519 NVMe controllers already; disconnect some"),
            );
            controllers.last_id = ids.find(|id| !controllers.all.contains_key(id)).ok_or(busy)?;
            connect.controller = controllers.last_id;
        }
        Ok(self.nvme_login(id).connect.insert(connect).clone())
    }

    fn admit_queue(&mut self, id: ConnectionId) -> Result<ControllerId, Refusal> {
        let NvmeLogin { fabric, ref connect, .. } = *self.nvme_login(id);
        let connect = connect.clone().expect("a queue is opened after its Connect");
        let is_discovery = connect.subsystem == DISCOVERY_NQN;
        let (target, nameplate, namespaces) = if is_discovery {
            (None, default_nameplate(DISCOVERY_NQN), Namespaces::default())
        } else {
            self.subsystem(id, &connect)?
        };
        let controller = match connect.queue {
            0 => self.create_controller(id, &connect, fabric, nameplate, namespaces)?,
            _ => self.join_controller(id, &connect)?,
        };
        self.nvme_login(id).member = Some((controller, connect.queue));
        if connect.queue == 0 {
            let Arrival { port_id, peer, local, rdma, .. } = &self.connections[&id].arrival;
            let transport = if rdma.is_some() { "rdma" } else { "tcp" };
            let host_id = Uuid::from_bytes(connect.host_id);
            self.meet_host(id, format!("nvme+{transport} {host_id} {port_id} {} {}", peer.ip(), local.ip()), None);
        }
        let Association { controller: its, admin, .. } = &self.controllers.all[&controller];
        let (Connect { queue, entries, flow_control, .. }, admin, keep_alive) = (connect, *admin, its.keep_alive());
        let (namespaces, errors) = (its.usable_namespaces(), Some(its.errors().clone()));
        let record = self.record(id);
        record.target = target;
        record.negotiated.extend([
            ("controller", controller.to_string()),
            ("authenticated", record.who.as_ref().is_some_and(|who| !who.proven.is_empty()).to_string()),
            ("queue", queue.to_string()),
            ("entries", entries.to_string()),
            ("flow_control", flow_control.to_string()),
            ("keep_alive_ms", keep_alive.as_millis().to_string()),
        ]);
        let target = target.unwrap_or(NO_TARGET);
        self.tell_queue(id, Notice::Open(Opening { queue, entries, flow_control, target, namespaces, errors }));
        // A Connect counts as a keep-alive.
        self.tell_queue(admin, Notice::KeepAlive(keep_alive));
        if id != admin {
            self.tell_queue(id, Notice::KeepAlive(keep_alive));
        }
        if is_discovery {
            self.record(id).active = true;
            self.note_empty_discovery(id);
        } else {
            self.logged_in(id);
        }
        Ok(controller)
    }

    fn proven(&self, id: ConnectionId) -> &[String] {
        self.connections[&id].who.as_ref().map_or(&[], |who| &who.proven)
    }

    /// The target's slot and nameplate, and what the host sees of it.
    fn subsystem(&self, id: ConnectionId, connect: &Connect) -> Result<(Option<u16>, Nameplate, Namespaces), Refusal> {
        let arrival = &self.connections[&id].arrival;
        let serves = !self.listeners.entries[arrival.listener].only_discovery;
        let found = self.targets_at(arrival).find(|(_, target)| serves && target.nqn == connect.subsystem);
        let unknown = || (Field::Subsystem.refusal(Status::CONNECT_PARAMETER), Cause::Denied(Denial::NoSuchTarget));
        let (index, target) = found.ok_or_else(unknown)?;
        let not_allowed = Cause::Denied(Denial::NotAllowed);
        let namespaces = self
            .namespaces(arrival, target, &connect.host, self.proven(id))
            .ok_or((Status::CONNECT_HOST.into(), not_allowed))?;
        if connect.queue == 0 && self.is_drained(arrival, target, &connect.host, self.proven(id)) {
            return Err((Status::CONNECT_BUSY.into(), Cause::Denied(Denial::Drained)));
        }
        let registrant = Registrant::Nvme { id: connect.host_id, nqn: connect.host.clone() };
        let caller = Caller { registrant, port: arrival.port_id, ports: Vec::new() };
        Ok((Some(index), target.nameplate.clone(), Namespaces::new(caller, namespaces)))
    }

    fn create_controller(
        &mut self,
        admin: ConnectionId,
        connect: &Connect,
        fabric: Fabric,
        nameplate: Nameplate,
        namespaces: Namespaces,
    ) -> Result<ControllerId, Refusal> {
        let (controllers, id) = (&mut self.controllers, connect.controller);
        if controllers.all.contains_key(&id) {
            return Err((
                Status::CONNECT_BUSY.into(),
                Cause::Refused("its controller id went to another while it authenticated"),
            ));
        }
        let controller = Controller::new(id, connect, nameplate, fabric, namespaces);
        controllers.all.insert(id, Association::new(controller, admin, connect.host.clone()));
        self.unload(admin);
        Ok(id)
    }

    fn join_controller(&mut self, id: ConnectionId, connect: &Connect) -> Result<ControllerId, Refusal> {
        let origin = |id| self.connections.get(&id).map(|record| (record.arrival.listener, record.arrival.peer.ip()));
        let proof = |id| self.connections.get(&id).and_then(|record| record.who.as_ref()).map(|who| &who.proven);
        let is_its_own = |it: &&mut Association| {
            it.host == connect.host
                && proof(it.admin) == proof(id)
                && it.controller.belongs_to(connect)
                && origin(it.admin) == origin(id)
        };
        let stale = |field, why| refusal(field, Status::CONNECT_PARAMETER_STALE, why);
        let Some(it) = self.controllers.all.get_mut(&connect.controller).filter(is_its_own) else {
            return Err(stale(Field::Controller, "the controller that it would join is gone, or not this host's"));
        };
        if !it.controller.takes_queue(connect.queue) || it.queues.contains_key(&connect.queue) {
            return Err(stale(Field::Queue, "its controller is not enabled, or has no such queue to spare"));
        }
        it.queues.insert(connect.queue, id);
        it.controller.set_open_queues(it.queues.len());
        Ok(connect.controller)
    }
}
