//! Authenticates an NVMe queue between its Connect and its opening, and again whenever its host asks.

use tiderace_bdev::CommandHandle;
use tiderace_nvme::dhchap::{Keys, Parties, Progress};
use tiderace_nvme::{Command, Connect, DISCOVERY_NQN, Namespaces, Reply, Status};
use tiderace_nvmf::{Notice, Opening};

use super::connections::ConnectionId;
use super::random::random;
use super::{Control, Platform};
use crate::data::NO_TARGET;

impl<P: Platform> Control<P> {
    pub(super) fn dhchap_keys(
        &self,
        id: ConnectionId,
        Connect { subsystem, host, .. }: &Connect,
    ) -> Vec<(String, Keys)> {
        let arrival = &self.connections[&id].arrival;
        let target = self.targets_at(arrival).map(|(_, it)| it).find(|it| it.nqn == *subsystem);
        let secrets =
            self.secrets(arrival, target, host).into_iter().filter(|_| target.is_some() || subsystem == DISCOVERY_NQN);
        secrets.filter_map(|it| Some((it.owner.clone(), it.dhchap.clone()?))).collect()
    }

    /// Of every queue, since a controller's id is easy to guess.
    pub(super) fn demand_authentication(&mut self, id: ConnectionId, handle: CommandHandle, connect: &Connect) {
        const MUST_AUTHENTICATE: u32 = 1 << 17;
        let Connect { queue, entries, flow_control, controller, .. } = *connect;
        let opening = Opening {
            queue,
            entries,
            flow_control,
            target: NO_TARGET,
            namespaces: Namespaces::default(),
            errors: None,
        };
        self.tell_queue(id, Notice::Challenge(opening));
        self.reply(id, handle, Reply::value(u32::from(controller) | MUST_AUTHENTICATE));
    }

    pub(super) fn authenticate_queue(
        &mut self,
        id: ConnectionId,
        handle: CommandHandle,
        command: &Command,
        data: &[u8],
    ) {
        const DHCHAP: [u8; 3] = [1, 1, 0xe9];
        let is_living = self.record(id).ending.is_none();
        let Some(connect) = self.nvme_login(id).connect.clone().filter(|_| is_living && command.bytes(41) == DHCHAP)
        else {
            return self.reply(id, handle, Status::INVALID_FIELD.into());
        };
        let parties =
            Parties { host: &connect.host, subsystem: &connect.subsystem, keys: self.dhchap_keys(id, &connect) };
        let login = self.nvme_login(id);
        let (data, progress) = match command.sends_data() {
            true => (Vec::new(), login.authentication.send(data, parties, random())),
            false => login.authentication.receive(),
        };
        let (reply, is_open) = (Reply { data, ..Status::SUCCESS.into() }, login.member.is_some());
        match progress {
            Progress::Failed(cause) => self.refuse_queue(id, handle, (reply, cause)),
            Progress::Proven(proven) if !is_open => {
                self.record(id).who.iter_mut().for_each(|who| who.proven.clone_from(&proven));
                self.open_queue(id, handle, reply);
            }
            Progress::Proven(_) | Progress::Unfinished => self.reply(id, handle, reply),
        }
    }
}
