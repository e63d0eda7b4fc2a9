//! A Ceph RBD image. librbd allocates and locks, so a data core only passes its requests to a thread that submits them.
//!
//! Who may serve an image is not decided here: its caller must have fenced every earlier writer.

mod channel;
mod runs;
mod served;
mod submitter;
mod transfer;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use tiderace_ceph::Image;

use self::channel::RbdChannel;
use self::served::Served;
pub use self::submitter::Submitters;
pub use self::transfer::RbdTransfer;
use super::{Backend, Capabilities, Channel, DiscardLimits};
use crate::Volume;

/// The `kind` that `status` shows.
pub const DRIVER: &str = "rbd";

/// The two handles of an image.
pub struct Handles {
    /// It takes the writes, and has the image's lock.
    pub writer: Image,
    /// The lock's holder answers reads of what it believes unwritten by itself, and would go on once it is fenced. So
    /// reads have a handle without the lock, for which an OSD answers each. It must watch the image, to learn of changes.
    pub reader: Image,
}

pub struct RbdBackend {
    served: Arc<Served>,
    submitters: Arc<Submitters>,
    bytes: AtomicU64,
    channels: AtomicUsize,
}

impl RbdBackend {
    /// Dropping it does not wait. `on_closed` is called when the image has no request left, and has been closed.
    pub fn new(
        handles: Handles,
        submitters: Arc<Submitters>,
        on_closed: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let served = Served::new(handles, Box::new(on_closed))?;
        Ok(Self { bytes: served.writer().bytes()?.into(), served, submitters, channels: 0.into() })
    }

    pub fn of(volume: &Volume) -> Option<&Self> {
        (&**volume.backend()? as &dyn std::any::Any).downcast_ref()
    }

    /// Ends all its requests, now and later, in a way that has hosts send them again. Does not wait.
    ///
    /// A write that librbd has may still land, until the image is closed or its client is blocklisted.
    pub fn abandon(&self) {
        self.served.in_flight.abandon();
    }

    /// It has been abandoned or shrunk, it lacks a lock that it needs, or Ceph has blocklisted its client.
    pub fn is_lost(&self) -> bool {
        self.served.in_flight.is_lost()
    }
}

impl Backend for RbdBackend {
    fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::SeqCst)
    }

    fn capabilities(&self) -> Capabilities {
        // With no cache, a write ends only when the OSDs have stored it.
        Capabilities { fua: true, discard: true, discard_limits: DiscardLimits::default(), ..Capabilities::default() }
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        let lane = self.submitters.lane(self.channels.fetch_add(1, Ordering::Relaxed));
        Ok(Box::new(RbdChannel::new(self.served.clone(), lane)?))
    }

    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        if bytes > self.bytes() {
            // A part that has been cut off would come back as zeroes.
            if self.served.writer().bytes()? < self.bytes() {
                return Err(io::Error::other("its image has been shrunk by another program; see `tiderace status`"));
            }
            self.served.writer().grow(bytes)?;
            self.bytes.fetch_max(bytes, Ordering::SeqCst);
        }
        Ok(self)
    }
}
