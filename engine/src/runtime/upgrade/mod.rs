//! An upgrade: one engine passes all that it has to another, in another process. [`tiderace_handover`] has the steps.

mod moratorium;
mod predecessor;
mod successor;

pub(crate) use self::moratorium::{Moratorium, Pass};
pub use self::predecessor::{HandedOver, Predecessor, UpgradeError};
pub use self::successor::{Arrival, Successor};
