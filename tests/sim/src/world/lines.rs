//! Bare connections, on which a test may say anything at all.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;

use tiderace_rdma::Remote;

use super::World;
use crate::rdma::{Allows, Connect, PeerId, PeerState};
use crate::{HostSpec, Protocol};

/// No host has this number, so nobody is stepped when something arrives.
const NOBODY: usize = usize::MAX;
const RECEIVES: usize = 256;
const RECEIVE_BYTES: usize = 16 << 10;
/// Parts of the violations that a host can bring on itself.
const SELF_INFLICTED: [&str; 4] = ["remote key", "no receive posted", "sent to a host's receive", "came to a receive"];

#[derive(Clone, Copy, Debug)]
pub struct Line(Carrier);

#[derive(Clone, Copy, Debug)]
enum Carrier {
    Tcp(RawFd),
    Rdma(PeerId),
}

impl Line {
    pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
}

impl World {
    /// Connects from [`Line::ADDRESS`]. `private_data` is for RDMA.
    pub fn dial(&mut self, protocol: Protocol, private_data: Vec<u8>, reads: u8) -> Line {
        let line = self.start_dialling(protocol, private_data, reads);
        self.settle();
        line
    }

    /// As [`Self::dial`], but no time passes.
    pub fn start_dialling(&mut self, protocol: Protocol, private_data: Vec<u8>, reads: u8) -> Line {
        let (from, to) = (SocketAddr::from((Line::ADDRESS, 40000)), HostSpec::discovery(protocol).to());
        self.excuses = &SELF_INFLICTED;
        let carrier = self.machine.with(|machine| {
            if !Protocol::RDMA.contains(&protocol) {
                return Carrier::Tcp(machine.net.connect(&mut machine.env, NOBODY, from, to).expect("a listener"));
            }
            let peer = machine.rdma.connect(&mut machine.env, Connect { host: NOBODY, from, to, private_data, reads });
            (0..RECEIVES).for_each(|_| machine.rdma.peer(peer).post_receive(RECEIVE_BYTES));
            Carrier::Rdma(peer)
        });
        self.target.wake();
        Line(carrier)
    }

    pub fn is_up(&self, Line(carrier): Line) -> bool {
        self.machine.with(|machine| match carrier {
            Carrier::Tcp(socket) => machine.net.is_open(socket),
            Carrier::Rdma(peer) => machine.rdma.peer(peer).state != PeerState::Closed,
        })
    }

    pub fn say(&mut self, Line(carrier): Line, message: &[u8]) {
        self.machine.with(|machine| match carrier {
            Carrier::Tcp(socket) => machine.net.write(&mut machine.env, socket, message),
            Carrier::Rdma(peer) => machine.rdma.send(&mut machine.env, peer, message.into()),
        });
    }

    /// Sends only the first packet of a long message. Only over RDMA.
    pub fn begin_saying(&mut self, line: Line, message: &[u8]) {
        let Line(Carrier::Rdma(peer)) = line else { panic!("TCP has no messages") };
        self.machine.with(|machine| machine.rdma.peer(peer).stops_mid_message = true);
        self.say(line, message);
    }

    /// The next message, or over TCP all that has come.
    pub fn hear(&mut self, Line(carrier): Line) -> Option<Vec<u8>> {
        self.machine.with(|machine| match carrier {
            Carrier::Tcp(socket) => {
                let mut bytes = Vec::new();
                machine.net.read(&mut machine.env, socket, &mut bytes);
                Some(bytes).filter(|bytes| !bytes.is_empty())
            }
            Carrier::Rdma(peer) => {
                let (message, room) = machine.rdma.peer(peer).take_message()?;
                machine.rdma.peer(peer).post_receive(room);
                Some(message)
            }
        })
    }

    /// Opens memory to the target, for good. Only over RDMA.
    pub fn expose(&mut self, Line(carrier): Line, bytes: Vec<u8>, is_writable: bool) -> Remote {
        let Carrier::Rdma(peer) = carrier else { panic!("TCP has no remote access") };
        let allows = if is_writable { Allows::Write } else { Allows::Read };
        self.machine.with(|machine| machine.rdma.peer(peer).expose(&mut machine.env, bytes, allows))
    }

    /// Each exposed buffer that the target has written to, the newest last.
    pub fn placed(&self, Line(carrier): Line) -> Vec<Vec<u8>> {
        let Carrier::Rdma(peer) = carrier else { return Vec::new() };
        self.machine.with(|machine| machine.rdma.peer(peer).placed())
    }

    pub fn cut(&mut self, Line(carrier): Line) {
        self.machine.with(|machine| match carrier {
            Carrier::Tcp(socket) => machine.net.hang_up(&mut machine.env, socket),
            Carrier::Rdma(peer) => machine.rdma.hang_up(&mut machine.env, peer),
        });
        self.target.wake();
    }
}
