//! MODE SENSE and MODE SELECT (SPC-4, 6.11 to 6.14 and 7.5). The write cache and the software write protection can be
//! changed.

use std::mem::offset_of;

use tiderace_bdev::{ModeSettings, Policy, VolumeInfo};
use tiderace_reactor::wide;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::cdb::Cdb;
use crate::command::{Work, split_list};
use crate::reply::{Reply, length};
use crate::sense::Sense;
use crate::wire::cdb::{ModeSelect6, ModeSelect10, ModeSense6, ModeSense10};
use crate::wire::mode::{
    CachingPage, ControlPage, ErrorRecoveryPage, ExceptionsPage, LongBlockDescriptor, ModeHeader6, ModeHeader10,
    PageHeader, ShortBlockDescriptor, device_specific,
};

/// Which of a page's values a host asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PageControl {
    Current,
    Changeable,
    Default,
    /// The write cache is saved whenever it is set, and nothing else ever is.
    Saved,
}

/// One set of values of all our pages.
struct Pages {
    error_recovery: ErrorRecoveryPage,
    caching: CachingPage,
    control: ControlPage,
    exceptions: ExceptionsPage,
}

impl Pages {
    fn new(which: PageControl, info: &VolumeInfo, policy: &Policy) -> Self {
        let mut caching = CachingPage::new_zeroed();
        let mut control = ControlPage::new_zeroed();
        let mut exceptions = ExceptionsPage::new_zeroed();
        let has_cache = info.has_write_cache() && !policy.write_cache_forbidden;
        let is_turned_off = matches!(which, PageControl::Current | PageControl::Saved) && policy.writes_through();
        if has_cache && !is_turned_off {
            caching.flags = CachingPage::WCE;
        }
        if which == PageControl::Changeable || (which == PageControl::Current && policy.write_protected) {
            control.protection_flags = ControlPage::SWP;
        }
        if which != PageControl::Changeable {
            control.task_set_flags = ControlPage::TST_PER_NEXUS | ControlPage::GLTSD;
            control.queue_flags = ControlPage::UNRESTRICTED_REORDERING;
            control.abort_flags = ControlPage::TAS;
            exceptions.flags = ExceptionsPage::DEXCPT;
        }
        Self { error_recovery: ErrorRecoveryPage::new_zeroed(), caching, control, exceptions }
    }

    /// Each page's code and bytes, in the order of their codes.
    fn all(&self) -> [(u8, &[u8]); 4] {
        [
            (ErrorRecoveryPage::CODE, self.error_recovery.as_bytes()),
            (CachingPage::CODE, self.caching.as_bytes()),
            (ControlPage::CODE, self.control.as_bytes()),
            (ExceptionsPage::CODE, self.exceptions.as_bytes()),
        ]
    }

    fn get(&self, wanted: u8) -> Option<&[u8]> {
        self.all().into_iter().find(|(code, _)| *code == wanted).map(|(_, page)| page)
    }
}

fn parameter_list_length(cdb: &Cdb) -> u32 {
    if cdb.len() == 6 {
        cdb.view::<ModeSelect6>().parameter_list_length.into()
    } else {
        cdb.view::<ModeSelect10>().parameter_list_length.get().into()
    }
}

pub(crate) fn select(cdb: &Cdb, offered: u32) -> Result<Work, Sense> {
    cdb.forbid(offset_of!(ModeSelect6, flags), ModeSelect6::RTD)?;
    Ok(match parameter_list_length(cdb) {
        0 => Work::without_data(None),
        len => Work::parameters(len, len, offered),
    })
}

/// What the list would change, once it is known to change nothing that cannot be.
pub(crate) fn selected(cdb: &Cdb, info: &VolumeInfo, policy: &Policy, buffer: &[u8]) -> Result<ModeSettings, Sense> {
    let list = &buffer[..wide(parameter_list_length(cdb))];
    let (descriptor_bytes, rest) = if cdb.len() == 6 {
        let (header, rest) = split_list::<ModeHeader6>(list)?;
        (header.block_descriptor_length.into(), rest)
    } else {
        let (header, rest) = split_list::<ModeHeader10>(list)?;
        (header.block_descriptor_length.get().into(), rest)
    };
    let (descriptor, mut pages) = rest.split_at_checked(descriptor_bytes).ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
    // Both forms of the block descriptor end with the block length.
    if !descriptor.is_empty() && !descriptor.ends_with(&info.geometry.block_size.to_be_bytes()) {
        return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
    }
    let current = Pages::new(PageControl::Current, info, policy);
    let changeable = Pages::new(PageControl::Changeable, info, policy);
    let mut asked = ModeSettings::default();
    while !pages.is_empty() {
        let (header, rest) = split_list::<PageHeader>(pages)?;
        let (given, rest) =
            rest.split_at_checked(header.page_length.into()).ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
        pages = rest;
        let code = header.page_code & !PageHeader::PS;
        let (now, mask) = current.get(code).zip(changeable.get(code)).ok_or(Sense::INVALID_FIELD_IN_PARAMETER_LIST)?;
        if given.len() != now.len() || (0..now.len()).any(|at| (given[at] ^ now[at]) & !mask[at] != 0) {
            return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
        }
        if given == now {
            continue;
        }
        if code == ControlPage::CODE
            && let Ok(page) = ControlPage::ref_from_bytes(given)
        {
            asked.write_protected = Some(page.protection_flags & ControlPage::SWP != 0);
        }
        if code == CachingPage::CODE
            && let Ok(page) = CachingPage::ref_from_bytes(given)
        {
            asked.write_through = Some(page.flags & CachingPage::WCE == 0);
        }
    }
    Ok(asked)
}

pub(crate) fn allocation_length(cdb: &Cdb) -> u32 {
    if cdb.len() == 6 {
        cdb.view::<ModeSense6>().allocation_length.into()
    } else {
        cdb.view::<ModeSense10>().allocation_length.get().into()
    }
}

pub(crate) fn sense(
    cdb: &Cdb,
    info: &VolumeInfo,
    read_only: bool,
    policy: &Policy,
    reply: &mut Reply,
) -> Result<(), Sense> {
    let request = cdb.view::<ModeSense6>();
    let which = match request.page >> ModeSense6::PAGE_CONTROL_SHIFT {
        0 => PageControl::Current,
        1 => PageControl::Changeable,
        2 => PageControl::Default,
        _ => PageControl::Saved,
    };
    let pages = Pages::new(which, info, policy);
    let wanted = request.page & ModeSense6::PAGE_CODE;
    if wanted != ModeSense6::ALL_PAGES && pages.get(wanted).is_none() {
        return Err(Sense::invalid_field(offset_of!(ModeSense6, page)));
    }
    if !matches!(request.subpage_code, 0 | ModeSense6::ALL_SUBPAGES) {
        return Err(Sense::invalid_field(offset_of!(ModeSense6, subpage_code)));
    }
    let protection = if read_only || policy.write_protected { device_specific::WP } else { 0 };
    let device_specific = protection | device_specific::DPOFUA;
    let block_length = info.geometry.block_size.into();
    let long = LongBlockDescriptor { number_of_blocks: info.geometry.blocks.into(), reserved: [0; 4], block_length };
    let number_of_blocks = u32::try_from(info.geometry.blocks).unwrap_or(u32::MAX).into();
    let short = ShortBlockDescriptor { number_of_blocks, block_length };
    let (descriptor, flags) = if request.flags & ModeSense6::DBD != 0 {
        (&[][..], 0)
    } else if cdb.len() == 10 && request.flags & ModeSense10::LLBAA != 0 {
        (long.as_bytes(), ModeHeader10::LONGLBA)
    } else {
        (short.as_bytes(), 0)
    };
    if cdb.len() == 6 {
        let header = reply.reserve();
        reply.put(descriptor);
        put_pages(&pages, wanted, reply);
        reply.fill_in(header, |len| ModeHeader6 {
            mode_data_length: length(ModeHeader6::COUNTED_BYTES + len),
            medium_type: 0,
            device_specific,
            block_descriptor_length: length(descriptor.len()),
        });
    } else {
        let header = reply.reserve();
        reply.put(descriptor);
        put_pages(&pages, wanted, reply);
        reply.fill_in(header, |len| ModeHeader10 {
            mode_data_length: length(ModeHeader10::COUNTED_BYTES + len),
            device_specific,
            flags,
            block_descriptor_length: length(descriptor.len()),
            ..ModeHeader10::new_zeroed()
        });
    }
    Ok(())
}

fn put_pages(pages: &Pages, wanted: u8, reply: &mut Reply) {
    for (code, page) in pages.all() {
        if wanted == ModeSense6::ALL_PAGES || wanted == code {
            let savable = if code == CachingPage::CODE { PageHeader::PS } else { 0 };
            reply.put(&PageHeader { page_code: code | savable, page_length: length(page.len()) });
            reply.put(page);
        }
    }
}
