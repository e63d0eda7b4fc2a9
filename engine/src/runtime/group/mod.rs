//! A gateway's life in its group. Each of its duties has a thread, since any call to the cluster may hang.
//!
//! | Thread | Duty |
//! |---|---|
//! | `group-beat` | Beats, expels the silent, and tells the control core who owns what |
//! | `group-guard` | Gives the volumes up while the cluster is out of reach |
//! | `group-config` | Follows the group's config, and listens to the other gateways |
//! | `group-records` | Rereads the volumes' records, in case a message was lost |

mod beating;
mod config;
mod listening;
mod view;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{io, thread};

use tiderace_config::Config;
use tiderace_group::{BEAT_EVERY, finish};

use self::beating::Beating;
use self::config::Following;
pub(super) use self::config::{Proposal, fetch, join, owners_of_earlier_self, publish};
use self::listening::Rereading;
pub(super) use self::view::GroupView;
use super::disks::KernelDisks;
use super::handle::Handle;
use super::jobs::Jobs;
use super::manage::Manager;
use crate::ceph::{Ceph, Client};
use crate::fan_out::fan_out;
use crate::lock;

const GUARD_EVERY: Duration = Duration::from_millis(250);
const FOLLOW_EVERY: Duration = Duration::from_secs(1);
/// What is left of the five seconds of a shutdown.
const LEFT_WITHIN: Duration = Duration::from_millis(400);

/// Ends a thread's rest early.
#[derive(Default)]
struct Alarm {
    is_ringing: Mutex<bool>,
    rung: Condvar,
}

impl Alarm {
    fn ring(&self) {
        *lock(&self.is_ringing) = true;
        self.rung.notify_all();
    }

    fn rest(&self, at_most: Duration) {
        if let Ok((mut is_ringing, _)) = self.rung.wait_timeout_while(lock(&self.is_ringing), at_most, |it| !*it) {
            *is_ringing = false;
        }
    }
}

struct Shared {
    handle: Handle,
    manager: Manager,
    jobs: Jobs,
    disks: KernelDisks,
    follow: Alarm,
    /// Why the group's config is not in force here.
    config_fault: Mutex<Option<String>>,
    /// Messages may have been missed.
    must_reread_all: AtomicBool,
    has_left: AtomicBool,
}

impl Shared {
    fn ceph(&self) -> &Ceph {
        &self.disks.pools.ceph
    }

    fn view(&self) -> &GroupView {
        &self.handle.group
    }

    fn config(&self) -> Arc<Config> {
        self.manager.current().config.clone()
    }

    /// That of the pool which holds the group's state.
    fn client(&self, config: &Config) -> Option<Arc<Client>> {
        self.ceph().client(config, &config.group.as_ref()?.pool).ok()
    }

    fn has_ended(&self) -> bool {
        self.has_left.load(Ordering::SeqCst) || self.handle.moratorium.is_final()
    }

    /// Runs `turn` again and again. In an upgrade it begins only once this process has taken over.
    fn repeat(self: &Arc<Self>, name: &str, mut turn: impl FnMut(&Arc<Self>) + Send + 'static) -> io::Result<()> {
        let shared = self.clone();
        let run = move || {
            while !shared.has_ended() && shared.handle.moratorium.pass_within(GUARD_EVERY).is_none() {}
            while !shared.has_ended() {
                turn(&shared);
            }
        };
        thread::Builder::new().name(name.into()).spawn(run).map(drop)
    }
}

/// Its threads end when this is dropped.
pub(super) struct GroupMember(Arc<Shared>);

impl GroupMember {
    pub fn start(handle: Handle, manager: Manager, jobs: Jobs, disks: KernelDisks) -> io::Result<Self> {
        let member = Self(Arc::new(Shared {
            handle,
            manager,
            jobs,
            disks,
            follow: Alarm::default(),
            config_fault: Mutex::default(),
            must_reread_all: false.into(),
            has_left: false.into(),
        }));
        let mut beating = Beating::new();
        member.0.repeat("group-beat", move |shared| {
            beating.turn(shared);
            shared.view().beat.rest(BEAT_EVERY);
        })?;
        member.0.repeat("group-guard", |shared| {
            beating::guard(shared);
            thread::sleep(GUARD_EVERY);
        })?;
        let mut following = Following::default();
        member.0.repeat("group-config", move |shared| {
            following.turn(shared);
            shared.follow.rest(FOLLOW_EVERY);
        })?;
        let mut rereading = Rereading::default();
        member.0.repeat("group-records", move |shared| {
            rereading.turn(shared);
            thread::sleep(FOLLOW_EVERY);
        })?;
        Ok(member)
    }

    /// Once its volumes are closed. The others then take them at once, and not after their `failover_timeout`.
    pub fn leave(&self) {
        self.0.has_left.store(true, Ordering::SeqCst);
        let last = Vec::from_iter(self.0.view().last_round());
        let (ceph, config) = (self.0.ceph().clone(), self.0.config());
        fan_out("group-leave", last, LEFT_WITHIN, move |(client, gateway)| {
            _ = finish(gateway.leave(&*client));
            ceph.ask_group(&config, &crate::ceph::Message::TableChanged);
        });
    }
}

impl Drop for GroupMember {
    fn drop(&mut self) {
        self.0.has_left.store(true, Ordering::SeqCst);
    }
}
