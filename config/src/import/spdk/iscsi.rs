//! SPDK's iSCSI target nodes, with their portal, initiator and CHAP groups.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Numbers, Spdk};
use crate::import::draft::Draft;
use crate::import::exports::{Host, Portal, Target};
use crate::import::json::{is_on, items, number, port, short, text};

const DEFAULT_NODE_BASE: &str = "iqn.2016-06.io.spdk";

fn is_any(entry: &str) -> bool {
    entry.eq_ignore_ascii_case("ANY") || entry.eq_ignore_ascii_case("ALL")
}

impl<'a> Spdk<'a> {
    pub(super) fn iscsi(&mut self, draft: &mut Draft) {
        let options = self.all("iscsi_set_options").pop().unwrap_or(&Value::Null);
        if is_on(&options["require_chap"]) {
            draft.guard_discovery(&self.accounts(options, &Host::default()));
        }
        let base = options["node_base"].as_str().unwrap_or(DEFAULT_NODE_BASE);
        for node in self.all("iscsi_create_target_node") {
            let name = text(&node["name"]);
            let is_full = ["iqn.", "eui.", "naa."].iter().any(|start| name.starts_with(start));
            self.target_node(&if is_full { name.into() } else { format!("{base}:{name}") }, node, draft);
        }
    }

    fn target_node(&mut self, iqn: &str, node: &'a Value, draft: &mut Draft) {
        let mut luns = Vec::new();
        let mut numbers = Numbers::starting_at(0);
        for lun in items(&node["luns"]) {
            let lun_id = numbers.take(number(&lun["lun_id"]));
            if let Some(lun) = self.lun(lun_id, text(&lun["bdev_name"]), draft) {
                luns.push(lun);
            }
        }
        draft.leave_out_settings(iqn, ["header_digest", "data_digest"].into_iter().filter(|key| is_on(&node[key])));
        let maps = items(&node["pg_ig_maps"]);
        for (key, method) in [("pg_tag", "iscsi_create_portal_group"), ("ig_tag", "iscsi_create_initiator_group")] {
            for tag in maps.clone().map(|map| &map[key]).filter(|tag| self.with(method, "tag", tag).is_empty()) {
                draft.leave_out(format!("{key} {tag} of {iqn}"), "this file makes no such group; check the tag");
            }
        }
        let tags = BTreeSet::from_iter(maps.clone().filter_map(|map| number(&map["pg_tag"])));
        if tags.is_empty() {
            draft.leave_out(iqn, "it is in no portal group");
        }
        for tag in tags {
            let groups = maps.clone().filter(|map| number(&map["pg_tag"]) == Some(tag)).map(|map| &map["ig_tag"]);
            let admitted = self.initiators(groups);
            let hosts = Vec::from_iter(admitted.iter().flat_map(|host| self.logins(node, host)));
            if hosts.is_empty() && !admitted.is_empty() {
                let why = "they must authenticate, and their secrets are not in this file";
                draft.leave_out(format!("the hosts of {iqn}"), why);
            }
            let portals = self.portals(&tag.into(), draft);
            draft.target(Target::iscsi(iqn, hosts, luns.clone()), &portals);
        }
    }

    fn portals(&mut self, tag: &Value, draft: &mut Draft) -> Vec<Portal> {
        let groups = self.with("iscsi_create_portal_group", "tag", tag);
        let portal = |portal: &Value| {
            let address = text(&portal["host"]).replace("[*]", "[::]");
            draft.portal("iscsi", &address, port(&portal["port"], 3260), short(tag))
        };
        groups.into_iter().flat_map(|it| items(&it["portals"])).filter_map(portal).collect()
    }

    /// SPDK goes through the names in order, and one with a `!` shuts that host out of all that follow.
    fn initiators(&mut self, tags: impl Iterator<Item = &'a Value>) -> Vec<Host> {
        let mut hosts = Vec::new();
        let mut denied: Vec<String> = Vec::new();
        for group in tags.filter_map(|tag| self.with("iscsi_create_initiator_group", "tag", tag).pop()) {
            let netmasks = Vec::from_iter(items(&group["netmasks"]).map(|it| text(it).to_owned()));
            let from = (!netmasks.iter().any(|it| is_any(it))).then_some(netmasks);
            for name in items(&group["initiators"]).map(text) {
                match name.strip_prefix('!') {
                    Some(name) if is_any(name) => return hosts,
                    Some(name) => denied.push(name.into()),
                    None if is_any(name) => {
                        hosts.push(Host { except: denied.clone(), from: from.clone(), ..Host::default() })
                    }
                    None if denied.iter().any(|it| it.eq_ignore_ascii_case(name)) => {}
                    None => hosts.push(Host { from: from.clone(), ..Host::named(name) }),
                }
            }
        }
        hosts
    }

    /// The ways in which this host gets in. CHAP is on offer unless it is disabled.
    fn logins(&mut self, node: &Value, host: &Host) -> Vec<Host> {
        let mut hosts = if is_on(&node["disable_chap"]) { Vec::new() } else { self.accounts(node, host) };
        if !is_on(&node["require_chap"]) {
            hosts.push(host.clone());
        }
        hosts
    }

    /// `host`, once with each of the secrets in the CHAP group that `owner` names.
    fn accounts(&mut self, owner: &Value, host: &Host) -> Vec<Host> {
        let groups = self.with("iscsi_create_auth_group", "tag", &owner["chap_group"]);
        let with_chap = |it: &Value| {
            host.with_chap((text(&it["user"]), text(&it["secret"])), (text(&it["muser"]), text(&it["msecret"])))
        };
        groups.into_iter().flat_map(|it| items(&it["secrets"])).map(with_chap).collect()
    }
}
