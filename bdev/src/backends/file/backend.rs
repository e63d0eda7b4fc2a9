//! An open file or device as a back end.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::fs::SeekFrom;
use tiderace_reactor::{DiskOp, Disks, Errno, Handle, Route};

use super::error::{OpenError, failed};
use super::holes;
use super::origin::own_path_of;
use crate::backends::interface::{Backend, BlockCompletion, BlockRequest, Capabilities, Channel, Extent};
use crate::{DiscardLimits, Geometry, Kind};

/// Longer reads of a file in RAM are left to workers, which keeps a turn short.
const MAX_COPIED_BYTES: u32 = 8 << 10;

/// What opening a file or device found out about it.
#[derive(Clone, Copy, Debug)]
pub struct DiskTraits {
    pub kind: Kind,
    pub geometry: Geometry,
    pub read_only: bool,
    pub direct: bool,
    /// Its file system may leave a direct write in the page cache all the same.
    pub caches_short_writes: bool,
    /// The number of the device, or of the one that a file's file system reports.
    pub device: u64,
    /// It is a device whose submission honours the no-wait flag, so that a data core may do that itself.
    pub never_blocks: bool,
    /// The device has queues that can be asked for completions, without an interrupt.
    pub pollable: bool,
    /// It is a file on tmpfs.
    pub in_ram: bool,
    pub can_discard: bool,
    pub discard_limits: DiscardLimits,
    /// It may be asked to zero blocks that stay allocated. Otherwise zeroes are written to it.
    pub zeroes_in_place: bool,
    pub rotational: bool,
}

pub struct FileBackend {
    pub(crate) handle: Handle,
    pub(crate) traits: DiskTraits,
    /// Its size when it was opened or last grown.
    bytes: AtomicU64,
    /// Until the kernel refuses, or the cores turn out to have no ring for it.
    polled: AtomicBool,
    /// Until the kernel refuses. Only for files: some kernels' md takes a write that would wait for a failed one.
    batched: AtomicBool,
}

impl FileBackend {
    pub fn new(handle: Handle, traits: DiskTraits) -> Self {
        let polled = traits.direct && traits.pollable;
        let batched = traits.direct && traits.kind == Kind::File && !traits.in_ram;
        Self { handle, traits, bytes: traits.geometry.bytes().into(), polled: polled.into(), batched: batched.into() }
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.traits.direct
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.polled.load(Ordering::Relaxed)
    }

    pub(crate) fn stop_polling(&self) {
        self.polled.store(false, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn submit(&self, request: BlockRequest, ring: &mut (impl Disks + ?Sized)) {
        // The device cannot be polled after all, or the file system knows no no-wait flag.
        if request.retried_after() == Some(Errno::OPNOTSUPP) {
            self.polled.store(false, Ordering::Relaxed);
            self.batched.store(false, Ordering::Relaxed);
        }
        let route = match request.op() {
            DiskOp::Read { len: ..=MAX_COPIED_BYTES, .. } if self.traits.in_ram => Route::Copied,
            _ if request.retried_after().is_some() => Route::Worker,
            DiskOp::Read { .. } | DiskOp::Write { .. } if self.batched.load(Ordering::Relaxed) => Route::Batched,
            DiskOp::Read { .. } | DiskOp::Write { fua: false, .. } if self.is_polled() => Route::Polled,
            _ if self.traits.never_blocks && self.traits.direct => Route::Direct,
            _ => Route::Worker,
        };
        request.start_on(&self.handle, route, ring);
    }

    fn measure(&self) -> Result<u64, OpenError> {
        rustix::fs::seek(&self.handle, SeekFrom::End(0)).map_err(failed("measure it"))
    }

    /// Growing a file that has been cut short would hide the loss behind zeroes.
    pub(crate) fn check_uncut(&self, served: u64) -> Result<(), OpenError> {
        let found = self.measure()?;
        if found < served { Err(OpenError::Cut { found, served }) } else { Ok(()) }
    }

    /// Grows a file to `bytes`, or finds that a device has grown to that. Gives the size that it then has.
    fn lengthen(&self, bytes: u64) -> Result<u64, OpenError> {
        let found = self.measure()?;
        if found >= bytes {
            return Ok(found);
        }
        if self.traits.kind == Kind::Device || self.traits.read_only {
            return Err(OpenError::CannotGrow { found });
        }
        rustix::fs::ftruncate(&self.handle, bytes).map_err(failed("grow it"))?;
        // Or a power cut would leave it shorter than it is known to be. A sync through the volume's own descriptor
        // would take a lost write's report from the flush that it is meant for.
        File::open(own_path_of(&self.handle)).and_then(|file| file.sync_all()).map_err(failed("grow it"))?;
        Ok(bytes)
    }
}

impl Backend for FileBackend {
    fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // The page cache reports a lost write to only one sync, and one call that writes and syncs cannot say which
            // of the two has failed.
            fua: self.traits.direct && !self.traits.caches_short_writes,
            discard: self.traits.can_discard,
            discard_limits: self.traits.discard_limits,
            write_zeroes: self.traits.zeroes_in_place,
            rotational: self.traits.rotational,
        }
    }

    fn channel(self: Arc<Self>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(FileChannel(self)))
    }

    fn grow(self: Arc<Self>, bytes: u64) -> io::Result<Arc<dyn Backend>> {
        let found = self.lengthen(bytes).map_err(io::Error::other)?;
        self.bytes.store(found, Ordering::Relaxed);
        Ok(self)
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        if self.traits.kind != Kind::File {
            return None;
        }
        let data_start = holes::next_data(&self.handle, offset).ok()?.unwrap_or(self.bytes());
        if data_start > offset {
            return Some(Extent { bytes: data_start - offset, allocated: false });
        }
        let data_end = rustix::fs::seek(&self.handle, SeekFrom::Hole(offset)).ok()?;
        Some(Extent { bytes: data_end.saturating_sub(offset), allocated: true })
    }
}

/// Has no state, since the core's ring holds its requests.
struct FileChannel(Arc<FileBackend>);

impl Channel for FileChannel {
    fn submit(&mut self, request: BlockRequest, ring: &mut dyn Disks) {
        self.0.submit(request, ring);
    }

    fn poll(&mut self) -> Option<BlockCompletion> {
        None
    }
}

#[cfg(test)]
mod tests {
    use crate::{Identity, OpenOptions, Volume};

    #[test]
    fn growth_serves_whole_blocks_and_is_judged_by_the_size_that_is_served() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        let options =
            OpenOptions { path: path.clone(), block_size: 4096, read_only: false, bytes: Some(8192), create: true };
        let disk = crate::open(&options).unwrap();
        let volume = Volume::disk(Identity([1; 16]), disk.handle, disk.traits, 1);
        let set_len = |bytes| std::fs::File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap();

        assert_eq!(volume.grown(8704).unwrap().info.geometry.blocks, 2);
        assert_eq!(path.metadata().unwrap().len(), 8704);
        // A growth that was given up, and undone by hand.
        volume.grown(1 << 20).unwrap();
        set_len(8192);
        assert_eq!(volume.grown(16384).unwrap().info.geometry.blocks, 4);
        set_len(4096);
        assert!(volume.grown(16384).err().unwrap().to_string().contains("cut to 4096 of its 8192"));
    }
}
