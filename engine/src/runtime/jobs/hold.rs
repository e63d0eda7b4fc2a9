//! Stops a copier between two steps, so that the next process can go on with its copy after an upgrade.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::lock;

/// What a copier has come to, beside its gate.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub untouched_from: Option<u64>,
    pub shares_blocks: bool,
}

struct State {
    is_held: bool,
    is_working: bool,
    /// `None` once the copy has failed.
    position: Option<Position>,
}

pub(super) struct Hold {
    state: Mutex<State>,
    changed: Condvar,
}

impl Hold {
    pub fn new(position: Position) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { is_held: false, is_working: false, position: Some(position) }),
            changed: Condvar::new(),
        })
    }

    fn wait_for_release(&self) -> MutexGuard<'_, State> {
        self.changed.wait_while(lock(&self.state), |state| state.is_held).unwrap_or_else(PoisonError::into_inner)
    }

    /// For the copier, before it changes its draft. After an upgrade that has succeeded, this never returns.
    pub fn begin_work(&self) {
        self.wait_for_release().is_working = true;
    }

    /// `None` if the work has failed.
    pub fn end_work(&self, position: Option<Position>) {
        let mut state = lock(&self.state);
        state.is_working = false;
        state.position = state.position.and(position);
        self.changed.notify_all();
    }

    /// `None` if the copier has failed, or is still at work at the deadline.
    pub fn hold(&self, deadline: Instant) -> Option<Position> {
        let mut state = lock(&self.state);
        state.is_held = true;
        let waited =
            self.changed.wait_timeout_while(state, deadline.saturating_duration_since(Instant::now()), |state| {
                state.is_working
            });
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.position.filter(|_| !state.is_working)
    }

    pub fn release(&self) {
        lock(&self.state).is_held = false;
        self.changed.notify_all();
    }
}

/// Dropped before a draft, it keeps that from being deleted while another process may have it.
pub(super) struct DraftGuard(pub Arc<Hold>);

impl Drop for DraftGuard {
    fn drop(&mut self) {
        self.0.wait_for_release().position = None;
    }
}
