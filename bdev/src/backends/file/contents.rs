//! What a disk's first and last blocks say about it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::Advice;

/// Partition tables and the superblocks of the common file systems lie within this.
const CHECKSUMMED_BYTES: usize = 128 << 10;
const SECTOR: usize = 512;
const VHD_COOKIE: &[u8] = b"conectix";

/// Each with its offset in the first sector.
const SIGNATURES: [(&str, usize, &[u8]); 8] = [
    ("qcow2", 0, b"QFI\xfb"),
    ("QED", 0, b"QED\0"),
    ("VMDK", 0, b"KDMV"),
    ("VMDK", 0, b"COWD"),
    ("VMDK", 0, b"# Disk DescriptorFile"),
    ("VHDX", 0, b"vhdxfile"),
    ("VHD", 0, VHD_COOKIE),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
];

/// Leaves nothing in the page cache, where it would be in the way of direct writes.
fn read(file: &File, offset: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    let _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
    let count = file.read_at(&mut bytes, offset);
    let _ = rustix::fs::fadvise(file, 0, None, Advice::Normal);
    forget_cached(file, offset, len);
    bytes.truncate(count.ok()?);
    Some(bytes)
}

pub(super) fn forget_cached(file: impl AsFd, offset: u64, len: usize) {
    // Only whole pages are dropped, and none is larger.
    const PAGE: u64 = 64 << 10;
    let len = std::num::NonZeroU64::new(len as u64 + 2 * PAGE);
    let _ = rustix::fs::fadvise(file, offset - offset % PAGE, len, Advice::DontNeed);
}

pub(super) fn checksum(file: &File) -> Option<u32> {
    read(file, 0, CHECKSUMMED_BYTES).map(|bytes| crc32c::crc32c(&bytes))
}

/// The name of the image format that a disk of this length seems to be in. `None` is raw.
pub(super) fn image_format(file: &File, bytes: u64) -> Option<&'static str> {
    let head = read(file, 0, SECTOR)?;
    for (name, offset, signature) in SIGNATURES {
        if head.get(offset..).is_some_and(|rest| rest.starts_with(signature)) {
            return Some(name);
        }
    }
    // A VHD of fixed size has only a footer.
    read(file, bytes.checked_sub(SECTOR as u64)?, SECTOR)?.starts_with(VHD_COOKIE).then_some("VHD")
}
