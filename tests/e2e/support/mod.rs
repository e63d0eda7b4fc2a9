//! What the tests share.

mod devices;
mod disk;
mod home;
mod nvme;
pub mod process;
pub mod schema;
pub mod seccomp;
mod server;
pub mod steps;
pub mod writer;

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

pub use devices::{Device, FileSystem, SmallFileSystem};
pub use disk::{Disk, Random, solicited_only};
pub use home::Home;
pub use nvme::{NvmeHost, Queue as NvmeQueue};
pub use server::Server;
use tiderace_test_initiator::PATIENCE;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const HOST: &str = "iqn.2026-12.local.test:host";
pub const TARGET: &str = "iqn.2026-12.local.tiderace:disk0";
/// The LUN of [`one_disk`], and of `serve`'s flags.
pub const LUN: u16 = 0;
pub const ANY_PORT: &str = "iscsi://127.0.0.1:0";
pub const RAM: &str = r#"ram = "64MiB""#;
pub const FILE: &str = "file = \"disk.img\"\nsize = \"64MiB\"";

/// A config that exports one volume. It ends in `[runtime]`, so more keys for that can be appended.
///
/// The long peer timeout lets a test leave one session alone while it works with another.
pub fn one_disk(volume: &str) -> String {
    format!(
        r#"
[ports.default]
listen = ["{ANY_PORT}"]
[volumes.a]
{volume}
[targets.disk0]
luns = {{ 0 = "a" }}
allow = ["any"]
[runtime]
peer_timeout = "60s"
"#
    )
}

pub fn iqn(target: &str) -> String {
    format!("iqn.2026-12.local.tiderace:{target}")
}

/// A loopback address for this run alone, on which a test may take fixed ports.
pub fn own_address() -> std::net::Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [_, _, high, low] = std::process::id().to_be_bytes();
    [127, NEXT.fetch_add(1, Ordering::Relaxed), high, low].into()
}

/// Polls until there is a value. The deadline only catches a hang.
#[track_caller]
pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Unlike `assert_eq!`, does not print megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let offset = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("byte {offset} is {:#04x} instead of {:#04x}", actual[offset], expected[offset]);
    }
}

/// [`one_disk`], also over NVMe/TCP on the port `nvme`.
pub fn with_nvme(volume: &str) -> String {
    one_disk(volume) + "[ports.nvme]\nlisten = [\"nvme+tcp://127.0.0.1:0\"]\n"
}
