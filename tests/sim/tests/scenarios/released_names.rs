//! The released names that only an RDMA device shows. `tests/e2e/released_names.rs` holds all others.

use tiderace::status::metrics;
use tiderace_sim::{HostSpec, World};

use crate::config;

const DEVICE_FIELDS: [&str; 7] =
    ["name", "state", "reason", "ports_down", "connections", "completion_queues", "quarantined_buffers"];

#[test]
fn a_device_has_its_fields_and_its_metric() {
    let mut world = World::new(0, &config(1, 1));
    world.log_in(HostSpec::iser("t"));
    let status = world.status();
    let device = &serde_json::to_value(&status).unwrap()["devices"][0];
    for field in DEVICE_FIELDS {
        assert!(device.get(field).is_some(), "a device has no {field}: {device}");
    }
    assert!(metrics(&status).contains("\ntiderace_device_up{device=\""));
}
