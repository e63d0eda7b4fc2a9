//! The messages of an upgrade, and a target that goes on from whatever checkpoint can be read.

use std::time::Duration;

use serde_json::Value;
use tiderace_handover::{Answer, Checkpoint, Farewell, Hello, Offer, decode};
use tiderace_sim::World;

const SESSIONS: &str = include_str!("../../../fixtures/handover-1/sessions.json");
const JOBS: &str = include_str!("../../../fixtures/handover-1/jobs.json");
/// Longer than the timeouts of a login and of a keep-alive's tick.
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

pub fn run(input: &[u8]) -> bool {
    let Ok(checkpoint) = decode::<Checkpoint>(input) else {
        return decode::<Offer>(input).is_ok()
            || decode::<Hello>(input).is_ok()
            || decode::<Answer>(input).is_ok()
            || decode::<Farewell>(input).is_ok();
    };
    let offer = message(SESSIONS, "offer");
    let mut world = World::new(0, offer["config"]["text"].as_str().expect("an offer has the config"));
    if world.take_over_from(&checkpoint).is_ok() {
        world.run_for(SERVES_FOR);
        world.status();
        // It need only end in time. The checkpoint may say that a flush has failed.
        _ = world.stop();
    }
    true
}
