//! How other threads reach the control core.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::time::Duration;

use tiderace_reactor::{Doorbell, Time};

use super::error::{CallError, CallErrorKind};
use super::group::GroupView;
use super::platform::Control;
use super::upgrade::Moratorium;
use crate::ceph::Ceph;
use crate::pools::{Pools, Usage};
use crate::status::{self, AtMost, Status};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
pub(super) const WAITING_CALLS: usize = 64;

pub(super) struct StatusCall {
    pub at_most: AtMost,
    pub usage: Option<Usage>,
    pub ceph: Ceph,
    pub gateways: Vec<status::Gateway>,
    pub reply: SyncSender<Result<Arc<Status>, CallError>>,
}

/// A closure that runs on the control core.
pub(super) type Visit = Box<dyn FnOnce(&mut Control, Time) + Send>;

/// Asks an engine things, and stops it, from any thread. A call waits five seconds at most.
#[derive(Clone)]
pub struct Handle {
    status_calls: SyncSender<StatusCall>,
    visits: SyncSender<Visit>,
    must_stop: Arc<AtomicBool>,
    bell: Arc<Doorbell>,
    pub(super) pools: Pools,
    pub(super) group: GroupView,
    pub(super) moratorium: Moratorium,
}

/// The control core's end of all of an engine's handles.
pub(super) struct Calls {
    pub status_calls: Receiver<StatusCall>,
    pub visits: Receiver<Visit>,
    pub must_stop: Arc<AtomicBool>,
    pub bell: Arc<Doorbell>,
}

pub(super) fn connect(bell: Arc<Doorbell>) -> (Handle, Calls) {
    let (status_sender, status_calls) = mpsc::sync_channel(WAITING_CALLS);
    let (visit_sender, visits) = mpsc::sync_channel(WAITING_CALLS);
    let must_stop = Arc::new(AtomicBool::new(false));
    let handle = Handle {
        status_calls: status_sender,
        visits: visit_sender,
        must_stop: must_stop.clone(),
        bell: bell.clone(),
        pools: Pools::default(),
        group: GroupView::default(),
        moratorium: Moratorium::default(),
    };
    (handle, Calls { status_calls, visits, must_stop, bell })
}

impl Handle {
    /// Begins the shutdown, at whose end [`super::Engine::run`] returns.
    pub fn stop(&self) {
        self.must_stop.store(true, Ordering::SeqCst);
        self.bell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.must_stop.load(Ordering::SeqCst)
    }

    pub fn status(&self, at_most: AtMost) -> Result<Arc<Status>, CallError> {
        // On this thread, since it asks the disks.
        let usage = if at_most.volumes > 0 { self.pools.usage() } else { None };
        let (ceph, gateways) = (self.pools.ceph.clone(), self.gateways());
        self.exchange(&self.status_calls, |reply| StatusCall { at_most, usage, ceph, gateways, reply })?
    }

    /// Those of its group, as they were last heard of.
    pub fn gateways(&self) -> Vec<status::Gateway> {
        self.pools.config().map(|config| self.group.gateways(&config)).unwrap_or_default()
    }

    /// Its counters are those of the last status.
    pub fn volume(&self, name: &str) -> Result<Option<status::Volume>, CallError> {
        let name = name.to_owned();
        self.visit(move |control, _| control.volume_named(&name))
    }

    pub fn connection(&self, id: u64) -> Result<Option<status::ConnectionDetail>, CallError> {
        // For its traffic to be fresh.
        self.status(AtMost::NONE)?;
        self.visit(move |control, now| control.connection_detail(id, now))
    }

    /// Says whether there was such a connection.
    pub fn drop_connection(&self, id: u64) -> Result<bool, CallError> {
        let _pass = self.moratorium.pass()?;
        self.visit(move |control, now| control.drop_connection(id, now))
    }

    /// A LUN of this target that no host knows as another disk.
    pub fn unused_lun(&self, target: &str) -> Result<Option<u16>, CallError> {
        let target = target.to_owned();
        self.visit(move |control, _| control.unused_lun(&target))
    }

    /// Logs it, and keeps it for `status`.
    pub fn note_event(&self, kind: &'static str, is_warning: bool, text: String) {
        self.tell(move |control, now| control.note_event(kind, is_warning, text, now));
    }

    /// For what must not be lost. The queue is full only while the control core is stalled, which the watchdog ends.
    pub(super) fn tell(&self, visit: impl FnOnce(&mut Control, Time) + Send + 'static) {
        _ = self.visits.send(Box::new(visit));
        self.bell.ring();
    }

    /// Visits run in order. One that has timed out may still run.
    pub(super) fn visit<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Control, Time) -> T + Send + 'static,
    ) -> Result<T, CallError> {
        self.exchange(&self.visits, |reply| -> Visit {
            Box::new(move |control, now| _ = reply.try_send(visit(control, now)))
        })
    }

    fn exchange<M, T>(&self, queue: &SyncSender<M>, message: impl FnOnce(SyncSender<T>) -> M) -> Result<T, CallError> {
        let unavailable = |why| CallError::new(CallErrorKind::Unavailable, why);
        let (reply, answer) = mpsc::sync_channel(1);
        match queue.try_send(message(reply)) {
            Ok(()) => self.bell.ring(),
            Err(TrySendError::Full(_)) => return Err(unavailable("too many calls are waiting; try again")),
            Err(TrySendError::Disconnected(_)) => return Err(unavailable("the target has stopped; start it again")),
        }
        answer.recv_timeout(ANSWER_WITHIN).map_err(|_| unavailable("the target is starting or stopping; try again"))
    }
}
