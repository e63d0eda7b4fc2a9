//! Text requests after the login: SendTargets, in as many PDUs as it takes (RFC 7143, 11.10 and appendix C).

use std::net::SocketAddr;

use super::parameters::LENGTHS;
use super::text::{self, MAX_TEXT_BYTES};
use super::{Directory, SessionId};
use crate::Reply;
use crate::message::Then;
use crate::pdu::{self, Header, NO_TAG, flag, opcode};

/// In one request. Each may get an answer many times its size, which is kept until the initiator asks for it.
const MAX_KEYS: usize = 128;
/// Marks an exchange that is not over. A session has one at a time.
const GO_ON: u32 = 1;

/// A target, as one host may see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advert {
    pub name: String,
    /// Each with its portal group tag.
    pub addresses: Vec<(SocketAddr, u16)>,
}

#[derive(Default)]
pub(super) struct TextExchange {
    request: Vec<u8>,
    response: Vec<u8>,
    sent: usize,
}

impl TextExchange {
    /// `segment_limit` is the initiator's, and `ceiling` the most that its transport really takes.
    pub fn handle(
        &mut self,
        header: &Header,
        data: &[u8],
        session: &SessionId,
        (segment_limit, ceiling): (&mut u32, u32),
        directory: &impl Directory,
    ) -> Reply {
        if header.get(pdu::TRANSFER_TAG) == NO_TAG {
            *self = Self::default();
        }
        self.request.extend(data);
        let limit_before = *segment_limit;
        let understood = self.request.len() <= MAX_TEXT_BYTES
            && (header.has(flag::CONTINUE) || self.answer(session, segment_limit, directory).is_some());
        if !understood {
            *self = Self::default();
            let cause = tiderace_reactor::Cause::Protocol("a text request is malformed, or asks for too much");
            let reject = Header::new(opcode::REJECT, flag::FINAL, NO_TAG).with_code(0x04);
            return Reply { header: reject, data: header.0.into(), then: Then::Close(cause) };
        }
        let end =
            self.response.len().min(self.sent + tiderace_reactor::wide(limit_before.min(*segment_limit).min(ceiling)));
        let data = self.response[std::mem::replace(&mut self.sent, end)..end].to_vec();
        let (flags, tag) = match (end < self.response.len(), header.has(flag::FINAL) && !header.has(flag::CONTINUE)) {
            (true, _) => (flag::CONTINUE, GO_ON),
            (false, false) => (0, GO_ON),
            (false, true) => (flag::FINAL, NO_TAG),
        };
        if end == self.response.len() {
            (self.response, self.sent) = (Vec::new(), 0);
        }
        let header = Header::new(opcode::TEXT_RESPONSE, flags, header.get(pdu::TASK_TAG)).with(pdu::TRANSFER_TAG, tag);
        let then = if *segment_limit == limit_before { Then::Continue } else { Then::LimitSegments(*segment_limit) };
        Reply { header, data, then }
    }

    fn answer(&mut self, session: &SessionId, segment_limit: &mut u32, directory: &impl Directory) -> Option<()> {
        let request = std::mem::take(&mut self.request);
        let pairs = text::parse(&request)?;
        // One list of targets at a time, which bounds the response.
        let lists = pairs.iter().filter(|(key, _)| *key == "SendTargets").count();
        if lists > 1 || pairs.len() > MAX_KEYS || (!pairs.is_empty() && !self.response.is_empty()) {
            return None;
        }
        for (key, value) in pairs {
            match (key, text::number(value).filter(|bytes| LENGTHS.contains(bytes))) {
                ("SendTargets", _) => self.send_targets(value, session, directory),
                ("MaxRecvDataSegmentLength", Some(bytes)) => *segment_limit = bytes,
                ("MaxRecvDataSegmentLength", None) => text::put(&mut self.response, key, "Reject"),
                ("InitiatorAlias", _) => {}
                _ => text::put(&mut self.response, key, "NotUnderstood"),
            }
        }
        Some(())
    }

    fn send_targets(&mut self, value: &str, session: &SessionId, directory: &impl Directory) {
        // A normal session learns only of its own target.
        let wanted = |name: &str| {
            session.target.as_ref().is_none_or(|own| own == name)
                && (value == "All"
                    || value.eq_ignore_ascii_case(name)
                    || (value.is_empty() && session.target.is_some()))
        };
        for advert in directory.discover(&session.initiator).into_iter().filter(|advert| wanted(&advert.name)) {
            text::put(&mut self.response, "TargetName", advert.name);
            for (address, tag) in advert.addresses {
                // A scope is ours alone, and means nothing to the host.
                let address = SocketAddr::new(address.ip(), address.port());
                text::put(&mut self.response, "TargetAddress", format_args!("{address},{tag}"));
            }
        }
    }
}
