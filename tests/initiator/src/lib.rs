//! A scriptable, blocking iSCSI initiator for tests and benchmarks (RFC 7143, error recovery level 0).
//!
//! It shares no code with the target, so that one misreading of the protocol cannot hide on both sides.
//! A [`Session`] checks sequence numbers and negotiated limits on every PDU, and every wait has a deadline.
//! [`pdu`], [`cdb`], [`keys`], [`Sequence`] and [`Task`] do no I/O and can be used by themselves.
//!
//! ```no_run
//! # use tiderace_test_initiator::{Command, Login, cdb};
//! # fn main() -> tiderace_test_initiator::Result<()> {
//! let mut session = Login::normal("iqn.2026-12.local.test:host", "iqn.2026-12.local.tiderace:disk0")
//!     .key("ImmediateData", "No")
//!     .connect(([127, 0, 0, 1], 3260).into())?;
//! session.clear_attention(0)?;
//! let block = session.run(Command::read(0, cdb::read10(0, 1), 512))?.good()?;
//! session.logout()
//! # }
//! ```

pub mod cdb;
mod command;
mod error;
pub mod keys;
mod login;
pub mod pdu;
mod sequence;
mod session;
mod task;
mod wire;

pub use command::{Attribute, Command, Residual, Response, Sense, status};
pub use error::{Error, Result};
pub use login::Login;
pub use sequence::Sequence;
pub use session::{Discovered, Session, Tag};
pub use task::Task;
pub use wire::{Digests, TcpWire, Wire};

/// The deadline of each wait. It catches hangs, and is far above what a loaded machine needs.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
