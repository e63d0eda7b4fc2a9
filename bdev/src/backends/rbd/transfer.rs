//! Copies a file or device into an image.

use std::io;
use std::ops::Range;

use tiderace_ceph::{Image, Request};

use crate::backends::file::Source;
use crate::copier::{RUN_BYTES, Transfer};

/// A run is written in pieces of this size, all at once. A piece of zeroes is left out, so that the image stays thin.
const PIECE_BYTES: usize = 256 << 10;

pub struct RbdTransfer {
    pub source: Source,
    /// It holds zeroes where nothing has been copied to it. What has been is durable.
    pub image: Image,
}

impl RbdTransfer {
    /// Whether what has been copied can be trusted.
    pub fn check_source(&self) -> io::Result<()> {
        self.source.check_uncut()
    }
}

impl Transfer for RbdTransfer {
    fn next_data(&mut self, offset: u64) -> io::Result<u64> {
        self.source.next_data(offset)
    }

    fn copy(&mut self, bytes: Range<u64>, is_again: bool) -> io::Result<u64> {
        let mut data_bytes = 0;
        let mut position = bytes.start;
        while position < bytes.end {
            let start = self.source.next_data(position)?.min(bytes.end);
            let end = bytes.end.min(start + RUN_BYTES);
            let mut requests = Vec::new();
            if is_again && start > position {
                let len = usize::try_from(start - position).map_err(io::Error::other)?;
                requests.push(Request::Zero { offset: position, len });
            }
            for (offset, piece) in
                (start..).step_by(PIECE_BYTES).zip(self.source.read(&(start..end))?.chunks(PIECE_BYTES))
            {
                if piece.iter().any(|&byte| byte != 0) {
                    requests.push(Request::Write { offset, data: piece.to_vec() });
                } else if is_again {
                    requests.push(Request::Zero { offset, len: piece.len() });
                }
            }
            self.image.run(requests)?;
            data_bytes += end - start;
            position = end;
        }
        Ok(data_bytes)
    }
}
