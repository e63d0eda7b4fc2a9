//! The secrets of a `[hosts]` table, and of `[discovery]`. No error here quotes a value.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};

use tiderace_settings::{Account, Credential};
use tiderace_settings::{Key, Keys, TlsKey};

use super::encoding::read_secret;
use super::node::{Fields, Node, Value};
use super::{Result, volumes};

pub(super) const KEYS: [&str; 12] = [
    "chap_user",
    "chap_secret",
    "chap_secret_file",
    "chap_target_user",
    "chap_target_secret",
    "chap_target_secret_file",
    "dhchap_key",
    "dhchap_key_file",
    "dhchap_target_key",
    "dhchap_target_key_file",
    "tls_key",
    "tls_key_file",
];
const MAX_BYTES: usize = 255;

#[derive(Clone, PartialEq, Eq)]
pub struct Secrets {
    /// Their table's name, in lower case.
    pub owner: String,
    pub chap: Option<Account>,
    pub dhchap: Option<Keys>,
    pub tls: Option<TlsKey>,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the secrets of {}", self.owner)
    }
}

/// Whether a config's text has a secret in it, and not just the name of a file with one.
pub fn holds_secret(text: &str) -> bool {
    super::toml::parse(text).is_ok_and(|document| is_in(&document))
}

pub(super) fn is_in(table: &Node) -> bool {
    let is_secret = |key: &str| KEYS.contains(&key) && !key.ends_with("_user") && !key.ends_with("_file");
    let Value::Table(entries) = table.value() else { return false };
    entries.iter().any(|entry| is_secret(entry.key()) || is_in(entry))
}

/// The files that a valid document takes secrets from.
pub(super) fn files_in(table: &Node, base_dir: &Path) -> Vec<PathBuf> {
    let files_of = |entry: &Node| match entry.value() {
        Value::Table(_) => files_in(entry, base_dir),
        _ if KEYS.contains(&entry.key()) && entry.key().ends_with("_file") => {
            Vec::from_iter(volumes::path(entry, base_dir))
        }
        _ => Vec::new(),
    };
    table.entries().unwrap_or_default().iter().flat_map(files_of).collect()
}

pub(super) struct Reader<'a> {
    base_dir: &'a Path,
    /// The CHAP secrets so far, each with whether it is ours.
    seen: HashSet<(String, bool)>,
}

fn checked(node: &Node, text: &str) -> Result<String> {
    if !(1..=MAX_BYTES).contains(&text.len()) || text.contains(char::is_control) || text.trim() != text {
        return Err(node
            .error(format!("this is not usable; give one line of 1 to {MAX_BYTES} bytes, with no space at its ends")));
    }
    Ok(text.into())
}

impl<'a> Reader<'a> {
    pub fn new(base_dir: &'a Path) -> Self {
        Self { base_dir, seen: HashSet::new() }
    }

    /// From the key itself, or from the file that its twin names.
    fn secret<'n>(&self, fields: Fields<'n>, key: &str) -> Result<Option<(&'n Node, String)>> {
        let (node, text) = match (fields.get(key), fields.get(&format!("{key}_file"))) {
            (None, None) => return Ok(None),
            (Some(_), Some(node)) => return Err(node.error(format!("{key} is given too; keep one of the two"))),
            (Some(node), None) => (node, node.untrimmed_text()?.to_owned()),
            (None, Some(node)) => {
                let path = volumes::path(node, self.base_dir)?;
                // Opening a pipe would wait for ever.
                let not_a_file = || path.metadata().err().unwrap_or_else(|| std::io::Error::other("it is not a file"));
                let read = if path.is_file() { read_secret(&path) } else { Err(not_a_file()) };
                let text = read.map_err(|error| {
                    node.error(format!("cannot read it: {error}; name a text file that the target may read"))
                })?;
                (node, text)
            }
        };
        Ok(Some((node, checked(node, &text)?)))
    }

    fn credential(&mut self, fields: Fields, is_ours: bool) -> Result<Option<Credential>> {
        let [user, secret] =
            if is_ours { ["chap_target_user", "chap_target_secret"] } else { ["chap_user", "chap_secret"] };
        match (fields.get(user), self.secret(fields, secret)?) {
            (None, None) => Ok(None),
            (Some(node), None) | (None, Some((node, _))) => {
                Err(node.error(format!("{user} and {secret} go together; give both")))
            }
            // RFC 7143, 9.2.1.
            (_, Some((node, secret))) if self.seen.contains(&(secret.clone(), !is_ours)) => Err(node.error(
                "a secret for both directions would let a host have us answer our own challenge; choose another",
            )),
            (Some(node), Some((_, secret))) => {
                self.seen.insert((secret.clone(), is_ours));
                Ok(Some(Credential { user: checked(node, node.text()?)?, secret }))
            }
        }
    }

    fn key(&self, fields: Fields, name: &str) -> Result<Option<Key>> {
        let parse = |(node, text): (&Node, String)| {
            Key::parse(&text).ok_or_else(|| {
                node.error("this is no whole key; copy all that `nvme gen-dhchap-key` prints, to its last colon")
            })
        };
        self.secret(fields, name)?.map(parse).transpose()
    }

    fn tls_key(&self, fields: Fields) -> Result<Option<TlsKey>> {
        let parse = |(node, text): (&Node, String)| {
            TlsKey::parse(&text).ok_or_else(|| {
                node.error("this is no whole key; copy all that `nvme gen-tls-key` prints, to its last colon")
            })
        };
        self.secret(fields, "tls_key")?.map(parse).transpose()
    }

    pub fn read_discovery(&mut self, table: &Node) -> Result<Option<Secrets>> {
        let fields = table.fields(&KEYS)?;
        match fields.get("tls_key").or(fields.get("tls_key_file")) {
            Some(node) => Err(node.error("a host discovers with its own TLS key; move this to its [hosts] table")),
            None => self.read(table, fields),
        }
    }

    pub fn read(&mut self, table: &Node, fields: Fields) -> Result<Option<Secrets>> {
        let chap = self.credential(fields, false)?;
        let our_chap = self.credential(fields, true)?;
        let key = self.key(fields, "dhchap_key")?;
        let our_key = self.key(fields, "dhchap_target_key")?;
        if (chap.is_none() && our_chap.is_some()) || (key.is_none() && our_key.is_some()) {
            return Err(
                table.error("the target authenticates only to a host that has done so; add the host's own secret")
            );
        }
        let chap = chap.map(|host| Account { host, target: our_chap });
        let dhchap = key.map(|host| Keys { host, target: our_key });
        let tls = self.tls_key(fields)?;
        Ok((chap.is_some() || dhchap.is_some() || tls.is_some()).then(|| Secrets {
            owner: table.key().to_ascii_lowercase(),
            chap,
            dhchap,
            tls,
        }))
    }
}
