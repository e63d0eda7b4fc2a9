//! What an engine is started with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tiderace_bdev::backends::Driver;
use tiderace_config::{self as config, Config, Flags, Machine, Overrides};
use tiderace_handover::ConfigInForce;

use super::error::Error;
use super::machine;
use super::manage::{bare_text, keep_copy, write_config};

/// The first config, how to read later ones, and the back ends that they may name.
///
/// Make it before pinning the thread, since the thread's affinity tells which CPUs may be used. Those CPUs and the
/// machine are noted once, so that every later config gets the same default cores.
pub struct Setup {
    pub config: Arc<Config>,
    /// Absolute. Without one, the config cannot be changed while it is served.
    pub(super) file: Option<PathBuf>,
    pub(super) text: String,
    pub(super) overrides: Overrides,
    pub(super) cpus: Vec<usize>,
    pub(super) drivers: Vec<Driver>,
    /// Of a config that another process has had in force.
    pub(super) generation: Option<u64>,
}

/// `overrides`, for a config that may name these drivers and is served on this machine.
pub fn for_this_process(overrides: Overrides, drivers: &[Driver]) -> Overrides {
    let drivers = drivers.iter().map(|driver| driver.name).collect();
    let gateway = overrides.gateway.clone().unwrap_or_else(machine::host_name);
    Overrides { drivers, machine: machine::describe(), gateway: Some(gateway), ..overrides }
}

impl Setup {
    /// Changes of the config are saved in this file.
    pub fn from_file(path: &Path, overrides: Overrides, drivers: Vec<Driver>) -> Result<Self, Error> {
        let overrides = for_this_process(overrides, &drivers);
        let cpus = config::allowed_cpus()?;
        let (config, text) = config::load(path, &overrides)?;
        Ok(Self {
            config: config.into(),
            file: Some(std::path::absolute(path)?),
            text,
            overrides,
            cpus,
            drivers,
            generation: None,
        })
    }

    /// Relative paths in the text start from the working directory.
    pub fn from_text(text: &str, drivers: Vec<Driver>) -> Result<Self, Error> {
        let overrides = for_this_process(Overrides::default(), &drivers);
        let cpus = config::allowed_cpus()?;
        let config = config::parse(text, Path::new(""), &overrides, &cpus)?;
        Ok(Self {
            config: config.into(),
            file: None,
            text: text.to_owned(),
            overrides,
            cpus,
            drivers,
            generation: None,
        })
    }

    /// For an upgrade. The file may have edits that are not in force, and is not read.
    pub fn in_force(
        path: &Path,
        in_force: &ConfigInForce,
        overrides: Overrides,
        drivers: Vec<Driver>,
    ) -> Result<Self, Error> {
        let overrides = for_this_process(overrides, &drivers);
        let ConfigInForce { text, generation, cpus } = in_force;
        let file = std::path::absolute(path)?;
        let config = config::parse(text, file.parent().unwrap_or(&file), &overrides, cpus)
            .map_err(|error| error.in_file(path))?;
        Ok(Self {
            config: config.into(),
            file: Some(file),
            text: text.clone(),
            overrides,
            cpus: cpus.clone(),
            drivers,
            generation: Some(*generation),
        })
    }

    /// `cpus` are those that may be used.
    pub fn from_flags(
        flags: &Flags,
        cpus: Vec<usize>,
        overrides: Overrides,
        drivers: Vec<Driver>,
    ) -> Result<Self, Error> {
        let overrides = for_this_process(overrides, &drivers);
        let config = config::from_flags(flags, &overrides, &cpus)?;
        Ok(Self { config: config.into(), file: None, text: flags.text(), overrides, cpus, drivers, generation: None })
    }

    /// Takes a group's config, and saves it as this gateway's. Gives a line for the operator if the file had another.
    pub(super) fn adopt(&mut self, text: String, generation: u64) -> Result<Option<String>, Error> {
        self.generation = Some(generation);
        if bare_text(self.text.clone()) == text {
            return Ok(None);
        }
        let file = self
            .file
            .as_deref()
            .ok_or("a gateway needs a config file, in which it keeps a copy of its group's config")?;
        let config = config::parse(&text, file.parent().unwrap_or(file), &self.overrides, &self.cpus)
            .map_err(|error| format!("this gateway cannot use its group's config: {error}"))?;
        let note = keep_copy(file, &self.text);
        write_config(file, &text, config.holds_secret)?;
        self.config = config.into();
        self.text = text;
        Ok(Some(note))
    }

    pub fn machine(&self) -> &Machine {
        &self.overrides.machine
    }
}
