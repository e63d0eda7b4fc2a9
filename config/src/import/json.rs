//! Reads the values of other tools' JSON, in which any key may be missing.

use std::io::{BufReader, Read};

use json_comments::StripComments;
use serde_json::Value;

/// `None` if the text is not meant as JSON. SPDK allows comments in it.
pub(super) fn parse(text: &str) -> Option<serde_json::Result<Value>> {
    let reader = || BufReader::new(StripComments::new(text.as_bytes()));
    let first = reader().bytes().map_while(Result::ok).find(|byte| !byte.is_ascii_whitespace());
    (first == Some(b'{')).then(|| serde_json::from_reader(reader()))
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// Empty if there is none.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

/// The kernel's tools save numbers and switches as text too, and scripts may write `1.0` or `"True"`.
pub(super) fn number(value: &Value) -> Option<u64> {
    let written = value.as_str().map_or_else(|| value.to_string(), str::to_ascii_lowercase);
    match written.trim() {
        "true" | "yes" => Some(1),
        "false" | "no" => Some(0),
        digits => digits.strip_suffix(".0").unwrap_or(digits).parse().ok(),
    }
}

pub(super) fn is_same(one: &Value, other: &Value) -> bool {
    one == other || number(one).is_some_and(|it| number(other) == Some(it))
}

pub(super) fn is_on(value: &Value) -> bool {
    number(value).is_some_and(|number| number != 0)
}

/// A key that is missing is neither on nor off.
pub(super) fn is_off(value: &Value) -> bool {
    number(value) == Some(0)
}

pub(super) fn short(value: &Value) -> Option<u16> {
    number(value)?.try_into().ok()
}

/// A TCP or RDMA port as it is written, so that one that is no number is named as such.
pub(super) fn port(value: &Value, usual: u16) -> String {
    match value {
        Value::Null => usual.to_string(),
        given => number(given).map_or_else(|| text(given).into(), |number| number.to_string()),
    }
}
