//! The command that makes a connection one of a controller's queues.

use std::time::Duration;

use tiderace_bdev::Registrant;

use crate::{Command, Reply, Status};

pub const CONNECT_DATA_BYTES: u32 = 1024;
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
const IN_DATA: isize = 1 << 16;

/// What a refusal points at, by its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Queue = 42,
    QueueSize = 44,
    Controller = IN_DATA | 16,
    Subsystem = IN_DATA | 256,
    Host = IN_DATA | 512,
}

impl Field {
    pub fn refusal(self, status: Status) -> Reply {
        Reply { result: self as u64, ..status.into() }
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
    let len = field.iter().position(|&byte| byte == 0).filter(|&len| len <= Registrant::MAX_NAME_BYTES)?;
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
        const ANY_CONTROLLER: u16 = 0xffff;
        let bad = |field: Field, why| (field.refusal(Status::CONNECT_PARAMETER), why);
        let data: &[u8; CONNECT_DATA_BYTES as usize] =
            data.try_into().map_err(|_| (Status::SGL_LENGTH_INVALID.into(), "its Connect data is not 1024 bytes"))?;
        if command.u16(40) != 0 {
            return Err((Status::CONNECT_FORMAT.into(), "its Connect command has an unknown format"));
        }
        let (queue, controller) = (command.u16(42), u16::from_le_bytes([data[16], data[17]]));
        let most = if queue == 0 { crate::ADMIN_QUEUE_ENTRIES } else { max_entries };
        if !(1..most).contains(&command.u16(44)) {
            return Err(bad(Field::QueueSize, "its queue has under 2 entries, or more than the controller takes"));
        }
        if queue == 0 && controller != ANY_CONTROLLER {
            return Err(bad(Field::Controller, "it asks for a static controller, and ours are dynamic"));
        }
        Ok(Self {
            queue,
            entries: command.u16(44) + 1,
            flow_control: command.0[46] & 0x04 == 0,
            keep_alive: Duration::from_millis(command.u32(48).into()),
            host_id: std::array::from_fn(|index| data[index]),
            controller,
            subsystem: nqn(&data[256..512]).ok_or_else(|| bad(Field::Subsystem, "its subsystem NQN is malformed"))?,
            // spdk_nvme_perf has no name unless it is given one.
            host: nqn(&data[512..768])
                .filter(|host| !is_of_another_protocol(host))
                .ok_or_else(|| bad(Field::Host, "its host NQN is malformed"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::put;

    #[test]
    fn a_host_may_have_no_name_but_not_another_protocols_or_an_endless_one() {
        for (host, is_taken) in
            [("nqn.a", true), ("", true), ("plain", true), ("iqn.a", false), (&"nqn.".repeat(64), false)]
        {
            let (mut command, mut data) = (Command([0; 64]), [0; 1024]);
            command.0[44] = 31;
            put(&mut data, 16, &[0xff; 2]);
            put(&mut data, 512, host.as_bytes());
            assert_eq!(Connect::parse(&command, &data, 2).is_ok(), is_taken, "{host}");
        }
    }
}
