//! INQUIRY and its vital product data (SPC-4, 6.6 and 7.8; SBC-3, 6.6).

use tiderace_bdev::{Kind, MAX_SWAP_BYTES, VolumeInfo};

use crate::provisioning::{MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, MAX_WRITE_SAME_BYTES};
use crate::reply::Reply;
use crate::{Cdb, MAX_TRANSFER_BYTES, Sense, TargetPort};

const VENDOR: &[u8; 8] = b"TIDERACE";
const PRODUCT: &[u8; 16] = b"Disk            ";
const REVISION: &[u8; 4] = b"0001";
const DISK: u8 = 0x00;
/// The target has no logical unit at this number.
const NO_UNIT: u8 = 0x7f;
const SAM_5: u16 = 0x00a0;
const SPC_4: u16 = 0x0460;
const SBC_3: u16 = 0x04c0;

type Page = fn(&VolumeInfo, &TargetPort, &mut Reply);

const PAGES: &[(u8, Page)] = &[
    (0x00, supported_pages),
    (0x80, serial_number),
    (0x83, identification),
    (0x86, extended_data),
    (0xb0, block_limits),
    (0xb1, characteristics),
    (0xb2, provisioning),
];

pub(crate) fn inquiry(cdb: &Cdb, info: Option<&VolumeInfo>, port: &TargetPort, reply: &mut Reply) -> Result<(), Sense> {
    cdb.forbid(1, 0xfe)?;
    if !cdb.flag(1, 0x01) {
        cdb.forbid(2, 0xff)?;
        standard(info.is_some(), port, reply);
        return Ok(());
    }
    let info = info.ok_or(Sense::LUN_NOT_SUPPORTED)?;
    let (code, page) = PAGES.iter().find(|(code, _)| *code == cdb.0[2]).ok_or(Sense::invalid_field(2))?;
    reply.put(&[DISK, *code]).counted::<2>(|reply| page(info, port, reply));
    Ok(())
}

fn standard(present: bool, port: &TargetPort, reply: &mut Reply) {
    const HIERARCHICAL_LUNS_FORMAT_2: u8 = 0x12;
    const IMPLICIT_PATH_STATES_AND_COPYING: u8 = 0x18;
    const MULTIPLE_PORTS: u8 = 0x10;
    const COMMAND_QUEUING: u8 = 0x02;
    reply.put(&[if present { DISK } else { NO_UNIT }, 0, 0x06, HIERARCHICAL_LUNS_FORMAT_2]).counted::<1>(|reply| {
        reply
            .put(&[IMPLICIT_PATH_STATES_AND_COPYING, MULTIPLE_PORTS, COMMAND_QUEUING])
            .put(VENDOR)
            .put(PRODUCT)
            .put(REVISION)
            .zeroes(22);
        reply.u16(SAM_5).u16(port.version_descriptor).u16(SPC_4).u16(SBC_3).zeroes(30);
    });
}

fn supported_pages(_: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    for (code, _) in PAGES {
        reply.put(&[*code]);
    }
}

fn serial_number(info: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    reply.put(&info.identity.serial());
}

fn identification(info: &VolumeInfo, port: &TargetPort, reply: &mut Reply) {
    const BINARY: u8 = 1;
    const ASCII: u8 = 2;
    const UTF_8: u8 = 3;
    const OF_PORT: u8 = 0x90;
    const OF_DEVICE: u8 = 0xa0;
    reply.put(&[BINARY, 0x03, 0, 16]).put(&info.identity.naa());
    reply.put(&[ASCII, 0x01, 0, 40]).put(VENDOR).put(&info.identity.serial());
    let protocol = port.protocol << 4;
    // Each port is a group of its own, under the same number.
    for port_or_group in [0x04, 0x05] {
        reply.put(&[protocol | BINARY, OF_PORT | port_or_group, 0, 4]).u32(port.relative_id.into());
    }
    for (association, name) in [(OF_PORT, &port.port_name), (OF_DEVICE, &port.device_name)] {
        reply.put(&[protocol | UTF_8, association | 0x08, 0]).counted::<1>(|reply| {
            reply.put(name.as_bytes()).zeroes(4 - name.len() % 4);
        });
    }
}

fn extended_data(info: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    const HEAD_ORDERED_AND_SIMPLE: u8 = 0x07;
    reply.put(&[0, HEAD_ORDERED_AND_SIMPLE, info.has_write_cache().into()]).zeroes(57);
}

fn block_limits(info: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    const WRITE_SAME_NEEDS_A_LENGTH: u8 = 0x01;
    let block_size = info.geometry.block_size;
    let granularity = info.geometry.physical_block_size / block_size;
    reply
        .put(&[WRITE_SAME_NEEDS_A_LENGTH, (MAX_SWAP_BYTES / block_size).to_le_bytes()[0]])
        .u16(granularity.try_into().unwrap_or(0));
    reply.u32(MAX_TRANSFER_BYTES / block_size).zeroes(8);
    if info.can_discard {
        reply.u32(MAX_UNMAP_BLOCKS).u32(MAX_UNMAP_RANGES).u32(granularity).zeroes(4);
    } else {
        reply.zeroes(16);
    }
    reply.u64((MAX_WRITE_SAME_BYTES / block_size).into()).zeroes(20);
}

fn characteristics(info: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    // 1 is "does not rotate" and 0 "not reported": we know neither a disk's speed nor what lies under a file.
    reply.u16((info.kind != Kind::File && !info.rotational).into()).zeroes(58);
}

fn provisioning(info: &VolumeInfo, _: &TargetPort, reply: &mut Reply) {
    const UNMAP_AND_WRITE_SAME_LEAVE_ZEROES: u8 = 0xe4;
    const THIN: u8 = 0x02;
    reply.put(&if info.can_discard { [0, UNMAP_AND_WRITE_SAME_LEAVE_ZEROES, THIN, 0] } else { [0; 4] });
}
