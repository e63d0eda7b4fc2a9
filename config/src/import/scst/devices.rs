//! SCST's devices, with the identities that its vdisk handlers give them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::syntax::Stanza;
use crate::import::cut;
use crate::import::draft::Draft;
use crate::import::machine::Disk;

/// 2.5 TiB.
const NULLIO_BYTES: u64 = 5 << 39;
const T10_DEV_ID_CHARACTERS: usize = 25;
const KEPT: [&str; 18] = [
    "filename",
    "blocksize",
    "lb_per_pb_exp",
    "size",
    "size_mb",
    "read_only",
    "write_through",
    "nv_cache",
    "usn",
    "t10_dev_id",
    "t10_vend_id",
    "vend_specific_id",
    "prod_id",
    "naa_id",
    "eui64_id",
    "active",
    // These only say where SCST did its work.
    "threads_num",
    "threads_pool_type",
];

pub(super) enum Device {
    Disk {
        volume: String,
        read_only: bool,
    },
    /// It only fills LUN 0, and hosts make no disk of it.
    Dummy,
}

/// By their names. Those that cannot be served are missing.
pub(super) type Devices<'a> = BTreeMap<&'a str, Device>;

pub(super) fn read<'a>(root: &'a Stanza, draft: &mut Draft) -> Devices<'a> {
    let setup_id = root.number("setup_id").unwrap_or(0);
    let mut devices = Devices::new();
    for handler in root.all("HANDLER") {
        for stanza in handler.all("DEVICE") {
            if let Some(device) = device(handler.name(), stanza, setup_id, draft) {
                devices.insert(stanza.name(), device);
            }
        }
    }
    devices
}

fn device(handler: &str, device: &Stanza, setup_id: u64, draft: &mut Draft) -> Option<Device> {
    let name = device.name();
    let block_size = device.number("blocksize").unwrap_or(512);
    let bytes = device.number("size").or_else(|| device.number("size_mb")?.checked_mul(1 << 20));
    let mut settings = identity(handler, device, setup_id, draft);
    match (handler, device.get("filename")) {
        ("vdisk_nullio", _) if device.is_on("dummy") => return Some(Device::Dummy),
        ("vdisk_nullio", _) => settings["null"] = json!(bytes.unwrap_or(NULLIO_BYTES)),
        ("vdisk_fileio" | "vdisk_blockio", _) if device.number("active") == Some(0) => {
            draft.leave_out(format!("device {name}"), "it is not active, so another machine may be serving it");
            return None;
        }
        ("vdisk_fileio" | "vdisk_blockio", path) => {
            settings["file"] = json!(path);
            if let Some(path) = path
                && let Some(bytes) = bytes
            {
                draft.compare_size(path, bytes, block_size);
            }
        }
        _ => {
            draft.leave_out(format!("{handler} device {name}"), "only vdisk_fileio, blockio and nullio can be served");
            return None;
        }
    }
    // With either, hosts are told that there is no cache, and so they never flush.
    let is_write_through = device.is_on("write_through") || device.is_on("nv_cache");
    if device.is_on("nv_cache") {
        draft.remark(format!("{name} has nv_cache, so it is write-through; `write_cache = true` may be faster"));
    }
    let read_only = device.is_on("read_only");
    settings["block_size"] = json!(block_size);
    settings["physical_block_size"] = json!(physical_block_size(handler, device, block_size));
    settings["write_cache"] = json!(is_write_through.then_some(false));
    settings["read_only"] = json!(read_only.then_some(true));
    draft.leave_out_settings(format!("device {name}"), device.other_keys(&KEPT));
    Some(Device::Disk { volume: draft.volume(name, settings)?, read_only })
}

fn physical_block_size(handler: &str, device: &Stanza, block_size: u64) -> Option<u64> {
    match handler {
        _ if device.number("lb_per_pb_exp") == Some(0) => Some(block_size),
        "vdisk_blockio" => Disk::at(device.get("filename")?)?.physical_sector_size(),
        _ => Some(4096),
    }
}

/// The setup id, and below it the kernel's CRC32C of the name and its closing zero, which inverts at neither end.
fn number_of(name: &str, setup_id: u64) -> u64 {
    let checksum = !crc32c::crc32c_append(!0, format!("{name}\0").as_bytes());
    setup_id << 32 | u64::from(checksum)
}

fn identity(handler: &str, device: &Stanza, setup_id: u64, draft: &mut Draft) -> Value {
    let name = device.name();
    let mut given = |key: &'static str, longest: usize| {
        let text = device.get(key)?;
        if text.len() > longest {
            draft.leave_out(format!("the {key} of {name}"), format!("SCST refuses one of over {longest} characters"));
            return None;
        }
        Some(text.to_owned())
    };
    let usual_serial = format!("{:x}", number_of(name, setup_id));
    let usual_id = cut(&format!("{usual_serial}-{name}"), T10_DEV_ID_CHARACTERS);
    let usual_vendor = if handler == "vdisk_blockio" { "SCST_BIO" } else { "SCST_FIO" };
    let vendor = given("t10_vend_id", 8).unwrap_or(usual_vendor.into());
    let specific_id = given("vend_specific_id", 128).unwrap_or(usual_id.clone());
    let t10_dev_id = given("t10_dev_id", T10_DEV_ID_CHARACTERS).unwrap_or(usual_id);

    let digits = |key| device.get(key).map(|id| id.trim_start_matches("0x")).filter(|id| !id.is_empty());
    let mut designators = vec![format!("t10.{vendor:<8}{specific_id}")];
    if let Some(id) = digits("eui64_id") {
        designators.push(format!("eui.{id}"));
    }
    if let Some(id) = digits("naa_id") {
        designators.push(format!("naa.{id}"));
    }
    if designators.len() == 1 {
        // With neither, the first characters of the T10 id pass for an EUI-64. Linux names the disk by that.
        let start = std::array::from_fn(|index| t10_dev_id.as_bytes().get(index).copied().unwrap_or(0));
        designators.push(format!("eui.{:016x}", u64::from_be_bytes(start)));
    }
    json!({
        "vendor": vendor,
        "product": given("prod_id", 16).unwrap_or(cut(name, 16)),
        "serial": given("usn", 20).unwrap_or(usual_serial),
        "designators": designators,
    })
}
