//! `tiderace doctor`: what a config needs, what it finds, and the command that mends the difference. It changes nothing.

mod holders;
mod machine;
mod secrets;
mod unit;
mod volumes;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use tiderace_config::text::printable;
use tiderace_config::{self as config, Flags, Overrides};
use tiderace_engine::state::Disks;
use tiderace_engine::status::AtMost;
use tiderace_engine::with_drivers;

use crate::serve::{Error, Places};
use crate::{paths, rpc, udev};

const PACKAGED_CONFIG: &str = "/etc/tiderace/tiderace.toml";

/// Reads a config as `apply` would, for this program's back ends.
pub fn load_config(file: &Path) -> Result<config::Config, config::ConfigError> {
    config::load_to_check(file, &with_drivers(Overrides::default(), &tiderace_bdev::backends::drivers()))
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
    let served_file = status["config"]["file"].as_str().map(PathBuf::from);
    let packaged = || Some(PathBuf::from(PACKAGED_CONFIG)).filter(|path| std::fs::File::open(path).is_ok());
    let file = file.or_else(|| served_file.clone()).or_else(packaged).map(std::path::absolute).transpose()?;
    let Some(file) = file else {
        let config = config::from_flags(&Flags::default(), &Overrides::default(), &config::allowed_cpus()?)?;
        return Ok(machine::examine(&config, false));
    };
    let config = Arc::new(load_config(&file)?);
    findings.extend(machine::examine(&config, served_file.as_ref() == Some(&file)));
    findings.push(Finding::ok("config", format!("{} is valid", file.display())));

    let state_dir = places.state_dir.or_else(|| status["state_dir"].as_str().map(PathBuf::from));
    let state_dir = paths::state_dir(state_dir).0;
    let disks = Disks::read(&state_dir).unwrap_or_else(|error| {
        findings.push(Finding::of_error("state", &error.to_string()));
        Disks::default()
    });
    let top = Path::new("/");
    let disks = Arc::new(disks);
    let report = volumes::examine(&config, &disks, &status["volumes"]);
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
