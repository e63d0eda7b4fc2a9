//! SPDK's NVMe-oF subsystems.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Numbers, Spdk};
use crate::import::draft::Draft;
use crate::import::exports::{Host, Lun, Portal, Target};
use crate::import::json::{is_on, number, port, text};

const DEFAULT_SERIAL: &str = "00000000000000000000";
const DEFAULT_MODEL: &str = "SPDK bdev Controller";
/// The calls that change a subsystem which another call has made.
const CHANGES: [&str; 5] = [
    "nvmf_subsystem_add_host",
    "nvmf_subsystem_add_listener",
    "nvmf_subsystem_add_ns",
    "nvmf_subsystem_allow_any_host",
    "nvmf_ns_add_host",
];

impl<'a> Spdk<'a> {
    pub(super) fn nvmf(&mut self, draft: &mut Draft) {
        for subsystem in self.all("nvmf_create_subsystem") {
            let nqn = &subsystem["nqn"];
            let settings = json!({
                "nqn": nqn,
                "serial": subsystem["serial_number"].as_str().unwrap_or(DEFAULT_SERIAL),
                "model": subsystem["model_number"].as_str().unwrap_or(DEFAULT_MODEL),
            });
            let hosts = self.hosts(subsystem, draft);
            let luns = self.namespaces(nqn, draft);
            let portals = self.listeners(nqn, draft);
            draft.target(Target { name: text(nqn).into(), settings, hosts, luns }, &portals);
        }
        if !self.with("nvmf_subsystem_add_listener", "nqn", &json!(tiderace_settings::DISCOVERY_NQN)).is_empty() {
            draft.leave_out("the listeners for discovery alone", "each listener answers it, and so does TCP port 8009");
        }
        self.leave_out_stray_calls(draft);
    }

    fn leave_out_stray_calls(&mut self, draft: &mut Draft) {
        let known = BTreeSet::from_iter(self.all("nvmf_create_subsystem").into_iter().map(|it| text(&it["nqn"])));
        for method in CHANGES {
            for nqn in self.all(method).into_iter().map(|call| text(&call["nqn"])) {
                let is_for_discovery =
                    method == "nvmf_subsystem_add_listener" && nqn == tiderace_settings::DISCOVERY_NQN;
                if !known.contains(nqn) && !is_for_discovery {
                    draft.leave_out(format!("{method} for {nqn}"), "this file makes no such subsystem; check the name");
                }
            }
        }
    }

    fn listeners(&mut self, nqn: &Value, draft: &mut Draft) -> Vec<Portal> {
        let mut portals = Vec::new();
        for listener in self.with("nvmf_subsystem_add_listener", "nqn", nqn) {
            let address = &listener["listen_address"];
            let host = text(&address["traddr"]);
            let what = format!("the listener of {} at {host}", text(nqn));
            let transport = text(&address["trtype"]).to_ascii_lowercase();
            let needs_tls = is_on(&listener["secure_channel"]);
            if needs_tls && transport != "tcp" {
                draft.leave_out(what, "it demands a secure channel, which only TCP has");
            } else if !["tcp", "rdma"].contains(&transport.as_str()) {
                draft.leave_out(what, format!("its transport is {transport}, and only tcp and rdma are served"));
            } else if listener["ana_state"].as_str().is_some_and(|state| state != "optimized") {
                draft.leave_out(what, "its ANA state is not optimized; add it with `paths`");
            } else {
                let scheme = format!("nvme+{}", if needs_tls { "tls" } else { &transport });
                if let Some(portal) = draft.portal(&scheme, host, port(&address["trsvcid"], 4420), None) {
                    portals.push(portal);
                }
            }
        }
        portals
    }

    /// `None` if a key of its cannot be carried over.
    fn host(&mut self, host: &Value) -> Option<Host> {
        let mut key = |name: &str| match &host[name] {
            Value::Null => Some(""),
            name => self.with("keyring_file_add_key", "name", name).pop()?["path"].as_str(),
        };
        let keys = [
            ("dhchap_key_file", key("dhchap_key")?),
            ("dhchap_target_key_file", key("dhchap_ctrlr_key")?),
            ("tls_key_file", key("psk")?),
        ];
        Some(Host::named(text(&host["host"])).with_secrets(keys))
    }

    fn hosts(&mut self, subsystem: &Value, draft: &mut Draft) -> Vec<Host> {
        let mut hosts = Vec::new();
        // Those with a key do not get in as any host.
        let mut except = Vec::new();
        for call in self.with("nvmf_subsystem_add_host", "nqn", &subsystem["nqn"]) {
            let name = text(&call["host"]);
            let host = self.host(call);
            if host.is_none() {
                draft.leave_out(format!("host {name}"), "it has a key that is not in a file");
            }
            if host.as_ref().is_none_or(|host| !host.secrets.is_empty()) {
                except.push(name.into());
            }
            if let Some(host) = host {
                hosts.push(host);
            }
        }
        let latest = self.with("nvmf_subsystem_allow_any_host", "nqn", &subsystem["nqn"]).pop().unwrap_or(subsystem);
        if is_on(&latest["allow_any_host"]) {
            hosts.push(Host { except, ..Host::default() });
        }
        hosts
    }

    fn namespaces(&mut self, nqn: &Value, draft: &mut Draft) -> Vec<Lun> {
        let mut luns = Vec::new();
        let mut nsids = Numbers::starting_at(1);
        for (place, call) in (0..).zip(self.with("nvmf_subsystem_add_ns", "nqn", nqn)) {
            let namespace = &call["namespace"];
            let bdev = text(&namespace["bdev_name"]);
            let given = number(&namespace["nsid"]).filter(|&nsid| nsid != 0);
            if let Some(nsid) = given.filter(|nsid| nsids.taken.contains(nsid)) {
                draft.leave_out_second_namespace(&format!("namespace {nsid} of {}", text(nqn)), bdev);
                continue;
            }
            let nsid = nsids.take(given);
            let Some(lun) = self.lun(place, bdev, draft) else { continue };
            let is_masked = is_on(&namespace["no_auto_visible"]) || is_on(&call["no_auto_visible"]);
            let hosts = is_masked.then(|| self.hosts_that_see(nqn, nsid));
            luns.push(Lun { nsid: Some(nsid), hosts, ..lun });
        }
        luns
    }

    fn hosts_that_see(&mut self, nqn: &Value, nsid: u64) -> Vec<Host> {
        let with_keys = self.with("nvmf_subsystem_add_host", "nqn", nqn);
        let calls =
            self.with("nvmf_ns_add_host", "nqn", nqn).into_iter().filter(|call| number(&call["nsid"]) == Some(nsid));
        calls
            .filter_map(|call| self.host(with_keys.iter().find(|it| it["host"] == call["host"]).unwrap_or(&call)))
            .collect()
    }
}
