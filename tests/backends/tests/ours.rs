//! Runs the suite on each back end that the program has.

use std::io;
use std::path::Path;

use tiderace_backend_suite::{Subject, cases};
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
    all.into_iter().map(|driver| Subject { stores_data: driver.name != "null", driver }).collect()
}

macro_rules! on_every_back_end {
    ($($case:ident,)*) => {
        const _: () = assert!([$(stringify!($case)),*].len() == cases::ALL.len(), "each case needs its test");
        $(
            #[test]
            fn $case() {
                for subject in subjects() {
                    println!("back end: {}", subject.driver.name);
                    cases::$case(&subject);
                }
            }
        )*
    };
}

on_every_back_end! {
    every_core_reads_what_was_written,
    many_requests_at_once_each_end_with_their_own_data,
    blocks_stay_whole_while_cores_race,
    flushes_and_fua_reach_it,
    zeroes_and_discards_clear_their_range_and_no_more,
    growth_keeps_the_data_and_adds_zeroes,
    a_growth_that_fails_changes_nothing,
    an_error_fails_only_its_own_command,
    a_request_that_never_ends_holds_up_only_its_own_blocks,
    it_is_closed_once_the_cores_have_let_go,
}
