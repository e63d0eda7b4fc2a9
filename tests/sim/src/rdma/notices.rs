//! Async and hotplug events on their way to the target, and the faults that events of every kind share.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use tiderace_rdma::AsyncEvent;

use super::{Rdma, RdmaEvent};
use crate::env::{Env, Event};

#[derive(Clone, Copy)]
pub(super) enum Notice {
    Hotplug,
    Async(u32, AsyncEvent),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct EventFaults {
    pub lose_percent: u8,
    pub reorder: bool,
}

impl EventFaults {
    pub(super) fn loses(self, env: &mut Env, kind: &str) -> bool {
        let lost = self.lose_percent > 0 && env.random.percent(self.lose_percent);
        if lost {
            env.note(format!("{kind} event lost"));
        }
        lost
    }

    /// Which of the waiting events goes next.
    pub(super) fn choose(self, env: &mut Env, waiting: usize) -> usize {
        let chosen = if self.reorder && waiting > 1 { env.random.index(waiting) } else { 0 };
        if chosen > 0 {
            env.note("events reordered");
        }
        chosen
    }
}

pub(crate) struct Notices {
    waiting: VecDeque<Notice>,
    pub hotplug_descriptor: RawFd,
}

impl Notices {
    pub(super) fn new(env: &mut Env) -> Self {
        Self { waiting: VecDeque::new(), hotplug_descriptor: env.new_descriptor() }
    }
}

impl Rdma {
    pub(super) fn notify(&mut self, env: &mut Env, notice: Notice) {
        if !env.event_faults.loses(env, if matches!(notice, Notice::Hotplug) { "hotplug" } else { "async" }) {
            self.notices.waiting.push_back(notice);
            env.soon(Event::Rdma(RdmaEvent::Notify));
        }
    }

    pub(super) fn deliver_notice(&mut self, env: &mut Env) {
        let chosen = env.event_faults.choose(env, self.notices.waiting.len());
        match self.notices.waiting.remove(chosen) {
            Some(Notice::Hotplug) => env.set_readable(self.notices.hotplug_descriptor, true),
            Some(Notice::Async(index, event)) if self.device(index).contexts > 0 => {
                self.device(index).async_events.push(event);
                env.set_readable(self.device(index).async_descriptor, true);
            }
            Some(Notice::Async(..)) | None => {}
        }
        if !self.notices.waiting.is_empty() {
            env.soon(Event::Rdma(RdmaEvent::Notify));
        }
    }
}
