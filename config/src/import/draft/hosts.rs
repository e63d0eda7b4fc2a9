//! The `[hosts]` and `[discovery]` tables.

use serde_json::{Value, json};

use super::{Draft, check, fresh_name};
use crate::import::exports::{Host, Name};

/// SPDK takes `192.0.2.7/24` for the whole subnet, and other targets put IPv6 addresses in brackets.
fn subnet(text: &str) -> String {
    let text = text.replace(['[', ']'], "");
    text.parse::<ipnet::IpNet>().map_or(text, |subnet| subnet.trunc().to_string())
}

/// Takes the target's own CHAP account out of a table if a host proves itself with the same secret, as RFC 7143, 9.2.1,
/// forbids. Hosts that do not ask for mutual CHAP still get in. Gives the loss.
fn keep_one_way(table: &mut Value, hosts_secrets: &[Value], owner: &str) -> Option<String> {
    let table = table.as_object_mut()?;
    if !hosts_secrets.contains(table.get("chap_target_secret")?) {
        return None;
    }
    table.retain(|key, _| !key.starts_with("chap_target_"));
    Some(format!(
        "mutual CHAP for {owner}: a host proves itself with the same secret; set chap_target_user and a new chap_target_secret"
    ))
}

/// Whether our reader takes the secrets and the rest of this table, once [`Draft::part_secrets`] has been over it.
fn check_account(mut table: Value, place: impl Fn(Value) -> Value) -> Result<(), String> {
    let own_secret = [table["chap_secret"].clone()];
    keep_one_way(&mut table, &own_secret, "");
    check(&place(table))?;
    Ok(())
}

impl Draft {
    /// For when all hosts are known.
    pub(super) fn part_secrets(&mut self) {
        let tables = self.hosts.values().chain(&self.discovery);
        let hosts_secrets = Vec::from_iter(tables.filter_map(|table| table.get("chap_secret").cloned()));
        for (name, table) in &mut self.hosts {
            if let Some(loss) = keep_one_way(table, &hosts_secrets, &format!("[hosts.{name}]")) {
                self.losses.push(loss);
            }
        }
        if let Some(table) = &mut self.discovery
            && let Some(loss) = keep_one_way(table, &hosts_secrets, "[discovery]")
        {
            self.losses.push(loss);
        }
    }

    /// Gives the entries of an `allow` list.
    pub(super) fn allow(&mut self, hosts: &[Host], target: &str) -> Vec<String> {
        let mut entries = Vec::from_iter(hosts.iter().filter_map(|host| self.host(host, target)));
        entries.sort();
        entries.dedup();
        entries
    }

    fn host(&mut self, host: &Host, target: &str) -> Option<String> {
        if *host == Host::default() {
            return Some("any".into());
        }
        let from = host.from.as_ref().map(|all| Vec::from_iter(all.iter().map(|text| subnet(text))));
        let name = match &host.name {
            Name::Exact(name) if name.contains(['*', '?', '!']) => {
                self.leave_out(
                    format!("host {name} of {target}"),
                    "the old target took this for a name, not a pattern",
                );
                return None;
            }
            Name::Exact(name) | Name::Pattern(name) => Some(name.as_str()),
            Name::Any => (!host.except.is_empty()).then_some("*"),
        };
        let exclusions = host.except.iter().map(|name| format!("!{name}"));
        let names = name.map(|name| Vec::from_iter([name.to_owned()].into_iter().chain(exclusions)));
        let mut settings = json!({ "names": names, "from": from });
        for (key, secret) in &host.secrets {
            settings[key] = json!(secret);
        }
        if let Some(name) = self.host_names.get(&settings.to_string()) {
            return Some(name.clone());
        }
        let address = from.iter().flatten().next().map(String::as_str);
        if let Err(why) = check_account(settings.clone(), |table| json!({ "hosts": { "a": table } })) {
            self.leave_out(format!("host {} of {target}", name.or(address).unwrap_or("*")), why);
            return None;
        }
        let wish = match (name, address) {
            (Some(name), _) if name.ends_with('*') => "others".into(),
            (Some(name), _) => name.into(),
            (None, Some(address)) => format!("from-{}", address.replace([':', '/'], "-")),
            (None, None) => target.into(),
        };
        let key = fresh_name(&wish, &self.hosts);
        self.host_names.insert(settings.to_string(), key.clone());
        self.hosts.insert(key.clone(), settings);
        Some(key)
    }

    /// Makes discovery ask for the first account that can be kept. If none can, it is closed.
    pub fn guard_discovery(&mut self, accounts: &[Host]) {
        for account in accounts {
            let secrets = json!(account.secrets);
            match (&self.discovery, check_account(secrets.clone(), |table| json!({ "discovery": table }))) {
                (_, Err(why)) => self.leave_out("a CHAP account for discovery", why),
                (None, Ok(_)) => self.discovery = Some(secrets),
                (Some(first), Ok(_)) if *first == secrets => {}
                (Some(_), Ok(_)) => self.leave_out("a second CHAP account for discovery", "it keeps only the first"),
            }
        }
        if self.discovery.is_none() {
            self.leave_out(
                "CHAP for discovery",
                "it has no usable secret, so [discovery] has a random one; replace it",
            );
            self.discovery = Some(json!({ "chap_user": "unknown", "chap_secret": uuid::Uuid::new_v4() }));
        }
    }
}
