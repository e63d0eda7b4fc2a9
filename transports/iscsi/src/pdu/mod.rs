//! The basic header segment of each PDU that we use (RFC 7143, section 11).
//!
//! A PDU arrives as a [`Header`]. Its opcode says which struct to [`Header::view`] it as.

mod header;
mod login;
mod scsi;
mod session;

pub use header::*;
pub use login::*;
pub use scsi::*;
pub use session::*;
