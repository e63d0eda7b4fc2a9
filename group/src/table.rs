//! A group's members, and which of them should serve each volume.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Names are in lower case. Any member changes it, by compare-and-swap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// The client that made it, which tells it from any other table.
    pub id: String,
    /// Counts its changes.
    pub epoch: u64,
    /// By gateway.
    pub members: BTreeMap<String, Member>,
    /// Of the config that the volumes and the drains are from.
    pub generation: u64,
    pub drained: BTreeSet<String>,
    /// By volume. `None` while there is no member.
    pub owners: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// As for [`crate::Holder`].
    pub client: String,
    pub seat: String,
    /// The epoch of the first table that had it.
    pub joined: u64,
}

/// One gateway's time in a group, from its joining until it leaves or is expelled.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Membership {
    pub table: String,
    pub gateway: String,
    pub joined: u64,
}

impl Table {
    pub fn object(group: &str) -> String {
        format!("tiderace.group.{group}.table")
    }

    pub fn owner(&self, volume: &str) -> Option<&str> {
        self.owners.get(volume)?.as_deref()
    }

    /// A table from before the membership began cannot tell, and says no.
    pub fn has_ended(&self, Membership { table, gateway, joined }: &Membership) -> bool {
        let is_member = self.members.get(gateway).is_some_and(|member| member.joined == *joined);
        *table == self.id && self.epoch >= *joined && !is_member
    }
}
