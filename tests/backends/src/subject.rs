//! The back end under test, and the volumes that are made of it.

use std::sync::Arc;

use tiderace_bdev::backends::{Backend, Driver, Settings};
use tiderace_bdev::{Geometry, Identity, Volume, VolumeSpec};
use tiderace_reactor::Pages;

use crate::faulty::{Faults, Faulty};
use crate::rig::CORES;

pub(crate) const VOLUME_BYTES: u64 = 4 << 20;

pub struct Subject {
    pub driver: Driver,
    /// Otherwise every read must give zeroes.
    pub stores_data: bool,
    /// Whether it may be grown past 4 GiB. RAM would take that much memory.
    pub may_be_large: bool,
}

impl Subject {
    fn open(&self) -> Arc<dyn Backend> {
        let settings = Settings { volume: "suite", bytes: VOLUME_BYTES, worst_pages: Pages::Plain };
        self.driver.open(settings).expect("the driver opens a back end")
    }

    fn serve(&self, backend: Arc<dyn Backend>, block_size: u32) -> Arc<Volume> {
        let geometry = Geometry::new(VOLUME_BYTES, block_size);
        let spec = VolumeSpec { identity: Identity([1; 16]), geometry, read_only: false, cores: CORES };
        Arc::new(Volume::new(self.driver.name, backend, spec).expect("the back end opens its channels"))
    }

    /// A new volume, as the engine would serve it.
    pub(crate) fn volume(&self, block_size: u32) -> Arc<Volume> {
        self.serve(self.open(), block_size)
    }

    /// A new volume whose requests can be watched, failed and held.
    pub(crate) fn faulty_volume(&self, block_size: u32) -> (Arc<Volume>, Faults) {
        let faults = Faults::default();
        (self.serve(Arc::new(Faulty { inner: self.open(), faults: faults.clone() }), block_size), faults)
    }

    /// One of each, since the block layer reaches its own back ends without their channels. Each is opened only after
    /// the one before it has been used.
    pub(crate) fn volumes(&self, block_size: u32) -> impl Iterator<Item = Arc<Volume>> {
        std::iter::once_with(move || self.volume(block_size))
            .chain(std::iter::once_with(move || self.faulty_volume(block_size).0))
    }

    /// Panics unless `read` is what the back end must give for bytes that were written as `written`.
    #[track_caller]
    pub(crate) fn assert_holds(&self, read: &[u8], written: &[u8], what: &str) {
        assert_eq!(read.len(), written.len());
        let expected = |index: usize| if self.stores_data { written[index] } else { 0 };
        if let Some(index) = (0..read.len()).find(|&index| read[index] != expected(index)) {
            panic!("{}: {what}: byte {index} is {:#x}, not {:#x}", self.driver.name, read[index], expected(index));
        }
    }
}
