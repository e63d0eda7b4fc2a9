//! The hand-over as a format between releases. This file frames its messages itself, as another release would.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Instant;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tiderace_test_initiator::pdu::{NO_TAG, Pdu, field, opcode};
use tiderace_test_initiator::{Digests, Login, PATIENCE, Sense, TcpWire, Wire, cdb};

use super::impostor;
use crate::clusters::{REGISTER, RESERVE, reserve_out};
use crate::support::{Disk, HOST, Home, LUN, NvmeHost, Server, TARGET, own_address};

const FORMAT_1: &str = include_str!("../../fixtures/handover-1/sessions.json");
/// Stands for this run's own address in the fixture.
const ADDRESS: &str = "127.0.0.1";
const CONFIG: &str = r#"
runtime.peer_timeout = "60s"
ports.iscsi.listen = "iscsi://127.0.0.1:3260"
ports.nvme.listen = "nvme+tcp://127.0.0.1:4420"
volumes.ram = { ram = "1MiB" }
volumes.file = { file = "disk.img", size = "1MiB" }
targets.disk0 = { luns = { 0 = "ram", 1 = "file" }, allow = "any" }
"#;
const DIGESTS: Digests = Digests { header: true, data: true };
/// So much of a ping has arrived at the checkpoint. Its sequence numbers come later.
const CUT: usize = 20;

fn ping() -> Pdu {
    Pdu::nop_out(7, NO_TAG).with_data(b"half")
}

fn receive(link: &mut impl Read) -> Value {
    let mut header = [[0; 4]; 2];
    link.read_exact(header.as_flattened_mut()).unwrap();
    let [bytes, descriptors] = header.map(|number| u32::from_le_bytes(number) as usize);
    let batches = descriptors.div_ceil(253);
    let mut rest = vec![0; batches + bytes];
    link.read_exact(&mut rest).unwrap();
    serde_json::from_slice(&rest[batches..]).unwrap()
}

fn send(mut link: &UnixStream, message: &Value, descriptors: &[OwnedFd]) {
    let (text, descriptors) = (message.to_string(), Vec::from_iter(descriptors.iter().map(AsFd::as_fd)));
    let header = [text.len(), descriptors.len()].map(|number| u32::try_from(number).unwrap().to_le_bytes());
    link.write_all(header.as_flattened()).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    rustix::net::sendmsg(link, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    link.write_all(text.as_bytes()).unwrap();
}

/// The offer and the checkpoint that it sends to a program which never comes to serve.
fn overhear(server: &Server) -> Value {
    impostor(&server.home, "[1]", &[r#"{"prepared":{"notes":[]}}"#]);
    server.ask("upgrade --program impostor").error_line();
    let sent = &mut &server.home.read("sent")[..];
    json!({ "offer": receive(sent), "checkpoint": receive(sent) })
}

fn fields(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    match value {
        // Whether there is one depends on the machine.
        _ if path.ends_with("/block_device") => {}
        Value::Object(map) => map.iter().for_each(|(key, it)| fields(it, &format!("{path}/{key}"), found)),
        Value::Array(items) => items.iter().for_each(|it| fields(it, path, found)),
        _ => drop(found.insert(path.into())),
    }
}

#[test]
fn this_release_writes_the_fields_of_its_fixture() {
    let address = own_address().to_string();
    let server = Server::installed(&Home::new(), &CONFIG.replace(ADDRESS, &address));
    let mut scsi =
        server.attach_with(&Login::normal(HOST, TARGET).key("HeaderDigest", "CRC32C").key("DataDigest", "CRC32C"));
    scsi.good(reserve_out(LUN, REGISTER, 0, 0, 0xa));
    scsi.good(reserve_out(LUN, RESERVE, 1, 0xa, 0));
    scsi.wire.send_bytes(&DIGESTS.frame(&ping())[..CUT]).unwrap();
    let mut nvme = NvmeHost::connect(server.address_of_port("nvme"), 1);
    nvme.enable_notices();
    nvme.request_notice();
    nvme.identify(1, 0);

    let written = serde_json::to_string_pretty(&overhear(&server)).unwrap().replace(&address, ADDRESS);
    let saved = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("sessions.json");
    std::fs::write(&saved, written.clone() + "\n").unwrap();
    let [now, then] = [&written, FORMAT_1].map(|text| {
        let mut found = BTreeSet::new();
        fields(&text.parse().unwrap(), "", &mut found);
        found
    });
    let changed = Vec::from_iter(now.symmetric_difference(&then));
    assert!(changed.is_empty(), "these need a new format, with {} as its fixture: {changed:?}", saved.display());
}

/// What the old process had open, in the order of the offer's descriptors. The RAM has ones, and the file twos.
fn possessions(home: &Home, offer: &Value, listeners: &[TcpListener; 3]) -> Vec<OwnedFd> {
    let open = |path| File::options().read(true).write(true).open(path).unwrap();
    let ram = &offer["volumes"][0]["backend"]["ram"]["segments"][0];
    let memory = File::from(rustix::fs::memfd_create("ram", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap());
    memory.write_all_at(&vec![1; ram["bytes"].as_u64().unwrap().try_into().unwrap()], 0).unwrap();
    rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK).unwrap();
    home.make_folder("state");
    let mut all: [(&Value, OwnedFd); 7] = [
        (&offer["daemon"]["control_socket"], UnixListener::bind(home.path("socket")).unwrap().into()),
        (&offer["state_lock"], open(home.write("state/lock", "")).into()),
        (&offer["listeners"][0]["socket"], listeners[0].try_clone().unwrap().into()),
        (&offer["listeners"][1]["socket"], listeners[1].try_clone().unwrap().into()),
        (&offer["listeners"][2]["socket"], listeners[2].try_clone().unwrap().into()),
        (&ram["memory"], memory.into()),
        (&offer["volumes"][1]["backend"]["disk"]["file"], open(home.write("disk.img", vec![2; 1 << 20])).into()),
    ];
    home.give("socket");
    all.sort_by_key(|(place, _)| place.as_u64().unwrap());
    all.map(|(_, descriptor)| descriptor).into()
}

#[test]
fn sessions_go_on_from_a_hand_over_of_format_1() {
    let (home, address) = (Home::new(), own_address());
    let mut fixture: Value = FORMAT_1.replace(ADDRESS, &address.to_string()).parse().unwrap();
    let (mut offer, checkpoint) = (fixture["offer"].take(), fixture["checkpoint"].take());
    let now = clock_gettime(ClockId::Monotonic);
    offer["clock_start_ns"] =
        (now.tv_sec * 1_000_000_000 + now.tv_nsec - checkpoint["paused_at_ns"].as_i64().unwrap()).into();
    offer["config"]["cpus"] = tiderace_config::allowed_cpus().unwrap()[..1].into();
    let listeners = [3260, 4420, 8009].map(|port| TcpListener::bind((address, port)).unwrap());
    let mut scsi = TcpWire::connect((address, 3260).into()).unwrap();
    let [admin, io] = [(); 2].map(|()| TcpStream::connect((address, 4420)).unwrap());
    let mut connections =
        Vec::from_iter(checkpoint["connections"].as_array().unwrap().iter().zip([0, 1, 1]).map(|(saved, listener)| {
            (saved["socket"].as_u64(), OwnedFd::from(listeners[listener].accept().unwrap().0))
        }));
    connections.sort_by_key(|(place, _)| *place);
    listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());

    let (mut link, its_end) = UnixStream::pair().unwrap();
    link.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = home.serve_config(offer["config"]["text"].as_str().unwrap());
    command.arg("--take-over").stdin(OwnedFd::from(its_end));
    let server = Server::launch(&home, command);
    assert!(receive(&mut link)["formats"].as_array().unwrap().contains(&1.into()));
    let mut ask = |message, descriptors: Vec<OwnedFd>| {
        send(&link, message, &descriptors);
        std::iter::repeat_with(|| receive(&mut link)).find(|answer| answer != "working").unwrap()
    };
    let answer = ask(&offer, possessions(&home, &offer, &listeners));
    assert!(answer["prepared"].is_object(), "{answer}");
    assert_eq!(ask(&checkpoint, connections.into_iter().map(|(_, socket)| socket).collect()), "serving");
    drop(link);

    let session = &checkpoint["connections"][0]["protocol"]["iscsi"];
    let number = |name: &str| u32::try_from(session["session"][name].as_u64().expect(name)).unwrap();
    let (cmd_sn, stat_sn) = (number("exp_cmd_sn"), number("stat_sn"));
    scsi.set_digests(DIGESTS);
    scsi.send_bytes(&DIGESTS.frame(&ping().with(field::CMD_SN, cmd_sn))[CUT..]).unwrap();
    let echo = scsi.receive(Instant::now() + PATIENCE).unwrap();
    assert_eq!((echo.opcode(), echo.get(field::STAT_SN), &echo.data[..]), (opcode::NOP_IN, stat_sn, &b"half"[..]));
    let mut read = |lun: u16, cmd_sn: u32| {
        scsi.send(&Pdu::command(9, lun, 0xc1, 512, cdb::read10(0, 1)).with(field::CMD_SN, cmd_sn)).unwrap();
        scsi.receive(Instant::now() + PATIENCE).unwrap().data
    };
    assert_eq!(read(0, cmd_sn), [1; 512]);
    assert_eq!(Sense::parse(&read(1, cmd_sn.wrapping_add(1))[2..]), Some(Sense::POWER_ON));
    assert_eq!(read(1, cmd_sn.wrapping_add(2)), [2; 512]);

    let mut nvme = NvmeHost::over(admin, io);
    assert_eq!((nvme.read(0), nvme.write(0, &[3; 512])), (vec![1; 512], 0x83), "the reservation is kept");
    server.ask("volume resize ram 2MiB").success();
    nvme.await_notice();
    assert_eq!(server.list("volumes")[0]["uuid"], offer["volumes"][0]["uuid"]);
}
