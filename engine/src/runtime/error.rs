//! What the engine's calls fail with.

use tiderace_config::text::printable;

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
}

impl CallError {
    pub(crate) fn new(kind: CallErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn refused(message: impl ToString) -> Self {
        Self::new(CallErrorKind::Refused, message)
    }

    pub(crate) fn needs_force(message: String) -> Self {
        Self::new(CallErrorKind::NeedsForce, message)
    }
}
