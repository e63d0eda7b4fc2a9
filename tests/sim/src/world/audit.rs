//! What must hold once the faults have stopped and the hosts have left.

use std::time::Duration;

use tiderace_engine::status::Status;

use super::World;
use crate::Resources;

/// Between two looks at the status.
const LOOK_EVERY: Duration = Duration::from_millis(200);

impl World {
    /// Runs until `check` accepts the status. Its last complaint fails the run.
    pub fn await_status(&mut self, limit: Duration, check: impl Fn(&Self, &Status) -> Result<(), String>) -> Status {
        let deadline = self.now() + limit;
        loop {
            let status = self.status();
            let Err(complaint) = check(self, &status) else { return status };
            assert!(self.now() < deadline, "after {limit:?}, {complaint}");
            self.run_for(LOOK_EVERY.min(deadline.since(self.now())));
        }
    }

    /// Demands that the target comes to listen everywhere, and to hold nothing of any host's but what it counts as
    /// quarantined.
    pub fn await_rest(&mut self, limit: Duration) -> Status {
        let status = self.await_status(limit, |world, status| {
            is_serving(status)?;
            world.holds_only_its_own(status)
        });
        self.assert_blame_is_just(&status);
        status
    }

    /// Whether a disk's sector holds the last write that any host has sent for it.
    pub fn holds_newest_write(&mut self, volume: &str, offset: u64) -> bool {
        let index = self.target.control.config().volumes.iter().position(|other| other.name == volume);
        let contents = self.disk(volume, |disk| disk.contents_from(offset).to_vec());
        index.is_some_and(|index| self.ledgers[self.volume_disks[index]].is_newest(offset, &contents))
    }

    fn holds_only_its_own(&self, status: &Status) -> Result<(), String> {
        if let Some(connection) = status.connections.first() {
            return Err(format!("a connection is left: {connection:?}"));
        }
        let (abandoned, registrations) = self
            .machine
            .with(|machine| (machine.rdma.abandoned_qps(), machine.rdma.registrations_at_rest(status.cores.len())));
        let in_use: u32 = status.cores.iter().filter_map(|core| Some(core.pool.as_ref()?.stats.in_use)).sum();
        let quarantined = status.quarantined_buffers;
        if tiderace_reactor::wide(in_use) != quarantined || (quarantined > 0 && abandoned == 0) {
            return Err(format!("{in_use} buffers are in use, {quarantined} quarantined for {abandoned} queue pairs"));
        }
        let rdma_listeners = self.target.control.listeners().filter(|(listener, ..)| listener.scheme.is_rdma()).count();
        let expected = Resources {
            open_devices: status.devices.len(),
            completion_queues: 0,
            shared_receive_queues: 0,
            queue_pairs: abandoned,
            registrations,
            cm_ids: rdma_listeners,
            sockets: status.listeners.len() - rdma_listeners,
            disk_operations: 0,
        };
        match (self.resources(), self.blocked_removals()) {
            (held, 0) if held == expected => Ok(()),
            (held, blocked) => Err(format!("{blocked} removals wait; the target holds {held:?}, not {expected:?}")),
        }
    }

    /// A connection may be closed for a fault of its own queue pair, and never for another's.
    fn assert_blame_is_just(&self, status: &Status) {
        let closed = |cause| status.closed_connections.get(cause).map_or(0, |&count| crate::index(count));
        let (failed, lost, queue_broke) = self.machine.with(|machine| {
            let damage = &machine.rdma.damage;
            (damage.failed_qps.len(), damage.lost_receives, damage.queue_broke)
        });
        let blamed = closed("completion_error") + closed("retries_exceeded") + closed("receiver_not_ready");
        assert!(blamed <= failed, "{blamed} connections ended on a failed request, but {failed} queue pairs failed");
        let blamed = closed("card_error");
        assert!(queue_broke || blamed <= lost, "{blamed} connections ended on a card's error, but it made {lost}");
    }
}

/// A volume whose flush has failed goes on serving, and only an operator can clear that state.
fn is_serving(status: &Status) -> Result<(), String> {
    let listener = status.listeners.iter().find(|listener| listener.state != "listening");
    let device = status.devices.iter().find(|device| device.state != "ready");
    let volume = status.volumes.iter().find(|volume| !matches!(volume.state, "online" | "flush_failed"));
    match (listener, device, volume) {
        (None, None, None) => Ok(()),
        _ => Err(format!("not all is serving: {listener:?} {device:?} {volume:?}")),
    }
}
