//! The Unix socket between the two processes.
//!
//! A message is two little-endian 32-bit numbers, which count its bytes and its descriptors, then one byte for each
//! batch of descriptors, and then its JSON.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Enclosed, Received};

/// The kernel's limit for one call.
const DESCRIPTORS_IN_A_BATCH: usize = 253;
const BATCH_BYTES: usize = rustix::cmsg_space!(ScmRights(DESCRIPTORS_IN_A_BATCH));
/// Memory is taken as the bytes come, so a wrong length costs nothing.
const PIECE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the other process has ended, or has given the upgrade up")]
    Closed,
    #[error("the other process did not answer in time")]
    TimedOut,
    #[error("its message makes no sense: {0}")]
    Malformed(String),
    #[error("the open files do not fit; raise their limit (ulimit -n, LimitNOFILE=)")]
    TooManyFiles,
    #[error(transparent)]
    Io(io::Error),
}

impl From<Errno> for LinkError {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            Errno::TOOMANYREFS => Self::TooManyFiles,
            _ => Self::Io(errno.into()),
        }
    }
}

/// One thread may send, and one receive. After an error, nothing more can go in that direction.
pub struct Link(UnixStream);

impl From<OwnedFd> for Link {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl Link {
    /// Also gives the other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        UnixStream::pair().map(|(ours, theirs)| (Self(ours), theirs.into()))
    }

    /// From now on the other end can send nothing, and [`Self::receive`] gives only what it has sent so far.
    ///
    /// The kernel orders this with the other end's sends, so both processes agree on whether a message has arrived.
    pub fn stop_receiving(&self) {
        // It fails only for what is no socket, and then nothing arrives either.
        _ = self.0.shutdown(Shutdown::Read);
    }

    pub fn send(&self, message: &impl Serialize, deadline: Instant) -> Result<(), LinkError> {
        self.send_with(message, &Enclosed::default(), deadline)
    }

    pub fn send_with(&self, message: &impl Serialize, enclosed: &Enclosed, deadline: Instant) -> Result<(), LinkError> {
        let text = crate::encode(message);
        let count = |count: usize| u32::try_from(count).map_err(|error| LinkError::Io(io::Error::other(error)));
        let header = [count(text.len())?.to_le_bytes(), count(enclosed.0.len())?.to_le_bytes()];
        self.write(header.as_flattened(), &[], deadline)?;
        for batch in enclosed.0.chunks(DESCRIPTORS_IN_A_BATCH) {
            self.write(&[0], batch, deadline)?;
        }
        self.write(&text, &[], deadline)
    }

    /// At the deadline it [stops receiving](Self::stop_receiving), so a message that it does not give has not been sent whole.
    pub fn receive<T: DeserializeOwned>(&self, deadline: Instant) -> Result<(T, Received), LinkError> {
        let mut received = Received::default();
        let mut header = [[0; 4]; 2];
        self.read(header.as_flattened_mut(), &mut received, deadline)?;
        let [bytes, descriptors] = header.map(|number| u32::from_le_bytes(number) as usize);
        for _ in 0..descriptors.div_ceil(DESCRIPTORS_IN_A_BATCH) {
            self.read(&mut [0], &mut received, deadline)?;
        }
        let mut text = Vec::new();
        while text.len() < bytes {
            let start = text.len();
            text.resize(bytes.min(start + PIECE_BYTES), 0);
            self.read(&mut text[start..], &mut received, deadline)?;
        }
        Ok((crate::decode(&text).map_err(LinkError::Malformed)?, received))
    }

    fn write(&self, mut bytes: &[u8], descriptors: &[BorrowedFd], deadline: Instant) -> Result<(), LinkError> {
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)), "a batch fits its space");
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while !bytes.is_empty() {
            match rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for(PollFlags::OUT, deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn read(&self, mut room: &mut [u8], received: &mut Received, deadline: Instant) -> Result<(), LinkError> {
        let mut space = [MaybeUninit::uninit(); BATCH_BYTES];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let mut has_timed_out = false;
        while !room.is_empty() {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let outcome = rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(room)], &mut control, flags);
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    received.0.extend(descriptors.map(Some));
                }
            }
            match outcome {
                Ok(part) if part.flags.contains(ReturnFlags::CTRUNC) => return Err(LinkError::TooManyFiles),
                Ok(part) if part.bytes == 0 => {
                    return Err(if has_timed_out { LinkError::TimedOut } else { LinkError::Closed });
                }
                Ok(part) => room = &mut room[part.bytes..],
                Err(Errno::AGAIN | Errno::INTR) => match self.wait_for(PollFlags::IN, deadline) {
                    Err(LinkError::TimedOut) if !has_timed_out => {
                        self.stop_receiving();
                        has_timed_out = true;
                    }
                    outcome => outcome?,
                },
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn wait_for(&self, event: PollFlags, deadline: Instant) -> Result<(), LinkError> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(LinkError::TimedOut)?;
        match poll(&mut [PollFd::new(&self.0, event)], Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::time::Duration;

    use super::*;
    use crate::{Answer, Descriptor};

    fn soon() -> Instant {
        Instant::now() + Duration::from_secs(10)
    }

    fn both_ends() -> (Link, Link) {
        let (ours, theirs) = Link::pair().unwrap();
        (ours, theirs.into())
    }

    #[test]
    fn a_long_message_arrives_with_more_descriptors_than_one_call_takes() {
        let (ours, theirs) = both_ends();
        let (mut reader, writer) = io::pipe().unwrap();
        let null = std::fs::File::open("/dev/null").unwrap();
        let mut enclosed = Enclosed::default();
        for _ in 0..300 {
            enclosed.add(null.as_fd());
        }
        let message = (enclosed.add(writer.as_fd()), "x".repeat(3 << 20));
        let ((descriptor, text), mut received) = std::thread::scope(|scope| {
            scope.spawn(|| ours.send_with(&message, &enclosed, soon()).unwrap());
            theirs.receive::<(Descriptor, String)>(soon()).unwrap()
        });
        assert_eq!(text, message.1);
        std::fs::File::from(received.take(descriptor).unwrap()).write_all(b"!").unwrap();
        let mut byte = [0];
        reader.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"!");
        assert!(received.take(descriptor).is_err());
    }

    #[test]
    fn a_message_is_either_sent_before_the_receiver_gives_up_or_refused() {
        let (old, new) = both_ends();
        new.send(&Answer::Serving, soon()).unwrap();
        old.stop_receiving();
        assert!(matches!(new.send(&Answer::Serving, soon()), Err(LinkError::Closed)));
        assert!(matches!(old.receive(Instant::now()), Ok((Answer::Serving, _))));
        assert!(matches!(old.receive::<Answer>(soon()), Err(LinkError::Closed)));
    }

    #[test]
    fn a_message_that_is_half_there_at_the_deadline_cannot_be_finished() {
        let (old, mut new) = both_ends();
        new.0.write_all(&[9, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        assert!(matches!(old.receive::<Answer>(Instant::now()), Err(LinkError::TimedOut)));
        assert!(matches!(new.write(b"\"serving\"", &[], soon()), Err(LinkError::Closed)));
    }

    #[test]
    fn a_peer_that_neither_reads_nor_writes_costs_only_the_time_given() {
        let (ours, _theirs) = both_ends();
        let shortly = || Instant::now() + Duration::from_millis(20);
        assert!(matches!(ours.send(&"x".repeat(8 << 20), shortly()), Err(LinkError::TimedOut)));
        assert!(matches!(ours.receive::<Answer>(shortly()), Err(LinkError::TimedOut)));
    }
}
