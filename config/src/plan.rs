//! The difference between the config in force and another, and what it would cost.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::{Backing, CephPool, Config, Gateway, Host, Lun, Pool, Port, Target, Volume, format_size};

/// What only the running target knows.
#[derive(Default)]
pub struct Facts {
    /// The identity and size of each volume.
    pub volumes: Vec<(Uuid, u64)>,
    /// The indices of a target and a volume that some host sees in it.
    pub in_use: HashSet<(usize, usize)>,
    /// These are by the index of a volume that has a file or device.
    pub block_sizes: HashMap<usize, u32>,
    pub offline: HashSet<usize>,
    pub stale: HashSet<usize>,
    /// Their open files have been renamed, and the new config does not say where to.
    pub astray: HashSet<usize>,
    /// What would be done with each path that is not served yet, by the index of its volume in the new config.
    pub new_files: HashMap<usize, String>,
    /// Volumes whose path now leads to a file or device that was served under another: the new index, and the old.
    pub moved: HashMap<usize, usize>,
    /// By the new index: volumes that take the uuid of a file that has been written since their own was.
    pub outdated_copies: HashSet<usize>,
    /// By the old index: volumes for which their pool has another disk now, as after a restore.
    pub replaced: HashSet<usize>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Step {
    /// `add`, `change` or `remove`.
    pub action: &'static str,
    pub text: String,
    /// What would be lost.
    pub needs_force: Option<&'static str>,
    pub needs_restart: bool,
}

/// Where a volume's data comes from, by the index of an old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    New,
    Kept(usize),
    /// Its data stays, but hosts are to take it for another disk.
    Renumbered(usize),
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub volumes: Vec<Source>,
    /// The old index of each target that stays.
    pub targets: Vec<Option<usize>>,
}

const DISCARDS: &str = "discards the data of a RAM volume";
const CLOSES_STALE: &str = "closes a deleted or replaced file, which may be the only copy of its data";
const CLOSES_ASTRAY: &str =
    "closes a file that has been moved, and cannot open it again unless you first set file to its new path";
const OUTDATED_COPY: &str = "serves a copy that lacks the latest writes to the file that is open";
const OTHER_IDENTITY: &str = "alters what hosts know the disk by";

/// Pairs new items that have no old one yet with an unpaired old one of the same key.
fn pair<'a, T, K: Eq + Hash>(
    pairs: &mut [Option<usize>],
    old: &'a [T],
    new: &'a [T],
    key: impl Fn(&'a T) -> Option<K>,
) {
    let mut free: HashMap<K, usize> =
        unpaired(old, pairs).filter_map(|(index, item)| Some((key(item)?, index))).collect();
    for (pair, item) in pairs.iter_mut().zip(new).filter(|(pair, _)| pair.is_none()) {
        *pair = key(item).and_then(|key| free.remove(&key));
    }
}

fn by_name<T>(old: &[T], new: &[T], name: impl Fn(&T) -> &str) -> Vec<Option<usize>> {
    let mut pairs = vec![None; new.len()];
    pair(&mut pairs, old, new, |item| Some(name(item).to_ascii_lowercase()));
    pairs
}

fn unpaired<'a, T>(old: &'a [T], pairs: &[Option<usize>]) -> impl Iterator<Item = (usize, &'a T)> + use<'a, T> {
    let mut is_taken = vec![false; old.len()];
    for &index in pairs.iter().flatten() {
        is_taken[index] = true;
    }
    old.iter().enumerate().filter(move |(index, _)| !is_taken[*index])
}

/// Two clusters may have the same, and then the volume's identity tells them apart when it is opened.
fn place_in_ceph<'a>(config: &Config, volume: &'a Volume) -> Option<(String, &'a str, Option<&'a str>)> {
    let rbd = volume.rbd()?;
    Some((config.ceph_pool(&rbd.pool)?.access.spec(), &rbd.image, rbd.snapshot.as_deref()))
}

struct Planner<'a> {
    old: &'a Config,
    new: &'a Config,
    facts: &'a Facts,
    /// The old volumes that some host sees.
    attached: HashSet<usize>,
    plan: Plan,
}

pub fn plan(old: &Config, new: &Config, facts: &Facts) -> Plan {
    let attached = facts.in_use.iter().map(|&(_, volume)| volume).collect();
    let mut planner = Planner { old, new, facts, attached, plan: Plan::default() };
    planner.runtime();
    planner.ports();
    planner.hosts();
    planner.pools();
    planner.ceph_pools();
    planner.group();
    planner.volumes();
    planner.targets();
    planner.plan
}

impl Planner<'_> {
    fn step(&mut self, action: &'static str, text: String, needs_force: Option<&'static str>) {
        self.plan.steps.push(Step { action, text, needs_force, needs_restart: false });
    }

    /// Says whether any key differs.
    fn change(&mut self, what: &str, keys: &[(&str, bool)], needs_force: Option<&'static str>) -> bool {
        let keys = Vec::from_iter(keys.iter().filter(|(_, differs)| *differs).map(|(key, _)| *key));
        if !keys.is_empty() {
            self.step("change", format!("{what}: {}", keys.join(", ")), needs_force);
        }
        !keys.is_empty()
    }

    fn runtime(&mut self) {
        let old = &self.old.runtime;
        let new = &self.new.runtime;
        let fixed = [
            ("cores", old.cores != new.cores),
            ("control_cores", old.control_cores != new.control_cores),
            ("poll", old.poll != new.poll),
            ("pool", old.pool_bytes != new.pool_bytes),
            ("hugepages", old.hugepages != new.hugepages),
            ("shared_receives", old.shared_receives != new.shared_receives),
            ("metrics", old.metrics != new.metrics),
        ];
        if self.change("runtime", &fixed, None) {
            for step in &mut self.plan.steps {
                step.needs_restart = true;
            }
        }
        let live = [
            ("peer_timeout", old.peer_timeout != new.peer_timeout),
            ("quiet_timeout", old.quiet_timeout != new.quiet_timeout),
            ("offline_timeout", old.offline_timeout != new.offline_timeout),
            ("login_timeout", old.login_timeout != new.login_timeout),
            ("drain_timeout", old.drain_timeout != new.drain_timeout),
            ("node", self.old.node != self.new.node),
        ];
        self.change("runtime", &live, None);
    }

    /// The steps for things that are known by their names alone. `keys` compares an old one with its new self.
    fn named<T, const KEYS: usize>(
        &mut self,
        kind: &str,
        before: &[T],
        after: &[T],
        name: fn(&T) -> &str,
        keys: impl Fn(&T, &T) -> [(&'static str, bool); KEYS],
    ) {
        let pairs = by_name(before, after, name);
        for (_, old) in unpaired(before, &pairs) {
            self.step("remove", format!("{kind} {}", name(old)), None);
        }
        for (new, old) in after.iter().zip(pairs) {
            let what = format!("{kind} {}", name(new));
            match old {
                Some(index) => _ = self.change(&what, &keys(&before[index], new), None),
                None => self.step("add", what, None),
            }
        }
    }

    fn ports(&mut self) {
        let keys = |old: &Port, new: &Port| {
            [
                ("listen", old.listeners != new.listeners),
                ("id", old.id != new.id),
                ("cores", old.cores != new.cores),
                ("tos", old.tos != new.tos),
                ("queue_depth", old.queue_depth != new.queue_depth),
                ("discovery_port", old.discovery_port != new.discovery_port),
                ("drain", old.drain != new.drain),
            ]
        };
        self.named("port", &self.old.ports, &self.new.ports, |port| &port.name, keys);
    }

    fn hosts(&mut self) {
        self.change("discovery", &[("secrets", self.old.discovery != self.new.discovery)], None);
        let keys = |Host { rule: old, .. }: &Host, Host { rule: new, .. }: &Host| {
            [
                ("names", old.names != new.names),
                ("from", old.subnets != new.subnets),
                ("secrets", old.secrets != new.secrets),
                ("drain", old.drain != new.drain),
            ]
        };
        self.named("host", &self.old.hosts, &self.new.hosts, |host| &host.name, keys);
    }

    fn pools(&mut self) {
        let keys = |old: &Pool, new: &Pool| {
            [
                ("dir", old.dir != new.dir),
                ("warn_percent", old.warn_percent != new.warn_percent),
                ("copy_rate", old.copy_bytes_per_second != new.copy_bytes_per_second),
            ]
        };
        self.named("pool", &self.old.pools, &self.new.pools, |pool| &pool.name, keys);
    }

    fn ceph_pools(&mut self) {
        let keys = |old: &CephPool, new: &CephPool| {
            [
                ("rbd", old.access.spec() != new.access.spec()),
                ("conf", old.access.conf != new.access.conf),
                ("user", old.access.user != new.access.user),
                ("keyring", old.access.keyring != new.access.keyring),
                ("warn_percent", old.warn_percent != new.warn_percent),
                ("copy_rate", old.copy_bytes_per_second != new.copy_bytes_per_second),
            ]
        };
        self.named("pool", &self.old.ceph_pools, &self.new.ceph_pools, |pool| &pool.name, keys);
    }

    /// No change forms a group or ends one.
    fn group(&mut self) {
        let (old_config, new_config) = (self.old, self.new);
        let (Some(before), Some(after)) = (&old_config.group, &new_config.group) else { return };
        let keys = [
            ("failover_timeout", before.failover_timeout != after.failover_timeout),
            ("failback_delay", before.failback_delay != after.failback_delay),
        ];
        self.change("group", &keys, None);
        let ports = |config: &Config, gateway: &Gateway| {
            HashSet::<_>::from_iter(gateway.ports.iter().map(|&port| config.ports[port].name.to_ascii_lowercase()))
        };
        let keys = |old: &Gateway, new: &Gateway| {
            [
                ("ports", ports(old_config, old) != ports(new_config, new)),
                (if new.drain { "drain" } else { "end its drain" }, old.drain != new.drain),
            ]
        };
        self.named("gateway", &before.gateways, &after.gateways, |gateway| &gateway.name, keys);
    }

    fn volumes(&mut self) {
        let before = &self.old.volumes;
        let after = &self.new.volumes;
        // A file is the same disk under any name, and at any path.
        let mut pairs = Vec::from_iter((0..after.len()).map(|index| self.facts.moved.get(&index).copied()));
        pair(&mut pairs, before, after, Volume::path);
        pair(&mut pairs, before, after, |volume| volume.rbd().map(|it| (&it.pool, &it.image, &it.snapshot)));
        pair(&mut pairs, before, after, |volume| Some(volume.name.to_ascii_lowercase()));
        for (index, volume) in unpaired(before, &pairs) {
            self.step("remove", format!("volume {}", volume.name), self.loss_in_closing(index));
        }
        for (volume, old) in after.iter().zip(pairs) {
            let source = old.map_or(Source::New, |index| self.volume(index, volume));
            let action = if old.is_none() { "add" } else { "change" };
            match self.facts.new_files.get(&self.plan.volumes.len()) {
                Some(fate) => self.step(action, format!("volume {}: {fate}", volume.name), None),
                None if old.is_none() => self.step(action, format!("volume {}", volume.name), None),
                None => {}
            }
            self.plan.volumes.push(source);
        }
    }

    fn loss_in_closing(&self, index: usize) -> Option<&'static str> {
        if self.old.volumes[index].is_ram() {
            return Some(DISCARDS);
        }
        if self.old.volumes[index].starts_blank() {
            return Some("may discard its data");
        }
        self.facts.stale.contains(&index).then_some(CLOSES_STALE)
    }

    fn volume(&mut self, index: usize, new: &Volume) -> Source {
        let old = &self.old.volumes[index];
        let (uuid, bytes) = self.facts.volumes[index];
        let what = format!("volume {}", new.name);
        let shrinks = new.driver().is_some() && new.bytes() < Some(bytes);
        let new_index = self.plan.volumes.len();
        let lies_elsewhere = (old.path(), old.is_pooled()) != (new.path(), new.is_pooled())
            || place_in_ceph(self.old, old) != place_in_ceph(self.new, new);
        let is_another_file =
            (lies_elsewhere && !self.facts.moved.contains_key(&new_index)) || self.facts.replaced.contains(&index);
        let is_another_driver = old.driver().map(|(name, _)| name) != new.driver().map(|(name, _)| name);
        let is_renumbered = new.uuid.is_some_and(|new| new != uuid);
        // Its requests are in channels that cannot pass to a volume of another identity.
        let must_close = is_renumbered && matches!(old.backing, Backing::Other { .. });
        if shrinks || is_another_driver || is_another_file || must_close {
            let outdated = self.facts.outdated_copies.contains(&new_index).then_some(OUTDATED_COPY);
            let loss = outdated.or(self.loss_in_closing(index)).unwrap_or("puts another disk in its place");
            let is_other_pool = old.pool().is_some() && new.pool().is_some() && !self.facts.stale.contains(&index);
            let loss = if is_other_pool {
                "takes it from another pool and moves no data, as `tiderace volume move` would"
            } else {
                loss
            };
            self.change(&what, &[("size", shrinks), ("backing", !shrinks)], Some(loss));
            return Source::New;
        }
        if self.facts.offline.contains(&index) {
            // It is measured when it is opened.
            self.change(&what, &[("size", new.bytes() != old.bytes())], None);
        } else if let Some(to) = new.bytes().filter(|&to| to > bytes) {
            self.step("change", format!("{what}: grows to {}", format_size(to)), None);
        }
        let paths = |config: &Config, volume: &Volume| {
            let states = config.ports.iter().map(|port| port.name.to_ascii_lowercase()).zip(volume.paths.clone());
            HashMap::<_, _>::from_iter(states.filter(|(_, state)| *state != Default::default()))
        };
        let keys = [
            ("name", old.name != new.name),
            ("format", old.is_raw != new.is_raw),
            ("pool", old.path() == new.path() && old.pool() != new.pool()),
            ("paths", paths(self.old, old) != paths(self.new, new)),
            ("limits", old.rates != new.rates),
        ];
        self.change(&what, &keys, None);
        let closes_astray = self.facts.astray.contains(&index).then_some(CLOSES_ASTRAY);
        let loss_in_reopening = self.facts.stale.contains(&index).then_some(CLOSES_STALE).or(closes_astray);
        self.change(
            &what,
            &[("read_only", old.read_only != new.read_only), ("reserve", old.is_reserved() != new.is_reserved())],
            loss_in_reopening,
        );
        let block_size = self.facts.block_sizes.get(&index).copied().unwrap_or(old.block_size);
        let has_other_blocks = (new.sets_block_size || new.driver().is_some()) && new.block_size != block_size;
        self.change(
            &what,
            &[("block_size", has_other_blocks)],
            loss_in_reopening.or(Some("alters the disk's block size")),
        );
        let loss =
            (new.write_cache && !old.write_cache && new.may_have_write_cache() && self.attached.contains(&index))
                .then_some("turns on a cache that attached SCSI hosts will not flush until you rescan the disk there");
        self.change(&what, &[("write_cache", old.write_cache != new.write_cache)], loss);
        let loss = if is_renumbered { loss_in_reopening.unwrap_or(OTHER_IDENTITY) } else { OTHER_IDENTITY };
        self.change(&what, &[("uuid", is_renumbered), ("identifiers", old.labels != new.labels)], Some(loss));
        self.change(
            &what,
            &[("physical_block_size", old.physical_block_size != new.physical_block_size)],
            Some("alters the physical block size that SCSI hosts know"),
        );
        if is_renumbered { Source::Renumbered(index) } else { Source::Kept(index) }
    }

    fn targets(&mut self) {
        let before = &self.old.targets;
        let after = &self.new.targets;
        let mut pairs = vec![None; after.len()];
        pair(&mut pairs, before, after, |target| Some(&target.iqn));
        pair(&mut pairs, before, after, |target| Some(&target.nqn));
        pair(&mut pairs, before, after, |target| Some(target.name.to_ascii_lowercase()));
        for (index, target) in unpaired(before, &pairs) {
            let loss = target.luns.iter().find_map(|lun| self.loss(index, lun));
            self.step("remove", format!("target {}", target.name), loss);
        }
        for (target, old) in after.iter().zip(&pairs) {
            match *old {
                Some(index) => self.target(index, target),
                None => self.step("add", format!("target {}", target.name), None),
            }
        }
        self.plan.targets = pairs;
    }

    fn loss(&self, target: usize, lun: &Lun) -> Option<&'static str> {
        self.facts.in_use.contains(&(target, lun.volume)).then_some("removes a LUN that a host is attached to")
    }

    fn target(&mut self, index: usize, new: &Target) {
        let old = &self.old.targets[index];
        let what = format!("target {}", new.name);
        let ports = |config: &Config, target: &Target| {
            HashSet::<_>::from_iter(target.ports.iter().map(|&port| config.ports[port].name.to_ascii_lowercase()))
        };
        let keys = [
            ("name", old.name != new.name),
            ("ports", ports(self.old, old) != ports(self.new, new)),
            ("tags", old.tags != new.tags),
            ("allow", old.allow != new.allow),
            ("limits", old.rates != new.rates),
            ("drain", old.drain != new.drain),
        ];
        self.change(&what, &keys, None);
        let names = [
            ("iqn", old.iqn != new.iqn),
            ("nqn", old.nqn != new.nqn),
            ("serial or model", old.subsystem_labels != new.subsystem_labels),
        ];
        self.change(&what, &names, Some(OTHER_IDENTITY));

        let stays = |lun: &Lun| self.plan.volumes[lun.volume] == Source::Kept(lun.volume);
        if old.luns == new.luns && new.luns.iter().all(stays) {
            return;
        }
        let earlier: HashMap<_, _> = old.luns.iter().map(|lun| ((lun.number, lun.nsid, lun.volume), lun)).collect();
        let mut kept = HashSet::new();
        for choices in old.luns.chunk_by(|one, other| one.number == other.number) {
            let from_there = &new.luns[new.luns.partition_point(|lun| lun.number < choices[0].number)..];
            let now = &from_there[..from_there.partition_point(|lun| lun.number == choices[0].number)];
            let is_same = |(old, new): (&Lun, &Lun)| {
                old.allow == new.allow && self.plan.volumes[new.volume] == Source::Kept(old.volume)
            };
            // A further choice at the end is only for hosts that had none.
            if now.len() > 1
                && !choices.iter().zip(now).all(is_same)
                && choices.iter().any(|lun| self.loss(index, lun).is_some())
            {
                let loss = "may put another volume under a host that is attached";
                self.step(
                    "change",
                    format!("who gets which volume as LUN {} of {what}", choices[0].number),
                    Some(loss),
                );
            }
        }
        for lun in &new.luns {
            let what = format!("LUN {} of {what} (volume {})", lun.number, self.new.volumes[lun.volume].name);
            let key = match self.plan.volumes[lun.volume] {
                Source::Kept(volume) | Source::Renumbered(volume) => Some((lun.number, lun.nsid, volume)),
                Source::New => None,
            };
            match key.and_then(|key| Some((key, *earlier.get(&key)?))) {
                Some((key, was)) => {
                    kept.insert(key);
                    self.change(
                        &what,
                        &[("allow", was.allow != lun.allow), ("read_only", was.read_only != lun.read_only)],
                        None,
                    );
                }
                None => self.step("add", what, None),
            }
        }
        for lun in old.luns.iter().filter(|lun| !kept.contains(&(lun.number, lun.nsid, lun.volume))) {
            let what = format!("LUN {} of {what} (volume {})", lun.number, self.old.volumes[lun.volume].name);
            self.step("remove", what, self.loss(index, lun));
        }
    }
}
