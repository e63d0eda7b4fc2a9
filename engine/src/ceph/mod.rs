//! Pools in Ceph: a client for each, the images that volumes name there, and this process's hold on those.
//!
//! librados has no timeouts, so whatever calls into a pool's [`Client`] does that on a thread which may hang.

mod client;
mod error;
mod guards;
mod holds;
mod images;
mod link;
mod messages;
mod report;
mod reservations;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tiderace_config::{CephAccess, Config};
use tiderace_group::{Membership, SharedConfig, Table};

pub use self::client::Client;
pub use self::error::{CephError, cannot};
use self::holds::Holds;
pub use self::images::{Found, geometry_of, snapshot_named, snapshot_uuid, unfinished_move};
use self::link::Link;
pub use self::messages::Message;
pub use self::reservations::{change_to, stored_reservations};
use crate::lock;

/// A start or a change waits so long for a cluster. Local volumes wait with it.
const CONNECTED_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Links {
    config: Option<Arc<Config>>,
    by_access: BTreeMap<CephAccess, Arc<Link>>,
}

#[derive(Default)]
struct Shared {
    links: Mutex<Links>,
    holds: Holds,
    seat: OnceLock<String>,
    /// The config in force, or about to be, is the group's latest.
    is_up_to_date: AtomicBool,
    /// Those of the group's config, once that has been read.
    gateway_numbers: Mutex<Option<BTreeMap<String, u16>>>,
    /// While this gateway is a member of its group.
    membership: Mutex<Option<(Membership, Arc<Table>)>>,
}

/// Those of one engine. No lock is held while a cluster is asked anything.
#[derive(Clone, Default)]
pub struct Ceph(Arc<Shared>);

impl Ceph {
    /// Call once the state folder is locked, and before any image is opened. See [`tiderace_group::Holder::seat`].
    pub fn take_seat(&self, state_dir: &Path) -> std::io::Result<()> {
        let folder = state_dir.metadata()?;
        // Without it no other process passes for an earlier self, and its images are taken over more slowly.
        let boot = crate::state::boot_id().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        _ = self.0.seat.set(format!("{boot}:{}:{}", folder.dev(), folder.ino()));
        Ok(())
    }

    pub fn seat(&self) -> &str {
        self.0.seat.get().expect("an engine takes its seat when it has its state folder")
    }

    pub fn take_groups_config(&self, shared: &SharedConfig) {
        *lock(&self.0.gateway_numbers) = Some(shared.gateway_numbers.clone());
    }

    /// For a gateway whose config is the group's latest, or has ceased to be that.
    pub fn set_up_to_date(&self, is_up_to_date: bool) {
        self.0.is_up_to_date.store(is_up_to_date, Ordering::SeqCst);
    }

    pub fn is_up_to_date(&self) -> bool {
        self.0.is_up_to_date.load(Ordering::SeqCst)
    }

    pub fn gateway_number(&self, config: &Config) -> Option<u16> {
        lock(&self.0.gateway_numbers).as_ref()?.get(&config.group.as_ref()?.this_gateway()?.name).copied()
    }

    pub fn set_membership(&self, membership: Option<(Membership, Arc<Table>)>) {
        *lock(&self.0.membership) = membership;
    }

    /// Connects to those of a config's pools that are new, and gives their names. [`Self::put_in_force`] must follow.
    pub fn connect_new(&self, config: &Config) -> Vec<String> {
        let mut links = lock(&self.0.links);
        let mut new = Vec::new();
        for pool in &config.ceph_pools {
            if !links.by_access.contains_key(&pool.access) {
                let link = Link::start(pool.access.clone());
                links.by_access.insert(pool.access.clone(), link.clone());
                new.push((pool.name.clone(), link));
            }
        }
        drop(links);
        let deadline = Instant::now() + CONNECTED_WITHIN;
        new.iter().for_each(|(_, link)| link.await_first_answer(deadline));
        new.into_iter().map(|(name, _)| name).collect()
    }

    /// Lets go of the pools that this config does not have.
    pub fn put_in_force(&self, config: &Arc<Config>) {
        let mut links = lock(&self.0.links);
        links.config = Some(config.clone());
        let is_absent = |access: &CephAccess, _: &mut _| config.ceph_pools.iter().all(|pool| pool.access != *access);
        links.by_access.extract_if(.., is_absent).for_each(|(_, link)| link.end());
    }

    pub fn give_up(&self) {
        std::mem::take(&mut *lock(&self.0.links)).by_access.into_values().for_each(|link| link.end());
    }

    fn config(&self) -> Option<Arc<Config>> {
        lock(&self.0.links).config.clone()
    }

    fn link(&self, config: &Config, pool: &str) -> Result<Arc<Link>, CephError> {
        let link = config.ceph_pool(pool).and_then(|it| lock(&self.0.links).by_access.get(&it.access).cloned());
        link.ok_or_else(|| CephError::Offline { pool: pool.into(), why: "it has been removed".into() })
    }

    /// That of a pool whose cluster answers. Does not wait.
    pub fn client(&self, config: &Config, pool: &str) -> Result<Arc<Client>, CephError> {
        self.link(config, pool)?.client().map_err(|why| CephError::Offline { pool: pool.into(), why })
    }

    /// The same, for what would wait for as long as the pool is full.
    pub fn client_with_room(&self, config: &Config, pool: &str) -> Result<Arc<Client>, CephError> {
        let client = self.client(config, pool)?;
        if self.link(config, pool)?.is_full() { Err(CephError::Full(pool.into())) } else { Ok(client) }
    }

    /// Why this process could not open a volume in one of the pools. Does not wait.
    pub fn fault(&self, config: &Config) -> Option<String> {
        config.ceph_pools.iter().find_map(|pool| Some(self.client_with_room(config, &pool.name).err()?.to_string()))
    }
}

/// Connects once. An error has the cause and the fix. It may wait for ever.
pub fn check_ceph_pool(access: &CephAccess) -> Result<(), String> {
    link::check(&Client::connect(access)?)
}
