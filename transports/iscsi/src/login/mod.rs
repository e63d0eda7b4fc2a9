//! The half of a connection that runs on the control core: login (RFC 7143, 6.3 and 11.12) and text requests.

mod chap;
mod directory;
mod discovery;
mod handover;
#[cfg(test)]
mod tests;

use tiderace_bdev::{Caller, MAX_NAME_BYTES, Registrant};
use tiderace_reactor::{Cause, Denial, wide};
use tiderace_scsi::{Nexus, TargetPort};
pub use tiderace_settings::{Account, Credential};
use zerocopy::FromZeros;

use self::chap::Challenge;
pub use self::directory::{Admission, Directory, DiscoveredTarget, Portal, Refusal, SessionId};
use self::discovery::TextExchange;
use crate::message::{AfterReply, FullFeature, Negotiation, Reply};
use crate::parameters::{ISER_SESSION_SEGMENT_BYTES, MAX_RECEIVE_SEGMENT_BYTES, Parameters, Transport};
use crate::pdu::stage::{FULL_FEATURE, OPERATIONAL, SECURITY};
use crate::pdu::{LOGIN_SEGMENT_BYTES, LoginFlags, LoginRequest, LoginResponse, Pdu, login_status, opcode};
use crate::task::TaskResources;
use crate::text::{self, MAX_TEXT_BYTES};

/// The most text in one response over TCP. libiscsi takes only one, so it is generous.
const TCP_TEXT_BYTES: u32 = 256 << 10;

/// A login's status class and detail, and what it means.
#[derive(Clone, Copy)]
struct Failure(u16, Cause);

const MALFORMED: Failure =
    Failure(login_status::INITIATOR_ERROR, Cause::Refused("its login request is malformed or out of sequence"));

enum Security {
    Open,
    /// CHAP has been chosen, and its algorithm not yet.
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
        let it = self.parameters;
        let digest = |is_on| if is_on { "CRC32C" } else { "None" }.into();
        let switch = |is_on| text::yes_or_no(is_on).into();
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
        if self.is_complete()
            && let Some(id) = &self.id
        {
            let ceiling = match (self.portal.transport, &id.target) {
                (Transport::Tcp, _) => TCP_TEXT_BYTES,
                (Transport::Iser, None) => LOGIN_SEGMENT_BYTES,
                (Transport::Iser, Some(_)) => ISER_SESSION_SEGMENT_BYTES,
            };
            let segment_limit = &mut self.parameters.max_send_segment;
            return self.exchange.handle(header.view(), &data, id, segment_limit, ceiling, directory);
        }
        let request = header.view::<LoginRequest>();
        let mut response = LoginResponse {
            opcode: opcode::LOGIN_RESPONSE,
            isid: request.isid,
            tsih: request.tsih,
            initiator_task_tag: request.initiator_task_tag,
            ..LoginResponse::new_zeroed()
        };
        match self.step(request, &data, response, directory) {
            Ok(reply) => reply,
            Err(Failure(status, cause)) => {
                // A challenge gets one answer.
                self.security = Security::Refused;
                response.status.set(status);
                Reply { header: response.header(), data: Vec::new(), then: AfterReply::Close(cause) }
            }
        }
    }

    fn step(
        &mut self,
        request: &LoginRequest,
        data: &[u8],
        mut response: LoginResponse,
        directory: &impl Directory,
    ) -> Result<Reply, Failure> {
        if request.version_min != 0 {
            return Err(Failure(
                login_status::UNSUPPORTED_VERSION,
                Cause::Refused("it needs an iSCSI version other than 0"),
            ));
        }
        match request.tsih.get() {
            0 => {}
            handle if directory.has_session(handle) => {
                let cause = Cause::Refused("a session has one connection at most; use multipath in place of MC/S");
                return Err(Failure(login_status::TOO_MANY_CONNECTIONS, cause));
            }
            _ => {
                return Err(Failure(
                    login_status::SESSION_DOES_NOT_EXIST,
                    Cause::Refused("it asks to join a session that does not exist"),
                ));
            }
        }
        let stage = request.flags.current_stage();
        let next_stage = request.flags.next_stage();
        let may_enter = |next| next > stage && matches!(next, OPERATIONAL | FULL_FEATURE) && !request.flags.continues();
        let is_expected_stage = stage <= OPERATIONAL && self.stage.is_none_or(|expected| expected == stage);
        if !is_expected_stage || !next_stage.is_none_or(may_enter) {
            self.stage = None;
            return Err(MALFORMED);
        }
        self.stage = Some(stage);
        self.text.extend(data);
        if self.text.len() > MAX_TEXT_BYTES {
            return Err(Failure(
                login_status::INITIATOR_ERROR,
                Cause::Refused("its login request has more than 64 KiB of text"),
            ));
        }
        response.flags = LoginFlags::stay(stage);
        if request.flags.continues() {
            return Ok(Reply { header: response.header(), data: Vec::new(), then: AfterReply::Continue });
        }
        let data = self.answer(request.isid, stage, next_stage.is_some(), directory)?;
        let mut then = AfterReply::Continue;
        if let Some(next) = next_stage
            && matches!(self.security, Security::Passed)
        {
            response.flags = LoginFlags::transit(stage, next);
            if next == FULL_FEATURE {
                response.tsih.set(self.handle);
                then = AfterReply::EnterFullFeature(self.full_feature()?);
            }
            self.stage = Some(next);
        }
        Ok(Reply { header: response.header(), data, then })
    }

    fn answer(
        &mut self,
        isid: [u8; 6],
        stage: u8,
        leaves: bool,
        directory: &impl Directory,
    ) -> Result<Vec<u8>, Failure> {
        let request = std::mem::take(&mut self.text);
        let mut answers = Vec::new();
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
                _ => {
                    if let Some(answer) = self.parameters.negotiate(key, value, self.portal.transport) {
                        text::put(&mut answers, key, answer);
                    }
                }
            }
        }
        if stage == OPERATIONAL && self.portal.transport == Transport::Tcp && !self.declared_segment {
            self.declared_segment = true;
            text::put(&mut answers, "MaxRecvDataSegmentLength", MAX_RECEIVE_SEGMENT_BYTES);
        }
        if answers.len() > wide(LOGIN_SEGMENT_BYTES) {
            return Err(Failure(
                login_status::INITIATOR_ERROR,
                Cause::Refused("its login request has more keys than one response can answer"),
            ));
        }
        Ok(answers)
    }

    fn identify(&mut self, pairs: &[(&str, &str)], isid: [u8; 6]) -> Result<(), Failure> {
        let value = |wanted| text::value(pairs, wanted);
        let name = |key, missing| match value(key).filter(|name| !name.is_empty()) {
            Some(name) if name.len() > MAX_NAME_BYTES => Err(Failure(
                login_status::INITIATOR_ERROR,
                Cause::Refused("a name in its login is longer than 223 bytes"),
            )),
            Some(name) => Ok(name.to_ascii_lowercase()),
            None => Err(Failure(login_status::MISSING_PARAMETER, Cause::Refused(missing))),
        };
        let initiator = name("InitiatorName", "its login has no InitiatorName")?;
        let target = match value("SessionType") {
            Some("Discovery") => None,
            Some("Normal") | None => Some(name("TargetName", "its login has no TargetName")?),
            Some(_) => {
                return Err(Failure(
                    login_status::SESSION_TYPE_NOT_SUPPORTED,
                    Cause::Refused("it asks for an unknown SessionType"),
                ));
            }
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
        let failed = |cause| Failure(login_status::AUTHENTICATION_FAILURE, cause);
        let Some(SessionId { initiator, target, .. }) = &self.id else { return Err(MALFORMED) };
        let accounts = || directory.accounts(initiator, target.as_deref());
        let methods = if stage == SECURITY { text::value(pairs, "AuthMethod") } else { None };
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
            Err(Refusal::NoSuchTarget) => Err(Failure(login_status::NOT_FOUND, Cause::Denied(Denial::NoSuchTarget))),
            Err(Refusal::Drained) => Err(Failure(login_status::SERVICE_UNAVAILABLE, Cause::Denied(Denial::Drained))),
            Err(Refusal::NotAllowed) => {
                Err(Failure(login_status::AUTHORIZATION_FAILURE, Cause::Denied(Denial::NotAllowed)))
            }
        }?;
        self.security = Security::Passed;
        Ok(())
    }

    fn full_feature(&mut self) -> Result<Box<FullFeature>, Failure> {
        const ISCSI_PROTOCOL: u8 = 0x5;
        const ISCSI_VERSION: u16 = 0x0960;
        let parameters = self.parameters;
        let Some(SessionId { initiator: name, isid, target: Some(device_name), group }) = self.id.clone() else {
            return Ok(Box::new(FullFeature { parameters, target: None, resources: TaskResources::without_tasks() }));
        };
        let admission = self.admission.as_ref().ok_or(MALFORMED)?;
        if self.portal.transport == Transport::Iser && !parameters.rdma_extensions {
            return Err(Failure(
                login_status::INITIATOR_ERROR,
                Cause::Refused("it connects over RDMA without offering RDMAExtensions=Yes"),
            ));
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
        let nexus = Nexus::new(port, caller, admission.units.iter().copied());
        let resources = TaskResources::new(nexus.clone(), self.portal.window)
            .map_err(|_| Failure(login_status::OUT_OF_RESOURCES, Cause::OUT_OF_MEMORY))?;
        self.nexus = Some(nexus);
        Ok(Box::new(FullFeature { parameters, target: Some(admission.target), resources }))
    }
}
