//! What a caller asks of the config, and what it is told.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_config::edit::{Document, EditError};
use tiderace_config::{Config, Step};
use tiderace_group::SharedConfig;

/// Starts what `config show` prints, and is left out of what is applied.
pub const GENERATION_COMMENT: &str = "# generation ";

/// The text as it is kept and compared: without a byte-order mark or a generation.
pub(crate) fn bare_text(text: String) -> String {
    let unmarked = text.trim_start_matches('\u{feff}');
    match unmarked.strip_prefix(GENERATION_COMMENT).and_then(|rest| rest.split_once('\n')) {
        Some((_, rest)) => rest.into(),
        None if unmarked.len() < text.len() => unmarked.into(),
        None => text,
    }
}

/// The config in force.
pub struct Current {
    pub text: String,
    pub config: Arc<Config>,
    pub generation: u64,
    /// What the text asks for beyond that.
    pub needs_restart: Vec<String>,
}

/// Milliseconds since 1970, so that no number comes again after a restart.
pub(crate) fn generation_after(last: u64) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis());
    u64::try_from(now).unwrap_or(0).max(last + 1)
}

pub type Edit = Box<dyn FnOnce(&mut Document) -> Result<(), EditError> + Send>;

pub enum Change {
    /// A whole config, with the folder that its file is in if it came from one.
    Text(String, Option<PathBuf>),
    /// Of the text in force.
    Edit(Edit),
    /// What the config's file now holds.
    Reread,
    /// What another gateway has made the group's config.
    Follow(SharedConfig),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub dry_run: bool,
    pub force: bool,
    /// The one that must be in force.
    pub generation: Option<u64>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Outcome {
    /// Whether anything was changed, or would be.
    pub changed: bool,
    pub generation: u64,
    pub steps: Vec<Step>,
    pub notes: Vec<String>,
}
