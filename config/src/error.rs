//! What is wrong with a configuration, where, and how to put it right.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::text::{printable, printable_path};

/// Enough for the longest iSCSI name, so that only a runaway value is cut.
const MAX_QUOTED_CHARS: usize = 240;

/// Where a value was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Document,
    Line(usize),
    Flag(&'static str),
}

/// Displays as one line: the file and line or the flag, the cause, and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    file: Option<PathBuf>,
    place: Place,
    message: String,
}

impl ConfigError {
    pub(super) fn new(place: Place, message: impl Into<String>) -> Self {
        Self { file: None, place, message: message.into() }
    }

    /// For a text that no user has seen.
    pub fn without_place(&self) -> &str {
        &self.message
    }

    /// Names the config file in the message, unless a flag is at fault.
    pub fn in_file(self, file: &Path) -> Self {
        Self { file: Some(file.to_owned()), ..self }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file.as_deref().map(printable_path), self.place) {
            (_, Place::Flag(flag)) => write!(f, "{flag}: ")?,
            (Some(file), Place::Line(line)) => write!(f, "{file}, line {line}: ")?,
            (Some(file), Place::Document) => write!(f, "{file}: ")?,
            (None, Place::Line(line)) => write!(f, "line {line}: ")?,
            (None, Place::Document) => {}
        }
        f.write_str(&printable(&self.message))
    }
}

impl std::error::Error for ConfigError {}

pub(super) fn shortened(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(&shortened(text)))
}

/// The candidate that takes the fewest edits to reach, and the first of those that tie.
pub(super) fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = shortened(typed).to_lowercase();
    candidates.into_iter().min_by_key(|candidate| {
        let candidate = candidate.to_lowercase();
        // "allow_list" is closer to "allow", and "depth" to "queue_depth", than an edit count says.
        let is_related = candidate.contains(&typed) || typed.contains(&candidate);
        let edits = strsim::osa_distance(&typed, &candidate);
        if is_related { edits.min(2) } else { edits }
    })
}
