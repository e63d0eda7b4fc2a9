//! Keeps a write that has waited long from landing on a newer one.
//!
//! Range locks order writes from when they reach a disk's queue. Before that a write may wait for a buffer, a limit, an
//! ordered task or its data, and a long one goes a slice at a time. Its host may meanwhile give the path up, send the
//! write again on another, and go on to change the same blocks.
//!
//! So a write that is late publishes its range, and a newer write of another connection marks the ranges that it
//! overlaps. A marked write changes nothing more, and ends with a status that has a host who still waits send it again.
//! Holding the newer write back instead would let one stalled host hold up all others.
//!
//! A write may also be found too late for that, after a stall of its core, its connection's input or its host. It is
//! then compared with the recent writes of other connections. Where those do not reach back far enough, any write that
//! another connection has made to its volume counts as newer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use tiderace_reactor::{Time, resident, wide};

use crate::MAX_VOLUME_SLOTS;
use crate::recent::{RecentWrites, Written};

/// A connection looks for late writes this often too, so each is watched within twice this.
pub const LATE_AFTER: Duration = Duration::from_millis(250);
/// No host gives a path up sooner, unless it closes the connection.
pub const GIVEN_UP_AFTER: Duration = Duration::from_secs(1);
/// On one core. A further one cannot be watched, and so counts as overtaken.
const MAX_WATCHED: u32 = 8192;
const VACANT: u64 = 0;
const OVERTAKEN: u64 = 1 << 63;

/// What a command changes.
#[derive(Clone, Debug)]
pub(crate) struct Scope {
    pub volume: u16,
    pub bytes: Range<u64>,
    /// It changes only some of these bytes, as its parameters say. Plain writes among them are then no sign of a
    /// retry, and only another command with parameters counts.
    pub is_approximate: bool,
}

/// A command, as far as its order goes.
#[derive(Clone, Copy)]
pub(crate) struct Writer {
    pub connection: u16,
    pub arrived: Time,
    pub has_parameters: bool,
}

impl Writer {
    /// Never [`VACANT`].
    fn stamp(self) -> u64 {
        self.arrived.nanos_since(Time::ZERO).min(OVERTAKEN - 2) + 1
    }
}

/// Only `state` is written by other cores.
#[derive(Default)]
struct Entry {
    /// The write's stamp, with [`OVERTAKEN`].
    state: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
    volume: AtomicU16,
    connection: AtomicU16,
    is_approximate: AtomicBool,
}

/// When one core last wrote to one volume, in nanoseconds. Other cores only read it.
#[derive(Default)]
struct LastWrite {
    at: AtomicU64,
    connection: AtomicU16,
    /// The last that was not `connection`'s.
    by_another_at: AtomicU64,
}

struct Table {
    /// By volume.
    last_writes: Box<[LastWrite]>,
    recent: RecentWrites,
    entries: Box<[Entry]>,
    /// No entry from here on is in use.
    used: AtomicUsize,
}

/// Shared by all cores. While a volume has no late write, its writes share only one number here, which they read.
pub struct LateWrites {
    /// By volume.
    counts: Box<[AtomicU32]>,
    /// By core.
    tables: Box<[Table]>,
    /// By volume: when an earlier process last wrote to it, in nanoseconds. By whom and where is not known.
    inherited: Box<[AtomicU64]>,
}

impl LateWrites {
    pub fn new(cores: usize) -> Arc<Self> {
        let table = |_| Table {
            last_writes: (0..MAX_VOLUME_SLOTS).map(|_| LastWrite::default()).collect(),
            recent: RecentWrites::new(),
            entries: (0..MAX_WATCHED).map(|_| Entry::default()).collect(),
            used: 0.into(),
        };
        let counts = (0..MAX_VOLUME_SLOTS).map(|_| AtomicU32::new(0)).collect();
        let inherited = (0..MAX_VOLUME_SLOTS).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self { counts, tables: (0..cores).map(table).collect(), inherited })
    }

    /// By any core or earlier process.
    pub fn last_write(&self, volume: u16) -> Time {
        let volume = usize::from(volume);
        let by_cores = self.tables.iter().map(|table| table.last_writes[volume].at.load(SeqCst));
        Time::from_nanos(by_cores.fold(self.inherited[volume].load(SeqCst), u64::max))
    }

    /// Takes what the process before this one has as its [`Self::last_write`].
    pub fn inherit(&self, volume: u16, last_write: Time) {
        self.inherited[usize::from(volume)].store(last_write.as_nanos(), SeqCst);
    }
}

/// Where a write stands. One that is watched must be given to [`Watcher::forget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lateness {
    OnTime,
    Watched(u16),
    /// There was no room to watch it, or it was found too late.
    Unknown,
}

/// One core's hold on [`LateWrites`].
pub(crate) struct Watcher {
    shared: Arc<LateWrites>,
    core: usize,
    /// Among the entries that have been used.
    vacant: Vec<u16>,
}

impl Watcher {
    pub fn new(shared: Arc<LateWrites>, core: usize) -> Self {
        Self { shared, core, vacant: resident(wide(MAX_WATCHED)) }
    }

    pub fn has_another_written(&self, connection: u16, scope: &Scope, since: Time) -> bool {
        if self.shared.inherited[usize::from(scope.volume)].load(Relaxed) > since.as_nanos() {
            return true;
        }
        self.shared.tables.iter().enumerate().any(|(core, table)| {
            let is_own = |other: u16| core == self.core && other == connection;
            let last = &table.last_writes[usize::from(scope.volume)];
            let at = if is_own(last.connection.load(Relaxed)) { &last.by_another_at } else { &last.at };
            let overlaps = |written: Written| {
                !is_own(written.connection)
                    && written.volume == scope.volume
                    && written.bytes.start < scope.bytes.end
                    && written.bytes.end > scope.bytes.start
            };
            at.load(Relaxed) >= since.nanos_since(Time::ZERO) && table.recent.may_hold(since, overlaps)
        })
    }

    pub fn watch(&mut self, writer: Writer, scope: Scope) -> Lateness {
        if self.has_another_written(writer.connection, &scope, writer.arrived + GIVEN_UP_AFTER) {
            return Lateness::Unknown;
        }
        let table = &self.shared.tables[self.core];
        let unused = || u16::try_from(table.used.load(Relaxed)).ok().filter(|&next| u32::from(next) < MAX_WATCHED);
        let Some(index) = self.vacant.pop().or_else(unused) else { return Lateness::Unknown };
        let entry = &table.entries[usize::from(index)];
        entry.start.store(scope.bytes.start, Relaxed);
        entry.end.store(scope.bytes.end, Relaxed);
        entry.volume.store(scope.volume, Relaxed);
        entry.connection.store(writer.connection, Relaxed);
        entry.is_approximate.store(scope.is_approximate, Relaxed);
        entry.state.store(writer.stamp(), Release);
        table.used.fetch_max(usize::from(index) + 1, Release);
        self.shared.counts[usize::from(scope.volume)].fetch_add(1, SeqCst);
        Lateness::Watched(index)
    }

    #[inline]
    pub fn forget(&mut self, lateness: &mut Lateness) {
        if let Lateness::Watched(index) = std::mem::replace(lateness, Lateness::OnTime) {
            self.vacate(index);
        }
    }

    #[cold]
    fn vacate(&mut self, index: u16) {
        let table = &self.shared.tables[self.core];
        let entry = &table.entries[usize::from(index)];
        entry.state.store(VACANT, Release);
        self.shared.counts[usize::from(entry.volume.load(Relaxed))].fetch_sub(1, Relaxed);
        self.vacant.push(index);
        if self.vacant.len() == table.used.load(Relaxed) {
            self.vacant.clear();
            table.used.store(0, Release);
        }
    }

    #[inline]
    pub fn is_overtaken(&self, lateness: Lateness) -> bool {
        match lateness {
            Lateness::OnTime => false,
            Lateness::Watched(index) => {
                self.shared.tables[self.core].entries[usize::from(index)].state.load(SeqCst) & OVERTAKEN != 0
            }
            Lateness::Unknown => true,
        }
    }

    /// Call before these bytes are changed.
    #[inline]
    pub fn announce(&self, writer: Writer, volume: u16, bytes: Range<u64>, now: Time) {
        let table = &self.shared.tables[self.core];
        table.recent.push(Written { connection: writer.connection, volume, bytes: bytes.clone() }, now);
        let last = &table.last_writes[usize::from(volume)];
        if last.connection.load(Relaxed) != writer.connection {
            last.connection.store(writer.connection, Relaxed);
            last.by_another_at.store(last.at.load(Relaxed), Relaxed);
        }
        last.at.store(now.nanos_since(Time::ZERO), Relaxed);
        if self.shared.counts[usize::from(volume)].load(SeqCst) != 0 {
            self.overtake(writer, volume, bytes);
        }
    }

    /// For a volume that another machine may have served until now, and written anywhere.
    #[cold]
    pub fn overtake_all(&self, volume: u16, now: Time) {
        self.shared.inherit(volume, now);
        self.overtake(Writer { connection: u16::MAX, arrived: now, has_parameters: true }, volume, 0..u64::MAX);
    }

    /// An entry may be reused while this looks at it. At worst its new write is then sent again for nothing.
    #[cold]
    fn overtake(&self, writer: Writer, volume: u16, bytes: Range<u64>) {
        for (core, table) in self.shared.tables.iter().enumerate() {
            for entry in &table.entries[..table.used.load(Acquire)] {
                let state = entry.state.load(Acquire);
                let is_older = state != VACANT && state < writer.stamp();
                let overlaps = || {
                    entry.volume.load(Relaxed) == volume
                        && entry.start.load(Relaxed) < bytes.end
                        && entry.end.load(Relaxed) > bytes.start
                        && (writer.has_parameters || !entry.is_approximate.load(Relaxed))
                };
                // A host that has two writes open on one connection has given up neither.
                let is_elsewhere = || core != self.core || entry.connection.load(Relaxed) != writer.connection;
                if is_older && overlaps() && is_elsewhere() {
                    _ = entry.state.compare_exchange(state, state | OVERTAKEN, SeqCst, Relaxed);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writer(connection: u16, second: u64) -> Writer {
        Writer { connection, arrived: Time::ZERO + Duration::from_secs(second), has_parameters: false }
    }

    fn announce(watcher: &Watcher, writer: Writer, volume: u16, bytes: Range<u64>) {
        watcher.announce(writer, volume, bytes, writer.arrived);
    }

    fn scope(is_approximate: bool) -> Scope {
        Scope { volume: 3, bytes: 4096..8192, is_approximate }
    }

    #[test]
    fn only_a_newer_write_of_the_same_blocks_on_another_connection_overtakes() {
        let shared = LateWrites::new(2);
        let [mut ours, theirs] = [0, 1].map(|core| Watcher::new(shared.clone(), core));
        let [exact, approximate] = [false, true].map(|it| ours.watch(writer(7, 5), scope(it)));
        announce(&ours, writer(7, 6), 3, 4096..8192);
        announce(&theirs, writer(7, 4), 3, 4096..8192);
        announce(&theirs, writer(7, 6), 2, 4096..8192);
        announce(&theirs, writer(7, 6), 3, 8192..12288);
        assert!(!ours.is_overtaken(exact));
        announce(&theirs, writer(7, 6), 3, 7680..8704);
        assert!(ours.is_overtaken(exact) && !ours.is_overtaken(approximate));
        announce(&theirs, Writer { has_parameters: true, ..writer(7, 6) }, 3, 7680..8704);
        assert!(ours.is_overtaken(approximate));
    }

    #[test]
    fn a_write_that_is_found_too_late_is_overtaken_by_one_that_another_connection_has_made_to_its_blocks() {
        let is_overtaken_after = |writes: &[(usize, Writer, u16)]| {
            let shared = LateWrites::new(2);
            let mut cores = [0, 1].map(|core| Watcher::new(shared.clone(), core));
            writes.iter().for_each(|&(core, writer, volume)| announce(&cores[core], writer, volume, 4096..4608));
            let lateness = cores[0].watch(writer(7, 5), scope(false));
            cores[0].is_overtaken(lateness)
        };
        assert!(!is_overtaken_after(&[(0, writer(8, 5), 3), (0, writer(7, 6), 3), (1, writer(8, 6), 2)]));
        assert!(is_overtaken_after(&[(0, writer(8, 6), 3), (0, writer(7, 7), 3)]));
        assert!(is_overtaken_after(&[(1, writer(7, 6), 3)]));
    }

    #[test]
    fn other_blocks_count_only_when_too_many_have_been_written_to_tell() {
        let mut watcher = Watcher::new(LateWrites::new(1), 0);
        announce(&watcher, writer(8, 6), 3, 0..4096);
        assert_eq!(watcher.watch(writer(7, 5), scope(false)), Lateness::Watched(0));
        (0..RecentWrites::KEPT).for_each(|_| announce(&watcher, writer(8, 6), 3, 0..4096));
        assert_eq!(watcher.watch(writer(7, 5), scope(false)), Lateness::Unknown);
    }

    #[test]
    fn a_write_that_finds_no_room_counts_as_overtaken_and_room_comes_back() {
        let mut watcher = Watcher::new(LateWrites::new(1), 0);
        let mut all = Vec::from_iter((0..=MAX_WATCHED).map(|_| watcher.watch(writer(0, 1), scope(false))));
        assert_eq!(all.iter().filter(|&&it| watcher.is_overtaken(it)).count(), 1);
        all.iter_mut().for_each(|lateness| watcher.forget(lateness));
        assert_eq!(watcher.shared.counts[3].load(Relaxed), 0);
        assert_eq!(watcher.watch(writer(0, 2), scope(false)), Lateness::Watched(0));
    }
}
