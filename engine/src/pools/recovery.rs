//! Finishes or undoes what a crash has left pending.
//!
//! No host has written to a pending folder, and its job has not reported success. So either outcome is safe, as long
//! as the copy of a moved volume goes only when the original is there.

use std::sync::Arc;

use tiderace_config::Config;
use uuid::Uuid;

use super::draft::{Draft, remove_pending};
use super::error::PoolError;
use super::pool::{Image, Pool, sync_folder};
use super::record::Pending;
use crate::lock;

enum Verdict {
    Stays,
    Goes,
    /// The pool that would tell is not open, or the config is wrong.
    Undecided,
}

pub(super) struct Recovery<'a> {
    pub config: &'a Config,
    pub open: &'a [Arc<Pool>],
}

impl Recovery<'_> {
    pub fn run(&self, pool: &Arc<Pool>) {
        let names = std::mem::take(&mut *lock(&pool.undecided));
        for name in names {
            let is_decided = self.decide(pool, &name).unwrap_or_else(|error| {
                tracing::debug!("{error}");
                false
            });
            if !is_decided {
                lock(&pool.undecided).push(name);
            }
        }
    }

    fn decide(&self, pool: &Arc<Pool>, name: &str) -> Result<bool, PoolError> {
        let Some(image) = Image::read(&pool.dir, name)? else { return Ok(true) };
        let volume = self.config.volume(name);
        let is_configured_here = volume.and_then(|it| self.config.pool_of(it)).is_some_and(|it| it.dir == pool.dir);
        let verdict = match image.pending {
            None => return Ok(true),
            Some(Pending::Added) if is_configured_here => Verdict::Stays,
            Some(Pending::Added) => Verdict::Goes,
            Some(Pending::Moved) if is_configured_here => self.retire_original(pool, name, &image)?,
            Some(Pending::Moved) if volume.is_some_and(|it| it.plain_path().is_some()) => Verdict::Goes,
            Some(Pending::Moved) if self.original(pool, name, &image)?.is_some() => Verdict::Goes,
            Some(Pending::Moved) => self.once_all_are_open(Verdict::Stays),
            Some(Pending::Grouped { instant }) if self.has_snapshot_of(instant)? => Verdict::Stays,
            Some(Pending::Grouped { .. }) => self.once_all_are_open(Verdict::Goes),
        };
        match verdict {
            Verdict::Stays => remove_pending(&image.folder).and_then(|()| sync_folder(&image.folder))?,
            Verdict::Goes => drop(Draft::retire(pool, name)?),
            Verdict::Undecided => return Ok(false),
        }
        let outcome = if matches!(verdict, Verdict::Stays) { "finished" } else { "undone" };
        tracing::info!("the job that was making {name} when the target last ended has been {outcome}");
        Ok(true)
    }

    fn once_all_are_open(&self, verdict: Verdict) -> Verdict {
        let is_open = |dir| self.open.iter().any(|pool| pool.dir == dir);
        if self.config.pools.iter().all(|pool| is_open(pool.dir.as_path())) { verdict } else { Verdict::Undecided }
    }

    /// What a move has made this copy of, if that is in another pool.
    fn original(&self, pool: &Pool, name: &str, copy: &Image) -> Result<Option<(&Arc<Pool>, Image)>, PoolError> {
        for other in self.open.iter().filter(|other| other.dir != pool.dir && other.may_have(name)) {
            if let Some(image) = other.image(name)?.filter(|image| image.record.uuid == copy.record.uuid) {
                return Ok(Some((other, image)));
            }
        }
        Ok(None)
    }

    fn retire_original(&self, pool: &Pool, name: &str, copy: &Image) -> Result<Verdict, PoolError> {
        let Some((its_pool, original)) = self.original(pool, name, copy)? else { return Ok(Verdict::Stays) };
        let modified = |image: &Image| image.disk_metadata().and_then(|it| it.modified()).ok();
        // It has been served on while the copy's pool was away, and the config has then been edited by hand.
        if modified(&original) > modified(copy) {
            return Ok(Verdict::Undecided);
        }
        Draft::retire(its_pool, name)?;
        Ok(Verdict::Stays)
    }

    fn has_snapshot_of(&self, instant: Uuid) -> Result<bool, PoolError> {
        for pool in self.open {
            for name in pool.list()?.iter().filter(|name| name.contains('@')) {
                let snapshot = pool.image(name).ok().flatten().and_then(|image| image.record.snapshot);
                if snapshot.is_some_and(|snapshot| snapshot.instant == instant) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
