//! The tests that every back end must pass. They run it under the real block layer, on two cores with real rings.
//!
//! `tests/ours.rs` runs them on the files and on every driver of `tiderace_bdev::backends::drivers`. For a back end
//! that lives elsewhere, call [`check`] from a test of its own.
//!
//! The suite cannot cut a disk's power, so it sees that a flush reaches the back end, and not that it lasts.

mod cases;
mod faulty;
mod rig;
mod subject;

use tiderace_bdev::backends::Driver;

pub use self::subject::Subject;

/// Panics unless the driver's back ends pass every case. The driver is opened many times, for a new disk of a few MiB
/// each, and one of those is grown past 4 GiB.
pub fn check(driver: &Driver) {
    Subject { driver: driver.clone(), stores_data: true, may_be_large: true }.check();
}

impl Subject {
    pub fn check(&self) {
        println!("back end: {}", self.driver.name);
        for case in cases::ALL {
            case(self);
        }
    }
}
