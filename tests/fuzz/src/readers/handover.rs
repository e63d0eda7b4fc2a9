//! The messages of an upgrade, and a target that goes on from whatever checkpoint can be read.

use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use serde_json::Value;
use tiderace_bdev::Volume;
use tiderace_bdev::copier::{Gate, Goal};
use tiderace_handover::{Answer, Checkpoint, Farewell, Hello, Offer, decode};
use tiderace_reactor::{Doorbell, Pages};
use tiderace_sim::World;

use super::assert_is_one_plain_line;

const SESSIONS: &str = include_str!("../../../fixtures/handover-1/sessions.json");
const JOBS: &str = include_str!("../../../fixtures/handover-1/jobs.json");
/// For several ticks of each core.
const SERVES_FOR: Duration = Duration::from_secs(2);

fn message(fixture: &str, name: &str) -> Value {
    fixture.parse::<Value>().expect("a fixture is JSON")[name].take()
}

pub fn samples() -> Vec<Vec<u8>> {
    let short = [
        r#"{"version":"0.1.0","pid":7,"formats":[1]}"#,
        r#"{"prepared":{"notes":["a"]}}"#,
        r#"{"client":{"socket":0}}"#,
    ];
    let long =
        [SESSIONS, JOBS].into_iter().flat_map(|it| ["offer", "checkpoint"].map(|name| message(it, name).to_string()));
    long.chain(short.map(String::from)).map(Vec::from).collect()
}

/// Every descriptor is memory of the size of the fixture's RAM volume.
fn take_volumes(offer: &Offer) {
    let memory = |_| {
        let file = memfd_create("volume", MemfdFlags::ALLOW_SEALING).expect("a memfd");
        ftruncate(&file, 1 << 20).and_then(|()| fcntl_add_seals(&file, SealFlags::SHRINK)).expect("memory");
        file
    };
    let mut received = (0..8).map(memory).collect();
    for volume in &offer.volumes {
        _ = Volume::take_over(volume, &mut received, 1, Pages::Plain).map_err(assert_is_one_plain_line);
    }
}

fn go_on_from(checkpoint: &Checkpoint) {
    for copy in &checkpoint.copies {
        Gate::resumed(Goal::Instant, copy, Doorbell::new().expect("an eventfd"));
    }
    let offer = message(SESSIONS, "offer");
    let mut world = World::new(0, offer["config"]["text"].as_str().expect("an offer has the config"));
    if world.take_over_from(checkpoint).is_ok() {
        world.run_for(SERVES_FOR);
        world.status();
        // It need only end in time. The checkpoint may say that a flush has failed.
        _ = world.stop();
    }
}

pub fn run(input: &[u8]) -> bool {
    decode(input).map(|offer| take_volumes(&offer)).is_ok()
        || decode(input).map(|checkpoint| go_on_from(&checkpoint)).is_ok()
        || decode::<Hello>(input).is_ok()
        || decode::<Answer>(input).is_ok()
        || decode::<Farewell>(input).is_ok()
}
