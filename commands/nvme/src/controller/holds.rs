//! Keeps a host off an NSID that it knows as another disk, until it has rediscovered that namespace.
//!
//! Linux goes on sending I/O while it scans, and writes its dirty pages while it removes a namespace whose identifiers
//! have changed. So the NSID is left out of one scan, and announced again. Scans run one at a time, so by the next one
//! the old device is gone. A host that takes no notices, or has no I/O queue yet, need only identify the namespace.

use super::{Change, Controller};
use crate::{Namespace, Namespaces};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// The host may still have its old device.
    Unaware,
    /// It has read a list of namespaces without this one.
    LeftOut,
}

impl Controller {
    /// Holds the chosen namespaces. Tell the queues of [`Self::usable_namespaces`] afterwards.
    pub fn hold(&mut self, chosen: impl Fn(Namespace) -> bool) {
        for namespace in self.namespaces.iter().filter(|&namespace| chosen(namespace)) {
            self.holds.entry(namespace.id).or_insert(Hold::Unaware);
        }
    }

    /// Each namespace, with whether it is held.
    pub fn holds(&self) -> impl Iterator<Item = (Namespace, bool)> {
        self.namespaces.iter().map(|namespace| (namespace, self.holds.contains_key(&namespace.id)))
    }

    /// Those that take I/O.
    pub fn usable_namespaces(&self) -> Namespaces {
        if self.holds.is_empty() {
            return self.namespaces.clone();
        }
        let usable = self.holds().filter(|(_, is_held)| !is_held).map(|(namespace, _)| namespace);
        self.namespaces.successor(usable.collect()).unwrap_or_else(|| self.namespaces.clone())
    }

    fn scans_during_io(&self) -> bool {
        self.takes_namespace_notices() && self.open_queues > 0
    }

    /// The host has asked what this namespace is.
    pub(super) fn identified(&mut self, id: u32) {
        if !self.scans_during_io() && self.holds.contains_key(&id) {
            self.holds.remove(&id);
            self.changes.push(Change::Rediscovered(vec![id]));
        }
    }

    /// The first `most` active NSIDs above `after`, for a host that is about to be sent them.
    pub(super) fn list_namespaces(
        &mut self,
        after: u32,
        most: usize,
        is_active: impl Fn(Namespace) -> bool,
    ) -> Vec<u32> {
        let mut listed = Vec::new();
        let mut left_out = Vec::new();
        let mut rediscovered = Vec::new();
        for Namespace { id, .. } in
            self.namespaces.iter().filter(|&namespace| namespace.id > after && is_active(namespace))
        {
            if listed.len() == most {
                break;
            }
            match self.holds.get(&id) {
                None => listed.push(id),
                Some(Hold::Unaware) if self.scans_during_io() => left_out.push(id),
                Some(Hold::Unaware) => listed.push(id),
                Some(Hold::LeftOut) => {
                    listed.push(id);
                    rediscovered.push(id);
                }
            }
        }
        self.holds.extend(left_out.iter().map(|&id| (id, Hold::LeftOut)));
        self.announce(&left_out);
        for id in &rediscovered {
            self.holds.remove(id);
        }
        if !rediscovered.is_empty() {
            self.changes.push(Change::Rediscovered(rediscovered));
        }
        listed
    }
}
