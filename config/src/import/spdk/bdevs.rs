//! SPDK's bdevs, with what hosts of both protocols know them by.

use serde_json::{Value, json};

use super::Spdk;
use crate::import::cut;
use crate::import::draft::Draft;
use crate::import::exports::Lun;
use crate::import::json::{is_on, number, text};
use crate::import::machine::{Disk, UNKNOWN_BLOCK_SIZE};

pub(super) const METHODS: [&str; 4] =
    ["bdev_aio_create", "bdev_uring_create", "bdev_malloc_create", "bdev_null_create"];
const VENDOR: &str = "INTEL";

/// SPDK's 8-byte name holds a hash of the bdev's.
fn naa(name: &str) -> String {
    let hash = name.bytes().fold(0u64, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()));
    format!("naa.2{:03x}000347{:06x}", hash >> 24 & 0xfff, hash & 0xff_ffff)
}

impl<'a> Spdk<'a> {
    /// `None` if the bdev cannot be served.
    pub(super) fn lun(&mut self, number: u64, name: &'a str, draft: &mut Draft) -> Option<Lun> {
        let Some((method, bdev)) = self.bdev(name) else {
            let why = "this file does not make it as an aio, uring, malloc or null bdev, and no other can be served; \
                       add a disk that the kernel can drive with `tiderace volume add`";
            draft.leave_out(format!("bdev {name}"), why);
            return None;
        };
        if !self.volumes.contains_key(name) {
            let volume = self.settings(method, name, bdev, draft).and_then(|settings| draft.volume(name, settings));
            self.volumes.insert(name, volume);
        }
        Some(Lun { read_only: is_on(&bdev["readonly"]), ..Lun::new(number, self.volumes[name].clone()?) })
    }

    /// The call that makes it. SPDK numbers the RAM disks that are given no name.
    fn bdev(&self, name: &str) -> Option<(&'a str, &'a Value)> {
        let mut calls = self.calls.iter().copied().filter(|(method, _)| METHODS.contains(method));
        let mut unnamed = calls.clone().filter(|(method, it)| *method == "bdev_malloc_create" && it["name"].is_null());
        calls.find(|(_, it)| it["name"] == name).or_else(|| unnamed.nth(name.strip_prefix("Malloc")?.parse().ok()?))
    }

    fn settings(&mut self, method: &str, name: &str, bdev: &Value, draft: &mut Draft) -> Option<Value> {
        // It is saved only where it is not the device's own.
        let own_size = || Disk::at(text(&bdev["filename"]))?.sector_size();
        let Some(block_size) = number(&bdev["block_size"]).filter(|&size| size > 0).or_else(own_size) else {
            draft.leave_out(format!("bdev {name}"), UNKNOWN_BLOCK_SIZE);
            return None;
        };
        let bytes = number(&bdev["num_blocks"]).map(|blocks| blocks.saturating_mul(block_size));
        let (key, backing, product) = match method {
            "bdev_malloc_create" => ("ram", bytes.into(), "Malloc disk"),
            "bdev_null_create" => ("null", bytes.into(), "Null disk"),
            "bdev_aio_create" => ("file", bdev["filename"].clone(), "AIO disk"),
            _ => ("file", bdev["filename"].clone(), "URING bdev"),
        };
        let namespaces = self.all("nvmf_subsystem_add_ns");
        let ids =
            namespaces.iter().map(|it| &it["namespace"]).find(|it| it["bdev_name"] == name).unwrap_or(&Value::Null);
        let uuid = ids["uuid"].as_str().or(bdev["uuid"].as_str());
        if uuid.is_none() && !ids.is_null() {
            draft.remark_unsaved(format!("the UUID and NGUID of bdev {name}"));
        }
        let physical_block_size = number(&bdev["physical_block_size"]).filter(|&size| size > 0).unwrap_or(block_size);
        if !ids.is_null() {
            draft.compare_atomic_write(&format!("bdev {name}"), physical_block_size, block_size);
        }
        let limits = self.with("bdev_set_qos_limit", "name", &json!(name)).pop().unwrap_or(&Value::Null);
        let limit = |key: &str| number(&limits[key]).filter(|&it| it > 0);
        let metadata = ["md_size", "dif_type"].into_iter().filter(|key| is_on(&bdev[key]));
        let one_way = ["r_mbytes_per_sec", "w_mbytes_per_sec"].into_iter().filter(|key| limit(key).is_some());
        draft.leave_out_settings(format!("bdev {name}"), metadata.chain(one_way));
        Some(json!({
            key: backing,
            "block_size": block_size,
            "physical_block_size": physical_block_size,
            // SPDK tells hosts that a uring bdev has no cache.
            "write_cache": (method == "bdev_uring_create").then_some(false),
            "uuid": uuid,
            "nguid": ids["nguid"].as_str().or(bdev["uuid"].as_str()),
            "eui64": ids["eui64"],
            "vendor": VENDOR,
            "product": product,
            "serial": cut(name, 31),
            "designators": [naa(name), format!("t10.{VENDOR:<8}{product:<16}{name:<32.32}")],
            "max_iops": limit("rw_ios_per_sec"),
            "max_bandwidth": limit("rw_mbytes_per_sec").map(|mebibytes| format!("{mebibytes}MiB/s")),
        }))
    }
}
