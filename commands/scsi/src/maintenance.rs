//! FORMAT UNIT (SBC-3, 5.3) and SEND DIAGNOSTIC (SPC-4, 6.42), in the forms that every disk must have.

use std::mem::offset_of;

use tiderace_bdev::{Op, VolumeInfo};
use tiderace_reactor::{CHUNK_BYTES, narrow};

use crate::cdb::Cdb;
use crate::command::{Work, split_list};
use crate::sense::Sense;
use crate::wire::cdb::{FormatUnit, SendDiagnostic};
use crate::wire::provisioning::{LongFormatHeader, ShortFormatHeader};

/// A format leaves every block as zeroes, and frees them where it can.
fn erase(info: &VolumeInfo) -> Op {
    Op::Zero { offset: 0, len: info.geometry.bytes(), deallocate: info.can_discard }
}

fn has_long_header(cdb: &Cdb) -> bool {
    cdb.view::<FormatUnit>().flags & FormatUnit::LONGLIST != 0
}

pub(crate) fn format_unit(cdb: &Cdb, info: &VolumeInfo, offered: u32) -> Result<Work, Sense> {
    cdb.forbid(offset_of!(FormatUnit, flags), FormatUnit::FMTPINFO)?;
    // A fast format is to leave the data alone.
    cdb.forbid(offset_of!(FormatUnit, fast_format), u8::MAX)?;
    if cdb.view::<FormatUnit>().flags & FormatUnit::FMTDATA == 0 {
        return Ok(Work::without_data(Some(erase(info))));
    }
    let header_bytes =
        if has_long_header(cdb) { size_of::<LongFormatHeader>() } else { size_of::<ShortFormatHeader>() };
    Ok(Work::parameters(narrow(header_bytes), CHUNK_BYTES, offered))
}

/// There are no defects to list or certify, so only a pattern, a defect list or protection is refused. IMMED is ignored.
pub(crate) fn format_with_header(cdb: &Cdb, info: &VolumeInfo, buffer: &[u8]) -> Result<Op, Sense> {
    let is_plain = if has_long_header(cdb) {
        let (header, _) = split_list::<LongFormatHeader>(buffer)?;
        let has_protection = header.protection_field_usage != 0 || header.protection_interval != 0;
        !has_protection
            && header.flags & ShortFormatHeader::IP == 0
            && header.reserved == 0
            && header.defect_list_length == 0
    } else {
        let (header, _) = split_list::<ShortFormatHeader>(buffer)?;
        header.protection_field_usage == 0
            && header.flags & ShortFormatHeader::IP == 0
            && header.defect_list_length == 0
    };
    if is_plain { Ok(erase(info)) } else { Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST) }
}

/// The default self-test reads the first block. There are no other tests, and no diagnostic pages.
pub(crate) fn send_diagnostic(cdb: &Cdb, info: &VolumeInfo) -> Result<Work, Sense> {
    let request = cdb.view::<SendDiagnostic>();
    cdb.forbid(offset_of!(SendDiagnostic, flags), SendDiagnostic::SELF_TEST_CODE)?;
    if request.parameter_list_length != 0 {
        return Err(Sense::invalid_field(offset_of!(SendDiagnostic, parameter_list_length)));
    }
    let test = Op::Verify { offset: 0, len: info.geometry.block_size };
    Ok(Work::without_data((request.flags & SendDiagnostic::SELFTEST != 0).then_some(test)))
}
