//! What the readers have found, merged into one config.

mod hosts;
mod ports;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

pub(super) use self::ports::PathState;
use super::exports::{Lun, Portal, Target};
use crate::{self as config, Config, MAX_LUN_NUMBER, Overrides, edit};

/// So many of the losses are given as the reason why nothing is left.
const MAX_REASONS: usize = 3;

#[derive(Default)]
pub(super) struct Draft {
    portals: BTreeMap<String, ports::Use>,
    hosts: Map<String, Value>,
    /// By their settings, as JSON.
    host_names: BTreeMap<String, String>,
    discovery: Option<Value>,
    volumes: Map<String, Value>,
    /// By the path that a file or device has without links.
    volume_names: BTreeMap<PathBuf, String>,
    /// Of each volume that has a LUN: whether any may write.
    is_written: BTreeMap<String, bool>,
    targets: Map<String, Value>,
    /// Each with its name here, by its old name in lower case.
    originals: BTreeMap<String, (String, Target)>,
    losses: Vec<String>,
    remarks: Vec<String>,
}

/// One that our reader takes, and that `taken` does not have yet.
fn fresh_name(wish: &str, taken: &Map<String, Value>) -> String {
    let last_part = wish.rsplit([':', '/']).next().unwrap_or(wish);
    let name = super::cut(last_part, 56).to_ascii_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let name = if name.is_empty() || name == "any" { "x".into() } else { name };
    let numbered = (2..).map(|number| format!("{name}-{number}"));
    [name.clone()].into_iter().chain(numbered).find(|it| !taken.contains_key(it)).unwrap_or_default()
}

fn render(config: &Value) -> String {
    format!("version = 1\n{}", edit::render(config))
}

/// Our own reader says what can be carried over.
fn check(config: &Value) -> Result<Config, String> {
    let parsed = config::parse(&render(config), Path::new(""), &Overrides::default(), &[0]);
    parsed.map_err(|error| error.without_place().into())
}

impl Draft {
    pub fn leave_out(&mut self, what: impl Display, why: impl Display) {
        self.losses.push(format!("{what}: {why}"));
    }

    /// Names the old target's keys that have no counterpart, if there are any.
    pub fn leave_out_settings<'a>(&mut self, owner: impl Display, keys: impl IntoIterator<Item = &'a str>) {
        let keys = Vec::from_iter(BTreeSet::from_iter(keys));
        if !keys.is_empty() {
            self.leave_out(format!("{} of {owner}", keys.join(", ")), "there is no such setting");
        }
    }

    pub fn leave_out_second_namespace(&mut self, what: &str, disk: &str) {
        self.leave_out(format!("{what} ({disk})"), "an earlier namespace has that NSID; give each its own");
    }

    /// Something to know or to check, though nothing is lost.
    pub fn remark(&mut self, line: impl Into<String>) {
        self.remarks.push(line.into());
    }

    /// For an identifier that the old target makes up at each start where its config has none.
    pub fn remark_unsaved(&mut self, what: impl Display) {
        self.remark(format!(
            "the file does not have {what}, so it changes, as at a restart; to keep it, save the running config and import that"
        ));
    }

    fn luns(&mut self, target: &Target) -> Value {
        let mut by_number: BTreeMap<u64, Vec<Value>> = BTreeMap::new();
        for Lun { number, volume, read_only, nsid, hosts } in &target.luns {
            if *number > MAX_LUN_NUMBER.into() || nsid.is_some_and(|it| it > tiderace_settings::MAX_NSID.into()) {
                let what = format!("{volume} as number {} of {}", nsid.unwrap_or(*number), target.name);
                self.leave_out(what, "that number is too high; give it a lower one");
                continue;
            }
            *self.is_written.entry(volume.clone()).or_default() |= !read_only;
            let allow = hosts.as_ref().map(|hosts| self.allow(hosts, &target.name));
            let nsid = nsid.filter(|&nsid| nsid != number + 1);
            let entry = if allow.is_none() && !read_only && nsid.is_none() {
                json!(volume)
            } else {
                json!({ "volume": volume, "allow": allow, "read_only": read_only.then_some(true), "nsid": nsid })
            };
            by_number.entry(*number).or_default().push(entry);
        }
        let one_or_list = |mut all: Vec<Value>| if all.len() == 1 { all.remove(0) } else { all.into() };
        by_number.into_iter().map(|(number, all)| (number.to_string(), one_or_list(all))).collect()
    }

    /// One that comes again is offered at further portals, if it is the same there.
    pub fn target(&mut self, target: Target, portals: &[Portal]) {
        let key = match target.settings["nqn"].as_str() {
            Some(nqn) => nqn.to_owned(),
            None => target.name.to_ascii_lowercase(),
        };
        let name = match self.originals.get(&key) {
            None => self.add_target(&target),
            Some((name, first)) if *first == target => Some(name.clone()),
            Some(_) => {
                let urls = Vec::from_iter(portals.iter().map(|portal| portal.url.as_str()));
                let what = format!("{} at [{}]", target.name, urls.join(", "));
                self.leave_out(what, "it has other hosts or LUNs there, and a target is the same on all its ports");
                None
            }
        };
        let Some(name) = name else { return };
        for portal in portals {
            self.offer(&name, portal);
        }
        self.originals.insert(key, (name, target));
    }

    /// Gives its name here.
    fn add_target(&mut self, target: &Target) -> Option<String> {
        let mut settings = target.settings.clone();
        for key in ["serial", "model"] {
            if let Err(why) = check(&json!({ "targets": { "a": { key: settings[key] } } })) {
                self.leave_out(format!("the {key} of {}", target.name), why);
                settings[key] = Value::Null;
            }
        }
        if let Err(why) = check(&json!({ "targets": { "a": settings } })) {
            self.leave_out(&target.name, why);
            return None;
        }
        if settings["iqn"].as_str().is_some_and(|iqn| iqn != iqn.to_ascii_lowercase()) {
            self.remark(format!("discovery lists {} in lower case; hosts may log in with either", target.name));
        }
        settings["allow"] = self.allow(&target.hosts, &target.name).into();
        settings["luns"] = self.luns(target);
        settings["ports"] = json!([]);
        let name = fresh_name(&target.name, &self.targets);
        self.targets.insert(name.clone(), settings);
        Some(name)
    }

    /// Gives the config's text, and the notes.
    pub fn finish(mut self) -> Result<(String, Vec<String>), String> {
        if self.targets.is_empty() {
            let mut reasons = self.losses.iter().rev().take(MAX_REASONS).cloned().collect::<Vec<_>>().join("; ");
            if reasons.is_empty() {
                reasons = "check that these are the files in use".into();
            }
            return Err(format!("there is no target to import; {reasons}"));
        }
        self.mark_read_only_volumes();
        self.part_secrets();
        let ports = self.ports();
        let Self { hosts, discovery, volumes, targets, losses, remarks, .. } = self;
        let config =
            json!({ "ports": ports, "hosts": hosts, "discovery": discovery, "volumes": volumes, "targets": targets });
        check(&config).map_err(|why| format!("these do not make a valid config: {why}"))?;
        let notes = losses.iter().map(|loss| format!("not carried over: {loss}")).chain(remarks);
        let mut seen = BTreeSet::new();
        Ok((render(&config), notes.filter(|note| seen.insert(note.clone())).collect()))
    }
}
