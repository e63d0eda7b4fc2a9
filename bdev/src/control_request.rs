//! What a command asks of the control core. It holds a buffer meanwhile, which bounds these as it does disk requests.

use std::sync::Arc;

use crate::{Caller, Change, Extent, Failure};

#[derive(Clone, Debug)]
pub enum ControlOp {
    Change(Arc<Caller>, Change),
    /// For the extent that starts at this byte.
    Extent(u64),
}

#[derive(Debug)]
pub struct ControlRequest {
    /// Comes back with the reply.
    pub number: u32,
    pub volume: u16,
    pub control_op: ControlOp,
}

pub type ControlReply = Result<Option<Extent>, Failure>;
