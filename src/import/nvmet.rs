//! nvmetcli's JSON, for the kernel's NVMe target.

use serde_json::{Value, json};

use super::draft::{Draft, Host, Lun, Target};
use super::{UNKNOWN_BLOCK_SIZE, authority, block_size, is_on, items, number, text};

fn port(port: &Value, draft: &mut Draft) -> Option<String> {
    let address = &port["addr"];
    let (transport, at) =
        (text(&address["trtype"]), authority(text(&address["traddr"]), number(&address["trsvcid"]).unwrap_or(4420)));
    if text(&address["tsas"]).starts_with("tls") || text(&address["treq"]) == "required" {
        draft.leave_out(format!("the port at {at}"), "there is no TLS");
        return None;
    }
    draft.port(&format!("nvme+{transport}"), &at, number(&port["portid"]))
}

pub(super) fn read(json: &Value, draft: &mut Draft) {
    let ports = Vec::from_iter(items(&json["ports"]).filter_map(|it| Some((port(it, draft)?, it))));
    if ports.iter().any(|(_, port)| items(&port["referrals"]).next().is_some()) {
        draft.leave_out("referrals", "discovery lists only this machine's targets");
    }
    for subsystem in items(&json["subsystems"]) {
        let (nqn, attributes) = (text(&subsystem["nqn"]), &subsystem["attr"]);
        let its_ports = Vec::from_iter(ports.iter().filter(|(_, port)| items(&port["subsystems"]).any(|it| it == nqn)));
        let host = |name: &Value| {
            let known = items(&json["hosts"]).find(|host| host["nqn"] == *name).unwrap_or(&Value::Null);
            let key = |name: &str| known[format!("dhchap_{name}")].as_str().unwrap_or(text(&known["dhchap"][name]));
            Host::named(text(name)).with_secrets([("dhchap_key", key("key")), ("dhchap_target_key", key("ctrl_key"))])
        };
        let hosts = if is_on(&attributes["allow_any_host"]) {
            vec![Host::default()]
        } else {
            items(&subsystem["allowed_hosts"]).map(host).collect()
        };
        if items(&subsystem["allowed_hosts"]).any(|name| host(name).secrets.is_empty()) {
            draft.notes.push(format!(
                "nvmetcli may not have saved the DH-HMAC-CHAP keys of the hosts of {nqn}; add any before you serve this"
            ));
        }
        let mut luns = Vec::new();
        for namespace in items(&subsystem["namespaces"]) {
            let (device, nsid) = (&namespace["device"], number(&namespace["nsid"]).unwrap_or(1));
            let path = text(&device["path"]);
            let size = match block_size(path) {
                _ if number(&namespace["enable"]) == Some(0) => Err("it is disabled"),
                size => size.ok_or(UNKNOWN_BLOCK_SIZE),
            };
            let Ok(size) = size.inspect_err(|why| draft.leave_out(format!("namespace {nsid} of {nqn} ({path})"), why))
            else {
                continue;
            };
            let nguid = device["nguid"].as_str().map_or("0".repeat(32), str::to_owned);
            let Some(volume) =
                draft.volume(path, json!({ "file": path, "block_size": size, "uuid": device["uuid"], "nguid": nguid }))
            else {
                continue;
            };
            let group = number(&namespace["ana_grpid"]).or(number(&namespace["ana"]["grpid"])).unwrap_or(1);
            for (name, port) in &its_ports {
                match items(&port["ana_groups"])
                    .find(|it| number(&it["grpid"]) == Some(group))
                    .map(|it| text(&it["ana"]["state"]))
                {
                    None if group == 1 => {}
                    Some("optimized") => {}
                    Some("non-optimized") => draft.set_path(&volume, name, "non-optimized"),
                    _ => draft.set_path(&volume, name, "unavailable"),
                }
            }
            luns.push(Lun {
                nsid: Some(nsid),
                ..Lun::new(
                    if (1..=16384).contains(&nsid) { nsid - 1 } else { 16383 - luns.len().min(4096) as u64 },
                    volume,
                )
            });
        }
        let label = |key: &str| attributes[key].as_str().map(str::trim).filter(|it| !it.is_empty());
        let settings = json!({ "nqn": nqn, "serial": label("serial"), "model": label("model").unwrap_or("Linux") });
        draft.target(Target { settings, ports: its_ports.iter().map(|(name, _)| name.clone()).collect(), hosts, luns });
    }
}
