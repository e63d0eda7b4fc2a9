//! The layouts of CDBs, parameter lists and returned data, with the names that SPC-4 and SBC-3 give their fields.
//!
//! A struct cites its section by number, or else by its title. Early drafts of both number their sections differently.

pub mod cdb;
pub mod copy;
pub mod inquiry;
pub mod mode;
pub mod opcode;
pub mod provisioning;
pub mod reports;
pub mod reservations;
pub mod sense;
