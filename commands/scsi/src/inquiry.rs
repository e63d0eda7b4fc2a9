//! INQUIRY and its vital product data (SPC-4, 6.6 and 7.8; SBC-3, 6.6).

use std::mem::offset_of;

use tiderace_bdev::{Designator, Kind, Labels, MAX_COMPARE_AND_WRITE_BYTES, PathState, VolumeInfo};
use tiderace_reactor::wide;
use zerocopy::FromZeros;

use crate::block::MAX_TRANSFER_BYTES;
use crate::cdb::Cdb;
use crate::nexus::TargetPort;
use crate::provisioning::{MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, MAX_WRITE_SAME_BYTES};
use crate::reply::{Reply, length};
use crate::sense::Sense;
use crate::wire::cdb::Inquiry;
use crate::wire::inquiry::{
    BlockDeviceCharacteristics, BlockLimits, DesignationHeader, ExtendedInquiryData, LogicalBlockProvisioning,
    PortDesignator, StandardInquiry, VpdHeader, page_code, peripheral, version_descriptor,
};

const REVISION: [u8; 4] = *b"0001";

/// What a unit's pages are made from.
pub(crate) struct Facts<'a> {
    pub info: &'a VolumeInfo,
    pub labels: &'a Labels,
    pub port: &'a TargetPort,
    pub path: PathState,
}

impl Facts<'_> {
    fn peripheral(&self) -> u8 {
        if self.path == PathState::Unavailable { peripheral::DISK_NOT_CONNECTED } else { peripheral::DISK }
    }
}

/// Writes what follows a page's header.
type Page = fn(&Facts, &mut Reply);

const PAGES: &[(u8, Page)] = &[
    (page_code::SUPPORTED_PAGES, supported_pages),
    (page_code::UNIT_SERIAL_NUMBER, serial_number),
    (page_code::DEVICE_IDENTIFICATION, identification),
    (page_code::EXTENDED_INQUIRY_DATA, extended_data),
    (page_code::BLOCK_LIMITS, block_limits),
    (page_code::BLOCK_DEVICE_CHARACTERISTICS, characteristics),
    (page_code::LOGICAL_BLOCK_PROVISIONING, provisioning),
];

pub(crate) fn inquiry(cdb: &Cdb, unit: Option<Facts>, port: &TargetPort, reply: &mut Reply) -> Result<(), Sense> {
    let request = cdb.view::<Inquiry>();
    let invalid_page = Sense::invalid_field(offset_of!(Inquiry, page_code));
    cdb.forbid(offset_of!(Inquiry, flags), !Inquiry::EVPD)?;
    if request.flags & Inquiry::EVPD == 0 {
        if request.page_code != 0 {
            return Err(invalid_page);
        }
        reply.put(&standard(unit.as_ref(), port));
        return Ok(());
    }
    let facts = unit.ok_or(Sense::LUN_NOT_SUPPORTED)?;
    let &(page_code, page) = PAGES.iter().find(|(code, _)| *code == request.page_code).ok_or(invalid_page)?;
    let header = reply.reserve();
    page(&facts, reply);
    reply.fill_in(header, |len| VpdHeader { peripheral: facts.peripheral(), page_code, page_length: length(len) });
    Ok(())
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(b' '))
}

fn vendor(labels: Option<&Labels>) -> [u8; 8] {
    padded(labels.and_then(|labels| labels.vendor.as_deref()).unwrap_or("TIDERACE"))
}

fn standard(unit: Option<&Facts>, port: &TargetPort) -> StandardInquiry {
    use version_descriptor::{SAM_5, SBC_3, SPC_4};
    let labels = unit.map(|unit| unit.labels);
    StandardInquiry {
        peripheral: unit.map_or(peripheral::NO_UNIT, Facts::peripheral),
        version: StandardInquiry::VERSION_SPC_4,
        format_flags: StandardInquiry::HISUP | StandardInquiry::RESPONSE_DATA_FORMAT,
        additional_length: length(StandardInquiry::COUNTED_BYTES),
        feature_flags: StandardInquiry::TPGS_IMPLICIT | StandardInquiry::THIRD_PARTY_COPY,
        port_flags: StandardInquiry::MULTIP,
        queuing_flags: StandardInquiry::CMDQUE,
        t10_vendor_identification: vendor(labels),
        product_identification: padded(labels.and_then(|labels| labels.product.as_deref()).unwrap_or("Disk")),
        product_revision_level: REVISION,
        version_descriptors: [SAM_5, port.version_descriptor, SPC_4, SBC_3, 0, 0, 0, 0].map(Into::into),
        ..StandardInquiry::new_zeroed()
    }
}

fn supported_pages(_: &Facts, reply: &mut Reply) {
    for (code, _) in PAGES {
        reply.put(code);
    }
}

fn serial_number(Facts { info, labels, .. }: &Facts, reply: &mut Reply) {
    match &labels.serial {
        Some(serial) => reply.put(serial.as_bytes()),
        None => reply.put(&info.identity.serial()),
    }
}

/// Puts a designation descriptor, with the designator that `put_designator` writes.
fn designation(
    reply: &mut Reply,
    protocol_and_code_set: u8,
    designator_type: u8,
    put_designator: impl FnOnce(&mut Reply),
) {
    let header = reply.reserve();
    put_designator(reply);
    reply.fill_in(header, |len| DesignationHeader {
        protocol_and_code_set,
        designator_type,
        reserved: 0,
        designator_length: length(len),
    });
}

fn identification(facts @ Facts { info, labels, port, .. }: &Facts, reply: &mut Reply) {
    const BINARY: u8 = DesignationHeader::CODE_SET_BINARY;
    const ASCII: u8 = DesignationHeader::CODE_SET_ASCII;
    const UTF_8: u8 = DesignationHeader::CODE_SET_UTF_8;
    const OF_PORT: u8 = DesignationHeader::PIV | DesignationHeader::OF_TARGET_PORT;
    const OF_DEVICE: u8 = DesignationHeader::PIV | DesignationHeader::OF_TARGET_DEVICE;
    if labels.designators.is_empty() {
        let usual_naa = info.identity.naa();
        designation(reply, BINARY, Designator::NAA, |reply| reply.put(labels.naa.as_deref().unwrap_or(&usual_naa)));
        designation(reply, ASCII, Designator::T10, |reply| {
            reply.put(&vendor(Some(labels)));
            serial_number(facts, reply);
        });
    }
    for Designator { kind, bytes } in &labels.designators {
        let code_set = if *kind == Designator::T10 { ASCII } else { BINARY };
        designation(reply, code_set, *kind, |reply| reply.put(bytes.as_slice()));
    }
    let protocol = port.protocol << DesignationHeader::PROTOCOL_SHIFT;
    // Each port is a group of its own, under the same number.
    let number = PortDesignator { reserved: [0; 2], identifier: port.relative_id.into() };
    for kind in [DesignationHeader::RELATIVE_TARGET_PORT, DesignationHeader::TARGET_PORT_GROUP] {
        designation(reply, protocol | BINARY, OF_PORT | kind, |reply| reply.put(&number));
    }
    for (association, name) in [(OF_PORT, &port.port_name), (OF_DEVICE, &port.device_name)] {
        designation(reply, protocol | UTF_8, association | DesignationHeader::SCSI_NAME_STRING, |reply| {
            reply.put(name.as_bytes());
            reply.terminate_and_pad(name.len());
        });
    }
}

fn extended_data(Facts { info, .. }: &Facts, reply: &mut Reply) {
    reply.put(&ExtendedInquiryData {
        task_attribute_flags: ExtendedInquiryData::HEADSUP | ExtendedInquiryData::ORDSUP | ExtendedInquiryData::SIMPSUP,
        cache_flags: if info.has_write_cache() { ExtendedInquiryData::V_SUP } else { 0 },
        ..ExtendedInquiryData::new_zeroed()
    });
}

fn block_limits(Facts { info, .. }: &Facts, reply: &mut Reply) {
    let block_size = info.geometry.block_size;
    let granularity = info.geometry.granularity / block_size;
    let mut limits = BlockLimits {
        flags: BlockLimits::WSNZ,
        maximum_compare_and_write_length: length(wide(MAX_COMPARE_AND_WRITE_BYTES / block_size)),
        optimal_transfer_length_granularity: u16::try_from(granularity).unwrap_or(0).into(),
        maximum_transfer_length: (MAX_TRANSFER_BYTES / block_size).into(),
        maximum_write_same_length: u64::from(MAX_WRITE_SAME_BYTES / block_size).into(),
        ..BlockLimits::new_zeroed()
    };
    if info.can_discard {
        let discard = info.discard_limits.in_blocks(info.geometry);
        // UNMAP itself is held only to our own limit, since a host may have read this page before the disk was reopened.
        limits.maximum_unmap_lba_count.set(discard.max.min(MAX_UNMAP_BLOCKS));
        limits.maximum_unmap_block_descriptor_count.set(MAX_UNMAP_RANGES);
        // Linux cannot split a discard into parts that are smaller than the granularity.
        let unit = discard.granularity.min(MAX_UNMAP_BLOCKS);
        limits.optimal_unmap_granularity.set(unit);
        if let Some(alignment) = discard.alignment {
            limits.unmap_granularity_alignment.set(BlockLimits::UGAVALID | (alignment % unit));
        }
    }
    reply.put(&limits);
}

fn characteristics(Facts { info, .. }: &Facts, reply: &mut Reply) {
    // We know neither a disk's speed nor what lies under a file.
    let rate = if info.kind == Kind::File || info.rotational {
        BlockDeviceCharacteristics::RATE_NOT_REPORTED
    } else {
        BlockDeviceCharacteristics::NON_ROTATING
    };
    reply.put(&BlockDeviceCharacteristics { medium_rotation_rate: rate.into(), unused: [0; 58] });
}

fn provisioning(Facts { info, .. }: &Facts, reply: &mut Reply) {
    type Page = LogicalBlockProvisioning;
    let mut page = Page::new_zeroed();
    if info.can_discard {
        page.flags = Page::LBPU | Page::LBPWS | Page::LBPWS10 | Page::LBPRZ;
        page.provisioning_type = Page::THIN;
    }
    reply.put(&page);
}
