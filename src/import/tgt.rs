//! tgt's `targets.conf`, numbered as `tgt-admin` numbers it at a fresh start.

use serde_json::json;

use super::draft::{Draft, Host, Lun, Target};
use super::tgt_syntax::Entry;

const STORES: [&str; 2] = ["backing-store", "direct-store"];
const OF_TARGET: [&str; 6] =
    ["driver", "controller_tid", "initiator-address", "initiator-name", "incominguser", "outgoinguser"];
const OF_LUN: [&str; 10] = [
    "lun",
    "scsi_id",
    "scsi_sn",
    "vendor_id",
    "product_id",
    "block-size",
    "readonly",
    "device-type",
    "bs-type",
    "params",
];
const DISCOVERY: [&str; 2] = ["incomingdiscoveryuser", "outgoingdiscoveryuser"];
const ID_CHARACTERS: usize = 36;

fn all<'a>(entries: &'a [Entry], key: &'a str) -> impl Iterator<Item = &'a Entry> {
    entries.iter().filter(move |entry| entry.key == key)
}

fn one<'a>(entries: &'a [Entry], key: &'a str) -> Option<&'a str> {
    all(entries, key).next().map(|entry| entry.value.as_str())
}

fn inner(entry: &Entry) -> &[Entry] {
    entry.inner.as_deref().unwrap_or_default()
}

/// Each character of the id is a digit of the name, or else stands for 0.
fn naa(scsi_id: &str) -> String {
    let digits =
        scsi_id.chars().take(ID_CHARACTERS).fold(0u128, |all, it| all << 4 | u128::from(it.to_digit(16).unwrap_or(0)));
    format!("6{:031x}", digits << 4 >> 4)
}

fn account(entry: &Entry) -> (&str, &str) {
    entry.value.split_once(char::is_whitespace).map_or((&entry.value, ""), |(user, secret)| (user, secret.trim()))
}

pub(super) fn read(entries: &[Entry], draft: &mut Draft) {
    for entry in entries.iter().filter(|it| {
        ![&["target", "default-driver", "ignore-errors"][..], &DISCOVERY].concat().contains(&it.key.as_str())
    }) {
        draft.leave_out(format!("tgt's {}", entry.key), "there is no such setting");
    }
    accounts(&Host::default(), entries, DISCOVERY).into_iter().for_each(|account| draft.guard_discovery(account));
    let mut targets = Vec::from_iter(all(entries, "target"));
    targets.sort_by_key(|target| &target.value);
    let mut tid = 0u32;
    for target in targets {
        let options = inner(target);
        tid = one(options, "controller_tid").and_then(|tid| tid.parse().ok()).unwrap_or(tid.saturating_add(1));
        let driver = one(options, "driver").or(one(entries, "default-driver")).unwrap_or("iscsi");
        let ports =
            ["0.0.0.0:3260", "[::]:3260"].iter().filter_map(|address| draft.port(driver, address, Some(1))).collect();
        let per_lun = options.iter().filter(|it| STORES.contains(&it.key.as_str())).flat_map(inner);
        for option in options
            .iter()
            .chain(per_lun)
            .filter(|it| ![&STORES[..], &OF_TARGET, &OF_LUN].concat().contains(&it.key.as_str()))
        {
            draft.leave_out(format!("{} of {}", option.key, target.value), "there is no such setting");
        }
        let luns = luns(options, tid, draft);
        draft.target(Target { settings: json!({ "iqn": target.value }), ports, hosts: hosts(options), luns });
    }
    draft.notes.push("tgt's own addresses are not in its config; check `listen`, which has its defaults".into());
}

fn accounts(host: &Host, entries: &[Entry], [incoming, outgoing]: [&str; 2]) -> Vec<Host> {
    let (user, secret) = all(entries, outgoing).next().map(account).unwrap_or_default();
    let host = host.clone().with_secrets([("chap_target_user", user), ("chap_target_secret", secret)]);
    let with_account = |(user, secret): (&str, &str)| {
        // Even if they are empty, which our reader then refuses.
        let mut host = host.clone();
        host.secrets.extend([("chap_user", user.into()), ("chap_secret", secret.into())]);
        host
    };
    all(entries, incoming).map(account).map(with_account).collect()
}

fn hosts(options: &[Entry]) -> Vec<Host> {
    let list = |key| {
        let values = Vec::from_iter(all(options, key).flat_map(|it| it.value.split_whitespace()).map(str::to_owned));
        (!values.is_empty() && !values.contains(&"ALL".into())).then_some(values)
    };
    let host = Host { names: list("initiator-name"), from: list("initiator-address"), ..Host::default() };
    let accounts = accounts(&host, options, ["incominguser", "outgoinguser"]);
    if accounts.is_empty() { vec![host] } else { accounts }
}

fn luns(options: &[Entry], tid: u32, draft: &mut Draft) -> Vec<Lun> {
    let mut stores = Vec::from_iter(STORES.iter().flat_map(|key| all(options, key)));
    stores.sort_by_key(|store| (&store.key, store.inner.as_ref().map(|_| &store.value)));
    let given = |store: &Entry| one(inner(store), "lun").or(one(options, "lun"))?.parse::<u64>().ok();
    let taken = Vec::from_iter(stores.iter().filter_map(|store| given(store)));
    let (mut free, mut luns) = ((1..).filter(|number| !taken.contains(number)), Vec::new());
    for store in stores {
        let (path, number) = (&store.value, given(store).or_else(|| free.next()).unwrap_or(0));
        let params = all(inner(store), "params").chain(all(options, "params")).flat_map(|it| it.value.split(','));
        let params = Vec::from_iter(params.filter_map(|param| param.split_once('=')));
        let get = |key| {
            let param = params.iter().find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim());
            param.or(one(inner(store), key)).or(one(options, key))
        };
        if get("device-type").is_some_and(|it| it != "disk")
            || get("bs-type").is_some_and(|it| !["rdwr", "aio"].contains(&it))
        {
            draft.leave_out(path, "only disks on files and block devices can be served");
            continue;
        }
        if store.key == "direct-store" && get("scsi_sn").is_none() {
            draft.leave_out(
                format!("the serial, vendor and product of {path}"),
                "tgt took them from the device; set them from `sg_inq`",
            );
        }
        let serial = get("scsi_sn").map_or(format!("beaf{tid}{number}"), str::to_owned);
        let settings = json!({
            "file": path,
            "block_size": get("block-size").and_then(|it| it.parse().ok()).unwrap_or(512u64),
            "vendor": get("vendor_id").unwrap_or("IET"),
            "product": get("product_id").unwrap_or("VIRTUAL-DISK"),
            "serial": format!("{serial:>ID_CHARACTERS$}"),
            "naa": naa(&get("scsi_id").map_or(format!("IET     {tid:04x}{number:04x}"), str::to_owned)),
        });
        let read_only = get("readonly").is_some_and(|it| it != "0");
        luns.extend(draft.volume(path, settings).map(|volume| Lun { read_only, ..Lun::new(number, volume) }));
    }
    luns
}
