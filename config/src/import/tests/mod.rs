mod lio;
mod nvmet;
mod scst;
mod spdk;
mod tgt;

use std::net::IpAddr;

use serde_json::json;
use tiderace_settings::{Designator, PathState};

use super::*;
use crate::{Config, Overrides, Volume};

const HOST: &str = "192.0.2.9";

/// On a machine with these addresses. `DIR` in a text stands for the files' folder, which has `disk.img` and
/// `other.img` of 4096 bytes, and `link` to the first.
fn try_import(texts: &[&str], has_scst_iser: bool) -> Result<(Config, String), String> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["disk.img", "other.img"] {
        std::fs::write(folder.path().join(name), [0; 4096]).unwrap();
    }
    std::os::unix::fs::symlink("disk.img", folder.path().join("link")).unwrap();
    let write = |(number, text): (usize, &&str)| {
        let path = folder.path().join(format!("{number}.conf"));
        std::fs::write(&path, text.replace("DIR", folder.path().to_str().unwrap())).map(|()| path).unwrap()
    };
    let network = Network { addresses: vec![[192, 0, 2, 1].into(), [198, 51, 100, 1].into()], has_scst_iser };
    let (text, notes) = import_with(&Vec::from_iter(texts.iter().enumerate().map(write)), &network)?;
    Ok((config::parse(&text, folder.path(), &Overrides::default(), &[0]).expect(&text), notes.join("\n")))
}

fn imported(texts: &[&str]) -> (Config, String) {
    try_import(texts, false).unwrap()
}

fn peer(address: &str) -> config::Peer {
    address.parse::<IpAddr>().unwrap().into()
}

fn target<'a>(config: &'a Config, name: &str) -> &'a config::Target {
    config.targets.iter().find(|it| it.iqn == name || it.nqn == name).expect(name)
}

/// What a host with no secret sees of a target: each LUN's number and volume, and `!` if it is read-only.
fn view(config: &Config, target_name: &str, name: &str, address: &str) -> Option<String> {
    let target = target(config, target_name);
    let lets_in = |allow: &config::Allow| allow.lets_in(name, peer(address), &[]);
    let mut luns = Vec::from_iter(target.luns.iter().filter(|lun| lun.allow.as_ref().is_none_or(lets_in)));
    luns.dedup_by_key(|lun| lun.number);
    let luns = luns.iter().map(|lun| {
        format!("{}={}{}", lun.number, config.volumes[lun.volume].name, if lun.read_only { "!" } else { "" })
    });
    lets_in(&target.allow).then(|| Vec::from_iter(luns).join(" "))
}

/// Each as `URL,TAG`.
fn portals(config: &Config, name: &str) -> Vec<String> {
    let target = target(config, name);
    let mut portals = Vec::new();
    for &index in &target.ports {
        let port = &config.ports[index];
        let tag = target.tags.get(&index).copied().or(port.id).map_or(String::new(), |tag| format!(",{tag}"));
        portals.extend(port.listeners.iter().map(|listener| format!("{listener}{tag}")));
    }
    portals.sort();
    portals
}

fn volume<'a>(config: &'a Config, name: &str) -> &'a Volume {
    config.volumes.iter().find(|it| it.name == name).expect(name)
}

fn designators(config: &Config, name: &str) -> Vec<String> {
    let show = |Designator { kind, bytes }: &Designator| {
        let digits = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        match *kind {
            Designator::T10 => format!("t10.{}", str::from_utf8(bytes).unwrap()),
            Designator::EUI => format!("eui.{digits}"),
            _ => format!("naa.{digits}"),
        }
    };
    volume(config, name).labels.designators.iter().map(show).collect()
}

#[track_caller]
fn assert_names(notes: &str, losses: &[&str]) {
    for loss in losses {
        assert!(notes.contains(loss), "{loss} is not in:\n{notes}");
    }
}

#[test]
fn merged_files_share_a_disk_and_no_target_gains_a_port() {
    let (config, notes) = imported(&[spdk::SPDK, nvmet::NVMET]);
    let iscsi = |address| view(&config, "iqn.2016-06.io.spdk:t", "iqn.x", address);
    assert_eq!([iscsi(HOST), iscsi("198.51.100.1")], [Some("0=aio0".into()), None]);
    assert_eq!(view(&config, "nqn.2014-08.org.example:k", "nqn.x", HOST).unwrap(), "2=aio0");
    assert_eq!(portals(&config, "nqn.2014-08.org.example:k"), ["nvme+tcp://192.0.2.1:4420,1"]);
    assert_eq!(portals(&config, "iqn.2016-06.io.spdk:t"), ["iscsi://192.0.2.1:3260,1"]);
    assert_eq!(portals(&config, "nqn.2016-06.io.spdk:n"), [""; 0]);
    assert_names(
        &notes,
        &[
            "raid0",
            "nqn.tls",
            "disabled",
            "the UUID and NGUID of bdev Malloc0",
            "the UUID of namespace 3",
            "the serial of nqn.",
        ],
    );
}

#[test]
fn what_is_no_config_is_refused_with_its_place() {
    for (text, said) in [
        ("<target a>\n</target>\n</target>", "line 3"),
        ("<target a>", "never closed"),
        ("include *.conf", "includes itself"),
        ("{\"a\":", "JSON"),
        ("{}", "no targets"),
        ("", "no target"),
        ("```json\n{}\n```", "with nothing around it"),
        ("HANDLER vdisk_fileio {\nDEVICE a {\n}", "HANDLER vdisk_fileio is never closed"),
        ("HANDLER vdisk_fileio\n{\n}", "line 2"),
        ("HANDLER vdisk_nullio { DEVICE a }", "its own line"),
        ("[HANDLER vdisk]\nDEVICE a,/srv/a", "-write_config"),
        ("TARGET_DRIVER qla2x00t {\nTARGET 21:00\n}", "qla2x00t target 21:00: that fabric is not served"),
    ] {
        assert_names(&try_import(&[text], false).unwrap_err(), &[said]);
    }
}
