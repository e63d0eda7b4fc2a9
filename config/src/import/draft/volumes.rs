//! The `[volumes]` tables.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Draft, check, fresh_name};
use crate::import::json::items;
use crate::import::machine::Disk;

/// A volume can be served without any of these.
const OPTIONAL: [&str; 10] = [
    "physical_block_size",
    "vendor",
    "product",
    "serial",
    "designators",
    "uuid",
    "nguid",
    "eui64",
    "max_iops",
    "max_bandwidth",
];
/// Hosts take two disks that share one of these for the same data.
const UNIQUE: [&str; 5] = ["serial", "designators", "uuid", "nguid", "eui64"];

/// The one value of a key, or each of a list.
fn values(value: &Value) -> impl Iterator<Item = &str> {
    items(value).chain([value]).filter_map(Value::as_str)
}

fn is_same_id(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other) && one.contains(|it| !"0-".contains(it))
}

impl Draft {
    /// Gives its name. A disk that comes again is the same volume, and gains the keys that it did not have.
    pub fn volume(&mut self, wish: &str, mut settings: Value) -> Option<String> {
        self.drop_unusable_keys(wish, &mut settings);
        if let Err(why) = check(&json!({ "volumes": { "a": settings } })) {
            self.leave_out(wish, why);
            return None;
        }
        let path: Option<PathBuf> =
            settings["file"].as_str().map(|file| Disk::at(file).map_or(file.into(), |disk| disk.path().into()));
        let name = match path.as_ref().and_then(|path| self.volume_names.get(path)).cloned() {
            Some(name) => {
                settings = self.merged(&name, wish, &settings)?;
                name
            }
            None => fresh_name(wish, &self.volumes),
        };
        if let Some(path) = path {
            // The old target served its bytes as they are, whatever header a host has written there.
            settings["format"] = json!("raw");
            if !path.exists() {
                self.remark(format!("{} is not on this machine; it must be there when you serve", path.display()));
            }
            self.volume_names.insert(path, name.clone());
        }
        self.drop_repeated_ids(&name, wish, &mut settings);
        self.volumes.insert(name.clone(), settings);
        Some(name)
    }

    fn drop_unusable_keys(&mut self, wish: &str, settings: &mut Value) {
        for key in OPTIONAL {
            if !settings[key].is_null()
                && let Err(why) = check(&json!({ "volumes": { "a": { "null": 4096, key: settings[key] } } }))
            {
                self.leave_out(format!("the {key} of {wish}"), why);
                settings[key] = Value::Null;
            }
        }
    }

    fn merged(&mut self, name: &str, wish: &str, more: &Value) -> Option<Value> {
        let mut settings = self.volumes[name].clone();
        if settings["block_size"] != more["block_size"] {
            self.leave_out(format!("a second export of {wish}"), "it has another block size");
            return None;
        }
        let mut differing = Vec::new();
        for (key, value) in more.as_object()?.iter().filter(|(key, value)| *key != "file" && !value.is_null()) {
            if settings[key].is_null() {
                settings[key] = value.clone();
            } else if settings[key] != *value {
                differing.push(key.as_str());
            }
        }
        if !differing.is_empty() {
            let what = format!("the {} of a second export of {wish}", differing.join(", "));
            self.leave_out(what, "one disk has one identity, and it keeps the first");
        }
        Some(settings)
    }

    fn drop_repeated_ids(&mut self, name: &str, wish: &str, settings: &mut Value) {
        for key in UNIQUE {
            let others =
                || self.volumes.iter().filter(|(other, _)| *other != name).flat_map(|(_, it)| values(&it[key]));
            let (repeated, own): (Vec<&str>, Vec<&str>) =
                values(&settings[key]).partition(|id| others().any(|other| is_same_id(id, other)));
            if repeated.is_empty() {
                continue;
            }
            let shown = Vec::from_iter(repeated.iter().map(|id| id.trim_matches([' ', '\0'])));
            let what = format!("the {key} of {wish} ({})", shown.join(", "));
            self.leave_out(what, "another disk has the same, and hosts would take the two for one");
            settings[key] = if own.is_empty() { Value::Null } else { json!(own) };
        }
    }

    /// Notes where the old target served another length than the disk has, since we serve all of it.
    pub fn compare_size(&mut self, path: &str, served: u64, block_size: u64) {
        let blocks = |bytes: u64| bytes.checked_div(block_size);
        if let Some(bytes) = Disk::at(path).and_then(|disk| disk.bytes())
            && blocks(bytes) != blocks(served)
        {
            let why = format!("it has {bytes} bytes, and hosts will see that many; resize it first if that is wrong");
            self.leave_out(format!("the size of {served} bytes for {path}"), why);
        }
    }

    /// Linux takes a namespace's atomic write for its physical block, and ours is one block.
    pub fn compare_atomic_write(&mut self, what: &str, physical_block_size: u64, block_size: u64) {
        if physical_block_size > block_size {
            let why = format!("NVMe hosts will be promised {block_size} bytes, and take that for the physical block");
            self.leave_out(format!("the atomic write of {physical_block_size} bytes for {what}"), why);
        }
    }

    /// A disk that no LUN writes to is opened for reading, since it may not be writable at all.
    pub(super) fn mark_read_only_volumes(&mut self) {
        for (name, settings) in &mut self.volumes {
            let Some(&is_written) = self.is_written.get(name) else { continue };
            let unwritable = settings["file"].as_str().and_then(Disk::at).filter(Disk::is_read_only);
            if is_written && let Some(disk) = &unwritable {
                self.remarks.push(format!("{} cannot be written to, so it is read-only", disk.path().display()));
            }
            settings["read_only"] = json!((!is_written || unwritable.is_some()).then_some(true));
        }
    }
}
