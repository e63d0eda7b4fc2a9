//! Lays out a list of JSON objects in columns.

use serde_json::Value;
use tiderace_config::text::printable;
use tiderace_config::{format_size, format_size_roughly};

/// A longer cell pushes the rest of its own row aside, and widens no other.
const MAX_COLUMN_CHARS: usize = 100;
const SHOWN_NAMES: usize = 8;

/// A heading, and the JSON pointer of its cells.
pub type Column = (&'static str, &'static str);

/// Empty if it is no list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => printable(text).into_owned(),
        Value::Number(number) if number.is_f64() => format!("{:.0}", number.as_f64().unwrap_or(0.0)),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(" "),
        Value::Object(_) => format!("{}={}", text(&value["lun"]), text(&value["volume"])),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

fn cell(item: &Value, pointer: &str) -> String {
    match (pointer, item.pointer(pointer).unwrap_or(&Value::Null)) {
        ("/bytes", bytes @ Value::Number(_)) => format_size(bytes.as_u64().unwrap_or(0)),
        (
            "/allocated_bytes" | "/promised_bytes" | "/free_bytes" | "/total_bytes" | "/done_bytes",
            bytes @ Value::Number(_),
        ) => format_size_roughly(bytes.as_u64().unwrap_or(0)),
        ("/unserved", names) if items(names).len() > SHOWN_NAMES => {
            format!("{} and {} more", text(&items(names)[..SHOWN_NAMES].into()), items(names).len() - SHOWN_NAMES)
        }
        ("/luns", luns) => match item["lun_count"].as_u64().unwrap_or(0).saturating_sub(items(luns).len() as u64) {
            0 => text(luns),
            more => format!("{} and {more} more", text(luns)),
        },
        (_, value) => text(value),
    }
}

pub fn table(items: &[Value], columns: &[Column]) -> String {
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|(heading, _)| heading.to_string()).collect()];
    rows.extend(items.iter().map(|item| columns.iter().map(|(_, pointer)| cell(item, pointer)).collect()));
    let width = |column: usize| {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        lengths.filter(|&length| length <= MAX_COLUMN_CHARS).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..columns.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
