//! The real copier, stepped between the cores' turns, from one simulated disk to a new one.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_bdev::Volume;
use tiderace_bdev::copier::{Copier, CopyError, Gate, Goal, Next, Transfer};
use tiderace_engine::control::{NextVolume, Receipt, Revision};
use tiderace_reactor::Doorbell;

use super::World;
use crate::disk::open_handle;
use crate::machine::Shared;

struct DiskTransfer {
    machine: Shared,
    from: RawFd,
    to: RawFd,
    goal: Goal,
}

impl Transfer for DiskTransfer {
    fn next_data(&mut self, offset: u64) -> io::Result<u64> {
        Ok(offset)
    }

    fn copy(&mut self, bytes: Range<u64>, _: bool) -> io::Result<u64> {
        self.machine.with(|machine| {
            if self.goal == Goal::Instant && machine.disks.is_writing(self.from, &bytes) {
                machine.env.flag("a slice was copied for a snapshot while a write of it was in the disk");
            }
            machine.disks.copy(self.from, self.to, &bytes);
        });
        Ok(bytes.end - bytes.start)
    }
}

/// A copy of a volume that is under way.
pub struct Copy {
    volume: String,
    pub gate: Arc<Gate>,
    pub copier: Copier,
    /// Of its gate, or of its pause.
    pub receipt: Receipt,
    transfer: DiskTransfer,
}

impl World {
    fn open_disk(&self, volume: &str) -> Arc<Volume> {
        self.target.control.open_disk(volume).expect("the volume is online")
    }

    /// Puts a gate on the volume. Its copier may be stepped once the receipt is signed.
    pub fn begin_copy(&mut self, volume: &str, goal: Goal, bytes_per_second: Option<u64>) -> Copy {
        let open = self.open_disk(volume);
        let gate = Gate::new(goal, open.info.geometry.bytes(), 0, Doorbell::new().expect("an eventfd"));
        let to = self.machine.with(|machine| machine.disks.add(&mut machine.env, open.info.geometry));
        let receipt = self.target.control.add_gate(&open, gate.clone()).expect("the volume has no other gate");
        self.nudge_control();
        let transfer = DiskTransfer { machine: self.machine.clone(), from: self.target.disks[volume], to, goal };
        Copy { volume: volume.into(), copier: Copier::new(gate.clone(), bytes_per_second), gate, receipt, transfer }
    }

    pub fn step_copy(&mut self, copy: &mut Copy) -> Result<Next, CopyError> {
        copy.copier.step(&mut copy.transfer, self.now())
    }

    pub fn contents_of_copy(&mut self, copy: &Copy) -> Vec<u8> {
        self.machine.with(|machine| {
            machine.disks.visit(&mut machine.env, copy.transfer.to, |disk| disk.contents_from(0).to_vec())
        })
    }

    pub fn pause(&mut self, copy: &mut Copy) {
        copy.receipt = self.target.control.pause(&copy.gate, self.now()).expect("the volume has the gate");
        self.nudge_control();
    }

    pub fn end_copy(&mut self, copy: Copy) {
        self.target.control.remove_gate(&copy.gate, self.now());
        self.nudge_control();
    }

    /// Has a paused volume go on in its copy, as the end of a move does.
    pub fn switch_to_copy(&mut self, copy: Copy) {
        let config = Arc::new(self.config().clone());
        let inventory = self.target.control.inventory().expect("the target is not stopping");
        let index = config.volume_index(&copy.volume).expect("the volume is in the config");
        let (slot, old) = &inventory.volumes[index];
        let traits = self.machine.with(|machine| {
            let (descriptor, _, traits) = machine.disks.volumes.get_mut(slot).expect("the volume has a disk");
            *descriptor = copy.transfer.to;
            *traits
        });
        self.target.disks.insert(copy.volume, copy.transfer.to);
        let handle = open_handle(&self.machine, copy.transfer.to).expect("a new disk can be opened");
        let kept = |(slot, _): &(u16, _)| (*slot, NextVolume::Kept { reshaped: None, reopens: false });
        let mut volumes = Vec::from_iter(inventory.volumes.iter().map(kept));
        volumes[index].1 =
            NextVolume::Moved(Arc::new(old.moved_to(Volume::disk(old.info.identity, handle, traits, 1))));
        drop(inventory);

        self.target.control.prepare_revision(&config).expect("the listeners are the same");
        let targets = (0..config.targets.len()).map(Some).collect();
        let revision = Revision { port_ids: super::target::port_ids(&config), config, volumes, targets };
        self.target.control.revise(revision, self.now());
        self.target.control.remove_gate(&copy.gate, self.now());
        self.nudge_control();
    }
}
