//! Why a connection ended, in words that an operator can act on.

use std::fmt;

use crate::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    LoggedOut,
    PeerClosed,
    Replaced,
    /// With another connection that served the same host.
    SessionEnded,
    Shutdown,
    /// A queue pair cannot pass to another process.
    Upgraded,
    /// Its host has been holding up an upgrade.
    StalledInUpgrade,
    ColdReset,
    /// By a change of the config, for this reason.
    Reconfigured(&'static str),
    Dropped,
    Refused(&'static str),
    Denied(Denial),
    /// The peer broke its protocol in this way.
    Protocol(&'static str),
    LoginTimeout,
    /// Its machine does not answer.
    PeerSilent,
    /// Its machine answers, and its software does not.
    PeerQuiet,
    KeepAliveExpired,
    TransferStalled,
    /// The same, cut short because other hosts need the buffers that it holds.
    BuffersWithheld,
    Socket(Errno),
    /// The status of a failed RDMA work request.
    Completion(u32),
    /// A verbs or connection manager call failed.
    Call(&'static str, Errno),
    /// The card or its driver did something that it must not.
    Card(&'static str),
    HandshakeFailed,
    /// For OpenSSL's reason.
    TlsHandshake(&'static str),
    DeviceRemoved,
    PortDown,
    AddressChanged,
}

/// A refusal that follows from the config, so that the control core can say what to change there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    NoSuchTarget,
    NotAllowed,
    Drained,
    /// It did not try to.
    MustAuthenticate,
    /// It left in the middle.
    GaveUpAuthenticating,
    WrongSecret,
    /// It insists on authenticating, and the config has nothing to check that against.
    NoSecret,
    /// It asks us to authenticate in turn.
    NoTargetSecret,
    NoTlsKey,
    WrongTlsKey,
    /// Its Connect has other NQNs than the identity of its TLS key.
    OtherTlsIdentity,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSuchTarget => "this listener serves no target of that name",
            Self::NotAllowed => "the target's `allow` does not admit this host's name and address",
            Self::Drained => "its target, port or host is being drained",
            Self::MustAuthenticate => "it must authenticate, and did not",
            Self::GaveUpAuthenticating => {
                "it must authenticate, and gave up; it has no secret, or does not accept ours"
            }
            Self::WrongSecret => "its user or secret is wrong",
            Self::NoSecret => "it insists on a way to authenticate for which its host has no secret",
            Self::NoTargetSecret => "it asks the target to authenticate too, and its host has no secret for that",
            Self::NoTlsKey => "no host of this name and address has a TLS key",
            Self::WrongTlsKey => "its TLS key is wrong",
            Self::OtherTlsIdentity => "its TLS key was made for another host or subsystem than its Connect names",
        })
    }
}

const RETRIES_EXCEEDED: u32 = 12;
const RECEIVER_NOT_READY: u32 = 13;

impl Cause {
    pub const ROUTINE: [Self; 5] =
        [Self::LoggedOut, Self::PeerClosed, Self::SessionEnded, Self::Shutdown, Self::Upgraded];
    /// Its queue pair was in error already.
    pub const FLUSHED: Self = Self::Completion(5);
    pub const OUT_OF_MEMORY: Self =
        Self::Refused("the target is out of memory; close other connections, or raise its limit");
    pub const WRONG_HEADER_DIGEST: Self =
        Self::Protocol("wrong header digest; the network or the host's memory is corrupting data");

    /// The name that it is counted under.
    pub fn label(self) -> &'static str {
        match self {
            Self::LoggedOut => "logged_out",
            Self::PeerClosed => "peer_closed",
            Self::Replaced => "replaced",
            Self::SessionEnded => "session_ended",
            Self::Shutdown => "shutdown",
            Self::Upgraded => "upgraded",
            Self::ColdReset => "cold_reset",
            Self::Reconfigured(_) => "reconfigured",
            Self::Dropped => "dropped",
            Self::Refused(_) | Self::Denied(_) => "refused",
            Self::Protocol(_) => "protocol_error",
            Self::LoginTimeout => "login_timeout",
            Self::PeerSilent => "peer_silent",
            Self::PeerQuiet => "peer_quiet",
            Self::KeepAliveExpired => "keep_alive_expired",
            Self::TransferStalled | Self::BuffersWithheld | Self::StalledInUpgrade => "transfer_stalled",
            Self::Socket(_) => "socket_error",
            Self::Completion(RETRIES_EXCEEDED) => "retries_exceeded",
            Self::Completion(RECEIVER_NOT_READY) => "receiver_not_ready",
            Self::Completion(_) => "completion_error",
            Self::Call(..) => "call_failed",
            Self::Card(_) => "card_error",
            Self::HandshakeFailed | Self::TlsHandshake(_) => "handshake_failed",
            Self::DeviceRemoved => "device_removed",
            Self::PortDown => "port_down",
            Self::AddressChanged => "address_changed",
        }
    }

    /// Whether it is part of normal operation.
    pub fn is_routine(self) -> bool {
        Self::ROUTINE.contains(&self)
    }

    /// Whether a link that is down would have looked like this.
    pub fn is_silence(self) -> bool {
        matches!(
            self,
            Self::PeerSilent
                | Self::PeerQuiet
                | Self::KeepAliveExpired
                | Self::TransferStalled
                | Self::BuffersWithheld
                | Self::LoginTimeout
                | Self::Completion(RETRIES_EXCEEDED)
        )
    }
}

fn completion_meaning(status: u32) -> &'static str {
    match status {
        1 => "the host sent a message larger than it negotiated",
        4 => "the card refused our memory key; check the kernel log for the device",
        5 => "the queue pair went into error, usually because the host disconnected",
        9 => "the host refused a request, usually a message too large for its buffer",
        10 => "the host refused access to its buffer, usually because it had given the command up",
        RETRIES_EXCEEDED => {
            "retries exceeded: the host, its queue pair or the path to it is gone; check links and MTUs"
        }
        RECEIVER_NOT_READY => "receiver not ready: the host is alive but had no receive posted; check its load",
        _ => "check the kernel log for the device",
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::LoggedOut => f.write_str("the host logged out"),
            Self::PeerClosed => f.write_str("the host closed the connection"),
            Self::Replaced => f.write_str("the host logged in again; if this repeats, two hosts may share one name"),
            Self::SessionEnded => f.write_str("another connection of its session has ended"),
            Self::Shutdown => f.write_str("the target is stopping"),
            Self::Upgraded => f.write_str("the target has been upgraded, and RDMA hosts connect again"),
            Self::StalledInUpgrade => f.write_str(
                "the host neither sent nor took data that was due for a second, and an upgrade could not wait for it",
            ),
            Self::ColdReset => f.write_str("a host has sent its target a cold reset"),
            Self::Reconfigured(why) => write!(f, "the config has changed: {why}"),
            Self::Dropped => f.write_str("an operator has dropped it"),
            Self::Refused(why) => write!(f, "refused: {why}"),
            Self::Denied(why) => write!(f, "refused: {why}"),
            Self::Protocol(what) => write!(f, "protocol error: {what}"),
            Self::LoginTimeout => f.write_str("the host did not finish its login within login_timeout"),
            Self::PeerSilent => f.write_str("the host did not answer within peer_timeout; it is down or cut off"),
            Self::PeerQuiet => f.write_str(
                "the host's machine is up, but its initiator did not answer within quiet_timeout; it is paused or hung. \
                 Raise quiet_timeout if that is on purpose",
            ),
            Self::KeepAliveExpired => f.write_str(
                "the host sent no keep-alive within the timeout that it chose; it is down, cut off or overloaded",
            ),
            Self::TransferStalled => {
                f.write_str("the host neither sent nor took data that was due within quiet_timeout")
            }
            Self::BuffersWithheld => f.write_str(
                "the host neither sent nor took data that was due within peer_timeout, and other hosts need the \
                 buffers that it held; raise `pool` to give it longer",
            ),
            Self::Socket(errno) => write!(f, "the socket failed: {errno}"),
            Self::Completion(status) => write!(f, "completion status {status}: {}", completion_meaning(status)),
            Self::Call(call, Errno::NOMEM) => {
                write!(f, "cannot {call}: out of memory or locked memory; raise the limit (ulimit -l, LimitMEMLOCK=)")
            }
            Self::Call(call, errno) => write!(f, "cannot {call}: {errno}; check the kernel log for the device"),
            Self::Card(what) => write!(f, "{what}; check the kernel log for the device"),
            Self::HandshakeFailed => {
                f.write_str("the host rejected or never answered our accept; check the path back to it")
            }
            Self::TlsHandshake(why) => {
                write!(f, "the TLS handshake failed: {why}; the host must use TLS 1.3 with a key from `nvme gen-tls-key`")
            }
            Self::DeviceRemoved => f.write_str("its RDMA device was removed or failed"),
            Self::PortDown => f.write_str("its RDMA port is down; check the link"),
            Self::AddressChanged => f.write_str("its address moved to another device, as in a bonding failover"),
        }
    }
}
