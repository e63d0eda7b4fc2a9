//! Secrets and keys. None of them has `Debug`, so that none can reach a log.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// For CHAP.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub user: String,
    pub secret: String,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Account {
    pub host: Credential,
    /// What we answer with, if the host challenges us.
    pub target: Option<Credential>,
}

/// For DH-HMAC-CHAP.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub secret: Vec<u8>,
    /// The identifier of the hash that binds it to its owner's NQN: 1 to 3, for SHA-256, SHA-384 and SHA-512.
    pub transform: Option<u8>,
}

impl Key {
    /// As `nvme gen-dhchap-key` writes it.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_after(text, "DHHC-1:")
    }

    /// NVMe writes all its keys in this way: a prefix, the hash, and the secret and its checksum in Base64.
    fn parse_after(text: &str, prefix: &str) -> Option<Self> {
        let (transform, digits) = text.strip_prefix(prefix)?.strip_suffix(':')?.split_once(':')?;
        let transform =
            if transform == "00" { None } else { Some(transform.parse().ok().filter(|id| (1..=3).contains(id))?) };
        let bytes = STANDARD.decode(digits).ok()?;
        let (secret, checksum) = bytes.split_last_chunk()?;
        let is_whole = matches!(secret.len(), 32 | 48 | 64) && crc32fast::hash(secret) == u32::from_le_bytes(*checksum);
        is_whole.then(|| Self { secret: secret.into(), transform })
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Keys {
    pub host: Key,
    /// What we answer with, if the host challenges us.
    pub target: Option<Key>,
}

/// A configured key of NVMe/TCP. Its 32 or 48 bytes choose between SHA-256 and SHA-384.
#[derive(Clone, PartialEq, Eq)]
pub struct TlsKey(Key);

impl TlsKey {
    /// As `nvme gen-tls-key` writes it.
    pub fn parse(text: &str) -> Option<Self> {
        let key = Key::parse_after(text, "NVMeTLSkey-1:")?;
        matches!((key.secret.len(), key.transform), (32, None | Some(1)) | (48, None | Some(2))).then_some(Self(key))
    }

    pub fn secret(&self) -> &[u8] {
        &self.0.secret
    }

    /// Whether it is first bound to its host's NQN.
    pub fn is_transformed(&self) -> bool {
        self.0.transform.is_some()
    }
}
