//! The Identify command and its data structures.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Of every data structure that Identify returns.
pub const IDENTIFY_BYTES: usize = 4096;

/// Which data structure is asked for.
pub mod cns {
    pub const NAMESPACE: u8 = 0x00;
    pub const CONTROLLER: u8 = 0x01;
    pub const ACTIVE_NAMESPACES: u8 = 0x02;
    pub const NAMESPACE_DESCRIPTORS: u8 = 0x03;
}

/// NVMe 1.4, 5.15, "Identify command".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Identify {
    pub cns: u8,
}
const _: () = assert!(size_of::<Identify>() == 1);

/// NVMe 1.4, 5.15.2.2, "Identify Controller data structure".
///
/// The fields from `ioccsz` on are those of NVMe-oF 1.1, 4.1.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IdController {
    pub unused0: [u8; 4],
    /// The serial number.
    pub sn: [u8; 20],
    /// The model number.
    pub mn: [u8; 40],
    /// The firmware revision.
    pub fr: [u8; 8],
    pub unused72: [u8; 4],
    /// Multipath and namespace sharing capabilities.
    pub cmic: u8,
    /// The largest transfer, as a power of two of pages. Zero is no limit.
    pub mdts: u8,
    pub cntlid: U16,
    pub ver: U32,
    pub unused84: [u8; 8],
    /// The optional asynchronous events that are supported.
    pub oaes: U32,
    /// Controller attributes.
    pub ctratt: U32,
    pub unused100: [u8; 11],
    pub cntrltype: u8,
    pub unused112: [u8; 146],
    /// The most Abort commands at once, less one.
    pub acl: u8,
    /// The most Asynchronous Event Requests at once, less one.
    pub aerl: u8,
    /// Firmware slots and updates.
    pub frmw: u8,
    /// Log page attributes.
    pub lpa: u8,
    /// The number of entries in the error log, less one.
    pub elpe: u8,
    pub unused263: [u8; 3],
    /// The warning temperature, in kelvins.
    pub wctemp: U16,
    /// The critical temperature, in kelvins.
    pub cctemp: U16,
    pub unused270: [u8; 50],
    /// The granularity of the keep-alive timer, in units of 100 ms.
    pub kas: U16,
    pub unused322: [u8; 20],
    /// The longest change of ANA state, in seconds.
    pub anatt: u8,
    pub anacap: u8,
    /// The highest ANA group ID.
    pub anagrpmax: U32,
    /// The most ANA groups.
    pub nanagrpid: U32,
    pub unused352: [u8; 160],
    /// The largest and smallest submission queue entry, as powers of two.
    pub sqes: u8,
    /// The same for completion queue entries.
    pub cqes: u8,
    /// The most commands that one queue may have open.
    pub maxcmd: U16,
    /// The highest NSID.
    pub nn: U32,
    /// The optional NVM commands that are supported.
    pub oncs: U16,
    /// The fused operations that are supported.
    pub fuses: U16,
    pub unused524: u8,
    /// Volatile write cache.
    pub vwc: u8,
    pub unused526: [u8; 8],
    /// The Copy descriptor formats that are supported (NVMe 2.0).
    pub ocfs: U16,
    /// The kinds of SGL that are supported.
    pub sgls: U32,
    /// The most namespaces.
    pub mnan: U32,
    pub unused544: [u8; 224],
    pub subnqn: [u8; 256],
    pub unused1024: [u8; 768],
    /// The largest command capsule of an I/O queue, in units of 16 bytes.
    pub ioccsz: U32,
    /// The same for response capsules.
    pub iorcsz: U32,
    pub unused1800: [u8; 3],
    /// The most SGL data block descriptors in a capsule.
    pub msdbd: u8,
    pub unused1804: [u8; 2292],
}
const _: () = assert!(size_of::<IdController>() == IDENTIFY_BYTES);
const _: () = assert!(offset_of!(IdController, cmic) == 76);
const _: () = assert!(offset_of!(IdController, oaes) == 92);
const _: () = assert!(offset_of!(IdController, cntrltype) == 111);
const _: () = assert!(offset_of!(IdController, acl) == 258);
const _: () = assert!(offset_of!(IdController, wctemp) == 266);
const _: () = assert!(offset_of!(IdController, kas) == 320);
const _: () = assert!(offset_of!(IdController, anatt) == 342);
const _: () = assert!(offset_of!(IdController, sqes) == 512);
const _: () = assert!(offset_of!(IdController, vwc) == 525);
const _: () = assert!(offset_of!(IdController, sgls) == 536);
const _: () = assert!(offset_of!(IdController, subnqn) == 768);
const _: () = assert!(offset_of!(IdController, ioccsz) == 1792);
const _: () = assert!(offset_of!(IdController, msdbd) == 1803);

impl IdController {
    /// The unit of `mdts`.
    pub const PAGE_BYTES: u32 = 4096;
    /// The unit of `ioccsz` and `iorcsz`.
    pub const CAPSULE_UNIT_BYTES: u32 = 16;
}

pub mod cmic {
    pub const MULTIPLE_PORTS: u8 = 0x01;
    pub const MULTIPLE_CONTROLLERS: u8 = 0x02;
    pub const ANA_REPORTING: u8 = 0x08;
}

pub mod ctratt {
    pub const HOST_ID_128_BITS: u32 = 0x01;
}

pub mod cntrltype {
    pub const IO: u8 = 1;
    pub const DISCOVERY: u8 = 2;
}

pub mod frmw {
    pub const FIRST_SLOT_READ_ONLY: u8 = 0x01;
    pub const ONE_SLOT: u8 = 1 << 1;
}

pub mod lpa {
    pub const HEALTH_PER_NAMESPACE: u8 = 0x01;
    pub const COMMAND_EFFECTS_LOG: u8 = 0x02;
    /// Get Log Page takes an offset, and a long length.
    pub const EXTENDED_DATA: u8 = 0x04;
}

pub mod anacap {
    pub const OPTIMIZED: u8 = 0x01;
    pub const NON_OPTIMIZED: u8 = 0x02;
    pub const INACCESSIBLE: u8 = 0x04;
    /// A namespace stays in its group while it is attached.
    pub const FIXED_GROUP_IDS: u8 = 0x40;
}

pub mod sqes {
    pub const ONLY_64_BYTES: u8 = 0x66;
}

pub mod cqes {
    pub const ONLY_16_BYTES: u8 = 0x44;
}

pub mod oncs {
    pub const COMPARE: u16 = 0x0001;
    pub const DATASET_MANAGEMENT: u16 = 0x0004;
    pub const WRITE_ZEROES: u16 = 0x0008;
    pub const RESERVATIONS: u16 = 0x0020;
    pub const COPY: u16 = 0x0100;
}

pub mod fuses {
    pub const COMPARE_AND_WRITE: u16 = 0x0001;
}

pub mod vwc {
    pub const PRESENT: u8 = 0x01;
    /// A Flush must name one namespace.
    pub const NO_FLUSH_OF_ALL_NAMESPACES: u8 = 0x04;
}

pub mod ocfs {
    pub const FORMAT_0: u16 = 0x0001;
}

pub mod sgls {
    pub const SUPPORTED: u32 = 0x01;
    pub const KEYED_DATA_BLOCK: u32 = 0x04;
    /// An address may be an offset, which is how data in the capsule is described.
    pub const OFFSETS: u32 = 1 << 20;
    pub const TRANSPORT_DATA_BLOCK: u32 = 1 << 21;
}

/// NVMe 1.4, 5.15.2.1, "Identify Namespace data structure". The limits of Copy are those of NVM Command Set 1.0.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IdNamespace {
    /// The size, in blocks.
    pub nsze: U64,
    /// The capacity, in blocks.
    pub ncap: U64,
    /// The blocks in use.
    pub nuse: U64,
    /// Namespace features.
    pub nsfeat: u8,
    /// The number of LBA formats, less one.
    pub nlbaf: u8,
    /// The LBA format in use, in bits 3:0.
    pub flbas: u8,
    pub unused27: [u8; 3],
    /// Multipath and sharing capabilities.
    pub nmic: u8,
    /// Reservation capabilities.
    pub rescap: u8,
    pub unused32: u8,
    /// How deallocated blocks behave.
    pub dlfeat: u8,
    pub unused34: [u8; 4],
    /// The most blocks of a fused Compare and Write, less one.
    pub nacwu: U16,
    pub unused40: [u8; 8],
    /// The capacity, in bytes.
    pub nvmcap: U128,
    /// The preferred granularity and alignment of writes, in blocks less one.
    pub npwg: U16,
    pub npwa: U16,
    /// The same for deallocation.
    pub npdg: U16,
    pub npda: U16,
    /// The optimal size of writes, in blocks less one. It should be a multiple of `npwg`.
    pub nows: U16,
    /// The most blocks of one source range of a Copy.
    pub mssrl: U16,
    /// The most blocks of a whole Copy.
    pub mcl: U32,
    /// The most source ranges of a Copy, less one.
    pub msrc: u8,
    pub unused81: [u8; 11],
    pub anagrpid: U32,
    pub unused96: [u8; 3],
    /// Namespace attributes.
    pub nsattr: u8,
    pub unused100: [u8; 4],
    pub nguid: [u8; 16],
    pub eui64: [u8; 8],
    pub lbaf: [LbaFormat; 16],
    pub unused192: [u8; 3904],
}
const _: () = assert!(size_of::<IdNamespace>() == IDENTIFY_BYTES);
const _: () = assert!(offset_of!(IdNamespace, nmic) == 30);
const _: () = assert!(offset_of!(IdNamespace, nacwu) == 38);
const _: () = assert!(offset_of!(IdNamespace, npwg) == 64);
const _: () = assert!(offset_of!(IdNamespace, mssrl) == 74);
const _: () = assert!(offset_of!(IdNamespace, anagrpid) == 92);
const _: () = assert!(offset_of!(IdNamespace, nsattr) == 99);
const _: () = assert!(offset_of!(IdNamespace, lbaf) == 128);

impl IdNamespace {
    pub fn format_in_use(&self) -> LbaFormat {
        self.lbaf[usize::from(self.flbas & 0x0f)]
    }
}

pub mod nsfeat {
    /// `nacwu` and the other atomic sizes are given.
    pub const NSABP: u8 = 0x02;
    /// `npwg` and the other preferred sizes are given.
    pub const OPTPERF: u8 = 0x10;
}

pub mod nmic {
    pub const SHARED: u8 = 0x01;
}

pub mod rescap {
    pub const PERSIST_THROUGH_POWER_LOSS: u8 = 0x01;
    pub const ALL_SIX_TYPES: u8 = 0x7e;
    /// IEKEY means what it has since NVMe 1.3.
    pub const IGNORE_EXISTING_KEY: u8 = 0x80;
}

pub mod dlfeat {
    pub const READS_ZEROES: u8 = 0x01;
    pub const WRITE_ZEROES_DEALLOCATES: u8 = 0x08;
}

pub mod nsattr {
    pub const WRITE_PROTECTED: u8 = 0x01;
}

/// NVMe 1.4, 5.15.2.1, "Identify Namespace data structure".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LbaFormat {
    /// The bytes of metadata for each block.
    pub ms: U16,
    /// The block size, as a power of two.
    pub lbads: u8,
    /// Relative performance.
    pub rp: u8,
}
const _: () = assert!(size_of::<LbaFormat>() == 4);

/// The identifier itself follows this. NVMe 1.4, 5.15.2.4, "Namespace Identification Descriptor list".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NamespaceDescriptor {
    /// The identifier's type.
    pub nidt: u8,
    /// The identifier's length.
    pub nidl: u8,
    pub unused2: [u8; 2],
}
const _: () = assert!(size_of::<NamespaceDescriptor>() == 4);

impl NamespaceDescriptor {
    pub const EUI64: Self = Self { nidt: 1, nidl: 8, unused2: [0; 2] };
    pub const NGUID: Self = Self { nidt: 2, nidl: 16, unused2: [0; 2] };
    pub const UUID: Self = Self { nidt: 3, nidl: 16, unused2: [0; 2] };
}

/// The active namespaces, and also the Changed Namespace List log page. NVMe 1.4, "Namespace List".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NamespaceList {
    /// In ascending order, with zeroes behind the last.
    pub nsids: [U32; 1024],
}
const _: () = assert!(size_of::<NamespaceList>() == IDENTIFY_BYTES);

impl NamespaceList {
    pub const CAPACITY: usize = IDENTIFY_BYTES / size_of::<U32>();

    /// Takes as many as fit.
    pub fn new(nsids: impl IntoIterator<Item = u32>) -> Self {
        let mut list = Self::new_zeroed();
        for (entry, nsid) in list.nsids.iter_mut().zip(nsids) {
            entry.set(nsid);
        }
        list
    }
}
