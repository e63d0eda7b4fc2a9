//! Thousands of connections that never log in, beside a host that does.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{Disk, Home, KIB, NvmeHost, NvmeQueue, Random, Server, eventually, process, with_nvme};

const CONNECTIONS: usize = 5000;

/// The first bytes of a login, and of an NVMe/TCP opening.
const BEGINNINGS: [&[u8]; 2] = [&[0x43, 0x87, 0, 0, 0, 0, 0x10, 0], &[0, 0, 128, 0, 128, 0, 0, 0]];

fn still_open(streams: &[TcpStream]) -> usize {
    let is_open = |stream: &&TcpStream| {
        stream.set_nonblocking(true).unwrap();
        stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    streams.iter().filter(is_open).count()
}

pub fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

fn patient_server(home: &Home, resource: Resource, limit: u64) -> Server {
    allow_many_descriptors();
    let config =
        with_nvme("ram = '4MiB'").replace("[runtime]", "[runtime]\nlogin_timeout = '10m'").replace("60s", "1h");
    let mut command = home.serve_config(&config);
    process::limit(&mut command, resource, limit);
    Server::spawn(home, command)
}

fn ride_out_a_flood(resource: Resource, limit: u64) {
    let home = Home::new();
    let server = patient_server(&home, resource, limit);
    let (addresses, mut steady, is_over) =
        ([server.address, server.address_of_port("nvme")], server.attach(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            (0..)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .for_each(|round| steady.round_trip(round % 64, 16 * KIB))
        });
        let flood = scope.spawn(|| {
            let (mut random, mut held) = (Random::new(0), Vec::new());
            for number in 0..CONNECTIONS {
                let mut stream = TcpStream::connect(addresses[number % 2]).unwrap();
                // The target may have hung up already.
                _ = stream.write_all(&match number % 9 {
                    0 => random.bytes(300),
                    1..5 => BEGINNINGS[number % 2].into(),
                    _ => Vec::new(),
                });
                held.push(stream);
                if number % 1000 == 999 {
                    server.attach().round_trip(4096, 64 * KIB);
                }
            }
            let mut host = NvmeHost::connect(addresses[1], 1);
            assert_eq!((host.write(8000, &[5; 512]), host.read(8000)), (0, vec![5; 512]));
            eventually("fewer to be left than without the cap", || (still_open(&held) < 1024).then_some(()));
        });
        let outcome = flood.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert!(server.stderr().contains("this was the oldest"));
    server.wait_until_drained();
}

#[test]
fn a_good_host_gets_in_and_its_io_runs_on_under_a_cap_on_memory() {
    ride_out_a_flood(Resource::Data, 1 << 30);
}

#[test]
fn a_good_host_gets_in_and_its_io_runs_on_when_descriptors_run_out() {
    ride_out_a_flood(Resource::Nofile, 1024);
}

#[test]
fn an_nvme_host_is_granted_no_more_queues_than_there_are_descriptors_for() {
    let home = Home::new();
    let server = patient_server(&home, Resource::Nofile, 1024);
    // A thirty-second of three quarters.
    assert_eq!(NvmeHost::queues_granted(server.address_of_port("nvme"), 128), 24);
}

#[test]
fn a_host_does_not_wait_behind_the_flood_of_another_listener() {
    let home = Home::new();
    let server = patient_server(&home, Resource::Nofile, 128);
    let flood = [(); 4000].map(|()| TcpStream::connect(server.address).unwrap());
    assert_eq!(NvmeHost::connect(server.address_of_port("nvme"), 1).read(0), [0; 512]);
    assert!(still_open(&flood) > 128, "the backlog was worked off first");
}

#[test]
fn nvme_strangers_that_owe_data_or_take_none_hold_no_buffer() {
    let server = Server::start(&with_nvme("ram = '4MiB'").replace("[runtime]", "[runtime]\nlogin_timeout = '10m'"));
    let address = server.address_of_port("nvme");
    let mut owing = [(); 8].map(|()| NvmeQueue::owing_connect_data(address));
    let mut unread = [(); 8].map(|()| NvmeQueue::asking_for_log(address, 8 << 20));
    let log = NvmeQueue::asking_for_log(address, 64 << 10).take_log();
    assert!(log.len() == 64 * KIB && log.windows(5).any(|it| it == b"disk0"));
    assert_eq!(server.status()["cores"][0]["pool"]["in_use"], 0);

    let (queue, request) = &mut owing[0];
    assert_eq!(queue.send_connect_data(request), 0);
    let long = unread[0].take_log();
    assert!(long.len() == 8 << 20 && long.starts_with(&log));
}
