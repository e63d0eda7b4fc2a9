//! A core's disk requests, and lists of them that need no memory of their own.
//!
//! Every request carries a pool buffer, even a flush, and is filed under that buffer's index. So the table cannot
//! fill up, and a volume's share of the pool is also its share of the table.

use std::ops::{Index, IndexMut};

use tiderace_reactor::{Buffer, DiskOp, Time, wide};

use crate::CommandHandle;
use crate::claims::Claim;
use crate::merge::Merge;

pub(crate) struct Request {
    /// `None` once its command is gone: the request is then an orphan, which only the disk can end.
    pub handle: Option<CommandHandle>,
    pub volume: u16,
    pub op: DiskOp,
    /// For a write that has yet to read what it replaces.
    pub merge: Option<Merge>,
    /// Bytes that the disk has read or written so far.
    pub moved: u32,
    /// `None` while the disk has it.
    pub buffer: Option<Buffer>,
    pub claim: Option<Claim>,
    /// Its place in the order of writes, drawn while it had to wait for a claim.
    pub number: u64,
    pub retries: u8,
    /// When it was queued, and when it entered the disk.
    pub queued: std::ops::Range<Time>,
    next: Option<u32>,
}

pub(crate) struct Requests(Vec<Request>);

impl Requests {
    pub fn new(buffers: u32) -> Self {
        let vacant = || Request {
            handle: None,
            volume: 0,
            op: DiskOp::Flush,
            merge: None,
            moved: 0,
            buffer: None,
            claim: None,
            number: 0,
            retries: 0,
            queued: Time::ZERO..Time::ZERO,
            next: None,
        };
        Self((0..buffers).map(|_| vacant()).collect())
    }

    pub fn insert(
        &mut self,
        handle: CommandHandle,
        volume: u16,
        op: DiskOp,
        merge: Option<Merge>,
        buffer: Buffer,
    ) -> u32 {
        let index = buffer.index();
        self[index] = Request {
            handle: Some(handle),
            volume,
            op,
            merge,
            moved: 0,
            buffer: Some(buffer),
            claim: None,
            number: 0,
            retries: 0,
            queued: Time::ZERO..Time::ZERO,
            next: None,
        };
        index
    }
}

impl Index<u32> for Requests {
    type Output = Request;

    fn index(&self, index: u32) -> &Request {
        &self.0[wide(index)]
    }
}

impl IndexMut<u32> for Requests {
    fn index_mut(&mut self, index: u32) -> &mut Request {
        &mut self.0[wide(index)]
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
        std::iter::successors(self.front(), |&index| requests[index].next).map(|index| &requests[index])
    }

    pub fn front(&self) -> Option<u32> {
        self.ends.map(|(front, _)| front)
    }

    pub fn push(&mut self, requests: &mut Requests, index: u32) {
        requests[index].next = None;
        if let Some((_, back)) = self.ends {
            requests[back].next = Some(index);
        }
        self.ends = Some((self.front().unwrap_or(index), index));
    }

    pub fn pop(&mut self, requests: &Requests) -> Option<u32> {
        let (front, back) = self.ends?;
        self.ends = requests[front].next.map(|next| (next, back));
        Some(front)
    }

    /// Keeps, in order, the requests for which `keep` holds. It may put the others in another list.
    pub fn retain(&mut self, requests: &mut Requests, mut keep: impl FnMut(&mut Requests, u32) -> bool) {
        let mut all = std::mem::take(self);
        while let Some(index) = all.pop(requests) {
            if keep(requests, index) {
                self.push(requests, index);
            }
        }
    }
}
