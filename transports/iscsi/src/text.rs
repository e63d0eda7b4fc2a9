//! Lists of `key=value` (RFC 7143, section 6).

/// Over all PDUs of one request.
pub const MAX_TEXT_BYTES: usize = 64 << 10;

/// `None` if the text is not such a list.
pub fn parse(text: &[u8]) -> Option<Vec<(&str, &str)>> {
    text.split(|&byte| byte == 0).filter(|pair| !pair.is_empty()).map(parse_pair).collect()
}

fn parse_pair(pair: &[u8]) -> Option<(&str, &str)> {
    let mut parts = pair.splitn(2, |&byte| byte == b'=');
    let key = str::from_utf8(parts.next()?).ok().filter(|key| (1..64).contains(&key.len()))?;
    // A value that we act on is ASCII or a name. An alias in another encoding must not fail a login.
    let value = str::from_utf8(parts.next()?).unwrap_or("");
    Some((key, value))
}

pub fn value<'a>(pairs: &[(&str, &'a str)], wanted: &str) -> Option<&'a str> {
    pairs.iter().find(|(key, _)| *key == wanted).map(|(_, value)| *value)
}

pub fn put(text: &mut Vec<u8>, key: &str, value: impl std::fmt::Display) {
    text.extend(format!("{key}={value}\0").bytes());
}

pub fn number(value: &str) -> Option<u32> {
    match value.strip_prefix("0x").or_else(|| value.strip_prefix("0X")) {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => value.parse().ok(),
    }
}

pub fn boolean(value: &str) -> Option<bool> {
    if value.eq_ignore_ascii_case("Yes") {
        Some(true)
    } else if value.eq_ignore_ascii_case("No") {
        Some(false)
    } else {
        None
    }
}

pub fn yes_or_no(is_on: bool) -> &'static str {
    if is_on { "Yes" } else { "No" }
}
