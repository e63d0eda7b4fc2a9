//! READ CAPACITY and READ DEFECT DATA (SBC-3, 5.15 to 5.18), REPORT LUNS and TARGET PORT GROUPS (SPC-4, 6.33 and 6.37).

use tiderace_bdev::{PathState, Policy, VolumeInfo};

use crate::reply::Reply;
use crate::{Cdb, Lun, Sense};

pub(crate) fn capacity(cdb: &Cdb, info: &VolumeInfo, policy: &Policy, reply: &mut Reply) {
    const THIN_AND_READS_ZEROES: u8 = 0xc0;
    let geometry = info.geometry;
    let last = geometry.blocks.saturating_sub(1);
    if cdb.len() == 10 {
        // All ones tells the host to ask again with the 16-byte command.
        reply.u32(last.try_into().unwrap_or(u32::MAX)).u32(geometry.block_size);
        return;
    }
    let physical_block_size =
        policy.physical_block_size.unwrap_or(geometry.physical_block_size).max(geometry.block_size);
    let exponent = u8::try_from((physical_block_size / geometry.block_size).ilog2().min(15)).unwrap_or(0);
    let provisioning = if info.can_discard { THIN_AND_READS_ZEROES } else { 0 };
    reply.u64(last).u32(geometry.block_size).put(&[0, exponent, provisioning]).zeroes(17);
}

/// Whichever lists are asked for are empty, in whichever format.
pub(crate) fn defects(cdb: &Cdb, reply: &mut Reply) {
    let (asked, rest) = if cdb.len() == 10 { (cdb.0[2], 2) } else { (cdb.0[1], 6) };
    reply.put(&[0, asked & 0x1f]).zeroes(rest);
}

pub(crate) fn port_groups(cdb: &Cdb, ports: &[u16], policy: &Policy, reply: &mut Reply) -> Result<(), Sense> {
    const EXTENDED_HEADER: u8 = 0x20;
    const ALL_FOUR_STATES: u8 = 0x0f;
    cdb.forbid(1, 0xc0)?;
    reply.counted::<4>(|reply| {
        if cdb.flag(1, EXTENDED_HEADER) {
            reply.put(&[0x10, 0, 0, 0]);
        }
        for &port in ports {
            let state = match policy.path(port) {
                PathState::Optimized => 0,
                PathState::NonOptimized => 1,
                PathState::Standby => 2,
                PathState::Unavailable => 3,
            };
            reply.put(&[state, ALL_FOUR_STATES]).u16(port).u32(1).u32(port.into());
        }
    });
    Ok(())
}

pub(crate) fn luns(cdb: &Cdb, numbers: impl ExactSizeIterator<Item = u16>, reply: &mut Reply) -> Result<(), Sense> {
    let count = match cdb.0[2] {
        0x00 | 0x02 => numbers.len(),
        // Well-known and administrative units, of which there are none.
        0x01 | 0x10 => 0,
        _ => return Err(Sense::invalid_field(2)),
    };
    reply.number::<4>(count * 8).zeroes(4);
    for number in numbers.take(count) {
        reply.put(zerocopy::IntoBytes::as_bytes(&Lun::from_number(number)));
    }
    Ok(())
}
