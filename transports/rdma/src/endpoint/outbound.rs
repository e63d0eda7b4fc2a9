//! What a connection sends and fetches: its send queue, and the buffers that the card holds.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::time::Duration;

use heapless::Deque;
use tiderace_reactor::{Buffer, Cause, Data, Pool, Region, RegionId, Span, Time, narrow, resident, wide};

use super::{Slots, WorkId};
use crate::bounce::Bounce;
use crate::{Local, Operation, Plan, Remote, SendRequest, Verbs};

/// A device's local key for one pool.
#[derive(Clone, Copy)]
pub(crate) struct PoolKey {
    pub region: RegionId,
    pub key: u32,
}

/// How the card gets at the data in pool buffers.
pub(crate) enum DataPath {
    Direct(PoolKey),
    /// Where it may not reach the pool.
    Bounced(Box<Bounce>),
}

/// A buffer that the card has finished with.
pub struct Retired {
    pub buffer: Buffer,
    /// The tag of the RDMA READ that filled it.
    pub fetched: Option<u64>,
}

/// A transfer whose far side may be in several pieces. Its buffer is the last that is held, until further notice.
struct Scattered {
    unplaced: Span,
    operation: fn(Remote) -> Operation,
}

pub struct Outbound {
    id: WorkId,
    /// `id`, marked if the queue pair completes out of order.
    send_id: WorkId,
    /// There, the requests past `retired` that have ended, by their number modulo the ring's length.
    ended_early: Box<[bool]>,
    slots: Slots,
    long_bytes: u32,
    inline_bytes: u32,
    staged: Vec<SendRequest>,
    /// Requests are numbered from 1. All up to `retired` have ended, and all up to `issued` are staged or posted.
    issued: u64,
    retired: u64,
    next_slot: u32,
    long_slot_until: u64,
    path: DataPath,
    /// Each with the number of the last request that uses it.
    held: Box<Deque<(u64, Retired), { Plan::MAX_SENDS as usize }>>,
    scattered: Option<Scattered>,
    /// When a request last ended.
    progress_at: Time,
    /// When a request was last posted with no other outstanding.
    busy_since: Time,
}

/// What a protocol calls.
impl Outbound {
    /// Whether `requests` more fit, with a message of `message_bytes` among them.
    #[inline]
    pub fn has_room(&self, requests: u32, message_bytes: usize) -> bool {
        self.has_room_to_place(requests)
            && self.held.len() + wide(requests) <= wide(self.slots.count)
            && (message_bytes <= wide(self.slots.bytes) || self.long_slot_until <= self.retired)
    }

    /// Whether `requests` more fit that bring no buffer of their own.
    #[inline]
    pub fn has_room_to_place(&self, requests: u32) -> bool {
        self.issued - self.retired + u64::from(requests) <= self.slots.count.into()
    }

    /// Stands for all that has been staged so far.
    pub fn mark(&self) -> u64 {
        self.issued
    }

    pub fn has_passed(&self, mark: u64) -> bool {
        self.retired >= mark
    }

    pub fn is_idle(&self) -> bool {
        self.issued == self.retired
    }

    #[inline(always)]
    fn stage(&mut self, local: Local, operation: Operation, is_inline: bool) {
        assert!(self.issued - self.retired < self.slots.count.into(), "the protocol asks for room first");
        self.issued += 1;
        self.staged.push(SendRequest { id: self.send_id.numbered(self.issued), local, operation, is_inline });
    }

    #[inline(always)]
    fn hold(&mut self, until: u64, held: Retired) {
        assert!(self.held.push_back((until, held)).is_ok(), "the protocol asks for room first");
    }

    /// Stages a Send, and gives the message to be filled in. It holds an earlier message of this connection.
    #[inline(always)]
    pub fn send(&mut self, len: usize) -> &mut [u8] {
        self.stage_message(len, Operation::Send)
    }

    /// The same, for a Send that also invalidates this key of the peer's, if there is one.
    #[inline(always)]
    pub fn send_invalidating(&mut self, len: usize, key: Option<u32>) -> &mut [u8] {
        self.stage_message(len, key.map_or(Operation::Send, Operation::SendInvalidating))
    }

    /// Inlined, so that a fixed `len` costs no checks.
    #[inline(always)]
    fn stage_message(&mut self, len: usize, operation: Operation) -> &mut [u8] {
        let index = if len <= wide(self.slots.bytes) {
            let slot = self.next_slot;
            self.next_slot = self.slots.after(slot);
            slot
        } else {
            assert!(len <= wide(self.long_bytes) && self.long_slot_until <= self.retired);
            self.long_slot_until = self.issued + 1;
            self.slots.count
        };
        let offset = self.slots.offset(index);
        let address = self.slots.region.whole().address() + offset as u64;
        let local = Local { address, len: narrow(len), key: self.slots.key };
        self.stage(local, operation, len <= wide(self.inline_bytes));
        // This also checks the address above.
        self.slots.region.slice(offset, len)
    }

    /// Stages a transfer between part of a held buffer and the peer.
    #[inline(always)]
    fn stage_transfer(&mut self, span: Span, operation: Operation) {
        let key = match &mut self.path {
            DataPath::Direct(pool) => {
                assert!(span.region() == pool.region, "a connection uses only its own core's pool");
                pool.key
            }
            DataPath::Bounced(bounce) => bounce.expect(self.issued + 1, span),
        };
        self.stage(Local { address: span.address(), len: narrow(span.len()), key }, operation, false);
    }

    /// Stages an RDMA WRITE.
    #[inline(always)]
    pub fn write(&mut self, mut data: Data, to: Remote) {
        debug_assert!(self.scattered.is_none());
        let span = data.span();
        self.hold(self.issued + 1, Retired { buffer: data.into_buffer(), fetched: None });
        self.stage_transfer(span, Operation::Write(to));
    }

    /// Stages an RDMA READ into part of `buffer`, which comes back with `tag`.
    pub fn read(&mut self, buffer: Buffer, skip: u32, len: u32, from: Remote, tag: u64) {
        debug_assert!(self.scattered.is_none());
        self.stage_transfer(buffer.span().part(wide(skip), wide(len)), Operation::Read(from));
        self.hold(self.issued, Retired { buffer, fetched: Some(tag) });
    }

    /// Like [`Self::write`], to ranges that [`Self::place`] names one by one. No other data may move meanwhile.
    #[inline]
    pub fn begin_write(&mut self, mut data: Data) {
        self.begin(data.span(), Operation::Write, Retired { buffer: data.into_buffer(), fetched: None });
    }

    /// Like [`Self::begin_write`], for a read into the start of `buffer`.
    pub fn begin_read(&mut self, buffer: Buffer, len: u32, tag: u64) {
        self.begin(buffer.span().part(0, wide(len)), Operation::Read, Retired { buffer, fetched: Some(tag) });
    }

    #[inline]
    fn begin(&mut self, unplaced: Span, operation: fn(Remote) -> Operation, held: Retired) {
        let unfinished = self.scattered.replace(Scattered { unplaced, operation });
        assert!(unfinished.is_none());
        self.hold(u64::MAX, held);
        if unplaced.is_empty() {
            self.cut_short();
        }
    }

    /// The bytes of the transfer that has begun for which no range has been named.
    #[inline]
    pub fn unplaced(&self) -> u32 {
        self.scattered.as_ref().map_or(0, |scattered| narrow(scattered.unplaced.len()))
    }

    /// Stages the next `len` bytes of that transfer.
    #[inline]
    pub fn place(&mut self, remote: Remote, len: u32) {
        let Some(Scattered { unplaced, operation }) = &mut self.scattered else { return };
        let piece = unplaced.part(0, wide(len));
        let left = unplaced.len() - wide(len);
        let operation = operation(remote);
        *unplaced = unplaced.part(wide(len), left);
        self.stage_transfer(piece, operation);
        if left == 0 {
            self.cut_short();
        }
    }

    /// Ends that transfer where it stands. Its buffer comes back as any other does.
    #[inline]
    pub fn cut_short(&mut self) {
        if self.scattered.is_none() {
            return;
        }
        self.scattered = None;
        if let Some((sequence, _)) = self.held.back_mut() {
            *sequence = self.issued;
        }
    }

    /// Ends one request, which retires only when all before it have ended too.
    #[cold]
    fn end_unordered(&mut self, id: WorkId, now: Time) {
        let count = u64::from(self.slots.count);
        let place = |number: u64| usize::try_from(number % count).unwrap_or(0);
        let ahead = id.distance_from(self.retired);
        if (1..=self.issued - self.staged.len() as u64 - self.retired).contains(&ahead) {
            self.ended_early[place(self.retired + ahead)] = true;
        }
        while self.ended_early[place(self.retired + 1)] {
            self.retired += 1;
            self.ended_early[place(self.retired)] = false;
            self.progress_at = now;
        }
    }

    /// The tag and buffer of an RDMA READ that has ended. Buffers that have been sent meanwhile are set aside in `pool`.
    #[inline]
    pub fn next_fetched(&mut self, pool: &mut Pool) -> Option<(u64, Buffer)> {
        self.retire_bounced();
        loop {
            let Retired { buffer, fetched } = self.pop_retired()?;
            match fetched {
                Some(tag) => return Some((tag, buffer)),
                None => pool.set_aside(buffer),
            }
        }
    }

    /// Once the endpoint has reported a failure, no fetched data may be trusted.
    pub fn next_retired(&mut self) -> Option<Retired> {
        self.retire_bounced();
        self.pop_retired()
    }

    #[inline]
    fn retire_bounced(&mut self) {
        if let DataPath::Bounced(bounce) = &mut self.path {
            // SAFETY: a transfer's buffer leaves `held` only in `pop_retired`, which is always called after this.
            unsafe { bounce.retire_through(self.retired) };
        }
    }

    #[inline(always)]
    fn pop_retired(&mut self) -> Option<Retired> {
        let &(until, _) = self.held.front()?;
        if until > self.retired {
            return None;
        }
        self.held.pop_front().map(|(_, held)| held)
    }
}

/// What an [`Outbound`] is made of.
pub(crate) struct SendQueue {
    /// Has room for the long message behind its slots.
    pub slots: Slots,
    pub long_bytes: u32,
    pub inline_bytes: u32,
    pub completes_in_order: bool,
    pub path: DataPath,
}

/// What its endpoint calls.
impl Outbound {
    pub(crate) fn new(id: WorkId, queue: SendQueue) -> Self {
        let SendQueue { slots, long_bytes, inline_bytes, completes_in_order, path } = queue;
        let depth = wide(slots.count);
        Self {
            id,
            send_id: if completes_in_order { id } else { WorkId(id.0 | WorkId::UNORDERED) },
            ended_early: vec![false; if completes_in_order { 0 } else { depth }].into(),
            slots,
            long_bytes,
            inline_bytes,
            staged: resident(depth),
            issued: 0,
            retired: 0,
            next_slot: 0,
            long_slot_until: 0,
            path,
            held: Box::default(),
            scattered: None,
            progress_at: Time::ZERO,
            busy_since: Time::ZERO,
        }
    }

    /// Takes a send queue's completion, and says whether it is this connection's.
    #[inline]
    pub(super) fn complete(&mut self, id: WorkId, now: Time) -> bool {
        if id.0 & WorkId::CONNECTION != self.id.0 {
            let is_ours = id.0 & WorkId::CONNECTION == self.send_id.0;
            if is_ours {
                self.end_unordered(id, now);
            }
            return is_ours;
        }
        // A completion ends every earlier request too. One for a request that has ended says nothing new.
        let ended = id.distance_from(self.retired);
        if ended <= self.issued - self.staged.len() as u64 - self.retired {
            self.retired += ended;
            self.progress_at = now;
        }
        true
    }

    #[inline]
    pub(super) fn flush<V: Verbs>(&mut self, qp: &V::Qp, now: Time) -> Result<(), Cause> {
        if self.staged.is_empty() {
            return Ok(());
        }
        if self.issued - self.retired == self.staged.len() as u64 {
            self.busy_since = now;
        }
        let ready = match &mut self.path {
            // SAFETY: `held` keeps each staged transfer's buffer, and nothing else touches it until it has retired.
            DataPath::Bounced(bounce) => unsafe { bounce.redirect(&mut self.staged) },
            DataPath::Direct(_) => self.staged.len(),
        };
        // SAFETY: a message slot is reused only after a full ring of requests, which `stage` holds back until the
        // oldest has retired; `held` keeps each buffer until its request has, and the bounce buffer likewise its part.
        let post = |chain| unsafe { V::post_sends(qp, chain) };
        let posted = self.staged[..ready].chunks(V::CHAIN).try_for_each(post);
        // Some of a chain that failed may have been posted, so all of it counts as held by the card.
        self.staged.drain(..ready);
        posted.map_err(|errno| Cause::Call("post a send", errno))
    }

    /// Whether the end of a request shows that the peer's card is there. Software iWARP ends one once TCP has it.
    pub fn can_probe(&self) -> bool {
        self.send_id == self.id
    }

    pub(super) fn stage_probe(&mut self) {
        self.stage(self.slots.local(0, 0), Operation::Probe, false);
    }

    /// Stages a request that the peer's card answers by itself, if none has ended for `period`. Says whether it has.
    pub fn probe_if_idle(&mut self, period: Duration, now: Time) -> bool {
        let is_due = self.is_idle() && now.since(self.progress_at) >= period;
        if is_due {
            self.stage_probe();
            self.busy_since = now;
        }
        is_due
    }

    /// Whether the peer's card has answered nothing for `limit`, though it has had time to.
    pub fn is_peer_gone(&self, limit: Duration, now: Time) -> bool {
        !self.is_idle() && now.since(self.progress_at) >= limit && now.since(self.busy_since) >= limit / 4
    }

    /// See [`Time::excuse`].
    pub fn excuse(&mut self, stall: Duration, now: Time) {
        self.progress_at.excuse(stall, now);
        self.busy_since.excuse(stall, now);
    }

    /// Takes back what was staged but never posted. Its buffers follow those of posted requests out.
    pub fn unstage(&mut self) {
        self.cut_short();
        self.issued -= self.staged.len() as u64;
        self.staged.clear();
        if let DataPath::Bounced(bounce) = &mut self.path {
            bounce.forget_transfers();
        }
        for (sequence, _) in &mut *self.held {
            *sequence = self.issued.min(*sequence);
        }
    }

    /// Its ring, any bounce buffer, and the buffers of requests that never completed.
    pub(super) fn dismantle(self) -> (Region, DataPath, Vec<Buffer>) {
        let buffers = self.held.into_iter().map(|(_, held)| held.buffer).collect();
        (ManuallyDrop::into_inner(self.slots.region), self.path, buffers)
    }
}

#[cfg(test)]
mod tests {
    use tiderace_reactor::{Accounts, Payer, Want};

    use super::*;

    #[test]
    fn buffers_that_nobody_takes_back_use_up_the_room_though_their_requests_have_ended() {
        let accounts = Accounts { connections: 1, volumes: 1, targets: 1 };
        let mut pool = Pool::new(Region::on_demand(32 << 20).unwrap(), accounts);
        let id = WorkId::new(0, 1);
        let queue = SendQueue {
            slots: Slots::new(Region::on_demand(1 << 20).unwrap(), 0, Plan::MAX_SENDS, Plan::SLOT_ALIGNMENT),
            long_bytes: 0,
            inline_bytes: 0,
            completes_in_order: true,
            path: DataPath::Direct(PoolKey { region: pool.span().region(), key: 0 }),
        };
        let mut outbound = Outbound::new(id, queue);
        while outbound.has_room(1, 0) {
            let buffer = pool.take(Want { bytes: 512, payer: Payer::default(), arriving: false }).unwrap();
            outbound.write(Data::new(buffer, 512), Remote::default());
            let posted = outbound.staged.pop().unwrap();
            outbound.complete(WorkId(posted.id), Time::ZERO);
        }
        assert!(outbound.is_idle());
        assert_eq!(outbound.issued, u64::from(Plan::MAX_SENDS));
        assert!(outbound.next_fetched(&mut pool).is_none());
        assert!(outbound.has_room(Plan::MAX_SENDS, 0));
    }
}
