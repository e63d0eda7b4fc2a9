//! SRP's side of task management: its requests and responses, and functions that reach all channels of a nexus.
//!
//! The [`TaskManager`] says what each function means.

use tiderace_bdev::Storage;
use tiderace_rdma::Outbound;
use tiderace_scsi::{Broadcast, FlowControl, Function, Place, ServiceResponse, TaskManager, Unit};

use super::credits::Credits;
use super::transfer::{ManagementResponse, Transfer};
use crate::iu;
use crate::wire::{ResponseData, Tag, TaskManagement};

/// What a channel wants of the control core.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Call `Channel::clear` on every channel of the nexus, and `Channel::reset_done` when they have answered.
    Clear {
        unit: Unit,
        /// Also reset the volume for every other host.
        reset: bool,
    },
    /// Answers this round of `Channel::clear`, and all before it.
    Cleared(u64),
    /// The holds of its nexus have changed. This gets no answer.
    Rediscovered,
}

/// This channel's part in a function that reaches the whole nexus.
#[derive(Clone, Copy)]
enum Clearing {
    /// The aborted tasks have yet to get their responses.
    Responding,
    /// All that was staged up to this mark has yet to reach the host.
    Delivering(u64),
    Done,
}

#[derive(Default)]
pub(super) struct Management {
    request: Option<Request>,
    /// With the last round that has asked.
    clearing: Option<(u64, Clearing)>,
}

/// `None` is a function that we lack.
fn decode(request: &TaskManagement) -> Option<Function<Tag>> {
    match request.function {
        TaskManagement::ABORT_TASK => Some(Function::AbortTask(request.managed_task_tag)),
        TaskManagement::ABORT_TASK_SET => Some(Function::AbortTaskSet(request.lun)),
        TaskManagement::CLEAR_TASK_SET => Some(Function::ClearTaskSet(request.lun)),
        TaskManagement::LOGICAL_UNIT_RESET => Some(Function::LogicalUnitReset(request.lun)),
        _ => None,
    }
}

impl Management {
    pub fn receive(
        &mut self,
        request: &TaskManagement,
        tasks: &mut TaskManager<Transfer>,
        credits: &mut Credits,
        storage: &mut Storage,
    ) {
        let rsp_code = match decode(request).map(|function| tasks.execute(function, credits, storage)) {
            // A task that has ended is as good as aborted.
            Some(ServiceResponse::FunctionComplete | ServiceResponse::NoSuchTask) => ResponseData::FUNCTION_COMPLETE,
            Some(ServiceResponse::CompleteAfter(broadcast)) => {
                self.request = Some(match broadcast {
                    Broadcast::AbortTaskSet(unit) => Request::Clear { unit, reset: false },
                    Broadcast::ResetUnit(unit) => Request::Clear { unit, reset: true },
                    Broadcast::ResetTarget => unreachable!("SRP has no target reset"),
                });
                ResponseData::FUNCTION_COMPLETE
            }
            Some(ServiceResponse::IncorrectLun) => ResponseData::FUNCTION_FAILED,
            None => ResponseData::FUNCTION_NOT_SUPPORTED,
        };
        tasks.queue_response(ManagementResponse { tag: request.tag, rsp_code });
    }

    /// Aborts the unit's tasks, and asks for [`Request::Cleared`] once their responses have reached the host.
    pub fn clear(&mut self, round: u64, unit: Unit, tasks: &mut TaskManager<Transfer>, storage: &mut Storage) {
        tasks.abort_task_set(unit, storage);
        self.clearing = Some((round, Clearing::Responding));
    }

    #[inline]
    pub fn advance_clearing(&mut self, tasks: &TaskManager<Transfer>, outbound: &Outbound) {
        let Some((_, clearing)) = &mut self.clearing else { return };
        if matches!(clearing, Clearing::Responding) && !tasks.has_aborted_tasks() {
            *clearing = Clearing::Delivering(outbound.mark());
        }
        if matches!(*clearing, Clearing::Delivering(mark) if outbound.has_passed(mark)) {
            *clearing = Clearing::Done;
        }
    }

    #[inline]
    pub fn take_request(&mut self) -> Option<Request> {
        if let Some((round, Clearing::Done)) = self.clearing {
            self.clearing = None;
            return Some(Request::Cleared(round));
        }
        self.request.take()
    }
}

/// Sends the task management responses that are due, as far as there is room.
#[inline]
pub(super) fn send_responses(tasks: &mut TaskManager<Transfer>, credits: &mut Credits, outbound: &mut Outbound) {
    while tasks.queued_responses() > 0
        && outbound.has_room(1, 0)
        && let Some(response) = tasks.take_response()
    {
        credits.release(Place::Window);
        iu::send_management_response(outbound, response.tag, credits.grant(), response.rsp_code);
    }
}
