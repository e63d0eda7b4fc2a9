//! A data core: its pollers, run in order in each turn.
//!
//! The first pollers only record what has happened and wake the connections concerned. Each of those is then polled
//! once for all of it, which is what gathers many commands into one system call or one chain of work requests.

mod connection;
mod eager;
mod flusher;
mod message;
mod pause;
mod protocol;
mod settling;
mod table;

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{LATE_AFTER, LateWrites, MAX_VOLUME_SLOTS, Storage, Volume};
use tiderace_config::{Config, MAX_TARGETS, TICK};
use tiderace_rdma::{Queues, Verbs};
use tiderace_reactor::{
    Accounts, Completion, Doorbell, LoopStats, Pool, Receiver, Region, Ring, Sender, Time, Timers, Turn, Watched,
    mailbox, wide,
};
use tiderace_srp::DescriptorCounts;

pub use self::connection::{Connection, Deadlines, Link};
use self::eager::Eager;
use self::flusher::{FLUSHER, Flushed, Flusher, Purpose};
pub use self::message::{Detached, FromCore, Obstacle, Report, ToCore};
use self::pause::CorePause;
pub use self::pause::UnreadBudget;
pub use self::protocol::{Notice, Protocol, Request};
use self::settling::{Settling, Wait};
use self::table::Table;

/// On one core.
pub const MAX_CONNECTIONS: u16 = 4096;
/// The account of discovery and of hosts that are not yet admitted, whose buffers must count against no target.
pub const NO_TARGET: u16 = 1024;
const _: () = assert!(NO_TARGET as usize == MAX_TARGETS);
const _: () = assert!(TICK.as_millis() <= LATE_AFTER.as_millis(), "each tick looks for late writes");

/// Nothing announces room in a full mailbox.
pub(crate) const MAILBOX_RETRY: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// The most that each poller takes on in one turn.
mod budget {
    pub const MESSAGES: usize = 16;
    pub const COMPLETIONS: usize = 256;
    /// As many, so that what has ended together is answered in one send.
    pub const STORAGE_EVENTS: usize = COMPLETIONS;
    pub const TIMERS: usize = 64;
    pub const CONNECTIONS: usize = 64;
    /// No further connection is polled after so many, so that shared receives are posted again long before they run out.
    pub const RDMA_MESSAGES: usize = 128;
}

/// The control core's end of a data core's rings.
pub struct CoreHandle<V: Verbs> {
    pub to_core: Sender<ToCore<V>>,
    pub from_core: Receiver<FromCore<V>>,
}

/// The data core's end.
pub struct Mailboxes<V: Verbs> {
    from_control: Receiver<ToCore<V>>,
    outbox: Sender<FromCore<V>>,
    bell: Arc<Doorbell>,
}

impl<V: Verbs> Mailboxes<V> {
    /// For a ring that does not really sleep, and so must keep the bell asleep in the core's place.
    pub fn bell(&self) -> &Arc<Doorbell> {
        &self.bell
    }
}

/// Rings of `capacity` messages between a new data core and the control core.
pub fn connect<V: Verbs>(
    capacity: usize,
    control_bell: Arc<Doorbell>,
) -> std::io::Result<(CoreHandle<V>, Mailboxes<V>)> {
    // A connection has an attachment, two requests and two steps of closing to report.
    let outstanding = 6 * usize::from(MAX_CONNECTIONS);
    let bell = Doorbell::new()?;
    let (to_core, from_control) = mailbox(capacity, 0, bell.clone());
    let (outbox, from_core) = mailbox(capacity, outstanding, control_bell);
    Ok((CoreHandle { to_core, from_core }, Mailboxes { from_control, outbox, bell }))
}

pub fn new_pool(region: Region) -> Pool {
    let connections = usize::from(FLUSHER) + 1;
    Pool::new(region, Accounts { connections, volumes: MAX_VOLUME_SLOTS, targets: usize::from(NO_TARGET) + 1 })
}

/// The most operations that a core with this pool has in its ring at once.
pub fn ring_operations(pool: &Pool) -> usize {
    wide(pool.stats().buffers) + 3 * usize::from(MAX_CONNECTIONS)
}

pub struct DataCore<R: Ring, V: Verbs> {
    ring: R,
    queues: Queues<V>,
    storage: Storage,
    connections: Table<V>,
    eager: Eager,
    /// Connections to poll again once this turn's sends have been submitted.
    paused: Vec<u16>,
    flusher: Flusher,
    settling: Settling,
    /// For an upgrade.
    pause: Option<CorePause>,
    timers: Timers,
    /// When the last stall of this core ended.
    resumed_at: Time,
    /// When the storage wants its next dispatch, if nothing happens sooner.
    storage_due: Time,
    mail: Mailboxes<V>,
    bell_watched: bool,
    stats: LoopStats,
    descriptors: DescriptorCounts,
}

impl<R: Ring, V: Verbs> DataCore<R, V> {
    pub fn new(
        index: usize,
        config: &Config,
        ring: R,
        pool: Pool,
        volumes: &[Arc<Volume>],
        mail: Mailboxes<V>,
        late_writes: Arc<LateWrites>,
    ) -> Self {
        let deepest = config.ports.iter().map(|port| port.queue_depth).max().unwrap_or(0);
        let tasks = tiderace_iscsi::max_tasks(deepest).max(tiderace_nvmf::max_tasks(deepest));
        let commands = usize::from(MAX_CONNECTIONS) * usize::from(tasks) + volumes.len();
        Self {
            ring,
            queues: Queues::new(MAX_CONNECTIONS.into()),
            storage: Storage::new(index, pool, volumes, commands, late_writes),
            connections: Table::new(),
            eager: Eager::new(),
            paused: Vec::with_capacity(budget::CONNECTIONS),
            flusher: Flusher::new(volumes.len()),
            settling: Settling::new(),
            pause: None,
            timers: Timers::new(MAX_CONNECTIONS.into()),
            resumed_at: Time::ZERO,
            storage_due: Time::NEVER,
            mail,
            bell_watched: false,
            stats: LoopStats::default(),
            descriptors: DescriptorCounts::default(),
        }
    }

    /// When the core next has something to do, if nothing arrives.
    pub fn next_deadline(&self) -> Time {
        let mailbox = if self.mail.outbox.is_pushed_back() { self.storage.now() + MAILBOX_RETRY } else { Time::NEVER };
        let sockets = if self.eager.is_empty() { Time::NEVER } else { self.storage.now() };
        let pause = self.pause.as_ref().map_or(Time::NEVER, CorePause::deadline);
        self.timers.next_deadline().min(self.storage_due).min(mailbox).min(sockets).min(pause)
    }

    #[inline]
    fn poll_messages(&mut self) -> bool {
        self.mail.outbox.flush();
        let mut handled = 0;
        while handled < budget::MESSAGES
            && !self.mail.outbox.is_pushed_back()
            && let Some(message) = self.mail.from_control.receive()
        {
            self.handle(message);
            handled += 1;
        }
        handled > 0
    }

    #[cold]
    fn handle(&mut self, message: ToCore<V>) {
        if matches!(&message, ToCore::Attach(_, connection) if matches!(connection.link, Link::Rdma(_))) {
            // See `Queues::join`.
            self.poll_queues();
        }
        let storage = &mut self.storage;
        let connections = &mut self.connections;
        let outbox = &mut self.mail.outbox;
        match message {
            ToCore::Attach(slot, mut connection) => {
                if let Link::Rdma(endpoint) = &mut connection.link {
                    // The host's card has owed nothing so far.
                    endpoint.outbound.excuse(Duration::MAX, storage.now());
                    let posted =
                        self.queues.join(endpoint, storage.now()).inspect(|()| outbox.send(FromCore::Attached(slot)));
                    connection.note(posted);
                }
                storage.begin_connection(slot);
                match self.pause {
                    Some(_) => connection.pause(storage.now()),
                    // It may come from another process.
                    None => connection.end_pause(storage, &mut self.ring),
                }
                connections.insert(slot, connection);
                self.timers.set(slot.into(), storage.now().next_multiple(TICK));
            }
            ToCore::Notify(slot, notice) => {
                if let Some(connection) = connections.wake(slot) {
                    connection.protocol.notify(notice, storage);
                }
            }
            ToCore::Close(slot, cause) => {
                if let Some(connection) = connections.wake(slot) {
                    connection.note(Err(cause));
                }
            }
            ToCore::Stop => connections.wake_all(|_, connection| connection.protocol.stop()),
            ToCore::Reset { round, volumes, by } => {
                let is_reset = |volume| volumes.binary_search(&volume).is_ok();
                connections.wake_all(|slot, connection| connection.protocol.reset(is_reset, by == Some(slot), storage));
                drop(volumes);
                outbox.send(FromCore::Reset { round });
            }
            ToCore::Stopped(slot) => {
                if let Some(Connection { link: Link::Rdma(endpoint), .. }) = connections.wake(slot) {
                    endpoint.note_stopped();
                }
            }
            ToCore::ShareBuffers { slot, with } => storage.pool.share_account(slot, with),
            ToCore::AttachGroup(group) => self.queues.attach(group),
            ToCore::DetachGroup(id) => self.queues.detach(id, &mut self.ring),
            ToCore::Release(buffers) => {
                for buffer in buffers {
                    storage.pool.give(buffer);
                }
            }
            ToCore::Replace { index, volume, is_seamless } => {
                if volume.info.online {
                    connections.wake_all(|_, connection| {
                        if !is_seamless {
                            connection.protocol.volume_returned(index);
                        }
                        connection.protocol.review_tasks(storage);
                    });
                }
                storage.replace(index, volume, is_seamless);
            }
            ToCore::Policy { round, volume, policy, event } => {
                // A volume's first policy comes without an event, and finds nothing in the cache.
                if policy.write_cache_forbidden && !storage.policy(volume).write_cache_forbidden && !event.is_empty() {
                    self.flusher.start(volume, Purpose::CacheTurnedOff, storage);
                }
                storage.set_policy(volume, policy);
                if !event.is_empty() {
                    connections.wake_all(|_, connection| connection.protocol.notify_event(volume, &event, storage));
                }
                let wait = Wait::after(&event);
                drop(event);
                match wait {
                    Some(wait) => self.settling.add(round, volume, wait),
                    None => outbox.send(FromCore::InForce(round)),
                }
            }
            ToCore::Install(index, slot) => storage.install(index, *slot),
            ToCore::Reshape(index, volume) => storage.reshape(index, volume),
            ToCore::Limits(limits) => storage.set_limits(limits),
            ToCore::Confirm(round) => outbox.send(FromCore::InForce(round)),
            ToCore::ControlReply(number, reply) => storage.decide(number, reply),
            ToCore::Flush(volume) => {
                if let Some(Flushed { volume, durable }) = self.flusher.start(volume, Purpose::BeforeClosing, storage) {
                    outbox.send(FromCore::Flushed { volume, durable });
                }
            }
            ToCore::Pause { round, until, budget } => self.begin_pause(round, until, budget),
            ToCore::Detach(list) => self.detach(list),
            ToCore::Resume(list) => self.end_pause(list),
            ToCore::Report(mut report) => {
                report.turns = self.stats;
                report.storage = Some(storage.stats());
                report.descriptors = self.descriptors;
                report.volumes.extend(storage.volume_counters());
                storage.count_limited(&mut report.volumes);
                report.latencies.extend(storage.volume_latencies());
                report.connections.extend(connections.occupied().map(|slot| (slot, storage.connection_traffic(slot))));
                outbox.send(FromCore::Report(report));
            }
        }
    }

    #[inline]
    fn poll_ring(&mut self) -> bool {
        for handled in 0..budget::COMPLETIONS {
            let Some((completion, result)) = self.ring.next_completion() else { return handled > 0 };
            let (owner, now) = match completion {
                Completion::Disk { request, buffer } => {
                    self.storage.complete(request, buffer, result);
                    continue;
                }
                Completion::Readable(Watched::Volume(index)) => {
                    self.storage.channel_notified(index);
                    continue;
                }
                Completion::Readable(Watched::Doorbell) => {
                    self.mail.bell.silence();
                    self.bell_watched = false;
                    continue;
                }
                Completion::Readable(Watched::Queue(id)) => {
                    self.queues.notified(id);
                    continue;
                }
                Completion::Received { owner, .. } | Completion::Sent { owner, .. } => (owner, self.storage.now()),
            };
            let connection = self.connections.wake(owner).expect("a stream outlives its operations");
            let result = match (&mut connection.link, completion) {
                (Link::Tcp(stream), Completion::Received { receive_buffer, .. }) => {
                    stream.received(receive_buffer, result, now)
                }
                (Link::Tcp(stream), Completion::Sent { batch, .. }) => {
                    // A send that had to wait went on because the peer took data.
                    if stream.stalled_for(now) >= TICK / 10 {
                        connection.protocol.note_peer_activity(now);
                    }
                    stream.sent(batch, result, &mut self.storage.pool, now)
                }
                _ => unreachable!("only streams start socket operations"),
            };
            connection.note(result);
        }
        true
    }

    #[inline]
    fn poll_queues(&mut self) -> bool {
        let busy = self.queues.poll(&mut self.connections, self.storage.now());
        while let Some(id) = self.queues.take_failed() {
            self.mail.outbox.send(FromCore::GroupFailed(id));
        }
        while let Some(group) = self.queues.take_detached() {
            self.mail.outbox.send(FromCore::GroupDetached(group));
        }
        busy
    }

    #[inline]
    fn poll_storage(&mut self) -> bool {
        if !self.mail.outbox.is_pushed_back()
            && let Some(fault) = self.storage.take_fault()
        {
            self.mail.outbox.send(FromCore::DiskFault(fault));
        }
        while let Some(volume) = self.storage.take_replaced() {
            self.mail.outbox.send(FromCore::Replaced(volume));
        }
        while let Some(round) = self.settling.take_settled(&self.storage) {
            self.mail.outbox.send(FromCore::InForce(round));
        }
        for handled in 0..budget::STORAGE_EVENTS {
            let Some((handle, event)) = self.storage.next_event() else { return handled > 0 };
            if let Some(connection) = self.connections.wake(handle.connection) {
                connection.protocol.handle(handle, event, &mut self.storage);
            } else if handle.connection != FLUSHER {
                event.discard(&mut self.storage.pool);
            } else if let Some(Flushed { volume, durable }) = self.flusher.handle(handle, event, &mut self.storage) {
                self.mail.outbox.send(FromCore::Flushed { volume, durable });
            }
        }
        true
    }

    #[inline]
    fn poll_timers(&mut self, now: Time) {
        if now < self.timers.next_deadline() {
            return;
        }
        let overdue = now.since(self.timers.next_deadline().max(self.resumed_at));
        if overdue >= TICK {
            self.resume(overdue, now);
        }
        for _ in 0..budget::TIMERS {
            let Some(slot) = self.timers.pop_due(now).and_then(|key| u16::try_from(key).ok()) else { return };
            self.timers.set(slot.into(), now.next_multiple(TICK));
            if self
                .connections
                .get(slot)
                .is_some_and(|connection| connection.tick(slot, &mut self.storage, &mut self.ring))
            {
                self.connections.wake(slot);
            }
        }
    }

    /// The core has not run for `stall`: the process was stopped, or the thread kept off its CPU.
    #[cold]
    fn resume(&mut self, stall: Duration, now: Time) {
        self.resumed_at = now;
        self.connections.wake_all(|_, connection| connection.resume(stall, &self.storage, &mut self.ring));
    }

    #[inline]
    fn poll_connections(&mut self) -> bool {
        let mut rdma_messages = 0;
        for handled in 0..budget::CONNECTIONS {
            if rdma_messages >= budget::RDMA_MESSAGES {
                break;
            }
            let Some((slot, connection)) = self.connections.next_to_poll() else { return handled > 0 };
            self.storage.serve(slot);
            if let Link::Rdma(endpoint) = &connection.link {
                rdma_messages += endpoint.inbound.waiting();
            }
            let progress = connection.poll(&mut self.storage, &mut self.ring, &mut self.eager, &mut self.descriptors);
            if let Some(pause) = &mut self.pause {
                pause.charge(connection);
            }
            if let Link::Rdma(endpoint) = &mut connection.link {
                self.queues.take_back_receives(endpoint);
                if progress.closed {
                    self.queues.leave(endpoint);
                }
            }
            if progress.eager {
                self.eager.add(slot);
            }
            if progress.paused {
                self.paused.push(slot);
            }
            while let Some(request) = connection.protocol.take_request() {
                self.mail.outbox.send(FromCore::Request(slot, request));
            }
            while let Some(control_request) = self.storage.take_control_request() {
                self.mail.outbox.send(FromCore::ControlRequest(slot, control_request));
            }
            while let Some((its, command)) = self.storage.take_slow() {
                if its == slot && connection.may_report_slow() && !self.mail.outbox.is_pushed_back() {
                    self.mail.outbox.send(FromCore::Slow(slot, command));
                }
            }
            if let Some(cause) = progress.began_closing {
                self.mail.outbox.send(FromCore::Closing(slot, cause));
            }
            if progress.closed
                && let Some(connection) = self.connections.remove(slot)
            {
                self.timers.set(slot.into(), Time::NEVER);
                self.mail.outbox.send(FromCore::Closed(slot, connection));
            }
        }
        true
    }
}

impl<R: Ring, V: Verbs> Turn for DataCore<R, V> {
    #[inline]
    fn turn(&mut self, now: Time) -> bool {
        self.storage.begin_turn(now);
        let mut busy = self.poll_messages() | self.poll_ring() | self.poll_queues() | self.poll_storage();
        self.poll_timers(now);
        self.eager.poll(&mut self.connections, &mut self.ring, now);
        if self.poll_connections() {
            busy = true;
            self.queues.post_receives();
            while !self.mail.outbox.is_pushed_back()
                && let Some((group, is_worn)) = self.queues.take_change_of_wear()
            {
                self.mail.outbox.send(FromCore::GroupWear(group, is_worn));
            }
        }
        let dispatch_at = self.storage.dispatch(&mut self.ring);
        self.storage_due = dispatch_at.min(self.storage.poll_channels(&mut self.ring));
        self.ring.submit();
        for slot in self.paused.drain(..) {
            self.connections.wake(slot);
        }
        if self.pause.is_some() {
            self.answer_pause();
        }
        busy || self.ring.has_completions() || self.storage.has_events() || self.connections.has_work()
    }

    fn sleep(&mut self, now: Time) {
        self.mail.bell.set_asleep(true);
        if !self.bell_watched {
            self.bell_watched = true;
            self.ring.watch(self.mail.bell.as_fd().as_raw_fd(), Watched::Doorbell);
        }
        self.queues.arm(&mut self.ring);
        // What came before the arming wakes nobody.
        if !self.turn(now) {
            self.ring.sleep(self.next_deadline().since(now).min(LONGEST_SLEEP));
        }
        self.mail.bell.set_asleep(false);
    }

    fn loop_stats(&mut self) -> &mut LoopStats {
        &mut self.stats
    }
}
