//! Disk commands that are expected to succeed, and data to send with them.

use tiderace_test_initiator::{Command, Login, Sense, Session, Tag, cdb};

use super::{HOST, LUN, TARGET, assert_same};

/// A login under which a write sends no data until an R2T asks for it.
pub fn solicited_only() -> Login {
    Login::normal(HOST, TARGET).key("InitialR2T", "Yes").key("ImmediateData", "No")
}

/// For volumes with 512-byte blocks, on [`LUN`] where no other is given.
pub trait Disk {
    fn good(&mut self, command: Command) -> Vec<u8>;
    fn sense(&mut self, command: Command) -> Sense;
    /// Starts a write of one block, and leaves it waiting for its data. Needs [`solicited_only`].
    fn hold_write(&mut self, lba: u64, fill: u8) -> Tag;

    #[track_caller]
    fn read_at(&mut self, lba: u64, bytes: usize) -> Vec<u8> {
        self.good(Command::read(LUN, cdb::read16(lba, (bytes / 512).try_into().unwrap()), bytes))
    }

    #[track_caller]
    fn write_at(&mut self, lba: u64, data: &[u8]) {
        self.good(Command::write(LUN, cdb::write16(lba, (data.len() / 512).try_into().unwrap()), data));
    }

    #[track_caller]
    fn round_trip(&mut self, lba: u64, bytes: usize) {
        let data = Random::new(lba).bytes(bytes);
        self.write_at(lba, &data);
        assert_same(&self.read_at(lba, bytes), &data);
    }

    /// The number of blocks, and their size.
    #[track_caller]
    fn capacity(&mut self, lun: u16) -> (u64, u32) {
        let data = self.good(Command::read(lun, cdb::read_capacity16(32), 32));
        (u64::from_be_bytes(data[..8].try_into().unwrap()) + 1, u32::from_be_bytes(data[8..12].try_into().unwrap()))
    }

    #[track_caller]
    fn luns(&mut self) -> Vec<u16> {
        let data = self.good(Command::read(0, cdb::report_luns(4096), 4096));
        assert_eq!(data[..4], u32::try_from(data.len() - 8).unwrap().to_be_bytes(), "the LUN list's length");
        data[8..].chunks(8).map(|entry| u16::from_be_bytes([entry[0], entry[1]]) & 0x3fff).collect()
    }
}

impl Disk for Session {
    #[track_caller]
    fn good(&mut self, command: Command) -> Vec<u8> {
        self.run(command).unwrap().good().unwrap()
    }

    #[track_caller]
    fn sense(&mut self, command: Command) -> Sense {
        self.run(command).unwrap().sense.expect("the command should have failed")
    }

    #[track_caller]
    fn hold_write(&mut self, lba: u64, fill: u8) -> Tag {
        let tag = self.submit(Command::write(LUN, cdb::write16(lba, 1), [fill; 512]).held()).unwrap();
        self.wait_for_r2t(tag).unwrap();
        tag
    }
}

/// Repeatable random numbers, from the standard library's hash with its fixed key.
pub struct Random {
    seed: u64,
    count: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, count: 0 }
    }

    fn next(&mut self) -> u64 {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        self.count += 1;
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, self.count))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::try_from(self.next() % u64::try_from(limit).unwrap()).unwrap()
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        for chunk in bytes.chunks_mut(8) {
            chunk.copy_from_slice(&self.next().to_le_bytes()[..chunk.len()]);
        }
        bytes
    }
}
