//! What a queue keeps for each open command.

use tiderace_bdev::{CommandHandle, Intake};

use super::admin::AdminTask;
use super::fused::Fuse;
use crate::mover::HostBuffer;

#[expect(clippy::large_enum_variant, reason = "a box would be an allocation for each I/O")]
pub(super) enum Work {
    Io(tiderace_nvme::Task),
    Admin(Box<AdminTask>),
}

/// Data that the host has been asked for. Its command is not answered before that has come, even if it has failed.
pub(super) enum Owed {
    /// So many chunks are being fetched by RDMA READ.
    Card { open_fetches: u16 },
    /// An R2T has been sent. An admin command's data takes no buffer.
    Stream(Intake),
}

pub(super) struct Entry {
    pub handle: CommandHandle,
    pub cid: u16,
    pub nsid: u32,
    pub host: HostBuffer,
    pub work: Work,
    pub owed: Option<Owed>,
    pub fuse: Fuse,
}

impl Entry {
    /// Whether it can do nothing until data has come that the host owes.
    #[inline]
    pub fn waits_for_data(&mut self) -> bool {
        match (&self.owed, &mut self.work) {
            (None, _) => false,
            (Some(Owed::Card { .. }), Work::Io(task)) => !task.job().is_some_and(|job| job.may_fetch_ahead()),
            (Some(_), _) => true,
        }
    }
}

impl AsRef<CommandHandle> for Entry {
    #[inline]
    fn as_ref(&self) -> &CommandHandle {
        &self.handle
    }
}
