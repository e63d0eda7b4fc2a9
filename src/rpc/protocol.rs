//! What JSON-RPC 2.0 messages mean. No I/O.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::text::printable;

/// Bounds the work and the reply that one line can ask for.
const MAX_BATCH_REQUESTS: usize = 64;

pub(super) type Handler = dyn Fn(&str, Option<&Value>) -> Result<Value, RpcError> + Send + Sync;

/// The error object of a response.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{}", printable(.message))]
pub struct RpcError {
    pub code: i64,
    pub message: String,
}

impl RpcError {
    pub fn method_not_found(method: &str) -> Self {
        Self { code: -32601, message: format!("there is no method \"{method}\"") }
    }

    pub fn invalid_params(message: &str) -> Self {
        Self { code: -32602, message: message.to_owned() }
    }

    pub fn internal(message: &str) -> Self {
        Self { code: -32603, message: message.to_owned() }
    }

    /// The change was not made.
    pub fn refused(message: impl ToString) -> Self {
        Self { code: -32001, message: message.to_string() }
    }

    pub fn needs_force(message: String) -> Self {
        Self { code: -32002, message }
    }

    pub fn stale(message: String) -> Self {
        Self { code: -32003, message }
    }

    /// The change may yet be made.
    pub fn unfinished(message: &str) -> Self {
        Self { code: -32004, message: message.to_owned() }
    }

    pub(super) fn invalid_request(message: &str) -> Self {
        Self { code: -32600, message: message.to_owned() }
    }

    pub(super) fn busy() -> Self {
        Self { code: -32000, message: "the target has too many control connections; try again".to_owned() }
    }

    /// The response to a message whose id is not known.
    pub(super) fn without_id(self) -> Value {
        response(&Value::Null, Err(self))
    }
}

/// Answers one line. Notifications get no answer.
pub(super) fn answer(line: &[u8], handler: &Handler) -> Option<Value> {
    match serde_json::from_slice(line) {
        Err(error) => Some(RpcError { code: -32700, message: format!("not JSON: {error}") }.without_id()),
        Ok(Value::Array(batch)) if batch.is_empty() || batch.len() > MAX_BATCH_REQUESTS => {
            Some(RpcError::invalid_request(&format!("a batch holds 1 to {MAX_BATCH_REQUESTS} requests")).without_id())
        }
        Ok(Value::Array(batch)) => {
            let responses: Vec<Value> = batch.iter().filter_map(|request| answer_request(request, handler)).collect();
            (!responses.is_empty()).then_some(Value::Array(responses))
        }
        Ok(request) => answer_request(&request, handler),
    }
}

fn answer_request(request: &Value, handler: &Handler) -> Option<Value> {
    let id = request.get("id");
    if id.is_some_and(|id| !(id.is_string() || id.is_number() || id.is_null())) {
        return Some(RpcError::invalid_request("\"id\" must be a string or a number").without_id());
    }
    match method_and_params(request) {
        Ok((method, params)) => {
            let outcome = handler(method, params);
            id.map(|id| response(id, outcome))
        }
        Err(problem) => Some(response(id.unwrap_or(&Value::Null), Err(RpcError::invalid_request(problem)))),
    }
}

fn method_and_params(request: &Value) -> Result<(&str, Option<&Value>), &'static str> {
    if request["jsonrpc"] != "2.0" {
        return Err("a request is an object with \"jsonrpc\": \"2.0\"");
    }
    let method = request["method"].as_str().ok_or("\"method\" must be a string")?;
    match &request["params"] {
        // Many client libraries send null for no parameters.
        Value::Null => Ok((method, None)),
        params @ (Value::Array(_) | Value::Object(_)) => Ok((method, Some(params))),
        _ => Err("\"params\" must be an object or an array"),
    }
}

fn response(id: &Value, outcome: Result<Value, RpcError>) -> Value {
    match outcome {
        Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
        Err(error) => json!({ "jsonrpc": "2.0", "id": id, "error": error }),
    }
}

pub(super) fn request(method: &str, params: Option<Value>) -> Value {
    let mut request = json!({ "jsonrpc": "2.0", "id": 1, "method": method });
    if let Some(params) = params {
        request["params"] = params;
    }
    request
}

/// `None` if the line is not a response.
pub(super) fn outcome(line: &[u8]) -> Option<Result<Value, RpcError>> {
    let mut response: serde_json::Map<String, Value> = serde_json::from_slice(line).ok()?;
    match response.remove("error") {
        Some(error) => serde_json::from_value(error).ok().map(Err),
        None => response.remove("result").map(Ok),
    }
}
