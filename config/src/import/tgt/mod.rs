//! tgt's `targets.conf`, read as `tgt-admin` reads it at a fresh start.

mod luns;
mod syntax;

use std::collections::HashMap;
use std::path::Path;

use ipnet::IpNet;

use self::syntax::{Entry, all, one};
use super::draft::Draft;
use super::exports::{Account, Host, Portal, Target};

const GLOBAL_KEYS: [&str; 6] =
    ["target", "default-driver", "ignore-errors", "control-port", "incomingdiscoveryuser", "outgoingdiscoveryuser"];
const TARGET_KEYS: [&str; 7] =
    ["driver", "controller_tid", "state", "initiator-address", "initiator-name", "incominguser", "outgoinguser"];

/// tgt has one secret for each user, for all targets: the first that it is given.
#[derive(Default)]
struct Accounts<'a>(HashMap<&'a str, &'a str>);

impl<'a> Accounts<'a> {
    fn read(&mut self, entries: &'a [Entry], key: &'a str, draft: &mut Draft) -> Vec<Account<'a>> {
        let read = |entry: &'a Entry| {
            let (user, written) = account(&entry.value, draft);
            let secret = *self.0.entry(user).or_insert(written);
            if secret != written {
                draft.remark(format!("CHAP user {user} is given two secrets; as in tgt, the first counts everywhere"));
            }
            (user, secret)
        };
        all(entries, key).map(read).collect()
    }
}

/// `tgt-admin` splits the line at spaces, whatever its quotes, and puts the second word into a shell command.
/// The secret is empty where that fails or is in doubt, so that no host gets in by it.
fn account<'a>(line: &'a str, draft: &mut Draft) -> Account<'a> {
    let mut words = line.split_whitespace();
    let user = words.next().unwrap_or_default();
    let word = words.next().unwrap_or_default();
    let what = format!("the secret of CHAP user {user}");
    let Some(secret) = unquoted(word) else {
        let why = "tgt-admin ends it at the first space and hands it to a shell, which refuses or drops its quotes; \
                   write it without spaces and quotes, and import again";
        draft.leave_out(what, why);
        return (user, "");
    };
    if words.next().is_some() {
        draft.remark(format!("{what} ends at its first space, as in tgt"));
    }
    if !word.starts_with('\'') && secret.contains(['$', '`', '\\', ';', '&', '|', '<', '>', '(', ')']) {
        draft.remark(format!(
            "{what} is kept as written, but tgt-admin's shell may have changed it; compare with a host's"
        ));
    }
    (user, secret)
}

/// `None` if it has quotes other than one pair around it all.
fn unquoted(word: &str) -> Option<&str> {
    const QUOTES: [char; 2] = ['"', '\''];
    let within = |quote: char| word.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote));
    if word.contains(QUOTES) { QUOTES.into_iter().find_map(within) } else { Some(word) }
}

pub(super) fn read(text: &str, file: &Path, draft: &mut Draft) -> Result<(), String> {
    let entries = syntax::parse(text, file)?;
    if !entries.is_empty() && entries.iter().all(|it| !GLOBAL_KEYS.contains(&it.key.as_str())) {
        return Err(super::unknown_format(file));
    }
    draft.leave_out_settings("tgt", entries.iter().map(|it| it.key.as_str()).filter(|key| !GLOBAL_KEYS.contains(key)));
    let mut accounts = Accounts::default();
    let incoming = accounts.read(&entries, "incomingdiscoveryuser", draft);
    let outgoing = accounts.read(&entries, "outgoingdiscoveryuser", draft);
    if !incoming.is_empty() {
        draft.guard_discovery(&Host::default().with_any_of(&incoming, outgoing.first().copied()));
    }
    let mut targets = Vec::from_iter(all(&entries, "target"));
    targets.sort_by_key(|target| &target.value);
    let mut disks = luns::Disks::of(&targets);
    let mut tid = 0u32;
    for target in targets {
        let name = target.value.as_str();
        let options = target.inner();
        tid = one(options, "controller_tid").and_then(|tid| tid.parse().ok()).unwrap_or(tid.saturating_add(1));
        let keys = options.iter().map(|it| it.key.as_str());
        draft.leave_out_settings(name, keys.filter(|key| !TARGET_KEYS.contains(key) && !luns::is_known(key)));
        let luns = luns::read(options, tid, &mut disks, draft)?;
        let incoming = accounts.read(options, "incominguser", draft);
        let outgoing = accounts.read(options, "outgoinguser", draft);
        let hosts = hosts(target, draft);
        let hosts = hosts.iter().flat_map(|host| host.with_any_of(&incoming, outgoing.first().copied()));
        let driver = one(options, "driver").or(one(&entries, "default-driver")).unwrap_or("iscsi");
        let portals = portals(target, driver, draft);
        draft.target(Target::iscsi(name, hosts.collect(), luns), &portals);
    }
    draft.remark("tgt's own addresses are not in its config; check `listen`, which has its defaults");
    Ok(())
}

fn portals(target: &Entry, driver: &str, draft: &mut Draft) -> Vec<Portal> {
    if one(target.inner(), "state") == Some("offline") {
        draft.remark(format!("{} is offline, so it is on no port", target.value));
        return Vec::new();
    }
    if !["iscsi", "iser"].contains(&driver) {
        draft.leave_out(format!("driver {driver} of {}", target.value), "only iscsi and iser are served");
        return Vec::new();
    }
    ["0.0.0.0", "::"].iter().filter_map(|address| draft.portal(driver, address, 3260, Some(1))).collect()
}

fn matches_nobody(address: &str) -> bool {
    match address.replace(['[', ']'], "").parse() {
        Ok(IpNet::V4(subnet)) => subnet != subnet.trunc() || !(1..32).contains(&subnet.prefix_len()),
        Ok(IpNet::V6(subnet)) => subnet.prefix_len() == 128,
        Err(_) => false,
    }
}

/// A listed address admits a host, and so does a listed name. With no address listed, every address is.
fn hosts(target: &Entry, draft: &mut Draft) -> Vec<Host> {
    let list = |key| Vec::from_iter(all(target.inner(), key).flat_map(|it| it.value.split_whitespace()));
    let addresses = list("initiator-address");
    let names = list("initiator-name");
    if one(target.inner(), "initiator-address").is_none() || addresses.contains(&"ALL") {
        if !names.is_empty() {
            draft.remark(format!(
                "{} admits every host, as in tgt: initiator-name keeps none out while all addresses are allowed",
                target.value
            ));
        }
        return vec![Host::default()];
    }
    let (unmatched, addresses): (Vec<&str>, Vec<&str>) = addresses.into_iter().partition(|it| matches_nobody(it));
    for subnet in unmatched {
        let why = "tgt admits no host by a subnet of this form; add the address or subnet that was meant";
        draft.leave_out(format!("initiator-address {subnet} of {}", target.value), why);
    }
    let by_address = addresses.into_iter().map(|address| Host { from: Some(vec![address.into()]), ..Host::default() });
    by_address.chain(names.into_iter().map(Host::named)).collect()
}
