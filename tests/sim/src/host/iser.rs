//! A host's PDUs and buffers over iSER, with the receives that Linux's `ib_iser` posts.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tiderace_rdma::Remote;
use tiderace_reactor::narrow;
use tiderace_test_initiator::keys::Keys;
use tiderace_test_initiator::pdu::{HEADER_BYTES, Pdu, field, opcode};
use tiderace_test_initiator::{Command, Digests};

use super::iscsi::{Link, Mover};
use super::{HostSpec, Result, UNWRITTEN};
use crate::machine::Machine;
use crate::rdma::{Allows, Connect, PeerId, PeerState};

const ISER_HEADER_BYTES: usize = 28;
const LOGIN_RECEIVE_BYTES: usize = ISER_HEADER_BYTES + HEADER_BYTES + 8192;
/// Whatever was negotiated.
const SESSION_RECEIVE_BYTES: usize = ISER_HEADER_BYTES + HEADER_BYTES + 128;
const SESSION_RECEIVES: usize = 128;
const READS: u8 = 128;

const NO_ZERO_BASED_ADDRESSES: u8 = 0x80;
const CONTROL_PDU: u8 = 0x10;
/// The flag that makes each buffer's fields valid, and where they are.
const WRITE_FIELDS: (u8, usize) = (0x08, 4);
const READ_FIELDS: (u8, usize) = (0x04, 16);

pub(super) struct IserMover {
    peer: PeerId,
    /// A discovery session posts only the large receive, and negotiates none of iSER's keys.
    normal: bool,
    /// The remote key of each task that has one.
    keys: BTreeMap<u32, u32>,
    /// It will send a Hello, or has sent one and been told nothing since.
    greets: bool,
}

impl IserMover {
    pub fn connect(machine: &mut Machine, host: usize, from: SocketAddr, spec: &HostSpec, normal: bool) -> Self {
        let (to, greets) = (spec.to(), spec.greets);
        let connect = Connect { host, from, to, private_data: vec![NO_ZERO_BASED_ADDRESSES, 0, 0, 0], reads: READS };
        Self { peer: machine.rdma.connect(&mut machine.env, connect), normal, keys: BTreeMap::new(), greets }
    }

    fn post(&mut self, machine: &mut Machine, pdu: &Pdu, buffer: Option<((u8, usize), Remote)>) {
        let mut header = [0; ISER_HEADER_BYTES];
        header[0] = CONTROL_PDU;
        if let Some(((valid, at), Remote { address, key })) = buffer {
            header[0] |= valid;
            header[at..at + 4].copy_from_slice(&key.to_be_bytes());
            header[at + 4..at + 12].copy_from_slice(&address.to_be_bytes());
            self.keys.insert(pdu.get(field::TASK_TAG), key);
        }
        // Linux does not pad the data.
        machine.rdma.send(&mut machine.env, self.peer, [&header[..], &pdu.header, &pdu.data].concat());
    }
}

/// A Hello or its reply, for one RDMA READ at a time.
fn greeting(opcode: u8, versions: u8) -> Vec<u8> {
    [&[opcode, versions, 0, 1], &[0; ISER_HEADER_BYTES - 4][..]].concat()
}

fn parse(message: &[u8]) -> Result<Pdu> {
    let (iser, rest) = message.split_first_chunk::<ISER_HEADER_BYTES>().ok_or("a message has no iSER header")?;
    let (header, rest) = rest.split_first_chunk().ok_or("a message has no iSCSI header")?;
    if iser[0] != CONTROL_PDU || iser[1..].iter().any(|&byte| byte != 0) {
        return Err(format!("a message has the iSER header {iser:02x?}").into());
    }
    let pdu = Pdu { header: *header, data: Vec::new() };
    let slack = match pdu.opcode() {
        opcode::DATA_IN | opcode::R2T => return Err("a Data-In or R2T came over iSER".into()),
        opcode::NOP_IN | opcode::LOGOUT_RESPONSE | opcode::MANAGEMENT_RESPONSE => 0,
        _ => 4,
    };
    let len = pdu.data_length();
    if !(len..=len + slack).contains(&rest.len()) {
        return Err(format!("{} bytes follow a header that announces {len}", rest.len()).into());
    }
    Ok(pdu.with_data(&rest[..len]))
}

impl Mover for IserMover {
    fn link(&self, machine: &mut Machine) -> Link {
        match machine.rdma.peer(self.peer).state {
            PeerState::Connecting => Link::Connecting,
            PeerState::Connected(_) => Link::Open,
            PeerState::Closed => Link::Closed,
        }
    }

    fn adapt_offer(&self, offer: &mut Keys) {
        ["HeaderDigest", "DataDigest", "MaxRecvDataSegmentLength"].into_iter().for_each(|name| offer.remove(name));
        offer.set("IFMarker", "No");
        offer.set("OFMarker", "No");
        offer.set("RDMAExtensions", "Yes");
        offer.set("InitiatorRecvDataSegmentLength", 262_144);
        offer.set("TargetRecvDataSegmentLength", 8192);
    }

    fn logged_in(&mut self, machine: &mut Machine, answer: &Keys, _: Digests) -> Result<()> {
        let peer = machine.rdma.peer(self.peer);
        if peer.reply.first().is_none_or(|flags| flags & NO_ZERO_BASED_ADDRESSES == 0) {
            return Err("the accept chose zero-based addresses".into());
        }
        if self.normal {
            if answer.get("RDMAExtensions") != Some("Yes") {
                return Err("the target did not answer RDMAExtensions=Yes".into());
            }
            peer.post_receive(SESSION_RECEIVE_BYTES);
        }
        if self.greets {
            machine.rdma.send(&mut machine.env, self.peer, greeting(0x20, 0xa1));
        }
        Ok(())
    }

    fn send(&mut self, machine: &mut Machine, pdu: &Pdu) {
        let peer = machine.rdma.peer(self.peer);
        if matches!(pdu.opcode(), opcode::LOGIN | opcode::TEXT) {
            peer.post_receive(LOGIN_RECEIVE_BYTES);
        }
        if pdu.opcode() == opcode::LOGIN && self.normal {
            (1..SESSION_RECEIVES).for_each(|_| peer.post_receive(SESSION_RECEIVE_BYTES));
        }
        self.post(machine, pdu, None);
    }

    fn send_command(&mut self, machine: &mut Machine, pdu: &Pdu, command: &Command, unsolicited: usize) {
        let (env, peer) = (&mut machine.env, machine.rdma.peer(self.peer));
        let buffer = if command.read_length > 0 {
            Some((READ_FIELDS, peer.expose(env, vec![UNWRITTEN; command.read_length], Allows::Write)))
        } else if unsolicited < command.write_data.len() {
            // The address points past the data that goes unasked.
            Some((WRITE_FIELDS, peer.expose(env, command.write_data.clone(), Allows::Read).at(narrow(unsolicited))))
        } else {
            None
        };
        self.post(machine, pdu, buffer);
    }

    fn receive(&mut self, machine: &mut Machine) -> Result<Option<Pdu>> {
        let peer = machine.rdma.peer(self.peer);
        let Some((message, room)) = peer.take_message() else { return Ok(None) };
        if room == SESSION_RECEIVE_BYTES {
            peer.post_receive(room);
        }
        if room == SESSION_RECEIVE_BYTES && std::mem::take(&mut self.greets) {
            let is_right = message == greeting(0x30, 0xaa);
            return if is_right { self.receive(machine) } else { Err(format!("a Hello got {message:02x?}").into()) };
        }
        parse(&message).map(Some)
    }

    fn take_placed(&mut self, machine: &mut Machine, task_tag: u32) -> Option<Vec<u8>> {
        Some(machine.rdma.peer(self.peer).invalidate(self.keys.remove(&task_tag)?))
    }

    fn vanish(&mut self, machine: &mut Machine) {
        machine.rdma.peer(self.peer).silent = true;
    }

    fn hang_up(&mut self, machine: &mut Machine) {
        machine.rdma.hang_up(&mut machine.env, self.peer);
    }
}
