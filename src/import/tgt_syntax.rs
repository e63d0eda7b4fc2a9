//! The syntax of tgt's `targets.conf`: lines of a key and a value, in `<blocks>`, with `include`.

use std::path::{Path, PathBuf};

use crate::config;
use crate::text::{printable, printable_path};

const MAX_FILES: usize = 4096;
/// Of blocks and of includes.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    /// `None` for a plain line.
    pub inner: Option<Vec<Entry>>,
}

pub(super) fn parse(text: &str, file: &Path) -> Result<Vec<Entry>, String> {
    let mut parser = Parser { open: vec![Entry { inner: Some(Vec::new()), ..Entry::default() }], files: 0 };
    parser.read(text, file, 0)?;
    match parser.open.pop() {
        Some(top) if parser.open.is_empty() => Ok(top.inner.unwrap_or_default()),
        last => Err(format!(
            "{}: a <{}> is never closed; add its end",
            printable_path(file),
            printable(&last.unwrap_or_default().key)
        )),
    }
}

struct Parser {
    /// The blocks that have begun, outermost first.
    open: Vec<Entry>,
    files: usize,
}

fn entry(line: &str, inner: Option<Vec<Entry>>) -> Entry {
    let (key, value) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
    let value = value.trim().trim_start_matches('=').trim();
    let value = value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value);
    Entry { key: key.into(), value: value.into(), inner }
}

/// A `*` may stand in the file's own name.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let name = pattern.file_name().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let Some((start, end)) = name.split_once('*') else { return vec![pattern.into()] };
    let all = std::fs::read_dir(pattern.parent().unwrap_or(pattern)).into_iter().flatten().flatten();
    let fits = |name: &str| !name.starts_with('.') && name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    let mut found = Vec::from_iter(all.filter(|it| fits(&it.file_name().to_string_lossy())).map(|it| it.path()));
    found.sort();
    found
}

impl Parser {
    fn add(&mut self, entry: Entry) {
        let siblings = self.open.last_mut().and_then(|block| block.inner.as_mut()).expect("the top is never closed");
        // tgt-admin merges blocks of one name.
        let same = siblings
            .iter_mut()
            .filter(|it| (&it.key, &it.value) == (&entry.key, &entry.value))
            .find_map(|it| it.inner.as_mut());
        match (same, entry) {
            (Some(same), Entry { inner: Some(more), .. }) => same.extend(more),
            (_, entry) => siblings.push(entry),
        }
    }

    fn read(&mut self, text: &str, file: &Path, depth: usize) -> Result<(), String> {
        let mut joined = String::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let wrong = |what: &str| format!("{}, line {number}: {what}", printable_path(file));
            joined += line.replace("\\#", "\0").split('#').next().unwrap_or("").trim();
            if joined.ends_with('\\') {
                joined.pop();
                continue;
            }
            let line = std::mem::take(&mut joined).replace('\0', "#");
            if line.split_whitespace().any(|word| word.starts_with("/*")) {
                return Err(wrong("a /* comment */ could hide access rules; write it with #"));
            }
            match line.strip_prefix('<').map(|tag| tag.strip_suffix('>').map(str::trim)) {
                Some(None) => return Err(wrong("this has no `>`; put each <block> on a line of its own")),
                Some(Some(tag)) if tag.starts_with('/') => {
                    let block = self.open.pop_if(|block| !block.key.is_empty() && block.key == tag[1..]);
                    self.add(block.ok_or_else(|| wrong("this ends no block that is open; check the nesting"))?);
                }
                Some(Some(_)) if self.open.len() > MAX_DEPTH => {
                    return Err(wrong("blocks nest too deep; check their ends"));
                }
                Some(Some(tag)) => self.open.push(entry(tag, Some(Vec::new()))),
                None if line.is_empty() => {}
                None => match entry(&line, None) {
                    Entry { key, value, .. } if key.eq_ignore_ascii_case("include") => {
                        for path in
                            matching(&std::path::absolute(file).unwrap_or_default().with_file_name("").join(value))
                        {
                            self.files += 1;
                            if depth == MAX_DEPTH || self.files > MAX_FILES {
                                return Err(wrong("there are too many includes; check that none includes itself"));
                            }
                            self.read(&config::read_text(&path).map_err(|error| error.to_string())?, &path, depth + 1)?;
                        }
                    }
                    other => self.add(other),
                },
            }
        }
        Ok(())
    }
}
