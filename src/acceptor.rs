//! A listener of the daemon's own, which one thread accepts on, and which can pass to another process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::SocketFlags;

/// Out of descriptors, the listener stays readable; without a pause the thread would spin.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Acceptor {
    listener: OwnedFd,
    opened: OnceLock<()>,
    /// Readable from when it is closed.
    closed: OwnedFd,
    /// And the accepting thread, which may be about to add one.
    users: AtomicUsize,
}

/// Counts as one of an acceptor's clients until it is dropped.
pub struct Seat(Arc<Acceptor>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Acceptor {
    /// Nothing is accepted before [`Self::open`].
    pub fn new(listener: OwnedFd) -> io::Result<Arc<Self>> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        Ok(Arc::new(Self {
            listener,
            opened: OnceLock::new(),
            closed: eventfd(0, EventfdFlags::CLOEXEC)?,
            users: 0.into(),
        }))
    }

    /// Starts the thread, which calls `admit` for each connection.
    pub fn spawn(self: &Arc<Self>, name: &str, admit: impl Fn(OwnedFd) + Send + 'static) -> io::Result<()> {
        let seat = self.seat();
        let accept = move || {
            let acceptor = &seat.0;
            acceptor.opened.wait();
            loop {
                let ready = acceptor.await_input(acceptor.listener(), None);
                if ready == Ok(false) {
                    return;
                }
                match ready.and_then(|_| rustix::net::accept_with(&acceptor.listener, SocketFlags::CLOEXEC)) {
                    Ok(connection) => admit(connection),
                    // During an upgrade, the other process may have been first.
                    Err(Errno::AGAIN) => {}
                    Err(_) => thread::sleep(RETRY_PAUSE),
                }
            }
        };
        thread::Builder::new().name(name.into()).spawn(accept).map(drop)
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    pub fn open(&self) {
        self.opened.get_or_init(|| ());
    }

    /// Ends the thread. The socket goes on listening, for any other process that has it.
    pub fn close(&self) {
        // The counter is far from full.
        _ = rustix::io::write(&self.closed, &1u64.to_ne_bytes());
        self.open();
    }

    pub fn is_closed(&self) -> bool {
        self.await_input(self.listener(), Some(Duration::ZERO)) == Ok(false)
    }

    fn seat(self: &Arc<Self>) -> Seat {
        self.users.fetch_add(1, Ordering::SeqCst);
        Seat(self.clone())
    }

    /// `None` if there are `most` clients already.
    pub fn seat_among(self: &Arc<Self>, most: usize) -> Option<Seat> {
        Some(self.seat()).filter(|_| self.users.load(Ordering::SeqCst) <= most + 1)
    }

    /// Whether it is closed, and its last client has gone.
    pub fn is_deserted(&self) -> bool {
        self.users.load(Ordering::SeqCst) == 0
    }

    /// Waits until `socket` is readable, or the time is over. Gives `false` once the acceptor is closed.
    pub fn await_input(&self, socket: BorrowedFd, within: Option<Duration>) -> Result<bool, Errno> {
        let mut events = [PollFd::new(&self.closed, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        let timeout = within.and_then(|within| Timespec::try_from(within).ok());
        rustix::io::retry_on_intr(|| poll(&mut events, timeout.as_ref()))?;
        Ok(events[0].revents().is_empty())
    }
}
