//! A config, its plan against another, and edits of it. After a NUL, the input holds the edits.

use std::path::Path;

use serde_json::{Map, Value};
use tiderace_config::edit::{Document, Kind};
use tiderace_config::{self as config, Config, Facts, Overrides};

use super::assert_is_one_plain_line;

const EVERY_KEY: &str = include_str!("../../samples/every-key.toml");
const GROUP: &str = include_str!("../../samples/group.toml");
const EDITS: &str = r#"
add 2 new {"ram": "1MiB", "max_iops": 5}
lun 0 t {"volume": "new"}
add 1 guest {"from": ["192.0.2.7"]}
admit 0 t {"host": "guest"}
resize 0 new {"size": "2MiB"}
drain 3 t {}
remove 2 scratch {}
remove 0 b {}"#;

pub fn samples() -> Vec<Vec<u8>> {
    let inline = "volumes = { scratch.ram = '1m' }\r\ntargets.t = { luns = { 0 = 'scratch' }, allow = 'any' } # last";
    [EVERY_KEY, GROUP, inline].into_iter().flat_map(|text| [text.into(), format!("{text}\0{EDITS}").into()]).collect()
}

pub(super) fn parse(text: &str) -> Option<Config> {
    crate::offline::assert_in_force();
    let config = config::parse(text, Path::new("/nowhere"), &Overrides::default(), &[0, 1, 2, 3]);
    config.map_err(assert_is_one_plain_line).ok()
}

fn edit(document: &mut Document, line: &str) -> Option<()> {
    let [verb, kind, name, settings] = Vec::from_iter(line.splitn(4, ' '))[..] else { return None };
    let (kind, settings): (_, Map<String, Value>) =
        (*Kind::ALL.get(kind.parse::<usize>().ok()?)?, serde_json::from_str(settings).ok()?);
    let outcome = match verb {
        "add" => document.add(kind, name, &settings).map(drop),
        "lun" => document.add_lun(name, settings.get("volume")?.as_str()?, None, None).map(drop),
        "admit" => document.admit(name, settings.get("host")?.as_str()?).map(drop),
        "resize" => document.resize(name, settings.get("size")?),
        "drain" => document.drain(kind, name, settings.is_empty()),
        _ => document.remove(kind, name),
    };
    outcome.map_err(assert_is_one_plain_line).ok()
}

fn steps(old: &Config, new: &Config) -> usize {
    let volumes = (1..)
        .zip(&old.volumes)
        .map(|(number, it)| (it.uuid.unwrap_or(uuid::Uuid::from_u128(number)), it.bytes().unwrap_or(1 << 20)));
    config::plan(old, new, &Facts { volumes: volumes.collect(), in_use: [(0, 0)].into(), ..Facts::default() })
        .steps
        .len()
}

pub fn run(input: &[u8]) -> bool {
    let input = String::from_utf8_lossy(input);
    let (text, edits) = input.split_once('\0').unwrap_or((&input, ""));
    let Some(config) = parse(text) else { return false };
    _ = config::check_report(&config).map_err(assert_is_one_plain_line);
    assert_eq!(steps(&config, &config), 0, "a second apply would change something");
    let mut document = Document::parse(text).expect("what can be read can be edited");
    for line in edits.lines().take(12) {
        if edit(&mut document, line).is_some() {
            let edited = document.text();
            document = Document::parse(&edited).expect("an edit leaves valid TOML");
            parse(&edited).iter().for_each(|new| _ = steps(&config, new) + steps(new, &config));
        }
    }
    true
}
