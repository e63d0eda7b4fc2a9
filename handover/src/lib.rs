//! The hand-over of an upgrade: what a running process tells its successor, and the socket that it goes through.
//!
//! The types here are a format that other releases read. They share nothing with the structs that the target works on,
//! so that those can change freely. Any change here needs a new [`FORMAT`], and a reader for the old one.
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | New | [`Hello`] | The formats that it reads. This message never changes |
//! | Old | [`Offer`] | The config, locks, listeners, volumes and jobs. The old process still serves |
//! | New | [`Answer::Prepared`] | Its cores run, and it has touched nothing |
//! | Old | [`Checkpoint`] | The connections, and all else that changes while hosts are served. They are paused |
//! | New | [`Answer::Serving`] | Once this has been sent, and not before, the new process owns everything |
//! | Old | [`Farewell`] | What it still had: the RDMA ports, and the clients of the control socket |
//! | New | [`Answer::Listening`] | It has the RDMA ports |

mod descriptors;
mod format;
mod link;

pub use uuid::Uuid;

pub use self::descriptors::{Descriptor, Enclosed, Received};
pub use self::format::*;
pub use self::link::{Link, LinkError};

/// The one that this release writes.
pub const FORMAT: u32 = 1;
/// Those that it reads.
pub const READABLE_FORMATS: [u32; 1] = [1];

/// Reads one message. An error says what is wrong with it.
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_slice(bytes).map_err(|error| error.to_string())
}

pub fn encode(message: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("every key is a string or a number, and no field can fail")
}
