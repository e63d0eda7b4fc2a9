//! The methods that change the config.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tiderace_config::edit::{Document, Kind};
use tiderace_config::{format_size, parse_size};
use tiderace_engine::manage::{Change, Options, Outcome};

use super::{Methods, Result};
use crate::rpc::RpcError;

impl Methods {
    pub(super) fn edit(
        &self,
        options: Options,
        edit: impl FnOnce(&mut Document) -> std::result::Result<(), String> + Send + 'static,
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
}

pub(super) fn add_volume(methods: &Methods, params: AddVolume, options: Options) -> Result<Outcome> {
    let AddVolume { name, settings, target, lun } = params;
    if lun.is_some() && target.is_none() {
        return Err(RpcError::invalid_params("the parameter \"lun\" needs a \"target\""));
    }
    let handle = methods.handle.clone();
    methods.edit(options, move |document| {
        document.add(Kind::Volume, &name, &settings)?;
        let Some(target) = target else { return Ok(()) };
        let unused = handle.unused_lun(&target).map_err(|error| error.to_string())?;
        document.add_lun(&target, lun.or(unused), &name)
    })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ResizeVolume {
    /// The volume's name.
    name: String,
    /// In bytes, or with a unit, as in `2TiB`.
    #[schemars(extend("type" = ["integer", "string"]))]
    size: Value,
}

pub(super) fn resize_volume(methods: &Methods, params: ResizeVolume, options: Options) -> Result<Outcome> {
    let ResizeVolume { name, size } = params;
    let bytes = size.as_u64().or_else(|| parse_size(size.as_str()?.trim()).ok());
    let volume = methods.handle.volume(&name)?;
    // For an offline one this is how a shorter file is accepted.
    let volume = volume.filter(|volume| volume.state != "offline");
    if let Some(volume) = volume.filter(|volume| bytes.is_some_and(|bytes| bytes < volume.bytes)) {
        let size = format_size(volume.bytes);
        return Err(RpcError::refused(format!("volume {name} has {size}, and cannot shrink; give a larger size")));
    }
    methods.edit(options, move |document| document.resize(&name, &size))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RemoveVolume {
    /// The volume's name.
    name: String,
}

pub(super) fn remove_volume(methods: &Methods, params: RemoveVolume, options: Options) -> Result<Outcome> {
    let RemoveVolume { name } = params;
    methods.edit(options, move |document| document.remove(Kind::Volume, &name))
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
        document.add(Kind::Host, &name, &settings)?;
        target.map_or(Ok(()), |target| document.admit(&target, &name))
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
    move |methods, Add { name, settings }, options| methods.edit(options, move |it| it.add(kind, &name, &settings))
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
    move |methods, Remove { name }, options| methods.edit(options, move |it| it.remove(kind, &name))
}
