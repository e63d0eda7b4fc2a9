//! What the engine's calls fail with.

use tiderace_config::Step;
use tiderace_config::edit::EditError;
use tiderace_config::text::printable;

use crate::ceph::CephError;
use crate::pools::{PoolError, is_full};
use crate::state::StateError;

/// One line, with the cause and the fix.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Why a running engine has not done what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", printable(.message))]
pub struct CallError {
    pub kind: CallErrorKind,
    /// With the cause and the fix.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallErrorKind {
    /// The engine is starting, stopping or swamped with calls.
    Unavailable,
    /// Nothing was changed.
    Refused,
    /// The change would lose something, and was not forced.
    NeedsForce,
    /// Another generation of the config is in force than the one that was named.
    Stale,
    /// The change may yet be made.
    Unfinished,
    /// Something else has that name.
    Exists,
    NotFound,
    /// A volume, a LUN, a snapshot or a job needs it.
    InUse,
    NoSpace,
    Cancelled,
}

impl CallError {
    pub(crate) fn new(kind: CallErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn refused(message: impl ToString) -> Self {
        Self::new(CallErrorKind::Refused, message)
    }

    pub(crate) fn no_such(kind: &str, name: &str) -> Self {
        Self::new(CallErrorKind::NotFound, format!("there is no {kind} {name}; see `tiderace {kind} list`"))
    }

    pub(crate) fn for_lack_of_force(Step { action, text, needs_force, .. }: &Step, is_more: bool) -> Self {
        let more = if is_more { ", and there is more (see --dry-run)" } else { "" };
        let loss = needs_force.unwrap_or_default();
        Self::needs_force(format!("to {action} {text} {loss}{more}; add --force if you mean that"))
    }

    pub(crate) fn needs_force(message: String) -> Self {
        Self::new(CallErrorKind::NeedsForce, message)
    }
}

impl From<EditError> for CallError {
    fn from(error: EditError) -> Self {
        let kind = match error {
            EditError::Exists(_) => CallErrorKind::Exists,
            EditError::NotFound(_) | EditError::AlreadyGone(_) => CallErrorKind::NotFound,
            EditError::InUse(_) => CallErrorKind::InUse,
            EditError::Invalid(_) => CallErrorKind::Refused,
        };
        Self::new(kind, error)
    }
}

impl From<PoolError> for CallError {
    fn from(error: PoolError) -> Self {
        let kind = match &error {
            PoolError::Io { cause, .. } => CallErrorKind::of(cause),
            PoolError::Foreign(_) | PoolError::Twice(..) => CallErrorKind::Exists,
            PoolError::Locked(_) | PoolError::Guest(_) => CallErrorKind::InUse,
            PoolError::NoFolder(_) | PoolError::NotMounted(_) => CallErrorKind::NotFound,
            PoolError::Damaged { .. } | PoolError::NoAnswer(_) | PoolError::Outdated(_) => CallErrorKind::Refused,
        };
        Self::new(kind, error)
    }
}

impl From<CephError> for CallError {
    fn from(error: CephError) -> Self {
        let kind = match &error {
            CephError::Full(_) => CallErrorKind::NoSpace,
            CephError::Missing(_) => CallErrorKind::NotFound,
            CephError::Exists(_) => CallErrorKind::Exists,
            CephError::InUse(_) => CallErrorKind::InUse,
            CephError::Offline { .. } | CephError::Refused(_) | CephError::Rados(_) => CallErrorKind::Refused,
        };
        Self::new(kind, error)
    }
}

impl CallErrorKind {
    pub(crate) fn of(error: &std::io::Error) -> Self {
        match error.kind() {
            _ if is_full(error) => Self::NoSpace,
            std::io::ErrorKind::DirectoryNotEmpty => Self::Exists,
            _ => Self::Refused,
        }
    }
}

impl From<StateError> for CallError {
    fn from(error: StateError) -> Self {
        let kind =
            if let StateError::Io { cause, .. } = &error { CallErrorKind::of(cause) } else { CallErrorKind::Refused };
        Self::new(kind, error)
    }
}
