//! Tells an operator what to change, when the config has kept a host out.

use tiderace_config::{Peer, Scheme, Target};
use tiderace_reactor::{Cause, Denial};

use super::connections::{Arrival, ConnectionId, Login, Record, Who};
use super::{Control, Platform};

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
        Scheme::NvmeTcp | Scheme::NvmeRdma => target.nqn.clone(),
        Scheme::Srp => format!("id_ext={:016x},ioc_guid={:016x}", target.srp_id.extension(), target.srp_id.guid()),
    }
}

/// A peer chooses its name, so only a harmless one goes into a command that someone may paste.
fn name_for_shell(name: &str) -> &str {
    let is_harmless = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:_".contains(&byte));
    if is_harmless { name } else { "ITS_NAME" }
}

impl<P: Platform> Control<P> {
    fn scheme(&self, arrival: &Arrival) -> Scheme {
        self.listeners.entries[arrival.listener].listener.scheme
    }

    /// On whichever port. SRP's hosts are noted with the iSCSI name.
    fn target_asked_for(&self, arrival: &Arrival, who: &Who) -> Option<&Target> {
        let (asked, scheme) = (who.target.as_ref()?, self.scheme(arrival));
        let is_it = |target: &&Target| match scheme {
            Scheme::NvmeTcp | Scheme::NvmeRdma => target.nqn == *asked,
            Scheme::Srp if target.srp_id.to_string() == *asked => true,
            Scheme::Iscsi | Scheme::Iser | Scheme::Srp => target.iqn == *asked,
        };
        self.config.targets.iter().find(is_it)
    }

    /// The fix for a refusal.
    pub(super) fn advice(&self, arrival: &Arrival, who: &Who, denial: Denial) -> String {
        if !self.listeners.entries[arrival.listener].is_open() {
            return "its listener has been removed since".into();
        }
        let target = self.target_asked_for(arrival, who);
        let (hosts_secret, targets_secret) = match self.scheme(arrival).is_nvme() {
            true => ("dhchap_key", "dhchap_target_key"),
            false => ("chap_user and chap_secret", "chap_target_user and chap_target_secret"),
        };
        let table = |owner: &str| if who.target.is_some() { format!("[hosts.{owner}]") } else { format!("[{owner}]") };
        let owners = || some_of(self.secrets(arrival, target, &who.initiator).iter().map(|it| table(&it.owner)));
        match (denial, target) {
            (Denial::NoSuchTarget, _) | (Denial::NotAllowed | Denial::Drained, None) => {
                self.where_else(arrival, target)
            }
            (Denial::NotAllowed, Some(target)) => self.how_to_admit(arrival, who, target),
            (Denial::Drained, Some(target)) => self.how_to_undrain(arrival, who, target),
            (Denial::MustAuthenticate | Denial::WrongSecret, _) => {
                format!("give the initiator the {hosts_secret} of {}", owners())
            }
            (Denial::GaveUpAuthenticating, _) => {
                format!("give the initiator the {hosts_secret} of {}, and any {targets_secret} there", owners())
            }
            (Denial::NoSecret, _) => format!(
                "turn authentication off in the initiator, or set {hosts_secret} in {}",
                if who.target.is_some() { "a [hosts] table that the target allows" } else { "[discovery]" }
            ),
            (Denial::NoTargetSecret, _) => {
                format!("set {targets_secret} for {}, or turn mutual authentication off in the initiator", owners())
            }
        }
    }

    /// For a host that has asked for a target which this listener does not serve.
    fn where_else(&self, arrival: &Arrival, target: Option<&Target>) -> String {
        let port = &self.port(arrival).name;
        if self.listeners.entries[arrival.listener].only_discovery {
            return "it is for discovery alone; connect to the address and port that discovery lists".into();
        }
        if let Some(Target { name, .. }) = target {
            return format!("target {name} is not on port {port}; add that to its `ports`, or connect to one of those");
        }
        match some_of(self.targets_at(arrival).map(|(_, target)| wire_name(target, self.scheme(arrival)))) {
            names if names.is_empty() => format!("port {port} has no target; add one with `tiderace target add`"),
            names => format!("correct the name in the initiator: port {port} serves {names}"),
        }
    }

    fn how_to_admit(&self, arrival: &Arrival, who: &Who, target: &Target) -> String {
        let address = arrival.peer.ip().to_canonical();
        let name = &target.name;
        if address.is_loopback() && target.allow.lets_in(&who.initiator, Peer { address, is_local: true }, &who.proven)
        {
            let from =
                arrival.user.map_or("a user who cannot be told, as over RDMA".into(), |user| format!("user {user}"));
            return format!(
                "it comes from {from}, and target {name} admits only the kernel, root and the serving user; to admit \
                 every user of this machine, add \"{address}\" to its `allow`"
            );
        }
        let has_its_name = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case(&who.initiator));
        match self.config.hosts.iter().find(|host| host.rule.names.as_deref().is_some_and(has_its_name)) {
            Some(host) if !host.rule.matches(&who.initiator, arrival.origin()) => {
                format!("host {} has this name, and other addresses; add {address} to its `from`", host.name)
            }
            Some(host) if target.allow.0.contains(&host.rule) => format!(
                "host {} must prove a secret, and has proven none; iSCSI needs its `chap_secret`, NVMe its `dhchap_key`, \
                 and SRP an entry without either",
                host.name
            ),
            Some(host) => format!("add \"{}\" to the `allow` of target {name}", host.name),
            None => {
                let name_in_shell = name_for_shell(&who.initiator);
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

    fn how_to_undrain(&self, arrival: &Arrival, who: &Who, target: &Target) -> String {
        let port = self.port(arrival);
        let host =
            self.config.hosts.iter().find(|host| host.rule.drains(&who.initiator, arrival.origin(), &who.proven));
        let (kind, name) = match host {
            Some(host) => ("host", &host.name),
            None if port.drain => ("port", &port.name),
            None => ("target", &target.name),
        };
        format!("to let it in, run `tiderace {kind} drain {name} --undo`")
    }

    /// A host that cannot answer our challenge, or doubts our answer to its own, just closes its connection.
    pub(super) fn explain_unfinished_login(&self, id: ConnectionId, cause: Cause) -> Cause {
        let record = &self.connections[&id];
        // The port of one that we have closed may be gone.
        if cause != Cause::PeerClosed || !self.listeners.entries[record.arrival.listener].is_open() {
            return cause;
        }
        let was_authenticating = match &record.login {
            Login::Iscsi(it) => it.login.has_begun_chap() && !it.login.is_complete(),
            Login::Nvme(it) => {
                it.member.is_none()
                    && it.connect.as_ref().is_some_and(|connect| !self.dhchap_keys(id, connect).is_empty())
            }
            Login::Srp(_) => false,
        };
        if was_authenticating { Cause::Denied(Denial::GaveUpAuthenticating) } else { cause }
    }

    /// To its host, a discovery that lists nothing looks like a target that serves nothing.
    pub(super) fn note_empty_discovery(&mut self, id: ConnectionId) {
        let Record { arrival, who: Some(who), .. } = &self.connections[&id] else { return };
        if self.targets_at(arrival).any(|(_, target)| target.allow.admits(&who.initiator, arrival.origin())) {
            return;
        }
        let advice = match self.targets_at(arrival).next() {
            Some((_, target)) => self.how_to_admit(arrival, who, target),
            None => "add one with `tiderace target add`".into(),
        };
        let port = &self.port(arrival).name;
        let line =
            format!("{} discovers nothing: no target of port {port} admits this host; {advice}", self.describe(id));
        self.journal.record("empty_discovery", true, line, self.now);
    }
}
