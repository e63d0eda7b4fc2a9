//! Reads and writes of every size, over every protocol.

use tiderace_sim::{CardSpec, HostSpec, Io, Options, Outcome, Protocol, Workload, World, seeds};

use crate::{DISK, KIB, MIB, RAM, assert_all_is_back, config, workload};

/// Around the limits of immediate data, of the first burst and of a chunk.
const SIZES: [u32; 11] = [
    512,
    4 * KIB,
    8 * KIB,
    8 * KIB + 512,
    64 * KIB + 512,
    128 * KIB,
    128 * KIB + 512,
    136 * KIB,
    MIB,
    3 * MIB,
    16 * MIB,
];

fn every_size_verifies(protocol: Protocol, longest: u32) {
    for seed in seeds(1) {
        let mut world = World::new(seed, &config(2, 17));
        let before = world.resources();
        let [writer, reader] = [(); 2].map(|()| world.log_in(HostSpec::new(protocol, "t")));
        for (lun, len) in [RAM, DISK].into_iter().flat_map(|lun| SIZES.map(|len| (lun, len.min(longest)))) {
            assert_eq!(world.run(writer, Io::write(lun, 1536, len)), Outcome::Good);
            assert_eq!(world.run(reader, Io::read(lun, 1536, len)), Outcome::Good);
        }
        world.log_out_all();
        assert_all_is_back(&mut world, before);
    }
}

#[test]
fn iser_moves_512_bytes_to_16_mib() {
    every_size_verifies(Protocol::Iser, 16 * MIB);
}

#[test]
fn tcp_moves_512_bytes_to_16_mib() {
    every_size_verifies(Protocol::IscsiTcp, 16 * MIB);
}

#[test]
fn srp_moves_512_bytes_to_16_mib() {
    every_size_verifies(Protocol::Srp, 16 * MIB);
}

#[test]
fn nvme_moves_512_bytes_to_8_mib() {
    Protocol::NVME.into_iter().for_each(|protocol| every_size_verifies(protocol, 8 * MIB));
}

#[test]
fn every_size_verifies_in_tls() {
    every_size_verifies(Protocol::NvmeTls, 8 * MIB);
}

#[test]
fn what_one_protocol_writes_the_other_four_read() {
    let mut world = World::new(seeds(1).start, &config(2, 1));
    let hosts = Protocol::ALL.map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
    for (writer, lun) in hosts.into_iter().flat_map(|writer| [(writer, RAM), (writer, DISK)]) {
        assert_eq!(world.run(writer, Io::write(lun, 512, 200 * KIB)), Outcome::Good);
        assert_eq!(
            hosts.map(|reader| world.run(reader, Io::read(lun, 0, 256 * KIB))),
            [Outcome::Good; Protocol::ALL.len()]
        );
    }
}

/// Says how often a command waited for a buffer.
fn share(mut world: World, hosts: &[HostSpec], workload: &Workload) -> u64 {
    let before = world.resources();
    for spec in hosts {
        let host = world.connect(spec.clone());
        world.submit_workload(host, workload);
    }
    assert_eq!(world.finish_all(), hosts.len() * workload.count);
    world.log_out_all();
    assert_all_is_back(&mut world, before);
    let status = world.status();
    // NVMe has no logout.
    let routine = ["logged_out", "peer_closed", "session_ended"].map(|cause| status.closed_connections.get(cause));
    assert_eq!(routine.into_iter().flatten().sum::<u64>(), hosts.iter().map(HostSpec::connections).sum::<u64>());
    assert!(status.cores.iter().all(|core| core.counters.traffic.reads + core.counters.traffic.writes > 0));
    status.cores.iter().filter_map(|core| Some(core.pool.as_ref()?.waits)).sum()
}

#[test]
fn iser_hosts_on_several_cores_share_volumes_and_a_small_pool() {
    let iser = HostSpec::iser("t");
    let hosts = [iser.clone().depth(113), iser.clone().depth(1), iser.clone().key("ImmediateData", "No"), iser];
    let run = |seed| share(World::new(seed, &config(3, 1)), &hosts, &workload(40, 512 * KIB));
    assert!(seeds(20).map(run).sum::<u64>() > 0);
}

#[test]
fn srp_hosts_on_several_cores_share_volumes_and_a_small_pool() {
    let srp = HostSpec::srp("t");
    let hosts = [srp.clone().depth(113).channels(3), srp.clone().depth(1), srp.without_immediate_data()];
    let run = |seed| share(World::new(seed, &config(3, 1)), &hosts, &workload(40, 512 * KIB));
    assert!(seeds(20).map(run).sum::<u64>() > 0);
}

#[test]
fn nvme_hosts_on_several_cores_share_volumes_and_a_small_pool() {
    for nvme in Protocol::NVME.map(|protocol| HostSpec::new(protocol, "t")) {
        let unusual = HostSpec { digests: true, flow_control: false, ..nvme.clone() };
        let hosts = [nvme.clone().depth(113).channels(3), unusual, nvme.without_immediate_data()];
        let run = |seed| share(World::new(seed, &config(3, 1)), &hosts, &workload(40, 512 * KIB));
        assert!(seeds(10).map(run).sum::<u64>() > 0);
    }
}

#[test]
fn tcp_hosts_on_several_cores_share_volumes_and_a_small_pool() {
    let hosts = [
        HostSpec::tcp("t").depth(113),
        HostSpec::tcp("t").key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C"),
        HostSpec::tcp("t").key("ImmediateData", "No").key("InitialR2T", "Yes"),
        HostSpec::tcp("t").key("MaxRecvDataSegmentLength", 4096).key("FirstBurstLength", 4096),
    ];
    let run = |seed| share(World::new(seed, &config(3, 1)), &hosts, &workload(40, 512 * KIB));
    assert!(seeds(20).map(run).sum::<u64>() > 0);
}

#[test]
fn transfers_far_larger_than_the_pool_run_side_by_side() {
    let hosts = Protocol::ALL.map(|protocol| [(); 2].map(|()| HostSpec::new(protocol, "t"))).concat();
    let large = Workload { span: (17 * MIB).into(), unit: MIB, ..workload(6, 8 * MIB) };
    assert!(seeds(1).map(|seed| share(World::new(seed, &config(2, 17)), &hosts, &large)).sum::<u64>() > 0);
}

#[test]
fn full_windows_of_small_commands_never_overrun_a_queue() {
    let hosts = Protocol::ALL.map(|protocol| HostSpec::new(protocol, "t").depth(113));
    let run = |seed| share(World::new(seed, &config(1, 1)), &hosts, &workload(400, 8 * KIB));
    assert!(seeds(10).map(run).sum::<u64>() > 0);
}

#[test]
fn a_small_iwarp_card_and_tiny_mailboxes_are_enough() {
    let mut card = CardSpec::default();
    (card.info.iwarp, card.info.max_work_requests, card.info.max_reads) = (true, 16, 1);
    let options = Options { cards: vec![card], mailbox_messages: 1, ..Options::default() };
    let hosts = Protocol::RDMA.map(|protocol| [(); 2].map(|()| HostSpec::new(protocol, "t"))).concat();
    let run = |seed| share(World::with_options(seed, &config(2, 1), options.clone()), &hosts, &workload(30, 512 * KIB));
    assert!(seeds(20).map(run).sum::<u64>() > 0);
}
