//! Disks with a write cache. Operations end in any order, and nothing else may use their buffer until then.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::RawFd;

use tiderace_bdev::{DiskTraits, Extent, Geometry, Identity, Reservations, Volume};
use tiderace_engine::control::{DiskFinder, Reopened};
use tiderace_engine::control::{ReservationSwap, Swapped};
use tiderace_engine::state::{decode_reservations, encode_reservations};
use tiderace_reactor::{Buffer, Completion, DiskOp, Errno, Handle, Span, narrow, wide};

use crate::env::{Env, Event};
use crate::machine::Shared;
use crate::ring::Ended;
use crate::{Random, index};

/// What a read's memory holds until the read ends. Not a word of any write.
const UNREAD: u8 = 0xd1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind {
    Read,
    /// Zeroing too.
    Write,
    Flush,
}

/// Operations that have entered the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskCounters {
    pub reads: u64,
    pub writes: u64,
    pub flushes: u64,
    pub short_transfers: u64,
}

pub struct Disk {
    /// While this holds, no operation ends.
    pub stuck: bool,
    /// The chance that a read or write moves only some of its blocks.
    pub short_percent: u8,
    /// Whether it keeps track of what a loss of power would leave.
    pub volatile: bool,
    pub counters: DiskCounters,
    failures: VecDeque<(OpKind, Errno)>,
    present: bool,
    /// It was pulled while open, so that descriptor is of no more use even if the disk is back.
    stale: bool,
    open: bool,
    block_size: u32,
    contents: Vec<u8>,
    /// For each block, the number of the write that left it in the cache, or 0.
    cached_by: Vec<u64>,
    /// For each block that is only in the cache: the first write that left it there, and what the medium holds.
    beneath: BTreeMap<usize, (u64, Vec<u8>)>,
    last_write: u64,
    flushed_through: u64,
}

struct Pending {
    disk: RawFd,
    core: usize,
    op: DiskOp,
    request: u32,
    buffer: Buffer,
    /// What the operation's part of the buffer held when it began.
    began_with: Vec<u8>,
    /// A flush covers only the writes that had ended when it began.
    writes_before: u64,
    /// A write of the same blocks has entered the disk during this read.
    is_torn: bool,
}

fn describe(op: DiskOp) -> (OpKind, Range<u64>) {
    let kind = match op {
        DiskOp::Read { .. } => OpKind::Read,
        DiskOp::Write { .. } | DiskOp::Zero { .. } => OpKind::Write,
        DiskOp::Flush => OpKind::Flush,
    };
    (kind, op.bytes())
}

fn overlap(one: DiskOp, other: DiskOp) -> bool {
    one.bytes().start < other.bytes().end && other.bytes().start < one.bytes().end
}

/// The part of its buffer that an operation reads or fills.
fn part(op: DiskOp) -> Range<usize> {
    match op {
        DiskOp::Read { skip, len, .. } | DiskOp::Write { skip, len, .. } => wide(skip)..wide(skip + len),
        DiskOp::Zero { .. } | DiskOp::Flush => 0..0,
    }
}

impl Disk {
    /// The next operation of this kind to end fails, without any effect. Like Linux, the disk reports it only once.
    pub fn fail_next(&mut self, kind: OpKind, errno: Errno) {
        self.failures.push_back((kind, errno));
    }

    /// A pulled disk keeps its contents, and those of its cache.
    pub fn set_present(&mut self, present: bool) {
        (self.present, self.stale) = (present, self.stale || !present);
    }

    /// Loses these bytes without a word, for showing that the hosts would notice.
    pub fn erase(&mut self, bytes: Range<u64>) {
        self.contents[index(bytes.start)..index(bytes.end)].fill(0);
    }

    pub fn contents_from(&self, offset: u64) -> &[u8] {
        &self.contents[index(offset)..]
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub(crate) fn heal(&mut self) {
        (self.stuck, self.present) = (false, true);
        self.failures.clear();
    }

    /// Whether these bytes would survive a loss of power.
    pub fn is_durable(&self, bytes: Range<u64>) -> bool {
        self.cached_by[self.blocks(bytes)].iter().all(|&write| write <= self.flushed_through)
    }

    /// Takes on what a loss of power leaves of `other`, which is most of its cache lost. Says how many blocks that is.
    pub(crate) fn inherit(&mut self, other: &Self, random: &mut Random) -> usize {
        assert!(other.volatile, "the disk has not kept track of its cache");
        self.contents.clone_from(&other.contents);
        let lost: Vec<_> = other.beneath.iter().filter(|_| random.percent(80)).collect();
        lost.iter()
            .for_each(|(block, (_, held))| self.contents[*block * held.len()..][..held.len()].copy_from_slice(held));
        lost.len()
    }

    fn blocks(&self, bytes: Range<u64>) -> Range<usize> {
        let size = u64::from(self.block_size);
        index(bytes.start / size)..index(bytes.end.div_ceil(size))
    }

    /// The rules of direct I/O, and the end of the disk.
    fn accepts(&self, op: DiskOp) -> bool {
        let ((_, bytes), size) = (describe(op), u64::from(self.block_size));
        let skip = if let DiskOp::Read { skip, .. } | DiskOp::Write { skip, .. } = op { skip } else { 0 };
        [bytes.start, bytes.end, skip.into()].iter().all(|edge| edge.is_multiple_of(size))
            && bytes.end <= self.contents.len() as u64
    }

    fn shorten(&mut self, len: u32, random: &mut Random) -> usize {
        let blocks = wide(len / self.block_size);
        if blocks < 2 || !random.percent(self.short_percent) {
            return wide(len);
        }
        self.counters.short_transfers += 1;
        (1 + random.index(blocks - 1)) * wide(self.block_size)
    }

    /// The bytes that a write replaces.
    fn overwrite(&mut self, offset: u64, len: usize, durable: bool) -> &mut [u8] {
        self.last_write += 1;
        let blocks = self.blocks(offset..offset + len as u64);
        for block in blocks.clone().filter(|_| self.volatile) {
            let held = &self.contents[block * wide(self.block_size)..][..wide(self.block_size)];
            if durable {
                self.beneath.remove(&block);
            } else {
                self.beneath.entry(block).or_insert_with(|| (self.last_write, held.to_vec()));
            }
        }
        self.cached_by[blocks].fill(if durable { 0 } else { self.last_write });
        &mut self.contents[index(offset)..][..len]
    }

    fn carry_out(&mut self, pending: &mut Pending, env: &mut Env) -> Result<u32, Errno> {
        if !self.accepts(pending.op) {
            return Err(Errno::INVAL);
        }
        if self.stale {
            env.note("disk pulled");
            return Err(if env.random.percent(50) { Errno::IO } else { Errno::NODEV });
        }
        let failure = self.failures.iter().position(|(kind, _)| *kind == describe(pending.op).0);
        if let Some((_, errno)) = failure.and_then(|position| self.failures.remove(position)) {
            env.note("disk error");
            return Err(errno);
        }
        let (memory, random) = (pending.buffer.bytes_mut(), &mut env.random);
        Ok(narrow(match pending.op {
            DiskOp::Read { offset, skip, len } => {
                let len = self.shorten(len, random);
                memory[wide(skip)..][..len].copy_from_slice(&self.contents[index(offset)..][..len]);
                if pending.is_torn {
                    memory[wide(skip) + len / 2..][..len / 2].fill(UNREAD);
                }
                len
            }
            DiskOp::Write { offset, skip, len, fua } => {
                let len = self.shorten(len, random);
                self.overwrite(offset, len, fua).copy_from_slice(&memory[wide(skip)..][..len]);
                len
            }
            DiskOp::Zero { offset, len, .. } => {
                self.overwrite(offset, wide(len), false).fill(0);
                0
            }
            DiskOp::Flush => {
                self.flushed_through = self.flushed_through.max(pending.writes_before);
                self.beneath.retain(|_, (write, _)| *write > pending.writes_before);
                0
            }
        }))
    }
}

/// Each file is replaced whole, or not at all.
#[derive(Clone, Default)]
pub(crate) struct StateFolder {
    files: BTreeMap<[u8; 16], Vec<u8>>,
    pub boot: u32,
    pub fails: bool,
}

impl StateFolder {
    pub fn load(&self, volume: Identity) -> Reservations {
        let decode =
            |bytes: &Vec<u8>| decode_reservations(volume, bytes, &self.boot.to_string()).expect("a whole file");
        self.files.get(&volume.0).map(decode).unwrap_or_default()
    }
}

#[derive(Default)]
pub(crate) struct Disks {
    pub state: StateFolder,
    /// The disks behind volumes, by slot.
    pub volumes: BTreeMap<u16, (RawFd, Identity, DiskTraits)>,
    disks: BTreeMap<RawFd, Disk>,
    pending: BTreeMap<u64, Pending>,
    last_number: u64,
}

impl Disks {
    pub fn add(&mut self, env: &mut Env, geometry: Geometry) -> RawFd {
        let disk = Disk {
            stuck: false,
            short_percent: 0,
            volatile: false,
            beneath: BTreeMap::new(),
            counters: DiskCounters::default(),
            failures: VecDeque::new(),
            present: true,
            stale: false,
            open: false,
            block_size: geometry.block_size,
            contents: vec![0; index(geometry.bytes())],
            cached_by: vec![0; index(geometry.blocks)],
            last_write: 0,
            flushed_through: 0,
        };
        let descriptor = env.new_descriptor();
        self.disks.insert(descriptor, disk);
        descriptor
    }

    fn disk(&mut self, descriptor: RawFd) -> &mut Disk {
        self.disks.get_mut(&descriptor).expect("the descriptor is a disk's")
    }

    /// Lets a test look at a disk, or change how it behaves.
    pub fn visit<T>(&mut self, env: &mut Env, descriptor: RawFd, visit: impl FnOnce(&mut Disk) -> T) -> T {
        let disk = self.disk(descriptor);
        let (was_stuck, result) = (disk.stuck, visit(disk));
        if was_stuck && !disk.stuck {
            self.pending.keys().for_each(|&number| env.soon(Event::Disk(number)));
        }
        result
    }

    fn close(&mut self, env: &mut Env, descriptor: RawFd) {
        env.may_block("close on a disk");
        if self.pending.values().any(|pending| pending.disk == descriptor) {
            env.flag("a disk was closed with an operation in flight");
        }
        self.disk(descriptor).open = false;
    }

    /// Whether a write of any of these bytes is in the disk.
    pub fn is_writing(&self, disk: RawFd, bytes: &Range<u64>) -> bool {
        let touches = |op: DiskOp| op.writes() && op.bytes().start < bytes.end && bytes.start < op.bytes().end;
        self.pending.values().any(|pending| pending.disk == disk && touches(pending.op))
    }

    pub fn copy(&mut self, from: RawFd, to: RawFd, bytes: &Range<u64>) {
        let data = self.disk(from).contents[index(bytes.start)..index(bytes.end)].to_vec();
        self.disk(to).overwrite(bytes.start, data.len(), true).copy_from_slice(&data);
    }

    pub fn operations(&self) -> usize {
        self.pending.len()
    }

    /// Flags memory that is put to a new use while a disk holds it.
    pub fn check_unheld(&self, env: &mut Env, address: u64, len: usize) {
        let clashes =
            |held: Span| held.address() < address + len as u64 && address < held.address() + held.len() as u64;
        if self.pending.values().any(|pending| clashes(pending.buffer.span())) {
            env.flag("a buffer was reused while a disk held it");
        }
    }

    pub fn start(
        &mut self,
        env: &mut Env,
        descriptor: RawFd,
        core: usize,
        op: DiskOp,
        request: u32,
        mut buffer: Buffer,
    ) {
        self.check_unheld(env, buffer.span().address(), buffer.span().len());
        let (kind, _) = describe(op);
        // A real disk may show a read half of a write. Nobody looks at a read whose command is gone, so a write may
        // follow that one in: the read is then torn.
        let clashes = |other: &&Pending| other.disk == descriptor && other.op.writes() && overlap(other.op, op);
        if let Some(other) = self.pending.values().find(clashes) {
            let (other_op, other_core) = (other.op, other.core);
            env.flag(format!(
                "overlapping requests are in the disk: {op:?} of core {core}, {other_op:?} of {other_core}"
            ));
        }
        for other in self.pending.values_mut().filter(|other| other.disk == descriptor) {
            other.is_torn |= op.writes() && overlap(other.op, op);
        }
        let disk = self.disk(descriptor);
        if !disk.accepts(op) {
            env.flag(format!("{op:?} is not aligned, or lies beyond the disk"));
        }
        match kind {
            OpKind::Read => disk.counters.reads += 1,
            OpKind::Write => disk.counters.writes += 1,
            OpKind::Flush => disk.counters.flushes += 1,
        }
        let memory = &mut buffer.bytes_mut()[part(op)];
        if kind == OpKind::Read {
            memory.fill(UNREAD);
        }
        let began_with = memory.to_vec();
        let pending = Pending {
            disk: descriptor,
            core,
            op,
            request,
            buffer,
            began_with,
            writes_before: disk.last_write,
            is_torn: false,
        };
        self.last_number += 1;
        self.pending.insert(self.last_number, pending);
        env.soon(Event::Disk(self.last_number));
    }

    pub fn finish(&mut self, env: &mut Env, number: u64) -> Option<Ended> {
        let disk = self.disks.get_mut(&self.pending.get(&number)?.disk)?;
        if disk.stuck {
            env.note("disk stuck");
            return None;
        }
        if self.pending.keys().next() != Some(&number) {
            env.note("disk out of order");
        }
        let mut pending = self.pending.remove(&number)?;
        if pending.buffer.bytes()[part(pending.op)] != pending.began_with {
            env.flag("a buffer was changed while a disk held it");
        }
        let result = disk.carry_out(&mut pending, env);
        Some(Ended {
            core: pending.core,
            completion: Completion::Disk { request: pending.request, buffer: pending.buffer },
            result,
        })
    }
}

#[derive(Clone)]
pub(crate) struct SimFinder {
    pub machine: Shared,
    pub cores: usize,
}

impl DiskFinder for SimFinder {
    fn gone(&self, volumes: &[u16]) -> Vec<u16> {
        self.machine.with(|machine| {
            machine.env.may_block("a look for disks");
            let Disks { volumes: behind, disks, .. } = &machine.disks;
            volumes.iter().copied().filter(|volume| disks[&behind[volume].0].stale).collect()
        })
    }

    fn save_reservations(&self, swap: &ReservationSwap) -> Result<Swapped, String> {
        self.machine.with(|machine| {
            machine.env.may_block("a write to the state folder");
            let state = &mut machine.disks.state;
            if state.fails {
                return Err("the state folder is full".into());
            }
            state
                .files
                .insert(swap.identity.0, encode_reservations(swap.identity, &swap.after, &state.boot.to_string()));
            Ok(Swapped::MADE)
        })
    }

    /// These disks have no holes.
    fn extent(&self, volume: &Volume, offset: u64) -> Extent {
        Extent { bytes: volume.info.geometry.bytes() - offset, allocated: true }
    }

    fn reopen(&self, volume: u16) -> Result<Reopened, String> {
        let (descriptor, identity, traits) = self.machine.with(|machine| machine.disks.volumes[&volume]);
        Ok(Volume::disk(identity, open_handle(&self.machine, descriptor)?, traits, self.cores).into())
    }
}

pub(crate) fn open_handle(shared: &Shared, descriptor: RawFd) -> Result<Handle, String> {
    shared.with(|machine| {
        machine.env.may_block("open on a disk");
        let disk = machine.disks.disk(descriptor);
        match (disk.present, disk.open) {
            (false, _) => return Err("the disk is not there"),
            (true, true) => return Err("the disk is locked"),
            (true, false) => (disk.open, disk.stale) = (true, false),
        }
        Ok(())
    })?;
    let open = shared.on_drop(move |machine| machine.disks.close(&mut machine.env, descriptor));
    Ok(Handle::simulated(descriptor, open))
}

/// Disks that are never pulled.
#[derive(Clone)]
pub struct FixedDisks;

impl DiskFinder for FixedDisks {
    fn gone(&self, _: &[u16]) -> Vec<u16> {
        Vec::new()
    }

    fn save_reservations(&self, _: &ReservationSwap) -> Result<Swapped, String> {
        Err("there is no state folder".into())
    }

    fn reopen(&self, volume: u16) -> Result<Reopened, String> {
        unreachable!("volume {volume} never went offline")
    }
}

#[cfg(test)]
mod tests {
    use tiderace_reactor::{Accounts, Payer, Pool, Region, Want};

    use super::*;

    fn violation_of(writes: &[(u64, u32)]) -> Option<String> {
        violation_during(writes, |_, _, _| {})
    }

    /// `meanwhile` is given the memory of the first write.
    fn violation_during(writes: &[(u64, u32)], meanwhile: fn(&mut Disks, &mut Env, Span)) -> Option<String> {
        let (mut env, mut disks) = (Env::new(0), Disks::default());
        let disk = disks.add(&mut env, Geometry::new(8192, 512));
        let accounts = Accounts { connections: 1, volumes: 1, targets: 1 };
        let mut pool = Pool::new(Region::on_demand(Pool::MIN_BYTES).unwrap(), accounts);
        for &(offset, len) in writes {
            let buffer = pool.take(Want { bytes: len, payer: Payer::default(), arriving: false }).unwrap();
            disks.start(&mut env, disk, 0, DiskOp::Write { offset, skip: 0, len, fua: false }, 0, buffer);
        }
        let memory = disks.pending[&1].buffer.span();
        meanwhile(&mut disks, &mut env, memory);
        disks.finish(&mut env, 1);
        env.violation
    }

    #[test]
    fn reusing_a_buffer_or_closing_the_disk_during_a_write_is_flagged() {
        let during = |meanwhile| violation_during(&[(0, 512)], meanwhile).unwrap();
        assert!(during(|disks, env, memory| disks.check_unheld(env, memory.address(), 1)).contains("reused"));
        assert!(
            during(|_, _, memory| crate::raw::Lent::new(memory.part(511, 1).address(), 1).place(&[1]))
                .contains("changed")
        );
        assert!(during(|disks, env, _| disks.close(env, disks.pending[&1].disk)).contains("closed"));
    }

    #[test]
    fn overlapping_unaligned_and_outlying_writes_are_flagged() {
        assert_eq!(violation_of(&[(1024, 1024), (0, 1024), (2048, 6144)]), None);
        assert!(violation_of(&[(0, 1024), (512, 1024)]).unwrap().contains("overlapping"));
        assert!(violation_of(&[(0, 100)]).unwrap().contains("not aligned"));
        assert!(violation_of(&[(7680, 1024)]).unwrap().contains("beyond"));
    }
}
