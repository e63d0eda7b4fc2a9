//! iSCSI over RDMA (RFC 7145): one PDU to a Send, and data by RDMA READ and WRITE.

mod wire;

use tiderace_bdev::Storage;
use tiderace_rdma::{Inbound, Offer, Outbound, Plan, Remote};
use tiderace_reactor::{Buffer, Cause, Data, narrow, wide};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::wire::{ControlHeader, Hello, PrivateData, opcode};
use crate::mover::{Disposition, Mover, ReadChunk, Received, RemoteBuffers};
use crate::parameters::{ISER_SESSION_SEGMENT_BYTES, Parameters};
use crate::pdu::{HEADER_BYTES, Header, LOGIN_SEGMENT_BYTES, Pdu, ScsiResponse};
use crate::session::Session;

const HEADERS_BYTES: usize = size_of::<ControlHeader>() + HEADER_BYTES;
/// Receives for PDUs outside the command window. Linux sends six at most.
const IMMEDIATE_RECEIVES: u32 = 12;

/// The shape of a connection, the command window that the device leaves it of `queue_depth`, and its framing.
pub fn plan(queue_depth: u16, offer: &Offer) -> (Plan, u16, Framing) {
    // The host's private data starts with its flags, and may be too short for the rest.
    let host_allows = offer.private_data.first().is_some_and(|flags| flags & PrivateData::NO_SEND_WITH_INVALIDATE == 0);
    let invalidates = offer.can_invalidate && host_allows;
    let mut reply = PrivateData { flags: PrivateData::NO_ZERO_BASED_ADDRESSES, reserved: [0; 3] };
    if !invalidates {
        reply.flags |= PrivateData::NO_SEND_WITH_INVALIDATE;
    }
    let room = u16::try_from(offer.max_work_requests.saturating_sub(IMMEDIATE_RECEIVES)).unwrap_or(u16::MAX);
    let window = queue_depth.min(room).max(1);
    let slot = |data: u32| (narrow(HEADERS_BYTES) + data).next_multiple_of(Plan::SLOT_ALIGNMENT);
    let plan = Plan {
        receives: u32::from(window) + IMMEDIATE_RECEIVES,
        receive_bytes: slot(LOGIN_SEGMENT_BYTES),
        sends: Plan::sends_for(window.into(), offer.max_work_requests),
        send_bytes: slot(ISER_SESSION_SEGMENT_BYTES),
        long_send_bytes: slot(LOGIN_SEGMENT_BYTES),
        response_bytes: narrow(HEADERS_BYTES),
        reply: reply.as_bytes().to_vec(),
    };
    (plan, window, Framing { payload_waits: false, invalidates, reads: offer.reads, has_had_hello: false })
}

/// What an iSER connection remembers between turns, beside its session.
pub struct Framing {
    /// The session has taken the oldest message's header, and its data waits for a buffer.
    payload_waits: bool,
    /// A read's response also invalidates its key, which saves the host a work request.
    invalidates: bool,
    /// The RDMA READs that we may have in flight.
    reads: u8,
    has_had_hello: bool,
}

impl Framing {
    /// Lets the session take what has arrived and send what is due.
    pub fn poll(
        &mut self,
        session: &mut Session,
        inbound: &mut Inbound,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> Result<(), Cause> {
        while let Some((tag, buffer)) = outbound.next_fetched(&mut storage.pool) {
            session.fetched(tag, buffer, storage);
        }
        let mover = &mut IserMover { outbound, invalidates: self.invalidates };
        session.run(mover, storage);
        while let Some(message) = inbound.peek() {
            if let Some(kind) =
                message.first().map(|first| first & opcode::MASK).filter(|&it| it != opcode::CONTROL_PDU)
            {
                if kind != opcode::HELLO {
                    return Err(Cause::Protocol("an iSER message is neither an iSCSI PDU nor a Hello"));
                }
                if !mover.has_room(0) {
                    break;
                }
                self.answer_hello(message, session, mover.outbound)?;
                inbound.consume();
                continue;
            }
            let pdu = parse(message)?;
            if !self.payload_waits {
                if !session.is_logged_in() {
                    session.check_header(pdu.header)?;
                }
                match session.receive(&pdu, mover, storage)? {
                    Disposition::Deferred => break,
                    Disposition::Done => {}
                    Disposition::WantsPayload => self.payload_waits = true,
                }
            }
            if self.payload_waits && !session.payload(pdu.data, true, storage) {
                break;
            }
            self.payload_waits = false;
            inbound.consume();
        }
        session.run(mover, storage);
        Ok(())
    }

    /// Answers a Hello (RFC 7145, 9.3). The connection request has settled the number of RDMA READs already.
    #[cold]
    fn answer_hello(&mut self, message: &[u8], session: &mut Session, outbound: &mut Outbound) -> Result<(), Cause> {
        const RFC_7145_VERSION: u8 = 10;
        const RFC_5046_VERSION: u8 = 1;
        let hello = match Hello::ref_from_prefix(message) {
            Ok((hello, _)) if !self.has_had_hello => hello,
            _ => return Err(Cause::Protocol("an iSER Hello is too short, or comes a second time")),
        };
        self.has_had_hello = true;
        let reads = hello.read_depth.get().min(self.reads.into());
        let version = [RFC_7145_VERSION, RFC_5046_VERSION].into_iter().find(|&it| reads > 0 && hello.offers(it));
        // The reply is padded if the Hello was.
        let is_padded = message.len() >= size_of::<ControlHeader>();
        let reply = outbound.send(if is_padded { size_of::<ControlHeader>() } else { size_of::<Hello>() });
        reply.fill(0);
        reply[..size_of::<Hello>()].copy_from_slice(Hello::reply(RFC_7145_VERSION, version, reads).as_bytes());
        if version.is_none() {
            session.end(Cause::Refused("its iSER Hello offers neither version 1 nor 10, or allows no RDMA READ"));
        }
        Ok(())
    }
}

#[inline]
fn parse(message: &[u8]) -> Result<Received<'_>, Cause> {
    const SHORT: Cause = Cause::Protocol("an iSER message is shorter than its headers say");
    let (iser, rest) = ControlHeader::ref_from_prefix(message).map_err(|_| SHORT)?;
    let (header, rest) = Header::ref_from_prefix(rest).map_err(|_| SHORT)?;
    let after_ahs = rest.get(header.ahs_bytes()..).ok_or(SHORT)?;
    let data = after_ahs.get(..wide(header.data_len())).ok_or(SHORT)?;
    let mut remote = RemoteBuffers::default();
    if iser.opcode_and_flags & ControlHeader::WRITE_STAG_VALID != 0 {
        remote.data_out = Some(Remote { key: iser.write_stag.get(), address: iser.write_base_offset.get() });
    }
    if iser.opcode_and_flags & ControlHeader::READ_STAG_VALID != 0 {
        remote.data_in = Some(Remote { key: iser.read_stag.get(), address: iser.read_base_offset.get() });
    }
    Ok(Received { header, data, is_whole: true, remote })
}

struct IserMover<'a> {
    outbound: &'a mut Outbound,
    invalidates: bool,
}

#[inline(always)]
fn fill(message: &mut [u8], header: Header, data: &[u8]) {
    let (iser_part, rest) = message.split_at_mut(size_of::<ControlHeader>());
    let (header_part, data_part) = Header::mut_from_prefix(rest).expect("the message has room for its headers");
    let iser = ControlHeader { opcode_and_flags: opcode::CONTROL_PDU, ..ControlHeader::new_zeroed() };
    iser_part.copy_from_slice(iser.as_bytes());
    *header_part = header;
    header_part.set_data_len(data.len());
    data_part.copy_from_slice(data);
}

impl Mover for IserMover<'_> {
    const SOLICITS_IN_BAND: bool = false;
    const LONGEST_ECHO: u32 = ISER_SESSION_SEGMENT_BYTES;

    /// The last data and its response are two requests.
    #[inline]
    fn has_room(&self, data_bytes: usize) -> bool {
        self.outbound.has_room(2, HEADERS_BYTES + data_bytes)
    }

    fn configure(&mut self, _: &Parameters) {}

    #[inline]
    fn send(&mut self, header: Header, data: &[u8]) {
        fill(self.outbound.send(HEADERS_BYTES + data.len()), header, data);
    }

    fn send_text(&mut self, header: Header, text: Vec<u8>) {
        self.send(header, &text);
    }

    /// The response goes right behind the data: the card keeps their order.
    #[inline(always)]
    fn send_data(&mut self, chunk: ReadChunk, data: Data) -> u32 {
        self.outbound.write(data, chunk.remote.at(chunk.offset));
        if let Some(outcome) = chunk.outcome {
            let message = self.outbound.send_invalidating(HEADERS_BYTES, self.invalidates.then_some(chunk.remote.key));
            fill(message, ScsiResponse::new(chunk.task_tag, outcome, chunk.numbers).header(), &[]);
        }
        0
    }

    fn fetch(&mut self, buffer: Buffer, skip: u32, len: u32, from: Remote, tag: u64) {
        self.outbound.read(buffer, skip, len, from, tag);
    }
}
