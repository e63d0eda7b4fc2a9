//! Whether a table already says what an `add` asks for, so that repeating the call is no error.

use std::collections::BTreeMap;

use toml_edit::{Item, TableLike, Value};

use crate::parse_size;

const SIZE_KEYS: [&str; 4] = ["size", "ram", "null", "block_size"];

/// A value without its layout.
#[derive(PartialEq)]
enum Plain {
    Text(String),
    List(Vec<Plain>),
    Table(BTreeMap<String, Plain>),
}

pub(super) fn has_settings(table: &dyn TableLike, wanted: &dyn TableLike) -> bool {
    plain_table(table) == plain_table(wanted)
}

fn plain_table(table: &dyn TableLike) -> Plain {
    let field = |(key, item): (&str, &Item)| {
        let plain = match item.as_table_like() {
            Some(table) => plain_table(table),
            None => plain_value(key, item.as_value()?),
        };
        // These say the same as no key at all, and a drain is no setting that `add` gives.
        let is_default = key == "drain"
            || plain == Plain::Table(BTreeMap::new())
            || (matches!(key, "reserve" | "read_only") && plain == Plain::Text("false".into()));
        (!is_default).then(|| (key.to_owned(), plain))
    };
    Plain::Table(table.iter().filter_map(field).collect())
}

fn plain_value(key: &str, value: &Value) -> Plain {
    let text = match value {
        Value::InlineTable(table) => return plain_table(table),
        Value::Array(items) if items.len() != 1 => {
            return Plain::List(items.iter().map(|item| plain_value(key, item)).collect());
        }
        Value::Array(one) => return one.get(0).map_or(Plain::List(Vec::new()), |item| plain_value(key, item)),
        Value::String(text) => text.value().clone(),
        other => other.clone().decorated("", "").to_string(),
    };
    match parse_size(text.trim()) {
        Ok(bytes) if SIZE_KEYS.contains(&key) => Plain::Text(bytes.to_string()),
        _ if key == "pool" => Plain::Text(text.to_ascii_lowercase()),
        _ => Plain::Text(text),
    }
}
