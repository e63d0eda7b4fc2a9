//! Upgrades: the pause, and then either taking everything back or going on in a new target.

use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::Volume;
use tiderace_engine::control::{HandoverRoom, ListenerSettings, Listeners, PauseOutcome};
use tiderace_engine::status::AtMost;
use tiderace_handover::{Checkpoint, Descriptor, decode, encode};

use tiderace_reactor::Handle;

use super::World;
use super::target::{Possessions, Target};
use crate::network::SimNetwork;

/// Whatever has gone wrong, the pause has come to rest or been given up by then.
const PAUSE_ENDS_WITHIN: Duration = Duration::from_millis(4100);
const RDMA_CLOSED_WITHIN: Duration = Duration::from_secs(1);
/// For calls that had hung, once the faults have ended.
const RDMA_GONE_WITHIN: Duration = Duration::from_secs(20);

impl World {
    /// Does what `tiderace upgrade` does. An error says why the old target serves on.
    ///
    /// Here the new target starts only when the old one has closed its RDMA connections. If a fault keeps the old one
    /// from that, all faults end, since nothing here cleans up after a process.
    pub fn upgrade(&mut self) -> Result<(), String> {
        self.history.push((self.now(), "upgrade".into()));
        let volumes = self.pause_hosts()?;
        let Target { control, late_writes, .. } = &mut self.target;
        let checkpoint = control.checkpoint(late_writes, Vec::new(), &mut HandoverRoom::new(self.spare_bytes));
        let checkpoint = checkpoint.map(|(checkpoint, _)| checkpoint).inspect_err(|why| self.note_refusal(why))?;
        let control = &mut self.target.control;
        let checkpoint: Checkpoint = decode(&encode(&checkpoint)).expect("the new target reads what the old one wrote");
        let mut sockets = Vec::from_iter(control.take_sockets().into_iter().map(Some));
        let socket = |Descriptor(place)| Ok(sockets[place].take().expect("each connection has its own socket"));
        self.replace_target(volumes, &checkpoint, socket).unwrap_or_else(|why| panic!("{why}"));
        self.machine.with(|machine| {
            machine.env.note("upgrade");
            if checkpoint.connections.iter().any(|connection| !connection.unread.0.is_empty()) {
                machine.env.note("unread bytes handed over");
            }
        });
        Ok(())
    }

    /// Goes on in a new target from another's checkpoint, whose hosts stay silent. After an error the world is of no use.
    pub fn take_over_from(&mut self, checkpoint: &Checkpoint) -> Result<(), String> {
        let (volumes, network) = (self.pause_hosts()?, SimNetwork(self.machine.clone()));
        self.replace_target(volumes, checkpoint, |_| Ok(network.silent_socket()))
    }

    fn replace_target(
        &mut self,
        volumes: Vec<Arc<Volume>>,
        checkpoint: &Checkpoint,
        socket: impl FnMut(Descriptor) -> Result<Handle, String>,
    ) -> Result<(), String> {
        let possessions = self.possessions(volumes);
        let rdma_devices = self.target.control.open_rdma_devices();
        self.leave();
        self.renumber_disks(&possessions.volumes);
        let config = self.config().clone();
        self.machine.with(|machine| machine.rings.clear());
        self.target = Target::with(&self.machine, config, &self.options, possessions);
        let now = self.now();
        let Target { control, late_writes, .. } = &mut self.target;
        control.stand_by(&rdma_devices, now);
        control.turn(now);
        let save_numbers = Arc::new(|_: &_| Ok(()));
        control.adopt(checkpoint, socket, late_writes, save_numbers, now)?;
        control.take_over(checkpoint, "simulated", now);
        control.listen_on_rdma();
        self.nudge_control();
        Ok(())
    }

    /// An upgrade whose new process fails when hosts have been paused for so long.
    pub fn fail_upgrade(&mut self, after: Duration) -> Result<(), String> {
        self.history.push((self.now(), format!("upgrade that fails after {after:?}")));
        self.pause_hosts()?;
        self.run_for(after);
        self.machine.with(|machine| machine.env.note("upgrade taken back"));
        self.take_back();
        Ok(())
    }

    /// An upgrade that is given up after so many steps of its pause, whatever the connections are doing then.
    pub fn interrupt_upgrade(&mut self, steps: u64) -> Result<(), String> {
        self.history.push((self.now(), format!("upgrade that is given up after {steps} steps")));
        let (_, outcomes) = self.begin_pause().inspect_err(|why| self.note_refusal(why))?;
        self.run_steps(steps, Duration::from_millis(10));
        // Nothing but a core that does not answer ends a pause between the rest and its outcome.
        if self.target.control.status(AtMost::NONE).upgrade_waits_for != Some("open commands to end") {
            _ = self.await_outcome(&outcomes);
        }
        self.machine.with(|machine| machine.env.note("upgrade interrupted"));
        self.take_back();
        Ok(())
    }

    fn begin_pause(&mut self) -> Result<(Vec<Arc<Volume>>, PauseOutcome), String> {
        // For the cores to say which disks are stuck.
        self.status();
        let now = self.now();
        let volumes = self.target.control.offer_volumes()?;
        let outcomes = self.target.control.pause_hosts(HandoverRoom::new(self.spare_bytes).most_unread_bytes(), now)?;
        self.nudge_control();
        Ok((volumes, outcomes))
    }

    fn await_outcome(&mut self, outcomes: &PauseOutcome) -> Result<(), String> {
        let mut outcome = None;
        self.run_within(PAUSE_ENDS_WITHIN, "the pause", |_| {
            outcome = outcomes.try_recv().ok();
            outcome.is_some()
        });
        outcome.expect("the wait has ended")
    }

    fn pause_hosts(&mut self) -> Result<Vec<Arc<Volume>>, String> {
        let paused = self.begin_pause().and_then(|(volumes, outcomes)| self.await_outcome(&outcomes).map(|()| volumes));
        paused.inspect_err(|why| self.note_refusal(why))
    }

    fn note_refusal(&mut self, why: &str) {
        self.history.push((self.now(), format!("the upgrade is refused: {why}")));
        self.machine.with(|machine| machine.env.note("upgrade refused"));
        self.take_back();
    }

    fn take_back(&mut self) {
        let now = self.now();
        self.target.control.resume(now);
        self.nudge_control();
    }

    /// The new target gives its volumes the first slots, in the order of the config.
    fn renumber_disks(&self, volumes: &[Arc<Volume>]) {
        self.machine.with(|machine| {
            let behind = |volume: &Arc<Volume>| {
                machine.disks.volumes.values().find(|(_, identity, _)| *identity == volume.info.identity).copied()
            };
            machine.disks.volumes = (0..).zip(volumes).filter_map(|(slot, it)| Some((slot, behind(it)?))).collect();
        });
    }

    fn possessions(&self, volumes: Vec<Arc<Volume>>) -> Possessions {
        let control = &self.target.control;
        let inherited = |wanted: &ListenerSettings| {
            let (_, socket) = control.tcp_listeners().find(|(settings, _)| settings.url == wanted.url)?;
            Some((socket.clone(), socket.address))
        };
        let listeners = Listeners::inherit(SimNetwork(self.machine.clone()), control.config(), inherited);
        Possessions { volumes, disks: self.target.disks.clone(), listeners: listeners.expect("all are handed over") }
    }

    fn leave(&mut self) {
        self.target.control.leave();
        self.target.control.close_rdma_connections();
        self.nudge_control();
        let deadline = self.now() + RDMA_CLOSED_WITHIN;
        while !self.target.control.has_closed_rdma() && self.step(deadline) {}
        if !self.target.control.has_closed_rdma() {
            self.heal();
            self.run_within(RDMA_GONE_WITHIN, "closing RDMA", |world| world.target.control.has_closed_rdma());
        }
    }
}
