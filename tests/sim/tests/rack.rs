//! A rack of hosts on a large machine. It has a process to itself, so that the process's memory is its own.

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_engine::status::Status;
use tiderace_sim::{CardSpec, Fault, HostId, HostSpec, Io, Options, Profile, Protocol, Timing, World, seeds};

const HOSTS: usize = 1000;
const QUEUES: usize = 32;
const CORES: usize = 32;
const COMMANDS: usize = 32;
const MEMORY_LIMIT: usize = 4 << 30;
const BLOCK: u32 = 4096;

/// With every default, on two sockets that each have a card.
fn machine() -> World {
    let card = |number: u8| {
        let mut card = CardSpec::new(number, Profile::Mlx5);
        card.info.numa_node = Some(number.into());
        card
    };
    let micros = Duration::from_micros;
    let timing = Timing {
        control: micros(200),
        core: micros(200),
        job: micros(500),
        host: micros(500),
        wire: micros(20),
        disk: micros(200),
    };
    let options = Options { cards: vec![card(0), card(1)], timing: Some(timing), numa_nodes: 2, ..Options::default() };
    let config = format!(
        r#"
        listen = ["nvme+rdma://0.0.0.0:4420"]
        runtime.cores = "1-{CORES}"
        volumes.ram = {{ ram = "16MiB" }}
        volumes.disk = {{ file = "disk.img", size = "16MiB" }}
        targets.t = {{ luns = {{ 0 = "ram", 1 = "disk" }}, allow = ["any"] }}
        "#
    );
    World::with_options(seeds(1).start, &config, options)
}

fn host(number: usize) -> HostSpec {
    let address = CardSpec::new((number % 2 == 1).into(), Profile::Mlx5).address;
    let spec = HostSpec { address, opens_in_turn: true, ..HostSpec::new(Protocol::NvmeRdma, "t") };
    spec.channels(QUEUES).recovering(Duration::from_secs(30))
}

/// Each host writes and reads four blocks of its own on both volumes, and checks what it reads.
fn load(world: &mut World, hosts: &[HostId]) {
    for (first_block, &host) in (0..).step_by(4).zip(hosts) {
        let command = |number: u16| {
            let io = if (number / 8).is_multiple_of(2) { Io::write } else { Io::read };
            io(number % 2, (first_block + u64::from(number / 2 % 4)) * u64::from(BLOCK), BLOCK)
        };
        world.submit(host, (0..).take(COMMANDS).map(command));
    }
}

/// Every host has all its queues, spread evenly over the cores beside its card.
fn assert_all_are_in(status: &Status) {
    let mut queues = BTreeMap::<_, usize>::new();
    for connection in &status.connections {
        let node = usize::from(connection.device.as_deref() == Some("sim1"));
        assert_eq!((connection.state, connection.core / (CORES / 2)), ("active", node));
        *queues.entry((connection.peer.ip(), connection.core)).or_default() += 1;
    }
    assert_eq!((status.connections.len(), queues.len()), (HOSTS * (QUEUES + 1), HOSTS * CORES / 2));
    // Two I/O queues, and on one core the admin queue.
    assert!(queues.values().all(|count| (2..=3).contains(count)));
}

/// The most that this process has had in memory.
fn peak_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok());
    kib.map(|kib: usize| kib << 10).unwrap()
}

#[test]
fn a_thousand_hosts_come_at_once_lose_a_card_under_load_and_all_come_back() {
    let mut world = machine();
    let before = world.resources();
    world.patience = Duration::from_secs(5);
    // To a target that has just started, a restart is all its hosts dialling at one moment, with commands waiting.
    let hosts = Vec::from_iter((0..HOSTS).map(|number| world.connect(host(number))));
    load(&mut world, &hosts);
    assert_eq!(world.finish_all(), HOSTS * COMMANDS);
    let status = world.status();
    assert_all_are_in(&status);
    assert_eq!(status.closed_connections, BTreeMap::new());

    load(&mut world, &hosts);
    world.run_steps(20_000, Duration::from_secs(1));
    assert!(hosts.iter().step_by(2).filter(|&&host| !world.is_idle(host)).count() > HOSTS / 4);
    let removed_at = world.now();
    world.inject(Fault::Remove(0));
    world.run_within(Duration::from_secs(5), "letting go of the card", |world| world.resources().open_devices == 1);
    println!("the card was closed after {:?}", world.now().since(removed_at));
    world.inject(Fault::Return(0));
    assert_eq!(world.finish_all(), HOSTS * COMMANDS);
    let status = world.status();
    assert_all_are_in(&status);
    assert!(hosts.iter().skip(1).step_by(2).all(|&host| world.reconnects(host) == 0));
    assert_eq!(status.closed_connections.values().sum::<u64>(), (HOSTS / 2 * (QUEUES + 1)) as u64);
    // A host has its answer before the core hears that it was sent.
    world.run_for(Duration::from_millis(10));
    assert!(world.status().cores.iter().all(|core| core.pool.as_ref().unwrap().stats.in_use == 0));
    assert!(world.posted_shared_receives().iter().all(|&posted| posted == 1000));

    // A real card pins all of every pool, of which the simulator has touched only a part.
    let bytes = peak_bytes() + CORES * world.config().runtime.pool_bytes;
    println!("the target, its pools and the simulator took {} MiB", bytes >> 20);
    assert!(bytes <= MEMORY_LIMIT);

    for &host in &hosts {
        world.dismiss(host);
    }
    world.await_rest(Duration::from_secs(20));
    assert_eq!(world.resources(), before);
}
