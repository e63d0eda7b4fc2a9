//! Login, negotiation and discovery.

use std::fmt::Write;
use std::time::Instant;

use tiderace_test_initiator::keys::Keys;
use tiderace_test_initiator::{Discovered, Error, Login, PATIENCE, TcpWire, Wire};

use crate::support::{ANY_PORT, Disk, HOST, KIB, MIB, RAM, Server, TARGET, iqn, one_disk, solicited_only};

fn refusal(server: &Server, login: &Login) -> (u8, u8) {
    match login.connect(server.address).err() {
        Some(Error::LoginRefused { class, detail }) => (class, detail),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn a_generous_offer_is_cut_to_the_limits() {
    let server = Server::ram();
    let login = Login::normal(HOST, TARGET).key("ErrorRecoveryLevel", 2).key("MaxConnections", 8);
    let session = server.attach_with(&login);
    let agreed = session.negotiated;
    assert_eq!((agreed.first_burst, agreed.send_segment, agreed.max_burst), (64 * KIB, 128 * KIB, MIB));
    assert_eq!(session.answer.get("ErrorRecoveryLevel"), Some("0"));
    assert_eq!(session.answer.get("MaxConnections"), Some("1"));
}

#[test]
fn the_answer_holds_only_offered_keys_and_declarations() {
    let server = Server::ram();
    let login = Login::normal(HOST, TARGET);
    let answer = server.attach_with(&login).answer;
    // open-iscsi fails the login on any key that it does not know.
    for (key, _) in &answer.0 {
        let declared = ["TargetAlias", "TargetPortalGroupTag"].contains(&key.as_str());
        assert!(declared || login.offer.get(key).is_some(), "{key} was not offered");
    }
    for (key, _) in &login.offer.0 {
        assert_eq!(answer.0.iter().filter(|(name, _)| name == key).count(), 1, "answers to {key}");
    }
}

#[test]
fn keys_that_are_left_out_keep_their_defaults() {
    let server = Server::ram();
    let login = Login { offer: Keys::default(), ..Login::normal(HOST, TARGET) };
    server.attach_with(&login).round_trip(0, MIB);
}

#[test]
fn an_unknown_key_is_not_understood() {
    let server = Server::ram();
    let session = server.attach_with(&Login::normal(HOST, TARGET).key("X-local.test.colour", "red"));
    assert_eq!(session.answer.get("X-local.test.colour"), Some("NotUnderstood"));
}

#[test]
fn the_first_known_digest_of_a_list_is_chosen() {
    let server = Server::ram();
    let login = Login::normal(HOST, TARGET).key("HeaderDigest", "MD5,CRC32C,None").key("DataDigest", "None,CRC32C");
    let digests = server.attach_with(&login).negotiated.digests;
    assert_eq!((digests.header, digests.data), (true, false));
}

#[test]
fn a_login_may_pass_through_the_security_stage() {
    let server = Server::ram();
    let login = Login { auth_methods: Some("CHAP,None".into()), ..Login::normal(HOST, TARGET) };
    assert_eq!(server.attach_with(&login).answer.get("AuthMethod"), Some("None"));
}

#[test]
fn login_text_may_be_split_inside_a_key() {
    let server = Server::ram();
    server.attach_with(&Login { request_bytes: 150, ..Login::normal(HOST, TARGET) }).round_trip(0, 4096);
}

#[test]
fn names_match_in_any_case() {
    Server::ram().attach_with(&Login::normal(HOST, &TARGET.to_uppercase()));
}

#[test]
fn a_refused_login_says_why() {
    let server = Server::ram();
    assert_eq!(refusal(&server, &Login::normal(HOST, &iqn("absent"))), (2, 3));
    for name in ["InitiatorName", "TargetName"] {
        let mut login = Login::normal(HOST, TARGET);
        login.identity.remove(name);
        assert_eq!(refusal(&server, &login), (2, 7), "without {name}");
    }
}

#[test]
fn a_connection_that_never_logs_in_is_closed() {
    let server = Server::start(&(one_disk(RAM) + r#"login_timeout = "1s""#));
    let outcome = TcpWire::connect(server.address).unwrap().receive(Instant::now() + PATIENCE);
    assert!(matches!(outcome, Err(Error::Closed)), "{outcome:?}");
}

#[test]
fn a_long_target_list_comes_in_continuations() {
    let names: Vec<_> = (0..200).map(|index| format!("a-target-with-quite-a-long-name-{index:03}")).collect();
    let mut config = format!("listen = [\"{ANY_PORT}\"]\n[volumes.a]\n{RAM}\n");
    for name in &names {
        writeln!(config, "[targets.{name}]\nluns = {{ 0 = \"a\" }}\nallow = [\"any\"]").unwrap();
    }
    let server = Server::start(&config);
    for segment in [512, 8192, 262_144] {
        let login = Login::discovery(HOST).key("MaxRecvDataSegmentLength", segment);
        let mut session = login.connect(server.address).unwrap();
        let mut found = session.send_targets("All").unwrap();
        found.sort_by(|a, b| a.name.cmp(&b.name));
        let addresses = vec![format!("{},1", server.address)];
        let expected = names.iter().map(|name| Discovered { name: iqn(name), addresses: addresses.clone() });
        assert_eq!(found, expected.collect::<Vec<_>>());
        session.logout().unwrap();
    }
}

#[test]
fn a_normal_session_can_ask_for_its_own_target() {
    let server = Server::ram();
    let found = server.attach().send_targets("").unwrap();
    assert_eq!(found.iter().map(|target| target.name.as_str()).collect::<Vec<_>>(), [TARGET]);
}

#[test]
fn a_login_with_the_same_isid_replaces_the_old_session_and_its_writes() {
    let server = Server::start_on_cores(&one_disk(RAM), 2);
    let login = solicited_only();
    let mut old = server.attach_with(&login);
    let write = old.hold_write(0, 0xaa);
    let mut new = server.attach_with(&login);
    new.write_at(0, &[0xbb; 512]);
    // The send may or may not notice that the connection is gone.
    _ = old.release(write);
    old.wait_closed().unwrap();
    assert_eq!(new.read_at(0, 512), [0xbb; 512]);
}

#[test]
fn sessions_that_differ_in_isid_or_name_live_side_by_side() {
    let server = Server::ram();
    let first = Login::normal(HOST, TARGET);
    let other_name = Login { isid: first.isid, ..Login::normal("iqn.2026-12.local.test:other", TARGET) };
    let sessions = [first, Login::normal(HOST, TARGET), other_name].map(|login| server.attach_with(&login));
    for mut session in sessions {
        session.round_trip(0, 512);
    }
}
