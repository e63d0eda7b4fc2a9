//! A volume that is stuck or held by a limit, and the volumes beside it on its core and its connection.

use tiderace_sim::{Fault, Timing};

use super::*;

/// Neighbours' commands take less, and any wait for a limit or a tick takes more.
const PROMPT: Duration = Duration::from_micros(100);
const MILLISECOND: Duration = Duration::from_millis(1);
const WINDOW: usize = 32;
/// What the slow volume is given: reads, and writes whose data comes with them or in part.
const LOADS: [fn(u64) -> Io; 3] = [
    |number| Io::read(DISK, number % 256 * 4096, 4 * KIB),
    |number| Io::write(DISK, number % 256 * 4096, 4 * KIB),
    |number| Io::write(DISK, number % 16 * 65536, 64 * KIB),
];

/// One core, whose pool has fewer large buffers than the window has places. `disk` and `other` get these keys.
fn crowded(seed: u64, disk: &str, other: &str) -> World {
    let config = config(BOUND, 1, "4MiB")
        .replace("listen", &format!("ports.p.queue_depth = {WINDOW}\nports.p.listen"))
        .replace("file = \"disk.img\"", &format!("{disk} file = 'disk.img'"))
        .replace("file = \"other.img\"", &format!("{other} file = 'other.img'"));
    let step = Duration::from_micros(1);
    let timing = Timing { control: step, core: step, job: step, host: step, wire: step, disk: step };
    World::with_options(seed, &config, Options { timing: Some(timing), ..Options::default() })
}

/// More than a SCSI window holds. An NVMe host must leave room in its own queue.
fn depth(protocol: Protocol) -> u64 {
    if Protocol::SCSI.contains(&protocol) { 48 } else { 24 }
}

fn cases() -> impl Iterator<Item = (u64, Protocol, fn(u64) -> Io)> {
    seeds(1).flat_map(|seed| Protocol::ALL.into_iter().flat_map(move |it| LOADS.map(|load| (seed, it, load))))
}

/// The slow volume's answers are left in `slow`.
#[track_caller]
fn assert_neighbours_are_prompt(world: &mut World, host: HostId, slow: &mut Vec<(Io, Outcome)>) {
    for lun in [RAM, OTHER_DISK] {
        for io in [Io::read(lun, 0, 4 * KIB), Io::write(lun, 0, 4 * KIB), Io::write(lun, 0, 64 * KIB)] {
            world.submit(host, [io]);
            world.run_within(PROMPT, &format!("{io:?}"), |world| {
                slow.extend(world.take_results(host));
                slow.contains(&(io, Outcome::Good))
            });
            slow.retain(|&result| result != (io, Outcome::Good));
        }
    }
}

#[test]
fn a_limited_volume_gets_its_whole_limit_and_slows_no_other() {
    for ((seed, protocol, load), is_bandwidth) in cases().flat_map(|case| [(case, false), (case, true)]) {
        let bytes = load(0).bytes().end;
        let limit = if is_bandwidth { format!("max_bandwidth = {},", 400 * bytes) } else { "max_iops = 400,".into() };
        println!("{protocol:?}, {limit} {:?}", load(0));
        // A limit that is never reached does not make its volume wait behind another's.
        let mut world = crowded(seed, &limit, "max_iops = 1000000,");
        let [host, bystander] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(64)));
        world.submit(host, (0..depth(protocol)).map(load));
        let mut served = 0;
        for _ in 0..50 {
            let mut results = Vec::new();
            let next = world.now() + 10 * MILLISECOND;
            world.run_for(MILLISECOND);
            assert_neighbours_are_prompt(&mut world, host, &mut results);
            assert_neighbours_are_prompt(&mut world, bystander, &mut results);
            world.run_for(next.since(world.now()));
            results.extend(world.take_results(host));
            assert!(results.iter().all(|(_, outcome)| matches!(outcome, Outcome::Good | Outcome::Busy)), "{results:?}");
            served += results.iter().filter(|(_, outcome)| *outcome == Outcome::Good).count();
            world.submit(host, results.into_iter().map(|(io, _)| io));
        }
        // Half a second's worth, and the burst.
        assert!((200..=210).contains(&served), "{served}");
    }
}

#[test]
fn a_host_that_uses_only_the_limited_volume_is_never_refused() {
    for (seed, protocol, load) in cases() {
        let mut world = crowded(seed, "max_iops = 400,", "");
        let host = world.log_in(HostSpec { only_lun: Some(DISK), ..HostSpec::new(protocol, "t").depth(64) });
        world.submit(host, (0..100).map(load));
        assert_eq!(world.finish_all(), 100);
    }
}

#[test]
fn a_stuck_volume_slows_no_other_once_it_has_been_noticed() {
    for (seed, protocol, load) in cases() {
        println!("{protocol:?}, {:?}", load(0));
        let mut world = crowded(seed, "", "");
        let [host, bystander] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(64)));
        let mut refused = Vec::new();
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, (0..depth(protocol)).map(load));
        world.run_for(MILLISECOND);
        assert_neighbours_are_prompt(&mut world, bystander, &mut refused);
        if Protocol::SCSI.contains(&protocol) {
            // 100 ms of silence, and the next tick.
            world.run_for(350 * MILLISECOND);
        }
        for _ in 0..10 {
            assert_neighbours_are_prompt(&mut world, host, &mut refused);
            assert_neighbours_are_prompt(&mut world, bystander, &mut refused);
            assert!(refused.iter().all(|(_, outcome)| *outcome == Outcome::Busy), "{refused:?}");
            world.submit(host, refused.drain(..).map(|(io, _)| io));
            world.run_for(300 * MILLISECOND);
        }
        world.heal();
        assert_eq!(world.finish(host).len() as u64, depth(protocol));
        leave(&mut world);
    }
}

#[test]
fn commands_that_wait_for_a_stuck_volumes_buffers_make_no_other_wait() {
    for (seed, protocol) in each(Protocol::ALL) {
        let mut world = crowded(seed, "", "");
        let [host, bystander] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(8)));
        let other = world.log_in(HostSpec::new(protocol, "t"));
        world.inject(Fault::StickDisk("disk"));
        for host in [host, other] {
            world.submit(host, [Io::read(DISK, 0, 64 * KIB); 24]);
        }
        world.run_for(seconds(2));
        let waits = |world: &mut World| world.status().cores[0].pool.as_ref().unwrap().waits;
        let before = waits(&mut world);
        assert!(before > 0);
        world.submit(bystander, (0..500).map(|number| Io::read(OTHER_DISK, number % 256 * 4096, 4 * KIB)));
        finish_within(&mut world, 9 * MILLISECOND, bystander);
        // One turn's worth at most, in which the stuck volume's commands are found to be that.
        assert!(waits(&mut world) - before <= 8, "{protocol:?}");
    }
}
