//! Sends a message to every data core, and counts their answers.

use std::collections::BTreeMap;

use tiderace_reactor::Sender;

struct Open<T> {
    unanswered_cores: usize,
    state: T,
}

/// The messages that some core has yet to answer, by the key that the answers carry.
///
/// Each has a state `T`, which comes back with the last answer. Whatever the message shares with the cores belongs in
/// it, so that the last reference is never a data core's: freeing may block.
pub(super) struct Broadcasts<K, T> {
    open: BTreeMap<K, Open<T>>,
}

impl<K, T> Default for Broadcasts<K, T> {
    fn default() -> Self {
        Self { open: BTreeMap::new() }
    }
}

impl<K: Ord, T> Broadcasts<K, T> {
    /// `message` is given each core's index. The key must not be open.
    pub fn send<M>(&mut self, cores: &mut [Sender<M>], key: K, state: T, message: impl Fn(usize) -> M) {
        for (index, core) in cores.iter_mut().enumerate() {
            core.send(message(index));
        }
        let earlier = self.open.insert(key, Open { unanswered_cores: cores.len(), state });
        debug_assert!(earlier.is_none(), "the answers to two messages with one key cannot be told apart");
    }

    /// Counts one core's answer. Gives the state if it was the last, and ignores a key that is not open.
    pub fn acknowledge(&mut self, key: &K) -> Option<T> {
        let open = self.open.get_mut(key)?;
        open.unanswered_cores -= 1;
        if open.unanswered_cores > 0 {
            return None;
        }
        self.open.remove(key).map(|open| open.state)
    }

    pub fn state_mut(&mut self, key: &K) -> Option<&mut T> {
        self.open.get_mut(key).map(|open| &mut open.state)
    }

    pub fn is_open(&self, key: &K) -> bool {
        self.open.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tiderace_reactor::{Doorbell, Receiver, mailbox};

    use super::*;

    fn three_cores<M>() -> (Vec<Sender<M>>, Vec<Receiver<M>>) {
        (0..3).map(|_| mailbox(4, 0, Doorbell::new().unwrap())).unzip()
    }

    #[test]
    fn each_core_gets_its_own_message_and_only_the_last_answer_ends_the_broadcast() {
        let (mut senders, mut receivers) = three_cores();
        let mut broadcasts = Broadcasts::default();
        broadcasts.send(&mut senders, 7, "state", |core| core);
        for (core, receiver) in receivers.iter_mut().enumerate() {
            senders[core].flush();
            assert_eq!([receiver.receive(), receiver.receive()], [Some(core), None]);
        }
        assert_eq!([7, 7].map(|key| broadcasts.acknowledge(&key)), [None, None]);
        assert!(broadcasts.is_open(&7));
        assert_eq!(broadcasts.acknowledge(&7), Some("state"));
        assert!(broadcasts.is_empty());
    }

    #[test]
    fn answers_count_only_for_their_own_key() {
        let (mut senders, _receivers) = three_cores();
        let mut broadcasts = Broadcasts::default();
        broadcasts.send(&mut senders, 1, "first", |_| ());
        broadcasts.send(&mut senders, 2, "second", |_| ());
        let ended = [1, 2, 9, 2, 1, 2, 2, 1].map(|key| broadcasts.acknowledge(&key));
        assert_eq!(ended, [None, None, None, None, None, Some("second"), None, Some("first")]);
    }

    #[test]
    fn no_core_is_left_with_the_last_reference() {
        let (mut senders, mut receivers) = three_cores();
        let mut broadcasts = Broadcasts::default();
        let shared = Arc::new(());
        let weak = Arc::downgrade(&shared);
        broadcasts.send(&mut senders, 1, shared.clone(), move |_| shared.clone());
        for (sender, receiver) in senders.iter_mut().zip(&mut receivers) {
            sender.flush();
            drop(receiver.receive().unwrap());
            assert!(weak.strong_count() > 0);
            broadcasts.acknowledge(&1);
        }
        assert_eq!(weak.strong_count(), 0);
    }
}
