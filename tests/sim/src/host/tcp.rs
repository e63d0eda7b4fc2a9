//! A host's PDUs on a simulated TCP stream.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use tiderace_test_initiator::keys::Keys;
use tiderace_test_initiator::pdu::Pdu;
use tiderace_test_initiator::{Command, Digests};

use super::Result;
use super::iscsi::{Link, Mover};
use crate::machine::Machine;

pub(super) struct TcpMover {
    /// `None` if the connection was refused.
    socket: Option<RawFd>,
    digests: Digests,
    receive_buffer: Vec<u8>,
    consumed: usize,
}

impl TcpMover {
    pub fn connect(machine: &mut Machine, host: usize, from: SocketAddr, to: SocketAddr) -> Self {
        let socket = machine.net.connect(&mut machine.env, host, from, to);
        Self { socket, digests: Digests::default(), receive_buffer: Vec::new(), consumed: 0 }
    }
}

impl Mover for TcpMover {
    fn link(&self, machine: &mut Machine) -> Link {
        if self.socket.is_some_and(|socket| machine.net.is_open(socket)) { Link::Open } else { Link::Closed }
    }

    fn adapt_offer(&self, _: &mut Keys) {}

    fn logged_in(&mut self, _: &mut Machine, _: &Keys, digests: Digests) -> Result<()> {
        self.digests = digests;
        Ok(())
    }

    fn send(&mut self, machine: &mut Machine, pdu: &Pdu) {
        if let Some(socket) = self.socket {
            machine.net.write(&mut machine.env, socket, &self.digests.frame(pdu));
        }
    }

    fn send_command(&mut self, machine: &mut Machine, pdu: &Pdu, _: &Command, _: usize) {
        self.send(machine, pdu);
    }

    fn receive(&mut self, machine: &mut Machine) -> Result<Option<Pdu>> {
        if let Some(socket) = self.socket {
            machine.net.read(&mut machine.env, socket, &mut self.receive_buffer);
        }
        let Some((pdu, len)) = self.digests.unframe(&self.receive_buffer[self.consumed..])? else {
            self.receive_buffer.drain(..std::mem::take(&mut self.consumed));
            return Ok(None);
        };
        self.consumed += len;
        Ok(Some(pdu))
    }

    fn take_placed(&mut self, _: &mut Machine, _: u32) -> Option<Vec<u8>> {
        None
    }

    fn vanish(&mut self, machine: &mut Machine) {
        if let Some(socket) = self.socket.take() {
            machine.net.cut_off(&machine.env, socket);
        }
    }

    fn hang_up(&mut self, machine: &mut Machine) {
        self.socket.into_iter().for_each(|socket| machine.net.hang_up(&mut machine.env, socket));
    }
}
