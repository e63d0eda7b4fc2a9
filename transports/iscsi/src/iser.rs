//! iSCSI over RDMA (RFC 7145): one PDU to a Send, and data by RDMA READ and WRITE.

use tiderace_bdev::Storage;
use tiderace_rdma::{Inbound, Outbound, Plan, Remote, Retired};
use tiderace_reactor::{Buffer, Cause, Data, Span, narrow, wide};

use crate::Session;
use crate::login::Parameters;
use crate::mover::{DataIn, Mover, RemoteBuffers, with_outcome};
use crate::pdu::{HEADER_BYTES, Header, LOGIN_SEGMENT_BYTES, flag, opcode};
use crate::session::Opened;

const ISER_HEADER_BYTES: usize = 28;
const HEADERS_BYTES: usize = ISER_HEADER_BYTES + HEADER_BYTES;
const CONTROL_PDU: u8 = 0x10;
const WRITE_FIELDS_VALID: u8 = 0x08;
const READ_FIELDS_VALID: u8 = 0x04;
/// We use neither zero-based addresses nor Send with Invalidate.
const ACCEPT: [u8; 4] = [0xc0, 0, 0, 0];

/// After its login, Linux posts receives with room for this much data, whatever it has negotiated.
pub(crate) const SESSION_SEGMENT_BYTES: u32 = 128;
/// Receives for PDUs outside the command window. Linux sends six at most.
const IMMEDIATE_RECEIVES: u32 = 12;
/// Slots start on cache lines.
const SLOT_ALIGNMENT: u32 = 64;

/// The shape of a connection, and the command window that the device leaves it of `queue_depth`.
pub fn plan(queue_depth: u16, max_work_requests: u32) -> (Plan, u16) {
    let room = u16::try_from(max_work_requests.saturating_sub(IMMEDIATE_RECEIVES)).unwrap_or(u16::MAX);
    let window = queue_depth.min(room).max(1);
    let slot = |data: u32| (narrow(HEADERS_BYTES) + data).next_multiple_of(SLOT_ALIGNMENT);
    let plan = Plan {
        receives: u32::from(window) + IMMEDIATE_RECEIVES,
        receive_bytes: slot(LOGIN_SEGMENT_BYTES),
        sends: (2 * u32::from(window) + IMMEDIATE_RECEIVES).min(max_work_requests),
        send_bytes: slot(SESSION_SEGMENT_BYTES),
        long_send_bytes: slot(LOGIN_SEGMENT_BYTES),
        reply: ACCEPT.into(),
    };
    (plan, window)
}

/// What an iSER connection remembers between turns, beside its session.
#[derive(Default)]
pub struct Framing {
    /// The session has taken the oldest message's header, and its data waits for a buffer.
    payload_waits: bool,
}

impl Framing {
    /// Lets the session take what has arrived and say what it has to say.
    pub fn poll(
        &mut self,
        session: &mut Session,
        inbound: &mut Inbound,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> Result<(), Cause> {
        while let Some(Retired { buffer, fetched }) = outbound.next_retired() {
            match fetched {
                Some(tag) => session.fetched(tag, buffer, storage),
                None => storage.pool.give(buffer),
            }
        }
        let mover = &mut IserMover(outbound);
        session.run(mover, storage);
        while let Some(message) = inbound.peek() {
            let (header, data, remote) = parse(message)?;
            if !self.payload_waits {
                session.screen(&header)?;
                match session.open(&header, data, true, remote, mover, storage)? {
                    Opened::Later => break,
                    Opened::Done => {}
                    Opened::Payload => self.payload_waits = true,
                }
            }
            if self.payload_waits && !session.payload(data, true, storage) {
                break;
            }
            self.payload_waits = false;
            inbound.consume();
        }
        session.run(mover, storage);
        Ok(())
    }
}

#[inline]
fn parse(message: &[u8]) -> Result<(Header, &[u8], RemoteBuffers), Cause> {
    const SHORT: Cause = Cause::Protocol("an iSER message is shorter than its headers say");
    if message.first().is_some_and(|first| first & 0xf0 != CONTROL_PDU) {
        return Err(Cause::Protocol("an iSER message is not an iSCSI PDU; Hello is not supported"));
    }
    let (iser, rest) = message.split_first_chunk::<ISER_HEADER_BYTES>().ok_or(SHORT)?;
    let (header, rest) = rest.split_first_chunk().ok_or(SHORT)?;
    let header = Header(*header);
    let data = rest
        .get(header.additional_header_bytes()..)
        .and_then(|rest| rest.get(..wide(header.data_len())))
        .ok_or(SHORT)?;
    let buffer = |valid: u8, at: usize| {
        (iser[0] & valid != 0).then(|| Remote {
            key: u32::from_be_bytes(std::array::from_fn(|index| iser[at + index])),
            address: u64::from_be_bytes(std::array::from_fn(|index| iser[at + 4 + index])),
        })
    };
    Ok((
        header,
        data,
        RemoteBuffers { data_out: buffer(WRITE_FIELDS_VALID, 4), data_in: buffer(READ_FIELDS_VALID, 16) },
    ))
}

struct IserMover<'a>(&'a mut Outbound);

impl Mover for IserMover<'_> {
    const SOLICITS_IN_BAND: bool = false;
    const LONGEST_ECHO: u32 = SESSION_SEGMENT_BYTES;

    /// The last data and its response are two requests.
    #[inline]
    fn has_room(&self, data_bytes: usize) -> bool {
        self.0.has_room(2, HEADERS_BYTES + data_bytes)
    }

    #[inline]
    fn reaches(&self, span: Span) -> bool {
        self.0.reaches(span)
    }

    fn is_settled(&self) -> bool {
        !self.0.reads_in_place()
    }

    fn configure(&mut self, _: &Parameters) {}

    #[inline]
    fn send(&mut self, header: Header, data: &[u8]) {
        let (iser, rest) = self.0.send(HEADERS_BYTES + data.len()).split_at_mut(ISER_HEADER_BYTES);
        iser.fill(0);
        iser[0] = CONTROL_PDU;
        rest[..HEADER_BYTES].copy_from_slice(&header.with_data_len(data.len()).0);
        rest[HEADER_BYTES..].copy_from_slice(data);
    }

    fn send_text(&mut self, header: Header, text: Vec<u8>) {
        self.send(header, &text);
    }

    /// The response goes right behind the data: the card keeps their order.
    #[inline]
    fn send_data(&mut self, data_in: DataIn, data: Data) -> u32 {
        self.0.write(data, data_in.remote.at(data_in.offset));
        if let Some(outcome) = data_in.outcome {
            let header = Header::new(opcode::RESPONSE, flag::FINAL, data_in.task_tag);
            self.send(data_in.numbers.stamp(with_outcome(header, outcome)), &[]);
        }
        0
    }

    fn fetch(&mut self, buffer: Buffer, skip: u32, len: u32, from: Remote, tag: u64) {
        self.0.read(buffer, skip, len, from, tag);
    }
}
