//! The chunks that a job has been given before it can use them.

use std::ops::Range;

use tiderace_reactor::{Buffer, DiskOp};

use crate::requests::{List, Requests};

/// They are filed among the requests, which have an entry for each buffer, so a job needs no room for them.
#[derive(Default)]
pub(super) struct Shelf(List);

impl Shelf {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn put(&mut self, requests: &mut Requests, bytes: Range<u64>, buffer: Buffer) {
        let len = u32::try_from(bytes.end - bytes.start).expect("a chunk fits its buffer");
        let id = requests.file(DiskOp::Read { offset: bytes.start, skip: 0, len }, buffer);
        self.0.push(requests, id);
    }

    /// The chunk that starts at `offset`.
    pub fn take(&mut self, requests: &mut Requests, offset: u64) -> Option<Buffer> {
        let mut found = None;
        self.0.retain(requests, |requests, id| {
            let is_other = requests[id].op.bytes().start != offset;
            if !is_other {
                found = Some(requests.remove(id).buffer);
            }
            is_other
        });
        found
    }

    /// The chunk that has been there longest, with its length.
    #[inline]
    pub fn take_first(&mut self, requests: &mut Requests) -> Option<(Buffer, u32)> {
        let id = self.0.pop(requests)?;
        let chunk = requests.remove(id);
        let DiskOp::Read { len, .. } = chunk.op else { unreachable!("`put` files each chunk as a read") };
        Some((chunk.buffer, len))
    }
}
