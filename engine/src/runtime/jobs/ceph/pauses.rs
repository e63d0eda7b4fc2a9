//! Holds volumes' I/O while RBD takes their snapshots one by one, so that all are of one instant.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use tiderace_bdev::copier::{Gate, Goal};
use tiderace_reactor::Doorbell;
use uuid::Uuid;

use crate::lock;
use crate::runtime::error::CallError;
use crate::runtime::jobs::copying::{Installed, WRITES_WAIT_AT_MOST, pause};
use crate::runtime::jobs::{Jobs, Result};

pub(crate) struct Paused {
    volume: String,
    /// It is abandoned if the volume is closed.
    gate: Arc<Gate>,
    _installed: Vec<Installed>,
}

/// By the id that their job has chosen, on whichever gateway that runs.
pub(crate) type Pauses = Arc<Mutex<HashMap<Uuid, Vec<Paused>>>>;

impl Jobs {
    fn pause_volume(&self, name: &str, deadline: Instant) -> Result<Paused> {
        let gate = Gate::new(Goal::Latest, 0, 0, Doorbell::new().map_err(CallError::refused)?);
        let installed = self.install(vec![(self.open_disk(name)?, gate.clone())])?;
        pause(&self.handle, &gate, name, deadline)?;
        Ok(Paused { volume: name.into(), gate, _installed: installed })
    }

    /// Gives those of the volumes that are served here, and are paused now. That ends by itself after some seconds.
    pub(crate) fn pause_for_snapshot(&self, id: Uuid, volumes: &[String]) -> Vec<String> {
        let deadline = Instant::now() + WRITES_WAIT_AT_MOST;
        let paused = Vec::from_iter(volumes.iter().filter_map(|name| self.pause_volume(name, deadline).ok()));
        let names = paused.iter().map(|paused| paused.volume.clone()).collect();
        lock(&self.pauses).insert(id, paused);
        let jobs = self.clone();
        let expire = move || {
            thread::sleep(deadline.saturating_duration_since(Instant::now()));
            jobs.resume_after_snapshot(id);
        };
        if thread::Builder::new().name("pause".into()).spawn(expire).is_err() {
            self.resume_after_snapshot(id);
        }
        names
    }

    /// Gives the volumes that have been paused until now.
    pub(crate) fn resume_after_snapshot(&self, id: Uuid) -> Vec<String> {
        let paused = lock(&self.pauses).remove(&id).unwrap_or_default();
        paused.iter().filter(|paused| !paused.gate.is_abandoned()).map(|paused| paused.volume.clone()).collect()
    }
}
