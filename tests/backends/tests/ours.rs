//! Runs the suite on each back end that the program has.

use std::io;
use std::path::Path;

use tiderace_backend_suite::Subject;
use tiderace_bdev::OpenOptions;
use tiderace_bdev::backends::file::FileBackend;
use tiderace_bdev::backends::{Driver, Settings, drivers};

/// The file has lost its name by the time that it is served, so nothing is left of it.
fn open_file(folder: &Path, settings: Settings) -> io::Result<FileBackend> {
    let folder = tempfile::tempdir_in(folder)?;
    let path = folder.path().join("disk");
    let options = OpenOptions { path, block_size: 512, read_only: false, bytes: Some(settings.bytes), create: true };
    let disk = tiderace_bdev::open(&options).map_err(io::Error::other)?;
    Ok(FileBackend::new(disk.handle, disk.traits))
}

fn subjects() -> Vec<Subject> {
    let mut all = drivers();
    all.push(Driver::new("file", |settings| open_file(env!("CARGO_TARGET_TMPDIR").as_ref(), settings)));
    all.push(Driver::new("file on tmpfs", |settings| open_file("/dev/shm".as_ref(), settings)));
    all.into_iter()
        .map(|driver| Subject { stores_data: driver.name != "null", may_be_large: driver.name != "ram", driver })
        .collect()
}

#[test]
fn every_back_end_passes_the_suite() {
    for subject in subjects() {
        subject.check();
    }
}
