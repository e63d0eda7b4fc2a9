use proptest::prelude::*;
use tiderace_settings::TlsKey;

use crate::session::{PreSharedKey, Role, Session};
use crate::suite::TrafficSecret;
use crate::*;

/// A configured key, what libnvme 1.16.2 derives from it, and the identity: in each way that it has, with `--compat` too.
const LIBNVME: &str = include_str!("libnvme.txt");
const ONES: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

fn key(text: &str) -> TlsKey {
    TlsKey::parse(text).unwrap()
}

fn vectors() -> impl Iterator<Item = (TlsKey, PreSharedKey)> {
    LIBNVME.lines().map(|line| {
        let [configured, derived, identity] = Vec::from_iter(line.splitn(3, ' ')).try_into().unwrap();
        let bytes = hex::decode(derived).unwrap();
        (key(configured), PreSharedKey { identity: identity.into(), suite: Suite::of(&bytes).unwrap(), bytes })
    })
}

fn serve(server: &mut Handshake, mut bytes: &[u8], keys: &[TlsKey]) -> Result<Option<Established>, Failure> {
    let mut established = None;
    while established.is_none()
        && let Some(byte) = bytes.split_off(..1)
    {
        server.receive(byte)?;
        if server.wanted() == 0 {
            established = server.advance(|_| keys.into())?;
        }
    }
    assert!(bytes.is_empty());
    Ok(established)
}

fn shake_hands(clients: PreSharedKey, keys: &[TlsKey]) -> Result<(Secrets, Established), Failure> {
    let (mut client, mut server) = (Session::new(Role::Client, Some(clients)).unwrap(), Handshake::server());
    client.advance(&[]).unwrap();
    assert!(serve(&mut server, &client.take_output(), keys)?.is_none());
    let secrets = client.advance(&server.take_output()).unwrap().unwrap();
    let established = serve(&mut server, &client.take_output(), keys)?.unwrap();
    assert!(server.take_output().is_empty(), "a ticket would put the count of records off");
    Ok((secrets, established))
}

/// Reads it back in pieces of `step` bytes.
fn open(records: &mut Records, mut bytes: &[u8], step: usize) -> (Vec<u8>, Option<RecordError>) {
    let (mut all, mut room) = (Vec::new(), vec![0; step]);
    loop {
        match records.read(&mut room) {
            Ok(0) if bytes.is_empty() => return (all, None),
            Ok(0) => {
                let room = records.room();
                let len = room.len().min(step).min(bytes.len());
                room[..len].copy_from_slice(bytes.split_off(..len).unwrap());
                records.received(len);
            }
            Ok(len) => all.extend(&room[..len]),
            Err(error) => return (all, Some(error)),
        }
    }
}

fn pair() -> [Records; 2] {
    let secret = |byte| TrafficSecret::new(&[byte; 48], 0).unwrap();
    [(1, 2), (2, 1)].map(|(a, b)| Records::new(Secrets { sending: secret(a), receiving: secret(b) }).unwrap())
}

#[test]
fn every_key_that_libnvme_derives_gets_in_behind_a_wrong_one() {
    assert_eq!(vectors().count(), 16);
    for (configured, derived) in vectors() {
        let (secrets, established) = shake_hands(derived, &[key(ONES), configured.clone()]).unwrap();
        assert!(established.key == configured);
        assert_eq!([established.identity.host, established.identity.subsystem], ["nqn.host", "nqn.disk"]);
        let mut sealed = Vec::new();
        Records::new(secrets).unwrap().seal_into(b"data", &mut sealed);
        assert_eq!(open(&mut Records::new(established.secrets).unwrap(), &sealed, 100), (b"data".into(), None));
    }
}

#[test]
fn a_wrong_key_no_key_and_a_key_for_other_names_are_refused() {
    for (_, derived) in vectors() {
        assert!(matches!(shake_hands(derived, &[key(ONES)]), Err(Failure::WrongKey(_))));
    }
    for (_, derived) in vectors() {
        assert!(matches!(shake_hands(derived, &[]), Err(Failure::NoKey(_))));
    }
    for name in ["nqn.host", "nqn.disk"] {
        for (configured, mut derived) in vectors() {
            derived.identity = derived.identity.replace(name, "nqn.other");
            assert!(matches!(shake_hands(derived, &[configured]), Err(Failure::WrongKey(_))));
        }
    }
    for (configured, mut derived) in vectors() {
        derived.identity = derived.identity.replacen('R', "G", 1);
        assert_eq!(shake_hands(derived, &[configured]).err(), Some(Failure::NoIdentity));
    }
}

#[test]
fn only_so_many_keys_are_tried() {
    for (wrong_keys, gets_in) in [(MAX_KEYS_TRIED - 1, true), (MAX_KEYS_TRIED, false)] {
        let (configured, derived) = vectors().next().unwrap();
        assert_eq!(shake_hands(derived, &[vec![key(ONES); wrong_keys], vec![configured]].concat()).is_ok(), gets_in);
    }
}

#[test]
fn a_handshake_has_limits_and_takes_a_hello_in_several_records() {
    assert_eq!(Handshake::server().receive(&[0]), Err(Failure::NotTls));
    assert_eq!(Handshake::server().receive(&[22, 3, 1, 0xff, 0xff]), Err(Failure::TooLong));
    let identity = Identity::new(&key(ONES), "nqn.host", "nqn.disk").unwrap();
    let hello = Handshake::client(identity, key(ONES)).unwrap().take_output();
    let in_records_of = |len| {
        let record = |part: &[u8]| [&[22, 3, 1, 0, u8::try_from(part.len()).unwrap()], part].concat();
        let (mut server, records) = (Handshake::server(), Vec::from_iter(hello[5..].chunks(len).flat_map(record)));
        serve(&mut server, &records, &[key(ONES)]).map(|_| server.take_output()[0])
    };
    assert_eq!([100, 4].map(in_records_of), [Ok(22), Err(Failure::TooLong)]);
}

#[test]
fn names_that_no_identity_can_hold_are_refused() {
    let long = "n".repeat(123);
    assert!(Identity::new(&key(ONES), &long, &long[1..]).is_some());
    assert!(Identity::new(&key(ONES), &long, &long).is_none());
    assert!(Identity::new(&key(ONES), "nqn.a b", "nqn.disk").is_none());
    assert!(Identity::parse(format!("NVMe1R01 {long}{long} nqn.disk digest").as_bytes()).is_none());
}

#[test]
fn a_key_must_be_whole_and_as_long_as_its_hash() {
    for bad in
        [ONES.replace(":01:", ":02:"), ONES.replace(":01:", ":03:"), ONES.replacen("AQ", "Ag", 1), ONES[..64].into()]
    {
        assert!(TlsKey::parse(&bad).is_none(), "{bad}");
    }
}

#[test]
fn padding_is_taken_off_and_only_data_is_passed_on() {
    let too_long = [vec![1; MAX_PLAINTEXT_BYTES + 1], vec![23]].concat();
    let cases: [(&[u8], &[u8], _); 6] = [
        (b"a\0\x17\0\0\0", b"a\0end", None),
        (b"\x17", b"end", None),
        (b"\x01\0\x15", b"", Some(RecordError::Closed)),
        (b"\0\0\0", b"", Some(RecordError::Unexpected)),
        (b"\x18\0\0\x01\x02\x16", b"", Some(RecordError::Unexpected)),
        (&too_long, b"", Some(RecordError::Unexpected)),
    ];
    for (inner, data, error) in cases {
        let [mut host, mut target] = pair();
        let mut sealed = host.sealed(inner);
        host.seal_into(b"end", &mut sealed);
        assert_eq!(open(&mut target, &sealed, 1000), (data.into(), error));
    }
}

#[test]
fn a_key_update_is_answered_once_even_by_the_next_process() {
    let secret = |byte| TrafficSecret::new(&[byte; 48], 0).unwrap();
    let [mut host, mut target] = pair();
    let mut sealed = host.sealed(b"\x18\0\0\x01\x01\x16");
    let mut updated = Records::new(Secrets { sending: secret(1).next(), receiving: secret(2).next() }).unwrap();
    updated.seal_into(b"ask", &mut sealed);
    assert_eq!(open(&mut target, &sealed, 100), (b"ask".into(), None));

    let (mut target, mut sealed) = (Records::restore(&target.save()).unwrap(), Vec::new());
    [b"one", b"two"].iter().for_each(|data| target.seal_into(*data, &mut sealed));
    assert_eq!(open(&mut host, &sealed, 100), (b"onetwo".into(), None));
    assert_eq!(open(&mut updated, &sealed[Records::KEY_UPDATE_BYTES..], 100), (b"onetwo".into(), None));
}

proptest! {
    #[test]
    fn a_damaged_or_repeated_record_ends_the_stream(at in 0..25usize, bit in 0..8) {
        let [mut host, mut target] = pair();
        let mut sealed = Vec::new();
        [b"one", b"two"].iter().for_each(|data| host.seal_into(*data, &mut sealed));
        let repeated = [&sealed[..25], &sealed].concat();
        prop_assert_eq!(open(&mut pair()[1], &repeated, 64), (b"one".into(), Some(RecordError::Forged)));
        sealed[25 + at] ^= 1u8 << bit;
        sealed.resize(MAX_PLAINTEXT_BYTES * 2, 0);
        prop_assert_eq!(open(&mut target, &sealed, 4096), (b"one".into(), Some(RecordError::Forged)));
    }

    #[test]
    fn a_stream_goes_on_from_what_was_saved_at_any_byte(len in 1..50_000usize, cut in 0..50_000usize, step in 1..40_000usize) {
        let [mut host, mut target] = pair();
        let (data, mut sealed) = (Vec::from_iter((0..251).cycle().take(len)), Vec::new());
        host.seal_into(&data, &mut sealed);
        let (early, late) = sealed.split_at(cut.min(sealed.len()).min(target.room().len()));
        target.room()[..early.len()].copy_from_slice(early);
        target.received(early.len());
        let mut all = vec![0; 10];
        let read = target.read(&mut all).unwrap();
        all.truncate(read);
        all.extend(target.decrypted());
        let mut next = Records::restore(&target.save()).unwrap();
        all.extend(open(&mut next, late, step).0);
        prop_assert!(all == data);
    }
}
