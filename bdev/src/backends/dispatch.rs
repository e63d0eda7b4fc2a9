//! The one place where the block layer tells back ends apart, so that its own cost no virtual call on the hot path.

use std::any::Any;
use std::io;
use std::sync::Arc;

use tiderace_reactor::Pages;

use super::Backend;
use super::file::FileBackend;
use super::null::Null;
use super::ram::Ram;
use crate::channels::Channels;
use crate::memory::Memory;

/// How a data core reaches a volume's blocks.
#[derive(Clone)]
// Each command tests it, which is quicker with a tag of its own.
#[repr(u8)]
pub(crate) enum Dispatch {
    /// It copies the bytes itself, with no queue.
    Memory(Memory),
    /// Through its disk queue and its io_uring.
    File(Arc<FileBackend>),
    /// Through its disk queue and a channel, as for any back end that is not named here.
    Channels(Arc<Channels>),
    /// It does not: every request fails.
    Offline,
}

impl Dispatch {
    /// `cores` data cores will share the back end.
    pub fn new(backend: &Arc<dyn Backend>, cores: usize) -> io::Result<Self> {
        let any: Arc<dyn Any + Send + Sync> = backend.clone();
        if let Some(ram) = any.downcast_ref::<Ram>() {
            return Ok(Self::Memory(Memory::ram(ram.clone())));
        }
        if any.is::<Null>() {
            return Ok(Self::Memory(Memory::Null));
        }
        match any.downcast::<FileBackend>() {
            Ok(file) => Ok(Self::File(file)),
            Err(_) => Ok(Self::Channels(Arc::new(Channels::open(backend, cores, None)?))),
        }
    }

    /// For the other back end that [`Backend::grow`] has given. Cores use both for a while, so they share their locks.
    pub fn after_growth(&self, grown: &Arc<dyn Backend>) -> io::Result<Self> {
        let any: &dyn Any = &**grown;
        match (self, any.downcast_ref::<Ram>()) {
            (Self::Memory(Memory::Ram { guard, .. }), Some(ram)) => {
                Ok(Self::Memory(Memory::Ram { ram: ram.clone(), guard: guard.clone() }))
            }
            (Self::Channels(old), _) => {
                Ok(Self::Channels(Arc::new(Channels::open(grown, old.cores(), Some(old.clone()))?)))
            }
            _ => Ok(self.clone()),
        }
    }

    #[inline]
    pub fn memory(&self) -> Option<&Memory> {
        if let Self::Memory(memory) = self { Some(memory) } else { None }
    }

    #[inline]
    pub fn file(&self) -> Option<&FileBackend> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    #[inline]
    pub fn channels(&self) -> Option<&Arc<Channels>> {
        if let Self::Channels(channels) = self { Some(channels) } else { None }
    }

    pub fn worst_pages(&self) -> Option<Pages> {
        if let Self::Memory(Memory::Ram { ram, .. }) = self { ram.worst_pages() } else { None }
    }
}
