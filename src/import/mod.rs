//! `tiderace import`: other targets' configs, as one of ours. What is in doubt is left out and listed, never opened up.

mod draft;
mod lio;
mod nvmet;
mod spdk;
#[cfg(test)]
mod tests;
mod tgt;
mod tgt_syntax;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use self::draft::Draft;
use crate::config;
use crate::text::{printable, printable_path};

const UNKNOWN_BLOCK_SIZE: &str = "its block size is known only where it exists; import on that machine";

/// Gives the config's text, and a line for each thing that is not in it as it was.
pub fn import(files: &[PathBuf]) -> Result<(String, Vec<String>), String> {
    let mut draft = Draft::default();
    for file in files {
        let text = config::read_text(file).map_err(|error| error.to_string())?;
        let (text, shown) = (text.trim_start_matches('\u{feff}').trim_start(), printable_path(file));
        if !text.starts_with('{') {
            tgt::read(&tgt_syntax::parse(text, file)?, &mut draft);
            continue;
        }
        let json: Value = serde_json::from_str(text)
            .map_err(|error| format!("{shown} is not valid JSON: {error}; save it afresh"))?;
        match items(&json["subsystems"]).next() {
            _ if json.get("storage_objects").is_some() => lio::read(&json, &mut draft),
            Some(first) if first.get("subsystem").is_some() => spdk::read(&json, &mut draft),
            Some(first) if first.get("nqn").is_some() => nvmet::read(&json, &mut draft),
            _ => {
                return Err(format!(
                    "{shown} has no targets that we know; give what targetcli, nvmetcli or SPDK has saved"
                ));
            }
        }
    }
    let (text, notes) = draft.finish()?;
    let notes = Vec::from_iter(notes.iter().map(|note| printable(note).into_owned()));
    Ok((notes.iter().map(|note| format!("# {note}\n")).chain([text]).collect(), notes))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    crate::status::items(list).iter()
}

/// Empty if there is none.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

/// The kernel's tools save numbers and switches as text too.
fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_bool().map(u64::from)).or_else(|| value.as_str()?.trim().parse().ok())
}

fn is_on(value: &Value) -> bool {
    number(value).is_some_and(|number| number != 0)
}

/// That of the device, or of the file's file system.
fn block_size(path: &str) -> Option<u64> {
    let (metadata, path) = (std::fs::metadata(path).ok()?, std::fs::canonicalize(path).ok()?);
    if metadata.is_file() {
        return Some(metadata.blksize().min(4096));
    }
    let device = Path::new("/sys/class/block").join(path.file_name()?);
    let read = |disk| std::fs::read_to_string(device.join(disk).join("queue/logical_block_size")).ok();
    read(".").or_else(|| read(".."))?.trim().parse().ok()
}

fn authority(address: &str, port: impl std::fmt::Display) -> String {
    if address.contains(':') && !address.starts_with('[') {
        format!("[{address}]:{port}")
    } else {
        format!("{address}:{port}")
    }
}
