//! iSCSI (RFC 7143) at error recovery level 0, with TCP and iSER (RFC 7145) as its two data movers.
//!
//! A connection has two halves. Its [`Session`] runs on a data core, and does all that a command needs. Its [`Login`]
//! runs on the control core, which alone knows the configuration: the session passes login and text requests on as a
//! [`Request`], and gets a [`Reply`]. Neither half does I/O or reads a clock.
//!
//! Each module uses only those in the rows below its own:
//!
//! | Modules | Their job |
//! |---|---|
//! | [`tcp`], [`iser`] | Framing: the two data movers |
//! | `login` | The half on the control core |
//! | `session` | The half on the data core |
//! | `message` | What the halves say to each other |
//! | `task` | SCSI commands, their write data, and task management |
//! | `mover`, `window`, `backlog`, `timers` | What a session needs of a data mover, its numbering, and its deadlines |
//! | `parameters` | The negotiated keys |
//! | [`pdu`], `text` | The wire formats |

mod backlog;
pub mod iser;
mod login;
mod message;
mod mover;
mod parameters;
pub mod pdu;
mod session;
mod task;
pub mod tcp;
mod text;
mod timers;
mod window;

pub use login::{Account, Admission, Credential, Directory, DiscoveredTarget, Login, Portal, Refusal, SessionId};
pub use message::{Negotiation, Reply, Request};
pub use parameters::Transport;
pub use session::{Resumed, Session, Settings};
pub use window::max_tasks;
