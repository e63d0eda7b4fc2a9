//! Our PDUs.

use crc32c::crc32c;
use tiderace_bdev::CommandHandle;
use tiderace_nvme::Completion;
use tiderace_reactor::{Buffer, Data, narrow};
use tiderace_tcp::Outbound;

use super::{COMMON_BYTES, DIGEST_BYTES, Fatal, OPENING_BYTES, SHORT_HEADER_BYTES, flag, kind};
use crate::mover::{HostBuffer, Mover, Part, StreamMover};

const MAX_ALIGNMENT_BYTES: usize = 128;
/// All that goes around one piece of data, with its completion.
const FRAME_BYTES: usize = MAX_ALIGNMENT_BYTES + SHORT_HEADER_BYTES + 2 * DIGEST_BYTES;
/// Copied data goes in multiples of this.
const COPY_UNIT_BYTES: usize = 512;

/// What the opening of a connection has settled.
#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub header_digest: bool,
    pub data_digest: bool,
    /// Where the data starts in our PDUs.
    data_offset: u8,
}

impl Options {
    /// `alignment` is as the host has given it, and at most 31.
    pub fn new(header_digest: bool, data_digest: bool, alignment: u8) -> Self {
        let headers: u8 = if header_digest { 28 } else { 24 };
        Self { header_digest, data_digest, data_offset: headers.next_multiple_of((alignment + 1) * 4) }
    }

    #[inline]
    pub fn header_digest_bytes(self) -> usize {
        DIGEST_BYTES * usize::from(self.header_digest)
    }

    #[inline]
    pub fn data_digest_bytes(self) -> usize {
        DIGEST_BYTES * usize::from(self.data_digest)
    }

    #[inline]
    pub fn flags(self, has_data: bool) -> u8 {
        flag::HEADER_DIGEST * u8::from(self.header_digest) + flag::DATA_DIGEST * u8::from(self.data_digest && has_data)
    }
}

pub(super) struct Writer<'a> {
    pub options: Options,
    pub outbound: &'a mut Outbound,
}

#[inline]
fn header<const N: usize>(kind: u8, flags: u8, data_offset: u8, total: usize) -> [u8; N] {
    let mut header = [0; N];
    header[..4].copy_from_slice(&[kind, flags, N.to_le_bytes()[0], data_offset]);
    header[4..COMMON_BYTES].copy_from_slice(&narrow(total).to_le_bytes());
    header
}

/// What the headers of data and of a request for data share.
#[inline]
fn range(part: Part, tag: u16, len: u32) -> [u8; 16] {
    (u128::from(part.id) | u128::from(tag) << 16 | u128::from(part.offset) << 32 | u128::from(len) << 64).to_le_bytes()
}

impl Writer<'_> {
    /// The first thing that is sent, so there is room for it.
    pub fn opened(&mut self, longest_data: u32) {
        let mut response = header::<OPENING_BYTES>(kind::OPENED, 0, 0, OPENING_BYTES);
        response[11] = self.options.flags(true);
        response[12..16].copy_from_slice(&longest_data.to_le_bytes());
        self.outbound.batch().push_bytes(&response);
    }

    pub fn has_room_to_terminate(&self) -> bool {
        self.outbound.has_room(SHORT_HEADER_BYTES + OPENING_BYTES)
    }

    pub fn terminate(&mut self, fatal: Fatal, at_fault: &[u8]) {
        let mut request =
            header::<SHORT_HEADER_BYTES>(kind::TARGET_TERMINATES, 0, 0, SHORT_HEADER_BYTES + at_fault.len());
        request[8] = fatal.status;
        request[10..14].copy_from_slice(&fatal.detail.to_le_bytes());
        self.outbound.batch().push_bytes(&request);
        self.outbound.batch().push_bytes(at_fault);
    }

    /// For a PDU that has `data_len` bytes of data, or none.
    #[inline]
    fn push_header(&mut self, kind: u8, flags: u8, fields: [u8; 16], data_len: usize) {
        let (options, batch) = (self.options, self.outbound.batch());
        let headers = SHORT_HEADER_BYTES + options.header_digest_bytes();
        let (data_offset, total) = match data_len {
            0 => (0, headers),
            _ => (options.data_offset, usize::from(options.data_offset) + data_len + options.data_digest_bytes()),
        };
        let mut header = header::<SHORT_HEADER_BYTES>(kind, flags | options.flags(data_len > 0), data_offset, total);
        header[COMMON_BYTES..].copy_from_slice(&fields);
        batch.push_bytes(&header);
        if options.header_digest {
            batch.push_bytes(&crc32c(&header).to_le_bytes());
        }
        if let padding @ 1.. = usize::from(data_offset).saturating_sub(headers) {
            batch.push_bytes(&[0; MAX_ALIGNMENT_BYTES][..padding]);
        }
    }

    #[inline]
    fn begin_data(&mut self, part: Part, len: usize, is_last: bool, implied: bool) {
        let flags = if is_last { flag::LAST | if implied { flag::SUCCESS } else { 0 } } else { 0 };
        self.push_header(kind::TARGET_DATA, flags, range(part, 0, narrow(len)), len);
    }

    #[inline]
    fn end_data(&mut self, part: Part, digest: Option<u32>, completion: Option<Completion>) {
        digest.into_iter().for_each(|digest| self.outbound.batch().push_bytes(&digest.to_le_bytes()));
        completion.into_iter().for_each(|completion| self.complete(completion, part.host));
    }
}

impl Mover for Writer<'_> {
    const KEYED: bool = false;

    #[inline]
    fn has_room(&self) -> bool {
        self.outbound.has_room(FRAME_BYTES + COPY_UNIT_BYTES)
    }

    #[inline]
    fn complete(&mut self, completion: Completion, _: HostBuffer) {
        self.push_header(kind::RESPONSE, 0, completion.encode(), 0);
    }

    #[inline]
    fn send(&mut self, part: Part, data: Data, completion: Option<Completion>, implied: bool) {
        let digest = self.options.data_digest.then(|| crc32c(data.bytes()));
        self.begin_data(part, data.bytes().len(), completion.is_some(), implied);
        self.outbound.batch().push_data(data);
        self.end_data(part, digest, completion.filter(|_| !implied));
    }

    fn fetch(&mut self, part: Part, len: u32, buffer: Buffer, handle: CommandHandle) -> Option<Buffer> {
        self.ask(part, len, handle);
        Some(buffer)
    }

    fn as_stream(&mut self) -> Option<&mut dyn StreamMover> {
        Some(self)
    }
}

impl StreamMover for Writer<'_> {
    fn room_for_copy(&self) -> u32 {
        narrow(self.outbound.room_for_copies().saturating_sub(FRAME_BYTES) / COPY_UNIT_BYTES * COPY_UNIT_BYTES)
    }

    fn send_copy(&mut self, part: Part, bytes: &[u8], completion: Option<Completion>, implied: bool) {
        self.begin_data(part, bytes.len(), completion.is_some(), implied);
        self.outbound.batch().push_bytes(bytes);
        self.end_data(part, self.options.data_digest.then(|| crc32c(bytes)), completion.filter(|_| !implied));
    }

    fn ask(&mut self, part: Part, len: u32, handle: CommandHandle) {
        self.push_header(kind::READY_FOR_DATA, 0, range(part, handle.task, len), 0);
    }
}
