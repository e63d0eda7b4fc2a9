//! The command that makes a connection one of a controller's queues.

use std::mem::offset_of;
use std::time::Duration;

use tiderace_handover::NvmeConnect;
use tiderace_settings::MAX_NAME_BYTES;
use zerocopy::FromBytes;

use crate::wire::fabrics::{ConnectCommand, ConnectData, DYNAMIC_CONTROLLER};
use crate::{ADMIN_QUEUE_ENTRIES, Command, Reply, Status};

pub const CONNECT_DATA_BYTES: u32 = 1024;

/// The parameter that a refusal points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Queue,
    QueueSize,
    Controller,
    Subsystem,
    Host,
}

impl Field {
    /// Its result is the parameter's offset, and a bit that says whether that is in the command or in its data.
    pub fn refusal(self, status: Status) -> Reply {
        const IN_COMMAND: usize = offset_of!(Command, cdw10_to_15);
        const IN_DATA: usize = 1 << 16;
        let location = match self {
            Self::Queue => IN_COMMAND + offset_of!(ConnectCommand, qid),
            Self::QueueSize => IN_COMMAND + offset_of!(ConnectCommand, sqsize),
            Self::Controller => IN_DATA + offset_of!(ConnectData, cntlid),
            Self::Subsystem => IN_DATA + offset_of!(ConnectData, subnqn),
            Self::Host => IN_DATA + offset_of!(ConnectData, hostnqn),
        };
        Reply { result: location as u64, ..status.into() }
    }
}

#[derive(Clone, Debug)]
pub struct Connect {
    pub queue: u16,
    pub entries: u16,
    /// Whether the host wants to be told the head of its submission queue.
    pub flow_control: bool,
    /// Zero is none.
    pub keep_alive: Duration,
    pub host_id: [u8; 16],
    /// Only for an I/O queue.
    pub controller: u16,
    pub subsystem: String,
    pub host: String,
}

fn nqn(field: &[u8]) -> Option<String> {
    let len = field.iter().position(|&byte| byte == 0).filter(|&len| len <= MAX_NAME_BYTES)?;
    String::from_utf8(field[..len].to_vec()).ok()
}

/// Access is granted by name, so an NVMe host may not take that of an iSCSI or SRP initiator.
fn is_of_another_protocol(name: &str) -> bool {
    let start = name.get(..4).unwrap_or_default();
    ["iqn.", "eui.", "naa.", "srp:"].iter().any(|prefix| prefix.eq_ignore_ascii_case(start))
}

impl Connect {
    /// An error also says why in words.
    pub fn parse(command: &Command, data: &[u8], max_entries: u16) -> Result<Self, (Reply, &'static str)> {
        let bad = |field: Field, why| (field.refusal(Status::CONNECT_PARAMETER), why);
        let Ok(data) = ConnectData::read_from_bytes(data) else {
            return Err((Status::SGL_LENGTH_INVALID.into(), "its Connect data is not 1024 bytes"));
        };
        let fields: ConnectCommand = command.dwords();
        if fields.recfmt.get() != 0 {
            return Err((Status::CONNECT_FORMAT.into(), "its Connect command has an unknown format"));
        }
        let queue = fields.qid.get();
        let controller = data.cntlid.get();
        let most = if queue == 0 { ADMIN_QUEUE_ENTRIES } else { max_entries };
        if !(1..most).contains(&fields.sqsize.get()) {
            return Err(bad(Field::QueueSize, "its queue has under 2 entries, or more than the controller takes"));
        }
        if queue == 0 && controller != DYNAMIC_CONTROLLER {
            return Err(bad(Field::Controller, "it asks for a static controller, and ours are dynamic"));
        }
        Ok(Self {
            queue,
            entries: fields.sqsize.get() + 1,
            flow_control: fields.cattr & ConnectCommand::DISABLE_SQ_FLOW_CONTROL == 0,
            keep_alive: Duration::from_millis(u64::from(fields.kato.get())),
            host_id: data.hostid,
            controller,
            subsystem: nqn(&data.subnqn).ok_or_else(|| bad(Field::Subsystem, "its subsystem NQN is malformed"))?,
            // spdk_nvme_perf has no name unless it is given one.
            host: nqn(&data.hostnqn)
                .filter(|host| !is_of_another_protocol(host))
                .ok_or_else(|| bad(Field::Host, "its host NQN is malformed"))?,
        })
    }
}

impl From<&Connect> for NvmeConnect {
    fn from(connect: &Connect) -> Self {
        Self {
            queue: connect.queue,
            entries: connect.entries,
            flow_control: connect.flow_control,
            keep_alive_ms: u32::try_from(connect.keep_alive.as_millis()).unwrap_or(u32::MAX),
            controller: connect.controller,
            host_id: connect.host_id,
            host_nqn: connect.host.clone(),
            subsystem_nqn: connect.subsystem.clone(),
        }
    }
}

impl From<&NvmeConnect> for Connect {
    fn from(saved: &NvmeConnect) -> Self {
        Self {
            queue: saved.queue,
            entries: saved.entries,
            flow_control: saved.flow_control,
            keep_alive: Duration::from_millis(saved.keep_alive_ms.into()),
            controller: saved.controller,
            host_id: saved.host_id,
            host: saved.host_nqn.clone(),
            subsystem: saved.subsystem_nqn.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_may_have_no_name_but_not_another_protocols_or_an_endless_one() {
        for (host, is_taken) in
            [("nqn.a", true), ("", true), ("plain", true), ("iqn.a", false), (&"nqn.".repeat(64), false)]
        {
            let mut command = [0u8; 64];
            command[44] = 31;
            let command = Command::read_from_bytes(&command).unwrap();
            let mut data = [0u8; 1024];
            data[16..18].fill(0xff);
            data[512..512 + host.len()].copy_from_slice(host.as_bytes());
            assert_eq!(Connect::parse(&command, &data, 2).is_ok(), is_taken, "{host}");
        }
    }
}
