use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use tempfile::{TempDir, tempdir};
use tiderace_bdev::{Attachment, DeviceOrigin, FileOrigin, Geometry, Origin};
use tiderace_config::{Flags, Overrides, from_flags};
use uuid::Uuid;

use super::*;

const SET_UUID: &str = "0e2f0f6e-8a3b-4c57-9d41-6f1f4b1c2a10";
const BYTES: u64 = 1 << 20;

/// What is at a volume's path.
type Found = Option<Origin>;
type Identity = Result<Uuid, Offline>;

fn config(text: &str) -> Config {
    tiderace_config::parse(text, Path::new("/etc/tiderace"), &Overrides::default(), &[0, 1, 2, 3]).unwrap()
}

fn flags(path: &str) -> Config {
    from_flags(&Flags { file: Some(path.into()), ..Flags::default() }, &Overrides::default(), &[0]).unwrap()
}

/// Each path has a file of its own.
fn file(path: impl AsRef<Path>) -> Found {
    file_born(&path.as_ref().display().to_string(), path)
}

fn file_born(birth: &str, path: impl AsRef<Path>) -> Found {
    let canonical_path = path.as_ref().into();
    Some(Origin::File(FileOrigin { canonical_path, birth: Some(birth.into()), bytes: BYTES, ..FileOrigin::default() }))
}

fn altered(mut found: Found, change: impl FnOnce(&mut FileOrigin)) -> Found {
    let Some(Origin::File(file)) = &mut found else { panic!("not a file") };
    change(file);
    found
}

fn device(wwid: &str) -> Found {
    Some(Origin::Device(DeviceOrigin { wwid: Some(wwid.into()), ..DeviceOrigin::default() }))
}

fn device_by_link() -> Found {
    Some(Origin::Device(DeviceOrigin::default()))
}

/// A machine on which every call is a new run of the target.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn with_state_file(contents: &str) -> Self {
        let machine = Self::new();
        fs::write(machine.state_file(), contents).unwrap();
        machine
    }

    fn state_file(&self) -> PathBuf {
        self.0.path().join("state.json")
    }

    fn run<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = State::open(self.0.path()).unwrap();
        let result = action(&mut state);
        state.save().unwrap();
        result
    }

    fn start<const N: usize>(&self, config: &Config, found: [Found; N]) -> [Identity; N] {
        let mut volumes = config.volumes.iter();
        self.run(|state| {
            state.release_absent(config);
            found.map(|found| match (volumes.next().unwrap(), found) {
                (volume, Some(origin)) => state.identify(config, volume, &origin, Geometry::new(BYTES, 512)),
                (volume, None) if volume.path().is_some() => Err(state.disks.missing(config, volume)),
                (volume, None) => Ok(state.identify_memory(config, volume)),
            })
        })
    }

    fn serve(&self, config: &Config, found: Found) -> Uuid {
        served(&self.start(config, [found])[0])
    }

    fn knows(&self, config: &Config) -> bool {
        self.run(|state| state.disks.knows(config, &config.volumes[0]))
    }
}

#[track_caller]
fn served(identity: &Identity) -> Uuid {
    match identity {
        Ok(uuid) => *uuid,
        Err(Offline { reason, .. }) => panic!("offline: {reason}"),
    }
}

#[track_caller]
fn offline(identity: &Identity, cause: &str) -> Uuid {
    match identity {
        Err(Offline { uuid, reason }) if reason.contains(cause) => *uuid,
        other => panic!("{other:?} is not offline for {cause:?}"),
    }
}

#[test]
fn identities_survive_restarts_and_differ_between_machines() {
    let (machine, null) = (Machine::new(), config("volumes.a.null = '1M'"));
    let uuid = machine.serve(&null, None);
    assert_eq!(machine.serve(&null, None), uuid);
    assert_ne!(Machine::new().serve(&null, None), uuid);
}

#[test]
fn an_identity_follows_its_file_and_not_the_volume_name() {
    let machine = Machine::new();
    let uuid = machine.serve(&flags("/a.img"), file("/a.img"));
    assert_ne!(machine.serve(&flags("/b.img"), file("/b.img")), uuid);
    assert_eq!(machine.serve(&flags("/a.img"), file("/a.img")), uuid);
    assert_eq!(machine.serve(&config("volumes.db.file = '/link'"), file("/a.img")), uuid);
    assert_eq!(machine.serve(&config("volumes.renamed.file = '/a.img'"), file("/a.img")), uuid);
    assert_ne!(machine.serve(&config("volumes.renamed.file = '/c.img'"), file("/c.img")), uuid);
}

#[test]
fn a_created_file_never_inherits_an_identity() {
    let machine = Machine::new();
    let old = machine.serve(&flags("/a.img"), file("/a.img"));
    let new = machine.serve(&flags("/a.img"), altered(file_born("later", "/a.img"), |it| it.created = true));
    assert_ne!(new, old);
    assert_eq!(machine.serve(&flags("/a.img"), file_born("later", "/a.img")), new);
    assert_eq!(machine.serve(&flags("/a.img"), file("/a.img")), old, "the first was under a mount");
}

#[test]
fn a_known_volume_is_offline_until_its_file_returns() {
    let (machine, db) = (Machine::new(), config("volumes.db.file = '/link'"));
    assert!(!machine.knows(&db));
    offline(&machine.start(&db, [None])[0], "set size");
    let uuid = machine.serve(&db, file("/a.img"));
    machine.serve(&flags("/a.img"), file("/a.img"));

    assert!(machine.knows(&db) && machine.knows(&config("volumes.renamed.file = '/link'")));
    assert!(!machine.knows(&flags("/link")) && !machine.knows(&config("volumes.db.file = '/other'")));
    assert_eq!(offline(&machine.start(&db, [None])[0], "restore"), uuid);
    assert_eq!(machine.serve(&db, file("/a.img")), uuid);
}

#[test]
fn the_configs_uuid_wins_but_is_never_given_to_a_second_new_file() {
    let machine = Machine::new();
    let at = |path: &str| config(&format!("volumes.db = {{ file = '{path}', uuid = '{SET_UUID}' }}"));
    machine.serve(&config("volumes.db.file = '/a.img'"), file("/a.img"));
    assert!(!machine.knows(&at("/a.img")), "a new uuid starts afresh");
    assert_eq!(machine.serve(&at("/a.img"), file("/a.img")).to_string(), SET_UUID);
    assert!(machine.knows(&at("/moved.img")));
    assert_eq!(machine.serve(&at("/moved.img"), file("/moved.img")).to_string(), SET_UUID);
    assert_ne!(machine.serve(&flags("/a.img"), file("/a.img")).to_string(), SET_UUID);
}

#[test]
fn devices_that_swap_names_are_offline_until_the_config_follows() {
    let machine = Machine::new();
    let before = config("volumes = { a.file = '/dev/sdb', b.file = '/dev/sdc' }");
    let identities = machine.start(&before, [device("w1"), device("w2")]);
    let swapped = machine.start(&before, [device("w2"), device("w1")]);
    assert_eq!(offline(&swapped[0], "WWID w2, not w1"), served(&identities[0]));
    assert_eq!(offline(&swapped[1], "/dev/disk/by-id"), served(&identities[1]));

    let after = config("volumes = { a.file = '/dev/sdc', b.file = '/dev/sdb' }");
    assert_eq!(machine.start(&after, [device("w1"), device("w2")]), identities);
}

#[test]
fn another_device_is_offline_even_under_a_set_uuid_but_is_just_another_disk_to_flags() {
    let machine = Machine::new();
    let set = config(&format!("volumes.a = {{ file = '/dev/sdb', uuid = '{SET_UUID}' }}"));
    let uuid = machine.serve(&set, device("w1"));
    offline(&machine.start(&set, [device("w2")])[0], "not w1");
    offline(&machine.start(&set, [file("/dev/sdb")])[0], "no WWID");
    assert_ne!(machine.serve(&flags("/dev/sdb"), device("w2")), uuid);
    assert_eq!(machine.serve(&flags("/dev/sdq"), device("w1")), uuid);
}

#[test]
fn a_device_without_a_wwid_goes_by_its_given_path_and_may_gain_one() {
    let (machine, lv) = (Machine::new(), config("volumes.a.file = '/dev/vg/lv'"));
    let uuid = machine.serve(&lv, device_by_link());
    assert_eq!(machine.serve(&lv, device_by_link()), uuid);
    assert_eq!(machine.serve(&lv, device("w1")), uuid);
}

#[test]
fn two_volumes_never_share_a_uuid() {
    let machine = Machine::new();
    let two_paths = config("volumes = { a.file = '/dev/sdb', b.file = '/dev/sdc' }");
    let [first, second] = machine.start(&two_paths, [device("w1"), device("w1")]);
    assert_ne!(offline(&second, "same disk as volume \"a\""), served(&first));

    let uuid = machine.serve(&config("volumes.a.file = '/a.img'"), file("/a.img"));
    let taken = config(&format!("volumes = {{ a.file = '/a.img', b = {{ file = '/b.img', uuid = '{uuid}' }} }}"));
    let [first, second] = machine.start(&taken, [file("/a.img"), file("/b.img")]);
    assert_ne!(served(&first), uuid);
    assert_eq!(served(&second), uuid);
}

#[test]
fn a_file_keeps_its_identity_when_it_moves_or_is_mounted_anew_but_its_snapshot_has_another() {
    let (machine, at) = (Machine::new(), |path: &str| config(&format!("volumes.a.file = '{path}'")));
    let uuid = machine.serve(&at("/a.img"), file("/a.img"));
    assert_eq!(machine.serve(&at("/b.img"), file_born("/a.img", "/b.img")), uuid);
    let snapshot = altered(file_born("/a.img", "/snapshot/b.img"), |it| it.device = 7);
    assert_ne!(machine.serve(&at("/snapshot/b.img"), snapshot), uuid);
    assert_eq!(machine.serve(&at("/b.img"), altered(file_born("/a.img", "/b.img"), |it| it.device = 7)), uuid);
}

#[test]
fn without_birth_times_an_inode_number_counts_only_at_the_same_path() {
    let (machine, unborn) = (Machine::new(), |path| altered(file(path), |it| it.birth = None));
    let uuid = machine.serve(&flags("/a.img"), unborn("/a.img"));
    assert_ne!(machine.serve(&flags("/b.img"), unborn("/b.img")), uuid);
    assert_eq!(machine.serve(&flags("/a.img"), unborn("/a.img")), uuid);
}

#[test]
fn another_file_is_a_backup_only_while_the_volume_stays_in_the_config() {
    let (machine, db) = (Machine::new(), config("volumes.db.file = '/a.img'"));
    let uuid = machine.serve(&db, file("/a.img"));
    assert_eq!(machine.serve(&db, file_born("second", "/a.img")), uuid);
    assert_eq!(machine.serve(&flags("/a.img"), file_born("third", "/a.img")), uuid);
    machine.serve(&config("volumes.other.ram = '1M'"), None);
    assert_ne!(machine.serve(&flags("/a.img"), file_born("fourth", "/a.img")), uuid);
}

#[test]
fn files_that_come_and_go_at_one_path_do_not_pile_up() {
    let machine = Machine::new();
    for birth in ["1", "2", "3", "4"] {
        machine.serve(&flags("/a.img"), altered(file_born(birth, "/a.img"), |it| it.created = true));
    }
    assert_eq!(machine.run(|state| state.disks.iter().count()), 2);
}

#[test]
fn after_a_boot_a_device_with_only_its_node_is_known_by_what_it_held() {
    let (machine, vdb) = (Machine::new(), config("volumes.a.file = '/dev/vdb'"));
    let found = |boot: &str, checksum| {
        let attachment = Some(Attachment { boot: boot.into(), sequence: "9".into() });
        Origin::Device(DeviceOrigin { wwid: None, attachment, checksum: Some(checksum) })
    };
    let uuid = machine.serve(&vdb, Some(found("first", 1)));
    machine.run(|state| state.closed(uuid, &found("first", 2), false));
    assert_eq!(offline(&machine.start(&vdb, [Some(found("second", 1))])[0], "may be another disk"), uuid);
    assert_eq!(machine.serve(&vdb, Some(found("second", 2))), uuid);
    assert_eq!(machine.serve(&vdb, Some(found("after a power cut", 3))), uuid);
}

#[test]
fn port_ids_are_kept_by_name_and_explicit_ones_win() {
    let machine = Machine::new();
    let ids = |ports: &[(&str, &str)]| {
        let table = |(name, id): &(&str, &str)| format!("[ports.{name}]\nlisten = 'iscsi://127.0.0.1:0'\n{id}\n");
        machine.run(|state| state.port_ids(&config(&ports.iter().map(table).collect::<String>())).unwrap())
    };
    assert_eq!(ids(&[("a", ""), ("b", "")]), [1, 2]);
    assert_eq!(ids(&[("c", ""), ("b", "")]), [3, 2]);
    assert_eq!(ids(&[("a", ""), ("b", ""), ("d", "id = 2")]), [1, 4, 2]);
    assert_eq!(ids(&[("d", ""), ("b", "")]), [2, 4]);
}

#[test]
fn the_folder_is_private_and_has_one_user_at_a_time() {
    let top = tempdir().unwrap();
    let dir = top.path().join("new/state");
    let first = State::open(&dir).unwrap();
    assert_eq!(fs::metadata(&dir).unwrap().mode() & 0o777, 0o700);
    assert!(State::open(&dir).unwrap_err().to_string().contains("its own --state-dir and --socket"));
    std::thread::spawn(move || drop(first)).join().unwrap();
    assert!(State::open(&dir).is_ok());
}

#[test]
fn a_save_replaces_a_crashed_draft_and_writes_only_changes() {
    let machine = Machine::new();
    fs::write(machine.0.path().join("state.json.new"), "{ half").unwrap();
    let inode_after_serving = |path| {
        machine.serve(&flags(path), file(path));
        fs::metadata(machine.state_file()).unwrap().ino()
    };
    let first = inode_after_serving("/a.img");
    assert_eq!(inode_after_serving("/a.img"), first);
    assert_ne!(inode_after_serving("/b.img"), first);
}

#[test]
fn a_damaged_or_newer_file_is_never_taken_for_empty() {
    let fixture = include_str!("version1.json");
    for (contents, cause) in [
        ("", "damaged"),
        (&fixture[..200], "damaged"),
        (r#"{ "version": 1 }"#, "damaged"),
        (&fixture.replace("\"a0\": 7", "\"a0\": 7, \"b0\": 7"), "damaged"),
        (&fixture.replace("\"null\": \"sink\"", "\"ram\": \"scratch\""), "damaged"),
        (r#"{ "version": 3, "anything": [] }"#, "newer"),
    ] {
        let machine = Machine::with_state_file(contents);
        assert!(State::open(machine.0.path()).unwrap_err().to_string().contains(cause), "{contents}");
    }
}

#[test]
fn format_version_1_is_migrated_with_its_identities_and_block_size() {
    let fixture = include_str!("version1.json");
    let machine = Machine::with_state_file(fixture);
    let db = config("ports.a0.listen = 'iscsi://127.0.0.1'\nvolumes.db.file = '/srv/db.img'");
    assert_eq!(machine.run(|state| state.port_ids(&db).unwrap()), [7]);
    assert!(machine.knows(&db));
    let sdb = flags("/dev/sdb");
    let recalled =
        machine.run(|state| state.disks.recall(&sdb, &sdb.volumes[0], &device("naa.5000c500a1b2c3d4").unwrap()));
    assert_eq!(recalled.unwrap().unwrap().block_size, 512);
    let uuids = [
        machine.serve(&db, file(OsStr::from_bytes(b"/\xff"))),
        machine.serve(&config("volumes.sink.null = '1M'"), None),
        machine.serve(&flags("/dev/sdb"), device("naa.5000c500a1b2c3d4")),
        machine.serve(&flags("/dev/vdb"), device_by_link()),
    ];
    assert_eq!(uuids.map(|uuid| uuid.as_bytes()[0]), [0x33, 0x22, 0x44, 0x55]);
}

#[test]
fn format_version_2_is_read_and_written_unchanged() {
    let fixture = include_str!("version2.json");
    let encoded = Machine::with_state_file(fixture).run(|state| format::encode(&state.port_ids, &state.disks));
    assert_eq!(String::from_utf8(encoded).unwrap(), fixture);
}

#[test]
fn the_pools_file_of_version_3_is_written_unchanged_and_that_of_2_becomes_it() {
    let (current, folder) = (include_str!("pools3.json"), tempfile::tempdir().unwrap());
    for fixture in [include_str!("pools2.json"), current] {
        std::fs::write(folder.path().join("pools.json"), fixture).unwrap();
        assert_eq!(String::from_utf8(PooledDisks::read(folder.path()).unwrap().encode()).unwrap(), current);
    }
}

#[test]
fn the_advice_fits_why_a_save_failed() {
    let said = |code| {
        StateError::Io { action: "write", path: "a".into(), cause: io::Error::from_raw_os_error(code) }.to_string()
    };
    assert!(said(libc::EMFILE).ends_with("(ulimit -n)") && said(libc::ENOSPC).contains("free space"));
}
