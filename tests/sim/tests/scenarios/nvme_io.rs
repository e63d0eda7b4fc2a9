//! NVMe's I/O commands, who may connect a queue, and damaged PDUs.

use std::time::Duration;

use tiderace_sim::{Capsule, Fault, Garble, HostSpec, Io, Outcome, Protocol, World, field, seeds};

use crate::nvme_admin::with_controller;
use crate::{DISK, KIB, RAM, assert_all_is_back, config, workload};

/// For `blocks` of 512 bytes.
pub fn command(opcode: u8, nsid: u64, first: u64, blocks: u64) -> Capsule {
    Capsule::new(opcode, &[(4, nsid), (40, first), (48, blocks - 1)])
}

fn deallocate(nsid: u64, ranges: &[(u64, u32)]) -> Capsule {
    let entry = |&(first, blocks): &(u64, u32)| (u128::from(first) << 64 | u128::from(blocks) << 32).to_le_bytes();
    Capsule::new(0x09, &[(4, nsid), (40, ranges.len() as u64 - 1), (44, 4)])
        .writing(ranges.iter().flat_map(entry).collect())
}

#[test]
fn compare_write_zeroes_and_deallocate_touch_exactly_their_blocks() {
    with_controller(|world, host| {
        for nsid in [1, 2] {
            let mut expected = vec![7; 512 * 400];
            let mut ask = |capsule| world.ask(host, 1, capsule);
            assert_eq!(ask(command(0x01, nsid, 0, 400).writing(expected.clone())).status, 0);
            assert_eq!(ask(command(0x08, nsid, 1, 2)).status, 0);
            assert_eq!(ask(deallocate(nsid, &[(8, 8), (5, 0), (300, 1)])).status, 0);
            assert_eq!(ask(deallocate(nsid, &[(20, 1), (2047, 2)])).status, 0x80);
            [1..3, 8..16, 300..301]
                .into_iter()
                .for_each(|blocks| expected[blocks.start * 512..blocks.end * 512].fill(0));
            assert!(ask(command(0x02, nsid, 0, 400).reading(512 * 400)).data == expected);
            assert_eq!(ask(command(0x05, nsid, 0, 400).writing(expected.clone())).status, 0);
            expected[512 * 399] ^= 1;
            assert_eq!(ask(command(0x05, nsid, 0, 400).writing(expected)).status, 0x285);
        }
    });
}

#[test]
fn write_zeroes_with_fua_is_durable_when_answered() {
    with_controller(|world, host| {
        let mut zeroes = command(0x08, 2, 0, 8);
        zeroes.command[51] = 0x40;
        assert_eq!(world.ask(host, 1, zeroes).status, 0);
        assert_eq!(world.disk("disk", |disk| disk.counters.flushes), 1);
    });
}

#[test]
fn a_bad_command_fails_alone_with_its_status() {
    with_controller(|world, host| {
        let mut fused = command(0x02, 1, 0, 1).reading(512);
        fused.command[1] |= 1;
        for (capsule, status) in [
            (Capsule::new(0x55, &[(4, 1)]), 0x01),
            (fused, 0x02),
            (command(0x02, 3, 0, 1).reading(512), 0x0b),
            (command(0x02, 1, 0, 2).reading(512), 0x0f),
            (command(0x01, 1, 0, 1).writing(vec![1; 1024]), 0x0f),
            (command(0x01, 2, 0, 1), 0x0f),
            (command(0x02, 1, 2047, 2).reading(1024), 0x80),
            (command(0x08, 2, u64::MAX, 2), 0x80),
            (Capsule::get_property(0x1c), 0x01),
            (Capsule::new(0x7f, &[(4, 1)]).writing(vec![0; 1024]), 0x0c),
        ] {
            assert_eq!(world.ask(host, 1, capsule.clone()).status, status, "{:02x?}", capsule.command);
        }
        assert_eq!([RAM, DISK].map(|lun| world.run(host, Io::read(lun, 0, 4 * KIB))), [Outcome::Good; 2]);
    });
}

#[test]
fn a_read_only_namespace_takes_no_kind_of_write() {
    let config = config(1, 1).replace("0 = \"ram\"", "0 = { volume = 'ram', read_only = true }");
    let mut world = World::new(seeds(1).start, &config);
    let host = world.log_in(HostSpec::new(Protocol::NvmeTcp, "t"));
    for capsule in [command(0x01, 1, 0, 1).writing(vec![1; 512]), command(0x08, 1, 0, 1), deallocate(1, &[(0, 1)])] {
        assert_eq!(world.ask(host, 1, capsule).status, 0x20);
    }
}

#[test]
fn io_queues_spread_over_the_cores() {
    for protocol in Protocol::NVME {
        let mut world = World::new(seeds(1).start, &config(3, 1));
        let host = world.log_in(HostSpec::new(protocol, "t").channels(3));
        world.submit_workload(host, &workload(100, 64 * KIB));
        assert_eq!(world.finish_all(), 100);
        assert!(world.status().cores.iter().all(|core| core.counters.traffic.reads > 0));
    }
}

#[test]
fn an_io_queue_joins_only_its_own_hosts_controller() {
    /// The first host's controller is the first.
    fn as_first_host(data: &mut [u8]) {
        data[16] = 1;
        data[512 + "nqn.2026-12.local.sim:host".len()] = b'0';
    }
    let garbles: [fn(&mut Vec<u8>); 5] = [
        |data| data[16] = 1,
        |data| as_first_host(data),
        |data| data[16] = 9,
        |data| data[0] = 1,
        |data| data[520] ^= 1,
    ];
    for (protocol, garble) in Protocol::NVME.into_iter().flat_map(|protocol| garbles.map(|garble| (protocol, garble))) {
        let mut world = World::new(seeds(1).start, &config(1, 1));
        world.log_in(HostSpec::new(protocol, "t").channels(0));
        let intruder = world.connect(HostSpec { garble: Some(Garble::Login(garble)), ..HostSpec::new(protocol, "t") });
        world.settle();
        let refusal = &world.take_raw(intruder)[0];
        assert_eq!((refusal.status, refusal.result), (0x182, 0x1_0010));
        assert_eq!(world.status().connections.len(), 1);
    }
}

#[test]
fn a_lost_controllers_writes_that_wait_for_buffers_never_land_after_its_host_is_back() {
    for (seed, protocol) in seeds(5).flat_map(|seed| Protocol::NVME.map(|protocol| (seed, protocol))) {
        let mut world = World::new(seed, &config(2, 1));
        let host = world.log_in(HostSpec::new(protocol, "t").depth(100).recovering(Duration::from_secs(30)));
        world.inject(Fault::StickDisk("disk"));
        world.submit(host, (0..100).map(|block| Io::write(DISK, block * 4096, 4 * KIB)));
        world.settle();
        let stuck = world.status().cores[0].counters.requests_in_disk;
        assert!((1..100).contains(&stuck));
        world.inject(Fault::PowerLoss(host, Duration::ZERO));
        world.settle();
        world.heal();
        assert_eq!(world.finish_all(), 100);
        world.settle();
        assert_eq!(world.disk("disk", |disk| disk.counters.writes), stuck + 100);
        assert!((0..100).all(|block| world.holds_newest_write("disk", block * 4096)));
    }
}

#[test]
fn hosts_are_admitted_by_nqn_or_subnet() {
    for protocol in Protocol::NVME {
        let allow = "allow = ['nqn.2026-12.local.sim:host0', '198.18.0.2/32']";
        let mut world = World::new(seeds(1).start, &config(1, 1).replace("allow = [\"any\"]", allow));
        let hosts = [(); 3].map(|()| world.connect(HostSpec::new(protocol, "t")));
        world.settle();
        assert_eq!(hosts.map(|host| world.is_logged_in(host)), [true, false, true]);
        assert_eq!(world.take_raw(hosts[1])[0].status, 0x184);
        assert!(world.status().events.iter().any(|event| event.kind == "refused" && event.text.contains("host1")));
    }
}

fn flip_last_byte(pdu: &mut [u8]) {
    *pdu.last_mut().unwrap() ^= 1;
}

#[test]
fn data_with_a_wrong_digest_fails_its_command_and_is_not_written() {
    for (garble, len) in
        [(Garble::Command(|pdu| flip_last_byte(pdu)), 512), (Garble::Data(|pdu| flip_last_byte(pdu)), 64 << 10)]
    {
        let mut world = World::new(seeds(1).start, &config(1, 1));
        let spec = HostSpec { digests: true, ..HostSpec::new(Protocol::NvmeTcp, "t") };
        let [host, reader] = [Some(garble), None].map(|garble| world.log_in(HostSpec { garble, ..spec.clone() }));
        assert_eq!(world.ask(host, 1, command(0x01, 1, 0, len as u64 / 512).writing(vec![1; len])).status, 0x22);
        assert_eq!(world.run(reader, Io::read(RAM, 0, 64 * KIB)), Outcome::Good);
        assert!(world.is_logged_in(host));
    }
}

#[test]
fn a_chunk_that_ends_inside_a_damaged_pdu_is_not_written() {
    fn damage_if_across_chunks(pdu: &mut [u8]) {
        let start = field(pdu, 12, 4);
        if start < 128 << 10 && start + field(pdu, 16, 4) > 128 << 10 {
            pdu[100] ^= 1;
        }
    }
    let mut damaged = 0;
    // The host draws the length of its PDUs.
    for seed in seeds(12) {
        let mut world = World::new(seed, &config(1, 1));
        let spec = HostSpec { digests: true, ..HostSpec::new(Protocol::NvmeTcp, "t") };
        let reader = world.log_in(spec.clone());
        let host = world.log_in(HostSpec { garble: Some(Garble::Data(|pdu| damage_if_across_chunks(pdu))), ..spec });
        if world.ask(host, 1, command(0x01, 1, 0, 512).writing(vec![1; 256 << 10])).status == 0x22 {
            damaged += 1;
            assert_eq!(world.run(reader, Io::read(RAM, 0, 256 * KIB)), Outcome::Good);
        }
    }
    assert!(damaged > 0);
}

#[test]
fn a_malformed_pdu_gets_a_termination_request_and_ends_only_its_controller() {
    for (garble, digests, status, words) in [
        (Garble::Command(|pdu| pdu[0] = 7), false, 1, "type"),
        (Garble::Command(|pdu| pdu[2] = 24), false, 1, "header length"),
        (Garble::Command(|pdu| pdu[1] = 1), false, 1, "digest flags"),
        (Garble::Command(|pdu| pdu[4] = 8), false, 1, "less than its header"),
        (Garble::Command(|pdu| (pdu[3], pdu[6]) = (72, 1)), false, 5, "more than 8192"),
        (Garble::Command(|pdu| pdu[20] ^= 1), true, 3, "header digest"),
        (Garble::Data(|pdu| pdu[10] ^= 0x40), false, 1, "not asked for"),
        (Garble::Data(|pdu| pdu[12] ^= 4), false, 4, "not the next part"),
        (Garble::Data(|pdu| pdu[16] ^= 4), false, 1, "lengths disagree"),
    ] {
        let mut world = World::new(seeds(1).start, &config(1, 1));
        let (before, spec) = (world.resources(), HostSpec::new(Protocol::NvmeTcp, "t"));
        let bystander = world.log_in(spec.clone());
        world.submit_workload(bystander, &workload(40, 64 * KIB));
        let culprit = world.log_in(HostSpec { garble: Some(garble), digests, ..spec });
        assert_eq!(world.run(culprit, Io::write(DISK, 0, 64 * KIB)), Outcome::Lost, "{words}");
        assert_eq!(world.finish_all(), 40);
        world.log_out_all();
        assert!(world.effects().contains(&format!("termination request {status}")), "{words}");
        assert!(world.status().events.iter().any(|event| event.text.contains(words)), "{words}");
        assert_all_is_back(&mut world, before);
    }
}
