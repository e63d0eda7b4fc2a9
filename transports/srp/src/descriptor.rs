//! How a command names the host's buffer. Its descriptors are the only statement of that buffer's size.

use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_rdma::Remote;
use tiderace_reactor::{Cause, wide};
use zerocopy::FromBytes;

use crate::wire::{Command, ImmediateDescriptor, IndirectDescriptor, MemoryDescriptor, descriptor_format};

const SEGMENT_BYTES: usize = size_of::<MemoryDescriptor>();
const MAX_SEGMENTS: usize = 512;
pub(crate) const MAX_IMMEDIATE_BYTES: u32 = 8192;
/// What a task keeps of its command: a table, or immediate data.
pub(crate) const STAGING_BYTES: usize = MAX_SEGMENTS * SEGMENT_BYTES;
const _: () = assert!(wide(MAX_IMMEDIATE_BYTES) <= STAGING_BYTES);

const CUT_SHORT: Cause = Cause::Protocol("an SRP command ends inside its descriptors or its data");

/// Commands, by the format of their descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct DescriptorCounts {
    pub direct: u64,
    /// With the whole table in the command.
    pub indirect: u64,
    pub partial_list: u64,
    pub immediate: u64,
}

impl DescriptorCounts {
    #[inline]
    pub(crate) fn count(&mut self, descriptor: &Descriptor) {
        match descriptor {
            Descriptor::None => {}
            Descriptor::Direct(_) => self.direct += 1,
            Descriptor::Table { .. } => self.indirect += 1,
            Descriptor::RemoteTable { .. } => self.partial_list += 1,
            Descriptor::Immediate(_) => self.immediate += 1,
        }
    }
}

impl AddAssign for DescriptorCounts {
    fn add_assign(&mut self, other: Self) {
        self.direct += other.direct;
        self.indirect += other.indirect;
        self.partial_list += other.partial_list;
        self.immediate += other.immediate;
    }
}

/// One range of the host's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Segment {
    pub remote: Remote,
    pub len: u32,
}

impl From<&MemoryDescriptor> for Segment {
    #[inline]
    fn from(descriptor: &MemoryDescriptor) -> Self {
        let remote = Remote { address: descriptor.virtual_address.get(), key: descriptor.memory_handle.get() };
        Self { remote, len: descriptor.data_length.get() }
    }
}

impl Segment {
    /// From the memory descriptor that `bytes` start with.
    #[inline]
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (descriptor, _) = MemoryDescriptor::ref_from_prefix(bytes).ok()?;
        Some(descriptor.into())
    }
}

/// A data buffer descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Descriptor<'a> {
    None,
    Direct(Segment),
    /// Has been checked.
    Table {
        table: &'a [u8],
        total: u32,
    },
    /// The command lists only part of the table, so all of it is fetched.
    RemoteTable {
        table: Segment,
        total: u32,
    },
    Immediate(&'a [u8]),
}

impl Descriptor<'_> {
    #[inline]
    pub fn len(&self) -> u32 {
        match *self {
            Self::None => 0,
            Self::Direct(Segment { len: total, .. }) | Self::Table { total, .. } | Self::RemoteTable { total, .. } => {
                total
            }
            Self::Immediate(data) => tiderace_reactor::narrow(data.len()),
        }
    }
}

pub(crate) fn check_table(table: &[u8], total: u32) -> Result<(), Cause> {
    let segments = table.chunks(SEGMENT_BYTES).filter_map(Segment::parse);
    if segments.map(|segment| u64::from(segment.len)).sum::<u64>() == u64::from(total) {
        return Ok(());
    }
    Err(Cause::Protocol("the segments of an indirect descriptor do not add up to its length"))
}

/// Also gives the bytes that it takes of the command.
fn parse_indirect(bytes: &[u8], listed: u8) -> Result<(Descriptor<'_>, usize), Cause> {
    let (indirect, rest) = IndirectDescriptor::ref_from_prefix(bytes).map_err(|_| CUT_SHORT)?;
    let table = Segment::from(&indirect.table);
    let total = indirect.total_length.get();
    let list = rest.get(..usize::from(listed) * SEGMENT_BYTES).ok_or(CUT_SHORT)?;
    let descriptor = match wide(table.len) {
        len if len % SEGMENT_BYTES != 0 || len < list.len() => {
            return Err(Cause::Protocol("an indirect descriptor's table is not as long as its segments"));
        }
        len if len > STAGING_BYTES => {
            return Err(Cause::Protocol("a command has more than 512 segments; lower the host's sg_tablesize"));
        }
        len if len > list.len() => Descriptor::RemoteTable { table, total },
        _ => {
            check_table(list, total)?;
            Descriptor::Table { table: list, total }
        }
    };
    Ok((descriptor, size_of::<IndirectDescriptor>() + list.len()))
}

/// For data out, and for data in.
#[inline]
pub(crate) fn parse_descriptors<'a>(
    header: &Command,
    message: &'a [u8],
    immediate_offset: Option<u16>,
) -> Result<[Descriptor<'a>; 2], Cause> {
    let mut at = size_of::<Command>() + header.additional_cdb_bytes();
    let mut next = |format: u8, listed: u8, immediate_offset: Option<u16>| {
        let rest = message.get(at..).ok_or(CUT_SHORT)?;
        let (descriptor, len) = match (format, immediate_offset.map(usize::from)) {
            (descriptor_format::NONE, _) => (Descriptor::None, 0),
            (descriptor_format::DIRECT, _) => {
                (Descriptor::Direct(Segment::parse(rest).ok_or(CUT_SHORT)?), SEGMENT_BYTES)
            }
            (descriptor_format::INDIRECT, _) => parse_indirect(rest, listed)?,
            (descriptor_format::IMMEDIATE, Some(offset)) => {
                let (immediate, _) = ImmediateDescriptor::ref_from_prefix(rest).map_err(|_| CUT_SHORT)?;
                let len = immediate.data_length.get();
                if len > MAX_IMMEDIATE_BYTES || offset < at + size_of::<ImmediateDescriptor>() {
                    return Err(Cause::Protocol("immediate data is over 8192 bytes long, or overlaps its command"));
                }
                let data = message.get(offset..offset + wide(len)).ok_or(CUT_SHORT)?;
                (Descriptor::Immediate(data), size_of::<ImmediateDescriptor>())
            }
            _ => return Err(Cause::Protocol("an SRP command has a descriptor format that its login did not agree")),
        };
        at += len;
        Ok(descriptor)
    };
    let data_out = next(header.data_out_format(), header.data_out_descriptor_count, immediate_offset)?;
    let data_in = next(header.data_in_format(), header.data_in_descriptor_count, None)?;
    Ok([data_out, data_in])
}

/// How far a task has got through the host's buffer. Data moves in order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    /// What is left of a segment.
    rest: Segment,
    /// Where the next one is in the table.
    next: usize,
}

impl Cursor {
    pub fn direct(segment: Segment) -> Self {
        Self { rest: segment, next: 0 }
    }

    /// The next range, of up to `wanted` bytes. A task moves no more than its checked table adds up to.
    #[inline]
    pub fn take(&mut self, wanted: u32, table: &[u8]) -> Segment {
        while self.rest.len == 0 {
            self.rest = Segment::parse(&table[self.next..]).expect("the host's buffer holds all that a task moves");
            self.next += SEGMENT_BYTES;
        }
        let piece = Segment { remote: self.rest.remote, len: self.rest.len.min(wanted) };
        self.rest = Segment { remote: piece.remote.at(piece.len), len: self.rest.len - piece.len };
        piece
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::iu::InformationUnit;

    fn segment(address: u64, len: u32) -> Vec<u8> {
        [&address.to_be_bytes()[..], &[0, 0, 0, 7], &len.to_be_bytes()].concat()
    }

    fn indirect(table_bytes: u32, total: u32, lengths: &[u32]) -> Vec<u8> {
        let list = (1..).zip(lengths).flat_map(|(index, &len)| segment(index << 20, len));
        segment(0, table_bytes).into_iter().chain(total.to_be_bytes()).chain(list).collect()
    }

    fn command(formats: u8, listed: u8, rest: &[u8]) -> Vec<u8> {
        [&[2, 0, 0, 0, 0, formats, listed, listed][..], &[0; 40], rest].concat()
    }

    fn parse(message: &[u8]) -> Result<[Descriptor<'_>; 2], Cause> {
        parse_descriptors(Command::ref_from_prefix(message).unwrap().0, message, Some(68))
    }

    #[test]
    fn a_table_is_walked_in_order_past_empty_segments() {
        let message = command(0x02, 3, &indirect(48, 30, &[10, 0, 20]));
        let [Descriptor::None, Descriptor::Table { table, total: 30 }] = parse(&message).unwrap() else { panic!() };
        let mut cursor = Cursor::default();
        let pieces = [4, 99, 15, 99].map(|wanted| cursor.take(wanted, table)).map(|at| (at.remote.address, at.len));
        assert_eq!(pieces, [(1 << 20, 4), ((1 << 20) + 4, 6), (3 << 20, 15), ((3 << 20) + 15, 5)]);
    }

    #[test]
    fn immediate_data_starts_at_the_logins_offset() {
        let message = command(0x30, 0, &[&[0, 0, 0, 2][..], &[0xee; 16], &[1, 2]].concat());
        assert_eq!(parse(&message), Ok([Descriptor::Immediate(&[1, 2]), Descriptor::None]));
        assert!(parse_descriptors(Command::ref_from_prefix(&message).unwrap().0, &message, None).is_err());
    }

    #[test]
    fn a_partial_list_is_fetched_up_to_the_limit() {
        let message = command(0x20, 1, &indirect(8192, 99, &[1]));
        assert!(matches!(parse(&message), Ok([Descriptor::RemoteTable { total: 99, .. }, Descriptor::None])));
    }

    #[test]
    fn bad_descriptors_are_refused_with_their_cause() {
        for (formats, listed, rest, cause) in [
            (0x01, 0, vec![0; 15], "ends inside"),
            (0x02, 2, indirect(32, 1, &[1]), "ends inside"),
            (0x02, 2, indirect(16, 2, &[1, 1]), "not as long"),
            (0x02, 1, indirect(24, 1, &[1]), "not as long"),
            (0x02, 2, indirect(32, 0, &[1 << 31, 1 << 31]), "do not add up"),
            (0x02, 0, indirect(0, 1, &[]), "do not add up"),
            (0x20, 1, indirect(8208, 1, &[1]), "512 segments"),
            (0x30, 0, vec![0, 0, 0, 1], "ends inside"),
            (0x30, 0, vec![0, 0, 0x20, 1], "over 8192"),
            (0x03, 0, vec![0; 32], "format"),
            (0x40, 0, vec![0; 32], "format"),
        ] {
            let error = parse(&command(formats, listed, &rest)).unwrap_err().to_string();
            assert!(error.contains(cause), "{formats:02x}: {error}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_can_be_walked_to_its_end(
            formats in 0..0x44_u8,
            listed in 0..4_u8,
            words in prop::collection::vec(prop::sample::select(&[0_u32, 1, 16, 32, u32::MAX][..]), 0..24),
        ) {
            let rest: Vec<u8> = words.into_iter().flat_map(u32::to_be_bytes).collect();
            let message = command(formats, listed, &rest);
            let Ok(InformationUnit::Command(command)) = InformationUnit::parse(&message, Some(68)) else { return Ok(()) };
            for descriptor in [command.data_out, command.data_in] {
                let Descriptor::Table { table, total: mut left } = descriptor else { continue };
                let mut cursor = Cursor::default();
                while left > 0 {
                    left -= cursor.take(u32::MAX, table).len;
                }
            }
        }
    }
}
