//! The records of TLS 1.3 after its handshake (RFC 8446, 5.2), for where the kernel does not make them.
//!
//! Nothing here allocates once [`Records`] is made.

use std::ops::Range;

use openssl::cipher::Cipher;
use openssl::cipher_ctx::CipherCtx;
use openssl::error::ErrorStack;
use tiderace_handover::{Bytes, TlsRecords, TlsSecret};

use crate::session::reason;
use crate::suite::{IV_BYTES, TrafficSecret};
use crate::{Secrets, Suite};

pub const HEADER_BYTES: usize = 5;
pub const MAX_PLAINTEXT_BYTES: usize = 16 << 10;
const TAG_BYTES: usize = 16;
/// Around the plaintext: the header, and behind it the true content type and the tag.
pub const OVERHEAD_BYTES: usize = HEADER_BYTES + 1 + TAG_BYTES;
pub(crate) const MAX_RECORD_BYTES: usize = HEADER_BYTES + MAX_PLAINTEXT_BYTES + 256;

/// The input buffer grows from the first to the second, so that an idle connection touches little memory.
const FIRST_INPUT_BYTES: usize = 2 << 10;
const INPUT_BYTES: usize = 4 * MAX_RECORD_BYTES;

pub(crate) mod content {
    pub const CHANGE_CIPHER_SPEC: u8 = 20;
    pub const ALERT: u8 = 21;
    pub const HANDSHAKE: u8 = 22;
    pub const DATA: u8 = 23;
}

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;
/// A KeyUpdate that asks for none in return.
const KEY_UPDATE_ANSWER: [u8; 5] = [KEY_UPDATE, 0, 0, 1, 0];
const HAS_KEY: &str = "AES-GCM cannot fail once its context has a key";

/// The end of what the peer sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordError {
    /// With an alert, which is how a peer says that it closes.
    Closed,
    /// It was not sent like this by the holder of the key.
    Forged,
    /// It holds something that has no place after the handshake.
    Unexpected,
}

/// One direction's cipher.
struct Direction {
    secret: TrafficSecret,
    iv: [u8; IV_BYTES],
    context: CipherCtx,
}

impl Direction {
    fn new(secret: TrafficSecret) -> Result<Self, ErrorStack> {
        let cipher = match secret.suite {
            Suite::Aes128Sha256 => Cipher::aes_128_gcm(),
            Suite::Aes256Sha384 => Cipher::aes_256_gcm(),
        };
        let (key, iv) = secret.key_and_iv();
        let mut context = CipherCtx::new()?;
        context.encrypt_init(Some(cipher), Some(&key[..secret.suite.key_bytes()]), None)?;
        Ok(Self { secret, iv, context })
    }

    #[cold]
    fn update_key(&mut self) {
        self.secret = self.secret.next();
        let (key, iv) = self.secret.key_and_iv();
        self.iv = iv;
        self.context.encrypt_init(None, Some(&key[..self.secret.suite.key_bytes()]), None).expect(HAS_KEY);
    }

    fn next_nonce(&mut self) -> [u8; IV_BYTES] {
        let mut nonce = self.iv;
        for (byte, part) in nonce.iter_mut().rev().zip(self.secret.sequence.to_le_bytes()) {
            *byte ^= part;
        }
        self.secret.sequence += 1;
        nonce
    }

    fn seal(&mut self, kind: u8, record: &mut [u8]) -> Result<(), ErrorStack> {
        let (header, rest) = record.split_at_mut(HEADER_BYTES);
        let [high, low] = u16::try_from(rest.len()).expect("the caller keeps to the limit").to_be_bytes();
        header.copy_from_slice(&[content::DATA, 3, 3, high, low]);
        let (body, tag) = rest.split_at_mut(rest.len() - TAG_BYTES);
        body[body.len() - 1] = kind;
        let nonce = self.next_nonce();
        self.context.encrypt_init(None, None, Some(&nonce))?;
        self.context.cipher_update(header, None)?;
        self.context.cipher_update_inplace(body, body.len())?;
        self.context.cipher_final(&mut [])?;
        self.context.tag(tag)
    }

    /// Gives the record's content type, and its plaintext, which starts behind the header.
    fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<(u8, &'a [u8]), RecordError> {
        let (header, rest) = record.split_at_mut(HEADER_BYTES);
        let (body, tag) = rest.split_last_chunk_mut::<TAG_BYTES>().ok_or(RecordError::Forged)?;
        let nonce = self.next_nonce();
        let mut decrypt = || {
            self.context.decrypt_init(None, None, Some(&nonce))?;
            self.context.set_tag(tag)?;
            self.context.cipher_update(header, None)?;
            self.context.cipher_update_inplace(body, body.len())?;
            self.context.cipher_final(&mut [])
        };
        decrypt().map_err(|_| RecordError::Forged)?;
        // Padding is zeroes.
        let len = body.iter().rposition(|&byte| byte != 0).filter(|&len| len <= MAX_PLAINTEXT_BYTES);
        len.map(|len| (body[len], &body[..len])).ok_or(RecordError::Unexpected)
    }

    fn save(&self) -> TlsSecret {
        TlsSecret { secret: Bytes(self.secret.bytes().into()), sequence: self.secret.sequence }
    }
}

pub struct Records {
    sending: Direction,
    receiving: Direction,
    /// Records are decrypted where they lie.
    input: Vec<u8>,
    /// In `input`: decrypted, and not yet read.
    plaintext: Range<usize>,
    /// In `input`, behind the plaintext.
    ciphertext: Range<usize>,
    owes_key_update: bool,
    error: Option<RecordError>,
}

impl Records {
    /// A record of any content, as no caller can send.
    #[cfg(test)]
    pub(crate) fn sealed(&mut self, inner: &[u8]) -> Vec<u8> {
        let mut record = [&[0; HEADER_BYTES], inner, &[0; TAG_BYTES]].concat();
        self.sending.seal(inner[inner.len() - 1], &mut record).unwrap();
        record
    }

    /// For what [`Self::key_update`] gives.
    pub const KEY_UPDATE_BYTES: usize = KEY_UPDATE_ANSWER.len() + OVERHEAD_BYTES;

    /// An error is OpenSSL's reason.
    pub fn new(Secrets { sending, receiving }: Secrets) -> Result<Self, &'static str> {
        let direction = |secret| Direction::new(secret).map_err(|errors| reason(&errors));
        let mut input = Vec::new();
        input.try_reserve_exact(INPUT_BYTES).map_err(|_| "out of memory")?;
        input.resize(FIRST_INPUT_BYTES, 0);
        Ok(Self {
            sending: direction(sending)?,
            receiving: direction(receiving)?,
            input,
            plaintext: 0..0,
            ciphertext: 0..0,
            owes_key_update: false,
            error: None,
        })
    }

    /// The record that must be sent before any that is sealed from now on, if the peer has asked for one.
    #[inline]
    pub fn key_update(&mut self) -> Option<[u8; Self::KEY_UPDATE_BYTES]> {
        if !std::mem::take(&mut self.owes_key_update) {
            return None;
        }
        let mut record = [0; Self::KEY_UPDATE_BYTES];
        record[HEADER_BYTES..][..KEY_UPDATE_ANSWER.len()].copy_from_slice(&KEY_UPDATE_ANSWER);
        self.sending.seal(content::HANDSHAKE, &mut record).expect(HAS_KEY);
        self.sending.update_key();
        Some(record)
    }

    /// Encrypts in place. `record` is [`OVERHEAD_BYTES`] longer than the plaintext, which starts at [`HEADER_BYTES`].
    #[inline]
    pub fn seal(&mut self, record: &mut [u8]) {
        assert!((OVERHEAD_BYTES..=OVERHEAD_BYTES + MAX_PLAINTEXT_BYTES).contains(&record.len()));
        self.sending.seal(content::DATA, record).expect(HAS_KEY);
    }

    /// Adds the records for these bytes to `out`.
    pub fn seal_into(&mut self, plaintext: &[u8], out: &mut Vec<u8>) {
        out.extend(self.key_update().iter().flatten());
        for part in plaintext.chunks(MAX_PLAINTEXT_BYTES) {
            let start = out.len();
            out.resize(start + HEADER_BYTES, 0);
            out.extend_from_slice(part);
            out.resize(start + part.len() + OVERHEAD_BYTES, 0);
            self.seal(&mut out[start..]);
        }
    }

    /// Fills the start of `room` with what has come, and says how much of it. An error comes after all that was before it.
    pub fn read(&mut self, room: &mut [u8]) -> Result<usize, RecordError> {
        let mut filled = 0;
        while filled < room.len() && self.has_plaintext() {
            let len = self.plaintext.len().min(room.len() - filled);
            room[filled..][..len].copy_from_slice(&self.input[self.plaintext.start..][..len]);
            self.plaintext.start += len;
            filled += len;
        }
        match self.error {
            Some(error) if filled == 0 => Err(error),
            _ => Ok(filled),
        }
    }

    /// Whether [`Self::read`] would give bytes or an error.
    pub fn is_readable(&mut self) -> bool {
        self.has_plaintext() || self.error.is_some()
    }

    /// Opens records until one has data.
    fn has_plaintext(&mut self) -> bool {
        while self.plaintext.is_empty() && self.error.is_none() {
            match self.open_next() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.error = Some(error),
            }
        }
        !self.plaintext.is_empty()
    }

    /// Says whether a whole record was there.
    fn open_next(&mut self) -> Result<bool, RecordError> {
        let start = self.ciphertext.start;
        let bytes = &mut self.input[self.ciphertext.clone()];
        let &mut [kind, _, _, high, low, ..] = bytes else { return Ok(false) };
        let len = HEADER_BYTES + usize::from(u16::from_be_bytes([high, low]));
        if kind != content::DATA || len > MAX_RECORD_BYTES {
            return Err(RecordError::Forged);
        }
        let Some(record) = bytes.get_mut(..len) else { return Ok(false) };
        self.ciphertext.start += len;
        match self.receiving.open(record)? {
            (content::DATA, data) => self.plaintext = start + HEADER_BYTES..start + HEADER_BYTES + data.len(),
            (content::ALERT, _) => return Err(RecordError::Closed),
            (content::HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, wants_one @ (0 | 1)]) => {
                self.receiving.update_key();
                self.owes_key_update |= wants_one == 1;
            }
            // Other targets send these to our client, which resumes nothing.
            (content::HANDSHAKE, [NEW_SESSION_TICKET, ..]) => {}
            _ => return Err(RecordError::Unexpected),
        }
        Ok(true)
    }

    /// Where to receive, once it [is not readable](Self::is_readable). [`Self::received`] must follow.
    pub fn room(&mut self) -> &mut [u8] {
        debug_assert!(self.plaintext.is_empty() && self.error.is_none());
        if self.ciphertext.end == self.input.len() {
            self.input.resize(INPUT_BYTES, 0);
        }
        self.input.copy_within(self.ciphertext.clone(), 0);
        self.ciphertext = 0..self.ciphertext.len();
        &mut self.input[self.ciphertext.end..]
    }

    pub fn received(&mut self, bytes: usize) {
        self.ciphertext.end += bytes;
    }

    /// In place of [`Self::room`]: its buffer, and where the room starts. Nothing can be read until that is back.
    pub fn lend_buffer(&mut self) -> (Vec<u8>, usize) {
        self.room();
        (std::mem::take(&mut self.input), self.ciphertext.end)
    }

    pub fn take_buffer_back(&mut self, buffer: Vec<u8>) {
        self.input = buffer;
    }
}

/// For an upgrade.
impl Records {
    /// The bytes that [`Self::read`] would give first. They are no part of what is [saved](Self::save).
    pub fn decrypted(&self) -> &[u8] {
        &self.input[self.plaintext.clone()]
    }

    pub fn save(&self) -> TlsRecords {
        TlsRecords {
            sending: self.sending.save(),
            receiving: self.receiving.save(),
            ciphertext: Bytes(self.input[self.ciphertext.clone()].into()),
            owes_key_update: self.owes_key_update,
            has_ended: self.error.is_some(),
        }
    }

    pub fn restore(saved: &TlsRecords) -> Result<Self, &'static str> {
        const NONSENSE: &str = "the state of its TLS makes no sense";
        // No connection lives to send so many records, so the count never wraps.
        let secret = |saved: &TlsSecret| {
            TrafficSecret::new(&saved.secret.0, saved.sequence).filter(|_| saved.sequence < 1 << 63).ok_or(NONSENSE)
        };
        let mut records =
            Self::new(Secrets { sending: secret(&saved.sending)?, receiving: secret(&saved.receiving)? })?;
        let ciphertext = &saved.ciphertext.0;
        if ciphertext.len() > records.input.len() {
            records.input.resize(INPUT_BYTES, 0);
        }
        records.input.get_mut(..ciphertext.len()).ok_or(NONSENSE)?.copy_from_slice(ciphertext);
        records.ciphertext = 0..ciphertext.len();
        records.owes_key_update = saved.owes_key_update;
        records.error = saved.has_ended.then_some(RecordError::Closed);
        Ok(records)
    }
}
