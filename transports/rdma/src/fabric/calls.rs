//! The calls into each device's driver: the lanes that they run in, and whether they return.

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_reactor::{Lane, Time};

/// A driver that is only busy returns from some call of each lane far sooner.
const HUNG_AFTER: Duration = Duration::from_secs(1);

/// Kinds of call wait apart, so that a hung one does not hold up the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Call {
    Open,
    /// Of this core's queues. A card's firmware makes several at once, which shortens a storm of connections.
    Make(usize),
    /// Apart from destroying, so that one queue pair that will not go does not keep the others running.
    Stop(usize),
    Reject,
    /// Also fetches async events, because an event points at an object that must not go meanwhile.
    Destroy,
}

impl Call {
    pub fn lane(self, device: u32) -> Lane {
        let (name, number) = match self {
            Self::Open => ("rdma-setup", 0),
            Self::Make(core) => ("rdma-setup", 1 + core as u64),
            Self::Stop(core) => ("rdma-stop", core as u64),
            Self::Reject => ("rdma-reject", 0),
            Self::Destroy => ("rdma-teardown", 0),
        };
        Lane(name, u64::from(device) << 32 | number)
    }
}

struct Backlog {
    jobs: usize,
    /// When its first job began, or one last ended.
    moved_at: Time,
}

#[derive(Default)]
pub(super) struct Calls(BTreeMap<(u32, Call), Backlog>);

impl Calls {
    pub fn begin(&mut self, device: u32, call: Call, now: Time) {
        self.0.entry((device, call)).or_insert(Backlog { jobs: 0, moved_at: now }).jobs += 1;
    }

    pub fn end(&mut self, device: u32, call: Call, now: Time) {
        if let Some(Backlog { jobs: jobs @ 2.., .. }) = self.0.remove(&(device, call)) {
            self.0.insert((device, call), Backlog { jobs: jobs - 1, moved_at: now });
        }
    }

    pub fn is_hung(&self, device: u32, now: Time) -> bool {
        let mut backlogs = self.0.range((device, Call::Open)..=(device, Call::Destroy));
        backlogs.any(|(_, backlog)| now.since(backlog.moved_at) >= HUNG_AFTER)
    }
}
