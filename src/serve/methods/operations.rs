//! The methods that act on the running target and leave its config as it is.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tiderace_config::text::printable_path;
use tiderace_engine::manage::FileState;

use super::queries::ConnectionId;
use super::{Methods, Result};
use crate::rpc::RpcError;
use crate::serve::upgrade::Upgraded;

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

#[derive(Deserialize, JsonSchema)]
pub(super) struct Upgrade {
    /// The absolute path of the new program. By default, the file that the running one was started from.
    program: Option<PathBuf>,
    /// Go ahead even if the config's file has edits that are not in force. They stay in the file.
    #[serde(default)]
    force: bool,
}

pub(super) fn upgrade(methods: &Methods, Upgrade { program, force }: Upgrade) -> Result<Upgraded> {
    if program.as_ref().is_some_and(|program| !program.is_absolute()) {
        return Err(RpcError::invalid_params("the \"program\" needs an absolute path"));
    }
    let edited = methods
        .manager
        .file()
        .filter(|_| matches!(methods.manager.file_state(), FileState::Edited))
        .map(printable_path);
    if let Some(file) = edited.as_ref().filter(|_| !force) {
        return Err(RpcError::needs_force(format!(
            "{file} has edits that are not in force, and an upgrade would not apply them; run `tiderace apply {file}` first, or add --force to upgrade without them"
        )));
    }
    let waiting = methods.manager.current().needs_restart.clone();
    let mut upgraded = methods.upgrades.upgrade(program.as_deref(), &waiting).map_err(RpcError::refused)?;
    upgraded.notes.extend(edited.map(|file| format!("{file} still has edits that are not in force")));
    Ok(upgraded)
}
