//! NVMe/RDMA: the connection request, and capsules in Sends.

use tiderace_bdev::{CommandHandle, Storage};
use tiderace_nvme::{ADMIN_QUEUE_ENTRIES, COMMAND_BYTES, Command, Completion, Fabric, MAX_IO_QUEUES};
use tiderace_rdma::{Inbound, Outbound, Plan, Remote};
use tiderace_reactor::{Buffer, Cause, Data, narrow};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::Queue;
use crate::mover::{HostBuffer, Mover, Part, Place};
use crate::wire::rdma::{CmAccept, CmReject, CmRequest, sts};

/// A status for the host, and what it means here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection(u16, pub Cause);

impl Rejection {
    pub fn no_resources(cause: Cause) -> Self {
        Self(sts::NO_RESOURCES, cause)
    }

    pub fn encode(self) -> Vec<u8> {
        let mut reject = CmReject::new_zeroed();
        reject.sts.set(self.0);
        reject.as_bytes().to_vec()
    }
}

/// The queue that a connection request is for, and the shape of its connection. `fabric` fits the device.
pub fn plan(request: &[u8], fabric: Fabric, max_work_requests: u32) -> Result<(u16, Plan), Rejection> {
    let malformed = |status| Rejection(status, Cause::Protocol("its request is not NVMe's; check the port number"));
    let Ok((request, _)) = CmRequest::read_from_prefix(request) else { return Err(malformed(sts::INVALID_LENGTH)) };
    if request.recfmt.get() != 0 {
        return Err(malformed(sts::INVALID_RECFMT));
    }
    let queue = request.qid.get();
    if queue > MAX_IO_QUEUES {
        let why = "it asks for more than 128 I/O queues; lower --nr-io-queues";
        return Err(Rejection(sts::INVALID_QID, Cause::Refused(why)));
    }
    let hsqsize = request.hsqsize.get();
    let most = if queue == 0 { ADMIN_QUEUE_ENTRIES } else { fabric.max_entries };
    if !(1..most).contains(&hsqsize) {
        let why = "its queue has under 2 entries, or more than the controller takes; lower --queue-size";
        return Err(Rejection(sts::INVALID_HSQSIZE, Cause::Refused(why)));
    }
    if request.hrqsize.get() < hsqsize {
        return Err(malformed(sts::INVALID_HRQSIZE));
    }
    let crqsize = (hsqsize + 1).min(u16::try_from(max_work_requests).unwrap_or(u16::MAX));
    Ok((queue, plan_for(crqsize, fabric.capsule_data_bytes, max_work_requests)))
}

/// The shape of a connection for a queue of so many entries.
pub fn plan_for(entries: u16, capsule_data_bytes: u32, max_work_requests: u32) -> Plan {
    let mut accept = CmAccept::new_zeroed();
    accept.crqsize.set(entries);
    Plan {
        receives: entries.into(),
        receive_bytes: narrow(COMMAND_BYTES) + capsule_data_bytes,
        sends: Plan::sends_for(entries.into(), max_work_requests),
        send_bytes: narrow(Completion::BYTES),
        long_send_bytes: 0,
        response_bytes: narrow(Completion::BYTES),
        reply: accept.as_bytes().to_vec(),
    }
}

/// What an RDMA connection remembers between turns, beside its queue.
pub struct Framing {
    can_invalidate: bool,
}

impl Framing {
    pub fn new(can_invalidate: bool) -> Self {
        Self { can_invalidate }
    }

    /// Hands the queue what has arrived, and sends what it has ready.
    pub fn poll(
        &mut self,
        queue: &mut Queue,
        inbound: &mut Inbound,
        outbound: &mut Outbound,
        storage: &mut Storage,
    ) -> Result<(), Cause> {
        while let Some((tag, buffer)) = outbound.next_fetched(&mut storage.pool) {
            queue.fetched(CommandHandle::from_tag(queue.slot(), tag), buffer, storage);
        }
        let mover = &mut RdmaMover { outbound, can_invalidate: self.can_invalidate };
        while let Some(message) = inbound.peek() {
            let Ok((command, capsule)) = Command::read_from_prefix(message) else {
                return Err(Cause::Protocol("a capsule is too short"));
            };
            queue.command(&command, Ok(capsule), mover, storage)?;
            inbound.consume();
        }
        queue.run(mover, storage);
        Ok(())
    }
}

struct RdmaMover<'a> {
    outbound: &'a mut Outbound,
    can_invalidate: bool,
}

#[inline]
fn remote(part: Part) -> Remote {
    let Place::Keyed { remote, .. } = part.host.place else { unreachable!("other data moves without the mover") };
    remote.at(part.offset)
}

impl Mover for RdmaMover<'_> {
    const KEYED: bool = true;

    #[inline]
    fn has_room(&self) -> bool {
        self.outbound.has_room(2, 0)
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion, host: HostBuffer) {
        let key = match host.place {
            Place::Keyed { remote, invalidate: true } if self.can_invalidate => Some(remote.key),
            _ => None,
        };
        self.outbound.send_invalidating(Completion::BYTES, key).copy_from_slice(completion.as_bytes());
    }

    #[inline(always)]
    fn send(&mut self, part: Part, data: Data, completion: Option<Completion>, _: bool) {
        self.outbound.write(data, remote(part));
        if let Some(completion) = completion {
            self.complete(completion, part.host);
        }
    }

    fn fetch(&mut self, part: Part, len: u32, buffer: Buffer, handle: CommandHandle) {
        self.outbound.read(buffer, 0, len, remote(part), handle.tag());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FABRIC: Fabric =
        Fabric { transport: tiderace_nvme::Transport::Rdma, max_entries: 128, capsule_data_bytes: 0 };

    fn request(fields: [u16; 4]) -> Vec<u8> {
        fields.into_iter().flat_map(u16::to_le_bytes).chain([0; 24]).collect()
    }

    #[test]
    fn each_entry_gets_a_receive_and_each_bad_request_its_status() {
        for (fields, receives) in [([0, 0, 32, 31], 32), ([0, 3, 128, 127], 128)] {
            let (queue, plan) = plan(&request(fields), FABRIC, 1 << 20).unwrap();
            assert_eq!((queue, plan.receives, plan.reply[2]), (fields[1], receives.into(), receives));
        }
        let refused = [[1, 0, 32, 31], [0, 129, 32, 31], [0, 1, 129, 128], [0, 1, 8, 31]].map(request);
        for (request, status) in [vec![0; 31]].iter().chain(&refused).zip(1..) {
            assert_eq!(plan(request, FABRIC, 1 << 20).unwrap_err().encode(), [0, 0, status, 0]);
        }
    }
}
