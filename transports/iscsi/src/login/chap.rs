//! CHAP, one-way and mutual (RFC 7143, 12.1.3).

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sha2::Digest;
use subtle::ConstantTimeEq;
use tiderace_reactor::{Cause, Denial};
use tiderace_settings::Account;

use crate::text;

type Algorithm = fn(u8, &str, &[u8]) -> Vec<u8>;

fn response<D: Digest>(id: u8, secret: &str, challenge: &[u8]) -> Vec<u8> {
    D::new().chain_update([id]).chain_update(secret).chain_update(challenge).finalize().to_vec()
}

pub(super) fn algorithm(number: u32) -> Option<Algorithm> {
    Some(match number {
        5 => response::<md5::Md5>,
        6 => response::<sha1::Sha1>,
        7 => response::<sha2::Sha256>,
        8 => response::<sha3::Sha3_256>,
        _ => return None,
    })
}

pub(super) fn binary(value: &str) -> Option<Vec<u8>> {
    match value.split_at_checked(2)? {
        ("0x" | "0X", digits) => {
            let digits: Vec<u32> = digits.chars().map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
            // An odd number of digits has a zero in front.
            digits
                .rchunks(2)
                .rev()
                .map(|pair| pair.iter().fold(0, |byte, digit| byte << 4 | digit).try_into().ok())
                .collect()
        }
        ("0b" | "0B", digits) => STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).ok(),
        _ => None,
    }
}

pub(super) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().fold("0x".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub(super) struct Challenge {
    /// The value of CHAP_A.
    pub number: u32,
    pub algorithm: Algorithm,
    pub id: u8,
    pub bytes: Vec<u8>,
}

impl Challenge {
    /// Takes the initiator's first algorithm that we have.
    pub fn new(pairs: &[(&str, &str)], random: [u8; 33], answers: &mut Vec<u8>) -> Result<Self, Cause> {
        let offers =
            text::value(pairs, "CHAP_A").ok_or(Cause::Refused("it chose CHAP, and then named no algorithm"))?;
        let chosen = offers.split(',').filter_map(text::number).find_map(|number| Some((number, algorithm(number)?)));
        let (number, algorithm) =
            chosen.ok_or(Cause::Refused("it offers none of MD5, SHA-1, SHA-256 and SHA3-256 for CHAP"))?;
        let [id, challenge @ ..] = random;
        let digest_bytes = algorithm(0, "", &[]).len();
        let bytes = challenge[..digest_bytes].to_vec();
        text::put(answers, "CHAP_A", number);
        text::put(answers, "CHAP_I", id);
        text::put(answers, "CHAP_C", hexadecimal(&bytes));
        Ok(Self { number, algorithm, id, bytes })
    }

    /// Gives the names of the accounts whose secret the initiator has.
    pub fn check(
        &self,
        pairs: &[(&str, &str)],
        accounts: Vec<(String, Account)>,
        answers: &mut Vec<u8>,
    ) -> Result<Vec<String>, Cause> {
        let value = |key| text::value(pairs, key);
        let (user, given) = value("CHAP_N")
            .zip(value("CHAP_R").and_then(binary))
            .ok_or(Cause::Refused("it did not answer our CHAP challenge"))?;
        let is_proven = |(_, Account { host, .. }): &(String, Account)| {
            bool::from((self.algorithm)(self.id, &host.secret, &self.bytes).ct_eq(&given)) & (host.user == user)
        };
        let (names, proven): (Vec<_>, Vec<_>) = accounts.into_iter().filter(is_proven).unzip();
        if names.is_empty() {
            return Err(Cause::Denied(Denial::WrongSecret));
        }
        if value("CHAP_I").or(value("CHAP_C")).is_some() {
            let id = value("CHAP_I").and_then(text::number).and_then(|id| id.try_into().ok());
            let challenge = value("CHAP_C").and_then(binary).filter(|bytes| (1..=1024).contains(&bytes.len()));
            let (id, challenge) = id.zip(challenge).ok_or(Cause::Refused("its own CHAP challenge is malformed"))?;
            if challenge == self.bytes {
                return Err(Cause::Refused("it sent our own CHAP challenge back"));
            }
            let ours = proven.iter().find_map(|account| account.target.as_ref());
            let ours = ours.ok_or(Cause::Denied(Denial::NoTargetSecret))?;
            text::put(answers, "CHAP_N", &ours.user);
            text::put(answers, "CHAP_R", hexadecimal(&(self.algorithm)(id, &ours.secret, &challenge)));
        }
        Ok(names)
    }
}
