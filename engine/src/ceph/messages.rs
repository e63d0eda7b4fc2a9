//! What gateways tell one another, by RADOS's notifications. What must not be lost is in an object too.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tiderace_config::{self as config, Config};
use tiderace_group::SharedConfig;
use uuid::Uuid;

use super::Ceph;

/// Longer than a preemption waits for the loser's writes.
const ANSWERED_WITHIN: Duration = Duration::from_secs(2);

/// One that a gateway cannot read gets an empty answer.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    TableChanged,
    ConfigChanged,
    /// A gateway answers with its name, and `TARGET/VOLUME` for each LUN that one of its hosts sees.
    WhoIsAttached,
    /// The record of this volume. A gateway answers with its seat once it has that in force.
    Changed(String),
    /// For a snapshot of one instant. A gateway answers with those of the volumes that it has paused.
    Pause {
        id: Uuid,
        volumes: Vec<String>,
    },
    /// A gateway answers with the volumes that have been paused all the while.
    Resume(Uuid),
}

impl Ceph {
    /// Gives the words of all answers that have come in time, this gateway's own among them. None outside a group.
    pub fn ask_group(&self, config: &Config, message: &Message) -> Vec<String> {
        let Some(group) = &config.group else { return Vec::new() };
        let Ok(client) = self.client(config, &group.pool) else { return Vec::new() };
        let payload = serde_json::to_vec(message).expect("no field can fail");
        let answers = client.notify(&SharedConfig::object(&group.name), &payload, ANSWERED_WITHIN).unwrap_or_default();
        answers.iter().flat_map(|answer| serde_json::from_slice::<Vec<String>>(answer).unwrap_or_default()).collect()
    }

    /// Does not wait.
    pub fn tell_group(&self, config: &Config, message: &Message) {
        let Some(config) = self.config().filter(|_| config.group.is_some()) else { return };
        let (ceph, message) = (self.clone(), message.clone());
        // Each gateway also looks for itself, only later.
        _ = std::thread::Builder::new().name("group-tell".into()).spawn(move || ceph.ask_group(&config, &message));
    }

    /// Has all gateways, or else this target, look at a volume's image afresh.
    pub fn announce(&self, config: &Config, volume: &config::Volume) {
        if config.group.is_some() {
            self.ask_group(config, &Message::Changed(volume.name.clone()));
        } else {
            _ = self.find_volume(config, volume);
        }
    }
}
