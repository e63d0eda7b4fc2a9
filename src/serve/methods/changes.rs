//! The methods that change the config.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tiderace_config::edit::{Document, EditError, Kind};
use tiderace_config::{format_size, parse_size};
use tiderace_engine::jobs::{self, JobResult};
use tiderace_engine::manage::{Change, Options, Outcome};

use super::jobs::{JobAnswer, JobParams};
use super::{Methods, Result};
use crate::rpc::RpcError;

/// The names that calls have lately removed. With these, a repeated removal is told from a misspelt one.
#[derive(Clone, Default)]
pub(crate) struct Removed(Arc<Mutex<VecDeque<(Kind, String)>>>);

impl Removed {
    const KEPT: usize = 8192;

    fn remove(&self, document: &mut Document, kind: Kind, name: &str) -> std::result::Result<(), EditError> {
        let mut removed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = (kind, name.to_ascii_lowercase());
        match document.remove(kind, name) {
            Err(EditError::AlreadyGone(text)) if !removed.contains(&entry) => Err(EditError::NotFound(text)),
            Ok(()) => {
                removed.truncate(Self::KEPT - 1);
                removed.push_front(entry);
                Ok(())
            }
            other => other,
        }
    }
}

impl Methods {
    fn remove(&self, kind: Kind, name: String, options: Options) -> Result<Outcome> {
        let removed = self.removed.clone();
        self.edit(options, move |document| removed.remove(document, kind, &name))
    }

    pub(super) fn edit(
        &self,
        options: Options,
        edit: impl FnOnce(&mut Document) -> std::result::Result<(), EditError> + Send + 'static,
    ) -> Result<Outcome> {
        Ok(self.manager.change(Change::Edit(Box::new(edit)), options)?)
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Apply {
    /// The config, in TOML.
    text: String,
    /// The folder that the text's relative paths start from.
    folder: Option<PathBuf>,
}

pub(super) fn apply(methods: &Methods, Apply { text, folder }: Apply, options: Options) -> Result<Outcome> {
    Ok(methods.manager.change(Change::Text(text, folder), options)?)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct AddVolume {
    /// The new volume's name.
    name: String,
    /// The keys of its table in the config.
    #[serde(default)]
    settings: Map<String, Value>,
    /// A target to add it to.
    target: Option<String>,
    /// Its LUN in `target`. By default, one that no disk has had there.
    lun: Option<u16>,
    /// The snapshot to clone, as `VOLUME@NAME`. The clone is in its pool, unless `settings` has a `pool`.
    from: Option<String>,
    /// For a volume in a pool: answer with the job's id as soon as the call has been checked.
    #[serde(default)]
    no_wait: bool,
    /// For a clone: the most to copy in a second, such as `100MiB/s`.
    rate: Option<String>,
}

pub(super) fn add_volume(methods: &Methods, params: AddVolume, options: Options) -> Result<JobAnswer> {
    let AddVolume { name, settings, target, lun, from, no_wait, rate } = params;
    if lun.is_some() && target.is_none() {
        return Err(RpcError::invalid_params("the parameter \"lun\" needs a \"target\""));
    }
    let is_in_pool = from.is_some() || settings.get("pool").is_some_and(Value::is_string);
    let bytes_per_second = JobParams { no_wait, rate }.bytes_per_second()?;
    let add = jobs::AddVolume { name, settings, from, bytes_per_second, lun: target.map(|target| (target, lun)) };
    if is_in_pool {
        return methods.follow(methods.jobs.add_volume(add, options), no_wait);
    }
    let edit = methods.jobs.edit_to_add(&add);
    methods.edit(options, move |document| edit(document)).map(ended)
}

fn ended(outcome: Outcome) -> JobAnswer {
    JobAnswer::Ended(JobResult::Change(outcome))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ResizeVolume {
    /// The volume's name.
    name: String,
    /// In bytes, or with a unit, as in `2TiB`.
    #[schemars(extend("type" = ["integer", "string"]))]
    size: Value,
}

pub(super) fn resize_volume(methods: &Methods, params: ResizeVolume, options: Options) -> Result<JobAnswer> {
    let ResizeVolume { name, size } = params;
    let bytes = size.as_u64().or_else(|| parse_size(size.as_str()?.trim()).ok());
    let volume = methods.handle.volume(&name)?;
    // For an offline one this is how a shorter file is accepted.
    let volume = volume.filter(|volume| volume.state != "offline");
    if let Some(volume) = volume.as_ref().filter(|volume| bytes.is_some_and(|bytes| bytes < volume.bytes)) {
        let size = format_size(volume.bytes);
        return Err(RpcError::refused(format!("volume {name} has {size}, and cannot shrink; give a larger size")));
    }
    let its_name = name.clone();
    let edit = move |document: &mut Document| document.resize(&its_name, &size);
    match bytes.filter(|_| volume.is_some_and(|volume| volume.pool.is_some())) {
        Some(bytes) => methods.follow(methods.jobs.grow_volume(&name, bytes, Arc::new(edit), options), false),
        None => methods.edit(options, edit).map(ended),
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RemoveVolume {
    /// The volume's name.
    name: String,
    /// Also delete its data from its pool.
    #[serde(default)]
    delete: bool,
}

pub(super) fn remove_volume(methods: &Methods, params: RemoveVolume, options: Options) -> Result<JobAnswer> {
    let RemoveVolume { name, delete } = params;
    if name.contains('@') {
        return Err(RpcError::refused(format!(
            "{name} is a snapshot; use `tiderace lun remove` or `tiderace snapshot remove`"
        )));
    }
    if delete {
        return methods.follow(methods.jobs.delete_volume(&name, options), false);
    }
    let pool = methods.manager.current().config.volume(&name).and_then(|it| it.pool().map(str::to_owned));
    let note = pool
        .map(|pool| format!("its data stays in pool {pool}; `tiderace volume remove {name} --delete` deletes that"));
    let mut outcome = methods.remove(Kind::Volume, name, options)?;
    outcome.notes.extend(note);
    Ok(ended(outcome))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct AddLun {
    /// The target's name.
    target: String,
    /// A volume, or a snapshot as `VOLUME@NAME`.
    volume: String,
    /// By default, one that no disk has had in that target.
    lun: Option<u16>,
}

pub(super) fn add_lun(methods: &Methods, AddLun { target, volume, lun }: AddLun, options: Options) -> Result<Outcome> {
    let handle = methods.handle.clone();
    methods.edit(options, move |document| {
        let unused = handle.unused_lun(&target).map_err(|error| EditError::Invalid(error.message))?;
        document.add_lun(&target, &volume, lun, unused).map(drop)
    })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RemoveLun {
    /// The target's name.
    target: String,
    /// Only LUNs of this volume or snapshot.
    volume: Option<String>,
    /// Only the LUN with this number.
    lun: Option<u16>,
}

pub(super) fn remove_lun(
    methods: &Methods,
    RemoveLun { target, volume, lun }: RemoveLun,
    options: Options,
) -> Result<Outcome> {
    if volume.is_none() && lun.is_none() {
        return Err(RpcError::invalid_params("give a \"volume\", a \"lun\" or both"));
    }
    methods.edit(options, move |document| document.remove_lun(&target, volume.as_deref(), lun))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct AddHost {
    /// The new host's name.
    name: String,
    /// The keys of its table in the config.
    #[serde(default)]
    settings: Map<String, Value>,
    /// A target that is to admit it.
    target: Option<String>,
}

pub(super) fn add_host(methods: &Methods, params: AddHost, options: Options) -> Result<Outcome> {
    let AddHost { name, settings, target } = params;
    methods.edit(options, move |document| {
        let is_new = document.add(Kind::Host, &name, &settings)?;
        match target {
            Some(target) if document.admit(&target, &name)? && !is_new => Err(EditError::exists(Kind::Host, &name)),
            _ => Ok(()),
        }
    })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct AddPort {
    /// The new port's name.
    name: String,
    /// The keys of its table in the config.
    #[serde(default)]
    settings: Map<String, Value>,
    /// In a group: the gateway that listens there. One that is new is added.
    gateway: Option<String>,
}

pub(super) fn add_port(
    methods: &Methods,
    AddPort { name, settings, gateway }: AddPort,
    options: Options,
) -> Result<Outcome> {
    methods.edit(options, move |document| {
        document.add(Kind::Port, &name, &settings)?;
        gateway.map_or(Ok(()), |gateway| document.give_port(&gateway, &name))
    })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Add {
    /// The name that it is to have.
    name: String,
    /// The keys of its table in the config.
    #[serde(default)]
    settings: Map<String, Value>,
}

pub(super) fn add(kind: Kind) -> impl Fn(&Methods, Add, Options) -> Result<Outcome> {
    move |methods, Add { name, settings }, options| {
        methods.edit(options, move |it| it.add(kind, &name, &settings).map(drop))
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Drain {
    /// Its name in the config.
    name: String,
    /// End the drain.
    #[serde(default)]
    undo: bool,
}

pub(super) fn drain(kind: Kind) -> impl Fn(&Methods, Drain, Options) -> Result<Outcome> {
    move |methods, Drain { name, undo }, options| methods.edit(options, move |it| it.drain(kind, &name, !undo))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Remove {
    /// Its name in the config.
    name: String,
}

pub(super) fn remove(kind: Kind) -> impl Fn(&Methods, Remove, Options) -> Result<Outcome> {
    move |methods, Remove { name }, options| methods.remove(kind, name, options)
}
