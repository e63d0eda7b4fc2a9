//! Spreads a group's volumes over its members, and moves as few as that takes.

use std::collections::BTreeMap;

/// A member is given volumes that others serve only while it has fewer than this to open.
const MOVING_AT_MOST: usize = 32;

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    Ready,
    /// Hosts may have yet to connect to it, so it gets only volumes that nobody serves.
    New,
    /// It is drained or has a fault, and keeps its volumes only while no member is ready.
    Unwilling,
}

pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub fitness: Fitness,
    /// How many volumes it has open.
    pub serving: usize,
}

struct Share<'a, 'o> {
    candidate: &'a Candidate<'a>,
    owners: Vec<&'o mut Option<String>>,
}

impl<'o> Share<'_, 'o> {
    fn take(&mut self, owner: &'o mut Option<String>) {
        *owner = Some(self.candidate.name.to_owned());
        self.owners.push(owner);
    }

    fn has_room(&self) -> bool {
        self.candidate.fitness == Fitness::Ready && self.owners.len() < self.candidate.serving + MOVING_AT_MOST
    }
}

pub(crate) fn place(owners: &mut BTreeMap<String, Option<String>>, candidates: &[Candidate]) {
    let mut shares = Vec::from_iter(candidates.iter().map(|candidate| Share { candidate, owners: Vec::new() }));
    let mut orphans = Vec::new();
    for owner in owners.values_mut() {
        match shares.iter_mut().find(|share| Some(share.candidate.name) == owner.as_deref()) {
            Some(share) => share.owners.push(owner),
            None => orphans.push(owner),
        }
    }
    for orphan in orphans {
        match shares.iter_mut().min_by_key(|share| (share.candidate.fitness, share.owners.len())) {
            Some(share) => share.take(orphan),
            None => *orphan = None,
        }
    }
    while let Some((giver, taker)) = next_move(&shares)
        && let Some(owner) = shares[giver].owners.pop()
    {
        shares[taker].take(owner);
    }
}

fn next_move(shares: &[Share]) -> Option<(usize, usize)> {
    let load = |index: usize| shares[index].owners.len();
    let fitness = |index: usize| shares[index].candidate.fitness;
    let all = 0..shares.len();
    let least = all.clone().filter(|&it| fitness(it) == Fitness::Ready).map(load).min()?;
    // Only to one of the emptiest, so that no volume is moved twice.
    let taker = all.clone().find(|&it| load(it) == least && shares[it].has_room())?;
    let unwilling = all.clone().find(|&it| fitness(it) == Fitness::Unwilling && load(it) > 0);
    let fullest = all.max_by_key(|&it| load(it)).filter(|&it| load(it) > least + 1);
    Some((unwilling.or(fullest)?, taker))
}

#[cfg(test)]
mod tests {
    use super::Fitness::{New, Ready, Unwilling};
    use super::*;

    /// Each letter is one volume's owner, and `-` is none. The members are `a`, `b` and so on, with no volume open.
    fn placed(before: &str, members: &[Fitness]) -> String {
        placed_while_serving(before, members, 0)
    }

    fn placed_while_serving(before: &str, members: &[Fitness], serving: usize) -> String {
        let entry = |(index, owner): (usize, char)| (format!("{index:03}"), (owner != '-').then(|| owner.to_string()));
        let mut owners = before.chars().enumerate().map(entry).collect();
        let candidate = |(name, &fitness)| Candidate { name, fitness, serving };
        place(&mut owners, &Vec::from_iter(["a", "b", "c"].into_iter().zip(members).map(candidate)));
        owners.values().map(|owner| owner.as_deref().unwrap_or("-")).collect()
    }

    #[test]
    fn with_no_member_no_volume_has_an_owner() {
        assert_eq!(placed("ab-", &[]), "---");
    }

    #[test]
    fn shares_that_differ_by_one_stay() {
        assert_eq!(placed("cabca", &[Ready; 3]), "cabca");
    }

    #[test]
    fn orphans_go_to_the_emptiest_of_the_fittest() {
        assert_eq!(placed("aab-zz", &[Ready; 3]), "aabcbc");
        assert_eq!(placed("c--", &[Unwilling, New, Ready]), "ccc");
        assert_eq!(placed("b--", &[Unwilling, New]), "bbb");
        assert_eq!(placed("--", &[Unwilling]), "aa");
    }

    #[test]
    fn only_a_ready_member_takes_from_others() {
        assert_eq!(placed("aaabbb", &[Ready, Ready, New]), "aaabbb");
        assert_eq!(placed("aaabbb", &[Ready; 3]), "aacbbc");
    }

    #[test]
    fn an_unwilling_member_keeps_its_volumes_until_another_is_ready() {
        assert_eq!(placed("abb", &[Unwilling, New]), "abb");
        assert_eq!(placed("abb", &[Unwilling, Ready]), "bbb");
    }

    #[test]
    fn moves_wait_for_the_taker_to_open_its_volumes_and_orphans_do_not() {
        let taken = |before: &str, serving| placed_while_serving(before, &[Ready; 2], serving).matches('b').count();
        assert_eq!(taken(&"a".repeat(200), 0), MOVING_AT_MOST);
        assert_eq!(taken(&"a".repeat(200), 10), MOVING_AT_MOST + 10);
        assert_eq!(taken(&"-".repeat(200), 0), 100);
    }
}
