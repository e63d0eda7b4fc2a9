//! What outlasts a gateway's process: its name, seat, clock, link and config.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::Settings;
use tiderace_reactor::Time;

use crate::scheduler::Process;
use crate::session::Session;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Down,
    Running,
    /// It releases its volumes, and then leaves the group.
    Stopping,
}

#[derive(Clone, Copy)]
struct Clock {
    /// When it was last set, and to what.
    set_at: Duration,
    set_to: Duration,
    rate_percent: u32,
}

pub struct Machine {
    pub world: Rc<World>,
    pub name: String,
    pub process: Rc<Process>,
    pub state: Cell<State>,
    pub cut_until: Rc<Cell<Duration>>,
    /// It reports a fault before this time.
    pub faulty_until: Cell<Duration>,
    pub config: RefCell<Rc<Settings>>,
    /// Tells it from another machine of the same name.
    number: usize,
    boots: Cell<u64>,
    clock: Cell<Clock>,
}

impl Machine {
    pub fn new(world: &Rc<World>, name: String, number: usize) -> Rc<Self> {
        let uptime = world.time_below(Duration::from_secs(1_000_000));
        Rc::new(Self {
            world: world.clone(),
            name,
            process: Rc::default(),
            state: State::Down.into(),
            cut_until: Rc::default(),
            faulty_until: Cell::default(),
            config: world.config.clone(),
            number,
            boots: 0.into(),
            clock: Clock { set_at: world.now(), set_to: uptime, rate_percent: 100 }.into(),
        })
    }

    pub fn seat(&self) -> String {
        format!("machine.{}.boot.{}", self.number, self.boots.get())
    }

    pub fn start(self: &Rc<Self>) {
        self.state.set(State::Running);
        self.reconnect();
    }

    /// Drops all volumes without waiting, and goes on as a new client in the same seat.
    pub fn reconnect(self: &Rc<Self>) {
        self.process.kill();
        self.world.scheduler.spawn(Some(&self.process), Session::new(self).run());
    }

    pub fn kill(&self) {
        self.process.kill();
        self.state.set(State::Down);
    }

    /// Its next process has another seat.
    pub fn lose_power(&self) {
        self.kill();
        self.boots.update(|boots| boots + 1);
    }

    pub fn stop(&self) {
        if self.state.get() == State::Running {
            self.state.set(State::Stopping);
        }
    }

    pub fn freeze(&self, time: Duration) {
        self.process.frozen_until.update(|end| end.max(self.world.now() + time));
    }

    pub fn now(&self) -> Time {
        Time::ZERO + self.reading()
    }

    /// By its own clock.
    pub async fn sleep(&self, time: Duration) {
        self.world.scheduler.sleep(time * 100 / self.clock.get().rate_percent).await;
    }

    pub fn set_clock_rate(&self, rate_percent: u32) {
        self.clock.set(Clock { set_at: self.world.now(), set_to: self.reading(), rate_percent });
    }

    pub fn move_clock(&self, to: impl FnOnce(Duration) -> Duration) {
        self.clock.set(Clock { set_at: self.world.now(), set_to: to(self.reading()), ..self.clock.get() });
    }

    fn reading(&self) -> Duration {
        let Clock { set_at, set_to, rate_percent } = self.clock.get();
        set_to + (self.world.now() - set_at) * rate_percent / 100
    }
}
