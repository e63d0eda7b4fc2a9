//! A client that keeps a queue of random reads full, with many PDUs to a system call in both directions.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use tiderace_test_initiator::pdu::{HEADER_BYTES, NO_TAG, Pdu, field, flag, opcode};
use tiderace_test_initiator::{Command, Session, cdb, status};

use crate::{DEPTH, READ_BYTES, Result, VOLUME_BYTES};

const BLOCKS_PER_READ: u32 = READ_BYTES / 512;
/// Small enough to stay in the cache, and to send new commands while the target still has some.
const INBOX_BYTES: usize = 256 << 10;

/// Writes the whole volume, starting each 4 KiB with its LBA, by which reads are checked.
pub fn fill(session: &mut Session, lun: u16) -> Result<()> {
    const BLOCKS_PER_WRITE: u16 = 2048;
    for start in (0..VOLUME_BYTES / 512).step_by(BLOCKS_PER_WRITE.into()) {
        let mut data = vec![0xa5; usize::from(BLOCKS_PER_WRITE) * 512];
        for (index, page) in (0..).zip(data.chunks_mut(READ_BYTES.try_into()?)) {
            page[..4].copy_from_slice(&(start + index * BLOCKS_PER_READ).to_be_bytes());
        }
        session.run(Command::write(lun, cdb::write10(start, BLOCKS_PER_WRITE), data))?.good()?;
    }
    Ok(())
}

#[derive(Clone, Copy, Default)]
struct Slot {
    lba: u32,
    received: usize,
}

pub struct Client {
    stream: TcpStream,
    lun: u16,
    cmd_sn: u32,
    max_cmd_sn: u32,
    exp_stat_sn: u32,
    /// By task tag.
    slots: Vec<Slot>,
    free: Vec<u32>,
    random: u64,
    outbox: Vec<u8>,
    inbox: Vec<u8>,
    filled: usize,
    completed: u32,
}

impl Client {
    /// Takes over an idle session without digests.
    pub fn new(session: Session, lun: u16) -> Result<Self> {
        let numbers = session.stamp(Pdu::nop_out(NO_TAG, NO_TAG));
        let cmd_sn = numbers.get(field::CMD_SN);
        if session.window() < DEPTH {
            return Err(format!("the target's window is only {} commands", session.window()).into());
        }
        Ok(Self {
            lun,
            cmd_sn,
            max_cmd_sn: cmd_sn.wrapping_add(session.window() - 1),
            exp_stat_sn: numbers.get(field::EXP_STAT_SN),
            stream: session.wire.into_stream()?,
            slots: vec![Slot::default(); DEPTH.try_into()?],
            free: (0..DEPTH).collect(),
            random: 1,
            outbox: Vec::new(),
            inbox: vec![0; INBOX_BYTES],
            filled: 0,
            completed: 0,
        })
    }

    /// Returns reads per second.
    pub fn run(&mut self, duration: Duration) -> Result<f64> {
        let start = Instant::now();
        self.completed = 0;
        while start.elapsed() < duration {
            self.send()?;
            self.receive()?;
        }
        Ok(f64::from(self.completed) / start.elapsed().as_secs_f64())
    }

    fn send(&mut self) -> Result<()> {
        while self.cmd_sn != self.max_cmd_sn.wrapping_add(1)
            && let Some(tag) = self.free.pop()
        {
            // A linear congruential generator with Knuth's constants; its high bits are the good ones.
            self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let lba = u32::try_from(self.random >> 32)? % (VOLUME_BYTES / READ_BYTES) * BLOCKS_PER_READ;
            self.slots[usize::try_from(tag)?] = Slot { lba, received: 0 };
            let read = cdb::read10(lba, BLOCKS_PER_READ.try_into()?);
            const SIMPLE: u8 = 1;
            self.queue(Pdu::command(tag, self.lun, flag::FINAL | flag::READ | SIMPLE, READ_BYTES, read));
            self.cmd_sn = self.cmd_sn.wrapping_add(1);
        }
        self.stream.write_all(&self.outbox)?;
        self.outbox.clear();
        Ok(())
    }

    fn queue(&mut self, pdu: Pdu) {
        self.outbox.extend(pdu.with(field::CMD_SN, self.cmd_sn).with(field::EXP_STAT_SN, self.exp_stat_sn).header);
    }

    fn receive(&mut self) -> Result<()> {
        match self.stream.read(&mut self.inbox[self.filled..])? {
            0 => return Err("the target closed the connection".into()),
            length => self.filled += length,
        }
        let mut start = 0;
        while let Some(header) = self.inbox[start..self.filled].first_chunk() {
            let pdu = Pdu { header: *header, data: Vec::new() };
            let end = start + HEADER_BYTES + pdu.data_length().next_multiple_of(4);
            if end > self.filled {
                break;
            }
            let first_word = self.inbox[start + HEADER_BYTES..end].first_chunk().copied().map(u32::from_be_bytes);
            self.handle(&pdu, first_word)?;
            start = end;
        }
        self.inbox.copy_within(start..self.filled, 0);
        self.filled -= start;
        Ok(())
    }

    fn handle(&mut self, pdu: &Pdu, first_word: Option<u32>) -> Result<()> {
        self.max_cmd_sn = pdu.get(field::MAX_CMD_SN);
        let tag = pdu.get(field::TASK_TAG);
        if pdu.opcode() == opcode::NOP_IN {
            if pdu.get(field::TRANSFER_TAG) != NO_TAG {
                self.queue(Pdu::ping_reply(pdu));
            }
            return Ok(());
        }
        let slot = self.slots.get_mut(usize::try_from(tag)?).ok_or("a PDU for an unknown task")?;
        match pdu.opcode() {
            opcode::DATA_IN if slot.received == 0 && first_word != Some(slot.lba) => {
                return Err(format!("LBA {} read back as {first_word:?}", slot.lba).into());
            }
            opcode::DATA_IN => slot.received += pdu.data_length(),
            opcode::RESPONSE => {}
            other => return Err(format!("unexpected opcode {other:#04x}").into()),
        }
        if pdu.opcode() == opcode::RESPONSE || pdu.has(flag::STATUS) {
            if pdu.header[3] != status::GOOD || slot.received != usize::try_from(READ_BYTES)? {
                return Err(format!("status {:#04x} after {} bytes", pdu.header[3], slot.received).into());
            }
            self.exp_stat_sn = pdu.get(field::STAT_SN).wrapping_add(1);
            self.free.push(tag);
            self.completed += 1;
        }
        Ok(())
    }
}
