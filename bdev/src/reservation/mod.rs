//! Persistent reservations (SPC-4, 5.13), whose rules NVMe's follow too.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::{Caller, Failure, Notice, PolicyEvent, Registrant};

/// Of one volume: 128 hosts with 8 paths each.
pub const MAX_REGISTRATIONS: usize = 1024;

/// What a reservation keeps from others, and who shares in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Others may not read either.
    pub exclusive: bool,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    None,
    /// They have access, but one registrant holds it.
    RegistrantsOnly,
    /// Each of them holds it.
    AllRegistrants,
}

impl Terms {
    /// In the order in which both SCSI and NVMe number them.
    pub const ALL: [Self; 6] = [
        Self { exclusive: false, sharing: Sharing::None },
        Self { exclusive: true, sharing: Sharing::None },
        Self { exclusive: false, sharing: Sharing::RegistrantsOnly },
        Self { exclusive: true, sharing: Sharing::RegistrantsOnly },
        Self { exclusive: false, sharing: Sharing::AllRegistrants },
        Self { exclusive: true, sharing: Sharing::AllRegistrants },
    ];

    /// Its number, out of those that a protocol gives to [`Self::ALL`].
    pub fn code(self, codes: [u8; 6]) -> u8 {
        Self::ALL.into_iter().zip(codes).find_map(|(terms, code)| (terms == self).then_some(code)).unwrap_or(0)
    }

    pub fn from_code(wanted: u8, codes: [u8; 6]) -> Option<Self> {
        Self::ALL.into_iter().zip(codes).find_map(|(terms, code)| (code == wanted).then_some(terms))
    }

    /// As state files and `status` have it.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 6] = [
            "write_exclusive",
            "exclusive_access",
            "write_exclusive_registrants_only",
            "exclusive_access_registrants_only",
            "write_exclusive_all_registrants",
            "exclusive_access_all_registrants",
        ];
        NAMES[usize::from(self.code([0, 1, 2, 3, 4, 5]))]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub terms: Terms,
    /// `None` if all registrants hold it.
    pub holder: Option<Registrant>,
}

impl Reservation {
    fn new(terms: Terms, registrant: &Registrant) -> Self {
        Self { terms, holder: (terms.sharing != Sharing::AllRegistrants).then(|| registrant.clone()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations {
    pub generation: u32,
    /// Whether they outlive a restart of the machine.
    pub persists: bool,
    /// No key is zero.
    pub keys: BTreeMap<Registrant, u64>,
    pub reservation: Option<Reservation>,
    /// What was stored cannot be read, so nobody is known to be allowed.
    pub lost: bool,
    /// A host has turned the write cache off. It then sends no flushes, and does not look again after our restart, so
    /// this is stored with the reservations, and always outlives one.
    pub write_through: bool,
}

/// What must hold of a registrant's present key for it to register another.
#[derive(Clone, Copy, Debug)]
pub enum Expected {
    /// Zero stands for none.
    Key(u64),
    Anything,
    Registered,
    /// Or else that it has the new key already.
    Unregistered,
}

#[derive(Clone, Debug)]
pub enum Request {
    /// A new key of zero unregisters.
    Register {
        expected: Expected,
        new_key: u64,
        persists: Option<bool>,
        all_ports: bool,
    },
    Reserve {
        key: u64,
        terms: Terms,
    },
    Release {
        key: u64,
        terms: Terms,
    },
    Clear {
        key: u64,
    },
    /// The terms matter only if the reservation is what is preempted.
    Preempt {
        key: u64,
        victim: u64,
        terms: Option<Terms>,
        aborts: bool,
    },
    Move {
        key: u64,
        to: Registrant,
        new_key: u64,
        unregisters: bool,
        persists: bool,
    },
    ReplaceLost {
        new_key: u64,
        terms: Terms,
        persists: bool,
    },
    Persist(bool),
}

impl Reservations {
    pub fn holds(&self, registrant: &Registrant) -> bool {
        let holder = self.reservation.as_ref().map(|reservation| reservation.holder.as_ref());
        holder.is_some_and(|holder| {
            holder.map_or_else(|| self.keys.contains_key(registrant), |holder| holder == registrant)
        })
    }

    /// Whether there is a reservation, and it leaves this registrant all access.
    pub(crate) fn favours(&self, registrant: &Registrant) -> bool {
        self.reservation.as_ref().is_some_and(|reservation| match reservation.terms.sharing {
            Sharing::None => self.holds(registrant),
            _ => self.keys.contains_key(registrant),
        })
    }

    /// After an error, `self` is to be thrown away.
    pub(crate) fn apply(&mut self, caller: &Caller, request: Request) -> Result<PolicyEvent, Failure> {
        let registrant = &caller.registrant;
        let mut event = PolicyEvent::default();
        match request {
            Request::ReplaceLost { new_key, terms, persists } if self.lost && new_key != 0 => {
                let keys = [(registrant.clone(), new_key)].into();
                let reservation = Some(Reservation::new(terms, registrant));
                // Whether a host had turned the cache off is lost too, and off is the safe side.
                *self = Self { generation: 0, persists, keys, reservation, lost: false, write_through: true };
            }
            Request::ReplaceLost { .. } => return Err(Failure::InvalidRequest),
            _ if self.lost => return Err(Failure::ReservationsLost),
            Request::Register { expected, new_key, persists, all_ports } => {
                if self.register(caller, expected, new_key, all_ports, &mut event)? {
                    self.persists = persists.unwrap_or(self.persists);
                    self.generation = self.generation.wrapping_add(1);
                }
            }
            Request::Reserve { key, .. }
            | Request::Release { key, .. }
            | Request::Clear { key }
            | Request::Preempt { key, .. }
            | Request::Move { key, .. }
                if self.keys.get(registrant) != Some(&key) =>
            {
                return Err(Failure::Conflict);
            }
            Request::Reserve { terms, .. } => match &self.reservation {
                None => self.reservation = Some(Reservation::new(terms, registrant)),
                Some(held) if held.terms == terms && self.holds(registrant) => {}
                Some(_) => return Err(Failure::Conflict),
            },
            Request::Release { terms, .. } => match &self.reservation {
                _ if !self.holds(registrant) => {}
                Some(held) if held.terms != terms => return Err(Failure::InvalidRelease),
                _ => self.release(registrant, &mut event),
            },
            Request::Clear { .. } => {
                self.tell_others(registrant, Notice::ReservationPreempted, &mut event);
                self.keys = BTreeMap::new();
                self.reservation = None;
                self.generation = self.generation.wrapping_add(1);
            }
            Request::Preempt { victim, terms, aborts, .. } => {
                self.preempt(registrant, victim, terms, &mut event)?;
                event.aborts = aborts;
                self.generation = self.generation.wrapping_add(1);
            }
            Request::Move { to, new_key, unregisters, persists, .. } => {
                self.hand_over(caller, to, new_key)?;
                self.keys.retain(|other, _| !unregisters || other != registrant);
                self.persists = persists;
                self.generation = self.generation.wrapping_add(1);
            }
            Request::Persist(persists) => self.persists = persists,
        }
        if self.keys.len() > MAX_REGISTRATIONS { Err(Failure::TooManyRegistrations) } else { Ok(event) }
    }

    fn tell_others(&self, registrant: &Registrant, notice: Notice, event: &mut PolicyEvent) {
        event
            .notices
            .extend(self.keys.keys().filter(|&other| other != registrant).map(|other| (other.clone(), notice)));
    }

    fn release(&mut self, registrant: &Registrant, event: &mut PolicyEvent) {
        if self.reservation.take().is_some_and(|released| released.terms.sharing != Sharing::None) {
            self.tell_others(registrant, Notice::ReservationReleased, event);
        }
    }

    /// Ends a reservation that has lost its holder's registration.
    fn release_if_orphaned(&mut self, registrant: &Registrant, event: &mut PolicyEvent) {
        let holder = self.reservation.as_ref().and_then(|reservation| reservation.holder.as_ref());
        if holder.map_or(self.keys.is_empty(), |holder| !self.keys.contains_key(holder)) {
            self.release(registrant, event);
        }
    }

    /// Says whether there was anything to do.
    fn register(
        &mut self,
        caller: &Caller,
        expected: Expected,
        new_key: u64,
        all_ports: bool,
        event: &mut PolicyEvent,
    ) -> Result<bool, Failure> {
        let present = self.keys.get(&caller.registrant).copied();
        let as_expected = match expected {
            Expected::Key(key) => present.unwrap_or(0) == key,
            Expected::Anything => true,
            Expected::Registered => present.is_some(),
            Expected::Unregistered => present.is_none_or(|key| key == new_key),
        };
        if !as_expected {
            return Err(Failure::Conflict);
        }
        let ports = if all_ports { caller.ports.as_slice() } else { &[] };
        let elsewhere = ports.iter().map(|&port| caller.registrant.at(port));
        for registrant in elsewhere.chain([caller.registrant.clone()]) {
            _ = if new_key == 0 { self.keys.remove(&registrant) } else { self.keys.insert(registrant, new_key) };
        }
        self.release_if_orphaned(&caller.registrant, event);
        Ok(present.is_some() || new_key != 0 || all_ports)
    }

    fn preempt(
        &mut self,
        registrant: &Registrant,
        victim: u64,
        terms: Option<Terms>,
        event: &mut PolicyEvent,
    ) -> Result<(), Failure> {
        let holders_key =
            |held: &Reservation| held.holder.as_ref().and_then(|it| self.keys.get(it)).map_or(0, |key| *key);
        let preempted = self.reservation.as_ref().filter(|held| holders_key(held) == victim).map(|held| held.terms);
        if victim == 0 && preempted.is_none() {
            return Err(Failure::InvalidRequest);
        }
        let goes = |other: &Registrant, key: &mut u64| {
            (victim == 0 || *key == victim) && (preempted.is_none() || other != registrant)
        };
        let losers: Vec<_> = self.keys.extract_if(.., goes).map(|(loser, _)| loser).collect();
        match preempted {
            None if losers.is_empty() => return Err(Failure::Conflict),
            None => self.release_if_orphaned(registrant, event),
            Some(before) => {
                let terms = terms.ok_or(Failure::InvalidRequest)?;
                self.reservation = Some(Reservation::new(terms, registrant));
                if terms != before {
                    self.tell_others(registrant, Notice::ReservationReleased, event);
                }
            }
        }
        let others = losers.into_iter().filter(|loser| loser != registrant);
        event.notices.extend(others.map(|loser| (loser, Notice::RegistrationPreempted)));
        Ok(())
    }

    fn hand_over(&mut self, caller: &Caller, to: Registrant, new_key: u64) -> Result<(), Failure> {
        let holder = self.reservation.as_mut().and_then(|reservation| reservation.holder.as_mut());
        let holder = holder.filter(|holder| **holder == caller.registrant).ok_or(Failure::Conflict)?;
        if new_key == 0 || to == caller.registrant || to.port().is_none_or(|port| !caller.ports.contains(&port)) {
            return Err(Failure::InvalidRequest);
        }
        self.keys.entry(to.clone()).or_insert(new_key);
        *holder = to;
        Ok(())
    }
}
