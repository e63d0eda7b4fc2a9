//! Faults of a volume that may pass, and what hosts get meanwhile.

use std::fs::File;

use tiderace_test_initiator::{Command, Login, Sense, cdb};

use crate::support::process::{finish, tool};
use crate::support::{
    Device, Disk, FILE, HOST, Home, LUN, MIB, NvmeHost, Server, SmallFileSystem, TARGET, eventually, one_disk,
    with_nvme,
};

const BECOMING_READY: Sense = Sense(0x02, 0x04, 0x01);

/// It has served `disk.img` with sevens in its first block, and that file is now called `away`.
fn without_its_file(config: &str) -> Server {
    let home = Home::new();
    Server::spawn(&home, home.serve_config(config)).attach().write_at(0, &[7; 512]);
    std::fs::rename(home.path("disk.img"), home.path("away")).unwrap();
    Server::spawn(&home, home.serve_config(config))
}

fn state(server: &Server) -> serde_json::Value {
    server.list("volumes")[0]["state"].clone()
}

#[test]
fn hosts_wait_for_a_file_that_is_late_after_a_restart() {
    let server = without_its_file(&with_nvme(FILE));
    let mut scsi = Login::normal(HOST, TARGET).connect(server.address).unwrap();
    let ready = Command::plain(LUN, cdb::test_unit_ready());
    assert_eq!([(); 2].map(|()| scsi.sense(ready.clone())), [Sense::POWER_ON, BECOMING_READY]);
    let mut nvme = NvmeHost::connect(server.address_of_port("nvme"), 1);
    assert_eq!(nvme.identify(0, 1)[..8], (64u64 << 11).to_le_bytes());
    assert_eq!(scsi.capacity(LUN), (64 << 11, 512));

    let read = scsi.submit(Command::read(LUN, cdb::read16(0, 1), 512)).unwrap();
    nvme.send_write(1, &[8; 512]);
    assert_eq!(state(&server), "offline");
    std::fs::rename(server.home.path("away"), server.home.path("disk.img")).unwrap();
    assert_eq!(scsi.wait(read).unwrap().good().unwrap(), [7; 512]);
    assert_eq!((nvme.take_answer().0, nvme.read(1)), (0, vec![8; 512]));
}

#[test]
fn a_namespace_whose_file_was_never_seen_is_inactive_until_it_is_there() {
    let config = with_nvme(FILE).replace("0 = \"a\"", "0 = 'a', 1 = 'late'") + "[volumes.late]\nfile = 'late.img'";
    let server = Server::start(&config);
    let mut host = NvmeHost::connect(server.address_of_port("nvme"), 1);
    host.enable_notices();
    assert_eq!(host.identify(2, 0)[..8], [1, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(host.identify(0, 2), [0; 4096]);
    server.home.write("late.img", vec![0; MIB]);
    host.take_notice();
    assert_eq!(host.identify(2, 0)[..8], [1, 0, 0, 0, 2, 0, 0, 0]);
}

#[test]
fn a_change_of_read_only_fails_no_read() {
    let config = with_nvme(FILE);
    let server = Server::start(&config);
    let (mut scsi, mut nvme) = (server.attach(), NvmeHost::connect(server.address_of_port("nvme"), 1));
    scsi.write_at(0, &[7; 512]);
    std::thread::scope(|scope| {
        let changes = scope.spawn(|| {
            for setting in ["read_only = true", "read_only = false"].repeat(3) {
                server.apply(&config.replace(FILE, &format!("{FILE}\n{setting}")), "").success();
                eventually("the reopening", || {
                    let volume = &server.list("volumes")[0];
                    (volume["state"] == "online" && volume["read_only"] == setting.ends_with("true")).then_some(())
                });
            }
        });
        let nvme_reads = scope.spawn(move || {
            while !changes.is_finished() {
                assert_eq!(nvme.read(0), [7; 512]);
            }
        });
        while !nvme_reads.is_finished() {
            let response = scsi.run(Command::read(LUN, cdb::read16(0, 1), 512)).unwrap();
            let settings_changed = response.sense == Some(Sense(0x06, 0x2a, 0x01));
            assert!(settings_changed || response.data == [7; 512], "{response:?}");
        }
    });
    scsi.clear_attention(LUN).unwrap();
    scsi.round_trip(0, 4096);
}

fn serve_device(home: &Home, device: &Device, more: &str) -> Server {
    device.appear_as(home, "node");
    Server::spawn(home, home.serve_config(&with_nvme(&format!("file = 'node'\n{more}"))))
}

#[test]
fn a_loop_device_over_tmpfs_is_zeroed_and_discarded_in_any_order() {
    let home = Home::new();
    let memory = SmallFileSystem::mount(&home, "memory", "8M");
    File::create(memory.0.join("file")).unwrap().set_len(4 << 20).unwrap();
    let device = Device::over(&memory.0.join("file"), "512");
    let server = serve_device(&home, &device, "");
    let mut session = server.attach();
    let zero = |unmap| Command::write(LUN, cdb::write_same16(0, 2048, unmap), [0; 512]);
    let (unmap, list) = cdb::unmap(&[(0, 2048)]);
    for command in [zero(false), zero(true), Command::write(LUN, unmap, list), zero(false)] {
        session.write_at(0, &vec![7; MIB]);
        session.good(command);
        assert!(session.read_at(0, MIB).iter().all(|&byte| byte == 0));
    }
    assert_eq!(server.list("volumes")[0]["disk_errors"], 0);
}

#[test]
fn a_flush_that_has_lost_data_shows_in_the_status_and_one_command_reopens_the_volume() {
    let home = Home::new();
    let memory = SmallFileSystem::mount(&home, "memory", "1M");
    File::create(memory.0.join("file")).unwrap().set_len(4 << 20).unwrap();
    std::fs::write(memory.0.join("filler"), vec![0; MIB]).unwrap();
    // Blocks that are smaller than the device's go through the page cache.
    let device = Device::over(&memory.0.join("file"), "4096");
    let mut server = serve_device(&home, &device, "block_size = 512");
    let mut session = server.attach();
    session.write_at(0, &[7; 4096]);
    session.sense(Command::plain(LUN, cdb::synchronize_cache10()));
    std::fs::remove_file(memory.0.join("filler")).unwrap();
    session.sense(Command::plain(LUN, cdb::synchronize_cache10()));
    home.install("tiderace");
    server.upgrade(" --program tiderace");
    session.sense(Command::plain(LUN, cdb::synchronize_cache10()));
    assert_eq!(state(&server), "flush_failed");
    assert!(server.ask("status").success().contains("tiderace volume reopen a"));

    server.ask("volume reopen a").success();
    eventually("the volume", || (state(&server) == "online").then_some(()));
    assert_eq!(session.clear_attention(LUN).unwrap(), [Sense::POWER_ON]);
    session.write_at(0, &[8; 4096]);
    session.good(Command::plain(LUN, cdb::synchronize_cache10()));
}

#[test]
fn a_read_only_sparse_file_reports_its_holes() {
    let home = Home::new();
    let file = home.write("disk.img", vec![7; MIB]);
    File::options().write(true).open(file).unwrap().set_len(64 << 20).unwrap();
    let server = Server::spawn(&home, home.serve_config(&one_disk("file = 'disk.img'\nread_only = true")));
    let map = finish(tool("qemu-img").args(["map", "--output=json", "-f", "raw", &server.disk_url()]));
    let map: Vec<serde_json::Value> = serde_json::from_str(&map.success()).unwrap();
    let data = map.iter().filter(|extent| extent["data"] == true).map(|extent| extent["length"].as_u64().unwrap());
    assert_eq!(data.sum::<u64>(), 1 << 20);
    let (unmap, list) = cdb::unmap(&[(0, 8)]);
    assert_eq!(server.attach().sense(Command::write(LUN, unmap, list)), Sense::WRITE_PROTECTED);
}

#[test]
fn draining_the_only_optimized_port_makes_another_the_optimized_one() {
    let server = Server::start(&with_nvme("ram = '1MiB'\npaths = { default = 'optimized' }"));
    let paths = || server.list("volumes")[0]["paths"].clone();
    server.ask("port drain default").success();
    assert_eq!(paths(), serde_json::json!({ "default": "non_optimized", "nvme": "optimized" }));
    server.ask("port drain default --undo").success();
    assert_eq!(paths(), serde_json::json!({ "default": "optimized", "nvme": "non_optimized" }));
}
