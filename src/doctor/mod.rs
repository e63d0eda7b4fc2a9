//! `tiderace doctor`: what a config needs, what it finds, and the command that mends the difference. It changes nothing.

mod ceph;
mod holders;
mod machine;
mod placement;
mod secrets;
mod unit;
mod volumes;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use tiderace_config::text::printable;
use tiderace_config::{self as config, Config, ConfigError, Flags, Machine, Overrides};
use tiderace_engine::for_this_process;
use tiderace_engine::state::{Disks, PooledDisks};
use tiderace_engine::status::AtMost;

use self::placement::Placement;
use crate::serve::{Error, Places};
use crate::{paths, rpc, udev};

const PACKAGED_CONFIG: &str = "/etc/tiderace/tiderace.toml";

fn overrides() -> Overrides {
    // A group's file is the same on all its machines, and may be checked on another.
    Overrides { gateway: None, ..for_this_process(Overrides::default(), &tiderace_bdev::backends::drivers()) }
}

/// Reads a config as `apply` would, for this program's back ends and this machine.
pub fn load_config(file: &Path) -> Result<Config, ConfigError> {
    config::load_to_check(file, &overrides())
}

/// A running target may have had `--cores`, or other limits than this process has.
fn cores_in(status: &Value) -> Option<String> {
    let cpus = status["cores"].as_array()?.iter().map(|core| usize::try_from(core["cpu"].as_u64()?).ok());
    Some(config::format_cpus(&cpus.collect::<Option<Vec<_>>>()?))
}

fn examine_machine(config: &Config, machine: &Machine, is_running: bool) -> Result<Vec<Finding>, Error> {
    let mut findings = machine::examine(config, machine, is_running);
    let allowed_cpus = &config::allowed_cpus()?;
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let addresses = &Vec::from_iter(interfaces.into_iter().map(|it| (it.ip(), it.name)));
    findings.extend(Placement { config, machine, allowed_cpus, addresses, top: Path::new("/") }.examine());
    Ok(findings)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It serves, but slower or at a risk.
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub found: String,
    pub fix: Option<String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:5} {:10} {}", format!("{:?}", self.verdict).to_lowercase(), self.check, printable(&self.found))?;
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:16} fix: {}", "", printable(fix)))
    }
}

impl Finding {
    fn ok(check: &'static str, found: String) -> Self {
        Self { check, verdict: Verdict::Ok, found, fix: None }
    }

    fn warn(check: &'static str, found: String, fix: String) -> Self {
        Self { check, verdict: Verdict::Warn, found, fix: Some(fix) }
    }

    fn fail(check: &'static str, found: String, fix: String) -> Self {
        Self { check, verdict: Verdict::Fail, found, fix: Some(fix) }
    }

    /// From an error of `serve`, which has the cause, a semicolon and the fix.
    fn of_error(check: &'static str, error: &str) -> Self {
        let (cause, fix) = error.split_once("; ").unwrap_or((error, "see the target's log"));
        Self::fail(check, cause.into(), fix.into())
    }
}

/// Without a file it takes that of the running target, else the package's, else what a bare `serve` would serve.
pub fn examine(file: Option<PathBuf>, places: Places) -> Result<Vec<Finding>, Error> {
    let at_most = AtMost { volumes: usize::MAX, ..AtMost::NONE };
    let status = rpc::call(paths::socket(places.socket), "status", Some(json!({ "at_most": at_most })));
    let mut findings = Vec::new();
    let status = match status {
        Ok(status) => status,
        Err(rpc::CallError::NotRunning(_)) => Value::Null,
        Err(error) => {
            findings.push(Finding::of_error("target", &error.to_string()));
            // Only the target knows which config it serves.
            if file.is_none() {
                return Ok(findings);
            }
            Value::Null
        }
    };
    let running_cores = if file.is_none() { cores_in(&status) } else { None };
    let served_file = status["config"]["file"].as_str().map(PathBuf::from);
    let packaged = || Some(PathBuf::from(PACKAGED_CONFIG)).filter(|path| std::fs::File::open(path).is_ok());
    let file = file.or_else(|| served_file.clone()).or_else(packaged).map(std::path::absolute).transpose()?;
    let read = |overrides: &Overrides| match &file {
        Some(file) => config::load_to_check(file, overrides),
        None => config::from_flags(&Flags::default(), overrides, &config::allowed_cpus()?),
    };
    let overrides = overrides();
    // This fails where the target may use CPUs that this process may not.
    let as_running = running_cores.and_then(|cores| read(&Overrides { cores: Some(cores), ..overrides.clone() }).ok());
    let config = Arc::new(as_running.map_or_else(|| read(&overrides), Ok)?);
    let Some(file) = file else { return examine_machine(&config, &overrides.machine, false) };
    findings.extend(examine_machine(&config, &overrides.machine, served_file.as_ref() == Some(&file))?);
    findings.push(Finding::ok("config", format!("{} is valid", file.display())));
    findings.extend(ceph::examine(&config));

    let state_dir = places.state_dir.or_else(|| status["state_dir"].as_str().map(PathBuf::from));
    let state_dir = paths::state_dir(state_dir).0;
    let remembered = Disks::read(&state_dir).and_then(|disks| Ok((disks, PooledDisks::read(&state_dir)?)));
    let (disks, pooled) = remembered.unwrap_or_else(|error| {
        findings.push(Finding::of_error("state", &error.to_string()));
        Default::default()
    });
    let top = Path::new("/");
    let disks = Arc::new(disks);
    let report = volumes::examine(&config, &disks, pooled, &status["volumes"]);
    findings.extend(report.findings);
    if let Some(sandbox) = unit::Sandbox::of_unit_for(top, &file) {
        findings.extend(sandbox.examine(&config));
    }
    findings.extend(holders::examine_rules(top, &report.devices, &udev::guarded(&disks), &state_dir));
    findings.extend(secrets::examine(&config, &file));
    Ok(findings)
}

/// A path as one word of a shell's command.
fn word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|it| it.is_alphanumeric() || "/._-+:@,=".contains(it));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
