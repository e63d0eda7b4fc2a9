//! `tiderace import`: other targets' configs, as one of ours. What is in doubt is left out and listed, never opened up.

mod draft;
mod exports;
mod json;
mod lio;
mod machine;
mod nvmet;
mod scst;
mod spdk;
#[cfg(test)]
mod tests;
mod tgt;

use std::path::{Path, PathBuf};

use serde_json::Value;

use self::draft::Draft;
use self::json::items;
use self::machine::Network;
use crate as config;
use crate::text::{printable, printable_path};

/// Gives the config's text, and a line for each thing that is not in it as it was.
pub fn import(files: &[PathBuf]) -> Result<(String, Vec<String>), String> {
    import_with(files, &Network::of_this_machine())
}

fn import_with(files: &[PathBuf], network: &Network) -> Result<(String, Vec<String>), String> {
    let mut draft = Draft::default();
    for file in files {
        let text = read_text(file)?;
        if let Some(parsed) = json::parse(&text) {
            let invalid = |error| format!("{} is not valid JSON: {error}; save it afresh", printable_path(file));
            read_json(&parsed.map_err(invalid)?, file, &mut draft)?;
        } else if scst::recognises(&text) {
            scst::read(&text, file, network, &mut draft)?;
        } else {
            tgt::read(&text, file, &mut draft)?;
        }
    }
    let (text, notes) = draft.finish().map_err(|why| printable(&why).into_owned())?;
    let notes = Vec::from_iter(notes.iter().map(|note| printable(note).into_owned()));
    Ok((notes.iter().map(|note| format!("# {note}\n")).chain([text]).collect(), notes))
}

fn read_text(file: &Path) -> Result<String, String> {
    config::read_text(file).map(|text| config::normalise(&text)).map_err(|error| error.to_string())
}

fn read_json(json: &Value, file: &Path, draft: &mut Draft) -> Result<(), String> {
    match items(&json["subsystems"]).next() {
        _ if json.get("storage_objects").is_some() => lio::read(json, draft),
        Some(first) if first.get("subsystem").is_some() => spdk::read(json, draft),
        Some(first) if first.get("nqn").is_some() => nvmet::read(json, draft),
        _ => return Err(unknown_format(file)),
    }
    Ok(())
}

fn unknown_format(file: &Path) -> String {
    let file = printable_path(file);
    format!(
        "{file} has no targets that we know; give a config of tgt, targetcli, SCST, nvmetcli or SPDK, with nothing around it"
    )
}

/// As much of a text as fits a field of so many characters.
fn cut(text: &str, length: usize) -> String {
    text.chars().take(length).collect()
}
