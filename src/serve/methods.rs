//! From a method and its parameters to its result. docs/rpc.md describes each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};
use tiderace_config::edit::Kind;
use tiderace_config::{self as config, Config, Host, Port};
use tiderace_engine::manage::{Change, Edit, FileState, Manager, Options};
use tiderace_engine::status::{AtMost, Status};
use tiderace_engine::{CallError, CallErrorKind, Handle};

use crate::logging::Log;
use crate::rpc::{Answer, RpcError};

type Result<T> = std::result::Result<T, RpcError>;

/// Named parameters, which are taken out as they are used.
struct Params<'a>(BTreeMap<&'a str, &'a Value>);

impl Params<'_> {
    fn optional<T: for<'a> Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|error| RpcError::invalid_params(&format!("\"{name}\": {error}")))
    }

    fn required<T: for<'a> Deserialize<'a>>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| RpcError::invalid_params(&format!("the parameter \"{name}\" is missing")))
    }

    /// A misspelt `dry_run` must not be passed over.
    fn finish(self) -> Result<()> {
        let unknown = self.0.keys().next().map(|name| format!("this method has no parameter \"{name}\""));
        unknown.map_or(Ok(()), |message| Err(RpcError::invalid_params(&message)))
    }
}

#[derive(Serialize)]
struct StatusAnswer {
    #[serde(flatten)]
    status: Arc<Status>,
    config: ConfigStatus,
    state_dir: String,
}

#[derive(Serialize)]
struct ConfigStatus {
    file: Option<String>,
    generation: u64,
    #[serde(flatten)]
    file_state: FileState,
    needs_restart: Vec<String>,
}

/// Turns each host into JSON only as it is sent.
struct HostList(Arc<Config>);

impl Serialize for HostList {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.hosts.iter().map(|Host { name, rule }| {
            let from = rule.subnets.as_ref().map(|all| Vec::from_iter(all.iter().map(ToString::to_string)));
            json!({ "name": name, "names": rule.names, "from": from, "authenticates": rule.secrets.is_some(), "drain": rule.drain })
        }))
    }
}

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
    pub fn call(&self, method: &str, params: Option<&Value>) -> Result<Answer> {
        let mut params = match params {
            Some(Value::Object(named)) => Params(named.iter().map(|(name, value)| (name.as_str(), value)).collect()),
            Some(Value::Array(listed)) if !listed.is_empty() && method != "status" => {
                return Err(RpcError::invalid_params("give the parameters by name, in an object"));
            }
            _ => Params(BTreeMap::new()),
        };
        let (object, verb) = method.split_once('.').unwrap_or((method, ""));
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == object);
        let no_such = |id| RpcError::refused(format!("there is no connection {id}; see `tiderace connection list`"));
        let change = match (object, verb, kind) {
            ("status", "", _) => return self.status(params.optional("at_most")?.unwrap_or_default()),
            (_, "list", Some(kind)) => return self.list(kind),
            ("connection", "list", _) => {
                let status = self.handle.status(AtMost { connections: usize::MAX, ..AtMost::NONE })?;
                return Ok(Answer::part(status, |it| &it.connections));
            }
            ("connection", "show", _) => {
                let id = params.required("id")?;
                return self.handle.connection(id)?.map(Answer::new).ok_or_else(|| no_such(id));
            }
            ("connection", "drop", _) => {
                let id = params.required("id")?;
                params.finish()?;
                if !self.handle.drop_connection(id)? {
                    return Err(no_such(id));
                }
                return Ok(Answer::new(json!({ "id": id })));
            }
            ("volume", "reopen", _) => {
                let name: String = params.required("name")?;
                let force = params.optional("force")?.unwrap_or(false);
                params.finish()?;
                self.manager.reopen_volume(&name, force)?;
                return Ok(Answer::new(json!({ "name": name })));
            }
            ("log", "level", _) => {
                let level = params.optional::<String>("level")?.map(|level| level.parse()).transpose();
                let level = level.map_err(|_| RpcError::invalid_params("the level is error, warn, info or debug"))?;
                params.finish()?;
                return Ok(Answer::new(json!({ "level": self.log.set_level(level) })));
            }
            ("config", "show", _) => {
                let current = self.manager.current();
                return Ok(Answer::new(
                    json!({ "generation": current.generation, "file": self.file_name(), "text": current.text, "needs_restart": current.needs_restart }),
                ));
            }
            ("config", "apply", _) => Change::Text(params.required("text")?, params.optional::<PathBuf>("folder")?),
            (_, "add" | "drain" | "remove", Some(kind)) | ("volume", "resize", Some(kind)) => {
                Change::Edit(self.edit(kind, verb, &mut params)?)
            }
            _ => return Err(RpcError::method_not_found(method)),
        };
        let options = Options {
            dry_run: params.optional("dry_run")?.unwrap_or(false),
            force: params.optional("force")?.unwrap_or(false),
            generation: params.optional("generation")?,
        };
        params.finish()?;
        Ok(Answer::new(self.manager.change(change, options)?))
    }

    fn file_name(&self) -> Option<String> {
        self.manager.file().map(|path| path.to_string_lossy().into_owned())
    }

    fn status(&self, at_most: AtMost) -> Result<Answer> {
        let file_state = self.manager.file_state();
        let current = self.manager.current();
        let config = ConfigStatus {
            file: self.file_name(),
            generation: current.generation,
            file_state,
            needs_restart: current.needs_restart.clone(),
        };
        let state_dir = self.state_dir.to_string_lossy().into_owned();
        Ok(Answer::new(StatusAnswer { status: self.handle.status(at_most)?, config, state_dir }))
    }

    fn list(&self, kind: Kind) -> Result<Answer> {
        let port = |it: &Port| json!({ "name": it.name, "listen": Vec::from_iter(it.listeners.iter().map(ToString::to_string)), "drain": it.drain });
        Ok(match kind {
            Kind::Volume => {
                Answer::part(self.handle.status(AtMost { volumes: usize::MAX, ..AtMost::NONE })?, |it| &it.volumes)
            }
            Kind::Target => {
                Answer::part(self.handle.status(AtMost { volumes: 0, connections: 0, ..AtMost::ALL })?, |it| {
                    &it.targets
                })
            }
            Kind::Port => Answer::new(Value::from_iter(self.manager.current().config.ports.iter().map(port))),
            Kind::Host => Answer::new(HostList(self.manager.current().config.clone())),
        })
    }

    fn edit(&self, kind: Kind, verb: &str, params: &mut Params) -> Result<Edit> {
        let name: String = params.required("name")?;
        Ok(match verb {
            "add" => {
                let settings: Map<String, Value> = params.optional("settings")?.unwrap_or_default();
                let target: Option<String> =
                    if matches!(kind, Kind::Volume | Kind::Host) { params.optional("target")? } else { None };
                let lun = if kind == Kind::Volume && target.is_some() { params.optional("lun")? } else { None };
                let handle = self.handle.clone();
                Box::new(move |document| {
                    document.add(kind, &name, &settings)?;
                    match target {
                        None => Ok(()),
                        Some(target) if kind == Kind::Host => document.admit(&target, &name),
                        Some(target) => {
                            let unused = handle.unused_lun(&target).map_err(|error| error.to_string())?;
                            document.add_lun(&target, lun.or(unused), &name)
                        }
                    }
                })
            }
            "resize" => {
                let size: Value = params.required("size")?;
                let bytes = size.as_u64().or_else(|| config::parse_size(size.as_str()?.trim()).ok());
                let volume = self.handle.volume(&name)?;
                // For an offline one this is how a shorter file is accepted.
                let volume = volume.filter(|volume| volume.state != "offline");
                if let Some(volume) = volume.filter(|volume| bytes.is_some_and(|bytes| bytes < volume.bytes)) {
                    let size = config::format_size(volume.bytes);
                    return Err(RpcError::refused(format!(
                        "volume {name} has {size}, and cannot shrink; give a larger size"
                    )));
                }
                Box::new(move |document| document.resize(&name, &size))
            }
            "drain" => {
                let is_on = !params.optional("undo")?.unwrap_or(false);
                Box::new(move |document| document.drain(kind, &name, is_on))
            }
            _ => Box::new(move |document| document.remove(kind, &name)),
        })
    }
}
