//! TLS 1.3 with the pre-shared keys of NVMe/TCP.
//!
//! OpenSSL makes the [`Handshake`], and is then dropped. What is left are two [`Secrets`], which go to the [`kernel`] or
//! to our own [`Records`]. Unlike OpenSSL's state, either can pass to another process. Only `kernel` touches a socket.

mod handshake;
pub mod kernel;
mod psk;
mod records;
mod session;
mod suite;

pub use handshake::{Established, Failure, Handshake, MAX_KEYS_TRIED};
pub use psk::Identity;
pub use records::{HEADER_BYTES, MAX_PLAINTEXT_BYTES, OVERHEAD_BYTES, RecordError, Records};
pub use suite::{Secrets, Suite};

#[cfg(test)]
mod tests;
