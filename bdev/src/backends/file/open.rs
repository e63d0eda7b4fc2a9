//! Opens, locks and measures a file or block device. Any call here may wait on the disk.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;
use tiderace_reactor::{Handle, Region, wide};

use super::backend::DiskTraits;
use super::error::{OpenError, failed};
use super::origin::{FileOrigin, Origin};
use super::sysfs::{Presence, Sysfs};
use super::tripwire::{Tripwire, is_on_tmpfs};
use super::{contents, locks};
use crate::{DiscardLimits, Geometry, Kind};

/// A file that was written more recently may still be being copied.
pub const QUIET_TIME: Duration = Duration::from_secs(2);
/// Partial writes of a page cost a file system a read, so hosts are told to align to this.
const FILE_PHYSICAL_BLOCK: u32 = 4096;
/// Logical or physical.
const MAX_BLOCK_SIZE: u32 = 4096;

#[derive(Clone, Debug)]
pub struct OpenOptions {
    pub path: PathBuf,
    pub block_size: u32,
    pub read_only: bool,
    /// Grows a shorter file to this size.
    pub bytes: Option<u64>,
    /// Whether a missing file may be made, given `bytes`.
    pub create: bool,
}

/// A file or device that is ours alone, and as it was found.
pub struct LockedDisk {
    file: File,
    pub origin: Origin,
    pub bytes: u64,
}

pub struct OpenedDisk {
    pub handle: Handle,
    pub traits: DiskTraits,
    pub origin: Origin,
    pub presence: Option<Presence>,
    /// Of the file, or of the device's node.
    pub file_system: u64,
    pub tripwire: Option<Tripwire>,
    /// What the operator should know, a line each.
    pub notes: Vec<String>,
}

/// For a disk about which there is nothing to decide.
pub fn open(options: &OpenOptions) -> Result<OpenedDisk, OpenError> {
    LockedDisk::open(options)?.prepare(options)
}

impl LockedDisk {
    pub fn open(options: &OpenOptions) -> Result<Self, OpenError> {
        let has_writer = if options.path.is_file() { locks::has_writer(&options.path) } else { Some(false) };
        let disk = Self::open_own(options)?;
        if has_writer.unwrap_or_else(|| disk.was_just_written()) { Err(OpenError::Written) } else { Ok(disk) }
    }

    /// For a file that this process has made, and may still have open.
    pub fn open_own(options: &OpenOptions) -> Result<Self, OpenError> {
        let (file, created) = open_or_create(options)?;
        locks::lock(&file, options.read_only)?;
        // Updating the access time could make a read wait for the journal. Only a file's owner may turn that off.
        let _ = add_flag(&file, OFlags::NOATIME);
        let origin = Origin::new(&file, &options.path, created).map_err(failed("examine it"))?;
        let bytes = rustix::fs::seek(&file, rustix::fs::SeekFrom::End(0)).map_err(failed("measure it"))?;
        Ok(Self { file, origin, bytes })
    }

    /// Within [`QUIET_TIME`]. A device does not tell.
    pub fn was_just_written(&self) -> bool {
        let modified = self.file.metadata().ok().filter(fs::Metadata::is_file).and_then(|found| found.modified().ok());
        // A file server's clock may be ahead of ours.
        modified.is_some_and(|time| time.elapsed().unwrap_or_else(|ahead| ahead.duration()) < QUIET_TIME)
    }

    /// A device's logical block size. A file has 512, wherever it lies.
    pub fn own_block_size(&self) -> u32 {
        match self.origin {
            Origin::Device(_) => rustix::fs::ioctl_blksszget(&self.file).unwrap_or(512).min(MAX_BLOCK_SIZE),
            Origin::File(_) => 512,
        }
    }

    /// The name of the image format that it seems to be in. `None` is raw.
    pub fn image_format(&self) -> Option<&'static str> {
        contents::image_format(&self.file, self.bytes)
    }

    /// Grows and measures it.
    pub fn prepare(self, options: &OpenOptions) -> Result<OpenedDisk, OpenError> {
        let Self { file, origin, bytes } = self;
        let metadata = file.metadata().map_err(failed("examine it"))?;
        let mut notes = Vec::new();
        let mut tripwire = None;
        let mut traits = match &origin {
            Origin::Device(_) => measure_device(&file, bytes, metadata.rdev(), options, &mut notes)?,
            Origin::File(FileOrigin { canonical_path, created, .. }) => {
                let measured = measure_file(&file, bytes, metadata.dev(), canonical_path, options, &mut notes);
                if measured.is_err() && *created {
                    let _ = fs::remove_file(canonical_path);
                }
                let traits = measured?;
                tripwire = Tripwire::set(&file, traits.geometry.bytes(), false);
                traits
            }
        };
        match enable_direct(&file, traits.kind, options.block_size) {
            Ok(()) => traits.direct = true,
            Err(why) => notes.push(format!("{why}, so I/O goes through the page cache")),
        }
        let handle = match origin {
            Origin::Device(_) => OwnedFd::from(file).into(),
            Origin::File(_) => Handle::file(file.into(), metadata.dev()),
        };
        Ok(OpenedDisk {
            handle,
            traits,
            origin,
            presence: Presence::of(traits.device),
            file_system: metadata.dev(),
            tripwire,
            notes,
        })
    }
}

/// For a disk that is open read-only, before it is closed to be opened for writing.
pub fn check_writable(path: &Path) -> Result<(), OpenError> {
    let metadata =
        File::options().write(true).open(path).and_then(|file| file.metadata()).map_err(OpenError::NotWritable)?;
    let is_locked = metadata.file_type().is_block_device() && Sysfs::of(metadata.rdev()).is_read_only();
    if is_locked { Err(OpenError::NotWritable(Errno::ROFS.into())) } else { Ok(()) }
}

/// A file under /dev would stand in for a disk that has yet to appear, and live in RAM.
pub fn may_be_created(path: &Path) -> bool {
    !path.starts_with("/dev") || path.starts_with("/dev/shm")
}

fn open_or_create(options: &OpenOptions) -> Result<(File, bool), OpenError> {
    let mut how = File::options();
    how.read(true).write(!options.read_only).mode(0o600);
    let create = match fs::metadata(&options.path) {
        Ok(found) if found.is_file() => false,
        Ok(found) if found.file_type().is_block_device() => {
            // The kernel refuses this while the device or a partition of it is mounted or held.
            how.custom_flags(libc::O_EXCL);
            false
        }
        Ok(_) => return Err(OpenError::WrongType),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed("reach it")(error)),
        Err(_) if !may_be_created(&options.path) => return Err(OpenError::Missing),
        Err(_) if options.create && options.bytes.is_some() && !options.read_only => true,
        Err(_) => return Err(OpenError::Missing),
    };
    match how.create_new(create).open(&options.path) {
        Ok(file) => Ok((file, create)),
        Err(error) => Err(match Errno::from_io_error(&error) {
            Some(Errno::BUSY) => OpenError::InUse,
            Some(Errno::NXIO | Errno::NODEV | Errno::NOMEDIUM) => OpenError::Missing,
            Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) if !options.read_only && !create => {
                OpenError::NotWritable(error)
            }
            _ => failed(if create { "create it" } else { "open it" })(error),
        }),
    }
}

fn geometry(bytes: u64, physical: u32, options: &OpenOptions, notes: &mut Vec<String>) -> Result<Geometry, OpenError> {
    let granularity = if physical.is_power_of_two() { physical.max(options.block_size) } else { options.block_size };
    let physical_block_size = granularity.min(MAX_BLOCK_SIZE);
    let geometry = Geometry { physical_block_size, granularity, ..Geometry::new(bytes, options.block_size) };
    match options.bytes {
        Some(asked) if asked > bytes => return Err(OpenError::CannotGrow { found: bytes }),
        Some(asked) if asked < geometry.bytes() => {
            notes.push("it is larger than the size asked for, and is served whole".into())
        }
        _ if geometry.blocks == 0 => return Err(OpenError::Empty),
        _ => {}
    }
    if geometry.bytes() < bytes {
        notes.push(format!("its last {} bytes do not fill a block, and are not served", bytes - geometry.bytes()));
    }
    Ok(geometry)
}

fn measure_file(
    file: &File,
    mut bytes: u64,
    device: u64,
    path: &Path,
    options: &OpenOptions,
    notes: &mut Vec<String>,
) -> Result<DiskTraits, OpenError> {
    if let Some(asked) = options.bytes.filter(|&asked| asked > bytes && !options.read_only) {
        file.set_len(asked).and_then(|()| file.sync_all()).map_err(failed("grow it"))?;
        // A flush of a new file's data does not make its name durable.
        let folder = path.parent().unwrap_or(path);
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed("sync its folder"))?;
        bytes = asked;
    }
    // Past the end, so that the probe changes no data.
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // Hosts ask for the holes only of a disk that can discard. A read-only one refuses that like any other write.
    let can_discard = options.read_only || rustix::fs::fallocate(file, punch, bytes, 1).is_ok();
    let geometry = geometry(bytes, FILE_PHYSICAL_BLOCK, options, notes)?;
    Ok(DiskTraits {
        kind: Kind::File,
        geometry,
        read_only: options.read_only,
        direct: false,
        caches_short_writes: caches_short_writes(file, options.block_size),
        device,
        never_blocks: false,
        pollable: false,
        in_ram: is_on_tmpfs(file) && !has_swap(),
        can_discard,
        discard_limits: DiscardLimits { granularity: hole_size(file).unwrap_or(0), ..DiscardLimits::default() },
        zeroes_in_place: true,
        rotational: false,
    })
}

/// XFS does so with a write to a part of its block once the file has shared any, which can begin while it is served.
fn caches_short_writes(file: &File, block_size: u32) -> bool {
    const XFS: u32 = 0x5846_5342;
    let Ok(system) = rustix::fs::fstatfs(file) else { return true };
    u32::try_from(system.f_type) == Ok(XFS) && u32::try_from(system.f_bsize).is_ok_and(|bytes| bytes > block_size)
}

/// The smallest hole that a file can have, which is a block of its file system.
fn hole_size(file: &File) -> Option<u32> {
    /// That of ZFS. Network file systems give the size of their transfers, and hosts would trim no free space that is smaller.
    const LARGEST_BLOCK_BYTES: u32 = 128 << 10;
    let block_bytes = u32::try_from(rustix::fs::fstatfs(file).ok()?.f_bsize).ok()?;
    (block_bytes <= LARGEST_BLOCK_BYTES).then_some(block_bytes)
}

/// A page of tmpfs may then be on a disk.
fn has_swap() -> bool {
    fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
}

fn measure_device(
    file: &File,
    bytes: u64,
    device: u64,
    options: &OpenOptions,
    notes: &mut Vec<String>,
) -> Result<DiskTraits, OpenError> {
    let sysfs = Sysfs::of(device);
    let never_blocks = sysfs.never_blocks();
    let logical = rustix::fs::ioctl_blksszget(file).map_err(failed("measure it"))?;
    let physical = rustix::fs::ioctl_blkpbszget(file).map_err(failed("measure it"))?;
    if !options.read_only && sysfs.is_read_only() {
        return Err(OpenError::NotWritable(Errno::ROFS.into()));
    }
    // A plain discard need not leave zeroes. Only a device that can write them itself can promise that cheaply.
    let zeroes_itself = sysfs.of_disk("queue/write_zeroes_max_bytes").is_some_and(|limit| limit != "0");
    Ok(DiskTraits {
        kind: Kind::Device,
        geometry: geometry(bytes, physical, options, notes)?,
        read_only: options.read_only,
        direct: false,
        caches_short_writes: false,
        device,
        never_blocks,
        pollable: never_blocks && sysfs.of_disk("queue/io_poll").as_deref() == Some("1"),
        in_ram: false,
        can_discard: !options.read_only && zeroes_itself && logical <= options.block_size,
        discard_limits: sysfs.discard_limits(),
        // Where the file under it cannot, as on tmpfs, the first try makes the kernel turn its discards off too.
        zeroes_in_place: sysfs.of_disk("loop/backing_file").is_none(),
        rotational: sysfs.of_disk("queue/rotational").as_deref() == Some("1"),
    })
}

fn add_flag(file: &File, flag: OFlags) -> Result<(), Errno> {
    rustix::fs::fcntl_setfl(file, rustix::fs::fcntl_getfl(file)? | flag)
}

pub(super) fn enable_direct(file: &File, kind: Kind, block_size: u32) -> Result<(), String> {
    let unsupported = || "its file system has no direct I/O".to_string();
    let alignment = if kind == Kind::Device {
        rustix::fs::ioctl_blksszget(file).ok()
    } else {
        let found = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
        found.filter(|found| found.stx_mask & StatxFlags::DIOALIGN.bits() != 0).map(|found| found.stx_dio_offset_align)
    };
    match alignment {
        Some(0) => return Err(unsupported()),
        Some(needed) if needed > block_size => return Err(format!("direct I/O needs blocks of {needed} bytes")),
        _ => {}
    }
    let before = rustix::fs::fcntl_getfl(file).map_err(|_| unsupported())?;
    add_flag(file, OFlags::DIRECT).map_err(|_| unsupported())?;
    if alignment.is_none() && refuses_direct_read(file, block_size) {
        // Clearing the flag cannot fail where setting it did not.
        let _ = rustix::fs::fcntl_setfl(file, before);
        return Err(format!("its file system has no direct I/O in blocks of {block_size} bytes"));
    }
    Ok(())
}

/// For file systems that do not state their alignment.
fn refuses_direct_read(file: &File, block_size: u32) -> bool {
    let Ok(mut aligned) = Region::on_demand(wide(block_size)) else { return true };
    let read = file.read_at(aligned.slice(0, wide(block_size)), block_size.into());
    read.is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(path: PathBuf, bytes: Option<u64>) -> OpenOptions {
        OpenOptions { path, block_size: 512, read_only: false, bytes, create: true }
    }

    #[test]
    fn a_file_is_created_and_grown_but_never_shrunk() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        for (asked, served, new) in [(4096, 4096, true), (8192, 8192, false), (512, 8192, false)] {
            let disk = open(&options(path.clone(), Some(asked))).unwrap();
            assert_eq!(disk.traits.geometry.bytes(), served);
            assert!(matches!(disk.origin, Origin::File(FileOrigin { created, .. }) if created == new));
        }
    }

    #[test]
    fn a_file_is_locked_until_its_handle_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let options = options(folder.path().join("disk"), Some(4096));
        let first = open(&options).unwrap();
        assert!(matches!(open(&OpenOptions { read_only: true, ..options.clone() }), Err(OpenError::Locked)));
        drop(first);
        assert!(open(&options).is_ok());
    }

    #[test]
    fn what_cannot_be_a_disk_is_refused_and_nothing_is_made() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        assert!(matches!(open(&options(folder.path().into(), None)), Err(OpenError::WrongType)));
        assert!(matches!(open(&options(path.clone(), None)), Err(OpenError::Missing)));
        assert!(matches!(
            open(&OpenOptions { create: false, ..options(path.clone(), Some(512)) }),
            Err(OpenError::Missing)
        ));
        assert!(matches!(open(&options(path.clone(), Some(u64::MAX))), Err(OpenError::Io { .. })));
        assert!(!path.exists());
        fs::write(&path, "short").unwrap();
        assert!(matches!(open(&options(path, None)), Err(OpenError::Empty)));
    }
}
