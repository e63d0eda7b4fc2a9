//! The control core's part of SRP: logins, which come with the connection request, and each channel's nexus.

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_bdev::{Caller, Registrant};
use tiderace_config::Target;
use tiderace_rdma::{Offer, Plan};
use tiderace_reactor::{Cause, Denial, Time};
use tiderace_scsi::{Nexus, Unit};
use tiderace_srp::{self as srp, Channel, OldChannels, Rejection};

use super::access::{Access, Initiator};
use super::connections::{Connections, Vacancy};
use super::ids::ConnectionId;
use super::sessions::{SessionKey, Sessions};
use crate::data::Protocol;

/// Until a replaced connection is destroyed, the kernel rejects a further channel that has its queue pair's number.
pub(super) const OLD_LINKS_DESTROYED_WITHIN: Duration = Duration::from_secs(1);

/// A login that the config lets in.
pub(super) struct SrpAdmission {
    pub key: SessionKey,
    /// The target's slot.
    pub target: u16,
    /// Whether the session's other channels are to close.
    pub replaces_session: bool,
    /// A channel whose nexus this one shares.
    pub joins: Option<ConnectionId>,
    /// Tells its initiator port from its host's others, in the stored history.
    pub host_path: String,
    pub negotiated: Vec<(&'static str, String)>,
    nexus: Nexus,
    credits: u16,
}

/// A login request, with who makes it.
pub(super) struct SrpRequest {
    login: srp::Login,
    initiator: Initiator,
}

fn target_of<'a>(login: &srp::Login, access: Access<'a>) -> Option<(u16, &'a Target)> {
    access.targets().find(|(_, target)| target.srp_id == login.target)
}

impl SrpRequest {
    pub fn parse(offer: &Offer, access: Access) -> Result<Self, Rejection> {
        let login = srp::Login::parse(&offer.private_data)?;
        let target = target_of(&login, access).map_or(login.target.to_string(), |(_, target)| target.iqn.clone());
        let initiator = Initiator { name: login.initiator.to_string(), target: Some(target), proven: Vec::new() };
        Ok(Self { login, initiator })
    }

    pub fn initiator(&self) -> &Initiator {
        &self.initiator
    }
}

#[derive(Default)]
pub(super) struct SrpLogins {
    nexuses: BTreeMap<ConnectionId, Nexus>,
}

impl SrpLogins {
    /// Decides a login, and changes nothing.
    pub fn admit(
        &self,
        SrpRequest { login, initiator }: &SrpRequest,
        offer: &Offer,
        access: Access,
        sessions: &Sessions,
        connections: &Connections,
    ) -> Result<(SrpAdmission, Plan), Rejection> {
        let (slot, target) = target_of(login, access).ok_or(Rejection::NO_SUCH_TARGET)?;
        let units = access.units(target, &initiator.name, &[]).ok_or(Rejection::NOT_ALLOWED)?;
        let address = (login.initiator.guid() == 0).then(|| access.arrival.peer.ip());
        let port_id = access.arrival.port_id;
        let key = SessionKey::Srp { initiator: login.initiator, target: slot, port_id, address };
        let channels = sessions.open_connections(&key, connections);
        let old = if channels.is_empty() {
            OldChannels::None
        } else if !login.joins_others {
            OldChannels::Ended
        } else if channels.len() < srp::Login::MAX_CHANNELS {
            OldChannels::Kept
        } else {
            return Err(Rejection::TOO_MANY_CHANNELS);
        };
        if !matches!(old, OldChannels::Kept) && access.is_drained(target, &initiator.name, &[]) {
            return Err(Rejection::no_resources(Cause::Denied(Denial::Drained)));
        }

        let joins = channels.into_iter().find(|other| login.joins_others && has_units(&self.nexuses[other], &units));
        let nexus = match joins {
            Some(other) => self.nexuses[&other].clone(),
            None => {
                let id = login.initiator.0.to_be_bytes();
                let registrant = Registrant::Srp { id, address, target: target.iqn.clone(), port: port_id };
                let caller = Caller { registrant, port: port_id, ports: access.catalog.port_ids_of(target) };
                Nexus::new(srp::target_port(login.target, port_id, target.iqn.clone()), caller, units)
            }
        };
        let (plan, credits) = login.plan(access.port().queue_depth, offer.max_work_requests, old);
        let admission = SrpAdmission {
            key,
            target: slot,
            replaces_session: !login.joins_others,
            joins,
            host_path: address.map_or(format!("srp {port_id}"), |address| format!("srp {port_id} {address}")),
            negotiated: login.negotiated(credits),
            nexus,
            credits,
        };
        Ok((admission, plan))
    }

    /// Gives the half of the protocol that runs on the data core.
    pub fn begin(
        &mut self,
        vacancy: Vacancy,
        request: &SrpRequest,
        admission: &SrpAdmission,
        now: Time,
    ) -> Result<Protocol, Cause> {
        let settings =
            srp::Settings { slot: vacancy.placement.slot, target: admission.target, credits: admission.credits };
        let channel =
            Channel::new(settings, &request.login, admission.nexus.clone(), now).map_err(|_| Cause::OUT_OF_MEMORY)?;
        self.nexuses.insert(vacancy.id, admission.nexus.clone());
        Ok(Protocol::Srp(channel))
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.nexuses.remove(&id);
    }

    /// `None` for a connection of another protocol.
    pub fn nexus(&self, id: ConnectionId) -> Option<&Nexus> {
        self.nexuses.get(&id)
    }

    pub fn replace_nexus(&mut self, id: ConnectionId, nexus: &Nexus) {
        if let Some(old) = self.nexuses.get_mut(&id) {
            *old = nexus.clone();
        }
    }
}

/// Only channels with the same view of the target may share a nexus.
pub(super) fn has_units(nexus: &Nexus, units: &[Unit]) -> bool {
    nexus.units().eq(units.iter().copied())
}
