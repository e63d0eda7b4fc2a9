//! What the hosts have written to a volume, and so what a read of it may return.
//!
//! Each word of a write's data names the write and the word's place. A sector may hold any write that was not
//! superseded when the read began: one is superseded by an acknowledged write that began after it had ended.

use std::ops::Range;

use crate::index;

const SECTOR_BYTES: usize = 512;
const WORD_BYTES: usize = 8;
const WRITE_SHIFT: u32 = 40;
const NEVER: u64 = u64::MAX;

/// Write 0 is the zeroes that a volume starts with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteId(usize);

struct Write {
    bytes: Range<u64>,
    began: u64,
    ended: u64,
}

pub(crate) struct Read {
    offset: u64,
    began: u64,
    floors: Vec<u64>,
}

/// The floors when a flush began.
pub(crate) struct Flush(Vec<u64>);

pub(crate) struct Ledger {
    writes: Vec<Write>,
    /// For each sector, the latest beginning of an acknowledged write.
    floors: Vec<u64>,
    /// The same, of writes that were also made durable.
    durable_floors: Vec<u64>,
    /// Orders beginnings and ends.
    tick: u64,
}

fn sectors(bytes: &Range<u64>) -> Range<usize> {
    index(bytes.start) / SECTOR_BYTES..index(bytes.end) / SECTOR_BYTES
}

fn fill(bytes: &mut [u8], write: usize, offset: u64) {
    if write == 0 {
        return bytes.fill(0);
    }
    let first = (write as u64) << WRITE_SHIFT | (offset / WORD_BYTES as u64);
    for (word, value) in bytes.as_chunks_mut::<WORD_BYTES>().0.iter_mut().zip(first..) {
        *word = value.to_le_bytes();
    }
}

impl Ledger {
    pub fn new(bytes: u64) -> Self {
        let zeroes = Write { bytes: 0..bytes, began: 0, ended: 0 };
        let floors = vec![0; sectors(&zeroes.bytes).end];
        Self { durable_floors: floors.clone(), floors, writes: vec![zeroes], tick: 0 }
    }

    fn tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// Also gives the data. A write that is never ended may land at any time.
    pub fn begin_write(&mut self, bytes: Range<u64>) -> (WriteId, Vec<u8>) {
        let (id, began, mut data) = (self.writes.len(), self.tick(), vec![0; index(bytes.end - bytes.start)]);
        fill(&mut data, id, bytes.start);
        self.writes.push(Write { bytes, began, ended: NEVER });
        (WriteId(id), data)
    }

    /// A write that has failed may have landed in part, and supersedes nothing.
    pub fn end_write(&mut self, WriteId(id): WriteId, acknowledged: bool) {
        self.writes[id].ended = self.tick();
        if acknowledged {
            let Write { bytes, began, .. } = &self.writes[id];
            self.floors[sectors(bytes)].iter_mut().for_each(|floor| *floor = (*floor).max(*began));
        }
    }

    /// The write was acknowledged with FUA.
    pub fn secure(&mut self, WriteId(id): WriteId) {
        let Write { bytes, began, .. } = &self.writes[id];
        self.durable_floors[sectors(bytes)].iter_mut().for_each(|floor| *floor = (*floor).max(*began));
    }

    pub fn begin_flush(&self) -> Flush {
        Flush(self.floors.clone())
    }

    /// For one that has succeeded.
    pub fn end_flush(&mut self, Flush(floors): Flush) {
        self.durable_floors.iter_mut().zip(floors).for_each(|(durable, floor)| *durable = floor.max(*durable));
    }

    pub fn lose_power(&mut self) {
        let now = self.tick();
        self.writes.iter_mut().for_each(|write| write.ended = write.ended.min(now));
        self.floors.clone_from(&self.durable_floors);
    }

    /// Whether a sector holds the last write that was begun there.
    pub fn is_newest(&self, offset: u64, sector: &[u8]) -> bool {
        let mut expected = [0; SECTOR_BYTES];
        fill(&mut expected, self.writes.iter().rposition(|write| write.bytes.contains(&offset)).unwrap_or(0), offset);
        sector.starts_with(&expected)
    }

    pub fn begin_read(&mut self, bytes: Range<u64>) -> Read {
        Read { offset: bytes.start, began: self.tick(), floors: self.floors[sectors(&bytes)].to_vec() }
    }

    pub fn check(&self, read: &Read, data: &[u8]) -> Result<(), String> {
        if data.len() != read.floors.len() * SECTOR_BYTES {
            return Err(format!("a read of {} sectors gave {} bytes", read.floors.len(), data.len()));
        }
        let mut expected = [0; SECTOR_BYTES];
        let offsets = (read.offset..).step_by(SECTOR_BYTES);
        for ((sector, &floor), offset) in data.as_chunks::<SECTOR_BYTES>().0.iter().zip(&read.floors).zip(offsets) {
            let id = index(u64::from_le_bytes(std::array::from_fn(|byte| sector[byte])) >> WRITE_SHIFT);
            fill(&mut expected, id, offset);
            match self.writes.get(id).filter(|write| write.bytes.contains(&offset) && *sector == expected) {
                Some(write) if write.ended >= floor => {}
                _ if self.is_torn(read, sector, offset, floor) => {}
                Some(_) => return Err(format!("the sector at byte {offset} holds write {id}, which was superseded")),
                None => return Err(format!("the sector at byte {offset} holds what nobody wrote there")),
            }
        }
        Ok(())
    }

    /// A RAM volume is sent in place, so a write during a read can change a sector that is half sent. Each byte must
    /// still come from a write that the sector may hold.
    fn is_torn(&self, read: &Read, sector: &[u8; SECTOR_BYTES], offset: u64, floor: u64) -> bool {
        let (mut explained, mut version, mut raced) = ([false; SECTOR_BYTES], [0; SECTOR_BYTES], false);
        for (id, write) in self.writes.iter().enumerate() {
            if write.bytes.contains(&offset) && write.ended >= floor {
                raced |= write.ended > read.began;
                fill(&mut version, id, offset);
                (0..SECTOR_BYTES).for_each(|byte| explained[byte] |= version[byte] == sector[byte]);
            }
        }
        raced && !explained.contains(&false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_misplaced_and_damaged_sectors_are_found() {
        let mut ledger = Ledger::new(4096);
        let [old, new] = [(); 2].map(|()| {
            let (id, data) = ledger.begin_write(0..1024);
            ledger.end_write(id, true);
            data
        });
        let (_, racing) = ledger.begin_write(0..512);
        let read = ledger.begin_read(0..512);
        let torn = [&new[..101], &racing[101..]].concat();
        for good in [&new[..512], &racing, &torn] {
            assert_eq!(ledger.check(&read, good), Ok(()));
        }
        let damaged = [&new[..511], &[0xff]].concat();
        for bad in [&old[..512], &[0; 512], &new[512..], &damaged, &[]] {
            assert!(ledger.check(&read, bad).is_err());
        }
    }
}
