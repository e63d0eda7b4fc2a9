//! SPDK's JSON config, which is a list of calls.

mod bdevs;
mod iscsi;
mod nvmf;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::draft::Draft;
use super::json::{is_same, items, text};

/// Parts of the names of calls that only tune SPDK itself.
const TUNING: [&str; 9] = [
    "_set_options",
    "_set_config",
    "_set_max_",
    "_set_crdt",
    "_set_hotplug",
    "_set_default_impl",
    "_set_scheduler",
    "_wait_for",
    "_create_transport",
];

struct Spdk<'a> {
    /// Each method with its parameters.
    calls: Vec<(&'a str, &'a Value)>,
    /// Methods that have been asked for.
    used: BTreeSet<&'static str>,
    /// Our names, by the bdev's.
    volumes: BTreeMap<&'a str, Option<String>>,
}

/// LUNs or NSIDs, in the order of the calls. SPDK gives the lowest that is free to a call that names none.
struct Numbers {
    lowest_free: u64,
    taken: BTreeSet<u64>,
}

impl Numbers {
    fn starting_at(first: u64) -> Self {
        Self { lowest_free: first, taken: BTreeSet::new() }
    }

    fn take(&mut self, given: Option<u64>) -> u64 {
        while self.taken.contains(&self.lowest_free) {
            self.lowest_free += 1;
        }
        let number = given.unwrap_or(self.lowest_free);
        self.taken.insert(number);
        number
    }
}

pub(super) fn read(json: &Value, draft: &mut Draft) {
    let calls = items(&json["subsystems"]).flat_map(|it| items(&it["config"]));
    let calls = calls.map(|call| (text(&call["method"]), &call["params"])).collect();
    let mut spdk = Spdk { calls, used: bdevs::METHODS.into(), volumes: BTreeMap::new() };
    spdk.iscsi(draft);
    spdk.nvmf(draft);
    let methods = spdk.calls.iter().map(|(method, _)| *method);
    let is_tuning = |method: &str| TUNING.iter().any(|part| method.contains(part));
    draft.leave_out_settings("SPDK", methods.filter(|method| !spdk.used.contains(method) && !is_tuning(method)));
}

impl<'a> Spdk<'a> {
    fn all(&mut self, method: &'static str) -> Vec<&'a Value> {
        self.used.insert(method);
        self.calls.iter().filter(|(its, _)| *its == method).map(|(_, params)| *params).collect()
    }

    fn with(&mut self, method: &'static str, key: &str, value: &Value) -> Vec<&'a Value> {
        self.all(method).into_iter().filter(|params| is_same(&params[key], value)).collect()
    }
}
