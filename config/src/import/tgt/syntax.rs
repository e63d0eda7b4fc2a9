//! The syntax of tgt's `targets.conf`: lines of a key and a value, in `<blocks>`, with `include`.

use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use crate::import::read_text;
use crate::text::{printable, printable_path};

const MAX_FILES: usize = 4096;
/// Of blocks and of includes.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    /// `None` for a plain line.
    block: Option<Vec<Entry>>,
}

impl Entry {
    fn new(line: &str, block: Option<Vec<Entry>>) -> Self {
        let (key, value) = line.split_once(|it: char| it.is_whitespace() || it == '=').unwrap_or((line, ""));
        let value = value.trim().trim_start_matches('=').trim();
        let value = value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value);
        Self { key: key.into(), value: value.into(), block }
    }

    pub fn inner(&self) -> &[Entry] {
        self.block.as_deref().unwrap_or_default()
    }
}

pub(super) fn all<'a>(entries: &'a [Entry], key: &'a str) -> impl Iterator<Item = &'a Entry> {
    entries.iter().filter(move |entry| entry.key == key)
}

pub(super) fn one<'a>(entries: &'a [Entry], key: &'a str) -> Option<&'a str> {
    all(entries, key).next().map(|entry| entry.value.as_str())
}

pub(super) fn parse(text: &str, file: &Path) -> Result<Vec<Entry>, String> {
    let mut parser = Parser::default();
    parser.read(text, file, 0)?;
    match parser.open.last() {
        None => Ok(parser.top),
        Some(block) => {
            Err(format!("{}: a <{}> is never closed; add its end", printable_path(file), printable(&block.key)))
        }
    }
}

#[derive(Default)]
struct Parser {
    top: Vec<Entry>,
    /// The blocks that have begun, outermost first.
    open: Vec<Entry>,
    files: usize,
}

/// A folder stands for its files, and a file's own name may have wildcards.
fn included(pattern: &Path) -> Vec<PathBuf> {
    let pattern = if pattern.is_dir() { pattern.join("*") } else { pattern.into() };
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    if !name.contains(['*', '?']) {
        return vec![pattern];
    }
    let wildcard = WildMatch::new(&name);
    let fits = |name: &str| !name.starts_with('.') && wildcard.matches(name);
    let all = std::fs::read_dir(pattern.with_file_name("")).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(all.filter(|it| fits(&it.file_name().to_string_lossy())).map(|it| it.path()));
    found.retain(|path| path.is_file());
    found.sort();
    found
}

/// The lines with their numbers, without comments, and joined where they end in a backslash.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::new();
    let mut joined = String::new();
    let mut is_in_comment = false;
    for (number, line) in (1..).zip(text.lines()) {
        let line = match (line.split_once("/*"), line.rsplit_once("*/")) {
            (_, Some((_, after))) if is_in_comment => {
                is_in_comment = false;
                after.to_owned()
            }
            _ if is_in_comment => continue,
            (Some((before, rest)), Some((_, after))) if rest.contains("*/") => format!("{before}{after}"),
            (Some((before, _)), _) if before.trim().is_empty() => {
                is_in_comment = true;
                continue;
            }
            _ => line.to_owned(),
        };
        joined += line.replace("\\#", "\0").split('#').next().unwrap_or("").trim();
        if joined.ends_with('\\') {
            joined.pop();
        } else if !joined.is_empty() {
            lines.push((number, std::mem::take(&mut joined).replace('\0', "#")));
        }
    }
    lines
}

impl Parser {
    fn add(&mut self, entry: Entry) {
        let siblings = self.open.last_mut().and_then(|entry| entry.block.as_mut()).unwrap_or(&mut self.top);
        // tgt-admin merges blocks of one name.
        let mut namesakes = siblings.iter_mut().filter(|it| (&it.key, &it.value) == (&entry.key, &entry.value));
        match (namesakes.find_map(|it| it.block.as_mut()), entry) {
            (Some(same), Entry { block: Some(more), .. }) => same.extend(more),
            (_, entry) => siblings.push(entry),
        }
    }

    fn read(&mut self, text: &str, file: &Path, depth: usize) -> Result<(), String> {
        for (number, line) in logical_lines(text) {
            let wrong = |what: &str| format!("{}, line {number}: {what}", printable_path(file));
            match line.strip_prefix('<').map(|tag| tag.strip_suffix('>').map(str::trim)) {
                Some(None) => return Err(wrong("this has no `>`; put each <block> on a line of its own")),
                // Any end closes the block, whatever it is called.
                Some(Some(tag)) if tag.starts_with('/') => {
                    let block = self.open.pop().ok_or_else(|| wrong("this ends no block; check the nesting"))?;
                    self.add(block);
                }
                Some(Some(_)) if self.open.len() == MAX_DEPTH => {
                    return Err(wrong("blocks nest too deep; check their ends"));
                }
                Some(Some(tag)) => self.open.push(Entry::new(tag, Some(Vec::new()))),
                None => match Entry::new(&line, None) {
                    Entry { key, value, .. } if key.eq_ignore_ascii_case("include") => {
                        let folder = std::path::absolute(file).unwrap_or_default().with_file_name("");
                        for path in included(&folder.join(value)) {
                            self.files += 1;
                            if depth == MAX_DEPTH || self.files > MAX_FILES {
                                return Err(wrong("there are too many includes; check that none includes itself"));
                            }
                            self.read(&read_text(&path)?, &path, depth + 1)?;
                        }
                    }
                    other => self.add(other),
                },
            }
        }
        Ok(())
    }
}
