//! Finds the image that a volume names, with its record, and makes one that is new.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::Geometry;
use tiderace_ceph::{Errno, Image, Snapshot};
use tiderace_config::{self as config, Config, RbdImage, format_size};
use tiderace_group::{Error, Pending, Rados, Record, finish, load, store, update};
use uuid::Uuid;

use super::{Ceph, CephError, Client, cannot};
use crate::state::{BLOCK_SIZES, PooledDisk};

/// Another gateway may have just made an image, and be about to write its record.
const RECORDED_WITHIN: Duration = Duration::from_secs(1);
const RECORD_POLL: Duration = Duration::from_millis(50);
const PUT_BACK: &str =
    "put the image back, set image = \"NAME\" if it was renamed, or remove the volume and add it again to start afresh";

/// An image, or one of its snapshots.
pub struct Found {
    /// For reading only. It is the image itself, also for a snapshot.
    pub image: Image,
    pub snapshot: Option<Snapshot>,
    /// The one that holds the record.
    pub object: String,
    pub record: Record,
    pub client: Arc<Client>,
}

/// As hosts know it.
pub fn geometry_of(record: &Record) -> Geometry {
    let physical_block_size = record.physical_block_size.max(record.block_size);
    Geometry { physical_block_size, granularity: physical_block_size, ..Geometry::new(record.bytes, record.block_size) }
}

/// In any letter case, where none has just this.
pub fn snapshot_named(image: &Image, name: &str) -> Result<Option<Snapshot>, CephError> {
    let all = image.snapshots().map_err(cannot("list its snapshots"))?;
    let exact = all.iter().find(|snapshot| snapshot.name == name);
    Ok(exact.or_else(|| all.iter().find(|snapshot| snapshot.name.eq_ignore_ascii_case(name))).cloned())
}

/// A snapshot's data never changes, so its identity follows from its place, whoever has taken it.
pub fn snapshot_uuid(volume: &Found, snapshot: &Snapshot) -> Uuid {
    Uuid::new_v5(
        &Uuid::NAMESPACE_URL,
        format!("rbd:{}/{}@{}", volume.client.place, volume.object, snapshot.id).as_bytes(),
    )
}

fn load_record(client: &Client, object: &str) -> Result<Option<Record>, CephError> {
    let Some(record) = finish(load::<Record>(client, object))?.map(|stored| stored.value) else { return Ok(None) };
    let physical = record.physical_block_size;
    if !BLOCK_SIZES.contains(&record.block_size) || !physical.is_power_of_two() || physical > 4096 {
        return Err(Error::Damaged { object: object.into(), cause: "it has no valid block size".into() }.into());
    }
    Ok(Some(record))
}

/// Gives the record that another has made meanwhile, if one has.
fn keep_record(client: &Client, object: &str, record: Record) -> Result<Record, CephError> {
    finish(store(client, object, record, None))?;
    load_record(client, object)?.ok_or_else(has_gone)
}

pub(super) fn has_gone() -> CephError {
    CephError::Missing("it has been deleted meanwhile".into())
}

pub fn unfinished_move() -> CephError {
    CephError::Refused(
        "its image is the copy of a move that has not ended; serve the volume from where it was, and move it again"
            .into(),
    )
}

/// The object that stays if an image of ours is renamed or deleted behind our back.
fn trace_of(image: &str) -> String {
    format!("tiderace.name.{image}")
}

fn object_of(image: &Image, name: &str, snapshot: Option<&Snapshot>) -> Result<String, CephError> {
    let old_format =
        |_| CephError::Refused(format!("image {name} is in RBD's format 1; copy it with `rbd cp`, and serve that"));
    Ok(Record::object(&image.id().map_err(old_format)?, snapshot.map(|snapshot| snapshot.id)))
}

impl Found {
    pub fn update(&mut self, edit: impl FnMut(&mut Record)) -> Result<(), CephError> {
        self.record = finish(update(&*self.client, &self.object, edit))?.ok_or_else(has_gone)?;
        Ok(())
    }

    /// Makes the copy that a move has made stay. No host may write to it before.
    pub fn confirm_move(&mut self) -> Result<(), CephError> {
        self.update(|record| _ = record.pending.take_if(|pending| *pending == Pending::Moved))
    }

    /// One of this image's snapshots. If that has no record yet, it gets one with this instant.
    pub fn into_snapshot(self, name: &str, instant: Option<Uuid>) -> Result<Option<Self>, CephError> {
        let Some(snapshot) = snapshot_named(&self.image, name)? else { return Ok(None) };
        let object = self.object_of(&snapshot)?;
        let record = match load_record(&self.client, &object)? {
            Some(record) => record,
            None => {
                let Record { block_size, physical_block_size, .. } = self.record;
                let blank = Record::new(snapshot_uuid(&self, &snapshot), block_size, snapshot.bytes);
                keep_record(&self.client, &object, Record { physical_block_size, instant, ..blank })?
            }
        };
        Ok(Some(Self { snapshot: Some(snapshot), object, record, ..self }))
    }

    pub fn object_of(&self, snapshot: &Snapshot) -> Result<String, CephError> {
        object_of(&self.image, &snapshot.name, Some(snapshot))
    }

    /// Deletes an image that nobody has open, and its record.
    pub fn delete(self, name: &str) -> Result<(), CephError> {
        let Self { image, client, object, .. } = self;
        drop(image);
        client.remove_image(name).map_err(cannot(format!("delete image {name}")))?;
        [object, trace_of(name)].iter().try_for_each(|object| {
            client.remove_object(object).map_err(cannot(format!("delete the RADOS object {object}")))
        })
    }
}

impl Ceph {
    /// `None` if the pool has nothing of this name. An image that is new to us is served in blocks of `block_size`.
    pub fn find(&self, config: &Config, rbd: &RbdImage, block_size: u32) -> Result<Option<Found>, CephError> {
        let RbdImage { pool, image: name, .. } = rbd;
        let client = self.client(config, pool)?;
        let image = match client.look_at_image(name, None) {
            Err(Errno::NOENT) => return Ok(None),
            image => image.map_err(cannot(format!("open image {name}")))?,
        };
        let object = object_of(&image, name, None)?;
        let deadline = Instant::now() + RECORDED_WITHIN;
        let record = loop {
            match load_record(&client, &object)? {
                Some(record) if record.is_ours || rbd.is_named => break record,
                None if rbd.is_named => {
                    let bytes = image.bytes().map_err(cannot(format!("measure image {name}")))?;
                    break keep_record(&client, &object, Record::new(Uuid::new_v4(), block_size, bytes))?;
                }
                None if Instant::now() < deadline => thread::sleep(RECORD_POLL),
                _ => {
                    return Err(CephError::Exists(format!(
                        "pool {pool} has an image {name} that tiderace has not made; choose another name, or set image = \
                         \"{name}\" (--image {name}) to serve that one"
                    )));
                }
            }
        };
        let snapshots = image.snapshots().map_or(0, |all| all.len());
        self.link(config, pool)?.with_figures(|figures| figures.sizes.insert(name.clone(), (record.bytes, snapshots)));
        let found = Found { image, snapshot: None, object, record, client };
        match &rbd.snapshot {
            Some(snapshot) => found.into_snapshot(snapshot, None),
            None => Ok(Some(found)),
        }
    }

    /// For a volume in Ceph.
    pub fn find_volume(&self, config: &Config, volume: &config::Volume) -> Result<Found, CephError> {
        let rbd = volume.rbd().ok_or_else(has_gone)?;
        let RbdImage { pool, image, .. } = rbd;
        self.find(config, rbd, volume.block_size)?.ok_or_else(|| {
            CephError::Missing(match rbd {
                RbdImage { snapshot: Some(_), .. } => {
                    format!("pool {pool} has no such snapshot; see `tiderace snapshot list`")
                }
                RbdImage { is_named: true, .. } => format!("pool {pool} has no image {image}; see `rbd ls`"),
                RbdImage { bytes: Some(_), .. } => format!("pool {pool} has no image {image}; {PUT_BACK}"),
                _ => format!("pool {pool} has no such volume; leave it out, or give it a size to create an empty one"),
            })
        })
    }

    /// Gives a record to an image that `make` makes. `None` if there is one of that name already.
    pub fn create(
        &self,
        config: &Config,
        rbd: &RbdImage,
        record: Record,
        make: impl FnOnce(&Client) -> Result<(), Errno>,
    ) -> Result<Option<Found>, CephError> {
        let name = &rbd.image;
        let client = self.client_with_room(config, &rbd.pool)?;
        match make(&client) {
            Err(Errno::EXIST) => return Ok(None),
            made => made.map_err(cannot(format!("create image {name}")))?,
        }
        let image = client.look_at_image(name, None).map_err(cannot(format!("open image {name}")))?;
        let object = object_of(&image, name, None)?;
        let record = keep_record(&client, &object, Record { is_ours: true, ..record })?;
        finish(store(&*client, &trace_of(name), (), None))?;
        Ok(Some(Found { image, snapshot: None, object, record, client }))
    }

    /// An empty volume never stands in for one that has been served. Unless it `is_asked_for`, nor for one that any
    /// target has made, since this one may never have served it.
    pub fn find_or_create(
        &self,
        config: &Config,
        volume: &config::Volume,
        last_served: Option<&PooledDisk>,
        is_asked_for: bool,
    ) -> Result<Found, CephError> {
        let missing = match self.find_volume(config, volume) {
            Err(missing @ CephError::Missing(_)) => missing,
            outcome => return outcome,
        };
        let Some((rbd, bytes)) = volume.rbd().filter(|rbd| !rbd.is_named).zip(volume.bytes()) else {
            return Err(missing);
        };
        if let Some(last) = last_served {
            return Err(CephError::Missing(format!(
                "pool {} has no image {}, and its {} were last served from {}; {PUT_BACK}",
                rbd.pool,
                rbd.image,
                format_size(last.bytes),
                last.dir().display()
            )));
        }
        if !is_asked_for && finish(self.client(config, &rbd.pool)?.version(&trace_of(&rbd.image)))?.is_some() {
            // Another gateway may have made it just now.
            return self.find_volume(config, volume).map_err(|_| {
                CephError::Missing(format!(
                    "pool {} has had an image {}, and has none now; {PUT_BACK}",
                    rbd.pool, rbd.image
                ))
            });
        }
        let record = Record::new(Uuid::new_v4(), volume.block_size, bytes);
        self.create(config, rbd, record, |client| client.create_image(&rbd.image, bytes))?;
        self.find_volume(config, volume)
    }
}
