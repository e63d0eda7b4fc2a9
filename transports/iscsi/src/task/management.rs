//! iSCSI's side of task management and logout: their requests and responses (RFC 7143, 11.5, 11.6, 11.14 and 11.15).
//!
//! The [`TaskManager`] says what each function means.

use tiderace_bdev::Storage;
use tiderace_reactor::Cause;
use tiderace_scsi::{Broadcast, Function, ServiceResponse, TaskManager};
use zerocopy::FromZeros;

use super::transfer::{QueuedResponse, Transfer};
use crate::mover::Mover;
use crate::pdu::{FINAL, LogoutRequest, LogoutResponse, Pdu, TaskManagementRequest, TaskManagementResponse, opcode};
use crate::window::Window;

pub(super) const MAX_QUEUED_RESPONSES: u16 = 8;

/// A reset that the control core must carry out for every host.
pub(crate) enum Reset {
    Volume(u16),
    Warm,
    /// The session takes no further command.
    Cold,
}

#[derive(Default)]
pub(crate) struct Management {
    /// After a cold reset, the session ends with the last queued response.
    has_cold_reset: bool,
}

/// Whether further requests must wait in the connection.
pub(crate) fn is_busy(tasks: &TaskManager<Transfer>) -> bool {
    tasks.awaits_broadcast() || tasks.queued_responses() >= MAX_QUEUED_RESPONSES.into()
}

/// An error is the response to a function that we lack.
fn decode(request: &TaskManagementRequest) -> Result<Function<u32>, u8> {
    match request.function & !FINAL {
        TaskManagementRequest::ABORT_TASK => Ok(Function::AbortTask(request.referenced_task_tag.get())),
        TaskManagementRequest::ABORT_TASK_SET => Ok(Function::AbortTaskSet(request.lun)),
        TaskManagementRequest::CLEAR_TASK_SET => Ok(Function::ClearTaskSet(request.lun)),
        TaskManagementRequest::LOGICAL_UNIT_RESET => Ok(Function::LogicalUnitReset(request.lun)),
        TaskManagementRequest::TARGET_WARM_RESET | TaskManagementRequest::TARGET_COLD_RESET => {
            Ok(Function::TargetReset)
        }
        TaskManagementRequest::TASK_REASSIGN => Err(TaskManagementResponse::REASSIGNMENT_NOT_SUPPORTED),
        _ => Err(TaskManagementResponse::FUNCTION_NOT_SUPPORTED),
    }
}

/// The response to an ABORT TASK that found none.
///
/// A command that was numbered but never sent counts as received and aborted.
fn abort_missing_task(request: &TaskManagementRequest, window: &mut Window) -> u8 {
    let ref_cmd_sn = request.ref_cmd_sn.get();
    let is_earlier = request.numbers.cmd_sn.get().wrapping_sub(ref_cmd_sn).cast_signed() > 0;
    if is_earlier && window.accept(ref_cmd_sn) {
        TaskManagementResponse::FUNCTION_COMPLETE
    } else {
        TaskManagementResponse::TASK_DOES_NOT_EXIST
    }
}

/// Takes a logout request on the connection `cid`. Says whether the session is to take no further command.
pub(crate) fn logout(
    request: &LogoutRequest,
    cid: u16,
    tasks: &mut TaskManager<Transfer>,
    window: &mut Window,
    storage: &mut Storage,
) -> bool {
    let response = match request.reason_code & !FINAL {
        LogoutRequest::CLOSE_CONNECTION if request.cid.get() != cid => LogoutResponse::CID_NOT_FOUND,
        LogoutRequest::CLOSE_SESSION | LogoutRequest::CLOSE_CONNECTION => {
            tasks.abort_all(window, storage);
            LogoutResponse::CLOSED
        }
        _ => LogoutResponse::RECOVERY_NOT_SUPPORTED,
    };
    tasks.queue_response(QueuedResponse::Logout { task_tag: request.initiator_task_tag.get(), response });
    response == LogoutResponse::CLOSED
}

impl Management {
    /// Takes a task management request, and queues its response.
    pub fn receive(
        &mut self,
        request: &TaskManagementRequest,
        tasks: &mut TaskManager<Transfer>,
        window: &mut Window,
        storage: &mut Storage,
    ) -> Option<Reset> {
        let mut reset = None;
        let response = match decode(request).map(|function| tasks.execute(function, window, storage)) {
            Ok(ServiceResponse::FunctionComplete) => TaskManagementResponse::FUNCTION_COMPLETE,
            Ok(ServiceResponse::CompleteAfter(broadcast)) => {
                let is_cold = request.function & !FINAL == TaskManagementRequest::TARGET_COLD_RESET;
                self.has_cold_reset |= is_cold;
                reset = Some(match broadcast {
                    Broadcast::ResetUnit(unit) => Reset::Volume(unit.volume),
                    Broadcast::ResetTarget if is_cold => Reset::Cold,
                    Broadcast::ResetTarget => Reset::Warm,
                    Broadcast::AbortTaskSet(_) => unreachable!("a session has one connection"),
                });
                TaskManagementResponse::FUNCTION_COMPLETE
            }
            Ok(ServiceResponse::NoSuchTask) => abort_missing_task(request, window),
            Ok(ServiceResponse::IncorrectLun) => TaskManagementResponse::LUN_DOES_NOT_EXIST,
            Err(response) => response,
        };
        tasks.queue_response(QueuedResponse::TaskManagement { task_tag: request.initiator_task_tag.get(), response });
        reset
    }

    /// Sends the responses that are due, as far as there is room. Says why the session has ended, if one has ended it.
    pub fn send_responses(
        &self,
        tasks: &mut TaskManager<Transfer>,
        window: &mut Window,
        mover: &mut impl Mover,
    ) -> Option<Cause> {
        while mover.has_room(0)
            && let Some(queued) = tasks.take_response()
        {
            let numbers = window.next_status();
            let header = match queued {
                QueuedResponse::TaskManagement { task_tag, response } => TaskManagementResponse {
                    opcode: opcode::TASK_MANAGEMENT_RESPONSE,
                    flags: FINAL,
                    response,
                    initiator_task_tag: task_tag.into(),
                    numbers,
                    ..TaskManagementResponse::new_zeroed()
                }
                .header(),
                QueuedResponse::Logout { task_tag, response } => LogoutResponse {
                    opcode: opcode::LOGOUT_RESPONSE,
                    flags: FINAL,
                    response,
                    initiator_task_tag: task_tag.into(),
                    numbers,
                    ..LogoutResponse::new_zeroed()
                }
                .header(),
            };
            mover.send(header, &[]);
            if matches!(queued, QueuedResponse::Logout { response: LogoutResponse::CLOSED, .. }) {
                return Some(Cause::LoggedOut);
            }
            if self.has_cold_reset && tasks.queued_responses() == 0 {
                return Some(Cause::ColdReset);
            }
        }
        None
    }
}
