//! The volumes' blocks, and the checks of safety that are made at every step.

use std::time::Duration;

use crate::cluster::{ClientId, Cluster};

/// Of each volume. They lie on different OSDs.
pub const BLOCKS: usize = 3;

/// One client's time as the holder of one volume.
#[derive(Clone, Copy, Debug)]
pub struct Tenure {
    pub volume: usize,
    pub client: ClientId,
    /// Of the record that its claim has stored. A later holder has a higher one.
    pub version: u64,
}

/// What one write puts in a block. Later writes have higher ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Data {
    pub tenure: u64,
    pub serial: u64,
}

#[derive(Clone, Default)]
struct Block {
    data: Data,
    acknowledged: Data,
    /// The latest holder that has read or written it.
    used_by: Option<Tenure>,
}

#[derive(Clone, Default)]
struct Volume {
    /// Those that were granted it and have not begun to release it, dead or alive.
    holders: Vec<ClientId>,
    blocks: [Block; BLOCKS],
    last_success: Duration,
}

pub struct Ledger(Vec<Volume>);

impl Ledger {
    pub fn new(volumes: usize) -> Self {
        Self(vec![Volume::default(); volumes])
    }

    /// No client ever leaves the blocklist, so only here can a volume come to have two holders.
    pub fn begin(&mut self, Tenure { volume, client, .. }: Tenure, cluster: &Cluster) {
        let holders = &mut self.0[volume].holders;
        holders.push(client);
        holders.retain(|&holder| !cluster.is_blocklisted(holder));
        assert!(holders.len() <= 1, "two holders: clients {holders:?} have v{volume}, and neither is blocklisted");
    }

    pub fn end(&mut self, tenure: Tenure) {
        self.0[tenure.volume].holders.retain(|&holder| holder != tenure.client);
    }

    pub fn holds(&self, client: ClientId, volume: usize) -> bool {
        self.0[volume].holders.contains(&client)
    }

    /// An OSD serves a write of `data`, or else a read. Gives what the block has then.
    pub fn serve(&mut self, tenure: Tenure, block: usize, data: Option<Data>) -> Data {
        let block = &mut self.0[tenure.volume].blocks[block];
        if let Some(other) = block.used_by.replace(tenure) {
            let request = if data.is_some() { "write" } else { "read" };
            assert!(other.version <= tenure.version, "a stale {request}: {tenure:?} is served after {other:?}");
        }
        block.data = data.unwrap_or(block.data);
        block.data
    }

    pub fn acknowledged(&self, volume: usize, block: usize) -> Data {
        self.0[volume].blocks[block].acknowledged
    }

    /// A host is told that a block has `data`, in answer to a request from when `earlier` had been acknowledged.
    pub fn answer(&mut self, tenure: Tenure, block: usize, data: Data, earlier: Data, now: Duration) {
        assert!(data >= earlier, "a lost write: {tenure:?} gives {data:?} after {earlier:?} was acknowledged");
        let volume = &mut self.0[tenure.volume];
        volume.last_success = now;
        volume.blocks[block].acknowledged = data.max(volume.blocks[block].acknowledged);
    }

    pub fn last_success(&self, volume: usize) -> Duration {
        self.0[volume].last_success
    }
}
