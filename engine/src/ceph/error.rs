//! What goes wrong in a pool in Ceph.

use tiderace_ceph::{BLOCKLISTED, ConnectError, Errno};
use tiderace_config::CephAccess;
use tiderace_config::text::{printable, printable_path};

pub(super) const NO_ANSWER: &str = "its cluster does not answer; check `ceph status`, and the network to it";
pub(super) const FULL: &str =
    "Ceph says that it is full, so its writes wait; add OSDs, raise its quota or delete data (see `ceph df`)";

/// Each displays as one line, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum CephError {
    #[error("pool {pool} is offline: {why}")]
    Offline { pool: String, why: String },
    #[error("pool {0}: {FULL}")]
    Full(String),
    #[error("{}", printable(.0))]
    Missing(String),
    /// Something else has its name.
    #[error("{}", printable(.0))]
    Exists(String),
    #[error("{}", printable(.0))]
    InUse(String),
    #[error("{}", printable(.0))]
    Refused(String),
    #[error("{}", printable(&.0.to_string()))]
    Rados(#[from] tiderace_group::Error),
}

pub(super) fn advice(errno: Errno) -> &'static str {
    match errno {
        BLOCKLISTED => "Ceph has blocklisted this connection, which is made afresh; try again",
        Errno::PERM | Errno::ACCESS => {
            "give its user the caps `mon 'profile rbd' osd 'profile rbd'` with `ceph auth caps`"
        }
        Errno::NOSPC | Errno::DQUOT => "the pool is full; add OSDs, raise its quota or delete data (see `ceph df`)",
        Errno::ROFS | Errno::BUSY => "another client of Ceph has the image; see `rbd status`",
        _ => "check `ceph status`, and try again",
    }
}

/// `doing` continues "cannot".
pub fn cannot(doing: impl Into<String>) -> impl FnOnce(Errno) -> CephError {
    move |errno| CephError::Refused(format!("cannot {}: {errno}; {}", doing.into(), advice(errno)))
}

pub(super) fn explain_connect(error: ConnectError, access: &CephAccess) -> String {
    let conf = access.conf.as_deref().map_or("/etc/ceph/ceph.conf".into(), printable_path);
    let user = format!("client.{}", printable(access.user.as_deref().unwrap_or("admin")));
    let keyring = access.keyring.as_deref().map_or(format!("the keyring of {conf}"), printable_path);
    match error {
        ConnectError::NoLibrary(why) => why,
        ConnectError::Conf(errno) => format!(
            "cannot read {conf}: {errno}; copy the cluster's there (`ceph config generate-minimal-conf`), or set conf"
        ),
        ConnectError::Connect(Errno::TIMEDOUT) => {
            format!("no monitor answers; check mon_host in {conf}, `ceph status`, and the network to them")
        }
        ConnectError::Connect(Errno::ACCESS | Errno::PERM) => format!(
            "Ceph refuses the key of {user}, or {keyring} cannot be read or has none; put `ceph auth get {user}` there, \
             or set user and keyring"
        ),
        ConnectError::Connect(errno) => format!(
            "cannot connect as {user}: {errno}; see that {conf} has mon_host, and that {keyring} is there with \
             `ceph auth get {user}` in it, or set user and keyring"
        ),
    }
}
