//! INQUIRY and its vital product data (SPC-4, 6.6 and 7.8; SBC-3, 6.6).

use tiderace_bdev::{Designator, Kind, Labels, MAX_COMPARE_AND_WRITE_BYTES, PathState, VolumeInfo};

use crate::provisioning::{MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, MAX_WRITE_SAME_BYTES};
use crate::reply::Reply;
use crate::{Cdb, MAX_TRANSFER_BYTES, Sense, TargetPort};

const REVISION: &[u8; 4] = b"0001";
const DISK: u8 = 0x00;
/// There is a disk at this number, which this port cannot reach (SPC-4, 5.15.2.4.5).
const DISK_OUT_OF_REACH: u8 = 0x20;
/// The target has no logical unit at this number.
const NO_UNIT: u8 = 0x7f;
const SAM_5: u16 = 0x00a0;
const SPC_4: u16 = 0x0460;
const SBC_3: u16 = 0x04c0;

/// What a unit's pages are made from.
pub(crate) struct Facts<'a> {
    pub info: &'a VolumeInfo,
    pub labels: &'a Labels,
    pub port: &'a TargetPort,
    pub path: PathState,
}

impl Facts<'_> {
    fn peripheral(&self) -> u8 {
        if self.path == PathState::Unavailable { DISK_OUT_OF_REACH } else { DISK }
    }
}

type Page = fn(&Facts, &mut Reply);

const PAGES: &[(u8, Page)] = &[
    (0x00, supported_pages),
    (0x80, serial_number),
    (0x83, identification),
    (0x86, extended_data),
    (0xb0, block_limits),
    (0xb1, characteristics),
    (0xb2, provisioning),
];

pub(crate) fn inquiry(cdb: &Cdb, unit: Option<Facts>, port: &TargetPort, reply: &mut Reply) -> Result<(), Sense> {
    cdb.forbid(1, 0xfe)?;
    if !cdb.flag(1, 0x01) {
        cdb.forbid(2, 0xff)?;
        standard(unit.as_ref(), port, reply);
        return Ok(());
    }
    let facts = unit.ok_or(Sense::LUN_NOT_SUPPORTED)?;
    let (code, page) = PAGES.iter().find(|(code, _)| *code == cdb.0[2]).ok_or(Sense::invalid_field(2))?;
    reply.put(&[facts.peripheral(), *code]).counted::<2>(|reply| page(&facts, reply));
    Ok(())
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(b' '))
}

fn vendor(labels: Option<&Labels>) -> [u8; 8] {
    padded(labels.and_then(|labels| labels.vendor.as_deref()).unwrap_or("TIDERACE"))
}

fn standard(unit: Option<&Facts>, port: &TargetPort, reply: &mut Reply) {
    const HIERARCHICAL_LUNS_FORMAT_2: u8 = 0x12;
    const IMPLICIT_PATH_STATES_AND_COPYING: u8 = 0x18;
    const MULTIPLE_PORTS: u8 = 0x10;
    const COMMAND_QUEUING: u8 = 0x02;
    let labels = unit.map(|unit| unit.labels);
    reply.put(&[unit.map_or(NO_UNIT, Facts::peripheral), 0, 0x06, HIERARCHICAL_LUNS_FORMAT_2]).counted::<1>(|reply| {
        reply
            .put(&[IMPLICIT_PATH_STATES_AND_COPYING, MULTIPLE_PORTS, COMMAND_QUEUING])
            .put(&vendor(labels))
            .put(&padded::<16>(labels.and_then(|labels| labels.product.as_deref()).unwrap_or("Disk")))
            .put(REVISION)
            .zeroes(22);
        reply.u16(SAM_5).u16(port.version_descriptor).u16(SPC_4).u16(SBC_3).zeroes(30);
    });
}

fn supported_pages(_: &Facts, reply: &mut Reply) {
    for (code, _) in PAGES {
        reply.put(&[*code]);
    }
}

fn serial_number(Facts { info, labels, .. }: &Facts, reply: &mut Reply) {
    reply.put(labels.serial.as_ref().map_or(&info.identity.serial()[..], String::as_bytes));
}

fn identification(facts @ Facts { info, labels, port, .. }: &Facts, reply: &mut Reply) {
    const BINARY: u8 = 1;
    const ASCII: u8 = 2;
    const UTF_8: u8 = 3;
    const OF_PORT: u8 = 0x90;
    const OF_DEVICE: u8 = 0xa0;
    if labels.designators.is_empty() {
        reply
            .put(&[BINARY, Designator::NAA, 0])
            .counted::<1>(|reply| _ = reply.put(labels.naa.as_deref().unwrap_or(&info.identity.naa())));
        reply
            .put(&[ASCII, Designator::T10, 0])
            .counted::<1>(|reply| serial_number(facts, reply.put(&vendor(Some(labels)))));
    }
    for Designator { kind, bytes } in &labels.designators {
        let code_set = if *kind == Designator::T10 { ASCII } else { BINARY };
        reply.put(&[code_set, *kind, 0]).counted::<1>(|reply| _ = reply.put(bytes));
    }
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

fn extended_data(Facts { info, .. }: &Facts, reply: &mut Reply) {
    const HEAD_ORDERED_AND_SIMPLE: u8 = 0x07;
    reply.put(&[0, HEAD_ORDERED_AND_SIMPLE, info.has_write_cache().into()]).zeroes(57);
}

fn block_limits(Facts { info, .. }: &Facts, reply: &mut Reply) {
    const WRITE_SAME_NEEDS_A_LENGTH: u8 = 0x01;
    let block_size = info.geometry.block_size;
    let granularity = info.geometry.granularity / block_size;
    reply
        .put(&[WRITE_SAME_NEEDS_A_LENGTH, (MAX_COMPARE_AND_WRITE_BYTES / block_size).to_le_bytes()[0]])
        .u16(granularity.try_into().unwrap_or(0));
    reply.u32(MAX_TRANSFER_BYTES / block_size).zeroes(8);
    if info.can_discard {
        reply.u32(MAX_UNMAP_BLOCKS).u32(MAX_UNMAP_RANGES).u32(granularity).zeroes(4);
    } else {
        reply.zeroes(16);
    }
    reply.u64((MAX_WRITE_SAME_BYTES / block_size).into()).zeroes(20);
}

fn characteristics(Facts { info, .. }: &Facts, reply: &mut Reply) {
    // 1 is "does not rotate" and 0 "not reported": we know neither a disk's speed nor what lies under a file.
    reply.u16((info.kind != Kind::File && !info.rotational).into()).zeroes(58);
}

fn provisioning(Facts { info, .. }: &Facts, reply: &mut Reply) {
    const UNMAP_AND_WRITE_SAME_LEAVE_ZEROES: u8 = 0xe4;
    const THIN: u8 = 0x02;
    reply.put(&if info.can_discard { [0, UNMAP_AND_WRITE_SAME_LEAVE_ZEROES, THIN, 0] } else { [0; 4] });
}
