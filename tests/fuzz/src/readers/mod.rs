//! The parsers of files, of the command line, of the control socket, of TLS, and of what a target says to `tiderace bench`.

pub mod client;
pub mod commands;
pub mod config;
pub mod handover;
pub mod import;
pub mod rpc;
pub mod state;
pub mod tls;

/// An error is shown in a terminal, whatever the input had.
fn assert_is_one_plain_line(error: impl ToString) {
    let text = error.to_string();
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}
