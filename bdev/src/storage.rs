//! One core's buffers and disk queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_reactor::{Buffer, CHUNK_BYTES, Data, DiskOp, Disks, Errno, Payer, Pool, Time, Want, resident, wide};

use crate::disk_queue::is_declined;
use crate::late::{Watcher, Writer};
use crate::limits::{self, Demand, Throttle};
use crate::merge::Merge;
use crate::requests::Requests;
use crate::stats::Meter;
use crate::volume::Backend;
use crate::{
    Access, Activity, Caller, ControlOp, ControlReply, ControlRequest, Failure, LateWrites, Limits, Op, Policy, Slot,
    SlowCommand, StorageStats, Traffic, Volume, VolumeCounters, memory,
};

/// A disk that has answered nothing for this long is taken to be stuck, until it does.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const FAULT_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Twice the volumes of a config, since those that a change removes are slow to leave.
pub const MAX_VOLUME_SLOTS: usize = 8192;
const SLOW_COMMANDS_IN_A_TURN: usize = 64;

/// Names one command. No two commands on a core have the same, so a late event finds nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandHandle {
    pub connection: u16,
    pub task: u16,
    pub generation: u32,
}

impl CommandHandle {
    /// Names the command among its connection's, for a card to give back.
    #[inline]
    pub fn tag(self) -> u64 {
        u64::from(self.generation) << 16 | u64::from(self.task)
    }

    #[inline]
    pub fn from_tag(connection: u16, tag: u64) -> Self {
        Self { connection, task: (tag & 0xffff) as u16, generation: (tag >> 16 & 0xffff_ffff) as u32 }
    }
}

/// A command that needed no job.
#[must_use]
pub enum AtOnce {
    /// Send this.
    Read(Data),
    Written,
}

pub enum Event {
    /// The buffer that a command was waiting for.
    Granted(Buffer),
    Done(Buffer, Result<(), Errno>, DiskOp),
    Decided(Buffer, ControlReply),
    /// A limit has let the command go.
    Admitted,
}

impl Event {
    /// For one whose command is gone.
    pub fn discard(self, pool: &mut Pool) {
        match self {
            Self::Granted(buffer) | Self::Done(buffer, ..) | Self::Decided(buffer, _) => pool.give(buffer),
            Self::Admitted => {}
        }
    }
}

/// A disk's error, for the log.
#[derive(Clone, Copy, Debug)]
pub struct DiskFault {
    pub volume: u16,
    pub op: DiskOp,
    pub errno: Errno,
}

/// In each turn: [`Self::begin_turn`], completions, [`Self::next_event`] and commands, then [`Self::dispatch`].
pub struct Storage {
    pub pool: Pool,
    core: usize,
    now: Time,
    slots: Vec<Slot>,
    requests: Requests,
    to_dispatch: Vec<u16>,
    /// At most one for each command, oldest first.
    waiters: VecDeque<(CommandHandle, Want)>,
    /// Each holds a buffer, but for one batch that limits have let go.
    events: VecDeque<(CommandHandle, Event)>,
    /// Those that have yet to be taken. They are filed among the requests.
    control_requests: VecDeque<ControlRequest>,
    fault: Option<DiskFault>,
    /// Volumes whose `leaving` is set.
    leaving: Vec<u16>,
    generation: u32,
    buffer_waits: u64,
    meter: Meter,
    pub(crate) throttle: Throttle,
    pub(crate) late: Watcher,
    /// Each with its connection.
    slow: Vec<(u16, SlowCommand)>,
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
            waiters: VecDeque::with_capacity(commands),
            events: resident(wide(buffers) + limits::BATCH).into(),
            control_requests: VecDeque::with_capacity(wide(buffers)),
            fault: None,
            leaving: Vec::with_capacity(MAX_VOLUME_SLOTS),
            generation: 0,
            buffer_waits: 0,
            throttle: Throttle::new(commands),
            late: Watcher::new(late, core),
            slow: resident(SLOW_COMMANDS_IN_A_TURN),
        };
        (0..).zip(volumes).for_each(|(index, volume)| storage.install(index, Slot::new(volume.clone())));
        storage
    }

    /// At the next index, or at one whose volume has been replaced by an offline one and has no command left.
    pub fn install(&mut self, index: u16, slot: Slot) {
        match self.slots.get_mut(usize::from(index)) {
            Some(old) => (*old, self.meter.volumes[usize::from(index)]) = (slot, Traffic::default()),
            None => {
                self.slots.push(slot);
                self.meter.volumes.push(Traffic::default());
            }
        }
    }

    /// For [`Volume::reshaped`]. Commands go on. The caller's side must keep the old volume for a while.
    pub fn reshape(&mut self, index: u16, volume: Arc<Volume>) {
        self.slots[usize::from(index)].volume = volume;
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
        (slot.restricted, slot.policy) = (policy.restricts(), policy);
        self.list(volume);
    }

    /// `access` is called only where something could be refused.
    #[inline]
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

    /// Whether the volume's commands are at a standstill, in its disk or waiting for it to return.
    pub fn is_stuck(&self, volume: u16) -> bool {
        let offline_for = self.now.since(self.slots[usize::from(volume)].offline_since);
        self.is_disk_stuck(volume) || (self.is_awaited(volume) && offline_for >= STUCK_AFTER)
    }

    /// Whether the volume is offline, and hosts are to wait for it.
    pub fn is_awaited(&self, volume: u16) -> bool {
        !self.volume(volume).info.online && self.policy(volume).awaited
    }

    pub(crate) fn waits_ended(&self, volume: u16) -> u32 {
        self.slots[usize::from(volume)].waits_ended
    }

    fn is_disk_stuck(&self, volume: u16) -> bool {
        self.slots[usize::from(volume)].queue.silence(self.now) >= STUCK_AFTER
    }

    #[inline]
    pub fn handle(&mut self, connection: u16, task: u16) -> CommandHandle {
        self.generation = self.generation.wrapping_add(1);
        CommandHandle { connection, task, generation: self.generation }
    }

    /// For the command after the one that is about to be served. A short read of RAM mostly waits for the memory, which
    /// can answer meanwhile.
    #[inline]
    pub fn expect(&self, volume: u16, op: Op) {
        /// Beyond this the CPU reads ahead by itself.
        const PREFETCHED_BYTES: u32 = 4096;
        if let (Op::Read { offset, len, .. }, Backend::Ram(ram)) = (op, &self.volume(volume).backend) {
            ram.prefetch(offset, wide(len.min(PREFETCHED_BYTES)));
        }
    }

    /// Serves and counts a read or write of memory, if it has nothing to wait for. `data` is a write's, if all of it is
    /// here.
    #[inline]
    pub fn at_once(&mut self, payer: Payer, volume: u16, op: Op, data: Option<&[u8]>) -> Option<AtOnce> {
        if self.throttle.applies(volume, payer.target) || !self.volume(volume).is_in_memory() {
            return None;
        }
        let (done, activity, len) = match (op, data) {
            (Op::Read { offset, len: len @ 1..=CHUNK_BYTES, .. }, _) => {
                let payer = Payer { volume: Some(volume), ..payer };
                let mut buffer = self.take_buffer(Want { bytes: len, payer, arriving: false })?;
                if !self.volume(volume).read_at_once(offset, &mut buffer.bytes_mut()[..wide(len)]) {
                    self.pool.give(buffer);
                    return None;
                }
                (AtOnce::Read(Data::new(buffer, len)), Activity::Read, len)
            }
            (Op::Write { offset, len, .. }, Some(data)) if data.len() == wide(len) => {
                let writer = Writer { connection: payer.connection, arrived: self.now, has_parameters: false };
                self.late.announce(writer, volume, offset..offset + u64::from(len), self.now);
                if !self.volume(volume).write_at_once(offset, data) {
                    return None;
                }
                (AtOnce::Written, Activity::Write, len)
            }
            _ => return None,
        };
        self.count(volume, activity, len, self.now);
        Some(done)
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
        let request = &mut self.requests[number];
        let (handle, buffer) =
            request.handle.take().zip(request.buffer.take()).expect("a control_request has one reply");
        self.events.push_back((handle, Event::Decided(buffer, reply)));
    }

    #[inline]
    fn take_buffer(&mut self, want: Want) -> Option<Buffer> {
        // Buffers that have come back belong to those who were waiting already.
        let may_take = self.waiters.is_empty() || !self.pool.refilled();
        if may_take { self.pool.take(want) } else { None }
    }

    /// A buffer now, or [`Event::Granted`] when the command's turn has come.
    #[inline]
    pub fn request_buffer(&mut self, handle: CommandHandle, want: Want) -> Option<Buffer> {
        let buffer = self.take_buffer(want);
        if buffer.is_none() {
            self.buffer_waits += 1;
            self.waiters.push_back((handle, want));
        }
        buffer
    }

    /// Whether this connection holds buffers while another, which has none, waits for one.
    pub fn keeps_others_waiting(&self, connection: u16) -> bool {
        let is_starved = |(handle, _): &(CommandHandle, Want)| !self.pool.is_held_by(handle.connection);
        self.pool.is_held_by(connection) && self.waiters.iter().any(is_starved)
    }

    /// Queues a disk operation. [`Event::Done`] follows, never from inside this call.
    pub(crate) fn submit(
        &mut self,
        handle: CommandHandle,
        volume: u16,
        op: DiskOp,
        merge: Option<Merge>,
        mut buffer: Buffer,
    ) {
        let slot = &mut self.slots[usize::from(volume)];
        if let Backend::Disk(_) = slot.volume.backend {
            let index = self.requests.insert(handle, volume, op, merge, buffer);
            self.requests[index].queued.start = self.now;
            slot.queue.push(&mut self.requests, index);
        } else if let Some(result) = memory::attempt(&slot.volume, op, merge, buffer.bytes_mut()) {
            return self.events.push_back((handle, Event::Done(buffer, result, op)));
        } else {
            let index = self.requests.insert(handle, volume, op, merge, buffer);
            slot.parked.push(&mut self.requests, index);
        }
        self.list(volume);
    }

    /// After `false`, [`Event::Admitted`] follows.
    pub(crate) fn pass_limits(&mut self, handle: CommandHandle, demand: Demand) -> bool {
        self.throttle.admit(handle, demand, self.now)
    }

    /// How long the request that has given this buffer back waited to enter its disk.
    pub(crate) fn time_queued(&self, buffer: &Buffer) -> Duration {
        let queued = &self.requests[buffer.index()].queued;
        queued.end.since(queued.start)
    }

    #[cold]
    pub(crate) fn note_slow(&mut self, connection: u16, command: SlowCommand) {
        self.slow.extend((self.slow.len() < SLOW_COMMANDS_IN_A_TURN).then_some((connection, command)));
    }

    #[inline]
    pub fn take_slow(&mut self) -> Option<(u16, SlowCommand)> {
        self.slow.pop()
    }

    fn list(&mut self, volume: u16) {
        if !std::mem::replace(&mut self.slots[usize::from(volume)].listed, true) {
            self.to_dispatch.push(volume);
        }
    }

    /// Hands out returned buffers and starts queued disk work. Says when to call again if nothing else happens.
    #[inline]
    pub fn dispatch(&mut self, disks: &mut impl Disks) -> Time {
        if self.pool.refilled() {
            self.pool.clear_refilled();
            self.waiters.retain(|&(handle, want)| {
                self.pool.take(want).map(|buffer| self.events.push_back((handle, Event::Granted(buffer)))).is_none()
            });
        }
        let mut retry_at = self.throttle.advance(&mut self.events, self.now);
        self.to_dispatch.retain(|&volume| {
            let slot = &mut self.slots[usize::from(volume)];
            let is_parked = !slot.parked.is_empty() && !slot.retry_parked(&mut self.requests, &mut self.events);
            let queue = slot.queue(&mut self.requests, self.core, self.now);
            let next = queue.map_or(if is_parked { self.now } else { Time::NEVER }, |(queue, mut cx)| {
                queue.dispatch(&mut cx, disks)
            });
            retry_at = retry_at.min(next);
            slot.listed = next != Time::NEVER;
            slot.listed
        });
        retry_at
    }

    pub fn complete(&mut self, buffer: Buffer, result: Result<u32, Errno>) {
        let (volume, op) = (self.requests[buffer.index()].volume, self.requests[buffer.index()].op);
        let slot = &mut self.slots[usize::from(volume)];
        // What was admitted before the volume turned stale is not acknowledged either.
        let lasts = if slot.policy.stale && !matches!(op, DiskOp::Read { .. }) { Err(Errno::ROFS) } else { Ok(()) };
        let writes_end = matches!(op, DiskOp::Write { .. }) && op.bytes().end >= slot.volume.info.geometry.bytes();
        let (queue, mut cx) = slot.queue(&mut self.requests, self.core, self.now).expect("a disk outlives its I/O");
        if writes_end {
            cx.disk.wrote_end.store(true, Ordering::SeqCst);
        }
        let mut outcome = None;
        queue.complete(&mut cx, buffer, result, |requests, index, result| {
            outcome = Some(result);
            let result = result.and(lasts);
            let request = &mut requests[index];
            match (request.handle.take(), request.buffer.take()) {
                (Some(handle), Some(buffer)) => self.events.push_back((handle, Event::Done(buffer, result, op))),
                (None, Some(buffer)) => self.pool.give(buffer),
                (_, None) => unreachable!("a request outside the disk holds its buffer"),
            }
        });
        match (op, outcome) {
            (DiskOp::Flush, Some(Ok(()))) => slot.counters.flushes += 1,
            // Not a fault: the job writes zeroes instead, or tells its host to send no more discards.
            (DiskOp::Zero { .. }, Some(Err(errno))) if is_declined(errno) => {}
            (_, Some(Err(errno))) => {
                slot.counters.disk_errors += 1;
                if self.now >= slot.next_fault_report && self.fault.is_none() {
                    slot.next_fault_report = self.now + FAULT_REPORT_INTERVAL;
                    self.fault = Some(DiskFault { volume, op, errno });
                }
            }
            _ => {}
        }
        self.list(volume);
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
        self.waiters.retain(|&(handle, _)| !chosen(handle));
    }

    /// Drops what the chosen commands have queued for a volume. What is in the disk stays there, with its claim.
    pub fn cancel_requests(&mut self, volume: u16, chosen: impl Fn(CommandHandle) -> bool) {
        let slot = &mut self.slots[usize::from(volume)];
        let mut take = |requests: &mut Requests, index| {
            let request = &mut requests[index];
            let taken = request.handle.take_if(|handle| chosen(*handle)).is_some();
            if let Some(buffer) = request.buffer.take_if(|_| taken) {
                self.pool.give(buffer);
            }
            taken
        };
        slot.parked.retain(&mut self.requests, |requests, index| !take(requests, index));
        let Some((queue, mut cx)) = slot.queue(&mut self.requests, self.core, self.now) else { return };
        queue.orphan(&mut cx, &chosen);
        queue.withdraw(&mut cx, take);
        self.list(volume);
    }

    /// Takes a volume offline or online. [`Self::take_replaced`] follows, once its queued requests have failed or, with
    /// `drains`, have been through the old disk.
    ///
    /// The caller's side must keep the old volume until then, so that its disk is not closed on this core.
    pub fn replace(&mut self, index: u16, volume: Arc<Volume>, drains: bool) {
        let slot = &mut self.slots[usize::from(index)];
        slot.offline_since = self.now;
        if let Some((queue, mut cx)) = slot.queue(&mut self.requests, self.core, self.now).filter(|_| !drains) {
            queue.withdraw(&mut cx, |requests, index| {
                let request = &mut requests[index];
                let (handle, buffer) =
                    request.handle.take().zip(request.buffer.take()).expect("a queued request is whole");
                self.events.push_back((handle, Event::Done(buffer, Err(Errno::NODEV), request.op)));
                true
            });
        }
        assert!(slot.leaving.replace(std::mem::replace(&mut slot.volume, volume)).is_none());
        self.leaving.push(index);
    }

    /// A volume whose old self this core has let go of.
    #[inline]
    pub fn take_replaced(&mut self) -> Option<u16> {
        let position = self.leaving.iter().position(|&index| self.slots[usize::from(index)].queue.is_empty())?;
        let index = self.leaving.swap_remove(position);
        self.slots[usize::from(index)].leaving = None;
        Some(index)
    }

    /// Counts a read or write that has been answered with success.
    #[inline]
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
