//! Who serves which Ceph volume. RADOS is the only source of agreement, and all that is here does no I/O of its own and
//! reads no clock.
//!
//! Safety and placement are apart. An image's [`Record`] names its *holder*, and [`claim`] changes that only once Ceph
//! has blocklisted the one before. A group's [`Table`] says which gateway *should* hold each volume, and each
//! [`Gateway`] keeps that table up to date. A wrong or old table can so delay a volume, and never give it two writers.
//!
//! The functions are `async` only so that the simulator can stop one between any two of its calls. The target's
//! [`Rados`] blocks its thread instead, and [`finish`] runs them with no runtime.

mod config;
mod gateway;
mod placement;
mod rados;
mod record;
mod table;

pub use self::config::SharedConfig;
pub use self::gateway::{BEAT_EVERY, Beat, Gateway, Settings, Standing};
pub use self::rados::{Error, Expected, Object, Rados, Stored, decode, finish, load, store, update};
pub use self::record::{Claim, Holder, Pending, Record, ReservationChange, claim, release};
pub use self::table::{Member, Membership, Table};
