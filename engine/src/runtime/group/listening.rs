//! Acts on the other gateways' messages, and on the records that they change.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tiderace_bdev::Identity;
use tiderace_ceph::{Notification, Watch};
use tiderace_config::{self as config, Config};

use super::Shared;
use super::view::lun_word;
use crate::ceph::{Client, Message, geometry_of, stored_reservations};
use crate::runtime::platform::Control;

/// A further message is not answered, so its sender tries again.
const HANDLED_AT_ONCE: usize = 128;
const REREAD_IN_A_TURN: usize = 8;
const IN_FORCE_WITHIN: Duration = Duration::from_secs(2);
const IN_FORCE_POLL: Duration = Duration::from_millis(1);

/// `None` if the cluster has refused it.
pub(super) fn watch(shared: &Arc<Shared>, client: &Client, object: &str) -> Option<Arc<Watch>> {
    let own: Arc<OnceLock<Weak<Watch>>> = Arc::default();
    let (shared, its_own, running) = (shared.clone(), own.clone(), Arc::new(AtomicUsize::new(0)));
    let listener = move |notification: Notification| {
        let (shared, own, count) = (shared.clone(), its_own.clone(), running.clone());
        let handle = move || {
            let words = serde_json::from_slice(&notification.payload).map(|it| act_on(&shared, it)).unwrap_or_default();
            if let Some(watch) = own.get().and_then(Weak::upgrade) {
                watch.answer(&notification, &serde_json::to_vec(&words).expect("no word can fail"));
            }
            count.fetch_sub(1, Ordering::SeqCst);
        };
        let has_room = running.fetch_add(1, Ordering::SeqCst) < HANDLED_AT_ONCE;
        if !has_room || thread::Builder::new().name("group-message".into()).spawn(handle).is_err() {
            running.fetch_sub(1, Ordering::SeqCst);
        }
    };
    let watch = Arc::new(client.watch(object, listener).ok()?);
    _ = own.set(Arc::downgrade(&watch));
    Some(watch)
}

/// Gives the words of the answer.
fn act_on(shared: &Shared, message: Message) -> Vec<String> {
    match message {
        _ if shared.has_ended() => {}
        Message::TableChanged => shared.view().beat.ring(),
        Message::ConfigChanged => shared.follow.ring(),
        Message::WhoIsAttached => {
            return shared.handle.visit(|control, _| attached(control)).ok().flatten().unwrap_or_default();
        }
        Message::Changed(name) => {
            let config = shared.config();
            if config.volume(&name).is_some_and(|volume| reread(shared, &config, volume)) {
                return vec![shared.ceph().seat().into()];
            }
        }
        Message::Pause { id, volumes } => return shared.jobs.pause_for_snapshot(id, &volumes),
        Message::Resume(id) => return shared.jobs.resume_after_snapshot(id),
    }
    Vec::new()
}

fn attached(control: &Control) -> Option<Vec<String>> {
    let config = control.config();
    let luns = control.inventory().ok()?.in_use.into_iter().map(|lun| lun_word(config, lun));
    Some(luns.chain([config.group.as_ref()?.this_gateway()?.name.clone()]).collect())
}

/// Says whether what the volume's record holds is in force on every core.
fn reread(shared: &Shared, config: &Config, volume: &config::Volume) -> bool {
    let Ok(record) = shared.ceph().find_volume(config, volume).map(|found| found.record) else { return false };
    if !shared.disks.check_is_served_as(&volume.name, record.uuid) {
        return false;
    }
    let (identity, geometry, stored) =
        (Identity(record.uuid.into_bytes()), geometry_of(&record), stored_reservations(&record));
    let receipt = shared.handle.visit(move |control, now| control.take_record(identity, geometry, stored, now));
    let Ok(Some(receipt)) = receipt else { return false };
    let deadline = Instant::now() + IN_FORCE_WITHIN;
    while !receipt.is_signed() && Instant::now() < deadline {
        thread::sleep(IN_FORCE_POLL);
    }
    receipt.is_signed()
}

/// A gateway may die between changing a record and saying so.
#[derive(Default)]
pub(super) struct Rereading {
    next: usize,
}

impl Rereading {
    pub fn turn(&mut self, shared: &Shared) {
        let config = shared.config();
        let all = config.volumes.len();
        let count = if shared.must_reread_all.swap(false, Ordering::SeqCst) { all } else { all.min(REREAD_IN_A_TURN) };
        for _ in 0..count {
            self.next = (self.next + 1) % all;
            reread(shared, &config, &config.volumes[self.next]);
        }
    }
}
