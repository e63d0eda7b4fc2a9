//! A handshake, without I/O.
//!
//! The caller [receives](Handshake::receive) until a record is whole, has it [acted on](Handshake::advance), and sends the
//! [output](Handshake::take_output), also after a failure. No byte behind the handshake is asked for, so the kernel can
//! take the socket over.

use tiderace_settings::TlsKey;

use crate::records::{HEADER_BYTES, MAX_RECORD_BYTES, content};
use crate::session::{PreSharedKey, Role, Session};
use crate::{Identity, Secrets};

/// For one ClientHello. Anyone can send one, and each try takes some tens of microseconds.
pub const MAX_KEYS_TRIED: usize = 8;
/// A handshake with a pre-shared key takes 2 KiB or so.
const MAX_BYTES: usize = 2 * MAX_RECORD_BYTES;
const MAX_RECORDS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    NotTls,
    TooLong,
    /// The client has named no key in NVMe's way.
    NoIdentity,
    /// There is no key for its name.
    NoKey(Identity),
    WrongKey(Identity),
    /// OpenSSL's reason.
    Other(&'static str),
}

pub struct Established {
    pub identity: Identity,
    /// The one that the peer has proven.
    pub key: TlsKey,
    pub secrets: Secrets,
}

enum Stage {
    /// A server that has no whole ClientHello yet, with the records so far.
    Hello(Vec<u8>),
    Keyed {
        session: Session,
        identity: Identity,
        key: TlsKey,
    },
}

pub struct Handshake {
    stage: Stage,
    /// As much of the next as has come.
    record: Vec<u8>,
    records: usize,
    bytes: usize,
    output: Vec<u8>,
}

fn keyed_session(role: Role, identity: &Identity, bytes: Vec<u8>) -> Result<Session, Failure> {
    let key = PreSharedKey { identity: identity.text(), suite: identity.suite, bytes };
    Session::new(role, Some(key)).map_err(Failure::Other)
}

impl Handshake {
    fn new(stage: Stage, output: Vec<u8>) -> Self {
        Self { stage, record: Vec::new(), records: 0, bytes: 0, output }
    }

    /// It does not call OpenSSL until a whole record has come.
    pub fn server() -> Self {
        Self::new(Stage::Hello(Vec::new()), Vec::new())
    }

    /// Its first output is ready.
    pub fn client(identity: Identity, key: TlsKey) -> Result<Self, Failure> {
        let standard = identity.pre_shared_keys(&key).into_iter().next();
        let standard = standard.ok_or_else(|| Failure::WrongKey(identity.clone()))?;
        let mut session = keyed_session(Role::Client, &identity, standard)?;
        session.advance(&[]).map_err(Failure::Other)?;
        let hello = session.take_output();
        Ok(Self::new(Stage::Keyed { session, identity, key }, hello))
    }

    /// How many bytes to receive next. With none, call [`Self::advance`].
    pub fn wanted(&self) -> usize {
        let length = match self.record[..] {
            [_, _, _, high, low, ..] => usize::from(u16::from_be_bytes([high, low])),
            _ => 0,
        };
        HEADER_BYTES + length - self.record.len()
    }

    /// Takes no more than is [wanted](Self::wanted).
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        assert!(bytes.len() <= self.wanted());
        self.record.extend_from_slice(bytes);
        self.bytes += bytes.len();
        if self.record.first().is_some_and(|kind| !(content::CHANGE_CIPHER_SPEC..=content::DATA).contains(kind)) {
            return Err(Failure::NotTls);
        }
        if self.bytes + self.wanted() > MAX_BYTES || self.records == MAX_RECORDS {
            return Err(Failure::TooLong);
        }
        Ok(())
    }

    /// This may take milliseconds. A server asks `keys_of` for those that a host of some name may have.
    pub fn advance(&mut self, keys_of: impl Fn(&str) -> Vec<TlsKey>) -> Result<Option<Established>, Failure> {
        let record = std::mem::take(&mut self.record);
        self.records += 1;
        match &mut self.stage {
            Stage::Hello(hello) => {
                hello.extend(record);
                let hello = std::mem::take(hello);
                self.stage = self.answer(hello, keys_of)?;
                Ok(None)
            }
            Stage::Keyed { session, identity, key } => {
                let outcome = session.advance(&record);
                self.output.extend(session.take_output());
                let established = |secrets| Established { identity: identity.clone(), key: key.clone(), secrets };
                Ok(outcome.map_err(Failure::Other)?.map(established))
            }
        }
    }

    /// OpenSSL takes one key for a handshake, and an identity may stand for several. So a session without a key first
    /// reads the identities, and then one for each key reads the same ClientHello, until one accepts it.
    fn answer(&mut self, hello: Vec<u8>, keys_of: impl Fn(&str) -> Vec<TlsKey>) -> Result<Stage, Failure> {
        let mut reader = Session::new(Role::Server, None).map_err(Failure::Other)?;
        let outcome = reader.advance(&hello);
        let answer = reader.take_output();
        if outcome.is_ok() && answer.is_empty() {
            return Ok(Stage::Hello(hello));
        }
        let offered = reader.offered();
        let Some(first) = offered.first() else {
            self.output = ALERT_HANDSHAKE_FAILURE.into();
            return Err(match outcome {
                Err(reason) if !reason.contains("signature algorithm") => Failure::Other(reason),
                // OpenSSL has gone on to look for a certificate.
                _ => Failure::NoIdentity,
            });
        };
        let mut failure = Failure::NoKey(first.clone());
        let candidates =
            offered.iter().flat_map(|identity| keys_of(&identity.host).into_iter().map(move |key| (identity, key)));
        for (identity, key) in candidates.take(MAX_KEYS_TRIED) {
            failure = Failure::WrongKey(identity.clone());
            for pre_shared in identity.pre_shared_keys(&key) {
                let mut session = keyed_session(Role::Server, identity, pre_shared)?;
                match session.advance(&hello) {
                    Ok(_) => {
                        self.output = session.take_output();
                        return Ok(Stage::Keyed { session, identity: identity.clone(), key });
                    }
                    Err(reason) if reason.contains("binder") => {}
                    Err(reason) => failure = Failure::Other(reason),
                }
            }
        }
        self.output = ALERT_HANDSHAKE_FAILURE.into();
        Err(failure)
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }
}

/// The one answer to every ClientHello that is refused, which does not say whether its name has a key.
const ALERT_HANDSHAKE_FAILURE: [u8; 7] = [content::ALERT, 3, 3, 0, 2, 2, 40];
