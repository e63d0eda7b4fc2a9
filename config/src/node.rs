//! The unchecked document, and typed access to it with errors that say where.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::rc::Rc;

use super::error::{Place, nearest, quoted, shortened};
use super::{ConfigError, Result};

pub(super) struct Node {
    /// The items of a list share its key.
    key: Rc<str>,
    place: Place,
    value: Value,
}

pub(super) enum Value {
    Text(String),
    /// In decimal digits, so that `512` and `"512"` are read by the same code.
    Number(String),
    /// From the command line, where a path need not be UTF-8.
    Path(PathBuf),
    List(Vec<Node>),
    Table(Vec<Node>),
}

impl Node {
    pub fn new(key: impl Into<Rc<str>>, place: Place, value: Value) -> Self {
        Self { key: key.into(), place, value }
    }

    pub fn flag(key: &str, flag: &'static str, text: &str) -> Self {
        Self::new(key, Place::Flag(flag), Value::Text(text.to_owned()))
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    pub fn is_flag(&self) -> bool {
        matches!(self.place, Place::Flag(_))
    }

    /// Picks the wording of a fix to suit how this value was given.
    pub fn wording<'a>(&self, in_file: &'a str, as_flag: &'a str) -> &'a str {
        if self.is_flag() { as_flag } else { in_file }
    }

    /// An error about this value, which names its key or its flag.
    pub fn error(&self, message: impl Display) -> ConfigError {
        if self.is_flag() {
            return self.key_error(message);
        }
        self.key_error(format!("{}: {message}", shortened(&self.key)))
    }

    /// An error whose message names the key itself.
    pub fn key_error(&self, message: impl Display) -> ConfigError {
        ConfigError::new(self.place, message.to_string())
    }

    /// A single value, without the spaces around it.
    pub fn text(&self) -> Result<&str> {
        self.untrimmed_text().map(str::trim)
    }

    pub fn untrimmed_text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) | Value::Number(text) => Ok(text),
            _ => Err(self.error("this takes a single value, not a list or a table; write it as \"value\"")),
        }
    }

    /// Reads a single value with a parser whose error continues the sentence that the quoted value starts.
    pub fn parse<T, E: Display>(&self, parser: impl FnOnce(&str) -> std::result::Result<T, E>) -> Result<T> {
        let text = self.text()?;
        parser(text).map_err(|problem| self.error(format!("{} {problem}", quoted(text))))
    }

    pub fn integer<T: TryFrom<u64> + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Result<T> {
        self.parse(|text| {
            let number = text.parse::<u64>().ok().and_then(|number| T::try_from(number).ok());
            number.filter(|number| range.contains(number)).ok_or_else(|| {
                format!("is not allowed; write a whole number from {} to {}", range.start(), range.end())
            })
        })
    }

    pub fn boolean(&self) -> Result<bool> {
        self.parse(|text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("is not allowed; write true or false"),
        })
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        self.parse(|text| {
            let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            found.map(|&(_, choice)| choice).ok_or_else(|| {
                let words: Vec<_> = choices.iter().map(|(word, _)| quoted(word)).collect();
                format!("is not allowed; write {}", words.join(" or "))
            })
        })
    }

    /// The items of a list. A single value is a list of one.
    pub fn items(&self) -> Result<&[Node]> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Table(_) => Err(self.error("this takes a list, not a table; write it as [\"a\", \"b\"]")),
            _ => Ok(std::slice::from_ref(self)),
        }
    }

    /// The entries of a table whose keys the user chooses.
    pub fn entries(&self) -> Result<&[Node]> {
        match &self.value {
            Value::Table(entries) => Ok(entries),
            _ => Err(self.error("this takes a table; give it a [header] of its own, or write { key = \"value\" }")),
        }
    }

    /// The entries of a table that may hold only the `known` keys.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>> {
        let entries = self.entries()?;
        match entries.iter().find(|entry| !known.contains(&entry.key())) {
            Some(unknown) => Err(unknown.unknown_key(known)),
            None => Ok(Fields(entries)),
        }
    }

    fn unknown_key(&self, known: &[&str]) -> ConfigError {
        let key = quoted(self.key());
        let nearest = quoted(nearest(self.key(), known.iter().copied()).unwrap_or_default());
        self.key_error(match self.key() {
            // TOML files a key under the last header above it, which is easy to overlook.
            "version" | "node" | "listen" => {
                format!("unknown key {key} in this table; move it above the first [header], or use {nearest}")
            }
            _ => format!("unknown key {key}; the nearest known key is {nearest} (here: {})", known.join(", ")),
        })
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Fields<'a>(&'a [Node]);

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.0.iter().find(|entry| entry.key() == key)
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.read(key, Node::boolean)?.unwrap_or(false))
    }

    pub fn read<T>(&self, key: &str, reader: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(reader).transpose()
    }
}
