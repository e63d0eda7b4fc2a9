//! Names: those that tables go by within a config, and those that hosts and targets go by on the wire.

use std::collections::{HashMap, HashSet};

use tiderace_bdev::Party;
use tiderace_nvme::Nameplate;
use tiderace_srp::PortId;
use uuid::Uuid;

use super::Result;
use super::error::{nearest, quoted};
use super::node::Node;

const MAX_LABEL_BYTES: usize = 64;

/// The entries of `[ports]`, `[hosts]`, `[volumes]` or `[targets]`, once their number and names are checked.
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

fn is_label(text: &str, marks: &[u8]) -> bool {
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
        let kind = self.kind;
        reference.parse(|name| {
            self.position(name).ok_or_else(|| match self.nearest(name) {
                Some(nearest) => format!("is not a {kind}; the nearest is \"{nearest}\", or add it under [{kind}s]"),
                None => format!("is not a {kind}; add it under [{kind}s]"),
            })
        })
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

pub(super) fn default_iqn(node: &str, target: &str) -> String {
    format!("iqn.2026-12.local.{node}:{target}").to_ascii_lowercase()
}

pub(super) fn default_nqn(node: &str, target: &str) -> String {
    default_iqn(node, target).replacen("iqn.", "nqn.", 1)
}

/// The serial is twenty hexadecimal digits of a name-based UUID. Hosts store it, so this rule never changes.
pub fn default_nameplate(nqn: &str) -> Nameplate {
    let serial = format!("{:020x}", Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_bytes()).as_u128() >> 48);
    Nameplate { serial, model: "Tiderace".into() }
}

/// One of our own. Letter case counts in it, so it is kept as typed.
pub(super) fn subsystem_name(text: &str) -> std::result::Result<String, String> {
    wire_name(text)?;
    let has_date =
        |rest: &str| rest.split_once('.').is_some_and(|(date, name)| is_year_and_month(date) && !name.is_empty());
    if !text.strip_prefix("nqn.").is_some_and(has_date) || text == tiderace_nvme::DISCOVERY_NQN {
        return Err("is not an NVMe subsystem's name; write one such as nqn.2026-12.com.example:disk0".into());
    }
    match text.chars().find(|&character| !character.is_ascii_alphanumeric() && !"-.:_".contains(character)) {
        Some(character) => Err(format!("holds '{character}'; use only ASCII letters, digits, '-', '.', '_' and ':'")),
        None => Ok(text.into()),
    }
}

/// A name-based UUID. Hosts store it, so this rule never changes.
///
/// Its variant bits keep the GUID from starting like those for which Linux turns on other vendors' workarounds.
pub(super) fn srp_id(iqn: &str) -> PortId {
    PortId(Uuid::new_v5(&Uuid::NAMESPACE_URL, iqn.as_bytes()).as_u128())
}

/// One of our own names, held to the letter of RFC 7143, section 4.2.7, so that every initiator takes it.
pub(super) fn target_name(text: &str) -> std::result::Result<String, String> {
    let name = wire_name(text)?;
    if !is_iscsi_name(&name) {
        return Err("is not an iSCSI name; write one such as iqn.2026-12.com.example:disk0".into());
    }
    match name.chars().find(|&character| !character.is_ascii_alphanumeric() && !"-.:".contains(character)) {
        Some(character) => Err(format!("holds '{character}'; use only ASCII letters, digits, '-', '.' and ':'")),
        None => Ok(name),
    }
}

/// Whether the text is meant as a host's name, valid or not.
pub(super) fn has_initiator_prefix(text: &str) -> bool {
    text.get(..4).is_some_and(|start| {
        ["iqn.", "eui.", "naa.", "nqn.", "srp:"].iter().any(|prefix| prefix.eq_ignore_ascii_case(start))
    })
}

/// A host's name. Real initiators stray from the standard, so only what cannot have been meant is refused.
pub(super) fn initiator_name(text: &str) -> std::result::Result<String, String> {
    let name = wire_name(text)?;
    if !has_initiator_prefix(&name) || name.len() == "iqn.".len() {
        return Err("is not a host's name; write it in full, starting with iqn., eui., naa., nqn. or srp:".into());
    }
    if name
        .contains(|character: char| character.is_whitespace() || character.is_control() || ",;*?".contains(character))
    {
        return Err("is not one exact name; give each name in full, as an entry of its own".into());
    }
    name.strip_prefix("srp:").map_or(Ok(name.clone()), srp_name)
}

/// Takes the digits as sysfs and other targets show them, too.
fn srp_name(id: &str) -> std::result::Result<String, String> {
    let digits = id.strip_prefix("0x").unwrap_or(id).replace(':', "");
    if digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(format!("srp:{digits}"));
    }
    Err("is not an SRP port id; write 32 hexadecimal digits after srp:, as the log shows for a refused host".into())
}

fn wire_name(text: &str) -> std::result::Result<String, String> {
    if text.len() > Party::MAX_NAME_BYTES {
        return Err(format!("is {} bytes long; shorten it to {}", text.len(), Party::MAX_NAME_BYTES));
    }
    Ok(text.to_ascii_lowercase())
}

fn is_iscsi_name(name: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    match name.split_once('.') {
        Some(("eui", digits)) => digits.len() == 16 && is_hex(digits),
        Some(("naa", digits)) => matches!(digits.len(), 16 | 32) && is_hex(digits),
        Some(("iqn", rest)) => rest.split_once('.').is_some_and(|(date, authority)| {
            is_year_and_month(date) && authority.starts_with(|first: char| first.is_ascii_alphanumeric())
        }),
        _ => false,
    }
}

fn is_year_and_month(date: &str) -> bool {
    date.split_once('-').is_some_and(|(year, month)| {
        year.len() == 4 && month.len() == 2 && year.parse::<u16>().is_ok() && matches!(month.parse(), Ok(1..=12u8))
    })
}
