//! What lies in a cluster must stay readable. Never edit a fixture: a change to a stored type needs a new format.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tiderace_group::{Beat, Error, Pending, Record, SharedConfig, Table, decode};

const BEAT: &[u8] = include_bytes!("fixtures/format-1/beat.json");
const CONFIG: &[u8] = include_bytes!("fixtures/format-1/config.json");
const RECORD: &[u8] = include_bytes!("fixtures/format-1/record.json");
const TABLE: &[u8] = include_bytes!("fixtures/format-1/table.json");

fn assert_is_written_as_read<T: DeserializeOwned + Serialize>(fixture: &[u8]) {
    let value: T = decode("fixture", fixture).unwrap();
    assert_eq!(json!({ "version": 1, "contents": value }), serde_json::from_slice::<Value>(fixture).unwrap());
}

#[test]
fn format_1_is_read_and_written_with_the_same_fields() {
    assert_is_written_as_read::<Beat>(BEAT);
    assert_is_written_as_read::<SharedConfig>(CONFIG);
    assert_is_written_as_read::<Record>(RECORD);
    assert_is_written_as_read::<Table>(TABLE);
    assert_is_written_as_read::<[Pending; 2]>(br#"{"version": 1, "contents": ["copying", "moved"]}"#);
}

#[test]
fn objects_keep_their_names() {
    assert_eq!(Record::object("10ab", None), "tiderace.image.10ab");
    assert_eq!(Record::object("10ab", Some(12)), "tiderace.image.10ab.12");
    assert_eq!(SharedConfig::object("east"), "tiderace.group.east.config");
    assert_eq!(Table::object("east"), "tiderace.group.east.table");
}

#[test]
fn a_later_format_is_refused_with_its_number_and_the_fix() {
    let error = decode::<Table>("the.table", br#"{"version": 2, "contents": {"shards": []}}"#).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the RADOS object the.table cannot be used: it is in format 2, and this tiderace reads only format 1; \
         upgrade tiderace, or put it back from a backup"
    );
}

#[test]
fn a_truncated_value_or_one_of_another_type_is_refused() {
    for bytes in [&[], &RECORD[..RECORD.len() / 2], TABLE] {
        assert!(matches!(decode::<Record>("fixture", bytes), Err(Error::Damaged { .. })));
    }
}
