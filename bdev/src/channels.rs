//! Lends each data core its [`Channel`] of a back end, and lets the core sleep on it.
//!
//! Opening or dropping a channel may wait, so both happen with the volume, away from the data cores.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tiderace_reactor::{Ring, Time, Watched};

use crate::backends::{Backend, Channel};

/// For a channel that has requests, and no descriptor to wake its core.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// `None` while its core has it.
type Home = Option<Box<dyn Channel>>;

pub(crate) struct Channels {
    /// Only that core takes its lock, and only to borrow the channel or to give it back.
    by_core: Box<[Mutex<Home>]>,
    /// Those from before the back end grew into another. A core gives its own back whenever its requests have ended, and
    /// must not then be the one to drop them all.
    _outgrown: Option<Arc<Channels>>,
}

impl Channels {
    pub fn open(backend: &Arc<dyn Backend>, cores: usize, outgrown: Option<Arc<Self>>) -> io::Result<Self> {
        let mut channels = Vec::with_capacity(cores);
        for _ in 0..cores {
            channels.push(Mutex::new(Some(backend.clone().channel()?)));
        }
        Ok(Self { by_core: channels.into(), _outgrown: outgrown })
    }

    pub fn cores(&self) -> usize {
        self.by_core.len()
    }

    fn of(&self, core: usize) -> MutexGuard<'_, Home> {
        self.by_core[core].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Watch {
    /// The core's ring knows nothing of the channel's descriptor.
    Off,
    /// The ring will report that it is readable.
    On,
    /// The ring has been told to stop, and has yet to report that it has.
    Ending,
}

/// A channel in its core's hands. Dropping this gives it back.
pub(crate) struct Lease {
    channel: Option<Box<dyn Channel>>,
    home: Arc<Channels>,
    core: usize,
    watch: Watch,
}

impl Lease {
    pub fn take(home: &Arc<Channels>, core: usize) -> Self {
        Self { channel: home.of(core).take(), home: home.clone(), core, watch: Watch::Off }
    }

    pub fn is_from(&self, home: &Arc<Channels>) -> bool {
        Arc::ptr_eq(&self.home, home)
    }

    pub fn channel(&mut self) -> &mut dyn Channel {
        self.channel.as_deref_mut().expect("a core has one lease of a channel at a time")
    }

    /// For a channel that has requests. Says when to poll it again, if nothing wakes the core sooner.
    pub fn watch(&mut self, volume: u16, ring: &mut impl Ring, now: Time) -> Time {
        let Some(descriptor) = self.channel().descriptor().map(|descriptor| descriptor.as_raw_fd()) else {
            return now + POLL_INTERVAL;
        };
        if self.watch == Watch::Off {
            ring.watch(descriptor, Watched::Volume(volume));
            self.watch = Watch::On;
        }
        Time::NEVER
    }

    /// Says whether the ring has let go of the descriptor, so that the channel may be given back.
    pub fn stop_watching(&mut self, ring: &mut impl Ring) -> bool {
        if self.watch == Watch::On {
            if let Some(descriptor) = self.channel().descriptor() {
                ring.cancel(descriptor.as_raw_fd());
            }
            self.watch = Watch::Ending;
        }
        self.watch == Watch::Off
    }

    pub fn watch_ended(&mut self) {
        self.watch = Watch::Off;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *self.home.of(self.core) = self.channel.take();
    }
}
