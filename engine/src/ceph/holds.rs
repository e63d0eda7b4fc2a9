//! Opens an image for hosts, as its one holder, and knows which images this process holds.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::backends::rbd::{self, Handles, RbdBackend, Submitters};
use tiderace_bdev::{Identity, Volume, VolumeSpec};
use tiderace_ceph::Image;
use tiderace_config::{self as config, Config, format_size};
use tiderace_group::{Claim, Holder, Membership, Pending, Rados, Record, claim, finish, release, update};
use uuid::Uuid;

use super::images::{geometry_of, has_gone};
use super::{Ceph, CephError, Client, Found, Message, cannot};
use crate::lock;

/// Closing takes milliseconds, unless the cluster does not answer.
const CLOSED_WITHIN: Duration = Duration::from_secs(1);
/// For a gateway that is to hand an image over, and is finishing its requests.
const HANDED_OVER_WITHIN: Duration = Duration::from_secs(2);
const HANDOVER_POLL: Duration = Duration::from_millis(20);

struct Held {
    volume: String,
    uuid: Uuid,
    client: Arc<Client>,
    /// It dangles while the image is being opened or closed.
    backend: Weak<RbdBackend>,
}

struct Awaited {
    client: String,
    since: Instant,
    last_tried: Instant,
}

#[derive(Default)]
pub(super) struct Holds {
    /// By the place and the name of the record's object.
    held: Mutex<HashMap<String, Held>>,
    released: Condvar,
    submitters: OnceLock<Arc<Submitters>>,
    /// By the record's object: the member that was to hand each over, and since when.
    awaited: Mutex<HashMap<String, Awaited>>,
}

/// Dropping it gives the image up, and waits for the cluster. The image must be closed by then.
struct Hold {
    ceph: Ceph,
    key: String,
    client: Arc<Client>,
    object: String,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // If that fails, the next holder blocklists this client.
        _ = finish(release(&*self.client, &self.object, &self.client.address));
        let holds = &self.ceph.0.holds;
        let mut held = lock(&holds.held);
        if held.get(&self.key).is_some_and(|it| Arc::ptr_eq(&it.client, &self.client)) {
            held.remove(&self.key);
        }
        holds.released.notify_all();
    }
}

impl Ceph {
    /// Keeps two volumes of this process off one image, and a volume off its own old requests.
    fn hold(&self, found: &Found, volume: &str) -> Result<Hold, CephError> {
        let holds = &self.0.holds;
        let key = format!("{}/{}", found.client.place, found.object);
        // A retired client is blocklisted instead.
        let is_taken = |held: &HashMap<String, Held>| held.get(&key).is_some_and(|it| !it.client.is_retired());
        let waited = holds.released.wait_timeout_while(lock(&holds.held), CLOSED_WITHIN, |held| is_taken(held));
        let (mut held, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        if is_taken(&held) {
            return Err(CephError::InUse(match &held[&key].volume {
                other if other == volume => "its earlier requests have yet to end; check `ceph status`".into(),
                other => format!("volume {other} has the same image; keep only one"),
            }));
        }
        let client = found.client.clone();
        let entry =
            Held { volume: volume.into(), uuid: found.record.uuid, client: client.clone(), backend: Weak::new() };
        held.insert(key.clone(), entry);
        Ok(Hold { ceph: self.clone(), key, client, object: found.object.clone() })
    }

    /// This process, as a record names it.
    pub fn holder(&self, client: &Client, membership: Option<Membership>) -> Holder {
        Holder {
            client: client.address.clone(),
            client_id: client.cluster.client_id(),
            seat: self.seat().into(),
            machine: crate::machine::host_name(),
            membership,
        }
    }

    /// Ceph would take an earlier self that has died with the image open for its user, for half a minute.
    pub fn fence_earlier_self(&self, Found { record, client, .. }: &Found) -> Result<(), CephError> {
        match &record.holder {
            Some(holder) if holder.seat == self.seat() && holder.client != client.address => {
                Ok(finish(client.blocklist(&holder.client))?)
            }
            _ => Ok(()),
        }
    }

    /// For how long this gateway has been trying to get an image from this holder, with no break.
    fn time_waited(&self, object: &str, client: &str) -> Duration {
        let mut awaited = lock(&self.0.holds.awaited);
        awaited.retain(|_, it| it.last_tried.elapsed() < 2 * HANDED_OVER_WITHIN);
        let now = Instant::now();
        let since = awaited.get(object).filter(|it| it.client == client).map_or(now, |it| it.since);
        awaited.insert(object.into(), Awaited { client: client.into(), since, last_tried: now });
        now - since
    }

    /// `image` must be watching already, since a holder that is not counts as gone.
    fn become_holder(&self, config: &Config, volume: &str, found: &Found, image: &Image) -> Result<Record, CephError> {
        let began = Instant::now();
        // The holder that has been seen without its watch, and since when.
        let mut unwatched: Option<(u64, Instant)> = None;
        loop {
            let (membership, table) = lock(&self.0.membership).clone().unzip();
            if config.group.is_some() && membership.is_none() {
                // After an upgrade it is about to join.
                if began.elapsed() < HANDED_OVER_WITHIN {
                    thread::sleep(HANDOVER_POLL);
                    continue;
                }
                return Err(CephError::Refused("this gateway is not in its group; see `tiderace gateway list`".into()));
            }
            let claimant = self.holder(&found.client, membership);
            let is_gone = |Holder { client, client_id, membership, .. }: &Holder| {
                if let (Some(group), Some(table), Some(its)) = (&config.group, &table, membership)
                    && its.table == table.id
                {
                    // It may beat, and yet be unable to finish its requests.
                    let is_overdue = || {
                        table.owner(volume) == group.this_gateway().map(|it| it.name.as_str())
                            && self.time_waited(&found.object, client) >= 2 * group.failover_timeout
                    };
                    if table.has_ended(its) || is_overdue() {
                        return true;
                    }
                }
                let is_unwatched = image.watchers().is_ok_and(|all| all.iter().all(|it| it.client_id != *client_id));
                unwatched.take_if(|(id, _)| id != client_id || !is_unwatched);
                // One that is letting go closes the image first.
                is_unwatched && unwatched.get_or_insert((*client_id, Instant::now())).1.elapsed() >= HANDED_OVER_WITHIN
            };
            let holder = match finish(claim(&*found.client, &found.object, &claimant, is_gone))? {
                Claim::Granted(record) => return Ok(*record),
                Claim::Gone => return Err(has_gone()),
                Claim::HeldBy(holder) => holder,
            };
            let may_hand_over = table.is_some() && holder.membership.is_some() && began.elapsed() < HANDED_OVER_WITHIN;
            if !may_hand_over && unwatched.is_none() {
                let Holder { machine, client, membership, .. } = holder;
                let who = membership.map_or("another tiderace".into(), |it| format!("gateway {}", it.gateway));
                return Err(CephError::InUse(format!(
                    "{who} on {machine} ({client}) serves it; this one takes it over when that one lets go, or has been \
                     silent for about 30 s"
                )));
            }
            thread::sleep(HANDOVER_POLL);
        }
    }

    /// Gives the volume with its record as it is from now on. That may have another identity than `found` had.
    pub fn serve(
        &self,
        config: &Config,
        volume: &config::Volume,
        mut found: Found,
    ) -> Result<(Volume, Record), CephError> {
        let rbd = volume.rbd().ok_or_else(has_gone)?;
        let name = &rbd.image;
        self.client_with_room(config, &rbd.pool)?;
        found.check_can_serve(volume)?;
        let hold = self.hold(&found, &volume.name)?;
        let snapshot = found.snapshot.as_ref().map(|snapshot| snapshot.name.clone());
        let failed = || cannot(format!("open image {name}"));
        let writer = found.image.open_again(snapshot.as_deref()).map_err(failed())?;
        let before = self.become_holder(config, &volume.name.to_ascii_lowercase(), &found, &writer)?;
        if !volume.read_only {
            found.break_dead_locks()?;
            writer.lock().map_err(cannot(format!("lock image {name}")))?;
            if writer.has_lock() == Ok(false) {
                tracing::warn!(
                    "image {name} lacks the feature exclusive-lock, so other programs can write to it; see `rbd feature enable`"
                );
            }
        }
        found.record = before.clone();
        prepare(&writer, volume, &mut found)?;
        if geometry_of(&found.record) != geometry_of(&before) {
            self.tell_group(config, &Message::Changed(volume.name.clone()));
        }

        let reader = found.image.open_again(snapshot.as_deref()).map_err(failed())?;
        let key = hold.key.clone();
        let cores = config.runtime.cores.len();
        let io_failed =
            |error| CephError::Refused(format!("cannot serve image {name}: {error}; check ulimit -n and -u"));
        let submitters = match self.0.holds.submitters.get() {
            Some(submitters) => submitters.clone(),
            None => Submitters::start(cores)
                .map(|new| self.0.holds.submitters.get_or_init(|| new).clone())
                .map_err(io_failed)?,
        };
        let backend =
            Arc::new(RbdBackend::new(Handles { writer, reader }, submitters, || drop(hold)).map_err(io_failed)?);
        let Record { uuid, .. } = found.record;
        if let Some(held) = lock(&self.0.holds.held).get_mut(&key).filter(|it| Arc::ptr_eq(&it.client, &found.client)) {
            held.uuid = uuid;
            held.backend = Arc::downgrade(&backend);
        } else {
            backend.abandon();
        }
        let geometry = geometry_of(&found.record);
        let spec = VolumeSpec { identity: Identity(uuid.into_bytes()), geometry, read_only: volume.read_only, cores };
        Ok((Volume::new(rbd::DRIVER, backend, spec).map_err(io_failed)?, found.record))
    }

    /// Records that a volume which is open here has grown.
    pub fn note_growth(&self, config: &Config, volume: &config::Volume, bytes: u64) -> Result<(), CephError> {
        let found = self.find_volume(config, volume)?;
        finish(update(&*found.client, &found.object, |record: &mut Record| record.bytes = bytes))?;
        self.announce(config, volume);
        Ok(())
    }

    /// Gives those of these volumes that must be opened afresh, and ends their requests. Does not wait.
    pub fn lost(&self, open: &HashSet<Uuid>) -> HashSet<Uuid> {
        let mut lost = open.clone();
        for Held { uuid, client, backend, .. } in lock(&self.0.holds.held).values() {
            match backend.upgrade() {
                Some(backend) if client.is_retired() || backend.is_lost() => backend.abandon(),
                Some(_) => _ = lost.remove(uuid),
                None => {}
            }
        }
        lost
    }

    /// Ends the requests of all volumes, so that their hosts go to another gateway. Does not wait.
    pub fn abandon_all(&self) {
        lock(&self.0.holds.held).values().filter_map(|held| held.backend.upgrade()).for_each(|it| it.abandon());
    }

    pub fn open_images(&self) -> usize {
        lock(&self.0.holds.held).values().filter(|held| held.backend.strong_count() > 0).count()
    }

    /// For a volume that has just been dropped.
    pub fn await_closing(&self, uuid: Uuid) {
        let holds = &self.0.holds;
        let is_held = |held: &mut HashMap<String, Held>| held.values().any(|it| it.uuid == uuid);
        drop(holds.released.wait_timeout_while(lock(&holds.held), CLOSED_WITHIN, is_held));
    }
}

/// Does what is pending, and gives the image the size and the record that the config asks for.
fn prepare(writer: &Image, volume: &config::Volume, found: &mut Found) -> Result<(), CephError> {
    let Record { uuid, pending, bytes: known_bytes, .. } = found.record.clone();
    if let Some(Pending::Restore(snapshot)) = &pending {
        writer.roll_back(snapshot).map_err(cannot(format!("restore it from its snapshot {snapshot}")))?;
        writer.grow(known_bytes).map_err(cannot("give it its size again"))?;
    }
    if let Some(bytes) = volume.bytes().filter(|_| !volume.read_only) {
        // A part that has been cut off would come back as zeroes.
        if writer.bytes().is_ok_and(|found| found >= known_bytes) {
            writer.grow(bytes).map_err(cannot(format!("grow it to {}", format_size(bytes))))?;
        }
    }
    let block_size = if volume.sets_block_size { volume.block_size } else { found.record.block_size };
    let found_bytes = writer.bytes().map_err(cannot("measure it"))?;
    let bytes = found_bytes - found_bytes % u64::from(block_size);
    if bytes == 0 || (found_bytes < known_bytes && volume.bytes() != Some(bytes)) {
        return Err(CephError::Refused(format!(
            "its image has {} of its {}; roll it back to a snapshot, or if it is meant to be shorter, run tiderace volume \
             resize {} {bytes}",
            format_size(found_bytes),
            format_size(known_bytes),
            volume.name
        )));
    }
    found.update(|record| {
        // Otherwise another restore has been asked for meanwhile.
        if record.uuid == uuid {
            record.pending.take_if(|pending| matches!(pending, Pending::Restore(_)));
            record.block_size = block_size;
            record.bytes = bytes;
        }
    })?;
    if found.record.uuid != uuid {
        return Err(CephError::Refused("it is about to be restored".into()));
    }
    Ok(())
}
