//! Moves a local volume into Ceph while it is served.

use std::sync::Arc;

use tiderace_bdev::backends::rbd::RbdTransfer;
use tiderace_bdev::copier::{Copier, CopyError, Gate, Goal, Next};
use tiderace_bdev::{Reservations, Volume};
use tiderace_config::{self as config, Backing, CephPool, RbdImage, check_name_in_pool};
use tiderace_group::{Pending, Record};
use tiderace_reactor::{Clock, Doorbell, MonotonicClock};
use uuid::Uuid;

use super::{CephVolume, wait_for_ceph};
use crate::ceph::{Ceph, change_to};
use crate::fan_out::fan_out;
use crate::runtime::error::CallError;
use crate::runtime::jobs::copying::{Original, Progress, WRITES_WAIT_AT_MOST, cannot_read, has_gone, sleep};
use crate::runtime::jobs::moves::{Destined, Switched};
use crate::runtime::jobs::{Job, Jobs, Result, exists};
use crate::runtime::manage::{NewDisk, Outcome};

struct ImageCopy {
    ceph: Ceph,
    /// As it is to be.
    volume: CephVolume,
    copier: Copier,
    transfer: RbdTransfer,
    progress: Arc<Progress>,
    bell: Arc<Doorbell>,
    clock: MonotonicClock,
}

impl Destined for ImageCopy {
    type Placed = ();

    fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    fn is_caught_up(&self) -> bool {
        self.copier.is_caught_up()
    }

    fn step(&mut self) -> Result<bool> {
        self.bell.set_asleep(false);
        let next = self.copier.step(&mut self.transfer, self.clock.now());
        self.progress.count_step();
        let name = &self.volume.settings.name;
        match next {
            Ok(Next::At(due)) => sleep(&self.bell, &self.progress.gate, due.since(self.clock.now())),
            Ok(Next::AtOnce) => {}
            Ok(Next::Complete) => return Ok(true),
            Err(CopyError::Abandoned) => return Err(has_gone(name)),
            Err(CopyError::Io(error)) => {
                return Err(CallError::refused(format!(
                    "cannot copy {name} into Ceph: {error}; check its disk, and `ceph status`"
                )));
            }
        }
        Ok(false)
    }

    /// A write to Ceph is durable when it has ended.
    fn sync(&mut self) -> Result<()> {
        self.transfer.check_source().map_err(|error| cannot_read(&self.volume.settings.name, &error))
    }

    fn finish(mut self, reservations: &Reservations) -> Result<(NewDisk, ())> {
        while !self.step()? {}
        self.sync()?;
        let Self { ceph, volume: CephVolume { config, settings, .. }, transfer, .. } = self;
        drop(transfer);
        let mut found = ceph.find_volume(&config, &settings)?;
        found.update(|record| {
            let identity = tiderace_bdev::Identity(record.uuid.into_bytes());
            record.pending = Some(Pending::Moved);
            record.reservations = Some(change_to(identity, reservations));
        })?;
        Ok((NewDisk::Image(ceph.serve(&config, &settings, found)?.0.into()), ()))
    }
}

impl Jobs {
    pub(in crate::runtime::jobs) fn move_to_ceph(
        &self,
        job: &Job,
        settings: &config::Volume,
        pool: &CephPool,
        bytes_per_second: Option<u64>,
    ) -> Result<Outcome> {
        let name = &settings.name;
        self.check_move_to_ceph(settings, pool)?;
        let old_pool = self.pool_to_leave(settings)?;
        let served = self.open_disk(name)?;
        let moves =
            old_pool.as_ref().map(|pool| pool.image(name)).transpose()?.flatten().map_or(0, |it| it.record.moves) + 1;
        let rbd = RbdImage {
            pool: pool.name.clone(),
            image: name.to_ascii_lowercase(),
            is_named: false,
            snapshot: None,
            bytes: None,
        };
        let arriving = config::Volume { backing: Backing::Rbd(rbd), ..settings.clone() };
        let volume = || CephVolume::of(&self.config(), &arriving).expect("its pool is in Ceph");

        wait_for_ceph(job);
        let uuid = Uuid::from_bytes(served.info.identity.0);
        self.make_image_for(&served, &volume(), moves)?;
        let rate = bytes_per_second.or(pool.copy_bytes_per_second);
        let switched = self.begin_copy(settings, &served, volume(), rate).and_then(|copy| {
            self.copy_and_switch(job, settings, &served, (&pool.name, pool.access.as_dir()), moves, copy)
        });
        let Switched { made, installed, placed: () } = switched.inspect_err(|_| {
            self.ceph().await_closing(uuid);
            // One that stays is never served, and the next move replaces it.
            if let Some(found) = self.image_of(&volume()).ok().filter(|_| self.in_ceph(name).is_none()) {
                _ = self.delete_image(found, &volume().rbd);
            }
        })?;
        self.end_move(job, (settings, old_pool), (made, installed), &pool.name, || {
            let jobs = self.clone();
            let confirm = move |volume| Ok::<_, CallError>(jobs.image_of(&volume)?.confirm_move()?);
            let answer = fan_out("confirm", vec![volume()], WRITES_WAIT_AT_MOST, confirm).pop().flatten();
            answer.ok_or("Ceph does not answer")?.map_err(|error| error.message)
        })
    }

    fn check_move_to_ceph(&self, settings: &config::Volume, pool: &CephPool) -> Result<()> {
        let name = &settings.name;
        self.check_can_move(settings, &pool.name)?;
        check_name_in_pool(name).map_err(CallError::refused)?;
        if settings.is_reserved() {
            return Err(CallError::refused(format!(
                "Ceph reserves no space for an image; take reserve out of volume {name} first"
            )));
        }
        // Its name would no longer lead to them.
        self.check_has_no_snapshots(name)
    }

    /// In place of what an earlier move of this very disk has left.
    fn make_image_for(&self, served: &Volume, volume: &CephVolume, moves: u64) -> Result<()> {
        let CephVolume { config, rbd, .. } = volume;
        let geometry = served.info.geometry;
        let uuid = Uuid::from_bytes(served.info.identity.0);
        let taken = || {
            exists(format!(
                "pool {} has an image {} already; rename it with `rbd mv`, or delete it",
                rbd.pool, rbd.image
            ))
        };
        match self.ceph().find(config, rbd, geometry.block_size) {
            Ok(Some(left)) if left.record.uuid == uuid && left.record.pending.is_some() => {
                self.delete_image(left, rbd)?
            }
            Ok(Some(_)) | Err(crate::ceph::CephError::Exists(_)) => return Err(taken()),
            outcome => drop(outcome?),
        }
        let record = Record {
            physical_block_size: geometry.physical_block_size,
            moves,
            pending: Some(Pending::Copying),
            holder: Some(self.ceph().holder(&*self.ceph().client(config, &rbd.pool)?, None)),
            ..Record::new(uuid, geometry.block_size, geometry.bytes())
        };
        let made =
            self.ceph().create(config, rbd, record, |client| client.create_image(&rbd.image, geometry.bytes()))?;
        made.map(drop).ok_or_else(taken)
    }

    fn begin_copy(
        &self,
        settings: &config::Volume,
        served: &Volume,
        volume: CephVolume,
        rate: Option<u64>,
    ) -> Result<ImageCopy> {
        let Original { source, .. } = Original::of_volume(settings, served)?;
        let image = self.image_of(&volume)?.open_for_job()?;
        let bell = Doorbell::new().map_err(CallError::refused)?;
        let gate = Gate::new(Goal::Latest, source.bytes(), 0, bell.clone());
        Ok(ImageCopy {
            ceph: self.ceph().clone(),
            volume,
            copier: Copier::new(gate.clone(), rate),
            transfer: RbdTransfer { source, image },
            progress: Arc::new(Progress::new(gate)),
            bell,
            clock: MonotonicClock::start(),
        })
    }
}
