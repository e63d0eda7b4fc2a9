//! DH-HMAC-CHAP, one-way and both ways (NVMe 2.0, 8.13.5).

use crypto_bigint::modular::runtime_mod::{DynResidue, DynResidueParams};
use crypto_bigint::{Encoding, U256, U2048};
use hmac::digest::KeyInit;
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256, Sha384, Sha512};
use subtle::ConstantTimeEq;
use tiderace_handover::{Bytes, Dhchap, DhchapStage};
use tiderace_reactor::{Cause, Denial};
pub use tiderace_settings::{Key, Keys};
use zerocopy::byteorder::little_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use crate::wire::dhchap::{
    ChallengeMessage, FailureMessage, MessageHeader, MessageKind, NegotiateMessage, ProtocolDescriptor, ReplyMessage,
    Success1Message, explanation, group,
};

/// RFC 7919, appendix A.1.
const FFDHE_2048: U2048 = U2048::from_be_hex(concat!(
    "FFFFFFFFFFFFFFFFADF85458A2BB4A9AAFDC5620273D3CF1D8B9C583CE2D3695A9E13641146433FBCC939DCE249B3EF97D2FE363",
    "630C75D8F681B202AEC4617AD3DF1ED5D5FD65612433F51F5F066ED0856365553DED1AF3B557135E7F57C935984F0C70E0E68B77",
    "E2A689DAF3EFE8721DF158A136ADE73530ACCA4F483A797ABC0AB182B324FB61D108A94BB2C8E3FBB96ADAB760D7F4681D4F42A3",
    "DE394DF4AE56EDE76372BB190B07A7C8EE0A6D709E02FCE1CDF7E2ECC03404CD28342F619172FE9CE98583FF8E4F1232EEF28183",
    "C3FE3B1B4C6FAD733BB5FCBC2EC22005C58EF1837D1683B2C6F34A26C1B2EFFA886B423861285C97FFFFFFFFFFFFFFFF",
));
/// Of a Diffie-Hellman value in that group.
const DH_VALUE_BYTES: u16 = 256;

/// Each under its hash identifier.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hash {
    Sha256 = 1,
    Sha384,
    Sha512,
}

impl Hash {
    fn from_id(id: u8) -> Option<Self> {
        [Self::Sha256, Self::Sha384, Self::Sha512].into_iter().find(|hash| *hash as u8 == id)
    }

    fn len(self) -> u8 {
        16 + 16 * self as u8
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha256 => Sha256::digest(bytes).to_vec(),
            Self::Sha384 => Sha384::digest(bytes).to_vec(),
            Self::Sha512 => Sha512::digest(bytes).to_vec(),
        }
    }

    fn mac(self, key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
        fn with<M: Mac + KeyInit>(key: &[u8], text: &[u8]) -> Vec<u8> {
            let mac = <M as KeyInit>::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(text).finalize().into_bytes().to_vec()
        }
        let text = parts.concat();
        match self {
            Self::Sha256 => with::<Hmac<Sha256>>(key, &text),
            Self::Sha384 => with::<Hmac<Sha384>>(key, &text),
            Self::Sha512 => with::<Hmac<Sha512>>(key, &text),
        }
    }
}

/// The key as the owner of this NQN uses it.
fn transformed(key: &Key, nqn: &str) -> Vec<u8> {
    match key.transform.and_then(Hash::from_id) {
        Some(hash) => hash.mac(&key.secret, &[nqn.as_bytes(), b"NVMe-over-Fabrics"]),
        None => key.secret.clone(),
    }
}

/// The two NQNs, and the keys that would count for that host, each with its name.
pub struct Peers<'a> {
    pub host: &'a str,
    pub subsystem: &'a str,
    pub keys: Vec<(String, Keys)>,
}

/// Unpredictable: a challenge, an exponent and a sequence number.
pub type Randomness = [u8; 100];

struct Challenge {
    hash: Hash,
    bytes: Vec<u8>,
    seqnum: U32,
    /// `None` without a group.
    exponent: Option<U256>,
}

#[derive(Default)]
enum Stage {
    /// Waits for the host's AUTH_Negotiate.
    #[default]
    Idle,
    /// Waits for the host's reply to this challenge.
    Challenged(Challenge),
    /// The host has the keys with these names. The transaction ends when it has received our Success1.
    Proven(Vec<String>),
    /// The same, but the host has challenged us too, and has yet to accept our response with a Success2.
    AwaitingSuccess2(Vec<String>),
    /// For good: the connection is to end.
    Failed(Cause),
}

/// How a command has left the authentication transaction.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Unfinished,
    /// With the names of the keys that the host has.
    Proven(Vec<String>),
    /// For the log. The connection is to end.
    Failed(Cause),
}

/// One queue's authentication transaction. Another may follow once it has succeeded.
#[derive(Default)]
pub struct Authentication {
    stage: Stage,
    t_id: U16,
    /// What the next Authentication Receive gets.
    outgoing: Option<Vec<u8>>,
}

/// The explanation for the host, and the cause for the log.
struct Failure(u8, Cause);

const MALFORMED: Failure =
    Failure(explanation::INCORRECT_PAYLOAD, Cause::Refused("its DH-HMAC-CHAP message is malformed"));
const OUT_OF_ORDER: Failure =
    Failure(explanation::INCORRECT_MESSAGE, Cause::Refused("it skipped or repeated a step of DH-HMAC-CHAP"));

fn refused(code: u8, why: &'static str) -> Failure {
    Failure(code, Cause::Refused(why))
}

fn power(base: U2048, exponent: &U256) -> [u8; 256] {
    DynResidue::new(&base, DynResidueParams::new(&FFDHE_2048)).pow(exponent).retrieve().to_be_bytes()
}

/// The hash of the Diffie-Hellman secret, from our exponent and the host's value.
fn session_key(hash: Hash, exponent: &U256, host_value: &[u8]) -> Result<Vec<u8>, Failure> {
    let host_value = U2048::from_be_bytes(host_value.try_into().map_err(|_| MALFORMED)?);
    // These would fix the key, whatever our exponent.
    if host_value <= U2048::ONE || host_value >= FFDHE_2048.wrapping_sub(&U2048::ONE) {
        return Err(MALFORMED);
    }
    Ok(hash.digest(&power(host_value, exponent)))
}

/// Chooses the hash and the group from the first `count` protocol descriptors.
fn choose(descriptors: &[u8], count: u8) -> Result<(Hash, u8), Failure> {
    let offer = descriptors
        .chunks(size_of::<ProtocolDescriptor>())
        .take(usize::from(count))
        .filter_map(|bytes| ProtocolDescriptor::read_from_bytes(bytes).ok())
        .find(|offer| offer.auth_id == ProtocolDescriptor::DHCHAP);
    let Some(offer) = offer else {
        return Err(refused(explanation::PROTOCOL_NOT_USABLE, "it does not offer DH-HMAC-CHAP"));
    };
    let Some(hash) = offer.hashes().iter().find_map(|&id| Hash::from_id(id)) else {
        return Err(refused(explanation::HASH_NOT_USABLE, "it offers no SHA-2 hash"));
    };
    let Some(dhgid) = [group::FFDHE_2048, group::NULL].into_iter().find(|id| offer.groups().contains(id)) else {
        return Err(refused(explanation::GROUP_NOT_USABLE, "it offers neither the group ffdhe2048 nor none"));
    };
    Ok((hash, dhgid))
}

impl Authentication {
    fn header(&self, kind: MessageKind) -> MessageHeader {
        MessageHeader { kind, unused2: [0; 2], t_id: self.t_id }
    }

    fn failure_message(&self, rcodeex: u8) -> Vec<u8> {
        let header = self.header(MessageKind::FAILURE1);
        let message = FailureMessage { header, rcode: FailureMessage::AUTHENTICATION_FAILURE, rcodeex };
        message.as_bytes().to_vec()
    }

    /// Takes the data of an Authentication Send.
    pub fn send(&mut self, data: &[u8], peers: Peers, random: Randomness) -> Progress {
        let kind = MessageKind::read_from_prefix(data).ok().map(|(kind, _)| kind);
        let t_id = MessageHeader::read_from_prefix(data).ok().map(|(header, _)| header.t_id.get());
        let is_next = self.outgoing.is_none() && t_id == Some(self.t_id.get());
        let stage = std::mem::take(&mut self.stage);
        let next = match (stage, kind) {
            (Stage::Failed(why), _) => return self.fail(why),
            (_, Some(MessageKind::FAILURE2)) => {
                return self.fail(Cause::Refused(
                    "it gave DH-HMAC-CHAP up; check its key for the controller against dhchap_target_key",
                ));
            }
            (Stage::Idle, Some(MessageKind::NEGOTIATE)) => self.challenge(data, &random),
            (Stage::Challenged(challenge), Some(MessageKind::REPLY)) if is_next => self.check(&challenge, data, peers),
            (Stage::AwaitingSuccess2(names), Some(MessageKind::SUCCESS2)) if is_next => return Progress::Proven(names),
            _ => Err(OUT_OF_ORDER),
        };
        match next {
            Ok(stage) => self.stage = stage,
            Err(Failure(code, why)) => {
                self.outgoing = Some(self.failure_message(code));
                self.stage = Stage::Failed(why);
            }
        }
        Progress::Unfinished
    }

    /// Gives the data of an Authentication Receive.
    pub fn receive(&mut self) -> (Vec<u8>, Progress) {
        let Some(data) = self.outgoing.take() else {
            let Failure(code, why) = OUT_OF_ORDER;
            return (self.failure_message(code), self.fail(why));
        };
        let progress = match std::mem::take(&mut self.stage) {
            Stage::Proven(names) => Progress::Proven(names),
            Stage::Failed(why) => self.fail(why),
            stage => {
                self.stage = stage;
                Progress::Unfinished
            }
        };
        (data, progress)
    }

    fn fail(&mut self, why: Cause) -> Progress {
        self.stage = Stage::Failed(why);
        Progress::Failed(why)
    }

    /// Answers an AUTH_Negotiate.
    fn challenge(&mut self, data: &[u8], random: &Randomness) -> Result<Stage, Failure> {
        let (negotiate, descriptors) = NegotiateMessage::read_from_prefix(data).map_err(|_| MALFORMED)?;
        self.t_id = negotiate.header.t_id;
        if negotiate.sc_c != 0 {
            return Err(refused(
                explanation::CONCATENATION_MISMATCH,
                "it asks for a TLS key to be made of this exchange (--concat); give it a tls_key instead",
            ));
        }
        let (hash, dhgid) = choose(descriptors, negotiate.napd)?;

        let [rest @ .., a, b, c, d] = *random;
        let (for_challenge, for_exponent) = rest.split_at(usize::from(Hash::Sha512.len()));
        // A sequence number is never zero.
        let seqnum = U32::new(u32::from_le_bytes([a, b, c, d]) | 1);
        let bytes = for_challenge[..usize::from(hash.len())].to_vec();
        let exponent = (dhgid == group::FFDHE_2048).then(|| U256::from_be_slice(for_exponent));

        let message = ChallengeMessage {
            header: self.header(MessageKind::CHALLENGE),
            hl: hash.len(),
            unused7: 0,
            hash_id: hash as u8,
            dhgid,
            dhvlen: U16::new(if exponent.is_some() { DH_VALUE_BYTES } else { 0 }),
            seqnum,
        };
        let mut outgoing = message.as_bytes().to_vec();
        outgoing.extend_from_slice(&bytes);
        if let Some(exponent) = &exponent {
            outgoing.extend_from_slice(&power(U2048::from(2u8), exponent));
        }
        self.outgoing = Some(outgoing);
        Ok(Stage::Challenged(Challenge { hash, bytes, seqnum, exponent }))
    }

    /// Checks the host's reply, and answers its own challenge if it has one.
    fn check(
        &mut self,
        ours: &Challenge,
        data: &[u8],
        Peers { host, subsystem, keys }: Peers,
    ) -> Result<Stage, Failure> {
        let hash = ours.hash;
        let len = usize::from(hash.len());
        let (reply, rest) = ReplyMessage::read_from_prefix(data).map_err(|_| MALFORMED)?;
        if reply.hl != hash.len() {
            return Err(MALFORMED);
        }
        let (host_response, rest) = rest.split_at_checked(len).ok_or(MALFORMED)?;
        let (host_challenge, rest) = rest.split_at_checked(len).ok_or(MALFORMED)?;
        let host_value = rest.get(..usize::from(reply.dhvlen.get())).ok_or(MALFORMED)?;
        let session_key = ours.exponent.map(|exponent| session_key(hash, &exponent, host_value)).transpose()?;

        let t_id = self.t_id.to_bytes();
        let response = |key: &Key, challenge: &[u8], seqnum: U32, role: &str, [from, to]: [&str; 2]| {
            let augmented: Vec<u8> = match &session_key {
                Some(session_key) => hash.mac(session_key, &[challenge]),
                None => challenge.to_vec(),
            };
            let seqnum = seqnum.to_bytes();
            hash.mac(
                &transformed(key, from),
                &[&augmented, &seqnum, &t_id, &[0], role.as_bytes(), from.as_bytes(), &[0], to.as_bytes()],
            )
        };
        let is_proven = |(_, keys): &(String, Keys)| {
            let expected = response(&keys.host, &ours.bytes, ours.seqnum, "HostHost", [host, subsystem]);
            bool::from(expected.ct_eq(host_response))
        };
        let (names, proven): (Vec<String>, Vec<Keys>) = keys.into_iter().filter(is_proven).unzip();
        if names.is_empty() {
            return Err(Failure(explanation::FAILED, Cause::Denied(Denial::WrongSecret)));
        }

        let is_mutual = reply.has_challenge();
        let our_response = if is_mutual {
            if host_challenge == ours.bytes.as_slice() {
                return Err(refused(explanation::FAILED, "it sent our own DH-HMAC-CHAP challenge back"));
            }
            let Some(key) = proven.iter().find_map(|keys| keys.target.as_ref()) else {
                return Err(Failure(explanation::FAILED, Cause::Denied(Denial::NoTargetSecret)));
            };
            response(key, host_challenge, reply.seqnum, "Controller", [subsystem, host])
        } else {
            vec![0; len]
        };
        let header = self.header(MessageKind::SUCCESS1);
        let success =
            Success1Message { header, hl: hash.len(), unused7: 0, rvalid: u8::from(is_mutual), unused9: [0; 7] };
        self.outgoing = Some([success.as_bytes(), our_response.as_slice()].concat());
        Ok(if is_mutual { Stage::AwaitingSuccess2(names) } else { Stage::Proven(names) })
    }
}

/// A transaction goes on in the next process after an upgrade.
impl Authentication {
    pub fn save(&self) -> Dhchap {
        let stage = match &self.stage {
            Stage::Idle => DhchapStage::Idle,
            Stage::Challenged(Challenge { hash, bytes, seqnum, exponent }) => DhchapStage::Challenged {
                hash_id: *hash as u8,
                challenge: Bytes(bytes.clone()),
                seqnum: seqnum.get(),
                exponent: exponent.map(|exponent| exponent.to_be_bytes()),
            },
            Stage::Proven(names) => DhchapStage::Proven { names: names.clone() },
            Stage::AwaitingSuccess2(names) => DhchapStage::AwaitingSuccess2 { names: names.clone() },
            Stage::Failed(_) => DhchapStage::Failed,
        };
        Dhchap { stage, t_id: self.t_id.get(), outgoing: self.outgoing.clone().map(Bytes) }
    }

    pub fn restore(saved: &Dhchap) -> Result<Self, &'static str> {
        let stage = match &saved.stage {
            DhchapStage::Idle => Stage::Idle,
            DhchapStage::Challenged { hash_id, challenge, seqnum, exponent } => Stage::Challenged(Challenge {
                hash: Hash::from_id(*hash_id).ok_or("it authenticates with an unknown hash")?,
                bytes: challenge.0.clone(),
                seqnum: U32::new(*seqnum),
                exponent: exponent.map(U256::from_be_bytes),
            }),
            DhchapStage::Proven { names } => Stage::Proven(names.clone()),
            DhchapStage::AwaitingSuccess2 { names } => Stage::AwaitingSuccess2(names.clone()),
            DhchapStage::Failed => Stage::Failed(Cause::Refused("its DH-HMAC-CHAP has failed")),
        };
        Ok(Self { stage, t_id: U16::new(saved.t_id), outgoing: saved.outgoing.clone().map(|bytes| bytes.0) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NO_GROUP: u8 = 0;

    fn key(byte: u8) -> Key {
        Key { secret: vec![byte; 32], transform: None }
    }

    fn send(it: &mut Authentication, data: &[u8]) -> Progress {
        let keys = vec![("h".into(), Keys { host: key(1), target: Some(key(2)) })];
        it.send(data, Peers { host: "nqn.h", subsystem: "nqn.s", keys }, [7; 100])
    }

    fn negotiation(group: u8) -> Vec<u8> {
        [&[0, 0, 0, 0, 9, 0, 0, 1, 1, 0, 1, 1, 1][..], &[0; 29], &[group], &[0; 29]].concat()
    }

    /// Without a group, or with `value` as the host's half. `challenge` makes it mutual.
    fn reply(secret: u8, challenge: Option<u8>, value: &[u8]) -> Vec<u8> {
        let augmented =
            if value.is_empty() { vec![7; 32] } else { Hash::Sha256.mac(&Sha256::digest(value), &[&[7; 32]]) };
        let response = Hash::Sha256.mac(&[secret; 32], &[&augmented, &[7; 4], b"\x09\0\0HostHostnqn.h\0nqn.s"]);
        let header =
            [1, 2, 0, 0, 9, 0, 32, 0, challenge.is_some().into(), 0, 0, (value.len() == 256).into(), 1, 0, 0, 0];
        [&header[..], &response, &[challenge.unwrap_or(0); 32], value].concat()
    }

    fn after_reply(group: u8, reply: &[u8]) -> (Authentication, Progress) {
        let mut it = Authentication::default();
        assert_eq!(
            [send(&mut it, &negotiation(group)), it.receive().1, send(&mut it, reply)],
            [const { Progress::Unfinished }; 3]
        );
        let progress = it.receive().1;
        (it, progress)
    }

    #[test]
    fn only_the_right_key_with_a_challenge_of_its_own_is_proven() {
        let (proven, success) = (Progress::Proven(vec!["h".into()]), [1, 4, 0, 0, 9, 0]);
        assert_eq!(after_reply(NO_GROUP, &reply(1, None, &[])).1, proven);
        let (mut mutual, progress) = after_reply(NO_GROUP, &reply(1, Some(8), &[]));
        assert_eq!([progress, send(&mut mutual, &success)], [Progress::Unfinished, proven]);
        let one = U2048::ONE.to_be_bytes();
        for (group, wrong) in [
            (0, reply(2, None, &[])),
            (0, reply(1, Some(7), &[])),
            (0, success.into()),
            (1, reply(1, None, &[])),
            (1, reply(1, None, &one)),
        ] {
            let (mut it, progress) = after_reply(group, &wrong);
            assert!(matches!([progress, send(&mut it, &negotiation(0))], [Progress::Failed(_), Progress::Failed(_)]));
        }
    }

    proptest! {
        #[test]
        fn no_run_of_damaged_messages_gets_in_without_the_key(steps in prop::collection::vec((0..5usize, any::<(u8, u8, u8)>()), 1..8)) {
            let mut it = Authentication::default();
            for (step, (at, byte, cut)) in steps {
                let messages = [negotiation(NO_GROUP), reply(2, Some(8), &[]), vec![1, 4, 0, 0, 9, 0]];
                let progress = match messages.get(step).cloned() {
                    None => it.receive().1,
                    Some(mut data) => {
                        data.get_mut(usize::from(at)).into_iter().for_each(|its| *its = byte);
                        send(&mut it, &data[..data.len().min(cut.into())])
                    }
                };
                prop_assert!(!matches!(progress, Progress::Proven(_)));
            }
        }
    }
}
