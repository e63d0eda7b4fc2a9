//! iSCSI on a byte stream: framing, padding, digests, and cutting data into Data-In PDUs.

use crc32c::{crc32c, crc32c_append};
use tiderace_bdev::{Lookahead, Storage, Upcoming};
use tiderace_rdma::Remote;
use tiderace_reactor::{Buffer, Cause, Data, Gather, narrow, wide};
use tiderace_tcp::{Inbound, Outbound, Stream};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::mover::{Disposition, Mover, ReadChunk, Received, RemoteBuffers};
use crate::parameters::{MAX_RECEIVE_SEGMENT_BYTES, Parameters};
use crate::pdu::{DataIn, FINAL, HEADER_BYTES, Header, LOGIN_SEGMENT_BYTES, NO_TAG, Pdu, opcode};
use crate::session::Session;

const DIGEST_BYTES: usize = 4;
/// A header, both digests and the most padding.
const FRAMING_BYTES: usize = HEADER_BYTES + 2 * DIGEST_BYTES + 3;
/// Text is copied into batches in pieces of this size.
const TEXT_PIECE_BYTES: usize = 4096;
/// Sends of eight were a twentieth slower.
const LENT_READS_IN_A_SEND: usize = 4;
const BAD_DATA_DIGEST: Cause =
    Cause::Protocol("wrong data digest; the network or the host's memory is corrupting data");

#[inline]
fn padding(len: usize) -> usize {
    len.wrapping_neg() % 4
}

#[derive(Clone, Copy, Default)]
struct Digests {
    header: bool,
    data: bool,
}

impl Digests {
    /// Where a PDU's data segment starts.
    #[inline]
    fn data_start(self, header: &Header) -> usize {
        HEADER_BYTES + header.ahs_bytes() + if self.header { DIGEST_BYTES } else { 0 }
    }

    /// The length of a PDU's data segment, with its padding and digest.
    #[inline]
    fn segment_bytes(self, header: &Header) -> usize {
        let len = wide(header.data_len());
        len + padding(len) + if self.data && len > 0 { DIGEST_BYTES } else { 0 }
    }
}

/// A data segment that is being taken as it arrives.
struct Payload {
    remaining: usize,
    is_bulk: bool,
    padding: usize,
    /// So far, if the segment has one.
    digest: Option<u32>,
}

/// A message that did not fit the batch. Nothing else is sent until it has gone.
enum Unfinished {
    Data { chunk: ReadChunk, data: Data, sent: usize },
    Text { text: Vec<u8>, sent: usize, digest: bool },
}

/// What a TCP connection remembers between turns, beside its session.
#[derive(Default)]
pub struct Framing {
    payload: Option<Payload>,
    lookahead: Lookahead,
    writer: Writer,
}

#[derive(Default)]
struct Writer {
    digests: Digests,
    max_segment: u32,
    max_burst: u32,
    unfinished: Option<Unfinished>,
}

impl Framing {
    /// Lets the session take what has arrived and send what is due.
    pub fn poll(&mut self, session: &mut Session, stream: &mut Stream, storage: &mut Storage) -> Result<(), Cause> {
        let mover = &mut TcpMover { writer: &mut self.writer, outbound: &mut stream.outbound };
        mover.resume();
        session.run(mover, storage);
        let inbound = &mut stream.inbound;
        let mut taken = 0;
        while !mover.outbound.pauses_input(taken, LENT_READS_IN_A_SEND) {
            taken += 1;
            let progress = match &mut self.payload {
                None if inbound.is_paused()
                    && let Some(progress) = sort_input(inbound, session, mover.writer.digests)? =>
                {
                    progress
                }
                None => read_header(inbound, &mut self.lookahead, session, mover, storage, &mut self.payload)?,
                Some(payload) => read_payload(inbound, session, storage, payload)?,
            };
            match progress {
                Progress::Took(bytes) => inbound.consume(bytes),
                Progress::Finished(bytes) => {
                    inbound.consume(bytes);
                    self.payload = None;
                }
                Progress::NeedsMore => {
                    inbound.want_more();
                    break;
                }
                Progress::HeldUp => break,
            }
        }
        session.run(mover, storage);
        Ok(())
    }

    /// Lets `receive` put the next part of a long data segment straight into its I/O buffer. Says whether it has.
    #[inline]
    pub fn receive_bulk(
        &mut self,
        session: &mut Session,
        storage: &mut Storage,
        receive: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        let Some(payload) = self.payload.as_mut().filter(|it| it.is_bulk && it.remaining > 0) else { return false };
        let len = session.fill_payload(storage, |room| {
            let wanted = room.len().min(payload.remaining);
            let len = receive(&mut room[..wanted]);
            payload.digest = payload.digest.map(|digest| crc32c_append(digest, &room[..len]));
            len
        });
        payload.remaining -= len;
        len > 0
    }

    /// For a session that another process has had.
    pub fn resumed(session: &Session) -> Self {
        let mut framing = Self::default();
        if let Some(parameters) = session.parameters() {
            framing.writer.configure(parameters);
        }
        framing
    }

    /// Whether an open command waits for its host, or a PDU has been taken in part.
    pub fn needs_input(&self, session: &Session) -> bool {
        self.is_amid_pdu() || session.awaits_data()
    }

    pub fn is_amid_pdu(&self) -> bool {
        self.payload.is_some()
    }

    pub fn is_at_rest(&self) -> bool {
        self.payload.is_none() && self.is_idle()
    }

    pub fn is_idle(&self) -> bool {
        self.writer.unfinished.is_none()
    }

    /// The buffer of a message that will never be finished. Call once the stream has drained.
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        match self.writer.unfinished.take()? {
            Unfinished::Data { data, .. } => Some(data.into_buffer()),
            Unfinished::Text { .. } => None,
        }
    }
}

enum Progress {
    Took(usize),
    /// The payload ended with these bytes.
    Finished(usize),
    NeedsMore,
    /// By the session, which will be polled again when it can go on.
    HeldUp,
}

#[inline]
fn digest_matches(digest: u32, bytes: &[u8]) -> bool {
    bytes.first_chunk() == Some(&digest.to_le_bytes())
}

#[inline]
fn read_header(
    inbound: &Inbound,
    lookahead: &mut Lookahead,
    session: &mut Session,
    mover: &mut TcpMover,
    storage: &mut Storage,
    payload: &mut Option<Payload>,
) -> Result<Progress, Cause> {
    let bytes = inbound.unread();
    let digests = mover.writer.digests;
    let Ok((header, _)) = Header::ref_from_prefix(bytes) else { return Ok(Progress::NeedsMore) };
    session.check_header(header)?;
    let headers = HEADER_BYTES + header.ahs_bytes();
    let data_start = digests.data_start(header);
    let Some(rest) = bytes.get(data_start..) else { return Ok(Progress::NeedsMore) };
    if digests.header && !digest_matches(crc32c(&bytes[..headers]), &bytes[headers..]) {
        return Err(Cause::WRONG_HEADER_DIGEST);
    }
    if header.data_len() > MAX_RECEIVE_SEGMENT_BYTES {
        return Err(Cause::Protocol("a data segment is longer than MaxRecvDataSegmentLength"));
    }
    let len = wide(header.data_len());
    let padded = len + padding(len);
    let total = digests.segment_bytes(header);
    let whole = rest.len() >= total;
    let is_bulk = len >= Inbound::BULK_BYTES && matches!(header.opcode(), opcode::SCSI_COMMAND | opcode::DATA_OUT);
    if !whole && !is_bulk && bytes.len() < Inbound::LONGEST_WAIT {
        return Ok(Progress::NeedsMore);
    }
    if whole && total > padded && !digest_matches(crc32c(&rest[..padded]), &rest[padded..]) {
        return Err(BAD_DATA_DIGEST);
    }
    lookahead.step(bytes, storage, |bytes| {
        let (next, _) = Header::ref_from_prefix(bytes).ok()?;
        Some(Upcoming {
            bytes: digests.data_start(next) + digests.segment_bytes(next),
            io: session.peek(next, storage),
        })
    });
    let data = &rest[..len.min(rest.len())];
    let pdu = Received { header, data, is_whole: whole, remote: RemoteBuffers::default() };
    Ok(match session.receive(&pdu, mover, storage)? {
        Disposition::Deferred => Progress::HeldUp,
        Disposition::Done if whole => Progress::Took(data_start + total),
        Disposition::WantsPayload if whole && session.payload(data, true, storage) => {
            Progress::Took(data_start + total)
        }
        Disposition::Done | Disposition::WantsPayload => {
            let digest = (total > padded).then_some(0);
            *payload = Some(Payload { remaining: len, is_bulk, padding: padding(len), digest });
            Progress::Took(data_start)
        }
    })
}

/// In the pause of an upgrade, only data for open commands is read, and only while one waits. `None` for such a PDU.
#[cold]
fn sort_input(inbound: &mut Inbound, session: &mut Session, digests: Digests) -> Result<Option<Progress>, Cause> {
    if !session.awaits_data() || inbound.is_pause_ending() {
        return Ok(Some(Progress::HeldUp));
    }
    if !inbound.is_setting_aside() {
        let Ok((header, _)) = Header::ref_from_prefix(inbound.unread()) else { return Ok(Some(Progress::NeedsMore)) };
        if session.awaits(header) {
            return Ok(None);
        }
        inbound.set_aside(digests.data_start(header) + digests.segment_bytes(header));
    }
    Ok(Some(match inbound.set_more_aside()? {
        0 => Progress::NeedsMore,
        len => Progress::Took(len),
    }))
}

fn read_payload(
    inbound: &Inbound,
    session: &mut Session,
    storage: &mut Storage,
    payload: &mut Payload,
) -> Result<Progress, Cause> {
    let bytes = inbound.unread();
    let padded = payload.remaining + payload.padding;
    let total = padded + payload.digest.map_or(0, |_| DIGEST_BYTES);
    let data = &bytes[..payload.remaining.min(bytes.len())];
    let last = bytes.len() >= total;
    if data.is_empty() && !last {
        return Ok(Progress::NeedsMore);
    }
    let digest = payload.digest.map(|digest| crc32c_append(digest, if last { &bytes[..padded] } else { data }));
    if last && digest.is_some_and(|digest| !digest_matches(digest, &bytes[padded..])) {
        return Err(BAD_DATA_DIGEST);
    }
    if !session.payload(data, last, storage) {
        return Ok(Progress::HeldUp);
    }
    payload.remaining -= data.len();
    payload.digest = digest;
    Ok(if last { Progress::Finished(total) } else { Progress::Took(data.len()) })
}

struct TcpMover<'a> {
    writer: &'a mut Writer,
    outbound: &'a mut Outbound,
}

#[inline]
fn push_trailer(batch: &mut Gather, len: usize, digest: Option<u32>) {
    let padding = &[0; 3][..padding(len)];
    if !padding.is_empty() {
        batch.push_bytes(padding);
    }
    if let Some(digest) = digest {
        batch.push_bytes(&crc32c_append(digest, padding).to_le_bytes());
    }
}

impl Writer {
    fn configure(&mut self, parameters: &Parameters) {
        self.digests = Digests { header: parameters.header_digest, data: parameters.data_digest };
        self.max_segment = parameters.max_send_segment;
        self.max_burst = parameters.max_burst;
    }

    /// The length of the Data-In PDU at `offset`, which never crosses the end of a burst, and whether it reaches one.
    #[inline]
    fn next_segment(&self, offset: u32, remaining: u32) -> (u32, bool) {
        let to_burst_end =
            if offset < self.max_burst { self.max_burst - offset } else { self.max_burst - offset % self.max_burst };
        let len = remaining.min(self.max_segment).min(to_burst_end);
        (len, len == to_burst_end)
    }

    fn count_segments(&self, mut offset: u32, len: u32) -> u32 {
        let end = offset + len;
        let mut count = 0;
        while offset < end {
            offset += self.next_segment(offset, end - offset).0;
            count += 1;
        }
        count
    }
}

impl TcpMover<'_> {
    #[inline]
    fn push_header(&mut self, mut header: Header, data_len: usize) {
        header.set_data_len(data_len);
        self.outbound.batch().push_bytes(header.as_bytes());
        if self.writer.digests.header {
            self.outbound.batch().push_bytes(&crc32c(header.as_bytes()).to_le_bytes());
        }
    }

    #[inline]
    fn resume(&mut self) {
        match self.writer.unfinished.take() {
            None => {}
            Some(Unfinished::Data { chunk, data, sent }) => self.push_data(chunk, data, sent),
            Some(Unfinished::Text { text, sent, digest }) => self.push_text(text, sent, digest),
        }
    }

    fn push_text(&mut self, text: Vec<u8>, mut sent: usize, digest: bool) {
        while sent < text.len() {
            if !self.outbound.has_room(TEXT_PIECE_BYTES + FRAMING_BYTES) {
                self.writer.unfinished = Some(Unfinished::Text { text, sent, digest });
                return;
            }
            let piece = &text[sent..text.len().min(sent + TEXT_PIECE_BYTES)];
            self.outbound.batch().push_bytes(piece);
            sent += piece.len();
        }
        push_trailer(self.outbound.batch(), text.len(), (digest && !text.is_empty()).then(|| crc32c(&text)));
    }

    /// The data's buffer goes with its last PDU, since batches are sent and freed in order.
    #[inline]
    fn push_data(&mut self, mut chunk: ReadChunk, mut data: Data, mut sent: usize) {
        loop {
            if !self.outbound.has_room(FRAMING_BYTES) {
                data.settle();
                self.writer.unfinished = Some(Unfinished::Data { chunk, data, sent });
                return;
            }
            let remaining = wide(data.length()) - sent;
            let (len, ends_burst) = self.writer.next_segment(chunk.offset, narrow(remaining));
            let bytes = wide(len);
            let last = bytes == remaining;
            let mut pdu = DataIn {
                opcode: opcode::DATA_IN,
                flags: if ends_burst { FINAL } else { 0 },
                initiator_task_tag: chunk.task_tag.into(),
                target_transfer_tag: NO_TAG.into(),
                numbers: chunk.numbers,
                data_sn: chunk.data_sn.into(),
                buffer_offset: chunk.offset.into(),
                ..DataIn::new_zeroed()
            };
            match chunk.outcome {
                Some(outcome) if last => pdu.set_outcome(outcome),
                _ => pdu.numbers.stat_sn.set(0),
            }
            let part = sent..sent + bytes;
            let digest = self.writer.digests.data.then(|| crc32c(&data.bytes()[part.clone()]));
            self.push_header(pdu.header(), bytes);
            if last {
                self.outbound.batch().push_last_part(data, part);
                push_trailer(self.outbound.batch(), bytes, digest);
                return;
            }
            self.outbound.batch().push_part(&mut data, part);
            push_trailer(self.outbound.batch(), bytes, digest);
            sent += bytes;
            chunk.offset += len;
            chunk.data_sn += 1;
        }
    }
}

impl Mover for TcpMover<'_> {
    const SOLICITS_IN_BAND: bool = true;
    const LONGEST_ECHO: u32 = LOGIN_SEGMENT_BYTES;

    #[inline]
    fn has_room(&self, data_bytes: usize) -> bool {
        const { assert!(wide(LOGIN_SEGMENT_BYTES) + FRAMING_BYTES <= Outbound::LONGEST_COPY) };
        self.writer.unfinished.is_none() && self.outbound.has_room(FRAMING_BYTES + data_bytes)
    }

    fn configure(&mut self, parameters: &Parameters) {
        self.writer.configure(parameters);
    }

    #[inline]
    fn send(&mut self, header: Header, data: &[u8]) {
        self.push_header(header, data.len());
        if !data.is_empty() {
            self.outbound.batch().push_bytes(data);
            push_trailer(self.outbound.batch(), data.len(), self.writer.digests.data.then(|| crc32c(data)));
        }
    }

    fn send_text(&mut self, header: Header, text: Vec<u8>) {
        self.push_header(header, text.len());
        self.push_text(text, 0, self.writer.digests.data);
    }

    #[inline]
    fn send_data(&mut self, chunk: ReadChunk, data: Data) -> u32 {
        let pdus = if chunk.outcome.is_some() { 0 } else { self.writer.count_segments(chunk.offset, data.length()) };
        self.push_data(chunk, data, 0);
        pdus
    }

    fn fetch(&mut self, _: Buffer, _: u32, _: u32, _: Remote, _: u64) {
        unreachable!("TCP solicits data in band")
    }
}
