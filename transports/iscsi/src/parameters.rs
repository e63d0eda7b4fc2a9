//! Operational keys, and what we answer to each (RFC 7143, section 13; RFC 7145, section 6).

use std::ops::RangeInclusive;

use tiderace_bdev::MAX_UNSOLICITED_BYTES;
use tiderace_reactor::CHUNK_BYTES;

use crate::pdu::LOGIN_SEGMENT_BYTES;
use crate::text::{boolean, number, yes_or_no};

/// A PDU's data must fit a chunk.
pub const MAX_RECEIVE_SEGMENT_BYTES: u32 = CHUNK_BYTES;
/// After its login, Linux's iSER posts receives with room for this much data, whatever it has negotiated.
pub const ISER_SESSION_SEGMENT_BYTES: u32 = 128;
pub const MAX_BURST_BYTES: u32 = 1 << 20;
pub const LENGTHS: RangeInclusive<u32> = 512..=0xff_ffff;
const REJECT: &str = "Reject";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Iser,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub header_digest: bool,
    pub data_digest: bool,
    /// The most data in a PDU that the initiator receives.
    pub max_send_segment: u32,
    pub max_burst: u32,
    pub first_burst: u32,
    pub initial_r2t: bool,
    pub immediate_data: bool,
    pub rdma_extensions: bool,
    /// Linux points the address past the data that it has sent unasked, without negotiating that.
    pub write_address_covers_unsolicited: bool,
}

impl Default for Parameters {
    /// What holds for a key that is never mentioned.
    fn default() -> Self {
        const { assert!(MAX_UNSOLICITED_BYTES >= 65536) };
        Self {
            header_digest: false,
            data_digest: false,
            max_send_segment: LOGIN_SEGMENT_BYTES,
            max_burst: 262_144,
            first_burst: 65536,
            initial_r2t: true,
            immediate_data: true,
            rdma_extensions: false,
            write_address_covers_unsolicited: false,
        }
    }
}

/// Settles a numerical key at the lesser of the offer and `ours`, and gives the answer.
fn lesser(value: &str, legal: RangeInclusive<u32>, ours: u32, result: &mut u32) -> String {
    let Some(offer) = number(value).filter(|offer| legal.contains(offer)) else { return REJECT.into() };
    *result = offer.min(ours);
    result.to_string()
}

/// Settles a Yes or No key, and gives the answer.
fn switch(value: &str, result: &mut bool, decide: impl FnOnce(bool) -> bool) -> String {
    let Some(offer) = boolean(value) else { return REJECT.into() };
    *result = decide(offer);
    yes_or_no(*result).into()
}

/// The initiator's first choice that we can do.
fn digest(offers: &str, transport: Transport, result: &mut bool) -> String {
    let choice = offers.split(',').find(|&offer| offer == "None" || (offer == "CRC32C" && transport == Transport::Tcp));
    *result = choice == Some("CRC32C");
    choice.unwrap_or(if transport == Transport::Iser { "Irrelevant" } else { REJECT }).into()
}

impl Parameters {
    /// Takes an offer or declaration, and gives the answer if it needs one.
    pub fn negotiate(&mut self, key: &str, value: &str, transport: Transport) -> Option<String> {
        let iser = transport == Transport::Iser;
        Some(match key {
            // These answer us, or tell us what we have no use for.
            _ if matches!(value, "NotUnderstood" | "Irrelevant" | REJECT) => return None,
            "InitiatorAlias" | "MaxOutstandingUnexpectedPDUs" | "MaxAHSLength" | "X#NodeArchitecture" => return None,
            // A Hello is answered whether or not it was announced.
            "iSERHelloRequired" => return None,
            "MaxRecvDataSegmentLength" => match number(value).filter(|bytes| LENGTHS.contains(bytes)) {
                Some(bytes) => {
                    self.max_send_segment = bytes;
                    return None;
                }
                None => REJECT.into(),
            },
            "HeaderDigest" => digest(value, transport, &mut self.header_digest),
            "DataDigest" => digest(value, transport, &mut self.data_digest),
            "MaxBurstLength" => lesser(value, LENGTHS, MAX_BURST_BYTES, &mut self.max_burst),
            "FirstBurstLength" => {
                lesser(value, LENGTHS, MAX_UNSOLICITED_BYTES.min(self.max_burst), &mut self.first_burst)
            }
            // Over iSER each unsolicited PDU would use a receive that the command window does not count.
            "InitialR2T" => switch(value, &mut self.initial_r2t, |offer| offer || iser),
            "ImmediateData" => switch(value, &mut self.immediate_data, |offer| offer),
            "RDMAExtensions" => switch(value, &mut self.rdma_extensions, |offer| offer && iser),
            "DataPDUInOrder" | "DataSequenceInOrder" => switch(value, &mut true, |_| true),
            "IFMarker" | "OFMarker" => switch(value, &mut false, |_| false),
            "IFMarkInt" | "OFMarkInt" => REJECT.into(),
            "MaxConnections" | "MaxOutstandingR2T" => lesser(value, 1..=65535, 1, &mut 0),
            "ErrorRecoveryLevel" => lesser(value, 0..=2, 0, &mut 0),
            "DefaultTime2Retain" => lesser(value, 0..=3600, 0, &mut 0),
            // The greater wins, and we need no wait.
            "DefaultTime2Wait" => lesser(value, 0..=3600, 3600, &mut 0),
            "iSCSIProtocolLevel" => lesser(value, 0..=31, 1, &mut 0),
            "TaskReporting" => value.split(',').find(|&offer| offer == "RFC3720").unwrap_or(REJECT).into(),
            "TargetRecvDataSegmentLength" if iser => lesser(value, LENGTHS, LOGIN_SEGMENT_BYTES, &mut 0),
            "InitiatorRecvDataSegmentLength" if iser => {
                lesser(value, LENGTHS, LOGIN_SEGMENT_BYTES, &mut self.max_send_segment)
            }
            "TaggedBufferForSolicitedDataOnly" if iser => {
                self.write_address_covers_unsolicited = boolean(value) == Some(false);
                return None;
            }
            "TargetRecvDataSegmentLength" | "InitiatorRecvDataSegmentLength" => "Irrelevant".into(),
            _ => "NotUnderstood".into(),
        })
    }
}
