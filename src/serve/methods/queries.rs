//! The methods that only look.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use tiderace_config::Config;
use tiderace_engine::jobs::{JobState, JobStatus};
use tiderace_engine::manage::FileState;
use tiderace_engine::status::{AtMost, Connection, ConnectionDetail, Gateway, Status, Target, Volume};

use super::params::NoParams;
use super::{Methods, Result};
use crate::rpc::{ErrorCode, RpcError};

#[derive(Deserialize, JsonSchema)]
pub(super) struct StatusParams {
    /// Shortens the lists. Items that need attention are the last to be left out.
    at_most: Option<AtMost>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Status")]
pub(super) struct StatusAnswer {
    #[serde(flatten)]
    status: Arc<Status>,
    /// Those that are running.
    jobs: Vec<JobStatus>,
    config: ConfigStatus,
    state_dir: String,
    /// The file that it was started from, which an upgrade runs by default.
    program: String,
}

#[derive(Serialize, JsonSchema)]
struct ConfigStatus {
    file: Option<String>,
    generation: u64,
    #[serde(flatten)]
    file_state: FileState,
    needs_restart: Vec<String>,
}

pub(super) fn status(methods: &Methods, StatusParams { at_most }: StatusParams) -> Result<StatusAnswer> {
    let file_state = methods.manager.file_state();
    let current = methods.manager.current();
    let config = ConfigStatus {
        file: file_name(methods),
        generation: current.generation,
        file_state,
        needs_restart: current.needs_restart.clone(),
    };
    let state_dir = methods.state_dir.to_string_lossy().into_owned();
    let program = methods.upgrades.origin.program.to_string_lossy().into_owned();
    let jobs = methods.jobs.list().into_iter().filter(|job| job.state == JobState::Running).collect();
    Ok(StatusAnswer { status: methods.handle.status(at_most.unwrap_or_default())?, jobs, config, state_dir, program })
}

fn file_name(methods: &Methods) -> Option<String> {
    methods.manager.file().map(|path| path.to_string_lossy().into_owned())
}

// One list of a status, which is not copied, as other clients may share it.
#[derive(JsonSchema)]
#[schemars(with = "Vec<T>", bound = "T: JsonSchema")]
pub(super) struct StatusList<T>(Arc<Status>, fn(&Status) -> &[T]);

impl<T: Serialize> Serialize for StatusList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let Self(status, list) = self;
        list(status).serialize(serializer)
    }
}

pub(super) fn gateways(methods: &Methods, _: NoParams) -> Result<Vec<Gateway>> {
    Ok(methods.handle.gateways())
}

pub(super) fn volumes(methods: &Methods, _: NoParams) -> Result<StatusList<Volume>> {
    Ok(StatusList(methods.handle.status(AtMost { volumes: usize::MAX, ..AtMost::NONE })?, |it| &it.volumes))
}

pub(super) fn targets(methods: &Methods, _: NoParams) -> Result<StatusList<Target>> {
    Ok(StatusList(methods.handle.status(AtMost { volumes: 0, connections: 0, ..AtMost::ALL })?, |it| &it.targets))
}

pub(super) fn connections(methods: &Methods, _: NoParams) -> Result<StatusList<Connection>> {
    Ok(StatusList(methods.handle.status(AtMost { connections: usize::MAX, ..AtMost::NONE })?, |it| &it.connections))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Port {
    name: String,
    /// The URLs of its listeners.
    listen: Vec<String>,
    drain: bool,
}

pub(super) fn ports(methods: &Methods, _: NoParams) -> Result<Vec<Port>> {
    let current = methods.manager.current();
    let ports = current.config.ports.iter();
    Ok(ports.map(|it| Port { name: it.name.clone(), listen: texts(&it.listeners), drain: it.drain }).collect())
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

#[derive(Serialize, JsonSchema)]
struct Host<'a> {
    name: &'a str,
    /// Its initiator names, or null for any.
    names: Option<&'a [String]>,
    /// The subnets that it may come from, or null for any.
    from: Option<Vec<String>>,
    authenticates: bool,
    drain: bool,
}

// Turns each host into JSON only as it is sent.
#[derive(JsonSchema)]
#[schemars(with = "Vec<Host<'static>>")]
pub(super) struct HostList(Arc<Config>);

impl Serialize for HostList {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.hosts.iter().map(|tiderace_config::Host { name, rule }| Host {
            name,
            names: rule.names.as_deref(),
            from: rule.subnets.as_deref().map(texts),
            authenticates: rule.secrets.is_some(),
            drain: rule.drain,
        }))
    }
}

pub(super) fn hosts(methods: &Methods, _: NoParams) -> Result<HostList> {
    Ok(HostList(methods.manager.current().config.clone()))
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub(super) struct ConnectionId {
    /// The connection, as `connection.list` gives it.
    pub id: u64,
}

impl ConnectionId {
    pub fn not_found(&self) -> RpcError {
        RpcError::new(
            ErrorCode::NotFound,
            format!("there is no connection {}; see `tiderace connection list`", self.id),
        )
    }
}

pub(super) fn connection(methods: &Methods, connection: ConnectionId) -> Result<ConnectionDetail> {
    methods.handle.connection(connection.id)?.ok_or_else(|| connection.not_found())
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ConfigInForce {
    generation: u64,
    file: Option<String>,
    /// In TOML.
    text: String,
    /// What the text asks for that only a restart brings.
    needs_restart: Vec<String>,
}

pub(super) fn config(methods: &Methods, _: NoParams) -> Result<ConfigInForce> {
    let current = methods.manager.current();
    Ok(ConfigInForce {
        generation: current.generation,
        file: file_name(methods),
        text: current.text.clone(),
        needs_restart: current.needs_restart.clone(),
    })
}
