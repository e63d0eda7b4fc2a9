//! What a session and its data mover, TCP or iSER, need of each other.

use tiderace_rdma::Remote;
use tiderace_reactor::{Buffer, Data};
use tiderace_scsi::Outcome;
use zerocopy::IntoBytes;

use crate::parameters::Parameters;
use crate::pdu::{HEADER_BYTES, Header, Pdu, Reject, ResponseNumbers};

/// Enough for sense data, or for the header that a Reject returns.
pub(crate) const SMALL_DATA_BYTES: usize = HEADER_BYTES;

/// Where the initiator lets us put a command's data and take it from. Only iSER has any.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RemoteBuffers {
    pub data_in: Option<Remote>,
    pub data_out: Option<Remote>,
}

/// A PDU that a mover offers to its session.
#[derive(Clone, Copy)]
pub(crate) struct Received<'a> {
    pub header: &'a Header,
    /// Unless `is_whole`, this is an unchecked start of the data, at least a login segment long unless it is bulk data.
    pub data: &'a [u8],
    pub is_whole: bool,
    pub remote: RemoteBuffers,
}

/// What the session has done with a [`Received`] PDU.
pub(crate) enum Disposition {
    /// Nothing was taken. Offer the PDU again at the next poll.
    Deferred,
    /// Any data that is still to come may be passed to `Session::payload`, and is dropped.
    Done,
    /// Pass all of its data to `Session::payload`, from the start.
    WantsPayload,
}

/// Part of a command's data, on its way to the initiator.
#[derive(Clone, Copy)]
pub(crate) struct ReadChunk {
    pub task_tag: u32,
    pub offset: u32,
    pub data_sn: u32,
    pub remote: Remote,
    pub numbers: ResponseNumbers,
    /// With the last part: the command's outcome, which is good.
    pub outcome: Option<Outcome>,
}

/// Each call that sends needs [`Self::has_room`] to have said yes since the last.
pub(crate) trait Mover {
    /// Whether write data is asked for by R2T and comes in Data-Out PDUs, or is fetched by [`Self::fetch`].
    const SOLICITS_IN_BAND: bool;
    /// The most data that a PDU of ours may echo.
    const LONGEST_ECHO: u32;

    /// Whether any one call fits, with this much data if it is [`Self::send`].
    fn has_room(&self, data_bytes: usize) -> bool;
    /// Takes effect after all that has been sent so far.
    fn configure(&mut self, parameters: &Parameters);

    /// Fills in the header's data length.
    fn send(&mut self, header: Header, data: &[u8]);
    /// Like [`Self::send`], for text of any negotiated length. Needs room for a login segment.
    fn send_text(&mut self, header: Header, text: Vec<u8>);
    /// Says how many Data-In PDUs that takes, unless it is the last part.
    fn send_data(&mut self, chunk: ReadChunk, data: Data) -> u32;
    /// Reads into part of `buffer`, which comes back with `tag`. Not called if data is solicited in band.
    fn fetch(&mut self, buffer: Buffer, skip: u32, len: u32, from: Remote, tag: u64);

    fn reject(&mut self, rejected: &Header, reason: u8, numbers: ResponseNumbers) {
        self.send(Reject::new(reason, numbers).header(), rejected.as_bytes());
    }
}
