//! Hosts that would drain a shared receive queue, or take its receives with them.

use tiderace_sim::{FOREVER, Fault, Line, Timing};

use super::*;

/// Their hosts send again when they find no receive.
const RETRYING: [Profile; 2] = [Profile::Rxe, Profile::Mlx5];
/// An NVMe/RDMA request for an admin queue of 32 entries.
const ADMIN_QUEUE: [u8; 8] = [0, 0, 0, 0, 32, 0, 31, 0];

fn sharing(seed: u64, receives: usize, pool: &str, options: Options) -> World {
    World::with_options(seed, &with_shared_receives(&config(BOUND, 1, pool), receives), options)
}

fn dial_admin_queue(world: &mut World) -> Line {
    world.dial(Protocol::NvmeRdma, [&ADMIN_QUEUE[..], &[0; 24]].concat(), 4)
}

#[test]
fn a_burst_from_every_host_at_a_stalled_core_ends_no_connection() {
    for (seed, profile, protocol) in over_rdma(RETRYING) {
        let mut world = sharing(seed, 64, "16MiB", cards(&[profile]));
        let hosts = [(); 8].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        world.inject(Fault::StallCore(0, Duration::from_millis(40)));
        for (first, host) in (0..).step_by(32).zip(hosts) {
            world.submit(host, writes(DISK, first, 32).chain([Io::read(DISK, first * 4096, 128 * KIB)]));
        }
        assert_eq!(world.finish_all(), 8 * 33);
        assert!(world.effects().contains("shared receives ran out"));
        let status = world.status();
        assert_eq!(status.devices[0].shared_receive_queues, 1);
        assert!(status.closed_connections.is_empty());
        leave(&mut world);
    }
}

/// The card flags a message that finds no receive.
#[test]
fn iwarp_hosts_share_queues_that_hold_all_their_windows() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = sharing(seed, 1000, "16MiB", cards(&[Profile::Iwarp]));
        let hosts = [(); 10].map(|()| world.log_in(HostSpec::new(protocol, "t").depth(127)));
        let queues = world.posted_shared_receives();
        assert_eq!(queues, if protocol == Protocol::NvmeRdma { vec![16383] } else { vec![1000; 2] });
        world.inject(Fault::StallCore(0, Duration::from_millis(40)));
        hosts.iter().for_each(|&host| world.submit(host, [Io::read(RAM, 0, 512); 300]));
        assert_eq!(world.finish_all(), 3000);
        assert!(world.status().closed_connections.is_empty());

        // No drain marker would come back, so none is waited for.
        let before = world.resources().queue_pairs;
        load(&mut world, hosts[0]);
        world.hang_up(hosts[0]);
        world.run_within(Duration::from_millis(100), "the close", |world| world.resources().queue_pairs < before);
        world.settle();
        assert_eq!(world.posted_shared_receives(), queues);
        leave(&mut world);
    }
}

#[test]
fn an_iwarp_host_whose_window_fits_no_shared_queue_has_receives_of_its_own() {
    let mut world = sharing(seeds(1).start, 64, "16MiB", cards(&[Profile::Iwarp]));
    let host = world.log_in(HostSpec::iser("t"));
    assert_eq!(world.status().devices[0].shared_receive_queues, 0);
    assert_eq!(world.run(host, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
}

#[test]
fn nvme_hosts_that_could_not_send_again_never_find_the_receives_used_up() {
    let mut resending_fails = Options::default();
    resending_fails.cards[0].info.resending_fails = true;
    for options in [resending_fails, cards(&[Profile::Iwarp])] {
        let mut world = World::with_options(seeds(1).start, &config(BOUND, 1, "16MiB"), options);
        let spec = HostSpec::new(Protocol::NvmeRdma, "t").channels(40).depth(40 * 127);
        let hosts = [(); 4].map(|()| world.log_in(spec.clone()));
        // A queue holds the windows of 112 connections.
        assert_eq!(world.posted_shared_receives(), [16383; 2]);
        world.inject(Fault::StallCore(0, Duration::from_millis(200)));
        world.patience = seconds(1);
        hosts.iter().for_each(|&host| world.submit(host, [Io::read(RAM, 0, 512); 6000]));
        assert_eq!(world.finish_all(), 24_000);
        assert!(!world.effects().contains("shared receives ran out"));
        assert_eq!(world.run(hosts[0], Io::write(DISK, 0, 4 * KIB)), Outcome::Good);
        leave(&mut world);
    }
}

#[test]
fn hosts_whose_messages_wait_for_buffers_keep_a_quarter_of_the_receives_at_most() {
    for (seed, profile) in each(RETRYING) {
        let mut world = sharing(seed, 64, "1MiB", cards(&[profile]));
        let hoarders = [(); 4].map(|()| world.log_in(HostSpec::iser("t").depth(100)));
        let bystander = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t"));
        world.inject(Fault::StickDisk("disk"));
        hoarders.iter().for_each(|&host| world.submit(host, writes(DISK, 0, 100)));
        world.settle();
        let [posted] = world.posted_shared_receives()[..] else { panic!("one core has one queue") };
        assert!((48..64).contains(&posted), "{posted} receives are posted");
        assert_eq!(world.run(bystander, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
        world.heal();
        hoarders.iter().for_each(|&host| assert_eq!(world.finish(host).len(), 100));
        assert_eq!(world.run(bystander, Io::read(DISK, 0, 400 * KIB)), Outcome::Good);
        world.settle();
        assert_eq!(world.posted_shared_receives(), [64]);
        leave(&mut world);
    }
}

#[test]
fn a_host_that_saturates_a_core_leaves_receives_for_the_others() {
    let quick = Duration::from_nanos(10);
    let core = Duration::from_micros(50);
    let timing = Timing { core, control: quick, job: quick, host: quick, wire: quick, disk: quick };
    let mut world = sharing(seeds(1).start, 1000, "32MiB", Options { timing: Some(timing), ..Options::default() });
    let greedy = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t").channels(32).depth(4000));
    let bystander = world.log_in(HostSpec::srp("t"));
    world.submit(greedy, [Io::read(RAM, 0, 512); 20_000]);
    let mut answered = 0;
    // Its first burst is four times the queue.
    world.run_until("the first answers", |world| {
        answered += world.take_results(greedy).len();
        answered > 4000
    });
    world.submit(bystander, [Io::read(RAM, 0, 512)]);
    world.run_until("more answers", |world| {
        assert!(world.posted_shared_receives()[0] >= 250);
        answered += world.take_results(greedy).len();
        answered > 12_000
    });
    assert!(world.is_idle(bystander));
}

#[test]
fn connections_that_close_under_load_leave_every_receive_behind() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = sharing(seed, 64, "16MiB", cards(&[Profile::Mlx5]));
        world.log_in(HostSpec::iser("t"));
        for _ in 0..7 {
            let host = world.log_in(HostSpec::new(protocol, "t"));
            world.submit(host, writes(RAM, 0, 200));
            let steps = world.random(|random| random.below(400));
            world.run_steps(steps, seconds(1));
            world.hang_up(host);
            world.settle();
        }
        assert_eq!(world.posted_shared_receives(), [64]);
    }
}

#[test]
fn a_queue_pair_is_not_destroyed_while_a_stalled_core_has_yet_to_see_its_receives() {
    for seed in seeds(4) {
        let mut world = sharing(seed, 64, "16MiB", cards(&[Profile::Mlx5]));
        world.log_in(HostSpec::iser("t"));
        let line = dial_admin_queue(&mut world);
        // The core gives the connection up, and its host goes on sending until the queue pair is stopped.
        world.inject(Fault::StallWorkers("rdma-stop", Duration::from_millis(200)));
        world.say(line, b"too short");
        world.run_for(Duration::from_millis(100));
        world.inject(Fault::StallCore(0, Duration::from_millis(400)));
        (0..5).for_each(|_| world.say(line, &[0; 64]));
        world.run_for(seconds(1));
        assert!(!world.is_up(line));
        assert_eq!((world.posted_shared_receives(), world.resources().queue_pairs), (vec![64], 1));
    }
}

#[test]
fn a_queue_that_loses_receives_with_dead_hosts_takes_no_more_and_serves_those_that_it_has() {
    for (seed, is_busy) in each([false, true]) {
        let mut world = sharing(seed, 64, "16MiB", cards(&[Profile::Rxe]));
        let resident = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t"));
        for _ in 0..100 {
            let line = dial_admin_queue(&mut world);
            world.begin_saying(line, &[0; 4096]);
            world.settle();
            world.cut(line);
            world.settle();
            if is_busy {
                assert_eq!(world.run(resident, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
            }
        }
        world.settle();
        let [posted] = world.posted_shared_receives()[..] else { panic!("a queue goes with its last connection") };
        assert!((55..=57).contains(&posted), "{posted} receives are posted");
        assert_eq!(world.run(resident, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
        leave(&mut world);
    }
}

#[test]
fn a_queue_that_many_have_left_at_once_takes_connections_again_when_it_has_lost_nothing() {
    let mut world = sharing(seeds(1).start, 64, "16MiB", cards(&[Profile::Mlx5]));
    let resident = world.log_in(HostSpec::iser("t"));
    for _ in 0..3 {
        let host = world.log_in(HostSpec::new(Protocol::NvmeRdma, "t").channels(20));
        assert_eq!(world.posted_shared_receives().len(), 1);
        world.hang_up(host);
        world.settle();
        assert_eq!(world.run(resident, Io::read(RAM, 0, 512)), Outcome::Good);
        world.settle();
    }
}

#[test]
fn hosts_that_stop_in_the_middle_of_a_message_cannot_hold_every_receive() {
    let mut world = sharing(seeds(1).start, 16, "16MiB", cards(&[Profile::Rxe]));
    let resident = world.log_in(HostSpec::iser("t"));
    for _ in 0..40 {
        let line = dial_admin_queue(&mut world);
        world.begin_saying(line, &[0; 4096]);
    }
    world.settle();
    assert!(world.posted_shared_receives().iter().all(|&posted| posted >= 8));
    assert_eq!(world.run(resident, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
}

#[test]
fn too_long_a_message_or_too_many_end_only_their_own_connection() {
    for (len, count, words) in [(8257, 1, "longer message"), (64, 33, "more messages"), (8192, 30, "over 64 KiB")] {
        let mut world = sharing(seeds(1).start, 64, "16MiB", Options::default());
        let resident = world.log_in(HostSpec::iser("t"));
        let line = dial_admin_queue(&mut world);
        world.inject(Fault::StallCore(0, Duration::from_millis(40)));
        (0..count).for_each(|_| world.say(line, &vec![0; len]));
        world.run_for(Duration::from_millis(100));
        assert!(!world.is_up(line));
        assert!(world.status().events.iter().any(|event| event.text.contains(words)));
        assert_eq!(world.run(resident, Io::write(RAM, 0, 4 * KIB)), Outcome::Good);
        world.settle();
        assert_eq!(world.posted_shared_receives(), [64]);
    }
}

#[test]
fn queue_pairs_that_never_flush_do_not_hold_a_removal_past_its_deadline() {
    for (seed, protocol) in each(Protocol::RDMA) {
        let mut world = sharing(seed, 64, "16MiB", cards(&[Profile::Rxe]));
        let hosts = [(); 4].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        world.inject(Fault::PowerLoss(hosts[0], FOREVER));
        load(&mut world, hosts[1]);
        world.inject(Fault::EndlessDrain);
        world.inject(Fault::Remove(0));
        world.run_within(seconds(2), "the removal", |world| world.blocked_removals() == 0);
        world.heal();
        leave(&mut world);
    }
}
