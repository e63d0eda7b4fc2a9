//! From a user's file to text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::Place;
use super::{ConfigError, Result, format_size};

/// Several times a config at every other limit; stops a disk image given by mistake from being read whole.
const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_SECRET_FILE_BYTES: u64 = 4096;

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
    Ok(decode_text(&bytes))
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    if u64::try_from(bytes).is_ok_and(|bytes| bytes <= MAX_DOCUMENT_BYTES) {
        return Ok(());
    }
    let limit = format_size(MAX_DOCUMENT_BYTES);
    Err(ConfigError::new(Place::Document, format!("a config holds at most {limit}; check that this is the right file")))
}

/// UTF-8, or UTF-16 with a byte-order mark. What cannot be decoded becomes U+FFFD, which is harmless in a comment and
/// refused anywhere else.
pub fn decode_text(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.into_owned()
}

/// The one line of a file that holds a secret.
pub fn read_secret(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SECRET_FILE_BYTES).read_to_end(&mut bytes)?;
    let text = decode_text(&bytes);
    if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"));
    }
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

/// Drops a byte-order mark and a DOS end-of-file mark, and ends every line with LF.
pub(crate) fn normalise(text: &str) -> String {
    text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n")
}
