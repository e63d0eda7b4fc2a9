//! The requests that one core has in one disk. They end in any order, so the list is linked both ways.

use crate::requests::Requests;

/// A request's neighbours in the list.
#[derive(Clone, Copy)]
pub(crate) struct Links {
    newer: Option<u32>,
    older: Option<u32>,
}

impl Links {
    pub const NONE: Self = Self { newer: None, older: None };
}

#[derive(Default)]
pub(crate) struct InDisk {
    newest: Option<u32>,
    len: usize,
}

impl InDisk {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn insert(&mut self, requests: &mut Requests, id: u32) {
        requests[id].in_disk = Links { newer: None, older: self.newest };
        if let Some(older) = self.newest {
            requests[older].in_disk.newer = Some(id);
        }
        self.newest = Some(id);
        self.len += 1;
    }

    /// For a request that is in the list.
    pub fn remove(&mut self, requests: &mut Requests, id: u32) {
        let Links { newer, older } = requests[id].in_disk;
        match newer {
            Some(newer) => requests[newer].in_disk.older = older,
            None => self.newest = older,
        }
        if let Some(older) = older {
            requests[older].in_disk.newer = newer;
        }
        self.len -= 1;
    }

    /// The request after this one, or with `None` the first.
    pub fn after(&self, requests: &Requests, id: Option<u32>) -> Option<u32> {
        id.map_or(self.newest, |id| requests[id].in_disk.older)
    }

    pub fn ids(&self, requests: &Requests) -> impl Iterator<Item = u32> {
        std::iter::successors(self.newest, |&id| self.after(requests, Some(id)))
    }
}
