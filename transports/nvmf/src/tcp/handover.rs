//! The byte stream's part in an upgrade.

use tiderace_handover::NvmeTcp;
use tiderace_reactor::{Cause, wide};
use tiderace_tcp::Inbound;
use zerocopy::FromBytes;

use super::writer::Options;
use super::{Framing, State};
use crate::Queue;
use crate::wire::tcp::{CommonHeader, pdu_type};

/// What is to be done with the unread bytes in the pause.
pub(super) enum InPause {
    Read,
    /// So many have been set aside. None, if more must come first.
    SetAside(usize),
    Leave,
}

impl Framing {
    /// Only what an open command waits for is read, and only while one does.
    #[cold]
    pub(super) fn sort_input(&self, inbound: &mut Inbound, queue: &Queue) -> Result<InPause, Cause> {
        if !self.needs_input(queue) || (inbound.is_pause_ending() && !self.is_amid_pdu()) {
            return Ok(InPause::Leave);
        }
        if !inbound.is_setting_aside() {
            let Ok((common, _)) = CommonHeader::read_from_prefix(inbound.unread()) else { return Ok(InPause::Read) };
            let pdu_bytes = wide(common.plen.get());
            let is_new_command = matches!(self.state, State::Header)
                && common.pdu_type == pdu_type::CAPSULE_CMD
                && !queue.awaits_fused_command();
            // A length that cannot be is refused at once.
            if !is_new_command || !(size_of::<CommonHeader>()..=Inbound::LONGEST_WAIT).contains(&pdu_bytes) {
                return Ok(InPause::Read);
            }
            inbound.set_aside(pdu_bytes);
        }
        inbound.set_more_aside().map(InPause::SetAside)
    }

    /// Whether an open command waits for its host.
    pub fn needs_input(&self, queue: &Queue) -> bool {
        self.is_amid_pdu() || queue.awaits_data_pdu() || queue.awaits_fused_command()
    }

    pub fn is_amid_pdu(&self) -> bool {
        matches!(self.state, State::Payload(_))
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Initializing | State::Header)
    }

    /// `None` before the ICReq.
    pub fn save(&self) -> Option<NvmeTcp> {
        let Options { header_digest, data_digest, data_offset } = self.options;
        matches!(self.state, State::Header).then_some(NvmeTcp { header_digest, data_digest, data_offset })
    }

    pub fn restore(saved: Option<&NvmeTcp>) -> Result<Self, &'static str> {
        let Some(&NvmeTcp { header_digest, data_digest, data_offset }) = saved else { return Ok(Self::default()) };
        let least = Options::new(header_digest, data_digest, 0).data_offset;
        if !(least..=Options::MAX_DATA_OFFSET).contains(&data_offset) {
            return Err("the offset of its data makes no sense");
        }
        Ok(Self {
            options: Options { header_digest, data_digest, data_offset },
            state: State::Header,
            ..Self::default()
        })
    }
}
