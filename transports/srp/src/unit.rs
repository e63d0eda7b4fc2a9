//! Information units: the messages of an open channel, one to a Send.

use tiderace_rdma::Outbound;
use tiderace_reactor::{Cause, narrow};
use tiderace_scsi::{Attribute, Cdb, Lun, Outcome, Residual, Status};

use crate::descriptor::{Descriptor, parse_descriptors};

pub(crate) const COMMAND_BYTES: usize = 48;
const SHORTEST_BYTES: usize = 16;
const RESPONSE_BYTES: usize = 36;
/// With sense data in the fixed format.
pub(crate) const LONGEST_RESPONSE_BYTES: usize = RESPONSE_BYTES + 18;

const MANAGE_TASKS: u8 = 0x01;
const COMMAND: u8 = 0x02;
const INITIATOR_LOGOUT: u8 = 0x03;
const CREDIT_RESPONSE: u8 = 0x41;
const TARGET_LOGOUT: u8 = 0x80;
const CREDIT_REQUEST: u8 = 0x81;
const RESPONSE: u8 = 0xc1;

pub(crate) type Tag = [u8; 8];

pub(crate) struct Command<'a> {
    pub tag: Tag,
    pub lun: Lun,
    /// `None` is one that we lack.
    pub attribute: Option<Attribute>,
    pub cdb: Cdb,
    pub data_out: Descriptor<'a>,
    pub data_in: Descriptor<'a>,
}

pub(crate) struct Management {
    pub tag: Tag,
    pub lun: Lun,
    pub function: u8,
    pub managed: Tag,
}

pub(crate) enum Unit<'a> {
    Command(Command<'a>),
    Management(Management),
    CreditResponse,
    Logout,
}

#[inline]
fn bytes<const N: usize>(header: &[u8; COMMAND_BYTES], at: usize) -> [u8; N] {
    std::array::from_fn(|index| header[at + index])
}

impl<'a> Unit<'a> {
    #[inline]
    pub fn parse(message: &'a [u8], immediate_offset: Option<u16>) -> Result<Self, Cause> {
        match (message.first().filter(|_| message.len() >= SHORTEST_BYTES), message.first_chunk()) {
            (Some(&COMMAND), Some(header)) => {
                let [data_out, data_in] = parse_descriptors(header, message, immediate_offset)?;
                let attribute = match header[29] & 0x07 {
                    0 => Some(Attribute::Simple),
                    1 => Some(Attribute::HeadOfQueue),
                    2 => Some(Attribute::Ordered),
                    _ => None,
                };
                let (tag, lun, cdb) = (bytes(header, 8), Lun(bytes(header, 20)), Cdb(bytes(header, 32)));
                Ok(Self::Command(Command { tag, lun, attribute, cdb, data_out, data_in }))
            }
            (Some(&MANAGE_TASKS), Some(header)) => Ok(Self::Management(Management {
                tag: bytes(header, 8),
                lun: Lun(bytes(header, 20)),
                function: header[30],
                managed: bytes(header, 32),
            })),
            (Some(&CREDIT_RESPONSE), _) => Ok(Self::CreditResponse),
            (Some(&INITIATOR_LOGOUT), _) => Ok(Self::Logout),
            (None | Some(&COMMAND | &MANAGE_TASKS), _) => Err(Cause::Protocol("an SRP message is too short")),
            _ => Err(Cause::Protocol("an SRP message is of no known type")),
        }
    }
}

/// Stages a message that starts as all of ours do.
#[inline]
fn send(outbound: &mut Outbound, kind: u8, word: u32, tag: Tag, len: usize) -> &mut [u8] {
    let message = outbound.send(len);
    message.fill(0);
    message[0] = kind;
    message[4..8].copy_from_slice(&word.to_be_bytes());
    message[8..16].copy_from_slice(&tag);
    message
}

/// `writes` says which of the two residuals the outcome's is.
#[inline]
pub(crate) fn send_response(outbound: &mut Outbound, tag: Tag, credits: u32, outcome: Outcome, writes: bool) {
    const SENSE_VALID: u8 = 0x02;
    let sense = if let Status::CheckCondition(sense) = outcome.status { &sense.fixed_format()[..] } else { &[] };
    let message = send(outbound, RESPONSE, credits, tag, RESPONSE_BYTES + sense.len());
    let (overflow, at) = if writes { (0x04, 20) } else { (0x10, 24) };
    let (flags, residual) = match outcome.residual {
        Residual::None => (0, 0),
        Residual::Over(bytes) => (overflow, bytes),
        Residual::Under(bytes) => (overflow << 1, bytes),
    };
    (message[18], message[19]) = (flags | if sense.is_empty() { 0 } else { SENSE_VALID }, outcome.status.code());
    message[at..at + 4].copy_from_slice(&residual.to_be_bytes());
    message[28..32].copy_from_slice(&narrow(sense.len()).to_be_bytes());
    message[RESPONSE_BYTES..].copy_from_slice(sense);
}

pub(crate) fn send_management_response(outbound: &mut Outbound, tag: Tag, credits: u32, code: u8) {
    const RESPONSE_VALID: u8 = 0x01;
    let message = send(outbound, RESPONSE, credits, tag, RESPONSE_BYTES + 4);
    (message[18], message[35], message[39]) = (RESPONSE_VALID, 4, code);
}

pub(crate) fn send_credit_request(outbound: &mut Outbound, credits: u32) {
    send(outbound, CREDIT_REQUEST, credits, Tag::default(), SHORTEST_BYTES);
}

pub(crate) fn send_logout(outbound: &mut Outbound) {
    const NO_REASON_GIVEN: u32 = 0;
    send(outbound, TARGET_LOGOUT, NO_REASON_GIVEN, Tag::default(), SHORTEST_BYTES);
}
