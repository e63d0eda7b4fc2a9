//! What an engine is started with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tiderace_bdev::backends::Driver;
use tiderace_config::{self as config, Config, Flags, Machine, Overrides};

use super::error::Error;
use super::machine;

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
}

/// `overrides`, for a config that may name these drivers and is served on this machine.
pub fn for_this_process(overrides: Overrides, drivers: &[Driver]) -> Overrides {
    let drivers = drivers.iter().map(|driver| driver.name).collect();
    Overrides { drivers, machine: machine::describe(), ..overrides }
}

impl Setup {
    /// Changes of the config are saved in this file.
    pub fn from_file(path: &Path, overrides: Overrides, drivers: Vec<Driver>) -> Result<Self, Error> {
        let overrides = for_this_process(overrides, &drivers);
        let cpus = config::allowed_cpus()?;
        let (config, text) = config::load(path, &overrides)?;
        Ok(Self { config: config.into(), file: Some(std::path::absolute(path)?), text, overrides, cpus, drivers })
    }

    /// Relative paths in the text start from the working directory.
    pub fn from_text(text: &str, drivers: Vec<Driver>) -> Result<Self, Error> {
        let overrides = for_this_process(Overrides::default(), &drivers);
        let cpus = config::allowed_cpus()?;
        let config = config::parse(text, Path::new(""), &overrides, &cpus)?;
        Ok(Self { config: config.into(), file: None, text: text.to_owned(), overrides, cpus, drivers })
    }

    pub fn from_flags(flags: &Flags, overrides: Overrides, drivers: Vec<Driver>) -> Result<Self, Error> {
        let overrides = for_this_process(overrides, &drivers);
        let cpus = config::allowed_cpus()?;
        let config = config::from_flags(flags, &overrides, &cpus)?;
        Ok(Self { config: config.into(), file: None, text: flags.text(), overrides, cpus, drivers })
    }

    pub fn machine(&self) -> &Machine {
        &self.overrides.machine
    }
}
