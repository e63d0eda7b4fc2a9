//! The methods that act on the running target and leave its config as it is.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::queries::ConnectionId;
use super::{Methods, Result};
use crate::rpc::RpcError;

pub(super) fn drop_connection(methods: &Methods, connection: ConnectionId) -> Result<ConnectionId> {
    if methods.handle.drop_connection(connection.id)? { Ok(connection) } else { Err(connection.not_found()) }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ReopenVolume {
    /// The volume's name.
    name: String,
    /// Go ahead even if data may be lost, or the device may be another disk.
    #[serde(default)]
    force: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Reopened {
    name: String,
}

pub(super) fn reopen_volume(methods: &Methods, ReopenVolume { name, force }: ReopenVolume) -> Result<Reopened> {
    methods.manager.reopen_volume(&name, force)?;
    Ok(Reopened { name })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct SetLogLevel {
    /// `error`, `warn`, `info` or `debug`, until the next start. Without it, nothing is changed.
    level: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct LogLevel {
    /// The one that is now in force.
    level: String,
}

pub(super) fn log_level(methods: &Methods, SetLogLevel { level }: SetLogLevel) -> Result<LogLevel> {
    let level = level.map(|level| level.parse()).transpose();
    let level = level.map_err(|_| RpcError::invalid_params("the level is error, warn, info or debug"))?;
    Ok(LogLevel { level: methods.log.set_level(level) })
}
