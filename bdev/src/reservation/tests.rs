use super::*;
use crate::{Access, Change, Policy};

fn caller(number: u16) -> Caller {
    let registrant = Registrant::Iscsi { name: format!("iqn.{number}"), isid: [0; 6], target: "t".into(), port: 1 };
    Caller { registrant, port: 1, ports: vec![1, 2] }
}

fn ask(policy: &mut Policy, host: u16, request: Request) -> Result<Vec<(u16, Notice)>, Failure> {
    let (next, event) = policy.changed(&caller(host), Change::Reservations(request))?;
    *policy = next;
    Ok((0..9).filter_map(|host| Some((host, event.notice_for(&caller(host).registrant)?))).collect())
}

fn register(new_key: u64) -> Request {
    Request::Register { expected: Expected::Anything, new_key, persists: None, all_ports: false }
}

fn preempt(key: u64, victim: u64, terms: Terms) -> Request {
    Request::Preempt { key, victim, terms: Some(terms), aborts: false }
}

/// Hosts 1 to 3 are registered under their numbers, and host 1 has reserved.
fn reserved(terms: Terms) -> Policy {
    let mut policy = Policy::default();
    (1..=3).for_each(|host| assert_eq!(ask(&mut policy, host, register(host.into())), Ok(vec![])));
    ask(&mut policy, 1, Request::Reserve { key: 1, terms }).unwrap();
    policy
}

fn may(policy: &Policy, host: u16) -> &'static str {
    match [Access::Read, Access::Write].map(|access| policy.admits(&caller(host), access).is_ok()) {
        [true, true] => "rw",
        [true, false] => "r",
        _ => "",
    }
}

#[test]
fn each_type_leaves_its_holder_registrants_and_others_the_right_access() {
    let access = Terms::ALL.map(|terms| [1, 2, 4].map(|host| may(&reserved(terms), host)));
    let shared = [["rw", "rw", "r"], ["rw", "rw", ""]];
    assert_eq!(access[..], [[["rw", "r", "r"], ["rw", "", ""]], shared, shared].concat());
}

#[test]
fn a_reservation_ends_with_its_holders_registration_and_those_who_shared_it_are_told() {
    let told = vec![(2, Notice::ReservationReleased), (3, Notice::ReservationReleased)];
    for (terms, notices, ends) in [(0, vec![], true), (2, told, true), (4, vec![], false)] {
        let mut policy = reserved(Terms::ALL[terms]);
        assert_eq!(ask(&mut policy, 1, register(0)), Ok(notices));
        assert_eq!(policy.reservations.reservation.is_none(), ends);
        [2, 3].into_iter().for_each(|host| drop(ask(&mut policy, host, register(0))));
        assert_eq!(may(&policy, 4), "rw");
    }
}

#[test]
fn preempting_takes_the_reservation_only_from_its_holder() {
    let mut policy = reserved(Terms::ALL[0]);
    assert_eq!(ask(&mut policy, 2, preempt(2, 9, Terms::ALL[0])), Err(Failure::Conflict));
    assert_eq!(ask(&mut policy, 2, preempt(2, 0, Terms::ALL[0])), Err(Failure::InvalidRequest));
    assert_eq!(ask(&mut policy, 4, preempt(0, 1, Terms::ALL[0])), Err(Failure::Conflict));
    let mut bystander = policy.clone();
    assert_eq!(ask(&mut bystander, 2, preempt(2, 3, Terms::ALL[1])), Ok(vec![(3, Notice::RegistrationPreempted)]));
    assert_eq!([1, 2].map(|host| may(&bystander, host)), ["rw", "r"]);
    let notices = vec![(1, Notice::RegistrationPreempted), (3, Notice::ReservationReleased)];
    assert_eq!(ask(&mut policy, 2, preempt(2, 1, Terms::ALL[1])), Ok(notices));
    assert_eq!(([1, 2].map(|host| may(&policy, host)), policy.reservations.generation), (["", "rw"], 4));
}

#[test]
fn a_key_of_zero_preempts_all_registrants_at_once() {
    let mut policy = reserved(Terms::ALL[4]);
    assert_eq!(ask(&mut policy, 3, preempt(3, 0, Terms::ALL[4])).unwrap().len(), 2);
    assert_eq!([1, 2, 3].map(|host| may(&policy, host)), ["r", "r", "rw"]);
}

#[test]
fn only_the_holder_releases_or_moves_a_reservation() {
    let (mut policy, terms) = (reserved(Terms::ALL[1]), Terms::ALL[1]);
    let to =
        |key, host| Request::Move { key, to: caller(host).registrant, new_key: 7, unregisters: true, persists: true };
    assert_eq!(ask(&mut policy, 2, Request::Release { key: 2, terms }), Ok(vec![]));
    assert_eq!(ask(&mut policy, 1, Request::Release { key: 1, terms: Terms::ALL[0] }), Err(Failure::InvalidRelease));
    assert_eq!(ask(&mut policy, 2, to(2, 5)), Err(Failure::Conflict));
    assert_eq!(ask(&mut policy, 1, to(1, 1)), Err(Failure::InvalidRequest));
    ask(&mut policy, 1, to(1, 5)).unwrap();
    assert_eq!([1, 5].map(|host| may(&policy, host)), ["", "rw"]);
    assert!(policy.reservations.persists && policy.reservations.keys.values().eq(&[2, 3, 7]));
}

#[test]
fn a_registration_for_all_ports_holds_at_each_and_the_number_of_them_is_limited() {
    let mut policy = Policy::default();
    let everywhere = Request::Register { expected: Expected::Key(0), new_key: 1, persists: None, all_ports: true };
    (0..512).for_each(|host| drop(ask(&mut policy, host, everywhere.clone()).unwrap()));
    assert!(policy.reservations.keys.contains_key(&caller(0).registrant.at(2)));
    assert_eq!(ask(&mut policy, 512, register(1)), Err(Failure::TooManyRegistrations));
    assert_eq!(policy.reservations.keys.len(), MAX_REGISTRATIONS);
}

#[test]
fn lost_reservations_admit_nobody_until_a_host_replaces_them() {
    let mut policy =
        Policy { reservations: Reservations { lost: true, ..Reservations::default() }, ..Policy::default() };
    let replace = Request::ReplaceLost { new_key: 1, terms: Terms::ALL[0], persists: false };
    assert_eq!((may(&policy, 1), ask(&mut policy, 1, register(1))), ("", Err(Failure::ReservationsLost)));
    ask(&mut policy, 1, replace.clone()).unwrap();
    assert_eq!([1, 2].map(|host| may(&policy, host)), ["rw", "r"]);
    assert_eq!(ask(&mut policy, 2, replace), Err(Failure::InvalidRequest));
}

#[test]
fn the_two_kinds_of_reservation_shut_each_other_out() {
    let (unit, _) = Policy::default().changed(&caller(1), Change::ReserveUnit).unwrap();
    assert_eq!([1, 2].map(|host| may(&unit, host)), ["rw", ""]);
    assert_eq!(ask(&mut unit.clone(), 1, register(1)), Err(Failure::Conflict));
    let persistent = reserved(Terms::ALL[0]);
    let reserve_unit = |host| persistent.changed(&caller(host), Change::ReserveUnit).map(|(next, _)| next.reserved_by);
    assert_eq!([1, 2].map(reserve_unit), [Ok(None), Err(Failure::Conflict)]);
}
