//! Keeps the config, the pools and the jobs as they are while an upgrade passes them on.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{CallError, CallErrorKind, lock};

/// A caller is answered within 25 s.
const CALLS_WAIT_AT_MOST: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    None,
    /// It begins when the last pass is given back. Further ones are given until then, since a holder may need a second.
    Wanted,
    InForce,
    /// Another process has everything.
    ForGood,
}

#[derive(Default)]
struct State {
    phase: Phase,
    passes: usize,
}

#[derive(Clone, Default)]
pub(crate) struct Moratorium(Arc<(Mutex<State>, Condvar)>);

/// No moratorium begins while this exists.
pub(crate) struct Pass(Moratorium);

impl Moratorium {
    /// `None` if a moratorium is still in force after this time, or is for good.
    pub fn pass_within(&self, within: Duration) -> Option<Pass> {
        let (state, changed) = &*self.0;
        let waited = changed.wait_timeout_while(lock(state), within, |state| state.phase == Phase::InForce);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if matches!(state.phase, Phase::InForce | Phase::ForGood) {
            return None;
        }
        state.passes += 1;
        Some(Pass(self.clone()))
    }

    /// For a call that changes something.
    pub fn pass(&self) -> Result<Pass, CallError> {
        self.pass_within(CALLS_WAIT_AT_MOST)
            .ok_or_else(|| CallError::new(CallErrorKind::Unavailable, "an upgrade is under way; try again"))
    }

    /// Says whether all passes have come back in time, and it is in force.
    pub fn begin(&self, within: Duration) -> bool {
        let (state, changed) = &*self.0;
        let mut state = lock(state);
        state.phase = if state.passes == 0 { Phase::InForce } else { Phase::Wanted };
        let waited = changed.wait_timeout_while(state, within, |state| state.phase == Phase::Wanted);
        let (mut state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            state.phase = Phase::None;
        }
        !waited.timed_out()
    }

    pub fn end(&self) {
        self.set(Phase::None);
    }

    pub fn make_final(&self) {
        self.set(Phase::ForGood);
    }

    pub fn is_final(&self) -> bool {
        lock(&self.0.0).phase == Phase::ForGood
    }

    fn set(&self, phase: Phase) {
        let (state, changed) = &*self.0;
        lock(state).phase = phase;
        changed.notify_all();
    }
}

impl Pass {
    pub fn moratorium(&self) -> &Moratorium {
        &self.0
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let (state, changed) = &*self.0.0;
        let mut state = lock(state);
        state.passes -= 1;
        if state.passes == 0 && state.phase == Phase::Wanted {
            state.phase = Phase::InForce;
            changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_begins_with_the_last_pass_and_keeps_further_ones_waiting() {
        let moratorium = Moratorium::default();
        let first = moratorium.pass().unwrap();
        assert!(!moratorium.begin(Duration::from_millis(10)));
        std::thread::scope(|scope| {
            let has_begun = scope.spawn(|| moratorium.begin(Duration::from_secs(60)));
            while lock(&moratorium.0.0).phase != Phase::Wanted {
                std::thread::yield_now();
            }
            drop((moratorium.pass().unwrap(), first));
            assert!(has_begun.join().unwrap());
        });
        assert!(moratorium.pass_within(Duration::from_millis(10)).is_none());
        moratorium.end();
        assert!(moratorium.pass().is_ok());
        moratorium.make_final();
        assert!(moratorium.pass_within(Duration::MAX).is_none());
    }
}
