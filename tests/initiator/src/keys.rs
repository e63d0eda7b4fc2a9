//! Login and text keys, and the outcome of negotiating them (RFC 7143, sections 6 and 13).

use crate::error::require;
use crate::{Digests, Error, Result};

/// Keys in wire order. A name may repeat, as in a SendTargets answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys(pub Vec<(String, String)>);

impl Keys {
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// What open-iscsi offers for a normal session over TCP.
    pub fn usual_offer() -> Self {
        Self::of(&[
            ("HeaderDigest", "None"),
            ("DataDigest", "None"),
            ("InitialR2T", "No"),
            ("ImmediateData", "Yes"),
            ("MaxBurstLength", "16776192"),
            ("FirstBurstLength", "262144"),
            ("MaxRecvDataSegmentLength", "262144"),
            ("MaxOutstandingR2T", "1"),
            ("MaxConnections", "1"),
            ("ErrorRecoveryLevel", "0"),
            ("DefaultTime2Wait", "2"),
            ("DefaultTime2Retain", "0"),
            ("DataPDUInOrder", "Yes"),
            ("DataSequenceInOrder", "Yes"),
        ])
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.remove(name);
        self.0.push((name.to_owned(), value.to_string()));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| known != name);
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0.iter().flat_map(|(name, value)| format!("{name}={value}\0").into_bytes()).collect()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = std::str::from_utf8(bytes).map_err(|error| Error::Violation(format!("keys: {error}")))?;
        require!(text.is_empty() || text.ends_with('\0'), "the last key has no NUL: {text:?}");
        let pairs = text.split_terminator('\0').map(|pair| match pair.split_once('=') {
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => Err(Error::Violation(format!("{pair:?} is not key=value"))),
        });
        pairs.collect::<Result<_>>().map(Self)
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !["Irrelevant", "Reject", "NotUnderstood"].contains(value))
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |value: &str| match value.strip_prefix("0x") {
            Some(digits) => usize::from_str_radix(digits, 16),
            None => value.parse(),
        };
        let number = self.value(name).map(parse).transpose();
        number.map_err(|error| Error::Violation(format!("{name}: {error}")))
    }
}

/// The settings in force after a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    pub digests: Digests,
    pub immediate_data: bool,
    pub initial_r2t: bool,
    pub first_burst: usize,
    pub max_burst: usize,
    pub max_outstanding_r2t: usize,
    /// The longest data segment that the target takes.
    pub send_segment: usize,
    /// The longest data segment that the initiator takes.
    pub receive_segment: usize,
}

impl Negotiated {
    /// Fails on an answer that the key's rule does not allow for that offer.
    pub fn from_exchange(offer: &Keys, answer: &Keys) -> Result<Self> {
        let minimum = |name: &str, default: usize| {
            let Some(answered) = answer.number(name)? else { return Ok(default) };
            require!(offer.number(name)?.is_none_or(|offered| answered <= offered), "{name} is above the offer");
            Ok(answered)
        };
        // Both booleans default to Yes; `decisive` is the value that either side can force.
        let boolean = |name: &str, decisive: &str| {
            let (offered, answered) = (offer.value(name), answer.value(name));
            require!(offered != Some(decisive) || answered.is_none_or(|value| value == decisive), "{name} was flipped");
            Ok(answered.or(offered.filter(|&value| value == decisive)).unwrap_or("Yes") == "Yes")
        };
        let digest = |name: &str| {
            let Some(chosen) = answer.value(name) else { return Ok(false) };
            let offered = offer.get(name).is_none_or(|list| list.split(',').any(|value| value == chosen));
            require!(offered, "{name}={chosen} was not offered");
            Ok(chosen == "CRC32C")
        };
        let segment = |keys: &Keys| Ok::<_, Error>(keys.number("MaxRecvDataSegmentLength")?.unwrap_or(8192));
        minimum("ErrorRecoveryLevel", 0)?;
        minimum("MaxConnections", 1)?;
        let max_burst = minimum("MaxBurstLength", 262_144)?;
        let first_burst = minimum("FirstBurstLength", max_burst.min(65_536))?;
        require!(first_burst <= max_burst, "FirstBurstLength {first_burst} is above MaxBurstLength {max_burst}");
        let (send_segment, receive_segment) = if answer.get("RDMAExtensions") == Some("Yes") {
            (minimum("TargetRecvDataSegmentLength", 8192)?, minimum("InitiatorRecvDataSegmentLength", 8192)?)
        } else {
            (segment(answer)?, segment(offer)?)
        };
        require!(send_segment.min(first_burst) >= 512, "a segment or burst length is below 512");
        Ok(Self {
            digests: Digests { header: digest("HeaderDigest")?, data: digest("DataDigest")? },
            immediate_data: boolean("ImmediateData", "No")?,
            initial_r2t: boolean("InitialR2T", "Yes")?,
            first_burst,
            max_burst,
            max_outstanding_r2t: minimum("MaxOutstandingR2T", 1)?,
            send_segment,
            receive_segment,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_break_a_rule_are_violations() {
        let mut offer = Keys::usual_offer();
        offer.set("ImmediateData", "No");
        assert!(Negotiated::from_exchange(&offer, &offer).is_ok());
        for pair in [("FirstBurstLength", "262145"), ("ImmediateData", "Yes"), ("DataDigest", "CRC32C")] {
            let outcome = Negotiated::from_exchange(&offer, &Keys::of(&[pair]));
            assert!(matches!(outcome, Err(Error::Violation(_))), "{pair:?}: {outcome:?}");
        }
    }
}
