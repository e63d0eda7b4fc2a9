//! The TLS of a connection whose handshake is over.

use serde::{Deserialize, Serialize};

use super::Bytes;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The NQNs of its key's identity.
    pub host: String,
    pub subsystem: String,
    /// The hosts of the config that had that key.
    pub owners: Vec<String>,
    pub cipher: String,
    /// `None` if the kernel makes the records, whose state then goes with the socket.
    pub records: Option<TlsRecords>,
}

/// Its secrets must not reach a log.
impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cipher)
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TlsRecords {
    pub sending: TlsSecret,
    pub receiving: TlsSecret,
    /// Taken from the socket, and not decrypted. It starts with a record, and comes after the connection's `unread`.
    pub ciphertext: Bytes,
    /// The host has asked for a KeyUpdate.
    pub owes_key_update: bool,
    /// An alert or a bad record has come, so nothing follows `unread`.
    pub has_ended: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSecret {
    /// The traffic secret of RFC 8446, 7.1.
    pub secret: Bytes,
    /// The number of the next record.
    pub sequence: u64,
}
