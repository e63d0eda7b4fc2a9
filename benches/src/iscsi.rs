//! As much of an iSCSI initiator as a load needs.

use std::mem::offset_of;
use std::ops::Range;

use tiderace_iscsi::pdu::{
    AnyResponse, DataIn, DataOut, FINAL, HEADER_BYTES, Header, LoginFlags, LoginRequest, LoginResponse, NO_TAG, NopIn,
    NopOut, Pdu, R2t, RequestNumbers, ScsiCommand, ScsiResponse, SenseSegment, TextRequest, TextResponse, login_status,
    opcode, stage,
};
use tiderace_reactor::{narrow, wide};
use tiderace_scsi::wire::cdb::{Block16, Inquiry, ReadCapacity16};
use tiderace_scsi::wire::inquiry::{BlockLimits, VpdHeader, page_code};
use tiderace_scsi::wire::opcode::{INQUIRY, READ_16, READ_CAPACITY_16, SERVICE_ACTION_IN_16, WRITE_16};
use tiderace_scsi::wire::reports::Capacity16;
use tiderace_scsi::wire::sense::{sense_key, status};
use tiderace_scsi::{Cdb, Lun};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::failure::{self, SenseCode};
use super::socket::Socket;
use super::url::Url;
use super::wire::{read_padded, receive_up_to, send};
use super::{Attached, DataPdu, Disk, Event, Io, LARGEST_BYTES, Load, Result, Wire};

const OFFER: &str = "HeaderDigest=None\0DataDigest=None\0MaxRecvDataSegmentLength=262144\0";
/// The bursts are those that Linux offers.
const SESSION_OFFER: &str = "InitialR2T=Yes\0ImmediateData=Yes\0FirstBurstLength=262144\0MaxBurstLength=16776192\0";
/// Bounds the messages of one exchange while attaching.
const MOST_ROUNDS: usize = 1000;

struct Session {
    lun: Lun,
    block_size: u32,
    cmd_sn: u32,
    max_cmd_sn: u32,
    exp_stat_sn: u32,
    max_segment: u32,
    max_immediate: u32,
}

/// Where a PDU's data is, and where the PDU ends.
#[inline]
fn extent(header: &Header) -> (Range<usize>, usize) {
    let start = HEADER_BYTES + header.ahs_bytes();
    let len = wide(header.data_len());
    (start..start + len, start + len.next_multiple_of(4))
}

#[inline]
fn has_status(data_in: &DataIn) -> bool {
    data_in.flags & DataIn::HAS_STATUS != 0
}

/// From the data of a SCSI Response.
fn sense(data: &[u8]) -> Option<SenseCode> {
    SenseCode::parse(data.get(offset_of!(SenseSegment, sense_data)..)?)
}

/// It reports a change, such as a new size, in place of running the command.
fn is_unit_attention(data: &[u8]) -> bool {
    sense(data).is_some_and(|sense| sense.key == sense_key::UNIT_ATTENTION)
}

fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.split('\0').filter_map(move |pair| pair.strip_prefix(key)?.strip_prefix('='))
}

impl Session {
    #[inline]
    fn numbers(&self) -> RequestNumbers {
        RequestNumbers { cmd_sn: self.cmd_sn.into(), exp_stat_sn: self.exp_stat_sn.into() }
    }

    #[inline]
    fn push(mut header: Header, data: &[u8], out: &mut Vec<u8>) {
        header.set_data_len(data.len());
        out.extend_from_slice(header.as_bytes());
        out.extend_from_slice(data);
        out.resize(out.len() + data.len().wrapping_neg() % 4, 0);
    }

    #[inline]
    fn command(&mut self, cdb: Cdb, Io { tag, len, writes, data, .. }: Io, out: &mut Vec<u8>) {
        let direction = if writes { ScsiCommand::WRITE } else { ScsiCommand::READ };
        let command = ScsiCommand {
            opcode: opcode::SCSI_COMMAND,
            flags: FINAL | direction | ScsiCommand::SIMPLE,
            lun: self.lun,
            initiator_task_tag: u32::from(tag).into(),
            expected_data_transfer_length: len.into(),
            numbers: self.numbers(),
            cdb,
            ..ScsiCommand::new_zeroed()
        };
        self.cmd_sn = self.cmd_sn.wrapping_add(1);
        Self::push(command.header(), data, out);
    }

    /// Takes a PDU's numbers.
    #[inline]
    fn observe(&mut self, header: &Header) {
        let numbers = header.view::<AnyResponse>().numbers;
        self.max_cmd_sn = numbers.max_cmd_sn.get();
        let is_status = match header.opcode() {
            opcode::NOP_IN | opcode::R2T => false,
            opcode::DATA_IN => has_status(header.view()),
            _ => true,
        };
        if is_status {
            self.exp_stat_sn = numbers.stat_sn.get().wrapping_add(1);
        }
    }

    /// The next PDU that is not a ping, as its header and data.
    fn receive(&mut self, stream: &mut Socket) -> Result<(Header, Vec<u8>)> {
        for _ in 0..MOST_ROUNDS {
            let mut pdu = Vec::new();
            receive_up_to(stream, &mut pdu, HEADER_BYTES)?;
            let Ok(header) = Header::read_from_bytes(&pdu) else { break };
            let is_of_a_target = matches!(
                header.opcode(),
                opcode::NOP_IN..=opcode::LOGOUT_RESPONSE | opcode::R2T | opcode::ASYNC_MESSAGE | opcode::REJECT
            );
            if !is_of_a_target {
                break;
            }
            let (data, end) = extent(&header);
            receive_up_to(stream, &mut pdu, end)?;
            self.observe(&header);
            if header.opcode() != opcode::NOP_IN {
                return Ok((header, pdu[data].to_vec()));
            }
        }
        Err("the target does not speak iSCSI; check the URL's scheme and port".into())
    }

    fn exchange(&mut self, stream: &mut Socket, header: Header, data: &[u8]) -> Result<(Header, Vec<u8>)> {
        let mut out = Vec::new();
        Self::push(header, data, &mut out);
        send(stream, &out)?;
        self.receive(stream)
    }

    fn log_in(stream: &mut Socket, number: u16, keys: &str) -> Result<Self> {
        let mut session = Self {
            lun: Lun::default(),
            block_size: 512,
            cmd_sn: 1,
            max_cmd_sn: 0,
            exp_stat_sn: 0,
            max_segment: 8192,
            max_immediate: 0,
        };
        let mut answer = String::new();
        let mut unsent = keys.as_bytes();
        // The process's id keeps two runs from replacing each other's sessions.
        const RANDOM_ISID: u8 = 0x80;
        let [_, process @ ..] = std::process::id().to_be_bytes();
        let isid = [&[RANDOM_ISID][..], &process, &number.to_be_bytes()].concat().try_into().expect("six bytes");
        for _ in 0..MOST_ROUNDS {
            let request = LoginRequest {
                opcode: opcode::IMMEDIATE | opcode::LOGIN_REQUEST,
                flags: LoginFlags::transit(stage::OPERATIONAL, stage::FULL_FEATURE),
                isid,
                numbers: session.numbers(),
                ..LoginRequest::new_zeroed()
            };
            let (response, text) = session.exchange(stream, request.header(), unsent)?;
            unsent = &[];
            let response = response.view::<LoginResponse>();
            let status = response.status.get();
            if status & login_status::CLASS != login_status::SUCCESS {
                return Err(format!("the login was refused with status {status:04x}; check the target's name, and that it allows this host without CHAP").into());
            }
            answer += &String::from_utf8_lossy(&text);
            if response.flags.next_stage() == Some(stage::FULL_FEATURE) {
                let size = |key, usual: u32| {
                    values(&answer, key).find_map(|it| it.parse().ok()).unwrap_or(usual).clamp(512, 1 << 23)
                };
                session.max_segment = size("MaxRecvDataSegmentLength", 8192);
                if values(&answer, "ImmediateData").all(|value| value == "Yes") {
                    session.max_immediate = session.max_segment.min(size("FirstBurstLength", 65536));
                }
                return Ok(session);
            }
        }
        Err("the login does not end; check the target's log".into())
    }

    /// Sends it again after a unit attention.
    fn read(&mut self, stream: &mut Socket, cdb: Cdb, len: u32) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        let mut received = Vec::new();
        let io = Io { tag: 0, offset: 0, len, writes: false, data: &[] };
        self.command(cdb, io, &mut out);
        for _ in 0..MOST_ROUNDS {
            send(stream, &out)?;
            out.clear();
            let (header, data) = self.receive(stream)?;
            // A Data-In has its status in the same place.
            let ScsiResponse { response, status, .. } = *header.view();
            match (header.opcode(), response, status) {
                (opcode::DATA_IN, ..) if !has_status(header.view()) => received.extend(data),
                (opcode::DATA_IN, _, status::GOOD) => return Ok([received, data].concat()),
                (opcode::SCSI_RESPONSE, ScsiResponse::COMPLETED_AT_TARGET, status::GOOD) => return Ok(received),
                _ if is_unit_attention(&data) => {
                    received.clear();
                    self.command(cdb, io, &mut out);
                }
                _ => return Err(failure::scsi(status, sense(&data)).into()),
            }
        }
        Err("the disk never becomes ready; check the target's log".into())
    }

    /// In blocks. `None` if the target states no limit.
    fn maximum_transfer_length(&mut self, stream: &mut Socket) -> Option<u32> {
        let len = u16::try_from(size_of::<VpdHeader>() + size_of::<BlockLimits>()).ok()?;
        let inquiry = Inquiry {
            opcode: INQUIRY,
            flags: Inquiry::EVPD,
            page_code: page_code::BLOCK_LIMITS,
            allocation_length: len.into(),
            control: 0,
        };
        let mut cdb = [0; size_of::<Cdb>()];
        inquiry.write_to_prefix(&mut cdb).ok()?;
        let page = self.read(stream, transmute!(cdb), len.into()).ok()?;
        let limits: BlockLimits =
            read_padded(page.get(size_of::<VpdHeader>()..)?, offset_of!(BlockLimits, optimal_transfer_length))?;
        Some(limits.maximum_transfer_length.get()).filter(|&blocks| blocks > 0)
    }
}

pub(super) fn discover(url: &Url, host: &str) -> Result<Vec<String>> {
    let mut stream = Socket::from(url.connect()?);
    let mut session =
        Session::log_in(&mut stream, 0, &format!("InitiatorName={host}\0SessionType=Discovery\0{OFFER}"))?;
    let mut text = Vec::new();
    let mut unsent = &b"SendTargets=All\0"[..];
    let mut target_transfer_tag = NO_TAG.into();
    for _ in 0..MOST_ROUNDS {
        let request = TextRequest {
            opcode: opcode::IMMEDIATE | opcode::TEXT_REQUEST,
            flags: FINAL,
            target_transfer_tag,
            numbers: session.numbers(),
            ..TextRequest::new_zeroed()
        };
        let (response, part) = session.exchange(&mut stream, request.header(), unsent)?;
        unsent = &[];
        text.extend(part);
        let response = response.view::<TextResponse>();
        target_transfer_tag = response.target_transfer_tag;
        if response.flags & FINAL != 0 || text.len() > wide(LARGEST_BYTES) {
            break;
        }
    }
    Ok(values(&String::from_utf8_lossy(&text), "TargetName").map(String::from).collect())
}

pub(super) fn attach(url: &Url, host: &str, number: u16, load: &Load) -> Result<Attached> {
    let mut stream = Socket::from(url.connect()?);
    let keys = format!("InitiatorName={host}\0SessionType=Normal\0TargetName={}\0{OFFER}{SESSION_OFFER}", url.name);
    let mut session = Session::log_in(&mut stream, number, &keys)?;
    session.lun = Lun::from_number(u16::try_from(url.unit)?);
    let len = narrow(size_of::<Capacity16>());
    let read_capacity = ReadCapacity16 {
        opcode: SERVICE_ACTION_IN_16,
        service_action: READ_CAPACITY_16,
        allocation_length: len.into(),
        ..ReadCapacity16::new_zeroed()
    };
    let data = session.read(&mut stream, transmute!(read_capacity), len)?;
    let capacity = read_padded::<Capacity16>(&data, offset_of!(Capacity16, protection_flags))
        .filter(|capacity| capacity.block_length != 0)
        .ok_or("the LUN has no capacity; check that it is a disk")?;
    session.block_size = capacity.block_length.get();
    let bytes = capacity.last_lba.get().saturating_add(1).saturating_mul(session.block_size.into());
    let most_blocks = LARGEST_BYTES / session.block_size;
    // One block is within any limit.
    let limit =
        if load.sizes.largest() > session.block_size { session.maximum_transfer_length(&mut stream) } else { None };
    let largest_bytes = limit.unwrap_or(most_blocks).min(most_blocks) * session.block_size;
    let disk = Disk { bytes, block_size: session.block_size, largest_bytes };
    let window = session.max_cmd_sn.wrapping_sub(session.cmd_sn).wrapping_add(1);
    let commands = load.commands(largest_bytes).min(u16::try_from(window).unwrap_or(u16::MAX).max(1));
    Ok(Attached { stream, wire: Box::new(session), disk, commands })
}

impl Wire for Session {
    #[inline]
    fn has_room(&self) -> bool {
        self.max_cmd_sn.wrapping_sub(self.cmd_sn).cast_signed() >= 0
    }

    fn submit(&mut self, io: Io, out: &mut Vec<u8>) {
        let cdb = Block16 {
            opcode: if io.writes { WRITE_16 } else { READ_16 },
            lba: (io.offset / u64::from(self.block_size)).into(),
            transfer_length: (io.len / self.block_size).into(),
            ..Block16::new_zeroed()
        };
        self.command(transmute!(cdb), io, out);
    }

    fn immediate_bytes(&self, len: u32) -> u32 {
        len.min(self.max_immediate)
    }

    fn largest_data_pdu(&self) -> u32 {
        self.max_segment
    }

    fn send_data(&mut self, pdu: DataPdu, data: &[u8], out: &mut Vec<u8>) {
        let data_out = DataOut {
            opcode: opcode::DATA_OUT,
            flags: if pdu.is_last { FINAL } else { 0 },
            lun: self.lun,
            initiator_task_tag: u32::from(pdu.tag).into(),
            target_transfer_tag: pdu.token.into(),
            exp_stat_sn: self.exp_stat_sn.into(),
            data_sn: pdu.number.into(),
            buffer_offset: pdu.offset.into(),
            ..DataOut::new_zeroed()
        };
        Self::push(data_out.header(), data, out);
    }

    fn parse<'a>(&mut self, bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>> {
        let Ok((header, _)) = Header::ref_from_prefix(bytes) else { return Ok(None) };
        let (data, end) = extent(header);
        if end > bytes.len() {
            return Ok(None);
        }
        self.observe(header);
        let tag = u16::try_from(header.task_tag()).unwrap_or(u16::MAX);
        let event = match header.opcode() {
            opcode::DATA_IN => {
                let data_in = header.view::<DataIn>();
                if has_status(data_in) && data_in.status != status::GOOD {
                    return Err(failure::scsi(data_in.status, None).into());
                }
                Event::Data { tag, offset: data_in.buffer_offset.get(), bytes: &bytes[data], last: has_status(data_in) }
            }
            opcode::SCSI_RESPONSE => {
                let response = header.view::<ScsiResponse>();
                let is_completed = response.response == ScsiResponse::COMPLETED_AT_TARGET;
                match response.status {
                    status::GOOD if is_completed => Event::Succeeded { tag },
                    status::BUSY | status::TASK_SET_FULL if is_completed => Event::Retry { tag },
                    status::CHECK_CONDITION if is_unit_attention(&bytes[data.clone()]) => Event::Retry { tag },
                    status => return Err(failure::scsi(status, sense(&bytes[data])).into()),
                }
            }
            opcode::R2T => {
                let r2t = header.view::<R2t>();
                let len = r2t.desired_data_transfer_length.get();
                Event::WantsData { tag, offset: r2t.buffer_offset.get(), len, token: r2t.target_transfer_tag.get() }
            }
            opcode::NOP_IN => {
                let ping = header.view::<NopIn>();
                if ping.target_transfer_tag != NO_TAG {
                    let answer = NopOut {
                        opcode: opcode::IMMEDIATE | opcode::NOP_OUT,
                        flags: FINAL,
                        lun: ping.lun,
                        initiator_task_tag: NO_TAG.into(),
                        target_transfer_tag: ping.target_transfer_tag,
                        numbers: self.numbers(),
                        ..NopOut::new_zeroed()
                    };
                    Self::push(answer.header(), &[], out);
                }
                Event::Nothing
            }
            opcode::ASYNC_MESSAGE => return Err("the target is ending the session; check its log".into()),
            opcode => return Err(format!("the target broke off with PDU {opcode:#04x}; check its log").into()),
        };
        Ok(Some((event, end)))
    }
}
