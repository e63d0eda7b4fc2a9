//! Text requests after the login: SendTargets, in as many PDUs as it takes (RFC 7143, 11.10 and appendix C).

use std::net::SocketAddr;

use tiderace_reactor::{Cause, wide};
use zerocopy::{FromZeros, IntoBytes};

use super::directory::{Directory, SessionId};
use crate::message::{AfterReply, Reply};
use crate::parameters::LENGTHS;
use crate::pdu::{CONTINUE, FINAL, NO_TAG, Pdu, Reject, ResponseNumbers, TextRequest, TextResponse, opcode};
use crate::text::{self, MAX_TEXT_BYTES};

/// In one request. Each may get an answer many times its size, which is kept until the initiator asks for it.
const MAX_KEYS: usize = 128;
/// The transfer tag of an exchange that is not over. A session has one at a time.
const UNFINISHED_TAG: u32 = 1;

#[derive(Default)]
pub(super) struct TextExchange {
    request: Vec<u8>,
    response: Vec<u8>,
    sent: usize,
}

impl TextExchange {
    pub fn resumed(request: Vec<u8>, response: Vec<u8>) -> Self {
        Self { request, response, sent: 0 }
    }

    /// What has come of the request, and what has yet to go of the response.
    pub fn unfinished(&self) -> (&[u8], &[u8]) {
        (&self.request, &self.response[self.sent..])
    }

    /// `segment_limit` is the initiator's, and `ceiling` the most that its transport really takes.
    pub fn handle(
        &mut self,
        request: &TextRequest,
        data: &[u8],
        session: &SessionId,
        segment_limit: &mut u32,
        ceiling: u32,
        directory: &impl Directory,
    ) -> Reply {
        if request.target_transfer_tag.get() == NO_TAG {
            *self = Self::default();
        }
        self.request.extend(data);
        let limit_before = *segment_limit;
        let continues = request.flags & CONTINUE != 0;
        let understood = self.request.len() <= MAX_TEXT_BYTES
            && (continues || self.answer(session, segment_limit, directory).is_some());
        if !understood {
            *self = Self::default();
            let cause = Cause::Protocol("a text request is malformed, or asks for too much");
            let reject = Reject::new(Reject::PROTOCOL_ERROR, ResponseNumbers::new_zeroed());
            return Reply { header: reject.header(), data: request.as_bytes().into(), then: AfterReply::Close(cause) };
        }
        let end = self.response.len().min(self.sent + wide(limit_before.min(*segment_limit).min(ceiling)));
        let data = self.response[self.sent..end].to_vec();
        self.sent = end;
        let mut response = TextResponse {
            opcode: opcode::TEXT_RESPONSE,
            initiator_task_tag: request.initiator_task_tag,
            target_transfer_tag: UNFINISHED_TAG.into(),
            ..TextResponse::new_zeroed()
        };
        if end < self.response.len() {
            response.flags = CONTINUE;
        } else {
            self.response = Vec::new();
            self.sent = 0;
            if request.flags & FINAL != 0 && !continues {
                response.flags = FINAL;
                response.target_transfer_tag.set(NO_TAG);
            }
        }
        let then = if *segment_limit == limit_before {
            AfterReply::Continue
        } else {
            AfterReply::LimitSegments(*segment_limit)
        };
        Reply { header: response.header(), data, then }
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
        for discovered in
            directory.discover(&session.initiator).into_iter().filter(|discovered| wanted(&discovered.name))
        {
            text::put(&mut self.response, "TargetName", discovered.name);
            for (address, tag) in discovered.addresses {
                // A scope is ours alone, and means nothing to the host.
                let address = SocketAddr::new(address.ip(), address.port());
                text::put(&mut self.response, "TargetAddress", format_args!("{address},{tag}"));
            }
        }
    }
}
