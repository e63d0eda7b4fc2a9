//! The udev rules that keep this machine's LVM and mdadm off the block devices that it serves.
//!
//! Both act on the type that blkid has found, so the rules give a served device another. They name each device by what
//! no other disk has, and run no program, so they work in an initramfs too.

use std::mem::MaybeUninit;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tiderace_config::text::printable_path;
use tiderace_engine::state::{Disks, STATE_FILE, ServedDevice};

use crate::serve::Error;

/// It sorts after the rules that run blkid, and before 64-md-raid-assembly and 69-lvm.
pub const RULES_FILE: &str = "/etc/udev/rules.d/63-tiderace.rules";

const HEAD: &str = r#"# Written by `tiderace udev-rules`. What hosts keep on these disks is not this machine's to activate.
SUBSYSTEM!="block", GOTO="tiderace_end"
ENV{ID_FS_TYPE}!="LVM2_member|*_raid_member", GOTO="tiderace_end"
"#;
const ACTION: &str = r#"ENV{ID_FS_TYPE}="tiderace_volume""#;
const TAIL: &str = "\nLABEL=\"tiderace_end\"\n";

/// A served device.
pub struct Guarded {
    pub volume: String,
    /// Any of these finds it or a partition of it. Empty if it has only a name that another disk may get.
    pub matches: Vec<String>,
}

/// udev's patterns have no escapes, so a byte that means something in one stands as any byte.
fn pattern(text: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b" #+,-./:=@_".contains(&byte);
    text.iter().map(|&byte| if is_plain(byte) { char::from(byte) } else { '?' }).collect()
}

fn by_wwid(wwid: &str) -> Vec<String> {
    let (disk, partition) = match wwid.rsplit_once("-part") {
        Some((disk, number)) if number.parse::<u32>().is_ok() => (disk, format!(r#"ATTR{{partition}}=="{number}", "#)),
        _ => (wwid, String::new()),
    };
    let disk = pattern(disk.as_bytes());
    // The state does not say which attribute it came from. These keys look at a device and at its parents.
    let with_attribute = |name: &str| {
        let (subsystem, name) = name.strip_prefix("device/").map_or(("block", name), |name| ("scsi", name));
        format!(r#"{partition}SUBSYSTEMS=="{subsystem}", ATTRS{{{name}}}=="{disk}""#)
    };
    tiderace_bdev::WWID_ATTRIBUTES.map(with_attribute).into()
}

fn by_link(device: &ServedDevice) -> Vec<String> {
    // The kernel's own names lie directly in /dev, and go to whichever disk comes first.
    let Some(link) = device.path.strip_prefix("/dev").ok().filter(|link| link.components().count() > 1) else {
        return Vec::new();
    };
    let link = pattern(link.as_os_str().as_encoded_bytes());
    vec![format!(r#"SYMLINK=="{link}""#), format!(r#"ENV{{DEVTYPE}}=="partition", SYMLINK=="{link}-part[0-9]*""#)]
}

/// The devices of the config that was last served from this state.
pub fn guarded(disks: &Disks) -> Vec<Guarded> {
    let guard = |device: ServedDevice| Guarded {
        volume: device.volume.into(),
        matches: device.wwid.map_or_else(|| by_link(&device), by_wwid),
    };
    disks.served_devices().map(guard).collect()
}

/// Empty if there is no device to name.
pub fn rules(guarded: &[Guarded]) -> String {
    let mut lines = String::new();
    for Guarded { volume, matches } in guarded.iter().filter(|it| !it.matches.is_empty()) {
        lines += &format!("\n# Volume {}\n", pattern(volume.as_bytes()));
        lines.extend(matches.iter().map(|keys| format!("{keys}, {ACTION}\n")));
    }
    if lines.is_empty() { lines } else { format!("{HEAD}{lines}{TAIL}") }
}

/// `tiderace udev-rules`. Gives what to print, and with `once_unlike` waits until that differs from the file.
pub fn run(state_dir: &Path, once_unlike: Option<&Path>) -> Result<String, Error> {
    // A mistyped folder would read as one with no disks, and its empty rules would leave every device unguarded.
    std::fs::metadata(state_dir).map_err(|error| {
        let folder = printable_path(state_dir);
        format!("cannot read the state folder {folder}: {error}; start the target first, or give its --state-dir")
    })?;
    let current = || Disks::read(state_dir).map(|disks| rules(&guarded(&disks)));
    let Some(file) = once_unlike else { return Ok(current()?) };
    // The watch comes before the first look, so that no change is missed.
    let watch = inotify::init(CreateFlags::CLOEXEC)
        .and_then(|watch| inotify::add_watch(&watch, state_dir, WatchFlags::MOVED_TO).map(|_| watch))
        .map_err(|error| format!("cannot watch {}: {error}; start the target first", printable_path(state_dir)))?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(watch, &mut buffer);
    loop {
        let wanted = current()?;
        if wanted != std::fs::read_to_string(file).unwrap_or_default() {
            return Ok(wanted);
        }
        // An event without a name says that some were lost.
        while events.next()?.file_name().is_some_and(|name| name.to_bytes() != STATE_FILE.as_bytes()) {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_devices_that_a_config_serves_are_named_and_never_by_the_kernels_name() {
        let disks = [
            (json!({ "wwid": "naa.5000\"\n|*" }), Some("/dev/sdb")),
            (json!({ "wwid": "eui.77-part2" }), Some("/dev/nvme0n1p2")),
            (json!({ "device": "/dev/zvol/tank/a" }), Some("/dev/zvol/tank/a")),
            (json!({ "device": "/dev/vdb" }), Some("/dev/vdb")),
            (json!({ "wwid": "removed" }), None),
            (json!({ "file": "/dev/shm/a.img" }), Some("/dev/shm/a.img")),
        ];
        let disks = (1..).zip(disks).map(|(number, (backing, path))| {
            let volume = path.map(|path| json!({ "name": format!("v{number}"), "path": path }));
            json!({ "uuid": uuid::Uuid::from_u128(number), "backing": backing, "volume": volume })
        });
        let folder = tempfile::tempdir().unwrap();
        let state = json!({ "version": 2, "ports": {}, "disks": Vec::from_iter(disks) });
        std::fs::write(folder.path().join("state.json"), state.to_string()).unwrap();
        let text = rules(&guarded(&Disks::read(folder.path()).unwrap()));
        for line in [
            r#"SUBSYSTEMS=="scsi", ATTRS{wwid}=="naa.5000????", "#,
            r#"ATTR{partition}=="2", SUBSYSTEMS=="block", ATTRS{wwid}=="eui.77", "#,
            r#"SYMLINK=="zvol/tank/a", "#,
        ] {
            assert!(text.contains(&format!("\n{line}{ACTION}\n")), "{line}\n{text}");
        }
        assert!(["vdb", "sdb", "removed", "a.img"].iter().all(|it| !text.contains(it)), "{text}");
        assert_eq!(rules(&[]), "");
    }

    #[test]
    fn an_empty_state_folder_has_no_rules_and_a_missing_one_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(run(folder.path(), None).unwrap(), "");
        assert!(run(&folder.path().join("typo"), None).unwrap_err().to_string().contains("/typo: "));
    }
}
