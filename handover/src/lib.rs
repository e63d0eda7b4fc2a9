//! The hand-over of an upgrade: what a running process tells its successor, and the socket that it goes through.
//!
//! The types here are a format that other releases read. They share nothing with the structs that the target works on,
//! so that those can change freely. Any change here needs a new [`FORMAT`], and a reader for the old one.
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | New | [`Hello`] | The formats that it reads. This message never changes |
//! | Old | [`Offer`] | The config, locks, listeners, volumes and jobs. The old process still serves |
//! | New | [`Answer::Prepared`] | Its cores run, and it has touched nothing |
//! | Old | [`Checkpoint`] | The connections, and all else that changes while hosts are served. They are paused |
//! | New | [`Answer::Serving`] | Once this has been sent, and not before, the new process owns everything |
//! | Old | [`Farewell`] | What it still had: the RDMA ports, and the clients of the control socket |
//! | New | [`Answer::Listening`] | It has the RDMA ports |

mod descriptors;
mod format;
mod link;

pub use uuid::Uuid;

pub use self::descriptors::{Descriptor, Enclosed, Received};
pub use self::format::*;
pub use self::link::{Link, LinkError};

/// The one that this release writes.
pub const FORMAT: u32 = 1;
/// Those that it reads.
pub const READABLE_FORMATS: [u32; 1] = [1];

/// Reads one message. An error says what is wrong with it.
pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_slice(bytes).map_err(|error| error.to_string())
}

pub fn encode(message: &impl serde::Serialize) -> Vec<u8> {
    let mut text = Vec::new();
    write(&mut text, message);
    text
}

/// The length of what [`encode`] would give.
pub fn encoded_len(message: &impl serde::Serialize) -> u64 {
    struct Counter(u64);

    impl std::io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    write(&mut counter, message);
    counter.0
}

fn write(to: impl std::io::Write, message: &impl serde::Serialize) {
    serde_json::to_writer(to, message).expect("every key is a string or a number, and no field can fail");
}
