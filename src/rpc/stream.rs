//! Lines on a stream. A deadline covers a whole line, so a peer cannot stretch it by trickling bytes.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The kernel restarts a send timeout for each buffer that it fills, so no call may need many.
const MAX_WRITE_BYTES: usize = 16 << 10;

pub(super) struct LineStream(BufReader<UnixStream>);

impl LineStream {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// The socket, unless some of the next line has been read from it.
    pub fn between_lines(&self) -> Option<BorrowedFd<'_>> {
        self.0.buffer().is_empty().then(|| self.0.get_ref().as_fd())
    }

    /// `None` at the end of the stream. Fails with `TimedOut` past the deadline, and with `FileTooLarge` once
    /// `may_grow_to` refuses a length.
    pub fn read(
        &mut self,
        mut may_grow_to: impl FnMut(usize) -> bool,
        deadline: Instant,
    ) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            self.0.get_ref().set_read_timeout(Some(time_left(deadline)?))?;
            let available = match self.0.fill_buf() {
                Ok([]) => return Ok((!line.is_empty()).then_some(line)),
                Ok(available) => available,
                Err(error) if is_retried(&error) => continue,
                Err(error) => return Err(error),
            };
            let end = available.iter().position(|&byte| byte == b'\n');
            let taken = end.map_or(available.len(), |end| end + 1);
            if !may_grow_to(line.len() + taken) {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            line.extend_from_slice(&available[..taken]);
            self.0.consume(taken);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }

    /// Sends what `compose` writes. The peer may keep us waiting for `patience` in all.
    ///
    /// A short last write, such as a line's end, is sent only after `compose` has returned.
    pub fn write(
        &mut self,
        patience: Duration,
        compose: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(MAX_WRITE_BYTES, Sender { stream: self.0.get_ref(), patience });
        compose(&mut output)?;
        output.flush()
    }
}

struct Sender<'a> {
    stream: &'a UnixStream,
    /// What is left of it.
    patience: Duration,
}

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let deadline = Instant::now() + self.patience;
        loop {
            self.stream.set_write_timeout(Some(time_left(deadline)?))?;
            let outcome = self.stream.write(&bytes[..bytes.len().min(MAX_WRITE_BYTES)]);
            self.patience = deadline.saturating_duration_since(Instant::now());
            if !outcome.as_ref().is_err_and(is_retried) {
                return outcome;
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}

/// A socket's timeout shows as `WouldBlock`; the retry then finds the deadline passed.
fn is_retried(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock)
}
