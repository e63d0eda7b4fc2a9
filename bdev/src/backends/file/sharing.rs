//! Blocks that files share: making two share them, and finding out which they do.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

/// From the kernel's `fiemap.h`.
const FS_IOC_FIEMAP: libc::Ioctl = libc::_IOWR::<MapHeader>(b'f' as u32, 11);
const WRITE_CACHE_FIRST: u32 = 0x1;
const EXTENT_LAST: u32 = 0x1;
const EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENT_MERGED: u32 = 0x1000;
const EXTENT_SHARED: u32 = 0x2000;
const EXTENTS_IN_A_CALL: u32 = 64;

#[repr(C)]
#[derive(Default)]
struct MapHeader {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    reserved: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct KernelExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

#[repr(C)]
struct Map {
    header: MapHeader,
    extents: [KernelExtent; EXTENTS_IN_A_CALL as usize],
}

/// Where some bytes of a file lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Nowhere, or in blocks that were never written. They read as zeroes.
    Hole,
    /// In blocks that another file has too, so far from their offset in the file.
    Shared {
        shift: u64,
    },
    Own,
    /// They are compressed, say, and their address does not tell them apart.
    Unclear,
}

/// Makes `to` have the very blocks that `from` has at these bytes.
pub(super) fn share(from: &File, to: &File, bytes: &Range<u64>) -> io::Result<()> {
    let range = libc::file_clone_range {
        src_fd: from.as_raw_fd().into(),
        src_offset: bytes.start,
        src_length: bytes.end - bytes.start,
        dest_offset: bytes.start,
    };
    // SAFETY: this request only reads one `file_clone_range`, which outlives the call.
    match unsafe { libc::ioctl(to.as_raw_fd(), libc::FICLONERANGE, &raw const range) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Covers `bytes` without a gap, each run with its end.
pub(super) fn places(file: &File, bytes: Range<u64>) -> io::Result<Vec<(u64, Place)>> {
    let mut places = Vec::new();
    let mut position = bytes.start;
    while position < bytes.end {
        let extents = map(file, position..bytes.end)?;
        let began_at = position;
        for extent in &extents {
            let start = extent.logical.clamp(position, bytes.end);
            let end = extent.logical.saturating_add(extent.length).clamp(start, bytes.end);
            if start > position {
                places.push((start, Place::Hole));
            }
            if end > start {
                places.push((end, place_of(extent)));
            }
            position = end;
        }
        if extents.len() < tiderace_reactor::wide(EXTENTS_IN_A_CALL) {
            break;
        }
        if position == began_at {
            return Err(io::Error::other("the file system's map of the file makes no sense"));
        }
    }
    if position < bytes.end {
        places.push((bytes.end, Place::Hole));
    }
    Ok(places)
}

fn place_of(extent: &KernelExtent) -> Place {
    match extent.flags & !(EXTENT_LAST | EXTENT_MERGED) {
        0 => Place::Own,
        EXTENT_SHARED => Place::Shared { shift: extent.physical.wrapping_sub(extent.logical) },
        flags if flags & !EXTENT_SHARED == EXTENT_UNWRITTEN => Place::Hole,
        _ => Place::Unclear,
    }
}

/// Waits until btrfs has entered every earlier write in the file's map, whichever part of that is asked for.
///
/// A sync need not wait for that, and would take a lost write's report from the flush that it is meant for.
pub(super) fn await_writes(file: impl AsFd) -> io::Result<()> {
    map(file, 0..1).map(drop)
}

fn map(file: impl AsFd, bytes: Range<u64>) -> io::Result<Vec<KernelExtent>> {
    let header = MapHeader {
        start: bytes.start,
        length: bytes.end - bytes.start,
        flags: WRITE_CACHE_FIRST,
        extent_count: EXTENTS_IN_A_CALL,
        ..MapHeader::default()
    };
    let mut map = Map { header, extents: [KernelExtent::default(); _] };
    // SAFETY: the kernel writes the header and at most `extent_count` extents behind it, for which `map` has room.
    if unsafe { libc::ioctl(file.as_fd().as_raw_fd(), FS_IOC_FIEMAP, &raw mut map) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(map.extents.into_iter().take(tiderace_reactor::wide(map.header.mapped_extents)).collect())
}
