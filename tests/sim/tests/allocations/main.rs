//! A data core neither allocates nor frees for a read or write.

mod kernel;

use std::hint::black_box;
use std::time::Duration;

use tiderace_sim::meter::{self, CountingAllocator};
use tiderace_sim::{HostSpec, Protocol, Workload, World, seeds};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const CONFIG: &str = r#"
    listen = [
        "iser://192.0.2.1:3260", "iscsi://192.0.2.1:3260", "srp://192.0.2.1", "nvme+rdma://192.0.2.1", "nvme+tcp://192.0.2.1",
        "nvme+tls://192.0.2.1:4421",
    ]
    runtime = { cores = "1-2", pool = "1MiB" }
    volumes.ram = { ram = "4MiB" }
    volumes.disk = { file = "disk.img", size = "4MiB" }
    targets.t = { luns = { 0 = "ram", 1 = "disk" }, allow = ["any"] }
"#;

/// There is no warming up: the count runs from the first read or write.
fn assert_io_leaves_the_heap_alone(specs: &[HostSpec]) {
    let small = Workload { luns: vec![0, 1], span: 4 << 20, unit: 512, longest: 16 << 10, count: 1000 };
    let large = Workload { longest: 2 << 20, count: 100, ..small.clone() };
    for seed in seeds(2) {
        let mut world = World::new(seed, CONFIG);
        world.discover(HostSpec::discovery(Protocol::Iser));
        let hosts: Vec<_> = specs.iter().map(|spec| world.log_in(spec.clone())).collect();
        world.disk("disk", |disk| disk.short_percent = 10);
        let at_login = world.data_core_heap_calls();
        assert!(
            at_login > 0,
            "a core copies each iSCSI login request, so a count of nothing means that nothing is counted"
        );

        for workload in [&small, &large] {
            hosts.iter().for_each(|&host| world.submit_workload(host, workload));
            assert_eq!(world.finish_all(), hosts.len() * workload.count);
            // Long enough for timers, sleeps and pings.
            world.run_for(Duration::from_secs(10));
        }
        assert_eq!(world.data_core_heap_calls(), at_login);

        let cores = world.status().cores;
        assert!(cores.iter().all(|core| core.pool.as_ref().is_some_and(|pool| pool.waits > 0)));
        assert!(cores.iter().any(|core| core.counters.fenced_writes > 0));
    }
}

#[test]
fn reads_and_writes_over_iser_leave_the_heap_alone() {
    let iser = HostSpec::iser("t");
    assert_io_leaves_the_heap_alone(&[iser.clone().depth(113), iser.clone().key("ImmediateData", "No"), iser]);
}

#[test]
fn reads_and_writes_over_tcp_leave_the_heap_alone() {
    assert_io_leaves_the_heap_alone(&[
        HostSpec::tcp("t").depth(113),
        HostSpec::tcp("t").key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C"),
        HostSpec::tcp("t").key("ImmediateData", "No").key("InitialR2T", "Yes").key("MaxRecvDataSegmentLength", 4096),
    ]);
}

#[test]
fn reads_and_writes_over_srp_leave_the_heap_alone() {
    let srp = HostSpec::srp("t");
    assert_io_leaves_the_heap_alone(&[srp.clone().depth(113).channels(2), srp.clone().without_immediate_data(), srp]);
}

#[test]
fn reads_and_writes_over_nvme_leave_the_heap_alone() {
    // A keep-alive is answered on its core, and must not allocate either.
    for nvme in Protocol::NvmeTcp.kin().iter().map(|&protocol| HostSpec::new(protocol, "t")) {
        let unusual = HostSpec { digests: true, flow_control: false, ..nvme.clone() };
        assert_io_leaves_the_heap_alone(&[nvme.clone().depth(113).channels(2), unusual, nvme.without_immediate_data()]);
    }
}

#[test]
fn the_meter_counts_each_allocation_growth_and_free_unless_exempt() {
    let (mut bytes, made) = meter::counted(|| black_box(vec![0u8; 1]));
    let ((), grown) = meter::counted(|| black_box(&mut bytes).reserve(4096));
    let ((), freed) = meter::counted(|| drop(black_box(bytes)));
    let ((), beside_exempt) = meter::counted(|| {
        meter::exempt(|| drop(black_box(Box::new(1))));
        drop(black_box(Box::new(2)));
    });
    assert_eq!([made, grown, freed, beside_exempt], [1, 1, 1, 2]);
}
