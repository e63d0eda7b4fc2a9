//! READ CAPACITY and READ DEFECT DATA (SBC-3, 5.15 to 5.18), REPORT LUNS and TARGET PORT GROUPS (SPC-4, 6.33 and 6.37).

use std::mem::offset_of;

use tiderace_bdev::{PathState, Policy, VolumeInfo};
use tiderace_reactor::narrow;
use zerocopy::FromZeros;

use crate::cdb::Cdb;
use crate::lun::Lun;
use crate::reply::Reply;
use crate::sense::Sense;
use crate::wire::cdb::{ReadCapacity16, ReadDefectData10, ReadDefectData12, ReportLuns, ReportTargetPortGroups};
use crate::wire::reports::{
    Capacity10, Capacity16, DefectHeader10, DefectHeader12, ListHeader, LunListHeader, PortDescriptor,
    PortGroupDescriptor, PortGroupsExtension,
};

pub(crate) fn capacity_allocation_length(cdb: &Cdb) -> u32 {
    if cdb.len() == 10 { narrow(size_of::<Capacity10>()) } else { cdb.view::<ReadCapacity16>().allocation_length.get() }
}

pub(crate) fn capacity(cdb: &Cdb, info: &VolumeInfo, policy: &Policy, reply: &mut Reply) {
    let geometry = info.geometry;
    let last_lba = geometry.blocks.saturating_sub(1);
    let block_length = geometry.block_size.into();
    if cdb.len() == 10 {
        // All ones tells the host to ask again with the 16-byte command.
        reply.put(&Capacity10 { last_lba: u32::try_from(last_lba).unwrap_or(u32::MAX).into(), block_length });
        return;
    }
    let physical_block_size =
        policy.physical_block_size.unwrap_or(geometry.physical_block_size).max(geometry.block_size);
    let exponent = u8::try_from((physical_block_size / geometry.block_size).ilog2()).unwrap_or(0);
    let provisioning = if info.can_discard { Capacity16::LBPME | Capacity16::LBPRZ } else { 0 };
    reply.put(&Capacity16 {
        last_lba: last_lba.into(),
        block_length,
        blocks_per_physical_block_exponent: exponent.min(Capacity16::MAX_EXPONENT),
        lowest_aligned_lba: provisioning.into(),
        ..Capacity16::new_zeroed()
    });
}

pub(crate) fn defects_allocation_length(cdb: &Cdb) -> u32 {
    if cdb.len() == 10 {
        cdb.view::<ReadDefectData10>().allocation_length.get().into()
    } else {
        cdb.view::<ReadDefectData12>().allocation_length.get()
    }
}

/// Whichever lists are asked for are empty, in whichever format.
pub(crate) fn defects(cdb: &Cdb, reply: &mut Reply) {
    if cdb.len() == 10 {
        let lists_and_format = cdb.view::<ReadDefectData10>().lists_and_format & DefectHeader10::LISTS_AND_FORMAT;
        reply.put(&DefectHeader10 { lists_and_format, ..DefectHeader10::new_zeroed() });
    } else {
        let lists_and_format = cdb.view::<ReadDefectData12>().lists_and_format & DefectHeader10::LISTS_AND_FORMAT;
        reply.put(&DefectHeader12 { lists_and_format, ..DefectHeader12::new_zeroed() });
    }
}

/// The longest reply of [`port_groups`].
pub(crate) fn port_groups_bytes(ports: usize) -> u32 {
    let headers = size_of::<ListHeader>() + size_of::<PortGroupsExtension>();
    narrow(headers + ports * (size_of::<PortGroupDescriptor>() + size_of::<PortDescriptor>()))
}

/// Each port is a group of its own, under the same number.
pub(crate) fn port_groups(cdb: &Cdb, ports: &[u16], policy: &Policy, reply: &mut Reply) -> Result<(), Sense> {
    cdb.forbid(offset_of!(ReportTargetPortGroups, service_action), ReportTargetPortGroups::RESERVED_FORMATS)?;
    let header = reply.reserve();
    if cdb.view::<ReportTargetPortGroups>().service_action & ReportTargetPortGroups::EXTENDED_HEADER_FORMAT != 0 {
        let format_type = PortGroupsExtension::EXTENDED_FORMAT;
        reply.put(&PortGroupsExtension { format_type, ..PortGroupsExtension::new_zeroed() });
    }
    for &port in ports {
        reply.put(&PortGroupDescriptor {
            asymmetric_access_state: match policy.path(port) {
                PathState::Optimized => PortGroupDescriptor::ACTIVE_OPTIMIZED,
                PathState::NonOptimized => PortGroupDescriptor::ACTIVE_NON_OPTIMIZED,
                PathState::Standby => PortGroupDescriptor::STANDBY,
                PathState::Unavailable => PortGroupDescriptor::UNAVAILABLE,
            },
            supported_states: PortGroupDescriptor::SUPPORTS_THESE_FOUR,
            target_port_group: port.into(),
            target_port_count: 1,
            ..PortGroupDescriptor::new_zeroed()
        });
        reply.put(&PortDescriptor { obsolete: [0; 2], relative_target_port_identifier: port.into() });
    }
    reply.fill_in(header, |len| ListHeader { data_length: narrow(len).into() });
    Ok(())
}

/// The longest reply of [`luns`].
pub(crate) fn luns_bytes(units: usize) -> u32 {
    narrow(size_of::<LunListHeader>() + units * size_of::<Lun>())
}

pub(crate) fn luns(cdb: &Cdb, numbers: impl Iterator<Item = u16>, reply: &mut Reply) -> Result<(), Sense> {
    let header = reply.reserve();
    match cdb.view::<ReportLuns>().select_report {
        ReportLuns::ORDINARY_UNITS | ReportLuns::ALL_UNITS => {
            for number in numbers {
                reply.put(&Lun::from_number(number));
            }
        }
        // We have none of these.
        ReportLuns::WELL_KNOWN_UNITS | ReportLuns::ADMINISTRATIVE_UNITS => {}
        _ => return Err(Sense::invalid_field(offset_of!(ReportLuns, select_report))),
    }
    reply.fill_in(header, |len| LunListHeader { lun_list_length: narrow(len).into(), reserved: [0; 4] });
    Ok(())
}
