//! From a configured key to the pre-shared key of one host and one subsystem (NVMe/TCP 1.1, 3.6.1.3 and 3.6.1.4).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use tiderace_settings::{MAX_NAME_BYTES, TlsKey};

use crate::Suite;

/// Who a host says that it is, and what it wants, as it names its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub suite: Suite,
    pub host: String,
    pub subsystem: String,
    /// Version 1 has this fingerprint of the key, and version 0 has none.
    digest: Option<String>,
}

#[derive(Clone, Copy)]
enum Derivation {
    Standard,
    /// libnvme before 1.16 leaves the lengths out of each label, and has the first in the wrong byte order.
    OldLibnvme,
}

impl Derivation {
    fn derive(self, suite: Suite, key: &[u8], label: &str, context: &str) -> Vec<u8> {
        let secret = suite.hmac(&[], key);
        let mut derived = vec![0; key.len()];
        match self {
            Self::Standard => suite.expand_label(&secret, label, context.as_bytes(), &mut derived),
            Self::OldLibnvme => {
                let length = &key.len().to_le_bytes()[..2];
                suite.expand(&secret, &[length, label.as_bytes(), context.as_bytes()], &mut derived);
            }
        }
        derived
    }
}

impl Identity {
    /// Of version 0, which every target knows. `None` if the names have a space, or are too long for it together.
    pub fn new(key: &TlsKey, host: &str, subsystem: &str) -> Option<Self> {
        let identity =
            Self { suite: Suite::of(key.secret())?, host: host.into(), subsystem: subsystem.into(), digest: None };
        Self::parse(identity.text().as_bytes()).filter(|parsed| *parsed == identity)
    }

    /// Only a retained key's: a generated one (`G`) would come of DH-HMAC-CHAP on an earlier connection.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let words: Vec<&str> = str::from_utf8(bytes).ok()?.splitn(5, ' ').collect();
        let (kind, host, subsystem, digest) = match words[..] {
            // All of it goes into a label.
            [kind, host, subsystem] if bytes.len() <= u8::MAX.into() => (kind, host, subsystem, None),
            [kind, host, subsystem, digest] => (kind, host, subsystem, Some(digest.to_owned())),
            _ => return None,
        };
        if ![host, subsystem].iter().all(|name| (1..=MAX_NAME_BYTES).contains(&name.len())) {
            return None;
        }
        let suite = Suite::ALL.into_iter().find(|&suite| kind == first_word(digest.is_some(), suite))?;
        Some(Self { suite, host: host.into(), subsystem: subsystem.into(), digest })
    }

    pub(crate) fn text(&self) -> String {
        let names = format!("{} {} {}", first_word(self.digest.is_some(), self.suite), self.host, self.subsystem);
        match &self.digest {
            Some(digest) => format!("{names} {digest}"),
            None => names,
        }
    }

    /// What a host of this identity may have made of the key, the standard's way first. None if it has another key.
    pub(crate) fn pre_shared_keys(&self, key: &TlsKey) -> Vec<Vec<u8>> {
        let ways = [Derivation::Standard, Derivation::OldLibnvme];
        ways.into_iter().filter_map(|way| self.pre_shared_key(key, way)).collect()
    }

    fn pre_shared_key(&self, key: &TlsKey, way: Derivation) -> Option<Vec<u8>> {
        let suite = Suite::of(key.secret()).filter(|&suite| suite == self.suite)?;
        let retained = if key.is_transformed() {
            way.derive(suite, key.secret(), "tls13 HostNQN", &self.host)
        } else {
            key.secret().to_vec()
        };
        let context = match &self.digest {
            None => self.text(),
            Some(theirs) => {
                let text = format!("{} {} NVMe-over-Fabrics", self.host, self.subsystem);
                let ours = STANDARD.encode(suite.hmac(&retained, text.as_bytes()));
                if !bool::from(ours.as_bytes().ct_eq(theirs.as_bytes())) {
                    return None;
                }
                format!("{:02} {ours}", suite.number())
            }
        };
        Some(way.derive(suite, &retained, "tls13 nvme-tls-psk", &context))
    }
}

fn first_word(has_digest: bool, suite: Suite) -> String {
    format!("NVMe{}R{:02}", u8::from(has_digest), suite.number())
}
