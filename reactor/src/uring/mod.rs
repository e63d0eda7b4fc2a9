//! [`Ring`] on the kernel's io_uring.

#![allow(unsafe_code)]

mod batches;
mod polled;
mod queue;
mod ring_maker;
mod submitter;
mod workers;

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::opcode;
use io_uring::types::{CancelBuilder, Fd};
use rustix::net::sockopt::set_tcp_quickack;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, recv, recvmsg};

use self::batches::Batches;
use self::polled::PolledRings;
pub use self::polled::{PolledRing, PolledRingSender};
pub use self::queue::KernelWorkers;
use self::queue::{Operation, Queue, single_issuer_ring};
use self::workers::{Disk, Workers};
use crate::{
    Buffer, Completion, DiskOp, Disks, Doorbell, Errno, Gather, Handle, Ring, Route, Sockets, Span, TcpPeer, Watched,
    narrow, wide,
};

/// More completions than this wait in the kernel's overflow list.
const COMPLETION_ENTRIES: u32 = 4096;
/// Nothing wakes a core for a polled disk.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Belongs to the thread that made it.
pub struct Uring {
    main: Queue,
    polled: PolledRings,
    batches: Batches,
    workers: Workers,
    /// Reads that have ended without entering a ring. Each holds a buffer, which bounds them.
    copied: VecDeque<(Completion, Result<u32, Errno>)>,
    /// The kernel's workers may run on this thread's CPU.
    shares_cpu: bool,
}

impl Uring {
    /// `operations` is the most that will be in flight at once.
    pub fn new(operations: usize) -> io::Result<Self> {
        let ring = single_issuer_ring(COMPLETION_ENTRIES)?;
        Ok(Self {
            main: Queue::new(ring, operations),
            polled: PolledRings::default(),
            batches: Batches::new(),
            workers: Workers::new(operations),
            copied: VecDeque::with_capacity(operations),
            shares_cpu: false,
        })
    }

    /// The way by which this gets its rings for [`Route::Polled`]. Call it once.
    pub fn polled_ring_sender(&mut self) -> PolledRingSender {
        self.polled.sender()
    }

    /// Starts the threads for [`Route::Batched`], on this thread's CPU. Without them it is [`Route::Worker`], and the writes
    /// of all file systems share their workers.
    ///
    /// `bell` must wake this thread when it sleeps.
    pub fn start_submitters(&mut self, bell: &Arc<Doorbell>, workers: KernelWorkers) -> io::Result<()> {
        self.workers.allow_write_rings(bell.clone(), workers)?;
        self.batches.start_submitters(bell)
    }

    /// Pins the pool for disk I/O once, instead of for each operation. Each ring counts against the memlock limit.
    pub fn register_pool(&mut self, pool: Span) -> io::Result<()> {
        self.main.register_pool(pool)
    }

    pub fn size_kernel_workers(&mut self, workers: &KernelWorkers) -> io::Result<()> {
        self.shares_cpu = workers.cpus.contains(&rustix::thread::sched_getcpu());
        self.main.size_kernel_workers(workers)
    }
}

impl Disks for Uring {
    fn start(&mut self, disk: &Handle, op: DiskOp, route: Route, request: u32, mut buffer: Buffer) {
        if let (Route::Copied, DiskOp::Read { offset, skip, len }) = (route, op) {
            let read = rustix::io::pread(disk, &mut buffer.bytes_mut()[wide(skip)..][..wide(len)], offset);
            self.copied.push_back((Completion::Disk { request, buffer }, read.map(narrow)));
            return;
        }
        let disk = Disk { descriptor: disk.as_fd().as_raw_fd(), file_system: disk.file_system() };
        let operation = Operation { op, request, buffer };
        match route {
            Route::Batched => self.batches.add(disk, operation, &mut self.workers, &mut self.main),
            Route::Worker => self.workers.start(disk, operation, &mut self.main),
            Route::Polled => match self.polled.queue_for(disk.descriptor) {
                Some(queue) => queue.start(disk.descriptor, operation, route),
                None => self.main.start(disk.descriptor, operation, Route::Direct),
            },
            Route::Direct | Route::Copied => self.main.start(disk.descriptor, operation, route),
        }
    }
}

impl Sockets for Uring {
    const SPIN: Duration = Duration::from_micros(100);

    #[inline]
    fn receive_now(&mut self, socket: &Handle, into: &mut [u8]) -> Result<u32, Errno> {
        recv(socket, into, RecvFlags::DONTWAIT).map(|(bytes, _)| narrow(bytes))
    }

    fn receive_now_in_two(&mut self, socket: &Handle, first: &mut [u8], rest: &mut [u8]) -> Result<u32, Errno> {
        let parts = &mut [IoSliceMut::new(first), IoSliceMut::new(rest)];
        let received = recvmsg(socket, parts, &mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)?;
        Ok(narrow(received.bytes))
    }

    fn receive(&mut self, socket: &Handle, owner: u16, mut receive_buffer: Vec<u8>, skip: usize) {
        let room = &mut receive_buffer[skip..];
        let entry = opcode::Recv::new(Fd(socket.as_fd().as_raw_fd()), room.as_mut_ptr(), narrow(room.len())).build();
        // SAFETY: the entry points into `receive_buffer`, whose bytes stay where they are when the box moves.
        unsafe { self.main.push(entry, Some(Completion::Received { owner, receive_buffer })) }
    }

    fn send(&mut self, socket: &Handle, owner: u16, mut batch: Box<Gather>) {
        let send = opcode::SendMsg::new(Fd(socket.as_fd().as_raw_fd()), batch.message());
        // SAFETY: the message points into the boxed `batch` and at spans, and the kernel only reads it.
        unsafe {
            self.main
                .push(send.flags(libc::MSG_NOSIGNAL.cast_unsigned()).build(), Some(Completion::Sent { owner, batch }))
        }
    }

    fn send_now(&mut self, socket: &Handle, batch: &mut Gather) -> Result<u32, Errno> {
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        // SAFETY: the message points into `batch`, at spans and at its loans, and the kernel only reads it.
        let sent = unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), batch.message(), flags) };
        u32::try_from(sent).map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    }

    fn acknowledge_at_once(&mut self, socket: &Handle) {
        // Only speed depends on it.
        _ = set_tcp_quickack(socket, true);
    }

    fn peer(&mut self, socket: &Handle) -> TcpPeer {
        crate::tcp_info::peer(socket.as_fd())
    }
}

impl Ring for Uring {
    fn watch(&mut self, descriptor: RawFd, watched: Watched) {
        let entry = opcode::PollAdd::new(Fd(descriptor), libc::POLLIN.cast_unsigned().into()).build();
        // SAFETY: the entry points at no memory.
        unsafe { self.main.push(entry, Some(Completion::Readable(watched))) }
    }

    fn cancel(&mut self, descriptor: RawFd) {
        // SAFETY: the entry points at no memory.
        unsafe { self.main.push(opcode::AsyncCancel2::new(CancelBuilder::fd(Fd(descriptor)).all()).build(), None) }
    }

    #[inline]
    fn submit(&mut self) {
        self.batches.end_batch(&mut self.workers, &mut self.main);
        self.workers.submit(&mut self.main);
        // A long transfer keeps its disk busy while the sends are copied. Short answers are better sent first.
        if self.batches.has_chunks() {
            self.batches.submit();
        }
        self.main.submit(false);
        // A core that went on spinning would keep the CPU from the worker that it has just woken.
        if self.main.has_work_for_worker && self.shares_cpu {
            std::thread::yield_now();
        }
        self.main.has_work_for_worker = false;
        self.batches.submit();
        self.polled.submit();
    }

    fn sleep(&mut self, at_most: Duration) {
        if !self.copied.is_empty() {
            return;
        }
        self.batches.end_batch(&mut self.workers, &mut self.main);
        self.workers.submit(&mut self.main);
        self.batches.submit();
        self.main.sleep(if self.polled.are_busy() { at_most.min(POLL_INTERVAL) } else { at_most });
    }

    #[inline]
    fn has_completions(&mut self) -> bool {
        self.main.has_completions() || self.batches.has_completions()
    }

    #[inline]
    fn next_completion(&mut self) -> Option<(Completion, Result<u32, Errno>)> {
        let unpolled = self.copied.pop_front().or_else(|| self.main.next_completion());
        let unpolled = unpolled.or_else(|| self.batches.next_completion()).or_else(|| self.workers.next_completion());
        unpolled.or_else(|| self.polled.next_completion())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::{Accounts, Data, Payer, Pool, Region, Want};

    fn wait(ring: &mut Uring) -> (Completion, Result<u32, Errno>) {
        (0..1000)
            .find_map(|_| {
                ring.next_completion().or_else(|| {
                    ring.sleep(Duration::from_millis(30));
                    None
                })
            })
            .expect("a completion")
    }

    #[test]
    fn a_partly_sent_batch_goes_on_where_it_stopped() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let socket = Handle::from(OwnedFd::from(ours));
        let accounts = Accounts { connections: 1, volumes: 1, targets: 1 };
        let mut pool = Pool::new(Region::on_demand(Pool::MIN_BYTES).unwrap(), accounts);
        let mut ring = Uring::new(4).unwrap();
        for skip in 0..12 {
            let mut batch = Box::new(Gather::new(64, 8));
            batch.push_bytes(b"he");
            batch.push_bytes(b"ad");
            let mut buffer = pool.take(Want { bytes: 4, payer: Payer::default(), arriving: false }).unwrap();
            buffer.bytes_mut()[..4].copy_from_slice(b"data");
            batch.push_data(Data::new(buffer, 4));
            batch.push_bytes(b"tail");
            batch.mark_sent(skip);
            for end in skip..=12 {
                let mut copy = vec![0; end - skip];
                batch.copy_unsent(&mut copy);
                assert_eq!(copy, b"headdatatail"[skip..end]);
            }
            ring.send(&socket, 0, batch);
            assert_eq!(wait(&mut ring).1, Ok(narrow(12 - skip)));
            let mut received = vec![0; 12 - skip];
            theirs.read_exact(&mut received).unwrap();
            assert_eq!(received, b"headdatatail"[skip..]);
        }
    }

    #[test]
    fn more_operations_than_the_queue_holds_all_end_when_cancelled() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let socket = Handle::from(OwnedFd::from(ours));
        let mut ring = Uring::new(1000).unwrap();
        (0..1000).for_each(|owner| ring.receive(&socket, owner, vec![0; 8], 0));
        ring.cancel(socket.descriptor());
        assert!((0..1000).all(|_| wait(&mut ring).1 == Err(Errno::CANCELED)));
    }
}
