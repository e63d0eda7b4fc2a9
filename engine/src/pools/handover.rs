//! Open pools pass to the next process with their locks, in an upgrade.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tiderace_config::Config;
use tiderace_handover::{self as handover, Enclosed, Received};

use super::{Create, Entry, Pool, Pools};
use crate::lock;

impl Pool {
    pub fn offer<'a>(&'a self, name: &str, enclosed: &mut Enclosed<'a>) -> handover::Pool {
        handover::Pool {
            name: name.to_owned(),
            lock: enclosed.add(self.lock.as_fd()),
            shares_blocks: self.shares_blocks,
            names: lock(&self.names).iter().cloned().collect(),
            undecided: lock(&self.undecided).clone(),
        }
    }
}

impl Pools {
    /// Puts this config in force, and touches no pool. Those that are not `offered` are opened when they are next tended.
    pub fn inherit(
        &self,
        config: &Arc<Config>,
        offered: &[handover::Pool],
        received: &mut Received,
        create: impl Fn(&Path) -> Create,
    ) -> Result<(), String> {
        self.ceph.connect_new(config);
        self.ceph.put_in_force(config);
        let mut table = lock(&self.table);
        table.config = Some(config.clone());
        for settings in &config.pools {
            let dir = settings.dir.clone();
            let (pool, create) = match offered.iter().find(|pool| pool.name == settings.name) {
                Some(pool) => {
                    let pool = Pool {
                        dir: dir.clone(),
                        shares_blocks: pool.shares_blocks,
                        lock: received.take(pool.lock)?.into(),
                        names: Mutex::new(pool.names.iter().cloned().collect()),
                        undecided: Mutex::new(pool.undecided.clone()),
                    };
                    (Ok(Arc::new(pool)), Create::Nothing)
                }
                None => (Err("it was not open at the upgrade, and is tried again each second".into()), create(&dir)),
            };
            table.entries.insert(dir, Entry { pool, create, is_opening: false, calls: Vec::new() });
        }
        Ok(())
    }
}
