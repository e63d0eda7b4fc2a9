//! The messages of in-band authentication with DH-HMAC-CHAP.

use std::mem::offset_of;

use zerocopy::byteorder::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Diffie-Hellman group identifiers.
pub mod group {
    pub const NULL: u8 = 0;
    pub const FFDHE_2048: u8 = 1;
}

/// The first two bytes of every message. NVMe 2.0, "Common Authentication Messages" and 8.13.5.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MessageKind {
    /// 0 for the messages that all protocols share, and 1 for those of DH-HMAC-CHAP.
    pub auth_type: u8,
    pub auth_id: u8,
}
const _: () = assert!(size_of::<MessageKind>() == 2);

impl MessageKind {
    // From the host.
    pub const NEGOTIATE: Self = Self { auth_type: 0, auth_id: 0x00 };
    pub const REPLY: Self = Self { auth_type: 1, auth_id: 0x02 };
    pub const SUCCESS2: Self = Self { auth_type: 1, auth_id: 0x04 };
    pub const FAILURE2: Self = Self { auth_type: 0, auth_id: 0xf0 };

    // From the controller.
    pub const CHALLENGE: Self = Self { auth_type: 1, auth_id: 0x01 };
    pub const SUCCESS1: Self = Self { auth_type: 1, auth_id: 0x03 };
    pub const FAILURE1: Self = Self { auth_type: 0, auth_id: 0xf1 };
}

/// How every message starts. NVMe 2.0, "Common Authentication Messages" and 8.13.5.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MessageHeader {
    pub kind: MessageKind,
    pub unused2: [u8; 2],
    /// The transaction identifier.
    pub t_id: U16,
}
const _: () = assert!(size_of::<MessageHeader>() == 6);

/// The [`ProtocolDescriptor`]s follow this. NVMe 2.0, "AUTH_Negotiate Message".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NegotiateMessage {
    pub header: MessageHeader,
    /// Secure channel concatenation. Zero is none.
    pub sc_c: u8,
    /// The number of protocol descriptors.
    pub napd: u8,
}
const _: () = assert!(size_of::<NegotiateMessage>() == 8);

/// What the host offers. NVMe 2.0, 8.13.5, "DH-HMAC-CHAP Authentication Protocol Descriptor".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProtocolDescriptor {
    pub auth_id: u8,
    pub unused1: u8,
    /// The number of hash identifiers.
    pub halen: u8,
    /// The number of group identifiers.
    pub dhlen: u8,
    pub hash_ids: [u8; 30],
    pub group_ids: [u8; 30],
}
const _: () = assert!(size_of::<ProtocolDescriptor>() == 64);
const _: () = assert!(offset_of!(ProtocolDescriptor, group_ids) == 34);

impl ProtocolDescriptor {
    pub const DHCHAP: u8 = 1;

    pub fn hashes(&self) -> &[u8] {
        self.hash_ids.get(..usize::from(self.halen)).unwrap_or(self.hash_ids.as_slice())
    }

    pub fn groups(&self) -> &[u8] {
        self.group_ids.get(..usize::from(self.dhlen)).unwrap_or(self.group_ids.as_slice())
    }
}

/// The challenge and the controller's Diffie-Hellman value follow this.
/// NVMe 2.0, 8.13.5.3, "DH-HMAC-CHAP_Challenge Message".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChallengeMessage {
    pub header: MessageHeader,
    /// The length of the hash, and so of each challenge and response.
    pub hl: u8,
    pub unused7: u8,
    pub hash_id: u8,
    /// The Diffie-Hellman group.
    pub dhgid: u8,
    /// The length of the Diffie-Hellman value.
    pub dhvlen: U16,
    pub seqnum: U32,
}
const _: () = assert!(size_of::<ChallengeMessage>() == 16);

/// The host's response, challenge and Diffie-Hellman value follow this.
/// NVMe 2.0, 8.13.5.4, "DH-HMAC-CHAP_Reply Message".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyMessage {
    pub header: MessageHeader,
    pub hl: u8,
    pub unused7: u8,
    /// Bit 0 says that the challenge is valid: the host wants the controller to authenticate too.
    pub cvalid: u8,
    pub unused9: u8,
    pub dhvlen: U16,
    pub seqnum: U32,
}
const _: () = assert!(size_of::<ReplyMessage>() == 16);

impl ReplyMessage {
    pub fn has_challenge(&self) -> bool {
        self.cvalid & 0x01 != 0
    }
}

/// The controller's response follows this. NVMe 2.0, 8.13.5, "DH-HMAC-CHAP_Success1 Message".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Success1Message {
    pub header: MessageHeader,
    pub hl: u8,
    pub unused7: u8,
    /// Whether the response is valid.
    pub rvalid: u8,
    pub unused9: [u8; 7],
}
const _: () = assert!(size_of::<Success1Message>() == 16);

/// NVMe 2.0, "AUTH_Failure Messages".
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FailureMessage {
    pub header: MessageHeader,
    /// The reason code.
    pub rcode: u8,
    /// One of [`explanation`].
    pub rcodeex: u8,
}
const _: () = assert!(size_of::<FailureMessage>() == 8);

impl FailureMessage {
    /// The only reason code.
    pub const AUTHENTICATION_FAILURE: u8 = 1;
}

/// Reason code explanations.
pub mod explanation {
    pub const FAILED: u8 = 1;
    pub const PROTOCOL_NOT_USABLE: u8 = 2;
    pub const CONCATENATION_MISMATCH: u8 = 3;
    pub const HASH_NOT_USABLE: u8 = 4;
    pub const GROUP_NOT_USABLE: u8 = 5;
    pub const INCORRECT_PAYLOAD: u8 = 6;
    pub const INCORRECT_MESSAGE: u8 = 7;
}
