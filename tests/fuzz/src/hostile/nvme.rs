//! The rogue's NVMe, over TCP and RDMA.

use std::collections::BTreeMap;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use tiderace_reactor::{narrow, wide};
use tiderace_sim::{Capsule, Line, Protocol, field};

use super::nvme_commands::{self, ENABLED, authentication};
use super::{DHCHAP_KEY, Rogue, Script};
use crate::dice::{Dice, put};

const MUST_AUTHENTICATE: u64 = 1 << 17;
const CAPSULE_DATA_BYTES: usize = 8192;

#[derive(Default)]
pub struct Queues {
    all: Vec<Queue>,
    /// The newest controller, and who has made it.
    controller: Option<(u16, Names)>,
}

#[derive(Clone)]
struct Names {
    host: String,
    subsystem: String,
}

struct Queue {
    line: Line,
    number: u16,
    digests: bool,
    last_id: u16,
    receive_buffer: Vec<u8>,
    /// By command id.
    writes: BTreeMap<u16, Vec<u8>>,
    unanswered_r2ts: Vec<Vec<u8>>,
    /// The data of the last data PDU.
    received: Vec<u8>,
}

fn length(bytes: &[u8], at: usize) -> usize {
    wide(u32::from_le_bytes(std::array::from_fn(|index| bytes[at + index])))
}

impl Queue {
    fn dial(rogue: &mut Rogue, number: u16, entries: u16) -> Self {
        let private_data = [0, number, entries, entries.wrapping_sub(1)].into_iter().flat_map(u16::to_le_bytes);
        let (line, digests) = (rogue.dial(private_data.chain([0; 24]).collect()), rogue.dice.one_in(4));
        if rogue.protocol == Protocol::NvmeTcp {
            let mut request = vec![0; 128];
            put(&mut request, 2, [128, 0, 128, 0, 0, 0, 0, 0, rogue.dice.pick(&[0, 0, 7, 31]), 3 * u8::from(digests)]);
            rogue.say(line, request);
        }
        let (receive_buffer, writes, unanswered_r2ts, received) = Default::default();
        Self { line, number, digests, last_id: 0, receive_buffer, writes, unanswered_r2ts, received }
    }

    fn send_pdu(&self, rogue: &mut Rogue, kind: u8, flags: u8, fields: &[u8], data: &[u8]) {
        let sealed = |bytes: &[u8]| match self.digests && !bytes.is_empty() {
            true => [bytes, &crc32c::crc32c(bytes).to_le_bytes()].concat(),
            false => bytes.into(),
        };
        let (len, body, has_data) = (8 + fields.len().to_le_bytes()[0], sealed(data), u8::from(!data.is_empty()));
        let start = len + 4 * u8::from(self.digests);
        let common = [kind, flags | (u8::from(self.digests) * (1 + 2 * has_data)), len, start * has_data];
        let mut header = [&common, &narrow(usize::from(start) + body.len()).to_le_bytes(), fields].concat();
        // Before the digest, which would otherwise catch it all.
        rogue.dice.garble(&mut header);
        rogue.say(self.line, [sealed(&header), body].concat());
    }

    fn send(&mut self, rogue: &mut Rogue, Capsule { mut command, mut data, read_bytes }: Capsule) {
        self.last_id += rogue.dice.mostly(1, |_| 0);
        rogue.dice.garble(&mut data);
        let is_inline =
            (1..=CAPSULE_DATA_BYTES).contains(&data.len()) && !rogue.dice.one_in(if self.number == 0 { 32 } else { 3 });
        let (len, inline) = (data.len() + read_bytes, if is_inline { &data[..] } else { &[] });
        put(&mut command, 2, self.last_id.to_le_bytes());
        put(&mut command, 32, narrow(len).to_le_bytes());
        command[39] = if is_inline { 0x01 } else { 0x5a };
        if rogue.protocol == Protocol::NvmeTcp {
            self.send_pdu(rogue, 4, 0, &command, inline);
        } else {
            if !is_inline {
                let (address, key) = rogue.expose(self.line, &data, len);
                put(&mut command, 24, address.to_le_bytes());
                put(&mut command, 35, key.to_le_bytes());
                command[39] = rogue.dice.pick(&[0x40, 0x4f]);
            }
            rogue.say(self.line, [&command, inline].concat());
        }
        self.writes.insert(self.last_id, data);
    }

    fn answer_r2t(&mut self, rogue: &mut Rogue) {
        let asked = self.unanswered_r2ts.remove(rogue.dice.below(self.unanswered_r2ts.len()));
        let (id, mut offset) = (u16::from_le_bytes([asked[8], asked[9]]), length(&asked, 12));
        let end = offset + length(&asked, 16);
        let data = self.writes.get(&id).and_then(|data| data.get(offset..end)).unwrap_or(&[0x55; 512]);
        for part in data.chunks(rogue.dice.pick(&[128 << 10, 64 << 10, 20_000])) {
            let fields = [&asked[8..12], &narrow(offset).to_le_bytes(), &narrow(part.len()).to_le_bytes(), &[0; 4]];
            offset += part.len();
            self.send_pdu(rogue, 6, if offset == end { 0x04 } else { 0 }, &fields.concat(), part);
        }
    }

    fn next_completion(&mut self, rogue: &mut Rogue) -> Option<Vec<u8>> {
        if rogue.protocol == Protocol::NvmeRdma {
            return rogue.hear(self.line);
        }
        self.receive_buffer.extend(rogue.hear(self.line).unwrap_or_default());
        loop {
            let len =
                Some(length(self.receive_buffer.get(..24)?, 4)).filter(|&len| len <= self.receive_buffer.len())?;
            let pdu = Vec::from_iter(self.receive_buffer.drain(..len));
            match pdu[0] {
                5 => return Some(pdu[8..24].into()),
                7 => self.received = pdu[pdu[3].into()..].into(),
                9 => self.unanswered_r2ts.push(pdu),
                _ => {}
            }
        }
    }

    /// Gives the result of a command that succeeds at once.
    fn ask(&mut self, rogue: &mut Rogue, capsule: Capsule) -> Option<u64> {
        self.send(rogue, capsule);
        rogue.world.settle();
        self.next_completion(rogue).filter(|entry| field(entry, 14, 2) >> 1 == 0).map(|entry| field(&entry, 0, 8))
    }

    /// With the friend's key, whoever it says it is.
    fn authenticate(&mut self, rogue: &mut Rogue, Names { host, subsystem }: &Names) -> Option<u64> {
        let (hash, group) = (rogue.dice.mostly(1, |dice| dice.pick(&[2, 3])), rogue.dice.mostly(0, |_| 1));
        let offer = [&[0, 0, 0, 0, 9, 0, 0, 1, 1, 0, 1, 1, hash][..], &[0; 29], &[group], &[0; 29]].concat();
        self.ask(rogue, authentication(true).writing(offer))?;
        self.ask(rogue, authentication(false).reading(4096))?;
        let challenge = rogue.world.placed(self.line).pop().unwrap_or(std::mem::take(&mut self.received));
        let (sequence, challenge) = challenge.get(12..48)?.split_at(4);
        let text = [challenge, sequence, b"\x09\0\0HostHost", host.as_bytes(), &[0], subsystem.as_bytes()].concat();
        let response = Hmac::<Sha256>::new_from_slice(&DHCHAP_KEY).ok()?.chain_update(text).finalize().into_bytes();
        let (is_mutual, own) = (rogue.dice.one_in(3), rogue.dice.mostly(&[8; 32][..], |_| challenge));
        let header = [1, 2, 0, 0, 9, 0, 32, 0, is_mutual.into(), 0, 0, group, 1, 0, 0, 0];
        let reply =
            [&header[..], &response, own, &vec![rogue.dice.pick(&[7, 0, 0xff]); 256 * usize::from(group)]].concat();
        self.ask(rogue, authentication(true).writing(reply))?;
        let result = self.ask(rogue, authentication(false).reading(4096));
        if is_mutual { self.ask(rogue, authentication(true).writing(vec![1, 4, 0, 0, 9, 0, 0, 0])) } else { result }
    }
}

impl Queues {
    /// Gives the controller's id.
    fn connect(&mut self, rogue: &mut Rogue, number: u16, controller: u16, names: &Names) -> Option<u16> {
        let (entries, mut data) = (rogue.dice.mostly(32, Dice::half), vec![0; 1024]);
        self.all.push(Queue::dial(rogue, number, entries));
        let queue = self.all.last_mut()?;
        put(&mut data, 15, [rogue.dice.mostly(1, Dice::byte)]);
        put(&mut data, 16, controller.to_le_bytes());
        put(&mut data, 256, &names.subsystem);
        put(&mut data, 512, &names.host);
        let size = [(4, 1), (42, number.into()), (44, entries.wrapping_sub(1).into())];
        let options = [(46, rogue.dice.pick(&[0, 0, 0, 4])), (48, rogue.dice.pick(&[0, 60_000, 2000]))];
        let result = queue.ask(rogue, Capsule::new(0x7f, &[&size[..], &options].concat()).writing(data))?;
        if result & MUST_AUTHENTICATE != 0 && !rogue.dice.one_in(12) {
            queue.authenticate(rogue, names)?;
        }
        if number == 0 {
            queue.ask(rogue, Capsule::configure(ENABLED))?;
        }
        Some((result & 0xffff) as u16)
    }
}

impl Script for Queues {
    fn arrive(&mut self, rogue: &mut Rogue) {
        let role = rogue.role();
        let subsystem = role.target.map(|target| format!("nqn.2026-12.local.tiderace:{target}"));
        let mut names = Names {
            host: format!("nqn.2026-12.local.sim:{}", role.host),
            subsystem: subsystem.unwrap_or("nqn.2014-08.org.nvmexpress.discovery".into()),
        };
        let controller = match (self.controller.clone(), rogue.dice.below(16)) {
            // It may be the good host's.
            (_, 15) => {
                names.host = "nqn.2026-12.local.sim:host0".into();
                Some(rogue.dice.half())
            }
            (Some((controller, its)), 11..15) => {
                names = its;
                Some(controller)
            }
            _ => self.connect(rogue, 0, 0xffff, &names),
        };
        if let Some(controller) = controller {
            let number = rogue.dice.pick(&[1, 1, 2]);
            self.connect(rogue, number, controller, &names);
            self.controller = Some((controller, names));
        }
    }

    fn act(&mut self, rogue: &mut Rogue) {
        let Some(queue) = rogue.choose_line().map(|index| &mut self.all[index]) else { return };
        if !queue.unanswered_r2ts.is_empty() && !rogue.dice.one_in(3) {
            return queue.answer_r2t(rogue);
        }
        let is_admin = (queue.number == 0) != rogue.dice.one_in(32);
        let capsules =
            if is_admin { vec![nvme_commands::admin(&mut rogue.dice)] } else { nvme_commands::io(&mut rogue.dice) };
        // Many at once overrun the queue.
        for _ in 0..=rogue.dice.mostly(0, |dice| if dice.one_in(4) { dice.below(40) } else { 1 }) {
            capsules.iter().for_each(|capsule| queue.send(rogue, capsule.clone()));
        }
    }

    fn listen(&mut self, rogue: &mut Rogue) {
        for queue in &mut self.all {
            while let Some(entry) = queue.next_completion(rogue) {
                rogue.has_been_served |= queue.number > 0 && field(&entry, 14, 2) >> 1 == 0;
            }
        }
    }
}
