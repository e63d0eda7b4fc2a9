//! What an orchestrator relies on.

use serde_json::{Value, json};

use super::{EXISTS, IN_USE, Machine, NOT_FOUND, config, error_code, new_host};
use crate::openrpc::{check_result, printed_document};
use crate::released_names::result_of;
use crate::support::writer::{self, PAGE};
use crate::support::{Disk, MIB, eventually};

#[test]
fn each_call_can_be_repeated_and_answers_as_the_document_says() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    server.attach().write_at(0, &[1; PAGE]);
    let document = printed_document();
    for (method, params) in [
        ("pool.add", json!({ "name": "new", "settings": { "dir": "new" } })),
        ("target.add", json!({ "name": "t", "settings": { "allow": ["any"] } })),
        ("host.add", json!({ "name": "h", "settings": { "from": "127.0.0.2" }, "target": "t" })),
        ("volume.add", json!({ "name": "db", "settings": { "pool": "new", "size": "1MiB" }, "target": "t" })),
        ("volume.resize", json!({ "name": "db", "size": "2MiB" })),
        ("snapshot.add", json!({ "names": ["a@1", "db@1"] })),
        ("volume.add", json!({ "name": "test", "from": "a@1", "target": "t" })),
        ("lun.add", json!({ "target": "t", "volume": "a@1" })),
        ("snapshot.diff", json!({ "from": "a@1", "to": "db@1" })),
        ("snapshot.restore", json!({ "name": "db@1" })),
        ("volume.move", json!({ "name": "db", "pool": "big" })),
        ("snapshot.list", json!({})),
        ("job.list", json!({})),
        ("lun.remove", json!({ "target": "t", "volume": "a@1" })),
        ("snapshot.remove", json!({ "names": ["db@1"] })),
        ("volume.remove", json!({ "name": "db", "delete": true })),
        ("pool.remove", json!({ "name": "new" })),
    ] {
        let state = || {
            (
                server.saved_config(),
                server.ask_json("snapshot list"),
                Vec::from_iter(server.list("volumes").iter().map(|it| it["uuid"].clone())),
            )
        };
        let first = result_of(&server, method, &params);
        let after_first = state();
        let second = result_of(&server, method, &params);
        assert_eq!(state(), after_first, "{method}");
        match first.get("changed") {
            Some(changed) => assert_eq!(
                (changed, &second["changed"], &second["generation"]),
                (&json!(true), &json!(false), &first["generation"]),
                "{method}"
            ),
            None => assert!(first == second || method == "snapshot.remove", "{method}: {first} {second}"),
        }
        assert_eq!(
            [first, second].map(|result| check_result(&document, method, &result)),
            [Ok(()), Ok(())],
            "{method}"
        );
    }
    assert_eq!(check_result(&document, "pool.list", &server.ask_json("pool list")), Ok(()));
}

#[test]
fn errors_have_their_codes() {
    let machine = Machine::plain();
    let server = machine.serve(&config("1MiB"));
    for words in ["snapshot add a@1", "snapshot add a@2", "lun add disk0 a@1", "volume add test --from a@1"] {
        server.ask(words).success();
    }
    let in_fast = |size: &str| json!({ "pool": "fast", "size": size });
    for (code, method, params) in [
        (EXISTS, "volume.add", json!({ "name": "a", "settings": in_fast("2MiB") })),
        (EXISTS, "volume.add", json!({ "name": "a", "settings": { "ram": "1MiB" } })),
        (EXISTS, "volume.add", json!({ "name": "a", "from": "a@1", "settings": in_fast("1MiB") })),
        (EXISTS, "volume.add", json!({ "name": "test", "from": "a@2" })),
        (EXISTS, "pool.add", json!({ "name": "fast", "settings": { "dir": "other" } })),
        (EXISTS, "snapshot.add", json!({ "names": ["a@1", "b@1"] })),
        (EXISTS, "lun.add", json!({ "target": "disk0", "volume": "test", "lun": 0 })),
        (NOT_FOUND, "volume.add", json!({ "name": "c", "settings": { "pool": "none", "size": "1MiB" } })),
        (NOT_FOUND, "volume.add", json!({ "name": "c", "from": "a@none" })),
        (NOT_FOUND, "volume.add", json!({ "name": "c", "settings": in_fast("1MiB"), "target": "none" })),
        (NOT_FOUND, "volume.resize", json!({ "name": "none", "size": "1GiB" })),
        (NOT_FOUND, "volume.move", json!({ "name": "a", "pool": "none", "no_wait": true })),
        (NOT_FOUND, "snapshot.add", json!({ "names": ["b@3", "none@3"] })),
        (NOT_FOUND, "snapshot.restore", json!({ "name": "a@none" })),
        (NOT_FOUND, "snapshot.diff", json!({ "from": "a@1", "to": "a@none" })),
        (NOT_FOUND, "lun.add", json!({ "target": "disk0", "volume": "a@none" })),
        (NOT_FOUND, "job.wait", json!({ "id": 1 })),
        (IN_USE, "snapshot.remove", json!({ "names": ["a@2", "a@1"] })),
        (IN_USE, "volume.remove", json!({ "name": "a", "delete": true })),
        (IN_USE, "pool.remove", json!({ "name": "fast" })),
    ] {
        assert_eq!(error_code(&server, method, params.clone()), code, "{method} {params}");
    }
    assert_eq!(machine.folders_in("fast"), ["a", "a@1", "a@2", "b", "test"]);
}

#[test]
fn a_running_job_is_found_by_a_repeated_call_and_keeps_others_off_its_volume() {
    let machine = Machine::plain();
    let server = machine.serve(&config("32MiB"));
    writer::fill(&mut new_host(&server), 32 * MIB / PAGE);
    let slow = json!({ "names": ["a@slow"], "rate": "1MiB/s", "no_wait": true });
    let started = result_of(&server, "snapshot.add", &slow);
    assert_eq!(result_of(&server, "snapshot.add", &slow), started);
    let id = json!({ "id": started["job"] });
    let progress = || result_of(&server, "job.wait", &json!({ "id": started["job"], "milliseconds": 10 }));
    let job = eventually("progress", || Some(progress()).filter(|job| job["done_bytes"] != 0));
    assert_eq!(
        (&job["state"], &job["total_bytes"], &job["result"]),
        (&json!("running"), &json!(32 << 20), &Value::Null)
    );

    assert_eq!(server.ask_json("snapshot list"), json!([]));
    assert_eq!(error_code(&server, "lun.add", json!({ "target": "disk0", "volume": "a@slow" })), NOT_FOUND);
    assert_eq!(error_code(&server, "volume.move", json!({ "name": "a", "pool": "big" })), IN_USE);
    assert_eq!(error_code(&server, "volume.remove", json!({ "name": "a", "delete": true, "force": true })), IN_USE);
    server.ask("volume move b --pool big").success();

    result_of(&server, "job.cancel", &id);
    assert_eq!(error_code(&server, "job.wait", id), -32009);
    assert_eq!(machine.folders_in("fast"), ["a"]);
}

#[test]
fn calls_that_wait_for_a_frozen_pool_hold_up_none_for_another() {
    let machine = Machine::new("xfs", "");
    let server = machine.serve(&config("1MiB"));
    let frozen = machine.file_systems[0].freeze();
    std::thread::scope(|scope| {
        let stuck = ["volume add c --pool fast --size 1MiB", "volume resize a 2MiB", "snapshot add b@1"]
            .map(|words| scope.spawn(|| server.ask(words).success()));
        eventually("three jobs", || (server.list("jobs").len() == 3).then_some(()));
        for words in [
            "volume add d --pool big --size 1MiB",
            "volume resize d 2MiB",
            "snapshot add d@1",
            "volume add e --from d@1",
            "volume remove e --delete",
            "pool list",
        ] {
            server.ask(words).success();
        }
        assert!(stuck.iter().all(|call| !call.is_finished()));
        drop(frozen);
    });
    assert_eq!(machine.folders_in("fast"), ["a", "b", "b@1", "c"]);
}
