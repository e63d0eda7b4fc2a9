//! Reads and sends information units (IUs): the messages of an open channel, one to a Send.

use tiderace_rdma::Outbound;
use tiderace_reactor::{Cause, narrow};
use tiderace_scsi::wire::sense::FixedSense;
use tiderace_scsi::{Attribute, Cdb, Lun, Outcome, Residual, Status};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::descriptor::{Descriptor, parse_descriptors};
use crate::wire::{self, CreditRequest, Response, ResponseData, Tag, TargetLogout, TaskManagement, iu_type};

/// With sense data in the fixed format.
pub(crate) const LONGEST_RESPONSE_BYTES: usize = size_of::<Response>() + size_of::<FixedSense>();
const SHORTEST_IU_BYTES: usize = size_of::<CreditRequest>();

/// A command whose descriptors have been checked.
pub(crate) struct Command<'a> {
    pub tag: Tag,
    pub lun: Lun,
    /// `None` is one that we lack.
    pub attribute: Option<Attribute>,
    pub cdb: Cdb,
    pub data_out: Descriptor<'a>,
    pub data_in: Descriptor<'a>,
}

/// What a host may send.
pub(crate) enum InformationUnit<'a> {
    Command(Command<'a>),
    TaskManagement(&'a TaskManagement),
    CreditResponse,
    Logout,
}

impl<'a> InformationUnit<'a> {
    #[inline]
    pub fn parse(message: &'a [u8], immediate_offset: Option<u16>) -> Result<Self, Cause> {
        const TOO_SHORT: Cause = Cause::Protocol("an SRP message is too short");
        let Some([kind, ..]) = message.first_chunk::<SHORTEST_IU_BYTES>() else { return Err(TOO_SHORT) };
        match *kind {
            iu_type::CMD => {
                let (header, _) = wire::Command::ref_from_prefix(message).map_err(|_| TOO_SHORT)?;
                let [data_out, data_in] = parse_descriptors(header, message, immediate_offset)?;
                let attribute = match header.task_attribute & wire::Command::TASK_ATTRIBUTE {
                    wire::Command::SIMPLE => Some(Attribute::Simple),
                    wire::Command::HEAD_OF_QUEUE => Some(Attribute::HeadOfQueue),
                    wire::Command::ORDERED => Some(Attribute::Ordered),
                    _ => None,
                };
                let wire::Command { tag, lun, cdb, .. } = *header;
                Ok(Self::Command(Command { tag, lun, attribute, cdb, data_out, data_in }))
            }
            iu_type::TSK_MGMT => {
                let (request, _) = TaskManagement::ref_from_prefix(message).map_err(|_| TOO_SHORT)?;
                Ok(Self::TaskManagement(request))
            }
            iu_type::CRED_RSP => Ok(Self::CreditResponse),
            iu_type::I_LOGOUT => Ok(Self::Logout),
            _ => Err(Cause::Protocol("an SRP message is of no known type")),
        }
    }
}

#[inline(always)]
fn send(outbound: &mut Outbound, fixed_part: &[u8], data: &[u8]) {
    let (start, rest) = outbound.send(fixed_part.len() + data.len()).split_at_mut(fixed_part.len());
    start.copy_from_slice(fixed_part);
    rest.copy_from_slice(data);
}

#[inline]
fn response(tag: Tag, credits: u32) -> Response {
    Response { iu_type: iu_type::RSP, request_limit_delta: credits.into(), tag, ..Response::new_zeroed() }
}

/// `writes` says which of the two residuals the outcome's is.
#[inline(always)]
pub(crate) fn send_response(outbound: &mut Outbound, tag: Tag, credits: u32, outcome: Outcome, writes: bool) {
    let mut response = Response { status: outcome.status.code(), ..response(tag, credits) };
    let residual_count =
        if writes { &mut response.data_out_residual_count } else { &mut response.data_in_residual_count };
    match outcome.residual {
        Residual::None => {}
        Residual::Over(bytes) => {
            residual_count.set(bytes);
            response.flags = if writes { Response::DOOVER } else { Response::DIOVER };
        }
        Residual::Under(bytes) => {
            residual_count.set(bytes);
            response.flags = if writes { Response::DOUNDER } else { Response::DIUNDER };
        }
    }
    if let Status::CheckCondition(sense) = outcome.status {
        let sense = sense.fixed_format();
        response.flags |= Response::SNSVALID;
        response.sense_data_list_length.set(narrow(size_of_val(&sense)));
        send(outbound, response.as_bytes(), sense.as_bytes());
    } else {
        send(outbound, response.as_bytes(), &[]);
    }
}

pub(crate) fn send_management_response(outbound: &mut Outbound, tag: Tag, credits: u32, rsp_code: u8) {
    let response = Response {
        flags: Response::RSPVALID,
        response_data_list_length: narrow(size_of::<ResponseData>()).into(),
        ..response(tag, credits)
    };
    send(outbound, response.as_bytes(), ResponseData { reserved: [0; 3], rsp_code }.as_bytes());
}

pub(crate) fn send_credit_request(outbound: &mut Outbound, credits: u32) {
    let request = CreditRequest {
        iu_type: iu_type::CRED_REQ,
        request_limit_delta: credits.into(),
        ..CreditRequest::new_zeroed()
    };
    send(outbound, request.as_bytes(), &[]);
}

pub(crate) fn send_logout(outbound: &mut Outbound) {
    let logout = TargetLogout { iu_type: iu_type::T_LOGOUT, ..TargetLogout::new_zeroed() };
    send(outbound, logout.as_bytes(), &[]);
}
