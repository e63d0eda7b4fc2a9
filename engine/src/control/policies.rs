//! Changes of a volume's policy: decided here one at a time, stored, put in force on every core, and only then answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::{
    Caller, Change, CommandHandle, ControlOp, ControlReply, ControlRequest, Failure, Notice, Policy, PolicyEvent,
    Reservations,
};
use tiderace_config::text::printable;
use tiderace_nvme::Status;
use tiderace_reactor::{Lane, Time, Workers};

use super::connections::ConnectionId;
use super::{Control, DiskDone, DiskFinder, Done, Platform};
use crate::data::ToCore;

/// From a change's arrival until it is stored. Hosts give a command 30 s.
const STORED_WITHIN: Duration = Duration::from_secs(10);
/// How long a preemption waits for the loser's writes. Then it is answered, and the volume's I/O waits in its place.
const SETTLED_WITHIN: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 1024;

/// Where a reply goes.
#[derive(Clone, Copy)]
pub enum Asker {
    Core { core: usize, number: u32 },
    Admin { queue: ConnectionId, handle: CommandHandle },
}

struct Waiting {
    asker: Asker,
    from: ConnectionId,
    caller: Arc<Caller>,
    change: Change,
    deadline: Time,
}

struct Saving {
    /// `None` once it has been told that this takes too long. The change still takes effect if it is stored.
    asker: Option<Asker>,
    deadline: Time,
    reservations: Reservations,
    /// What the same command has asked for, if it differs.
    write_protected: Option<bool>,
    event: PolicyEvent,
}

#[derive(Default)]
struct Keeper {
    policy: Arc<Policy>,
    waiting: VecDeque<Waiting>,
    saving: Option<Saving>,
    /// A save has failed, so the file may hold either state.
    in_doubt: bool,
}

struct Round {
    asker: Option<Asker>,
    unanswered_cores: usize,
    /// Kept until all cores have answered, so that none of them frees these.
    _shared: (Arc<Policy>, Arc<PolicyEvent>),
}

/// A round that ends only when the losers' writes have left the disk.
struct Preemption {
    volume: u16,
    event: Arc<PolicyEvent>,
    /// `None` once it has passed.
    deadline: Option<Time>,
}

#[derive(Default)]
pub(super) struct Policies {
    keepers: Vec<Keeper>,
    /// Volumes with a change that is being stored.
    busy: BTreeSet<u16>,
    /// Volumes that have [`Policy::reserved_by`], with the connection that it goes with.
    reserved: BTreeMap<u16, ConnectionId>,
    rounds: BTreeMap<u64, Round>,
    preemptions: BTreeMap<u64, Preemption>,
}

impl Policies {
    pub fn is_idle(&self, volume: u16) -> bool {
        !self.busy.contains(&volume) && self.preemptions_of(volume).next().is_none()
    }

    pub fn of(&self, volume: u16) -> &Policy {
        &self.keepers[usize::from(volume)].policy
    }

    fn preemptions_of(&self, volume: u16) -> impl Iterator<Item = &Preemption> {
        self.preemptions.values().filter(move |it| it.volume == volume)
    }

    fn keeper(&mut self, volume: u16) -> &mut Keeper {
        &mut self.keepers[usize::from(volume)]
    }
}

impl<P: Platform> Control<P> {
    /// For a volume that has just got its slot, before any host is shown it.
    pub(super) fn start_policy(&mut self, volume: u16, reservations: Reservations) {
        let keepers = &mut self.policies.keepers;
        keepers.resize_with(keepers.len().max(usize::from(volume) + 1), Keeper::default);
        keepers[usize::from(volume)] = Keeper::default();
        self.policies.reserved.remove(&volume);
        let awaited = self.volumes[usize::from(volume)].awaited_since.is_some();
        let policy = self.configured(volume, Policy { reservations, awaited, ..Policy::default() });
        if policy != Policy::default() {
            self.publish(volume, policy, PolicyEvent::default(), None);
        }
    }

    fn configured(&self, volume: u16, policy: Policy) -> Policy {
        let settings = &self.volumes[usize::from(volume)].settings;
        let paths = self.port_ids.iter().copied().zip(settings.paths.iter().copied()).collect();
        Policy {
            paths,
            labels: settings.labels.clone().into(),
            physical_block_size: settings.physical_block_size,
            write_cache_forbidden: !settings.write_cache,
            ..policy
        }
    }

    /// After a change of the config. Hosts are told what has changed.
    pub(super) fn revise_policy(&mut self, volume: u16, is_resized: bool) {
        let old = self.policies.of(volume);
        let new = self.configured(volume, old.clone());
        let paths_differ = self.port_ids.iter().any(|&port| old.path(port) != new.path(port));
        let is_described_anew = old.labels != new.labels || old.physical_block_size != new.physical_block_size;
        let event = [
            (Notice::Resized, is_resized || is_described_anew),
            (Notice::PathsChanged, paths_differ),
            (Notice::SettingsChanged, old.write_cache_forbidden != new.write_cache_forbidden),
        ];
        for (notice, _) in event.into_iter().filter(|(_, is_due)| *is_due) {
            self.publish(volume, new.clone(), PolicyEvent::for_all(notice), None);
        }
    }

    /// Tells the cores whether the volume is stale, or awaited.
    pub(super) fn publish_state(&mut self, volume: u16) {
        let (state, old) = (&self.volumes[usize::from(volume)], self.policies.of(volume));
        let (stale, awaited, was_awaited) = (state.is_stale(), state.awaited_since.is_some(), old.awaited);
        if stale != old.stale || awaited != was_awaited {
            self.publish(volume, Policy { stale, awaited, ..old.clone() }, PolicyEvent::default(), None);
        }
        if awaited != was_awaited {
            self.tell_controllers(|controller| controller.paths_changed(volume));
        }
    }

    pub(super) fn control_request(
        &mut self,
        core: usize,
        from: ConnectionId,
        ControlRequest { number, volume, control_op }: ControlRequest,
    ) {
        let asker = Asker::Core { core, number };
        match control_op {
            ControlOp::Change(caller, change) => self.change_policy(volume, from, caller, change, asker),
            ControlOp::Extent(offset) => {
                // In the lane that closes the disk, so that this is over before that.
                let (disks, disk) = (self.disks.clone(), self.volumes[usize::from(volume)].volume.clone());
                self.workers.run(Lane("volume", volume.into()), move || {
                    Done::Disk(DiskDone::Mapped(asker, disks.extent(&disk, offset)))
                });
            }
        }
    }

    pub(super) fn answer(&mut self, asker: Asker, reply: ControlReply) {
        match asker {
            Asker::Core { core, number } => self.cores[core].send(ToCore::ControlReply(number, reply)),
            Asker::Admin { queue, handle } => {
                self.policy_changed_for(queue, handle, reply.map_or_else(Status::from, |_| Status::SUCCESS))
            }
        }
    }

    pub(super) fn change_policy(
        &mut self,
        volume: u16,
        from: ConnectionId,
        caller: Arc<Caller>,
        change: Change,
        asker: Asker,
    ) {
        let unsettled = self.policies.preemptions_of(volume).count();
        let waiting = &mut self.policies.keeper(volume).waiting;
        if waiting.len() + unsettled >= MAX_WAITING {
            return self.answer(asker, Err(Failure::Busy));
        }
        waiting.push_back(Waiting { asker, from, caller, change, deadline: self.now + STORED_WITHIN });
        self.decide(volume);
    }

    fn decide(&mut self, volume: u16) {
        while let Keeper { waiting, saving: None, .. } = self.policies.keeper(volume)
            && let Some(Waiting { asker, from, caller, change, deadline }) = waiting.pop_front()
        {
            // Its command has been aborted, or is about to be.
            if self.policies.preemptions_of(volume).any(|it| it.event.aborts_commands_of(&caller.registrant)) {
                self.answer(asker, Err(Failure::Busy));
                continue;
            }
            let Keeper { policy, saving, in_doubt, .. } = self.policies.keeper(volume);
            let must_save = *in_doubt && matches!(change, Change::Reservations(_));
            match policy.changed(&caller, change) {
                Err(failure) => self.answer(asker, Err(failure)),
                Ok((Policy { reservations, write_protected, .. }, event))
                    if must_save || reservations != policy.reservations =>
                {
                    let write_protected = Some(write_protected).filter(|&asked| asked != policy.write_protected);
                    *saving = Some(Saving {
                        asker: Some(asker),
                        deadline,
                        reservations: reservations.clone(),
                        write_protected,
                        event,
                    });
                    self.policies.busy.insert(volume);
                    let (disks, identity) =
                        (self.disks.clone(), self.volumes[usize::from(volume)].volume.info.identity);
                    self.workers.run(Lane("state", 0), move || {
                        Done::Disk(DiskDone::Saved(volume, disks.save_reservations(identity, &reservations)))
                    });
                }
                Ok((next, event)) => {
                    if next.reserved_by.is_some() {
                        self.policies.reserved.entry(volume).or_insert(from);
                    }
                    self.publish(volume, next, event, Some(asker));
                }
            }
        }
    }

    pub(super) fn saved(&mut self, volume: u16, outcome: Result<(), String>) {
        let Some(Saving { asker, reservations, write_protected, event, .. }) =
            self.policies.keeper(volume).saving.take()
        else {
            return;
        };
        self.policies.keeper(volume).in_doubt = outcome.is_err();
        let (before, name) = (self.policies.of(volume).clone(), &self.volumes[usize::from(volume)].settings.name);
        self.policies.busy.remove(&volume);
        if let Err(why) = outcome {
            self.journal.record(
                "reservation_error",
                true,
                format!("volume {name}: a reservation was refused: {why}"),
                self.now,
            );
            asker.into_iter().for_each(|asker| self.answer(asker, Err(Failure::NotSaved)));
            return self.decide(volume);
        }
        if reservations.reservation != before.reservations.reservation {
            let line = reservations.reservation.as_ref().map_or(format!("volume {name} is no longer reserved"), |it| {
                let holder = it.holder.as_ref().map_or("all registrants".into(), ToString::to_string);
                format!("volume {name} is reserved for {} ({})", printable(&holder), it.terms.name())
            });
            self.journal.record("reservation", false, line, self.now);
        }
        let write_protected = write_protected.unwrap_or(before.write_protected);
        self.publish(volume, Policy { reservations, write_protected, ..before }, event, asker);
        self.decide(volume);
    }

    fn publish(&mut self, volume: u16, policy: Policy, event: PolicyEvent, asker: Option<Asker>) {
        if policy.reserved_by.is_none() {
            self.policies.reserved.remove(&volume);
        }
        self.last_id += 1;
        let (round, policy, event) = (self.last_id, Arc::new(policy), Arc::new(event));
        for core in &mut self.cores {
            core.send(ToCore::Policy { round, volume, policy: policy.clone(), event: event.clone() });
        }
        if event.aborts {
            let deadline = Some(self.now + SETTLED_WITHIN);
            self.policies.preemptions.insert(round, Preemption { volume, event: event.clone(), deadline });
        }
        let old = std::mem::replace(&mut self.policies.keeper(volume).policy, policy);
        if !event.is_empty() {
            self.tell_controllers(|controller| controller.notify_event(volume, &event));
        }
        self.policies.rounds.insert(round, Round { asker, unanswered_cores: self.cores.len(), _shared: (old, event) });
    }

    pub(super) fn in_force(&mut self, round: u64) {
        let Some(its) = self.policies.rounds.get_mut(&round) else { return };
        its.unanswered_cores -= 1;
        if its.unanswered_cores == 0 {
            let asker = self.policies.rounds.remove(&round).and_then(|round| round.asker);
            asker.into_iter().for_each(|asker| self.answer(asker, Ok(None)));
            if let Some(Preemption { volume, deadline: None, .. }) = self.policies.preemptions.remove(&round) {
                self.hold_or_release(volume, None);
            }
        }
    }

    fn hold_or_release(&mut self, volume: u16, asker: Option<Asker>) {
        let unsettled = self.policies.preemptions_of(volume).any(|it| it.deadline.is_none());
        self.publish(volume, Policy { unsettled, ..self.policies.of(volume).clone() }, PolicyEvent::default(), asker);
    }

    fn advance_preemptions(&mut self) -> Time {
        let now = self.now;
        let is_late =
            |(&round, it): (&u64, &mut Preemption)| it.deadline.take_if(|at| *at <= now).map(|_| (round, it.volume));
        for (round, volume) in Vec::from_iter(self.policies.preemptions.iter_mut().filter_map(is_late)) {
            let asker = self.policies.rounds.get_mut(&round).and_then(|round| round.asker.take());
            self.hold_or_release(volume, asker);
        }
        self.policies.preemptions.values().filter_map(|it| it.deadline).min().unwrap_or(Time::NEVER)
    }

    /// Ends what a reset of the volume ends.
    pub(super) fn reset_policy(&mut self, volume: u16) {
        for Waiting { asker, .. } in std::mem::take(&mut self.policies.keeper(volume).waiting) {
            self.answer(asker, Err(Failure::Busy));
        }
        let policy = self.policies.of(volume);
        if policy.reserved_by.is_some() || policy.write_protected {
            self.publish(
                volume,
                Policy { reserved_by: None, write_protected: false, ..policy.clone() },
                PolicyEvent::default(),
                None,
            );
        }
    }

    fn refuse_waiting(&mut self, chosen: impl Fn(&Waiting) -> bool) {
        for volume in self.policies.busy.clone() {
            let waiting = &mut self.policies.keeper(volume).waiting;
            let refused: Vec<_> = waiting.iter().filter(|it| chosen(it)).map(|it| it.asker).collect();
            waiting.retain(|it| !chosen(it));
            refused.into_iter().for_each(|asker| self.answer(asker, Err(Failure::Busy)));
        }
    }

    /// A connection's core has dropped its commands.
    pub(super) fn leave_policies(&mut self, id: ConnectionId) {
        self.refuse_waiting(|waiting| waiting.from == id);
        let its: Vec<_> = self.policies.reserved.extract_if(.., |_, by| *by == id).map(|(volume, _)| volume).collect();
        for volume in its {
            self.publish(
                volume,
                Policy { reserved_by: None, ..self.policies.of(volume).clone() },
                PolicyEvent::default(),
                None,
            );
        }
    }

    /// Says when to call again if nothing else happens.
    pub(super) fn advance_policies(&mut self) -> Time {
        let (now, mut next) = (self.now, self.advance_preemptions());
        self.refuse_waiting(|waiting| waiting.deadline <= now);
        for volume in self.policies.busy.clone() {
            let Keeper { waiting, saving: Some(saving), .. } = self.policies.keeper(volume) else { continue };
            let late = saving.asker.take_if(|_| saving.deadline <= now);
            let first = saving.asker.map(|_| saving.deadline).or(waiting.front().map(|waiting| waiting.deadline));
            next = next.min(first.unwrap_or(Time::NEVER));
            if let Some(asker) = late {
                let line = "the state folder has not stored a reservation within 10 s; check its disk";
                self.journal.record("reservation_error", true, line.into(), now);
                self.answer(asker, Err(Failure::Busy));
            }
        }
        next
    }
}
