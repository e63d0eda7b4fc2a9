//! What a peer can say to a TLS listener without a key, and the identities and keys themselves.

use tiderace_handover::{Bytes, TlsRecords, TlsSecret};
use tiderace_settings::TlsKey;
use tiderace_sim::TLS_KEY;
use tiderace_tls::{Failure, Handshake, Identity, Records};

fn key() -> TlsKey {
    TlsKey::parse(TLS_KEY).expect("it is a key")
}

/// Both directions have the same secret, so it opens what another of them has sealed.
fn records() -> Records {
    let secret = || TlsSecret { secret: Bytes(vec![7; 32]), sequence: 0 };
    let (sending, receiving) = (secret(), secret());
    let saved =
        TlsRecords { sending, receiving, ciphertext: Bytes::default(), owes_key_update: false, has_ended: false };
    Records::restore(&saved).expect("it makes sense")
}

const PLAINTEXT: &[u8] = b"only this was ever sealed";

pub fn samples() -> Vec<Vec<u8>> {
    let identity = Identity::new(&key(), "nqn.host", "nqn.disk").expect("the names are short");
    let hello = Handshake::client(identity, key()).expect("OpenSSL works").take_output();
    let mut sealed = Vec::new();
    let mut records = records();
    PLAINTEXT.chunks(9).for_each(|part| records.seal_into(part, &mut sealed));
    let digest = "NVMe1R01 nqn.host nqn.disk yHHrAwXzQbtHq1QcrL0rCaEOIyiYSktsPMLaJXqCflc=";
    vec![hello, sealed, digest.into(), TLS_KEY.into()]
}

/// Says whether it has got as far as an identity.
fn shakes_hands(mut input: &[u8]) -> bool {
    let mut handshake = Handshake::server();
    let mut is_answered = false;
    while let Some(part) = input.split_off(..handshake.wanted()) {
        let outcome = match handshake.receive(part) {
            Ok(()) if handshake.wanted() == 0 => handshake.advance(|_| vec![key()]),
            outcome => outcome.map(|()| None),
        };
        match outcome {
            Ok(established) => assert!(established.is_none(), "a replay has got in"),
            Err(failure) => return matches!(failure, Failure::WrongKey(_)),
        }
        is_answered |= !handshake.take_output().is_empty();
    }
    is_answered
}

fn opens(mut input: &[u8]) -> bool {
    let mut records = records();
    let mut all = Vec::new();
    let mut room = [0; 7];
    loop {
        match records.read(&mut room) {
            Ok(0) if !input.is_empty() => {
                let len = std::io::Read::read(&mut input, records.room()).expect("bytes can be read");
                records.received(len);
            }
            Ok(0) | Err(_) => break,
            Ok(len) => all.extend(&room[..len]),
        }
    }
    assert!(PLAINTEXT.starts_with(&all), "a forgery was taken");
    !all.is_empty()
}

pub fn run(input: &[u8]) -> bool {
    shakes_hands(input)
        | opens(input)
        | Identity::parse(input).is_some()
        | str::from_utf8(input).is_ok_and(|text| TlsKey::parse(text).is_some())
}
