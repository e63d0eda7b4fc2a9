//! One seed's run: faults under load, and then all that the target owes once they have stopped.

use std::time::Duration;

use tiderace_sim::{Effects, HostId, HostSpec, Io, Outcome, Random, Resources, World};

use crate::draw::{Layout, VOLUME_BYTES};

/// Room for a few of the hosts' timeouts, and of the target's slowest checks.
const RECOVER_WITHIN: Duration = Duration::from_secs(20);
/// Room for `peer_timeout`, and for a check of the listeners.
const REST_WITHIN: Duration = Duration::from_secs(4);
const MOST_FAULTS: u64 = 14;
/// How often a live change of the config takes a fault's place.
const CHANGE_PERCENT: u8 = 10;
/// How often an upgrade follows either.
const UPGRADE_PERCENT: u8 = 8;

pub fn run(seed: u64) -> (Effects, u64) {
    // Apart from the world's generator, so that a change to the target leaves a seed's faults as they are.
    let random = &mut Random::new(!seed);
    let mut layout = Layout::draw(random);
    let mut world = World::with_options(seed, &layout.config(), layout.options.clone());
    world.disk("disk", |disk| disk.short_percent = 10);
    let hosts: Vec<HostId> = (0..=random.below(3)).map(|_| world.connect(layout.host(random))).collect();
    for _ in 0..=random.below(MOST_FAULTS) {
        let busy = hosts[random.index(hosts.len())];
        world.submit(busy, layout.workload.draw(random));
        if random.percent(40) {
            world.run_for(Duration::from_millis(random.scaled(1500)));
            world.submit(busy, layout.workload.draw(random));
        }
        world.run_steps(random.below(80), Duration::from_millis(10));
        if random.percent(CHANGE_PERCENT) {
            layout.change(random);
            world.apply(&layout.config());
        } else {
            world.inject(layout.fault(random, &hosts));
        }
        if random.percent(UPGRADE_PERCENT) {
            world.spare_bytes = if random.percent(20) { random.scaled(256 << 10) } else { u64::MAX };
            world.run_steps(random.below(80), Duration::from_millis(10));
            // Amid faults it may well be refused.
            _ = if random.percent(70) {
                world.upgrade()
            } else if random.percent(50) {
                world.interrupt_upgrade(random.below(60))
            } else {
                world.fail_upgrade(Duration::from_millis(random.scaled(2000)))
            };
        }
    }
    world.run_for(Duration::from_millis(random.scaled(2000)));
    if random.percent(10) {
        stop_amid_faults(&mut world);
    } else {
        world.heal();
        recover(&mut world, &layout, &hosts);
        // Only a disk that has failed a flush may be complained of.
        let (stopped, effects) = (world.stop(), world.effects());
        let excused = |error: &String| error.starts_with("the last flush") && effects.contains("disk error");
        assert!(stopped.as_ref().err().is_none_or(excused), "{stopped:?}");
        assert!(stopped.is_err() || world.disk("disk", |disk| disk.is_durable(0..VOLUME_BYTES.into())));
        assert_eq!(world.resources(), Resources::default());
    }
    let mut effects = world.effects();
    effects.insert(if layout.wildcard { "wildcard listener" } else { "bound listener" }.into());
    (effects, world.fingerprint())
}

fn stop_amid_faults(world: &mut World) {
    // It need only end in time. It may well have a disk to complain of.
    let _ = world.stop();
    world.heal();
    world.run_within(REST_WITHIN, "letting go after the stop", |world| world.resources() == Resources::default());
}

fn recover(world: &mut World, layout: &Layout, hosts: &[HostId]) {
    world.run_within(RECOVER_WITHIN, "the hosts' I/O", |world| {
        hosts.iter().all(|&host| world.is_logged_in(host) && world.is_idle(host))
    });
    for &host in hosts {
        let failed = |(io, outcome): &(Io, Outcome)| {
            !matches!(outcome, Outcome::Good | Outcome::Gone) && !matches!(io, Io::Flush { .. })
        };
        assert_eq!(world.take_results(host).into_iter().find(failed), None);
    }
    // A new host at every address reads back all that was written.
    let mut all = hosts.to_vec();
    for address in layout.addresses() {
        let reader = world.connect(HostSpec { address, ..HostSpec::iser("t") }.recovering(Duration::from_secs(1)));
        let len = u32::try_from(layout.workload.span).unwrap_or(VOLUME_BYTES);
        world.submit(reader, layout.luns().map(|lun| Io::read(lun, 0, len)));
        all.push(reader);
    }
    all.iter().for_each(|&host| world.dismiss(host));
    world.run_within(RECOVER_WITHIN, "reading back", |world| {
        all.iter().all(|&host| world.is_idle(host) && world.is_closed(host))
    });
    for &reader in &all[hosts.len()..] {
        let outcomes = Vec::from_iter(world.take_results(reader).into_iter().map(|(_, outcome)| outcome));
        assert_eq!(outcomes, layout.luns().map(|_| Outcome::Good));
    }
    world.await_rest(REST_WITHIN);
}
