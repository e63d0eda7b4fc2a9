//! Whether a config's files and devices can be served. None is opened for writing.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::io::Errno;
use serde_json::Value;
use tiderace_bdev::backends::file::allocated_bytes;
use tiderace_bdev::{OpenError, Origin};
use tiderace_config::files::{DiskKey, disk_key};
use tiderace_config::{Backing, Config, Pool, Volume, format_size};
use tiderace_engine::fan_out::fan_out;
use tiderace_engine::pools::POOL_FILE;
use tiderace_engine::state::{Disks, FormerDisk, PooledDisks};
use tiderace_engine::{Opening, Refusal};

use super::{Finding, Verdict, holders, word};
use crate::status::items;

const CHECK: &str = "volume";
const ANSWERED_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Report {
    pub findings: Vec<Finding>,
    /// The names of the volumes that are block devices.
    pub devices: Vec<String>,
}

/// What hosts' writes may yet take of one file system.
struct Holes {
    folder: PathBuf,
    bytes: u64,
    free_bytes: u64,
}

/// What is found of one volume. Its findings do not name it yet.
#[derive(Default)]
struct Probe {
    findings: Vec<Finding>,
    key: Option<DiskKey>,
    is_device: bool,
    /// With the number of its file system.
    holes: Option<(u64, Holes)>,
}

struct Prober<'a> {
    config: &'a Config,
    disks: &'a Disks,
    pooled: &'a PooledDisks,
    volume: &'a Volume,
    path: &'a Path,
    /// Its entry in the running target's status, or null.
    served: &'a Value,
    former: Option<FormerDisk>,
}

fn fail(found: impl Into<String>, fix: String) -> Finding {
    Finding::fail(CHECK, found.into(), fix)
}

impl Prober<'_> {
    fn probe(&self) -> Probe {
        let metadata = fs::metadata(self.path);
        let findings = match (&metadata, self.served["state"].as_str()) {
            (_, Some("stale")) => Vec::from_iter(self.targets_reason()),
            (Err(error), _) if error.kind() == ErrorKind::NotFound => Vec::from_iter(self.missing()),
            (Err(error), _) => {
                let fix = format!("namei -l {}  # and let this user enter each folder", word(self.path));
                vec![fail(format!("it cannot be reached: {error}"), fix)]
            }
            (Ok(_), None) if let Some(moved) = self.pooled.moved_from_file(self.config, self.volume) => {
                vec![Finding::of_error(CHECK, &moved.refusal(self.volume))]
            }
            // The locks on it are the target's own.
            (Ok(_), Some("online")) => Vec::from_iter((self.served["direct"] == false).then(|| self.not_direct())),
            (Ok(metadata), _) => self.present(metadata),
        };
        let is_fit = findings.iter().all(|finding| finding.verdict != Verdict::Fail);
        let metadata = metadata.ok();
        let further = is_fit.then(|| self.targets_reason().or_else(|| self.other_disk())).flatten();
        Probe {
            findings: findings.into_iter().chain(further).collect(),
            key: metadata.as_ref().map(disk_key),
            is_device: metadata.as_ref().is_some_and(|it| it.file_type().is_block_device()),
            holes: is_fit.then(|| self.holes(metadata.as_ref())).flatten(),
        }
    }

    fn targets_reason(&self) -> Option<Finding> {
        self.served["reason"].as_str().map(|reason| Finding::of_error(CHECK, reason))
    }

    fn other_disk(&self) -> Option<Finding> {
        let Self { config, disks, volume, path, .. } = *self;
        let former = self.former.as_ref()?;
        let uuid = volume.uuid.or_else(|| Some(disks.recall(config, volume, &Origin::of(path)?).ok()??.uuid));
        let (cause, fix) = former.warning(volume);
        (uuid != Some(former.uuid)).then(|| Finding::warn(CHECK, cause, fix))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(self.path)
    }

    fn missing_from(&self, pool: &Pool) -> Option<Finding> {
        let dir = word(&pool.dir);
        if self.pooled.get(&self.volume.name).is_some() {
            return Some(fail(
                "it has been served, and is missing from its pool",
                format!("findmnt -T {dir}  # and mount it, or put its folder back"),
            ));
        }
        if self.pooled.has_served_from(&pool.dir) && !pool.dir.join(POOL_FILE).exists() {
            return Some(fail("its pool has been served, and is missing", format!("findmnt -T {dir}  # and mount it")));
        }
        Some(match access(&pool.dir, Access::WRITE_OK | Access::EXEC_OK) {
            Ok(()) if self.volume.bytes().is_some() => return None,
            Ok(()) => fail("its pool has no such volume", "set size to create it".into()),
            Err(Errno::NOENT) => fail("its pool's folder does not exist", format!("mkdir -p {dir}  # or mount it")),
            Err(error) => fail(format!("it cannot be created: {error}"), self.fix_access(&pool.dir, "rwx", error)),
        })
    }

    fn missing(&self) -> Option<Finding> {
        let Self { config, disks, volume, path, .. } = *self;
        if let Some(pool) = config.pool_of(volume) {
            return self.missing_from(pool);
        }
        let is_created = volume.bytes().is_some() && !volume.read_only && !disks.knows(config, volume);
        if !is_created || !tiderace_bdev::may_be_created(path) {
            return Some(Finding::of_error(CHECK, &disks.missing(config, volume).reason));
        }
        let folder = word(self.folder());
        Some(match access(self.folder(), Access::WRITE_OK | Access::EXEC_OK).err()? {
            Errno::NOENT => fail("its folder does not exist", format!("mkdir -p {folder}  # or mount it")),
            error => fail(format!("it cannot be created: {error}"), self.fix_access(self.folder(), "rwx", error)),
        })
    }

    fn fix_access(&self, path: &Path, rights: &str, error: Errno) -> String {
        let path = word(path);
        if error == Errno::ROFS {
            return format!("mount -o remount,rw \"$(findmnt -no TARGET -T {path})\"");
        }
        format!("setfacl -m u:{}:{rights} {path}  # or serve as its owner", rustix::process::getuid().as_raw())
    }

    fn present(&self, metadata: &Metadata) -> Vec<Finding> {
        let rights = if self.volume.read_only { "r" } else { "rw" };
        if let Err(error) = access(self.path, Access::READ_OK) {
            return vec![fail(format!("it cannot be read: {error}"), self.fix_access(self.path, rights, error))];
        }
        let mut findings = Vec::new();
        let device = metadata.file_type().is_block_device().then(|| metadata.rdev());
        if !self.volume.read_only {
            if let Err(error) = access(self.path, Access::WRITE_OK) {
                findings
                    .push(fail(format!("it cannot be written: {error}"), self.fix_access(self.path, rights, error)));
            } else if device.is_some_and(holders::is_read_only) {
                let fix = format!("blockdev --setrw {}  # or set read_only = true", word(self.path));
                findings.push(fail("the device is read-only", fix));
            }
        }
        match &device.map(holders::uses_of).unwrap_or_default()[..] {
            [] => findings.extend(self.open(metadata)),
            uses => findings.extend(uses.iter().map(|(what, fix)| fail(format!("it {what}"), fix.clone()))),
        }
        findings
    }

    /// As `serve` would, but only for reading, and without growing it.
    fn open(&self, metadata: &Metadata) -> Option<Finding> {
        let Self { config, disks, volume, path, .. } = *self;
        let will_grow = metadata.is_file() && !volume.read_only && volume.bytes() > Some(metadata.len());
        let backing = Backing::File { path: path.into(), bytes: if will_grow { None } else { volume.bytes() } };
        let volume =
            &Volume { backing, read_only: true, is_raw: volume.is_raw || volume.is_pooled(), ..volume.clone() };
        match (Opening { config, volume, disks, is_awaited: false }).open() {
            Ok(disk) => (!disk.traits.direct).then(|| self.not_direct()),
            Err(Refusal::Open(OpenError::Empty)) if will_grow => None,
            Err(Refusal::Open(OpenError::Locked | OpenError::InUse)) => {
                let fix =
                    format!("fuser -v {}  # stop that one; if it is this target, give doctor its --socket", word(path));
                Some(fail("another process has it locked", fix))
            }
            Err(refusal) => Some(Finding::of_error(CHECK, &refusal.to_string())),
        }
    }

    fn not_direct(&self) -> Finding {
        let fix = "put it on a file system with direct I/O; if its disk has 4096-byte sectors, and no host has formatted \
                   it yet, set block_size = 4096";
        Finding::warn(CHECK, "it has no direct I/O, so it goes through the page cache".into(), fix.into())
    }

    fn holes(&self, metadata: Option<&Metadata>) -> Option<(u64, Holes)> {
        if self.volume.read_only || metadata.is_some_and(|it| !it.is_file()) {
            return None;
        }
        let place = if metadata.is_some() { self.path } else { self.folder() };
        let length = metadata.map_or(0, Metadata::len).max(self.volume.bytes().unwrap_or(0));
        let system = rustix::fs::statvfs(place).ok().filter(|system| system.f_blocks > 0)?;
        let holes = Holes {
            folder: self.folder().into(),
            bytes: length.saturating_sub(metadata.map_or(0, allocated_bytes)),
            free_bytes: system.f_bavail.saturating_mul(system.f_frsize),
        };
        Some((fs::metadata(place).ok()?.dev(), holes))
    }
}

fn lack_of_space(Holes { folder, bytes, free_bytes }: Holes) -> Option<Finding> {
    let [needed, free] = [bytes, free_bytes].map(|bytes| format_size(bytes >> 20 << 20));
    let found = format!(
        "the sparse files in the file system of {} can take {needed} more, and it has {free} free; hosts' writes fail \
         once it is full",
        folder.display()
    );
    let fix = format!("df -h {}  # then grow it, or watch it", word(&folder));
    (bytes > free_bytes).then(|| Finding::warn("space", found, fix))
}

/// `served` are the volumes of the running target, if there is one.
pub(super) fn examine(config: &Arc<Config>, disks: &Arc<Disks>, pooled: PooledDisks, served: &Value) -> Report {
    let served = items(served).iter().filter(|it| it["state"] != "removed");
    let served: HashMap<&Path, &Value> = served.filter_map(|it| Some((it["path"].as_str()?.as_ref(), it))).collect();
    let on_disk = Vec::from_iter(config.volumes.iter().filter_map(|volume| Some((volume, volume.path()?))));
    let entry = |path| served.get(path).copied().cloned().unwrap_or_default();
    let mut former_disks = disks.former_disks(config);
    let questions = on_disk.iter().map(|&(volume, path)| {
        (volume.clone(), path.to_owned(), entry(path), former_disks.remove(volume.name.as_str()))
    });
    let config = config.clone();
    let disks = disks.clone();
    let probes = fan_out("doctor", questions.collect(), ANSWERED_WITHIN, move |(volume, path, served, former)| {
        Prober {
            config: &config,
            disks: &disks,
            pooled: &pooled,
            volume: &volume,
            path: &path,
            served: &served,
            former,
        }
        .probe()
    });

    let mut report = Report { findings: Vec::new(), devices: Vec::new() };
    let mut owners = HashMap::new();
    let mut holes_by_system: BTreeMap<u64, Holes> = BTreeMap::new();
    let mut fit = 0;
    for ((volume, path), probe) in on_disk.iter().zip(probes) {
        let mut probe = probe.unwrap_or_else(|| Probe {
            findings: vec![fail("its disk does not answer", "dmesg  # and check that disk or file server".into())],
            ..Probe::default()
        });
        if let Some(other) = probe.key.and_then(|key| owners.insert(key, &volume.name)) {
            probe.findings =
                vec![fail(format!("it is the same disk as volume {other}"), "keep only one of them".into())];
        }
        fit += usize::from(probe.findings.iter().all(|finding| finding.verdict != Verdict::Fail));
        for finding in probe.findings {
            let found = format!("{} ({}): {}", volume.name, path.display(), finding.found);
            report.findings.push(Finding { found, ..finding });
        }
        if probe.is_device {
            report.devices.push(volume.name.clone());
        }
        if let Some((system, holes)) = probe.holes {
            let bytes = holes.bytes;
            holes_by_system
                .entry(system)
                .and_modify(|all| all.bytes = all.bytes.saturating_add(bytes))
                .or_insert(holes);
        }
    }
    if fit > 0 {
        report.findings.push(Finding::ok(CHECK, format!("{fit} of {} files and devices can be served", on_disk.len())));
    }
    report.findings.extend(holes_by_system.into_values().filter_map(lack_of_space));
    report
}
