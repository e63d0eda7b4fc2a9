//! From a method and its parameters to its result. docs/rpc.md describes each.
//!
//! A method is a row in `table.rs` and a function. The doc comments of its parameters and of its result are published
//! in the OpenRPC document.

mod changes;
mod method;
mod openrpc;
mod operations;
mod params;
mod queries;
mod table;

use std::path::PathBuf;

use serde_json::Value;
use tiderace_engine::manage::Manager;
use tiderace_engine::{CallError, CallErrorKind, Handle};

pub use self::openrpc::openrpc_document;
use self::table::TABLE;
use crate::logging::Log;
use crate::rpc::{Answer, RpcError};

type Result<T> = std::result::Result<T, RpcError>;

impl From<CallError> for RpcError {
    fn from(CallError { kind, message }: CallError) -> Self {
        match kind {
            CallErrorKind::Unavailable => Self::internal(&message),
            CallErrorKind::Refused => Self::refused(message),
            CallErrorKind::NeedsForce => Self::needs_force(message),
            CallErrorKind::Stale => Self::stale(message),
            CallErrorKind::Unfinished => Self::unfinished(&message),
        }
    }
}

pub(super) struct Methods {
    pub handle: Handle,
    pub manager: Manager,
    /// Absolute.
    pub state_dir: PathBuf,
    pub log: Log,
}

impl Methods {
    pub fn call(&self, name: &str, params: Option<&Value>) -> Result<Answer> {
        let method = TABLE.iter().find(|method| method.name == name);
        method.ok_or_else(|| RpcError::method_not_found(name))?.call(self, params)
    }
}
