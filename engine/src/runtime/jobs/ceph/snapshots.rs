//! Takes, lists, compares and removes RBD snapshots.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use tiderace_ceph::{Image, Snapshot};
use tiderace_group::Pending;
use uuid::Uuid;

use super::{CephVolume, label_of, wait_for_ceph};
use crate::ceph::{Found, Message, cannot, snapshot_named, snapshot_uuid};
use crate::fan_out::fan_out;
use crate::runtime::error::CallError;
use crate::runtime::jobs::table::no_thread;
use crate::runtime::jobs::{ByteRange, Differences, Job, Jobs, Result, Snapshots, exists, in_use};
use crate::status;

const LISTED_WITHIN: Duration = Duration::from_secs(8);
/// A comparison can be cancelled after each.
const COMPARED_AT_ONCE_BYTES: u64 = 1 << 30;
/// Beyond so many, neighbours are joined.
const MAX_RANGES: usize = 100_000;

/// `found` is the volume's image.
fn describe(volume: &CephVolume, found: &Found, snapshot: &Snapshot) -> status::Snapshot {
    status::Snapshot {
        name: format!("{}@{}", volume.settings.name, snapshot.name),
        volume: volume.settings.name.clone(),
        pool: volume.rbd.pool.clone(),
        path: format!("rbd:{}/{}@{}", volume.pool().access.spec(), volume.rbd.image, snapshot.name),
        bytes: snapshot.bytes,
        allocated_bytes: 0,
        block_size: found.record.block_size,
        uuid: snapshot_uuid(found, snapshot),
        created: humantime::format_rfc3339_millis(snapshot.created).to_string(),
        shares_blocks: true,
        reason: None,
    }
}

/// In ascending order, and with no two that touch.
fn joined(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let mut gap = 0;
    loop {
        ranges.dedup_by(|next, last| {
            let is_near = next.start <= last.end.saturating_add(gap);
            if is_near {
                last.end = last.end.max(next.end);
            }
            is_near
        });
        if ranges.len() <= MAX_RANGES {
            return ranges;
        }
        gap = (2 * gap).max(4096);
    }
}

impl Jobs {
    /// Those of the volumes whose pools answer.
    pub(in crate::runtime::jobs) fn snapshots_in_ceph(&self, of: Option<&str>) -> Vec<status::Snapshot> {
        let config = self.config();
        let chosen = config.volumes.iter().filter(|it| of.is_none_or(|name| it.name.eq_ignore_ascii_case(name)));
        let volumes = chosen.filter_map(|it| CephVolume::of(&config, it)).filter(|it| it.rbd.snapshot.is_none());
        let jobs = self.clone();
        let list = move |volume: CephVolume| {
            let found = jobs.image_of(&volume).ok()?;
            Some(Vec::from_iter(found.image.snapshots().ok()?.iter().map(|it| describe(&volume, &found, it))))
        };
        fan_out("ceph-list", volumes.collect(), LISTED_WITHIN, list).into_iter().flatten().flatten().flatten().collect()
    }

    /// Each name comes with its volume.
    pub(in crate::runtime::jobs) fn take_in_ceph(
        &self,
        job: &Job,
        wanted: &[(&String, CephVolume)],
    ) -> Result<Snapshots> {
        wait_for_ceph(job);
        let mut instants = Vec::new();
        for (name, volume) in wanted {
            let found = self.image_with_room(volume)?;
            if found.record.pending.is_some() {
                return Err(in_use(format!("volume {} is being restored or moved; try again", volume.settings.name)));
            }
            instants.push(found.into_snapshot(label_of(name), None)?.map(|found| found.record.instant));
        }
        match instants.iter().position(Option::is_some) {
            None => self.take_all(job, wanted)?,
            // An earlier call has taken these very snapshots.
            Some(taken) if instants.iter().all(|it| *it == instants[taken] && it.flatten().is_some()) => {}
            Some(taken) => {
                let name = wanted[taken].0;
                return Err(exists(format!(
                    "there is a snapshot {name} already, of another instant; choose another name"
                )));
            }
        }
        let mut snapshots = Vec::new();
        for (name, volume) in wanted {
            self.ceph().announce(&volume.config, &volume.settings);
            let found = self.image_of(volume)?;
            let snapshot =
                snapshot_named(&found.image, label_of(name))?.ok_or_else(|| CallError::no_such("snapshot", name))?;
            snapshots.push(describe(volume, &found, &snapshot));
        }
        Ok(Snapshots { snapshots, notes: Vec::new() })
    }

    fn take_all(&self, job: &Job, wanted: &[(&String, CephVolume)]) -> Result<()> {
        let open = |(_, volume): &(_, CephVolume)| Ok(self.image_of(volume)?.open_for_job()?);
        let images = wanted.iter().map(open).collect::<Result<Vec<Image>>>()?;
        job.begin(0);
        let mut taken = Vec::new();
        let outcome = self.at_one_instant(wanted, || {
            thread::scope(|scope| {
                let mut threads = Vec::new();
                for (image, (name, _)) in images.iter().zip(wanted) {
                    let take = move || image.take_snapshot(label_of(name)).map_err(cannot(format!("take {name}")));
                    threads.push((
                        image,
                        name,
                        thread::Builder::new().name("snapshot".into()).spawn_scoped(scope, take),
                    ));
                }
                let mut outcome = Ok(());
                for (image, name, thread) in threads {
                    let made = thread
                        .map_err(|error| no_thread(&error))
                        .and_then(|it| Ok(it.join().expect("a panic ends the process")?));
                    taken.extend(made.is_ok().then_some((image, label_of(name))));
                    outcome = outcome.and(made);
                }
                outcome
            })
        });
        if outcome.is_err() {
            for (image, label) in taken {
                _ = image.remove_snapshot(label);
            }
            return outcome;
        }
        let instant = Some(Uuid::new_v4());
        for (name, volume) in wanted {
            self.image_of(volume)?.into_snapshot(label_of(name), instant)?;
        }
        Ok(())
    }

    /// Fails unless none of several volumes has ended a write while `take` ran.
    fn at_one_instant(&self, wanted: &[(&String, CephVolume)], take: impl FnOnce() -> Result<()>) -> Result<()> {
        let [(_, CephVolume { config, .. }), _, ..] = wanted else { return take() };
        let id = Uuid::new_v4();
        let volumes = Vec::from_iter(wanted.iter().map(|(_, volume)| volume.settings.name.clone()));
        let check = |paused: Vec<String>| match volumes.iter().find(|volume| !paused.contains(volume)) {
            Some(volume) => Err(CallError::refused(format!(
                "volume {volume} could not be held still for the instant; see `tiderace status`, and try again"
            ))),
            None => Ok(()),
        };
        let is_alone = config.group.is_none();
        let pause = Message::Pause { id, volumes: volumes.clone() };
        let paused =
            if is_alone { self.pause_for_snapshot(id, &volumes) } else { self.ceph().ask_group(config, &pause) };
        let outcome = check(paused).and_then(|()| take());
        let held =
            if is_alone { self.resume_after_snapshot(id) } else { self.ceph().ask_group(config, &Message::Resume(id)) };
        outcome.and_then(|()| check(held))
    }

    /// Gives what it was, if there was one.
    pub(in crate::runtime::jobs) fn remove_in_ceph(
        &self,
        job: &Job,
        volume: &CephVolume,
        name: &str,
    ) -> Result<Option<status::Snapshot>> {
        wait_for_ceph(job);
        let found = self.image_of(volume)?;
        let Some(snapshot) = snapshot_named(&found.image, label_of(name))? else { return Ok(None) };
        if found.record.pending == Some(Pending::Restore(snapshot.name.clone())) {
            return Err(in_use(format!("its volume is being restored from {name}; wait for that")));
        }
        let removed = found.open_for_job()?.remove_snapshot(&snapshot.name);
        removed.map_err(|errno| match errno {
            tiderace_ceph::Errno::BUSY => in_use(format!("snapshot {name} is protected; see `rbd snap unprotect`")),
            errno => cannot(format!("remove {name}"))(errno).into(),
        })?;
        _ = found.client.remove_object(&found.object_of(&snapshot)?);
        self.ceph().announce(&volume.config, &volume.settings);
        Ok(Some(describe(volume, &found, &snapshot)))
    }

    pub(in crate::runtime::jobs) fn compare_in_ceph(
        &self,
        job: &Job,
        [from, to]: [(&String, CephVolume); 2],
    ) -> Result<Differences> {
        wait_for_ceph(job);
        let open = |(name, volume): &(&String, CephVolume)| {
            let found = self.image_of(volume)?;
            let snapshot =
                snapshot_named(&found.image, label_of(name))?.ok_or_else(|| CallError::no_such("snapshot", name))?;
            let image = found.image.look_again(Some(&snapshot.name)).map_err(cannot(format!("open {name}")))?;
            Ok::<_, CallError>((image, snapshot))
        };
        let mut both = [open(&from)?, open(&to)?];
        let bytes = both[1].1.bytes;
        both.sort_by_key(|(_, snapshot)| snapshot.id);
        let [(older_image, older), (newer_image, newer)] = &both;
        // Otherwise all that either holds may differ.
        let searches = if from.1.rbd == to.1.rbd && older.bytes <= newer.bytes {
            vec![(newer_image, Some(older.name.as_str()), newer.bytes)]
        } else {
            vec![(older_image, None, older.bytes), (newer_image, None, newer.bytes)]
        };
        job.begin(bytes);
        let mut ranges = Vec::new();
        let mut position = 0;
        while position < bytes {
            let end = bytes.min(position + COMPARED_AT_ONCE_BYTES);
            for &(image, since, its_bytes) in searches.iter().filter(|(_, _, its_bytes)| position < *its_bytes) {
                let changes = image
                    .changes(since, position..end.min(its_bytes))
                    .map_err(cannot(format!("compare {}", job.subject)))?;
                ranges.extend(changes.into_iter().map(|it| it.start..it.end.min(bytes)).filter(|it| !it.is_empty()));
            }
            if ranges.len() > 2 * MAX_RANGES {
                ranges = joined(ranges);
            }
            position = end;
            job.set_done(position);
            job.check_not_cancelled()?;
        }
        let ranges = joined(ranges).into_iter().map(|it| ByteRange { offset: it.start, length: it.end - it.start });
        Ok(Differences { bytes, ranges: ranges.collect() })
    }
}
