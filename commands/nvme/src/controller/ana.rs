//! Asymmetric namespace access (ANA). Each namespace is a group of its own, whose ID is the NSID.

use tiderace_bdev::PathState;
use tiderace_reactor::{narrow, wide};
use zerocopy::{FromZeros, IntoBytes};

use super::{Controller, Subsystem};
use crate::Namespaces;
use crate::wire::logs::{AnaGroup, AnaHeader};

/// With its one NSID.
const GROUP_BYTES: usize = size_of::<AnaGroup>() + size_of::<u32>();

/// Hosts read the whole log at this size, so it is not the most that any target could have.
pub(super) fn most_namespaces(namespaces: &Namespaces) -> u32 {
    narrow(namespaces.iter().count() + 1).next_multiple_of(256)
}

impl Controller {
    pub(super) fn ana_log(&self, groups_only: bool, all: &impl Subsystem) -> Vec<u8> {
        let mut header = AnaHeader::new_zeroed();
        header.change_count.set(u64::from(self.ana_changes));
        header.group_count.set(u16::try_from(self.namespaces.iter().count()).unwrap_or(u16::MAX));
        let mut page = header.as_bytes().to_vec();
        for namespace in self.namespaces.iter() {
            let policy = all.policy(namespace.volume);
            let mut group = AnaGroup::new_zeroed();
            group.anagrpid.set(namespace.id);
            group.nsid_count.set(if groups_only { 0 } else { 1 });
            group.change_count = header.change_count;
            group.state = match policy.path(self.namespaces.caller().port) {
                // The host then keeps this namespace's commands back, and its queues free for the others.
                _ if policy.awaited => AnaGroup::INACCESSIBLE,
                PathState::Optimized => AnaGroup::OPTIMIZED,
                PathState::NonOptimized => AnaGroup::NON_OPTIMIZED,
                PathState::Standby | PathState::Unavailable => AnaGroup::INACCESSIBLE,
            };
            page.extend_from_slice(group.as_bytes());
            if !groups_only {
                page.extend_from_slice(&namespace.id.to_le_bytes());
            }
        }
        page.resize(size_of::<AnaHeader>() + wide(self.most_namespaces) * GROUP_BYTES, 0);
        page
    }
}
