//! Reservations across protocols and cores, beside disks and a state folder that fail.

use std::time::Duration;

use tiderace_sim::{Capsule, HostId, HostSpec, Io, Outcome, Protocol, World, field, seeds};

use crate::nvme_admin::log;
use crate::{DISK, KIB, RAM, assert_all_is_back, config};

pub const DISK_NSID: u64 = 2;
const SECOND: Duration = Duration::from_secs(1);
const WRITE_EXCLUSIVE: u64 = 1;
const EXCLUSIVE_ACCESS: u64 = 2;

fn with_keys(opcode: u8, control: u64, keys: &[u64]) -> Capsule {
    Capsule::new(opcode, &[(4, DISK_NSID), (40, control)])
        .writing(keys.iter().flat_map(|key| key.to_le_bytes()).collect())
}

/// To outlive a loss of power.
pub fn register(key: u64) -> Capsule {
    with_keys(0x0d, 3 << 30, &[0, key])
}

pub fn replace_key(key: u64, new_key: u64) -> Capsule {
    with_keys(0x0d, 2, &[key, new_key])
}

pub fn acquire(key: u64, kind: u64) -> Capsule {
    with_keys(0x11, kind << 8, &[key, 0])
}

fn preempt_and_abort(key: u64, victim: u64) -> Capsule {
    with_keys(0x11, 2 | WRITE_EXCLUSIVE << 8, &[key, victim])
}

/// The type, and each key with whether it holds the reservation.
pub fn report(world: &mut World, host: HostId) -> (u64, Vec<(u64, bool)>) {
    let data = world.ask(host, 1, Capsule::new(0x0e, &[(4, DISK_NSID), (40, 1023), (44, 1)]).reading(4096)).data;
    let entries = data[64..].chunks(64).zip(0..field(&data, 5, 2));
    (field(&data, 4, 1), entries.map(|(entry, _)| (field(entry, 8, 8), entry[2] == 1)).collect())
}

pub fn good(world: &mut World, host: HostId, capsule: Capsule) {
    assert_eq!(world.ask(host, 1, capsule).status, 0);
}

#[test]
fn a_reservation_fences_every_protocol_on_every_core_from_the_moment_that_it_is_answered() {
    for seed in seeds(10) {
        let mut world = World::new(seed, &config(3, 1));
        let before = world.resources();
        let holder = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t"));
        let others = Protocol::ALL.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
        let all = |world: &mut World, io| others.map(|host| world.run(host, io));
        good(&mut world, holder, register(1));
        for (kind, reads) in [(WRITE_EXCLUSIVE, Outcome::Good), (EXCLUSIVE_ACCESS, Outcome::Conflict)] {
            good(&mut world, holder, acquire(1, kind));
            assert_eq!(all(&mut world, Io::write(DISK, 0, 160 * KIB)), [Outcome::Conflict; Protocol::ALL.len()]);
            assert_eq!(all(&mut world, Io::read(DISK, 0, 160 * KIB)), [reads; Protocol::ALL.len()]);
            assert_eq!(all(&mut world, Io::write(RAM, 0, 4 * KIB)), [Outcome::Good; Protocol::ALL.len()]);
            assert_eq!(world.run(holder, Io::write(DISK, 0, 4 * KIB)), Outcome::Good);
            good(&mut world, holder, with_keys(0x15, kind << 8, &[1]));
            assert_eq!(all(&mut world, Io::write(DISK, 0, 4 * KIB)), [Outcome::Good; Protocol::ALL.len()]);
        }
        world.log_out_all();
        assert_all_is_back(&mut world, before);
    }
}

/// A winner with key 2, and a loser with key 1 that holds the reservation and has writes in and before a stuck disk.
fn contest(seed: u64, protocol: Protocol) -> (World, HostId, HostId) {
    let mut world = World::new(seed, &config(2, 1));
    let [winner, loser] = [Protocol::NvmeTcp, protocol].map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
    [(loser, register(1)), (loser, acquire(1, WRITE_EXCLUSIVE)), (winner, register(2))]
        .into_iter()
        .for_each(|(host, capsule)| good(&mut world, host, capsule));
    world.disk("disk", |disk| disk.stuck = true);
    world.submit(loser, [Io::write(DISK, 0, 4 * KIB); 4]);
    world.settle();
    world.send(winner, 1, preempt_and_abort(2, 1));
    (world, winner, loser)
}

#[test]
fn preempt_and_abort_lets_no_write_of_the_loser_land_after_the_winners() {
    for (seed, protocol) in seeds(10).flat_map(|seed| Protocol::NVME.map(|protocol| (seed, protocol))) {
        let (mut world, winner, loser) = contest(seed, protocol);
        world.run_within(2 * SECOND, "the preemption", |world| world.take_raw(winner).iter().any(|it| it.status == 0));
        assert!(world.finish(loser).iter().all(|(_, outcome)| *outcome == Outcome::Aborted));
        assert_eq!(world.run(loser, Io::write(DISK, 0, 4 * KIB)), Outcome::Conflict);
        world.submit(winner, [Io::write(DISK, 0, 4 * KIB), Io::read(DISK, 64 << 10, 4 * KIB)]);
        world.settle();
        assert_eq!(world.resources().disk_operations, 1, "not even another range is read meanwhile");
        world.heal();
        assert!(world.finish(winner).iter().all(|(_, outcome)| *outcome == Outcome::Good));
        world.settle();
        assert_eq!(world.run(winner, Io::read(DISK, 0, 4 * KIB)), Outcome::Good);
        assert_eq!(world.disk("disk", |disk| disk.counters.writes), 2);
        assert_eq!(report(&mut world, loser), (WRITE_EXCLUSIVE, vec![(2, true)]));
    }
}

#[test]
fn preempt_and_abort_waits_for_the_losers_write_in_a_disk_that_is_only_slow() {
    let (mut world, winner, _) = contest(0, Protocol::NvmeRdma);
    world.run_for(SECOND / 2);
    assert_eq!(world.take_raw(winner), []);
    world.heal();
    world.run_within(SECOND / 10, "the preemption", |world| !world.take_raw(winner).is_empty());
    assert_eq!(world.resources().disk_operations, 0);
}

#[test]
fn a_preempted_host_gets_an_event_and_a_log_entry_unless_it_has_masked_them() {
    for (mask, entry) in [(0, [1, 1, DISK_NSID]), (2, [0; 3])] {
        let mut world = World::new(0, &config(1, 1));
        let [winner, loser] = Protocol::NVME.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
        assert_eq!(world.ask(loser, 0, Capsule::new(0x09, &[(4, DISK_NSID), (40, 0x82), (44, mask)])).status, 0);
        world.send(loser, 0, Capsule::new(0x0c, &[]));
        [(loser, register(1)), (winner, register(2)), (winner, preempt_and_abort(2, 1))]
            .into_iter()
            .for_each(|(host, capsule)| good(&mut world, host, capsule));
        world.settle();
        let events = Vec::from_iter(world.take_raw(loser).iter().map(|completion| completion.result));
        assert_eq!(events, Vec::from_iter((mask == 0).then_some(0x0080_0006)));
        let page = world.ask(loser, 0, log(0x80, 0, 64)).data;
        assert_eq!([field(&page, 0, 8), field(&page, 8, 1), field(&page, 12, 4)], entry);
    }
}

#[test]
fn a_change_that_cannot_be_stored_is_refused_and_changes_nothing() {
    let mut world = World::new(0, &config(2, 1));
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    good(&mut world, host, register(1));
    world.fail_state_folder(true);
    assert_eq!(world.ask(host, 1, acquire(1, WRITE_EXCLUSIVE)).status, 0x06);
    assert_eq!(report(&mut world, host), (0, vec![(1, false)]));
    world.fail_state_folder(false);
    good(&mut world, host, acquire(1, WRITE_EXCLUSIVE));
}

#[test]
fn after_a_failed_save_even_a_change_that_changes_nothing_is_stored() {
    let mut world = World::new(0, &config(1, 1));
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    [register(1), acquire(1, WRITE_EXCLUSIVE)].into_iter().for_each(|capsule| good(&mut world, host, capsule));
    world.fail_state_folder(true);
    let clear = with_keys(0x15, 1, &[1]);
    assert_eq!([clear, acquire(1, WRITE_EXCLUSIVE)].map(|capsule| world.ask(host, 1, capsule).status), [0x06; 2]);
}

#[test]
fn a_key_is_replaced_whatever_it_was_and_by_zero_to_unregister() {
    let mut world = World::new(0, &config(1, 1));
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    good(&mut world, host, with_keys(0x0d, 0x0a, &[9, 1]));
    assert_eq!(report(&mut world, host), (0, vec![(1, false)]));
    good(&mut world, host, with_keys(0x0d, 2, &[1, 0]));
    assert_eq!(report(&mut world, host), (0, vec![]));
}

#[test]
fn a_losers_change_that_waited_behind_its_preemption_is_not_made() {
    let mut world = World::new(0, &config(2, 1));
    let [winner, loser] = Protocol::NVME.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
    [(loser, register(1)), (winner, register(2))].into_iter().for_each(|(host, it)| good(&mut world, host, it));
    world.hang_state_folder(SECOND);
    for (host, capsule) in [(winner, preempt_and_abort(2, 1)), (loser, register(3))] {
        world.send(host, 1, capsule);
        world.settle();
    }
    world.run_for(2 * SECOND);
    assert_eq!(world.take_raw(winner)[0].status, 0);
    assert_eq!(report(&mut world, winner), (0, vec![(2, false)]));
}

#[test]
fn a_hung_state_folder_fails_changes_within_ten_seconds_and_holds_up_no_io() {
    let mut world = World::new(0, &config(2, 1));
    let (before, host) = (world.resources(), world.log_in(HostSpec::new(Protocol::NvmeTcp, "t")));
    world.hang_state_folder(30 * SECOND);
    [1, 2].into_iter().for_each(|key| world.send(host, 1, register(key)));
    assert_eq!(world.run(host, Io::write(DISK, 0, 4 * KIB)), Outcome::Good);
    world.run_for(11 * SECOND);
    assert_eq!(Vec::from_iter(world.take_raw(host).iter().map(|completion| completion.status)), [0x82; 2]);
    world.run_for(20 * SECOND);
    // What is in force is what is stored.
    assert_eq!(report(&mut world, host), (0, vec![(1, false)]));
    world.log_out_all();
    assert_all_is_back(&mut world, before);
}

#[test]
fn a_host_turns_persistence_off_by_its_feature() {
    let mut world = World::new(0, &config(1, 1));
    world.disk("disk", |disk| disk.volatile = true);
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    good(&mut world, host, register(1));
    let feature = |world: &mut World, opcode| world.ask(host, 0, Capsule::new(opcode, &[(4, DISK_NSID), (40, 0x83)]));
    assert_eq!(
        [0x0a, 0x09, 0x0a].map(|opcode| feature(&mut world, opcode)).map(|it| (it.status, it.result)),
        [(0, 1), (0, 0), (0, 0)]
    );
    let (mut world, _) = world.cut_power(&config(1, 1));
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    assert_eq!(report(&mut world, host), (0, vec![]));
}
