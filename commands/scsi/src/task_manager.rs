//! One connection's tasks from start to end, and all that ends them early: task management functions (SAM-5, clause 7),
//! other hosts' resets and preemptions, a new LUN map, and the end of the connection.
//!
//! No abort waits for a disk. A write that is already in one keeps its range lock, so it cannot land on a later write.

use std::collections::VecDeque;

use tiderace_bdev::{CommandHandle, Owner, PolicyEvent, Storage};
use tiderace_reactor::Time;

use crate::command::Command;
use crate::lun::{Lun, Unit};
use crate::neighbours::Neighbours;
use crate::nexus::{Nexus, UnitAttention};
use crate::sense::Status;
use crate::task::{Action, Task};
use crate::task_set::{Attribute, Entry, TaskSet};
use crate::transport::{FlowControl, Place, TransportState};

/// A task management function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function<Tag> {
    AbortTask(Tag),
    AbortTaskSet(Lun),
    /// The same as ABORT TASK SET, because each I_T nexus has a task set of its own.
    ClearTaskSet(Lun),
    LogicalUnitReset(Lun),
    TargetReset,
}

/// The result of a [`Function`], which the transport encodes and passes to [`TaskManager::queue_response`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceResponse {
    FunctionComplete,
    /// Complete on this connection. Ask the control core for the rest, and call [`TaskManager::broadcast_done`] when
    /// it has answered. No response leaves until then.
    CompleteAfter(Broadcast),
    /// ABORT TASK found no such task.
    NoSuchTask,
    IncorrectLun,
}

/// The part of a function that reaches other connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broadcast {
    /// [`TaskManager::abort_task_set`] on every connection of the nexus. Only where a nexus spans connections.
    AbortTaskSet(Unit),
    /// The same if the nexus spans connections, and then [`TaskManager::reset_volumes`] for every host.
    ResetUnit(Unit),
    /// [`TaskManager::reset_volumes`] for every host, with all volumes of this nexus.
    ResetTarget,
}

/// The task manager of one connection. `T` is what its transport keeps for each task.
pub struct TaskManager<T: TransportState> {
    nexus: Nexus,
    tasks: TaskSet<T>,
    neighbours: Neighbours,
    /// In the order of their requests.
    responses: VecDeque<T::Response>,
    awaits_broadcast: bool,
    /// RDMA READs of tasks that are gone. The host may not reuse their buffers until they have ended.
    orphaned_fetches: u16,
}

/// Starting, running and ending tasks.
impl<T: TransportState> TaskManager<T> {
    /// The transport's flow control must keep to both limits: nothing is allocated after this.
    pub fn new(nexus: Nexus, max_tasks: u16, max_responses: u16) -> std::io::Result<Self> {
        Ok(Self {
            nexus,
            tasks: TaskSet::new(max_tasks)?,
            neighbours: Neighbours::default(),
            responses: VecDeque::with_capacity(max_responses.into()),
            awaits_broadcast: false,
            orphaned_fetches: 0,
        })
    }

    #[inline]
    pub fn nexus(&self) -> &Nexus {
        &self.nexus
    }

    #[inline]
    pub fn nexus_mut(&mut self) -> &mut Nexus {
        &mut self.nexus
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Whether it has no task, and owes its host no response.
    pub fn is_at_rest(&self) -> bool {
        self.is_empty() && self.responses.is_empty() && !self.awaits_broadcast
    }

    /// The volume of some open command.
    pub fn volume_in_use(&self) -> Option<u16> {
        self.iter().find_map(|entry| Some(entry.task.command().unit?.volume))
    }

    /// While this holds, no command may be served ahead of the task set.
    #[inline]
    pub fn has_barrier(&self) -> bool {
        self.tasks.has_barrier()
    }

    /// Makes a task of a command that has a place in the window. It does not run until it is woken.
    pub fn start(
        &mut self,
        command: Command,
        attribute: Attribute,
        transport: T,
        connection: u16,
        flow: &impl FlowControl,
        storage: &mut Storage,
    ) -> &mut Entry<T> {
        let mut task = Task::new(command, storage.now());
        self.neighbours.note(&command);
        if self.neighbours.need_place(&command, &self.tasks, flow, storage) {
            task.refuse(Status::TaskSetFull);
        }
        let handle = self.tasks.insert(task, attribute, transport, |slot| storage.handle(connection, slot));
        self.tasks.get(handle.task).expect("it has just been inserted")
    }

    /// `None` if the task is gone.
    #[inline]
    pub fn get(&mut self, handle: CommandHandle) -> Option<&mut Entry<T>> {
        self.tasks.by_handle(handle)
    }

    /// Whichever task has this slot now.
    pub fn in_slot(&mut self, slot: u16) -> Option<&mut Entry<T>> {
        self.tasks.get(slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        self.tasks.iter()
    }

    /// Queues the task to be stepped.
    #[inline]
    pub fn wake(&mut self, handle: CommandHandle) {
        self.tasks.wake(handle.task);
    }

    /// Wakes the dormant tasks whose turn has come. Call before each run of [`Self::next_ready`].
    #[inline]
    pub fn enable_dormant(&mut self) {
        self.tasks.enable_dormant();
    }

    /// Whether [`Self::next_ready`] has a task, which may be one that the last task's end has enabled.
    #[inline]
    pub fn has_ready(&mut self) -> bool {
        if !self.tasks.has_ready() {
            self.tasks.enable_dormant();
        }
        self.tasks.has_ready()
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<CommandHandle> {
        self.tasks.next_ready()
    }

    /// Runs the owner's task until it needs something of the transport.
    #[inline]
    pub fn step(&mut self, owner: Owner, storage: &mut Storage) -> Option<(Action, &mut Entry<T>)> {
        let entry = self.tasks.get(owner.handle.task)?;
        let action = entry.task.step(&mut self.nexus, storage, owner);
        Some((action, entry))
    }

    /// Ends a task, and gives its place back to the host.
    #[inline]
    pub fn remove(&mut self, handle: CommandHandle, flow: &mut impl FlowControl) -> Option<Entry<T>> {
        let entry = self.tasks.remove(handle.task)?;
        self.orphaned_fetches += entry.transport.open_fetches();
        flow.release(entry.place);
        Some(entry)
    }

    /// An RDMA READ has ended whose task is gone.
    pub fn orphaned_fetch_ended(&mut self) {
        self.orphaned_fetches -= 1;
    }

    /// Watches late writes, and wakes the tasks that are held for a volume. Says whether there are any of those.
    pub fn review(&mut self, storage: &mut Storage) -> bool {
        self.tasks.review(storage)
    }

    /// For a task whose arriving data has no buffer: whether it must get TASK SET FULL, and hold up the input no longer.
    pub fn must_give_way(&mut self, handle: CommandHandle, storage: &Storage) -> bool {
        let Some(command) = self.tasks.by_handle(handle).map(|entry| *entry.task.command()) else { return false };
        self.neighbours.need_input(&command, &self.tasks, storage)
    }

    /// Keeps one slow volume from filling the window that the host's other volumes share.
    pub fn park_slow_tasks(&mut self, flow: &mut impl FlowControl, now: Time) {
        if !flow.is_nearly_closed() || !self.nexus.has_several_units() {
            return;
        }
        for slot in self.tasks.slots() {
            let Some(entry) = self.tasks.get(slot) else { continue };
            if entry.task.is_slow(now) && entry.place == Place::Window && flow.can_park() {
                flow.park();
                entry.place = Place::Parked;
            }
        }
    }
}

/// Task management functions and their responses.
impl<T: TransportState> TaskManager<T> {
    /// Carries out a function that this connection's host has asked for.
    pub fn execute(
        &mut self,
        function: Function<T::Tag>,
        flow: &mut impl FlowControl,
        storage: &mut Storage,
    ) -> ServiceResponse {
        let broadcast = match function {
            Function::AbortTask(tag) => {
                let found = self.abort_silently(|entry| entry.transport.tag() == tag, flow, storage);
                return if found { ServiceResponse::FunctionComplete } else { ServiceResponse::NoSuchTask };
            }
            Function::AbortTaskSet(lun) | Function::ClearTaskSet(lun) => {
                let Some(unit) = self.nexus.unit(lun) else { return ServiceResponse::IncorrectLun };
                if !T::NEXUS_SPANS_CONNECTIONS {
                    self.abort_silently(|entry| entry.task.command().is_for(unit), flow, storage);
                    return ServiceResponse::FunctionComplete;
                }
                Broadcast::AbortTaskSet(unit)
            }
            Function::LogicalUnitReset(lun) => {
                let Some(unit) = self.nexus.unit(lun) else { return ServiceResponse::IncorrectLun };
                if !T::NEXUS_SPANS_CONNECTIONS {
                    self.abort_silently(|entry| entry.task.command().is_for(unit), flow, storage);
                    // A copy, or a command for another LUN of the same volume.
                    self.abort_with_status(|command| command.may_reach(|volume| volume == unit.volume), storage);
                }
                Broadcast::ResetUnit(unit)
            }
            Function::TargetReset => {
                self.abort_all(flow, storage);
                Broadcast::ResetTarget
            }
        };
        self.awaits_broadcast = true;
        ServiceResponse::CompleteAfter(broadcast)
    }

    /// While this holds, the transport must leave further functions unread.
    pub fn awaits_broadcast(&self) -> bool {
        self.awaits_broadcast
    }

    /// Every connection has carried out this one's [`Broadcast`].
    pub fn broadcast_done(&mut self) {
        self.awaits_broadcast = false;
    }

    pub fn queue_response(&mut self, response: T::Response) {
        self.responses.push_back(response);
    }

    #[inline]
    pub fn queued_responses(&self) -> usize {
        self.responses.len()
    }

    /// The oldest response, once no aborted task can touch the host's buffers, here or on another connection.
    pub fn take_response(&mut self) -> Option<T::Response> {
        if self.awaits_broadcast || self.orphaned_fetches > 0 {
            return None;
        }
        self.responses.pop_front()
    }
}

/// Aborts that come from outside this connection.
impl<T: TransportState> TaskManager<T> {
    /// This connection's part in a [`Broadcast`] of its own nexus.
    ///
    /// The tasks end with TASK ABORTED, since Linux would wait 30 s for each before it tried again.
    pub fn abort_task_set(&mut self, unit: Unit, storage: &mut Storage) {
        self.abort_with_status(|command| command.is_for(unit), storage);
    }

    /// Whether any aborted task has yet to get its TASK ABORTED.
    pub fn has_aborted_tasks(&self) -> bool {
        self.tasks.iter().any(Entry::is_aborted)
    }

    /// Some host has reset these volumes.
    pub fn reset_volumes(&mut self, is_reset: impl Fn(u16) -> bool, storage: &mut Storage) {
        if self.nexus.units().any(|unit| is_reset(unit.volume)) {
            self.abort_with_status(|command| command.may_reach(&is_reset), storage);
        }
        self.report_reset(is_reset);
    }

    /// Raises only a reset's unit attention: for a connection whose tasks [`Self::execute`] has aborted already.
    pub fn report_reset(&mut self, is_reset: impl Fn(u16) -> bool) {
        self.nexus.raise(UnitAttention::Reset, is_reset);
    }

    /// The volume's policy has changed. PREEMPT AND ABORT ends the preempted host's tasks.
    pub fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        if self.nexus.notify_event(volume, event) {
            self.abort_with_status(|command| command.may_reach(|other| other == volume), storage);
        }
    }

    /// The config has changed what the host sees. Tasks end that have lost their unit, or the right to write.
    pub fn update_lun_map(&mut self, successor: Nexus, storage: &mut Storage) {
        let must_end = self.nexus.update_lun_map(successor);
        self.abort_with_status(must_end, storage);
    }

    /// A volume's disk is back. It may have lost its cache or changed its size, as after a power cut.
    pub fn volume_returned(&mut self, volume: u16) {
        self.nexus.raise(UnitAttention::PowerOn, |other| other == volume);
    }

    /// Ends every task without a response. Nothing of them enters a disk after this.
    pub fn abort_all(&mut self, flow: &mut impl FlowControl, storage: &mut Storage) {
        self.abort_silently(|_| true, flow, storage);
    }

    /// Ends the chosen tasks without a response. Says whether there were any.
    fn abort_silently(
        &mut self,
        chosen: impl Fn(&Entry<T>) -> bool,
        flow: &mut impl FlowControl,
        storage: &mut Storage,
    ) -> bool {
        let mut found = false;
        for slot in self.tasks.slots() {
            if let Some(handle) = self.abort_if(slot, &chosen, storage) {
                self.remove(handle, flow);
                found = true;
            }
        }
        found
    }

    /// The chosen tasks end with TASK ABORTED when they are next stepped.
    fn abort_with_status(&mut self, chosen: impl Fn(&Command) -> bool, storage: &mut Storage) {
        for slot in self.tasks.slots() {
            if let Some(handle) = self.abort_if(slot, |entry| chosen(entry.task.command()), storage) {
                self.wake(handle);
            }
        }
    }

    fn abort_if(
        &mut self,
        slot: u16,
        chosen: impl Fn(&Entry<T>) -> bool,
        storage: &mut Storage,
    ) -> Option<CommandHandle> {
        let entry = self.tasks.get(slot).filter(|entry| chosen(entry))?;
        entry.abort(storage);
        entry.transport.release_buffers(entry.handle, storage);
        Some(entry.handle)
    }
}
