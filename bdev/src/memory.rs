//! Requests on a volume that has no disk, which a core carries out itself.

use tiderace_reactor::{DiskOp, Errno, wide};

use crate::Volume;
use crate::merge::{Merge, STORED_AT};
use crate::volume::Backend;

fn read(volume: &Volume, offset: u64, len: u32, to: &mut [u8]) {
    match &volume.backend {
        Backend::Ram(ram) => ram.read(place(offset), &mut to[..wide(len)]),
        _ => to[..wide(len)].fill(0),
    }
}

fn place(offset: u64) -> usize {
    usize::try_from(offset).expect("a RAM volume fits the address space")
}

/// `None` if it must be tried again in the next turn. The range must lie inside the volume.
pub(crate) fn attempt(
    volume: &Volume,
    core: usize,
    op: DiskOp,
    merge: Option<Merge>,
    buffer: &mut [u8],
) -> Option<Result<(), Errno>> {
    let ram = match &volume.backend {
        Backend::Ram(ram) => Some(ram),
        Backend::Null(_) => None,
        Backend::Disk(_) | Backend::Offline => return Some(Err(Errno::NODEV)),
    };
    let done = match (op, merge, ram) {
        (DiskOp::Read { offset, skip, len }, ..) => {
            read(volume, offset, len, &mut buffer[wide(skip)..]);
            true
        }
        (DiskOp::Write { offset, skip, len, .. }, Some(merge), Some(ram)) => ram.turnstile.alone(core, || {
            read(volume, offset, len, &mut buffer[wide(STORED_AT)..]);
            if merge.apply(buffer, len) {
                ram.write(place(offset), &buffer[wide(skip)..][..wide(len)]);
            }
        }),
        (DiskOp::Write { offset, len, .. }, Some(_), None) => {
            read(volume, offset, len, &mut buffer[wide(STORED_AT)..]);
            true
        }
        (DiskOp::Write { offset, skip, len, .. }, None, _) => {
            volume.write_at_once(core, offset, &buffer[wide(skip)..][..wide(len)])
        }
        (DiskOp::Zero { offset, len, .. }, _, Some(ram)) => {
            ram.turnstile.alongside(core, || ram.zero(place(offset), wide(len)))
        }
        (DiskOp::Zero { .. } | DiskOp::Flush, ..) => true,
    };
    done.then_some(Ok(()))
}
