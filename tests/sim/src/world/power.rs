//! What becomes of the target's own machine.

use std::time::Duration;

use tiderace_reactor::Lane;

use super::{Options, World};
use crate::env::Event;

impl World {
    /// The target on its next boot, if power is lost now, and how many blocks that has cost.
    ///
    /// Its disks must be `volatile`. New hosts then find fault with any loss but of writes that were never flushed.
    pub fn cut_power(mut self, config: &str) -> (Self, usize) {
        let mut state = self.machine.with(|machine| machine.disks.state.clone());
        state.boot += 1;
        let mut next = Self::start(self.seed, config, &Options::default(), state);
        let (mut random, mut lost) = (crate::Random::new(self.fingerprint), 0);
        for (index, volume) in next.target.control.config().volumes.clone().iter().enumerate() {
            if volume.path().is_some() {
                lost += self.disk(&volume.name, |old| next.disk(&volume.name, |new| new.inherit(old, &mut random)));
                std::mem::swap(&mut next.ledgers[index], &mut self.ledgers[index]);
                next.ledgers[index].lose_power();
            }
        }
        (next, lost)
    }

    pub fn fail_state_folder(&mut self, fails: bool) {
        self.machine.with(|machine| machine.disks.state.fails = fails);
    }

    pub fn hang_state_folder(&mut self, duration: Duration) {
        self.machine.with(|machine| machine.env.hold(Event::Job(Lane("state", 0)), duration));
    }
}
