//! The open files and sockets that go with a message.

use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

/// A place among the descriptors of its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Descriptor(pub usize);

/// Those of a message that is being written. The sender keeps them open.
#[derive(Default)]
pub struct Enclosed<'a>(pub(crate) Vec<BorrowedFd<'a>>);

impl<'a> Enclosed<'a> {
    pub fn add(&mut self, open: BorrowedFd<'a>) -> Descriptor {
        self.0.push(open);
        Descriptor(self.0.len() - 1)
    }
}

/// Those that have come with a message.
#[derive(Default)]
pub struct Received(pub(crate) Vec<Option<OwnedFd>>);

impl FromIterator<OwnedFd> for Received {
    fn from_iter<I: IntoIterator<Item = OwnedFd>>(descriptors: I) -> Self {
        Self(descriptors.into_iter().map(Some).collect())
    }
}

impl Received {
    pub fn take(&mut self, Descriptor(place): Descriptor) -> Result<OwnedFd, String> {
        let descriptor = self.0.get_mut(place).and_then(Option::take);
        descriptor.ok_or_else(|| format!("the hand-over lacks its descriptor {place}"))
    }
}
