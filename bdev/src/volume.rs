//! A volume: a back end under an identity, and what the cores share about it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use tiderace_reactor::{Handle, Pages};

use crate::backends::dispatch::Dispatch;
use crate::backends::file::{DiskTraits, FileBackend};
use crate::backends::null::Null;
use crate::backends::ram::Ram;
use crate::backends::{Backend, Capabilities, Extent};
use crate::memory::Memory;
use crate::range_locks::RangeLocks;
use crate::{Geometry, Identity, Kind, VolumeInfo};

/// What all cores' queues for one disk share. A disk is any back end but RAM and null.
pub(crate) struct DiskState {
    pub locks: RangeLocks,
    /// The kernel reports lost writes once and then forgets them, so we remember.
    pub failed_syncs: AtomicU32,
    /// A write without FUA has ended since the last flush began. Before the first flush, a process that was killed may
    /// have left one.
    pub unflushed: AtomicBool,
    /// A write has reached its last byte since it was last found whole. That gives a cut file its length again.
    pub wrote_end: AtomicBool,
    /// Of its file, when that was last checked.
    pub allocated_blocks: AtomicU64,
}

impl DiskState {
    fn new(cores: usize, read_only: bool) -> Arc<Self> {
        Arc::new(Self {
            locks: RangeLocks::new(cores),
            failed_syncs: AtomicU32::new(0),
            unflushed: AtomicBool::new(!read_only),
            wrote_end: AtomicBool::new(false),
            allocated_blocks: AtomicU64::new(0),
        })
    }
}

pub struct Volume {
    pub info: VolumeInfo,
    pub(crate) capabilities: Capabilities,
    pub(crate) dispatch: Dispatch,
    /// `None` for RAM and null, and while it is offline.
    pub(crate) disk: Option<Arc<DiskState>>,
    /// `None` while it is offline. It comes after `dispatch`, so that its channels are dropped first.
    backend: Option<Arc<dyn Backend>>,
}

/// What a volume is to be, apart from its back end.
#[derive(Clone, Copy, Debug)]
pub struct VolumeSpec {
    pub identity: Identity,
    pub geometry: Geometry,
    pub read_only: bool,
    /// How many data cores will share it.
    pub cores: usize,
}

impl Volume {
    /// Serves a back end that the driver of this name has opened. This may wait, as it opens the back end's channels.
    pub fn new(driver: &'static str, backend: Arc<dyn Backend>, spec: VolumeSpec) -> io::Result<Self> {
        check_size(&*backend, spec.geometry.bytes())?;
        let dispatch = Dispatch::new(&backend, spec.cores)?;
        let kind = match dispatch.memory() {
            Some(Memory::Ram { .. }) => Kind::Ram,
            Some(Memory::Null) => Kind::Null,
            None => Kind::Other(driver),
        };
        Ok(Self::online(kind, backend, dispatch, spec))
    }

    pub fn ram(identity: Identity, geometry: Geometry, read_only: bool, worst: Pages) -> io::Result<Self> {
        let backend = Arc::new(Ram::new(geometry.bytes(), worst)?);
        Self::new("ram", backend, VolumeSpec { identity, geometry, read_only, cores: 0 })
    }

    pub fn null(identity: Identity, geometry: Geometry, read_only: bool) -> Self {
        let backend = Arc::new(Null { bytes: geometry.bytes() });
        let spec = VolumeSpec { identity, geometry, read_only, cores: 0 };
        Self::online(Kind::Null, backend, Dispatch::Memory(Memory::Null), spec)
    }

    /// A file or device that `cores` data cores will share.
    pub fn disk(identity: Identity, handle: Handle, traits: DiskTraits, cores: usize) -> Self {
        let backend = Arc::new(FileBackend::new(handle, traits));
        let spec = VolumeSpec { identity, geometry: traits.geometry, read_only: traits.read_only, cores };
        Self::online(traits.kind, backend.clone(), Dispatch::File(backend), spec)
    }

    fn online(kind: Kind, backend: Arc<dyn Backend>, dispatch: Dispatch, spec: VolumeSpec) -> Self {
        let VolumeSpec { identity, geometry, read_only, cores } = spec;
        let capabilities = backend.capabilities();
        let info = VolumeInfo {
            identity,
            kind,
            geometry,
            read_only,
            online: true,
            can_discard: capabilities.discard,
            discard_limits: capabilities.discard_limits,
            rotational: capabilities.rotational,
        };
        let disk = info.has_write_cache().then(|| DiskState::new(cores, read_only));
        Self { info, capabilities, dispatch, disk, backend: Some(backend) }
    }

    /// Stands in for a volume whose disk cannot be used: it has its identity, and fails all I/O.
    pub fn offline(info: VolumeInfo) -> Self {
        Self {
            info: VolumeInfo { online: false, ..info },
            // So that a command which is held for the volume is not turned into a slower one meanwhile.
            capabilities: Capabilities { fua: true, write_zeroes: true, ..Capabilities::default() },
            dispatch: Dispatch::Offline,
            disk: None,
            backend: None,
        }
    }

    /// `None` while the volume is offline.
    pub fn backend(&self) -> Option<&Arc<dyn Backend>> {
        self.backend.as_ref()
    }

    /// The same data under another description. The back end is grown if it is too short for that, which may wait.
    pub fn reshaped(&self, info: VolumeInfo) -> io::Result<Self> {
        Ok(Self { info, ..self.with_backend_of(info.geometry.bytes())? })
    }

    /// The same data in as many whole blocks as the back end has once it has grown to `bytes`. A device may have more.
    pub fn grown(&self, bytes: u64) -> io::Result<Self> {
        let mut grown = self.with_backend_of(bytes)?;
        if let Some(backend) = &grown.backend {
            grown.info.geometry.blocks = backend.bytes() / u64::from(self.info.geometry.block_size);
        }
        Ok(grown)
    }

    /// The same disk to hosts, in a volume that holds a whole copy of it. Neither may have a request while cores change over.
    pub fn moved_to(&self, copy: Self) -> Self {
        let VolumeInfo { identity, geometry, .. } = self.info;
        Self { disk: self.disk.clone(), info: VolumeInfo { identity, geometry, ..copy.info }, ..copy }
    }

    /// This volume as it is described now, on a back end that has at least `bytes`.
    fn with_backend_of(&self, bytes: u64) -> io::Result<Self> {
        let mut dispatch = self.dispatch.clone();
        let mut backend = self.backend.clone();
        let served = self.info.geometry.bytes();
        if bytes > served
            && let Some(old) = &self.backend
        {
            if let Some(file) = self.dispatch.file() {
                file.check_uncut(served).map_err(io::Error::other)?;
            }
            let grown = old.clone().grow(bytes)?;
            check_size(&*grown, bytes)?;
            if !Arc::ptr_eq(old, &grown) {
                dispatch = self.dispatch.after_growth(&grown)?;
            }
            backend = Some(grown);
        }
        Ok(Self { info: self.info, capabilities: self.capabilities, dispatch, disk: self.disk.clone(), backend })
    }

    /// Whether `other` is this volume reshaped or moved, and not its disk closed or opened afresh.
    pub fn shares_data_with(&self, other: &Self) -> bool {
        match (&self.disk, &other.disk) {
            (Some(ours), Some(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => !self.info.has_write_cache(),
        }
    }

    /// A sync has failed, so every flush does until the disk is opened afresh.
    pub fn has_failed_flush(&self) -> bool {
        self.failed_syncs() > 0
    }

    pub(crate) fn failed_syncs(&self) -> u32 {
        self.disk.as_ref().map_or(0, |disk| disk.failed_syncs.load(Ordering::SeqCst))
    }

    /// Whether the disk would lose acknowledged writes with its cache.
    pub fn has_unflushed_writes(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.unflushed.load(Ordering::SeqCst))
    }

    /// The worst that back a RAM volume.
    pub fn pages(&self) -> Option<Pages> {
        self.dispatch.worst_pages()
    }

    pub fn is_direct(&self) -> bool {
        self.dispatch.file().is_some_and(FileBackend::is_direct)
    }

    pub fn is_polled(&self) -> bool {
        self.dispatch.file().is_some_and(FileBackend::is_polled)
    }

    /// Has its requests end by interrupt from now on.
    pub fn stop_polling(&self) {
        if let Some(file) = self.dispatch.file() {
            file.stop_polling();
        }
    }

    /// Does a write here and now, if the volume is in memory and nothing else is in the way.
    #[inline]
    pub(crate) fn write_at_once(&self, offset: u64, bytes: &[u8]) -> bool {
        self.dispatch.memory().is_some_and(|memory| memory.try_write(offset, bytes))
    }

    /// The extent of whole blocks that starts at a block of the volume. A block counts as allocated unless all of it is
    /// known to be a hole.
    ///
    /// This may wait on the disk.
    pub fn extent(&self, offset: u64) -> Extent {
        let block_size = u64::from(self.info.geometry.block_size);
        let rest = self.info.geometry.bytes().saturating_sub(offset);
        let Some(found) = self.backend.as_ref().and_then(|backend| backend.extent(offset)) else {
            return Extent { bytes: rest, allocated: true };
        };
        let bytes = found.bytes.min(rest);
        if !found.allocated && bytes >= block_size {
            return Extent { bytes: bytes - bytes % block_size, allocated: false };
        }
        Extent { bytes: bytes.max(1).next_multiple_of(block_size).min(rest), allocated: true }
    }
}

fn check_size(backend: &dyn Backend, bytes: u64) -> io::Result<()> {
    if backend.bytes() < bytes {
        return Err(io::Error::other(format!("its back end has only {} of {bytes} bytes", backend.bytes())));
    }
    Ok(())
}
