//! Writes the config's file.

use std::path::Path;

use tiderace_config::files;
use tiderace_config::text::printable_path;

use crate::runtime::error::{CallError, CallErrorKind};

pub(crate) fn write_config(file: &Path, text: &str, holds_secret: bool) -> Result<(), CallError> {
    // A link stays a link.
    let path = std::fs::canonicalize(file).unwrap_or_else(|_| file.into());
    let replace = if holds_secret { files::replace_privately } else { files::replace };
    replace(&path, text.as_bytes()).map_err(|error| {
        let path = printable_path(&path);
        CallError::new(
            CallErrorKind::of(&error),
            format!("cannot write {path}: {error}; let the target write to its folder, or edit it and send SIGHUP"),
        )
    })
}

/// For a file that is about to get its group's config, and may have edits. Gives a line for the operator.
pub(crate) fn keep_copy(file: &Path, text: &str) -> String {
    let copy = file.with_added_extension("replaced");
    let kept = match files::replace_privately(&copy, text.as_bytes()) {
        Ok(()) => {
            format!("what it had is in {}, and `tiderace apply` can make that the group's", printable_path(&copy))
        }
        Err(error) => format!("what it had could not be kept ({error})"),
    };
    format!("{} has been given the group's config, which differs; {kept}", printable_path(file))
}
