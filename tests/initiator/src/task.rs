//! One command in flight: its data in both directions, and the checks on what the target sends for it.

use std::ops::Range;

use crate::error::require;
use crate::keys::Negotiated;
use crate::pdu::{NO_TAG, Pdu, field, flag, to_u32, to_usize};
use crate::{Command, Residual, Response, Result, Sense, status};

pub struct Task {
    tag: u32,
    pub command: Command,
    limits: Negotiated,
    received: Vec<u8>,
    /// Bytes of Data-In since the last F bit.
    burst: usize,
    /// The next DataSN or R2TSN.
    next_sn: u32,
    /// Where the next R2T must start.
    solicit_from: usize,
    /// Transfer tags and ranges of the unanswered R2Ts.
    pub solicited: Vec<(u32, Range<usize>)>,
}

impl Task {
    /// Also returns the command PDU and the unsolicited data that follows it.
    pub fn start(tag: u32, command: Command, limits: Negotiated) -> (Self, Vec<Pdu>) {
        let length = command.write_data.len();
        let first_burst = length.min(limits.first_burst);
        let immediate = if limits.immediate_data { first_burst.min(limits.send_segment) } else { 0 };
        let unsolicited = if limits.initial_r2t { immediate } else { first_burst };
        let flags = [(flag::FINAL, unsolicited == immediate), (flag::READ, command.read_length > 0)]
            .into_iter()
            .chain([(flag::WRITE, length > 0)])
            .fold(command.attribute as u8, |flags, (bit, set)| if set { flags | bit } else { flags });
        let first = Pdu::command(tag, command.lun, flags, to_u32(length.max(command.read_length)), command.cdb)
            .with_data(&command.write_data[..immediate]);
        let task = Self {
            tag,
            command,
            limits,
            received: Vec::new(),
            burst: 0,
            next_sn: 0,
            solicit_from: unsolicited,
            solicited: Vec::new(),
        };
        let pdus = std::iter::once(first).chain(task.data_out(NO_TAG, immediate..unsolicited)).collect();
        (task, pdus)
    }

    fn data_out(&self, transfer_tag: u32, range: Range<usize>) -> impl Iterator<Item = Pdu> {
        range.clone().step_by(self.limits.send_segment).zip(0..).map(move |(start, data_sn)| {
            let end = range.end.min(start + self.limits.send_segment);
            let data = &self.command.write_data[start..end];
            let pdu = Pdu::data_out(self.tag, transfer_tag, data_sn, to_u32(start), end == range.end, data);
            if transfer_tag == NO_TAG { pdu } else { pdu.with_lun(self.command.lun) }
        })
    }

    pub fn answer_r2ts(&mut self) -> Vec<Pdu> {
        let solicited = std::mem::take(&mut self.solicited);
        solicited.into_iter().flat_map(|(transfer_tag, range)| self.data_out(transfer_tag, range)).collect()
    }

    fn count(&mut self, name: &str, number: u32) -> Result<()> {
        require!(number == self.next_sn, "{name} {number} instead of {}", self.next_sn);
        self.next_sn += 1;
        Ok(())
    }

    pub fn on_r2t(&mut self, pdu: &Pdu) -> Result<()> {
        self.count("R2TSN", pdu.get(field::R2T_SN))?;
        let (offset, length) = (to_usize(pdu.get(field::OFFSET)), to_usize(pdu.get(field::DESIRED_LENGTH)));
        require!(pdu.get(field::TRANSFER_TAG) != NO_TAG, "an R2T has no transfer tag");
        require!(offset == self.solicit_from, "an R2T starts at {offset} instead of {}", self.solicit_from);
        require!((1..=self.limits.max_burst).contains(&length), "an R2T asks for {length} bytes");
        require!(offset + length <= self.command.write_data.len(), "an R2T reaches beyond the buffer");
        require!(self.solicited.len() < self.limits.max_outstanding_r2t, "more R2Ts than MaxOutstandingR2T");
        self.solicit_from += length;
        self.solicited.push((pdu.get(field::TRANSFER_TAG), offset..offset + length));
        Ok(())
    }

    pub fn on_data_in(&mut self, pdu: &Pdu) -> Result<()> {
        self.count("DataSN", pdu.get(field::DATA_SN))?;
        let offset = to_usize(pdu.get(field::OFFSET));
        require!(offset == self.received.len(), "Data-In at {offset} instead of {}", self.received.len());
        require!(offset + pdu.data.len() <= self.command.read_length, "Data-In reaches beyond the buffer");
        require!(pdu.has(flag::FINAL) || !pdu.has(flag::STATUS), "Data-In has a status but no F bit");
        self.received.extend_from_slice(&pdu.data);
        self.burst += pdu.data.len();
        require!(self.burst <= self.limits.max_burst, "a Data-In sequence is longer than MaxBurstLength");
        if pdu.has(flag::FINAL) {
            self.burst = 0;
        }
        Ok(())
    }

    /// Takes the data that a target has placed by RDMA, without any Data-In.
    pub fn on_placed_data(&mut self, data: Vec<u8>) {
        self.received = data;
    }

    /// `pdu` carries the status; `sense` is its data segment if it is a SCSI Response.
    pub fn finish(self, pdu: &Pdu, sense: &[u8]) -> Result<Response> {
        require!(pdu.header[2] == 0, "iSCSI response {:#04x}", pdu.header[2]);
        let status = pdu.header[3];
        let expected = self.command.read_length.max(self.command.write_data.len());
        let count = to_usize(pdu.get(field::RESIDUAL));
        let residual = match (pdu.has(flag::UNDERFLOW), pdu.has(flag::OVERFLOW)) {
            (false, false) => Residual::None,
            (under, over) => {
                require!(under != over && count > 0, "residual flags {:#04x} with count {count}", pdu.header[1]);
                require!(over || count <= expected, "an underflow of {count} in a buffer of {expected}");
                if under { Residual::Underflow(count) } else { Residual::Overflow(count) }
            }
        };
        if status == status::GOOD {
            let moved = if let Residual::Underflow(count) = residual { expected - count } else { expected };
            let received = self.received.len();
            require!(self.command.read_length == 0 || received == moved, "{received} bytes came, {moved} reported");
            require!(self.burst == 0, "the last Data-In has no F bit");
            require!(self.solicited.is_empty(), "GOOD status while an R2T is unanswered");
        }
        let sense = sense
            .split_first_chunk()
            .and_then(|(length, rest)| rest.get(..usize::from(u16::from_be_bytes(*length))))
            .and_then(Sense::parse);
        require!(status != status::CHECK_CONDITION || sense.is_some(), "CHECK CONDITION without valid sense");
        Ok(Response { status, sense, residual, data: self.received })
    }
}
