//! Where each volume's reservations are stored.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tiderace_config as config;
use uuid::Uuid;

use super::KernelDisks;
use crate::lock;
use crate::state::{ReservationFiles, StateError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    StateFolder,
    /// In the volume's folder, in the pool with this `dir`.
    Pool {
        dir: PathBuf,
        volume: String,
    },
    /// In its image's record.
    Ceph,
    /// It is in a pool and is not open, so another process may be serving it.
    Closed,
}

impl KernelDisks {
    pub(crate) fn home_of(&self, volume: Uuid) -> Option<Arc<Mutex<Home>>> {
        lock(&self.served).homes.get(&volume).cloned()
    }

    /// Runs `visit` on the files that hold the reservations of a volume with this home.
    pub(crate) fn with_reservation_files<T>(
        &self,
        home: &Home,
        visit: impl FnOnce(&ReservationFiles) -> Result<T, StateError>,
    ) -> Result<T, String> {
        let outcome = match home {
            Home::StateFolder => visit(&lock(&self.reservations)),
            Home::Pool { dir, volume } => {
                let pool = self.pools.get(dir)?;
                visit(&ReservationFiles::in_pool(&config::folder_in_pool(&pool.dir, volume)))
            }
            Home::Ceph | Home::Closed => return Err("the volume is offline".into()),
        };
        outcome.map_err(|error| error.to_string())
    }
}
