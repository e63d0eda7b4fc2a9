//! Finds a file's holes, and never takes a write that has ended for one.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::sharing::await_writes;

const BTRFS: u32 = 0x9123_683e;
/// The first release in which btrfs is known to look at all the writes that it has yet to enter in a file's map.
const BTRFS_SEES_ALL_WRITES_FROM: (u32, u32) = (6, 12);

/// Where the next data is from `offset` on, if there is any. Where holes cannot be asked for, all is data.
pub(super) fn next_data(file: impl AsFd, offset: u64) -> io::Result<Option<u64>> {
    let seek = || match rustix::fs::seek(&file, SeekFrom::Data(offset)) {
        Ok(data) => Ok(Some(data)),
        Err(Errno::NXIO) => Ok(None),
        Err(Errno::INVAL) => Ok(Some(offset)),
        Err(errno) => Err(io::Error::from(errno)),
    };
    let found = seek()?;
    if found == Some(offset) || !may_overlook_writes(&file) {
        return Ok(found);
    }
    await_writes(&file)?;
    seek()
}

pub(super) fn is_on_btrfs(file: impl AsFd) -> io::Result<bool> {
    Ok(u32::try_from(rustix::fs::fstatfs(file)?.f_type) == Ok(BTRFS))
}

/// btrfs enters a write in the file's map only after it has ended. Until then Linux 6.1 misses one behind two punched holes.
fn may_overlook_writes(file: impl AsFd) -> bool {
    is_old(&rustix::system::uname().release().to_string_lossy()) && is_on_btrfs(file).unwrap_or(true)
}

fn is_old(release: &str) -> bool {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|number| number.parse().ok());
    let (major, minor) = (numbers.next().flatten(), numbers.next().flatten());
    major.zip(minor).is_none_or(|version| version < BTRFS_SEES_ALL_WRITES_FROM)
}

#[test]
fn a_kernel_is_old_unless_its_release_says_otherwise() {
    assert_eq!(["6.1.0-40-amd64", "6.8.0-generic", "5.14.0", "custom"].map(is_old), [true; 4]);
    assert_eq!(["6.12.48+deb13-amd64", "6.12-rc1", "7.0.1"].map(is_old), [false; 3]);
}
