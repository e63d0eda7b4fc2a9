//! TCP: listeners, and byte streams that cut transfers short at any byte.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use tiderace_reactor::{Completion, Errno, Gather, Handle, TcpPeer, Time, narrow, wide};
use tiderace_tcp::{Accepted, Network};

use crate::env::{Env, Event};
use crate::machine::{Owned, Shared};
use crate::ring::Ended;

/// What a host that reads nothing can be sent.
const WINDOW_BYTES: usize = 256 << 10;
const SHORT_PERCENT: u8 = 25;

pub(crate) struct PendingReceive {
    pub core: usize,
    pub owner: u16,
    pub receive_buffer: Vec<u8>,
    pub skip: usize,
}

pub(crate) struct PendingSend {
    pub core: usize,
    pub owner: u16,
    pub batch: Box<Gather>,
}

struct Listening {
    address: SocketAddr,
    backlog: VecDeque<RawFd>,
}

struct Stream {
    host: usize,
    peer: SocketAddr,
    local: SocketAddr,
    to_target: VecDeque<u8>,
    to_host: Vec<u8>,
    receive: Option<PendingReceive>,
    send: Option<PendingSend>,
    /// The operations that were in flight when the target cancelled, and have not ended.
    is_receive_cancelled: bool,
    is_send_cancelled: bool,
    host_closed: bool,
    /// When the host's machine stopped answering.
    cut_off_at: Option<Time>,
}

impl Stream {
    fn new(host: usize, peer: SocketAddr, local: SocketAddr) -> Self {
        Self {
            host,
            peer,
            local,
            to_target: VecDeque::new(),
            to_host: Vec::new(),
            receive: None,
            send: None,
            is_receive_cancelled: false,
            is_send_cancelled: false,
            host_closed: false,
            cut_off_at: None,
        }
    }
}

/// A stream is here until the target closes it. What its host has yet to read then moves to `last_words`.
#[derive(Default)]
pub(crate) struct Net {
    listeners: BTreeMap<RawFd, Listening>,
    streams: BTreeMap<RawFd, Stream>,
    last_words: BTreeMap<RawFd, Vec<u8>>,
    /// The sockets that the control core waits for, with their tokens.
    watched: BTreeMap<RawFd, u64>,
    watch_descriptor: Option<RawFd>,
    /// By host, in place of [`WINDOW_BYTES`].
    pub small_windows: BTreeMap<usize, usize>,
}

/// Whether a listener on `bound` takes connections to `address`.
pub(crate) fn covers(bound: SocketAddr, address: SocketAddr) -> bool {
    bound.port() == address.port() && (bound.ip().is_unspecified() || bound.ip() == address.ip())
}

fn some_of(len: usize, env: &mut Env) -> usize {
    if len > 0 && env.random.percent(SHORT_PERCENT) { crate::index(env.random.scaled(len as u64)) } else { len }
}

/// The target's side.
impl Net {
    pub fn open_sockets(&self) -> usize {
        self.listeners.len() + self.streams.len()
    }

    fn stream(&mut self, socket: RawFd) -> &mut Stream {
        self.streams.get_mut(&socket).expect("an operation is submitted before its socket is closed")
    }

    pub fn start_receive(&mut self, env: &mut Env, socket: RawFd, receive: PendingReceive) {
        if self.stream(socket).receive.replace(receive).is_some() {
            env.flag("two receives are in flight on one socket");
        }
        env.soon(Event::SocketReceive(socket));
    }

    pub fn start_send(&mut self, env: &mut Env, socket: RawFd, send: PendingSend) {
        if self.stream(socket).send.replace(send).is_some() {
            env.flag("two sends are in flight on one socket");
        }
        env.soon(Event::SocketSend(socket));
    }

    pub fn cancel(&mut self, env: &mut Env, socket: RawFd) {
        if let Some(stream) = self.streams.get_mut(&socket) {
            stream.is_receive_cancelled = stream.receive.is_some();
            stream.is_send_cancelled = stream.send.is_some();
            env.soon(Event::SocketReceive(socket));
            env.soon(Event::SocketSend(socket));
        }
    }

    pub fn peer(&mut self, env: &Env, socket: RawFd) -> TcpPeer {
        let Stream { cut_off_at, host_closed, .. } = *self.stream(socket);
        let silent_for = env.now.since(cut_off_at.unwrap_or(Time::NEVER));
        TcpPeer { silent_for, is_overdue: cut_off_at.is_some(), has_closed: host_closed }
    }

    pub fn receive_now(&mut self, env: &mut Env, socket: RawFd, into: &mut [u8]) -> Result<u32, Errno> {
        let stream = self.stream(socket);
        if into.is_empty() {
            env.flag("a receive has no room, and would look like the end of its stream");
        }
        if stream.receive.is_some() {
            env.flag("two receives are in flight on one socket");
        }
        if stream.to_target.is_empty() && !stream.host_closed {
            return Err(Errno::AGAIN);
        }
        let len = some_of(stream.to_target.len().min(into.len()), env);
        io::Read::read_exact(&mut stream.to_target, &mut into[..len]).expect("that much has arrived");
        Ok(narrow(len))
    }

    pub fn finish_receive(&mut self, env: &mut Env, socket: RawFd) -> Option<Ended> {
        self.wake_watch(env, socket);
        let stream = self.streams.get_mut(&socket)?;
        let ready = stream.is_receive_cancelled || stream.host_closed || !stream.to_target.is_empty();
        let PendingReceive { core, owner, mut receive_buffer, skip } = stream.receive.take_if(|_| ready)?;
        // Bytes that have arrived may win the race against the cancellation.
        let is_cancelled = std::mem::take(&mut stream.is_receive_cancelled);
        let result = if is_cancelled && (stream.to_target.is_empty() || env.random.percent(50)) {
            Err(Errno::CANCELED)
        } else {
            self.receive_now(env, socket, &mut receive_buffer[skip..])
        };
        Some(Ended { core, completion: Completion::Received { owner, receive_buffer }, result })
    }

    pub fn finish_send(&mut self, env: &mut Env, socket: RawFd) -> Option<Ended> {
        let stream = self.streams.get_mut(&socket)?;
        let send = stream.send.take()?;
        let is_cancelled = std::mem::take(&mut stream.is_send_cancelled);
        let result = if is_cancelled { Err(Errno::CANCELED) } else { self.send_now(env, socket, &send.batch) };
        if result == Err(Errno::AGAIN) {
            self.stream(socket).send = Some(send);
            return None;
        }
        let PendingSend { core, owner, batch } = send;
        Some(Ended { core, completion: Completion::Sent { owner, batch }, result })
    }

    pub fn send_now(&mut self, env: &mut Env, socket: RawFd, batch: &Gather) -> Result<u32, Errno> {
        let host = self.stream(socket).host;
        let window = self.small_windows.get(&host).copied().unwrap_or(WINDOW_BYTES);
        let stream = self.stream(socket);
        if stream.send.is_some() {
            env.flag("a send has overtaken another");
        }
        let room = window.saturating_sub(stream.to_host.len());
        if stream.host_closed {
            return Err(Errno::PIPE);
        }
        if room == 0 {
            return Err(Errno::AGAIN);
        }
        if room < batch.unsent() && window < WINDOW_BYTES {
            env.note("slow reader");
        }
        let len = some_of(batch.unsent().min(room), env);
        stream.to_host.extend_from_slice(&crate::raw::unsent_bytes(batch, len));
        env.soon(Event::Host(host));
        Ok(narrow(len))
    }

    fn is_readable(&self, socket: RawFd) -> bool {
        self.streams.get(&socket).is_some_and(|stream| stream.host_closed || !stream.to_target.is_empty())
    }

    /// Something may have come.
    fn wake_watch(&self, env: &mut Env, socket: RawFd) {
        if let Some(descriptor) = self.watch_descriptor
            && self.watched.contains_key(&socket)
            && self.is_readable(socket)
        {
            env.set_readable(descriptor, true);
        }
    }

    fn take_ready(&mut self, env: &mut Env) -> Vec<u64> {
        let ready = Vec::from_iter(self.watched.keys().copied().filter(|&socket| self.is_readable(socket)));
        self.watch_descriptor.into_iter().for_each(|descriptor| env.set_readable(descriptor, false));
        ready.iter().filter_map(|socket| self.watched.remove(socket)).collect()
    }

    fn close(&mut self, env: &mut Env, socket: RawFd) {
        if self.watched.remove(&socket).is_some()
            && let Some(descriptor) = self.watch_descriptor
            && env.is_readable(descriptor)
        {
            env.set_readable(descriptor, self.watched.keys().any(|&other| self.is_readable(other)));
        }
        let Some(stream) = self.streams.remove(&socket) else { return };
        if stream.receive.is_some() || stream.send.is_some() {
            env.flag("a socket was closed with an operation in flight");
        }
        self.last_words.insert(socket, stream.to_host);
        env.soon(Event::Host(stream.host));
    }

    fn stop_listening(&mut self, env: &mut Env, listener: RawFd) {
        let unaccepted = self.listeners.remove(&listener).into_iter().flat_map(|listening| listening.backlog);
        unaccepted.for_each(|socket| self.close(env, socket));
    }
}

/// A host's side.
impl Net {
    /// `None` if nothing listens there.
    pub fn connect(&mut self, env: &mut Env, host: usize, peer: SocketAddr, local: SocketAddr) -> Option<RawFd> {
        let (&listener, listening) = self.listeners.iter_mut().find(|(_, other)| covers(other.address, local))?;
        let socket = env.new_descriptor();
        listening.backlog.push_back(socket);
        env.set_readable(listener, true);
        self.streams.insert(socket, Stream::new(host, peer, local));
        Some(socket)
    }

    pub fn is_open(&self, socket: RawFd) -> bool {
        self.streams.get(&socket).is_some_and(|stream| !stream.host_closed)
    }

    pub fn write(&mut self, env: &mut Env, socket: RawFd, bytes: &[u8]) {
        if let Some(stream) = self.streams.get_mut(&socket) {
            stream.to_target.extend(bytes);
            env.soon(Event::SocketReceive(socket));
        }
    }

    /// Appends all that has arrived.
    pub fn read(&mut self, env: &mut Env, socket: RawFd, into: &mut Vec<u8>) {
        let Some(stream) = self.streams.get_mut(&socket) else {
            return into.append(&mut self.last_words.remove(&socket).unwrap_or_default());
        };
        into.append(&mut stream.to_host);
        if stream.send.is_some() {
            env.soon(Event::SocketSend(socket));
        }
    }

    pub fn cut_off(&mut self, env: &Env, socket: RawFd) {
        if let Some(stream) = self.streams.get_mut(&socket) {
            stream.cut_off_at = Some(env.now);
        }
    }

    pub fn hang_up(&mut self, env: &mut Env, socket: RawFd) {
        if let Some(stream) = self.streams.get_mut(&socket) {
            stream.host_closed = true;
            env.soon(Event::SocketReceive(socket));
            env.soon(Event::SocketSend(socket));
        }
    }
}

pub(crate) struct SimNetwork(pub Shared);

/// A clone is the same socket in another process.
#[derive(Clone)]
pub(crate) struct SimListener {
    descriptor: RawFd,
    pub address: SocketAddr,
    _open: Arc<Owned>,
}

impl SimNetwork {
    fn handle(&self, socket: RawFd) -> Handle {
        Handle::simulated(socket, self.0.on_drop(move |machine| machine.net.close(&mut machine.env, socket)))
    }

    /// A connection that leads to no host.
    pub fn silent_socket(&self) -> Handle {
        let nowhere = SocketAddr::from(([0; 4], 0));
        self.handle(self.0.with(|machine| {
            let socket = machine.env.new_descriptor();
            machine.net.streams.insert(socket, Stream::new(usize::MAX, nowhere, nowhere));
            socket
        }))
    }
}

impl Network for SimNetwork {
    type Listener = SimListener;

    fn listen(&mut self, address: SocketAddr, _: tiderace_tcp::ListenOptions) -> io::Result<(SimListener, SocketAddr)> {
        let descriptor = self.0.with(|machine| {
            let clashes = |other: &Listening| covers(other.address, address) || covers(address, other.address);
            if machine.net.listeners.values().any(clashes) {
                return Err(io::ErrorKind::AddrInUse);
            }
            let descriptor = machine.env.new_descriptor();
            machine.net.listeners.insert(descriptor, Listening { address, backlog: VecDeque::new() });
            Ok(descriptor)
        })?;
        let open = self.0.on_drop(move |machine| machine.net.stop_listening(&mut machine.env, descriptor));
        Ok((SimListener { descriptor, address, _open: open.into() }, address))
    }

    fn accept(&mut self, listener: &SimListener) -> io::Result<Option<Accepted>> {
        let accepted = self.0.with(|machine| {
            let backlog = &mut machine.net.listeners.get_mut(&listener.descriptor)?.backlog;
            let socket = backlog.pop_front()?;
            machine.env.set_readable(listener.descriptor, !backlog.is_empty());
            let stream = machine.net.stream(socket);
            Some((socket, stream.peer, stream.local))
        });
        Ok(accepted.map(|(socket, peer, local)| Accepted { socket: self.handle(socket), peer, local }))
    }

    fn descriptor(listener: &SimListener) -> RawFd {
        listener.descriptor
    }

    fn receive(&mut self, socket: &Handle, into: &mut [u8]) -> Result<usize, Errno> {
        self.0.with(|machine| machine.net.receive_now(&mut machine.env, socket.descriptor(), into).map(wide))
    }

    fn send_all(&mut self, socket: &Handle, bytes: &[u8]) -> Result<(), Errno> {
        self.0.with(|machine| {
            let stream = machine.net.stream(socket.descriptor());
            if stream.host_closed {
                return Err(Errno::PIPE);
            }
            stream.to_host.extend_from_slice(bytes);
            machine.env.soon(Event::Host(stream.host));
            Ok(())
        })
    }

    fn watch(&mut self, socket: &Handle, token: u64) -> Result<(), Errno> {
        self.0.with(|machine| {
            machine.net.watch_descriptor.get_or_insert_with(|| machine.env.new_descriptor());
            machine.net.watched.insert(socket.descriptor(), token);
            machine.net.wake_watch(&mut machine.env, socket.descriptor());
        });
        Ok(())
    }

    fn unwatch(&mut self, _: &Handle) {}

    fn take_ready(&mut self) -> Vec<u64> {
        self.0.with(|machine| machine.net.take_ready(&mut machine.env))
    }

    fn watch_descriptor(&self) -> Option<RawFd> {
        self.0.with(|machine| machine.net.watch_descriptor)
    }
}
