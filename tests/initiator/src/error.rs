//! What can go wrong in a session.

use std::{fmt, io};

use crate::Sense;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    Io(io::Error),
    /// The target closed or reset the connection.
    Closed,
    TimedOut,
    /// The target broke the protocol.
    Violation(String),
    LoginRefused {
        class: u8,
        detail: u8,
    },
    /// A Reject PDU.
    Rejected {
        reason: u8,
    },
    /// A command that had to succeed did not.
    Failed {
        status: u8,
        sense: Option<Sense>,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Closed => f.write_str("the target closed the connection"),
            Self::TimedOut => f.write_str("the target did not answer in time"),
            Self::Violation(what) => write!(f, "the target broke the protocol: {what}"),
            Self::LoginRefused { class, detail } => write!(f, "login refused with status {class:02x}{detail:02x}"),
            Self::Rejected { reason } => write!(f, "PDU rejected for reason {reason:#04x}"),
            Self::Failed { status, sense } => write!(f, "status {status:#04x}, sense {sense:?}"),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

/// Returns a violation unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Violation(format!($($message)+)));
        }
    };
}
pub(crate) use require;
