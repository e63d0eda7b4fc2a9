//! iSCSI (RFC 7143) at error recovery level 0, with TCP and iSER (RFC 7145) as its two data movers.
//!
//! A connection has two halves. Its [`Session`] runs on a data core, and does all that a command needs. Its [`Login`]
//! runs on the control core, which alone knows the configuration: the session passes login and text requests on as a
//! [`Request`], and gets a [`Reply`]. Neither half does I/O or reads a clock.

pub mod iser;
mod login;
mod message;
mod mover;
mod pdu;
mod session;
pub mod tcp;

pub use login::{Account, Admission, Advert, Credential, Directory, Login, Portal, Refusal, SessionId};
pub use message::{Negotiation, Reply, Request};
pub use session::{Session, Settings, max_tasks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Iser,
}
