//! As much of an NVMe/TCP host as a load needs. Each connection has a controller of its own, without keep-alive.

use std::net::TcpStream;

use tiderace_nvme::{DISCOVERY_NQN, fabrics, opcode};
use tiderace_reactor::{narrow, wide};

use super::url::Url;
use super::wire::{get, put, receive_up_to, send};
use super::{Attached, Disk, Event, Io, LARGEST_BYTES, PATIENCE, Result, Wire};

const SHORT_HEADER_BYTES: usize = 24;
const NOT_NVME: &str = "the target does not speak NVMe/TCP; check the URL's scheme and port";

type Command = [u8; 64];

struct Queue {
    nsid: u32,
    block_size: u32,
    max_capsule_data: usize,
    max_data: usize,
    /// Of the data in our PDUs.
    alignment: u8,
    /// The controller lives as long as this stays open.
    _admin: Option<TcpStream>,
}

#[inline]
fn word(pdu: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(get(pdu, at))
}

#[inline]
fn command(opcode: u8, words: &[(usize, u32)]) -> Command {
    let mut command = [0; 64];
    put(&mut command, 0, [opcode, 0x40]);
    words.iter().for_each(|&(at, value)| put(&mut command, at, value.to_le_bytes()));
    command
}

impl Queue {
    fn open(url: &Url) -> Result<(TcpStream, Self)> {
        let (stream, mut request, mut response) = (url.connect()?, [0; 128], Vec::new());
        put(&mut request, 2, [128, 0, 128]);
        send(&stream, &request)?;
        receive_up_to(&stream, &mut response, 128)?;
        if response[0] != 1 || response[10] > 31 {
            return Err(NOT_NVME.into());
        }
        let (max_data, alignment) = (wide(word(&response, 12)).max(4096), (response[10] + 1) * 4);
        Ok((
            stream,
            Self { nsid: url.unit, block_size: 512, max_capsule_data: 8192, max_data, alignment, _admin: None },
        ))
    }

    #[inline]
    fn push(&self, kind: u8, flags: u8, fields: &[u8], data: &[u8], out: &mut Vec<u8>) {
        let (start, header_len) = (out.len(), 8 + fields.len().to_le_bytes()[0]);
        let data_offset = if data.is_empty() { 0 } else { header_len.next_multiple_of(self.alignment) };
        let headers = usize::from(header_len.max(data_offset));
        out.extend_from_slice(&[kind, flags, header_len, data_offset]);
        out.extend_from_slice(&narrow(headers + data.len()).to_le_bytes());
        out.extend_from_slice(fields);
        out.resize(start + headers, 0);
        out.extend_from_slice(data);
    }

    #[inline]
    fn push_command(&self, mut command: Command, len: u32, data: &[u8], out: &mut Vec<u8>) {
        let inline = if data.len() <= self.max_capsule_data { data } else { &[] };
        put(&mut command, 32, len.to_le_bytes());
        command[39] = if inline.is_empty() { 0x5a } else { 0x01 };
        self.push(4, 0, &command, inline, out);
    }

    /// Gives the command's result, and `read` bytes of data.
    fn ask(&mut self, stream: &TcpStream, command: Command, data: &[u8], read: usize) -> Result<(u32, Vec<u8>)> {
        let (mut out, mut received) = (Vec::new(), Vec::new());
        self.push_command(command, narrow(data.len() + read), data, &mut out);
        send(stream, &out)?;
        for _ in 0..=read {
            let mut pdu = Vec::new();
            receive_up_to(stream, &mut pdu, SHORT_HEADER_BYTES)?;
            let len = wide(word(&pdu, 4)).clamp(SHORT_HEADER_BYTES, read + 256);
            receive_up_to(stream, &mut pdu, len)?;
            let result = match self.parse(&pdu, &mut out)? {
                Some((Event::Data { bytes, last, .. }, _)) => {
                    received.extend_from_slice(bytes);
                    last.then_some(0)
                }
                Some((Event::Succeeded { .. }, _)) => Some(word(&pdu, 8)),
                _ => break,
            };
            match result {
                Some(result) if received.len() == read => return Ok((result, received)),
                None if received.len() <= read => {}
                _ => break,
            }
        }
        Err(NOT_NVME.into())
    }

    /// Gives the controller's id. `identity` is the data of the command.
    fn connect(&mut self, stream: &TcpStream, identity: &[u8], queue: u16, last_entry: u16) -> Result<u32> {
        let words = [(4, fabrics::CONNECT.into()), (40, u32::from(queue) << 16), (44, last_entry.into())];
        let refused =
            |error| format!("Connect was refused ({error}); check the NQN, and that the target allows this host");
        Ok(self.ask(stream, command(opcode::FABRICS, &words), identity, 0).map_err(refused)?.0)
    }

    fn property(&mut self, stream: &TcpStream, offset: u32) -> Result<u32> {
        let words = [(4, fabrics::PROPERTY_GET.into()), (40, (offset == 0).into()), (44, offset)];
        Ok(self.ask(stream, command(opcode::FABRICS, &words), &[], 0)?.0)
    }

    /// An admin queue of an enabled controller, with the data for the Connect of its I/O queue.
    fn admin(url: &Url, subsystem: &str, host: &str) -> Result<(TcpStream, Self, Vec<u8>)> {
        let ((stream, mut queue), mut identity) = (Self::open(url)?, vec![0; 1024]);
        put(&mut identity, 0, uuid::Uuid::new_v4().as_bytes());
        put(&mut identity, 16, [0xff; 2]);
        put(&mut identity, 256, subsystem);
        put(&mut identity, 512, host);
        let controller = queue.connect(&stream, &identity, 0, 31)?;
        put(&mut identity, 16, &controller.to_le_bytes()[..2]);
        queue.ask(&stream, command(opcode::FABRICS, &[(44, 0x14), (48, 0x0046_0001)]), &[], 0)?;
        let began = std::time::Instant::now();
        while queue.property(&stream, 0x1c)? & 1 == 0 {
            if began.elapsed() > PATIENCE {
                return Err("the controller never becomes ready; check the target's log".into());
            }
        }
        Ok((stream, queue, identity))
    }
}

pub(super) fn discover(url: &Url, host: &str) -> Result<Vec<String>> {
    const NVM_SUBSYSTEM: u8 = 2;
    const MOST_RECORDS: u32 = 4096;
    let (stream, mut queue, _) = Queue::admin(url, DISCOVERY_NQN, host)?;
    let mut record = |index: u32| {
        let page = command(opcode::GET_LOG_PAGE, &[(40, 0x70 | 255 << 16), (48, index * 1024)]);
        queue.ask(&stream, page, &[], 1024).map(|(_, record)| record)
    };
    let records: Vec<_> = (1..=word(&record(0)?, 8).min(MOST_RECORDS)).map(record).collect::<Result<_>>()?;
    let name = |it: &Vec<u8>| {
        String::from_utf8_lossy(&it[256..][..tiderace_bdev::Registrant::MAX_NAME_BYTES])
            .trim_end_matches(['\0', ' '])
            .to_owned()
    };
    Ok(records.iter().filter(|it| it[2] == NVM_SUBSYSTEM).map(name).collect())
}

pub(super) fn attach(url: &Url, host: &str, _: u16, depth: u16) -> Result<Attached> {
    let (admin_stream, mut admin, identity) = Queue::admin(url, &url.name, host)?;
    // A queue has one entry more than it can have commands.
    let depth = depth.min(u16::from_le_bytes(get(&admin.property(&admin_stream, 0)?.to_le_bytes(), 0))).max(1);
    let mut identify = |nsid, structure| {
        admin
            .ask(&admin_stream, command(opcode::IDENTIFY, &[(4, nsid), (40, structure)]), &[], 4096)
            .map(|(_, data)| data)
    };
    let (controller, namespace) = (identify(0, 1)?, identify(url.unit, 0)?);
    admin.ask(&admin_stream, command(opcode::SET_FEATURES, &[(40, 0x07)]), &[], 0)?;
    let block_shift = namespace[130 + 4 * usize::from(namespace[26] & 0x0f)];
    if !(9..=16).contains(&block_shift) {
        return Err(format!("there is no namespace {}; put another NSID at the end of the URL", url.unit).into());
    }
    let (stream, mut queue) = Queue::open(url)?;
    queue.connect(&stream, &identity, 1, depth)?;
    let (block_size, max_capsule_data) = (1 << block_shift, (wide(word(&controller, 1792)) * 16).saturating_sub(64));
    let bytes = u64::from_le_bytes(get(&namespace, 0)).saturating_mul(u64::from(block_size));
    let largest_bytes = if let shift @ 1..=11 = controller[77] { 4096 << shift } else { LARGEST_BYTES };
    let wire = Box::new(Queue { block_size, max_capsule_data, _admin: Some(admin_stream), ..queue });
    Ok(Attached { stream, wire, disk: Disk { bytes, block_size, largest_bytes }, depth })
}

impl Wire for Queue {
    fn has_room(&self) -> bool {
        true
    }

    fn submit(&mut self, Io { tag, offset, len, data }: Io, out: &mut Vec<u8>) {
        let opcode = if data.is_empty() { opcode::READ } else { opcode::WRITE };
        let mut command = command(opcode, &[(4, self.nsid), (48, len / self.block_size - 1)]);
        put(&mut command, 2, tag.to_le_bytes());
        put(&mut command, 40, (offset / u64::from(self.block_size)).to_le_bytes());
        self.push_command(command, len, data, out);
    }

    fn send_data(&mut self, tag: u16, token: u32, offset: u32, data: &[u8], out: &mut Vec<u8>) {
        const LAST: u8 = 0x04;
        for (index, part) in data.chunks(self.max_data).enumerate() {
            let start = index * self.max_data;
            let fields =
                [u32::from(tag) | token << 16, offset + narrow(start), narrow(part.len()), 0].map(u32::to_le_bytes);
            self.push(6, if start + part.len() == data.len() { LAST } else { 0 }, fields.as_flattened(), part, out);
        }
    }

    fn parse<'a>(&mut self, bytes: &'a [u8], _: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>> {
        const SUCCESS: u8 = 0x08;
        let len = bytes.get(..SHORT_HEADER_BYTES).map(|header| wide(word(header, 4)).max(SHORT_HEADER_BYTES));
        let Some(pdu) = len.and_then(|len| bytes.get(..len)) else { return Ok(None) };
        let half = |at| u16::from_le_bytes(get(pdu, at));
        let event = match (pdu[0], half(22) >> 1 & 0x7ff) {
            (5, 0) => Event::Succeeded { tag: half(20) },
            (5, status) => return Err(format!("a command failed with NVMe status {status:#x}").into()),
            (7, _) => {
                let bytes = pdu.get(usize::from(pdu[3])..).ok_or(NOT_NVME)?;
                Event::Data { tag: half(8), offset: word(pdu, 12), bytes, last: pdu[1] & SUCCESS != 0 }
            }
            (9, _) => {
                Event::WantsData { tag: half(8), offset: word(pdu, 12), len: word(pdu, 16), token: half(10).into() }
            }
            (kind, _) => return Err(format!("the target broke off with PDU type {kind}; check its log").into()),
        };
        Ok(Some((event, pdu.len())))
    }
}
