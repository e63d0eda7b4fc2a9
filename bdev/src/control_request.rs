//! What a command asks of the control core. It holds a buffer meanwhile, which bounds these as it does disk requests.

use std::sync::Arc;

use crate::{Caller, Change, Failure};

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

/// A run of blocks that all take up space, or all take none and read as zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub bytes: u64,
    pub allocated: bool,
}

pub type ControlReply = Result<Option<Extent>, Failure>;
