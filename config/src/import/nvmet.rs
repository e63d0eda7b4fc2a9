//! nvmetcli's JSON, for the kernel's NVMe target.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::draft::{Draft, PathState};
use super::exports::{Host, Lun, Portal, Target};
use super::json::{is_on, items, number, port, short, text};
use super::machine::{Disk, UNKNOWN_BLOCK_SIZE};
use crate::MAX_LUN_NUMBER;

/// The ANA group that every port has, and that a namespace is in unless it names another.
const DEFAULT_ANA_GROUP: u64 = 1;

pub(super) fn read(json: &Value, draft: &mut Draft) {
    let known = BTreeSet::from_iter(items(&json["subsystems"]).map(|it| text(&it["nqn"])));
    for port in items(&json["ports"]) {
        for nqn in items(&port["subsystems"]).map(text).filter(|nqn| !known.contains(nqn)) {
            let what = format!("{nqn} on port {}", port["portid"]);
            draft.leave_out(what, "this file has no such subsystem; check the name");
        }
    }
    for subsystem in items(&json["subsystems"]) {
        let nqn = text(&subsystem["nqn"]);
        let attributes = &subsystem["attr"];
        let ports = items(&json["ports"]).filter(|port| items(&port["subsystems"]).any(|it| it == nqn));
        let ports = Vec::from_iter(ports.map(|port| (port, portals(port, draft))));
        if ports.is_empty() {
            draft.remark(format!("no port has {nqn}, so it is on none here either"));
        }
        if items(&subsystem["passthru"]).any(|it| is_on(&it["enable"])) {
            draft.leave_out(format!("the passthru controller of {nqn}"), "add its namespaces as block devices");
        }
        if is_on(&attributes["pi_enable"]) {
            draft.leave_out_settings(nqn, ["pi_enable"]);
        }
        let mut luns = Vec::new();
        let mut nsids = BTreeSet::new();
        // A high NSID has no LUN that follows from it, and no NVMe host sees the LUN.
        let mut spare_numbers = (0..=u64::from(MAX_LUN_NUMBER)).rev();
        for namespace in items(&subsystem["namespaces"]) {
            let nsid = number(&namespace["nsid"]).unwrap_or(1).max(1);
            let what = format!("namespace {nsid} of {nqn}");
            if is_on(&namespace["enable"]) && !nsids.insert(nsid) {
                draft.leave_out_second_namespace(&what, text(&namespace["device"]["path"]));
                continue;
            }
            let Some(volume) = volume(namespace, &what, draft) else { continue };
            for (port, portals) in &ports {
                let Some(state) = ana_state(namespace, port) else { continue };
                for portal in portals {
                    draft.set_path(&volume, portal, state);
                }
            }
            let number = if nsid - 1 <= MAX_LUN_NUMBER.into() { Some(nsid - 1) } else { spare_numbers.next() };
            luns.push(Lun { nsid: Some(nsid), ..Lun::new(number.unwrap_or(u64::MAX), volume) });
        }
        let label = |key: &str| attributes[key].as_str().map(str::trim).filter(|it| !it.is_empty());
        let settings = json!({ "nqn": nqn, "serial": label("serial"), "model": label("model").unwrap_or("Linux") });
        if label("serial").is_none() {
            draft.remark_unsaved(format!("the serial of {nqn}"));
        }
        let hosts = hosts(subsystem, json, draft);
        let portals = Vec::from_iter(ports.into_iter().flat_map(|(_, portals)| portals));
        draft.target(Target { name: nqn.into(), settings, hosts, luns }, &portals);
    }
}

fn portals(saved: &Value, draft: &mut Draft) -> Vec<Portal> {
    let what = format!("port {}", saved["portid"]);
    if items(&saved["referrals"]).next().is_some() {
        draft.leave_out(format!("the referrals of {what}"), "discovery lists only this machine's targets");
    }
    let address = &saved["addr"];
    let host = match text(&address["traddr"]) {
        "" if address["adrfam"] == "ipv6" => "::",
        "" => "0.0.0.0",
        given => given,
    };
    let port = port(&address["trsvcid"], 4420);
    let id = short(&saved["portid"]);
    let why = match text(&address["trtype"]) {
        "tcp" if text(&address["tsas"]).starts_with("tls") => {
            draft.remark(format!(
                "{what} now takes only TLS, and nvmetcli has not saved its hosts' keys; give each host its tls_key_file"
            ));
            return draft.dual_stack("nvme+tls", host, &port, id);
        }
        _ if address["treq"] == "required" => "it demands a secure channel, and does not say that this is TLS".into(),
        "tcp" => return draft.dual_stack("nvme+tcp", host, &port, id),
        "rdma" => return Vec::from_iter(draft.portal("nvme+rdma", host, port, id)),
        transport => format!("its transport is {transport}, and only tcp and rdma are served"),
    };
    draft.leave_out(what, why);
    Vec::new()
}

fn hosts(subsystem: &Value, json: &Value, draft: &mut Draft) -> Vec<Host> {
    if is_on(&subsystem["attr"]["allow_any_host"]) {
        return vec![Host::default()];
    }
    let host = |name: &Value| {
        let known = items(&json["hosts"]).find(|host| host["nqn"] == *name).unwrap_or(&Value::Null);
        let key = |name: &str| known[format!("dhchap_{name}")].as_str().unwrap_or(text(&known["dhchap"][name])).trim();
        Host::named(text(name)).with_secrets([("dhchap_key", key("key")), ("dhchap_target_key", key("ctrl_key"))])
    };
    let hosts = Vec::from_iter(items(&subsystem["allowed_hosts"]).map(host));
    if hosts.iter().any(|host| host.secrets.is_empty()) {
        draft.remark(format!(
            "nvmetcli may not have saved the DH-HMAC-CHAP keys of the hosts of {}; add any before you serve this",
            text(&subsystem["nqn"])
        ));
    }
    hosts
}

fn volume(namespace: &Value, what: &str, draft: &mut Draft) -> Option<String> {
    let device = &namespace["device"];
    let path = text(&device["path"]);
    if !is_on(&namespace["enable"]) {
        draft.leave_out(format!("{what} ({path})"), "it is disabled, so hosts did not see it");
        return None;
    }
    let Some(block_size) = Disk::at(path).and_then(|disk| disk.direct_io_size()) else {
        draft.leave_out(format!("{what} ({path})"), UNKNOWN_BLOCK_SIZE);
        return None;
    };
    if let Some(physical_block_size) = Disk::at(path).and_then(|disk| disk.physical_sector_size()) {
        draft.compare_atomic_write(what, physical_block_size, block_size);
    }
    if device["uuid"].is_null() {
        draft.remark_unsaved(format!("the UUID of {what}"));
    }
    let nguid = device["nguid"].as_str().map_or("0".repeat(32), str::to_owned);
    draft.volume(path, json!({ "file": path, "block_size": block_size, "uuid": device["uuid"], "nguid": nguid }))
}

/// `None` is optimized.
fn ana_state(namespace: &Value, port: &Value) -> Option<PathState> {
    let id = number(&namespace["ana_grpid"]).or(number(&namespace["ana"]["grpid"])).unwrap_or(DEFAULT_ANA_GROUP);
    let group = items(&port["ana_groups"]).find(|it| number(&it["grpid"]) == Some(id));
    match group.map(|it| text(&it["ana"]["state"])) {
        None if id == DEFAULT_ANA_GROUP => None,
        Some("optimized") => None,
        Some("non-optimized") => Some(PathState::NonOptimized),
        _ => Some(PathState::Unavailable),
    }
}
