//! A volume that is frozen or held by a limit, beside another in the same session.

use tiderace_test_initiator::{Command, Session, Tag, cdb};

use crate::support::{Btrfs, Disk, Home, KIB, LUN, RAM, Server, assert_same, eventually, one_disk};

const SLOW: u16 = 1;
const TASK_SET_FULL: u8 = 0x28;
const WRITE_BYTES: usize = 64 * KIB;

fn config(pool: &str, slow: &str) -> String {
    one_disk(RAM).replace("0 = \"a\"", "0 = 'a', 1 = 'slow'") + &format!("pool = '{pool}'\n[volumes.slow]\n{slow}\n")
}

fn write(number: u8) -> Command {
    Command::write(SLOW, cdb::write16(u64::from(number) * 128, 128), vec![number; WRITE_BYTES])
}

/// Sends a whole window of writes to the slow volume, and then uses its neighbour.
fn crowd(host: &mut Session) -> Vec<Tag> {
    let tags = Vec::from_iter((0..128).map(|number| host.submit(write(number)).unwrap()));
    (0..20).for_each(|round| host.round_trip(round * 128, WRITE_BYTES));
    tags
}

/// Sends the refused writes again, and checks that all have landed.
fn finish(host: &mut Session, tags: Vec<Tag>) {
    let statuses = Vec::from_iter(tags.into_iter().map(|tag| host.wait(tag).unwrap().status));
    assert!(statuses.contains(&TASK_SET_FULL) && statuses.iter().all(|status| [0, TASK_SET_FULL].contains(status)));
    for (number, status) in (0..).zip(statuses) {
        if status == TASK_SET_FULL {
            host.good(write(number));
        }
        let stored = host.good(Command::read(SLOW, cdb::read16(u64::from(number) * 128, 128), WRITE_BYTES));
        assert_same(&stored, &vec![number; WRITE_BYTES]);
    }
}

#[test]
fn a_volume_on_a_frozen_btrfs_leaves_its_session_to_the_other_volume() {
    let home = Home::new();
    let btrfs = Btrfs::mount(&home, "btrfs");
    // The writes fill the volume's share of the pool, and the data of the next holds up the connection.
    let server = Server::spawn(&home, home.serve_config(&config("8MiB", "file = 'btrfs/slow.img'\nsize = '16MiB'")));
    let mut host = server.attach();
    host.clear_attention(SLOW).unwrap();
    let frozen = btrfs.freeze();
    let tags = crowd(&mut host);
    eventually("the volume to count as stuck", || server.list("volumes").into_iter().find(|it| it["stuck"] == true));
    host.good(Command::read(LUN, cdb::read10(0, 1), 512));
    assert!(host.is_pending(tags[0]));
    drop(frozen);
    finish(&mut host, tags);
}

#[test]
fn a_limited_volume_leaves_its_session_to_the_other_volume() {
    // The pool has room for all the writes, which would fill the window.
    let server = Server::start(&config("64MiB", &format!("{RAM}\nmax_bandwidth = '1m'")));
    let mut host = server.attach();
    host.clear_attention(SLOW).unwrap();
    // This uses up the limit for half a minute.
    host.good(Command::read(SLOW, cdb::read16(0, 64 << 10), 32 << 20));
    let tags = crowd(&mut host);
    assert!(host.is_pending(tags[0]));
    server.apply(&config("64MiB", RAM), "").success();
    finish(&mut host, tags);
}
