//! The protocol that a connection speaks, behind the few calls that its core makes of any of them.

use std::time::Duration;

use tiderace_bdev::{CommandHandle, Event, PolicyEvent, Storage};
use tiderace_iscsi::{self as iscsi, Session, iser};
use tiderace_nvmf::{self as nvmf, Queue};
use tiderace_rdma::{Endpoint, Verbs};
use tiderace_reactor::{Buffer, CHUNK_BYTES, Cause, Time, Timeouts, wide};
use tiderace_scsi::{Nexus, Unit};
use tiderace_srp::{self as srp, Channel, DescriptorCounts};
use tiderace_tcp::Stream;

pub enum Protocol {
    Iscsi(Session, iscsi::tcp::Framing),
    Iser(Session, iser::Framing),
    Srp(Channel),
    NvmeTcp(Queue, nvmf::tcp::Framing),
    NvmeRdma(Queue, nvmf::rdma::Framing),
}

/// What a protocol wants of the control core.
pub enum Request {
    Iscsi(iscsi::Request),
    Srp(srp::Request),
    Nvme(nvmf::Request),
}

/// What the control core tells one connection's protocol.
pub enum Notice {
    Iscsi(iscsi::Reply),
    Nvme(Box<nvmf::Notice>),
    /// The config has changed what its host sees.
    Nexus(Box<Nexus>),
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
            Protocol::NvmeTcp($it, _) | Protocol::NvmeRdma($it, _) => $call,
        }
    };
}

impl Protocol {
    #[inline]
    pub(super) fn poll_stream(&mut self, stream: &mut Stream, storage: &mut Storage) -> Result<(), Cause> {
        match self {
            Self::Iscsi(session, framing) => framing.poll(session, stream, storage),
            Self::NvmeTcp(queue, framing) => framing.poll(queue, stream, storage),
            Self::Iser(..) | Self::Srp(_) | Self::NvmeRdma(..) => {
                unreachable!("a listener's scheme chooses both link and protocol")
            }
        }
    }

    /// A poll that has something to send starts no further receive of bulk data once it has this much.
    #[inline]
    pub fn bulk_bytes_before_answering(&self) -> usize {
        // An NVMe host sends no such data without an R2T, so that is worth sending after any receive.
        if matches!(self, Self::NvmeTcp(..)) { 1 } else { wide(CHUNK_BYTES) }
    }

    /// Lets `receive` put the next bytes of the stream straight into an I/O buffer, if they are bulk data. Says whether it has.
    #[inline]
    pub(super) fn receive_bulk(&mut self, storage: &mut Storage, receive: impl FnOnce(&mut [u8]) -> usize) -> bool {
        match self {
            Self::Iscsi(session, framing) => framing.receive_bulk(session, storage, receive),
            Self::NvmeTcp(queue, framing) => framing.receive_bulk(queue, storage, receive),
            Self::Iser(..) | Self::Srp(_) | Self::NvmeRdma(..) => false,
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
            Self::NvmeRdma(queue, framing) => framing.poll(queue, inbound, outbound, storage),
            Self::Iscsi(..) | Self::NvmeTcp(..) => unreachable!("a listener's scheme chooses both link and protocol"),
        }
    }

    #[inline]
    pub(super) fn take_request(&mut self) -> Option<Request> {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.take_request().map(Request::Iscsi),
            Self::Srp(channel) => channel.take_request().map(Request::Srp),
            Self::NvmeTcp(queue, _) | Self::NvmeRdma(queue, _) => queue.take_request().map(Request::Nvme),
        }
    }

    pub(super) fn notify(&mut self, notice: Notice, storage: &mut Storage) {
        match (self, notice) {
            (Self::Iscsi(session, _) | Self::Iser(session, _), Notice::Iscsi(reply)) => {
                session.reply(reply, storage.now())
            }
            (Self::Iscsi(session, _) | Self::Iser(session, _), Notice::ResetDone) => session.reset_done(),
            (Self::Iscsi(session, _) | Self::Iser(session, _), Notice::Nexus(nexus)) => {
                session.update_lun_map(*nexus, storage)
            }
            (Self::Srp(channel), Notice::Nexus(nexus)) => channel.update_lun_map(*nexus, storage),
            (Self::Srp(channel), Notice::Accepted) => channel.accepted(storage.now()),
            (Self::Srp(channel), Notice::Clear { round, unit }) => channel.clear(round, unit, storage),
            (Self::Srp(channel), Notice::ResetDone) => channel.reset_done(),
            (Self::NvmeTcp(queue, _) | Self::NvmeRdma(queue, _), Notice::Nvme(notice)) => {
                queue.notify(*notice, storage)
            }
            _ => unreachable!("the control core knows each connection's protocol"),
        }
    }

    /// Some host has reset these volumes.
    pub(super) fn reset(&mut self, is_reset: impl Fn(u16) -> bool, by_this_connection: bool, storage: &mut Storage) {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.reset(is_reset, by_this_connection, storage),
            Self::Srp(channel) => channel.reset(is_reset, storage),
            // NVMe has no way to tell a host of it.
            Self::NvmeTcp(..) | Self::NvmeRdma(..) => {}
        }
    }

    /// The peer has taken data from a full socket. Our ping may be far behind that.
    pub(super) fn note_peer_activity(&mut self, now: Time) {
        if let Self::Iscsi(session, _) = self {
            session.note_peer_activity(now);
        }
    }

    /// Whether all that it has said is with its link.
    pub(super) fn is_idle(&self) -> bool {
        match self {
            Self::Iscsi(_, framing) => framing.is_idle(),
            Self::NvmeTcp(_, framing) => framing.is_idle(),
            _ => true,
        }
    }

    /// The buffer of a message that will never be finished. Call once the stream has drained.
    pub(super) fn take_buffer(&mut self) -> Option<Buffer> {
        if let Self::Iscsi(_, framing) = self { framing.take_buffer() } else { None }
    }

    #[inline]
    pub(super) fn handle(&mut self, handle: CommandHandle, event: Event, storage: &mut Storage) {
        any!(self, it => it.handle(handle, event, storage))
    }

    /// Checks the deadlines. An error ends the connection; `true` asks for a poll.
    pub(super) fn tick(&mut self, timeouts: Timeouts, now: Time) -> Result<bool, Cause> {
        any!(self, it => it.tick(timeouts, now))
    }

    pub(super) fn is_logged_in(&self) -> bool {
        any!(self, it => it.is_logged_in())
    }

    /// Whether a target has admitted it. Unlike [`Self::is_logged_in`], that lasts, and does not hold for discovery.
    pub(super) fn has_target(&self) -> bool {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.has_target(),
            Self::NvmeTcp(queue, _) | Self::NvmeRdma(queue, _) => queue.has_target(),
            // Its login comes before its connection.
            Self::Srp(_) => true,
        }
    }

    /// How long data that the host owes has been at a standstill.
    pub(super) fn data_overdue(&self, now: Time) -> Duration {
        match self {
            Self::Iscsi(session, _) => session.data_overdue(now),
            Self::NvmeTcp(queue, _) => queue.data_overdue(now),
            // Over RDMA the card sends it, whatever the software does.
            Self::Iser(..) | Self::Srp(_) | Self::NvmeRdma(..) => Duration::ZERO,
        }
    }

    /// How long the host has said that it may be silent.
    pub(super) fn keep_alive(&self) -> Duration {
        match self {
            Self::NvmeTcp(queue, _) | Self::NvmeRdma(queue, _) => queue.keep_alive(),
            Self::Iscsi(..) | Self::Iser(..) | Self::Srp(_) => Duration::ZERO,
        }
    }

    /// See [`Time::excuse`].
    pub(super) fn excuse(&mut self, stall: Duration, now: Time) {
        any!(self, it => it.excuse(stall, now))
    }

    /// What it reads next may have waited so long, while its host repeated it on another path.
    pub(super) fn input_is_delayed(&mut self, delay: Duration, now: Time) {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.input_is_delayed(delay),
            Self::Srp(channel) => channel.input_is_delayed(delay, now),
            // An NVMe host repeats a command only after it has closed the controller.
            Self::NvmeTcp(..) | Self::NvmeRdma(..) => {}
        }
    }

    /// Watches late writes, and wakes the commands that are held for a volume. `true` asks for a poll.
    pub(super) fn review_tasks(&mut self, storage: &mut Storage) -> bool {
        any!(self, it => it.review_tasks(storage))
    }

    pub(super) fn volume_returned(&mut self, volume: u16) {
        match self {
            Self::Iscsi(session, _) | Self::Iser(session, _) => session.volume_returned(volume),
            Self::Srp(channel) => channel.volume_returned(volume),
            // The controller tells the host.
            Self::NvmeTcp(..) | Self::NvmeRdma(..) => {}
        }
    }

    /// The volume's policy has changed.
    pub(super) fn notify_event(&mut self, volume: u16, event: &PolicyEvent, storage: &mut Storage) {
        any!(self, it => it.notify_event(volume, event, storage))
    }

    /// Whether it has no open command, and is between two messages.
    pub(super) fn is_at_rest(&mut self) -> bool {
        let is_between_messages = match self {
            Self::Iscsi(_, framing) => framing.is_at_rest(),
            Self::NvmeTcp(_, framing) => framing.is_at_rest(),
            _ => true,
        };
        is_between_messages && any!(self, it => it.is_at_rest())
    }

    /// Whether it has taken a PDU from its byte stream in part.
    pub(super) fn is_amid_pdu(&self) -> bool {
        match self {
            Self::Iscsi(_, framing) => framing.is_amid_pdu(),
            Self::NvmeTcp(_, framing) => framing.is_amid_pdu(),
            _ => false,
        }
    }

    /// Whether it cannot come to rest without a further message from its host.
    pub(super) fn needs_input(&self) -> bool {
        match self {
            Self::Iscsi(session, framing) => framing.needs_input(session),
            Self::NvmeTcp(queue, framing) => framing.needs_input(queue),
            Self::NvmeRdma(queue, _) => queue.awaits_fused_command(),
            Self::Iser(..) | Self::Srp(_) => false,
        }
    }

    /// The volume of some open command.
    pub(super) fn volume_in_use(&mut self) -> Option<u16> {
        any!(self, it => it.volume_in_use())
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
