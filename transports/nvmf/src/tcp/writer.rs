//! The PDUs that the controller sends.

use arrayvec::ArrayVec;
use crc32c::crc32c;
use tiderace_bdev::{CommandHandle, WRITE_WINDOW_BYTES};
use tiderace_nvme::Completion;
use tiderace_reactor::{Buffer, CHUNK_BYTES, Data, narrow, wide};
use tiderace_tcp::Outbound;
use zerocopy::{FromZeros, IntoBytes};

use super::Fatal;
use crate::mover::{HostBuffer, Mover, Part, StreamMover};
use crate::wire::tcp::{
    CapsuleResp, CommonHeader, DIGEST_BYTES, IcResp, TermReq, TransferHeader, data_alignment, dgst, flag, pdu_type,
};

const MAX_ALIGNMENT_BYTES: usize = Options::MAX_DATA_OFFSET as usize;
/// All that goes around one piece of data, with its completion.
const FRAME_BYTES: usize = MAX_ALIGNMENT_BYTES + DIGEST_BYTES + RESPONSE_BYTES;
const RESPONSE_BYTES: usize = size_of::<CapsuleResp>() + DIGEST_BYTES;
/// Copied data goes in multiples of this.
const COPY_UNIT_BYTES: usize = 512;

/// What the ICReq and ICResp have settled.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub header_digest: bool,
    pub data_digest: bool,
    /// Where the data starts in our PDUs.
    pub data_offset: u8,
}

impl Options {
    pub const MAX_DATA_OFFSET: u8 = 128;

    /// `hpda` has been checked.
    pub fn new(header_digest: bool, data_digest: bool, hpda: u8) -> Self {
        let header_end = size_of::<TransferHeader>() + DIGEST_BYTES * usize::from(header_digest);
        let data_offset = header_end.next_multiple_of(usize::from(data_alignment(hpda)));
        Self { header_digest, data_digest, data_offset: u8::try_from(data_offset).expect("it is at most 128") }
    }

    #[inline]
    pub fn header_digest_bytes(self) -> usize {
        DIGEST_BYTES * usize::from(self.header_digest)
    }

    #[inline]
    pub fn data_digest_bytes(self) -> usize {
        DIGEST_BYTES * usize::from(self.data_digest)
    }

    /// Hosts send fewer and fuller packets for one long PDU. One with a digest is kept whole until that has been checked.
    pub fn max_h2c_data_bytes(self) -> u32 {
        if self.data_digest { CHUNK_BYTES } else { WRITE_WINDOW_BYTES }
    }

    /// The digest flags of a PDU.
    #[inline]
    pub fn flags(self, has_data: bool) -> u8 {
        let header = if self.header_digest { flag::HDGSTF } else { 0 };
        let data = if self.data_digest && has_data { flag::DDGSTF } else { 0 };
        header | data
    }

    /// For a PDU with the header `H`, and `data_len` bytes of data or none.
    #[inline]
    fn common_header<H>(self, kind: u8, data_len: usize) -> CommonHeader {
        let mut common = CommonHeader::new::<H>(kind);
        common.flags = self.flags(data_len > 0);
        if data_len == 0 {
            common.plen.set(narrow(size_of::<H>() + self.header_digest_bytes()));
        } else {
            common.pdo = self.data_offset;
            common.plen.set(narrow(usize::from(self.data_offset) + data_len + self.data_digest_bytes()));
        }
        common
    }
}

pub(super) struct Writer<'a> {
    pub options: Options,
    pub outbound: &'a mut Outbound,
    /// These go together behind the poll's data, where a host takes them all with one receive.
    responses: ArrayVec<u8, { 128 * RESPONSE_BYTES }>,
}

impl<'a> Writer<'a> {
    /// For one poll, which must end with [`Self::send_responses`].
    #[inline]
    pub fn new(options: Options, outbound: &'a mut Outbound) -> Self {
        Self { options, outbound, responses: ArrayVec::new() }
    }

    /// Sends the ICResp. It is the first thing that is sent, so there is room for it.
    pub fn initialized(&mut self) {
        let mut response = IcResp::new_zeroed();
        response.common = CommonHeader::new::<IcResp>(pdu_type::IC_RESP);
        if self.options.header_digest {
            response.dgst |= dgst::HEADER;
        }
        if self.options.data_digest {
            response.dgst |= dgst::DATA;
        }
        response.maxh2cdata.set(self.options.max_h2c_data_bytes());
        self.outbound.batch().push_bytes(response.as_bytes());
    }

    #[inline]
    fn hold_back(&mut self, bytes: &[u8]) {
        self.responses.try_extend_from_slice(bytes).expect("there is always room for one more response");
    }

    #[inline]
    pub fn send_responses(&mut self) {
        if !self.responses.is_empty() {
            self.outbound.batch().push_bytes(&self.responses);
            self.responses.clear();
        }
    }

    pub fn has_room_to_terminate(&self) -> bool {
        self.outbound.has_room(size_of::<TermReq>() + TermReq::MAX_DATA_BYTES)
    }

    pub fn terminate(&mut self, fatal: Fatal, at_fault: &[u8]) {
        let mut request = TermReq::new_zeroed();
        request.common = CommonHeader::new::<TermReq>(pdu_type::C2H_TERM_REQ);
        request.common.plen.set(narrow(size_of::<TermReq>() + at_fault.len()));
        request.fes.set(fatal.fes);
        request.fei.set(fatal.fei);
        self.outbound.batch().push_bytes(request.as_bytes());
        self.outbound.batch().push_bytes(at_fault);
    }

    /// With its digest, if there is to be one.
    #[inline]
    fn push_header(&mut self, header: &[u8]) {
        self.outbound.batch().push_bytes(header);
        if self.options.header_digest {
            self.outbound.batch().push_bytes(&crc32c(header).to_le_bytes());
        }
    }

    /// Sends a C2HData PDU as far as the start of its data.
    #[inline]
    fn begin_data(&mut self, part: Part, len: usize, is_last: bool, implied: bool) {
        let mut common = self.options.common_header::<TransferHeader>(pdu_type::C2H_DATA, len);
        if is_last {
            common.flags |= flag::LAST_PDU;
        }
        if is_last && implied {
            common.flags |= flag::SUCCESS;
        }
        let header = TransferHeader::new(common, part.cid, 0, part.offset, narrow(len));
        self.push_header(header.as_bytes());
        let header_end = size_of::<TransferHeader>() + self.options.header_digest_bytes();
        let padding = usize::from(common.pdo).saturating_sub(header_end);
        if padding > 0 {
            self.outbound.batch().push_bytes(&[0; MAX_ALIGNMENT_BYTES][..padding]);
        }
    }

    #[inline]
    fn end_data(&mut self, part: Part, digest: Option<u32>, completion: Option<Completion>, implied: bool) {
        if let Some(digest) = digest {
            self.outbound.batch().push_bytes(&digest.to_le_bytes());
        }
        if !implied && let Some(completion) = completion {
            self.complete(completion, part.host);
        }
    }
}

impl Mover for Writer<'_> {
    const KEYED: bool = false;

    #[inline]
    fn has_room(&self) -> bool {
        self.outbound.has_room(self.responses.len() + FRAME_BYTES + COPY_UNIT_BYTES)
    }

    #[inline]
    fn complete(&mut self, completion: Completion, _: HostBuffer) {
        let common = self.options.common_header::<CapsuleResp>(pdu_type::CAPSULE_RESP, 0);
        let response = CapsuleResp { common, completion };
        self.hold_back(response.as_bytes());
        if self.options.header_digest {
            self.hold_back(&crc32c(response.as_bytes()).to_le_bytes());
        }
        if self.responses.remaining_capacity() < RESPONSE_BYTES {
            self.send_responses();
        }
    }

    #[inline]
    fn send(&mut self, part: Part, mut data: Data, completion: Option<Completion>, implied: bool) {
        let digest = self.options.data_digest.then(|| crc32c(data.bytes()));
        self.begin_data(part, wide(data.length()), completion.is_some(), implied);
        self.outbound.batch().push_data(data);
        self.end_data(part, digest, completion, implied);
    }

    fn fetch(&mut self, _: Part, _: u32, _: Buffer, _: CommandHandle) {
        unreachable!("a stream asks for data by R2T")
    }

    fn as_stream(&mut self) -> Option<&mut dyn StreamMover> {
        Some(self)
    }
}

impl StreamMover for Writer<'_> {
    fn room_for_copy(&self) -> u32 {
        let room = self.outbound.room_for_copies().saturating_sub(self.responses.len() + FRAME_BYTES);
        narrow(room / COPY_UNIT_BYTES * COPY_UNIT_BYTES)
    }

    fn send_copy(&mut self, part: Part, bytes: &[u8], completion: Option<Completion>, implied: bool) {
        self.begin_data(part, bytes.len(), completion.is_some(), implied);
        self.outbound.batch().push_bytes(bytes);
        self.end_data(part, self.options.data_digest.then(|| crc32c(bytes)), completion, implied);
    }

    fn request_data(&mut self, part: Part, len: u32, handle: CommandHandle) {
        let common = self.options.common_header::<TransferHeader>(pdu_type::R2T, 0);
        let r2t = TransferHeader::new(common, part.cid, handle.task, part.offset, len);
        self.push_header(r2t.as_bytes());
    }
}
