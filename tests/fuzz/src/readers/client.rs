//! `tiderace bench`, against a target on loopback that says what the input says, and then no more.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use clap::Parser;
use tiderace_bench::{self as bench, BenchArgs};
use tiderace_reactor::narrow;
use tiderace_test_initiator::Digests;
use tiderace_test_initiator::pdu::{Pdu, field, opcode};

use super::assert_is_one_plain_line;
use crate::dice::put;

/// Ends what is said on one connection.
const BREAK: u8 = b'|';
/// Bits of the first byte.
const NVME: u8 = 1;
const DISCOVERS: u8 = 2;
const WRITES: u8 = 4;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: BenchArgs,
}

fn iscsi(mode: u8) -> Vec<Vec<u8>> {
    let pdu =
        |opcode, flags, tag, data: &[u8]| Pdu::new(opcode, flags, tag).with(field::MAX_CMD_SN, 99).with_data(data);
    let framed = |pdus: &[Pdu]| Vec::from_iter(pdus.iter().flat_map(|pdu| Digests::default().frame(pdu)));
    let login = pdu(opcode::LOGIN_RESPONSE, 0x87, 0, b"ImmediateData=No\0MaxRecvDataSegmentLength=512\0");
    let capacity = pdu(opcode::DATA_IN, 0x81, 0, &[0, 0, 0, 0, 0, 0, 0, 99, 0, 0, 2, 0]);
    let work = match mode & WRITES {
        0 => [pdu(opcode::DATA_IN, 0x81, 0, &[0; 512]), pdu(opcode::RESPONSE, 0x80, 1, &[]).with(0, 0x2180_0028)],
        _ => [pdu(opcode::R2T, 0x80, 0, &[]).with(field::DESIRED_LENGTH, 512), pdu(opcode::RESPONSE, 0x80, 0, &[])],
    };
    let discovery = framed(&[login.clone(), pdu(opcode::TEXT_RESPONSE, 0x80, 0, b"TargetName=iqn.a\0")]);
    vec![discovery, framed(&[&[login, capacity, pdu(opcode::NOP_IN, 0x80, 0, &[])], &work[..]].concat())]
}

fn nvme(mode: u8) -> Vec<Vec<u8>> {
    let pdu = |kind, flags, len: usize, fields: &[(usize, &[u8])]| {
        let mut pdu = vec![0; len];
        put(&mut pdu, 0, [[kind, flags, 24, 24], narrow(len).to_le_bytes()].as_flattened());
        fields.iter().for_each(|(at, bytes)| put(&mut pdu, *at, bytes));
        pdu
    };
    let (greeting, done) = (pdu(1, 0, 128, &[]), pdu(5, 0, 24, &[(8, &[0x7f])]));
    let data = |len: usize, fields: &[(usize, &[u8])]| pdu(7, 0x0c, 24 + len, fields);
    let enabled = [&greeting[..], &done, &done, &done].concat();
    let records = [data(1024, &[(32, &[1])]), data(1024, &[(26, &[2]), (280, b"nqn.a")])].concat();
    let identities = [data(4096, &[(101, &[5])]), data(4096, &[(24, &[99]), (154, &[9])])].concat();
    let work = if mode & WRITES == 0 { data(512, &[]) } else { [pdu(9, 0, 24, &[(17, &[2])]), done.clone()].concat() };
    vec![
        [&enabled[..], &records].concat(),
        [&enabled[..], &done, &identities, &done].concat(),
        [greeting, done, work].concat(),
    ]
}

pub fn samples() -> Vec<Vec<u8>> {
    let sample = |mode: u8| {
        let connections = if mode & NVME == 0 { iscsi(mode) } else { nvme(mode) };
        [vec![mode], connections[usize::from(mode & DISCOVERS == 0)..].join(&BREAK)].concat()
    };
    (0..8).map(sample).collect()
}

pub fn run(input: &[u8]) -> bool {
    let Some((mode, script)) = input.split_first() else { return false };
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
    let (address, is_over) = (listener.local_addr().expect("an address"), AtomicBool::new(false));
    let (scheme, name) =
        (if mode & NVME == 0 { "iscsi" } else { "nvme+tcp" }, if mode & DISCOVERS == 0 { "/a" } else { "" });
    let options = if mode & WRITES == 0 { "" } else { "--verify --destroy-data" };
    let line = format!("bench {scheme}://{address}{name} --size 512 --span 8k --depth 4 --time 10s --json {options}");
    let answer = || {
        let mut parts = script.split(|&byte| byte == BREAK);
        let streams = listener.incoming().flatten().take_while(|_| !is_over.load(SeqCst));
        let say = |mut stream: &TcpStream| {
            _ = stream.write_all(parts.next().unwrap_or_default()).and_then(|()| stream.shutdown(Shutdown::Write));
        };
        // They stay open, since a close would reset them.
        Vec::from_iter(streams.inspect(say))
    };
    let outcome = std::thread::scope(|scope| {
        scope.spawn(answer);
        let outcome = std::panic::catch_unwind(|| bench::run(&Command::parse_from(line.split_whitespace()).args));
        is_over.store(true, SeqCst);
        TcpStream::connect(address).expect("it still listens");
        outcome
    });
    let error = outcome.expect("no panic").expect_err("the target has left").to_string();
    assert_ne!(error, "a thread failed");
    assert_is_one_plain_line(&error);
    error.starts_with("the target closed the connection")
}
