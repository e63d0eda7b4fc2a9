//! Live changes of volumes and LUN maps.

use tiderace_config::{self as config, Facts, Source};
use tiderace_engine::control::{NextVolume, Revision, VolumeSetup};

use super::{World, new_ledger, parse};

impl World {
    /// Does what `tiderace apply --force` does. Volumes may come and go, but those that stay must stay as they are.
    ///
    /// Hosts that exist go on believing in the LUNs that they know.
    pub fn apply(&mut self, text: &str) {
        let (config, now) = (parse(text), self.now());
        let inventory = self.target.control.inventory().expect("the target is not stopping");
        let sizes = inventory.volumes.iter().map(|(_, it)| (Default::default(), it.info.geometry.bytes()));
        let plan = config::plan(self.config(), &config, &Facts { volumes: sizes.collect(), ..Facts::default() });
        let mut vacant_slots = inventory.vacant_slots.iter().copied();
        let (mut volumes, mut volume_disks) = (Vec::new(), Vec::new());
        for (settings, source) in config.volumes.iter().zip(&plan.volumes) {
            if let Source::Kept(old) = *source {
                volumes.push((inventory.volumes[old].0, NextVolume::Kept { reshaped: None, reopens: false }));
                volume_disks.push(self.volume_disks[old]);
            } else {
                let (slot, disk) = (vacant_slots.next().expect("slots are many"), self.ledgers.len());
                let volume = self.target.add_volume(slot, disk, settings);
                volumes.push((slot, NextVolume::New(VolumeSetup::new(volume))));
                volume_disks.push(disk);
                self.ledgers.push(new_ledger(disk, settings));
            }
        }
        for host in &mut self.hosts {
            host.config_changed(&config, &volume_disks);
        }
        self.volume_disks = volume_disks;
        self.history.extend(plan.steps.iter().map(|step| (now, format!("{} {}", step.action, step.text))));
        self.target.control.prepare_revision(&config).expect("the listeners do not clash");
        let revision = Revision {
            port_ids: super::target::port_ids(&config),
            config: config.into(),
            volumes,
            targets: plan.targets,
        };
        self.target.control.revise(revision, now);
        self.nudge_control();
    }
}
