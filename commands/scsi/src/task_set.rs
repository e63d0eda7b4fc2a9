//! One connection's tasks, and the order in which their attributes let them run (SAM-5, 8.6).

use tiderace_bdev::{CommandHandle, CommandTable, Storage};
use tiderace_reactor::Time;

use crate::sense::Status;
use crate::task::Task;
use crate::transport::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute {
    Simple,
    Ordered,
    HeadOfQueue,
}

/// A task, with what its transport keeps for it.
pub struct Entry<T> {
    pub task: Task,
    pub transport: T,
    pub handle: CommandHandle,
    /// A task starts in the window.
    pub place: Place,
    attribute: Attribute,
    arrival: u64,
    /// It must wait for other tasks of its logical unit.
    dormant: bool,
    is_aborted: bool,
}

impl<T> Entry<T> {
    /// For a new task, whose command may have lain unread since `arrived`.
    #[cold]
    pub fn note_late_arrival(&mut self, arrived: Time, storage: &mut Storage) {
        if let Some(job) = self.task.job() {
            job.watch_from(arrived, storage, self.handle);
        }
    }

    /// Whether the task manager has aborted it. It then moves no more data.
    #[inline]
    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    pub(crate) fn abort(&mut self, storage: &mut Storage) {
        self.task.abort(Status::TaskAborted, storage, self.handle);
        self.is_aborted = true;
    }
}

impl<T> AsRef<CommandHandle> for Entry<T> {
    #[inline]
    fn as_ref(&self) -> &CommandHandle {
        &self.handle
    }
}

/// Has room for a fixed number of tasks, and never allocates after it is made.
pub(crate) struct TaskSet<T> {
    tasks: CommandTable<Entry<T>>,
    /// Oldest first.
    dormant: Vec<u16>,
    /// Tasks that are not simple.
    barriers: u16,
    arrivals: u64,
}

impl<T> TaskSet<T> {
    pub fn new(capacity: u16) -> std::io::Result<Self> {
        Ok(Self {
            tasks: CommandTable::new(capacity)?,
            dormant: Vec::with_capacity(capacity.into()),
            barriers: 0,
            arrivals: 0,
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// While this holds, no command may overtake the set.
    #[inline]
    pub fn has_barrier(&self) -> bool {
        self.barriers > 0
    }

    /// Every slot that may hold a task.
    pub fn slots(&self) -> std::ops::Range<u16> {
        self.tasks.slots()
    }

    /// `handle` is given the slot that the task gets. The task is not ready until it is woken.
    ///
    /// # Panics
    /// If the set is full, which the transport's window must prevent.
    pub fn insert(
        &mut self,
        task: Task,
        attribute: Attribute,
        transport: T,
        handle: impl FnOnce(u16) -> CommandHandle,
    ) -> CommandHandle {
        self.arrivals += 1;
        if attribute != Attribute::Simple {
            self.barriers += 1;
        }
        let dormant = self.has_barrier() && attribute != Attribute::HeadOfQueue;
        let arrival = self.arrivals;
        let handle = self.tasks.insert(|slot| Entry {
            task,
            transport,
            handle: handle(slot),
            place: Place::Window,
            attribute,
            arrival,
            dormant,
            is_aborted: false,
        });
        if dormant {
            self.dormant.push(handle.task);
        }
        handle
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut Entry<T>> {
        self.tasks.get(slot)
    }

    #[inline]
    pub fn by_handle(&mut self, handle: CommandHandle) -> Option<&mut Entry<T>> {
        self.tasks.by_handle(handle)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        self.tasks.iter()
    }

    pub fn remove(&mut self, slot: u16) -> Option<Entry<T>> {
        let entry = self.tasks.peek(slot)?;
        if entry.attribute != Attribute::Simple {
            self.barriers -= 1;
        }
        if entry.dormant {
            self.dormant.retain(|&other| other != slot);
        }
        self.tasks.remove(slot)
    }

    /// Watches late writes, and wakes the tasks that are held for a volume. Says whether there are any of those.
    pub fn review(&mut self, storage: &mut Storage) -> bool {
        let mut has_woken = false;
        for slot in self.slots() {
            if let Some(Entry { task, handle, .. }) = self.tasks.get(slot)
                && let Some(job) = task.job()
            {
                job.watch_if_late(storage, *handle);
                if job.is_held() {
                    self.wake(slot);
                    has_woken = true;
                }
            }
        }
        has_woken
    }

    /// Queues the task to be stepped. A dormant task is queued when its turn comes.
    #[inline]
    pub fn wake(&mut self, slot: u16) {
        match self.tasks.peek(slot) {
            Some(Entry { dormant: true, .. }) | None => {}
            Some(Entry { attribute: Attribute::HeadOfQueue, .. }) => self.tasks.wake_first(slot),
            Some(_) => self.tasks.wake(slot),
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<CommandHandle> {
        let slot = self.tasks.next_ready()?;
        Some(self.tasks.peek(slot)?.handle)
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        self.tasks.has_ready()
    }

    /// Wakes the dormant tasks whose turn has come.
    #[inline]
    pub fn enable_dormant(&mut self) {
        let mut position = 0;
        while let Some(&slot) = self.dormant.get(position) {
            let Some(entry) = self.tasks.peek(slot) else { return };
            let lun = entry.task.command().lun();
            let ordered = entry.attribute == Attribute::Ordered;
            let blocks = |other: &Entry<T>| {
                let first = other.arrival < entry.arrival && (ordered || other.attribute != Attribute::Simple);
                (first || other.attribute == Attribute::HeadOfQueue) && other.task.command().lun() == lun
            };
            if self.iter().any(blocks) {
                position += 1;
            } else {
                self.dormant.remove(position);
                if let Some(entry) = self.get(slot) {
                    entry.dormant = false;
                }
                self.wake(slot);
            }
        }
    }
}
