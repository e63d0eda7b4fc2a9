//! The protocol that a connection speaks, behind the few calls that its core makes of any of them.

use tiderace_bdev::{Event, Storage, Ticket};
use tiderace_iscsi::{self as iscsi, Session, iser};
use tiderace_rdma::{Endpoint, Verbs};
use tiderace_reactor::{Buffer, Cause, Time};
use tiderace_scsi::Unit;
use tiderace_srp::{self as srp, Channel, DescriptorCounts};
use tiderace_tcp::Stream;

pub enum Protocol {
    Iscsi(Session, iscsi::tcp::Framing),
    Iser(Session, iser::Framing),
    Srp(Channel),
}

/// What a protocol wants of the control core.
pub enum Request {
    Iscsi(iscsi::Request),
    Srp(srp::Request),
}

/// What the control core tells one connection's protocol.
pub enum Notice {
    Iscsi(iscsi::Reply),
    /// Its RDMA connection has been accepted.
    Accepted,
    /// Its host has aborted all commands for a logical unit, on this connection or another.
    Clear {
        round: u64,
        unit: Unit,
    },
    /// The reset that it asked for is over.
    ResetDone,
}

/// Makes the same call of whichever protocol it is.
macro_rules! any {
    ($protocol:expr, $it:ident => $call:expr) => {
        match $protocol {
            Protocol::Iscsi($it, _) | Protocol::Iser($it, _) => $call,
            Protocol::Srp($it) => $call,
        }
    };
}

impl Protocol {
    #[inline]
    pub(super) fn poll_stream(&mut self, stream: &mut Stream, storage: &mut Storage) -> Result<(), Cause> {
        match self {
            Self::Iscsi(session, framing) => framing.poll(session, stream, storage),
            Self::Iser(..) | Self::Srp(_) => unreachable!("a listener's scheme chooses both link and protocol"),
        }
    }

    #[inline]
    pub(super) fn poll_endpoint<V: Verbs>(
        &mut self,
        Endpoint { inbound, outbound, .. }: &mut Endpoint<V>,
        storage: &mut Storage,
        descriptors: &mut DescriptorCounts,
    ) -> Result<(), Cause> {
        match self {
            Self::Iser(session, framing) => framing.poll(session, inbound, outbound, storage),
            Self::Srp(channel) => channel.poll(inbound, outbound, storage, descriptors),
            Self::Iscsi(..) => unreachable!("a listener's scheme chooses both link and protocol"),
        }
    }

    #[inline]
    pub(super) fn take_request(&mut self) -> Option<Request> {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.take_request().map(Request::Iscsi),
            Self::Srp(channel) => channel.take_request().map(Request::Srp),
        }
    }

    pub(super) fn notify(&mut self, notice: Notice, storage: &mut Storage) {
        match (self, notice) {
            (Self::Iscsi(session, _) | Self::Iser(session, _), Notice::Iscsi(reply)) => {
                session.reply(reply, storage.now())
            }
            (Self::Iscsi(session, _) | Self::Iser(session, _), Notice::ResetDone) => session.reset_done(),
            (Self::Srp(channel), Notice::Accepted) => channel.accepted(storage.now()),
            (Self::Srp(channel), Notice::Clear { round, unit }) => channel.clear(round, unit, storage),
            (Self::Srp(channel), Notice::ResetDone) => channel.reset_done(),
            _ => unreachable!("the control core knows each connection's protocol"),
        }
    }

    /// Some host has reset these volumes.
    pub(super) fn reset(&mut self, is_reset: impl Fn(u16) -> bool, by_this_connection: bool, storage: &mut Storage) {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.reset(is_reset, by_this_connection, storage),
            Self::Srp(channel) => channel.reset(is_reset, storage),
        }
    }

    /// The peer has taken data from a full socket. Our ping may be far behind that.
    pub(super) fn heard_peer(&mut self, now: Time) {
        if let Self::Iscsi(session, _) = self {
            session.heard_peer(now);
        }
    }

    /// Whether all that it has said is with its link.
    pub(super) fn is_idle(&self) -> bool {
        !matches!(self, Self::Iscsi(_, framing) if !framing.is_idle())
    }

    /// The buffer of a message that will never be finished. Call once the stream has drained.
    pub(super) fn take_buffer(&mut self) -> Option<Buffer> {
        if let Self::Iscsi(_, framing) = self { framing.take_buffer() } else { None }
    }

    #[inline]
    pub(super) fn handle(&mut self, ticket: Ticket, event: Event, storage: &mut Storage) {
        any!(self, it => it.handle(ticket, event, storage))
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub(super) fn tick(&mut self, now: Time) -> Result<bool, Cause> {
        any!(self, it => it.tick(now))
    }

    pub(super) fn volume_returned(&mut self, volume: u16) {
        any!(self, it => it.volume_returned(volume))
    }

    pub(super) fn stop(&mut self) {
        any!(self, it => it.stop())
    }

    #[inline]
    pub(super) fn ended(&self) -> Option<Cause> {
        any!(self, it => it.ended())
    }

    pub(super) fn close(&mut self, storage: &mut Storage) {
        any!(self, it => it.close(storage))
    }
}
