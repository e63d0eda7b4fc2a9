//! EXTENDED COPY and RECEIVE COPY RESULTS with one-byte list ids (SPC-4, 6.5, 6.22 and 6.25), between a host's own LUNs.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tiderace_bdev::{Access, CopySegment, Designator, Failure, Op, Storage};
use tiderace_reactor::{CHUNK_BYTES, narrow, wide};
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, transmute};

use crate::block::MAX_TRANSFER_BYTES;
use crate::cdb::Cdb;
use crate::command::{Work, split_list};
use crate::lun::Unit;
use crate::nexus::Nexus;
use crate::reply::{Reply, length};
use crate::sense::{Sense, Status};
use crate::wire::cdb::{ExtendedCopy, ReceiveCopyResults};
use crate::wire::copy::{CopyHeader, CopyProgress, CopyStatus, CscdDescriptor, OperatingParameters, SegmentDescriptor};
use crate::wire::inquiry::DesignationHeader;

const MAX_LIST_BYTES: u32 = 4096;
const MAX_UNITS: u16 = 16;
/// These keep one command well inside a host's usual timeout.
const MAX_SEGMENTS: u16 = 8;
const MAX_SEGMENT_BYTES: u32 = MAX_TRANSFER_BYTES;

/// For each list id: the bytes of its [`CopyProgress`], with [`IN_USE`] in its status; or zero.
pub(crate) struct Results([AtomicU64; 256]);

const IN_USE: u8 = 0x80;

impl Default for Results {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Results {
    pub fn of(&self, list_id: u8) -> &AtomicU64 {
        &self.0[usize::from(list_id)]
    }
}

/// An entry of [`Results`].
fn entry(status: u8, segments: u16, bytes: u32) -> u64 {
    transmute!(CopyProgress {
        copy_manager_status: status | IN_USE,
        segments_processed: segments.into(),
        transfer_count_units: 0,
        transfer_count: bytes.into(),
    })
}

fn in_progress() -> u64 {
    entry(CopyProgress::IN_PROGRESS, 0, 0)
}

/// A copy whose results the host wants held. Unless told otherwise before it is dropped, it has failed.
pub(crate) struct Record {
    results: Arc<Results>,
    list_id: u8,
    segments: u16,
    bytes: u32,
}

impl Record {
    pub fn succeed(&self) {
        self.results.of(self.list_id).store(entry(CopyProgress::COMPLETED, self.segments, self.bytes), Relaxed);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let failed = entry(CopyProgress::COMPLETED_WITH_ERRORS, 0, 0);
        _ = self.results.of(self.list_id).compare_exchange(in_progress(), failed, Relaxed, Relaxed);
    }
}

pub(crate) fn extended_copy(cdb: &Cdb, offered: u32) -> Result<Work, Sense> {
    let header_bytes = narrow(size_of::<CopyHeader>());
    match cdb.view::<ExtendedCopy>().parameter_list_length.get() {
        0 => Ok(Work::without_data(None)),
        len if (header_bytes..=header_bytes + MAX_LIST_BYTES).contains(&len) => {
            Ok(Work::parameters(len, CHUNK_BYTES, offered))
        }
        _ => Err(Sense::PARAMETER_LIST_LENGTH_ERROR),
    }
}

/// A unit that the host cannot use is as unreachable as one that does not exist.
fn find_unit(nexus: &Nexus, storage: &Storage, descriptor: &CscdDescriptor) -> Result<Unit, Status> {
    // The association must be the logical unit, which is zero.
    let kind = descriptor.designation.designator_type & DesignationHeader::ASSOCIATION_AND_TYPE;
    let name = descriptor.designator();
    let is_named = |unit: &Unit| {
        let labels = &storage.policy(unit.volume).labels;
        if labels.designators.is_empty() {
            let usual = storage.volume(unit.volume).info.identity.naa();
            return kind == Designator::NAA && name == Some(labels.naa.as_deref().unwrap_or(&usual));
        }
        labels.designators.iter().any(|it| it.kind == kind && name == Some(&it.bytes))
    };
    let unit = nexus.units().filter(is_named).min_by_key(|unit| unit.read_only);
    let unit = unit.ok_or(Sense::COPY_UNIT_UNREACHABLE)?;
    let info = &storage.volume(unit.volume).info;
    if storage.is_awaited(unit.volume) {
        return Err(Failure::Awaited.into());
    }
    if !info.online {
        return Err(Sense::COPY_UNIT_UNREACHABLE.into());
    }
    if descriptor.block_length() != 0 && descriptor.block_length() != info.geometry.block_size {
        return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST.into());
    }
    Ok(unit)
}

fn plan_segment(
    nexus: &Nexus,
    storage: &Storage,
    units: &[CscdDescriptor],
    segment: &SegmentDescriptor,
) -> Result<CopySegment, Status> {
    let check_end = |cscd_id: U16, lba: U64, access| {
        let descriptor = units.get(usize::from(cscd_id.get())).ok_or(Sense::COPY_UNIT_UNKNOWN)?;
        let unit = find_unit(nexus, storage, descriptor)?;
        let info = &storage.volume(unit.volume).info;
        storage.admits(unit.volume, nexus.caller(), || access)?;
        if access == Access::Write && (unit.read_only || info.read_only) {
            return Err(Failure::WriteProtected.into());
        }
        // Its buffer counts against the unit that the command came to, which a stuck one must not drain.
        if storage.is_stuck(unit.volume) {
            return Err(Status::TaskSetFull);
        }
        let blocks = segment.number_of_blocks.get().into();
        let (offset, len) = info.geometry.range(lba.get(), blocks).ok_or(Sense::COPY_ABORTED)?;
        Ok(((unit.volume, offset), len, info.geometry.block_size))
    };
    let (from, len, block_size) = check_end(segment.source_cscd_id, segment.source_lba, Access::Read)?;
    let (to, _, other_size) = check_end(segment.destination_cscd_id, segment.destination_lba, Access::Write)?;
    match u32::try_from(len) {
        Ok(len) if len <= MAX_SEGMENT_BYTES && block_size == other_size => Ok(CopySegment { from, to, len }),
        _ => Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST.into()),
    }
}

/// The two lists behind the header, once they are known to hold only what we serve.
fn descriptors<'a>(
    header: &CopyHeader,
    lists: &'a [u8],
) -> Result<(&'a [CscdDescriptor], &'a [SegmentDescriptor]), Sense> {
    const BAD_LENGTH: Sense = Sense::PARAMETER_LIST_LENGTH_ERROR;
    let (units, rest) = lists.split_at_checked(header.cscd_descriptor_list_length.get().into()).ok_or(BAD_LENGTH)?;
    let segments = rest.get(..wide(header.segment_descriptor_list_length.get())).ok_or(BAD_LENGTH)?;
    if header.inline_data_length != 0 {
        return Err(Sense::COPY_INLINE_DATA);
    }
    let (units, odd_bytes) = <[CscdDescriptor]>::ref_from_prefix(units).map_err(|_| BAD_LENGTH)?;
    if units.iter().any(|unit| unit.descriptor_type_code != CscdDescriptor::IDENTIFICATION) {
        return Err(Sense::COPY_UNIT_TYPE);
    }
    // A segment of another type may be shorter than ours. Each starts with its type.
    let mut types = segments.iter().step_by(size_of::<SegmentDescriptor>());
    if types.any(|&code| code != SegmentDescriptor::BLOCK_TO_BLOCK) {
        return Err(Sense::COPY_SEGMENT_TYPE);
    }
    let segments = <[SegmentDescriptor]>::ref_from_bytes(segments).map_err(|_| BAD_LENGTH)?;
    if !odd_bytes.is_empty() {
        return Err(BAD_LENGTH);
    }
    let descriptor_length: U16 = length(SegmentDescriptor::COUNTED_BYTES);
    if segments.iter().any(|segment| segment.descriptor_length != descriptor_length) {
        return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
    }
    if units.len() > MAX_UNITS.into() {
        return Err(Sense::COPY_TOO_MANY_UNITS);
    }
    if segments.len() > MAX_SEGMENTS.into() {
        return Err(Sense::COPY_TOO_MANY_SEGMENTS);
    }
    Ok((units, segments))
}

/// Checks every segment before any is copied, and stores them as the job reads them.
pub(crate) fn plan(
    cdb: &Cdb,
    nexus: &Nexus,
    storage: &Storage,
    buffer: &mut [u8],
) -> Result<(Op, Option<Record>), Status> {
    let list = &buffer[..wide(cdb.view::<ExtendedCopy>().parameter_list_length.get())];
    let (&header, lists) = split_list::<CopyHeader>(list)?;
    let (units, segments) = descriptors(&header, lists)?;
    let mut planned = [None; MAX_SEGMENTS as usize];
    for (index, segment) in segments.iter().enumerate() {
        planned[index] = Some(plan_segment(nexus, storage, units, segment)?);
    }
    let segments: u16 = length(segments.len());
    let mut bytes = 0;
    for (index, segment) in planned.iter().flatten().enumerate() {
        segment.store(buffer, index);
        bytes += segment.len;
    }
    let op = Op::Copy { segments: segments.into() };
    if header.flags & CopyHeader::LIST_ID_USAGE != 0 {
        return Ok((op, None));
    }
    let list_id = header.list_identifier;
    if nexus.copies().of(list_id).swap(in_progress(), Relaxed) == in_progress() {
        return Err(Sense::OPERATION_IN_PROGRESS.into());
    }
    Ok((op, Some(Record { results: nexus.copies().clone(), list_id, segments, bytes })))
}

pub(crate) fn status(cdb: &Cdb, results: &Results, reply: &mut Reply) -> Result<(), Sense> {
    let entry = results.of(cdb.view::<ReceiveCopyResults>().list_identifier).load(Relaxed);
    let mut progress: CopyProgress = transmute!(entry);
    if progress.copy_manager_status & IN_USE == 0 {
        return Err(Sense::invalid_field(offset_of!(ReceiveCopyResults, list_identifier)));
    }
    progress.copy_manager_status &= !IN_USE;
    reply.put(&CopyStatus { available_data: narrow(CopyStatus::COUNTED_BYTES).into(), progress });
    Ok(())
}

pub(crate) fn parameters(block_size: u32, reply: &mut Reply) {
    const CONCURRENT_COPIES: u8 = 32;
    let type_codes = [SegmentDescriptor::BLOCK_TO_BLOCK, CscdDescriptor::IDENTIFICATION];
    reply.put(&OperatingParameters {
        available_data: narrow(OperatingParameters::COUNTED_BYTES).into(),
        flags: OperatingParameters::SNLID,
        maximum_cscd_descriptor_count: MAX_UNITS.into(),
        maximum_segment_descriptor_count: MAX_SEGMENTS.into(),
        maximum_descriptor_list_length: MAX_LIST_BYTES.into(),
        maximum_segment_length: MAX_SEGMENT_BYTES.into(),
        total_concurrent_copies: u16::from(CONCURRENT_COPIES).into(),
        maximum_concurrent_copies: CONCURRENT_COPIES,
        data_segment_granularity: length(wide(block_size.ilog2())),
        implemented_descriptor_list_length: length(type_codes.len()),
        implemented_descriptor_type_codes: type_codes,
        ..OperatingParameters::new_zeroed()
    });
}
