//! Runs the suite on the RBD back end, against a real Ceph.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tiderace_bdev::backends::rbd::{DRIVER, Handles, RbdBackend, Submitters};
use tiderace_bdev::backends::{Driver, Settings};
use tiderace_ceph::{Credentials, Errno, Pool, Request};
use tiderace_test_ceph::{Cluster, USER};

fn pool() -> Arc<Pool> {
    let credentials = Credentials { conf: Some(Cluster::shared().conf()), user: Some(USER.into()), keyring: None };
    tiderace_ceph::Cluster::connect(&credentials).unwrap().pool("rbd", "").unwrap()
}

#[test]
fn the_rbd_back_end_passes_the_suite() {
    let pool = pool();
    let submitters = Submitters::start(2).unwrap();
    let images = AtomicU32::new(0);
    let open = move |settings: Settings| -> io::Result<RbdBackend> {
        let name = format!("suite{}", images.fetch_add(1, Ordering::Relaxed));
        pool.create_image(&name, settings.bytes)?;
        let writer = pool.open_image(&name)?;
        writer.lock()?;
        RbdBackend::new(Handles { reader: writer.open_again(None)?, writer }, submitters.clone(), || {})
    };
    tiderace_backend_suite::check(&Driver::new(DRIVER, open));
}

#[test]
fn a_write_that_librbd_refuses_by_itself_ends() {
    let pool = pool();
    pool.create_image("short", 4096).unwrap();
    let image = pool.open_image("short").unwrap();
    let (report, outcome) = mpsc::channel();
    std::thread::spawn(move || {
        let past_the_end = image.run([Request::Write { offset: 4096, data: vec![1; 512] }]);
        drop((image, pool));
        report.send(past_the_end)
    });
    assert_eq!(outcome.recv_timeout(Duration::from_secs(30)), Ok(Err(Errno::INVAL)));
}
