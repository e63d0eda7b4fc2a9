//! An NVMe/TCP queue goes on through an upgrade, and an admin queue takes its controller along.

use std::time::Duration;

use tiderace_config::MAX_QUEUE_DEPTH;
use tiderace_handover::{NvmeConnection, NvmeController};
use tiderace_nvme::dhchap::Authentication;
use tiderace_nvme::{ADMIN_QUEUE_ENTRIES, Connect, Controller, Fabric};
use tiderace_nvmf::{Queue, tcp};
use tiderace_reactor::Time;

use super::{Admission, NvmeLogins, admission, challenged, join_controller, opened, tcp_fabric};
use crate::control::access::Access;
use crate::control::catalog::Catalog;
use crate::control::connections::{Connection, Vacancy};
use crate::control::ids::ConnectionId;
use crate::control::nvme::association::Association;
use crate::control::nvme::controllers::Controllers;
use crate::data::Protocol;

/// Gives it the target that its host is admitted to, and its queue the open requests for events.
fn restore_controller(
    connection: &mut Connection,
    connect: &Connect,
    (saved, fabric): (&NvmeController, Fabric),
    queue: &mut Queue,
    catalog: &Catalog,
) -> Result<Association, &'static str> {
    let Admission { target, subsystem_labels, namespaces } =
        admission(Access::new(catalog, connection.arrival()), connect, connection.proven(), false)
            .map_err(|_| "its target would not admit it")?;
    let mut controller = Controller::new(connect.controller, connect, subsystem_labels, fabric, namespaces);
    controller.restore(saved, |cid| queue.reopen_event_request(cid))?;
    connection.set_target(target);
    Ok(Association::new(controller, connection, connect))
}

impl NvmeLogins {
    pub fn save(
        &self,
        id: ConnectionId,
        queue: &Queue,
        framing: &tcp::Framing,
        controllers: &Controllers,
    ) -> Option<NvmeConnection> {
        let login = self.logins.get(&id)?;
        Some(NvmeConnection {
            tcp: framing.save(),
            head: queue.head(),
            max_entries: login.fabric.max_entries,
            connect: login.connect.as_ref().map(Into::into),
            is_open: login.is_open,
            authentication: login.authentication.save(),
            controller: controllers.controller(id).map(Controller::save),
        })
    }

    /// Gives the half of the protocol that runs on the data core. An I/O queue must come after its admin queue.
    pub fn restore(
        &mut self,
        connection: &mut Connection,
        saved: &NvmeConnection,
        catalog: &Catalog,
        controllers: &mut Controllers,
        now: Time,
    ) -> Result<Protocol, &'static str> {
        let connect = saved.connect.as_ref().map(Connect::from);
        let fits = |connect: &Connect| {
            (2..=if connect.queue == 0 { ADMIN_QUEUE_ENTRIES } else { saved.max_entries }).contains(&connect.entries)
        };
        if !(2..=MAX_QUEUE_DEPTH + 1).contains(&saved.max_entries) || !connect.iter().all(fits) {
            return Err("its queue is beyond this program's limits");
        }
        let id = connection.id();
        let fabric = tcp_fabric(saved.max_entries);
        let vacancy = Vacancy { id, placement: connection.placement() };
        let mut queue = self.begin(vacancy, fabric, None, now).map_err(|_| "there is no memory for its commands")?;
        if let Some(tcp) = &saved.tcp {
            connection.note_digests(tcp.header_digest, tcp.data_digest);
        }
        match (&connect, saved.is_open) {
            (None, true) => return Err("it is open without a Connect"),
            (connect, false) => queue.restore(saved.head, connect.as_ref().map(challenged), false, Duration::ZERO),
            (Some(connect), true) => {
                match &saved.controller {
                    Some(controller) if connect.queue == 0 && controllers.association(connect.controller).is_none() => {
                        controllers.insert(
                            connect.controller,
                            restore_controller(connection, connect, (controller, fabric), &mut queue, catalog)?,
                        );
                    }
                    Some(_) => return Err("it has a controller that is not its own"),
                    None => join_controller(connection, connect, controllers)
                        .map_err(|_| "its controller would not take it")?,
                }
                let Association { controller, target, .. } =
                    controllers.association(connect.controller).expect("it has just been joined");
                connection.set_target(*target);
                queue.restore(saved.head, Some(opened(connection, connect, controller)), true, controller.keep_alive());
            }
        }
        let login = self.login(id);
        login.connect = connect;
        login.is_open = saved.is_open;
        login.authentication = Authentication::restore(&saved.authentication)?;
        Ok(Protocol::NvmeTcp(queue, tcp::Framing::restore(saved.tcp.as_ref())?))
    }
}
