//! One core's commands that wait for a buffer.

use std::collections::VecDeque;
use std::time::Duration;

use tiderace_reactor::{Payer, Pool, Time, Want};

use crate::wait_queues::WaitQueues;
use crate::{CommandHandle, Event};

/// Commands of a stuck disk could do nothing with a buffer, so they are offered one only this often.
const STUCK_RETRY: Duration = Duration::from_millis(10);

/// All that the pool goes by. If it refuses one command, it refuses all that are alike in this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    connection: u16,
    target: u16,
    volume: Option<u16>,
    size: usize,
    arriving: bool,
}

impl From<Want> for Kind {
    fn from(Want { bytes, payer, arriving }: Want) -> Self {
        let Payer { connection, target, volume } = payer;
        Self { connection, target, volume, size: Pool::size_for(bytes), arriving }
    }
}

pub(crate) struct BufferWaits {
    /// At most one for each command.
    queues: WaitQueues<Kind, (CommandHandle, Want)>,
    /// Only commands of stuck disks are waiting, and they are passed over until then.
    passed_over_until: Time,
}

impl BufferWaits {
    pub fn new(commands: usize) -> Self {
        Self { queues: WaitQueues::new(commands), passed_over_until: Time::ZERO }
    }

    /// Whether buffers have come back that belong to those who were waiting already.
    #[inline]
    pub fn come_first(&self, pool: &Pool, now: Time) -> bool {
        !self.queues.is_empty() && pool.refilled() && now >= self.passed_over_until
    }

    pub fn push(&mut self, handle: CommandHandle, want: Want, is_stuck: bool) {
        if !is_stuck {
            self.passed_over_until = Time::ZERO;
        }
        self.queues.push(want.into(), (handle, want));
    }

    pub fn handles(&self) -> impl Iterator<Item = CommandHandle> {
        self.queues.iter().map(|(handle, _)| handle)
    }

    pub fn cancel(&mut self, chosen: impl Fn(CommandHandle) -> bool) {
        self.queues.remove(|(handle, _)| chosen(handle));
    }

    /// Hands out the buffers that have come back. Says when to call again if nothing else happens.
    #[inline]
    pub fn grant(
        &mut self,
        pool: &mut Pool,
        events: &mut VecDeque<(CommandHandle, Event)>,
        is_stuck: impl Fn(u16) -> bool,
        now: Time,
    ) -> Time {
        if self.queues.is_empty() || !pool.refilled() {
            pool.clear_refilled();
            return Time::NEVER;
        }
        if now < self.passed_over_until {
            return self.passed_over_until;
        }
        pool.clear_refilled();
        let mut only_stuck_are_left = true;
        self.queues.serve(|(handle, want)| {
            let Some(buffer) = pool.take(want) else {
                only_stuck_are_left &= want.payer.volume.is_some_and(&is_stuck);
                return false;
            };
            events.push_back((handle, Event::Granted(buffer)));
            true
        });
        if only_stuck_are_left && !self.queues.is_empty() {
            self.passed_over_until = now + STUCK_RETRY;
        }
        Time::NEVER
    }
}
