//! The names that tables go by within a config.

use std::collections::{HashMap, HashSet};

use super::Result;
use super::error::{nearest, quoted};
use super::node::Node;

pub(super) const MAX_LABEL_BYTES: usize = 64;

/// The entries of `[ports]`, `[hosts]`, `[pools]`, `[volumes]` or `[targets]`, once their number and names are checked.
pub(super) fn named_tables<'a>(section: Option<&'a Node>, kind: &str, limit: usize) -> Result<&'a [Node]> {
    let tables = section.map(Node::entries).transpose()?.unwrap_or_default();
    if let Some(extra) = tables.get(limit) {
        return Err(extra.error(format!("too many {kind}s; keep at most {limit}")));
    }
    let mut seen = HashSet::new();
    for table in tables {
        let name = table.key();
        if !is_label(name, b"-._") {
            return Err(table.key_error(format!(
                "{} is not a valid {kind} name; use 1 to {MAX_LABEL_BYTES} ASCII letters, digits, '-', '.' and '_'",
                quoted(name)
            )));
        }
        if table.entries().is_err() {
            return Err(table.error(format!("each {kind} is a table; put its keys under [{kind}s.NAME]")));
        }
        if !seen.insert(name.to_ascii_lowercase()) {
            return Err(table.error(format!("another {kind} has this name but for letter case; rename one")));
        }
    }
    Ok(tables)
}

pub(super) fn is_label(text: &str, marks: &[u8]) -> bool {
    (1..=MAX_LABEL_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
}

/// Finds tables by name, in any letter case.
pub(super) struct Index<'a> {
    kind: &'static str,
    names: Vec<&'a str>,
    positions: HashMap<String, usize>,
}

impl<'a> Index<'a> {
    pub fn new(kind: &'static str, names: impl Iterator<Item = &'a str>) -> Self {
        let names: Vec<&str> = names.collect();
        let positions = names.iter().map(|name| name.to_ascii_lowercase()).zip(0..).collect();
        Self { kind, names, positions }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(&name.to_ascii_lowercase()).copied()
    }

    pub fn nearest(&self, name: &str) -> Option<&'a str> {
        nearest(name, self.names.iter().copied())
    }

    pub fn resolve(&self, reference: &Node) -> Result<usize> {
        reference.parse(|name| self.position(name).ok_or_else(|| self.why_unknown(name)))
    }

    pub fn resolve_key(&self, entry: &Node) -> Result<usize> {
        let name = entry.key();
        self.position(name).ok_or_else(|| entry.key_error(format!("{} {}", quoted(name), self.why_unknown(name))))
    }

    fn why_unknown(&self, name: &str) -> String {
        let kind = self.kind;
        match self.nearest(name) {
            Some(nearest) => format!("is not a {kind}; the nearest is \"{nearest}\", or add it under [{kind}s]"),
            None => format!("is not a {kind}; add it under [{kind}s]"),
        }
    }
}

pub(super) fn node(node: &Node) -> Result<String> {
    node.parse(|text| {
        if is_label(text, b"-.") && !text.split('.').any(str::is_empty) {
            return Ok(text.to_ascii_lowercase());
        }
        Err(format!("cannot be part of an iSCSI name; use 1 to {MAX_LABEL_BYTES} ASCII letters, digits, '-' and '.'"))
    })
}
