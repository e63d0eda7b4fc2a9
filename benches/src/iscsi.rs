//! As much of an iSCSI initiator as a load needs.

use std::net::TcpStream;

use tiderace_reactor::{narrow, wide};

use super::url::Url;
use super::wire::{get, put, receive_up_to, send};
use super::{Attached, Disk, Event, Io, LARGEST_BYTES, Result, Wire};

const HEADER_BYTES: usize = 48;
const NO_TAG: [u8; 4] = [0xff; 4];
const FINAL: u8 = 0x80;
const OFFER: &str = "HeaderDigest=None\0DataDigest=None\0MaxRecvDataSegmentLength=262144\0";
const SESSION_OFFER: &str = "InitialR2T=Yes\0ImmediateData=Yes\0FirstBurstLength=262144\0MaxBurstLength=1048576\0";
/// Bounds the messages of one exchange while attaching.
const MOST_ROUNDS: usize = 1000;

type Header = [u8; HEADER_BYTES];

struct Session {
    lun: [u8; 2],
    block_size: u32,
    cmd_sn: u32,
    max_cmd_sn: u32,
    exp_stat_sn: u32,
    max_segment: usize,
    max_immediate: usize,
}

#[inline]
fn word(pdu: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(get(pdu, at))
}

/// Where a PDU's data is, and where the PDU ends.
#[inline]
fn extent(header: &[u8]) -> (std::ops::Range<usize>, usize) {
    let (start, len) = (HEADER_BYTES + 4 * usize::from(header[4]), wide(word(header, 4) & 0xff_ffff));
    (start..start + len, start + len.next_multiple_of(4))
}

fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.split('\0').filter_map(move |pair| pair.strip_prefix(key)?.strip_prefix('='))
}

fn describe_failure(status: u8, sense: &[u8]) -> String {
    let sense = sense.get(..16).map(|it| format!(", sense {:02x}/{:02x}/{:02x}", it[4] & 0x0f, it[14], it[15]));
    format!(
        "a command failed with SCSI status {status:#04x}{}; check the LUN and the target's log",
        sense.unwrap_or_default()
    )
}

impl Session {
    #[inline]
    fn header(&self, opcode: u8, flags: u8, tag: [u8; 4]) -> Header {
        let mut header = [0; HEADER_BYTES];
        put(&mut header, 0, [opcode, flags]);
        put(&mut header, 16, tag);
        put(&mut header, 24, self.cmd_sn.to_be_bytes());
        put(&mut header, 28, self.exp_stat_sn.to_be_bytes());
        header
    }

    #[inline]
    fn push(mut header: Header, data: &[u8], out: &mut Vec<u8>) {
        put(&mut header, 4, narrow(data.len()).to_be_bytes());
        out.extend_from_slice(&header);
        out.extend_from_slice(data);
        out.resize(out.len() + data.len().wrapping_neg() % 4, 0);
    }

    #[inline]
    fn command(&mut self, tag: u16, cdb: &[u8], len: u32, data: &[u8], out: &mut Vec<u8>) {
        const SIMPLE: u8 = 0x01;
        let direction = if data.is_empty() { 0x40 } else { 0x20 };
        let mut header = self.header(0x01, FINAL | direction | SIMPLE, u32::from(tag).to_be_bytes());
        put(&mut header, 8, self.lun);
        put(&mut header, 20, len.to_be_bytes());
        put(&mut header, 32, cdb);
        self.cmd_sn = self.cmd_sn.wrapping_add(1);
        Self::push(header, &data[..data.len().min(self.max_immediate)], out);
    }

    /// Takes a PDU's numbers.
    #[inline]
    fn observe(&mut self, pdu: &[u8]) {
        self.max_cmd_sn = word(pdu, 32);
        if !matches!((pdu[0] & 0x3f, pdu[1] & 1), (0x20 | 0x31, _) | (0x25, 0)) {
            self.exp_stat_sn = word(pdu, 24).wrapping_add(1);
        }
    }

    /// The next PDU that is not a ping, as its header and data.
    fn receive(&mut self, stream: &TcpStream) -> Result<(Header, Vec<u8>)> {
        for _ in 0..MOST_ROUNDS {
            let mut pdu = Vec::new();
            receive_up_to(stream, &mut pdu, HEADER_BYTES)?;
            if !matches!(pdu[0] & 0x3f, 0x20..=0x26 | 0x31 | 0x32 | 0x3f) {
                break;
            }
            let (data, end) = extent(&pdu);
            receive_up_to(stream, &mut pdu, end)?;
            self.observe(&pdu);
            if pdu[0] & 0x3f != 0x20 {
                return Ok((get(&pdu, 0), pdu[data].to_vec()));
            }
        }
        Err("the target does not speak iSCSI; check the URL's scheme and port".into())
    }

    fn exchange(&mut self, stream: &TcpStream, header: Header, data: &[u8]) -> Result<(Header, Vec<u8>)> {
        let mut out = Vec::new();
        Self::push(header, data, &mut out);
        send(stream, &out)?;
        self.receive(stream)
    }

    fn log_in(stream: &TcpStream, number: u16, keys: &str) -> Result<Self> {
        const OPERATIONAL_TO_FULL_FEATURE: u8 = 0x87;
        let mut session = Self {
            lun: [0; 2],
            block_size: 512,
            cmd_sn: 1,
            max_cmd_sn: 0,
            exp_stat_sn: 0,
            max_segment: 8192,
            max_immediate: 0,
        };
        let (mut answer, mut request) = (String::new(), keys.as_bytes());
        for _ in 0..MOST_ROUNDS {
            let mut header = session.header(0x43, OPERATIONAL_TO_FULL_FEATURE, [0; 4]);
            // The process's id keeps two runs from replacing each other's sessions.
            put(&mut header, 8, (std::process::id() & 0xff_ffff | 1 << 31).to_be_bytes());
            put(&mut header, 12, number.to_be_bytes());
            let (response, text) = session.exchange(stream, header, std::mem::take(&mut request))?;
            if response[36] != 0 {
                let status = format!("{:02x}{:02x}", response[36], response[37]);
                return Err(format!("the login was refused with status {status}; check the target's name, and that it allows this host without CHAP").into());
            }
            answer += &String::from_utf8_lossy(&text);
            if response[1] & 0x83 == 0x83 {
                let size = |key, usual: usize| {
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
    fn read(&mut self, stream: &TcpStream, cdb: &[u8], len: u32) -> Result<Vec<u8>> {
        const UNIT_ATTENTION: u8 = 0x06;
        let (mut out, mut received) = (Vec::new(), Vec::new());
        self.command(0, cdb, len, &[], &mut out);
        for _ in 0..MOST_ROUNDS {
            send(stream, &std::mem::take(&mut out))?;
            match self.receive(stream)? {
                ([0x25, flags, ..], data) if flags & 1 == 0 => received.extend(data),
                ([0x25, _, _, 0, ..], data) => return Ok([received, data].concat()),
                ([0x21, _, 0, 0, ..], _) => return Ok(received),
                (_, sense) if sense.get(4).is_some_and(|key| key & 0x0f == UNIT_ATTENTION) => {
                    received.clear();
                    self.command(0, cdb, len, &[], &mut out);
                }
                (header, sense) => return Err(describe_failure(header[3], &sense).into()),
            }
        }
        Err("the disk never becomes ready; check the target's log".into())
    }
}

pub(super) fn discover(url: &Url, host: &str) -> Result<Vec<String>> {
    let stream = url.connect()?;
    let mut session = Session::log_in(&stream, 0, &format!("InitiatorName={host}\0SessionType=Discovery\0{OFFER}"))?;
    let (mut text, mut request, mut transfer_tag) = (Vec::new(), &b"SendTargets=All\0"[..], NO_TAG);
    for _ in 0..MOST_ROUNDS {
        let mut header = session.header(0x44, FINAL, [0; 4]);
        put(&mut header, 20, transfer_tag);
        let (response, part) = session.exchange(&stream, header, std::mem::take(&mut request))?;
        text.extend(part);
        transfer_tag = get(&response, 20);
        if response[1] & FINAL != 0 || text.len() > wide(LARGEST_BYTES) {
            break;
        }
    }
    Ok(values(&String::from_utf8_lossy(&text), "TargetName").map(String::from).collect())
}

pub(super) fn attach(url: &Url, host: &str, number: u16, depth: u16) -> Result<Attached> {
    const READ_CAPACITY: [u8; 16] = [0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32, 0, 0];
    let stream = url.connect()?;
    let keys = format!("InitiatorName={host}\0SessionType=Normal\0TargetName={}\0{OFFER}{SESSION_OFFER}", url.name);
    let mut session = Session::log_in(&stream, number, &keys)?;
    let lun = u16::try_from(url.unit)?;
    session.lun = if lun < 256 { lun } else { lun | 0x4000 }.to_be_bytes();
    let capacity = session.read(&stream, &READ_CAPACITY, 32)?;
    let capacity =
        capacity.get(..12).filter(|it| word(it, 8) > 0).ok_or("the LUN has no capacity; check that it is a disk")?;
    session.block_size = word(capacity, 8);
    let bytes = u64::from_be_bytes(get(capacity, 0)).saturating_add(1).saturating_mul(session.block_size.into());
    let disk = Disk { bytes, block_size: session.block_size, largest_bytes: LARGEST_BYTES };
    let window = session.max_cmd_sn.wrapping_sub(session.cmd_sn).wrapping_add(1);
    let depth = u16::try_from(window).map_or(depth, |window| depth.min(window.max(1)));
    Ok(Attached { stream, wire: Box::new(session), disk, depth })
}

impl Wire for Session {
    #[inline]
    fn has_room(&self) -> bool {
        self.max_cmd_sn.wrapping_sub(self.cmd_sn).cast_signed() >= 0
    }

    fn submit(&mut self, Io { tag, offset, len, data }: Io, out: &mut Vec<u8>) {
        let mut cdb = [0; 16];
        cdb[0] = if data.is_empty() { 0x88 } else { 0x8a };
        put(&mut cdb, 2, (offset / u64::from(self.block_size)).to_be_bytes());
        put(&mut cdb, 10, (len / self.block_size).to_be_bytes());
        self.command(tag, &cdb, len, data, out);
    }

    fn send_data(&mut self, tag: u16, token: u32, offset: u32, data: &[u8], out: &mut Vec<u8>) {
        for (index, part) in data.chunks(self.max_segment).enumerate() {
            let start = index * self.max_segment;
            let flags = if start + part.len() == data.len() { FINAL } else { 0 };
            let mut header = self.header(0x05, flags, u32::from(tag).to_be_bytes());
            put(&mut header, 8, self.lun);
            for (at, value) in [(20, token), (24, 0), (36, narrow(index)), (40, offset + narrow(start))] {
                put(&mut header, at, value.to_be_bytes());
            }
            Self::push(header, part, out);
        }
    }

    fn parse<'a>(&mut self, bytes: &'a [u8], out: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>> {
        const BUSY: u8 = 0x08;
        const TASK_SET_FULL: u8 = 0x28;
        let Some((data, end)) = bytes.get(..HEADER_BYTES).map(extent).filter(|(_, end)| *end <= bytes.len()) else {
            return Ok(None);
        };
        self.observe(bytes);
        let (tag, has_status) = (u16::try_from(word(bytes, 16)).unwrap_or(u16::MAX), bytes[1] & 1 != 0);
        let event = match (bytes[0] & 0x3f, bytes[2], bytes[3]) {
            (0x25, _, status) if !has_status || status == 0 => {
                Event::Data { tag, offset: word(bytes, 40), bytes: &bytes[data], last: has_status }
            }
            (0x21, 0, 0) => Event::Succeeded { tag },
            (0x21, 0, BUSY | TASK_SET_FULL) => Event::Busy { tag },
            (0x21 | 0x25, _, status) => return Err(describe_failure(status, &bytes[data]).into()),
            (0x31, ..) => {
                Event::WantsData { tag, offset: word(bytes, 40), len: word(bytes, 44), token: word(bytes, 20) }
            }
            (0x20, ..) => {
                if get(bytes, 20) != NO_TAG {
                    let mut pong = self.header(0x40, FINAL, NO_TAG);
                    put(&mut pong, 8, &bytes[8..16]);
                    put(&mut pong, 20, &bytes[20..24]);
                    Self::push(pong, &[], out);
                }
                Event::Nothing
            }
            (opcode, ..) => return Err(format!("the target broke off with PDU {opcode:#04x}; check its log").into()),
        };
        Ok(Some((event, end)))
    }
}
