//! SCST's `scst.conf`, read as scstadmin applies it at a fresh start.

mod devices;
mod groups;
mod syntax;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use serde_json::json;

use self::devices::{Device, Devices};
use self::syntax::Stanza;
use super::draft::{Draft, PathState};
use super::exports::{Account, Host, Portal, Target, View};
use super::machine::Network;
use crate::text::printable_path;

const SECTIONS: [&str; 4] = ["HANDLER", "TARGET_DRIVER", "DEVICE_GROUP", "setup_id"];
const DRIVER_KEYS: [&str; 4] = ["TARGET", "enabled", "IncomingUser", "OutgoingUser"];
const TARGET_KEYS: [&str; 7] =
    ["LUN", "GROUP", "enabled", "IncomingUser", "OutgoingUser", "allowed_portal", "per_portal_acl"];
/// Every iSCSI target of SCST's has this one portal group.
const TAG: u16 = 1;

pub(super) fn recognises(text: &str) -> bool {
    let mut first_words = text.lines().filter_map(|line| line.split_whitespace().next());
    first_words.any(|word| SECTIONS.contains(&word) || word == "[HANDLER")
}

pub(super) fn read(text: &str, file: &Path, network: &Network, draft: &mut Draft) -> Result<(), String> {
    let root = syntax::parse(text, file)?;
    if root.all("[HANDLER").next().is_some() {
        return Err(format!(
            "{} has the format of SCST 1; save it afresh with `scstadmin -write_config FILE`",
            printable_path(file)
        ));
    }
    draft.leave_out_settings("SCST", root.other_keys(&SECTIONS));
    let config = Config { root: &root, devices: devices::read(&root, draft), network };
    for driver in root.all("TARGET_DRIVER") {
        match driver.name() {
            "iscsi" => config.iscsi(driver, draft),
            "ib_srpt" => {
                for target in driver.all("TARGET") {
                    config.srp_target(target, draft);
                }
            }
            // It lists the devices for EXTENDED COPY, and no host logs in to it.
            "copy_manager" => {}
            other => {
                for target in driver.all("TARGET") {
                    draft.leave_out(format!("{other} target {}", target.name()), "that fabric is not served");
                }
            }
        }
    }
    for group in root.all("DEVICE_GROUP") {
        let what = format!("the ALUA groups of {}, but for the states of this machine's enabled targets", group.name());
        draft.leave_out(what, "each port is a group of its own, and no other machine's are listed");
    }
    Ok(())
}

/// `"USER SECRET"`, with or without the quotes.
fn accounts<'a>(owner: &'a Stanza, key: &'static str) -> Vec<Account<'a>> {
    let account = |line: &'a Stanza| {
        let mut words = line.name().split_whitespace().chain([line.word(2)]);
        (words.next().unwrap_or_default(), words.next().unwrap_or_default())
    };
    owner.all(key).map(account).collect()
}

fn with_chap(host: &Host, owner: &Stanza) -> Vec<Host> {
    host.with_any_of(&accounts(owner, "IncomingUser"), accounts(owner, "OutgoingUser").first().copied())
}

/// An address must fit one of the plain patterns, if there are any, and none that starts with `!`.
fn is_allowed_at(target: &Stanza, address: Option<IpAddr>) -> bool {
    let (denied, allowed): (Vec<&str>, Vec<&str>) =
        target.all("allowed_portal").map(Stanza::name).partition(|pattern| pattern.starts_with('!'));
    (allowed.is_empty() || allowed.iter().any(|pattern| groups::fits(pattern, address)))
        && !denied.iter().any(|pattern| groups::fits(&pattern[1..], address))
}

struct Config<'a> {
    root: &'a Stanza,
    devices: Devices<'a>,
    network: &'a Network,
}

impl Config<'_> {
    fn iscsi(&self, driver: &Stanza, draft: &mut Draft) {
        draft.leave_out_settings("SCST's iscsi driver", driver.other_keys(&DRIVER_KEYS));
        if driver.get("IncomingUser").is_some() {
            draft.guard_discovery(&with_chap(&Host::default(), driver));
        }
        let is_enabled = |target: &&Stanza| driver.is_on("enabled") && target.is_on("enabled");
        let addresses = self.addresses(driver.all("TARGET").filter(is_enabled), draft);
        for target in driver.all("TARGET") {
            let name = target.name();
            draft.leave_out_settings(name, target.other_keys(&TARGET_KEYS));
            let mut is_offered = false;
            for &address in addresses.iter().filter(|&&address| is_enabled(&target) && is_allowed_at(target, address)) {
                let there = self.iscsi_target(target, address, draft);
                if !there.hosts.is_empty() {
                    let portals = self.portals(address, draft);
                    self.set_paths(name, &portals, draft);
                    draft.target(there, &portals);
                    is_offered = true;
                }
            }
            if !is_offered {
                let why = if is_enabled(&target) { "has no LUN for any host at any address" } else { "is not enabled" };
                draft.remark(format!("{name} {why}, so it is on no port"));
                let target = self.iscsi_target(target, None, draft);
                draft.target(target, &[]);
            }
        }
        let iser = if self.network.has_scst_iser { "" } else { ", and add iser:// if isert_scst was in use" };
        draft.remark(format!("SCST's own address and TCP port are not in its config; check `listen`{iser}"));
    }

    /// SCST listens everywhere, which is `None`, and then looks at the address that a host came to. Our ports do that,
    /// so where it matters each address needs a listener.
    fn addresses<'a>(&self, targets: impl Iterator<Item = &'a Stanza>, draft: &mut Draft) -> Vec<Option<IpAddr>> {
        let patterns =
            targets.flat_map(|it| it.all("allowed_portal").map(Stanza::name).chain(groups::portal_patterns(it)));
        let patterns = Vec::from_iter(patterns.filter(|&pattern| pattern != "*"));
        if patterns.is_empty() {
            return vec![None];
        }
        draft.remark(
            "targets are limited to some portals, so `listen` names each address, and each must exist to serve",
        );
        let named = patterns.iter().filter_map(|pattern| pattern.parse().ok());
        BTreeSet::from_iter(named.chain(self.network.addresses.iter().copied())).into_iter().map(Some).collect()
    }

    fn portals(&self, address: Option<IpAddr>, draft: &mut Draft) -> Vec<Portal> {
        let addresses = address.map_or(vec!["0.0.0.0".into(), "::".into()], |address| vec![address.to_string()]);
        let has_iser = self.network.has_scst_iser && !address.is_some_and(|address| address.is_loopback());
        let mut portals = Vec::new();
        let schemes: &[&str] = if has_iser { &["iscsi", "iser"] } else { &["iscsi"] };
        for &scheme in schemes {
            portals.extend(addresses.iter().filter_map(|address| draft.portal(scheme, address, 3260, Some(TAG))));
        }
        portals
    }

    fn iscsi_target(&self, target: &Stanza, address: Option<IpAddr>, draft: &mut Draft) -> Target {
        let mut views = groups::views(target, address, &self.devices, draft);
        for view in &mut views {
            view.hosts = view.hosts.iter().flat_map(|host| with_chap(host, target)).collect();
        }
        Target::of_views(target.name(), views)
    }

    fn set_paths(&self, target: &str, portals: &[Portal], draft: &mut Draft) {
        for group in self.root.all("DEVICE_GROUP") {
            let own = group.all("TARGET_GROUP").find(|its| its.all("TARGET").any(|it| it.name() == target));
            let state = match own.and_then(|own| own.get("state")) {
                None | Some("active" | "optimized") => continue,
                Some("nonoptimized") => PathState::NonOptimized,
                Some("standby") => PathState::Standby,
                Some(_) => PathState::Unavailable,
            };
            for device in group.all("DEVICE").filter_map(|device| self.devices.get(device.name())) {
                let Device::Disk { volume, .. } = device else { continue };
                for portal in portals {
                    draft.set_path(volume, portal, state);
                }
            }
        }
    }

    /// Its LUNs are kept, but not its port. SCST knows a host by its GID, which we cannot, or by its address.
    fn srp_target(&self, target: &Stanza, draft: &mut Draft) {
        let name = format!("srp-{}", target.name().replace(':', ""));
        let mut views = Vec::new();
        for group in target.all("GROUP") {
            let (addresses, others): (Vec<&str>, Vec<&str>) =
                group.all("INITIATOR").map(Stanza::name).partition(|it| it.parse::<std::net::Ipv4Addr>().is_ok());
            for initiator in others {
                draft.leave_out(
                    format!("host {initiator} of {name}"),
                    "admit it by its address, or by its srp: port id",
                );
            }
            let hosts =
                addresses.into_iter().map(|it| Host { from: Some(vec![it.into()]), ..Host::default() }).collect();
            if let Some(luns) = groups::luns(group, &name, &self.devices, draft) {
                views.push(View { hosts, luns });
            }
        }
        match groups::luns(target, &name, &self.devices, draft) {
            Some(luns) if target.get("GROUP").is_none() => views.push(View { hosts: vec![Host::default()], luns }),
            Some(_) => draft.leave_out(format!("the hosts of {name} that are in no group"), "list them by address"),
            None => {}
        }
        let why = "hosts attach by address here; give it an srp:// port, and them the line that `serve` prints";
        draft.leave_out(format!("the port and the id of SRP target {}", target.name()), why);
        draft.target(Target { settings: json!({}), ..Target::of_views(&name, views) }, &[]);
    }
}
