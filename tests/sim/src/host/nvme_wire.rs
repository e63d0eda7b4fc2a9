//! One NVMe queue's connection, over either transport.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use crc32c::crc32c;
use tiderace_reactor::{narrow, wide};

use super::iscsi::Link;
use super::tls::Tls;
use super::{Garble, HostSpec, Protocol, Result, UNWRITTEN};
use crate::machine::Machine;
use crate::rdma::{Allows, Connect, PeerId, PeerState};

pub(super) const CAPSULE_DATA_BYTES: usize = 8192;

/// A command without its id and SGL, and its data.
#[derive(Clone, Debug)]
pub struct Capsule {
    pub command: [u8; 64],
    pub data: Vec<u8>,
    pub read_bytes: usize,
}

impl Capsule {
    /// Each field is given with its offset.
    pub fn new(opcode: u8, fields: &[(usize, u64)]) -> Self {
        let mut command = [0; 64];
        (command[0], command[1]) = (opcode, 0x40);
        for &(at, value) in fields {
            command[at..].iter_mut().zip(value.to_le_bytes()).for_each(|(byte, part)| *byte |= part);
        }
        Self { command, data: Vec::new(), read_bytes: 0 }
    }

    pub fn reading(self, read_bytes: usize) -> Self {
        Self { read_bytes, ..self }
    }

    pub fn writing(self, data: Vec<u8>) -> Self {
        Self { data, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u16,
    /// The type and code.
    pub status: u16,
    pub result: u64,
    pub data: Vec<u8>,
}

enum Carrier {
    Rdma(PeerId),
    /// `None` if the connection was refused, or its host has gone.
    Tcp {
        socket: Option<RawFd>,
        opened: bool,
        receive_buffer: Vec<u8>,
        tls: Option<Tls>,
    },
}

struct Open {
    capsule: Capsule,
    key: Option<u32>,
    received: Vec<u8>,
}

pub(super) struct Wire {
    carrier: Carrier,
    digests: bool,
    /// Of the data in the target's PDUs.
    alignment: usize,
    /// The most data that it puts in a command.
    capsule_data_bytes: usize,
    flow_control: bool,
    garble: Option<Garble>,
    open: BTreeMap<u16, Open>,
    last_id: u16,
}

/// A little-endian field.
pub fn field(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn length(bytes: &[u8], at: usize) -> usize {
    crate::index(field(bytes, at, 4))
}

fn id_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

pub(super) fn host_nqn(host: usize) -> String {
    format!("nqn.2026-12.local.sim:host{host}")
}

impl Carrier {
    fn write(&mut self, machine: &mut Machine, bytes: &[u8]) {
        let Self::Tcp { socket: Some(socket), tls, .. } = self else { return };
        match tls {
            Some(tls) => machine.net.write(&mut machine.env, *socket, &tls.send(bytes)),
            None => machine.net.write(&mut machine.env, *socket, bytes),
        }
    }
}

impl Wire {
    pub fn connect(
        machine: &mut Machine,
        host: usize,
        from: SocketAddr,
        spec: &HostSpec,
        subsystem: &str,
        queue: u16,
        entries: u16,
    ) -> Self {
        let alignment = if spec.digests { 4 << machine.env.random.below(6) } else { 4 };
        let carrier = if spec.protocol == Protocol::NvmeRdma {
            let private_data = [0, queue, entries, entries - 1].into_iter().flat_map(u16::to_le_bytes).chain([0; 24]);
            let connect = Connect { host, from, to: spec.to(), private_data: private_data.collect(), reads: 16 };
            let peer = machine.rdma.connect(&mut machine.env, connect);
            (0..entries).for_each(|_| machine.rdma.peer(peer).post_receive(16));
            Carrier::Rdma(peer)
        } else {
            let (socket, mut request) = (machine.net.connect(&mut machine.env, host, from, spec.to()), vec![0; 128]);
            (request[2], request[4], request[10], request[11]) =
                (128, 128, alignment / 4 - 1, 3 * u8::from(spec.digests));
            let tls = (spec.protocol == Protocol::NvmeTls).then(|| Tls::new(&host_nqn(host), subsystem));
            let mut carrier = Carrier::Tcp { socket, opened: false, receive_buffer: Vec::new(), tls };
            carrier.write(machine, &request);
            carrier
        };
        let HostSpec { digests, immediate_data, flow_control, garble, .. } = *spec;
        let (alignment, garble) = (alignment.into(), garble.filter(|_| queue > 0));
        let capsule_data_bytes = if immediate_data { CAPSULE_DATA_BYTES } else { 0 };
        Self {
            carrier,
            digests,
            alignment,
            capsule_data_bytes,
            flow_control,
            garble,
            open: BTreeMap::new(),
            last_id: 0,
        }
    }

    pub fn limit_capsule_data(mut self, bytes: usize) -> Self {
        self.capsule_data_bytes = self.capsule_data_bytes.min(bytes);
        self
    }

    pub fn link(&self, machine: &mut Machine) -> Link {
        match self.carrier {
            Carrier::Rdma(peer) => match machine.rdma.peer(peer).state {
                PeerState::Connecting => Link::Connecting,
                PeerState::Connected(_) => Link::Open,
                PeerState::Closed => Link::Closed,
            },
            Carrier::Tcp { socket: Some(socket), opened, .. } if machine.net.is_open(socket) => {
                if opened {
                    Link::Open
                } else {
                    Link::Connecting
                }
            }
            Carrier::Tcp { .. } => Link::Closed,
        }
    }

    pub fn open_commands(&self) -> usize {
        self.open.len()
    }

    pub fn last_id(&self) -> u16 {
        self.last_id
    }

    /// Gives the command's id.
    pub fn submit(&mut self, machine: &mut Machine, capsule: Capsule) -> u16 {
        self.last_id += 1;
        let (mut command, len) = (capsule.command, narrow(capsule.data.len() + capsule.read_bytes));
        let inline = (1..=self.capsule_data_bytes).contains(&capsule.data.len());
        let (data, mut key) = (if inline { &capsule.data[..] } else { &[] }, None);
        command[2..4].copy_from_slice(&self.last_id.to_le_bytes());
        command[32..36].copy_from_slice(&len.to_le_bytes());
        command[39] = match self.carrier {
            _ if inline => 0x01,
            Carrier::Tcp { .. } => 0x5a,
            Carrier::Rdma(_) if len == 0 => 0x40,
            Carrier::Rdma(peer) => {
                let (bytes, allows) = match capsule.read_bytes {
                    0 => (capsule.data.clone(), Allows::Read),
                    len => (vec![UNWRITTEN; len], Allows::Write),
                };
                let remote = machine.rdma.peer(peer).expose(&mut machine.env, bytes, allows);
                command[24..32].copy_from_slice(&remote.address.to_le_bytes());
                command[35..39].copy_from_slice(&key.insert(remote.key).to_le_bytes());
                if machine.env.random.percent(80) { 0x4f } else { 0x40 }
            }
        };
        match self.carrier {
            Carrier::Rdma(peer) => machine.rdma.send(&mut machine.env, peer, [&command, data].concat()),
            Carrier::Tcp { .. } => self.write_pdu(machine, 4, 0, &command, data),
        }
        self.open.insert(self.last_id, Open { capsule, key, received: Vec::new() });
        self.last_id
    }

    fn write_pdu(&mut self, machine: &mut Machine, kind: u8, flags: u8, fields: &[u8], data: &[u8]) {
        let digest = |bytes: &[u8]| crc32c(bytes).to_le_bytes()[..4 * usize::from(self.digests)].to_vec();
        let header_len = u8::try_from(8 + fields.len()).expect("a header is short");
        let headers = header_len + 4 * u8::from(self.digests);
        let (body, offset) = if data.is_empty() { (Vec::new(), 0) } else { ([data, &digest(data)].concat(), headers) };
        let flags = flags | (u8::from(self.digests) * if data.is_empty() { 1 } else { 3 });
        let total = narrow(usize::from(headers) + body.len()).to_le_bytes();
        let mut pdu = [&[kind, flags, header_len, offset], &total, fields].concat();
        pdu.extend(digest(&pdu).into_iter().chain(body));
        match (self.garble, kind) {
            (Some(Garble::Command(garble)), 4) if fields[0] != 0x7f => garble(&mut pdu),
            (Some(Garble::Data(garble)), 6) => garble(&mut pdu),
            _ => {}
        }
        self.carrier.write(machine, &pdu);
    }

    pub fn next_completion(&mut self, machine: &mut Machine) -> Result<Option<Completion>> {
        let entry = match self.carrier {
            Carrier::Rdma(peer) => machine.rdma.peer(peer).take_message().map(|(entry, room)| {
                machine.rdma.peer(peer).post_receive(room);
                entry
            }),
            Carrier::Tcp { .. } => self.read_pdus(machine)?,
        };
        let Some(entry) = entry else { return Ok(None) };
        let (id, status) = (id_at(&entry, 12), id_at(&entry, 14) >> 1 & 0x7ff);
        let mut open = self.open.remove(&id).ok_or_else(|| format!("the target completes the unknown command {id}"))?;
        if let (Carrier::Rdma(peer), Some(key)) = (&self.carrier, open.key) {
            open.received = machine.rdma.peer(*peer).invalidate(key);
        }
        if status == 0 && open.received.len() != open.capsule.read_bytes {
            return Err(format!("{} bytes came of {}", open.received.len(), open.capsule.read_bytes).into());
        }
        Ok(Some(Completion { id, status, result: field(&entry, 0, 8), data: open.received }))
    }

    fn next_pdu(&mut self, machine: &mut Machine) -> Result<Option<Vec<u8>>> {
        let Carrier::Tcp { socket: Some(socket), receive_buffer, tls, .. } = &mut self.carrier else { return Ok(None) };
        if let Some(tls) = tls {
            let mut records = Vec::new();
            machine.net.read(&mut machine.env, *socket, &mut records);
            let answer = tls.receive(&records, receive_buffer)?;
            if !answer.is_empty() {
                machine.net.write(&mut machine.env, *socket, &answer);
            }
        } else {
            machine.net.read(&mut machine.env, *socket, receive_buffer);
        }
        let total = receive_buffer.get(..8).map(|header| length(header, 4));
        Ok(total.filter(|&total| total <= receive_buffer.len()).map(|total| receive_buffer.drain(..total).collect()))
    }

    /// Up to the next completion, which it gives.
    fn read_pdus(&mut self, machine: &mut Machine) -> Result<Option<Vec<u8>>> {
        while let Some(pdu) = self.next_pdu(machine)? {
            let (kind, flags, digest_bytes) = (pdu[0], pdu[1], 4 * usize::from(self.digests));
            let is_intact =
                |from: usize, to| pdu[to..to + digest_bytes] == crc32c(&pdu[from..to]).to_le_bytes()[..digest_bytes];
            match (kind, &mut self.carrier) {
                (1, Carrier::Tcp { opened, .. }) if pdu[11] == 3 * u8::from(self.digests) && !*opened => *opened = true,
                (3, _) => machine.env.note(format!("termination request {}", pdu[8])),
                _ if pdu[2] != 24 || !is_intact(0, 24) || (flags & 1 == 1) != self.digests => {
                    return Err(format!("a PDU has the header {:02x?}", &pdu[..24]).into());
                }
                (5, _) => return Ok(Some(pdu[8..24].to_vec())),
                (7, _) => {
                    let open = self.open.get_mut(&id_at(&pdu, 8)).ok_or("data came for no command")?;
                    let (start, end) = (usize::from(pdu[3]), pdu.len() - digest_bytes);
                    let in_order = length(&pdu, 12) == open.received.len() && length(&pdu, 16) == end - start;
                    open.received.extend(&pdu[start..end]);
                    let is_last = (flags & 0x04 != 0) == (open.received.len() == open.capsule.read_bytes);
                    if !(in_order && is_last && is_intact(start, end) && start % self.alignment == 0) {
                        return Err(format!("a data PDU is damaged or out of place: {:02x?}", &pdu[..24]).into());
                    }
                    match (flags & 0x08 != 0, self.flow_control) {
                        (true, true) => return Err("a completion was left out under flow control".into()),
                        (true, false) => return Ok(Some([&[0; 12], &pdu[8..10], &[0; 2]].concat())),
                        (false, _) => {}
                    }
                }
                (9, _) => self.send_data(machine, &pdu)?,
                _ => return Err(format!("the target sent a PDU of type {kind}").into()),
            }
        }
        Ok(None)
    }

    fn send_data(&mut self, machine: &mut Machine, request: &[u8]) -> Result<()> {
        let open = self.open.get(&id_at(request, 8)).ok_or("data is asked of no command")?;
        let (mut offset, end) = (length(request, 12), length(request, 12) + length(request, 16));
        let longest = if self.digests { 1 << 17 } else { 1 << 20 };
        let piece = wide([4096, 50_000, longest][machine.env.random.index(3)]);
        let asked = open.capsule.data.get(offset..end).ok_or("more data is asked than the command has")?.to_vec();
        for data in asked.chunks(piece) {
            let fields = [&request[8..12], &narrow(offset).to_le_bytes(), &narrow(data.len()).to_le_bytes(), &[0; 4]];
            offset += data.len();
            self.write_pdu(machine, 6, if offset == end { 0x04 } else { 0 }, &fields.concat(), data);
        }
        Ok(())
    }

    pub fn vanish(&mut self, machine: &mut Machine) {
        match &mut self.carrier {
            Carrier::Rdma(peer) => machine.rdma.peer(*peer).silent = true,
            Carrier::Tcp { socket, .. } => {
                if let Some(socket) = socket.take() {
                    machine.net.cut_off(&machine.env, socket);
                }
            }
        }
    }

    pub fn hang_up(&mut self, machine: &mut Machine) {
        match &mut self.carrier {
            Carrier::Rdma(peer) => machine.rdma.hang_up(&mut machine.env, *peer),
            Carrier::Tcp { socket, .. } => {
                socket.take().into_iter().for_each(|it| machine.net.hang_up(&mut machine.env, it))
            }
        }
    }
}
