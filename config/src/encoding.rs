//! From a config file's bytes to text, however an editor saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::Place;
use super::{ConfigError, Result, format_size};

/// Several times a config at every other limit; stops a disk image given by mistake from being read whole.
const MAX_DOCUMENT_BYTES: u64 = 8 << 20;

pub(super) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)).map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "let this user read it",
            io::ErrorKind::IsADirectory => "name a config file in it",
            _ => "give the path of a config file",
        };
        ConfigError::new(Place::Document, format!("cannot read the config: {error}; {fix}"))
    })?;
    check_size(bytes.len())?;
    Ok(decode(&bytes))
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    if u64::try_from(bytes).is_ok_and(|bytes| bytes <= MAX_DOCUMENT_BYTES) {
        return Ok(());
    }
    let limit = format_size(MAX_DOCUMENT_BYTES);
    Err(ConfigError::new(Place::Document, format!("a config holds at most {limit}; check that this is the right file")))
}

/// What cannot be decoded becomes U+FFFD, which is harmless in a comment and refused anywhere else.
fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => decode_utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units = pairs.iter().copied().map(unit).chain(odd_byte.iter().map(|_| 0xfffd));
    char::decode_utf16(units).map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// Drops a byte-order mark and a DOS end-of-file mark, and ends every line with LF.
pub(crate) fn normalise(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n")
}
