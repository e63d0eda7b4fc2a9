//! The group as this gateway last saw it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_config::{self as config, Config};
use tiderace_group::{BEAT_EVERY, Gateway, Standing};

use super::Alarm;
use crate::ceph::{Ceph, Client, Message};
use crate::{lock, status};

/// For the other gateways to put a change in force.
const FOLLOWED_WITHIN: Duration = Duration::from_secs(3);
const FOLLOWED_POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Seen {
    /// `None` before the first, and while this gateway is cut off.
    pub round: Option<(Arc<Client>, Gateway)>,
    /// Why there is none.
    pub reason: Option<String>,
}

#[derive(Clone, Default)]
pub(crate) struct GroupView {
    pub(super) seen: Arc<Mutex<Seen>>,
    pub(super) beat: Arc<Alarm>,
}

impl GroupView {
    pub(super) fn last_round(&self) -> Option<(Arc<Client>, Gateway)> {
        lock(&self.seen).round.clone()
    }

    pub fn is_member(&self, gateway: &str) -> bool {
        lock(&self.seen).round.as_ref().is_some_and(|(_, it)| it.table().members.contains_key(gateway))
    }

    pub fn gateways(&self, config: &Config) -> Vec<status::Gateway> {
        let Some(group) = &config.group else { return Vec::new() };
        let seen = lock(&self.seen);
        let describe = |(index, gateway)| describe(&seen, config, gateway, Some(index) == group.this);
        group.gateways.iter().enumerate().map(describe).collect()
    }

    /// The indices of each target and volume such that a host sees the volume there, through any gateway. One that does not
    /// answer may have any.
    pub fn in_use(&self, ceph: &Ceph, config: &Config) -> HashSet<(usize, usize)> {
        let others = Vec::from_iter(self.gateways(config).into_iter().filter(|it| !it.this && it.state != "down"));
        if others.is_empty() {
            return HashSet::new();
        }
        let words = HashSet::<String>::from_iter(ceph.ask_group(config, &Message::WhoIsAttached));
        let has_all = others.iter().all(|gateway| words.contains(&gateway.name));
        let luns = config
            .targets
            .iter()
            .enumerate()
            .flat_map(|(target, it)| it.luns.iter().map(move |lun| (target, lun.volume)));
        luns.filter(|&lun| !has_all || words.contains(&lun_word(config, lun))).collect()
    }

    /// Waits a little for all gateways to have this generation in force. Gives a note for each that has not.
    pub fn await_generation(&self, config: &Config, generation: u64) -> Vec<String> {
        let deadline = Instant::now() + FOLLOWED_WITHIN;
        loop {
            let mut behind = self.gateways(config);
            behind.retain(|it| !it.this && it.generation < Some(generation));
            if behind.iter().all(|it| it.state == "down") || Instant::now() >= deadline {
                return behind.into_iter().map(note_on_lag).collect();
            }
            self.beat.ring();
            std::thread::sleep(FOLLOWED_POLL);
        }
    }
}

pub(super) fn lun_word(config: &Config, (target, volume): (usize, usize)) -> String {
    format!("{}/{}", config.targets[target].name, config.volumes[volume].name)
}

fn note_on_lag(status::Gateway { name, state, reason, .. }: status::Gateway) -> String {
    match reason {
        _ if state == "down" => format!("gateway {name} is down, and takes the change when it starts"),
        Some(reason) => format!("gateway {name} does not have the change in force: {reason}"),
        None => format!("gateway {name} does not have the change in force yet; see `tiderace gateway list`"),
    }
}

fn describe(seen: &Seen, config: &Config, gateway: &config::Gateway, is_this: bool) -> status::Gateway {
    let name = &gateway.name;
    let unknown = status::Gateway {
        name: name.clone(),
        this: is_this,
        state: "unknown",
        drain: gateway.drain,
        ports: gateway.ports.iter().map(|&port| config.ports[port].name.clone()).collect(),
        volumes: 0,
        open_volumes: 0,
        generation: None,
        reason: seen.reason.clone().filter(|_| is_this),
    };
    let Some((_, round)) = &seen.round else { return unknown };
    let beat = round.beat_of(name);
    let is_taken = is_this && round.standing() == Standing::Waiting && round.table().members.contains_key(name);
    let taken = || "another process is this gateway; stop that one, or give this one its own --gateway".to_owned();
    status::Gateway {
        state: match beat {
            _ if !round.table().members.contains_key(name) => "down",
            _ if round.silence_of(name) > 3 * BEAT_EVERY => "silent",
            Some(beat) if beat.is_ready || beat.fault.is_some() => "up",
            _ => "new",
        },
        volumes: round.table().owners.values().filter(|owner| owner.as_ref() == Some(name)).count(),
        open_volumes: beat.map_or(0, |beat| beat.serving),
        generation: beat.map(|beat| beat.generation),
        reason: is_taken.then(taken).or_else(|| beat?.fault.clone()),
        ..unknown
    }
}
