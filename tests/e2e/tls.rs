//! NVMe/TCP in TLS, with `openssl s_client` for the host's end and keys as libnvme derives them. Linux is in the lab.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::process::{Finished, finish};
use crate::support::{Home, NvmeHost, NvmeQueue as Queue, Server, eventually, own_address};

const NQN: &str = "nqn.2026-12.local.tiderace:disk0";
const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
const HOST_1: &str = "nqn.2026-12.local.test:host1";
const HOST_2: &str = "nqn.2026-12.local.test:host2";
const KEY_1: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
const KEY_2: &str = "NVMeTLSkey-1:01:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:";
const KEY_OF_SHA_384: &str =
    "NVMeTLSkey-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:";
const CONNECT_INVALID_HOST: u16 = 0x184;

/// The host's NQN, the subsystem's, and the key that is derived for them.
type Credentials = [&'static str; 3];
const HOST_1_KEY_1: Credentials = [HOST_1, NQN, "3e387d9ccbc2c5b02089b418fbedeead54180db3e9e6e16fce3ddf7016e3ddc7"];
const HOST_1_KEY_2: Credentials = [HOST_1, NQN, "a56c8e2e0486192bb84666f5ca1388b28623e18342586bf3ae8df4017ef9d259"];
const HOST_2_KEY_1: Credentials = [HOST_2, NQN, "18c185254eb548d46f2cafa4877a413fd95560b6984093f263de0bc2ed3b6427"];
const DISCOVERING: Credentials =
    [HOST_1, DISCOVERY, "c2f35844a6492b9f9ffacfd8da369844750b131d8a65c254b926a768def321c2"];

/// Records are ours on every machine. The lab has a kernel with TLS.
fn config() -> String {
    format!(
        r#"
runtime.peer_timeout = "60s"
ports.tls = {{ listen = "nvme+tls://127.0.0.1:0", kernel_tls = false }}
ports.clear.listen = "nvme+tcp://127.0.0.1:0"
volumes.a.ram = "4MiB"
targets.disk0 = {{ luns.0 = "a", allow = ["one", "two"] }}
hosts.one = {{ names = "{HOST_1}", tls_key = "{KEY_1}" }}
hosts.two = {{ names = "{HOST_2}", tls_key = "{KEY_2}" }}
"#
    )
}

fn s_client(address: SocketAddr, [host, subsystem, key]: Credentials) -> Command {
    let mut command = Command::new("openssl");
    command.args(["s_client", "-brief", "-connect", &address.to_string(), "-psk", key]);
    command.args(["-psk_identity", &format!("NVMe0R01 {host} {subsystem}")]);
    command
}

/// An address whose next two connections each go on to the target in TLS.
fn tunnel(server: &Server, credentials: Credentials, flags: &'static str) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, target) = (listener.local_addr().unwrap(), server.address_of_port("tls"));
    let log = File::options().create(true).append(true).open(server.home.path("s_client")).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().take(2).map(Result::unwrap) {
            let mut command = s_client(target, credentials);
            command.args(flags.split_whitespace()).stderr(log.try_clone().unwrap());
            command.stdin(OwnedFd::from(stream.try_clone().unwrap())).stdout(OwnedFd::from(stream));
            std::thread::spawn(move || command.status());
        }
    });
    address
}

#[track_caller]
fn await_log(server: &Server, text: &str) {
    eventually(text, || server.stderr().contains(text).then_some(()));
}

fn gets_in(address: SocketAddr, credentials: Credentials) -> bool {
    finish(&mut s_client(address, credentials)).stderr.contains("CONNECTION ESTABLISHED")
}

/// Of the newest connection.
fn negotiated(server: &Server) -> Value {
    let id = server.list("connections").iter().filter_map(|it| it["id"].as_u64()).max().unwrap();
    server.ask_json(&format!("connection show {id}"))["negotiated"].take()
}

fn is_refused(server: &Server, credentials: Credentials) -> bool {
    finish(&mut s_client(server.address_of_port("tls"), credentials)).stderr.contains("alert handshake failure")
}

fn bench(server: &Server, host: &str, key: &str, arguments: &str) -> Finished {
    let (url, file) = (format!("nvme+tls://{}", server.address_of_port("tls")), server.home.write("bench.psk", key));
    let mut command = server.home.tiderace(&["bench", &url, "--host-name", host, "--tls-key-file"]);
    finish(command.arg(file).args(arguments.split_whitespace()))
}

#[test]
fn a_host_gets_in_with_its_own_key_and_in_no_other_way() {
    let server = Server::start(&config());
    // The second has the groups that NVMe demands, and records that are short and padded.
    for flags in ["", "-groups ffdhe3072:P-384 -max_send_frag 512 -record_padding 256"] {
        let mut host = NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, flags), 1);
        assert_eq!((host.write(3, &[7; 512]), host.read(3)), (0, vec![7; 512]));
        let negotiated = negotiated(&server);
        assert_eq!([&negotiated["tls"], &negotiated["kernel_tls"]], ["TLS_AES_128_GCM_SHA256", "false"]);
    }
    server.wait_for_connections(0);
    assert_eq!(
        Vec::from_iter(
            server.status()["closed_connections"]
                .as_object()
                .unwrap()
                .keys()
                .filter(|it| { !["peer_closed", "session_ended"].contains(&it.as_str()) })
        ),
        Vec::<&String>::new()
    );

    assert!(is_refused(&server, HOST_1_KEY_2));
    await_log(&server, "its TLS key is wrong; give the initiator the tls_key of [hosts.one]");
    assert!(is_refused(&server, HOST_2_KEY_1));
    await_log(&server, "the tls_key of [hosts.two]");
    assert!(is_refused(&server, ["nqn.2026-12.local.test:stranger", NQN, HOST_1_KEY_1[2]]));
    await_log(&server, "host add HOST --name nqn.2026-12.local.test:stranger --tls-key-file FILE --target disk0");
    assert_eq!(Queue::try_connect(server.address_of_port("clear"), NQN, 1), CONNECT_INVALID_HOST);
    await_log(&server, "at an nvme+tls:// listener, its `tls_key`");
}

#[test]
fn a_connect_must_have_the_names_of_the_key() {
    let server = Server::start(&config().replace(r#"["one", "two"]"#, r#""any""#));
    assert_eq!(Queue::try_connect(tunnel(&server, HOST_1_KEY_1, ""), NQN, 1), 0);
    for (credentials, subsystem, host) in [(HOST_1_KEY_1, NQN, 2), (HOST_1_KEY_1, DISCOVERY, 1), (DISCOVERING, NQN, 1)]
    {
        assert_eq!(Queue::try_connect(tunnel(&server, credentials, ""), subsystem, host), CONNECT_INVALID_HOST);
    }
    await_log(&server, "its TLS key was made for another host or subsystem");
}

#[test]
fn a_key_without_names_opens_no_name_that_has_a_key_of_its_own() {
    let nameless = config().replace(&format!(r#"names = "{HOST_1}", "#), "");
    let server = Server::start(&nameless.replace(r#"["one", "two"]"#, r#""any""#));
    assert!(gets_in(server.address_of_port("tls"), HOST_1_KEY_1) && is_refused(&server, HOST_2_KEY_1));
}

#[test]
fn a_host_at_the_wrong_kind_of_listener_gets_nothing_and_the_log_says_why() {
    let server = Server::start(&config());
    let mut clear = TcpStream::connect(server.address_of_port("tls")).unwrap();
    clear.write_all(&[&[0, 0, 128, 0, 128][..], &[0; 123]].concat()).unwrap();
    assert_eq!(clear.read(&mut [0]).unwrap_or(0), 0);
    await_log(&server, "this listener takes only TLS");
    finish(&mut s_client(server.address_of_port("clear"), HOST_1_KEY_1));
    await_log(&server, "it begins with TLS; connect to an nvme+tls:// listener");
    finish(s_client(server.address_of_port("tls"), HOST_1_KEY_1).arg("-tls1_2"));
    await_log(&server, "the host must use TLS 1.3");
    finish(Command::new("openssl").args(["s_client", "-connect", &server.address_of_port("tls").to_string()]));
    await_log(&server, "the host offers no key with an NVMe identity");
}

#[test]
fn discovery_says_which_listeners_need_tls_and_is_in_the_clear_only_beside_a_clear_listener() {
    let address = own_address();
    let alone = config().replace("tls://127.0.0.1:0", &format!("tls://{address}:4421"));
    let server = Server::start(&alone);
    let at_8009 = SocketAddr::from((address, 8009));
    assert!(gets_in(at_8009, DISCOVERING));
    let log = Queue::asking_for_log(tunnel(&server, DISCOVERING, ""), 3072).take_log();
    let mut requirements =
        Vec::from_iter(log.chunks(1024).skip(1).map(|it| (it[32..].starts_with(b"4421 "), it[3] & 3, it[768])));
    requirements.sort();
    assert_eq!(requirements, [(false, 0, 0), (true, 1, 2)]);

    server.apply(&alone.replace("tcp://127.0.0.1:0", &format!("tcp://{address}:4420")), " --force").success();
    assert_eq!(Queue::try_connect(at_8009, DISCOVERY, 1), 0);
}

#[test]
fn keys_change_live_and_appear_nowhere() {
    let home = Home::new();
    home.write("one.psk", format!("{KEY_1}\n"));
    let config = config().replace(&format!(r#"tls_key = "{KEY_1}""#), "tls_key_file = 'one.psk'");
    let server = Server::spawn(&home, home.serve_config(&config));
    let mut host = NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, ""), 1);
    home.write("one.psk", KEY_2);
    let mut shown = server.apply(&config, "").success();
    assert!(is_refused(&server, HOST_1_KEY_1) && gets_in(server.address_of_port("tls"), HOST_1_KEY_2));
    assert_eq!(host.write(0, &[1; 512]), 0);

    // For a while both keys are good.
    home.write("old.psk", KEY_1);
    shown += &server.ask(&format!("host add old --name {HOST_1} --tls-key-file old.psk --target disk0")).success();
    for credentials in [HOST_1_KEY_1, HOST_1_KEY_2] {
        assert_eq!(NvmeHost::connect(tunnel(&server, credentials, ""), 1).read(0), [1; 512]);
    }
    assert_eq!(home.path("tiderace.toml").metadata().unwrap().permissions().mode() & 0o077, 0);
    shown += &server.apply(&config.replace(KEY_2, &KEY_2[..50]), "").error_line();
    assert!(shown.contains("copy all that `nvme gen-tls-key` prints"));
    for command in ["status", "status --json", "host list", "host list --json", "connection list --json"] {
        shown += &server.ask(command).success();
    }
    shown += &(server.stdout() + &server.stderr());
    for secret in [&KEY_1[16..40], &KEY_2[16..40], &HOST_1_KEY_1[2][..16]] {
        assert!(!shown.contains(secret), "{shown}");
    }
}

#[test]
fn a_host_whose_key_is_taken_away_is_closed_whatever_its_target_allows() {
    let config = config().replace(r#"["one", "two"]"#, r#""any""#);
    let server = Server::start(&config);
    let mut host = NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, ""), 1);
    server.ask("host remove two").success();
    assert_eq!(host.write(0, &[1; 512]), 0);
    let plan = server.ask("host remove one");
    assert!(plan.stderr.contains("no host has a TLS key") || plan.stdout.contains("no host has a TLS key"));
    server.wait_for_connections(0);
    await_log(&server, "this host no longer has a TLS key");
}

#[test]
fn a_connection_goes_on_through_upgrades_and_the_hosts_key_updates() {
    let mut server = Server::installed(&Home::new(), &config());
    let mut host = NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, ""), 1);
    let mut stalled = TcpStream::connect(server.address_of_port("tls")).unwrap();
    server.wait_for_connections(3);
    for (round, command) in (1..).zip([b"K\n", b"k\n", b"K\n"]) {
        host.send_bytes(command);
        let updates = || String::from_utf8(server.home.read("s_client")).unwrap().matches("KEYUPDATE").count();
        eventually("the KeyUpdate", || (updates() == usize::from(round)).then_some(()));
        assert_eq!(host.write(5, &[round; 512]), 0);
        server.upgrade("");
        assert_eq!(host.read(5), [round; 512]);
    }
    assert_eq!(stalled.read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(negotiated(&server)["tls"], "TLS_AES_128_GCM_SHA256");
}

#[test]
fn a_record_that_was_changed_on_its_way_writes_nothing() {
    let server = Server::start(&config());
    let (meddler, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.address_of_port("tls"));
    let url = format!("nvme+tls://{}/{NQN}", meddler.local_addr().unwrap());
    let pass_on = |mut from: TcpStream, mut to: TcpStream, damaged: usize| {
        let (mut byte, mut count) = ([0], 0);
        while from.read_exact(&mut byte).and_then(|()| to.write_all(&[byte[0] ^ u8::from(count == damaged)])).is_ok() {
            count += 1;
        }
        _ = to.shutdown(Shutdown::Both);
    };
    std::thread::spawn(move || {
        // The admin queue has less to say, and the I/O queue is then in its first write.
        for host in meddler.incoming().take(2).map(Result::unwrap) {
            let target = TcpStream::connect(target).unwrap();
            let back = (target.try_clone().unwrap(), host.try_clone().unwrap());
            std::thread::spawn(move || pass_on(host, target, 4000));
            std::thread::spawn(move || pass_on(back.0, back.1, usize::MAX));
        }
    });
    server.home.write("key", KEY_1);
    let flags = format!("--host-name {HOST_1} --tls-key-file key --writes 100 --destroy-data --depth 1");
    finish(server.home.tiderace(&["bench", &url]).args(flags.split(' '))).error_line();
    await_log(&server, "a TLS record does not decrypt");
    assert_eq!(server.list("volumes")[0]["writes"], 0);
}

#[test]
fn a_thousand_stalled_handshakes_take_no_thread_and_keep_no_host_out() {
    let server =
        Server::start(&config().replace("60s", "1h").replace("runtime.", "runtime.login_timeout = '10m'\nruntime."));
    let mut attached = NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, ""), 1);
    let key = tiderace_settings::TlsKey::parse(KEY_1).unwrap();
    let identity = tiderace_tls::Identity::new(&key, HOST_1, NQN).unwrap();
    let hello = tiderace_tls::Handshake::client(identity, key).unwrap().take_output();
    let address = server.address_of_port("tls");
    let stall = |number: usize| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(&hello[..[0, 100, hello.len()][number % 3]]).unwrap();
        stream
    };
    crate::flood::allow_many_descriptors();
    let stalled = Vec::from_iter((0..1000).map(stall));
    let waiting = || server.list("connections").iter().filter(|it| it["waits_for"] == "its TLS handshake").count();
    eventually("all handshakes", || (waiting() == 1000).then_some(()));
    assert!(std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().count() < 50);
    assert_eq!(attached.write(0, &[9; 512]), 0);
    assert_eq!(NvmeHost::connect(tunnel(&server, HOST_1_KEY_1, ""), 1).read(0), [9; 512]);

    let id = &server.list("connections")[500]["id"];
    server.ask(&format!("connection drop {id}")).success();
    eventually("one fewer", || (waiting() == 999).then_some(()));
    drop(stalled);
    server.wait_for_connections(2);
}

#[test]
fn bench_verifies_every_size_with_either_hash_and_explains_a_wrong_key() {
    let server = Server::start(&config().replace(KEY_2, KEY_OF_SHA_384).replace(", kernel_tls = false", ""));
    for (host, key) in [(HOST_1, KEY_1), (HOST_2, KEY_OF_SHA_384)] {
        let load = "--time 500ms --size 512,4k,128k,1m --writes 50 --connections 2 --verify --destroy-data --json";
        let report: Value = bench(&server, host, key, load).success().parse().unwrap();
        assert_eq!([&report["protocol"], &report["verified"]], [&json!("nvme+tls"), &json!(true)]);
    }
    assert!(bench(&server, HOST_2, KEY_1, "").error_line().contains("check the key and --host-name"));
    assert!(bench(&server, HOST_1, &KEY_1[1..], "").error_line().contains("holds no whole key"));
    let without_key = finish(&mut server.home.tiderace(&["bench", "nvme+tls://127.0.0.1:1"]));
    assert!(without_key.error_line().contains("give --tls-key-file"));
}
