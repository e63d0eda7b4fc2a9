//! What a reader has found, in terms that are common to all targets.

use std::collections::BTreeMap;

use serde_json::Value;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    #[default]
    Any,
    Exact(String),
    /// With `*` and `?`.
    Pattern(String),
}

/// Who is admitted. The default is everyone.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Host {
    pub name: Name,
    /// The names and patterns of hosts that are not meant.
    pub except: Vec<String>,
    /// `None` is any address.
    pub from: Option<Vec<String>>,
    /// By our keys.
    pub secrets: BTreeMap<&'static str, String>,
}

/// A CHAP user and its secret.
pub(super) type Account<'a> = (&'a str, &'a str);

impl Host {
    pub fn named(name: &str) -> Self {
        Self { name: Name::Exact(name.into()), ..Self::default() }
    }

    /// Takes those that are not empty.
    pub fn with_secrets<const N: usize>(mut self, secrets: [(&'static str, &str); N]) -> Self {
        self.secrets.extend(secrets.into_iter().filter(|(_, it)| !it.is_empty()).map(|(key, it)| (key, it.into())));
        self
    }

    /// This host must prove `account`. If that is empty, our config refuses it, so the host is left out.
    pub fn with_chap(&self, (user, secret): Account, (target_user, target_secret): Account) -> Self {
        let mut host = self.clone();
        host.secrets.extend([("chap_user", user.into()), ("chap_secret", secret.into())]);
        host.with_secrets([("chap_target_user", target_user), ("chap_target_secret", target_secret)])
    }

    /// This host once for each account that it may prove, or as it is if there is none.
    pub fn with_any_of(&self, accounts: &[Account], target: Option<Account>) -> Vec<Self> {
        if accounts.is_empty() {
            return vec![self.clone()];
        }
        accounts.iter().map(|&account| self.with_chap(account, target.unwrap_or_default())).collect()
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lun {
    pub number: u64,
    /// From `Draft::volume`.
    pub volume: String,
    pub read_only: bool,
    pub nsid: Option<u64>,
    /// `None` is all of the target's.
    pub hosts: Option<Vec<Host>>,
}

impl Lun {
    pub fn new(number: u64, volume: String) -> Self {
        Self { number, volume, read_only: false, nsid: None, hosts: None }
    }
}

/// Where a target is offered. It comes from `Draft::portal`.
#[derive(Clone)]
pub(super) struct Portal {
    pub url: String,
    /// The portal group tag or NVMe port id, if the old target's is known.
    pub tag: Option<u16>,
}

/// The LUNs that some hosts see, under their own numbers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct View {
    pub hosts: Vec<Host>,
    pub luns: Vec<Lun>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Target {
    /// As the old target called it.
    pub name: String,
    /// Our keys for its names on the wire.
    pub settings: Value,
    pub hosts: Vec<Host>,
    pub luns: Vec<Lun>,
}

impl Target {
    pub fn iscsi(name: &str, hosts: Vec<Host>, luns: Vec<Lun>) -> Self {
        Self { name: name.into(), settings: serde_json::json!({ "iqn": name }), hosts, luns }
    }

    /// No host may be in two of the views.
    pub fn of_views(name: &str, mut views: Vec<View>) -> Self {
        views.sort();
        let mut hosts = Vec::new();
        let mut hosts_by_lun: BTreeMap<Lun, Vec<Host>> = BTreeMap::new();
        for view in views.into_iter().filter(|view| !view.hosts.is_empty()) {
            for lun in view.luns {
                hosts_by_lun.entry(lun).or_default().extend_from_slice(&view.hosts);
            }
            hosts.extend(view.hosts);
        }
        let masked = |(lun, its): (Lun, Vec<Host>)| Lun { hosts: (its != hosts).then_some(its), ..lun };
        let luns = hosts_by_lun.into_iter().map(masked).collect();
        Self::iscsi(name, hosts, luns)
    }
}
