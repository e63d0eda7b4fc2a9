//! A little memory for each of a connection's tasks, outside the pool.

use crate::Region;

/// For what a task must keep while it waits for a buffer. Pages are faulted in when first used, which most never are.
pub struct StagingBuffers {
    region: Region,
    bytes_each: usize,
}

impl StagingBuffers {
    pub fn new(tasks: u16, bytes_each: usize) -> std::io::Result<Self> {
        Ok(Self { region: Region::on_demand(usize::from(tasks) * bytes_each)?, bytes_each })
    }

    /// Holds whatever an earlier task of this connection left there.
    #[inline]
    pub fn of(&mut self, task: u16) -> &mut [u8] {
        self.region.slice(usize::from(task) * self.bytes_each, self.bytes_each)
    }
}
