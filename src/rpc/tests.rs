use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::server::{MAX_CLIENTS, MAX_REQUEST_BYTES, MAX_REQUEST_VALUES};
use super::*;

fn echo(method: &str, params: Option<&Value>) -> Result<Answer, RpcError> {
    match method {
        "echo" => Ok(Answer::new(params.cloned())),
        _ => Err(RpcError::method_not_found(method)),
    }
}

fn socket_path() -> (TempDir, PathBuf) {
    let dir = tempdir().unwrap();
    let path = dir.path().join("rpc.sock");
    (dir, path)
}

fn answer(line: &str) -> Option<Value> {
    let mut output = Vec::new();
    protocol::answer(line.as_bytes(), &echo, &mut output).unwrap();
    (!output.is_empty()).then(|| serde_json::from_slice(&output).unwrap())
}

#[track_caller]
fn refusal_code(result: Result<Value, CallError>) -> i64 {
    match result {
        Err(CallError::Refused(error)) => error.code,
        other => panic!("{other:?} is not a refusal"),
    }
}

#[test]
fn a_call_returns_the_handlers_result_or_error() {
    let (_dir, path) = socket_path();
    let _server = Server::start(&path, echo).unwrap();
    let large = json!(["x\n".repeat(200_000)]);
    assert_eq!(call(&path, "echo", Some(large.clone())).unwrap(), large);
    assert_eq!(call(&path, "echo", None).unwrap(), Value::Null);
    assert_eq!(refusal_code(call(&path, "other", None)), -32601);
}

#[test]
fn malformed_requests_get_the_standard_codes() {
    for (line, code, id) in [
        ("{", -32700, Value::Null),
        ("[]", -32600, Value::Null),
        ("7", -32600, Value::Null),
        (r#"{"method":"echo","id":3}"#, -32600, json!(3)),
        (r#"{"jsonrpc":"2.0","method":1}"#, -32600, Value::Null),
        (r#"{"jsonrpc":"2.0","method":"echo","params":1,"id":"a"}"#, -32600, json!("a")),
        (r#"{"jsonrpc":"2.0","method":"echo","id":[]}"#, -32600, Value::Null),
    ] {
        let response = answer(line).unwrap();
        assert_eq!((&response["error"]["code"], &response["id"]), (&json!(code), &id), "{line}");
    }
}

#[test]
fn a_batch_is_answered_without_its_notifications() {
    let notification = r#"{"jsonrpc":"2.0","method":"other"}"#;
    assert_eq!(answer(notification), None);
    assert_eq!(answer(&format!("[{notification}]")), None);
    let batch = format!(r#"[{notification}, {{"jsonrpc":"2.0","method":"echo","params":[1],"id":null}}]"#);
    assert_eq!(answer(&batch), Some(json!([{ "jsonrpc": "2.0", "id": null, "result": [1] }])));
}

#[test]
fn one_connection_carries_many_lines_and_outlives_a_bad_one() {
    let (_dir, path) = socket_path();
    let _server = Server::start(&path, echo).unwrap();
    let mut stream = UnixStream::connect(&path).unwrap();
    write!(stream, "nonsense\r\n\n{}", protocol::request("echo", Some(json!([5])))).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let text = std::io::read_to_string(stream).unwrap();
    let outcomes: Vec<_> = text.lines().map(|line| protocol::outcome(line.as_bytes()).unwrap().ok()).collect();
    assert_eq!(outcomes, [None, Some(json!([5]))]);
}

#[test]
fn the_socket_is_private_and_goes_with_the_server() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("new/rpc.sock");
    let server = Server::start(&path, echo).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    drop(server);
    assert!(!path.exists());
    assert!(call(&path, "echo", None).unwrap_err().to_string().contains("tiderace serve"));
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let (dir, path) = socket_path();
    drop(UnixListener::bind(&path).unwrap());
    let _server = Server::start(&path, echo).unwrap();
    assert!(matches!(Server::start(&path, echo), Err(SocketError::InUse(_))));
    assert!(call(&path, "echo", None).is_ok());

    let file = dir.path().join("notes");
    fs::write(&file, "keep").unwrap();
    assert!(matches!(Server::start(&file, echo), Err(SocketError::NotASocket(_))));
    assert_eq!(fs::read(&file).unwrap(), b"keep");
}

#[test]
fn a_successors_socket_is_not_removed() {
    let (_dir, path) = socket_path();
    let first = Server::start(&path, echo).unwrap();
    fs::remove_file(&path).unwrap();
    let _second = Server::start(&path, echo).unwrap();
    drop(first);
    assert!(call(&path, "echo", None).is_ok());
}

#[test]
fn a_long_path_is_explained() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("x".repeat(108));
    assert!(Server::start(&path, echo).err().unwrap().to_string().contains("shorter --socket"));
    assert!(call(&path, "echo", None).unwrap_err().to_string().contains("shorter --socket"));
}

#[test]
fn an_oversized_request_and_one_client_too_many_are_told_why() {
    let (dir, path) = socket_path();
    let _server = Server::start(&path, echo).unwrap();
    assert_eq!(refusal_code(call(&path, "echo", Some(json!(["x".repeat(2 * MAX_REQUEST_BYTES)])))), -32600);

    let path = dir.path().join("full.sock");
    let _full_server = Server::start(&path, echo).unwrap();
    let _clients: Vec<_> = (0..MAX_CLIENTS).map(|_| UnixStream::connect(&path).unwrap()).collect();
    assert_eq!(refusal_code(call(&path, "echo", None)), -32000);
}

#[test]
fn values_are_counted_outside_strings_only() {
    let (_dir, path) = socket_path();
    let _server = Server::start(&path, echo).unwrap();
    assert_eq!(refusal_code(call(&path, "echo", Some(json!(vec![0; MAX_REQUEST_VALUES])))), -32600);
    let text = json!(["\",[\\".repeat(MAX_REQUEST_VALUES)]);
    assert_eq!(call(&path, "echo", Some(text.clone())).unwrap(), text);
}

#[test]
fn large_requests_share_one_budget_and_small_ones_need_none() {
    let budget = budget::Budget::default();
    let [mut first, mut second, mut small] = [(); 3].map(|()| budget.share());
    first.cover(MAX_REQUEST_BYTES, MAX_REQUEST_VALUES).unwrap();
    assert_eq!(second.cover(MAX_REQUEST_BYTES, 0).unwrap_err().code, -32000);
    small.cover(1000, 100).unwrap();
    drop((first, second));
    budget.share().cover(MAX_REQUEST_BYTES, 0).unwrap();
}

#[test]
fn a_silent_client_is_dropped() {
    let (_dir, path) = socket_path();
    let _server = Server::with_timeout(&path, Box::new(echo), Duration::from_millis(30)).unwrap();
    let mut stream = UnixStream::connect(&path).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stuck_handler_holds_up_neither_the_caller_nor_the_drop() {
    let (_dir, path) = socket_path();
    let gate = Arc::new(Barrier::new(2));
    let handler_gate = gate.clone();
    let stuck = move |_: &str, _: Option<&Value>| {
        handler_gate.wait();
        loop {
            std::thread::park();
        }
    };
    let server = Server::start(&path, stuck).unwrap();
    let result = client::call_within(&path, &protocol::request("any", None), Duration::from_millis(500));
    assert!(matches!(result, Err(CallError::TimedOut(_))));
    gate.wait();
    drop(server);
    assert!(!path.exists());
}
