//! The task management requests that a session has open, and the commands that their answers end.

use std::collections::BTreeMap;

use tiderace_test_initiator::pdu::{Pdu, field, management};

use super::Result;
use crate::{Manage, Random};

/// Above every command's tag.
const FIRST_TAG: u32 = 1 << 31;
/// How far back an abort reaches.
const RECENT_COMMANDS: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct Scope {
    manage: Manage,
    /// The command to abort, or the last that was sent before the reset.
    tag: u32,
    /// The target says that it has no such command, so it must have answered it.
    pub unknown: bool,
}

impl Scope {
    pub fn name(self) -> &'static str {
        if matches!(self.manage, Manage::Abort) { "abort" } else { "reset" }
    }

    pub fn covers(self, tag: u32, lun: u16) -> bool {
        match self.manage {
            Manage::Abort => tag == self.tag,
            Manage::ResetLun(reset) => tag <= self.tag && lun == reset,
            Manage::ResetTarget => tag <= self.tag,
        }
    }
}

#[derive(Default)]
pub(super) struct Management {
    open: BTreeMap<u32, Scope>,
    sent: u32,
}

impl Management {
    pub fn open(&self) -> usize {
        self.open.len()
    }

    /// Commands have the tags from 1 to `last_tag`, and the numbers from `first_cmd_sn`.
    pub fn request(&mut self, manage: Manage, last_tag: u32, first_cmd_sn: u32, random: &mut Random) -> Pdu {
        self.sent += 1;
        let own_tag = FIRST_TAG + self.sent;
        let (tag, pdu) = match manage {
            Manage::Abort => {
                let tag = random.pick((1..=last_tag).rev().zip(0..RECENT_COMMANDS)).map_or(1, |(tag, _)| tag);
                let pdu = Pdu::management(own_tag, management::ABORT_TASK, 0).with(field::REFERENCED_TAG, tag);
                (tag, pdu.with(field::REFERENCED_CMD_SN, first_cmd_sn.wrapping_add(tag - 1)))
            }
            Manage::ResetLun(lun) => (last_tag, Pdu::management(own_tag, management::LUN_RESET, lun)),
            Manage::ResetTarget => (last_tag, Pdu::management(own_tag, management::TARGET_WARM_RESET, 0)),
        };
        self.open.insert(own_tag, Scope { manage, tag, unknown: false });
        pdu
    }

    pub fn response(&mut self, pdu: &Pdu) -> Result<Scope> {
        let scope = self.open.remove(&pdu.get(field::TASK_TAG)).ok_or("a task management response has no request")?;
        match (scope.manage, pdu.header[2]) {
            (_, management::COMPLETE) => Ok(scope),
            (Manage::Abort, management::NO_SUCH_TASK) => Ok(Scope { unknown: true, ..scope }),
            (manage, code) => Err(format!("{manage:?} was answered with {code}").into()),
        }
    }
}
