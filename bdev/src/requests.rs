//! A core's requests to its volumes, and lists of them that need no memory of their own.
//!
//! A request's id is its place in the table. Every request carries a pool buffer, even a flush. So the table cannot fill
//! up, and a volume's share of the pool is also its share of the table.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use tiderace_reactor::{Buffer, DiskOp, Errno, Time, wide};

use crate::CommandHandle;
use crate::in_disk::Links;
use crate::merge::Merge;
use crate::range_locks::RangeLock;

pub(crate) struct Request {
    /// `None` once its command is gone: the request is then an orphan, which only the disk can end.
    pub handle: Option<CommandHandle>,
    pub volume: u16,
    pub op: DiskOp,
    /// For a write that has yet to read what it replaces.
    pub merge: Option<Merge>,
    /// See [`crate::backends::BlockRequest::is_continued`].
    pub is_continued: bool,
    /// Bytes that the disk has read or written so far.
    pub moved: u32,
    /// `None` while the disk has it.
    pub buffer: Option<Buffer>,
    pub lock: Option<RangeLock>,
    /// Its place in the order of writes, drawn while it had to wait for a lock's slot.
    pub number: u64,
    pub retries: u8,
    pub retried_after: Option<Errno>,
    pub queued_at: Time,
    /// How long it waited to enter the disk.
    pub queued_for: Duration,
    /// For a write that waits to enter RAM: another connection's write to its blocks from then on takes its place.
    pub yields_from: Time,
    pub in_disk: Links,
    next: Option<u32>,
}

impl Request {
    const VACANT: Self = Self {
        handle: None,
        volume: 0,
        op: DiskOp::Flush,
        merge: None,
        is_continued: false,
        moved: 0,
        buffer: None,
        lock: None,
        number: 0,
        retries: 0,
        retried_after: None,
        queued_at: Time::ZERO,
        queued_for: Duration::ZERO,
        yields_from: Time::NEVER,
        in_disk: Links::NONE,
        next: None,
    };
}

/// What is left of a request that has been taken out of the table.
pub(crate) struct Removed {
    pub handle: Option<CommandHandle>,
    pub op: DiskOp,
    pub buffer: Buffer,
    pub queued_for: Duration,
}

pub(crate) struct Requests {
    table: Vec<Request>,
    /// A stack, so that the entry used next is the one still in the cache.
    vacant: Vec<u32>,
}

impl Requests {
    pub fn new(buffers: u32) -> Self {
        Self { table: (0..buffers).map(|_| Request::VACANT).collect(), vacant: (0..buffers).rev().collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.vacant.len() == self.table.len()
    }

    /// Gives the request's id.
    pub fn insert(
        &mut self,
        handle: CommandHandle,
        volume: u16,
        op: DiskOp,
        merge: Option<Merge>,
        buffer: Buffer,
    ) -> u32 {
        let id = self.vacant.pop().expect("there is an entry for each buffer");
        self[id] = Request { handle: Some(handle), volume, op, merge, buffer: Some(buffer), ..Request::VACANT };
        id
    }

    /// Gives the id of an entry that only keeps `buffer` for a while, and goes to no volume.
    pub fn file(&mut self, op: DiskOp, buffer: Buffer) -> u32 {
        let id = self.vacant.pop().expect("there is an entry for each buffer");
        self[id] = Request { op, buffer: Some(buffer), ..Request::VACANT };
        id
    }

    /// For a request that is in no disk and no list, and has released its lock.
    pub fn remove(&mut self, id: u32) -> Removed {
        self.vacant.push(id);
        let request = &mut self[id];
        let buffer = request.buffer.take().expect("a request outside the disk holds its buffer");
        Removed { handle: request.handle.take(), op: request.op, buffer, queued_for: request.queued_for }
    }
}

impl Index<u32> for Requests {
    type Output = Request;

    fn index(&self, id: u32) -> &Request {
        &self.table[wide(id)]
    }
}

impl IndexMut<u32> for Requests {
    fn index_mut(&mut self, id: u32) -> &mut Request {
        &mut self.table[wide(id)]
    }
}

/// First in, first out. A request is in one list at most.
#[derive(Default)]
pub(crate) struct List {
    ends: Option<(u32, u32)>,
}

impl List {
    pub fn is_empty(&self) -> bool {
        self.ends.is_none()
    }

    pub fn iter<'a>(&self, requests: &'a Requests) -> impl Iterator<Item = &'a Request> {
        std::iter::successors(self.front(), |&id| requests[id].next).map(|id| &requests[id])
    }

    pub fn front(&self) -> Option<u32> {
        self.ends.map(|(front, _)| front)
    }

    pub fn push(&mut self, requests: &mut Requests, id: u32) {
        requests[id].next = None;
        if let Some((_, back)) = self.ends {
            requests[back].next = Some(id);
        }
        self.ends = Some((self.front().unwrap_or(id), id));
    }

    pub fn pop(&mut self, requests: &Requests) -> Option<u32> {
        let (front, back) = self.ends?;
        self.ends = requests[front].next.map(|next| (next, back));
        Some(front)
    }

    /// Keeps, in order, the requests for which `keep` holds. It may put the others in another list.
    pub fn retain(&mut self, requests: &mut Requests, mut keep: impl FnMut(&mut Requests, u32) -> bool) {
        let mut all = std::mem::take(self);
        while let Some(id) = all.pop(requests) {
            if keep(requests, id) {
                self.push(requests, id);
            }
        }
    }
}
