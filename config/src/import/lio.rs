//! targetcli's `saveconfig.json`. A key that is missing has the kernel's default, as when it is restored.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::cut;
use super::draft::{Draft, PathState};
use super::exports::{Host, Lun, Portal, Target, View};
use super::json::{is_off, is_on, is_same, items, number, port, short, text};
use super::machine::Disk;

const VENDOR: &str = "LIO-ORG";
/// One less than the product field holds.
const ALIAS_CHARACTERS: usize = 15;
const COMPANY_ID: u32 = 0x00_1405;

struct Backstore<'a> {
    volume: String,
    saved: &'a Value,
}

/// By the path that LUNs name them with.
type Backstores<'a> = BTreeMap<String, Backstore<'a>>;

pub(super) fn read(json: &Value, draft: &mut Draft) {
    let mut stores = Backstores::new();
    for saved in items(&json["storage_objects"]) {
        let path = format!("/backstores/{}/{}", text(&saved["plugin"]), text(&saved["name"]));
        if let Some(volume) = volume(saved, draft) {
            stores.insert(path, Backstore { volume, saved });
        }
    }
    for module in items(&json["fabric_modules"]).filter(|module| is_on(&module["discovery_enable_auth"])) {
        draft.guard_discovery(Option::as_slice(&with_account(&Host::default(), module, "discovery")));
    }
    for target in items(&json["targets"]) {
        let name = text(&target["wwn"]);
        match text(&target["fabric"]) {
            "iscsi" => iscsi_target(name, target, &stores, draft),
            "srpt" => draft.leave_out(
                format!("SRP target {name}"),
                "its hosts attach by address and another id here; add it with `tiderace target add`",
            ),
            fabric => draft.leave_out(format!("{fabric} target {name}"), "that fabric is not served"),
        }
    }
}

/// The company's id, and then the first hexadecimal digits of the serial number.
fn naa(serial: &str, company: &Value) -> String {
    let company = u32::from_str_radix(text(company).trim_start_matches("0x"), 16).unwrap_or(COMPANY_ID);
    let digits: String = serial.chars().filter(char::is_ascii_hexdigit).take(25).collect();
    format!("naa.6{company:06x}{digits:0<25}")
}

fn volume(store: &Value, draft: &mut Draft) -> Option<String> {
    let name = text(&store["name"]);
    let path = text(&store["dev"]);
    let attributes = &store["attributes"];
    let block_size = number(&attributes["block_size"]);
    let (mut settings, usual_product) = match text(&store["plugin"]) {
        "fileio" => {
            // Only a file is served at the size that is saved.
            if let Some(bytes) = number(&store["size"])
                && Disk::at(path).is_some_and(|disk| disk.is_file())
            {
                draft.compare_size(path, bytes, block_size.unwrap_or(512));
            }
            let is_write_through = !is_on(&store["write_back"]) || is_off(&attributes["emulate_write_cache"]);
            (json!({ "file": path, "write_cache": is_write_through.then_some(false) }), "FILEIO")
        }
        // Hosts are told of the device's own cache, whatever `write_back` says.
        "block" => {
            let is_write_through = Disk::at(path).is_some_and(|disk| disk.is_write_through());
            (json!({ "file": path, "write_cache": is_write_through.then_some(false) }), "IBLOCK")
        }
        "ramdisk" if is_on(&store["nullio"]) => (json!({ "null": number(&store["size"]) }), "RAMDISK-MCP"),
        "ramdisk" => (json!({ "ram": number(&store["size"]) }), "RAMDISK-MCP"),
        plugin => {
            draft.leave_out(format!("{plugin} backstore {name}"), "only files, block devices and RAM can be served");
            return None;
        }
    };
    let product =
        if is_on(&attributes["emulate_model_alias"]) { cut(name, ALIAS_CHARACTERS) } else { usual_product.into() };
    let block_size = block_size.or_else(|| Disk::at(path)?.sector_size()).unwrap_or(512);
    settings["block_size"] = json!(block_size);
    settings["physical_block_size"] = match text(&store["plugin"]) {
        "block" => json!(Disk::at(path).and_then(|disk| disk.physical_sector_size())),
        _ => json!(block_size),
    };
    settings["read_only"] = json!(is_on(&store["readonly"]).then_some(true));
    settings["vendor"] = json!(VENDOR);
    settings["product"] = json!(product);
    if let Some(serial) = store["wwn"].as_str().filter(|serial| !serial.is_empty()) {
        settings["serial"] = json!(serial);
        settings["designators"] =
            json!([naa(serial, &store["company_id"]), format!("t10.{VENDOR} {product}:{serial}\0")]);
    } else {
        draft.remark_unsaved(format!("the serial of {name}"));
    }
    let mut left_out = Vec::new();
    if is_on(&attributes["pi_prot_type"]) {
        left_out.push("pi_prot_type");
    }
    if is_off(&attributes["emulate_pr"]) {
        left_out.push("emulate_pr");
    }
    draft.leave_out_settings(name, left_out);
    draft.volume(name, settings)
}

fn iscsi_target(name: &str, target: &Value, stores: &Backstores, draft: &mut Draft) {
    let is_reachable = |group: &Value| !is_off(&group["enable"]) && items(&group["portals"]).next().is_some();
    let mut groups = Vec::from_iter(items(&target["tpgs"]).map(|group| {
        let target = Target::of_views(name, views(name, group, stores, draft));
        (group, target)
    }));
    // The first says what the target is, so that must be one that hosts use.
    groups.sort_by_key(|(group, target)| (!is_reachable(group), target.luns.is_empty(), number(&group["tag"])));
    for (place, (group, target)) in groups.into_iter().enumerate() {
        let what = format!("TPG {} of {name}", group["tag"]);
        if is_reachable(group) {
            let portals = portals(group, draft);
            set_paths(group, stores, &portals, draft);
            draft.leave_out_settings(what, changed_parameters(&group["parameters"]));
            draft.target(target, &portals);
        } else if place == 0 {
            draft.remark(format!("{what} is disabled or has no portal, so the target is on no port"));
            draft.target(target, &[]);
        } else if !target.luns.is_empty() {
            draft.leave_out(what, "it is disabled or has no portal");
        }
    }
}

/// Those by which LIO demanded or offered something that we do not. Hosts negotiate the rest afresh.
fn changed_parameters(parameters: &Value) -> impl Iterator<Item = &str> {
    let ours = [("HeaderDigest", "None"), ("DataDigest", "None"), ("ErrorRecoveryLevel", "0"), ("MaxConnections", "1")];
    let differs = |(key, ours): &(&str, &str)| {
        parameters[key].as_str().is_some_and(|choices| choices.split(',').all(|choice| choice != *ours))
    };
    ours.into_iter().filter(differs).map(|(key, _)| key)
}

fn portals(group: &Value, draft: &mut Draft) -> Vec<Portal> {
    let tag = short(&group["tag"]);
    let mut portals = Vec::new();
    for portal in items(&group["portals"]) {
        let address = text(&portal["ip_address"]);
        let port = port(&portal["port"], 3260);
        portals.extend(draft.dual_stack("iscsi", address, &port, tag));
        if is_on(&portal["iser"])
            && let Some(iser) = draft.portal("iser", address, &port, tag)
        {
            portals.push(iser);
        }
    }
    portals
}

fn set_paths(group: &Value, stores: &Backstores, portals: &[Portal], draft: &mut Draft) {
    for lun in items(&group["luns"]) {
        let Some(store) = stores.get(text(&lun["storage_object"])) else { continue };
        let name = lun["alua_tg_pt_gp_name"].as_str().unwrap_or("default_tg_pt_gp");
        let alua_group = items(&store.saved["alua_tpgs"]).find(|it| it["name"] == name);
        let state = match alua_group.and_then(|it| number(&it["alua_access_state"])) {
            None | Some(0) => continue,
            Some(1) => PathState::NonOptimized,
            Some(2) => PathState::Standby,
            Some(_) => PathState::Unavailable,
        };
        for portal in portals {
            draft.set_path(&store.volume, portal, state);
        }
    }
}

fn with_account(host: &Host, owner: &Value, prefix: &str) -> Option<Host> {
    let field = |name: &str| text(&owner[format!("{prefix}_{name}")]);
    let account = (field("userid"), field("password"));
    let target = (field("mutual_userid"), field("mutual_password"));
    // LIO heeds an account only once it has both parts.
    let is_whole = |(user, secret): &(&str, &str)| !user.is_empty() && !secret.is_empty();
    if !is_whole(&account) {
        return None;
    }
    Some(host.with_chap(account, if is_whole(&target) { target } else { ("", "") }))
}

/// This host with what it must prove, or `None` if it cannot. `owner` is its ACL, or in demo mode the TPG.
fn login(host: Host, owner: &Value, group: &Value) -> Option<Host> {
    // An ACL has -1 where it goes by the TPG.
    match [owner, group].into_iter().find_map(|it| number(&it["attributes"]["authentication"])) {
        // LIO then checks no account, even if there is one.
        Some(0) => Some(host),
        _ => with_account(&host, owner, "chap"),
    }
}

fn views(name: &str, group: &Value, stores: &Backstores, draft: &mut Draft) -> Vec<View> {
    let lun = |index: &Value, shown_as: &Value, is_protected: bool| {
        let lun = items(&group["luns"]).find(|it| is_same(&it["index"], index))?;
        let store = stores.get(text(&lun["storage_object"]))?;
        let read_only = is_protected || is_on(&store.saved["readonly"]);
        Some(Lun { read_only, ..Lun::new(number(shown_as)?, store.volume.clone()) })
    };
    for path in items(&group["luns"]).map(|it| text(&it["storage_object"])).filter(|path| !stores.contains_key(*path)) {
        draft.leave_out(format!("the LUN of {path} in {name}"), "its backstore is missing or left out");
    }
    let mut views = Vec::new();
    let mut add = |who: &str, host: Option<Host>, luns| {
        if host.is_none() {
            draft.remark(format!("{who} must authenticate to {name} and has no secret, so it stays shut out"));
        }
        views.push(View { hosts: Vec::from_iter(host), luns });
    };
    for acl in items(&group["node_acls"]) {
        let initiator = text(&acl["node_wwn"]);
        let luns =
            items(&acl["mapped_luns"]).filter_map(|it| lun(&it["tpg_lun"], &it["index"], is_on(&it["write_protect"])));
        add(initiator, login(Host::named(initiator), acl, group), luns.collect());
    }
    if is_on(&group["attributes"]["generate_node_acls"]) {
        let is_protected = !is_off(&group["attributes"]["demo_mode_write_protect"]);
        let mut except = Vec::from_iter(items(&group["node_acls"]).map(|acl| text(&acl["node_wwn"]).to_owned()));
        except.sort();
        let luns = items(&group["luns"]).filter_map(|it| lun(&it["index"], &it["index"], is_protected));
        add("a host without an ACL", login(Host { except, ..Host::default() }, group, group), luns.collect());
    }
    views
}
