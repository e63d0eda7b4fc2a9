//! A login, in the form that it has in the private data of the RDMA connection manager.

use tiderace_rdma::Plan;
use tiderace_reactor::{Cause, Denial, narrow};
use tiderace_scsi::TargetPort;
use tiderace_settings::PortId;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::descriptor::MAX_IMMEDIATE_BYTES;
use crate::iu::LONGEST_RESPONSE_BYTES;
use crate::wire::{
    Command, ImmediateDescriptor, LoginReject, LoginRequest, LoginResponse, Response, Tag, buffer_formats, iu_type,
};

const SUPPORTED_BUFFER_FORMATS: u16 = buffer_formats::DIRECT | buffer_formats::INDIRECT;
/// Where Linux puts immediate data.
const USUAL_IMMEDIATE_OFFSET: u32 = 68;
const SHORTEST_IU_BYTES: u32 = 64;
const LONGEST_IU_BYTES: u32 = USUAL_IMMEDIATE_OFFSET + MAX_IMMEDIATE_BYTES;
/// Linux sizes its receives by this at its first login only, so it may never grow.
const LONGEST_TO_INITIATOR_BYTES: u32 = 256;
/// For a credit response and a logout, which cost no credit.
const FREE_RECEIVES: u32 = 2;

pub fn target_port(id: PortId, relative_id: u16, device_name: String) -> TargetPort {
    const SRP_PROTOCOL: u8 = 0x4;
    const SRP_VERSION: u16 = 0x0940;
    let port_name = format!("eui.{:032X},t,0x{relative_id:04x}", id.0);
    TargetPort { protocol: SRP_PROTOCOL, version_descriptor: SRP_VERSION, relative_id, port_name, device_name }
}

/// The reason code of a login reject, and what it means here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection(u32, pub Cause);

impl Rejection {
    pub const NO_SUCH_TARGET: Self =
        Self(LoginReject::UNABLE_TO_ASSOCIATE_CHANNEL, Cause::Denied(Denial::NoSuchTarget));
    pub const NOT_ALLOWED: Self = Self(LoginReject::NO_REASON_SPECIFIED, Cause::Denied(Denial::NotAllowed));
    pub const TOO_MANY_CHANNELS: Self =
        Self(LoginReject::CHANNEL_LIMIT_REACHED, Cause::Refused("the host has 512 channels already; lower ch_count"));

    pub fn no_resources(cause: Cause) -> Self {
        Self(LoginReject::INSUFFICIENT_RESOURCES, cause)
    }

    /// The private data that answers `request`.
    pub fn encode(self, request: &[u8]) -> Vec<u8> {
        let reject = LoginReject {
            iu_type: iu_type::LOGIN_REJ,
            reason: self.0.into(),
            // The request starts with its tag, and may be too short for the rest.
            tag: request.first_chunk().copied().unwrap_or_default(),
            supported_buffer_formats: SUPPORTED_BUFFER_FORMATS.into(),
            ..LoginReject::new_zeroed()
        };
        reject.as_bytes().to_vec()
    }
}

/// What became of the channels that the nexus had: the multichannel result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldChannels {
    None = 0,
    Ended = 1,
    Kept = 2,
}

#[derive(Clone, Copy, Debug)]
pub struct Login {
    pub initiator: PortId,
    pub target: PortId,
    /// If not, the nexus's other channels must end first.
    pub joins_others: bool,
    tag: Tag,
    max_iu_bytes: u32,
    /// From the start of a command, if it may carry data.
    pub(crate) immediate_offset: Option<u16>,
}

impl Login {
    pub const MAX_CHANNELS: usize = 512;

    pub fn negotiated(&self, credits: u16) -> Vec<(&'static str, String)> {
        vec![
            ("credits", credits.to_string()),
            ("message_bytes", self.max_iu_bytes.to_string()),
            ("immediate_data", self.immediate_offset.is_some().to_string()),
            ("multichannel", self.joins_others.to_string()),
        ]
    }

    pub fn parse(request: &[u8]) -> Result<Self, Rejection> {
        let malformed = |what| Rejection(LoginReject::NO_REASON_SPECIFIED, Cause::Protocol(what));
        let request = match LoginRequest::ref_from_prefix(request) {
            Ok((request, _)) if request.iu_type == iu_type::LOGIN_REQ => request,
            _ => return Err(malformed("its connection request is no SRP login; check the port number")),
        };
        let asked_bytes = request.requested_max_it_iu_length.get();
        let multichannel_action = request.flags & LoginRequest::MULTICHANNEL_ACTION;
        let wants_immediate = request.flags & LoginRequest::IMMEDIATE_DATA_REQUESTED != 0;
        if asked_bytes < SHORTEST_IU_BYTES || multichannel_action > LoginRequest::INDEPENDENT_CHANNEL {
            return Err(malformed("its SRP login has a field out of range; check the port number"));
        }
        if request.required_buffer_formats.get() & !SUPPORTED_BUFFER_FORMATS != 0 {
            let cause = Cause::Refused("it needs a descriptor format other than direct and indirect");
            return Err(Rejection(LoginReject::UNSUPPORTED_DESCRIPTOR_FORMAT, cause));
        }
        // Linux keeps to its own length whatever we answer, but that is short once it has no immediate data.
        if asked_bytes > LONGEST_IU_BYTES && !wants_immediate {
            return Err(Rejection(
                LoginReject::IT_IU_LENGTH_TOO_LARGE,
                Cause::Refused("it asks to send messages of more than 8260 bytes; set max_it_iu_size=8260"),
            ));
        }
        let offset = request.immediate_data_offset.get();
        let lowest_offset = narrow(size_of::<Command>() + size_of::<ImmediateDescriptor>());
        let offset_fits = (lowest_offset..asked_bytes).contains(&offset.into());
        Ok(Self {
            initiator: PortId(request.initiator_port_id.get()),
            target: PortId(request.target_port_id.get()),
            joins_others: multichannel_action == LoginRequest::INDEPENDENT_CHANNEL,
            tag: request.tag,
            max_iu_bytes: asked_bytes.min(LONGEST_IU_BYTES),
            immediate_offset: (wants_immediate && offset_fits && asked_bytes <= LONGEST_IU_BYTES).then_some(offset),
        })
    }

    /// The shape of the connection, and its credits: what the device leaves of `queue_depth`, and one to manage tasks.
    pub fn plan(&self, queue_depth: u16, max_work_requests: u32, old: OldChannels) -> (Plan, u16) {
        let room = u16::try_from(max_work_requests.saturating_sub(FREE_RECEIVES)).unwrap_or(u16::MAX);
        let credits = (queue_depth + 1).min(room).max(2);
        let mut response = LoginResponse {
            iu_type: iu_type::LOGIN_RSP,
            request_limit_delta: u32::from(credits).into(),
            tag: self.tag,
            max_it_iu_length: self.max_iu_bytes.into(),
            max_ti_iu_length: LONGEST_TO_INITIATOR_BYTES.into(),
            supported_buffer_formats: SUPPORTED_BUFFER_FORMATS.into(),
            flags: old as u8,
            ..LoginResponse::new_zeroed()
        };
        if self.immediate_offset.is_some() {
            response.flags |= LoginResponse::IMMEDIATE_DATA_SUPPORTED;
        }
        let plan = Plan {
            receives: u32::from(credits) + FREE_RECEIVES,
            receive_bytes: self.max_iu_bytes.next_multiple_of(Plan::SLOT_ALIGNMENT),
            sends: Plan::sends_for(credits.into(), max_work_requests),
            send_bytes: narrow(LONGEST_RESPONSE_BYTES).next_multiple_of(Plan::SLOT_ALIGNMENT),
            long_send_bytes: 0,
            response_bytes: narrow(size_of::<Response>()),
            reply: response.as_bytes().to_vec(),
        };
        (plan, credits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As Linux sends it by default.
    fn request(changes: &[(usize, &[u8])]) -> Vec<u8> {
        let mut request = vec![0; 56];
        let usual: [(usize, &[u8]); 5] =
            [(7, &[9]), (8, &[0, 6, 0x80]), (12, &[0, 0, 0x20, 0x44]), (31, &[1]), (47, &[2, 0, 68])];
        for (at, bytes) in usual.iter().chain(changes) {
            request[*at..at + bytes.len()].copy_from_slice(bytes);
        }
        request
    }

    #[test]
    fn linuxs_login_gets_immediate_data_and_a_receive_for_every_credit() {
        let login = Login::parse(&request(&[])).unwrap();
        assert_eq!((login.initiator, login.target, login.joins_others), (PortId(1), PortId(2), false));
        for (depth, limit, expected) in [(128, 1 << 20, 129), (1, 64, 2), (512, 64, 62)] {
            let (plan, credits) = login.plan(depth, limit, OldChannels::Ended);
            assert_eq!((credits, plan.reply[7], plan.reply[15], plan.reply[26]), (expected.into(), expected, 9, 0x81));
            assert!(plan.receives > credits.into() && plan.receives.max(plan.sends) <= limit);
            assert!(plan.receive_bytes >= 8260);
        }
    }

    #[test]
    fn immediate_data_that_does_not_fit_is_declined() {
        for change in [(12, &[0, 1, 0, 0][..]), (48, &[0, 51]), (48, &[0xff, 0xff]), (10, &[0])] {
            let (plan, _) = Login::parse(&request(&[change])).unwrap().plan(8, 64, OldChannels::None);
            assert_eq!((plan.reply[26], &plan.reply[16..20]), (0, &8260_u32.to_be_bytes()[..]));
        }
    }

    #[test]
    fn each_bad_login_has_its_reason() {
        type Changes<'a> = &'a [(usize, &'a [u8])];
        let cases: [(Changes, u8); 5] = [
            (&[(11, &[1])], 0),
            (&[(10, &[2])], 0),
            (&[(12, &[0, 0, 0, 63])], 0),
            (&[(10, &[0]), (13, &[1])], 2),
            (&[(9, &[0x0e])], 4),
        ];
        for (changes, reason) in cases {
            let request = request(changes);
            let reject = Login::parse(&request).unwrap_err().encode(&request);
            assert_eq!((reject[0], &reject[4..8], reject[15]), (0xc2, &[0, 1, 0, reason][..], 9));
        }
        assert_eq!(Login::parse(&[0x80, 0, 0, 0]).unwrap_err().encode(&[0x80, 0, 0, 0]).len(), 32);
    }
}
