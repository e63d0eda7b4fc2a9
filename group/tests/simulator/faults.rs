//! The faults that a seed injects. Each is over within [`LONGEST_FAULT`], or lasts for good.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::{Record, update};

use crate::client::Client;
use crate::machine::{Machine, State};
use crate::simulation::Simulation;
use crate::world::{LONGEST_FAULT, Odds, record_object, volume_name};

/// It befalls this machine, if any one, for so long.
type Fault = fn(&mut Simulation, &Rc<Machine>, Duration);

pub const FAULTS: [(&str, Fault); 15] = [
    ("kill", |_, machine, time| {
        machine.kill();
        start_after(machine, time);
    }),
    ("reboot", |_, machine, time| {
        machine.lose_power();
        start_after(machine, time);
    }),
    ("death", |_, machine, _| machine.lose_power()),
    ("stop", |_, machine, time| {
        machine.stop();
        start_after(machine, time);
    }),
    ("upgrade", |_, machine, _| machine.start()),
    ("freeze", |_, machine, time| machine.freeze(time)),
    ("cut", |simulation, machine, time| machine.cut_until.set(simulation.world.now() + time)),
    ("fault report", |simulation, machine, time| machine.faulty_until.set(simulation.world.now() + time)),
    ("clock rate", |simulation, machine, _| {
        machine.set_clock_rate([50, 80, 99, 101, 125, 200][simulation.world.below(6)])
    }),
    ("clock jump", |simulation, machine, time| match simulation.world.below(3) {
        0 => machine.move_clock(|reading| reading.saturating_sub(time * 100)),
        _ => machine.move_clock(|reading| reading + time * 100),
    }),
    ("second process", |simulation, machine, _| simulation.add_machine(machine.name.clone()).start()),
    ("cluster pause", |simulation, _, time| simulation.world.paused_until.set(simulation.world.now() + time)),
    ("drain or undrain", |simulation, machine, _| {
        simulation.change_config(|config| toggle(&mut config.drained, machine.name.clone()));
    }),
    ("other volumes", |simulation, _, _| {
        let world = &simulation.world;
        simulation.change_config(|config| {
            for _ in 0..=world.below(8) {
                toggle(&mut config.volumes, volume_name(world.below(world.shape.volumes)));
            }
        });
    }),
    ("edit of a record", |simulation, machine, _| {
        let world = &simulation.world;
        let client = Client::connect(world, &machine.cut_until);
        let object = record_object(world.below(world.shape.volumes));
        world.scheduler.spawn(None, async move {
            _ = update(&client, &object, |record: &mut Record| record.bytes += 512).await;
        });
    }),
];

fn toggle(names: &mut BTreeSet<String>, name: String) {
    if !names.remove(&name) {
        names.insert(name);
    }
}

/// A stop that has not ended by then is cut short.
fn start_after(machine: &Rc<Machine>, time: Duration) {
    let shared = machine.clone();
    machine.world.scheduler.spawn(None, async move {
        shared.world.scheduler.sleep(time).await;
        if shared.state.get() != State::Running {
            shared.start();
        }
    });
}

impl Simulation {
    /// Injects `count` faults, up to `apart` from each other, and waits until they are over.
    pub fn suffer(&mut self, count: usize, apart: Duration, odds: Odds) {
        let world = self.world.clone();
        self.log.push(format!("{odds:?}"));
        world.odds.set(odds);
        for _ in 0..count {
            self.run_for(world.time_below(apart));
            let (name, inject) = FAULTS[world.below(FAULTS.len())];
            let machine = self.machines[world.below(self.machines.len())].clone();
            let time = world.long_time();
            self.log.push(format!("{:.3?}: {name}, {} in {}, {time:.3?}", world.now(), machine.name, machine.seat()));
            world.count(name);
            inject(self, &machine, time);
        }
        self.run_for(apart);
        world.odds.take();
        self.run_for(LONGEST_FAULT);
        if self.machines.iter().all(|machine| machine.state.get() == State::Down) {
            self.machines[0].start();
        }
    }
}
