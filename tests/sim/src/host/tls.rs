//! A host's end of TLS. It is the target's own code, so other clients must show that the records are right.

use tiderace_settings::TlsKey;
use tiderace_tls::{Handshake, Identity, Records};

use super::Result;

/// Every simulated host has this one.
pub const TLS_KEY: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

pub(super) enum Tls {
    /// With what is to be sent once the handshake is over.
    Opening(Box<Handshake>, Vec<u8>),
    Open(Box<Records>),
    /// The target closes the connection.
    Refused,
}

impl Tls {
    pub fn new(host: &str, subsystem: &str) -> Self {
        let key = TlsKey::parse(TLS_KEY).expect("it is a key");
        let identity = Identity::new(&key, host, subsystem).expect("the names are short");
        Self::Opening(Handshake::client(identity, key).expect("OpenSSL works").into(), Vec::new())
    }

    /// Gives what to write to the socket.
    pub fn send(&mut self, plaintext: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            Self::Opening(handshake, waiting) => {
                waiting.extend(plaintext);
                out = handshake.take_output();
            }
            Self::Open(records) => records.seal_into(plaintext, &mut out),
            Self::Refused => {}
        }
        out
    }

    /// Appends the plaintext to `into`, and gives what to write to the socket.
    pub fn receive(&mut self, mut bytes: &[u8], into: &mut Vec<u8>) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        while !bytes.is_empty() {
            match self {
                Self::Opening(handshake, waiting) => {
                    let part = bytes.split_off(..handshake.wanted().min(bytes.len())).unwrap_or_default();
                    handshake.receive(part).map_err(|failure| format!("the target's handshake is {failure:?}"))?;
                    if handshake.wanted() > 0 {
                        continue;
                    }
                    let outcome = handshake.advance(|_| Vec::new());
                    out.extend(handshake.take_output());
                    match outcome {
                        Ok(None) => {}
                        Ok(Some(established)) => {
                            let mut records = Records::new(established.secrets)?;
                            records.seal_into(waiting, &mut out);
                            *self = Self::Open(records.into());
                        }
                        Err(_) => *self = Self::Refused,
                    }
                }
                Self::Open(records) => {
                    let len = std::io::Read::read(&mut bytes, records.room())?;
                    records.received(len);
                    let start = into.len();
                    into.resize(start + len + tiderace_tls::MAX_PLAINTEXT_BYTES + 256, 0);
                    let read = records.read(&mut into[start..]).map_err(|error| format!("a record is {error:?}"))?;
                    into.truncate(start + read);
                }
                Self::Refused => break,
            }
        }
        Ok(out)
    }
}
