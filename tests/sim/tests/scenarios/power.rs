//! The target's machine loses power.

use std::time::Duration;

use tiderace_sim::{HostSpec, Io, Options, Outcome, Protocol, Workload, World, seeds};

use crate::reservations::{acquire, good, register, replace_key, report};
use crate::{DISK, KIB, config};

const SPAN: u32 = 256 * KIB;
/// Write Exclusive, All Registrants.
const SHARED: u64 = 5;

/// Gives the blocks that the cut has cost, and how often a change of key was answered before it.
fn cut(seed: u64) -> (usize, u64) {
    let config = config(3, 1).replace("1 = \"disk\"", "1 = \"disk\", 2 = \"data\"")
        + "volumes.data = { file = \"data.img\", size = \"256KiB\" }";
    let mut world =
        World::with_options(seed, &config, Options { direct: seed.is_multiple_of(2), ..Options::default() });
    ["disk", "data"].into_iter().for_each(|name| world.disk(name, |disk| disk.volatile = true));
    let holder = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    good(&mut world, holder, register(1));
    good(&mut world, holder, acquire(1, SHARED));
    let workload = Workload { luns: vec![2], span: SPAN.into(), unit: 512, longest: 160 * KIB, count: 60 };
    let protocols = Protocol::ALL.into_iter().cycle().skip(usize::try_from(seed % 6).unwrap());
    let writers: Vec<_> =
        protocols.take(3).map(|protocol| world.log_in(HostSpec::new(protocol, "t").depth(4))).collect();
    writers.iter().for_each(|&host| world.submit_workload(host, &workload));
    let (mut key, steps) = (1, world.random(|random| random.below(2000)));
    world.send(holder, 1, replace_key(1, 2));
    for _ in 0..steps {
        world.run_steps(1, Duration::from_millis(10));
        if let [completion] = &world.take_raw(holder)[..] {
            assert_eq!(completion.status, 0);
            key += 1;
            world.send(holder, 1, replace_key(key, key + 1));
        }
    }

    let (mut world, lost) = world.cut_power(&config);
    let [holder, stranger] =
        [Protocol::NvmeRdma, Protocol::Srp].map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
    let found = report(&mut world, holder);
    assert!([key, key + 1].into_iter().any(|key| found == (SHARED, vec![(key, true)])), "{found:?} after key {key}");
    assert_eq!(
        [holder, stranger].map(|host| world.run(host, Io::write(DISK, 0, 512))),
        [Outcome::Good, Outcome::Conflict]
    );
    assert_eq!(world.run(stranger, Io::read(2, 0, SPAN)), Outcome::Good);
    (lost, key - 1)
}

#[test]
fn power_cuts_lose_no_flushed_or_fua_write_and_no_reservation() {
    let cuts: Vec<_> = seeds(1000).map(cut).collect();
    let both = cuts.iter().filter(|&&(lost, changes)| lost > 0 && changes > 0).count();
    assert!(cuts.len() < 100 || both > cuts.len() / 4, "only {both} cuts met both a full cache and a changed key");
}
