//! READ CAPACITY (SBC-3, 5.15 and 5.16) and REPORT LUNS (SPC-4, 6.33).

use tiderace_bdev::VolumeInfo;

use crate::reply::Reply;
use crate::{Cdb, Lun, Sense};

pub(crate) fn capacity(cdb: &Cdb, info: &VolumeInfo, reply: &mut Reply) {
    const THIN_AND_READS_ZEROES: u8 = 0xc0;
    let geometry = info.geometry;
    let last = geometry.blocks.saturating_sub(1);
    if cdb.len() == 10 {
        // All ones tells the host to ask again with the 16-byte command.
        reply.u32(last.try_into().unwrap_or(u32::MAX)).u32(geometry.block_size);
        return;
    }
    let exponent = u8::try_from((geometry.physical_block_size / geometry.block_size).ilog2().min(15)).unwrap_or(0);
    let provisioning = if info.can_discard { THIN_AND_READS_ZEROES } else { 0 };
    reply.u64(last).u32(geometry.block_size).put(&[0, exponent, provisioning]).zeroes(17);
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
        reply.put(&Lun::from_number(number).0);
    }
    Ok(())
}
