//! The syntax of `scst.conf`: lines of words, each of which may open a `{ block }`.

use std::path::Path;

use crate::text::{printable, printable_path};

/// The deepest is a LUN's, in a group of a driver's target.
const MAX_DEPTH: usize = 4;

#[derive(Default)]
pub(super) struct Stanza {
    /// Its key, and then its values.
    words: Vec<String>,
    pub inner: Vec<Stanza>,
}

impl Stanza {
    pub fn word(&self, index: usize) -> &str {
        self.words.get(index).map_or("", String::as_str)
    }

    /// Without the number that a repeated attribute may carry, as in `IncomingUser1`.
    pub fn key(&self) -> &str {
        self.word(0).trim_end_matches(|it: char| it.is_ascii_digit())
    }

    /// Its first value.
    pub fn name(&self) -> &str {
        self.word(1)
    }

    pub fn all(&self, key: &'static str) -> impl Iterator<Item = &Stanza> + Clone {
        self.inner.iter().filter(move |it| it.key() == key)
    }

    pub fn get(&self, key: &'static str) -> Option<&str> {
        self.all(key).last().map(Stanza::name)
    }

    /// As the kernel reads it: decimal, or hexadecimal after `0x`.
    pub fn number(&self, key: &'static str) -> Option<u64> {
        let text = self.get(key)?;
        text.strip_prefix("0x").map_or(text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
    }

    pub fn is_on(&self, key: &'static str) -> bool {
        self.get(key).is_some() && self.number(key) != Some(0)
    }

    /// The keys within it that are not among `known`, and are not switched off.
    pub fn other_keys<'a>(&'a self, known: &'a [&str]) -> impl Iterator<Item = &'a str> {
        self.inner.iter().filter(|it| it.name() != "0").map(Stanza::key).filter(|key| !known.contains(key))
    }

    /// As in scstadmin, a stanza that comes again replaces the first.
    fn add(&mut self, stanza: Stanza) {
        self.inner.retain(|it| it.words != stanza.words);
        self.inner.push(stanza);
    }
}

/// Takes the comment and the backslashes out. As in scstadmin, the character before a `#` goes with it.
fn uncommented(line: &str) -> String {
    let mut kept = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => kept.extend(characters.next()),
            '#' => {
                kept.pop();
                break;
            }
            _ => kept.push(character),
        }
    }
    kept
}

/// What is in quotes is one word.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    for (index, part) in text.split('"').enumerate() {
        if index % 2 == 1 {
            words.push(part.into());
        } else {
            words.extend(part.split_whitespace().map(str::to_owned));
        }
    }
    words
}

/// Gives the whole file as one stanza.
pub(super) fn parse(text: &str, file: &Path) -> Result<Stanza, String> {
    let mut current = Stanza::default();
    let mut outer = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let wrong = |what: &str| format!("{}, line {number}: {what}", printable_path(file));
        for part in uncommented(line).split_inclusive(['{', '}']) {
            let stanza = Stanza { words: words(part.trim_end_matches(['{', '}'])), inner: Vec::new() };
            // scstadmin passes over what the first two would say, so reading it could grant what SCST did not.
            match (part.chars().last(), stanza.words.is_empty()) {
                (Some('{'), true) => return Err(wrong("SCST ignores this block; move its { to the line above")),
                (Some('}'), false) => return Err(wrong("SCST ignores what stands before a }; give that its own line")),
                (Some('{'), false) if outer.len() == MAX_DEPTH => {
                    return Err(wrong("blocks nest too deep; check that each has its }"));
                }
                (Some('{'), false) => outer.push(std::mem::replace(&mut current, stanza)),
                (Some('}'), true) => {
                    let parent = outer.pop().ok_or_else(|| wrong("this } ends no block; check the nesting"))?;
                    let block = std::mem::replace(&mut current, parent);
                    current.add(block);
                }
                (_, false) => current.add(stanza),
                (_, true) => {}
            }
        }
    }
    if !outer.is_empty() {
        let block = current.words.join(" ");
        return Err(format!("{}: {} is never closed; add its }}", printable_path(file), printable(&block)));
    }
    Ok(current)
}
