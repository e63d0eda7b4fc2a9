//! A tgt target's stores: their LUNs, and what hosts know them by.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::PathBuf;

use serde_json::json;

use super::syntax::{Entry, all, one};
use crate::import::cut;
use crate::import::draft::Draft;
use crate::import::exports::Lun;
use crate::import::machine::{Disk, Inquiry};
use crate::text::printable;

const STORES: [&str; 2] = ["backing-store", "direct-store"];
/// Those that tgt takes on a line of their own, and in `params` too.
const PARAMETERS: [&str; 9] =
    ["scsi_id", "scsi_sn", "vendor_id", "product_id", "readonly", "online", "path", "mode_page", "lbppbe"];
const OPTIONS: [&str; 8] =
    ["lun", "block-size", "write-cache", "device-type", "bs-type", "bsoflags", "params", "allow-in-use"];
const DEFAULT_BLOCK_SIZE: u64 = 512;
/// Of both the id and the serial number.
const ID_CHARACTERS: usize = 36;

pub(super) fn is_known(key: &str) -> bool {
    STORES.contains(&key) || PARAMETERS.contains(&key) || OPTIONS.contains(&key)
}

fn stores(options: &[Entry]) -> impl Iterator<Item = Store<'_>> {
    STORES.iter().flat_map(|key| all(options, key)).map(|entry| Store { entry, target: options })
}

/// What one target's LUNs depend on beyond its own block.
pub(super) struct Disks {
    /// On a machine with none of the disks, their absence says nothing about how tgt numbered them.
    are_here: bool,
    /// Those of the earlier LUNs, with no link in their paths.
    exported: HashSet<PathBuf>,
}

impl Disks {
    pub fn of(targets: &[&Entry]) -> Self {
        let are_here = targets.iter().flat_map(|target| stores(target.inner())).any(|store| store.is_here());
        Self { are_here, exported: HashSet::new() }
    }

    /// Notes that the disk is exported, and says whether it was in use before.
    fn export(&mut self, path: &str) -> bool {
        Disk::at(path).is_some_and(|disk| !self.exported.insert(disk.path().into()) || disk.is_claimed())
    }
}

struct Store<'a> {
    entry: &'a Entry,
    /// Its target's options, which count where it has none of its own.
    target: &'a [Entry],
}

impl<'a> Store<'a> {
    fn is_here(&self) -> bool {
        std::fs::metadata(&self.entry.value).is_ok_and(|found| !found.is_dir())
    }

    /// Whether `tgt-admin` would make a LUN of it. One that it passes over takes no number.
    fn is_served(&self) -> bool {
        self.is_here() || one(self.target, "bs-type").is_some_and(|kind| kind.contains("rbd") || kind.contains("glfs"))
    }

    fn given_number(&self) -> Option<u64> {
        one(self.target, "lun").or(one(self.entry.inner(), "lun"))?.parse().ok()
    }

    fn block_size(&self) -> Option<u64> {
        one(self.entry.inner(), "block-size")?.parse().ok()
    }

    /// Unless it is told, tgt takes a file system's preferred size, and none from a device.
    fn physical_block_size(&self, path: &str, block_size: u64) -> Option<u64> {
        if let Some(exponent) = self.parameter("lbppbe").and_then(|it| it.parse().ok()) {
            return Some(block_size.saturating_mul(2u64.saturating_pow(exponent)));
        }
        match Disk::at(path) {
            Some(disk) if disk.is_file() => Some(disk.preferred_io_size()),
            Some(_) => Some(block_size),
            None => path.starts_with("/dev/").then_some(block_size),
        }
    }

    fn option(&self, key: &'static str) -> Option<&'a str> {
        one(self.entry.inner(), key).or(one(self.target, key))
    }

    /// The values of a key that may repeat, in the order in which they are set.
    fn each(&self, key: &'static str) -> impl Iterator<Item = &'a str> {
        all(self.entry.inner(), key).chain(all(self.target, key)).map(|it| it.value.as_str())
    }

    fn params(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let pairs = self.each("params").flat_map(|list| list.split(',')).filter_map(|param| param.split_once('='));
        pairs.map(|(key, value)| (key.trim(), value.trim()))
    }

    fn parameter(&self, key: &'static str) -> Option<&'a str> {
        self.params().filter(|(name, _)| *name == key).last().map(|(_, value)| value).or(self.option(key))
    }

    /// tgt reads a switch as a number, so to it "yes" is off.
    fn switch(&self, key: &'static str) -> Option<bool> {
        let digits = self.parameter(key)?.bytes().take_while(u8::is_ascii_digit);
        Some(Vec::from_iter(digits).iter().any(|&digit| digit != b'0'))
    }

    fn is_write_through(&self) -> bool {
        let in_params = self.params().filter(|(key, _)| *key == "mode_page").map(|(_, page)| page);
        let by_page = self.each("mode_page").chain(in_params).filter_map(enables_write_cache).last();
        let is_synchronous = self.option("bsoflags").is_some_and(|flags| flags.contains("sync"));
        is_synchronous || by_page.map_or(self.option("write-cache") == Some("off"), |is_enabled| !is_enabled)
    }
}

/// The WCE bit of `PAGE:SUBPAGE:LENGTH:BYTE:…`, if that is the caching page.
fn enables_write_cache(page: &str) -> Option<bool> {
    const CACHING_PAGE: u8 = 8;
    const WCE: u8 = 0x04;
    let number =
        |text: &str| text.strip_prefix("0x").map_or(text.parse(), |digits| u8::from_str_radix(digits, 16)).ok();
    match Vec::from_iter(page.split(':').map(number))[..] {
        [Some(CACHING_PAGE), Some(0), _, Some(flags), ..] => Some(flags & WCE != 0),
        _ => None,
    }
}

pub(super) fn read(options: &[Entry], tid: u32, disks: &mut Disks, draft: &mut Draft) -> Result<Vec<Lun>, String> {
    if one(options, "block-size").is_some() {
        draft.remark("tgt heeds block-size only inside a store's block, so hosts never saw that of a target");
    }
    let numbered = numbered_stores(options, disks.are_here, draft)?;
    Ok(numbered.iter().filter_map(|(store, number)| lun(store, tid, *number, disks, draft)).collect())
}

/// Those that name no LUN get the lowest that is free, in the order of their paths.
fn numbered_stores<'a>(
    options: &'a [Entry],
    has_disks: bool,
    draft: &mut Draft,
) -> Result<Vec<(Store<'a>, u64)>, String> {
    let mut stores = Vec::from_iter(stores(options));
    stores.sort_by_key(|store| (&store.entry.key, &store.entry.value));
    stores.dedup_by_key(|store| (&store.entry.key, &store.entry.value));
    let reserved = HashSet::<u64>::from_iter(stores.iter().filter_map(Store::given_number));
    let mut free = (1..).filter(|number| !reserved.contains(number));
    let mut taken = HashSet::new();
    let mut numbered = Vec::new();
    for store in stores {
        let path = &store.entry.value;
        if has_disks && store.given_number().is_none() && !store.is_served() {
            if std::fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
                return Err(format!(
                    "you may not look at {}, and tgt's LUN numbers depend on whether it exists; import as root",
                    printable(path)
                ));
            }
            let absent =
                "it does not exist, so tgt gives it no LUN; if tgt did serve it, bring it back and import again";
            draft.leave_out(path, why_unfit(&store).as_deref().unwrap_or(absent));
            continue;
        }
        let number = store.given_number().or_else(|| free.next()).unwrap_or(0);
        if taken.insert(number) {
            numbered.push((store, number));
        } else {
            draft.leave_out(path, format!("another store has LUN {number}, and tgt serves only the first"));
        }
    }
    Ok(numbered)
}

fn why_unfit(store: &Store) -> Option<String> {
    let device_type = store.option("device-type").filter(|&it| it != "disk");
    let store_type = store.option("bs-type").filter(|it| !["rdwr", "aio"].contains(it));
    match device_type.or(store_type) {
        Some(kind) => Some(format!("its type is {kind}, and only disks on files and block devices can be served")),
        None => (store.switch("online") == Some(false)).then(|| "it is offline".into()),
    }
}

/// In the order in which tgt shows them.
fn designators(scsi_id: &str, tid: u32, lun: u64) -> [String; 3] {
    let id = cut(scsi_id, ID_CHARACTERS);
    // Each character of the id is a digit of the long NAA name, or else stands for 0.
    let digits = id.chars().fold(0u128, |all, it| all << 4 | u128::from(it.to_digit(16).unwrap_or(0)));
    [
        format!("t10.{id:\0<ID_CHARACTERS$}"),
        format!("naa.3{tid:07x}{lun:08x}"),
        format!("naa.6{:031x}", digits << 4 >> 4),
    ]
}

/// A direct store shows what its device says of itself.
fn inquiry(path: &str, store: &Store, draft: &mut Draft) -> Option<Inquiry> {
    let Some(device) = Disk::at(path) else {
        draft.leave_out(
            format!("the vendor, product and serial of {path}"),
            "tgt took them from the device; import there",
        );
        return None;
    };
    // tgt-admin means to take this too, but does not recognise it in what today's sg_readcap prints.
    if let Some(own) = device.sector_size().filter(|&own| own != DEFAULT_BLOCK_SIZE && store.block_size().is_none()) {
        draft.remark(format!(
            "{path} gets 512-byte blocks, but with an old sg3-utils tgt served its own of {own}; compare with `tgt-admin --show`"
        ));
    }
    device.inquiry()
}

fn lun(store: &Store, tid: u32, number: u64, disks: &mut Disks, draft: &mut Draft) -> Option<Lun> {
    let path = store.parameter("path").unwrap_or(&store.entry.value);
    if let Some(why) = why_unfit(store) {
        draft.leave_out(path, why);
        return None;
    }
    if disks.export(path) && store.option("allow-in-use") != Some("yes") {
        let why = "it is in use, so tgt may have skipped it and given its number to the next store; \
                   compare with `tgt-admin --show`, and then remove it or add `allow-in-use yes`";
        draft.leave_out(format!("{path} as LUN {number}"), why);
        return None;
    }
    let keys = store.entry.inner().iter().map(|it| it.key.as_str()).filter(|key| !is_known(key));
    let params = store.params().map(|(key, _)| key).filter(|key| !PARAMETERS.contains(key));
    draft.leave_out_settings(path, keys.chain(params));

    let inquiry = if store.entry.key == "direct-store" { inquiry(path, store, draft) } else { None };
    let vendor = store.parameter("vendor_id").or(inquiry.as_ref().map(|it| &*it.vendor)).unwrap_or("IET");
    let product = store.parameter("product_id").or(inquiry.as_ref().map(|it| &*it.product)).unwrap_or("VIRTUAL-DISK");
    let serial = store.parameter("scsi_sn").or(inquiry.as_ref().and_then(|it| it.serial.as_deref()));
    let serial = serial.map_or(format!("beaf{tid}{number}"), |serial| cut(serial, ID_CHARACTERS));
    let scsi_id = store.parameter("scsi_id").map_or(format!("IET     {tid:04x}{number:04x}"), str::to_owned);
    let block_size = store.block_size().unwrap_or(DEFAULT_BLOCK_SIZE);
    let settings = json!({
        "file": path,
        "block_size": block_size,
        "physical_block_size": store.physical_block_size(path, block_size),
        "write_cache": store.is_write_through().then_some(false),
        "vendor": cut(vendor, 8),
        "product": cut(product, 16),
        "serial": format!("{serial:>ID_CHARACTERS$}"),
        "designators": designators(&scsi_id, tid, number),
    });
    let read_only = store.switch("readonly") == Some(true);
    if let Some(word) = store.parameter("readonly").filter(|&word| !read_only && word != "0") {
        draft.remark(format!("{path} can be written to, as in tgt, which takes `readonly {word}` for off"));
    }
    if let Some(word) = store.option("write-cache").filter(|word| !["on", "off", ""].contains(word)) {
        draft.remark(format!(
            "`write-cache {word}` does nothing for {path}, as in tgt, which takes only `on` and `off`; \
             for write-through, set write_cache = false"
        ));
    }
    Some(Lun { read_only, ..Lun::new(number, draft.volume(path, settings)?) })
}
