//! What follows a change that has been made. It runs on the caller's thread, so the next change does not wait for it.

use std::time::{Duration, Instant};

use tiderace_config::Step;

use super::change::Made;
use super::request::Outcome;
use crate::runtime::handle::Handle;

/// For the cores to confirm a change, and the disks that it has removed to be closed.
const SETTLED_WITHIN: Duration = Duration::from_secs(3);
const SETTLED_POLL: Duration = Duration::from_millis(2);
/// A change with this many steps, as when it removes many volumes, leaves holes in the heap that are worth giving back.
const TRIMMED_FROM_STEPS: usize = 256;
const LOGGED_STEPS: usize = 20;

pub(super) fn log(Outcome { generation, steps, notes, .. }: &Outcome, handle: &Handle) {
    let line = |step: &Step| {
        format!("{} {}{}", step.action, step.text, if step.needs_restart { " (needs `tiderace upgrade`)" } else { "" })
    };
    let mut lines = Vec::from_iter(steps.iter().take(LOGGED_STEPS).map(line));
    if steps.len() > LOGGED_STEPS {
        lines.push(format!("and {} more", steps.len() - LOGGED_STEPS));
    }
    let what = if lines.is_empty() { "only its text differs".into() } else { lines.join("; ") };
    handle.note_event("config", false, format!("config generation {generation} is in force: {what}"));
    for note in notes.iter().take(LOGGED_STEPS) {
        tracing::warn!("{note}");
    }
}

/// Waits a little for a change to be in force everywhere.
pub(crate) fn settle(Made { mut outcome, removed, is_published }: Made, handle: &Handle) -> Outcome {
    let Some(removed) = removed else { return outcome };
    let deadline = Instant::now() + SETTLED_WITHIN;
    let progress = loop {
        let removed = removed.clone();
        let progress = handle.visit(move |control, _| control.revision_progress(&removed)).unwrap_or_default();
        if progress == (true, true) || Instant::now() >= deadline {
            break progress;
        }
        std::thread::sleep(SETTLED_POLL);
    };
    let note = match progress {
        (false, _) => Some("a data core does not answer, and takes the change when it does; see `tiderace status`"),
        (true, false) => Some("a removed volume is still waiting for its disk; see `tiderace status`"),
        (true, true) => None,
    };
    if let Some(note) = note {
        tracing::warn!("{note}");
        outcome.notes.push(note.into());
    }
    if let Some(config) = handle.pools.config().filter(|_| is_published) {
        outcome.notes.extend(handle.group.await_generation(&config, outcome.generation));
    }
    if outcome.steps.len() >= TRIMMED_FROM_STEPS {
        tiderace_reactor::trim_heap();
    }
    outcome
}
