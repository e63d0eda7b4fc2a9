//! Changes of a volume's policy: decided here one at a time, stored, put in force on every core, and only then answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tiderace_bdev::copier::Gate;
use tiderace_bdev::{
    Caller, Change, CommandHandle, ControlReply, Failure, Identity, Notice, Policy, PolicyEvent, Reservations,
};
use tiderace_config as config;
use tiderace_config::text::printable;
use tiderace_rdma::Verbs;
use tiderace_reactor::Time;

use super::copies::Receipt;
use super::disks::{ReservationSwap, StoredReservations, Swapped};
use super::output::{Output, VolumeChange};
use super::owners::Route;
use crate::control::broadcast::Broadcasts;
use crate::control::cores::Cores;
use crate::control::event_log::Event;
use crate::control::ids::{ConnectionId, Round};
use crate::data::ToCore;

/// From a change's arrival until it is stored. Hosts give a command 30 s.
const STORED_WITHIN: Duration = Duration::from_secs(10);
/// How long a preemption waits for the loser's writes. Then it is answered, and the volume's I/O waits in its place.
const SETTLED_WITHIN: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 1024;

/// Where a reply goes.
#[derive(Clone, Copy)]
pub(in crate::control) enum Requester {
    Core { core: usize, number: u32 },
    Admin { queue: ConnectionId, handle: CommandHandle },
}

#[derive(Clone)]
pub(in crate::control) struct ChangeRequest {
    pub requester: Requester,
    pub from: ConnectionId,
    pub caller: Arc<Caller>,
    pub change: Change,
}

struct Waiting {
    request: ChangeRequest,
    deadline: Time,
}

struct Saving {
    /// `None` once it has been told that this takes too long. The change still takes effect if it is stored.
    requester: Option<Requester>,
    request: ChangeRequest,
    deadline: Time,
    reservations: Reservations,
    /// What the same command has asked for, if it differs.
    write_protected: Option<bool>,
    event: PolicyEvent,
    /// It changes nothing, and is answered with this if what it was decided on is still what is stored.
    refusal: Option<Failure>,
}

#[derive(Default)]
struct VolumePolicy {
    policy: Arc<Policy>,
    waiting: VecDeque<Waiting>,
    saving: Option<Saving>,
    /// A save has failed, so the file may hold either state.
    is_in_doubt: bool,
    /// See [`StoredReservations::serial`].
    serial: u64,
    /// See [`Route::is_shared`].
    is_shared: bool,
}

/// A policy that some core has yet to put in force.
struct Publication {
    requester: Option<Requester>,
    receipt: Option<Receipt>,
    _old_policy: Arc<Policy>,
    _event: Arc<PolicyEvent>,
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
    /// By slot.
    volumes: Vec<VolumePolicy>,
    /// Volumes with a change that is being stored.
    busy: BTreeSet<u16>,
    /// Volumes that have [`Policy::reserved_by`], with the connection that it goes with.
    reserved: BTreeMap<u16, ConnectionId>,
    publications: Broadcasts<Round, Publication>,
    preemptions: BTreeMap<Round, Preemption>,
    /// Those that no worker has been given yet.
    saves: VecDeque<u16>,
    outputs: VecDeque<Output>,
}

/// The policy with what the config and the group decide of it.
fn configured(policy: Policy, settings: &config::Volume, route: &Route, port_ids: &[u16]) -> Policy {
    Policy {
        paths: port_ids.iter().copied().zip(route.paths.iter().copied()).collect(),
        elsewhere: route.elsewhere,
        reserved_by: policy.reserved_by.clone().filter(|_| !route.elsewhere),
        write_protected: policy.write_protected && !route.elsewhere,
        labels: settings.labels.clone().into(),
        physical_block_size: settings.physical_block_size,
        write_cache_forbidden: !settings.write_cache,
        ..policy
    }
}

fn describe_reservation(name: &str, reservations: &Reservations) -> String {
    let Some(reservation) = &reservations.reservation else { return format!("volume {name} is no longer reserved") };
    let holder = reservation.holder.as_ref().map_or("all registrants".into(), ToString::to_string);
    format!("volume {name} is reserved for {} ({})", printable(&holder), reservation.terms.name())
}

impl Policies {
    pub fn of(&self, volume: u16) -> &Policy {
        &self.volumes[usize::from(volume)].policy
    }

    pub fn is_idle(&self, volume: u16) -> bool {
        !self.busy.contains(&volume) && self.preemptions_of(volume).next().is_none()
    }

    /// A change of a volume's reservations, to be stored and then answered with [`Self::saved`].
    pub fn next_save(&mut self, identity_of: impl Fn(u16) -> Identity) -> Option<(u16, ReservationSwap)> {
        let volume = self.saves.pop_front()?;
        let VolumePolicy { policy, saving, .. } = self.volume(volume);
        let Saving { request, reservations, event, .. } = saving.as_ref()?;
        let swap = ReservationSwap {
            identity: identity_of(volume),
            before: policy.reservations.clone(),
            after: reservations.clone(),
            by: request.caller.registrant.to_string(),
            aborts: event.aborts,
        };
        Some((volume, swap))
    }

    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn preemptions_of(&self, volume: u16) -> impl Iterator<Item = &Preemption> {
        self.preemptions.values().filter(move |preemption| preemption.volume == volume)
    }

    fn volume(&mut self, volume: u16) -> &mut VolumePolicy {
        &mut self.volumes[usize::from(volume)]
    }

    /// For a volume that has just got its slot.
    pub fn start<V: Verbs>(
        &mut self,
        volume: u16,
        policy: Policy,
        settings: &config::Volume,
        route: &Route,
        port_ids: &[u16],
        cores: &mut Cores<V>,
    ) {
        self.volumes.resize_with(self.volumes.len().max(usize::from(volume) + 1), VolumePolicy::default);
        *self.volume(volume) = VolumePolicy { is_shared: route.is_shared, ..VolumePolicy::default() };
        self.reserved.remove(&volume);
        let policy = configured(policy, settings, route, port_ids);
        if policy != Policy::default() {
            self.publish_quietly(volume, policy, cores);
        }
    }

    /// After a change of the config. Hosts are told what has changed.
    pub fn reconfigure<V: Verbs>(
        &mut self,
        volume: u16,
        settings: &config::Volume,
        route: &Route,
        port_ids: &[u16],
        is_resized: bool,
        cores: &mut Cores<V>,
    ) {
        let old = self.of(volume);
        let new = configured(old.clone(), settings, route, port_ids);
        let mut notices = Vec::new();
        if is_resized || old.labels != new.labels || old.physical_block_size != new.physical_block_size {
            notices.push(Notice::Resized);
        }
        if port_ids.iter().any(|&port| old.path(port) != new.path(port)) {
            notices.push(Notice::PathsChanged);
        }
        if old.write_cache_forbidden != new.write_cache_forbidden {
            notices.push(Notice::SettingsChanged);
        }
        if notices.is_empty() && old.elsewhere != new.elsewhere {
            self.publish_quietly(volume, new.clone(), cores);
        }
        for notice in notices {
            self.publish(volume, new.clone(), Arc::new(PolicyEvent::for_all(notice)), None, cores);
        }
    }

    /// Tells the cores whether the volume is stale, and whether hosts wait for it.
    pub fn set_state<V: Verbs>(&mut self, volume: u16, stale: bool, awaited: bool, cores: &mut Cores<V>) {
        let old = self.of(volume);
        let paths_have_changed = awaited != old.awaited;
        if stale != old.stale || paths_have_changed {
            self.publish_quietly(volume, Policy { stale, awaited, ..old.clone() }, cores);
        }
        if paths_have_changed {
            self.outputs.push_back(Output::Changed(VolumeChange::PathsChanged(volume)));
        }
    }

    /// For an offline volume whose reservations another process may have changed.
    pub fn take_over<V: Verbs>(&mut self, volume: u16, stored: StoredReservations, cores: &mut Cores<V>) {
        if self.advance_serial(volume, stored.serial) {
            self.publish_quietly(
                volume,
                Policy { reservations: stored.reservations, ..self.of(volume).clone() },
                cores,
            );
        }
    }

    /// Says whether reservations with this serial are as new as those in force.
    fn advance_serial(&mut self, volume: u16, serial: u64) -> bool {
        let known = &mut self.volume(volume).serial;
        *known = serial.max(*known);
        *known == serial
    }

    /// For reservations that another gateway may have changed. Their losers are told, and lose their commands.
    pub fn take_stored<V: Verbs>(
        &mut self,
        volume: u16,
        stored: StoredReservations,
        cores: &mut Cores<V>,
        now: Time,
    ) -> Receipt {
        let mut policy = self.of(volume).clone();
        let mut event = PolicyEvent::default();
        // A change of our own has its own event, which `saved` publishes.
        let is_own = self.volume(volume).saving.as_ref().is_some_and(|it| it.reservations == stored.reservations);
        // A change that has been missed may have asked for it.
        let aborts = stored.aborts || stored.serial > self.volume(volume).serial + 1;
        if self.advance_serial(volume, stored.serial) {
            if !is_own {
                event = PolicyEvent::between(&policy.reservations, &stored.reservations, &stored.by, aborts);
            }
            policy.reservations = stored.reservations;
        }
        // An earlier look at the same change may still be waiting for the losers' writes.
        event.aborts |= self.preemptions_of(volume).next().is_some();
        let round = self.publish_change(volume, policy, event, None, cores, now);
        self.receipt_for(round)
    }

    fn receipt_for(&mut self, round: Round) -> Receipt {
        let receipt = Receipt::default();
        self.publications.state_mut(&round).expect("no core has answered yet").receipt = Some(receipt.clone());
        receipt
    }

    pub fn is_saving(&self) -> bool {
        !self.busy.is_empty()
    }

    pub fn is_in_doubt(&self, volume: u16) -> bool {
        self.volumes[usize::from(volume)].is_in_doubt
    }

    /// The one that [`Policy::reserved_by`] goes with.
    pub fn reserving_connection(&self, volume: u16) -> Option<ConnectionId> {
        self.reserved.get(&volume).copied()
    }

    /// Goes on from another process, whose hosts know all of this policy already.
    pub fn resume<V: Verbs>(
        &mut self,
        volume: u16,
        policy: Policy,
        reserving: Option<ConnectionId>,
        is_in_doubt: bool,
        cores: &mut Cores<V>,
    ) {
        self.volume(volume).is_in_doubt = is_in_doubt;
        self.reserved.extend(reserving.map(|connection| (volume, connection)));
        if policy != *self.of(volume) {
            self.publish_quietly(volume, policy, cores);
        }
    }

    /// Sets what a copier needs of the cores. The receipt is signed once they have drained the disk for that.
    pub fn set_copying<V: Verbs>(
        &mut self,
        volume: u16,
        gate: Option<Arc<Gate>>,
        paused: bool,
        cores: &mut Cores<V>,
    ) -> Receipt {
        let policy = Policy { gate, paused, ..self.of(volume).clone() };
        let round = self.publish(volume, policy, Arc::new(PolicyEvent::draining()), None, cores);
        self.receipt_for(round)
    }

    fn answer<V: Verbs>(&mut self, requester: Requester, reply: ControlReply, cores: &mut Cores<V>) {
        match requester {
            Requester::Core { core, number } => cores.send(core, ToCore::ControlReply(number, reply)),
            Requester::Admin { queue, handle } => self.outputs.push_back(Output::AdminReply { queue, handle, reply }),
        }
    }

    pub fn request_change<V: Verbs>(&mut self, volume: u16, request: ChangeRequest, cores: &mut Cores<V>, now: Time) {
        if self.volume(volume).waiting.len() + self.preemptions_of(volume).count() >= MAX_WAITING {
            self.answer(request.requester, Err(Failure::Busy), cores);
            return;
        }
        self.volume(volume).waiting.push_back(Waiting { request, deadline: now + STORED_WITHIN });
        self.decide_waiting(volume, cores, now);
    }

    /// In order, until one has to be stored.
    fn decide_waiting<V: Verbs>(&mut self, volume: u16, cores: &mut Cores<V>, now: Time) {
        while self.volume(volume).saving.is_none()
            && let Some(waiting) = self.volume(volume).waiting.pop_front()
        {
            let requester = waiting.request.requester;
            if let Err(failure) = self.decide(volume, waiting, cores, now) {
                self.answer(requester, Err(failure), cores);
            }
        }
    }

    fn decide<V: Verbs>(
        &mut self,
        volume: u16,
        Waiting { request, deadline }: Waiting,
        cores: &mut Cores<V>,
        now: Time,
    ) -> Result<(), Failure> {
        let ChangeRequest { requester, from, caller, change } = request.clone();
        // Its command has been aborted, or is about to be.
        if self.preemptions_of(volume).any(|preemption| preemption.event.aborts_commands_of(&caller.registrant)) {
            return Err(Failure::Busy);
        }
        let VolumePolicy { policy, saving, is_in_doubt, is_shared, .. } = self.volume(volume);
        // In a group this copy may be old, or newer than what the volume's owner has in force.
        let must_save = (*is_in_doubt || *is_shared) && matches!(change, Change::Reservations(_));
        let (next, event, refusal) = match policy.changed(&caller, change) {
            Ok((next, event)) => (next, event, None),
            Err(refusal) if must_save && *is_shared => (Policy::clone(policy), PolicyEvent::default(), Some(refusal)),
            Err(refusal) => return Err(refusal),
        };
        if must_save || next.reservations != policy.reservations {
            *saving = Some(Saving {
                requester: Some(requester),
                request,
                deadline,
                reservations: next.reservations.clone(),
                write_protected: Some(next.write_protected).filter(|&asked| asked != policy.write_protected),
                event,
                refusal,
            });
            self.busy.insert(volume);
            self.saves.push_back(volume);
        } else {
            if next.reserved_by.is_some() {
                self.reserved.entry(volume).or_insert(from);
            }
            self.publish_change(volume, next, event, Some(requester), cores, now);
        }
        Ok(())
    }

    /// `name` is the volume's, for the log.
    pub fn saved<V: Verbs>(
        &mut self,
        volume: u16,
        name: &str,
        outcome: Result<Swapped, String>,
        cores: &mut Cores<V>,
        now: Time,
    ) {
        let Some(saving) = self.volume(volume).saving.take() else { return };
        self.volume(volume).is_in_doubt = outcome.is_err();
        self.busy.remove(&volume);
        match outcome {
            Ok(Swapped::Outdated(stored)) => {
                self.take_stored(volume, *stored, cores, now);
                let Saving { requester, request, deadline, .. } = saving;
                match requester {
                    Some(_) if now < deadline => self.volume(volume).waiting.push_front(Waiting { request, deadline }),
                    Some(requester) => self.answer(requester, Err(Failure::Busy), cores),
                    None => {}
                }
            }
            Ok(Swapped::Made { serial, is_confirmed }) => {
                let before = self.of(volume).clone();
                let Saving { mut requester, mut reservations, write_protected, event, refusal, .. } = saving;
                if !self.advance_serial(volume, serial) {
                    reservations.clone_from(&before.reservations);
                }
                let failure = if is_confirmed { refusal } else { Some(Failure::Busy) };
                if let Some(failure) = failure
                    && let Some(requester) = requester.take()
                {
                    self.answer(requester, Err(failure), cores);
                }
                if reservations.reservation != before.reservations.reservation {
                    let text = describe_reservation(name, &reservations);
                    self.outputs.push_back(Output::Event(Event::info("reservation", text)));
                }
                let write_protected = write_protected.unwrap_or(before.write_protected);
                let policy = Policy { reservations, write_protected, ..before };
                self.publish_change(volume, policy, event, requester, cores, now);
            }
            Err(why) => {
                let text = format!("volume {name}: a reservation was refused: {why}");
                self.outputs.push_back(Output::Event(Event::warning("reservation_error", text)));
                if let Some(requester) = saving.requester {
                    self.answer(requester, Err(Failure::NotSaved), cores);
                }
            }
        }
        self.decide_waiting(volume, cores, now);
    }

    /// For a change that a host has asked for, which may preempt others.
    fn publish_change<V: Verbs>(
        &mut self,
        volume: u16,
        policy: Policy,
        event: PolicyEvent,
        requester: Option<Requester>,
        cores: &mut Cores<V>,
        now: Time,
    ) -> Round {
        let event = Arc::new(event);
        let round = self.publish(volume, policy, event.clone(), requester, cores);
        if event.aborts {
            self.preemptions.insert(round, Preemption { volume, event, deadline: Some(now + SETTLED_WITHIN) });
        }
        round
    }

    /// For a change that no host is told of, and none waits for.
    fn publish_quietly<V: Verbs>(&mut self, volume: u16, policy: Policy, cores: &mut Cores<V>) {
        self.publish(volume, policy, Arc::default(), None, cores);
    }

    /// The requester is answered once every core has the policy in force.
    fn publish<V: Verbs>(
        &mut self,
        volume: u16,
        policy: Policy,
        event: Arc<PolicyEvent>,
        requester: Option<Requester>,
        cores: &mut Cores<V>,
    ) -> Round {
        if policy.reserved_by.is_none() {
            self.reserved.remove(&volume);
        }
        let policy = Arc::new(policy);
        let old_policy = std::mem::replace(&mut self.volume(volume).policy, policy.clone());
        let publication = Publication { requester, receipt: None, _old_policy: old_policy, _event: event.clone() };
        let round = cores.next_round();
        let message = |_| ToCore::Policy { round, volume, policy: policy.clone(), event: event.clone() };
        self.publications.send(cores.all(), round, publication, message);
        if !event.is_empty() {
            self.outputs.push_back(Output::Changed(VolumeChange::Policy(volume, event)));
        }
        round
    }

    /// One core has the policy of this round.
    pub fn acknowledge<V: Verbs>(&mut self, round: Round, cores: &mut Cores<V>) {
        let Some(publication) = self.publications.acknowledge(&round) else { return };
        if let Some(receipt) = &publication.receipt {
            receipt.sign();
        }
        if let Some(requester) = publication.requester {
            self.answer(requester, Ok(None), cores);
        }
        if let Some(Preemption { volume, deadline: None, .. }) = self.preemptions.remove(&round) {
            self.hold_or_release_io(volume, None, cores);
        }
    }

    /// A volume's I/O is held while a preemption of it is overdue.
    fn hold_or_release_io<V: Verbs>(&mut self, volume: u16, requester: Option<Requester>, cores: &mut Cores<V>) {
        let unsettled = self.preemptions_of(volume).any(|preemption| preemption.deadline.is_none());
        self.publish(volume, Policy { unsettled, ..self.of(volume).clone() }, Arc::default(), requester, cores);
    }

    /// Ends what a reset of the volume ends.
    pub fn reset<V: Verbs>(&mut self, volume: u16, cores: &mut Cores<V>) {
        self.refuse_waiting(volume, |_| true, cores);
        let policy = self.of(volume);
        if policy.reserved_by.is_some() || policy.write_protected {
            self.publish_quietly(volume, Policy { reserved_by: None, write_protected: false, ..policy.clone() }, cores);
        }
    }

    /// A connection's core has dropped its commands.
    pub fn connection_left<V: Verbs>(&mut self, id: ConnectionId, cores: &mut Cores<V>) {
        for volume in self.busy.clone() {
            self.refuse_waiting(volume, |waiting| waiting.request.from == id, cores);
        }
        let released: Vec<_> = self.reserved.extract_if(.., |_, holder| *holder == id).collect();
        for (volume, _) in released {
            self.publish_quietly(volume, Policy { reserved_by: None, ..self.of(volume).clone() }, cores);
        }
    }

    fn refuse_waiting<V: Verbs>(&mut self, volume: u16, is_chosen: impl Fn(&Waiting) -> bool, cores: &mut Cores<V>) {
        let all = &mut self.volume(volume).waiting;
        let refused: Vec<Requester> =
            all.iter().filter(|waiting| is_chosen(waiting)).map(|waiting| waiting.request.requester).collect();
        all.retain(|waiting| !is_chosen(waiting));
        for requester in refused {
            self.answer(requester, Err(Failure::Busy), cores);
        }
    }

    /// Says when to call again if nothing else happens.
    pub fn advance<V: Verbs>(&mut self, cores: &mut Cores<V>, now: Time) -> Time {
        let mut next = self.advance_preemptions(cores, now);
        for volume in self.busy.clone() {
            next = next.min(self.advance_save(volume, cores, now));
        }
        next
    }

    fn advance_preemptions<V: Verbs>(&mut self, cores: &mut Cores<V>, now: Time) -> Time {
        let mut overdue = Vec::new();
        for (&round, preemption) in &mut self.preemptions {
            if preemption.deadline.is_some_and(|deadline| deadline <= now) {
                preemption.deadline = None;
                overdue.push((round, preemption.volume));
            }
        }
        for (round, volume) in overdue {
            let requester = self.publications.state_mut(&round).and_then(|publication| publication.requester.take());
            self.hold_or_release_io(volume, requester, cores);
        }
        self.preemptions.values().filter_map(|preemption| preemption.deadline).min().unwrap_or(Time::NEVER)
    }

    /// Refuses the changes that have waited too long for a volume's save.
    fn advance_save<V: Verbs>(&mut self, volume: u16, cores: &mut Cores<V>, now: Time) -> Time {
        self.refuse_waiting(volume, |waiting| waiting.deadline <= now, cores);
        let VolumePolicy { waiting, saving: Some(saving), .. } = self.volume(volume) else { return Time::NEVER };
        if saving.requester.is_some() && now < saving.deadline {
            return saving.deadline;
        }
        let next = waiting.front().map_or(Time::NEVER, |waiting| waiting.deadline);
        if let Some(requester) = saving.requester.take() {
            let text = "a reservation has not been stored within 10 s; check the disk of the state folder, or the volume's pool";
            self.outputs.push_back(Output::Event(Event::warning("reservation_error", text.into())));
            self.answer(requester, Err(Failure::Busy), cores);
        }
        next
    }
}
