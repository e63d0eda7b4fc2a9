//! The rogue's iSCSI, over TCP and iSER.

use std::collections::BTreeMap;

use md5::{Digest, Md5};
use tiderace_reactor::{narrow, wide};
use tiderace_sim::{Line, Protocol};
use tiderace_test_initiator::Digests;
use tiderace_test_initiator::keys::Keys;
use tiderace_test_initiator::pdu::{NO_TAG, Pdu, field, flag, opcode, stage};

use super::{CHAP_SECRET, Rogue, Script, scsi};
use crate::dice::{Dice, put};

const ISER_HEADER_BYTES: usize = 28;
const FIRST_BURST: usize = 8192;
const OTHER_KEYS: [&str; 6] =
    ["iSERHelloRequired", "TaggedBufferForSolicitedDataOnly", "MaxOutstandingUnexpectedPDUs", "TargetName", "X-a", ""];
const VALUES: [&str; 12] =
    ["Yes", "No", "CRC32C", "None,CRC32C", "512", "0x1000", "8192", "0", "16777215", "4294967296", "", "All"];

#[derive(Default)]
pub struct Sessions(Vec<Session>);

struct Session {
    line: Line,
    digests: Digests,
    cmd_sn: u32,
    last_tag: u32,
    receive_buffer: Vec<u8>,
    /// By task tag.
    writes: BTreeMap<u32, Vec<u8>>,
    /// R2Ts, pings and unfinished texts.
    unanswered: Vec<Pdu>,
}

fn chap_response(challenge: &Keys) -> Option<String> {
    let (id, digits) = (challenge.get("CHAP_I")?.parse().ok()?, challenge.get("CHAP_C")?.get(2..)?);
    let bytes = u128::from_str_radix(digits, 16).ok()?.to_be_bytes();
    Some(format!("0x{:x}", Md5::new().chain_update([id]).chain_update(CHAP_SECRET).chain_update(bytes).finalize()))
}

impl Session {
    /// `buffer` is an iSER header's flag, and the place and contents of the fields that go with it.
    fn send_with(&mut self, rogue: &mut Rogue, pdu: Pdu, buffer: Option<(u8, usize, (u64, u32))>) {
        let pdu = pdu.with(field::CMD_SN, self.cmd_sn.wrapping_add(rogue.dice.mostly(0, Dice::word)));
        self.cmd_sn += u32::from(!pdu.is_immediate() && pdu.opcode() != opcode::DATA_OUT);
        if rogue.protocol == Protocol::IscsiTcp {
            return rogue.say(self.line, self.digests.frame(&pdu));
        }
        let mut header = [0; ISER_HEADER_BYTES];
        header[0] = 0x10;
        if let Some((valid, at, (address, key))) = buffer {
            header[0] |= valid;
            put(&mut header, at, [&key.to_be_bytes()[..], &address.to_be_bytes()].concat());
        }
        rogue.say(self.line, [&header[..], &pdu.header, &pdu.data].concat());
    }

    fn send(&mut self, rogue: &mut Rogue, pdu: Pdu) {
        self.send_with(rogue, pdu, None);
    }

    fn receive(&mut self, rogue: &mut Rogue) -> Option<Pdu> {
        if rogue.protocol == Protocol::Iser {
            let message = rogue.hear(self.line)?;
            let (header, data) = message.get(ISER_HEADER_BYTES..)?.split_first_chunk()?;
            return Some(Pdu { header: *header, data: data.into() });
        }
        self.receive_buffer.extend(rogue.hear(self.line).unwrap_or_default());
        let (pdu, len) = self.digests.unframe(&self.receive_buffer).ok()??;
        self.receive_buffer.drain(..len);
        Some(pdu)
    }

    /// One round of a login, whose text may come in two parts.
    fn negotiate(&mut self, rogue: &mut Rogue, current: u8, next: Option<u8>, keys: &Keys) -> Keys {
        let (isid, mut text) = ([0x80, 0, 0, 0, 0, rogue.dice.pick(&[1, 2])], keys.encode());
        rogue.dice.garble(&mut text);
        let (first, last) = text.split_at(rogue.dice.mostly(0, |dice| dice.below(text.len() + 1)));
        if !first.is_empty() {
            let mut pdu = Pdu::login(isid, current, None, first);
            pdu.header[1] |= flag::CONTINUE;
            self.send(rogue, pdu);
            rogue.world.settle();
            self.receive(rogue);
        }
        self.send(rogue, Pdu::login(isid, current, next, last));
        rogue.world.settle();
        self.receive(rogue).and_then(|pdu| Keys::parse(&pdu.data).ok()).unwrap_or_default()
    }

    fn authenticate(&mut self, rogue: &mut Rogue, user: &str, mut identity: Keys) {
        identity.set("AuthMethod", rogue.dice.pick(&["CHAP", "CHAP,None", "None,CHAP", "CHAP"]));
        self.negotiate(rogue, stage::SECURITY, None, &identity);
        let algorithms = rogue.dice.mostly("5", |dice| dice.pick(&["6", "7", "9,8", ""]));
        let challenge = self.negotiate(rogue, stage::SECURITY, None, &Keys::of(&[("CHAP_A", algorithms)]));
        let mut proof = Keys::of(&[("CHAP_N", user), ("CHAP_R", &chap_response(&challenge).unwrap_or_default())]);
        if rogue.dice.one_in(3) {
            proof.set("CHAP_I", rogue.dice.number());
            proof.set("CHAP_C", rogue.dice.pick(&["0x123", "0bAAEC", challenge.get("CHAP_C").unwrap_or("0x")]));
        }
        self.negotiate(rogue, stage::SECURITY, Some(stage::OPERATIONAL), &proof);
    }

    fn log_in(&mut self, rogue: &mut Rogue) {
        let (role, mut identity, mut offer) = (rogue.role(), Keys::default(), Keys::usual_offer());
        identity.set("InitiatorName", format!("iqn.2026-12.local.sim:{}", role.host));
        match role.target {
            Some(target) => identity.set("TargetName", format!("iqn.2026-12.local.tiderace:{target}")),
            None => identity.set("SessionType", "Discovery"),
        }
        if (role.host == "stranger") == rogue.dice.one_in(8) {
            self.authenticate(rogue, role.host, identity);
        } else {
            offer.0.splice(0..0, identity.0);
        }
        if rogue.protocol == Protocol::Iser {
            offer.set("RDMAExtensions", "Yes");
            offer.set("TargetRecvDataSegmentLength", FIRST_BURST);
        } else if rogue.dice.one_in(4) {
            ["HeaderDigest", "DataDigest"].into_iter().for_each(|name| offer.set(name, "CRC32C"));
        }
        while rogue.dice.one_in(3) {
            let names = Vec::from_iter(offer.0.iter().map(|(name, _)| name.as_str()).chain(OTHER_KEYS));
            let name = rogue.dice.pick(&names).to_owned();
            offer.set(&name, rogue.dice.pick(&VALUES));
        }
        let answer = self.negotiate(rogue, stage::OPERATIONAL, Some(stage::FULL_FEATURE), &offer);
        let [header, data] = ["HeaderDigest", "DataDigest"].map(|name| answer.get(name) == Some("CRC32C"));
        self.digests = Digests { header, data };
    }

    fn command(&mut self, rogue: &mut Rogue) {
        let command = scsi::draw(&mut rogue.dice);
        let (data, len) = (command.write_data, command.read_length);
        let direction = if !data.is_empty() { flag::WRITE } else { flag::READ * u8::from(len > 0) };
        let immediate = rogue.dice.pick(&[FIRST_BURST, 0, 512]).min(data.len());
        let unasked = immediate..if rogue.dice.one_in(4) { FIRST_BURST.min(data.len()) } else { immediate };
        let flags = (flag::FINAL * u8::from(unasked.is_empty())) | direction | rogue.dice.pick(&[1, 1, 1, 2, 3]);
        let expected = rogue.dice.mostly(narrow(len + data.len()), Dice::word);
        let pdu = Pdu::command(self.last_tag, command.lun, flags, expected, command.cdb).with_data(&data[..immediate]);
        let buffer = (rogue.protocol == Protocol::Iser && direction != 0).then(|| {
            let (address, key) = rogue.expose(self.line, &data, len);
            if len > 0 { (0x04, 16, (address, key)) } else { (0x08, 4, (address + unasked.end as u64, key)) }
        });
        let pdu = if rogue.dice.one_in(16) { pdu.immediate() } else { pdu };
        self.send_with(rogue, pdu, buffer);
        if !unasked.is_empty() {
            self.send(rogue, Pdu::data_out(self.last_tag, NO_TAG, 0, narrow(immediate), true, &data[unasked]));
        }
        self.writes.insert(self.last_tag, data);
    }

    fn answer(&mut self, rogue: &mut Rogue) {
        let asked = self.unanswered.remove(rogue.dice.below(self.unanswered.len()));
        let [task, transfer, offset] =
            [field::TASK_TAG, field::TRANSFER_TAG, field::OFFSET].map(|field| asked.get(field));
        match asked.opcode() {
            opcode::NOP_IN => self.send(rogue, Pdu::ping_reply(&asked)),
            opcode::TEXT_RESPONSE => self.send(rogue, Pdu::text(task, transfer, &[])),
            _ => {
                let rest = self.writes.get(&task).and_then(|data| data.get(wide(offset)..)).unwrap_or_default();
                let data = rest[..rest.len().min(wide(asked.get(field::DESIRED_LENGTH)))].to_vec();
                let size = rogue.dice.pick(&[128 << 10, 64 << 10, 20_000]);
                for (number, part) in data.chunks(size).enumerate() {
                    let (start, is_last) = (offset + narrow(number * size), (number + 1) * size >= data.len());
                    self.send(rogue, Pdu::data_out(task, transfer, narrow(number), start, is_last, part));
                }
            }
        }
    }

    fn other_pdu(&self, dice: &mut Dice) -> Pdu {
        let (tag, earlier) = (self.last_tag, self.last_tag.wrapping_sub(dice.word()));
        match dice.below(12) {
            0..5 => Pdu::management(tag, dice.pick(&[1, 1, 1, 2, 3, 4, 5, 6, 7, 8]), dice.pick(&[0, 1, 2]))
                .with(field::REFERENCED_TAG, earlier)
                .with(field::REFERENCED_CMD_SN, self.cmd_sn.wrapping_sub(dice.word())),
            5 | 6 => Pdu::nop_out(tag, NO_TAG).with_data(&vec![0x55; dice.half().into()]),
            7 => Pdu::text(
                tag,
                NO_TAG,
                dice.pick(&[b"SendTargets=All\0", &b"SendTargets=\0"[..], b"MaxRecvDataSegmentLength=512\0"]),
            ),
            8 => Pdu::new(opcode::TEXT, flag::CONTINUE, dice.pick(&[0, tag])).with_data(&dice.bytes()),
            9 => Pdu::data_out(earlier, dice.word(), dice.word(), dice.word(), dice.one_in(2), &[0x55; 512]),
            10 => Pdu::new(dice.byte(), dice.byte(), earlier),
            _ => Pdu::logout(tag),
        }
    }
}

impl Script for Sessions {
    fn arrive(&mut self, rogue: &mut Rogue) {
        let mut session = Session {
            line: rogue.dial(vec![0x80, 0, 0, 0]),
            digests: Digests::default(),
            cmd_sn: 1,
            last_tag: 0,
            receive_buffer: Vec::new(),
            writes: BTreeMap::new(),
            unanswered: Vec::new(),
        };
        session.log_in(rogue);
        if rogue.protocol == Protocol::Iser && rogue.dice.one_in(8) {
            rogue.say(session.line, [&[0x20, 0xa1, 0, 1][..], &[0; ISER_HEADER_BYTES - 4]].concat());
        }
        self.0.push(session);
    }

    fn act(&mut self, rogue: &mut Rogue) {
        let Some(session) = rogue.choose_line().map(|index| &mut self.0[index]) else { return };
        session.last_tag += rogue.dice.mostly(1, |_| 0);
        match rogue.dice.below(10) {
            0..5 if !session.unanswered.is_empty() => session.answer(rogue),
            0..8 => session.command(rogue),
            _ => {
                let pdu = session.other_pdu(&mut rogue.dice);
                session.send(rogue, pdu);
            }
        }
    }

    fn listen(&mut self, rogue: &mut Rogue) {
        for session in &mut self.0 {
            while let Some(pdu) = session.receive(rogue) {
                match pdu.opcode() {
                    opcode::RESPONSE | opcode::DATA_IN => rogue.has_been_served |= pdu.header[3] == 0,
                    opcode::R2T | opcode::NOP_IN | opcode::TEXT_RESPONSE if pdu.get(field::TRANSFER_TAG) != NO_TAG => {
                        session.unanswered.push(pdu);
                    }
                    _ => {}
                }
            }
        }
    }
}
