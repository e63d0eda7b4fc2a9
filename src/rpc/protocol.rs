//! What JSON-RPC 2.0 messages mean.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tiderace_config::text::printable;

/// Bounds the work and the reply that one line can ask for.
const MAX_BATCH_REQUESTS: usize = 64;

/// An error may quote what it refuses, but no more of it than this.
const MAX_MESSAGE_BYTES: usize = 4096;

pub(super) type Handler = dyn Fn(&str, Option<&Value>) -> Result<Answer, RpcError> + Send + Sync;

type WriteJson = dyn FnOnce(&mut dyn Write) -> serde_json::Result<()>;

/// A method's result. It turns into JSON as the client takes it, so its text is never whole in memory.
pub struct Answer(Box<WriteJson>);

impl Answer {
    pub fn new(result: impl Serialize + 'static) -> Self {
        Self(Box::new(move |output| serde_json::to_writer(output, &result)))
    }
}

macro_rules! error_codes {
    ($($name:ident = $code:literal, $meaning:literal;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum ErrorCode {
            $(#[doc = $meaning] $name = $code,)*
        }

        impl ErrorCode {
            /// Each with its meaning.
            pub const ALL: &[(Self, &str)] = &[$((Self::$name, $meaning),)*];
        }
    };
}

// The OpenRPC document lists them by these names.
error_codes! {
    NotJson = -32700, "The line is not JSON";
    InvalidRequest = -32600, "The message is not a request, or is past a limit";
    MethodNotFound = -32601, "There is no such method";
    InvalidParams = -32602, "A parameter is missing, unknown or wrong";
    Internal = -32603, "The target cannot answer now";
    Busy = -32000, "The socket has too many clients, or too many large requests; try again";
    Refused = -32001, "Refused; nothing was changed";
    NeedsForce = -32002, "The change needs `force`";
    Stale = -32003, "Another `generation` is in force";
    Unfinished = -32004, "The change has not ended in time, and may still be made";
    Exists = -32005, "Something else has that name";
    NotFound = -32006, "There is no such thing";
    InUse = -32007, "A volume, a LUN, a snapshot or a job needs it";
    NoSpace = -32008, "The pool has no room for it";
    Cancelled = -32009, "The job was cancelled";
}

/// The error object of a response.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{}", printable(.message))]
pub struct RpcError {
    pub code: i64,
    pub message: String,
}

impl RpcError {
    pub fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self { code: code as i64, message: message.to_string() }
    }

    pub fn method_not_found(method: &str) -> Self {
        Self::new(ErrorCode::MethodNotFound, format!("there is no method \"{method}\""))
    }

    pub fn invalid_params(message: &str) -> Self {
        Self::new(ErrorCode::InvalidParams, message)
    }

    pub fn internal(message: &str) -> Self {
        Self::new(ErrorCode::Internal, message)
    }

    /// The change was not made.
    pub fn refused(message: impl ToString) -> Self {
        Self::new(ErrorCode::Refused, message)
    }

    pub fn needs_force(message: String) -> Self {
        Self::new(ErrorCode::NeedsForce, message)
    }

    pub fn stale(message: String) -> Self {
        Self::new(ErrorCode::Stale, message)
    }

    /// The change may yet be made.
    pub fn unfinished(message: &str) -> Self {
        Self::new(ErrorCode::Unfinished, message)
    }

    pub(super) fn invalid_request(message: &str) -> Self {
        Self::new(ErrorCode::InvalidRequest, message)
    }

    pub(super) fn busy(message: &str) -> Self {
        Self::new(ErrorCode::Busy, message)
    }

    /// Writes the line that answers a message whose id is not known.
    pub(super) fn write_without_id(self, output: &mut dyn Write) -> io::Result<()> {
        write_response(output, &Value::Null, Err(self))?;
        output.write_all(b"\n")
    }
}

/// At least as many as the line has keys and values, found without building them.
pub(super) fn count_values(line: &[u8]) -> usize {
    let mut count = 1;
    let mut in_string = false;
    let mut bytes = line.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => {
                bytes.next();
            }
            b',' | b':' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Writes the line that answers this one. Notifications get no answer.
pub(super) fn answer(line: &[u8], handler: &Handler, output: &mut dyn Write) -> io::Result<()> {
    let message = match serde_json::from_slice(line) {
        Ok(message) => message,
        Err(error) => return RpcError::new(ErrorCode::NotJson, format!("not JSON: {error}")).write_without_id(output),
    };
    let (requests, start, end) = match &message {
        Value::Array(batch) if batch.is_empty() || batch.len() > MAX_BATCH_REQUESTS => {
            let refusal = RpcError::invalid_request(&format!("a batch holds 1 to {MAX_BATCH_REQUESTS} requests"));
            return refusal.write_without_id(output);
        }
        Value::Array(batch) => (batch.as_slice(), "[", "]\n"),
        request => (std::slice::from_ref(request), "", "\n"),
    };
    // Each result is sent before the next is made.
    let mut has_answered = false;
    for (id, outcome) in requests.iter().filter_map(|request| carry_out(request, handler)) {
        output.write_all(if has_answered { "," } else { start }.as_bytes())?;
        write_response(output, id, outcome)?;
        has_answered = true;
    }
    if has_answered { output.write_all(end.as_bytes()) } else { Ok(()) }
}

/// Gives the id to answer with, and the outcome.
fn carry_out<'a>(request: &'a Value, handler: &Handler) -> Option<(&'a Value, Result<Answer, RpcError>)> {
    let id = request.get("id");
    if id.is_some_and(|id| !(id.is_string() || id.is_number() || id.is_null())) {
        return Some((&Value::Null, Err(RpcError::invalid_request("\"id\" must be a string or a number"))));
    }
    match method_and_params(request) {
        Ok((method, params)) => {
            let outcome = handler(method, params);
            id.map(|id| (id, outcome))
        }
        Err(problem) => Some((id.unwrap_or(&Value::Null), Err(RpcError::invalid_request(problem)))),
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

fn write_response(output: &mut dyn Write, id: &Value, outcome: Result<Answer, RpcError>) -> io::Result<()> {
    write!(output, r#"{{"id":{id},"jsonrpc":"2.0","#)?;
    match outcome {
        Ok(Answer(write_result)) => {
            output.write_all(br#""result":"#)?;
            write_result(output)?;
        }
        Err(mut error) => {
            error.message.truncate(error.message.floor_char_boundary(MAX_MESSAGE_BYTES));
            output.write_all(br#""error":"#)?;
            serde_json::to_writer(&mut *output, &error)?;
        }
    }
    output.write_all(b"}")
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
