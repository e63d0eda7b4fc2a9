//! NVMe/TCP: taking the host's PDUs from a byte stream.
//!
//! Input is never held up. A capsule's data is kept with its task, and other data is asked for only once it has a
//! place.

mod handover;
mod writer;

use std::mem::offset_of;

use crc32c::{crc32c, crc32c_append};
use tiderace_bdev::{Lookahead, Storage, Upcoming};
use tiderace_nvme::{MAX_CAPSULE_DATA_BYTES, Status};
use tiderace_reactor::{Cause, narrow, wide};
use tiderace_tcp::{Inbound, Stream};
use zerocopy::FromBytes;

use self::handover::InPause;
use self::writer::{Options, Writer};
use crate::wire::tcp::{
    CapsuleCmd, CommonHeader, DIGEST_BYTES, IcReq, MAX_PDA, TermReq, TransferHeader, dgst, fes, flag, pdu_type,
};
use crate::{Queue, Request};

/// With sends of four, some connections of SPDK's host ran a quarter slower.
const LENT_READS_IN_A_SEND: usize = 8;
const TLS_CLIENT_HELLO: [u8; 2] = [22, 3];
const NOT_NVME_TCP: &str = "it does not speak NVMe/TCP; check the port number";

/// A fatal transport error: what a termination request tells the host, and what the log tells the operator.
#[derive(Clone, Copy)]
struct Fatal {
    fes: u16,
    fei: u32,
    cause: Cause,
}

impl Fatal {
    #[inline]
    fn new(fes: u16, what: &'static str) -> Self {
        Self { fes, fei: 0, cause: Cause::Protocol(what) }
    }

    /// The header's field at this offset is invalid.
    #[inline]
    fn field(offset: usize, what: &'static str) -> Self {
        Self { fes: fes::INVALID_HEADER_FIELD, fei: narrow(offset), cause: Cause::Protocol(what) }
    }
}

/// The data of an H2CData PDU, which is taken as it arrives.
struct Payload {
    task: u16,
    remaining: usize,
    is_bulk: bool,
    /// So far, if it has one.
    digest: Option<u32>,
}

impl Payload {
    /// Data without a digest need not wait for the end of its PDU, which may be many chunks long.
    fn pass_on_early(&self, queue: &mut Queue, storage: &mut Storage) {
        if self.remaining > 0 && self.digest.is_none() {
            queue.check_data(self.task, true, storage);
        }
    }
}

#[derive(Default)]
enum State {
    /// The host's ICReq comes next.
    #[default]
    Initializing,
    /// The header of a PDU comes next.
    Header,
    /// The rest of an H2CData PDU comes next.
    Payload(Payload),
    /// A termination request waits for room, with the header that was at fault.
    Terminating(Fatal, Vec<u8>),
    /// One side has sent its termination request.
    Terminated,
}

/// Where the parts of a PDU lie, once its header has been checked.
#[derive(Clone, Copy)]
struct Layout {
    /// Without data, the end of the header and its digest.
    data_start: usize,
    data_len: usize,
    /// Beyond the end of the data only if there is a data digest.
    total: usize,
}

/// What a TCP connection remembers between turns, beside its queue.
#[derive(Default)]
pub struct Framing {
    options: Options,
    state: State,
    lookahead: Lookahead,
}

/// The digest that `bytes` starts with.
#[inline]
fn read_digest(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk::<DIGEST_BYTES>().map(|digest| u32::from_le_bytes(*digest))
}

/// Checks the header that `bytes` starts with, whose type calls for `hlen` bytes. `None` if more must come first.
#[inline]
fn check_header(options: Options, common: CommonHeader, hlen: usize, bytes: &[u8]) -> Result<Option<Layout>, Fatal> {
    if usize::from(common.hlen) != hlen {
        return Err(Fatal::field(offset_of!(CommonHeader, hlen), "a PDU has the wrong header length"));
    }
    let header_end = hlen + options.header_digest_bytes();
    if bytes.len() < header_end {
        return Ok(None);
    }
    if options.header_digest {
        let (header, rest) = bytes.split_at(hlen);
        let given = read_digest(rest);
        if given != Some(crc32c(header)) {
            let fei = given.unwrap_or(0);
            return Err(Fatal { fes: fes::HEADER_DIGEST_ERROR, fei, cause: Cause::WRONG_HEADER_DIGEST });
        }
    }
    let total = wide(common.plen.get());
    let has_data = total > header_end;
    if common.flags & (flag::HDGSTF | flag::DDGSTF) != options.flags(has_data) {
        return Err(Fatal::field(offset_of!(CommonHeader, flags), "a PDU's digest flags are not as agreed"));
    }
    let data_start = if has_data { usize::from(common.pdo) } else { header_end };
    let trailer = if has_data { options.data_digest_bytes() } else { 0 };
    if data_start < header_end || total < data_start + trailer {
        let what = "a PDU's length or data offset is less than its header";
        return Err(Fatal::field(offset_of!(CommonHeader, plen), what));
    }
    Ok(Some(Layout { data_start, data_len: total - data_start - trailer, total }))
}

/// The CapsuleCmd that `bytes` seems to start with.
#[inline]
fn peek(bytes: &[u8], queue: &Queue, storage: &Storage) -> Option<Upcoming> {
    let (CapsuleCmd { common, command }, _) = CapsuleCmd::ref_from_prefix(bytes).ok()?;
    let is_command = common.pdu_type == pdu_type::CAPSULE_CMD;
    is_command.then(|| Upcoming { bytes: wide(common.plen.get()), io: queue.peek(command, storage) })
}

/// Hands the queue a CapsuleCmd, once all of it is here. Says how many bytes it has taken.
#[inline]
fn read_capsule(
    layout: Layout,
    bytes: &[u8],
    lookahead: &mut Lookahead,
    queue: &mut Queue,
    writer: &mut Writer,
    storage: &mut Storage,
) -> Result<usize, Fatal> {
    if layout.data_len > wide(MAX_CAPSULE_DATA_BYTES) {
        return Err(Fatal::new(fes::DATA_LIMIT_EXCEEDED, "a capsule has more than 8192 bytes of data"));
    }
    const { assert!(255 + wide(MAX_CAPSULE_DATA_BYTES) + DIGEST_BYTES <= Inbound::LONGEST_WAIT) };
    let Some(pdu) = bytes.get(..layout.total) else { return Ok(0) };
    let Ok((header, _)) = CapsuleCmd::ref_from_prefix(pdu) else { return Ok(0) };
    lookahead.step(bytes, storage, |bytes| peek(bytes, queue, storage));
    let (data, trailer) = pdu[layout.data_start..].split_at(layout.data_len);
    let intact = trailer.is_empty() || read_digest(trailer) == Some(crc32c(data));
    let capsule = if intact { Ok(data) } else { Err(Status::TRANSIENT_TRANSPORT_ERROR) };
    match queue.command(&header.command, capsule, writer, storage) {
        Ok(()) => Ok(layout.total),
        Err(cause) => Err(Fatal { fes: fes::SEQUENCE_ERROR, fei: 0, cause }),
    }
}

impl Framing {
    /// Hands the queue what has arrived, and sends what it has ready.
    pub fn poll(&mut self, queue: &mut Queue, stream: &mut Stream, storage: &mut Storage) -> Result<(), Cause> {
        let Stream { inbound, outbound, .. } = stream;
        let writer = &mut Writer::new(self.options, outbound);
        let mut reads = 0;
        while queue.ended().is_none() && !writer.outbound.pauses_input(reads, LENT_READS_IN_A_SEND) {
            reads += 1;
            if inbound.is_paused() {
                match self.sort_input(inbound, queue)? {
                    InPause::Read => {}
                    InPause::Leave => break,
                    InPause::SetAside(0) => {
                        inbound.want_more();
                        break;
                    }
                    InPause::SetAside(len) => {
                        inbound.consume(len);
                        continue;
                    }
                }
            }
            let bytes = inbound.unread();
            let taken = match self.state {
                State::Header => self.read_header(bytes, queue, writer, storage),
                State::Payload(_) => {
                    let len = self.read_payload(bytes, queue, storage);
                    // Data that was received in its place leaves nothing to take.
                    if len == 0 && matches!(self.state, State::Header) {
                        continue;
                    }
                    Ok(len)
                }
                State::Initializing => self.initialize(bytes, queue, writer),
                State::Terminating(..) | State::Terminated => break,
            };
            match taken {
                Ok(0) => {
                    inbound.want_more();
                    break;
                }
                Ok(len) => inbound.consume(len),
                Err(fatal) => {
                    self.begin_termination(fatal, bytes);
                    queue.end(fatal.cause, storage);
                }
            }
        }
        queue.run(writer, storage);
        writer.send_responses();
        if let State::Terminating(fatal, header) = &self.state
            && writer.has_room_to_terminate()
        {
            writer.terminate(*fatal, header);
            self.state = State::Terminated;
        }
        Ok(())
    }

    /// Lets `receive` put the next part of a long H2CData PDU straight into its I/O buffer. Says whether it has.
    #[inline]
    pub fn receive_bulk(
        &mut self,
        queue: &mut Queue,
        storage: &mut Storage,
        receive: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        let State::Payload(payload @ Payload { is_bulk: true, remaining: 1.., .. }) = &mut self.state else {
            return false;
        };
        let len = queue.fill_data(payload.task, storage, |room| {
            let wanted = room.len().min(payload.remaining);
            let len = receive(&mut room[..wanted]);
            payload.digest = payload.digest.map(|digest| crc32c_append(digest, &room[..len]));
            len
        });
        payload.remaining -= len;
        payload.pass_on_early(queue, storage);
        len > 0
    }

    pub fn is_idle(&self) -> bool {
        !matches!(self.state, State::Terminating(..))
    }

    /// `bytes` starts with the PDU that is at fault. The host's own termination request is not answered.
    #[cold]
    fn begin_termination(&mut self, fatal: Fatal, bytes: &[u8]) {
        self.state = match CommonHeader::read_from_prefix(bytes) {
            Ok((common, _)) if common.pdu_type != pdu_type::H2C_TERM_REQ => {
                let len = usize::from(common.hlen).clamp(size_of::<CommonHeader>(), TermReq::MAX_DATA_BYTES);
                State::Terminating(fatal, bytes[..len.min(bytes.len())].to_vec())
            }
            _ => State::Terminated,
        };
    }

    /// Answers the ICReq. Here and below, the result is the number of bytes taken: none if more must come first.
    #[cold]
    fn initialize(&mut self, bytes: &[u8], queue: &mut Queue, writer: &mut Writer) -> Result<usize, Fatal> {
        const BYTES: usize = size_of::<IcReq>();
        let Ok((common, _)) = CommonHeader::read_from_prefix(bytes) else { return Ok(0) };
        if bytes.starts_with(&TLS_CLIENT_HELLO) {
            let what = "it begins with TLS; connect to an nvme+tls:// listener, or without TLS";
            return Err(Fatal::new(fes::SEQUENCE_ERROR, what));
        }
        if common.pdu_type != pdu_type::IC_REQ {
            return Err(Fatal::new(fes::SEQUENCE_ERROR, NOT_NVME_TCP));
        }
        if usize::from(common.hlen) != BYTES || wide(common.plen.get()) != BYTES {
            return Err(Fatal::field(offset_of!(CommonHeader, hlen), NOT_NVME_TCP));
        }
        let Ok((request, _)) = IcReq::read_from_prefix(bytes) else { return Ok(0) };
        if request.pfv.get() != 0 {
            let cause = Cause::Protocol("it asks for an unknown version of NVMe/TCP");
            return Err(Fatal { fes: fes::UNSUPPORTED_PARAMETER, fei: narrow(offset_of!(IcReq, pfv)), cause });
        }
        if request.hpda > MAX_PDA {
            return Err(Fatal::field(offset_of!(IcReq, hpda), "it asks for an alignment of more than 128 bytes"));
        }
        let header_digest = request.dgst & dgst::HEADER != 0;
        let data_digest = request.dgst & dgst::DATA != 0;
        self.options = Options::new(header_digest, data_digest, request.hpda);
        self.state = State::Header;
        queue.requests.push_back(Request::Digests { header: header_digest, data: data_digest });
        writer.options = self.options;
        writer.initialized();
        Ok(BYTES)
    }

    #[inline]
    fn read_header(
        &mut self,
        bytes: &[u8],
        queue: &mut Queue,
        writer: &mut Writer,
        storage: &mut Storage,
    ) -> Result<usize, Fatal> {
        const TYPE_FIELD: usize = offset_of!(CommonHeader, pdu_type);
        let Ok((common, _)) = CommonHeader::read_from_prefix(bytes) else { return Ok(0) };
        let hlen = match common.pdu_type {
            pdu_type::CAPSULE_CMD => size_of::<CapsuleCmd>(),
            pdu_type::H2C_DATA => size_of::<TransferHeader>(),
            pdu_type::H2C_TERM_REQ => return Err(Fatal::field(TYPE_FIELD, "the host sent a termination request")),
            _ => return Err(Fatal::field(TYPE_FIELD, "a PDU is of a type that a host may not send here")),
        };
        let Some(layout) = check_header(self.options, common, hlen, bytes)? else { return Ok(0) };
        if common.pdu_type == pdu_type::H2C_DATA {
            self.begin_payload(layout, bytes, queue)
        } else {
            read_capsule(layout, bytes, &mut self.lookahead, queue, writer, storage)
        }
    }

    /// Takes an H2CData PDU as far as the start of its data.
    fn begin_payload(&mut self, layout: Layout, bytes: &[u8], queue: &mut Queue) -> Result<usize, Fatal> {
        let Some(before_data) = bytes.get(..layout.data_start) else { return Ok(0) };
        let Ok((header, _)) = TransferHeader::read_from_prefix(before_data) else { return Ok(0) };
        let task = header.ttag.get();
        let len = layout.data_len;
        let Some(missing) = queue.expected_data(task, header.cccid.get()) else {
            return Err(Fatal::field(offset_of!(TransferHeader, ttag), "data came that was not asked for"));
        };
        if len == 0 || wide(header.length.get()) != len {
            return Err(Fatal::field(offset_of!(TransferHeader, length), "a data PDU's two lengths disagree"));
        }
        if header.offset.get() != missing.start || len > missing.len() {
            return Err(Fatal::new(fes::DATA_OUT_OF_RANGE, "a data PDU is not the next part of what was asked for"));
        }
        if len > wide(self.options.max_h2c_data_bytes()) {
            return Err(Fatal::new(fes::DATA_LIMIT_EXCEEDED, "a data PDU is longer than MAXH2CDATA"));
        }
        let digest = self.options.data_digest.then_some(0);
        self.state = State::Payload(Payload { task, remaining: len, is_bulk: len >= Inbound::BULK_BYTES, digest });
        Ok(layout.data_start)
    }

    fn read_payload(&mut self, bytes: &[u8], queue: &mut Queue, storage: &mut Storage) -> usize {
        let State::Payload(payload) = &mut self.state else { return 0 };
        let (data, rest) = bytes.split_at(bytes.len().min(payload.remaining));
        queue.take_data(payload.task, data, storage);
        payload.remaining -= data.len();
        payload.digest = payload.digest.map(|digest| crc32c_append(digest, data));
        let trailer = self.options.data_digest_bytes();
        payload.pass_on_early(queue, storage);
        if payload.remaining > 0 || rest.len() < trailer {
            return data.len();
        }
        let intact = payload.digest.is_none() || payload.digest == read_digest(rest);
        queue.check_data(payload.task, intact, storage);
        self.state = State::Header;
        data.len() + trailer
    }
}
