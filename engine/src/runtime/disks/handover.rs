//! What is known of the served disks passes to the next process, in an upgrade.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{Presence, Tripwire};
use tiderace_config::{self as config, Config};
use tiderace_handover::{BlockDevice, Place};
use uuid::Uuid;

use super::{Home, KernelDisks, Known};
use crate::fan_out::fan_out;
use crate::lock;

const ANSWERED_WITHIN: Duration = Duration::from_secs(5);

impl Known {
    fn place(&self, config: &Config) -> Place {
        let pool = config.pools.iter().find(|pool| Some(&pool.dir) == self.pool_dir.as_ref());
        Place {
            is_new: self.is_new,
            pool: pool.map(|pool| pool.name.clone()),
            file_system: self.file_system,
            block_device: self
                .presence
                .clone()
                .map(|Presence { device, sequence }| BlockDevice { number: device, diskseq: sequence }),
            has_only_a_name: self.has_only_a_name,
        }
    }

    pub fn inherited(
        settings: &config::Volume,
        uuid: Uuid,
        place: &Place,
        is_open: bool,
        tripwire: Option<Tripwire>,
        config: &Config,
    ) -> Self {
        let known = Self {
            is_new: place.is_new,
            pool_dir: place.pool.as_ref().and_then(|name| config.pool(name)).map(|pool| pool.dir.clone()),
            presence: place
                .block_device
                .as_ref()
                .map(|it| Presence { device: it.number, sequence: it.diskseq.clone() }),
            file_system: place.file_system,
            has_only_a_name: place.has_only_a_name,
            tripwire: tripwire.map(Arc::new),
            ..Self::new(settings, uuid)
        };
        if let Some(dir) = known.pool_dir.clone().filter(|_| is_open) {
            *lock(&known.home) = Home::Pool { dir, volume: settings.name.clone() };
        }
        known
    }
}

impl KernelDisks {
    /// Those of the config's volumes, in its order.
    pub(crate) fn places(&self, config: &Config) -> Vec<Place> {
        let served = lock(&self.served);
        let by_name: HashMap<&str, &Known> =
            served.known.values().map(|known| (known.settings.name.as_str(), known)).collect();
        config
            .volumes
            .iter()
            .map(|volume| by_name.get(volume.name.as_str()).map(|known| known.place(config)).unwrap_or_default())
            .collect()
    }

    /// Saves the state folder, for the next process to read. Gives its lock.
    pub(crate) fn offer_state(&self) -> Result<File, String> {
        let save = |disks: Self| disks.state().offer().map_err(|error| error.to_string());
        let answer = fan_out("state", vec![self.clone()], ANSWERED_WITHIN, save).pop().flatten();
        answer.unwrap_or_else(|| Err("the state folder does not answer; check its disk".into()))
    }

    /// For when the next process has set tripwires of its own, which know nothing of what came before.
    pub(crate) fn check_tripwires(&self) -> Result<(), String> {
        let wire_of = |known: &Known| Some((known.settings.name.clone(), known.tripwire.clone()?));
        let (names, wires): (Vec<_>, Vec<_>) = lock(&self.served).known.values().filter_map(wire_of).unzip();
        let answers = fan_out("tripwire", wires, ANSWERED_WITHIN, |wire| wire.is_tripped());
        match names.iter().zip(answers).find(|(_, is_tripped)| *is_tripped != Some(false)) {
            Some((name, _)) => Err(format!("the file of volume {name} has just been cut short; see `tiderace status`")),
            None => Ok(()),
        }
    }
}
