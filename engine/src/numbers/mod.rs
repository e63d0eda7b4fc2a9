//! Which disk each LUN and NSID has named: in each target, and to each host. It outlives the process.

mod file;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tiderace_config::{Config, Facts, Lun, MAX_LUN_NUMBER, MAX_TARGETS, Plan, Source, Step, Target};
use uuid::Uuid;

pub use self::file::HistoryFile;

/// Of one name at one target, beside those that are connected. Some tools take a new one for each run.
const MAX_PORTS_OF_A_NAME: usize = 256;
/// What may be remembered of hosts, in LUNs. Hosts that know the same disks count them once.
const MAX_WEIGHT: usize = 1 << 20;
/// A port takes as much memory as this many LUNs.
const PORT_WEIGHT: usize = 16;
/// An IQN and an NQN for each target, and as many again for targets that have been removed.
const MAX_TARGET_NAMES: usize = 4 * MAX_TARGETS;
/// Paths of one name that were in use this close together may be those of different hosts. libiscsi tries to reconnect
/// every 30 s at most.
pub const SIBLING_WINDOW: Duration = Duration::from_secs(300);

/// The identity of a disk, by LUN or by NSID.
pub type DiskMap = BTreeMap<u32, Uuid>;

/// One path of one host to one target, as far as it stays the same when the host reconnects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct HostPort {
    /// Its IQN or NQN.
    pub target: String,
    pub host: String,
    /// Tells it from the host's other paths.
    pub path: String,
}

#[derive(Clone)]
struct Entry {
    disks: Arc<DiskMap>,
    /// The [`History::clock`] when it was last in use.
    seen: u64,
}

#[derive(Clone, Default)]
pub struct History {
    /// The last disk under each number that was ever given out: LUNs by IQN, and NSIDs by NQN.
    targets: BTreeMap<Arc<str>, Entry>,
    /// The disk that each host may still have a device for, also under numbers that have gone since.
    hosts: BTreeMap<Arc<HostPort>, Entry>,
    /// One copy of each map that hosts have.
    shared: HashSet<Arc<DiskMap>>,
    /// The hosts that have come, changed or gone since [`Self::take_update`].
    changed: HashSet<Arc<HostPort>>,
    /// Microseconds for which any process has served from this history. Each use moves it on too.
    clock: u64,
}

/// What brings a copy of a history up to date. Its size is that of the difference, and of the connected hosts.
pub struct Update {
    targets: BTreeMap<Arc<str>, Entry>,
    /// `None` for one that is forgotten.
    hosts: Vec<(Arc<HostPort>, Option<Entry>)>,
    connected: Vec<Arc<HostPort>>,
    clock: u64,
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

impl History {
    pub fn pass_time(&mut self, time: Duration) {
        self.clock += micros(time);
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Takes in the numbers of a config that is in force. `disks` has the identity of each of its volumes.
    ///
    /// Says whether there was anything new.
    pub fn note_config(&mut self, config: &Config, disks: &[Uuid]) -> bool {
        let seen = self.tick();
        let mut is_new = false;
        for target in &config.targets {
            for (name, is_nvme) in [(&target.iqn, false), (&target.nqn, true)] {
                let number = |lun: &Lun| if is_nvme { lun.nsid } else { lun.number.into() };
                let entry = self.targets.entry(name.as_str().into()).or_insert(Entry { disks: Arc::default(), seen });
                entry.seen = seen;
                // Of the choices for one number, the last is kept.
                for lun in target.luns.chunk_by(|one, other| number(one) == number(other)).filter_map(<[_]>::last) {
                    if entry.disks.get(&number(lun)) != Some(&disks[lun.volume]) {
                        Arc::make_mut(&mut entry.disks).insert(number(lun), disks[lun.volume]);
                        is_new = true;
                    }
                }
            }
        }
        if self.targets.len() >= MAX_TARGET_NAMES {
            let excess = self.targets.len() - MAX_TARGET_NAMES;
            let mut by_age = Vec::from_iter(self.targets.iter().map(|(name, entry)| (entry.seen, name.clone())));
            by_age.sort_unstable();
            for (_, name) in &by_age[..excess] {
                self.targets.remove(name);
            }
        }
        is_new
    }

    /// A copy that knows no host.
    pub fn of_targets(&self) -> Self {
        Self { targets: self.targets.clone(), clock: self.clock, ..Self::default() }
    }

    fn last_disk(&self, target: &str, number: u32) -> Option<Uuid> {
        self.targets.get(target)?.disks.get(&number).copied()
    }

    /// The lowest LUN that has never named a disk in this target, and whose usual NSID has not either.
    pub fn unused_lun(&self, target: &Target) -> Option<u16> {
        (0..=MAX_LUN_NUMBER).find(|&lun| {
            self.last_disk(&target.iqn, lun.into()).is_none()
                && self.last_disk(&target.nqn, u32::from(lun) + 1).is_none()
        })
    }

    /// A step for each LUN to which a change gives a number that has named another disk.
    pub fn reused_numbers(&self, old: &Config, new: &Config, plan: &Plan, facts: &Facts) -> Vec<Step> {
        let mut steps = Vec::new();
        for (target, before) in new.targets.iter().zip(&plan.targets) {
            let before = before.iter().flat_map(|&index| &old.targets[index].luns);
            let before: HashSet<_> = before.map(|lun| (lun.number, lun.nsid, lun.volume)).collect();
            for lun in &target.luns {
                let volume = &new.volumes[lun.volume];
                let disk = match plan.volumes[lun.volume] {
                    Source::Kept(index) if before.contains(&(lun.number, lun.nsid, index)) => continue,
                    Source::Kept(index) => Some(facts.volumes[index].0),
                    _ => volume.uuid,
                };
                let is_reused = |name, number| self.last_disk(name, number).is_some_and(|last| Some(last) != disk);
                let number = match (is_reused(&target.iqn, lun.number.into()), is_reused(&target.nqn, lun.nsid)) {
                    (true, _) => format!("LUN {}", lun.number),
                    (false, true) => format!("NSID {}", lun.nsid),
                    (false, false) => continue,
                };
                let text = format!(
                    "{number} of target {}, a used number, to volume {}: a host that knows another disk under it is \
                     held until it rediscovers it",
                    target.name, volume.name
                );
                steps.push(Step { action: "change", text, needs_force: None, needs_restart: false });
            }
        }
        steps
    }

    pub fn known_to(&self, port: &HostPort) -> Option<Arc<DiskMap>> {
        self.hosts.get(port).map(|entry| entry.disks.clone())
    }

    /// What the same name knew on the paths that it used last. A number on which they differ names no disk at all.
    pub fn known_to_siblings(&self, port: &HostPort, is_connected: impl Fn(&HostPort) -> bool) -> Option<Arc<DiskMap>> {
        let first = HostPort { path: String::new(), ..port.clone() };
        let siblings = self.hosts.range::<HostPort, _>(first..);
        let siblings = siblings
            .take_while(|(other, _)| other.target == port.target && other.host == port.host)
            .map(|(other, entry)| (if is_connected(other) { self.clock } else { entry.seen }, &entry.disks));
        let (last_seen, last_disks) = siblings.clone().max_by_key(|(seen, _)| *seen)?;
        let mut known = last_disks.clone();
        let mut merged = HashSet::from([Arc::as_ptr(last_disks)]);
        for (seen, disks) in siblings {
            if last_seen - seen > micros(SIBLING_WINDOW) || !merged.insert(Arc::as_ptr(disks)) {
                continue;
            }
            for (&number, &disk) in disks.iter() {
                let agreed = Arc::make_mut(&mut known).entry(number).or_insert(disk);
                if *agreed != disk {
                    *agreed = Uuid::nil();
                }
            }
        }
        Some(known)
    }

    /// Gives the copy that is kept.
    pub fn remember(&mut self, port: &Arc<HostPort>, disks: Arc<DiskMap>) -> Arc<DiskMap> {
        let disks = self.shared.get(&disks).cloned().unwrap_or(disks);
        self.shared.insert(disks.clone());
        let seen = self.tick();
        self.hosts.insert(port.clone(), Entry { disks: disks.clone(), seen });
        self.changed.insert(port.clone());
        disks
    }

    pub fn note_seen(&mut self, port: &Arc<HostPort>) {
        let now = self.tick();
        if let Some(entry) = self.hosts.get_mut(port) {
            entry.seen = now;
            self.changed.insert(port.clone());
        }
    }

    pub fn forget(&mut self, port: &Arc<HostPort>) {
        self.hosts.remove(port);
        self.changed.insert(port.clone());
    }

    /// For a copy that is trimmed and saved on another thread, since that takes as long as the history is large.
    pub fn take_update(&mut self, connected: Vec<Arc<HostPort>>) -> Update {
        let changed = std::mem::take(&mut self.changed);
        let hosts = changed.into_iter().map(|port| (port.clone(), self.hosts.get(&port).cloned())).collect();
        // The copy's trim takes one tick.
        let clock = self.tick() - 1;
        Update { targets: self.targets.clone(), hosts, connected, clock }
    }

    /// Brings the copy up to date and trims it. Gives what to pass to the original's [`Self::follow_trim`].
    pub fn update(&mut self, Update { targets, hosts, connected, clock }: Update) -> Vec<Arc<HostPort>> {
        self.targets = targets;
        self.clock = clock;
        for (port, entry) in hosts {
            match entry {
                Some(entry) => self.hosts.insert(port, entry),
                None => self.hosts.remove(&port),
            };
        }
        // Or the original could not tell which maps are out of use.
        self.shared.clear();
        let connected = HashSet::<_>::from_iter(connected);
        self.trim(|port| connected.contains(port))
    }

    /// Forgets the hosts that the copy has, unless they have come back since.
    pub fn follow_trim(&mut self, forgotten: &[Arc<HostPort>]) {
        for port in forgotten.iter().filter(|&port| !self.changed.contains(port)) {
            self.hosts.remove(port);
        }
        self.shared.retain(|disks| Arc::strong_count(disks) > 1);
    }

    /// Forgets the hosts that have been away for longest, as far as the limits demand, and gives them.
    pub fn trim(&mut self, is_connected: impl Fn(&HostPort) -> bool) -> Vec<Arc<HostPort>> {
        let now = self.tick();
        let mut newest_first = Vec::with_capacity(self.hosts.len());
        for (port, entry) in &mut self.hosts {
            if is_connected(port) {
                entry.seen = now;
            }
            newest_first.push((port.clone(), entry.clone()));
        }
        newest_first.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.seen));

        let mut departed: HashMap<(&str, &str), usize> = HashMap::new();
        let mut counted = HashSet::new();
        let mut weight = 0;
        let mut forgotten = Vec::new();
        for (port, entry) in &newest_first {
            let is_counted = counted.contains(&Arc::as_ptr(&entry.disks));
            let its_weight = PORT_WEIGHT + if is_counted { 0 } else { entry.disks.len() };
            if entry.seen != now {
                let of_name = departed.entry((&port.target, &port.host)).or_default();
                *of_name += 1;
                if *of_name > MAX_PORTS_OF_A_NAME || weight + its_weight > MAX_WEIGHT {
                    self.hosts.remove(port);
                    forgotten.push(port.clone());
                    continue;
                }
            }
            counted.insert(Arc::as_ptr(&entry.disks));
            weight += its_weight;
        }
        self.shared.retain(|disks| counted.contains(&Arc::as_ptr(disks)));
        self.changed.clear();
        forgotten
    }
}
