//! Queue pairs that fail, do not drain, or will not go.

use tiderace_sim::{Call, FOREVER, Fault, Trouble};

use super::*;

/// Leaves RDMA READs with the card, each with a buffer, and has the host hang up.
fn close_with_buffers_in_the_card(world: &mut World, protocol: Protocol) {
    let host = world.log_in(HostSpec::new(protocol, "t").without_immediate_data().key("InitialR2T", "Yes"));
    world.inject(Fault::EndlessDrain);
    world.inject(Fault::StallCore(0, Duration::from_millis(20)));
    world.submit(host, writes(DISK, 0, 3));
    world.run_for(Duration::from_millis(10));
    world.inject(Fault::PortDown(0));
    world.settle();
    world.hang_up(host);
    world.settle();
    world.inject(Fault::PortUp(0));
}

#[test]
fn a_drain_that_never_ends_has_a_deadline_and_shows_in_the_status() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        close_with_buffers_in_the_card(&mut world, protocol);
        assert_eq!(world.status().connections[0].waits_for, Some("its work requests to be flushed"));
        assert_eq!(world.await_rest(Duration::from_millis(1300)).quarantined_buffers, 0);
    }
}

#[test]
fn a_new_login_is_not_held_up_for_long_by_the_old_sessions_endless_drain() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 2);
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        world.inject(Fault::EndlessDrain);
        world.inject(Fault::Call(Call::Destroy, Trouble::Takes(FOREVER)));
        world.inject(Fault::PowerLoss(host, Duration::ZERO));
        finish_within(&mut world, seconds(2), host);
        assert_eq!(world.reconnects(host), 1);
    }
}

#[test]
fn buffers_are_quarantined_while_a_destroy_hangs() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        world.inject(Fault::StallWorkers("rdma-teardown", FOREVER));
        close_with_buffers_in_the_card(&mut world, protocol);
        let status = await_that(&mut world, seconds(2), |status| status.quarantined_buffers > 0);
        assert_eq!(status.connections[0].waits_for, Some("destroying its queue pair"));
        world.heal();
        assert_eq!(world.await_rest(seconds(1)).quarantined_buffers, 0);
    }
}

fn quarantine_by_failed_destroy(world: &mut World, protocol: Protocol) -> usize {
    (0..protocol.connections()).for_each(|_| world.inject(Fault::Call(Call::Destroy, Trouble::Fails)));
    close_with_buffers_in_the_card(world, protocol);
    let status = world.await_rest(seconds(2));
    assert!(status.quarantined_buffers > 0 && status.quarantined_buffers == status.devices[0].quarantined_buffers);
    status.quarantined_buffers
}

#[test]
fn buffers_of_a_failed_destroy_are_quarantined_until_the_device_closes() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        quarantine_by_failed_destroy(&mut world, protocol);
        world.inject(Fault::Remove(0));
        world.run_for(seconds(1));
        world.heal();
        assert_eq!(world.await_rest(seconds(2)).quarantined_buffers, 0);
    }
}

#[test]
fn buffers_stay_quarantined_if_the_device_will_not_give_up_their_memory_either() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        let held = quarantine_by_failed_destroy(&mut world, protocol);
        world.inject(Fault::Call(Call::Deregister, Trouble::Fails));
        world.inject(Fault::Remove(0));
        let status = await_that(&mut world, seconds(2), |status| status.devices.is_empty());
        let in_use: u32 = status.cores.iter().map(|core| core.pool.as_ref().unwrap().stats.in_use).sum();
        assert_eq!((status.quarantined_buffers, in_use as usize), (held, held));
        assert!(status.events.iter().any(|event| event.text.contains("restart the target")), "{:?}", status.events);
        world.heal();
        await_that(&mut world, seconds(2), |status| status.listeners.iter().all(|it| it.state == "listening"));
        let host = world.log_in(patient(protocol));
        load(&mut world, host);
        finish_within(&mut world, seconds(2), host);
    }
}

#[test]
fn status_12_or_13_ends_one_connection_and_is_reported_once_in_words() {
    let cases = [(12, "retries_exceeded", "check links"), (13, "receiver_not_ready", "no receive posted")];
    for (seed, (code, cause, words), protocol) in over_rdma(cases) {
        let mut world = world(seed, Profile::Mlx5, 1);
        let [victim, bystander] = [(); 2].map(|()| world.log_in(patient(protocol)));
        load(&mut world, victim);
        world.inject(Fault::Status(code));
        finish_within(&mut world, seconds(2), victim);
        assert_eq!([victim, bystander].map(|host| world.reconnects(host)), [1, 0]);
        let status = leave(&mut world);
        let [event] = &Vec::from_iter(status.events.iter().filter(|event| event.kind == cause))[..] else {
            panic!("{:?}", status.events)
        };
        assert!(["198.18.0.0", "sim0", words].iter().all(|part| event.text.contains(part)), "{event:?}");
        assert_eq!(closed(&status, cause), 1);
    }
}

#[test]
fn late_completions_and_events_of_a_freed_connection_do_not_touch_its_successor() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        let old = world.log_in(HostSpec::new(protocol, "t"));
        world.inject(Fault::StallWorkers("rdma-stop", FOREVER));
        world.hang_up(old);
        world.run_for(seconds(2));
        // It has the old connection's slot on the core, and the old queue pair has yet to flush its receives.
        let new = world.log_in(HostSpec::new(protocol, "t"));
        world.heal();
        world.settle();
        assert_eq!(world.run(new, Io::read(DISK, 0, 512)), Outcome::Good);

        // The kernel's id of this one is used again while the event of its end is held up.
        world.inject(Fault::DelayEvents(seconds(1)));
        world.dismiss(new);
        let last = world.connect(HostSpec::new(protocol, "t"));
        world.run_for(seconds(3));
        assert_eq!(world.run(last, Io::read(DISK, 0, 512)), Outcome::Good);
        leave(&mut world);
    }
}

#[test]
fn sigterm_at_full_depth_ends_on_time_with_flush_completions_withheld() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 2);
        world.inject(Fault::EndlessDrain);
        for _ in 0..2 {
            let host = world.log_in(HostSpec::new(protocol, "t").depth(113));
            world.submit(host, writes(DISK, 0, 250));
        }
        world.run_steps(100, seconds(1));
        assert_eq!(world.stop(), Ok(()));
        assert!(world.effects().contains("endless drain"));
        assert!(world.disk("disk", |disk| disk.is_durable(0..1 << 20)));
        assert_eq!(world.resources(), tiderace_sim::Resources::default());
    }
}

#[test]
fn sigterm_ends_on_time_though_the_driver_hangs() {
    for (seed, lane, protocol) in over_rdma(["rdma-stop", "rdma-teardown", "rdma-listen"]) {
        let mut world = world(seed, Profile::Rxe, 1);
        let host = world.log_in(HostSpec::new(protocol, "t"));
        load(&mut world, host);
        world.inject(Fault::StallWorkers(lane, FOREVER));
        assert_eq!(world.stop(), Ok(()));
        // NVMe has no goodbye, so its host hears only of the end of the process.
        assert!(world.is_closed(host) || (protocol, lane) == (Protocol::NvmeRdma, "rdma-stop"));
        assert!(world.disk("disk", |disk| disk.is_durable(0..1 << 20)));
    }
}

#[test]
fn a_completion_queue_that_breaks_without_a_word_is_replaced() {
    for (seed, profile, protocol) in over_rdma(Profile::ALL) {
        let mut world = world(seed, profile, 1);
        let host = world.log_in(HostSpec::new(protocol, "t").recovering(seconds(1)));
        for fault in [Fault::LoseEvents(100), Fault::QueueError, Fault::LoseEvents(0)] {
            world.inject(fault);
        }
        world.submit(host, writes(DISK, 0, 1));
        finish_within(&mut world, seconds(8), host);
        leave(&mut world);
    }
}
