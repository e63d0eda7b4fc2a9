//! What no change may do to a group.

use tiderace_config::Config;

use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::group::GroupView;

pub(super) fn check_change(old: &Config, new: &Config, view: &GroupView) -> Result<(), CallError> {
    let home = |config: &Config| {
        let group = config.group.as_ref()?;
        Some((group.name.clone(), config.ceph_pool(&group.pool)?.access.spec()))
    };
    if home(old) != home(new) {
        return Err(CallError::refused(
            "a group is formed, renamed, moved or left only at a start; put this in each gateway's file, and restart them all",
        ));
    }
    let (Some(old), Some(new)) = (&old.group, &new.group) else { return Ok(()) };
    let mut removed = old.gateways.iter().filter(|gateway| new.gateways.iter().all(|it| it.name != gateway.name));
    match removed.find(|gateway| view.is_member(&gateway.name)) {
        Some(gateway) => Err(CallError::new(
            CallErrorKind::InUse,
            format!("gateway {} is running; drain and stop it first", gateway.name),
        )),
        None => Ok(()),
    }
}
