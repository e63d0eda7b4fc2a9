//! One core's buffers, volumes and counters. `io.rs` moves its requests.

mod io;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{Buffer, CHUNK_BYTES, Claims, Data, DiskOp, Errno, Payer, Pool, Time, Want, resident, wide};

use crate::buffer_waits::BufferWaits;
use crate::late::{Watcher, Writer};
use crate::limits::{self, Demand, Throttle};
use crate::requests::Requests;
use crate::slot::STUCK_AFTER;
use crate::stats::Meter;
use crate::{
    Access, Activity, Caller, CommandHandle, ControlOp, ControlReply, ControlRequest, Event, Failure, LateWrites,
    Limits, Op, Policy, Slot, SlowCommand, StorageStats, Traffic, Volume, VolumeCounters, VolumeLatency,
};

/// A disk that has answered nothing for this long may be only slow, but other volumes' commands wait no longer for its own.
pub const STALLED_AFTER: Duration = Duration::from_millis(100);

/// Twice the volumes of a config, since those that a change removes are slow to leave.
pub const MAX_VOLUME_SLOTS: usize = 8192;
const SLOW_COMMANDS_IN_A_TURN: usize = 64;

/// A command that needed no job.
#[must_use]
pub enum AtOnce {
    /// Send this.
    Read(Data),
    Written,
}

/// A disk's error, for the log.
#[derive(Clone, Copy, Debug)]
pub struct DiskFault {
    pub volume: u16,
    pub op: DiskOp,
    pub errno: Errno,
}

/// In each turn: [`Self::begin_turn`], completions, [`Self::next_event`] and commands, then [`Self::dispatch`] and
/// [`Self::poll_channels`].
pub struct Storage {
    pub pool: Pool,
    core: usize,
    now: Time,
    slots: Vec<Slot>,
    pub(crate) requests: Requests,
    to_dispatch: Vec<u16>,
    waiters: BufferWaits,
    /// Each holds a buffer, but for one batch that limits have let go.
    events: VecDeque<(CommandHandle, Event)>,
    /// Those that have yet to be taken. They are filed among the requests.
    control_requests: VecDeque<ControlRequest>,
    fault: Option<DiskFault>,
    /// Volumes that have been replaced, until [`Self::take_replaced`] gives them.
    leaving: Vec<u16>,
    generation: u32,
    buffer_waits: u64,
    meter: Meter,
    pub(crate) throttle: Throttle,
    pub(crate) late: Watcher,
    /// Each with its connection.
    slow: Vec<(u16, SlowCommand)>,
    allows_loans: bool,
}

impl Storage {
    /// `core` is this core's index, and `commands` the most that it will have at once.
    pub fn new(core: usize, pool: Pool, volumes: &[Arc<Volume>], commands: usize, late: Arc<LateWrites>) -> Self {
        let buffers = pool.stats().buffers;
        let mut storage = Self {
            meter: Meter::new(MAX_VOLUME_SLOTS, pool.connections()),
            pool,
            core,
            now: Time::ZERO,
            slots: Vec::with_capacity(MAX_VOLUME_SLOTS),
            requests: Requests::new(buffers),
            to_dispatch: Vec::with_capacity(MAX_VOLUME_SLOTS),
            waiters: BufferWaits::new(commands),
            events: resident(wide(buffers) + limits::BATCH).into(),
            control_requests: VecDeque::with_capacity(wide(buffers)),
            fault: None,
            leaving: Vec::with_capacity(MAX_VOLUME_SLOTS),
            generation: 0,
            buffer_waits: 0,
            throttle: Throttle::new(commands),
            late: Watcher::new(late, core),
            slow: resident(SLOW_COMMANDS_IN_A_TURN),
            allows_loans: false,
        };
        for (index, volume) in (0..).zip(volumes) {
            storage.install(index, Slot::new(volume.clone()));
        }
        storage
    }

    /// At the next index, or at one whose volume has been replaced by an offline one and has no command left.
    pub fn install(&mut self, index: u16, slot: Slot) {
        match self.slots.get_mut(usize::from(index)) {
            Some(old) => *old = slot,
            None => self.slots.push(slot),
        }
        self.meter.begin_volume(index);
    }

    /// For [`Volume::reshaped`]. Commands go on. The caller's side must keep the old volume for a while.
    pub fn reshape(&mut self, index: u16, volume: Arc<Volume>) {
        self.slots[usize::from(index)].volume = volume;
        self.list(index);
    }

    pub fn set_limits(&mut self, limits: Option<Arc<Limits>>) {
        self.throttle.set(limits);
    }

    /// Starts a connection slot's accounts afresh.
    pub fn begin_connection(&mut self, connection: u16) {
        self.pool.forget_connection(connection);
        self.meter.connections[usize::from(connection)] = Traffic::default();
    }

    /// The commands that end from here on are this connection's.
    #[inline]
    pub fn serve(&mut self, connection: u16) {
        self.meter.serve(connection);
    }

    /// Says whether long reads of RAM may give data that is still in its volume. Writes to that volume wait for such data
    /// to be sent or settled, which must be before the next connection is served.
    #[inline]
    pub fn allow_loans(&mut self, allowed: bool) {
        self.allows_loans = allowed;
    }

    /// Does a read here and now, if the volume is in memory and no other core is in the way. Otherwise the buffer comes back.
    #[inline(always)]
    pub(crate) fn read_at_once(&self, volume: u16, offset: u64, len: u32, mut buffer: Buffer) -> Result<Data, Buffer> {
        /// All cores count their loans in one place, which shorter reads would visit too often.
        const SHORTEST_LOAN_BYTES: u32 = 64 << 10;
        let Some(memory) = self.volume(volume).dispatch.memory() else { return Err(buffer) };
        if self.allows_loans
            && len >= SHORTEST_LOAN_BYTES
            && let Some(loan) = memory.try_lend(offset, wide(len), self.now)
        {
            Ok(Data::lent(loan, buffer, len))
        } else if memory.try_read(offset, &mut buffer.bytes_mut()[..wide(len)]) {
            Ok(Data::new(buffer, len))
        } else {
            Err(buffer)
        }
    }

    #[inline]
    pub fn begin_turn(&mut self, now: Time) {
        self.meter.end_turn(now.nanos_since(self.now));
        self.now = now;
    }

    /// When this turn began.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    #[inline]
    pub fn volume(&self, index: u16) -> &Volume {
        &self.slots[usize::from(index)].volume
    }

    pub fn policy(&self, volume: u16) -> &Policy {
        &self.slots[usize::from(volume)].policy
    }

    /// The caller's side must keep the old policy for a while, so that it is not freed on this core.
    pub fn set_policy(&mut self, volume: u16, policy: Arc<Policy>) {
        let slot = &mut self.slots[usize::from(volume)];
        if slot.policy.awaited && !policy.awaited && !slot.volume.info.online {
            slot.waits_ended = slot.waits_ended.wrapping_add(1);
        }

        slot.restricted = policy.restricts();
        slot.policy = policy;
        self.list(volume);
    }

    /// `access` is called only where something could be refused.
    #[inline(always)]
    pub fn admits(&self, volume: u16, caller: &Caller, access: impl FnOnce() -> Access) -> Result<(), Failure> {
        let slot = &self.slots[usize::from(volume)];
        if slot.restricted { slot.policy.admits(caller, access()) } else { Ok(()) }
    }

    /// Whether each write must be durable before it is acknowledged.
    #[inline]
    pub(crate) fn writes_through(&self, volume: u16) -> bool {
        let slot = &self.slots[usize::from(volume)];
        slot.volume.info.has_write_cache() && slot.policy.writes_through()
    }

    pub fn has_orphaned_writes(&self, volume: u16) -> bool {
        self.slots[usize::from(volume)].queue.orphaned_writes(&self.requests) > 0
    }

    /// See [`crate::PolicyEvent::drains`].
    pub fn is_drained(&self, volume: u16) -> bool {
        self.slots[usize::from(volume)].is_drained(&self.requests)
    }

    /// Whether no request is in a disk, or on its way to one or back.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.events.is_empty()
    }

    /// Of the volumes that have requests in their disks, the one that has been silent for longest.
    pub fn slowest_disk(&self) -> Option<u16> {
        let busy = (0..).zip(&self.slots).filter(|(_, slot)| slot.queue.has_requests_in_disk());
        busy.max_by_key(|(_, slot)| slot.queue.silence(self.now)).map(|(volume, _)| volume)
    }

    /// Whether the volume's commands are at a standstill, in its disk or waiting for it to return.
    pub fn is_stuck(&self, volume: u16) -> bool {
        let offline_for = self.now.since(self.slots[usize::from(volume)].offline_since);
        self.is_disk_stuck(volume) || (self.is_awaited(volume) && offline_for >= STUCK_AFTER)
    }

    /// Whether the volume is stuck, or its disk has answered nothing for [`STALLED_AFTER`].
    pub fn is_stalled(&self, volume: u16) -> bool {
        self.slots[usize::from(volume)].queue.silence(self.now) >= STALLED_AFTER || self.is_stuck(volume)
    }

    /// Whether the volume's own limit would make some wait, if so many commands of this size came now.
    #[inline]
    pub fn limit_would_hold(&self, volume: u16, commands: u64, bytes_each: u32) -> bool {
        self.throttle.would_hold(volume, commands, commands * u64::from(bytes_each), self.now)
    }

    /// Whether the volume is offline, and hosts are to wait for it.
    pub fn is_awaited(&self, volume: u16) -> bool {
        !self.volume(volume).info.online && self.policy(volume).awaited
    }

    pub(crate) fn waits_ended(&self, volume: u16) -> u32 {
        self.slots[usize::from(volume)].waits_ended
    }

    fn is_disk_stuck(&self, volume: u16) -> bool {
        self.slots[usize::from(volume)].is_disk_stuck(self.now)
    }

    #[inline]
    pub fn handle(&mut self, connection: u16, task: u16) -> CommandHandle {
        self.generation = self.generation.wrapping_add(1);
        CommandHandle { connection, task, generation: self.generation }
    }

    /// Serves and counts a read or write of memory, if it has nothing to wait for. `data` is a write's, if all of it is
    /// here.
    #[inline]
    pub fn at_once(&mut self, payer: Payer, volume: u16, op: Op, data: Option<&[u8]>) -> Option<AtOnce> {
        if self.throttle.applies(volume, payer.target) || self.volume(volume).dispatch.memory().is_none() {
            return None;
        }
        match (op, data) {
            (Op::Read { offset, len: len @ 1..=CHUNK_BYTES, .. }, _) => {
                let payer = Payer { volume: Some(volume), ..payer };
                let buffer = self.take_buffer(Want { bytes: len, payer, arriving: false })?;
                let data = match self.read_at_once(volume, offset, len, buffer) {
                    Ok(data) => data,
                    Err(unused) => {
                        self.pool.give(unused);
                        return None;
                    }
                };
                self.count(volume, Activity::Read, len, self.now);
                Some(AtOnce::Read(data))
            }
            (Op::Write { offset, len, .. }, Some(data)) if data.len() == wide(len) => {
                let writer = Writer { connection: payer.connection, arrived: self.now, has_parameters: false };
                self.late.announce(writer, volume, offset..offset + u64::from(len), self.now);
                if !self.volume(volume).write_at_once(offset, data) {
                    return None;
                }
                self.count(volume, Activity::Write, len, self.now);
                Some(AtOnce::Written)
            }
            _ => None,
        }
    }

    /// [`Event::Decided`] follows.
    pub(crate) fn control_request(
        &mut self,
        handle: CommandHandle,
        volume: u16,
        buffer: Buffer,
        control_op: ControlOp,
    ) {
        let number = self.requests.insert(handle, volume, DiskOp::Flush, None, buffer);
        self.control_requests.push_back(ControlRequest { number, volume, control_op });
    }

    /// Ask after each connection's poll. Each must get one call of [`Self::decide`].
    #[inline]
    pub fn take_control_request(&mut self) -> Option<ControlRequest> {
        self.control_requests.pop_front()
    }

    pub fn decide(&mut self, number: u32, reply: ControlReply) {
        let request = self.requests.remove(number);
        let handle = request.handle.expect("a control request is never parted from its command");
        self.events.push_back((handle, Event::Decided(request.buffer, reply)));
    }

    #[inline]
    fn may_take(&self) -> bool {
        !self.waiters.come_first(&self.pool, self.now)
    }

    /// A buffer, if one can be had at once.
    #[inline(always)]
    pub(crate) fn take_buffer(&mut self, want: Want) -> Option<Buffer> {
        if self.may_take() { self.pool.take(want) } else { None }
    }

    /// The same, for a large buffer that is needed only later.
    pub(crate) fn claim_buffer(&mut self, claims: &mut Claims, payer: Payer) -> bool {
        self.may_take() && self.pool.claim(claims, payer)
    }

    /// A buffer now, or [`Event::Granted`] when the command's turn has come.
    #[inline]
    pub fn request_buffer(&mut self, handle: CommandHandle, want: Want) -> Option<Buffer> {
        let buffer = self.take_buffer(want);
        if buffer.is_none() {
            self.buffer_waits += 1;
            let is_stuck = want.payer.volume.is_some_and(|volume| self.is_disk_stuck(volume));
            self.waiters.push(handle, want, is_stuck);
        }
        buffer
    }

    /// Whether this connection holds buffers while another, which has none, waits for one.
    pub fn keeps_others_waiting(&self, connection: u16) -> bool {
        let is_starved = |handle: CommandHandle| !self.pool.is_held_by(handle.connection);
        self.pool.is_held_by(connection) && self.waiters.handles().any(is_starved)
    }

    /// After `false`, [`Event::Admitted`] follows.
    pub(crate) fn pass_limits(&mut self, handle: CommandHandle, demand: Demand) -> bool {
        self.throttle.admit(handle, demand, self.now)
    }

    #[cold]
    pub(crate) fn note_slow(&mut self, connection: u16, command: SlowCommand) {
        if self.slow.len() < SLOW_COMMANDS_IN_A_TURN {
            self.slow.push((connection, command));
        }
    }

    #[inline]
    pub fn take_slow(&mut self) -> Option<(u16, SlowCommand)> {
        self.slow.pop()
    }

    /// Has the next dispatch look at this volume.
    fn list(&mut self, volume: u16) {
        let slot = &mut self.slots[usize::from(volume)];
        if !slot.listed {
            slot.listed = true;
            self.to_dispatch.push(volume);
        }
    }

    /// Gives the buffers that have come back to the commands that wait for them. Says when to call again.
    #[inline]
    fn grant_buffers(&mut self) -> Time {
        let is_stuck = |volume: u16| self.slots[usize::from(volume)].is_disk_stuck(self.now);
        self.waiters.grant(&mut self.pool, &mut self.events, is_stuck, self.now)
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<(CommandHandle, Event)> {
        self.events.pop_front()
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// At most one a second for each volume.
    #[inline]
    pub fn take_fault(&mut self) -> Option<DiskFault> {
        self.fault.take()
    }

    /// Ends the waits for buffers of the chosen commands.
    pub fn cancel_waits(&mut self, chosen: impl Fn(CommandHandle) -> bool) {
        self.waiters.cancel(chosen);
    }

    /// Counts a read or write that has been answered with success.
    #[inline(always)]
    pub fn count(&mut self, volume: u16, activity: Activity, bytes: u32, arrived: Time) {
        self.meter.record(volume, activity, bytes, self.now.nanos_since(arrived));
    }

    pub fn connection_traffic(&self, connection: u16) -> Traffic {
        self.meter.connections[usize::from(connection)]
    }

    pub fn volume_counters(&self) -> impl Iterator<Item = VolumeCounters> {
        let with_gauges = |slot: &Slot| slot.queue.with_gauges(slot.counters, &self.requests);
        (0..).zip(&self.slots).map(move |(index, slot)| VolumeCounters {
            stuck: self.is_disk_stuck(index),
            traffic: self.meter.volumes[usize::from(index)],
            ..with_gauges(slot)
        })
    }

    /// Completes what [`Self::volume_counters`] gave.
    pub fn count_limited(&self, volumes: &mut [VolumeCounters]) {
        self.throttle.count_waiting(volumes, self.now);
    }

    /// Of the volumes that this core has read or written, in the order of their slots.
    pub fn volume_latencies(&self) -> impl Iterator<Item = (u16, VolumeLatency)> {
        let is_used = |index: u16| {
            let traffic = &self.meter.volumes[usize::from(index)];
            traffic.reads + traffic.writes > 0
        };
        (0..).zip(&self.meter.latencies).filter(move |&(index, _)| is_used(index)).map(|(index, it)| (index, *it))
    }

    pub fn stats(&self) -> StorageStats {
        StorageStats {
            pool: self.pool.stats(),
            traffic: self.meter.total,
            buffer_waits: self.buffer_waits,
            read_latency: self.meter.summary(Activity::Read),
            write_latency: self.meter.summary(Activity::Write),
        }
    }
}
