//! Tells an operator what to change, when the config has kept a host out.

use std::net::SocketAddr;

use tiderace_config::{Host, Peer, Scheme, Target};
use tiderace_reactor::{Cause, Denial};
use tiderace_tls::MAX_KEYS_TRIED;

use super::access::{Access, Arrival, Initiator};
use super::catalog::Catalog;

/// The most targets or hosts that one line names.
const NAMED: usize = 3;

fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names = Vec::from_iter(names.into_iter().take(NAMED + 1));
    if names.len() > NAMED {
        names[NAMED] = "others".into();
    }
    names.join(", ")
}

/// What a host must ask for at a listener of this scheme.
fn wire_name(target: &Target, scheme: Scheme) -> String {
    match scheme {
        Scheme::Iscsi | Scheme::Iser => target.iqn.clone(),
        Scheme::NvmeTcp | Scheme::NvmeTls | Scheme::NvmeRdma => target.nqn.clone(),
        Scheme::Srp => format!("id_ext={:016x},ioc_guid={:016x}", target.srp_id.extension(), target.srp_id.guid()),
    }
}

/// A peer chooses its name, so only a harmless one goes into a command that someone may paste.
fn name_for_shell(name: &str) -> &str {
    let is_harmless = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:_".contains(&byte));
    if is_harmless { name } else { "ITS_NAME" }
}

/// On whichever port. SRP's hosts are noted with the iSCSI name.
fn target_asked_for<'a>(access: Access<'a>, initiator: &Initiator) -> Option<&'a Target> {
    let asked = initiator.target.as_ref()?;
    let is_it = |target: &&Target| match access.arrival.url.scheme {
        Scheme::NvmeTcp | Scheme::NvmeTls | Scheme::NvmeRdma => target.nqn == *asked,
        Scheme::Srp if target.srp_id.to_string() == *asked => true,
        Scheme::Iscsi | Scheme::Iser | Scheme::Srp => target.iqn == *asked,
    };
    access.catalog.config().targets.iter().find(is_it)
}

/// The log's line for a connection that was not accepted.
pub(super) fn describe(
    catalog: &Catalog,
    listener: usize,
    peer: Option<SocketAddr>,
    initiator: Option<&Initiator>,
    cause: Cause,
) -> String {
    let url = catalog.listeners().get(listener).url();
    let Some(peer) = peer else { return format!("a connection at {url} was not accepted: {cause}") };
    let Some(initiator) = initiator else {
        return format!("a connection from {peer} at {url} was not accepted: {cause}");
    };
    let mut line = format!("a connection from {peer} ({initiator}) at {url} was not accepted: {cause}");
    if let Cause::Denied(denial) = cause {
        let arrival = Arrival::new(catalog, listener, peer, url.address);
        line += &format!("; {}", advice(Access::new(catalog, &arrival), initiator, denial));
    }
    line
}

/// The fix for a refusal.
pub(super) fn advice(access: Access, initiator: &Initiator, denial: Denial) -> String {
    if !access.listener().is_open() {
        return "its listener has been removed since".into();
    }
    let target = target_asked_for(access, initiator);
    let is_nvme = access.arrival.url.scheme.is_nvme();
    let hosts_secret = if is_nvme { "dhchap_key" } else { "chap_user and chap_secret" };
    let targets_secret = if is_nvme { "dhchap_target_key" } else { "chap_target_user and chap_target_secret" };
    let is_discovery = initiator.target.is_none();
    let table = |owner: &str| if is_discovery { format!("[{owner}]") } else { format!("[hosts.{owner}]") };
    let owners = || some_of(access.secrets(target, &initiator.name).iter().map(|secrets| table(&secrets.owner)));
    match (denial, target) {
        (Denial::NoSuchTarget, _) | (Denial::NotAllowed | Denial::Drained, None) => where_else(access, target),
        (Denial::NotAllowed, Some(target)) => how_to_admit(access, initiator, target),
        (Denial::Drained, Some(target)) => how_to_undrain(access, initiator, target),
        (Denial::MustAuthenticate | Denial::WrongSecret, _) => {
            format!("give the initiator the {hosts_secret} of {}", owners())
        }
        (Denial::GaveUpAuthenticating, _) => {
            format!("give the initiator the {hosts_secret} of {}, and any {targets_secret} there", owners())
        }
        (Denial::NoSecret, _) => format!(
            "turn authentication off in the initiator, or set {hosts_secret} in {}",
            if is_discovery { "[discovery]" } else { "a [hosts] table that the target allows" }
        ),
        (Denial::NoTargetSecret, _) => {
            format!("set {targets_secret} for {}, or turn mutual authentication off in the initiator", owners())
        }
        (Denial::NoTlsKey, _) => how_to_add_tls_key(access, initiator),
        (Denial::WrongTlsKey, _) => {
            let keys = access.catalog.config().tls_keys(&initiator.name, access.arrival.origin());
            let tables = some_of(keys.iter().map(|(owner, _)| format!("[hosts.{owner}]")));
            let limit = format!("; only {MAX_KEYS_TRIED} keys are tried, so give each host its `names`");
            format!(
                "give the initiator the tls_key of {tables}{}",
                if keys.len() > MAX_KEYS_TRIED { &limit } else { "" }
            )
        }
        (Denial::OtherTlsIdentity, _) => "insert the initiator's key for the NQNs that it connects with".into(),
    }
}

/// For a host that has asked for a target which this listener does not serve.
fn where_else(access: Access, target: Option<&Target>) -> String {
    let port = &access.port().name;
    if access.listener().only_discovery() {
        return "it is for discovery alone; connect to the address and port that discovery lists".into();
    }
    if let Some(Target { name, .. }) = target {
        return format!("target {name} is not on port {port}; add that to its `ports`, or connect to one of those");
    }
    let names = some_of(access.targets().map(|(_, target)| wire_name(target, access.arrival.url.scheme)));
    if names.is_empty() {
        format!("port {port} has no target; add one with `tiderace target add`")
    } else {
        format!("correct the name in the initiator: port {port} serves {names}")
    }
}

fn host_named<'a>(access: Access<'a>, name: &str) -> Option<&'a Host> {
    let has_name = |names: &[String]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    access.catalog.config().hosts.iter().find(|host| host.rule.names.as_deref().is_some_and(has_name))
}

fn how_to_add_address(host: &Host, arrival: &Arrival) -> String {
    let address = arrival.peer.ip().to_canonical();
    format!("host {} has this name, and other addresses; add {address} to its `from`", host.name)
}

fn how_to_add_tls_key(access: Access, initiator: &Initiator) -> String {
    match host_named(access, &initiator.name) {
        Some(host) if !host.rule.matches(&initiator.name, access.arrival.origin()) => {
            how_to_add_address(host, access.arrival)
        }
        Some(host) => format!("set tls_key_file in [hosts.{}]", host.name),
        None => format!(
            "check its name for a typing error, or run `tiderace host add HOST --name {} --tls-key-file FILE --target {}`",
            name_for_shell(&initiator.name),
            target_asked_for(access, initiator).map_or("TARGET", |target| &target.name)
        ),
    }
}

fn how_to_admit(access: Access, initiator: &Initiator, target: &Target) -> String {
    let arrival = access.arrival;
    let address = arrival.peer.ip().to_canonical();
    let name = &target.name;
    let as_local = Peer { address, is_local: true };
    if address.is_loopback() && target.allow.lets_in(&initiator.name, as_local, &initiator.proven) {
        let from = arrival.user.map_or("a user who cannot be told, as over RDMA".into(), |user| format!("user {user}"));
        return format!(
            "it comes from {from}, and target {name} admits only the kernel, root and the serving user; to admit \
             every user of this machine, add \"{address}\" to its `allow`"
        );
    }
    match host_named(access, &initiator.name) {
        Some(host) if !host.rule.matches(&initiator.name, arrival.origin()) => how_to_add_address(host, arrival),
        Some(host) if target.allow.0.contains(&host.rule) => format!(
            "host {} must prove a secret, and has proven none; iSCSI needs its `chap_secret`, NVMe its `dhchap_key` \
             or, at an nvme+tls:// listener, its `tls_key`, and SRP an entry without any",
            host.name
        ),
        Some(host) => format!("add \"{}\" to the `allow` of target {name}", host.name),
        None => {
            let name_in_shell = name_for_shell(&initiator.name);
            let command = format!("tiderace host add HOST --name {name_in_shell} --from {address} --target {name}");
            if target.allow.0.iter().any(|rule| rule.secrets.is_some()) {
                format!(
                    "check its name for a typing error; to admit it with a secret, as other hosts of target {name} \
                     have, run `{command}` with --chap-user or --dhchap-key-file"
                )
            } else {
                format!("to admit it, run `{command}`")
            }
        }
    }
}

fn how_to_undrain(access: Access, initiator: &Initiator, target: &Target) -> String {
    let port = access.port();
    let (kind, name) = match access.drained_host(&initiator.name, &initiator.proven) {
        Some(host) => ("host", &host.name),
        None if port.drain => ("port", &port.name),
        None => ("target", &target.name),
    };
    format!("to let it in, run `tiderace {kind} drain {name} --undo`")
}

/// The reason and the fix, if a host's discovery lists nothing. To the host, that looks like an empty target.
pub(super) fn explain_empty_discovery(access: Access, initiator: &Initiator) -> Option<String> {
    if access.discoverable_targets(&initiator.name).next().is_some() {
        return None;
    }
    let advice = match access.targets().next() {
        Some((_, target)) => how_to_admit(access, initiator, target),
        None => "add one with `tiderace target add`".into(),
    };
    Some(format!("no target of port {} admits this host; {advice}", access.port().name))
}
