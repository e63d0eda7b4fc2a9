//! `volume.reopen`: the operator's word on a disk that the target will not close or accept by itself.

use tiderace_bdev::Identity;
use tiderace_config::text::printable;

use super::Manager;
use crate::rpc::RpcError;

impl Manager {
    pub(super) fn reopen(&self, name: &str, force: bool) -> Result<(), RpcError> {
        let volume = self.volume_named(name)?;
        let name = printable(name);
        let volume = volume
            .ok_or_else(|| RpcError::refused(format!("there is no volume {name}; see `tiderace volume list`")))?;
        let identity = Identity(volume.uuid.into_bytes());
        match (volume.state, force) {
            ("stale", true) | ("flush_failed", _) => {
                self.remote.visit(move |control, _| control.reopen_volume(identity))
            }
            ("stale", false) => Err(RpcError::needs_force(format!(
                "this closes the open file of volume {name}, which may be the only copy of its data; save it as \
                 `tiderace status` says, and add --force"
            ))),
            ("offline", true) => self.disks.accept_disk(volume.uuid).map_err(RpcError::refused),
            ("offline", false) => Err(RpcError::needs_force(format!(
                "volume {name} is tried each second as it is; add --force to take a device without a WWID, or a file \
                 that was cut and padded, for its disk"
            ))),
            _ => Err(RpcError::refused(format!("volume {name} is online; there is nothing to reopen it for"))),
        }
    }
}
