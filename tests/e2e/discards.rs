//! What hosts are told of a disk's limits for discards.

use std::fs::File;

use tiderace_test_initiator::{Command, cdb};

use crate::support::{Device, Disk, FILE, Home, LUN, MIB, NvmeHost, RAM, Server, SmallFileSystem, with_nvme};

const ALIGNMENT_IS_VALID: u32 = 1 << 31;

/// In blocks.
#[derive(Debug, PartialEq)]
struct Limits {
    max_unmap: u32,
    unmap_granularity: u32,
    unmap_alignment: u32,
    npdg: u32,
    npda: u32,
}

impl Limits {
    fn of(server: &Server) -> Self {
        let page = server.attach().good(Command::read(LUN, cdb::inquiry_vpd(0xb0, 64), 64));
        let namespace = NvmeHost::connect(server.address_of_port("nvme"), 1).identify(0x00, 1);
        let scsi = |at: usize| u32::from_be_bytes(page[at..at + 4].try_into().unwrap());
        let nvme = |at: usize| u32::from(u16::from_le_bytes([namespace[at], namespace[at + 1]])) + 1;
        assert_eq!(namespace[24] & 0x10, 0x10, "OPTPERF");
        assert_eq!(nvme(72), nvme(64), "NOWS and NPWG");
        Self {
            max_unmap: scsi(20),
            unmap_granularity: scsi(28),
            unmap_alignment: scsi(32),
            npdg: nvme(68),
            npda: nvme(70),
        }
    }

    /// For units of so many bytes that start at block 0.
    fn aligned(unit_bytes: usize) -> Self {
        let blocks = u32::try_from(unit_bytes / 512).unwrap();
        Self {
            max_unmap: 1 << 20,
            unmap_granularity: blocks,
            unmap_alignment: ALIGNMENT_IS_VALID,
            npdg: blocks,
            npda: blocks,
        }
    }
}

#[test]
fn ram_states_no_limits_of_its_own() {
    let server = Server::start(&with_nvme(RAM));
    assert_eq!(Limits::of(&server), Limits { unmap_alignment: 0, ..Limits::aligned(512) });
}

#[test]
fn a_file_has_its_file_systems_block_as_its_granularity() {
    let home = Home::new();
    let server = Server::spawn(&home, home.serve_config(&with_nvme(FILE)));
    let block = usize::try_from(rustix::fs::statfs(home.path("disk.img")).unwrap().f_bsize).unwrap();
    assert_eq!(Limits::of(&server), Limits::aligned(block));
}

#[test]
fn a_device_has_its_own_granularity_and_a_smaller_discard_still_leaves_zeroes() {
    let home = Home::new();
    let memory = SmallFileSystem::mount(&home, "memory", "8M");
    File::create(memory.0.join("file")).unwrap().set_len(4 << 20).unwrap();
    let device = Device::over(&memory.0.join("file"), "512");
    device.appear_as(&home, "node");
    let attribute = device.path.replace("/dev/", "/sys/block/") + "/queue/discard_granularity";
    let unit: usize = std::fs::read_to_string(attribute).unwrap().trim().parse().unwrap();
    assert!(unit > 512, "a loop device over tmpfs discards whole pages");
    let server = Server::spawn(&home, home.serve_config(&with_nvme("file = 'node'")));
    assert_eq!(Limits::of(&server), Limits::aligned(unit));

    let mut session = server.attach();
    let mut expected = vec![7; MIB];
    session.write_at(0, &expected);
    let (unmap, list) = cdb::unmap(&[(3, 2)]);
    session.good(Command::write(LUN, unmap, list));
    expected[3 * 512..5 * 512].fill(0);
    assert!(session.read_at(0, MIB) == expected);
}
