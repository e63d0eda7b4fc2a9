//! Carries out what the RDMA fabric asks for.

use tiderace_iscsi::iser;
use tiderace_rdma::{Offer, Output};
use tiderace_reactor::{Cause, Time, Workers};

use super::connections::Arrival;
use super::{Control, Done, Platform};
use crate::data::{Link, ToCore};

impl<P: Platform> Control<P> {
    pub(super) fn advance_fabric(&mut self) -> Time {
        loop {
            let next = self.fabric.advance(self.now);
            let mut idle = true;
            while let Some(output) = self.fabric.next_output() {
                self.carry_out(output);
                idle = false;
            }
            if idle {
                return next;
            }
        }
    }

    fn carry_out(&mut self, output: Output<P::Verbs>) {
        match output {
            Output::Work(lane, job) => self.workers.run(lane, || Done::Fabric(job())),
            Output::Offer(offer) => self.consider(offer),
            Output::Refused { listener, peer, cause } => self.refused(self.listeners.of_fabric(listener), peer, cause),
            Output::Built(link, endpoint) => {
                self.attach(self.by_link[&link], Link::Rdma(endpoint, iser::Framing::default()))
            }
            Output::Close(link, cause) => self.close(self.by_link[&link], cause),
            Output::Gone(link) => {
                let id = self.by_link.remove(&link).expect("an accepted link has a connection");
                self.forget(id);
            }
            Output::Release(core, buffers) => self.cores[core].send(ToCore::Release(buffers)),
            Output::AttachQueue(core, id, cq) => self.cores[core].send(ToCore::AttachQueue(id, cq)),
            Output::DetachQueue(core, id) => self.cores[core].send(ToCore::DetachQueue(id)),
            Output::Notice(line, bad) => self.journal.record("rdma", bad, line, self.now),
        }
    }

    fn consider(&mut self, Offer { link, listener, peer, local, device, numa_node, max_work_requests, .. }: Offer) {
        let listener = self.listeners.of_fabric(listener);
        let (plan, window) =
            iser::plan(self.config.ports[self.listeners.entries[listener].port].queue_depth, max_work_requests);
        if !self.fabric.has_room_for(&plan) {
            let cause = Cause::Refused("RDMA connections have 2 GiB of message rings already; lower queue_depth");
            return self.fabric.reject(link, cause, Vec::new());
        }
        match self.place(Arrival { listener, peer, local, window, rdma: Some((link, device)) }, numa_node) {
            Ok((id, placement)) => {
                self.by_link.insert(link, id);
                self.fabric.accept(link, plan, placement);
            }
            Err(cause) => self.fabric.reject(link, cause, Vec::new()),
        }
    }
}
