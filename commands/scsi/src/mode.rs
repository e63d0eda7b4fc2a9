//! MODE SENSE (SPC-4, 6.13 and 7.5). No parameter can be changed.

use tiderace_bdev::VolumeInfo;

use crate::reply::Reply;
use crate::{Cdb, Sense};

const ALL_PAGES: u8 = 0x3f;
const ERROR_RECOVERY: u8 = 0x01;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const EXCEPTIONS: u8 = 0x1c;
/// Each page's code, and its length after the two bytes of its header.
const PAGES: [(u8, u8); 4] = [(ERROR_RECOVERY, 10), (CACHING, 18), (CONTROL, 10), (EXCEPTIONS, 10)];

/// The first bytes of a page's values; the rest are zero.
fn values(code: u8, info: &VolumeInfo) -> [u8; 4] {
    const WRITE_CACHE_ENABLED: u8 = 0x04;
    const TASK_SET_FOR_EACH_HOST: u8 = 0x20;
    const NO_LOG_SAVING: u8 = 0x02;
    const UNRESTRICTED_REORDERING: u8 = 0x10;
    const TASK_ABORTED_STATUS: u8 = 0x40;
    const EXCEPTIONS_DISABLED: u8 = 0x08;
    match code {
        CACHING if info.has_write_cache() => [WRITE_CACHE_ENABLED, 0, 0, 0],
        CONTROL => [TASK_SET_FOR_EACH_HOST | NO_LOG_SAVING, UNRESTRICTED_REORDERING, 0, TASK_ABORTED_STATUS],
        EXCEPTIONS => [EXCEPTIONS_DISABLED, 0, 0, 0],
        _ => [0; 4],
    }
}

pub(crate) fn sense(cdb: &Cdb, info: &VolumeInfo, read_only: bool, reply: &mut Reply) -> Result<(), Sense> {
    const WRITE_PROTECTED: u8 = 0x80;
    const DPO_AND_FUA: u8 = 0x10;
    let wanted = cdb.0[2] & ALL_PAGES;
    let changeable = match cdb.0[2] >> 6 {
        3 => return Err(Sense::SAVING_NOT_SUPPORTED),
        control => control == 1,
    };
    if wanted != ALL_PAGES && PAGES.iter().all(|(code, _)| *code != wanted) {
        return Err(Sense::invalid_field(2));
    }
    if !matches!(cdb.0[3], 0x00 | 0xff) {
        return Err(Sense::invalid_field(3));
    }
    let header = [0, if read_only { WRITE_PROTECTED | DPO_AND_FUA } else { DPO_AND_FUA }];
    let with_descriptor = !cdb.flag(1, 0x08);
    let long = with_descriptor && cdb.len() == 10 && cdb.flag(1, 0x10);
    let descriptor = |reply: &mut Reply| {
        let geometry = info.geometry;
        if long {
            reply.u64(geometry.blocks).zeroes(4).u32(geometry.block_size);
        } else if with_descriptor {
            reply.u32(geometry.blocks.try_into().unwrap_or(u32::MAX)).u32(geometry.block_size);
        }
    };
    let pages = |reply: &mut Reply| {
        for (code, len) in PAGES.into_iter().filter(|(code, _)| wanted == ALL_PAGES || wanted == *code) {
            let values = if changeable { [0; 4] } else { values(code, info) };
            reply.put(&[code, len]).put(&values).zeroes(usize::from(len) - values.len());
        }
    };
    if cdb.len() == 6 {
        reply.counted::<1>(|reply| pages(reply.put(&header).counted::<1>(descriptor)));
    } else {
        reply.counted::<2>(|reply| pages(reply.put(&header).put(&[long.into(), 0]).counted::<2>(descriptor)));
    }
    Ok(())
}
