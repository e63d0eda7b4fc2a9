//! The login phase.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use crate::error::require;
use crate::keys::{Keys, Negotiated};
use crate::pdu::{Pdu, flag, opcode, stage};
use crate::sequence::Sequence;
use crate::{Error, PATIENCE, Result, Session, TcpWire, Wire};

/// A login to make. A clone has the same ISID, so logging in with both reinstates the session.
#[derive(Clone, Debug)]
pub struct Login {
    /// The names and session type, which go in the first request.
    pub identity: Keys,
    /// The operational keys.
    pub offer: Keys,
    pub isid: [u8; 6],
    pub cmd_sn: u32,
    /// The AuthMethod offer. `None` skips the security stage, as open-iscsi does without CHAP.
    pub auth_methods: Option<String>,
    /// Longer text is split over requests with the C bit.
    pub request_bytes: usize,
}

impl Login {
    pub fn normal(initiator: &str, target: &str) -> Self {
        let identity = [("InitiatorName", initiator), ("TargetName", target), ("SessionType", "Normal")];
        Self::new(Keys::of(&identity), Keys::usual_offer())
    }

    pub fn discovery(initiator: &str) -> Self {
        let offer = [("HeaderDigest", "None"), ("DataDigest", "None"), ("MaxRecvDataSegmentLength", "8192")];
        Self::new(Keys::of(&[("InitiatorName", initiator), ("SessionType", "Discovery")]), Keys::of(&offer))
    }

    fn new(identity: Keys, offer: Keys) -> Self {
        static NEXT_ISID: AtomicU32 = AtomicU32::new(1);
        let [a, b, c, d] = NEXT_ISID.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        // Close below the wrap, so that every longer test crosses it.
        let cmd_sn = u32::MAX - 20;
        Self { identity, offer, isid: [0x80, 0, a, b, c, d], cmd_sn, auth_methods: None, request_bytes: 8192 }
    }

    pub fn key(mut self, name: &str, value: impl ToString) -> Self {
        self.offer.set(name, value);
        self
    }

    pub fn connect(&self, address: SocketAddr) -> Result<Session> {
        self.over(TcpWire::connect(address)?)
    }

    pub fn over<W: Wire>(&self, wire: W) -> Result<Session<W>> {
        let mut exchange = Exchange { login: self, wire, sequence: Sequence::new(self.cmd_sn), answer: Vec::new() };
        let mut keys = self.identity.clone();
        if let Some(methods) = &self.auth_methods {
            keys.set("AuthMethod", methods);
            exchange.pass(stage::SECURITY, stage::OPERATIONAL, &std::mem::take(&mut keys))?;
        }
        keys.0.extend(self.offer.0.iter().cloned());
        let last = exchange.pass(stage::OPERATIONAL, stage::FULL_FEATURE, &keys)?;
        require!(last.header[14..16] != [0, 0], "the final login response has no TSIH");

        let Exchange { mut wire, sequence, answer, .. } = exchange;
        let answer = Keys::parse(&answer)?;
        let negotiated = Negotiated::from_exchange(&self.offer, &answer)?;
        wire.set_digests(negotiated.digests);
        Ok(Session::new(wire, sequence, answer, negotiated))
    }
}

struct Exchange<'a, W> {
    login: &'a Login,
    wire: W,
    sequence: Sequence,
    /// The text of all responses so far.
    answer: Vec<u8>,
}

impl<W: Wire> Exchange<'_, W> {
    /// Goes through one stage, and returns its last response.
    fn pass(&mut self, current: u8, next: u8, keys: &Keys) -> Result<Pdu> {
        const MOST_ROUNDS: usize = 16;
        let isid = self.login.isid;
        let text = keys.encode();
        let mut rest = text.as_slice();
        while rest.len() > self.login.request_bytes {
            let part;
            (part, rest) = rest.split_at(self.login.request_bytes);
            let mut request = Pdu::login(isid, current, None, part);
            request.header[1] |= flag::CONTINUE;
            require!(!self.round(request)?.has(flag::TRANSIT), "a transit that was not asked for");
        }
        let mut request = Pdu::login(isid, current, Some(next), rest);
        for _ in 0..MOST_ROUNDS {
            let response = self.round(request)?;
            if response.has(flag::TRANSIT) {
                require!(response.header[1] & 0x0f == current << 2 | next, "stages {:#04x}", response.header[1]);
                return Ok(response);
            }
            request = Pdu::login(isid, current, (!response.has(flag::CONTINUE)).then_some(next), &[]);
        }
        Err(Error::Violation(format!("login stage {current} does not end")))
    }

    fn round(&mut self, request: Pdu) -> Result<Pdu> {
        self.wire.send(&self.sequence.stamp(request))?;
        let response = self.wire.receive(Instant::now() + PATIENCE)?;
        require!(response.opcode() == opcode::LOGIN_RESPONSE, "opcode {:#04x} during login", response.opcode());
        let (class, detail) = (response.header[36], response.header[37]);
        if class != 0 {
            return Err(Error::LoginRefused { class, detail });
        }
        require!(response.header[8..14] == self.login.isid, "a login response has another ISID");
        require!(response.data.len() <= 8192, "a login response of {} bytes", response.data.len());
        self.sequence.observe(&response)?;
        self.answer.extend_from_slice(&response.data);
        Ok(response)
    }
}
