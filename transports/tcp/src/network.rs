//! Listening, accepting and the socket calls of TLS handshakes, which the control core does.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tiderace_reactor::{Errno, Handle};
use tiderace_tls::Secrets;

use crate::owner::Owners;

/// Connections that may wait to be accepted. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// Watched sockets that one call reports.
const READY_AT_ONCE: usize = 64;

pub struct Accepted {
    pub socket: Handle,
    pub peer: SocketAddr,
    pub local: SocketAddr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ListenOptions {
    pub tos: Option<u8>,
    /// The kernel probes an idle peer, and fails the connection after about this long without an answer.
    pub silence_limit: Duration,
}

/// No call blocks, unless it says so.
pub trait Network {
    type Listener;

    /// Also gives the address that was bound, which differs where the port was 0.
    fn listen(&mut self, address: SocketAddr, options: ListenOptions) -> io::Result<(Self::Listener, SocketAddr)>;
    fn accept(&mut self, listener: &Self::Listener) -> io::Result<Option<Accepted>>;
    /// Readable when there is a connection to accept.
    fn descriptor(listener: &Self::Listener) -> RawFd;

    /// Fails with `AGAIN` instead of waiting.
    fn receive(&mut self, socket: &Handle, into: &mut [u8]) -> Result<usize, Errno>;
    /// For the few bytes of a handshake, which a new socket always has room for.
    fn send_all(&mut self, socket: &Handle, bytes: &[u8]) -> Result<(), Errno>;
    /// [`Self::take_ready`] gives `token` once, when there is something to receive. [`Self::unwatch`] must follow that.
    fn watch(&mut self, socket: &Handle, token: u64) -> Result<(), Errno>;
    fn unwatch(&mut self, socket: &Handle);
    /// Some of the tokens that are due.
    fn take_ready(&mut self) -> Vec<u64>;
    /// Readable while a token is due.
    fn watch_descriptor(&self) -> Option<RawFd>;

    /// As [`tiderace_tls::kernel::install`], so it may block.
    fn install_tls(_socket: &Handle, secrets: Secrets) -> Result<Option<Secrets>, Errno> {
        Ok(Some(secrets))
    }

    /// The user of this machine whose socket is the other end of a loopback connection, if that can be told.
    fn peer_user(&self, _listener: &Self::Listener, _accepted: &Accepted) -> Option<u32> {
        None
    }

    /// How many connections this process can have open, if there is a limit.
    fn max_connections(&self) -> Option<usize> {
        None
    }
}

#[derive(Default)]
pub struct KernelNetwork {
    /// Made when it is first needed.
    epoll: Option<OwnedFd>,
}

pub struct KernelListener {
    socket: Socket,
    /// Only where a peer can come over loopback.
    owners: Option<Owners>,
}

impl KernelListener {
    /// For a socket that listens already. Also gives its address.
    pub fn of(socket: OwnedFd) -> io::Result<(Self, SocketAddr)> {
        let socket = Socket::from(socket);
        let bound = ip_address(socket.local_addr())?;
        let is_local = bound.ip().is_loopback() || bound.ip().is_unspecified();
        let owners = if is_local { Owners::open(bound).ok() } else { None };
        Ok((Self { socket, owners }, bound))
    }
}

impl AsFd for KernelListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn ip_address(address: io::Result<socket2::SockAddr>) -> io::Result<SocketAddr> {
    address?.as_socket().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

impl Network for KernelNetwork {
    type Listener = KernelListener;

    /// A quarter of the descriptors are left to volumes and all else.
    fn max_connections(&self) -> Option<usize> {
        usize::try_from(rustix::process::getrlimit(rustix::process::Resource::Nofile).current? / 4 * 3).ok()
    }

    fn listen(
        &mut self,
        address: SocketAddr,
        ListenOptions { tos, silence_limit }: ListenOptions,
    ) -> io::Result<(KernelListener, SocketAddr)> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these. We gather messages ourselves, so the kernel must not wait for more.
        socket.set_tcp_nodelay(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        match tos {
            Some(tos) if address.is_ipv6() => socket.set_tclass_v6(tos.into())?,
            Some(tos) => socket.set_tos_v4(tos.into())?,
            None => {}
        }
        // The kernel counts whole seconds.
        let part = |parts: u32| (silence_limit / parts).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(part(2)).with_interval(part(8)).with_retries(4))?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        KernelListener::of(socket.into())
    }

    fn accept(&mut self, listener: &KernelListener) -> io::Result<Option<Accepted>> {
        match listener.socket.accept() {
            Ok((socket, peer)) => {
                let peer = ip_address(Ok(peer))?;
                let local = ip_address(socket.local_addr())?;
                Ok(Some(Accepted { socket: OwnedFd::from(socket).into(), peer, local }))
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn descriptor(listener: &KernelListener) -> RawFd {
        listener.socket.as_raw_fd()
    }

    fn receive(&mut self, socket: &Handle, into: &mut [u8]) -> Result<usize, Errno> {
        rustix::net::recv(socket, into, RecvFlags::DONTWAIT).map(|(bytes, _)| bytes)
    }

    fn send_all(&mut self, socket: &Handle, bytes: &[u8]) -> Result<(), Errno> {
        let sent = rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        if sent == bytes.len() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    fn watch(&mut self, socket: &Handle, token: u64) -> Result<(), Errno> {
        let epoll = match &self.epoll {
            Some(epoll) => epoll,
            None => self.epoll.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        };
        epoll::add(epoll, socket, epoll::EventData::new_u64(token), epoll::EventFlags::IN | epoll::EventFlags::ONESHOT)
    }

    fn unwatch(&mut self, socket: &Handle) {
        if let Some(epoll) = &self.epoll {
            // It fails only for a socket that is not watched.
            _ = epoll::delete(epoll, socket);
        }
    }

    fn take_ready(&mut self) -> Vec<u64> {
        let mut events = Vec::with_capacity(READY_AT_ONCE);
        if let Some(epoll) = &self.epoll {
            // What an interrupted call has left is still due.
            _ = epoll::wait(epoll, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()));
        }
        events.iter().map(|event| event.data.u64()).collect()
    }

    fn watch_descriptor(&self) -> Option<RawFd> {
        self.epoll.as_ref().map(AsRawFd::as_raw_fd)
    }

    fn install_tls(socket: &Handle, secrets: Secrets) -> Result<Option<Secrets>, Errno> {
        tiderace_tls::kernel::install(socket.as_fd(), secrets)
    }

    fn peer_user(&self, listener: &KernelListener, Accepted { peer, local, .. }: &Accepted) -> Option<u32> {
        if !peer.ip().is_loopback() {
            return None;
        }
        listener.owners.as_ref()?.of(*peer, *local)
    }
}
