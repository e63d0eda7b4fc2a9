//! The control core's part of SRP: logins, which come with the connection request, and functions that span a nexus.

use std::net::IpAddr;
use std::time::Duration;

use tiderace_bdev::{Caller, Registrant};
use tiderace_rdma::Offer;
use tiderace_reactor::{Cause, Denial};
use tiderace_scsi::{Nexus, Unit};
use tiderace_srp::{self as srp, Channel, OldChannels, PortId, Rejection, Request};

use super::connections::{Arrival, ConnectionId, Login, Record, Stage, Who};
use super::sessions::SessionKey;
use super::{Control, Platform};
use crate::data::{Notice, Protocol};

/// Until a replaced connection is destroyed, the kernel rejects a further channel that has its queue pair's number.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NexusId {
    initiator: PortId,
    target: u16,
    port_id: u16,
    /// Only where the port id has no GUID to tell hosts apart, as on software iWARP.
    address: Option<IpAddr>,
}

pub(super) struct SrpLogin {
    pub nexus: Nexus,
}

impl<P: Platform> Control<P> {
    pub(super) fn consider_srp(&mut self, offer: &Offer, arrival: Arrival) {
        let mut who = None;
        if let Err(rejection) = self.admit_srp(offer, arrival, &mut who) {
            self.reject(offer, who, rejection.1, rejection.encode(&offer.private_data));
        }
    }

    fn admit_srp(&mut self, offer: &Offer, arrival: Arrival, who: &mut Option<Who>) -> Result<(), Rejection> {
        let login = srp::Login::parse(&offer.private_data)?;
        let found = self.targets_at(&arrival).find(|(_, target)| target.srp_id == login.target);
        let target_name = found.map_or(login.target.to_string(), |(_, target)| target.iqn.clone());
        let who = who
            .insert(Who {
                initiator: login.initiator.to_string(),
                target: Some(target_name.clone()),
                proven: Vec::new(),
            })
            .clone();
        let (index, target) = found.ok_or(Rejection::NO_SUCH_TARGET)?;
        let units = self.units(&arrival, target, &who.initiator, &[]).ok_or(Rejection::NOT_ALLOWED)?;
        let address = (login.initiator.guid() == 0).then(|| arrival.peer.ip());
        let port_id = arrival.port_id;
        let key = SessionKey::Srp(NexusId { initiator: login.initiator, target: index, port_id, address });
        let old = match (self.living(&key).count(), login.joins_others) {
            (0, _) => OldChannels::None,
            (_, false) => OldChannels::Ended,
            (srp::Login::MAX_CHANNELS.., true) => return Err(Rejection::TOO_MANY_CHANNELS),
            (_, true) => OldChannels::Kept,
        };
        if !matches!(old, OldChannels::Kept) && self.is_drained(&arrival, target, &who.initiator, &[]) {
            return Err(Rejection::no_resources(Cause::Denied(Denial::Drained)));
        }
        let others = self.living(&key).filter(|_| login.joins_others);
        let (joins, shared) = others.filter_map(|(other, its)| Some((other, nexus(its, &units)?))).next().unzip();
        let registrant = Registrant::Srp {
            id: login.initiator.0.to_be_bytes(),
            address,
            target: target_name.clone(),
            port: port_id,
        };
        let caller = Caller { registrant, port: port_id, ports: self.port_ids_of(target) };
        let nexus =
            shared.unwrap_or_else(|| Nexus::new(srp::target_port(login.target, port_id, target_name), caller, units));
        let (plan, credits) = login.plan(self.port(&arrival).queue_depth, offer.max_work_requests, old);
        let begin = |control: &Self, _, slot, _: &Arrival| {
            let settings = srp::Settings { slot, target: index, credits };
            let channel = Channel::new(settings, &login, nexus.clone(), control.now);
            let channel = channel.map_err(|_| Cause::OUT_OF_MEMORY)?;
            Ok((Login::Srp(SrpLogin { nexus }), Protocol::Srp(channel)))
        };
        let accepted = self.accept(offer, arrival, plan, begin);
        // Even if this login finds no room, its next try then has that of the old channels.
        if !login.joins_others {
            self.replace_session(&key);
        }
        let id = accepted.map_err(Rejection::no_resources)?;
        let record = self.record(id);
        (record.who, record.target, record.negotiated) = (Some(who), Some(index), login.negotiated(credits));
        let from = address.map(|address| format!(" {address}")).unwrap_or_default();
        self.meet_host(id, format!("srp {port_id}{from}"), joins);
        self.join_session(id, key, self.now + PATIENCE);
        Ok(())
    }

    pub(super) fn srp_request(&mut self, id: ConnectionId, request: Request) {
        match request {
            Request::Cleared(round) => self.cleared(id, round),
            Request::Rediscovered => self.update_known(id),
            Request::Clear { unit, reset } => {
                let on_core = |(_, record): &(_, &Record)| matches!(record.stage, Stage::OnCore | Stage::Draining);
                let channels: Vec<_> = self.family(id).filter(on_core).map(|(channel, _)| channel).collect();
                let volumes = reset.then_some(unit.volume).into_iter().collect();
                let round = self.reset(id, volumes, channels.iter().copied().collect());
                channels.into_iter().for_each(|channel| self.notify(channel, Notice::Clear { round, unit }));
            }
        }
    }
}

/// A channel's nexus, if a further channel with this view of the target may share it.
fn nexus(record: &Record, units: &[Unit]) -> Option<Nexus> {
    let Login::Srp(its) = &record.login else { return None };
    its.nexus.units().eq(units.iter().copied()).then(|| its.nexus.clone())
}
