//! Hosts of both command sets raise one counter by compare-and-write, on real threads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tiderace_test_initiator::{Login, Session};

use crate::offload::compare_and_write;
use crate::support::{Disk, FILE, NvmeHost, RAM, Server, TARGET, with_nvme};

const BLOCK: u64 = 3;

enum Host {
    Scsi(Box<Session>),
    Nvme(NvmeHost),
}

impl Host {
    fn attach(server: &Server, number: u8) -> Self {
        match number % 2 {
            0 => Self::Scsi(
                server.attach_with(&Login::normal(&format!("iqn.2026-12.local.test:{number}"), TARGET)).into(),
            ),
            _ => Self::Nvme(NvmeHost::connect(server.address_of_port("nvme"), number)),
        }
    }

    fn read(&mut self, block: u64) -> Vec<u8> {
        match self {
            Self::Scsi(session) => session.read_at(block, 512),
            Self::Nvme(host) => host.read(block),
        }
    }

    fn write(&mut self, block: u64, data: &[u8]) {
        match self {
            Self::Scsi(session) => session.write_at(block, data),
            Self::Nvme(host) => assert_eq!(host.write(block, data), 0),
        }
    }

    fn raise(&mut self) {
        loop {
            let seen = self.read(BLOCK);
            let next = holding(u64::from_le_bytes(seen[..8].try_into().unwrap()) + 1);
            let won = match self {
                Self::Scsi(session) => compare_and_write(session, BLOCK, &seen, &next),
                Self::Nvme(host) => host.compare_and_write(BLOCK, &seen, &next),
            };
            if won {
                return;
            }
        }
    }
}

fn holding(count: u64) -> Vec<u8> {
    count.to_le_bytes().repeat(64)
}

/// `TIDERACE_STEPS` overrides the number of steps.
fn race(volume: &str, usual_steps: u64) {
    let steps = std::env::var("TIDERACE_STEPS").map_or(usual_steps, |steps| steps.parse().unwrap());
    let server = Server::start_on_cores(&with_nvme(volume), 4);
    let (taken, is_over) = (&AtomicU64::new(0), &AtomicBool::new(false));
    // In pairs, so that each core gets both kinds.
    let hosts = [0, 2, 4, 6, 1, 3, 5, 7].map(|number| Host::attach(&server, number));
    std::thread::scope(|scope| {
        for (number, block) in [(8, BLOCK - 1), (9, BLOCK + 1)] {
            let mut neighbour = Host::attach(&server, number);
            scope.spawn(move || {
                for data in (1..).map(holding).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    neighbour.write(block, &data);
                    assert!(neighbour.read(block) == data);
                }
            });
        }
        let racers = hosts.map(|mut host| {
            scope.spawn(move || {
                (0..).take_while(|_| taken.fetch_add(1, Ordering::Relaxed) < steps).for_each(|_| host.raise())
            })
        });
        let outcomes = racers.map(|racer| racer.join());
        is_over.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert!(server.list("cores").iter().all(|core| core["reads"].as_u64() > Some(0)));
    assert!(server.attach().read_at(BLOCK, 512) == holding(steps));
}

#[test]
fn eight_hosts_on_four_cores_lose_no_step_in_ram() {
    race(RAM, 100_000);
}

#[test]
fn eight_hosts_on_four_cores_lose_no_step_in_a_file() {
    race(FILE, 5_000);
}

#[test]
fn a_compare_and_write_never_undoes_a_plain_write_inside_its_range() {
    let server = Server::start_on_cores(&with_nvme(RAM), 2);
    let (mut swapper, mut writer) = (server.attach(), Host::attach(&server, 1));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for data in (1..10_000).map(holding) {
                writer.write(0, &data);
                assert!(writer.read(0) == data);
            }
        });
        while !writing.is_finished() {
            let seen = swapper.read_at(0, 32 << 10);
            compare_and_write(&mut swapper, 0, &seen, &seen);
        }
    });
}
