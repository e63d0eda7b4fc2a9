//! How a connection becomes an NVMe queue: its Connect, any authentication, and whether its host may have one.

mod handover;

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_bdev::{Caller, CommandHandle, Registrant};
use tiderace_config::default_subsystem_labels;
use tiderace_nvme::dhchap::{Authentication, Keys, Peers, Progress};
use tiderace_nvme::{
    Command, Connect, Controller, DISCOVERY_NQN, Fabric, Field, MAX_CAPSULE_DATA_BYTES, Namespaces, Reply, Status,
    SubsystemLabels, Transport,
};
use tiderace_nvmf::rdma::{self, Rejection};
use tiderace_nvmf::{Notice, Queue, QueueParameters, Settings, tcp};
use tiderace_rdma::{Offer, Plan};
use tiderace_reactor::{Cause, Denial, Time};
use uuid::Uuid;

use super::association::Association;
use super::controllers::Controllers;
use crate::control::access::{Access, Initiator};
use crate::control::catalog::Catalog;
use crate::control::connections::{Connection, Connections, Vacancy};
use crate::control::ids::ConnectionId;
use crate::control::random::random;
use crate::data::{NO_TARGET, Protocol};

/// A host may connect a queue again before its old connection's end has reached us.
const QUEUE_FREED_WITHIN: Duration = Duration::from_secs(1);

struct Login {
    fabric: Fabric,
    /// Over RDMA, the queue that its connection request named.
    requested_queue: Option<u16>,
    /// From its Connect on, with the controller id that it was given.
    connect: Option<Connect>,
    authentication: Authentication,
    /// It has been admitted to a controller.
    is_open: bool,
}

/// A Connect, an Authentication Send or an Authentication Receive.
pub(in crate::control) struct LoginCommand {
    pub handle: CommandHandle,
    pub command: Command,
    pub data: Vec<u8>,
}

/// The command that ends a login, with its answer if the queue is admitted. No controller has been touched yet.
pub(in crate::control) struct PendingConnect {
    pub connection: ConnectionId,
    pub handle: CommandHandle,
    pub reply: Reply,
}

/// What a connection request over RDMA has asked for.
pub(in crate::control) struct RdmaRequest {
    fabric: Fabric,
    queue: u16,
    can_invalidate: bool,
}

struct Refusal {
    reply: Reply,
    cause: Cause,
}

impl Refusal {
    fn new(reply: impl Into<Reply>, why: &'static str) -> Self {
        Self { reply: reply.into(), cause: Cause::Refused(why) }
    }

    fn denied(reply: impl Into<Reply>, denial: Denial) -> Self {
        Self { reply: reply.into(), cause: Cause::Denied(denial) }
    }

    fn send(self, id: ConnectionId, handle: CommandHandle, controllers: &mut Controllers) {
        controllers.outbox().notify(id, Notice::Refused(self.cause));
        controllers.outbox().reply(id, handle, self.reply);
    }
}

/// What a host sees of the subsystem that it has asked for.
struct Admission {
    /// The target's slot, or `None` for discovery.
    target: Option<u16>,
    subsystem_labels: SubsystemLabels,
    namespaces: Namespaces,
}

#[derive(Default)]
pub(in crate::control) struct NvmeLogins {
    logins: BTreeMap<ConnectionId, Box<Login>>,
    /// Connects of I/O queues whose ids are still taken, each with when it stops waiting.
    waiting: Vec<(PendingConnect, Time)>,
}

/// A queue has one entry more than it can have commands.
pub(super) fn max_entries(access: Access) -> u16 {
    access.port().queue_depth + 1
}

fn dhchap_keys(access: Access, connect: &Connect) -> Vec<(String, Keys)> {
    let target = access.targets().map(|(_, target)| target).find(|target| target.nqn == connect.subsystem);
    if target.is_none() && connect.subsystem != DISCOVERY_NQN {
        return Vec::new();
    }
    let secrets = access.secrets(target, &connect.host);
    secrets.into_iter().filter_map(|secrets| Some((secrets.owner.clone(), secrets.dhchap.clone()?))).collect()
}

/// Unless the host `is_new`, an earlier process has admitted it, so no drain keeps it out.
fn admission(access: Access, connect: &Connect, proven: &[String], is_new: bool) -> Result<Admission, Refusal> {
    if connect.subsystem == DISCOVERY_NQN {
        let subsystem_labels = default_subsystem_labels(DISCOVERY_NQN);
        return Ok(Admission { target: None, subsystem_labels, namespaces: Namespaces::default() });
    }
    let found = access.targets().find(|(_, target)| target.nqn == connect.subsystem);
    let Some((slot, target)) = found.filter(|_| !access.listener().only_discovery()) else {
        return Err(Refusal::denied(Field::Subsystem.refusal(Status::CONNECT_PARAMETER), Denial::NoSuchTarget));
    };
    let Some(namespaces) = access.namespaces(target, &connect.host, proven) else {
        return Err(Refusal::denied(Status::CONNECT_HOST, Denial::NotAllowed));
    };
    if is_new && connect.queue == 0 && access.is_drained(target, &connect.host, proven) {
        return Err(Refusal::denied(Status::CONNECT_BUSY, Denial::Drained));
    }
    let registrant = Registrant::Nvme { id: connect.host_id, nqn: connect.host.clone() };
    let caller = Caller { registrant, port: access.arrival.port_id, ports: Vec::new() };
    let namespaces = Namespaces::new(caller, namespaces);
    Ok(Admission { target: Some(slot), subsystem_labels: target.subsystem_labels.clone(), namespaces })
}

fn join_controller(connection: &Connection, connect: &Connect, controllers: &mut Controllers) -> Result<(), Refusal> {
    let stale = |field: Field, why| Err(Refusal::new(field.refusal(Status::CONNECT_PARAMETER_STALE), why));
    let association = controllers.association(connect.controller);
    let Some(association) = association.filter(|association| association.belongs_to(connection, connect)) else {
        return stale(Field::Controller, "the controller that it would join is gone, or not this host's");
    };
    if !association.controller.takes_queue(connect.queue) || association.has_queue(connect.queue) {
        return stale(Field::Queue, "its controller is not enabled, or has no such queue to spare");
    }
    controllers.add_queue(connect.controller, connect.queue, connection.id());
    Ok(())
}

fn tcp_fabric(max_entries: u16) -> Fabric {
    Fabric { transport: Transport::Tcp, max_entries, capsule_data_bytes: MAX_CAPSULE_DATA_BYTES }
}

/// For a queue that has yet to authenticate.
fn challenged(&Connect { queue, entries, flow_control, .. }: &Connect) -> QueueParameters {
    QueueParameters { queue, entries, flow_control, target: NO_TARGET, namespaces: Namespaces::default(), errors: None }
}

/// For a queue that has been admitted to this controller. Also notes what it has negotiated.
fn opened(connection: &mut Connection, connect: &Connect, controller: &Controller) -> QueueParameters {
    let is_authenticated = !connection.proven().is_empty();
    connection.note_negotiated([
        ("controller", connect.controller.to_string()),
        ("authenticated", is_authenticated.to_string()),
        ("queue", connect.queue.to_string()),
        ("entries", connect.entries.to_string()),
        ("flow_control", connect.flow_control.to_string()),
        ("keep_alive_ms", controller.keep_alive().as_millis().to_string()),
    ]);
    QueueParameters {
        target: connection.target().unwrap_or(NO_TARGET),
        namespaces: controller.usable_namespaces(),
        errors: Some(controller.errors().clone()),
        ..challenged(connect)
    }
}

pub(super) fn capsule_data_bytes(wants_short_messages: bool) -> u32 {
    if wants_short_messages { 0 } else { MAX_CAPSULE_DATA_BYTES }
}

impl NvmeLogins {
    /// Gives the half of the protocol that runs on the data core.
    pub fn begin_tcp(&mut self, vacancy: Vacancy, access: Access, now: Time) -> Result<Protocol, Cause> {
        Ok(Protocol::NvmeTcp(self.begin(vacancy, tcp_fabric(max_entries(access)), None, now)?, tcp::Framing::default()))
    }

    pub fn parse_rdma_request(offer: &Offer, access: Access) -> Result<(RdmaRequest, Plan), Rejection> {
        let max_entries = max_entries(access).min(offer.max_work_requests.try_into().unwrap_or(u16::MAX));
        let capsule_data_bytes = capsule_data_bytes(offer.wants_short_messages);
        let fabric = Fabric { transport: Transport::Rdma, max_entries, capsule_data_bytes };
        let (queue, plan) = rdma::plan(&offer.private_data, fabric, offer.max_work_requests)?;
        Ok((RdmaRequest { fabric, queue, can_invalidate: offer.can_invalidate }, plan))
    }

    pub fn begin_rdma(&mut self, vacancy: Vacancy, request: &RdmaRequest, now: Time) -> Result<Protocol, Cause> {
        let queue = self.begin(vacancy, request.fabric, Some(request.queue), now)?;
        Ok(Protocol::NvmeRdma(queue, rdma::Framing::new(request.can_invalidate)))
    }

    fn begin(
        &mut self,
        vacancy: Vacancy,
        fabric: Fabric,
        requested_queue: Option<u16>,
        now: Time,
    ) -> Result<Queue, Cause> {
        let settings =
            Settings { slot: vacancy.placement.slot, first_target: NO_TARGET, max_entries: fabric.max_entries };
        let queue = Queue::new(settings, now).map_err(|_| Cause::OUT_OF_MEMORY)?;
        let authentication = Authentication::default();
        let login = Login { fabric, requested_queue, connect: None, authentication, is_open: false };
        self.logins.insert(vacancy.id, Box::new(login));
        Ok(queue)
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.logins.remove(&id);
    }

    fn login(&mut self, id: ConnectionId) -> &mut Login {
        self.logins.get_mut(&id).expect("only NVMe queues connect")
    }

    fn connect_of(&self, id: ConnectionId) -> Option<&Connect> {
        self.logins.get(&id)?.connect.as_ref()
    }

    /// The connection's listener must be open.
    pub fn is_authenticating(&self, id: ConnectionId, access: Access) -> bool {
        self.connect_of(id).is_some_and(|connect| !self.logins[&id].is_open && !dhchap_keys(access, connect).is_empty())
    }

    /// The first command of a connection. It is answered here if it is refused, or if authentication must follow.
    pub fn connect(
        &mut self,
        connection: &mut Connection,
        LoginCommand { handle, command, data }: LoginCommand,
        catalog: &Catalog,
        controllers: &mut Controllers,
    ) -> Option<PendingConnect> {
        const MUST_AUTHENTICATE: u32 = 1 << 17;
        let id = connection.id();
        let connect = match self.take_connect(connection, &command, &data, controllers) {
            Ok(connect) => connect,
            Err(refusal) => {
                refusal.send(id, handle, controllers);
                return None;
            }
        };
        if dhchap_keys(Access::new(catalog, connection.arrival()), connect).is_empty() {
            return Some(PendingConnect { connection: id, handle, reply: Reply::value(connect.controller) });
        }
        // Every queue must authenticate, since a controller's id is easy to guess.
        controllers.outbox().notify(id, Notice::Challenge(challenged(connect)));
        controllers.outbox().reply(id, handle, Reply::value(u32::from(connect.controller) | MUST_AUTHENTICATE));
        None
    }

    /// Gives an admin queue the id that its controller will have.
    fn take_connect(
        &mut self,
        connection: &mut Connection,
        command: &Command,
        data: &[u8],
        controllers: &mut Controllers,
    ) -> Result<&Connect, Refusal> {
        let login = self.login(connection.id());
        let mut connect = Connect::parse(command, data, login.fabric.max_entries)
            .map_err(|(reply, what)| Refusal { reply, cause: Cause::Protocol(what) })?;
        connection.set_initiator(Some(Initiator::of_nvme(&connect.host, &connect.subsystem)));
        if let Some(tls) = connection.tls() {
            if tls.host != connect.host || tls.subsystem != connect.subsystem {
                return Err(Refusal::denied(Status::CONNECT_HOST, Denial::OtherTlsIdentity));
            }
            connection.add_proven(tls.owners.clone());
        }
        if login.requested_queue.is_some_and(|queue| queue != connect.queue) {
            let reply = Field::Queue.refusal(Status::CONNECT_PARAMETER);
            return Err(Refusal::new(reply, "its request named another queue"));
        }
        if connect.queue == 0 {
            let busy =
                || Refusal::new(Status::CONNECT_BUSY, "there are 65519 NVMe controllers already; disconnect some");
            connect.controller = controllers.next_id().ok_or_else(busy)?;
        }
        Ok(login.connect.insert(connect))
    }

    /// An Authentication Send or Receive: between a queue's Connect and its opening, and again whenever its host asks.
    ///
    /// It is answered here unless it ends the login.
    pub fn authenticate(
        &mut self,
        connection: &mut Connection,
        LoginCommand { handle, command, data }: LoginCommand,
        catalog: &Catalog,
        controllers: &mut Controllers,
    ) -> Option<PendingConnect> {
        let id = connection.id();
        let login = self.login(id);
        let is_valid = !connection.is_closing() && command.names_dhchap();
        let Some(connect) = login.connect.as_ref().filter(|_| is_valid) else {
            controllers.outbox().reply(id, handle, Status::INVALID_FIELD.into());
            return None;
        };
        let (data, progress) = if command.sends_data() {
            let keys = dhchap_keys(Access::new(catalog, connection.arrival()), connect);
            let peers = Peers { host: &connect.host, subsystem: &connect.subsystem, keys };
            (Vec::new(), login.authentication.send(&data, peers, random()))
        } else {
            login.authentication.receive()
        };
        let reply = Reply { data, ..Status::SUCCESS.into() };
        match progress {
            Progress::Proven(proven) if !login.is_open => {
                connection.add_proven(proven);
                return Some(PendingConnect { connection: id, handle, reply });
            }
            Progress::Proven(_) | Progress::Unfinished => controllers.outbox().reply(id, handle, reply),
            Progress::Failed(cause) => Refusal { reply, cause }.send(id, handle, controllers),
        }
        None
    }

    fn is_queue_id_taken(&self, id: ConnectionId, controllers: &Controllers) -> bool {
        let Some(connect) = self.connect_of(id) else { return false };
        controllers.association(connect.controller).is_some_and(|association| association.has_queue(connect.queue))
    }

    /// Keeps a Connect while its queue's id is taken, and else gives it back.
    pub fn wait_for_queue_id(
        &mut self,
        pending: PendingConnect,
        controllers: &Controllers,
        now: Time,
    ) -> Option<PendingConnect> {
        if !self.is_queue_id_taken(pending.connection, controllers) {
            return Some(pending);
        }
        self.waiting.push((pending, now + QUEUE_FREED_WITHIN));
        None
    }

    /// The first Connect whose queue id has come free, or which has waited long enough.
    pub fn next_released(
        &mut self,
        connections: &Connections,
        controllers: &Controllers,
        now: Time,
    ) -> Option<PendingConnect> {
        let is_open = |id| connections.find(id).is_some_and(|connection| !connection.is_closing());
        self.waiting.retain(|(pending, _)| is_open(pending.connection));
        let is_released = |(pending, until): &(PendingConnect, Time)| {
            now >= *until || !self.is_queue_id_taken(pending.connection, controllers)
        };
        let position = self.waiting.iter().position(is_released)?;
        Some(self.waiting.remove(position).0)
    }

    pub fn next_deadline(&self) -> Time {
        self.waiting.iter().map(|(_, until)| *until).min().unwrap_or(Time::NEVER)
    }

    /// Makes the queue's controller, or joins it. Gives `false` once it has sent a refusal instead.
    pub fn admit(
        &mut self,
        connection: &mut Connection,
        handle: CommandHandle,
        catalog: &Catalog,
        controllers: &mut Controllers,
    ) -> bool {
        let Err(refusal) = self.try_to_admit(connection, catalog, controllers) else { return true };
        refusal.send(connection.id(), handle, controllers);
        false
    }

    fn try_to_admit(
        &mut self,
        connection: &mut Connection,
        catalog: &Catalog,
        controllers: &mut Controllers,
    ) -> Result<(), Refusal> {
        let login = self.login(connection.id());
        let connect = login.connect.as_ref().expect("a queue is admitted after its Connect");
        let Admission { target, subsystem_labels, namespaces } =
            admission(Access::new(catalog, connection.arrival()), connect, connection.proven(), true)?;
        if connect.queue != 0 {
            join_controller(connection, connect, controllers)?;
        } else if controllers.association(connect.controller).is_some() {
            return Err(Refusal::new(Status::CONNECT_BUSY, "its controller id went to another while it authenticated"));
        } else {
            let controller = Controller::new(connect.controller, connect, subsystem_labels, login.fabric, namespaces);
            connection.set_target(target);
            controllers.insert(connect.controller, Association::new(controller, connection, connect));
        }
        login.is_open = true;
        connection.set_target(target);
        Ok(())
    }

    /// Tells a controller's path from its host's others, in the stored history. `None` for an I/O queue.
    pub fn host_path(&self, connection: &Connection) -> Option<String> {
        let connect = self.connect_of(connection.id()).filter(|connect| connect.queue == 0)?;
        let arrival = connection.arrival();
        let transport = if arrival.rdma.is_some() { "rdma" } else { "tcp" };
        let host_id = Uuid::from_bytes(connect.host_id);
        Some(format!("nvme+{transport} {host_id} {} {} {}", arrival.port_id, arrival.peer.ip(), arrival.local.ip()))
    }

    /// Gives an admitted queue its namespaces. Any that its host is to be held off must be held by now.
    pub fn open(&self, connection: &mut Connection, controllers: &mut Controllers) {
        let id = connection.id();
        let Some(connect) = self.connect_of(id) else { return };
        let Some(association) = controllers.association(connect.controller) else { return };
        let admin = association.admin;
        let keep_alive = association.controller.keep_alive();
        let parameters = opened(connection, connect, &association.controller);
        controllers.outbox().notify(id, Notice::Open(parameters));
        // A Connect counts as a keep-alive.
        controllers.outbox().notify(admin, Notice::KeepAlive(keep_alive));
        if id != admin {
            controllers.outbox().notify(id, Notice::KeepAlive(keep_alive));
        }
    }
}
