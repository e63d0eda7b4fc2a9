//! The half of a connection that runs on the control core: login (RFC 7143, 6.3 and 11.12) and text requests.

mod chap;
mod discovery;
mod parameters;
#[cfg(test)]
mod tests;
mod text;

use tiderace_bdev::{Caller, Registrant};
use tiderace_reactor::{Cause, Denial, wide};
use tiderace_scsi::{Nexus, TargetPort, TaskSet, Unit};

use self::chap::Challenge;
pub use self::chap::{Account, Credential};
pub use self::discovery::Advert;
use self::discovery::TextExchange;
pub(crate) use self::parameters::{MAX_RECEIVE_SEGMENT_BYTES, Parameters};
use self::text::MAX_TEXT_BYTES;
use crate::message::{FullFeature, Negotiation, Then};
use crate::pdu::{self, Header, LOGIN_SEGMENT_BYTES, flag, opcode};
use crate::session::{Tails, max_tasks};
use crate::{Reply, Transport, iser};

const SECURITY: u8 = 0;
const OPERATIONAL: u8 = 1;
const FULL_FEATURE: u8 = 3;
/// The most text in one response over TCP. libiscsi takes only one, so it is generous.
const TCP_TEXT_BYTES: u32 = 256 << 10;

/// What the configuration says, as seen from one connection.
pub trait Directory {
    /// Those that would count for this initiator at this target, or for discovery, each with its name.
    fn accounts(&self, initiator: &str, target: Option<&str>) -> Vec<(String, Account)>;
    /// The target's portal group tag here, if that is not the portal's own.
    fn tag(&self, _target: &str) -> Option<u16> {
        None
    }
    /// Unpredictable bytes.
    fn random(&self) -> [u8; 33];
    /// `proven` are the names of the accounts that it has authenticated as.
    fn admit(&self, initiator: &str, target: &str, proven: &[String]) -> Result<Admission, Refusal>;
    fn discover(&self, initiator: &str) -> Vec<Advert>;
    fn has_session(&self, handle: u16) -> bool;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    /// The target's index.
    pub target: u16,
    pub units: Vec<Unit>,
    /// The ids of all of its ports.
    pub ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoSuchTarget,
    NotAllowed,
    Drained,
}

/// Where a connection came in.
#[derive(Clone, Copy, Debug)]
pub struct Portal {
    pub transport: Transport,
    pub group: u16,
    pub window: u16,
}

/// A second normal session with the same id replaces the first. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId {
    pub initiator: String,
    pub isid: [u8; 6],
    /// `None` for discovery.
    pub target: Option<String>,
    pub group: u16,
}

/// A login's status class and detail, and what it means.
#[derive(Clone, Copy)]
struct Failure(u16, Cause);

const MALFORMED: Failure = Failure(0x0200, Cause::Refused("its login request is malformed or out of sequence"));

enum Security {
    Open,
    /// CHAP it is.
    Chosen,
    Challenged(Challenge),
    Passed,
    Refused,
}

pub struct Login {
    security: Security,
    /// The names of the accounts that it has authenticated as.
    pub proven: Vec<String>,
    portal: Portal,
    /// The TSIH that the session gets.
    handle: u16,
    /// The stage that the next request must be in; `None` before the first.
    stage: Option<u8>,
    text: Vec<u8>,
    id: Option<SessionId>,
    admission: Option<Admission>,
    /// Once the login of a normal session is complete.
    pub nexus: Option<Nexus>,
    parameters: Parameters,
    declared_segment: bool,
    exchange: TextExchange,
}

impl Login {
    /// `handle` must not be zero.
    pub fn new(portal: Portal, handle: u16) -> Self {
        Self {
            security: Security::Open,
            proven: Vec::new(),
            portal,
            handle,
            stage: None,
            text: Vec::new(),
            id: None,
            admission: None,
            nexus: None,
            parameters: Parameters::default(),
            declared_segment: false,
            exchange: TextExchange::default(),
        }
    }

    /// Who the initiator says that it is, and what it asks for.
    pub fn id(&self) -> Option<&SessionId> {
        self.id.as_ref()
    }

    pub fn session_handle(&self) -> u16 {
        self.handle
    }

    /// Once this turns true, hold that reply back until any older session with this id has ended.
    pub fn is_complete(&self) -> bool {
        self.stage == Some(FULL_FEATURE)
    }

    pub fn has_begun_chap(&self) -> bool {
        matches!(self.security, Security::Chosen | Security::Challenged(_)) || !self.proven.is_empty()
    }

    /// The volumes that the session reaches.
    pub fn volumes(&self) -> impl Iterator<Item = u16> {
        self.nexus.iter().flat_map(Nexus::units).map(|unit| unit.volume)
    }

    /// What it has been granted.
    pub fn admission(&self) -> Option<&Admission> {
        self.admission.as_ref()
    }

    /// By the keys' own names.
    pub fn negotiated(&self) -> Vec<(&'static str, String)> {
        let (it, digest) = (self.parameters, |is_on| if is_on { "CRC32C" } else { "None" }.into());
        let switch = |is_on| if is_on { "Yes" } else { "No" }.into();
        vec![
            ("AuthMethod", if self.proven.is_empty() { "None" } else { "CHAP" }.into()),
            ("HeaderDigest", digest(it.header_digest)),
            ("DataDigest", digest(it.data_digest)),
            ("MaxRecvDataSegmentLength", it.max_send_segment.to_string()),
            ("MaxBurstLength", it.max_burst.to_string()),
            ("FirstBurstLength", it.first_burst.to_string()),
            ("InitialR2T", switch(it.initial_r2t)),
            ("ImmediateData", switch(it.immediate_data)),
            ("RDMAExtensions", switch(it.rdma_extensions)),
            ("window", self.portal.window.to_string()),
        ]
    }

    pub fn handle(&mut self, Negotiation { header, data }: Negotiation, directory: &impl Directory) -> Reply {
        if let Some(id) = self.id.as_ref().filter(|_| self.is_complete()) {
            let ceiling = match (self.portal.transport, &id.target) {
                (Transport::Tcp, _) => TCP_TEXT_BYTES,
                (Transport::Iser, None) => LOGIN_SEGMENT_BYTES,
                (Transport::Iser, Some(_)) => iser::SESSION_SEGMENT_BYTES,
            };
            return self.exchange.handle(
                &header,
                &data,
                id,
                (&mut self.parameters.max_send_segment, ceiling),
                directory,
            );
        }
        let response =
            Header::new(opcode::LOGIN_RESPONSE, 0, header.get(pdu::TASK_TAG)).with_bytes(8, &header.bytes::<8>(8));
        self.step(&header, &data, response, directory).unwrap_or_else(|Failure(status, cause)| {
            // A challenge gets one answer.
            self.security = Security::Refused;
            Reply { header: response.with_bytes(36, &status.to_be_bytes()), data: Vec::new(), then: Then::Close(cause) }
        })
    }

    fn step(
        &mut self,
        header: &Header,
        data: &[u8],
        response: Header,
        directory: &impl Directory,
    ) -> Result<Reply, Failure> {
        let (stage, next, transit) = (header.0[1] >> 2 & 3, header.0[1] & 3, header.has(flag::FINAL));
        if header.0[3] != 0 {
            return Err(Failure(0x0205, Cause::Refused("it needs an iSCSI version other than 0")));
        }
        match u16::from_be_bytes(header.bytes(14)) {
            0 => {}
            handle if directory.has_session(handle) => {
                return Err(Failure(
                    0x0206,
                    Cause::Refused("a session has one connection at most; use multipath in place of MC/S"),
                ));
            }
            _ => return Err(Failure(0x020a, Cause::Refused("it asks to join a session that does not exist"))),
        }
        let valid_transit = next > stage && next != 2 && !header.has(flag::CONTINUE);
        if stage > OPERATIONAL || *self.stage.get_or_insert(stage) != stage || (transit && !valid_transit) {
            self.stage = None;
            return Err(MALFORMED);
        }
        self.text.extend(data);
        if self.text.len() > MAX_TEXT_BYTES {
            return Err(Failure(0x0200, Cause::Refused("its login request has more than 64 KiB of text")));
        }
        let stay = response.with_bytes(1, &[stage << 2]);
        if header.has(flag::CONTINUE) {
            return Ok(Reply { header: stay, data: Vec::new(), then: Then::Continue });
        }
        let data = self.answer(header.bytes(8), stage, transit, directory)?;
        if !transit || !matches!(self.security, Security::Passed) {
            return Ok(Reply { header: stay, data, then: Then::Continue });
        }
        let response = response.with_bytes(1, &[flag::FINAL | stage << 2 | next]);
        let (header, then) = match next {
            FULL_FEATURE => (response.with_bytes(14, &self.handle.to_be_bytes()), Then::Begin(self.full_feature()?)),
            _ => (response, Then::Continue),
        };
        self.stage = Some(next);
        Ok(Reply { header, data, then })
    }

    fn answer(
        &mut self,
        isid: [u8; 6],
        stage: u8,
        leaves: bool,
        directory: &impl Directory,
    ) -> Result<Vec<u8>, Failure> {
        let (request, mut answers) = (std::mem::take(&mut self.text), Vec::new());
        let mut pairs = text::parse(&request).ok_or(MALFORMED)?;
        if self.id.is_none() {
            self.identify(&pairs, isid)?;
            if let Some(SessionId { target: Some(target), group, .. }) = &mut self.id {
                *group = directory.tag(target).unwrap_or(*group);
                text::put(&mut answers, "TargetPortalGroupTag", *group);
            }
        }
        self.authenticate(&pairs, stage, leaves, directory, &mut answers)?;
        // FirstBurstLength may not exceed it, wherever that stands.
        pairs.sort_by_key(|(key, _)| *key != "MaxBurstLength");
        for (key, value) in pairs {
            match key {
                // Only the first request's count.
                "InitiatorName" | "TargetName" | "SessionType" => {}
                "AuthMethod" | "CHAP_A" | "CHAP_I" | "CHAP_C" | "CHAP_N" | "CHAP_R" if stage == SECURITY => {}
                _ => self
                    .parameters
                    .negotiate(key, value, self.portal.transport)
                    .into_iter()
                    .for_each(|answer| text::put(&mut answers, key, answer)),
            }
        }
        if stage == OPERATIONAL
            && self.portal.transport == Transport::Tcp
            && !std::mem::replace(&mut self.declared_segment, true)
        {
            text::put(&mut answers, "MaxRecvDataSegmentLength", MAX_RECEIVE_SEGMENT_BYTES);
        }
        if answers.len() > wide(LOGIN_SEGMENT_BYTES) {
            return Err(Failure(
                0x0200,
                Cause::Refused("its login request has more keys than one response can answer"),
            ));
        }
        Ok(answers)
    }

    fn identify(&mut self, pairs: &[(&str, &str)], isid: [u8; 6]) -> Result<(), Failure> {
        let value = |wanted| text::value(pairs, wanted);
        let name = |key, missing| match value(key).filter(|name| !name.is_empty()) {
            Some(name) if name.len() > Registrant::MAX_NAME_BYTES => {
                Err(Failure(0x0200, Cause::Refused("a name in its login is longer than 223 bytes")))
            }
            Some(name) => Ok(name.to_ascii_lowercase()),
            None => Err(Failure(0x0207, Cause::Refused(missing))),
        };
        let initiator = name("InitiatorName", "its login has no InitiatorName")?;
        let target = match value("SessionType") {
            Some("Discovery") => None,
            Some("Normal") | None => Some(name("TargetName", "its login has no TargetName")?),
            Some(_) => return Err(Failure(0x0209, Cause::Refused("it asks for an unknown SessionType"))),
        };
        self.id = Some(SessionId { initiator, isid, target, group: self.portal.group });
        Ok(())
    }

    /// Takes the security stage one step on. Nothing is admitted but through this.
    fn authenticate(
        &mut self,
        pairs: &[(&str, &str)],
        stage: u8,
        leaves: bool,
        directory: &impl Directory,
        answers: &mut Vec<u8>,
    ) -> Result<(), Failure> {
        let failed = |cause| Failure(0x0201, cause);
        let Some(SessionId { initiator, target, .. }) = &self.id else { return Err(MALFORMED) };
        let accounts = || directory.accounts(initiator, target.as_deref());
        let methods = text::value(pairs, "AuthMethod").filter(|_| stage == SECURITY);
        let offers = |wanted| methods.is_some_and(|methods| methods.split(',').any(|method| method == wanted));
        match &self.security {
            Security::Passed => return Ok(()),
            Security::Refused => return Err(MALFORMED),
            Security::Open if offers("CHAP") && !accounts().is_empty() => {
                text::put(answers, "AuthMethod", "CHAP");
                self.security = Security::Chosen;
                return Ok(());
            }
            Security::Open if offers("None") => text::put(answers, "AuthMethod", "None"),
            Security::Open if methods.is_some() => {
                return Err(failed(Cause::Denied(Denial::NoSecret)));
            }
            Security::Open if stage == SECURITY && !leaves => return Ok(()),
            Security::Open => {}
            Security::Chosen => {
                self.security =
                    Security::Challenged(Challenge::new(pairs, directory.random(), answers).map_err(failed)?);
                return Ok(());
            }
            Security::Challenged(challenge) => {
                self.proven = challenge.check(pairs, accounts(), answers).map_err(failed)?
            }
        }
        let lacks_proof = self.proven.is_empty() && !accounts().is_empty();
        let admission = target.as_ref().map(|target| directory.admit(initiator, target, &self.proven));
        self.admission = match admission.transpose() {
            Ok(None) | Err(Refusal::NotAllowed) if lacks_proof => Err(failed(Cause::Denied(Denial::MustAuthenticate))),
            Ok(admission) => Ok(admission),
            Err(Refusal::NoSuchTarget) => Err(Failure(0x0203, Cause::Denied(Denial::NoSuchTarget))),
            Err(Refusal::Drained) => Err(Failure(0x0301, Cause::Denied(Denial::Drained))),
            Err(Refusal::NotAllowed) => Err(Failure(0x0202, Cause::Denied(Denial::NotAllowed))),
        }?;
        self.security = Security::Passed;
        Ok(())
    }

    fn full_feature(&mut self) -> Result<Box<FullFeature>, Failure> {
        const ISCSI_PROTOCOL: u8 = 0x5;
        const ISCSI_VERSION: u16 = 0x0960;
        let parameters = self.parameters;
        let Some(SessionId { initiator: name, isid, target: Some(device_name), group }) = self.id.clone() else {
            let (nexus, tasks) = (Nexus::default(), TaskSet::new(0));
            return Ok(Box::new(FullFeature { parameters, target: None, nexus, tasks, tails: Tails::default() }));
        };
        let admission = self.admission.as_ref().ok_or(MALFORMED)?;
        if self.portal.transport == Transport::Iser && !parameters.rdma_extensions {
            return Err(Failure(0x0200, Cause::Refused("it connects over RDMA without offering RDMAExtensions=Yes")));
        }
        let registrant = Registrant::Iscsi { name, isid, target: device_name.clone(), port: self.portal.group };
        let caller = Caller { registrant, port: self.portal.group, ports: admission.ports.clone() };
        let port = TargetPort {
            protocol: ISCSI_PROTOCOL,
            version_descriptor: ISCSI_VERSION,
            relative_id: self.portal.group,
            port_name: format!("{device_name},t,0x{group:04x}"),
            device_name,
        };
        let capacity = max_tasks(self.portal.window);
        let tails = Tails::new(capacity).map_err(|_| Failure(0x0302, Cause::OUT_OF_MEMORY))?;
        let (nexus, tasks) = (Nexus::new(port, caller, admission.units.iter().copied()), TaskSet::new(capacity));
        self.nexus = Some(nexus.clone());
        Ok(Box::new(FullFeature { parameters, target: Some(admission.target), nexus, tasks, tails }))
    }
}
