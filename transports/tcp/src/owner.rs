//! Asks the kernel which user owns the other end of a local TCP connection (sock_diag(7)).

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
const LOOPBACK_INTERFACE: u32 = 1;
const ANY_STATE: u32 = u32::MAX;
const NO_COOKIE: [u8; 8] = [0xff; 8];

/// A `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
// In the reply, which is a `nlmsghdr` and an `inet_diag_msg`.
const TYPE_AT: usize = 4;
const STATE_AT: usize = 17;
const UID_AT: usize = 80;
const INODE_AT: usize = 84;

pub(crate) struct Owners(Socket);

fn padded(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

fn field<const N: usize>(reply: &[u8], at: usize) -> Option<[u8; N]> {
    reply.get(at..)?.first_chunk().copied()
}

impl Owners {
    /// Also asks once, about `any`, so that the kernel loads its modules for this now and not when a host waits.
    pub fn open(any: SocketAddr) -> io::Result<Self> {
        let protocol = Protocol::from(NETLINK_SOCK_DIAG);
        let owners = Self(Socket::new(Domain::from(AF_NETLINK), Type::DGRAM.nonblocking(), Some(protocol))?);
        owners.of(any, any);
        Ok(owners)
    }

    /// The user of the open socket at `from` that is connected to `to`. The kernel answers within the send.
    pub fn of(&self, from: SocketAddr, to: SocketAddr) -> Option<u32> {
        let from_address = from.ip().to_canonical();
        let to_address = to.ip().to_canonical();
        let family = if from_address.is_ipv4() { AF_INET } else { AF_INET6 };
        let sequence_and_sender = [0; 8];
        let request: [&[u8]; 12] = [
            &REQUEST_BYTES.to_ne_bytes(),
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            &sequence_and_sender,
            &[family, IPPROTO_TCP, 0, 0],
            &ANY_STATE.to_ne_bytes(),
            &from.port().to_be_bytes(),
            &to.port().to_be_bytes(),
            &padded(from_address),
            &padded(to_address),
            &LOOPBACK_INTERFACE.to_ne_bytes(),
            &NO_COOKIE,
        ];
        self.0.send(&request.concat()).ok()?;
        let mut reply = [0; 512];
        let len = (&self.0).read(&mut reply).ok()?;
        let reply = &reply[..len];
        // Without such a connection, the kernel describes a listener on that port. A socket that has been closed has
        // no inode, and may show user 0.
        let is_open = u16::from_ne_bytes(field(reply, TYPE_AT)?) == SOCK_DIAG_BY_FAMILY
            && field(reply, STATE_AT)? != [TCP_LISTEN]
            && u32::from_ne_bytes(field(reply, INODE_AT)?) != 0;
        if !is_open {
            return None;
        }
        field(reply, UID_AT).map(u32::from_ne_bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_open_socket_has_an_owner_and_a_closed_one_or_a_listener_has_none() {
        let us = std::fs::metadata("/proc/self").unwrap().uid();
        for (listen, connect) in [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")] {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let local = listener.local_addr().unwrap();
            let client = TcpStream::connect((connect, local.port())).unwrap();
            let (_accepted, peer) = listener.accept().unwrap();
            let owners = Owners::open(local).unwrap();
            assert_eq!(owners.of(peer, local), Some(us), "{connect}");
            assert_eq!(owners.of(local, local), None);
            drop(client);
            assert_eq!(owners.of(peer, local), None);
        }
    }
}
