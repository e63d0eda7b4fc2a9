//! Runs the real ownership logic against a model of RADOS, in one thread and on a virtual clock. One seed decides every
//! delay and fault.

mod claims;
mod client;
mod cluster;
mod faults;
mod ledger;
mod machine;
// The whole target's simulator has the same file. A dependency on its crate would build the whole target.
#[allow(dead_code)]
#[path = "../../../tests/sim/src/random.rs"]
mod random;
mod scenarios;
mod scheduler;
mod seeds;
mod session;
mod simulation;
mod world;

fn index(number: u64) -> usize {
    number.try_into().unwrap()
}
