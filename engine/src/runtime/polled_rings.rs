//! Sees to it that each data core has a ring for each volume that is polled.
//!
//! A ring belongs to no volume, so that of a closed one serves the next. There are only ever as many as there have
//! been polled volumes at one time.

use std::io;
use std::sync::{Arc, Mutex, Weak};

use tiderace_bdev::Volume;
use tiderace_bdev::backends::Backend;
use tiderace_reactor::{PolledRing, PolledRingSender, Span};

use super::cores::explain_no_ring;
use super::limits;
use crate::lock;

struct Core {
    sender: PolledRingSender,
    pool: Span,
}

#[derive(Default)]
struct Supply {
    cores: Vec<Core>,
    rings_per_core: usize,
    /// Those of the polled volumes. Each needs a ring until it is closed.
    backends: Vec<Weak<dyn Backend>>,
}

impl Supply {
    /// Gives every core one more ring, or none of them. Says why, if some ring has no registered pool.
    fn add_rings(&mut self) -> io::Result<Option<io::Error>> {
        let rings = self.cores.iter().map(|_| PolledRing::new()).collect::<io::Result<Vec<_>>>()?;
        let mut unregistered = None;
        for (core, mut ring) in self.cores.iter_mut().zip(rings) {
            if let Err(error) = ring.register_pool(core.pool) {
                unregistered = Some(error);
            }
            core.sender.send(ring);
        }
        self.rings_per_core += 1;
        Ok(unregistered)
    }
}

#[derive(Default)]
pub(crate) struct PolledRings(Mutex<Supply>);

impl PolledRings {
    /// For every core, before the first volume.
    pub fn add_core(&self, sender: PolledRingSender, pool: Span) {
        lock(&self.0).cores.push(Core { sender, pool });
    }

    /// For a volume that has just been opened, before any host can reach it. One that gets no rings is not polled.
    ///
    /// Gives a line for the operator if anything was fallen back from. This may wait.
    pub fn provide_for(&self, volume: &Volume) -> Option<String> {
        let backend = volume.backend().filter(|_| volume.is_polled())?;
        let mut supply = lock(&self.0);
        supply.backends.retain(|other| other.strong_count() > 0);
        if supply.backends.len() == PolledRing::MAX_PER_CORE {
            volume.stop_polling();
            return Some(format!("it is not polled, since {} other devices are", PolledRing::MAX_PER_CORE));
        }
        let has_spare = supply.backends.len() < supply.rings_per_core;
        let added = if has_spare { Ok(None) } else { supply.add_rings() };
        match added {
            Ok(unregistered) => {
                supply.backends.push(Arc::downgrade(backend));
                unregistered.map(|error| explain_unregistered(&error))
            }
            Err(error) => {
                volume.stop_polling();
                Some(format!("it is not polled: {}", explain_no_ring(&error)))
            }
        }
    }
}

fn explain_unregistered(error: &io::Error) -> String {
    format!(
        "it is polled with unregistered buffers, which is slower: {error}; each polled device locks the pools once more, \
         so raise the memlock limit from {} (ulimit -l, LimitMEMLOCK=)",
        limits::memlock()
    )
}

#[cfg(test)]
mod tests {
    use tiderace_bdev::{DiskTraits, Identity, OpenOptions};
    use tiderace_reactor::{Region, Uring};

    use super::*;

    #[test]
    fn a_closed_volumes_rings_serve_the_next_and_one_past_the_limit_is_not_polled() {
        let folder = tempfile::tempdir().unwrap();
        let region = Region::on_demand(4096).unwrap();
        let mut ring = Uring::new(1).unwrap();
        let rings = PolledRings::default();
        rings.add_core(ring.polled_ring_sender(), region.whole());
        let open = |number: usize| {
            let path = folder.path().join(number.to_string());
            let options = OpenOptions { path, block_size: 512, read_only: false, bytes: Some(4096), create: true };
            let disk = tiderace_bdev::open(&options).unwrap();
            let traits = DiskTraits { direct: true, pollable: true, ..disk.traits };
            let volume = Volume::disk(Identity([1; 16]), disk.handle, traits, 1);
            rings.provide_for(&volume);
            volume
        };

        assert!((0..20).all(|number| open(number).is_polled()));
        assert_eq!(lock(&rings.0).rings_per_core, 1);
        let mut volumes = Vec::from_iter((20..20 + PolledRing::MAX_PER_CORE).map(open));
        assert!(volumes.iter().all(Volume::is_polled));
        assert!(!open(100).is_polled());
        volumes.pop();
        assert!(open(101).is_polled());
        assert_eq!(lock(&rings.0).rings_per_core, PolledRing::MAX_PER_CORE);
    }
}
