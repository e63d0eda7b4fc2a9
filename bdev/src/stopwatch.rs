//! Where a slow command's time has gone.

use std::time::Duration;

use tiderace_reactor::Time;

use crate::Op;

const SLOW: Duration = Duration::from_millis(10);

/// What is left of a command's time was spent on the fabric, or on its host.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Buffer,
    /// For a limit, or in the disk's queue for a range lock.
    Held,
    Disk,
}

#[derive(Clone, Copy, Debug)]
pub struct SlowCommand {
    pub op: Op,
    pub volume: u16,
    pub aborted: bool,
    pub buffer_us: u32,
    pub held_us: u32,
    pub disk_us: u32,
    pub fabric_us: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Stopwatch {
    began: Time,
    lapped: Time,
    micros: [u32; 3],
}

fn micros(time: Duration) -> u32 {
    u32::try_from(time.as_secs()).unwrap_or(u32::MAX).saturating_mul(1_000_000).saturating_add(time.subsec_micros())
}

impl Stopwatch {
    /// With [`Time::NEVER`] it finds nothing slow.
    #[inline]
    pub fn new(began: Time) -> Self {
        Self { began, lapped: began, micros: [0; 3] }
    }

    #[inline]
    pub fn began(&self) -> Time {
        self.began
    }

    /// Puts the time since the last lap down to `wait`.
    #[inline]
    pub fn lap(&mut self, now: Time, wait: impl FnOnce() -> Option<Wait>) {
        if now > self.lapped {
            let time = now.since(self.lapped);
            self.lapped = now;
            if let Some(wait) = wait() {
                self.add(wait, time);
            }
        }
    }

    pub fn add(&mut self, wait: Wait, time: Duration) {
        self.micros[wait as usize] = self.micros[wait as usize].saturating_add(micros(time));
    }

    /// Of the time that was put down to the disk, this much was spent before it.
    #[inline]
    pub fn was_held(&mut self, time: Duration) {
        if time.is_zero() {
            return;
        }
        let time = time.min(Duration::from_micros(self.micros[Wait::Disk as usize].into()));
        self.micros[Wait::Disk as usize] -= micros(time);
        self.add(Wait::Held, time);
    }

    #[inline]
    pub fn is_slow(&self, now: Time) -> bool {
        now >= self.began + SLOW && self.began != Time::NEVER
    }

    pub fn result(&self, op: Op, volume: u16, aborted: bool) -> SlowCommand {
        let [buffer_us, held_us, disk_us] = self.micros;
        let fabric_us = self.micros.into_iter().fold(micros(self.lapped.since(self.began)), u32::saturating_sub);
        SlowCommand { op, volume, aborted, buffer_us, held_us, disk_us, fabric_us }
    }
}
