//! A core's connections, and which of them have something to do.

use std::collections::VecDeque;

use tiderace_rdma::{Endpoint, Endpoints, Verbs};
use tiderace_reactor::{Cause, resident};

use super::{Connection, Detached, Link, MAX_CONNECTIONS};

pub(super) struct Table<V: Verbs> {
    slots: Vec<Option<Box<Connection<V>>>>,
    to_poll: VecDeque<u16>,
}

impl<V: Verbs> Table<V> {
    pub fn new() -> Self {
        Self { slots: resident(MAX_CONNECTIONS.into()), to_poll: resident(MAX_CONNECTIONS.into()).into() }
    }

    pub fn insert(&mut self, slot: u16, connection: Box<Connection<V>>) {
        self.slots.resize_with(self.slots.len().max(usize::from(slot) + 1), || None);
        assert!(self.slots[usize::from(slot)].replace(connection).is_none());
        self.wake(slot);
    }

    /// Only for the connection that [`Self::next_to_poll`] has just given, which is therefore not listed.
    pub fn remove(&mut self, slot: u16) -> Option<Box<Connection<V>>> {
        self.slots[usize::from(slot)].take()
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut Connection<V>> {
        self.slots.get_mut(usize::from(slot))?.as_deref_mut()
    }

    /// Like [`Self::get`], and has the connection polled in this turn or the next.
    #[inline]
    pub fn wake(&mut self, slot: u16) -> Option<&mut Connection<V>> {
        let connection = self.slots.get_mut(usize::from(slot))?.as_deref_mut()?;
        if !connection.listed {
            connection.listed = true;
            self.to_poll.push_back(slot);
        }
        Some(connection)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u16, &mut Connection<V>)> {
        (0..).zip(&mut self.slots).filter_map(|(slot, connection)| Some((slot, connection.as_deref_mut()?)))
    }

    /// Moves the chosen connections to `list`.
    pub fn take(&mut self, is_chosen: impl Fn(&Connection<V>) -> bool, list: &mut Detached<V>) {
        for (slot, place) in (0..).zip(&mut self.slots) {
            if let Some(mut connection) = place.take_if(|connection| is_chosen(connection)) {
                connection.listed = false;
                list.push((slot, connection));
            }
        }
        self.to_poll.retain(|&slot| self.slots[usize::from(slot)].is_some());
    }

    pub fn occupied(&self) -> impl Iterator<Item = u16> {
        (0..).zip(&self.slots).filter(|(_, it)| it.is_some()).map(|(slot, _)| slot)
    }

    pub fn wake_all(&mut self, mut visit: impl FnMut(u16, &mut Connection<V>)) {
        for slot in (0..).take(self.slots.len()) {
            if let Some(connection) = self.wake(slot) {
                visit(slot, connection);
            }
        }
    }

    #[inline]
    pub fn next_to_poll(&mut self) -> Option<(u16, &mut Connection<V>)> {
        let slot = self.to_poll.pop_front()?;
        let connection = self.get(slot)?;
        connection.listed = false;
        Some((slot, connection))
    }

    /// How many are still to be polled.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.to_poll.len()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.to_poll.is_empty()
    }
}

impl<V: Verbs> Endpoints<V> for Table<V> {
    #[inline]
    fn wake(&mut self, slot: u16) -> Option<&mut Endpoint<V>> {
        if let Link::Rdma(endpoint) = &mut self.wake(slot)?.link { Some(endpoint) } else { None }
    }

    fn fail(&mut self, slot: u16, cause: Cause) {
        if let Some(connection) = self.wake(slot) {
            connection.note(Err(cause));
        }
    }
}
