//! Many upgrades in a row.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tiderace_test_initiator::{Command, Login, Session, cdb};

use crate::support::{HOST, Home, KIB, NvmeHost, Random, Server, TARGET, assert_same, eventually, solicited_only};

const UPGRADES: usize = 100;
/// Each host has so much of each volume to itself.
const PART_BYTES: usize = 1024 * KIB;
const CONFIG: &str = r#"
runtime = { peer_timeout = "60s", metrics = "127.0.0.1:0" }
ports.iscsi.listen = "iscsi://127.0.0.1:0"
ports.nvme.listen = "nvme+tcp://127.0.0.1:0"
volumes.ram = { ram = "4MiB" }
volumes.file = { file = "disk.img", size = "4MiB" }
targets.disk0 = { luns = { 0 = "ram", 1 = "file" }, allow = "any" }
targets.disk1 = { luns = { 0 = "file" }, allow = "any" }
"#;

/// One host's part of one volume, as it must be.
struct Model {
    first_block: u64,
    bytes: Vec<u8>,
    random: Random,
}

impl Model {
    fn new(part: usize) -> Self {
        Self {
            first_block: (part * PART_BYTES / 512) as u64,
            bytes: vec![0; PART_BYTES],
            random: Random::new(part as u64),
        }
    }

    /// Changes up to so many blocks at the start of each eighth. Gives each one's block and new data.
    fn change(&mut self, most_blocks: usize) -> Vec<(u64, Vec<u8>)> {
        let change = |start: usize| {
            let len = 512 * (1 + self.random.below(most_blocks));
            let data = self.random.bytes(512).repeat(len / 512);
            self.bytes[start..][..len].copy_from_slice(&data);
            (self.first_block + start as u64 / 512, data)
        };
        (0..PART_BYTES).step_by(PART_BYTES / 8).map(change).collect()
    }

    /// Some range's first block, and its data.
    fn sample(&mut self) -> (u64, &[u8]) {
        let start = self.random.below(8) * PART_BYTES / 8;
        (self.first_block + start as u64 / 512, &self.bytes[start..][..PART_BYTES / 8])
    }
}

/// Reads what an earlier round may have written, and then writes with eight commands in flight.
fn iscsi_round(host: &mut Session, lun: u16, model: &mut Model) {
    let blocks = |data: &[u8]| (data.len() / 512).try_into().unwrap();
    let (block, expected) = model.sample();
    let read = Command::read(lun, cdb::read16(block, blocks(expected)), expected.len());
    assert_same(&host.run(read).unwrap().good().unwrap(), expected);
    let write =
        |(block, data): (u64, Vec<u8>)| host.submit(Command::write(lun, cdb::write16(block, blocks(&data)), data));
    for tag in Vec::from_iter(model.change(256).into_iter().map(write)) {
        host.wait(tag.unwrap()).unwrap().good().unwrap();
    }
}

fn nvme_round(host: &mut NvmeHost, model: &mut Model) {
    let (block, expected) = model.sample();
    host.send_read(block, expected.len());
    let (status, data) = host.take_answer();
    assert_eq!(status, 0);
    assert_same(&data, expected);
    let writes = model.change(16);
    writes.iter().for_each(|(block, data)| host.send_write(*block, data));
    writes.iter().for_each(|_| assert_eq!(host.take_answer().0, 0));
}

/// Its descriptors, its threads' stacks and other mappings, and its memory in KiB.
fn footprint(server: &Server) -> [usize; 3] {
    let read = |name| std::fs::read_to_string(format!("/proc/{}/{name}", server.pid())).unwrap();
    let status = read("status");
    let kib = |name: &str| -> usize {
        status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().trim_end_matches(" kB").parse().unwrap()
    };
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count();
    [descriptors, read("maps").lines().count(), kib("RssAnon:") + kib("RssShmem:")]
}

#[test]
fn a_hundred_give_hosts_that_never_reconnect_no_error_and_leak_nothing() {
    let home = Home::new();
    let mut server = Server::spawn_on_cores(&home, home.shell("exec \"$@\"", &home.serve_config(CONFIG)), 2);
    let digests = Login::normal(HOST, TARGET).key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C");
    let mut rounds: Vec<Box<dyn FnMut() + Send>> = Vec::new();
    for (part, login) in [digests, solicited_only()].iter().enumerate() {
        let (mut host, mut models) = (server.attach_with(login), [(); 2].map(|()| Model::new(part)));
        host.clear_attention(1).unwrap();
        rounds.push(Box::new(move || (0..).zip(&mut models).for_each(|(lun, it)| iscsi_round(&mut host, lun, it))));
    }
    for (part, target) in [(2, "disk0"), (3, "disk1")] {
        let subsystem = format!("nqn.2026-12.local.tiderace:{target}");
        let mut host = NvmeHost::connect_to(server.address_of_port("nvme"), &subsystem, 1);
        let mut model = Model::new(part);
        rounds.push(Box::new(move || nvme_round(&mut host, &mut model)));
    }

    let (is_over, counts) = (AtomicBool::new(false), [(); 4].map(|()| AtomicUsize::new(0)));
    let mut footprints = Vec::new();
    let mut upgrade_often = || {
        for _ in 0..UPGRADES {
            assert_eq!(server.upgrade("")["connections"], 6);
            // The round that ends next may have begun in the old process.
            let awaited = counts.each_ref().map(|count| count.load(SeqCst) + 2);
            eventually("each host's I/O", || {
                counts.iter().zip(awaited).all(|(it, n)| it.load(SeqCst) >= n).then_some(())
            });
            footprints.push(footprint(&server));
        }
    };
    std::thread::scope(|scope| {
        for (round, count) in rounds.iter_mut().zip(&counts) {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    round();
                    count.fetch_add(1, SeqCst);
                }
            });
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut upgrade_often));
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });

    let status = server.status();
    assert_eq!((&status["upgrades"], &status["closed_connections"]), (&UPGRADES.into(), &serde_json::json!({})));
    // One of each leaked by each upgrade would be 80 more.
    for (kind, slack) in [0, 20, 2048].into_iter().enumerate() {
        let [early, late] =
            [&footprints[..20], &footprints[80..]].map(|part| part.iter().map(|it| it[kind]).min().unwrap());
        println!("descriptors, mappings or KiB: {early} in the first 20, and {late} in the last");
        assert!(late <= early + slack, "{footprints:?}");
    }
}
