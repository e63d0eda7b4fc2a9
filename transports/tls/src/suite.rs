//! The two cipher suites of NVMe/TCP, and the keys that come of their secrets.

use hkdf::Hkdf;
use sha2::{Sha256, Sha384};

pub(crate) const IV_BYTES: usize = 12;
pub(crate) const MAX_KEY_BYTES: usize = 32;
pub(crate) const MAX_HASH_BYTES: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Aes128Sha256,
    Aes256Sha384,
}

impl Suite {
    pub(crate) const ALL: [Self; 2] = [Self::Aes128Sha256, Self::Aes256Sha384];

    pub fn name(self) -> &'static str {
        match self {
            Self::Aes128Sha256 => "TLS_AES_128_GCM_SHA256",
            Self::Aes256Sha384 => "TLS_AES_256_GCM_SHA384",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|suite| suite.name() == name)
    }

    /// Every key and secret is as long as its suite's hash.
    pub(crate) fn of(secret: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|suite| suite.hash_bytes() == secret.len())
    }

    /// In an NVMe identity, and as the second byte of TLS's own number for it.
    pub(crate) fn number(self) -> u8 {
        match self {
            Self::Aes128Sha256 => 1,
            Self::Aes256Sha384 => 2,
        }
    }

    pub(crate) fn hash_bytes(self) -> usize {
        match self {
            Self::Aes128Sha256 => 32,
            Self::Aes256Sha384 => MAX_HASH_BYTES,
        }
    }

    pub(crate) fn key_bytes(self) -> usize {
        match self {
            Self::Aes128Sha256 => 16,
            Self::Aes256Sha384 => MAX_KEY_BYTES,
        }
    }

    /// This is also HKDF-Extract, with the salt for a key.
    pub(crate) fn hmac(self, key: &[u8], text: &[u8]) -> Vec<u8> {
        match self {
            Self::Aes128Sha256 => Hkdf::<Sha256>::extract(Some(key), text).0.to_vec(),
            Self::Aes256Sha384 => Hkdf::<Sha384>::extract(Some(key), text).0.to_vec(),
        }
    }

    /// HKDF-Expand. `secret` is as long as the hash, and `out` no longer.
    pub(crate) fn expand(self, secret: &[u8], info: &[&[u8]], out: &mut [u8]) {
        let expanded = match self {
            Self::Aes128Sha256 => Hkdf::<Sha256>::from_prk(secret).map(|hkdf| hkdf.expand_multi_info(info, out)),
            Self::Aes256Sha384 => Hkdf::<Sha384>::from_prk(secret).map(|hkdf| hkdf.expand_multi_info(info, out)),
        };
        assert!(matches!(expanded, Ok(Ok(()))), "the lengths are those of the suite");
    }

    /// HKDF-Expand-Label (RFC 8446, 7.1). `label` has its prefix, and `context` has at most 255 bytes.
    pub(crate) fn expand_label(self, secret: &[u8], label: &str, context: &[u8], out: &mut [u8]) {
        let length = |bytes: &[u8]| u8::try_from(bytes.len()).expect("the caller has checked the lengths");
        let label = label.as_bytes();
        self.expand(secret, &[&[0, length(out), length(label)], label, &[length(context)], context], out);
    }
}

/// What protects one direction of a connection. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub(crate) struct TrafficSecret {
    pub suite: Suite,
    bytes: [u8; MAX_HASH_BYTES],
    /// The number of the next record.
    pub sequence: u64,
}

impl TrafficSecret {
    pub fn new(secret: &[u8], sequence: u64) -> Option<Self> {
        let suite = Suite::of(secret)?;
        let mut bytes = [0; MAX_HASH_BYTES];
        bytes[..secret.len()].copy_from_slice(secret);
        Some(Self { suite, bytes, sequence })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.suite.hash_bytes()]
    }

    /// RFC 8446, 7.3. The key is the start of its array.
    pub fn key_and_iv(&self) -> ([u8; MAX_KEY_BYTES], [u8; IV_BYTES]) {
        let mut key = [0; MAX_KEY_BYTES];
        let mut iv = [0; IV_BYTES];
        self.suite.expand_label(self.bytes(), "tls13 key", &[], &mut key[..self.suite.key_bytes()]);
        self.suite.expand_label(self.bytes(), "tls13 iv", &[], &mut iv);
        (key, iv)
    }

    /// What a KeyUpdate leads to (RFC 8446, 7.2).
    pub fn next(&self) -> Self {
        let mut bytes = [0; MAX_HASH_BYTES];
        self.suite.expand_label(self.bytes(), "tls13 traffic upd", &[], &mut bytes[..self.suite.hash_bytes()]);
        Self { suite: self.suite, bytes, sequence: 0 }
    }
}

/// The outcome of a handshake. It cannot be cloned, since no two senders may count records under one secret.
pub struct Secrets {
    pub(crate) sending: TrafficSecret,
    pub(crate) receiving: TrafficSecret,
}
