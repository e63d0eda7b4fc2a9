//! The simulated kernel and hardware, and the handle by which the back ends reach it.

use std::sync::{Arc, Mutex, PoisonError};

use crate::disk::Disks;
use crate::env::{Env, Event};
use crate::meter;
use crate::network::Net;
use crate::rdma::Rdma;
use crate::ring::RingState;

pub(crate) struct Machine {
    pub env: Env,
    pub rdma: Rdma,
    pub net: Net,
    pub disks: Disks,
    /// One for each data core.
    pub rings: Vec<RingState>,
}

/// What the target holds of the kernel's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub open_devices: usize,
    pub completion_queues: usize,
    pub shared_receive_queues: usize,
    pub queue_pairs: usize,
    pub registrations: usize,
    pub cm_ids: usize,
    /// Listening ones too.
    pub sockets: usize,
    pub disk_operations: usize,
}

impl Machine {
    pub fn resources(&self) -> Resources {
        Resources {
            sockets: self.net.open_sockets(),
            disk_operations: self.disks.operations(),
            ..self.rdma.resources()
        }
    }

    /// Takes a device's step.
    pub fn run(&mut self, event: Event) {
        let env = &mut self.env;
        let ended = match event {
            Event::Rdma(event) => return self.rdma.run(env, event),
            Event::SocketReceive(socket) => self.net.finish_receive(env, socket),
            Event::SocketSend(socket) => self.net.finish_send(env, socket),
            Event::Disk(number) => self.disks.finish(env, number),
            Event::Control | Event::Core(_) | Event::Job(_) | Event::Host(_) => {
                unreachable!("{event:?} is no device's")
            }
        };
        ended.into_iter().for_each(|ended| self.complete(ended));
    }
}

/// One thread runs everything. The lock is there because the back ends' traits demand `Sync`.
#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<Machine>>);

impl Shared {
    pub fn new(seed: u64) -> Self {
        let mut env = Env::new(seed);
        let rdma = Rdma::new(&mut env);
        Self(Arc::new(Mutex::new(Machine {
            env,
            rdma,
            net: Net::default(),
            disks: Disks::default(),
            rings: Vec::new(),
        })))
    }

    /// `visit` must not call the target's code. What it allocates is not counted against a core.
    pub fn with<T>(&self, visit: impl FnOnce(&mut Machine) -> T) -> T {
        meter::exempt(|| visit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn on_drop(&self, close: impl FnOnce(&mut Machine) + Send + Sync + 'static) -> Owned {
        Owned { machine: self.clone(), close: Some(Box::new(close)) }
    }
}

type Close = Box<dyn FnOnce(&mut Machine) + Send + Sync>;

/// The target's hold on a kernel object, which is closed when this is dropped.
pub(crate) struct Owned {
    pub machine: Shared,
    close: Option<Close>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.machine.with(|machine| self.close.take().into_iter().for_each(|close| close(machine)));
    }
}
