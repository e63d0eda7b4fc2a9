//! The volumes: their disks, which go and come back, and their policies.

mod copies;
mod disks;
mod handover;
mod output;
mod owners;
mod policies;
mod state;
mod table;
mod watch;

pub use self::copies::Receipt;
pub use self::disks::{DiskDone, DiskFinder, Reopened, ReservationSwap, StoredReservations, Swapped};
pub(super) use self::output::{Output, VolumeChange};
pub use self::owners::Owners;
pub(super) use self::policies::{ChangeRequest, Requester};
pub use self::state::VolumeSetup;
pub(super) use self::table::Volumes;
