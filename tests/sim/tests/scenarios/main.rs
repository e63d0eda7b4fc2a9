//! The real cores in the simulator. Hosts check every byte that they read, so a scenario need only see its I/O succeed.

mod atomics;
mod changes;
mod copies;
mod disks;
mod nvme_admin;
mod nvme_io;
mod paths;
mod power;
mod released_names;
mod reservations;
mod scheduling;
mod sessions;
mod srp;
mod transfers;
mod whole_blocks;
mod windows;
mod write_through;

use tiderace_sim::{CardSpec, Resources, Workload, World};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;
const RAM: u16 = 0;
const DISK: u16 = 1;

/// Every protocol, the smallest pools, and a RAM and a disk volume.
fn config(cores: usize, volume_mib: u32) -> String {
    let listen = tiderace_sim::listeners(&[CardSpec::USUAL_ADDRESS]);
    format!(
        r#"
        listen = {listen}
        runtime = {{ cores = "1-{cores}", pool = "1MiB" }}
        volumes.ram = {{ ram = "{volume_mib}MiB" }}
        volumes.disk = {{ file = "disk.img", size = "{volume_mib}MiB" }}
        targets.t = {{ luns = {{ 0 = "ram", 1 = "disk" }}, allow = ["any"] }}
        "#
    )
}

/// On the first MiB of both volumes.
fn workload(count: usize, longest: u32) -> Workload {
    Workload { luns: vec![RAM, DISK], span: MIB.into(), unit: 512, longest, count }
}

/// `before` is from before the first host came.
#[track_caller]
fn assert_all_is_back(world: &mut World, before: Resources) {
    let status = world.status();
    assert_eq!(world.resources(), before);
    assert_eq!((status.connections.len(), status.quarantined_buffers), (0, 0));
    for core in status.cores {
        assert_eq!(core.pool.map(|pool| pool.stats.in_use), Some(0), "core {}", core.index);
    }
}
