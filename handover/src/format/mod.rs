//! The messages. Each refuses a field that it does not know, since that would be state which is lost.
//!
//! A field that ends in `_at_ns` counts from [`Offer::clock_start_ns`].

mod checkpoint;
mod iscsi;
mod jobs;
mod nvme;
mod offer;
mod tls;

use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::checkpoint::*;
pub use self::iscsi::*;
pub use self::jobs::*;
pub use self::nvme::*;
pub use self::offer::*;
pub use self::tls::*;
use crate::Descriptor;

/// The new process's first message. Every release reads it, so it may only gain fields that can be ignored.
#[derive(Debug, Deserialize, Serialize)]
pub struct Hello {
    pub version: String,
    pub pid: i32,
    pub formats: Vec<u32>,
}

/// The new process's further messages.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Answer {
    /// Sent each second while it prepares, which can take minutes.
    Working,
    Prepared {
        /// A line for each thing that the operator should know.
        notes: Vec<String>,
    },
    /// It ends after this.
    Refused {
        reason: String,
    },
    Serving,
    /// Answers [`Farewell::Released`]. The old process then closes its RDMA connections.
    Listening,
}

/// The old process's messages after [`Answer::Serving`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Farewell {
    /// Its RDMA listeners are closed, and the service manager has been told of the new process.
    Released,
    /// A connection to the control socket, between two calls.
    Client { socket: Descriptor },
}

/// Written in Base64.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &STANDARD))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

/// Thousands of volumes are written while hosts wait, and most of their fields have nothing to say.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
