//! One fault at a time, with default timeouts. Hosts check every byte that they read.

mod cards;
mod devices;
mod disks;
mod drains;
mod late_writes;
mod neighbours;
mod offline;
mod peers;
mod quiet;
mod shared_receives;
mod shares;
mod storms;
mod upgrades;

use std::time::Duration;

use tiderace_engine::status::{Status, Volume};
use tiderace_sim::{CardSpec, HostId, HostSpec, Io, Options, Outcome, Profile, Protocol, Workload, World, seeds};

const KIB: u32 = 1 << 10;
const RAM: u16 = 0;
const DISK: u16 = 1;
const OTHER_DISK: u16 = 2;
const BOUND: &[[u8; 4]] = &[[192, 0, 2, 1]];
const WILDCARD: &[[u8; 4]] = &[[0; 4]];
const BOTH_BOUND: &[[u8; 4]] = &[[192, 0, 2, 1], [192, 0, 2, 2]];

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn config(addresses: &[[u8; 4]], cores: usize, pool: &str) -> String {
    let listen = tiderace_sim::listeners(&Vec::from_iter(addresses.iter().map(|&address| address.into())));
    format!(
        r#"
        listen = {listen}
        runtime = {{ cores = "1-{cores}", pool = "{pool}" }}
        volumes.ram = {{ ram = "1MiB" }}
        volumes.disk = {{ file = "disk.img", size = "1MiB" }}
        volumes.other = {{ file = "other.img", size = "1MiB" }}
        targets.t = {{ luns = {{ 0 = "ram", 1 = "disk", 2 = "other" }}, allow = ["any"] }}
        "#
    )
}

fn with_shared_receives(config: &str, receives: usize) -> String {
    config.replace("runtime = {", &format!("runtime = {{ shared_receives = {receives},"))
}

/// One card, one bound listener, and a pool that is large enough.
fn world(seed: u64, profile: Profile, cores: usize) -> World {
    World::with_options(seed, &config(BOUND, cores, "16MiB"), cards(&[profile]))
}

fn cards(profiles: &[Profile]) -> Options {
    let cards = (0..).zip(profiles).map(|(number, &profile)| CardSpec::new(number, profile)).collect();
    Options { cards, ..Options::default() }
}

fn each<T: Copy, const N: usize>(choices: [T; N]) -> impl Iterator<Item = (u64, T)> {
    seeds(4).flat_map(move |seed| choices.map(|choice| (seed, choice)))
}

/// Each choice over each RDMA protocol.
fn over_rdma<T: Copy, const N: usize>(choices: [T; N]) -> impl Iterator<Item = (u64, T, Protocol)> {
    each(choices).flat_map(|(seed, choice)| Protocol::RDMA.map(|protocol| (seed, choice, protocol)))
}

/// A host that comes back by itself, but is slow to give a connection up.
fn patient(protocol: Protocol) -> HostSpec {
    HostSpec::new(protocol, "t").recovering(seconds(30))
}

/// Starts I/O on RAM and disk, and returns while it is under way.
fn load(world: &mut World, host: HostId) {
    let workload = Workload { luns: vec![RAM, DISK], span: 256 << 10, unit: 512, longest: 64 * KIB, count: 60 };
    world.submit_workload(host, &workload);
    world.run_steps(40, seconds(1));
    assert!(!world.is_idle(host));
}

/// Writes of 4 KiB, side by side from this one on.
fn writes(lun: u16, first: u64, count: u64) -> impl Iterator<Item = Io> {
    (first..first + count).map(move |number| Io::write(lun, number * 4096, 4 * KIB))
}

#[track_caller]
fn finish_within(world: &mut World, limit: Duration, host: HostId) {
    world.run_within(limit, "a host's I/O", |world| world.is_idle(host));
    let results = world.take_results(host);
    assert!(!results.is_empty() && results.iter().all(|(_, outcome)| *outcome == Outcome::Good), "{results:?}");
}

/// All hosts leave, and the target must give everything back.
fn leave(world: &mut World) -> Status {
    world.log_out_all();
    world.await_rest(seconds(3))
}

fn await_that(world: &mut World, limit: Duration, holds: impl Fn(&Status) -> bool) -> Status {
    world.await_status(limit, |_, status| if holds(status) { Ok(()) } else { Err(format!("{status:#?}")) })
}

fn closed(status: &Status, cause: &str) -> u64 {
    status.closed_connections.get(cause).copied().unwrap_or(0)
}

fn disk_of(status: &Status) -> &Volume {
    status.volumes.iter().find(|volume| volume.name == "disk").expect("the config has it")
}
