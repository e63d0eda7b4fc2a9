//! What on this machine holds a block device, and whether udev would let LVM or mdadm take it.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{Finding, word};
use crate::udev::{self, Guarded};

fn attribute(folder: &Path, name: &str) -> Option<String> {
    fs::read_to_string(folder.join(name)).ok().map(|text| text.trim().to_owned())
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn number(device: u64) -> String {
    format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device))
}

fn in_sysfs(device: u64) -> PathBuf {
    Path::new("/sys/dev/block").join(number(device))
}

pub(super) fn is_read_only(device: u64) -> bool {
    attribute(&in_sysfs(device), "ro").as_deref() == Some("1")
}

fn is_node_of(path: &str, numbers: &[String]) -> bool {
    // Other sources may name a file server.
    if !path.starts_with("/dev/") {
        return false;
    }
    fs::metadata(path).is_ok_and(|it| it.file_type().is_block_device() && numbers.contains(&number(it.rdev())))
}

/// The kernel's tables write these characters in octal.
fn unescaped(field: &str) -> PathBuf {
    field.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\").into()
}

/// From the name of one of its volumes in the device mapper, in which a dash of either name is doubled.
fn volume_group(mapping: &str) -> String {
    let marked = mapping.replace("--", "/");
    marked.split('-').next().unwrap_or_default().replace('/', "-")
}

fn describe_holder(holder: &Path) -> (String, String) {
    let kernel_name = holder.file_name().unwrap_or_default().to_string_lossy();
    match (attribute(holder, "dm/name"), attribute(holder, "dm/uuid").unwrap_or_default()) {
        (Some(name), uuid) if uuid.starts_with("LVM-") => {
            let group = volume_group(&name);
            (format!("is held by LVM's volume group {group}"), format!("vgchange -an {group}"))
        }
        (Some(name), uuid) if uuid.starts_with("mpath-") => {
            (format!("is a path of the multipath device {name}"), format!("set file = \"/dev/mapper/{name}\""))
        }
        (Some(name), _) => {
            (format!("is held by the mapping {name}"), format!("dmsetup remove {}", word(name.as_ref())))
        }
        (None, _) if holder.join("md").exists() => {
            (format!("is held by the RAID array {kernel_name}"), format!("mdadm --stop /dev/{kernel_name}"))
        }
        (None, _) => (format!("is held by {kernel_name}"), format!("lsblk /dev/{kernel_name}  # and release it")),
    }
}

/// Each use of a device or its partitions, with the command that ends it.
pub(super) fn uses_of(device: u64) -> Vec<(String, String)> {
    let disk = in_sysfs(device);
    let partitions = children(&disk).filter(|child| child.join("partition").exists());
    let folders = Vec::from_iter(partitions.chain([disk]));
    let numbers = Vec::from_iter(folders.iter().filter_map(|folder| attribute(folder, "dev")));
    let holders = folders.iter().flat_map(|folder| children(&folder.join("holders")));
    let mut uses = Vec::from_iter(holders.map(|holder| describe_holder(&holder)));

    for line in fs::read_to_string("/proc/self/mountinfo").unwrap_or_default().lines() {
        let [_, _, its_number, _, place, ..] = Vec::from_iter(line.split(' '))[..] else { continue };
        // btrfs gives a number of its own.
        let source = line.split_once(" - ").and_then(|(_, rest)| rest.split(' ').nth(1)).unwrap_or_default();
        if numbers.iter().any(|it| it == its_number) || is_node_of(source, &numbers) {
            let place = unescaped(place);
            uses.push((format!("is mounted on {}", place.display()), format!("umount {}", word(&place))));
        }
    }
    let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
    let swaps = swaps.lines().filter_map(|line| line.split(' ').next()).filter(|node| is_node_of(node, &numbers));
    uses.extend(swaps.map(|node| ("is in use as swap".to_owned(), format!("swapoff {node}"))));
    uses.sort();
    uses.dedup();
    uses
}

/// `devices` are the names of the config's volumes that are block devices. `top` is `/`, except in tests.
pub(super) fn examine_rules(top: &Path, devices: &[String], guarded: &[Guarded], state_dir: &Path) -> Vec<Finding> {
    let rules_file = top.join(udev::RULES_FILE.trim_start_matches('/'));
    let installed = fs::read_to_string(&rules_file).unwrap_or_default();
    let mut findings = Vec::new();
    for name in devices {
        let fix = match guarded.iter().find(|it| it.volume == *name) {
            None => "serve it once, which makes it known, and run this again",
            Some(it) if it.matches.is_empty() => "set its file to a link in /dev/disk/by-path, as it has no WWID",
            Some(_) => continue,
        };
        let found = format!("no udev rule can keep LVM and mdadm off the device of volume {name}");
        findings.push(Finding::warn("udev", found, fix.into()));
    }
    let modified = |path: &Path| path.metadata().and_then(|it| it.modified()).ok();
    let is_initramfs = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("initrd.img") || name.starts_with("initramfs-")
    };
    let initramfs = children(&top.join("boot")).filter(is_initramfs).filter_map(|path| modified(&path)).max();
    let has_either = ["sbin/lvm", "sbin/mdadm"].iter().any(|program| top.join(program).exists());
    let wanted = udev::rules(guarded);
    if installed != wanted && !devices.is_empty() {
        let found = format!("{} does not name the served devices, so LVM or mdadm may take them", udev::RULES_FILE);
        let fix = format!("tiderace udev-rules --state-dir {} >{}", word(state_dir), udev::RULES_FILE);
        findings.push(Finding::warn("udev", found, fix));
    } else if installed == wanted && !wanted.is_empty() {
        if has_either && initramfs.is_some_and(|built| Some(built) < modified(&rules_file)) {
            let found = format!("the initramfs is older than {}, so it may take a device at boot", udev::RULES_FILE);
            findings.push(Finding::warn("udev", found, "update-initramfs -u".into()));
        } else {
            let found = format!("{} keeps LVM and mdadm off the served devices", udev::RULES_FILE);
            findings.push(Finding::ok("udev", found));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn the_rules_must_be_current_and_in_the_initramfs() {
        let top = tempfile::tempdir().unwrap();
        let create = |path: &str| {
            let path = top.path().join(path.trim_start_matches('/'));
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| File::create(path)).unwrap()
        };
        let guarded = [Guarded { volume: "a".into(), matches: vec!["SYMLINK==\"x\"".into()] }];
        let fix = || examine_rules(top.path(), &["a".into()], &guarded, Path::new("/my state")).remove(0).fix;
        assert!(fix().unwrap().starts_with("tiderace udev-rules --state-dir '/my state' >/etc/udev/"));
        std::io::Write::write_all(&mut create(udev::RULES_FILE), udev::rules(&guarded).as_bytes()).unwrap();
        create("boot/initrd.img-6.1").set_modified(UNIX_EPOCH).unwrap();
        assert_eq!(fix(), None);
        create("sbin/mdadm");
        assert_eq!(fix().unwrap(), "update-initramfs -u");
    }

    #[test]
    fn a_volume_group_keeps_its_dashes() {
        assert_eq!(volume_group("my--group-my--volume"), "my-group");
    }
}
