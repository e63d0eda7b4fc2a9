//! A data core's ring. Nothing that it starts reaches a disk or socket until it submits or sleeps.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use tiderace_reactor::{
    Buffer, Completion, DiskOp, Disks, Doorbell, Errno, Gather, Handle, Ring, Route, Sockets, TcpPeer, Time, Watched,
    wide,
};

use crate::env::Event;
use crate::machine::{Machine, Shared};
use crate::network::{PendingReceive, PendingSend};

/// An operation that has ended, on its way to the ring that started it.
pub(crate) struct Ended {
    pub core: usize,
    pub completion: Completion,
    pub result: Result<u32, Errno>,
}

enum Entry {
    Disk(DiskOp, u32, Buffer),
    Receive(PendingReceive),
    Send(PendingSend),
    Watch(Watched),
    Cancel,
}

#[derive(Clone, Copy)]
pub(crate) struct Sleep {
    pub until: Time,
    /// Whether the core had marked its doorbell asleep. If not, no message wakes it.
    pub wakes_on_bell: bool,
}

#[derive(Default)]
pub(crate) struct RingState {
    unsubmitted: Vec<(RawFd, Entry)>,
    watches: Vec<(RawFd, Watched)>,
    completions: VecDeque<(Completion, Result<u32, Errno>)>,
    pub sleep: Option<Sleep>,
}

impl Machine {
    pub fn complete(&mut self, Ended { core, completion, result }: Ended) {
        self.rings[core].completions.push_back((completion, result));
    }

    /// Ends the watches whose descriptors are readable, and wakes each sleeping core that has a completion.
    pub fn wake_cores(&mut self) {
        for (core, ring) in self.rings.iter_mut().enumerate() {
            let fired = ring.watches.extract_if(.., |(descriptor, _)| self.env.is_readable(*descriptor));
            ring.completions.extend(fired.map(|(_, watched)| (Completion::Readable(watched), Ok(1))));
            if ring.sleep.is_some() && !ring.completions.is_empty() {
                self.env.soon(Event::Core(core));
            }
        }
    }

    fn submit(&mut self, core: usize) {
        for (descriptor, entry) in std::mem::take(&mut self.rings[core].unsubmitted) {
            match entry {
                Entry::Disk(op, request, buffer) => {
                    self.rdma.check_unheld(&mut self.env, buffer.span().address(), buffer.span().len(), true);
                    self.disks.start(&mut self.env, descriptor, core, op, request, buffer);
                }
                Entry::Receive(receive) => self.net.start_receive(&mut self.env, descriptor, receive),
                Entry::Send(send) => self.net.start_send(&mut self.env, descriptor, send),
                Entry::Watch(watched) => self.rings[core].watches.push((descriptor, watched)),
                Entry::Cancel => {
                    let ring = &mut self.rings[core];
                    let cancelled = ring.watches.extract_if(.., |(other, _)| *other == descriptor);
                    ring.completions
                        .extend(cancelled.map(|(_, watched)| (Completion::Readable(watched), Err(Errno::CANCELED))));
                    self.net.cancel(&mut self.env, descriptor);
                }
            }
        }
    }
}

pub(crate) struct SimRing {
    machine: Shared,
    core: usize,
    bell: Arc<Doorbell>,
}

impl SimRing {
    /// The ring of the next data core.
    pub fn new(machine: &Shared, bell: Arc<Doorbell>) -> Self {
        let core = machine.with(|machine| {
            machine.rings.push(RingState::default());
            machine.rings.len() - 1
        });
        Self { machine: machine.clone(), core, bell }
    }

    fn push(&mut self, descriptor: RawFd, entry: Entry) {
        self.machine.with(|machine| machine.rings[self.core].unsubmitted.push((descriptor, entry)));
    }
}

impl Disks for SimRing {
    fn start(&mut self, disk: &Handle, op: DiskOp, _: Route, request: u32, buffer: Buffer) {
        self.push(disk.descriptor(), Entry::Disk(op, request, buffer));
    }
}

impl Sockets for SimRing {
    /// Short, since each try is a step of the world.
    const SPIN: Duration = Duration::from_micros(2);

    fn receive_now(&mut self, socket: &Handle, into: &mut [u8]) -> Result<u32, Errno> {
        self.machine.with(|machine| machine.net.receive_now(&mut machine.env, socket.descriptor(), into))
    }

    fn receive_now_in_two(&mut self, socket: &Handle, first: &mut [u8], rest: &mut [u8]) -> Result<u32, Errno> {
        let len = self.receive_now(socket, first)?;
        let is_full = wide(len) == first.len();
        Ok(len + if is_full { self.receive_now(socket, rest).unwrap_or(0) } else { 0 })
    }

    fn receive(&mut self, socket: &Handle, owner: u16, receive_buffer: Vec<u8>, skip: usize) {
        self.push(socket.descriptor(), Entry::Receive(PendingReceive { core: self.core, owner, receive_buffer, skip }));
    }

    fn send(&mut self, socket: &Handle, owner: u16, batch: Box<Gather>) {
        self.push(socket.descriptor(), Entry::Send(PendingSend { core: self.core, owner, batch }));
    }

    fn send_now(&mut self, socket: &Handle, batch: &mut Gather) -> Result<u32, Errno> {
        self.machine.with(|machine| {
            if batch.has_loans() {
                machine.env.note("sent from a volume");
            }
            machine.net.send_now(&mut machine.env, socket.descriptor(), batch)
        })
    }

    fn acknowledge_at_once(&mut self, _: &Handle) {}

    fn peer(&mut self, socket: &Handle) -> TcpPeer {
        self.machine.with(|machine| machine.net.peer(&machine.env, socket.descriptor()))
    }
}

impl Ring for SimRing {
    fn watch(&mut self, descriptor: RawFd, watched: Watched) {
        self.push(descriptor, Entry::Watch(watched));
    }

    fn cancel(&mut self, descriptor: RawFd) {
        self.push(descriptor, Entry::Cancel);
    }

    fn submit(&mut self) {
        self.machine.with(|machine| machine.submit(self.core));
    }

    /// Returns at once. The world then leaves the core alone until the sleep would have ended.
    fn sleep(&mut self, at_most: Duration) {
        self.machine.with(|machine| {
            machine.submit(self.core);
            let sleep = Sleep { until: machine.env.now + at_most, wakes_on_bell: self.bell.is_asleep() };
            machine.rings[self.core].sleep = Some(sleep);
        });
    }

    fn has_completions(&mut self) -> bool {
        self.machine.with(|machine| !machine.rings[self.core].completions.is_empty())
    }

    fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        self.machine.with(|machine| machine.rings[self.core].completions.pop_front())
    }
}
