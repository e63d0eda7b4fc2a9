//! Runs the suite on the RBD back end, against a real Ceph.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use tiderace_bdev::backends::rbd::{DRIVER, Handles, RbdBackend, Submitters};
use tiderace_bdev::backends::{Driver, Settings};
use tiderace_ceph::Credentials;
use tiderace_test_ceph::{Cluster, USER};

#[test]
fn the_rbd_back_end_passes_the_suite() {
    let cluster = Cluster::start();
    let credentials = Credentials { conf: Some(cluster.conf()), user: Some(USER.into()), keyring: None };
    let pool = tiderace_ceph::Cluster::connect(&credentials).unwrap().pool("rbd", "").unwrap();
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
