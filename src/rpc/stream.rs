//! Lines on a stream. A deadline covers a whole line, so a peer cannot stretch it by trickling bytes.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde_json::Value;

pub(super) struct LineStream(BufReader<UnixStream>);

impl LineStream {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// `None` at the end of the stream. Fails with `FileTooLarge` past the limit, and `TimedOut` past the deadline.
    pub fn read(&mut self, max_bytes: usize, deadline: Instant) -> io::Result<Option<Vec<u8>>> {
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
            line.extend_from_slice(&available[..taken]);
            self.0.consume(taken);
            if line.len() > max_bytes {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }

    pub fn write(&mut self, message: &Value, deadline: Instant) -> io::Result<()> {
        // The kernel restarts a send timeout for each buffer that it fills, so no call may need many.
        const MAX_WRITE_BYTES: usize = 16 << 10;

        let line = format!("{message}\n");
        let mut rest = line.as_bytes();
        let stream = self.0.get_mut();
        while !rest.is_empty() {
            stream.set_write_timeout(Some(time_left(deadline)?))?;
            match stream.write(&rest[..rest.len().min(MAX_WRITE_BYTES)]) {
                Ok(written) => rest = &rest[written..],
                Err(error) if is_retried(&error) => {}
                Err(error) => return Err(error),
            }
        }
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
