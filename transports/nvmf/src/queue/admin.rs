//! A command that the control core answers.
//!
//! A card reaches its data in the pool. In a stream it takes no buffer, which an unauthenticated host could hold
//! by stalling.

use tiderace_bdev::{CommandHandle, Fetch, Owner, Storage};
use tiderace_nvme::wire::fabrics::fctype;
use tiderace_nvme::{Action, CONNECT_DATA_BYTES, Command, MAX_CAPSULE_DATA_BYTES, Reply, Status, opcode};
use tiderace_reactor::{Buffer, CHUNK_BYTES, Data, Want, narrow, wide};

enum Stage {
    /// The host's data is on its way. This much has come so far.
    Fetching(Vec<u8>),
    /// The command and its data are ready to go to the control core.
    Complete(Vec<u8>),
    /// The control core has yet to answer.
    Forwarded,
    /// The reply is going to the host. This many bytes of its data have been sent.
    Replying(Reply, u32),
}

/// The pool buffer through which a card moves the data.
enum BufferState {
    /// It has none, and has asked for none.
    None,
    /// It waits its turn at the pool.
    Requested,
    /// The pool has given it one, which its next step uses.
    Granted(Buffer),
}

impl BufferState {
    fn take_granted(&mut self) -> Option<Buffer> {
        match std::mem::replace(self, Self::None) {
            Self::Granted(buffer) => Some(buffer),
            other => {
                *self = other;
                None
            }
        }
    }
}

/// What an admin task needs of its transport next.
pub(super) enum Due {
    Nothing,
    Fetch,
    /// The reply, from this offset.
    Send(u32),
    Done(Status),
}

pub(super) struct AdminTask {
    pub command: Command,
    stage: Stage,
    buffer: BufferState,
}

impl AdminTask {
    /// `capsule` is the data that came with it. Only that of a Connect or an Authentication Send is looked at.
    pub fn new(command: &Command, host_bytes: u32, capsule: &[u8]) -> Box<Self> {
        let stage = match command.fctype() {
            Some(fctype::CONNECT) if capsule.is_empty() && host_bytes == CONNECT_DATA_BYTES => {
                Stage::Fetching(Vec::new())
            }
            Some(fctype::AUTHENTICATION_SEND)
                if capsule.is_empty() && (1..=MAX_CAPSULE_DATA_BYTES).contains(&host_bytes) =>
            {
                Stage::Fetching(Vec::new())
            }
            Some(fctype::CONNECT | fctype::AUTHENTICATION_SEND) => Stage::Complete(capsule.to_vec()),
            _ => Stage::Complete(Vec::new()),
        };
        Box::new(Self { command: *command, stage, buffer: BufferState::None })
    }

    /// Every other reply fits a page.
    pub fn reads_long_log(&self, host_bytes: u32) -> bool {
        self.command.opcode == opcode::GET_LOG_PAGE && host_bytes > 4096
    }

    /// Gives the command's data once, when all of it is here.
    pub fn forward(&mut self) -> Option<Vec<u8>> {
        let Stage::Complete(data) = &mut self.stage else { return None };
        let data = std::mem::take(data);
        self.stage = Stage::Forwarded;
        Some(data)
    }

    pub fn awaits_event(&self) -> bool {
        self.command.opcode == opcode::ASYNC_EVENT_REQUEST && matches!(self.stage, Stage::Forwarded)
    }

    pub fn reply(&mut self, reply: Reply) {
        self.stage = Stage::Replying(reply, 0);
    }

    pub fn result(&self) -> u64 {
        if let Stage::Replying(reply, _) = &self.stage { reply.result } else { 0 }
    }

    pub fn granted(&mut self, buffer: Buffer) {
        self.buffer = BufferState::Granted(buffer);
    }

    pub fn take_data(&mut self, data: &[u8]) {
        if let Stage::Fetching(so_far) = &mut self.stage {
            so_far.extend_from_slice(data);
        }
    }

    pub fn fetched(&mut self) {
        if let Stage::Fetching(data) = &mut self.stage {
            self.stage = Stage::Complete(std::mem::take(data));
        }
    }

    pub fn abort(&mut self, status: Status, storage: &mut Storage, handle: CommandHandle) {
        match std::mem::replace(&mut self.buffer, BufferState::None) {
            BufferState::None => {}
            BufferState::Requested => {
                storage.cancel_waits(|other| other == handle);
            }
            BufferState::Granted(buffer) => storage.pool.give(buffer),
        }
        self.reply(status.into());
    }

    pub fn due(&self, host_bytes: u32) -> Due {
        match &self.stage {
            Stage::Fetching(_) => Due::Fetch,
            Stage::Complete(_) | Stage::Forwarded => Due::Nothing,
            Stage::Replying(reply, _) if reply.status != Status::SUCCESS => Due::Done(reply.status),
            // Linux takes a read that succeeds with fewer bytes than it asked for as a broken connection.
            Stage::Replying(..) if host_bytes == 0 || self.command.sends_data() => Due::Done(Status::SUCCESS),
            Stage::Replying(_, sent) => Due::Send(*sent),
        }
    }

    /// With the next bytes of the reply, and zeroes past its end.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let Stage::Replying(reply, sent) = &mut self.stage else { return };
        let rest = reply.data.get(wide(*sent)..).unwrap_or_default();
        *sent += narrow(bytes.len());
        let (known, beyond) = bytes.split_at_mut(rest.len().min(bytes.len()));
        known.copy_from_slice(&rest[..known.len()]);
        beyond.fill(0);
    }

    /// Moves its data through the pool.
    pub fn step(&mut self, host_bytes: u32, storage: &mut Storage, owner: Owner) -> Action {
        let due = self.due(host_bytes);
        let len = match due {
            Due::Nothing => return Action::Wait,
            Due::Done(status) => {
                if let Some(buffer) = self.buffer.take_granted() {
                    storage.pool.give(buffer);
                }
                return Action::Done(status);
            }
            Due::Fetch => host_bytes,
            Due::Send(offset) => (host_bytes - offset).min(CHUNK_BYTES),
        };
        if matches!(self.buffer, BufferState::None) {
            let want = Want { bytes: len, payer: owner.payer, arriving: false };
            self.buffer = match storage.request_buffer(owner.handle, want) {
                Some(buffer) => BufferState::Granted(buffer),
                None => BufferState::Requested,
            };
        }
        let Some(mut buffer) = self.buffer.take_granted() else { return Action::Wait };
        let Due::Send(offset) = due else { return Action::Fetch(Fetch { offset: 0, len, buffer }) };
        self.fill(&mut buffer.bytes_mut()[..wide(len)]);
        Action::Send { offset, data: Data::new(buffer, len), last: offset + len == host_bytes }
    }
}
