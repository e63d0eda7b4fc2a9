//! From a method and its parameters to its result. docs/rpc.md describes each.
//!
//! A method is a row in `table.rs` and a function. The doc comments of its parameters and of its result are published
//! in the OpenRPC document.

mod changes;
mod jobs;
mod method;
mod openrpc;
mod operations;
mod params;
mod pools;
mod queries;
mod table;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use serde_json::Value;
use tiderace_engine::jobs::Jobs;
use tiderace_engine::manage::Manager;
use tiderace_engine::{CallError, CallErrorKind, Handle};

pub use self::openrpc::openrpc_document;
use self::table::TABLE;
use super::upgrade::Upgrades;
use crate::logging::Log;
use crate::rpc::{self, Answer, ErrorCode, RpcError};

type Result<T> = std::result::Result<T, RpcError>;

impl From<CallError> for RpcError {
    fn from(CallError { kind, message }: CallError) -> Self {
        match kind {
            CallErrorKind::Unavailable => Self::internal(&message),
            CallErrorKind::Refused => Self::refused(message),
            CallErrorKind::NeedsForce => Self::needs_force(message),
            CallErrorKind::Stale => Self::stale(message),
            CallErrorKind::Unfinished => Self::unfinished(&message),
            CallErrorKind::Exists => Self::new(ErrorCode::Exists, message),
            CallErrorKind::NotFound => Self::new(ErrorCode::NotFound, message),
            CallErrorKind::InUse => Self::new(ErrorCode::InUse, message),
            CallErrorKind::NoSpace => Self::new(ErrorCode::NoSpace, message),
            CallErrorKind::Cancelled => Self::new(ErrorCode::Cancelled, message),
        }
    }
}

pub(super) struct Methods {
    pub handle: Handle,
    pub manager: Manager,
    pub jobs: Jobs,
    pub upgrades: Arc<Upgrades>,
    pub removed: changes::Removed,
    /// How many calls are waiting long for a job.
    pub long_waits: AtomicUsize,
    /// Absolute.
    pub state_dir: PathBuf,
    pub log: Log,
}

impl Methods {
    pub fn call(&self, name: &str, params: Option<&Value>) -> Result<Answer> {
        let method = TABLE.iter().find(|method| method.name == name);
        let is_replaced = || self.upgrades.engine.has_handed_over();
        if !is_replaced() {
            match method.ok_or_else(|| RpcError::method_not_found(name))?.call(self, params) {
                // It has waited for an upgrade, and has changed nothing.
                Err(_) if is_replaced() => {}
                outcome => return outcome,
            }
        }
        self.ask_successor(name, params)
    }

    /// For a call that had reached this process before an upgrade ended.
    fn ask_successor(&self, name: &str, params: Option<&Value>) -> Result<Answer> {
        self.upgrades.await_successor().map_err(|why| RpcError::refused(why.to_owned()))?;
        match rpc::call_patiently(&self.upgrades.daemon.socket, name, params.cloned()) {
            Ok(result) => Ok(Answer::new(result)),
            Err(rpc::CallError::Refused(error)) => Err(error),
            Err(error) => Err(RpcError::internal(&error.to_string())),
        }
    }
}
