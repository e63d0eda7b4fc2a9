//! The OpenRPC document is whole, and tells the truth about a running target.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::released_names::{busy_target, call, call_all_methods, released_calls};
use crate::support::process::finish;
use crate::support::schema::{check, resolve};
use crate::support::{Disk, Home, KIB};

/// No target runs for this.
pub fn printed_document() -> Value {
    let finished = finish(&mut Home::new().tiderace(&["openrpc"]));
    finished.stdout.parse().unwrap_or_else(|_| panic!("{}", finished.stderr))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list).iter().find(|it| it["name"] == name).unwrap_or_else(|| panic!("the document lacks {name}"))
}

pub fn check_result(document: &Value, method: &str, result: &Value) -> Result<(), String> {
    check(document, &named(&document["methods"], method)["result"]["schema"], result)
}

fn references(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(references).collect(),
        Value::Object(fields) => fields.values().flat_map(references).chain(fields.get("$ref")).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_reference_resolves() {
    let document = printed_document();
    let references = references(&document);
    assert!(!references.is_empty());
    for reference in references {
        assert!(resolve(&document, reference).is_some(), "{reference}");
    }
}

#[test]
fn no_method_or_parameter_is_there_twice_or_without_words() {
    let document = printed_document();
    let mut methods = BTreeSet::new();
    for method in items(&document["methods"]) {
        let name = method["name"].as_str().unwrap();
        assert!(methods.insert(name), "{name} is there twice");
        assert_eq!(method["paramStructure"], "by-name");
        let mut params = BTreeSet::new();
        for param in items(&method["params"]) {
            assert!(params.insert(param["name"].as_str()), "{name} has {param} twice");
            assert!(param["description"].is_string(), "{name}: {param} needs a doc comment");
        }
    }
    assert_eq!(document["components"]["errors"]["NeedsForce"]["code"], -32002);
}

#[test]
fn every_released_method_is_there_with_its_parameters() {
    let document = printed_document();
    for (method, params) in released_calls("1", "1") {
        let described = &named(&document["methods"], method)["params"];
        for (name, value) in params.as_object().unwrap() {
            assert_eq!(check(&document, &named(described, name)["schema"], value), Ok(()), "{method} {name}");
        }
    }
}

#[test]
fn real_answers_match_their_schemas_and_damaged_ones_do_not() {
    let document = printed_document();
    let (server, mut host) = busy_target();
    // These fill the latency buckets. The second waits for the volume's limit, and so is a slow command.
    host.read_at(0, 256 * KIB);
    host.read_at(0, KIB);
    let results = call_all_methods(&server);
    assert_eq!(results["rpc.discover"], document);
    for (method, result) in &results {
        assert_eq!(check_result(&document, method, result), Ok(()), "{method}");
    }

    for (method, place, wrong) in [
        ("status", "/volumes/0/bytes", json!("1GiB")),
        ("status", "/volumes/0/paths/default", json!("sideways")),
        ("status", "/config/state", json!("unheard of")),
        ("volume.list", "/0/read_latency_buckets/0", json!(-1)),
        ("target.list", "/0/luns/0", json!({ "lun": 0 })),
        ("host.list", "/0/authenticates", json!(null)),
        ("volume.add", "/steps/0/needs_force", json!(true)),
    ] {
        let mut damaged = results[method].clone();
        *damaged.pointer_mut(place).unwrap() = wrong;
        assert!(check_result(&document, method, &damaged).is_err(), "{method} {place}");
    }
}

#[test]
fn a_bad_parameter_is_refused_by_its_name() {
    let (server, _host) = busy_target();
    for (method, params, words) in [
        ("volume.remove", json!({ "name": "a", "force": true, "dryrun": true }), "no parameter \"dryrun\""),
        ("volume.remove", json!({ "name": "a", "dry_run": "yes" }), "\"dry_run\": invalid type"),
        ("volume.remove", json!(["a"]), "by name"),
        ("volume.resize", json!({ "name": "a", "size": null }), "\"size\" is missing"),
        ("volume.add", json!({ "name": "b", "lun": 1 }), "\"lun\""),
        ("port.add", json!({ "name": "b", "target": "disk0" }), "no parameter \"target\""),
        ("log.level", json!({ "dry_run": true }), "no parameter \"dry_run\""),
    ] {
        let error = &call(&server, method, &params)["error"];
        assert_eq!(error["code"], -32602, "{method} {params}");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    for (method, params) in [
        ("host.drain", json!({ "name": "h", "undo": null, "dry_run": true, "force": null, "generation": null })),
        ("volume.list", json!({ "unknown": 1 })),
        ("status", json!([1])),
    ] {
        assert_eq!(call(&server, method, &params).get("error"), None, "{method} {params}");
    }
}
