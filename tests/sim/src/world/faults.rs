//! Starting and ending faults.

use tiderace_reactor::Lane;

use super::World;
use crate::env::{ANY_LANE, Event};
use crate::machine::Machine;
use crate::rdma::{EventFaults, RdmaEvent};
use crate::{Effects, Fault};

impl World {
    /// Takes effect between the last step and the next.
    pub fn inject(&mut self, fault: Fault) {
        self.history.push((self.now(), format!("{fault:?}")));
        match fault {
            Fault::PowerLoss(host, time) => self.machine.with(|machine| {
                machine.env.note("power loss");
                self.hosts[host.0].lose_power(machine, time);
                machine.env.soon(Event::Host(host.0));
            }),
            Fault::HangUp(host) => self.hang_up(host),
            Fault::Manage(host, manage) => self.nudge(host).errands.push_back(manage),
            Fault::StickDisk(volume) => self.disk(volume, |disk| disk.stuck = true),
            Fault::FreeDisk(volume) => self.disk(volume, |disk| disk.stuck = false),
            Fault::FailDisk(volume, kind, errno) => self.disk(volume, |disk| disk.fail_next(kind, errno)),
            Fault::PullDisk(volume) => self.disk(volume, |disk| disk.set_present(false)),
            Fault::ReturnDisk(volume) => self.disk(volume, |disk| disk.set_present(true)),
            _ => self.machine.with(|machine| strike(machine, fault)),
        }
        self.target.wake();
    }

    /// Ends every fault. Hosts that have lost power still take their time.
    pub fn heal(&mut self) {
        self.history.push((self.now(), "all is healed".into()));
        self.machine.with(|Machine { env, rdma, disks, net, .. }| {
            net.small_windows.clear();
            env.event_faults = EventFaults::default();
            env.end_holds();
            rdma.heal(env);
            self.target.disks.values().for_each(|&disk| disks.visit(env, disk, |disk| disk.heal()));
        });
        self.target.wake();
    }

    pub fn effects(&self) -> Effects {
        self.machine.with(|machine| machine.env.effects.clone())
    }

    /// Removals that wait for the target to close the device.
    pub fn blocked_removals(&self) -> usize {
        self.machine.with(|machine| machine.rdma.blocked_removals())
    }
}

fn strike(Machine { env, rdma, net, .. }: &mut Machine, fault: Fault) {
    match fault {
        Fault::Remove(card) => rdma.remove_card(env, card),
        Fault::RemoveSlowly(card) => rdma.remove_card_slowly(env, card),
        Fault::Return(card) => rdma.return_card(env, card),
        Fault::Refit(card, limits) => rdma.refit_card(env, card, limits),
        Fault::Fatal(card) => rdma.fail_card(env, card),
        Fault::PortDown(card) => rdma.set_port(env, card, false),
        Fault::PortUp(card) => rdma.set_port(env, card, true),
        Fault::MoveAddress(card) => rdma.move_address(env, card),
        Fault::QueueError => rdma.break_queue(env),
        Fault::LoseEvents(percent) => env.event_faults.lose_percent = percent,
        Fault::DelayEvents(time) => {
            [RdmaEvent::Announce, RdmaEvent::Notify].into_iter().for_each(|event| env.hold(Event::Rdma(event), time));
        }
        Fault::ReorderEvents => env.event_faults.reorder = true,
        Fault::LoseCompletions(count) => rdma.injected_faults.completions_to_lose = count,
        Fault::DelayCompletions(time) => rdma.delay_completions(env, time),
        Fault::EndlessDrain => rdma.injected_faults.endless_drain = true,
        Fault::Status(status) => rdma.injected_faults.status = Some(status),
        Fault::Call(call, trouble) => rdma.injected_faults.calls.push((call, trouble)),
        Fault::StallWorkers(name, time) => env.hold(Event::Job(Lane(name, ANY_LANE)), time),
        Fault::StallCore(core, time) => env.hold(Event::Core(core), time),
        Fault::StallControl(time) => env.hold(Event::Control, time),
        Fault::ReadSlowly(host, bytes) => _ = net.small_windows.insert(host.0, bytes),
        Fault::StallHost(host, time) => env.hold(Event::Host(host.0), time),
        _ => unreachable!("{fault:?} is not the machine's"),
    }
}
