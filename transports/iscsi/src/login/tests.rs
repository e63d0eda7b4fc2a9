//! Logins against a directory of one target.

use proptest::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

use super::*;
use crate::pdu::{Header, NO_TAG};

const TARGET: &str = "iqn.2026-12.local.tiderace:disk0";
const NAMES: &str = "InitiatorName=iqn.2026-12.local.test:Good TargetName=iqn.2026-12.local.tiderace:disk0";
const TO_FULL_FEATURE: u8 = 0x87;

struct OneTarget;

impl Directory for OneTarget {
    fn accounts(&self, initiator: &str, _: Option<&str>) -> Vec<(String, Account)> {
        let credential = |user: &str| Credential { user: user.into(), secret: format!("{user}'s secret") };
        let account = Account { host: credential("host"), target: Some(credential("target")) };
        Vec::from_iter(initiator.ends_with("guarded").then(|| ("h".into(), account)))
    }

    fn random(&self) -> [u8; 33] {
        [3; 33]
    }

    fn admit(&self, initiator: &str, target: &str, proven: &[String]) -> Result<Admission, Refusal> {
        match (target == TARGET, initiator.ends_with("good") || proven == ["h"]) {
            (false, _) => Err(Refusal::NoSuchTarget),
            (true, false) => Err(Refusal::NotAllowed),
            (true, true) => Ok(Admission { ports: vec![1], target: 0, units: Vec::new() }),
        }
    }

    fn discover(&self, _: &str) -> Vec<DiscoveredTarget> {
        let addresses = (1..20).map(|port| (([192, 0, 2, 1], port).into(), 7)).collect();
        vec![DiscoveredTarget { name: TARGET.into(), addresses }]
    }

    fn has_session(&self, _: u16) -> bool {
        false
    }
}

fn login(transport: Transport) -> Login {
    Login::new(Portal { transport, group: 7, window: 8 }, 9)
}

/// Keys are separated by spaces here.
fn exchange(login: &mut Login, header: Header, keys: &str) -> (Reply, String) {
    let reply = login.handle(Negotiation { header, data: keys.replace(' ', "\0").into() }, &OneTarget);
    let text = String::from_utf8_lossy(&reply.data).replace('\0', " ");
    (reply, text)
}

fn request(flags: u8) -> Header {
    raw_header(0x03, flags, 0)
}

fn text_request(transfer_tag: u32) -> Header {
    raw_header(0x04, 0x80, transfer_tag)
}

fn raw_header(opcode: u8, flags: u8, transfer_tag: u32) -> Header {
    let mut bytes = [0; 48];
    bytes[..2].copy_from_slice(&[opcode, flags]);
    bytes[19] = 1;
    bytes[20..24].copy_from_slice(&transfer_tag.to_be_bytes());
    Header::read_from_bytes(&bytes).unwrap()
}

fn field<const N: usize>(reply: &Reply, at: usize) -> [u8; N] {
    *reply.header.as_bytes()[at..].first_chunk().unwrap()
}

#[test]
fn linuxs_iser_login_ends_in_one_round_with_no_key_that_it_did_not_offer() {
    let offer = "InitialR2T=No FirstBurstLength=262144 MaxBurstLength=16776192 RDMAExtensions=Yes \
                 InitiatorRecvDataSegmentLength=262144 TargetRecvDataSegmentLength=8192";
    let mut login = login(Transport::Iser);
    let (reply, text) = exchange(&mut login, request(TO_FULL_FEATURE), &format!("{NAMES} {offer}"));
    let expected = "TargetPortalGroupTag=7 MaxBurstLength=1048576 InitialR2T=Yes FirstBurstLength=65536 \
                    RDMAExtensions=Yes InitiatorRecvDataSegmentLength=8192 TargetRecvDataSegmentLength=8192 ";
    assert_eq!((reply.header.as_bytes()[1], text.as_str()), (TO_FULL_FEATURE, expected));
    assert!(login.is_complete());
}

#[test]
fn text_in_an_iser_session_comes_in_pieces_that_linux_can_receive() {
    let mut login = login(Transport::Iser);
    exchange(&mut login, request(TO_FULL_FEATURE), &format!("{NAMES} RDMAExtensions=Yes"));
    let (mut all, mut keys, mut tag) = (String::new(), "SendTargets=", NO_TAG);
    while all.is_empty() || tag != NO_TAG {
        let header = text_request(tag);
        let (reply, text) = exchange(&mut login, header, std::mem::take(&mut keys));
        assert!((1..=128).contains(&text.len()));
        (all, tag) = (all + &text, u32::from_be_bytes(field(&reply, 20)));
    }
    assert!(all.starts_with("TargetName=iqn") && all.ends_with(" TargetAddress=192.0.2.1:19,7 "), "{all}");
}

#[test]
fn a_text_request_with_too_many_keys_ends_the_connection() {
    for (keys, is_refused) in [(128, false), (129, true)] {
        let mut login = login(Transport::Tcp);
        exchange(&mut login, request(TO_FULL_FEATURE), "InitiatorName=any SessionType=Discovery");
        let header = text_request(NO_TAG);
        let (reply, _) = exchange(&mut login, header, &"a= ".repeat(keys));
        assert_eq!(matches!(reply.then, AfterReply::Close(_)), is_refused);
    }
}

#[test]
fn each_bad_login_gets_its_own_status_and_a_close() {
    let cases = [
        (TO_FULL_FEATURE, format!("TargetName={TARGET}"), 0x0207),
        (TO_FULL_FEATURE, "InitiatorName=good TargetName=other".into(), 0x0203),
        (TO_FULL_FEATURE, format!("InitiatorName=bad TargetName={TARGET}"), 0x0202),
        (0x81, format!("{NAMES} AuthMethod=CHAP"), 0x0201),
        (0x84, NAMES.into(), 0x0200),
        (0x8f, NAMES.into(), 0x0200),
        (TO_FULL_FEATURE, format!("{NAMES} no-equals-sign"), 0x0200),
    ];
    for (flags, keys, status) in cases {
        let mut login = login(Transport::Tcp);
        let (reply, _) = exchange(&mut login, request(flags), &keys);
        assert_eq!(u16::from_be_bytes(field(&reply, 36)), status, "{keys}");
        assert!(matches!(reply.then, AfterReply::Close(_)) && !login.is_complete());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_sequence_of_requests_lets_a_refused_host_in(
        requests in prop::collection::vec((
            prop::sample::select(vec![0x00u8, 0x04, 0x40, 0x44, 0x81, 0x83, 0x87, 0x8f, 0xc7]),
            prop::sample::subsequence(vec![
                "InitiatorName=bad", "SessionType=Normal", "SessionType=Discovery", "AuthMethod=None", "=",
                "TargetName=iqn.2026-12.local.tiderace:disk0", "MaxBurstLength=0", "SendTargets=All",
            ], 0..5),
        ), 1..6)
    ) {
        let mut login = login(Transport::Tcp);
        for (flags, keys) in requests {
            let (reply, _) = exchange(&mut login, request(flags), &(keys.join(" ") + " "));
            prop_assert!(!matches!(reply.then, AfterReply::EnterFullFeature(begun) if begun.target.is_some()));
        }
    }
}

const GUARDED: &str = "InitiatorName=iqn.guarded TargetName=iqn.2026-12.local.tiderace:disk0";
const SECURITY_TO_FULL_FEATURE: u8 = 0x83;

/// The status of the last request, whether that completed the login, and its answer.
fn outcome(requests: &[(u8, &str)]) -> (u16, bool, String) {
    let mut login = login(Transport::Tcp);
    let answers = Vec::from_iter(requests.iter().map(|&(flags, keys)| exchange(&mut login, request(flags), keys)));
    let (reply, text) = answers.last().unwrap();
    (u16::from_be_bytes(field(reply, 36)), login.is_complete(), text.clone())
}

#[test]
fn chap_admits_only_the_right_answer_and_answers_no_reflected_challenge() {
    let start = format!("{GUARDED} AuthMethod=None,CHAP");
    for (number, len) in [(5, 16), (6, 20), (7, 32), (8, 32)] {
        let (offer, ours, digest) = (format!("CHAP_A=99,{number}"), vec![3; len], chap::algorithm(number).unwrap());
        let answer = |user, secret| format!("CHAP_N={user} CHAP_R={}", chap::hexadecimal(&digest(3, secret, &ours)));
        let finish = |last: &str| outcome(&[&start, &offer, last].map(|keys| (SECURITY_TO_FULL_FEATURE, keys)));
        let right = answer("host", "host's secret");
        assert_eq!(finish(&right), (0, true, String::new()));
        let mutual = format!("CHAP_N=target CHAP_R={} ", chap::hexadecimal(&digest(9, "target's secret", b"abcd")));
        assert_eq!(finish(&format!("{right} CHAP_I=9 CHAP_C=0bYWJjZA==")), (0, true, mutual));
        let reflected = format!("{right} CHAP_I=3 CHAP_C={}", chap::hexadecimal(&ours));
        let wrong = [answer("host", "guess"), answer("other", "host's secret"), answer("target", "target's secret")];
        for last in
            wrong.into_iter().chain([reflected, "CHAP_N=host CHAP_R=0x".into(), right[..right.len() - 2].into()])
        {
            assert_eq!(finish(&last), (0x0201, false, String::new()), "{last}");
            let retried = outcome(&[&start, &offer, &last, &right].map(|keys| (SECURITY_TO_FULL_FEATURE, &keys[..])));
            assert!(!retried.1);
        }
    }
}

#[test]
fn no_stage_of_chap_can_be_skipped() {
    let (chap, none) = (format!("{GUARDED} AuthMethod=CHAP"), format!("{GUARDED} AuthMethod=None"));
    for requests in [
        &[(TO_FULL_FEATURE, GUARDED)][..],
        &[(TO_FULL_FEATURE, "InitiatorName=iqn.guarded SessionType=Discovery")],
        &[(SECURITY_TO_FULL_FEATURE, GUARDED)],
        &[(SECURITY_TO_FULL_FEATURE, &none)],
        &[(0x81, &chap), (TO_FULL_FEATURE, "")],
        &[(0, &chap), (SECURITY_TO_FULL_FEATURE, "AuthMethod=None")],
        &[(0, &chap), (0, "CHAP_A=5"), (SECURITY_TO_FULL_FEATURE, "")],
        &[(0, &chap), (0, "CHAP_A=5"), (SECURITY_TO_FULL_FEATURE, "CHAP_I=1 CHAP_C=0x01")],
    ] {
        assert!(matches!(outcome(requests), (0x0200 | 0x0201, false, text) if text.is_empty()), "{requests:?}");
    }
}

proptest! {
    #[test]
    fn no_run_of_requests_gets_in_without_the_secret(
        requests in prop::collection::vec((
            prop::sample::select(vec![0u8, 0x04, 0x40, 0x81, 0x83, 0x87]),
            "((AuthMethod=(CHAP|None|CHAP,None)|CHAP_[AINRC]=(5|8|host|0[xb][0-9a-zé=]{0,40})|SessionType=Discovery) ){0,4}",
        ), 1..6),
    ) {
        let texts = Vec::from_iter(requests.iter().map(|(_, keys)| format!("{GUARDED} {keys}")));
        prop_assert!(!outcome(&Vec::from_iter(requests.iter().zip(&texts).map(|((flags, _), keys)| (*flags, &keys[..])))).1);
    }
}
